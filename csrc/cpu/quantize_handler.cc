#include <algorithm>

#include "cpu/call.h"
#include "cpu/parallel.h"
#include "cpu/quantize_driver.h"

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(mxmma::cpu::Grid, ffi::StructMember<int32_t>("bits"),
                                      ffi::StructMember<int32_t>("mantissa_bits"),
                                      ffi::StructMember<int32_t>("min_exponent"),
                                      ffi::StructMember<int32_t>("largest_code"),
                                      ffi::StructMember<float>("largest"),
                                      ffi::StructMember<bool>("is_integer"));
XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(mxmma::cpu::Method, ffi::StructMember<int32_t>("block"),
                                      ffi::StructMember<int32_t>("block_lines"),
                                      ffi::StructMember<int32_t>("shift"),
                                      ffi::StructMember<int32_t>("scale_carry"),
                                      ffi::StructMember<bool>("rounds_scales_up"),
                                      ffi::StructMember<int32_t>("rotation"),
                                      ffi::StructMember<int32_t>("sign_stream"),
                                      ffi::StructMember<int32_t>("stream"));

namespace mxmma::cpu {
namespace {

const char* Name(bool is_columns) { return is_columns ? "columns" : "rows"; }

Grid ReadGrid(const Call& call, const std::string& name) {
  const auto grid = call.Attribute<Grid>(name);
  Require(grid.bits == 8 || grid.bits == 4 || (!grid.is_integer && grid.bits == 6),
          "no kernel rounds to this type");
  Require(0 <= grid.mantissa_bits && grid.mantissa_bits < grid.bits && -32 < grid.min_exponent &&
              grid.min_exponent < 32 && 4 <= grid.largest && grid.largest < 0x1p32f &&
              0 < grid.largest_code && grid.largest_code < 1 << (grid.bits - !grid.is_integer),
          "a type's values are out of range");
  return grid;
}

}  // namespace

Rounding ReadRounding(const Call& call, const std::string& name) {
  Rounding rounding = {call.Attribute<Method>(name), ReadGrid(call, name + "_element")};
  if (call.Attribute<bool>(name + "_has_global_scale")) {
    rounding.scale = ReadGrid(call, name + "_scale");
    Require(rounding.scale.bits == 8 && !rounding.scale.is_integer, "a scale must be a float8");
    Require(rounding.element.bits == 4, "a global scale needs 4-bit elements");
  }
  rounding.group_scale = call.Attribute<Element>(name + "_group_scale");
  rounding.has_zero_point = rounding.element.largest_code >> (rounding.element.bits - 1);
  const bool is_int8 = rounding.element.bits == 8 && !rounding.has_zero_point;
  Require(!rounding.element.is_integer || is_int8 || rounding.has_groups(),
          "these integers need wide scales for groups");
  if (rounding.has_groups()) {
    Require(IsWideFloat(rounding.group_scale) && rounding.element.is_integer &&
                !rounding.has_global_scale(),
            "groups are of integers, under one wide scale");
    Require(
        (rounding.block == kStep || rounding.block == 2 * kStep || rounding.block == kLongBlock) &&
            rounding.block_lines == 1,
        "no kernel has this block size");
  } else if (rounding.has_float_scales()) {
    Require(rounding.element.bits == 8, "a float32 scale needs 8-bit elements");
    Require(rounding.block_lines == 1 || rounding.block_lines == rounding.block,
            "no kernel has this block size");
  } else {
    Require(rounding.block == (rounding.has_global_scale() ? kStep / 2 : kStep) &&
                rounding.block_lines == 1,
            "no kernel has this block size");
  }
  Require(rounding.rotation == 0 || rounding.rotation == kStep || rounding.rotation == kStep / 2,
          "no kernel has this rotation");
  Require(-32 < rounding.shift && rounding.shift <= 0 && 0 <= rounding.scale_carry &&
              rounding.scale_carry < 1 << 23,
          "the scale rule is out of range");
  Require(Min(rounding.stream, rounding.sign_stream) >= kNoStream, "a stream is negative");
  return rounding;
}

namespace {

// A direction is asked for by its output `name + suffix`.
Sweep ReadSweep(const Call& call, const char* suffix) {
  const auto input = call.Attribute<Element>("input");
  // The matrices, their rows and columns, and the peaks of each.
  const auto sizes = call.Attribute<Integers>("sizes");
  Require(IsWideFloat(input), "no kernel reads this input type");
  Require(sizes.size() == 4, "there must be four sizes");
  Require(*std::min_element(sizes.begin(), sizes.end()) > 0, "a size is not positive");
  Sweep sweep = {input, sizes[0], sizes[1], sizes[2], sizes[3], call.Attribute<int64_t>("runs")};
  Require(0 <= sweep.runs && sweep.runs < 1 << 26, "the number of runs is out of range");
  for (const bool is_columns : {false, true}) {
    if (!call.Has(std::string(Name(is_columns)) + suffix)) continue;
    sweep.directions.push_back({is_columns, ReadRounding(call, Name(is_columns))});
  }
  Require(!sweep.directions.empty(), "there is no result for rows or for columns");
  Require(!sweep.runs || sweep.directions.back().is_columns, "only columns have runs");
  return sweep;
}

// The buffers of a `Sweep`, and of its rows and its columns.
struct Slots {
  Slot x, key, origin, cuts;
  struct {
    Slot seeds, peaks, new_peaks, data, scale, global_scale, zero_point;
  } directions[2];
};

// Those of both passes.
Slots TakeInputs(const Sweep& sweep, Call& call) {
  Slots slots = {call.Input("x", {sweep.matrices, sweep.m, sweep.k, sweep.input.bits / 8})};
  if (sweep.runs) slots.cuts = call.Input("cuts", {sweep.matrices, sweep.runs + 1, 4});
  for (const Direction& direction : sweep.directions) {
    const Rounding& rounding = direction.rounding;
    if (rounding.stream != kNoStream || rounding.sign_stream != kNoStream) {
      slots.key = call.Input("key", {sweep.matrices, 8});
    }
  }
  return slots;
}

int64_t PeakCount(const Sweep& sweep, const Direction& direction) {
  return direction.rounding.has_line_peaks() ? sweep.LineCount(direction.is_columns) : sweep.peaks;
}

Slots TakeForPeaks(const Sweep& sweep, Call& call) {
  Slots slots = TakeInputs(sweep, call);
  for (const Direction& direction : sweep.directions) {
    const std::string name = Name(direction.is_columns);
    Require(direction.rounding.needs_peaks(), "this format has no peaks");
    slots.directions[direction.is_columns].new_peaks =
        call.Output(name + "_peaks", {sweep.matrices, PeakCount(sweep, direction), 4});
  }
  return slots;
}

Slots TakeForQuantize(const Sweep& sweep, Call& call) {
  Slots slots = TakeInputs(sweep, call);
  const int64_t matrices = sweep.matrices;
  for (const Direction& direction : sweep.directions) {
    auto& own = slots.directions[direction.is_columns];
    const std::string name = Name(direction.is_columns);
    const Rounding& rounding = direction.rounding;
    const int64_t lines = sweep.LineCount(direction.is_columns);
    const int64_t length = RoundUp(sweep.LineLength(direction.is_columns), kStep);
    own.data = call.Output(name, {matrices, lines, length / 8, rounding.element.bits});
    own.scale = call.Output(name + "_scale", {matrices, lines, rounding.ScaleBytes(length)});
    if (rounding.stream != kNoStream) {
      slots.origin = call.Input("origin", {matrices, 8});
    } else if (call.Has(name + "_seeds")) {
      own.seeds = call.Input(name + "_seeds", {matrices, lines, length / rounding.run(), 4});
    }
    if (rounding.needs_peaks()) {
      own.peaks = call.Input(name + "_peaks", {matrices, PeakCount(sweep, direction), 4});
    }
    if (rounding.has_zero_point) {
      own.zero_point =
          call.Output(name + "_zero_point", {matrices, lines, CeilDiv(length, rounding.block)});
    }
    if (rounding.has_global_scale()) {
      own.global_scale = call.Output(name + "_global_scale", {matrices, lines, 4});
    }
  }
  return slots;
}

Sweep WithData(Sweep sweep, const Slots& slots, const Addresses& at) {
  sweep.x = at[slots.x], sweep.key = at[slots.key], sweep.origin = at[slots.origin];
  sweep.cuts = at[slots.cuts];
  for (Direction& direction : sweep.directions) {
    const auto& own = slots.directions[direction.is_columns];
    direction = {direction.is_columns, direction.rounding,   at[own.seeds],
                 at[own.peaks],        at[own.new_peaks],    at[own.data],
                 at[own.scale],        at[own.global_scale], at[own.zero_point]};
  }
  return sweep;
}

template <typename Job>
Execution Prepare(Call& call, const char* suffix, Slots (*take)(const Sweep&, Call&)) {
  const InstructionSet* set = &FindInstructionSet(call);
  const Sweep sweep = ReadSweep(call, suffix);
  return [set, sweep, slots = take(sweep, call)](const Addresses& at, int64_t threads) {
    RunInParallel(Job(*set, WithData(sweep, slots, at), threads), threads);
  };
}

}  // namespace

Execution PreparePeaks(Call& call) { return Prepare<PeaksJob>(call, "_peaks", TakeForPeaks); }
Execution PrepareQuantize(Call& call) { return Prepare<QuantizeJob>(call, "", TakeForQuantize); }

}  // namespace mxmma::cpu
