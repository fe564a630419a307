// NVIDIA's driver.

#include "gpu/launcher.h"

namespace mxmma::gpu {
namespace {

struct Cuda {
  static constexpr char kFile[] = "libcuda.so.1";
  static constexpr char kNeeds[] = "NVIDIA kernels need JAX's plugin for CUDA 12 or later";
  static constexpr char kLaunch[] = "cuLaunchKernel";
  static constexpr char kMachineName[] = "CUDA";
  static constexpr int kMachine = 190, kAlignment = 16;  // EM_CUDA.

  template <typename... Arguments>
  using Call = LibraryCall<Cuda, Arguments...>;

  static std::string Explain(Status status) {
    const char* text = nullptr;
    if (void* describe = FindLoaded(kFile, "cuGetErrorString")) {
      reinterpret_cast<Status (*)(Status, const char**)>(describe)(status, &text);
    }
    return "CUDA error " + std::to_string(status) + ": " + (text ? text : "");
  }

  static std::array<int64_t, 3> MostBlocks(int64_t) { return {INT32_MAX, 65535, 65535}; }

  // A module belongs to a context, and XLA has one for each device.
  static ffi::Error CurrentDevice(Device* device) {
    static Call<Device*> get_context("cuCtxGetCurrent");
    return get_context(device);
  }

  static ffi::Error Load(const Routine& routine, Function* function) {
    static Call<Module*, const void*> load("cuModuleLoadData");
    static Call<Function*, Module, const char*> find("cuModuleGetFunction");
    static Call<Function, int, int> set_attribute("cuFuncSetAttribute");
    static Call<Module> unload("cuModuleUnload");
    constexpr int kMostSharedBytes = 8;  // CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    Module module = nullptr;
    if (ffi::Error error = load(&module, routine.code_object.data()); error.failure()) return error;
    ffi::Error error = find(function, module, routine.name.c_str());
    if (error.success()) error = set_attribute(*function, kMostSharedBytes, routine.shared_bytes);
    if (error.failure()) unload(module);
    return error;
  }

  static ffi::Error Encode(const Boxing& boxing, void* address, TensorMap* map) {
    static Call<TensorMap*, int, uint32_t, void*, const uint64_t*, const uint64_t*, const uint32_t*,
                const uint32_t*, int, int, int, int>
        encode("cuTensorMapEncodeTiled");
    // These are among CU_TENSOR_MAP_*.
    constexpr int kUint8 = 0, kNoInterleave = 0, kSwizzle64 = 2, kSwizzle128 = 3, kPromote128 = 2,
                  kFillWithZeros = 0;
    const uint64_t sizes[] = {uint64_t(boxing.row_bytes), uint64_t(boxing.rows)};
    const uint32_t box[] = {uint32_t(boxing.box_bytes), uint32_t(boxing.box_rows)};
    const uint32_t steps[] = {1, 1};
    return encode(map, kUint8, /*rank=*/2, address, sizes, /*strides=*/sizes, box, steps,
                  kNoInterleave, boxing.box_bytes == 64 ? kSwizzle64 : kSwizzle128, kPromote128,
                  kFillWithZeros);
  }
};

}  // namespace

HandlerParts CudaHandler() { return CallSite<Cuda>::MakeHandler(); }

}  // namespace mxmma::gpu
