"""The quantising kernels of csrc/cuda/quantize."""

import dataclasses
import math

import numpy as np

from jax_mxmma._core.formats import BF16, E2M1, E4M3, E8M0, F32, Element
from jax_mxmma._core.problem import K_MULTIPLE, Buffer, LeftToXlaError
from jax_mxmma._core.rounding import GOLDEN, MIXERS, Peaks, Quantize, Rotation, Rounding
from jax_mxmma._cuda import source
from jax_mxmma._cuda.chips import NvidiaChip
from jax_mxmma._cuda.source import ceil_div
from jax_mxmma._gpu.kernel import Kernel

_THREADS, _LOADS, _SIDE, _SHARED_BYTES = 256, 4, 128, 4352
_SCALINGS = {E8M0: "kPowers", E4M3: "kFloat8", F32: "kFloat32"}


def generate(problem: Quantize | Peaks, chip: NvidiaChip) -> Kernel:
    """Peaks differ from the problem's, since no block sees more than one tile.

    The first pass gives `[batch, tiles, lines]`, or `[batch, tiles, 1]` if lines share scales. The
    second takes the largest over the tiles, as `rows_peak` or `columns_peak`.
    """
    if any(x.format.is_scaled_integer for x in problem.roundings.values()):
        raise LeftToXlaError("there is no kernel that rounds to integer formats")
    if isinstance(problem, Quantize) and _is_in_pairs(problem, chip):
        return _in_pairs(problem, chip)
    batch, (m, k) = math.prod(problem.batch), problem.shape[-2:]
    source.check_size("a side of the matrix", max(m, k, problem.places))
    tiles = ceil_div(problem.places, _SIDE) * ceil_div(k, _SIDE)
    inputs = [x for x in problem.inputs.values() if not x.name.endswith("_peaks")]
    outputs = [*problem.outputs.values()] if isinstance(problem, Quantize) else []
    for direction, rounding in problem.roundings.items():
        lines, length = problem.extents(direction)
        shape = (tiles, 1) if rounding.format.shares_scales else (ceil_div(length, _SIDE), lines)
        if isinstance(problem, Peaks):
            outputs.append(Buffer(f"{direction}_peaks", (batch, *shape), F32.dtype))
        elif rounding.needs_peaks:
            inputs.append(Buffer(f"{direction}_peak", (batch, shape[1]), F32.dtype))
    constants = {
        "kM": m,
        "kK": k,
        "kRuns": getattr(problem, "runs", 0),
        "kFindsPeaks": isinstance(problem, Peaks),
        "kRoundsToFloat8": chip.rounds_to_float8,
        "kSharedBytes": _SHARED_BYTES,
        "kGolden": np.uint32(GOLDEN),
        "kFirstMixer": np.uint32(MIXERS[0]),
        "kSecondMixer": np.uint32(MIXERS[1]),
    }
    declarations = f"using Input = {problem.input.name.upper()};\n{source.constants(constants)}"
    declarations += _rounding("Rows", problem.rows) + _rounding("Columns", problem.columns)
    return source.make_kernel(
        "peaks" if isinstance(problem, Peaks) else "quantize",
        chip,
        declarations,
        ["quantize/squares.cuh"],
        inputs,
        outputs,
        grid=(batch * tiles, 1, 1),
        threads=_THREADS,
        blocks_in_a_unit=_blocks_in_a_unit(problem),
        shared_bytes=_SHARED_BYTES,
    )


def _blocks_in_a_unit(problem: Quantize | Peaks) -> int:
    """With two blocks, one loads while the other computes, but the longest kernels spill."""
    roundings = problem.roundings.values()
    extras = [len(roundings) > 1, problem.shape[-1] % 8 != 0]
    extras += [
        any(x.rotation for x in roundings),
        any(x.needs_key or x.is_seeded for x in roundings),
    ]
    return 1 if sum(extras) > 1 else 2


def _is_in_pairs(problem: Quantize, chip: NvidiaChip) -> bool:
    rows = problem.rows
    return (
        chip.is_hopper
        and problem.input == BF16
        and problem.shape[-1] % K_MULTIPLE == 0
        and rows is not None
        and problem.columns is None
        and dataclasses.replace(rows, scale_rule="floor") == Rounding(rows.format)
        and rows.format.scale == E8M0
        and rows.format.element in (E4M3, E2M1)
    )


def _in_pairs(problem: Quantize, chip: NvidiaChip) -> Kernel:
    chunks = math.prod(problem.shape) // 8
    constants = {"kChunks": np.uint64(chunks), "kThreads": _THREADS, "kLoads": _LOADS}
    return source.make_kernel(
        "quantize_pairs",
        chip,
        source.constants(constants) + _rounding("Rows", problem.rows),
        ["quantize/pairs.cuh"],
        [*problem.inputs.values()],
        [*problem.outputs.values()],
        grid=(ceil_div(chunks, _THREADS * _LOADS), 1, 1),
        threads=_THREADS,
    )


def _rounding(name: str, rounding: Rounding | None) -> str:
    if rounding is None:
        return f"struct {name} {{\nstatic constexpr Scaling kScaling = Scaling::kNone;\n}};\n"
    format, rotation = rounding.format, rounding.rotation or Rotation(0)
    assert format.scale is not None
    constants = {
        "kBlock": format.block,
        "kRun": rounding.run,
        "kSharesScales": format.shares_scales,
        "kRotation": rotation.size,
        "kRotationScale": 1 / math.sqrt(rotation.size or 1),
        "kSignStream": -1 if rotation.sign_stream is None else rotation.sign_stream,
        "kStream": -1 if rounding.stream is None else rounding.stream,
        "kIsSeeded": rounding.is_seeded,
    }
    grids = _grid("Grid", format.element)
    if format.scale == E8M0:
        constants["kShift"] = format.shift
        constants["kTopExponent"] = format.element.max_exponent + format.shift
        constants["kScaleCarry"] = rounding.scale_carry
        constants["kMayPassFloat"] = rounding.may_pass_float32
        constants["kLimitBits"] = F32.bits_of(format.element.finite_limit)
    if format.has_global_scale:
        constants["kRoundsScalesUp"] = rounding.rounds_scales_up
        constants["kScaleOfOne"] = 1 / format.element.largest
        constants["kGlobalScaleOfOne"] = 1 / (format.element.largest * format.scale.largest)
        grids += _grid("ScaleGrid", format.scale)
    scaling = f"static constexpr Scaling kScaling = Scaling::{_SCALINGS[format.scale]};\n"
    return f"struct {name} {{\n{scaling}{source.constants(constants)}{grids}}};\n"


def _grid(name: str, element: Element) -> str:
    constants = {
        "kBits": element.bits,
        "kMantissaBits": element.mantissa_bits,
        "kMinExponent": element.min_exponent,
        "kLargest": element.largest,
        "kIsInteger": element.is_integer,
    }
    return f"struct {name} {{\n{source.constants(constants)}}};\n"
