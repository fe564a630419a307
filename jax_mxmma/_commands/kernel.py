"""Compiles one job's GPU kernels, prints their resources and writes their files. Needs no GPU."""

import argparse
import contextlib
import dataclasses
from pathlib import Path

import jax
import jax.numpy as jnp

from jax_mxmma._backends import cuda, extension
from jax_mxmma._backends.backend import Arrays
from jax_mxmma._commands import products
from jax_mxmma._core.formats import PLAIN_FORMATS, WIDE_FLOATS, scaled_format
from jax_mxmma._core.messages import one_of
from jax_mxmma._core.problem import LeftToXlaError, Problem, UnsupportedError
from jax_mxmma._core.products import Matmul
from jax_mxmma._core.rounding import SCALE_RULES, Peaks, Quantize, Rotation, Rounding
from jax_mxmma._cuda import nvrtc
from jax_mxmma._cuda import selecting as nvidia_selecting
from jax_mxmma._cuda.chips import CHIPS as NVIDIA_CHIPS
from jax_mxmma._cuda.chips import NvidiaChip, nvidia_name
from jax_mxmma._gpu.kernel import Kernel
from jax_mxmma._rocm.config import KernelConfig
from jax_mxmma._rocm.hardware.chips import CHIPS, chip_name
from jax_mxmma._rocm.toolchain.compiler import compile_kernel

_WORDS = (*SCALE_RULES, "rotated", "stochastic")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    wide_floats = [element.dtype.name for element in WIDE_FLOATS]
    parser.add_argument("--chip", type=_chip, choices=[*CHIPS, *NVIDIA_CHIPS], default="gfx950")
    parser.add_argument(
        "--shape", type=products.shape, required=True, metavar="M,N,K", help="or M,K to quantise"
    )
    products.add_arguments(parser)
    parser.add_argument(
        "--units", type=products.count, help="of the GPU, if it has fewer than its chip can have"
    )
    parser.add_argument("--config", default="", help="overrides, such as tile_m=128,stages=2")
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="for the kernels' sources and binaries"
    )
    quantizing = parser.add_argument_group(
        "a quantising kernel instead of a product",
        f"ROUNDING is a format and any of {', '.join(_WORDS)}, with commas between",
    )
    quantizing.add_argument("--rows", metavar="ROUNDING", help="for blocks along the rows")
    quantizing.add_argument("--columns", metavar="ROUNDING", help="for blocks down the columns")
    quantizing.add_argument("--input", choices=wide_floats, help="by default bfloat16")
    quantizing.add_argument(
        "--peaks", action="store_true", help="the first pass, for scales that span lines"
    )


def run(arguments: argparse.Namespace) -> int:
    problem: Matmul | Quantize | Peaks
    if arguments.rows or arguments.columns:
        _refuse(
            arguments,
            f"{products.OPTIONS} units config",
            "is for products; expected none with --rows or --columns",
        )
        problem = _quantizing(arguments)
    else:
        _refuse(arguments, "input peaks", "is for quantising; expected --rows or --columns with it")
        problem = products.problem(arguments, arguments.shape)
    if chip := NVIDIA_CHIPS.get(arguments.chip):
        chip = chip.with_units(arguments.units or chip.units)
        print(_describe_for_nvidia(problem, chip, arguments.config, arguments.out))
    else:
        print(_describe_for_amd(problem, arguments))
    return 0


def _describe_for_amd(problem: Matmul | Quantize | Peaks, arguments: argparse.Namespace) -> str:
    from jax_mxmma._rocm.analysis import quantize_report, report  # They need the `rocm` extra.
    from jax_mxmma._rocm.kernels import selecting
    from jax_mxmma._rocm.kernels.quantizer.kernel import generate

    if isinstance(problem, Matmul):
        chip = CHIPS[arguments.chip]
        chip = chip.with_units(arguments.units or chip.units)
        config = KernelConfig.parse(arguments.config)
        kernel = selecting.select(problem, chip, config).kernel()
        description = report.describe(problem, chip, config)
    else:
        if isinstance(problem, Quantize) and problem.first_pass:
            at_once = dataclasses.replace(problem, has_peaks=False, finds_peaks=True)
            with contextlib.suppress(
                UnsupportedError
            ):  # As a call does, it tries one launch first.
                generate(at_once, arguments.chip)
                problem = at_once
        kernel = generate(problem, arguments.chip)
        description = quantize_report.describe(problem, arguments.chip)
    code_object, assembly = compile_kernel(kernel)
    _write(arguments.out, "kernel", mlir=kernel.source, s=assembly, hsaco=code_object)
    return description


def _describe_for_nvidia(problem: Problem, chip: NvidiaChip, config: str, out: Path | None) -> str:
    lines = [f"{chip.name} with {chip.units} units, by NVRTC {nvrtc.version()}"]
    if isinstance(problem, Matmul):
        lines.append(f"configuration  {nvidia_selecting.select(problem, chip, config)}")
    kernels = launches(problem, chip, config)
    for number, kernel in enumerate(kernels, 1):
        cubin = nvrtc.compile_kernel(kernel)
        lines.append(
            f"{kernel.name}: {' x '.join(map(str, kernel.grid))} blocks of {kernel.threads} "
            f"threads, {kernel.shared_bytes} bytes of shared memory, {cubin.registers} registers, "
            f"{cubin.spilled_bytes} bytes spilled"
        )
        _write(out, f"{number}-{kernel.name}", cu=kernel.source, cubin=cubin.code_object)
    return "\n".join(lines + ["no kernel: plain JAX operations do this"] * (not kernels))


def launches(problem: Problem, chip: NvidiaChip, config: str | None = None) -> list[Kernel]:
    """The kernels that a problem's lowering for NVIDIA calls for, in order."""
    kernels = []

    def note(kernel: Kernel, buffers: Arrays) -> Arrays:
        kernels.append(kernel)
        return {x.name: jnp.zeros(x.shape, x.dtype) for x in kernel.outputs}

    function = cuda.lowerings(lambda: chip, note)[type(problem)].function
    inputs = extension.result_types(problem.inputs.values())
    try:
        jax.eval_shape(lambda buffers: function(problem, buffers, config), inputs)
    except LeftToXlaError:
        return []
    return kernels


def _write(folder: Path | None, stem: str, **by_suffix: str | bytes) -> None:
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        for suffix, x in by_suffix.items():
            (folder / f"{stem}.{suffix}").write_bytes(x.encode() if isinstance(x, str) else x)


def _chip(text: str) -> str:
    return nvidia_name(text) if text.startswith("sm_") else chip_name(text)


def _refuse(arguments: argparse.Namespace, names: str, complaint: str) -> None:
    for name in names.split():
        if getattr(arguments, name):
            raise ValueError(f"--{name} {complaint}")


def _quantizing(arguments: argparse.Namespace) -> Quantize | Peaks:
    if len(arguments.shape) != 2:
        raise ValueError(f"--shape is {arguments.shape}; to quantise, expected M,K")
    rows, columns = _rounding("--rows", arguments.rows), _rounding("--columns", arguments.columns)
    element = PLAIN_FORMATS[arguments.input or "bfloat16"].element
    problem = Quantize(element, arguments.shape, rows, columns, has_peaks=True)
    if not arguments.peaks:
        return problem
    if not problem.first_pass:
        raise ValueError("--peaks is given; expected a format with a global scale, such as nvfp4")
    return problem.first_pass


def _rounding(option: str, text: str | None) -> Rounding | None:
    if not text:
        return None
    name, *words = text.split(",")
    format = scaled_format(name, f"the format of {option}")
    for word in words:
        one_of(f"a word of {option}", word, _WORDS)
    rule = next((word for word in reversed(words) if word in SCALE_RULES), "floor")
    rotation = Rotation(format.run, sign_stream=1) if "rotated" in words else None
    return Rounding(format, rule, rotation, stream=0 if "stochastic" in words else None)
