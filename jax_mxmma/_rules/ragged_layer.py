"""A layer of experts whose three products follow a recipe."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.interpreters import ad

from jax_mxmma._backends.backend import Arrays
from jax_mxmma._backends.xla import packing, segments
from jax_mxmma._core.formats import F32
from jax_mxmma._core.problem import K_MULTIPLE
from jax_mxmma._core.rounding import Rounding
from jax_mxmma._rules import grouped
from jax_mxmma._rules.layer import Layer, Pair, Tangent, Term, Terms
from jax_mxmma._rules.multiply import Factor, live_rows
from jax_mxmma._rules.operand import Operand
from jax_mxmma._rules.quantize import Key


@dataclasses.dataclass(frozen=True)
class RaggedLayer(Layer):
    """Each row of an input `[M, K]` times its matrix of a weight `[G, K, N]`."""

    precision: None = dataclasses.field(default=None, init=False)
    transposed: tuple[bool, bool] = dataclasses.field(default=(False, True), init=False)

    def forward(self, pair: Pair, key: Key, table: Arrays, rounded: Sequence[Factor]) -> jax.Array:
        return self._by_rows("forward", pair[0], pair[1], table, key, self.options.out.dtype)

    def linearise(
        self, pair: Pair, moving: dict[int, jax.Array], key: Key
    ) -> tuple[list[Factor], list[Terms]]:
        """The two gradients lay rows out differently, so each term is transposed by itself."""
        return [], [{side: Term(x, pair[1 - side])} for side, x in moving.items()]

    def plain_product(self, x: jax.Array, w: jax.Array, table: Arrays) -> jax.Array:
        a, b = (Operand.plain(each).padded() for each in (x, w.mT))
        return grouped.grouped_product(a, b, self.options, None, table)

    def batched(self, tangent: Tangent, dims: Any, size: int) -> jax.Array:
        (side,), key = tangent.terms, tangent.key
        values = dict(zip("ab", tangent.terms[side].pair(side), strict=True)) | tangent.table
        mapped = dict(zip("ab", dims.terms[side].pair(side), strict=True)) | dims.table
        table = grouped.fold_examples(values, mapped, size)
        pair = table.pop("a"), table.pop("b")
        if key is not None and dims.key is not None:
            key = key.sum(dims.key, dtype=key.dtype)
        out = Tangent({side: Term(pair[side], pair[1 - side])}, key, table).bind(self)
        return out.reshape(size, values["a"].shape[mapped["a"] == 0], out.shape[1])

    def gradients(self, g: jax.Array, tangent: Tangent) -> dict[int, jax.Array]:
        terms, key, table = tangent
        ((x, w),) = (term.pair(side) for side, term in terms.items())
        if ad.is_undefined_primal(x):
            return {id(x): self._by_rows("input_gradient", g, w, table, key, x.aval.dtype)}
        return {id(w): self._weight_gradient(x, g, table, key, w.aval)}

    def _by_rows(
        self, product: str, x: jax.Array, w: jax.Array, table: Arrays, key: Key, dtype: np.dtype
    ) -> jax.Array:
        """The forward product, or the input's gradient if `x` is the output's gradient."""
        left, right = (self.treatment(product, side) for side in (0, 1))
        a, _ = self.factors(0, live_rows(x, left, table, len(w)), left, None, key)
        along_k, across_k = (right, None) if product == "forward" else (None, right)
        b = self.factors(1, w, along_k, across_k, None if key is None else key[None])
        return self.multiply(product, a, b[product != "forward"], dtype, table)

    def _weight_gradient(
        self, x: jax.Array, g: jax.Array, table: Arrays, key: Key, w: ShapedArray
    ) -> jax.Array:
        """Blocks run along the rows, and restart at each group."""
        both = [self.treatment("weight_gradient", side) for side in (0, 1)]
        unit = max([K_MULTIPLE, *(x.format.block for x in both if isinstance(x, Rounding))])
        source, spans = segments.aligned(table, w.shape[0], len(x), unit)
        pair, exponents = [], []
        for values, treatment in zip((g, x), both, strict=True):
            values = grouped.aligned_rows(values, source)
            if isinstance(treatment, Rounding) and treatment.spans_lines:
                values, exponent = _levelled(values, spans)
                exponents.append(exponent)
                treatment = _with_levelled_peak(treatment)
            pair.append(self.factors(0, values, None, treatment, key)[1])
        dtype = F32.dtype if exponents else w.dtype
        gradient = self.multiply("weight_gradient", pair[1], pair[0], dtype, {"spans": spans})
        # In equal parts, since one of two opposite extremes may overflow by itself.
        for part in range(len(exponents)):
            exponent = sum(exponents, jnp.int32(part)) // len(exponents)
            gradient *= packing.power_of_two(exponent)[:, None, None]
        return gradient.astype(w.dtype)


def _with_levelled_peak(rounding: Rounding) -> Rounding:
    """Fixes the global scale for all groups. Levelled values are below 2, until rotated."""
    if not rounding.format.has_global_scale:
        return rounding
    growth = math.sqrt(rounding.rotation.size) if rounding.rotation else 1
    return dataclasses.replace(rounding, peak=2 * growth)


def _levelled(x: jax.Array, spans: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Takes a power of two out of each group, so that no group's size sets a shared scale."""
    group = segments.segment_of(spans[:, 1], len(x))
    bits = packing.magnitude_bits(jax.lax.stop_gradient(x).astype(jnp.float32))
    largest = jnp.max(jnp.where(bits < packing.INFINITY_BITS, bits, 0), 1, initial=0)
    fields = jax.ops.segment_max(largest, group, len(spans) + 1) >> packing.MANTISSA_BITS
    exponent = jnp.clip(fields - packing.EXPONENT_BIAS, -126, 126)
    return x.astype(jnp.float32) * packing.power_of_two(-exponent)[group, None], exponent[:-1]
