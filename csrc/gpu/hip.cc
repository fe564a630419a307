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
  static constexpr int kMachine = 224, kAlignment = 1;  // EM_AMDGPU.
  static constexpr int kAsicRevision = 10012;           // In hipDeviceAttribute_t.
  // The first byte of a code object's flags, EF_AMDGPU_MACH, names its chip.
  static constexpr size_t kChipAt = offsetof(ElfHeader, flags);
  static constexpr char kGfx1250 = '\x49', kGfx1250Strict = '\xeb';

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

  static ffi::Error Revision(int device, int* revision) {
    static Call<int*, int, int> get_attribute("hipDeviceGetAttribute");
    return get_attribute(revision, kAsicRevision, device);
  }

  // ROCm may call gfx1250's first silicon plain gfx1250. It then takes code that the silicon cannot
  // run, and refuses code for gfx1250-strict, which every gfx1250 can run.
  static ffi::Error LoadModule(const std::string& code_object, Module* module) {
    static Call<Module*, const void*> load("hipModuleLoadData");
    const char chip = code_object[kChipAt];
    if (chip == kGfx1250) {
      Device device = 0;
      int revision = 0;
      if (ffi::Error error = CurrentDevice(&device); error.failure()) return error;
      if (ffi::Error error = Revision(device, &revision); error.failure()) return error;
      if (revision == 0) {
        return ffi::Error(ffi::ErrorCode::kFailedPrecondition,
                          "this GPU is gfx1250's first silicon; compile for gfx1250-strict");
      }
    }
    ffi::Error error = load(module, code_object.data());
    if (error.success() || chip != kGfx1250Strict) return error;
    auto renamed = std::make_unique<std::string>(code_object);
    (*renamed)[kChipAt] = kGfx1250;
    error = load(module, renamed->data());
    if (error.success()) renamed.release();  // HIP keeps its address, and modules stay for good.
    return error;
  }

  static ffi::Error Load(const Routine& routine, Function* function) {
    static Call<Function*, Module, const char*> find("hipModuleGetFunction");
    static Call<Module> unload("hipModuleUnload");
    Module module = nullptr;
    if (ffi::Error error = LoadModule(routine.code_object, &module); error.failure()) return error;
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

int AmdRevision(int device) {
  int revision = 0;
  return Hip::Revision(device, &revision).success() ? revision : 0;
}

}  // namespace mxmma::gpu
