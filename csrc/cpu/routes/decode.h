// Rows of an operand to their scaled values, as floats.

#pragma once

#include <type_traits>

#include "cpu/routes/affine.h"

namespace mxmma::cpu {
namespace {

// Puts one run of kept values in their places among kStep. Two in one place add up. As a
// template, this gives way to an instruction set's own.
template <typename = void>
MXMMA_INLINE void Densify(Run kept, uint32_t index, Run (&dense)[2]) {
  MXMMA_UNROLL
  for (int v = 0; v < kStep / kLanes; ++v) {
    const Ints column = LaneIndex() + v * kLanes;
    auto pick = [&](Ints which) {
      Ints position = (Ints)(Splat<Words>(index) >> (Words)(2 * which)) & 3;
      Floats value = Permute(kept.v[v / 2], which & (kLanes - 1));
      return Select(position == (column & 3), value, Floats{});
    };
    dense[v / kRunVectors].v[v % kRunVectors] =
        pick((column >> 2) * 2) + pick((column >> 2) * 2 + 1);
  }
}

// A scale that could take elements below the normal range, where they would lose bits, becomes NaN
// and so suspect.
MXMMA_INLINE float CheckedScale(const Format& format, const uint8_t* bytes) {
  const float scale = Load<float>(bytes);
  return __builtin_fabsf(scale) * format.unit() >= 0x1p-126f || scale == 0 ? scale : kNan;
}

template <int kBlock, typename Decoder, typename Sink>
void DecodeRowsWith(Decoder decode, Matrix x, int rows, int k, Sink sink) {
  const int64_t ahead = rows * x.row_bytes;

  const float* scales = x.format->scales;
  for (int row = 0; row < rows; ++row) {
    const uint8_t *data = x.data + row * x.row_bytes,
                  *scale_bytes = x.scales + row * x.scale_row_bytes;
    if (kBlock) Prefetch(scale_bytes, rows * x.scale_row_bytes);
    Run values[2];
    if (kBlock == 0 && x.is_sparse()) {
      const uint8_t* index = x.index + row * x.index_row_bytes;
      Prefetch(index, rows * x.index_row_bytes);
      for (int64_t step = 0; step < k / kStep; ++step, data += kRun * Decoder::kBits / 8) {
        Prefetch(data, ahead);
        Run kept = decode(data, 0);
        for (Floats& value : kept.v) value *= decode.factor;
        Densify(kept, Load<uint32_t>(index + 4 * step), values);
        sink(row, step * kStep, values);
      }
      continue;
    }
    Floats scale = {};
    for (int64_t step = 0; step < k / kStep; ++step, data += kStep * Decoder::kBits / 8) {
      Prefetch(data, ahead);
      if (Decoder::kBits == 32) Prefetch(data, ahead + 64);
      if (kBlock == kLongBlock && step % (kLongBlock / kStep) == 0) {
        scale = Splat<Floats>(CheckedScale(*x.format, scale_bytes) * decode.factor);
        scale_bytes += sizeof(float);
      }
      MXMMA_UNROLL
      for (int run = 0; run < 2; ++run) {
        values[run] = decode(data, run);
        if constexpr (Decoder::kBits <= 8) {
          if constexpr (kBlock != kLongBlock) {
            const int byte = kBlock ? scale_bytes[kBlock == kRun ? 2 * step + run : step] : 0;
            scale = Splat<Floats>(scales[byte]) * decode.factor;
          }
          for (Floats& value : values[run].v) value *= scale;
        }
      }
      sink(row, step * kStep, values);
    }
  }
}

// As DecodeRows, but nibbles come in the order of NibbleSource.
template <typename Decoder, typename Sink>
void DecodeAffineRows(const Decoder decode, const Matrix& x, int rows, int k, Sink sink) {
  constexpr int kSteps = 16, kStepBytes = kStep * Decoder::kBits / 8;
  constexpr int kTerms = Decoder::kCentring | kScaleTerm | (Decoder::kHasZero ? kRestTerm : 0);
  const BlockReader reader(x, rows * x.scale_row_bytes);
  for (int first = 0; first < k; first += kSteps * kStep) {
    const Matrix part = x.At(0, first);
    const int steps = Min(kSteps, (k - first) / kStep);
    for (int row = 0; row < rows; ++row) {
      const uint8_t* data = part.data + row * x.row_bytes;
      Affines<kSteps> affines;
      affines.Read<Decoder::kHasZero>(reader, part.scales + row * x.scale_row_bytes, steps * kStep);
      for (int i = 0; i < steps * kStepBytes; i += 64) Prefetch(data, rows * x.row_bytes + i);
      for (int64_t step = 0; step < steps; ++step, data += kStepBytes) {
        const auto affine = affines.At<kTerms>(step);
        const Run values[] = {decode(data, 0, affine), decode(data, 1, affine)};
        sink(row, first + step * kStep, values);
      }
    }
  }
}

// The scaled values of `rows` x `k` elements: exact, or under a float32 scale rounded once, or else
// not finite. They go to `sink(row, column, runs)`, kStep at a time. The rows that follow are
// prefetched. The format is not affine.
template <typename Sink>
void DecodeRows(const Matrix& x, int rows, int k, Sink sink) {
  WithDecoder(*x.format, [&](auto decode) {
    if constexpr (std::is_same_v<decltype(decode), MinifloatDecoder<8>>) {
      if (x.format->has_float_scales()) return DecodeRowsWith<kLongBlock>(decode, x, rows, k, sink);
    }
    if constexpr (decltype(decode)::kBits <= 8) {
      if (x.format->block == kStep) return DecodeRowsWith<kStep>(decode, x, rows, k, sink);
      if (x.format->block == kRun) return DecodeRowsWith<kRun>(decode, x, rows, k, sink);
    }
    DecodeRowsWith<0>(decode, x, rows, k, sink);
  });
}

bool HasNibbles(const Format& x) {
  return x.bits == 4 && (x.is_affine() || (!x.is_integer() && x.block));
}

auto StoreRuns(float* out, int stride) {
  return [=](int row, int64_t column, const Run(&runs)[2]) MXMMA_BODY {
    MXMMA_UNROLL
    for (int v = 0; v < kStep / kLanes; ++v)
      Store(out + row * stride + column + v * kLanes, runs[v / kRunVectors].v[v % kRunVectors]);
  };
}

template <bool kIsUndone = false>
void OrderAsNibbles(float* row, int k) {
  for (int i = 0; i < k; i += kRun) {
    float run[kRun];
    MXMMA_UNROLL
    for (int j = 0; j < kRun; ++j)
      run[kIsUndone ? NibbleSource(j) : j] = row[i + (kIsUndone ? j : NibbleSource(j))];
    std::memcpy(row + i, run, sizeof run);
  }
}

void DecodeAffineRows(const Matrix& x, int rows, int k, float* out, int stride) {
  WithAffineDecoder(*x.format, [&](auto decode) {
    DecodeAffineRows(decode, x, rows, k, StoreRuns(out, stride));
  });
}

// Half the work of DecodeRows, but the other operand must be ordered likewise.
void DecodeNibbles(const Matrix x, int rows, int k, float* out, int stride) {
  if (x.format->is_affine()) return DecodeAffineRows(x, rows, k, out, stride);
  auto decode_rows = [&](auto block) {
    for (int row = 0; row < rows; ++row, out += stride) {
      const uint8_t *data = x.data + row * x.row_bytes,
                    *scales = x.scales + row * x.scale_row_bytes;
      Prefetch(scales, rows * x.scale_row_bytes);
      for (int i = 0; i < k / 2; i += 64) Prefetch(data, rows * x.row_bytes + i);
      for (int64_t step = 0; step < k / kStep; ++step) {
        const NibbleDecoder first(*x.format, scales[step * (kStep / block.value)]);
        const auto second =
            block.value == kRun ? NibbleDecoder(*x.format, scales[2 * step + 1]) : first;
        const Run runs[] = {first(data + step * kStep / 2, 0), second(data + step * kStep / 2, 1)};
        StoreRuns(out, 0)(0, step * kStep, runs);
      }
    }
  };
  x.format->block == kRun ? decode_rows(Constant<kRun>()) : decode_rows(Constant<kStep>());
}

// The same for any format, into rows `stride` floats apart.
void DecodeRows(const Matrix& x, int rows, int k, float* out, int stride) {
  if (!x.format->is_affine()) return DecodeRows(x, rows, k, StoreRuns(out, stride));
  DecodeAffineRows(x, rows, k, out, stride);
  for (int row = 0; row < rows && x.format->bits == 4; ++row)
    OrderAsNibbles</*kIsUndone=*/true>(out + row * stride, k);
}

}  // namespace
}  // namespace mxmma::cpu
