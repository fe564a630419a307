"""A layer of experts whose three products follow a recipe."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_mxmma._backends.backend import Arrays
from jax_mxmma._backends.xla import packing, segments
from jax_mxmma._core.formats import F32
from jax_mxmma._core.problem import K_MULTIPLE
from jax_mxmma._core.rounding import Rounding
from jax_mxmma._rules import grouped
from jax_mxmma._rules.layer import Layer, Pair, Tangent, Term
from jax_mxmma._rules.multiply import Factor, Sizes, Treatment, live_rows
from jax_mxmma._rules.operand import Operand
from jax_mxmma._rules.quantize import Key, rounded


@dataclasses.dataclass(frozen=True)
class RaggedLayer(Layer):
    """Each row of an input `[M, K]` times its matrix of a weight `[groups, K, N]`.

    In the weight's gradient, blocks run along the rows and restart at each group. The quantiser
    sees to that if the table has `cuts`. Otherwise the rows are moved apart first.
    """

    precision: None = dataclasses.field(default=None, init=False)
    transposed: tuple[bool, bool] = dataclasses.field(default=(False, True), init=False)
    groups: int

    def table(self, sizes: Sizes, x: jax.Array, w: jax.Array) -> Arrays:
        table, pair = sizes.table(x, w), self._gradient_treatments
        if x.size and w.size and all(isinstance(x, Rounding) and not x.spans_lines for x in pair):
            table |= segments.restarts(table["ends"], len(x), self._unit)
        return table

    def may_keep(self, side: int, pair: Pair, table: Arrays) -> bool:
        if side:
            return super().may_keep(side, pair, table)
        # Where XLA splits the rows, every device would keep them all.
        meshes = jax.sharding.get_abstract_mesh(), jax.typeof(pair[0]).sharding.mesh
        may_be_split = any(mesh.shape[x] > 1 for mesh in meshes for x in mesh.auto_axes)
        return "cuts" in table and not may_be_split

    def read(
        self, x: jax.Array, rows: Treatment, columns: Treatment, key: Key, table: Arrays
    ) -> tuple[Factor, Factor]:
        if x.ndim == 3:  # The weight.
            return super().read(x, rows, columns, None if key is None else key[None], table)
        x = live_rows(x, rows, table, self.groups)
        if not ("cuts" in table and isinstance(columns, Rounding)):
            return super().read(x, rows, columns, key, table)
        first, cuts = rows if isinstance(rows, Rounding) else None, table["cuts"]
        by_rows, by_columns = rounded(
            jax.lax.stop_gradient(x),
            first,
            columns,
            self.options.implementation,
            key=key,
            cuts=cuts,
        )
        moved = segments.in_runs(x, cuts).T  # Only a second derivative reads this.
        return Factor.of(x, rows, key, by_rows), Factor.of(moved, columns, key, by_columns)

    def multiply(
        self, product: str, a: Factor, b: Factor, dtype: np.dtype, table: Arrays
    ) -> jax.Array:
        own = {"spans": table["spans"]} if product == "weight_gradient" else _segments(table)
        return super().multiply(product, a, b, dtype, own)

    def plain_product(self, x: jax.Array, w: jax.Array, table: Arrays) -> jax.Array:
        a, b = (Operand.plain(each).padded() for each in (x, w.mT))
        return grouped.grouped_product(a, b, self.options, None, _segments(table))

    def batched(self, tangent: Tangent, dims: Any, size: int) -> jax.Array:
        """The rows of all examples follow one another. Each term may fold to another stack."""
        key, parts = tangent.key, []
        if key is not None and dims.key is not None:
            key = key.sum(dims.key, dtype=key.dtype)
        for side in tangent.terms:
            values, mapped = (_operands(x, side) for x in (tangent, dims))
            table = grouped.fold_examples(values, mapped, size)
            pair = table.pop("a"), table.pop("b")
            layer = dataclasses.replace(self, groups=len(pair[1]))
            out = Tangent({side: Term(pair[side], pair[1 - side])}, key, table).bind(layer)
            parts.append(out.reshape(size, values["a"].shape[mapped["a"] == 0], out.shape[1]))
        return sum(parts[1:], parts[0])

    def moves_rows(self, side: int, g: jax.Array, tangent: Tangent) -> bool:
        return side == 1 and "cuts" not in tangent.table

    def gradient_of_moved_rows(self, side: int, g: jax.Array, tangent: Tangent) -> jax.Array:
        terms, key, table = tangent
        source, spans = segments.aligned(table, self.groups, len(g), self._unit)
        pair, exponents, dtype = [], [], terms[side].tangent.aval.dtype
        for values, treatment in zip(
            (g, terms[side].other), self._gradient_treatments, strict=True
        ):
            values = grouped.aligned_rows(values, source)
            if isinstance(treatment, Rounding) and treatment.spans_lines:
                values, exponent = _levelled(values, spans)
                exponents.append(exponent)
                treatment = _with_levelled_peak(treatment)
            pair.append(self.read(values, None, treatment, key, table)[1])
        wide = F32.dtype if exponents else dtype
        gradient = self.gradient(side, pair[0], pair[1], wide, {"spans": spans})
        # In equal parts, since one of two opposite extremes may overflow by itself.
        for part in range(len(exponents)):
            exponent = sum(exponents, jnp.int32(part)) // len(exponents)
            gradient *= packing.power_of_two(exponent)[:, None, None]
        return gradient.astype(dtype)

    @property
    def _gradient_treatments(self) -> list[Treatment]:
        return [self.treatment("weight_gradient", side) for side in (0, 1)]

    @property
    def _unit(self) -> int:
        """Each group starts at a multiple of this."""
        blocks = [x.format.block for x in self._gradient_treatments if isinstance(x, Rounding)]
        return max([K_MULTIPLE, *blocks])


def _operands(tangent: Tangent, side: int) -> dict[str, Any]:
    """The leaves of one term, under the names that a ragged product has for them."""
    pair = tangent.terms[side].pair(side)
    return dict(zip("ab", pair, strict=True)) | _segments(tangent.table)


def _segments(table: Arrays) -> Arrays:
    return {name: table[name] for name in ("ends", "matrices")}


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
