#include <algorithm>
#include <cmath>
#include <optional>

#include "cpu/across_driver.h"
#include "cpu/call.h"
#include "cpu/driver.h"
#include "cpu/parallel.h"
#include "cpu/quantize_driver.h"

namespace mxmma::cpu {
namespace {

// A value that bfloat16 cannot hold becomes NaN, so that its sums are suspect. So does a denormal,
// which bfloat16 instructions would take for zero.
void TabulateNibbles(Format& format) {
  ScopedDenormals denormals;
  for (int byte = 0; byte < 256; ++byte) {
    for (int code = 0; code < 16; ++code) {
      const float element = format.values[code];
      const float value = format.is_affine() ? element - byte : element * format.scales[byte];
      const uint32_t bits = Load<uint32_t>(&value);
      const bool is_lost = bits & 0xffff || std::fpclassify(value) == FP_SUBNORMAL;
      const uint32_t top = is_lost ? 0x7fc0 : bits >> 16;
      format.nibbles[byte][0][code] = top & 255;
      format.nibbles[byte][1][code] = top >> 8;
      format.whole_nibbles[byte][code] = top;
    }
  }
}

Format ReadFormat(const Call& call, const std::string& operand) {
  const auto element = call.Attribute<Element>(operand + "_element");
  const auto block = call.Attribute<int32_t>(operand + "_block");
  // The value of each code, if elements are narrow, and then that of each scale byte, if any.
  const auto table = call.Attribute<Table>(operand + "_table");
  Require(IsWideFloat(element) || IsNarrow(element), "no kernel reads this element type");
  const auto scale = call.Attribute<Element>(operand + "_scale_element");
  const Zero zero = call.Has(operand + "_zero_point") ? Zero::kPoint
                    : call.Has(operand + "_offset")   ? Zero::kOffset
                                                      : Zero::kNone;
  const bool has_scale_bytes =
      IsNarrow(element) && scale.bits == 8 && (block == kStep || block == kStep / 2);
  const bool is_fp8 = element.bits == 8 && !element.is_integer() && IsWideFloat(scale) &&
                      scale.bits == 32 && block == kLongBlock;
  const bool is_affine =
      element.is_integer() && IsWideFloat(scale) &&
      (block == kStep || block == 2 * kStep || block == kLongBlock || block == kRowBlock);
  Require((block == 0 && scale.bits == 0) || has_scale_bytes || is_fp8 || is_affine,
          "no kernel reads this block size with these scales");
  Require((zero != Zero::kNone) == (is_affine && element.min_count == 0),
          "only unsigned elements under wide scales have a zero, and they all do");
  Require(-128 <= element.min_count && element.min_count <= 0 && element.max_count >= 0 &&
              element.max_count <= 255 + element.min_count &&
              (!element.has_counts() || element.bits < 8 ||
               (element.bits == 8 && element.is_integer())),
          "an element's counts do not fit a byte");
  const size_t codes = IsNarrow(element) ? 1 << element.bits : 0;
  Require(table.size() == codes + (has_scale_bytes ? 256 : 0),
          "a format's table has the wrong length");

  Format format = {element, block, false, scale, zero};
  format.scales[0] = 1;
  std::copy(table.begin(), table.begin() + codes, format.values);
  std::copy(table.begin() + codes, table.end(), format.scales);
  format.has_exponent_scale = has_scale_bytes && format.scales[1] == 0x1p-126f;
  if (element.has_counts() && element.bits < 8) {
    for (size_t code = 0; code < codes; ++code) {
      format.counts[code] = std::lrint(format.values[code] / format.unit());
    }
  }
  if (element.bits == 4) TabulateNibbles(format);
  return format;
}

struct OperandSlots {
  OperandBuffers operator()(const Addresses& at) const {
    return {at[data],  at[scales], at[index], reinterpret_cast<const float*>(at[global_scales]),
            at[zeros], scale_bytes};
  }

  Slot data, scales, index, global_scales, zeros;
  int64_t scale_bytes;
};

OperandSlots TakeOperand(Call& call, const std::string& name, const Format& format, int64_t k,
                         bool sparse, int64_t matrices, int64_t rows) {
  auto take = [&](const char* suffix, int64_t row_bytes) {
    return row_bytes ? call.Input(name + suffix, {matrices, rows, row_bytes}) : Slot{};
  };
  const OperandBuffers none;
  const Matrix view = View(format, k, sparse, none);
  const int64_t global_scale_bytes = call.Has(name + "_global_scale") ? sizeof(float) : 0;
  OperandSlots slots = {take("", view.row_bytes), take("_scale", view.scale_row_bytes),
                        take("_index", view.index_row_bytes),
                        take("_global_scale", global_scale_bytes)};
  if (format.zero == Zero::kOffset) slots.zeros = take("_offset", view.scale_row_bytes);
  if (format.zero == Zero::kPoint)
    slots.zeros = take("_zero_point", view.scale_row_bytes / (format.scale.bits / 8));
  slots.scale_bytes = matrices * rows * view.scale_row_bytes;
  return slots;
}

class Matmul {
 public:
  explicit Matmul(Call& call);
  void operator()(const Addresses& at, int64_t threads) const;

 private:
  void ReadShapes(const Call& call);
  void TakeBuffers(Call& call);
  void TakeUnrounded(Call& call);
  Memory Round(OperandBuffers& a, int64_t threads) const;
  Grouping Group(const Addresses& at) const;

  const InstructionSet& set_;
  Element out_, bias_type_;
  // Across blocks, `a` has n columns and the result has k.
  bool sparse_, across_;
  int64_t m_, n_, k_, groups_, segments_, interleaved_;
  // How many matrices each batch has.
  int64_t a_matrices_ = 1, b_matrices_ = 1, biases_ = 1, matrices_ = 1;
  std::vector<BatchAxis> batch_;
  Stack stack_;
  struct {
    OperandSlots a, b;
    Slot bias, out, index, ends, matrices, spans;
  } slots_ = {};
  // Where `a` comes as wide floats, how the call rounds it.
  std::optional<Sweep> source_;
  Format a_, b_;
};

Matmul::Matmul(Call& call)
    : set_(FindInstructionSet(call)),
      out_(call.Attribute<Element>("out_element")),
      bias_type_(call.Attribute<Element>("bias_element")),
      sparse_(call.Attribute<bool>("sparse")),
      across_(call.Attribute<bool>("across")),
      groups_(call.Attribute<int64_t>("groups")),
      segments_(call.Attribute<int64_t>("segments")),
      interleaved_(call.Attribute<int64_t>("interleaved")),
      a_(ReadFormat(call, "a")),
      b_(ReadFormat(call, "b")) {
  ReadShapes(call);
  Require(!sparse_ || (b_.block == 0 && b_.bits != 6), "sparse elements must be plain");
  const bool integers = a_.is_integer() && b_.is_integer() && !a_.block && !b_.block;
  for (Element type : {out_, bias_type_}) {
    Require(integers ? type.is_integer() && type.bits == 32 : IsWideFloat(type),
            "the type of the result or of the bias does not suit the operands");
  }
  Require(!integers || !(call.Has("a_global_scale") || call.Has("b_global_scale")),
          "integers have no scales");

  const bool is_stacked = call.Has("index") || call.Has("ends");
  stack_ =
      is_stacked ? Stack{groups_, call.Attribute<int64_t>("biases")} : Stack{b_matrices_, biases_};
  Require(Min(groups_, segments_) > 0 && stack_.biases > 0, "a table or a stack is empty");
  Require(matrices_ == 1 || !(call.Has("ends") || call.Has("spans")), "ragged rows have no batch");
  Require(interleaved_ > 0 && b_matrices_ % interleaved_ == 0 && (interleaved_ == 1 || !is_stacked),
          "the matrices that take turns are not the batch's");
  if (across_) {
    Require(IsWideFloat(a_) && !sparse_,
            "a product across blocks takes wide floats and dense rows");
    for (const char* name : {"a_global_scale", "bias", "index", "spans"}) {
      if (call.Has(name)) Refuse(std::string("a product across blocks takes no ") + name);
    }
  }
  TakeBuffers(call);
}

void Matmul::ReadShapes(const Call& call) {
  // Shapes are (*batch, rows, k), in elements.
  const auto a_shape = call.Attribute<Integers>("a_shape");
  const auto b_shape = call.Attribute<Integers>("b_shape");
  const auto bias_batch = call.Attribute<Integers>("bias_batch");
  const size_t rank = a_shape.size();
  Require(bias_batch.size() + 2 == rank && b_shape.size() == rank, "the operands' ranks differ");
  for (size_t i = 0; i < rank; ++i) {
    BatchAxis axis = {a_shape[i], b_shape[i], i < rank - 2 ? bias_batch[i] : 1};
    Require(std::min({axis.a, axis.b, axis.bias}) > 0 && axis.size() < int64_t{1} << 56,
            "a dimension is out of range");
    if (i >= rank - 2) continue;
    for (int64_t extent : {axis.a, axis.b, axis.bias}) {
      Require(extent == 1 || extent == axis.size(), "the batches do not broadcast");
    }
    Require(!__builtin_mul_overflow(matrices_, axis.size(), &matrices_), "the sizes overflow");
    a_matrices_ *= axis.a;
    b_matrices_ *= axis.b;
    biases_ *= axis.bias;
    batch_.push_back(axis);
  }
  m_ = a_shape[rank - 2], n_ = b_shape[rank - 2], k_ = b_shape[rank - 1];
  Require(a_shape[rank - 1] == (across_ ? n_ : k_) && k_ % kStep == 0,
          "K must be one multiple of 32, and the contracted sizes equal");
}

void Matmul::TakeBuffers(Call& call) {
  if (call.Attribute<bool>("rounds_a")) {
    TakeUnrounded(call);
  } else {
    slots_.a = TakeOperand(call, "a", a_, across_ ? n_ : k_, false, a_matrices_, m_);
  }
  slots_.b = TakeOperand(call, "b", b_, k_, sparse_, stack_.matrices, n_);
  if (call.Has("bias")) slots_.bias = call.Input("bias", {stack_.biases, n_, bias_type_.bits / 8});
  if (call.Has("index")) {
    slots_.index = call.Input("index", {b_matrices_, sizeof(int32_t)});
  } else if (call.Has("ends")) {
    slots_.ends = call.Input("ends", {segments_, sizeof(int32_t)});
    slots_.matrices = call.Input("matrices", {segments_, sizeof(int32_t)});
  } else if (call.Has("spans")) {
    slots_.spans = call.Input("spans", {groups_, 2, sizeof(int32_t)});
  }
  slots_.out = call.Output(
      "out", {slots_.spans ? groups_ : matrices_, m_, across_ ? k_ : n_, out_.bits / 8});
}

void Matmul::TakeUnrounded(Call& call) {
  const auto input = call.Attribute<Element>("input");
  const Rounding rounding = ReadRounding(call, "rows");
  Require(IsWideFloat(input) && !across_ && a_.has_exponent_scale && !rounding.needs_peaks() &&
              !rounding.has_groups() && rounding.element.bits == a_.bits &&
              rounding.block == a_.block && rounding.stream == kNoStream && !rounding.rotation,
          "a product rounds only to MX formats, and to nearest");
  slots_.a.data = call.Input("a", {a_matrices_, m_, k_, input.bits / 8});
  source_ = {input, 1, a_matrices_ * m_, k_, 1};
  source_->directions = {{false, rounding}};
}

// The memory that it returns holds the rounded operand.
Memory Matmul::Round(OperandBuffers& a, int64_t threads) const {
  Sweep sweep = *source_;
  Direction& rows = sweep.directions[0];
  const int64_t data_bytes = sweep.m * k_ / 8 * a_.bits, scale_bytes = sweep.m * k_ / kStep;
  Memory memory = Allocate(data_bytes + scale_bytes);
  sweep.x = a.data;
  rows.data = reinterpret_cast<uint8_t*>(memory.get()), rows.scale = rows.data + data_bytes;
  a.data = rows.data, a.scales = rows.scale, a.scale_bytes = scale_bytes;
  RunInParallel(QuantizeJob(set_, std::move(sweep), threads), threads);
  return memory;
}

Grouping Matmul::Group(const Addresses& at) const {
  auto table = [&](Slot slot) { return reinterpret_cast<const int32_t*>(at[slot]); };
  if (slots_.index) return Indexed(Batched(batch_, m_, k_), table(slots_.index), stack_);
  if (slots_.ends) {
    return RaggedRows(table(slots_.ends), table(slots_.matrices), segments_, stack_, m_, k_);
  }
  if (slots_.spans) {
    const int unit = std::max({kStep, a_.block % kRowBlock, b_.block % kRowBlock});
    return RaggedContraction(table(slots_.spans), groups_, m_, k_, unit);
  }
  return Batched(batch_, m_, k_);
}

void Matmul::operator()(const Addresses& at, int64_t threads) const {
  const Product product = {a_, b_, out_, m_, n_, k_, sparse_, interleaved_};
  ProductBuffers buffers = {slots_.a(at), slots_.b(at), at[slots_.bias], bias_type_,
                            at[slots_.out]};
  const Memory rounded = source_ ? Round(buffers.a, threads) : nullptr;
  if (across_) {
    const AcrossDriver driver(set_, product, Group(at), buffers, threads);
    RunInParallel(driver, threads);
    return driver.Complete();
  }
  const Driver driver(set_, product, WithSpareRowsApart(set_, product, Group(at)), buffers,
                      threads);
  const Reading reading = driver.WhatItReads();
  RunInParallel(driver, threads, reading.threads > 1 ? Forecast(reading) : Reading{});
}

}  // namespace

Execution PrepareMatmul(Call& call) { return Matmul(call); }

}  // namespace mxmma::cpu
