"""Formats and roundings, as the attributes from which the CPU kernels learn them."""

import functools
from typing import Any

import ml_dtypes
import numpy as np

from jax_mxmma._core.formats import F32, WHOLE, Element, Format
from jax_mxmma._core.problem import Shape
from jax_mxmma._core.rounding import Rotation, Rounding

# What csrc/cpu/product.h takes for a whole row.
_ROW_BLOCK = 1 << 30


def describe(element: Element | None) -> dict[str, np.int32]:
    """An `Element` of csrc/cpu/product.h. None has no bits."""
    if element is None:
        return dict.fromkeys(describe(F32), np.int32(0))
    counts = np.zeros(1)
    if element.bits <= 8:
        multiples = element.values() / element.values()[1]
        if np.ptp(multiples) <= 255:
            counts = multiples
    return {
        "bits": np.int32(element.bits),
        "exponent_bits": np.int32(0 if element.is_integer else ml_dtypes.finfo(element.dtype).nexp),
        "min_count": np.int32(counts.min()),
        "max_count": np.int32(counts.max()),
    }


def describe_operand(name: str, format: Format, shape: Shape) -> dict[str, Any]:
    return {
        f"{name}_element": describe(format.element),
        f"{name}_scale_element": describe(format.scale),
        f"{name}_block": np.int32((format.block or _ROW_BLOCK) if format.scale else 0),
        f"{name}_table": _table(format),
        f"{name}_shape": np.array(shape, np.int64),
    }


@functools.cache
def _table(format: Format) -> np.ndarray:
    """The value of each code, if elements are that narrow, and then of each scale byte."""
    none = np.zeros(0)
    values = format.element.values() * 2.0**format.shift if format.element.bits <= 8 else none
    scales = format.scale.values() if format.scale and format.scale.bits == 8 else none
    return np.concatenate([values, scales]).astype(np.float32)


def describe_rounding(direction: str, rounding: Rounding) -> dict[str, Any]:
    """The parts of a `Rounding` of csrc/cpu/quantize.h."""
    format, rotation = rounding.format, rounding.rotation or Rotation(0)
    assert format.scale is not None
    method = _int32(
        block=format.block,
        block_lines=format.block_rows,
        shift=format.shift,
        scale_carry=rounding.scale_carry,
        rotation=rotation.size,
        sign_stream=-1 if rotation.sign_stream is None else rotation.sign_stream,
        stream=-1 if rounding.stream is None else rounding.stream,
    )
    has_groups = format.is_scaled_integer and format.block != WHOLE
    return {
        f"{direction}_group_scale": describe(format.scale if has_groups else None),
        direction: method | {"rounds_scales_up": rounding.rounds_scales_up},
        f"{direction}_element": _grid(format.element),
        f"{direction}_has_global_scale": format.has_global_scale,
    } | ({f"{direction}_scale": _grid(format.scale)} if format.has_global_scale else {})


def _grid(element: Element) -> dict[str, Any]:
    return {"largest": np.float32(element.largest), "is_integer": element.is_integer} | _int32(
        bits=element.bits,
        mantissa_bits=element.mantissa_bits,
        min_exponent=element.min_exponent,
        largest_code=int(np.argmax(element.values() == element.largest)),
    )


def _int32(**fields: int) -> dict[str, Any]:
    return {name: np.int32(value) for name, value in fields.items()}
