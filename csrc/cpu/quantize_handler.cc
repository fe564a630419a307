#include "cpu/call.h"
#include "cpu/handlers.h"
#include "cpu/parallel.h"

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(mxmma::cpu::Rounding,
                                      ffi::StructMember<int32_t>("mantissa_bits"),
                                      ffi::StructMember<int32_t>("min_exponent"),
                                      ffi::StructMember<int32_t>("max_exponent"),
                                      ffi::StructMember<int32_t>("largest_code"),
                                      ffi::StructMember<int32_t>("scale_carry"));

namespace mxmma::cpu {
namespace {

struct QuantizeJob {
  static constexpr int64_t kBlocksPerUnit = 1024;

  int64_t threads() const { return Min(max_threads, CeilDiv(units(), 2)); }
  int64_t units() const { return CeilDiv(blocks, kBlocksPerUnit); }
  int64_t grain() const { return 1; }
  std::nullptr_t NewWorkspace() const { return nullptr; }
  void Run(int64_t first_unit, int64_t end_unit, std::nullptr_t) const {
    const int64_t first = first_unit * kBlocksPerUnit;
    set.quantize(quantizer, x + first * kStep * quantizer.input.bits / 8,
                 Min(end_unit * kBlocksPerUnit, blocks) - first, seeds ? seeds + first : nullptr,
                 data + first * kStep * quantizer.element.bits / 8, scale + first);
  }

  const InstructionSet& set;
  Quantizer quantizer;
  int64_t blocks;
  const uint8_t* x;
  const uint32_t* seeds;
  uint8_t* data;
  uint8_t* scale;
  int64_t max_threads;
};

ffi::Future Quantize(ffi::ThreadPool& pool, Call& call) {
  const auto input = call.Attribute<Element>("input"), element = call.Attribute<Element>("element");
  const auto rounding = call.Attribute<Rounding>("rounding");
  const auto blocks = call.Attribute<int64_t>("blocks");
  Require(IsWideFloat(input) && IsNarrow(element) && (element.bits == 8 || !element.is_integer()),
          "no kernel converts between these types");
  Require(0 <= rounding.mantissa_bits && rounding.mantissa_bits < element.bits &&
              -64 < rounding.min_exponent && rounding.min_exponent <= rounding.max_exponent &&
              rounding.max_exponent < 64,
          "the rounding is out of range");
  Require(blocks > 0, "there is nothing to quantise");
  const uint8_t* seeds = call.Has("seeds") ? call.Input("seeds", {blocks, 4}) : nullptr;
  const QuantizeJob job = {FindInstructionSet(call),
                           {input, element, rounding},
                           blocks,
                           call.Input("x", {blocks, kStep * input.bits / 8}),
                           reinterpret_cast<const uint32_t*>(seeds),
                           call.Output("data", {blocks, kStep * element.bits / 8}),
                           call.Output("scale", {blocks}),
                           pool.num_threads()};
  call.RequireAllTaken();
  return RunInParallel<QuantizeJob>(pool, job);
}

}  // namespace
}  // namespace mxmma::cpu

XLA_FFI_DEFINE_HANDLER_SYMBOL(MxmmaCpuQuantize, mxmma::cpu::Handle<mxmma::cpu::Quantize>,
                              mxmma::cpu::Binding());
