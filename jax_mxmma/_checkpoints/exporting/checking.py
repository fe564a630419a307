"""What any layout needs of a single tensor."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from jax_mxmma._checkpoints.arguments import check_item
from jax_mxmma._core.formats import INTEGER_FORMATS, Format
from jax_mxmma._core.messages import either
from jax_mxmma._ops.mxarray import MXArray, changed, format_of, parts_of

_STORED_PART = re.compile(r"(.*[._])?(weight_(packed|(global_)?scale\w*|zero_point)|qweight)")
_FLOATS = ("bfloat16", "float16", "float32", "float64")


def check_arrays(tensors: Mapping[Any, Any]) -> None:
    for name, tensor in tensors.items():
        check_item(name, tensor)
        if isinstance(tensor, MXArray):
            continue
        is_float = tensor.dtype.name in _FLOATS
        is_code = not is_float and tensor.ndim >= 2 and name.endswith(("weight", "blocks"))
        if is_code or _STORED_PART.fullmatch(name):
            raise ValueError(
                f"tensors[{name!r}] is {tensor.dtype}{list(tensor.shape)}, a stored part of a "
                "quantised weight; expected that weight as one MXArray, which load gives by default"
            )
        if not is_float and tensor.dtype.kind not in "biu":
            raise TypeError(
                f"tensors[{name!r}] has type {tensor.dtype}; expected booleans, integers of 8 bits "
                "or more, or floats of 16 bits or more"
            )


def on_host(name: str, q: MXArray, formats: Collection[str], is_stack: bool) -> MXArray:
    """A weight that servers can read, as `[..., out, in]` with NumPy leaves, which slice freely."""
    if complaint := _complaint(q, formats, is_stack):
        raise ValueError(f"tensors[{name!r}] is {q}; expected {complaint}")
    parts = {part: np.asarray(leaf) for part, leaf in parts_of(q).items()}
    if format_of(q).has_global_scale:
        one = np.float32(1).view(np.uint32)
        parts.setdefault("global_scale", np.broadcast_to(one, (*q.data_bits.shape[:-1], 1)))
    matrix = changed(q, parts, axis=-1)
    _check_scales(name, matrix)
    return matrix


def check_bias(name: str, matrix: MXArray, bias: Any) -> None:
    """A bias shows whether a weight was blocked along its outputs."""
    if bias is not None and bias.shape[-1:] == matrix.shape[-1:] != matrix.shape[-2:-1]:
        raise ValueError(
            f"tensors[{name!r}] is blocked along an axis of {matrix.shape[-1]}, which its bias "
            "shows to be the outputs; expected the inputs. Quantise it along its other axis"
        )


def has_short_blocks(format: Format, inputs: int) -> bool:
    """Whether a row would end within a block, where servers allow none to."""
    is_allowed = format.has_float_scale and not format.element.is_integer
    return not is_allowed and inputs % (format.block or 1) != 0


def _complaint(q: MXArray, formats: Collection[str], is_stack: bool) -> str | None:
    format, shape = format_of(q), q.shape
    if q.format not in formats:
        names = dict.fromkeys("an integer format" if x in INTEGER_FORMATS else x for x in formats)
        return f"{either(['a plain array', *names])}, since servers take no other format here"
    if len(shape) != 2 + is_stack or q.axis < len(shape) - 2 or q.blocked_axes[1:] or 0 in shape:
        return (
            "a matrix, or under a name like 'mlp.experts.up_proj.weight' a stack of them along "
            "axis 0, and not an empty one. Leave any other tensor plain, as `match` can"
        )
    is_integer = q.format in INTEGER_FORMATS
    if has_short_blocks(format, shape[q.axis]):
        return (
            f"its blocked axis to be a multiple of {format.block}, since servers have no short "
            "blocks in this format. Leave this layer plain"
            + ", or quantise it in smaller blocks or by row"
            * is_integer
        )
    return None


def _check_scales(name: str, matrix: MXArray) -> None:
    """compressed-tensors reads E8M0's NaN as infinity, and inverts a global scale."""
    multiplier = 1 if matrix.global_scale is None else matrix.global_scale
    limits = np.finfo(np.float32)
    is_invertible = (limits.tiny <= multiplier) & (multiplier <= 1 / limits.tiny)
    if not (np.isfinite(matrix.scale).all() and np.all(is_invertible)):
        raise ValueError(
            f"tensors[{name!r}] has a scale that is not finite, as when a weight holds NaN, or a "
            "global scale with no positive inverse; expected finite weights"
        )
