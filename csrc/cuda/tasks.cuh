// Cuts each segment into tasks of up to kTokens rows of `out`.

#pragma once

#include "product.cuh"

namespace mxmma {

// A ragged product has room for more tasks than it needs. The spare ones have no tokens above 0.
struct Task {
  int first_token, tokens;
  Sources sources;
};

MXMMA_DEVICE Task FindTask(const Buffers& buffers, int task) {
  constexpr int kTasksOfSegment = CeilDiv(kM, kTokens);
  int segment = kSegments > 1 ? task / kTasksOfSegment : 0;
  int index = task - segment * kTasksOfSegment, start = segment * kM, size = kM;
  if constexpr (kIsRagged) {
    int end = 0, tasks_before = 0;
#pragma unroll 32
    for (int each = 0; each < kSegments; ++each) {
      const int rows = SegmentEnd(buffers, each) - end;
      if (tasks_before <= task) {
        index = task - tasks_before, start = end, size = rows, segment = each;
      }
      end += rows;
      tasks_before += (rows + kTokens - 1u) / kTokens;
    }
  }
  constexpr bool kAllFull = !kIsRagged && kM % kTokens == 0;
  const int tokens = kAllFull ? kTokens : Min(size - index * kTokens, kTokens);
  return {start + index * kTokens, tokens, Sources::Of(buffers, segment)};
}

}  // namespace mxmma
