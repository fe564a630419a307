"""What the plans of the staged and the few-rows kernel have in common."""

import dataclasses
import math
import re
from typing import Self

from jax_mxmma._core.formats import F32, I32, Element
from jax_mxmma._core.grouped import RaggedMatmul
from jax_mxmma._core.problem import Buffer
from jax_mxmma._core.products import Matmul
from jax_mxmma._gpu.kernel import Kernel
from jax_mxmma._rocm.hardware.chips import SPAN_LIMIT, THREAD_LIMIT, Chip
from jax_mxmma._rocm.kernels.feeding import Feed, Feeding


@dataclasses.dataclass(frozen=True, kw_only=True)
class TiledPlan:
    """Each workgroup sums one tile of the result. The sizes mean what `KernelConfig` says."""

    problem: Matmul
    chip: Chip
    feeding: Feeding
    tile_m: int
    tile_n: int
    tile_k: int
    stages: int
    waves_m: int = 1
    waves_n: int = 1
    waves_k: int = 1
    split_k: int = 1
    clamp: bool = False
    reuse: bool = False

    @property
    def product(self) -> Self:
        """The plan of the kernel that multiplies. Only the expanded route has another kernel."""
        return self

    @property
    def name(self) -> str:
        problem = self.problem
        kind = re.sub(r"\B(?=[A-Z])", "_", type(problem).__name__).lower()
        return f"{'sparse_' * problem.sparse}{kind}_{problem.a.name}_{problem.b.name}"

    @property
    def wave_size(self) -> int:
        return self.feeding.instruction.wave_size

    @property
    def waves(self) -> int:
        return self.waves_m * self.waves_n * self.waves_k

    @property
    def threads(self) -> int:
        return self.waves * self.wave_size

    @property
    def tiles(self) -> tuple[int, int, int]:
        """How many tiles there are along M, N and K, at most."""
        problem = self.problem
        along_m = -(-problem.m // self.tile_m)
        if isinstance(problem, RaggedMatmul):
            along_m = problem.m // self.tile_m + problem.segments
        return along_m, -(-problem.n // self.tile_n), -(-problem.k // self.tile_k)

    @property
    def has_short_tiles(self) -> bool:
        """Whether a tile may have fewer rows than `tile_m`."""
        return isinstance(self.problem, RaggedMatmul) or self.problem.m % self.tile_m != 0

    @property
    def workgroups(self) -> int:
        return math.prod(self.problem.batch) * self.tiles[0] * self.tiles[1] * self.split_k

    @property
    def out(self) -> Element:
        """What the kernel writes: partial sums keep their 32 bits."""
        return self.problem.out if self.split_k == 1 or self.problem.out == I32 else F32

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        """Partial sums are finished by whoever adds them up."""
        return (*(self.problem if self.split_k == 1 else self.problem.sums).inputs.values(),)

    @property
    def output(self) -> Buffer:
        out = self.problem.outputs["out"]
        if self.split_k == 1:
            return out
        return Buffer("partial_sums", (self.split_k, *out.shape), self.out.dtype, out.labels)

    @property
    def feeds(self) -> dict[str, Feed]:
        return {"a": self.feeding.a, "b": self.feeding.b}

    @property
    def is_transposed(self) -> bool:
        """Whether the problem's `a` is the instruction's, so a lane's sums lie in one column."""
        return False

    @property
    def row_scales(self) -> dict[str, str]:
        """For each operand that has one, the input with a scale for each of its rows."""
        names = {
            name: f"{name}_scale" if feed.stored.has_row_scale else f"{name}_global_scale"
            for name, feed in self.feeds.items()
        }
        return {operand: name for operand, name in names.items() if name in self.problem.inputs}

    def gap(self, name: str) -> int:
        """The unused bytes after each row of an input, if the kernel holds that in LDS."""
        return 0

    def with_source(self, mlir: str) -> Kernel:
        launch = self.wave_size, (self.workgroups, 1, 1), self.threads
        return Kernel(mlir, self.name, self.chip.name, *launch, self.inputs, (self.output,))

    def out_of_reach(self, *spans: int) -> str | None:
        """Why 32 bits cannot count the launch's threads, or the bytes and rows in `spans`."""
        problem = self.problem
        tables = [x.nbytes for x in problem.inputs.values() if x.operand == "groups"]
        if max(*spans, *tables, problem.n, problem.k) >= SPAN_LIMIT:
            return "a dimension reaches 2**31, or the rows of one tile span 2 GiB"
        if self.workgroups * self.threads >= THREAD_LIMIT:
            return f"{self.workgroups} workgroups are more than one launch can have"
        return None
