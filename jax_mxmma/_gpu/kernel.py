"""What a generator hands to its compiler, to its simulator and to the launcher."""

import dataclasses
from typing import NamedTuple, TypeVar

from jax_mxmma._core.problem import Buffer
from jax_mxmma._core.products import Matmul

AnyMatmul = TypeVar("AnyMatmul", bound=Matmul)


def scaled_sums(problem: AnyMatmul) -> AnyMatmul:
    """All but bias and rounding. A sum without its global scales may not fit float32."""
    epilogue = dataclasses.replace(problem.epilogue, bias=None, bias_batch=())
    return dataclasses.replace(problem.sums, epilogue=epilogue)


class CompileError(RuntimeError):
    """A compiler or linker refused a kernel."""


class TensorMap(NamedTuple):
    """A buffer as a row-major matrix of bytes, and the box that a kernel copies from it."""

    rows: int
    row_bytes: int
    box_rows: int
    box_bytes: int


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One launch of a function that takes each buffer's address.

    Attributes:
      source: for AMD a `gpu.module` of MLIR, and for NVIDIA CUDA C++.
      is_in_place: its output is the memory of its last input, and it overwrites only a part.
      shared_bytes: what a block needs beyond the shared memory that `source` declares.
      tensor_maps: the first inputs come as these, in place of their addresses.
      cluster: how many blocks run together, as `source` declares.
    """

    source: str
    name: str
    chip: str
    wave_size: int
    grid: tuple[int, int, int]
    threads: int
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    is_in_place: bool = False
    shared_bytes: int = 0
    tensor_maps: tuple[TensorMap, ...] = ()
    cluster: int = 1
