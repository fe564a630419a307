#include "cpu/grouping.h"

#include <utility>

#include "cpu/product.h"

namespace mxmma::cpu {
namespace {

Subproduct WithMatrix(Subproduct part, int64_t matrix, Stack stack) {
  const bool exists = 0 <= matrix && matrix < stack.matrices;
  part.matrix = exists ? matrix : 0;
  part.bias = part.matrix % stack.biases;
  part.k = exists ? part.k : 0;
  return part;
}

}  // namespace

Grouping Listed(std::vector<Subproduct> parts) {
  const int64_t count = parts.size();
  return {count, false, [parts = std::move(parts)](int64_t number) { return parts[number]; }};
}

Grouping Batched(std::vector<BatchAxis> batch, int64_t m, int64_t k) {
  int64_t parts = 1;
  for (BatchAxis axis : batch) parts *= axis.size();
  auto part = [batch = std::move(batch), m, k](int64_t number) {
    Subproduct part = {0, number * m, m, 0, 0, 0, k};
    BatchAxis stride = {m, 1, 1};
    for (auto axis = batch.rbegin(); axis != batch.rend(); ++axis) {
      const int64_t index = number % axis->size();
      number /= axis->size();
      part.a_row += index % axis->a * stride.a;
      part.matrix += index % axis->b * stride.b;
      part.bias += index % axis->bias * stride.bias;
      stride = {stride.a * axis->a, stride.b * axis->b, stride.bias * axis->bias};
    }
    return part;
  };
  return {parts, true, std::move(part)};
}

Grouping Indexed(Grouping batched, const int32_t* index, Stack stack) {
  return {batched.parts, true, [part = std::move(batched.part), index, stack](int64_t number) {
            const Subproduct found = part(number);
            return WithMatrix(found, index[found.matrix], stack);
          }};
}

Grouping RaggedRows(const int32_t* ends, const int32_t* matrices, int64_t segments, Stack stack,
                    int64_t m, int64_t k) {
  std::vector<Subproduct> parts;
  for (int64_t i = 0, start = 0; start < m; ++i) {
    const int64_t end = i + 1 < segments ? std::clamp<int64_t>(ends[i], start, m) : m;
    const Subproduct part = {start, start, end - start, 0, 0, 0, k};
    if (part.m) parts.push_back(WithMatrix(part, matrices[i], stack));
    start = end;
  }
  return Listed(std::move(parts));
}

Grouping RaggedContraction(const int32_t* spans, int64_t groups, int64_t m, int64_t k, int unit) {
  std::vector<Subproduct> parts;
  for (int64_t group = 0; group < groups; ++group) {
    const int64_t start = std::clamp<int64_t>(spans[2 * group], 0, k) & -unit;
    const int64_t end = std::clamp<int64_t>(spans[2 * group + 1], start, k) & -kStep;
    parts.push_back({0, group * m, m, 0, 0, start, end - start});
  }
  return Listed(std::move(parts));
}

}  // namespace mxmma::cpu
