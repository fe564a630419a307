"""Compiles one AMD kernel, prints its resources and writes its files. Needs no GPU."""

import argparse
import re
from pathlib import Path

from jax_mxmma._core.formats import ALIASES, FORMATS, I32, PLAIN_FORMATS, WIDE_FLOATS
from jax_mxmma._core.messages import either
from jax_mxmma._core.problem import K_MULTIPLE, round_up
from jax_mxmma._core.products import Matmul
from jax_mxmma._ops import checks
from jax_mxmma._rocm.config import KernelConfig
from jax_mxmma._rocm.hardware.chips import CHIPS, chip_name
from jax_mxmma._rocm.toolchain.compiler import compile_kernel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    formats = [*FORMATS, *ALIASES]
    parser.add_argument("--chip", type=chip_name, choices=CHIPS, default="gfx950")
    parser.add_argument("--shape", type=_shape, required=True, metavar="M,N,K")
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
        choices=[element.dtype.name for element in WIDE_FLOATS],
        help="the result's type: by default float32, and always int32 for integers",
    )
    parser.add_argument("--config", default="", help="overrides, such as tile_m=128,stages=2")
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="for kernel.mlir, kernel.s and kernel.hsaco"
    )


def run(arguments: argparse.Namespace) -> int:
    from jax_mxmma._rocm.analysis import report  # They need the `rocm` extra.
    from jax_mxmma._rocm.kernels import gemm  # They need the `rocm` extra.

    problem, config = _problem(arguments), KernelConfig.parse(arguments.config)
    kernel = gemm.generate(problem, arguments.chip, config)
    compiled = compile_kernel(kernel)
    if arguments.out:
        arguments.out.mkdir(parents=True, exist_ok=True)
        (arguments.out / "kernel.mlir").write_text(kernel.mlir)
        (arguments.out / "kernel.s").write_text(compiled.assembly)
        (arguments.out / "kernel.hsaco").write_bytes(compiled.code_object)
    print(report.describe(problem, arguments.chip, config))
    return 0


def _shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9][0-9]{0,11}([,x] ?[1-9][0-9]{0,11}){2}", text):
        raise argparse.ArgumentTypeError(f"got {text!r}; expected three positive integers, M,N,K")
    return tuple(map(int, re.split("[,x]", text)))


def _problem(arguments: argparse.Namespace) -> Matmul:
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
    return Matmul(a, b, out, m, n, round_up(k, K_MULTIPLE), sparse=arguments.sparse)
