// Lets a test see how the driver would divide a product, without running it.

#include "cpu/dispatch.h"
#include "cpu/driver.h"
#include "cpu/parallel.h"

using namespace mxmma::cpu;

// Writes each task's share of the work, for MXFP4 weights, and returns how many there are.
extern "C" int64_t ShareOut(int64_t set, bool is_float, int64_t parts, int64_t m, int64_t n,
                            int64_t k, int64_t threads, double* shares) {
  static const Format kFloat32 = {{32, 8}}, kInt8 = {{8, 0, -128, 127}, kStep, true},
                      kFp4 = {{4, 2, -12, 12}, kStep, true};
  const Product product = {is_float ? kFloat32 : kInt8, kFp4, kFloat32, m, n, k};
  const Driver driver(*InstructionSets()[set], product, Batched({{parts, parts, 1}}, m, k), {},
                      threads);
  Shares each(driver.units(), SeatsFor(driver), driver.grain());
  int64_t tasks = 0;
  for (int64_t seat = 0; seat < SeatsFor(driver); ++seat) {
    each.Drain(seat, seat, [&](int64_t first, int64_t end) {
      shares[tasks++] = 1.0 * (end - first) / driver.units();
    });
  }
  return tasks;
}
