"""A linear layer whose three products follow a recipe.

Each of the input, the weight and the output's gradient takes part in two products, along its two
axes, and is read once for both. So the forward pass keeps quantised transposes for the gradients.

The tangent is a primitive: a plain product, whose transpose is the two quantised gradients. A
`custom_vjp` would not do, since under `vmap` it makes a whole weight gradient for each example.
`RaggedLayer` has the same rules, and changes only how arrays are read and multiplied.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.tree_util import PyTreeDef

from jax_mxmma._backends.backend import Arrays
from jax_mxmma._core import compat
from jax_mxmma._core.formats import PLAIN_FORMATS, scaled_format
from jax_mxmma._core.problem import K_MULTIPLE, Shape
from jax_mxmma._core.recipes import ProductRecipe, Recipe
from jax_mxmma._core.rounding import Rotation, Rounding
from jax_mxmma._rules import sharding
from jax_mxmma._rules.multiply import Factor, Treatment, factors, straight_through
from jax_mxmma._rules.operand import Operand
from jax_mxmma._rules.primitive import leading
from jax_mxmma._rules.product import Options, fold_shared_batches
from jax_mxmma._rules.quantize import Key
from jax_mxmma._rules.remat import as_dot

PRODUCTS = ("forward", "input_gradient", "weight_gradient")
# The products that give the gradients of the input and of the weight.
GRADIENTS = PRODUCTS[1:]
# A weight's transpose is kept only if it has at most this many rows for each token. Otherwise a
# loop that shares one weight among many small steps would keep a copy for every step.
_KEPT_ROWS_PER_TOKEN = 4

# The input and the weight. A `side` is an index into such a pair.
Pair = Sequence[jax.Array]


class Term(NamedTuple):
    """The tangent of one operand times the `other` one, whose quantised transpose may be `kept`."""

    tangent: Any
    other: Any
    kept: Operand | None = None

    def pair(self, side: int) -> tuple[Any, Any]:
        return (self.other, self.tangent) if side else (self.tangent, self.other)


Terms = dict[int, Term]


class Tangent(NamedTuple):
    """The primitive's operands: terms to add up, by side, and a ragged layer's table of groups."""

    terms: Terms
    key: Key
    table: Arrays

    def bind(self, layer: "Layer") -> jax.Array:
        leaves, tree = jax.tree.flatten(self)
        return tangent_p.bind(*sharding.vary_together(leaves), layer=layer, tree=tree)

    @property
    def batch(self) -> Shape:
        shapes = (leaf.shape[:-2] for leaf in jax.tree.leaves(self))
        return () if self.table else np.broadcast_shapes(*shapes)


@dataclasses.dataclass(frozen=True)
class Layer:
    """`x @ w.mT`, for an input `[..., M, K]` and a weight `[..., N, K]`.

    Attributes:
      transposed: whether the input and the weight, and their gradients, are stored with K first.
    """

    recipe: Recipe
    precision: lax.PrecisionLike
    options: Options
    transposed: tuple[bool, bool]

    def __call__(
        self, x: jax.Array, w: jax.Array, key: Key, table: Arrays | None = None
    ) -> jax.Array:
        return as_dot(_forward(self, (x, w), key, table or {}, ()), x, w)

    def forward(self, pair: Pair, key: Key, table: Arrays, rounded: Sequence[Factor]) -> jax.Array:
        """The quantised product. `rounded` has its factors if `linearise` has made them."""
        a, b = rounded or (
            self.factors(side, x, self.treatment("forward", side), None, key, table)[0]
            for side, x in enumerate(pair)
        )
        return self.multiply("forward", a, b, self.options.out.dtype, table)

    def linearise(
        self, pair: Pair, moving: dict[int, jax.Array], key: Key, table: Arrays
    ) -> tuple[list[Factor], Terms]:
        """The forward factors, and the tangent's terms."""
        rounded, terms = [], {}
        for side, other in ((1, 0), (0, 1)):
            along_k, across_k = self.treatment("forward", other), self.treatment(GRADIENTS[side], 1)
            keeps = side in moving and isinstance(across_k, Rounding)
            across_k = across_k if keeps and self.may_keep(other, pair, table) else None
            own, kept = self.factors(other, pair[other], along_k, across_k, key, table)
            rounded.append(own)
            if side in moving:
                terms[side] = Term(moving[side], pair[other], kept.operand if across_k else None)
        return rounded, terms

    def may_keep(self, side: int, pair: Pair, table: Arrays) -> bool:
        tokens, features = (self._upright(each, x).shape[-2] for each, x in enumerate(pair))
        return side == 0 or features <= _KEPT_ROWS_PER_TOKEN * tokens

    def plain_product(self, x: jax.Array, w: jax.Array, table: Arrays) -> jax.Array:
        return _full_precision(self._upright(0, x), self._upright(1, w), self.precision)

    def batched(self, tangent: Tangent, dims: Any, size: int) -> jax.Array:
        """The tangents of `size` examples, stacked. `dims` has the mapped axis of each leaf."""
        return jax.tree.map(lambda leaf, dim: leading(leaf, dim, 1), tangent, dims).bind(self)

    def gradients(self, g: jax.Array, tangent: Tangent) -> dict[int, jax.Array]:
        """The quantised gradient of each leaf that is being transposed, by the leaf's `id`."""
        terms, key, table = tangent
        wanted = {side: x for side, x in terms.items() if ad.is_undefined_primal(x.tangent)}
        direct = [side for side in wanted if not self.moves_rows(side, g, tangent)]
        rows, columns = (self.treatment(GRADIENTS[x], 0) if x in direct else None for x in (0, 1))
        g_factors, gradients = self.read(g, rows, columns, key, table), {}
        for side, term in wanted.items():
            if side not in direct:
                gradients[id(term.tangent)] = self.gradient_of_moved_rows(side, g, tangent)
                continue
            across_k = self.treatment(GRADIENTS[side], 1)
            _, b = self.factors(1 - side, term.other, None, across_k, key, table)
            # Nothing reads the operand that a kept one replaces, so that is never computed.
            b = dataclasses.replace(b, operand=term.kept or b.operand)
            dtype = term.tangent.aval.dtype
            gradients[id(term.tangent)] = self.gradient(side, g_factors[side], b, dtype, table)
        return gradients

    def gradient(
        self, side: int, g: Factor, b: Factor, dtype: np.dtype, table: Arrays
    ) -> jax.Array:
        left, right = (b, g) if self.transposed[side] else (g, b)
        return self.multiply(GRADIENTS[side], left, right, dtype, table)

    def moves_rows(self, side: int, g: jax.Array, tangent: Tangent) -> bool:
        """Under `vmap`, a shared operand's gradient has blocks that run across the examples."""
        return tangent.terms[side].tangent.aval.shape[:-2] != g.shape[:-2]

    def gradient_of_moved_rows(self, side: int, g: jax.Array, tangent: Tangent) -> jax.Array:
        (terms, key, table), g = tangent, g.mT if side else g
        aval = terms[side].tangent.aval
        g, other = fold_shared_batches(aval.shape, g, self._upright(1 - side, terms[side].other))
        if key is not None:
            shared = [axis for axis, size in enumerate(aval.shape[:-2]) if size != key.shape[axis]]
            key = key.sum(shared, dtype=key.dtype, keepdims=True)
        a, b = (self.treatment(GRADIENTS[side], each) for each in (0, 1))
        by_rows, _ = self.read(g, a, None, key, table)
        _, by_columns = self.read(other, None, b, key, table)
        return self.gradient(side, by_rows, by_columns, aval.dtype, table)

    def treatment(self, product: str, side: int) -> Treatment:
        return treatments(getattr(self.recipe, product), PRODUCTS.index(product))[side]

    def factors(
        self, side: int, x: jax.Array, along: Treatment, across: Treatment, key: Key, table: Arrays
    ) -> tuple[Factor, ...]:
        """The input or the weight, treated along K and across it."""
        order = -1 if self.transposed[side] else 1
        rows, columns = (along, across)[::order]
        return self.read(x, rows, columns, key, table)[::order]

    def read(
        self, x: jax.Array, rows: Treatment, columns: Treatment, key: Key, table: Arrays
    ) -> tuple[Factor, Factor]:
        return factors(x, rows, columns, key, self.options.implementation)

    def multiply(
        self, product: str, a: Factor, b: Factor, dtype: np.dtype, table: Arrays
    ) -> jax.Array:
        if not table and getattr(self.recipe, product) is None:
            return _full_precision(a.operand.data, b.operand.data, self.precision).astype(dtype)
        options = dataclasses.replace(self.options, out=PLAIN_FORMATS[dtype.name].element)
        return straight_through(a, b, options, None, table)

    def _upright(self, side: int, x: jax.Array) -> jax.Array:
        return x.mT if self.transposed[side] else x


def treatments(recipe: ProductRecipe | None, number: int = 0) -> tuple[Treatment, Treatment]:
    """How a product treats its two operands. Products that share a key differ in their `number`."""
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


def _full_precision(a: jax.Array, b: jax.Array, precision: lax.PrecisionLike) -> jax.Array:
    a, b = (x.astype(jnp.promote_types(a.dtype, b.dtype)) for x in (a, b))
    return jnp.matmul(a, b.mT, precision=precision, preferred_element_type=jnp.float32)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _forward(
    layer: Layer, pair: Pair, key: Key, table: Arrays, rounded: Sequence[Factor]
) -> jax.Array:
    out = layer.forward(pair, key, table, rounded)
    # The tangent depends on the key, and JAX assumes that `vmap` maps it just when it maps `out`.
    return out if key is None else jnp.where(key[..., :1] > 0, out, out)


@functools.partial(_forward.defjvp, symbolic_zeros=True)
def _forward_jvp(layer: Layer, primals: Any, tangents: Any) -> tuple[jax.Array, Any]:
    pair, key, table, _ = primals
    moving = {side: x for side, x in enumerate(tangents[0]) if not isinstance(x, SymbolicZero)}
    rounded, terms = layer.linearise(pair, moving, key, table)
    out = _forward(layer, pair, key, table, rounded)
    if not terms:
        return out, SymbolicZero(jax.typeof(out).to_tangent_aval())
    return out, Tangent(terms, key, table).bind(layer)


def _compute_tangent(*leaves: jax.Array, layer: Layer, tree: PyTreeDef) -> jax.Array:
    tangent = tree.unflatten(leaves)
    pairs = (term.pair(side) for side, term in tangent.terms.items())
    products = [layer.plain_product(x, w, tangent.table) for x, w in pairs]
    out = sum(products[1:], products[0]).astype(layer.options.out.dtype)
    return jnp.broadcast_to(out, (*tangent.batch, *out.shape[-2:]))


def _tangent_type(*avals: ShapedArray, layer: Layer, tree: PyTreeDef) -> ShapedArray:
    tangent = tree.unflatten(avals)
    side, term = next(iter(tangent.terms.items()))
    pair = zip(term.pair(side), layer.transposed, strict=True)
    shape = (*tangent.batch, *(x.shape[-1 if is_transposed else -2] for x, is_transposed in pair))
    like = next(aval for aval in avals if aval.ndim == len(shape))
    return like.update(shape=shape, dtype=layer.options.out.dtype, weak_type=False)


def _tangent_batch(
    axis: Any,
    leaves: Sequence[jax.Array],
    dims: Sequence[int | None],
    layer: Layer,
    tree: PyTreeDef,
) -> tuple[jax.Array, int | None]:
    if all(dim is None for dim in dims):
        return tangent_p.bind(*leaves, layer=layer, tree=tree), None
    return layer.batched(tree.unflatten(leaves), tree.unflatten(dims), axis.size), 0


def _tangent_jvp(
    leaves: Any, tangents: Any, layer: Layer, tree: PyTreeDef
) -> tuple[jax.Array, Any]:
    (terms, key, table), moved = tree.unflatten(leaves), tree.unflatten(tangents).terms
    of_tangents, of_others = {}, {}
    for side, term in terms.items():
        if type(moved[side].tangent) is not ad.Zero:
            of_tangents[side] = term._replace(tangent=moved[side].tangent)
        if type(moved[side].other) is not ad.Zero:
            of_others[1 - side] = Term(moved[side].other, term.tangent)
    out = tangent_p.bind(*leaves, layer=layer, tree=tree)
    parts = [Tangent(each, key, table).bind(layer) for each in (of_tangents, of_others) if each]
    if not parts:
        return out, ad.Zero(jax.typeof(out).to_tangent_aval())
    return out, jnp.broadcast_to(sum(parts[1:], parts[0]), out.shape)


def _tangent_transpose(
    g: Any, *leaves: Any, layer: Layer, tree: PyTreeDef
) -> list[jax.Array | None]:
    gradients = layer.gradients(ad.instantiate_zeros(g), tree.unflatten(leaves))
    return [gradients.get(id(leaf)) for leaf in leaves]


tangent_p = Primitive("mxmma_layer_tangent")
tangent_p.def_impl(_compute_tangent)
tangent_p.def_abstract_eval(_tangent_type)
mlir.register_lowering(tangent_p, mlir.lower_fun(_compute_tangent, multiple_results=False))
compat.needs_devices.add(tangent_p)
batching.fancy_primitive_batchers[tangent_p] = _tangent_batch
ad.primitive_jvps[tangent_p] = _tangent_jvp
ad.primitive_transposes[tangent_p] = _tangent_transpose
