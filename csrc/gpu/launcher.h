// The stages of handler.h, over any driver of driver.h.

#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <string_view>
#include <utility>
#include <vector>

#include "buffers.h"
#include "gpu/driver.h"
#include "gpu/handler.h"

namespace mxmma::gpu {

// The start of a 64-bit ELF file. macOS has no <elf.h>.
struct ElfHeader {
  char ident[16];
  uint16_t type, machine;
  uint32_t version;
  uint64_t entry, phoff, shoff;
  uint32_t flags;
  uint16_t ehsize, phentsize, phnum, shentsize, shnum, shstrndx;
};

// Drivers take no length, and trust the header. Its two tables are the last things in the file.
inline bool IsWholeElf(std::string_view bytes, int machine) {
  ElfHeader header;
  if (bytes.size() < sizeof header) return false;
  std::memcpy(&header, bytes.data(), sizeof header);
  auto fits = [&](size_t start, size_t count, size_t each) {
    return start <= bytes.size() && count * each <= bytes.size() - start;
  };
  return std::memcmp(header.ident, "\177ELF", 4) == 0 && header.machine == machine &&
         fits(header.shoff, header.shnum, header.shentsize) &&
         fits(header.phoff, header.phnum, header.phentsize);
}

inline bool Describes(const Boxing& x, int64_t bytes) {
  return x.row_bytes > 0 && bytes % x.row_bytes == 0 && bytes / x.row_bytes == x.rows &&
         x.box_rows > 0 && x.box_rows <= 256 && (x.box_bytes == 64 || x.box_bytes == 128);
}

// A routine and its function on each device. Call sites that carry the same one share it.
template <class Driver>
class Loaded {
 public:
  static Loaded& Get(Routine routine) {
    static std::mutex mutex;
    // Never destroyed: XLA's threads may outlive static destructors.
    static auto& all = *new std::map<Routine, Loaded>;
    std::lock_guard lock(mutex);
    auto [entry, is_new] = all.try_emplace(std::move(routine));
    if (is_new) entry->second.routine_ = &entry->first;
    return entry->second;
  }

  // Loads it if this is the device's first use. A failure is not remembered.
  ffi::Error OnCurrentDevice(Function* function) {
    Device device = 0;
    if (ffi::Error error = Driver::CurrentDevice(&device); error.failure()) return error;
    std::lock_guard lock(mutex_);
    if (auto found = functions_.find(device); found != functions_.end()) {
      *function = found->second;
      return ffi::Error::Success();
    }
    ffi::Error error = Driver::Load(*routine_, function);
    if (error.success()) functions_[device] = *function;
    return error;
  }

 private:
  const Routine* routine_ = nullptr;
  std::mutex mutex_;
  std::map<Device, Function> functions_;
};

template <class Driver>
class CallSite {
 public:
  static inline ffi::TypeId id = {};

  static HandlerParts MakeHandler() {
    XLA_FFI_DEFINE_HANDLER(instantiate, Instantiate,
                           ffi::Ffi::BindInstantiate().RemainingArgs().RemainingRets().Attrs());
    XLA_FFI_DEFINE_HANDLER(initialize, Initialize,
                           ffi::Ffi::BindInitialize()
                               .template Ctx<ffi::State<CallSite>>()
                               .RemainingArgs()
                               .RemainingRets()
                               .Attrs());
    XLA_FFI_DEFINE_HANDLER(execute, Execute,
                           ffi::Ffi::Bind()
                               .template Ctx<ffi::PlatformStream<Stream>>()
                               .template Ctx<ffi::State<CallSite>>()
                               .RemainingArgs()
                               .RemainingRets()
                               .Attrs(),
                           {ffi::Traits::kCmdBufferCompatible});
    static constexpr XLA_FFI_TypeInfo kInfo = ffi::MakeTypeInfo<CallSite>();
    return {instantiate, initialize, execute, &id, &kInfo};
  }

 private:
  // Runs once for each call site, with no device.
  static ffi::ErrorOr<std::unique_ptr<CallSite>> Instantiate(ffi::RemainingArgs, ffi::RemainingRets,
                                                             ffi::Dictionary attributes) {
    auto site = std::make_unique<CallSite>();
    if (ffi::Error error = site->Read(attributes); error.failure()) return ffi::Unexpected(error);
    return site;
  }

  // Runs before every execution, and outside any command buffer's capture, so it does the loading.
  static ffi::Error Initialize(CallSite* site, ffi::RemainingArgs, ffi::RemainingRets,
                               ffi::Dictionary) {
    Function function;
    return site->Labelled(site->routine_->OnCurrentDevice(&function));
  }

  // Only enqueues, which is what makes it safe to capture in a command buffer. A launch copies its
  // tensor maps, and XLA captures it again whenever one of its buffers has moved.
  static ffi::Error Execute(Stream stream, CallSite* site, ffi::RemainingArgs operands,
                            ffi::RemainingRets results, ffi::Dictionary) {
    return site->Labelled(site->Launch(stream, operands, results));
  }

  ffi::Error Read(ffi::Dictionary attributes) {
    ffi::ErrorOr<std::vector<Buffer>> buffers = ListBuffers(attributes);
    if (buffers.has_error()) return buffers.error();
    buffers_ = std::move(*buffers);
    // Whatever is missing is empty, and is refused below or by the driver.
    auto get = [&](std::string_view key, auto missing) {
      const auto found = attributes.get<decltype(missing)>(key);
      return found.has_value() ? *found : missing;
    };
    auto refuse = [&](const std::string& reason) {
      return Labelled(ffi::Error::InvalidArgument(reason));
    };
    const std::string name(get("name", std::string_view()));
    label_ = "jax_mxmma kernel " + name + " for " + std::string(get("chip", std::string_view()));

    const auto code_object = get("code_object", std::string_view());
    if (!IsWholeElf(code_object, Driver::kMachine)) {
      return refuse(std::string("code_object is not a whole ") + Driver::kMachineName +
                    " ELF file");
    }
    const auto grid = get("grid", ffi::Span<const int64_t>());
    const int64_t threads = get("threads", int64_t{0}), shared = get("shared_bytes", int64_t{0});
    bool fits = grid.size() == 3 && threads > 0 && threads <= 1024;
    for (int axis = 0; fits && axis < 3; ++axis) {
      fits = grid[axis] > 0 && grid[axis] <= Driver::MostBlocks(threads)[axis];
      geometry_.grid[axis] = grid[axis];
    }
    if (!fits) return refuse("expected 1 to 1024 threads, and three axes that a grid can have");
    if (shared < 0 || shared > INT32_MAX) return refuse("shared_bytes is out of range");
    geometry_.threads = threads, geometry_.shared_bytes = shared;

    const auto maps = get("tensor_maps", ffi::Span<const int64_t>());
    for (size_t i = 0; 4 * i < maps.size(); ++i) {
      const int64_t* x = maps.begin() + 4 * i;
      if (maps.size() % 4 || i >= buffers_.size() ||
          !Describes(boxings_.emplace_back(Boxing{x[0], x[1], x[2], x[3]}), buffers_[i].bytes)) {
        return refuse("tensor map " + std::to_string(i) + " does not describe its buffer");
      }
    }
    routine_ = &Loaded<Driver>::Get({std::string(code_object), name, geometry_.shared_bytes});
    return ffi::Error::Success();
  }

  ffi::Error Launch(Stream stream, ffi::RemainingArgs operands, ffi::RemainingRets results) const {
    // The kernel's bounds are compiled in, so a buffer of another size must never reach it.
    ffi::ErrorOr<std::vector<void*>> addresses = Locate(buffers_, operands, results);
    if (addresses.has_error()) return addresses.error();
    std::vector<TensorMap> maps(boxings_.size());
    std::vector<void*> arguments(buffers_.size());
    for (size_t i = 0; i < arguments.size(); ++i) {
      void*& address = (*addresses)[i];
      if (reinterpret_cast<uintptr_t>(address) % Driver::kAlignment) {
        return ffi::Error::InvalidArgument(buffers_[i].name + " is not aligned to " +
                                           std::to_string(Driver::kAlignment) + " bytes");
      }
      arguments[i] = &address;
      if (i >= maps.size()) continue;
      // A map holds the address, so it serves only this launch.
      arguments[i] = &maps[i];
      if (ffi::Error error = Driver::Encode(boxings_[i], address, &maps[i]); error.failure()) {
        return error;
      }
    }
    Function function;
    if (ffi::Error error = routine_->OnCurrentDevice(&function); error.failure()) return error;
    return Enqueue<Driver>(function, geometry_, stream, arguments.data());
  }

  ffi::Error Labelled(const ffi::Error& error) const {
    return error.success() ? error : ffi::Error(*error.errc(), label_ + ": " + error.message());
  }

  Loaded<Driver>* routine_;
  std::string label_;
  Geometry geometry_;
  std::vector<Buffer> buffers_;
  std::vector<Boxing> boxings_;
};

}  // namespace mxmma::gpu
