"""`scaled_matmul`."""

from typing import Any

import jax
from jax.typing import ArrayLike, DTypeLike

from jax_mxmma._ops import operands
from jax_mxmma._ops.mxarray import MXArray
from jax_mxmma._rocm.config import KernelConfig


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
    bias: ArrayLike | None = None,
) -> jax.Array:
    """`dequantize(a) @ dequantize(b).mT`, computed from the packed operands.

    Each scale follows its operand, unlike in `jax.nn.scaled_matmul`. Leading dimensions broadcast.
    Gradients reach `bias` and plain operands, straight through any quantisation on the way in.

    Args:
      a: `[..., M, K]` elements, as stored by `quantize`, as `float4_e2m1fn` or as bytes. With a
        scale of None: a plain array, or an `MXArray`.
      a_scale: `[..., M, ceil(K / block)]` scales, in their own dtype or as bytes, or None.
      b: `[..., N, K]`, like `a`.
      b_scale: `[..., N, ceil(K / block)]`, or None.
      a_format: needed for FP6, for FP8 given as bytes, and for float scales, which may then come
        unrepeated. With a plain `a`, quantises it.
      b_format: the same for `b`.
      preferred_element_type: float32, bfloat16 or float16. The default is float32, or int32 for
        two plain integer operands.
      implementation: None (the best available), `"native"`, `"xla"` or `"simulate:<chip>"`.
      config: overrides parts of the AMD kernel's configuration. Others ignore all but `clamp`.
      bias: `[..., N]`, added to each sum before that is rounded to the result's type. It is a wide
        float, or int32 for integer operands, and its leading dimensions broadcast like `b`'s.

    Returns:
      An array of shape `[..., M, N]`.
    """
    try:
        left, right = (
            operands.read("a", a, a_scale, a_format),
            operands.read("b", b, b_scale, b_format),
        )
    except (TypeError, ValueError) as error:
        if not _looks_like_jax_nn_order(a, a_scale, b, b_scale):
            raise
        raise type(error)(
            f"{error}. The arguments seem to be in jax.nn.scaled_matmul's order, (a, b, a_scale, "
            "b_scale); expected (a, a_scale, b, b_scale)"
        ) from None
    return operands.multiply_arguments(
        left, right, preferred_element_type, implementation, config, bias
    )


def _looks_like_jax_nn_order(*arguments: Any) -> bool:
    if not all(getattr(x, "shape", None) for x in arguments):
        return False
    a, b, a_scale, b_scale = (x.shape for x in arguments)
    same_rows = (a[:-1], b[:-1]) == (a_scale[:-1], b_scale[:-1])
    return same_rows and max(a_scale[-1], b_scale[-1]) < min(a[-1], b[-1])
