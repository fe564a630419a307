"""`scaled_matmul`, and the `@` operator of `MXArray`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike, DTypeLike

from jax_mxmma._ops import checks, operands
from jax_mxmma._ops.mxarray import MXArray
from jax_mxmma._ops.quantize import Rounding
from jax_mxmma._rocm.config import KernelConfig
from jax_mxmma._rules import sharding
from jax_mxmma._rules.product import NO_GRADIENT, Operand, Options, product

Roundings = tuple[Rounding | None, Rounding | None]
Keys = tuple[jax.Array | None, jax.Array | None]


def scaled_matmul(
    a: ArrayLike | MXArray,
    a_scale: ArrayLike | None,
    b: ArrayLike | MXArray,
    b_scale: ArrayLike | None,
    *,
    a_format: str | None = None,
    b_format: str | None = None,
    preferred_element_type: DTypeLike | None = None,
    implementation: str | None = None,
    config: KernelConfig | None = None,
) -> jax.Array:
    """`dequantize(a) @ dequantize(b).mT`, computed from the packed operands.

    Each scale follows its operand, unlike in `jax.nn.scaled_matmul`. Leading dimensions broadcast.
    Gradients reach plain operands, straight through any quantisation on the way in.

    Args:
      a: `[..., M, K]` elements, as stored by `quantize`, as `float4_e2m1fn` or as bytes. With a
        scale of None: a plain array, or an `MXArray`.
      a_scale: `[..., M, ceil(K / block)]` scales, in their own dtype or as bytes, or None.
      b: `[..., N, K]`, like `a`.
      b_scale: `[..., N, ceil(K / block)]`, or None.
      a_format: needed for FP6 and for FP8 given as bytes. With a plain `a`, quantises it.
      b_format: the same for `b`.
      preferred_element_type: float32, bfloat16 or float16. The default is float32, or int32 for
        two plain integer operands.
      implementation: None (the best available), `"native"`, `"xla"` or `"simulate:<chip>"`.
      config: overrides parts of the AMD kernel's configuration. Others ignore all but `clamp`.

    Returns:
      An array of shape `[..., M, N]`.
    """
    left, right = operands.read_pair(a, a_scale, b, b_scale, a_format, b_format)
    checks.backend(implementation, config)
    out = checks.result_element(preferred_element_type, left.operand.format.is_plain_integer)
    options = Options(out, implementation, config)
    return multiply(
        left.operand, right.operand, (None, None), (left.rounding, right.rounding), options
    )


def matmul_operator(a: Any, b: Any) -> jax.Array:
    """`a @ b` by NumPy's rules, where at least one side is an `MXArray`."""
    a, b = (x if isinstance(x, MXArray) else checks.array("an operand of @", x, 1) for x in (a, b))
    for side, x, axis in (("left", a, a.ndim - 1), ("right", b, max(b.ndim - 2, 0))):
        if isinstance(x, MXArray) and x.axis != axis:
            raise ValueError(
                f"the {side} operand of @ is {x}; expected it to be blocked along axis {axis}, "
                "which is contracted. For a weight of shape [N, K], write x @ q.T"
            )
    plain = [x.dtype for x in (a, b) if not isinstance(x, MXArray) and x.dtype.itemsize > 1]
    rows, columns = a[None] if a.ndim == 1 else a, b[None] if b.ndim == 1 else b.mT
    out = scaled_matmul(rows, None, columns, None, preferred_element_type=next(iter(plain), None))
    return jnp.squeeze(out, [axis for axis, x in ((-2, a), (-1, b)) if x.ndim == 1])


@functools.partial(jax.jit, static_argnums=(3, 4), inline=True)
def multiply(
    a: Operand, b: Operand, keys: Keys, roundings: Roundings, options: Options
) -> jax.Array:
    """The product of checked operands, each quantised first if it has a rounding."""

    def run(a: Operand, b: Operand, keys: Keys) -> jax.Array:
        a, b = operands.pad_operand(a), operands.pad_operand(b)
        if any(roundings) or a.global_scale is not None or b.global_scale is not None:
            return _straight_through(roundings, options, a, b, keys)
        return product(a, b, options)

    return sharding.follow_explicit_axes(
        run, (a, b, keys), lambda mesh: sharding.product_spec(mesh, a.data, b.data)
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _straight_through(
    roundings: Roundings, options: Options, a: Operand, b: Operand, keys: Keys
) -> jax.Array:
    a, b = _rounded(roundings, options, (a, b), keys)
    return product(a, b, options)


@functools.partial(_straight_through.defjvp, symbolic_zeros=True)
def _straight_through_jvp(
    roundings: Roundings, options: Options, primals: Any, tangents: Any
) -> tuple[jax.Array, jax.Array]:
    a, b = _rounded(roundings, options, primals[:2], primals[2])
    terms = []
    for position, tangent in enumerate(tangents[:2]):
        if all(isinstance(leaf, SymbolicZero) for leaf in jax.tree.leaves(tangent)):
            continue
        if tangent.format.scale:
            raise TypeError(NO_GRADIENT)
        plain = Operand.plain(tangent.data)
        terms.append(product(a, plain, options) if position else product(plain, b, options))
    return product(a, b, options), sum(terms[1:], terms[0])


def _rounded(
    roundings: Roundings, options: Options, pair: tuple[Operand, Operand], keys: Keys
) -> list[Operand]:
    return [
        rounding.apply(x.data, key, options.implementation) if rounding else x
        for rounding, x, key in zip(roundings, pair, keys, strict=True)
    ]
