"""Products whose gradients go straight through the rounding of their operands."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.sharding import AbstractMesh, PartitionSpec

from jax_mxmma._backends.backend import Arrays
from jax_mxmma._backends.xla import quantizing, segments
from jax_mxmma._backends.xla.packing import move_bits
from jax_mxmma._core.problem import K_MULTIPLE
from jax_mxmma._core.products import Unrounded
from jax_mxmma._core.rounding import Rotation, Rounding
from jax_mxmma._rules import sharding
from jax_mxmma._rules.grouped import grouped_across, grouped_product
from jax_mxmma._rules.operand import NO_GRADIENT, Operand, refuse_gradient
from jax_mxmma._rules.product import Options, across_product, bias_term, dense_product, spread_like
from jax_mxmma._rules.quantize import Key, key_words, rounded
from jax_mxmma._rules.remat import as_dot

# What happens to a plain operand on its way into a product.
Treatment = Rounding | Rotation | None
# A product with stored weights may round so many rows itself. For more, one call more costs little.
_FEW_ROWS = 64


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Factor:
    """An operand and, if it was rounded on the way in, what from. Only derivatives use that."""

    operand: Operand
    source: jax.Array | None = None
    key: jax.Array | None = None
    rotation: Rotation | None = dataclasses.field(default=None, metadata={"static": True})
    # It came quantised, and so has no derivative.
    is_stored: bool = dataclasses.field(default=False, metadata={"static": True})

    @staticmethod
    def of(x: jax.Array, treatment: Treatment, key: Key, quantised: Operand | None) -> "Factor":
        if isinstance(treatment, Rounding):
            assert quantised is not None
            return Factor(quantised, x, key, treatment.rotation)
        return Factor(Operand.plain(quantizing.rotate(x, treatment, key) if treatment else x))


def factors(
    x: jax.Array, rows: Treatment, columns: Treatment, key: Key, implementation: str | None
) -> tuple[Factor, Factor]:
    """`x` and its transpose, from one read."""
    first, second = (each if isinstance(each, Rounding) else None for each in (rows, columns))
    by_rows, by_columns = rounded(lax.stop_gradient(x), first, second, implementation, key=key)
    return Factor.of(x, rows, key, by_rows), Factor.of(x.mT, columns, key, by_columns)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sizes:
    """How many of the sorted rows each group has, as a caller gives that."""

    sizes: jax.Array
    offset: jax.Array | None

    def table(self, a: jax.Array, b: jax.Array) -> Arrays:
        return segments.from_sizes(self.sizes, self.offset, len(b), len(a))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Choices:
    """The matrix of `b` for each of `a`, as a caller gives that, with the rank of their batch."""

    index: jax.Array

    def table(self, a: jax.Array, b: jax.Array) -> Arrays:
        return {"index": segments.as_int32(self.index)[..., None]}

    def narrowed(self, b: Operand, bias: jax.Array | None) -> tuple["Choices", Operand, Any]:
        """Keeps just the chosen matrices if they are fewer, for a stack that will be copied."""
        groups, index = len(b.data), segments.as_int32(self.index)
        if index.size >= groups:
            return self, b, bias
        is_live = segments.is_within(index, groups)
        chosen = jnp.where(is_live, index, 0).ravel()
        b, bias = jax.tree.map(
            lambda x: x if len(x) == 1 else move_bits(lambda x: x[chosen], x), (b, bias)
        )
        places = jnp.arange(index.size, dtype=jnp.int32).reshape(index.shape)
        return Choices(jnp.where(is_live, places, -1)), b, bias


@functools.partial(jax.jit, static_argnums=(4, 5, 6), inline=True)
def multiply(
    a: Operand,
    b: Operand,
    bias: jax.Array | None,
    key: jax.Array | None,
    k: int,
    roundings: tuple[Rounding | None, Rounding | None],
    options: Options,
    routing: Sizes | Choices | None = None,
) -> jax.Array:
    """The product of checked operands, over the first `k` elements of each row."""

    def factor(x: Operand, rounding: Rounding | None, key: jax.Array | None) -> Factor:
        if rounding:
            words = key_words(key, x.data.ndim)
            return factors(x.data, rounding, None, words, options.implementation)[0]
        if x.format.scale:
            # Only the check is wanted: a `scan` would keep its result anew for each step.
            refuse_gradient(x)
        return Factor(x.padded(k), is_stored=bool(x.format.scale))

    def run(a: Operand, b: Operand, bias: jax.Array | None, key: Key, routing: Any) -> jax.Array:
        if isinstance(routing, Choices) and (k % K_MULTIPLE or roundings[1]):
            routing, b, bias = routing.narrowed(b, bias)
        groups = routing and routing.table(a.data, b.data)
        if isinstance(routing, Sizes):
            a = dataclasses.replace(a, data=live_rows(a.data, roundings[0], groups, len(b.data)))
        right = factor(b, roundings[1], key)
        left = right.is_stored and _left_to_product(a, roundings[0], routing)
        left = left or factor(a, roundings[0], key)
        if k % K_MULTIPLE and a.format.zero and b.format.zero:
            # The padding of unsigned elements is not zero, and here it would meet more of its kind.
            left = Factor(Operand.plain(left.operand.values()[..., :k]), is_stored=True)
        return straight_through(left, right, options, bias, groups)

    def out_spec(mesh: AbstractMesh) -> PartitionSpec:
        if routing is None:
            return sharding.product_spec(mesh, a.data, b.data, bias)
        return sharding.grouped_spec(mesh, a.data, b.data, getattr(routing, "index", None))

    # A derivative pads stored weights again. A `scan` would keep a copy for each step.
    function = jax.checkpoint(run) if k % K_MULTIPLE and b.format.scale else run
    out = sharding.follow_explicit_axes(function, (a, b, bias, key, routing), out_spec)
    return as_dot(out, a.data, b.data, None if routing is None else False)


def _left_to_product(a: Operand, rounding: Rounding | None, routing: object) -> Factor | None:
    """A few rows, which the product will round. No derivative of stored weights needs them so."""
    if not rounding or not 0 < math.prod(a.data.shape[:-1]) <= _FEW_ROWS:
        return None
    source = Unrounded.of(a.format.element, rounding)
    # `vmap` joins the sorted rows of its examples, which must not then share a scale.
    if not source or (isinstance(routing, Sizes) and source.format.shares_scales):
        return None
    return Factor(dataclasses.replace(a, data=lax.stop_gradient(a.data), source=source), a.data)


@functools.partial(jax.jit, static_argnums=(2, 3), inline=True)
def multiply_across(
    a: jax.Array, b: Operand, k: int, options: Options, routing: Sizes | None = None
) -> jax.Array:
    """`a @ b`, for the first `k` elements of each stored row of `b`."""

    def run(a: jax.Array, b: Operand, routing: Sizes | None) -> jax.Array:
        refuse_gradient(b)
        if routing is None:
            return across_product(a, b.padded(k), options)[..., :k]
        return grouped_across(a, b.padded(k), options, routing.table(a, b.data))[..., :k]

    def out_spec(mesh: AbstractMesh) -> PartitionSpec:
        return sharding.across_spec(mesh, a, b.data, k, routing is not None)

    function = jax.checkpoint(run) if k % K_MULTIPLE else run
    out = sharding.follow_explicit_axes(function, (a, b, routing), out_spec)
    return as_dot(out, a, b.data, None if routing is None else False)


def live_rows(x: jax.Array, treatment: Treatment, table: Arrays, groups: int) -> jax.Array:
    """Zeroes the rows of no group, where they would have a say in the scales of others."""
    if not (isinstance(treatment, Rounding) and treatment.format.shares_scales):
        return x
    is_live = segments.is_within(segments.matrix_of_results(table, len(x)), groups)
    return jnp.where(is_live[:, None], x, 0)


def straight_through(
    a: Factor,
    b: Factor,
    options: Options,
    bias: jax.Array | None = None,
    groups: Arrays | None = None,
) -> jax.Array:
    if a.source is None and b.source is None:
        return _multiply_padded(a.operand, b.operand, options, bias, groups)
    return _straight_through(options, a, b, bias, groups)


def _multiply_padded(
    a: Operand, b: Operand, options: Options, bias: jax.Array | None, groups: Arrays | None
) -> jax.Array:
    pair = a.padded(), b.padded()
    return (
        grouped_product(*pair, options, bias, groups)
        if groups
        else dense_product(*pair, options, bias)
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _straight_through(
    options: Options, a: Factor, b: Factor, bias: jax.Array | None, groups: Arrays | None
) -> jax.Array:
    return _multiply_padded(a.operand, b.operand, options, bias, groups)


@functools.partial(_straight_through.defjvp, symbolic_zeros=True)
def _straight_through_jvp(options: Options, primals: Any, tangents: Any) -> Any:
    out, groups, terms = _straight_through(options, *primals), primals[3], []
    for own, other in ((0, 1), (1, 0)):
        x, moved = primals[own], tangents[own]
        tangent = moved.operand.data if x.source is None else moved.source
        if isinstance(tangent, SymbolicZero) or x.is_stored:
            continue
        plain = Factor.of(tangent, x.rotation, x.key, None).operand
        fixed = primals[other].operand
        fixed = fixed if primals[other].source is None else _only_once(fixed, primals[other].source)
        # A configuration is for one pair of formats, and a tangent is never rounded.
        kept = options if x.source is None else dataclasses.replace(options, config=None)
        a, b = (fixed, plain) if own else (plain, fixed)
        terms.append(_multiply_padded(a, b, kept, None, groups))
    if tangents[2] is not None and not isinstance(tangents[2], SymbolicZero):
        bias = bias_term(tangents[2], groups, len(primals[1].operand.data), out.shape[-2])
        terms.append(spread_like(bias, out))
    if not terms:
        return out, SymbolicZero(jax.typeof(out).to_tangent_aval())
    return out, spread_like(sum(terms[1:], terms[0]), out)


@jax.custom_jvp
def _only_once(operand: Operand, source: jax.Array) -> Operand:
    """A rounded operand in a derivative. The next derivative would take it for a constant."""
    return operand


@_only_once.defjvp
def _only_once_jvp(primals: Any, tangents: Any) -> Any:
    raise TypeError(NO_GRADIENT)
