"""The native CPU quantiser, as custom calls. It learns each rounding from the call's attributes."""

import math
from typing import Any

import numpy as np

from jax_mxmma._backends import cpu, extension
from jax_mxmma._backends.backend import Arrays
from jax_mxmma._core.formats import F32, WHOLE, Element
from jax_mxmma._core.problem import LeftToXlaError
from jax_mxmma._core.rounding import Peaks, Quantize, Rotation, Rounding


def run(problem: Peaks | Quantize, buffers: Arrays, config: object = None) -> Arrays:
    for format in (x.format for x in problem.roundings.values()):
        if format.block == WHOLE and (format.is_lopsided or format.scale != F32):
            raise LeftToXlaError(f"there is no quantising kernel for {format}")
    target = extension.PEAKS_TARGET if isinstance(problem, Peaks) else extension.QUANTIZE_TARGET
    return cpu.call(target, problem, buffers, attributes(problem))


def attributes(problem: Peaks | Quantize) -> dict[str, Any]:
    peaks = (x.shape[-1] for name, x in problem.buffers.items() if name.endswith("_peaks"))
    # A peak for each line has an extent of 1 here.
    sizes = math.prod(problem.batch), *problem.shape[-2:], max(peaks, default=1)
    found = {
        "input": cpu.describe(problem.input),
        "sizes": np.array(sizes, np.int64),
        "instruction_set": cpu.instruction_set(),
    }
    for direction, rounding in problem.roundings.items():
        found |= _rounding(direction, rounding)
    return found


def _rounding(direction: str, rounding: Rounding) -> dict[str, Any]:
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
        f"{direction}_group_scale": cpu.describe(format.scale if has_groups else None),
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
