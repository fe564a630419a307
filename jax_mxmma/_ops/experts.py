"""`grouped_matmul`, `gather_matmul` and `ragged_dot`: products with a stack of matrices."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_mxmma._core.recipes import Recipe
from jax_mxmma._ops import across, checks, operands
from jax_mxmma._ops.dot_general import read_settings, read_side, with_quantised
from jax_mxmma._ops.mxarray import AnyArray, MXArray
from jax_mxmma._rocm.config import KernelConfig
from jax_mxmma._rules import sharding
from jax_mxmma._rules.layer import treatments
from jax_mxmma._rules.multiply import Choices, Sizes
from jax_mxmma._rules.product import Options
from jax_mxmma._rules.quantize import Key, key_words
from jax_mxmma._rules.ragged_layer import RaggedLayer


def grouped_matmul(
    a: ArrayLike | MXArray,
    a_scale: ArrayLike | None,
    b: ArrayLike | MXArray,
    b_scale: ArrayLike | None,
    group_sizes: ArrayLike,
    *,
    group_offset: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    a_format: str | None = None,
    b_format: str | None = None,
    preferred_element_type: DTypeLike | None = None,
    implementation: str | None = None,
    config: KernelConfig | None = None,
) -> jax.Array:
    """Multiplies each group of consecutive rows of `a` by its own matrix of `b`.

    Rows of no group give zeros, whatever they hold. The other arguments are `scaled_matmul`'s.

    Args:
      a: `[M, K]`, with its rows sorted by group.
      b: `[G, N, K]`.
      group_sizes: `[G]` integers, needed only at run time. A negative one counts as 0, and a sum
        past M is cut off.
      group_offset: if given, `group_sizes` lists every group, and `b` holds those from this one on.
      bias: `[G, N]`, or `[N]` for every group.

    Returns:
      An array of shape `[M, N]`.
    """
    left, right = operands.read("a", a, a_scale, a_format), operands.read("b", b, b_scale, b_format)
    _check_rank("a", left.operand.data, "M", "K")
    _check_rank("b", right.operand.data, "G", "N", "K")
    sizes = _read_sizes(group_sizes, group_offset, "b", len(right.operand.data))
    return operands.multiply_arguments(
        left, right, preferred_element_type, implementation, config, bias, sizes
    )


def gather_matmul(
    a: ArrayLike | MXArray,
    a_scale: ArrayLike | None,
    b: ArrayLike | MXArray,
    b_scale: ArrayLike | None,
    index: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    a_format: str | None = None,
    b_format: str | None = None,
    preferred_element_type: DTypeLike | None = None,
    implementation: str | None = None,
    config: KernelConfig | None = None,
) -> jax.Array:
    """`scaled_matmul(a, b[index])`, with no copy of the chosen matrices.

    To route tokens, pass `x[:, None, None]` and indices of shape `[tokens, top_k]`. A scalar index
    picks a layer inside a loop. The other arguments are `scaled_matmul`'s.

    Args:
      a: `[..., M, K]`.
      b: `[G, N, K]`.
      index: integers that broadcast against the leading dimensions of `a`. One outside 0 to G - 1,
        -1 included, gives zeros and reads nothing.
      bias: `[G, N]`, or `[N]` for every matrix.

    Returns:
      An array of shape `[..., M, N]`.
    """
    left, right = operands.read("a", a, a_scale, a_format), operands.read("b", b, b_scale, b_format)
    _check_rank("b", right.operand.data, "G", "N", "K")
    index, a_batch = checks.integers("index", index), left.operand.data.shape[:-2]
    try:
        rank = len(np.broadcast_shapes(index.shape, a_batch))
    except ValueError:
        raise ValueError(
            f"index has shape {index.shape}; expected it to broadcast with {a_batch}, the leading "
            "dimensions of a"
        ) from None
    rows = jax.tree.map(lambda x: lax.expand_dims(x, range(rank + 2 - x.ndim)), left.operand)
    left, choices = (
        dataclasses.replace(left, operand=rows),
        Choices(lax.expand_dims(index, range(rank - index.ndim))),
    )
    return operands.multiply_arguments(
        left, right, preferred_element_type, implementation, config, bias, choices
    )


def ragged_dot(
    lhs: ArrayLike | MXArray,
    rhs: ArrayLike | MXArray,
    group_sizes: ArrayLike,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: ArrayLike | None = None,
    out_sharding: Any = None,
    *,
    reduction_order: object = None,
    recipe: Recipe | str = "mxfp8",
    key: jax.Array | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """Like `jax.lax.ragged_dot`, with the product and both its gradients quantised by `recipe`.

    In the weight's gradient, blocks restart at each group. Other arguments are `dot_general`'s.

    Args:
      lhs: `[M, K]`, with its rows sorted by group.
      rhs: `[G, K, N]`. An `MXArray` is blocked along K, or along N, and then `lhs` is not rounded.
      group_sizes: as in `grouped_matmul`.
      precision: has no effect. What a recipe leaves unquantised has full precision.
      preferred_element_type: the result's dtype; by default that of the operands.
      group_offset: as in `grouped_matmul`.
    """
    checks.reduction_order(reduction_order)
    x, w = read_side("lhs", lhs), read_side("rhs", rhs)
    _check_rank("lhs", x, "M", "K")
    _check_rank("rhs", w, "G", "K", "N")
    if x.shape[1] != w.shape[1]:
        raise ValueError(f"lhs has K={x.shape[1]} and rhs has K={w.shape[1]}; expected the same K")
    if isinstance(x, MXArray) and x.blocked_axes != (1,):
        raise ValueError(f"lhs is {x}; expected it to be blocked along K, axis 1")
    if isinstance(w, MXArray) and w.blocked_axes not in ((1,), (2,)):
        raise ValueError(f"rhs is {w}; expected it to be blocked along K or N, axis 1 or 2")
    sizes = _read_sizes(group_sizes, group_offset, "rhs", w.shape[0])
    chosen, options = read_settings(x, w, recipe, key, preferred_element_type, implementation)
    return _ragged_dot(x, w, sizes, checks.random_key(key), chosen, options, out_sharding)


@functools.partial(jax.jit, static_argnums=(4, 5, 6), inline=True)
def _ragged_dot(
    x: AnyArray,
    w: AnyArray,
    sizes: Sizes,
    key: Key,
    recipe: Recipe,
    options: Options,
    out_sharding: Any,
) -> jax.Array:
    def run(x: jax.Array, w: jax.Array, sizes: Sizes, key: Key) -> jax.Array:
        words = key_words(key, 2) if recipe.needs_key else None
        layer = RaggedLayer(recipe, options, len(w))
        return layer(x, w, words, layer.table(sizes, x, w))

    if across.has_blocked_columns(w):
        out = across.multiply(x, w, options, sizes)
    elif isinstance(x, MXArray) or isinstance(w, MXArray):
        out = with_quantised(x, w.mT, key, treatments(recipe.forward), options, sizes)
    else:
        out = sharding.follow_explicit_axes(
            run,
            (x, w, sizes, key),
            lambda mesh: out_sharding or sharding.grouped_spec(mesh, x, w, b_labels="gkn"),
        )
    return out if out_sharding is None else jax.sharding.reshard(out, out_sharding)


def _check_rank(name: str, x: AnyArray, *axes: str) -> None:
    if x.ndim != len(axes):
        raise ValueError(
            f"{name} has {x.ndim} dimensions; expected {len(axes)}, [{', '.join(axes)}]. "
            "jax.vmap adds more"
        )


def _read_sizes(sizes: object, offset: object, stack: str, groups: int) -> Sizes:
    sizes = checks.integers("group_sizes", sizes)
    if offset is None:
        if sizes.shape != (groups,):
            raise ValueError(
                f"group_sizes has shape {sizes.shape}; expected {(groups,)}, a size for each "
                f"matrix of {stack}, or else a group_offset"
            )
        return Sizes(sizes, None)
    offset = checks.integers("group_offset", offset)
    if offset.shape not in ((), (1,)):
        raise ValueError(f"group_offset has shape {offset.shape}; expected one integer")
    if sizes.ndim != 1 or len(sizes) < groups:
        raise ValueError(
            f"group_sizes has shape {sizes.shape}; expected a size for every group, and so at "
            f"least the {groups} that {stack} holds"
        )
    return Sizes(sizes, offset)
