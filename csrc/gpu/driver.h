// What the launcher asks of a vendor's driver.
//
// A driver's functions come from the library that JAX's plugin has loaded. So building and
// importing need neither ROCm nor CUDA, and XLA's streams mean something to those functions.
//
// A driver is a struct with these static members:
//
//   kMachine, kMachineName     what the ELF header of its code objects says
//   kAlignment                 what its kernels need of a buffer's address
//   kLaunch                    the name of its function that launches a kernel
//   MostBlocks(threads)        the largest grid
//   CurrentDevice(&device)     the calling thread's, which XLA sets before it calls a handler
//   Load(routine, &function)   loads it on the current device for good: a launch may still be
//                              queued, or recorded in a graph, when its executable goes
//   Encode(boxing, at, &map)   makes a tensor map, on the host alone

#pragma once

#include <dlfcn.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <string>
#include <tuple>

#include "xla/ffi/api/ffi.h"

namespace mxmma::gpu {

namespace ffi = xla::ffi;

using Device = uintptr_t;
using Function = struct OpaqueFunction*;
using Module = struct OpaqueModule*;
using Stream = struct OpaqueStream*;
using Status = int;  // Success is 0.

// A kernel of a code object.
struct Routine {
  std::string code_object, name;
  uint32_t shared_bytes;

  bool operator<(const Routine& other) const {
    return std::tie(code_object, name, shared_bytes) <
           std::tie(other.code_object, other.name, other.shared_bytes);
  }
};

struct Geometry {
  std::array<uint32_t, 3> grid;
  uint32_t threads, shared_bytes;
};

// A buffer as a row-major matrix of bytes, and the box that a kernel copies from it.
struct Boxing {
  int64_t rows, row_bytes, box_rows, box_bytes;
};

struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

// Null unless the library is loaded already.
inline void* FindLoaded(const char* library, const char* name) {
  void* handle = dlopen(library, RTLD_NOW | RTLD_NOLOAD);
  return handle ? dlsym(handle, name) : nullptr;
}

// A function of a library, looked up on first use. Calling it gives an XLA error.
//
// `Library` has its file's name, kFile; what brings that, kNeeds; and Explain(status).
template <class Library, typename... Arguments>
class LibraryCall {
 public:
  constexpr explicit LibraryCall(const char* name) : name_(name) {}

  ffi::Error operator()(Arguments... arguments) {
    void* address = address_.load();
    if (!address) address_ = address = FindLoaded(Library::kFile, name_);
    if (!address) {
      return ffi::Error(ffi::ErrorCode::kFailedPrecondition, std::string("this process has no ") +
                                                                 Library::kFile + " with " + name_ +
                                                                 "; " + Library::kNeeds);
    }
    const Status status = reinterpret_cast<Status (*)(Arguments...)>(address)(arguments...);
    if (status == 0) return ffi::Error::Success();
    return ffi::Error::Internal(std::string(name_) + " failed with " + Library::Explain(status));
  }

 private:
  const char* name_;
  std::atomic<void*> address_{nullptr};
};

// Both vendors' launches take the same arguments. `arguments` has the address of each value.
template <class Driver>
ffi::Error Enqueue(Function function, const Geometry& geometry, Stream stream, void** arguments) {
  static LibraryCall<Driver, Function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                     unsigned, Stream, void**, void**>
      launch(Driver::kLaunch);
  const auto [x, y, z] = geometry.grid;
  return launch(function, x, y, z, geometry.threads, 1, 1, geometry.shared_bytes, stream, arguments,
                /*extra=*/nullptr);
}

}  // namespace mxmma::gpu
