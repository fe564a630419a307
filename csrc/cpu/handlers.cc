// The XLA handlers. They trust nothing: every attribute and buffer size is checked here.

#include "cpu/handlers.h"

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "buffers.h"
#include "cpu/dispatch.h"
#include "cpu/driver.h"
#include "cpu/parallel.h"

namespace ffi = xla::ffi;

using mxmma::cpu::Element;
using mxmma::cpu::Rounding;

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(Element, ffi::StructMember<int32_t>("bits"),
                                      ffi::StructMember<int32_t>("exponent_bits"),
                                      ffi::StructMember<int32_t>("min_count"),
                                      ffi::StructMember<int32_t>("max_count"));

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(Rounding, ffi::StructMember<int32_t>("mantissa_bits"),
                                      ffi::StructMember<int32_t>("min_exponent"),
                                      ffi::StructMember<int32_t>("max_exponent"),
                                      ffi::StructMember<int32_t>("largest_code"),
                                      ffi::StructMember<int32_t>("scale_carry"));

namespace mxmma::cpu {
namespace {

using Integers = ffi::Span<const int64_t>;
using Factors = std::initializer_list<int64_t>;
using Table = ffi::Span<const float>;

[[noreturn]] void Refuse(const std::string& message) { throw std::invalid_argument(message); }

void Require(bool condition, const char* message) {
  if (!condition) Refuse(message);
}

// Hands out the buffers by name, each to a kernel that says how much of it it will touch.
class Call {
 public:
  Call(ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary attributes)
      : attributes_(attributes), buffers_(Checked(ReadBuffers(operands, results, attributes))) {}

  template <typename T>
  T Attribute(std::string_view name) const {
    return Checked(attributes_.get<T>(name));
  }

  bool Has(std::string_view name) const { return Find(name) != buffers_.end(); }
  const uint8_t* Input(std::string_view name, Factors bytes) { return Take(name, false, bytes); }
  uint8_t* Output(std::string_view name, Factors bytes) { return Take(name, true, bytes); }

  // A buffer that no kernel took is part of a problem that we would compute wrongly.
  void RequireAllTaken() const {
    if (!buffers_.empty()) Refuse("no kernel takes " + std::string(buffers_[0].name));
  }

 private:
  template <typename T>
  static T Checked(ffi::ErrorOr<T> value) {
    if (value.has_error()) Refuse(value.error().message());
    return std::move(*value);
  }

  std::vector<Buffer>::const_iterator Find(std::string_view name) const {
    return std::find_if(buffers_.begin(), buffers_.end(),
                        [name](const Buffer& buffer) { return buffer.name == name; });
  }

  uint8_t* Take(std::string_view name, bool is_output, Factors factors) {
    const auto found = Find(name);
    if (found == buffers_.end() || found->is_output != is_output) {
      Refuse(std::string(name) + " is missing");
    }
    int64_t bytes = 1;
    for (int64_t factor : factors) {
      Require(!__builtin_mul_overflow(bytes, factor, &bytes), "the sizes overflow");
    }
    if (found->bytes != bytes) {
      Refuse(std::string(name) + " has " + std::to_string(found->bytes) + " bytes; expected " +
             std::to_string(bytes));
    }
    auto* data = static_cast<uint8_t*>(found->data);
    buffers_.erase(found);
    return data;
  }

  ffi::Dictionary attributes_;
  std::vector<Buffer> buffers_;
};

const InstructionSet& FindInstructionSet(const Call& call) {
  const auto name = call.Attribute<std::string_view>("instruction_set");
  for (const InstructionSet* set : InstructionSets()) {
    if (name == set->name) return *set;
  }
  Refuse("this processor cannot run the " + std::string(name) + " kernels");
}

bool IsWideFloat(Element type) {
  return (type.bits == 32 && type.exponent_bits == 8) ||
         (type.bits == 16 && (type.exponent_bits == 8 || type.exponent_bits == 5));
}

bool IsNarrow(Element type) {
  if (type.is_integer()) return type.bits == 4 || type.bits == 8;
  return (type.bits == 4 || type.bits == 6 || type.bits == 8) && type.exponent_bits > 0 &&
         type.exponent_bits <= Min(5, type.bits - 1);
}

void ReadFormat(const Call& call, const std::string& operand, Format& format) {
  const auto element = call.Attribute<Element>(operand + "_element");
  const auto block = call.Attribute<int32_t>(operand + "_block");
  // The value of each code, if elements are narrow, and then that of each scale byte.
  const auto table = call.Attribute<Table>(operand + "_table");
  Require(IsWideFloat(element) || IsNarrow(element), "no kernel reads this element type");
  Require(block == 0 || (IsNarrow(element) && (block == kStep || block == kStep / 2)),
          "no kernel reads this block size");
  Require(-128 <= element.min_count && element.min_count <= 0 && element.max_count >= 0 &&
              element.max_count <= 255 + element.min_count &&
              (!element.has_counts() || element.bits < 8 ||
               (element.bits == 8 && element.is_integer())),
          "an element's counts do not fit a byte");
  const size_t codes = IsNarrow(element) ? 1 << element.bits : 0;
  Require(table.size() == codes + (block ? 256 : 0), "a format's table has the wrong length");

  static_cast<Element&>(format) = element;
  format.block = block;
  format.scales[0] = 1;
  std::copy(table.begin(), table.begin() + codes, format.values);
  std::copy(table.begin() + codes, table.end(), format.scales);
  format.has_exponent_scale = block && format.scales[1] == 0x1p-126f;
  if (element.has_counts() && element.bits < 8) {
    for (size_t code = 0; code < codes; ++code) {
      format.counts[code] = std::lrint(format.values[code] / format.unit());
    }
  }
}

OperandBuffers TakeOperand(Call& call, const std::string& name, const Matrix& view,
                           int64_t matrices, int64_t rows) {
  auto take = [&](const char* suffix, int64_t row_bytes) {
    return row_bytes ? call.Input(name + suffix, {matrices, rows, row_bytes}) : nullptr;
  };
  return {take("", view.row_bytes), take("_scale", view.scale_row_bytes),
          take("_index", view.index_row_bytes)};
}

ffi::Future Matmul(ffi::ThreadPool& pool, Call& call) {
  const auto out_element = call.Attribute<Element>("out_element");
  const bool sparse = call.Attribute<bool>("sparse");
  // Shapes are (*batch, rows, k), in elements.
  const auto a_shape = call.Attribute<Integers>("a_shape");
  const auto b_shape = call.Attribute<Integers>("b_shape");
  const size_t rank = a_shape.size();
  Require(rank >= 2 && b_shape.size() == rank, "the operands' ranks differ");
  int64_t a_matrices = 1, b_matrices = 1, matrices = 1;
  std::vector<BatchAxis> batch;
  for (size_t i = 0; i < rank; ++i) {
    BatchAxis axis = {a_shape[i], b_shape[i]};
    Require(Min(axis.a, axis.b) > 0 && std::max(axis.a, axis.b) < int64_t{1} << 56,
            "a dimension is out of range");
    if (i >= rank - 2) continue;
    Require(axis.a == axis.b || axis.a == 1 || axis.b == 1, "the batches do not broadcast");
    Require(!__builtin_mul_overflow(matrices, axis.size(), &matrices), "the sizes overflow");
    a_matrices *= axis.a;
    b_matrices *= axis.b;
    batch.push_back(axis);
  }

  Product product = {
      {}, {}, out_element, a_shape[rank - 2], b_shape[rank - 2], a_shape[rank - 1], sparse};
  Require(b_shape[rank - 1] == product.k && product.k % kStep == 0,
          "K must be one multiple of 32 in both operands");
  ReadFormat(call, "a", product.a);
  ReadFormat(call, "b", product.b);
  const Format &a = product.a, &b = product.b;
  Require(!sparse || (b.block == 0 && b.bits != 6), "sparse elements must be plain");
  const bool integers = a.is_integer() && b.is_integer() && !a.block && !b.block;
  Require(integers ? out_element.is_integer() && out_element.bits == 32 : IsWideFloat(out_element),
          "the result's type does not suit the operands");

  ProductBuffers buffers = {
      TakeOperand(call, "a", View(a, product.k, false), a_matrices, product.m),
      TakeOperand(call, "b", View(b, product.k, sparse), b_matrices, product.n),
      call.Output("out", {matrices, product.m, product.n, out_element.bits / 8})};
  call.RequireAllTaken();
  return RunInParallel<Driver>(pool, FindInstructionSet(call), product, std::move(batch), buffers,
                               pool.num_threads());
}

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

// Turns a failed check into an XLA error.
template <auto kHandler>
ffi::Future Handle(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                   ffi::Dictionary attributes) {
  try {
    Call call(operands, results, attributes);
    return kHandler(pool, call);
  } catch (const std::invalid_argument& error) {
    ffi::Promise promise;
    ffi::Future future(promise);
    promise.SetError(ffi::Error::InvalidArgument(std::string("jax_mxmma: ") + error.what()));
    return future;
  }
}

auto Binding() {
  return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs();
}

}  // namespace
}  // namespace mxmma::cpu

XLA_FFI_DEFINE_HANDLER_SYMBOL(MxmmaCpuMatmul, mxmma::cpu::Handle<mxmma::cpu::Matmul>,
                              mxmma::cpu::Binding());

XLA_FFI_DEFINE_HANDLER_SYMBOL(MxmmaCpuQuantize, mxmma::cpu::Handle<mxmma::cpu::Quantize>,
                              mxmma::cpu::Binding());
