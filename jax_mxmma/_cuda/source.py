"""Writes the few lines of CUDA C++ that make one kernel of the headers in csrc/cuda."""

import functools
import importlib.util
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from jax_mxmma._core.formats import Format
from jax_mxmma._core.problem import Buffer, UnsupportedError
from jax_mxmma._cuda.chips import NvidiaChip
from jax_mxmma._gpu.kernel import Kernel, TensorMap

# The kernels count rows, blocks and the bytes of a row in 32 bits.
MOST_ROWS, MOST_K = 2**31 - 1024, 2**28


@functools.cache
def folder() -> Path:
    """The build puts the headers beside the extension."""
    spec = importlib.util.find_spec("jax_mxmma._native")
    assert spec and spec.origin
    return Path(spec.origin).with_name("cuda_sources")


@functools.cache
def headers() -> dict[str, str]:
    files = sorted(path for path in folder().rglob("*") if path.is_file())
    return {str(path.relative_to(folder())): path.read_text() for path in files}


def check_size(name: str, size: int, most: int = MOST_ROWS) -> None:
    if size > most:
        raise UnsupportedError(f"{name} is {size}; the NVIDIA kernels take at most {most}")


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def format_type(format: Format, element: str | None = None) -> str:
    """A `Format` of formats.cuh."""
    arguments = [element or ("FixedPoint" if format.shift else format.element.name.upper())]
    if format.scale:
        arguments += [f"{format.scale.name.upper()}Scale", str(format.block or "kWholeRow")]
    if zero := format.zero:
        arguments.append("ZeroPoint" if zero.is_integer else f"FloatOffset<{zero.name.upper()}>")
    return f"Format<{', '.join(arguments)}>"


def constants(values: Mapping[str, object]) -> str:
    """C++ declarations of `values`, which may stand in a namespace or in a struct."""

    def declare(name: str, value: object) -> str:
        if isinstance(value, bool):
            return f"bool {name} = {str(value).lower()}"
        if isinstance(value, float):
            return f"float {name} = {float(np.float32(value)).hex()}f"
        kind = {np.uint32: "u32", np.uint64: "u64"}.get(type(value), "int")
        return f"{kind} {name} = {value}"

    return "".join(f"static constexpr {declare(*item)};\n" for item in values.items())


def make_kernel(
    name: str,
    chip: NvidiaChip,
    declarations: str,
    includes: Sequence[str],
    inputs: Sequence[Buffer],
    outputs: Sequence[Buffer],
    *,
    grid: tuple[int, int, int],
    threads: int,
    blocks_in_a_unit: int | None = None,
    is_in_place: bool = False,
    shared_bytes: int = 0,
    tensor_maps: tuple[TensorMap, ...] = (),
    cluster: int = 1,
) -> Kernel:
    """A kernel that puts its arguments in a `Buffers`, by their names, and calls `Main`.

    Args:
      declarations: what the `includes` expect to come before them.
      blocks_in_a_unit: how many must fit a multiprocessor's registers, if not left to ptxas.
    """
    check_size("the number of blocks", grid[0])
    names = [re.sub("_(zero_point|offset)$", "_zero", x.name) for x in (*inputs, *outputs)]
    mapped = len(tensor_maps)
    names[:mapped] = [f"{x}_map" for x in names[:mapped]]
    parameters = [f"const __grid_constant__ TensorMap {x}" for x in names[:mapped]]
    parameters += [f"decltype(Buffers::{x}) {x}" for x in names[mapped:]]
    bounds = f"{threads}, {blocks_in_a_unit}" if blocks_in_a_unit else threads
    clusters = f" __cluster_dims__({cluster}, 1, 1)" if tensor_maps else ""
    lines = [
        '#include "primitives.cuh"',
        '#include "formats.cuh"',
        f"namespace mxmma {{\n{declarations}}}",
        *(f'#include "{x}"' for x in includes),
        "using namespace mxmma;",
        f'extern "C" __global__ void __launch_bounds__({bounds}){clusters}',
        f"mxmma_{name}({', '.join(parameters)}) {{",
        "  Buffers buffers = {};",
        *(f"  buffers.{x} = {x};" for x in names[mapped:]),
        f"  Main({', '.join([*names[:mapped], 'buffers'])});",
        "}\n",
    ]
    return Kernel(
        "\n".join(lines), f"mxmma_{name}", chip.name, 32, grid, threads, (*inputs,), (*outputs,),
        is_in_place, shared_bytes, tensor_maps, cluster,
    )  # fmt: skip
