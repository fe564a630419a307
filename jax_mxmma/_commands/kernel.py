"""Compiles one AMD kernel, prints its resources and writes its files. Needs no GPU."""

import argparse
import re
from pathlib import Path

from jax_mxmma._core.formats import (
    ALIASES,
    FORMATS,
    I32,
    PLAIN_FORMATS,
    WHOLE,
    WIDE_FLOATS,
    Format,
    scaled_format,
)
from jax_mxmma._core.messages import either, one_of
from jax_mxmma._core.problem import K_MULTIPLE, round_up
from jax_mxmma._core.products import Epilogue, Matmul
from jax_mxmma._core.rounding import SCALE_RULES, Peaks, Quantize, Rotation, Rounding, run_of
from jax_mxmma._ops import checks
from jax_mxmma._rocm.config import KernelConfig
from jax_mxmma._rocm.hardware.chips import CHIPS, chip_name
from jax_mxmma._rocm.toolchain.compiler import compile_kernel

_WORDS = (*SCALE_RULES, "rotated", "stochastic")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    formats, wide_floats = [*FORMATS, *ALIASES], [element.dtype.name for element in WIDE_FLOATS]
    parser.add_argument("--chip", type=chip_name, choices=CHIPS, default="gfx950")
    parser.add_argument(
        "--shape", type=_shape, required=True, metavar="M,N,K", help="or M,K to quantise"
    )
    for name in ("--a", "--b"):
        parser.add_argument(
            name,
            choices=formats,
            metavar="FORMAT",
            help="one of %(choices)s; by default mxfp4, or bfloat16 with --sparse",
        )
    parser.add_argument("--sparse", action="store_true", help="b is 2:4 sparse")
    parser.add_argument(
        "--result",
        choices=wide_floats,
        help="the result's type: by default float32, and always int32 for integers",
    )
    parser.add_argument("--config", default="", help="overrides, such as tile_m=128,stages=2")
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="for kernel.mlir, kernel.s and kernel.hsaco"
    )
    quantizing = parser.add_argument_group(
        "a quantising kernel instead of a product",
        f"ROUNDING is a format and any of {', '.join(_WORDS)}, with commas between",
    )
    quantizing.add_argument("--rows", metavar="ROUNDING", help="for blocks along the rows")
    quantizing.add_argument("--columns", metavar="ROUNDING", help="for blocks down the columns")
    quantizing.add_argument("--input", choices=wide_floats, help="by default bfloat16")
    quantizing.add_argument(
        "--peaks", action="store_true", help="the first pass, which finds nvfp4's global scale"
    )


def run(arguments: argparse.Namespace) -> int:
    from jax_mxmma._rocm.analysis import quantize_report, report  # They need the `rocm` extra.
    from jax_mxmma._rocm.kernels import gemm, quantize

    if arguments.rows or arguments.columns:
        _refuse(
            arguments,
            "a b sparse result config",
            "is for products; expected none with --rows or --columns",
        )
        rounding = _quantizing(arguments)
        kernel = quantize.generate(rounding, arguments.chip)
        description = quantize_report.describe(rounding, arguments.chip)
    else:
        _refuse(arguments, "input peaks", "is for quantising; expected --rows or --columns with it")
        problem, config = _product(arguments), KernelConfig.parse(arguments.config)
        kernel = gemm.generate(problem, arguments.chip, config)
        description = report.describe(problem, arguments.chip, config)
    compiled = compile_kernel(kernel)
    if arguments.out:
        arguments.out.mkdir(parents=True, exist_ok=True)
        (arguments.out / "kernel.mlir").write_text(kernel.mlir)
        (arguments.out / "kernel.s").write_text(compiled.assembly)
        (arguments.out / "kernel.hsaco").write_bytes(compiled.code_object)
    print(description)
    return 0


def _shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9][0-9]{0,11}([,x] ?[1-9][0-9]{0,11}){1,2}", text):
        raise argparse.ArgumentTypeError(
            f"got {text!r}; expected three positive integers, M,N,K, or two to quantise"
        )
    return tuple(map(int, re.split("[,x]", text)))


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
    rotation = Rotation(run_of(format), sign_stream=1) if "rotated" in words else None
    return Rounding(format, rule, rotation, stream=0 if "stochastic" in words else None)


def _product(arguments: argparse.Namespace) -> Matmul:
    if len(arguments.shape) != 3:
        raise ValueError(f"--shape is {arguments.shape}; for a product, expected M,N,K")
    default = "bfloat16" if arguments.sparse else "mxfp4"
    a, b = (FORMATS[ALIASES.get(name, name or default)] for name in (arguments.a, arguments.b))
    if arguments.sparse and (a.scale or b.scale):
        expected = either(list(PLAIN_FORMATS))
        raise ValueError(f"--a is {a} and --b is {b}; with --sparse, expected {expected}")
    if a.is_plain_integer != b.is_plain_integer:
        raise ValueError(f"--a is {a} and --b is {b}; expected integers on both sides or neither")
    if a.is_plain_integer and arguments.result:
        raise ValueError(f"--result is {arguments.result}; expected none, as integers give int32")
    out = I32 if a.is_plain_integer else checks.result_element(arguments.result)
    m, n, k = arguments.shape
    if arguments.sparse and k % 4:
        raise ValueError(f"--shape has K={k}; with --sparse, expected a multiple of 4")
    epilogue = Epilogue(row_scales=a.block == WHOLE, column_scales=b.block == WHOLE)
    sizes = m, n, round_up(k, K_MULTIPLE)
    return Matmul(_in_loop(a), _in_loop(b), out, *sizes, sparse=arguments.sparse, epilogue=epilogue)


def _in_loop(format: Format) -> Format:
    """What `Operand.padded` makes of it."""
    if format.block == WHOLE:
        return PLAIN_FORMATS[format.element.dtype.name]
    return FORMATS["fp8_1x128"] if format.block_rows > 1 else format
