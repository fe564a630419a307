// AMD's driver.

#include "gpu/launcher.h"

namespace mxmma::gpu {
namespace {

struct Hip {
  // The ROCm 7 and ROCm 10 plugins both link this.
  static constexpr char kFile[] = "libamdhip64.so.7";
  static constexpr char kNeeds[] = "AMD kernels need JAX's plugin for ROCm 7 or later";
  static constexpr char kLaunch[] = "hipModuleLaunchKernel";
  static constexpr char kMachineName[] = "AMDGPU";
  static constexpr int kMachine = EM_AMDGPU, kAlignment = 1;

  template <typename... Arguments>
  using Call = LibraryCall<Hip, Arguments...>;

  static std::string Explain(Status status) {
    // HIP remembers a failure until asked, and the next library to ask would take the blame.
    if (auto forget = reinterpret_cast<Status (*)()>(FindLoaded(kFile, "hipGetLastError"))) {
      forget();
    }
    auto text = reinterpret_cast<const char* (*)(Status)>(FindLoaded(kFile, "hipGetErrorString"));
    return "HIP error " + std::to_string(status) + ": " + (text ? text(status) : "");
  }

  // A launch counts the threads along each axis in 32 bits.
  static std::array<int64_t, 3> MostBlocks(int64_t threads) {
    return {UINT32_MAX / threads, UINT32_MAX, UINT32_MAX};
  }

  static ffi::Error CurrentDevice(Device* device) {
    static Call<int*> get_device("hipGetDevice");
    int number = 0;
    ffi::Error error = get_device(&number);
    *device = number;
    return error;
  }

  static ffi::Error Load(const Routine& routine, Function* function) {
    static Call<Module*, const void*> load("hipModuleLoadData");
    static Call<Function*, Module, const char*> find("hipModuleGetFunction");
    static Call<Module> unload("hipModuleUnload");
    Module module = nullptr;
    if (ffi::Error error = load(&module, routine.code_object.data()); error.failure()) return error;
    ffi::Error error = find(function, module, routine.name.c_str());
    if (error.failure()) unload(module);
    return error;
  }

  static ffi::Error Encode(const Boxing&, void*, TensorMap*) {
    return ffi::Error::InvalidArgument("AMD kernels take no tensor maps");
  }
};

}  // namespace

HandlerParts RocmHandler() { return CallSite<Hip>::MakeHandler(); }

}  // namespace mxmma::gpu
