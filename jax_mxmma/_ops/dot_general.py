"""`dot_general`: a drop-in for `jax.lax.dot_general` whose three products are quantised."""

import dataclasses
import functools
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_mxmma._core.recipes import ProductRecipe, Recipe, read_recipe
from jax_mxmma._ops import across, checks, operands
from jax_mxmma._ops.contraction import Axes, Contraction, as_matrix, count_inner
from jax_mxmma._ops.mxarray import AnyArray, MXArray
from jax_mxmma._ops.quantize import dequantize
from jax_mxmma._rules import sharding
from jax_mxmma._rules.layer import Layer, treatments
from jax_mxmma._rules.multiply import Sizes, multiply
from jax_mxmma._rules.product import Options
from jax_mxmma._rules.quantize import Key, key_words


def dot_general(
    lhs: ArrayLike | MXArray,
    rhs: ArrayLike | MXArray,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: Any = None,
    reduction_order: object = None,
    recipe: Recipe | str = "mxfp8",
    key: jax.Array | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """Like `jax.lax.dot_general`, with the product and both its gradients quantised by `recipe`.

    Each of the three products quantises its operands afresh, along its own contraction.

    Args:
      lhs: the layer's input: float32, bfloat16 or float16, or an `MXArray`.
      rhs: the layer's weight, likewise. An `MXArray` is used as it is, and the other operand gets
        `scaled_matmul`'s gradient. It is blocked along the one contracted axis, or along a free
        one. In that case the other operand is not rounded either.
      dimension_numbers: `((lhs_contracting, rhs_contracting), (lhs_batch, rhs_batch))`.
      precision: applies to the products that the recipe leaves in full precision.
      preferred_element_type: the result's dtype; by default that of the operands.
      out_sharding: the result's sharding, in an Explicit mesh.
      reduction_order: None or `"unordered"`, which mean the same.
      recipe: a `Recipe`, or `"mxfp8"`, `"mxfp6"`, `"mxfp4"`, `"mxfp4_deterministic"`, `"nvfp4"`
        or `"fp8_blockwise"`.
      key: a fresh random key for each step, if the recipe rounds or rotates at random.
      implementation: as in `scaled_matmul`.
    """
    checks.reduction_order(reduction_order)
    lhs, rhs = read_side("lhs", lhs), read_side("rhs", rhs)
    contraction = Contraction.read(lhs, rhs, dimension_numbers)
    chosen, options = read_settings(lhs, rhs, recipe, key, preferred_element_type, implementation)
    precision = tuple(precision) if isinstance(precision, list) else precision
    key = checks.random_key(key)
    return _dot_general(lhs, rhs, key, contraction, chosen, precision, options, out_sharding)


def read_settings(
    lhs: AnyArray,
    rhs: AnyArray,
    recipe: Recipe | str,
    key: Key,
    dtype: DTypeLike | None,
    implementation: str | None,
) -> tuple[Recipe, Options]:
    """The part of `recipe` that applies to these operands, and the options of their product."""
    chosen = read_recipe(recipe)
    plain = [x.dtype for x in (lhs, rhs) if not isinstance(x, MXArray)]
    if len(plain) < 2:
        chosen = Recipe(chosen.forward and _without_rotation(chosen.forward))
    checks.key_for(chosen, recipe, key)
    checks.backend(implementation)
    if dtype is None and plain:
        dtype = functools.reduce(jnp.promote_types, plain)
    return chosen, Options(checks.result_element(dtype), implementation)


def _without_rotation(forward: ProductRecipe) -> ProductRecipe:
    if forward.rotation != "none":
        warnings.warn(
            f"the recipe's forward product has rotation={forward.rotation!r}, which is left out: "
            "a rotation cancels only if both operands get it, and an MXArray is already rounded",
            stacklevel=4,
        )
    return dataclasses.replace(forward, rotation="none")


def read_side(name: str, x: object) -> Any:
    if isinstance(x, MXArray):
        return x
    x = checks.array(name, x)
    checks.wide_float(name, x)
    return x


@functools.partial(jax.jit, static_argnums=(3, 4, 5, 6, 7), inline=True)
def _dot_general(
    lhs: AnyArray,
    rhs: AnyArray,
    key: jax.Array | None,
    contraction: Contraction,
    recipe: Recipe,
    precision: lax.PrecisionLike,
    options: Options,
    out_sharding: Any,
) -> jax.Array:
    def run(lhs: AnyArray, rhs: AnyArray, key: jax.Array | None) -> jax.Array:
        if isinstance(lhs, MXArray) or isinstance(rhs, MXArray):
            return _stored(lhs, rhs, key, contraction, treatments(recipe.forward), options)
        x, w = contraction.as_matrices(lhs, rhs, contraction.transposed)
        words = key_words(key, x.ndim) if recipe.needs_key else None
        out = Layer(recipe, precision, options, contraction.transposed)(x, w, words)
        return out.reshape(contraction.out_shape)

    out = sharding.follow_explicit_axes(
        run, (lhs, rhs, key), lambda mesh: out_sharding or contraction.out_spec(mesh, lhs, rhs)
    )
    return out if out_sharding is None else jax.sharding.reshard(out, out_sharding)


def _stored(
    lhs: AnyArray,
    rhs: AnyArray,
    key: Key,
    contraction: Contraction,
    roundings: Sequence[Any],
    options: Options,
) -> jax.Array:
    """The product where at least one operand is an `MXArray`."""
    left, right = _place(lhs, contraction.lhs), _place(rhs, contraction.rhs)
    if left > right:  # Only the right operand can be read in those ways.
        return contraction.unswap(
            _stored(rhs, lhs, key, contraction.swapped(), roundings[::-1], options)
        )
    is_across, inner_axes = right
    if not (is_across and isinstance(rhs, MXArray)):
        a, b = contraction.as_matrices(lhs, rhs, (False, False))
        out = with_quantised(a, b, key, roundings, options, inner_axes=inner_axes)
        return out.reshape(contraction.out_shape)
    x_axes, axes = contraction.lhs, contraction.rhs.across(rhs)
    batch, others = len(x_axes.batch), axes.batch[len(x_axes.batch) :]
    x = as_matrix(dequantize(lhs, jnp.float32) if isinstance(lhs, MXArray) else lhs, x_axes, False)
    x = lax.expand_dims(x, range(batch, len(axes.batch)))
    out = across.multiply(x, as_matrix(rhs, axes, False), options, inner_axes=inner_axes)
    # Each axis is named by its place in the result.
    first = batch + len(x_axes.free)
    place = {axis: first + i for i, axis in enumerate(contraction.rhs.free)}
    order = [*range(batch), *(place[x] for x in others), *range(batch, first)]
    order += [place[x] for x in rhs.blocked_axes]
    return out.reshape([contraction.out_shape[x] for x in order]).transpose(np.argsort(order))


def _place(x: AnyArray, axes: Axes) -> tuple[bool, int]:
    """Whether the product runs across the blocks of `x`, and its batch axes behind its rows."""
    if not isinstance(x, MXArray):
        return False, 0
    is_across = axes.contracted != x.blocked_axes
    batch, rows, _ = axes.across(x) if is_across else axes
    return is_across, count_inner(batch, rows)


def with_quantised(
    a: AnyArray,
    b: AnyArray,
    key: Key,
    roundings: Sequence[Any],
    options: Options,
    routing: Sizes | None = None,
    inner_axes: int = 0,
) -> jax.Array:
    """`a @ b.mT`, where at least one is an `MXArray`. The other gets its one of `roundings`."""
    own = tuple(
        None if isinstance(x, MXArray) else y for x, y in zip((a, b), roundings, strict=True)
    )
    left, right = operands.read("lhs", a), operands.read("rhs", b, inner_axes=inner_axes)
    return multiply(left.operand, right.operand, None, key, a.shape[-1], own, options, routing)
