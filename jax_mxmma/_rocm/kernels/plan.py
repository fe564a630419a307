"""Every size that follows from a problem, a feeding and a choice of tiles."""

import dataclasses
import functools
import math
import re

from jax_mxmma._core.formats import F32, I32, Element
from jax_mxmma._core.grouped import RaggedMatmul
from jax_mxmma._core.problem import Buffer
from jax_mxmma._core.products import Matmul
from jax_mxmma._rocm.hardware.chips import SIMDS_PER_UNIT, Chip
from jax_mxmma._rocm.hardware.layout import Layout
from jax_mxmma._rocm.ir.lds import ALIGNMENT, Access, SharedTile, choose_flips
from jax_mxmma._rocm.kernels.feeding import Feed, Feeding

SCALE_SELECTOR = 4  # A scaled MFMA picks its scale from the four bytes of a register.


@dataclasses.dataclass(frozen=True)
class Stream:
    """One input buffer on its way through LDS, a tile at a time.

    Attributes:
      scales_sums: it holds float32 scales. LDS has them transposed, so that one read finds those
        of a lane's neighbouring sums.
    """

    operand: str
    rows: int
    row_bytes: int
    granule: int  # The bytes that a thread loads at once.
    loads: int  # By each thread, for one tile.
    stage_bytes: int
    access: Access
    steps_per_read: int
    scales_sums: bool

    @property
    def pitch(self) -> int:
        """The bytes from one row to the next in LDS."""
        return self.granule if self.scales_sums else self.row_bytes


@dataclasses.dataclass(frozen=True)
class Plan:
    problem: Matmul
    chip: Chip
    feeding: Feeding
    tile_m: int
    tile_n: int
    tile_k: int
    waves_m: int
    waves_n: int
    stages: int
    split_k: int
    clamp: bool = False
    reuse: bool = False

    @property
    def name(self) -> str:
        problem = self.problem
        kind = re.sub(r"\B(?=[A-Z])", "_", type(problem).__name__).lower()
        return f"{'sparse_' * problem.sparse}{kind}_{problem.a.name}_{problem.b.name}"

    @property
    def wave_size(self) -> int:
        return self.feeding.instruction.wave_size

    @property
    def threads(self) -> int:
        return self.waves_m * self.waves_n * self.wave_size

    @property
    def tiles(self) -> tuple[int, int, int]:
        """How many there are along M, N and K, at most."""
        problem = self.problem
        along_m = -(-problem.m // self.tile_m)
        if isinstance(problem, RaggedMatmul):
            along_m = problem.m // self.tile_m + problem.segments
        return along_m, -(-problem.n // self.tile_n), -(-problem.k // self.tile_k)

    @property
    def has_short_tiles(self) -> bool:
        """Along M."""
        return isinstance(self.problem, RaggedMatmul) or self.problem.m % self.tile_m != 0

    @property
    def workgroups(self) -> int:
        return math.prod(self.problem.batch) * self.tiles[0] * self.tiles[1] * self.split_k

    @property
    def fragments(self) -> tuple[int, int, int]:
        """How many instructions span a wave's part of a tile along M, N and K."""
        n, m, k = self.feeding.instruction.shape
        return self.tile_m // self.waves_m // m, self.tile_n // self.waves_n // n, self.tile_k // k

    @property
    def lane_registers(self) -> int:
        """How many a lane can have while the whole workgroup is on one unit."""
        lanes_per_simd = max(self.wave_size, self.threads // SIMDS_PER_UNIT)
        return min(self.chip.registers, self.chip.simd_register_bytes // 4 // lanes_per_simd)

    @property
    def accumulator_registers(self) -> int:
        bits = self.tile_m * self.tile_n * self.feeding.instruction.accumulator.bits
        return bits // 32 // self.threads

    @property
    def reserved_registers(self) -> int:
        """Left to itself, LLVM shuffles large accumulators between the two kinds of register."""
        if self.feeding.float_block:  # The vector ALU has to reach every sum.
            return 0
        is_large = self.accumulator_registers >= 128 and self.chip.has_accumulation_registers
        return self.accumulator_registers if is_large else 0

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
    def fragments_per_store(self) -> int:
        """How many neighbours along N pool their runs, so that a lane stores 16 bytes."""
        run_bits = self.feeding.instruction.result.run * self.out.bits
        return min(self.fragments[1], max(1, 128 // run_bits))

    @functools.cached_property
    def streams(self) -> dict[str, Stream]:
        """By the name of each input. Elements come last, as they do in LDS."""
        tiles = dataclasses.replace(
            self.problem, m=self.tile_m, n=self.tile_n, k=self.tile_k
        ).inputs
        # Any order of K will do if both operands share it. Ours merges several steps, so that a
        # lane's scales, or its short runs of elements, lie next to each other in memory.
        has_selector = self.feeding.instruction.op == "scaled_mfma"
        merged, block_steps = self.feeding.merged_steps, self.feeding.block_steps
        if has_selector:  # Steps under different float32 scales must stay apart.
            merged = min(SCALE_SELECTOR, block_steps or self.fragments[2])

        def stream(tile: Buffer, granule: int, access: Access, steps: int) -> Stream:
            rows = tile.shape[-2]
            loads = -(-rows * tile.row_bytes // (granule * self.threads))
            stage_bytes = -(-loads * granule * self.threads // ALIGNMENT) * ALIGNMENT
            sizes = rows, tile.row_bytes, granule, loads, stage_bytes
            scales_sums = tile.name.endswith("_scale") and tile.dtype == F32.dtype
            return Stream(tile.operand, *sizes, access, steps, scales_sums)

        streams = {}
        for name, feed in self.feeds.items():
            if (tile := tiles.get(f"{name}_scale")) and feed.format.scale:
                streams[tile.name] = stream(tile, 4, _scale_access(feed, merged), merged)
            elif tile:
                access = _float_scale_access(self.feeding.instruction.result, name)
                streams[tile.name] = stream(tile, 4, access, block_steps)
            if tile := tiles.get(f"{name}_index"):
                assert feed.input.index
                streams[tile.name] = stream(
                    tile, 4, Access(feed.input.index.widened(merged), 2), merged
                )
        for name, feed in self.feeds.items():
            steps = min(merged, feed.steps_per_read)
            layout = feed.layout.widened(steps)
            unit = self.feeding.instruction.block if has_selector else layout.run
            access = Access(layout, feed.format.element.bits, unit, merged // steps)
            streams[name] = stream(tiles[name], 16, access, steps)
        return streams

    @property
    def lds_bytes(self) -> int:
        return self.stages * sum(stream.stage_bytes for stream in self.streams.values())

    @functools.cached_property
    def shared_tiles(self) -> dict[str, SharedTile]:
        """The first stage of each stream. Its other stages follow it."""
        tiles, start = {}, 0
        for name, stream in self.streams.items():
            if stream.scales_sums:  # Every row of the result has the same scales of `b`.
                tiles[name] = SharedTile(start, stream.pitch if stream.operand == "a" else 0, ())
            else:
                # On their way through registers, the halves of 16 bytes can trade places too.
                granule = stream.granule if self.chip.loads_to_lds else min(8, stream.granule)
                flips = choose_flips(self.chip, stream.access, stream.row_bytes, granule)
                tiles[name] = SharedTile(start, stream.row_bytes, flips)
            start += self.stages * stream.stage_bytes
        return tiles


def _float_scale_access(result: Layout, operand: str) -> Access:
    """A lane's sums lie in one row of `a`, and in several of `b`."""
    one_each = Layout(result.lanes, (0,) * len(result.turns), 1, 1)
    return Access(one_each if operand == "a" else result, F32.bits)


def _scale_access(feed: Feed, steps: int) -> Access:
    if feed.input.scales:
        return Access(feed.input.scales.widened(steps), 8)
    # The instruction takes no scales, so each lane gets those of the blocks that it expands.
    layout = feed.layout
    blocks = layout.count * steps // feed.format.block
    return Access(Layout(layout.lanes, layout.turns, blocks, blocks), 8)
