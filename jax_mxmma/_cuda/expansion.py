"""The kernel that expands an operand to bfloat16, and the one that mends what that loses."""

import dataclasses
import math

import numpy as np

from jax_mxmma._core.formats import BF16, F32, Format
from jax_mxmma._core.problem import Buffer, Shape
from jax_mxmma._core.products import Matmul
from jax_mxmma._cuda import product, source
from jax_mxmma._cuda.chips import NvidiaChip
from jax_mxmma._gpu.kernel import Kernel

THREADS, LOADS = 256, 4


def can_expand(format: Format) -> bool:
    return format.element.bits <= 8 and format.bfloat16_terms == 1


def expand(
    format: Format, stored: Shape, chip: NvidiaChip, has_global: bool, interleaved: int
) -> Kernel:
    """The kernel that makes `values` of `x`, `x_scale` and a share of `x_global_scale`.

    In those, so many matrices are `interleaved`. In `values` each follows the last.
    """
    *rows, k = shape = (*stored[:-1], format.length(stored[-1]))
    inputs = [Buffer("x", stored, format.storage_dtype)]
    if format.scale:
        inputs.append(Buffer("x_scale", (*rows, format.blocks(k)), format.scale.dtype))
    if has_global:
        inputs.append(Buffer("x_global_scale", (*rows, 1), F32.dtype))
    chunks = math.prod(shape) // 8
    constants = {"kChunks": np.uint64(chunks), "kThreads": THREADS, "kLoads": LOADS}
    constants |= {"kRowChunks": k // 8, "kHasGlobalScales": has_global}
    constants |= {"kRows": rows[-1], "kInterleaved": interleaved}
    return source.make_kernel(
        "expand",
        chip,
        f"using X = {source.format_type(format)};\n{source.constants(constants)}",
        ["expand.cuh"],
        inputs,
        [Buffer("values", shape, BF16.dtype)],
        grid=(source.ceil_div(chunks, THREADS * LOADS), 1, 1),
        threads=THREADS,
    )


def mend(problem: Matmul, doubted: list[str], expanded: list[str], chip: NvidiaChip) -> Kernel:
    """The kernel that corrects the `result` so far, from the problem's inputs.

    Args:
      doubted: the operands that may have lost values under extreme scales.
      expanded: those that `expand` has seen, and so have kept every value in the range of bfloat16.
    """
    constants = {"kThreads": THREADS}
    for side in "ab":
        constants[f"kDoubts{side.upper()}"] = side in doubted
        constants[f"kExpanded{side.upper()}"] = side in expanded
    lines = sum(math.prod(problem.inputs[side].shape[:-1]) for side in doubted)
    out, warps = problem.outputs["out"], THREADS // 32
    return source.make_kernel(
        "mend",
        chip,
        product.declarations(problem) + source.constants(constants),
        ["mend.cuh"],
        [*problem.inputs.values(), dataclasses.replace(out, name="result")],
        [out],
        grid=(source.ceil_div(lines, warps), 1, 1),
        threads=THREADS,
        is_in_place=True,
        shared_bytes=warps,
    )
