"""A layer of experts whose three products follow a recipe.

As in `layer.py`, the tangent is a primitive: a plain product, whose transposes are quantised.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jax_mxmma._backends.backend import Arrays
from jax_mxmma._backends.xla import packing, segments
from jax_mxmma._core import compat
from jax_mxmma._core.compat import Primitive, ShapedArray, ad, batching, mlir
from jax_mxmma._core.formats import F32, PLAIN_FORMATS
from jax_mxmma._core.problem import K_MULTIPLE
from jax_mxmma._core.recipes import Recipe
from jax_mxmma._core.rounding import Rounding
from jax_mxmma._rules import grouped, sharding
from jax_mxmma._rules.layer import PRODUCTS, treatments
from jax_mxmma._rules.multiply import Factor, Treatment, factors, live_rows, straight_through
from jax_mxmma._rules.operand import Operand
from jax_mxmma._rules.product import Options
from jax_mxmma._rules.remat import as_dot

_OPERANDS = ("a", "b", "ends", "matrices")


@dataclasses.dataclass(frozen=True)
class RaggedLayer:
    """Each row of an input `[M, K]` times its matrix of a weight `[G, K, N]`."""

    recipe: Recipe
    options: Options

    def __call__(self, x: jax.Array, w: jax.Array, table: Arrays, key: Any) -> jax.Array:
        """`key` is from `key_words`, for a rank of two."""
        return as_dot(_forward(self, x, w, table, key), x, w)

    def treatments(self, product: str) -> tuple[Treatment, Treatment]:
        return treatments(getattr(self.recipe, product), PRODUCTS.index(product))

    def factor(self, x: jax.Array, treatment: Treatment, key: Any, by_columns: bool) -> Factor:
        rows, columns = (None, treatment) if by_columns else (treatment, None)
        key = key if key is None or x.ndim == 2 else key[None]
        return factors(x, rows, columns, key, self.options.implementation)[by_columns]

    def multiply(self, a: Factor, b: Factor, groups: Arrays, dtype: Any) -> jax.Array:
        options = dataclasses.replace(self.options, out=PLAIN_FORMATS[dtype.name].element)
        return straight_through(a, b, options, None, groups)

    def by_rows(
        self, product: str, x: jax.Array, w: jax.Array, table: Arrays, key: Any, dtype: Any
    ) -> jax.Array:
        """The forward product, or the input's gradient if `x` is the output's."""
        left, right = self.treatments(product)
        a = self.factor(live_rows(x, left, table, len(w)), left, key, False)
        return self.multiply(a, self.factor(w, right, key, product == "forward"), table, dtype)

    def weight_gradient(
        self, x: jax.Array, g: jax.Array, table: Arrays, key: Any, w: ShapedArray
    ) -> jax.Array:
        """Blocks run along the rows, and restart at each group."""
        both = self.treatments("weight_gradient")
        unit = max([K_MULTIPLE, *(x.format.block for x in both if isinstance(x, Rounding))])
        source, spans = segments.aligned(table, w.shape[0], len(x), unit)
        pair, exponents = [], []
        for values, treatment in zip((g, x), both, strict=True):
            values = grouped.aligned_rows(values, source)
            if isinstance(treatment, Rounding) and treatment.needs_peaks:
                values, exponent = _levelled(values, spans)
                exponents.append(exponent)
                treatment = _with_levelled_peak(treatment)
            pair.append(self.factor(values, treatment, key, True))
        dtype = F32.dtype if exponents else w.dtype
        gradient = self.multiply(pair[1], pair[0], {"spans": spans}, dtype)
        # In equal parts, since one of two opposite extremes may overflow by itself.
        for part in range(len(exponents)):
            exponent = sum(exponents, jnp.int32(part)) // len(exponents)
            gradient *= packing.power_of_two(exponent)[:, None, None]
        return gradient.astype(w.dtype)


def _with_levelled_peak(rounding: Rounding) -> Rounding:
    """A global scale that no group has a say in. Levelled values are below 2, until rotated."""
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


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _forward(layer: RaggedLayer, x: jax.Array, w: jax.Array, table: Arrays, key: Any) -> jax.Array:
    out = layer.by_rows("forward", x, w, table, key, layer.options.out.dtype)
    # The tangent depends on the key, and JAX assumes that `vmap` maps it just when it maps `out`.
    return out if key is None else jnp.where(key[:, :1] > 0, out, out)


@functools.partial(_forward.defjvp, symbolic_zeros=True)
def _forward_jvp(layer: RaggedLayer, primals: Any, tangents: Any) -> tuple[jax.Array, Any]:
    x, w, table, key = primals
    rest = table["ends"], table["matrices"], *(() if key is None else (key,))
    terms = [
        tangent_p.bind(*sharding.vary_together((*pair, *rest)), layer=layer)
        for pair in ((tangents[0], w), (x, tangents[1]))
        if not any(isinstance(each, SymbolicZero) for each in pair)
    ]
    out = _forward(layer, *primals)
    zero = SymbolicZero(jax.typeof(out).to_tangent_aval())
    return out, sum(terms[1:], terms[0]) if terms else zero


def _compute_tangent(
    x: jax.Array, w: jax.Array, ends: jax.Array, matrices: jax.Array, *_: Any, layer: RaggedLayer
) -> jax.Array:
    a, b = (Operand.plain(each).padded() for each in (x, w.mT))
    return grouped.product(a, b, layer.options, None, {"ends": ends, "matrices": matrices})


def _tangent_type(x: ShapedArray, w: ShapedArray, *_: Any, layer: RaggedLayer) -> ShapedArray:
    shape = x.shape[0], w.shape[2]
    return x.update(shape=shape, dtype=layer.options.out.dtype, weak_type=False)


def _tangent_batch(axis: Any, operands: Any, dims: Any, layer: RaggedLayer) -> Any:
    if all(dim is None for dim in dims):
        return tangent_p.bind(*operands, layer=layer), None
    values, mapped = (dict(zip(_OPERANDS, x, strict=False)) for x in (operands, dims))
    folded = grouped.fold_examples(values, mapped, axis.size)
    keys = [
        key if dim is None else key.sum(dim, dtype=key.dtype)
        for key, dim in zip(operands[4:], dims[4:], strict=True)
    ]
    out = tangent_p.bind(*sharding.vary_together([*folded.values(), *keys]), layer=layer)
    return out.reshape(axis.size, values["a"].shape[mapped["a"] == 0], out.shape[1]), 0


def _tangent_jvp(operands: Any, tangents: Any, layer: RaggedLayer) -> tuple[jax.Array, Any]:
    x, w, *rest = operands
    terms = [
        tangent_p.bind(*pair, *rest, layer=layer)
        for pair in ((tangents[0], w), (x, tangents[1]))
        if ad.Zero not in map(type, pair)
    ]
    out = tangent_p.bind(*operands, layer=layer)
    return out, sum(terms[1:], terms[0]) if terms else ad.Zero(jax.typeof(out).to_tangent_aval())


def _tangent_transpose(
    g: Any, x: Any, w: Any, ends: Any, matrices: Any, *keys: Any, layer: RaggedLayer
) -> list[jax.Array | None]:
    g, table = ad.instantiate_zeros(g), {"ends": ends, "matrices": matrices}
    key, rest = next(iter(keys), None), [None] * (2 + len(keys))
    if ad.is_undefined_primal(x):
        return [layer.by_rows("input_gradient", g, w, table, key, x.aval.dtype), None, *rest]
    return [None, layer.weight_gradient(x, g, table, key, w.aval), *rest]


tangent_p = Primitive("mxmma_ragged_layer_tangent")
tangent_p.def_impl(_compute_tangent)
tangent_p.def_abstract_eval(_tangent_type)
mlir.register_lowering(tangent_p, mlir.lower_fun(_compute_tangent, multiple_results=False))
compat.prim_requires_devices_during_lowering.add(tangent_p)
batching.fancy_primitive_batchers[tangent_p] = _tangent_batch
ad.primitive_jvps[tangent_p] = _tangent_jvp
ad.primitive_transposes[tangent_p] = _tangent_transpose
