#include "cpu/handlers.h"

#include <sys/mman.h>

#include <memory>
#include <new>

#include "cpu/call.h"

namespace mxmma::cpu {
namespace {

struct CallSite {
  static inline ffi::TypeId id = {};

  std::vector<Buffer> listed;
  Execution execute;
};

// Turns a failed check into an XLA error.
template <typename Action>
ffi::Error Attempt(Action action) {
  try {
    action();
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(std::string("jax_mxmma: ") + error.what());
  } catch (const std::bad_alloc&) {
    return {ffi::ErrorCode::kResourceExhausted, "jax_mxmma: no memory for a workspace"};
  }
}

template <auto kPrepare>
ffi::ErrorOr<std::unique_ptr<CallSite>> Instantiate(ffi::RemainingArgs, ffi::RemainingRets,
                                                    ffi::Dictionary attributes) {
  auto site = std::make_unique<CallSite>();
  const ffi::Error error = Attempt([&] {
    site->listed = Checked(ListBuffers(attributes));
    Call call(attributes, site->listed);
    site->execute = kPrepare(call);
    call.RequireAllTaken();
  });
  if (error.failure()) return ffi::Unexpected(error);
  return site;
}

// XLA maps a large result afresh for each call, and faulting it in by small pages can take as long
// as computing it. Only pages that the kernel will write whole are asked for.
void AskForHugePages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPage = 2 << 20;
  const uintptr_t start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t first = (start + kPage - 1) & -kPage, end = (start + bytes) & -kPage;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

ffi::Error Execute(ffi::ThreadPool pool, CallSite* site, ffi::RemainingArgs operands,
                   ffi::RemainingRets results, ffi::Dictionary) {
  return Attempt([&] {
    const Addresses at = {Checked(Locate(site->listed, operands, results))};
    for (size_t i = 0; i < at.all.size(); ++i) {
      if (site->listed[i].is_output) AskForHugePages(at.all[i], site->listed[i].bytes);
    }
    site->execute(at, pool.num_threads());
  });
}

// XLA calls a handler when it is registered, and by then the type of its state must be. Python
// cannot see to that: when the CPU platform starts, JAX registers the waiting handlers before the
// types.
XLA_FFI_Error* RegisterState(const XLA_FFI_Api* api) {
  static constexpr XLA_FFI_TypeInfo kInfo = ffi::MakeTypeInfo<CallSite>();
  // Another copy of this library needs another name.
  static const std::string name =
      "jax_mxmma_" + std::to_string(reinterpret_cast<uintptr_t>(&kInfo));
  if (CallSite::id.type_id != XLA_FFI_UNKNOWN_TYPE_ID.type_id) return nullptr;
  return ffi::Ffi::RegisterTypeId(api, name, &CallSite::id, &kInfo);
}

template <auto kPrepare>
XLA_FFI_Error* FirstStage(XLA_FFI_CallFrame* frame) {
  static auto* const handler = ffi::Ffi::BindInstantiate()
                                   .RemainingArgs()
                                   .RemainingRets()
                                   .Attrs()
                                   .To(Instantiate<kPrepare>)
                                   .release();
  if (XLA_FFI_Error* error = RegisterState(frame->api)) return error;
  return handler->Call(frame);
}

}  // namespace
}  // namespace mxmma::cpu

using namespace mxmma::cpu;

XLA_FFI_Error* MxmmaCpuMatmul(XLA_FFI_CallFrame* frame) { return FirstStage<PrepareMatmul>(frame); }
XLA_FFI_Error* MxmmaCpuPeaks(XLA_FFI_CallFrame* frame) { return FirstStage<PreparePeaks>(frame); }
XLA_FFI_Error* MxmmaCpuQuantize(XLA_FFI_CallFrame* frame) {
  return FirstStage<PrepareQuantize>(frame);
}
XLA_FFI_DEFINE_HANDLER_SYMBOL(MxmmaCpuExecute, Execute,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Ctx<ffi::State<CallSite>>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attrs());
