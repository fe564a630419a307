"""Lowers a quantising pass to AMD kernels."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_mxmma._backends.backend import Arrays, Lowering, heeding
from jax_mxmma._core.problem import Buffer, Problem
from jax_mxmma._core.rounding import Peaks, Quantize
from jax_mxmma._gpu.kernel import Kernel
from jax_mxmma._rocm.hardware.chips import Chip


def lowerings(
    chip: Callable[[], Chip], launch: Callable[[Kernel, Arrays], Arrays]
) -> dict[type[Problem], Lowering]:
    def run(problem: Quantize | Peaks, buffers: Arrays, config: object) -> Arrays:
        from jax_mxmma._rocm.kernels.quantizer.kernel import generate  # Needs the toolchain.

        outputs = launch(generate(problem, chip().name), buffers)
        if isinstance(problem, Quantize) or not problem.has_line_peaks:
            return outputs
        return {name: _pooled(outputs[name], x) for name, x in problem.outputs.items()}

    found = heeding({Quantize: run, Peaks: run}, "finds_peaks runs")
    return {kind: found[kind] for kind in (Quantize, Peaks)}


def _pooled(peaks: jax.Array, wanted: Buffer) -> jax.Array:
    """From `[..., tiles, lines]`, the peak of each line, or of all if they share a scale."""
    lines = peaks.max(-2)[..., None]
    is_for_lines = lines.shape == wanted.shape
    return lines if is_for_lines else jnp.broadcast_to(lines.max(-2, keepdims=True), wanted.shape)
