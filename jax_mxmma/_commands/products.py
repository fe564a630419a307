"""The options with which `kernel` and `tune` name a product."""

import argparse
import re

from jax_mxmma._core.formats import ALIASES, FORMATS, I32, PLAIN_FORMATS, VARIANTS, WIDE_FLOATS
from jax_mxmma._core.grouped import IndexedMatmul, RaggedMatmul
from jax_mxmma._core.messages import either
from jax_mxmma._core.problem import K_MULTIPLE, Shape, round_up
from jax_mxmma._core.products import Epilogue, Matmul
from jax_mxmma._ops import checks

OPTIONS = "a b sparse result grouped gathered batch"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    named = [name for name in (*FORMATS, *ALIASES) if name not in VARIANTS]
    for name in ("--a", "--b"):
        parser.add_argument(
            name,
            choices=[*FORMATS, *ALIASES],
            metavar="FORMAT",
            help=f"one of {', '.join(named)}, or a variant such as uint4_1x64_f16_offset; by "
            "default mxfp4, or bfloat16 with --sparse",
        )
    parser.add_argument(
        "--result",
        choices=[element.dtype.name for element in WIDE_FLOATS],
        help="the result's type: by default float32, and always int32 for integers",
    )
    kinds = parser.add_mutually_exclusive_group()
    kinds.add_argument("--sparse", action="store_true", help="b is 2:4 sparse")
    kinds.add_argument("--grouped", type=count, metavar="G", help="grouped_matmul, with G experts")
    kinds.add_argument(
        "--gathered", type=count, metavar="G", help="gather_matmul: each row picks one of G experts"
    )
    parser.add_argument("--batch", type=count, metavar="B", help="B products, each with its own b")


def count(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,5}", text):
        raise argparse.ArgumentTypeError(f"got {text!r}; expected an integer from 1 to 999999")
    return int(text)


def shape(text: str) -> Shape:
    if not re.fullmatch(r"[1-9][0-9]{0,11}([,x] ?[1-9][0-9]{0,11}){1,2}", text):
        raise argparse.ArgumentTypeError(
            f"got {text!r}; expected three positive integers, M,N,K, or two to quantise"
        )
    return tuple(map(int, re.split("[,x]", text)))


def problem(arguments: argparse.Namespace, sizes: Shape) -> Matmul:
    if len(sizes) != 3:
        raise ValueError(f"--shape is {sizes}; for a product, expected M,N,K")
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
    m, n, k = sizes
    if arguments.sparse and k % 4:
        raise ValueError(f"--shape has K={k}; with --sparse, expected a multiple of 4")
    # FP8 with a scale for each row is plain in a product, whose epilogue has that scale.
    epilogue = Epilogue(a.scale != a.in_products.scale, b.scale != b.in_products.scale)
    types, k = (a.in_products, b.in_products, out), round_up(k, K_MULTIPLE)
    if arguments.batch and (arguments.grouped or arguments.gathered):
        raise ValueError("--batch is given; with --grouped or --gathered, expected none")
    if groups := arguments.grouped:  # Rows before and after the groups are segments too.
        return RaggedMatmul(*types, m, n, k, (), (groups,), epilogue=epilogue, segments=groups + 2)
    if groups := arguments.gathered:
        return IndexedMatmul(*types, 1, n, k, (m,), (groups,), epilogue=epilogue, index_batch=(m,))
    batch = (arguments.batch,) if arguments.batch else ()
    return Matmul(*types, m, n, k, batch, batch, sparse=arguments.sparse, epilogue=epilogue)
