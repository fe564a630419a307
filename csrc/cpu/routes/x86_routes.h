// Which route serves a product, where there are byte dot products.

#pragma once

#include "cpu/routes/float_route.h"
#include "cpu/routes/float_stream.h"
#include "cpu/routes/integer_route.h"
#include "cpu/routes/integer_stream.h"

namespace mxmma::cpu {
namespace {

// Processors with the same instructions differ in how many streams they read memory quickest with,
// and in the quickest way to apply scales that are powers of two.
template <int kStreams, typename PowerScales>
struct Routes {
  using Stream = IntegerStream<kStreams>;
  using WholeBlocks = IntegerRoute<kStep, PowerScales>;
  using HalfBlocks = IntegerRoute<kRun, AnyScales>;

  static Route Choose(const Product& product, const Route& float_route, int max_stream_rows) {
    if (product.m <= kMaxIntegerStreamRows && Stream::Suits(product)) return Stream::kRoute;
    // The integer route is so much quicker than the float route that it overtakes streaming sooner.
    if (product.m > kMaxStreamRows / 3) {
      // A call's attributes may give blocks of kStep any scales.
      const bool powers = product.a.has_power_scales() && product.b.has_power_scales();
      if (powers && WholeBlocks::Suits(product)) return WholeBlocks::kRoute;
      if (HalfBlocks::Suits(product)) return HalfBlocks::kRoute;
    }
    if (product.m <= max_stream_rows && CanStreamFloats(product)) return ChooseFloatStream(product);
    return float_route;
  }

  static Route WithFloat32(const Product& product) {
    return Choose(product, FloatRoute<Float32Arithmetic>::kRoute, kMaxStreamRows);
  }
};

}  // namespace
}  // namespace mxmma::cpu
