"""The native CPU quantiser, as custom calls. It learns each rounding from the call's attributes."""

import math
from typing import Any

import numpy as np

from jax_mxmma._backends import cpu, extension
from jax_mxmma._backends.backend import Arrays
from jax_mxmma._backends.cpu_attributes import describe, describe_rounding
from jax_mxmma._core.formats import F32, WHOLE
from jax_mxmma._core.problem import LeftToXlaError
from jax_mxmma._core.rounding import Peaks, Quantize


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
        "input": describe(problem.input),
        "sizes": np.array(sizes, np.int64),
        "runs": np.int64(getattr(problem, "runs", 0)),
        "instruction_set": cpu.instruction_set(),
    }
    for direction, rounding in problem.roundings.items():
        found |= describe_rounding(direction, rounding)
    return found
