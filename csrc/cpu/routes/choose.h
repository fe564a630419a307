// Which route serves a product, where there are byte dot products.

#pragma once

#include "cpu/routes/counts.h"
#include "cpu/routes/float_few_rows.h"
#include "cpu/routes/float_route.h"

namespace mxmma::cpu {
namespace {

// Processors differ in their quickest integer routes: one for few rows, if `kFindFewRows` has one
// for the product; one for kStep elements under a scale; and one for kRun.
template <const Route* kFindFewRows(const Product&), typename WholeBlocks, typename HalfBlocks,
          typename Float32 = Float32Arithmetic>
struct Routes {
  static bool SumsAsCounts(const Product& product, int group) {
    return DotFits(product, group) && product.a.block % group == 0 && product.b.block % group == 0;
  }

  static Route Choose(const Product& product, const Route& float_route, int max_few_rows) {
    if (const Route* few_rows = kFindFewRows(product)) return *few_rows;
    // The integer route is so much quicker than the float route that it overtakes the few-rows
    // routes sooner.
    if (product.m > kMaxFewRows / 3) {
      if (SumsAsCounts(product, kStep)) return WholeBlocks::For(product);
      if (SumsAsCounts(product, kRun) && !product.b.has_zero()) return HalfBlocks::For(product);
    }
    if (product.m <= max_few_rows && SuitsFloatFewRows(product)) return ChooseFloatFewRows(product);
    return float_route;
  }

  template <int kNibbleRows = kMaxFewRows>
  static Route WithFloat32(const Product& product) {
    return Choose(product, FloatRoute<Float32>::kRoute,
                  HasNibbles(product.b) ? kNibbleRows : kMaxFewRows);
  }

  static bool IsInBfloat16(Element x) {
    return x.bits <= 8 || (x.bits == 16 && x.exponent_bits == 8);
  }

  // Whether bfloat16 serves, as long as it holds the elements of `a`.
  static bool SuitsBfloat16(const Product& product) {
    return IsInBfloat16(product.b) && !product.out.is_integer() && !product.a.is_affine();
  }

  template <typename Arithmetic>
  static Route Bfloat16Route(const Product& product) {
    return product.a.has_float_scales() || product.b.has_wide_scales()
               ? FloatRoute<Arithmetic, /*kScalesChains=*/true>::kRoute
               : FloatRoute<Arithmetic>::kRoute;
  }

  template <typename Arithmetic, int kNibbleRows = kMaxFewRows>
  static Route WithBfloat16(const Product& product) {
    if (!SuitsBfloat16(product) || !IsInBfloat16(product.a))
      return WithFloat32<kNibbleRows>(product);
    const bool decodes_quickly =
        (Arithmetic::HasTable(product.b) || product.b.is_affine()) && !product.sparse;
    return Choose(product, Bfloat16Route<Arithmetic>(product),
                  decodes_quickly ? kMaxFewRows / 2 : kMaxFewRows);
  }
};

}  // namespace
}  // namespace mxmma::cpu
