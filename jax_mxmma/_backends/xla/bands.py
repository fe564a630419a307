"""Products of rows whose values, or whose products, may lie beyond float32's range.

Each row is shifted to one peak, so that extreme scales cancel outside the float sum. Rows that span
too many powers of two for that are rare. They are cut into bands, and each pair of bands is a pass.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jax_mxmma._backends.backend import Arrays
from jax_mxmma._backends.xla import decoding, packing
from jax_mxmma._core.formats import Format, parts_among
from jax_mxmma._core.products import Matmul

_PEAK = 50  # Sums of products of values up to 2^50 stay finite.
# A block's depth is how many powers of two it lies below its row's peak, and its elements lie up to
# 32 more. Up to the first depth they are normal numbers with all their bits, and up to the second
# for two blocks together, so are their products.
_DEEPEST, _DEEPEST_PAIR = 120, 160
_BAND = _DEEPEST_PAIR // 2

Product = Callable[[jax.Array, jax.Array], jax.Array]  # `a @ b.mT` in float32.


class _Rows:
    """An operand in blocks. A plain one has a block for each value."""

    def __init__(self, buffers: Arrays, name: str, format: Format) -> None:
        self._parts, self._format = parts_among(buffers, name, format), format
        blocks, powers = self._blocks(self._parts)
        largest = jnp.max(packing.magnitude_bits(blocks), -1, keepdims=True)
        # A block of zeros has no say, whatever its scale. Nor has one that is not finite.
        counts = (largest > 0) & (largest < packing.INFINITY_BITS)
        self._exponents = packing.exponent_of(largest)
        self._peaks = jnp.max(jnp.where(counts, self._exponents + powers, -512), -2, keepdims=True)
        self._depths = jnp.where(counts, self._peaks - self._exponents - powers, 0)
        self.depth = self._depths.max(initial=0)

    def band(self, number: jax.Array, is_whole: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Its shifted values, and each row's shift. If whole, the deepest blocks are raised."""
        # Or XLA decodes ahead of the loop, to memory.
        parts, _ = lax.optimization_barrier((self._parts, number))
        depths = self._depths - number * _BAND
        is_kept = is_whole | (depths >= 0) & (depths < _BAND)
        change = _PEAK - jnp.clip(depths, 0, _DEEPEST) - self._exponents
        blocks = self._blocks(parts)[0]
        if self._format.scale:
            factor = packing.power_of_two(jnp.clip(change, -126, 127))
            values = blocks * jnp.where(is_kept, factor, 0)
        else:  # A value may be subnormal, or further from the peak than any float32 factor.
            values = jnp.where(is_kept, packing.ldexp(blocks, change), 0)
        return packing.merge_last(values), self._peaks[..., 0] - _PEAK - number * _BAND

    def _blocks(self, parts: Arrays) -> tuple[jax.Array, jax.Array]:
        if self._format.scale:
            return decoding.factor_blocks(parts, self._format)
        return decoding.values(parts, self._format)[..., None], jnp.int32(0)


def multiplier(problem: Matmul, buffers: Arrays, product: Product) -> Callable[[Arrays], jax.Array]:
    """What gives the scaled sums of a panel."""
    a = _Rows(buffers, "a", problem.a)
    return lambda panel: _sums(a, _Rows(panel, "b", problem.b), product, panel)


def _sums(a: _Rows, b: _Rows, product: Product, panel: Arrays) -> jax.Array:
    """The first pass takes whole rows. If they are too deep, only its infinities and NaN count."""
    is_deep = (jnp.maximum(a.depth, b.depth) > _DEEPEST) | (a.depth + b.depth > _DEEPEST_PAIR)
    a_bands, b_bands = (x.depth // _BAND + 1 for x in (a, b))

    def add_pass(number: jax.Array, total: jax.Array) -> jax.Array:
        is_first, pair = number == 0, jnp.maximum(number - 1, 0)
        x, x_shift = a.band(lax.div(pair, b_bands), is_first)
        y, y_shift = b.band(lax.rem(pair, b_bands), is_first)
        sums = product(x, y)
        counts = jnp.where(jnp.isfinite(sums), ~(is_first & is_deep), is_first)
        more = jnp.where(counts, _unshifted(sums, x_shift + y_shift.mT, panel), 0)
        return jnp.where(is_first, more, total + more)

    batch = jnp.broadcast_shapes(panel["a"].shape[:-2], panel["b"].shape[:-2])
    zeros = jnp.zeros((*batch, panel["a"].shape[-2], panel["b"].shape[-2]), jnp.float32)
    passes = 1 + jnp.where(is_deep, a_bands * b_bands, 0)
    return lax.fori_loop(jnp.int32(0), passes, add_pass, zeros)


def global_scales(buffers: Arrays) -> list[jax.Array]:
    """The operands' global scales, if they have any, laid out as the result is."""
    scales = ((x, buffers.get(f"{x}_global_scale")) for x in "ab")
    return [(y.mT if x == "b" else y).view(jnp.float32) for x, y in scales if y is not None]


def _unshifted(sums: jax.Array, shift: jax.Array, buffers: Arrays) -> jax.Array:
    """`sums * 2**shift` times the global scales, whose exponents join the shift first."""
    for scale in global_scales(buffers):
        exponent = packing.exponent_of(packing.magnitude_bits(scale))
        sums, shift = sums * packing.ldexp(scale, -exponent), shift + exponent
    return packing.ldexp(sums, shift)
