"""A linear layer whose three products follow a recipe.

Each of the input, the weight and the output's gradient takes part in two products, along its two
axes, and is read once for both. So the forward pass keeps quantised transposes for the gradients.

The tangent is a primitive: a plain product, whose transpose is the two quantised gradients. A
`custom_vjp` would not do, since under `vmap` it makes a whole weight gradient for each example.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from jax_mxmma._core.compat import Primitive, ShapedArray, ad, batching, mlir
from jax_mxmma._core.formats import PLAIN_FORMATS, scaled_format
from jax_mxmma._core.problem import K_MULTIPLE
from jax_mxmma._core.recipes import ProductRecipe, Recipe
from jax_mxmma._core.rounding import Rotation, Rounding
from jax_mxmma._rules import sharding
from jax_mxmma._rules.multiply import Factor, Treatment, factors, straight_through
from jax_mxmma._rules.operand import Operand
from jax_mxmma._rules.primitive import leading
from jax_mxmma._rules.product import Options, fold_shared_batches
from jax_mxmma._rules.remat import as_dot

PRODUCTS = ("forward", "input_gradient", "weight_gradient")
# Of the input and then of the weight: the product that gives its gradient.
_GRADIENTS = PRODUCTS[1:]
# A weight's transpose is kept only if it has at most this many rows for each token. Otherwise a
# loop that shares one weight among many small steps would keep a copy for every step.
_KEPT_ROWS_PER_TOKEN = 4


@dataclasses.dataclass(frozen=True)
class Layer:
    """`x @ w.mT`, for an input `[..., M, K]` and a weight `[..., N, K]`.

    Attributes:
      transposed: whether each of those is stored with K first, and its gradient too.
    """

    recipe: Recipe
    precision: Any
    options: Options
    transposed: tuple[bool, bool]

    def __call__(self, x: jax.Array, w: jax.Array, key: jax.Array | None) -> jax.Array:
        """`key` is from `key_words`."""
        return as_dot(_forward(self, (x, w), key, None), x, w)

    def upright(self, side: int, x: jax.Array) -> jax.Array:
        return x.mT if self.transposed[side] else x

    def treatment(self, product: str, side: int) -> Treatment:
        return treatments(getattr(self.recipe, product), PRODUCTS.index(product))[side]

    def factors(
        self, side: int, x: jax.Array, along_k: Treatment, across_k: Treatment, key: Any
    ) -> tuple[Factor, ...]:
        order = -1 if self.transposed[side] else 1
        rows, columns = (along_k, across_k)[::order]
        return factors(x, rows, columns, key, self.options.implementation)[::order]

    def multiply(self, product: str, a: Factor, b: Factor, dtype: Any) -> jax.Array:
        if getattr(self.recipe, product) is None:
            return _full_precision(a.operand.data, b.operand.data, self.precision).astype(dtype)
        out = PLAIN_FORMATS[dtype.name].element
        return straight_through(a, b, dataclasses.replace(self.options, out=out))


def treatments(recipe: ProductRecipe | None, number: int = 0) -> tuple[Treatment, Treatment]:
    """Those of both operands. Products that share a key differ in their `number`."""
    if recipe is None:
        return None, None
    formats = [name and scaled_format(name) for name in (recipe.a_format, recipe.b_format)]
    rotation = None
    if recipe.rotation != "none":
        size = max((format.run for format in formats if format), default=K_MULTIPLE)
        rotation = Rotation(size, 3 * number + 2 if recipe.rotation == "random" else None)
    streams = (
        3 * number if recipe.a_stochastic else None,
        3 * number + 1 if recipe.b_stochastic else None,
    )
    a, b = (
        Rounding(format, recipe.scale_rule, rotation, stream) if format else rotation
        for format, stream in zip(formats, streams, strict=True)
    )
    return a, b


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _forward(layer: Layer, pair: Any, key: Any, rounded: Any) -> jax.Array:
    """`rounded` has the factors of `pair`, if a derivative has made them already."""
    a, b = rounded or (
        layer.factors(side, x, layer.treatment("forward", side), None, key)[0]
        for side, x in enumerate(pair)
    )
    out = layer.multiply("forward", a, b, layer.options.out.dtype)
    # The tangent depends on the key, and JAX assumes that `vmap` maps it just when it maps `out`.
    return out if key is None else jnp.where(key[..., :1] > 0, out, out)


@functools.partial(_forward.defjvp, symbolic_zeros=True)
def _forward_jvp(layer: Layer, primals: Any, tangents: Any) -> tuple[jax.Array, Any]:
    pair, key, _ = primals
    tokens, features = (layer.upright(side, x).shape[-2] for side, x in enumerate(pair))
    rounded, terms = [], {}
    for side, other in ((1, 0), (0, 1)):
        tangent, across_k = tangents[0][side], layer.treatment(_GRADIENTS[side], 1)
        is_moving = not isinstance(tangent, SymbolicZero)
        is_small = other == 0 or features <= _KEPT_ROWS_PER_TOKEN * tokens
        keeps = is_moving and is_small and isinstance(across_k, Rounding)
        along_k = layer.treatment("forward", other)
        factor, kept = layer.factors(other, pair[other], along_k, across_k if keeps else None, key)
        rounded.append(factor)
        if is_moving:
            terms[side] = _Term(tangent, pair[other], kept.operand if keeps else None)
    out = _forward(layer, pair, key, rounded)
    if not terms:
        return out, SymbolicZero(jax.typeof(out).to_tangent_aval())
    return out, _tangent(layer, terms, key)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Term:
    """The tangent of one operand times the `other` one, whose quantised transpose may be `kept`."""

    tangent: Any
    other: Any
    kept: Operand | None = None


def _tangent(layer: Layer, terms: dict[int, _Term], key: Any) -> jax.Array:
    leaves, tree = jax.tree.flatten((terms, key))
    return tangent_p.bind(*sharding.vary_together(leaves), layer=layer, tree=tree)


def _compute_tangent(*leaves: jax.Array, layer: Layer, tree: Any) -> jax.Array:
    products = []
    for side, term in tree.unflatten(leaves)[0].items():
        x, w = (term.other, term.tangent) if side else (term.tangent, term.other)
        products.append(_full_precision(layer.upright(0, x), layer.upright(1, w), layer.precision))
    out = sum(products[1:], products[0]).astype(layer.options.out.dtype)
    batch = np.broadcast_shapes(*(leaf.shape[:-2] for leaf in leaves))
    return jnp.broadcast_to(out, (*batch, *out.shape[-2:]))


def _tangent_type(*avals: ShapedArray, layer: Layer, tree: Any) -> ShapedArray:
    side, term = next(iter(tree.unflatten(avals)[0].items()))
    pair = (term.other, term.tangent) if side else (term.tangent, term.other)
    rows = (x.shape[-1 if flag else -2] for x, flag in zip(pair, layer.transposed, strict=True))
    shape = (*np.broadcast_shapes(*(aval.shape[:-2] for aval in avals)), *rows)
    return avals[0].update(shape=shape, dtype=layer.options.out.dtype, weak_type=False)


def _tangent_batch(_: Any, leaves: Any, dims: Any, **params: Any) -> tuple[jax.Array, int | None]:
    if all(dim is None for dim in dims):
        return tangent_p.bind(*leaves, **params), None
    leaves = [leading(leaf, dim, 1) for leaf, dim in zip(leaves, dims, strict=True)]
    return tangent_p.bind(*sharding.vary_together(leaves), **params), 0


def _tangent_jvp(leaves: Any, tangents: Any, *, layer: Layer, tree: Any) -> tuple[jax.Array, Any]:
    (terms, key), (moved, _) = tree.unflatten(leaves), tree.unflatten(tangents)
    of_tangents, of_others = {}, {}
    for side, term in terms.items():
        if type(moved[side].tangent) is not ad.Zero:
            of_tangents[side] = dataclasses.replace(term, tangent=moved[side].tangent)
        if type(moved[side].other) is not ad.Zero:
            of_others[1 - side] = _Term(moved[side].other, term.tangent)
    out = tangent_p.bind(*leaves, layer=layer, tree=tree)
    parts = [_tangent(layer, each, key) for each in (of_tangents, of_others) if each]
    if not parts:
        return out, ad.Zero(jax.typeof(out).to_tangent_aval())
    return out, jnp.broadcast_to(sum(parts[1:], parts[0]), out.shape)


def _tangent_transpose(g: Any, *leaves: Any, layer: Layer, tree: Any) -> list[jax.Array | None]:
    (terms, key), g = tree.unflatten(leaves), ad.instantiate_zeros(g)
    wanted = {side: term for side, term in terms.items() if ad.is_undefined_primal(term.tangent)}
    # Under `vmap`, the gradient of a shared operand has blocks that run across the examples.
    whole = [side for side, x in wanted.items() if x.tangent.aval.shape[:-2] == g.shape[:-2]]
    rows, columns = (layer.treatment(_GRADIENTS[x], 0) if x in whole else None for x in (0, 1))
    g_factors = factors(g, rows, columns, key, layer.options.implementation)
    gradients = {}
    for side, term in wanted.items():
        product, aval = _GRADIENTS[side], term.tangent.aval
        a, across_k = g_factors[side], layer.treatment(product, 1)
        if side not in whole:
            a, b = _folded_factors(layer, side, g.mT if side else g, term, key)
        elif term.kept:
            b = Factor.of(layer.upright(1 - side, term.other).mT, across_k, key, term.kept)
        else:
            b = layer.factors(1 - side, term.other, None, across_k, key)[1]
        a, b = (b, a) if layer.transposed[side] else (a, b)
        gradients[id(term.tangent)] = layer.multiply(product, a, b, aval.dtype)
    return [gradients.get(id(leaf)) for leaf in leaves]


def _folded_factors(
    layer: Layer, side: int, g: jax.Array, term: _Term, key: Any
) -> tuple[Factor, Factor]:
    shape, implementation = term.tangent.aval.shape, layer.options.implementation
    g, other = fold_shared_batches(shape, g, layer.upright(1 - side, term.other))
    if key is not None:
        shared = [axis for axis, size in enumerate(shape[:-2]) if size != key.shape[axis]]
        key = key.sum(shared, dtype=key.dtype, keepdims=True)
    a, b = (layer.treatment(_GRADIENTS[side], each) for each in (0, 1))
    by_rows, _ = factors(g, a, None, key, implementation)
    _, by_columns = factors(other, None, b, key, implementation)
    return by_rows, by_columns


def _full_precision(a: jax.Array, b: jax.Array, precision: Any) -> jax.Array:
    a, b = (x.astype(jnp.promote_types(a.dtype, b.dtype)) for x in (a, b))
    return jnp.matmul(a, b.mT, precision=precision, preferred_element_type=jnp.float32)


tangent_p = Primitive("mxmma_layer_tangent")
tangent_p.def_impl(_compute_tangent)
tangent_p.def_abstract_eval(_tangent_type)
mlir.register_lowering(tangent_p, mlir.lower_fun(_compute_tangent, multiple_results=False))
batching.fancy_primitive_batchers[tangent_p] = _tangent_batch
ad.primitive_jvps[tangent_p] = _tangent_jvp
ad.primitive_transposes[tangent_p] = _tangent_transpose
