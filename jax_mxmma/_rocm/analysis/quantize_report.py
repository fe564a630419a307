"""Describes a quantising kernel by what can be counted without a GPU."""

import collections

import numpy as np

from jax_mxmma._core.rounding import Peaks, Quantize
from jax_mxmma._rocm.analysis import report
from jax_mxmma._rocm.kernels.quantizer.kernel import generate
from jax_mxmma._rocm.kernels.quantizer.tiling import RUN, Tiling, make_tiling
from jax_mxmma._rocm.simulator import simulate
from jax_mxmma._rocm.toolchain import assembly
from jax_mxmma._rocm.toolchain.compiler import compile_kernel


def describe(problem: Quantize | Peaks, chip: str) -> str:
    tiling, kernel = make_tiling(problem, chip), generate(problem, chip)
    text = compile_kernel(kernel).assembly
    body = assembly.instructions(text)
    mix = assembly.mix(body)
    accesses = collections.Counter(x.mnemonic for x in body if x.kind in ("load", "store"))
    size = sum(buffer.nbytes for buffer in problem.buffers.values())
    lines = {
        "tile": f"{tiling.height} rows and {tiling.width} columns",
        **report.resources(kernel, text, tiling.chip),
        "instructions": ", ".join(f"{mix[kind]} {kind}" for kind in assembly.KINDS if mix[kind]),
        "": f"{mix['vector ALU'] / RUN:.1f} vector ALU instructions for each element read",
        "global memory": ", ".join(f"{count} {name}" for name, count in accesses.items()),
        "bank conflicts": f"{_bank_conflicts(tiling)} cycles lost, in one simulated workgroup",
        "roofline": "an estimate from the peak memory rate, not a measurement: "
        f"at least {size / (tiling.chip.memory_tb_per_s * 1e6):.4g} us",
    }
    return report.tabulate(lines)


def _bank_conflicts(tiling: Tiling) -> int:
    """Every workgroup uses LDS alike, so a matrix with the same edges stands for the real one."""
    sizes = zip(tiling.problem.shape[-2:], (tiling.height, tiling.width), strict=True)
    shape = tuple(min(size, extent + size % extent) for size, extent in sizes)
    kernel = generate(tiling.problem.resized({"x": shape}), tiling.chip.name)
    inputs = {x.name: np.zeros(x.nbytes, np.uint8) for x in kernel.inputs}
    return simulate(kernel, inputs, workgroups=[0]).bank_conflicts
