"""Every size that follows from a problem, a feeding and a choice of tiles."""

import dataclasses
import functools
import itertools
import math
import re

from jax_mxmma._core.formats import F32, I32, Element
from jax_mxmma._core.grouped import RaggedContraction, RaggedMatmul
from jax_mxmma._core.problem import K_MULTIPLE, Buffer
from jax_mxmma._core.products import Matmul
from jax_mxmma._gpu.kernel import scaled_sums
from jax_mxmma._rocm.hardware.chips import SIMDS_PER_UNIT, Chip
from jax_mxmma._rocm.hardware.layout import Layout
from jax_mxmma._rocm.ir.lds import ALIGNMENT, Access, SharedTile, choose_flips
from jax_mxmma._rocm.kernels.feeding import Feed, Feeding
from jax_mxmma._rocm.kernels.streams import Stream

SCALE_SELECTOR = 4  # A scaled MFMA picks its scale from the four bytes of a register.
# How much of a row's scales or positions is loaded at a time: the first that LDS has room for.
_SPAN_BYTES = (32, 16, 8)
BANK_REGISTERS = 256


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
    waves_k: int = 1

    @property
    def name(self) -> str:
        return kernel_name(self.problem)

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
        along_k = self.tile_k // self.waves_k // k
        return self.tile_m // self.waves_m // m, self.tile_n // self.waves_n // n, along_k

    @property
    def lane_registers(self) -> int:
        """How many a lane can have while the whole workgroup is on one unit."""
        lanes_per_simd = max(self.wave_size, self.threads // SIMDS_PER_UNIT)
        return min(self.chip.registers, self.chip.simd_register_bytes // 4 // lanes_per_simd)

    @property
    def accumulator_registers(self) -> int:
        bits = self.tile_m * self.tile_n * self.feeding.instruction.accumulator.bits
        return bits * self.waves_k // 32 // self.threads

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
        problem = self.problem if self.split_k == 1 else scaled_sums(self.problem)
        return (*problem.inputs.values(),)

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

    @property
    def loads_to_lds(self) -> bool:
        """Whether the elements bypass the registers."""
        return self.streams["a"].route != "registers"

    @property
    def changes_banks(self) -> bool:
        """Whether it needs gfx1250's further banks of registers. Each change is an instruction."""
        is_banked = not self.chip.has_accumulation_registers
        return is_banked and self.accumulator_registers >= BANK_REGISTERS

    @property
    def vacates_first_bank(self) -> bool:
        """Whether sums keep out of it, as scales need it. Wider operands would fill it instead."""
        return self.changes_banks and all(x.element.bits < 8 for x in self.feeds.values())

    @functools.cached_property
    def streams(self) -> dict[str, Stream]:
        """By the name of each input. Elements come last, as they do in LDS."""
        plain = self._as_tensors(streams := self._plain_streams()) or streams
        # Spans may not cost a unit its second workgroup.
        sums = self.accumulator_registers * (2 if self.feeding.float_block else 1)
        has_registers = 4 * sums <= self.lane_registers
        shares = 2 if has_registers and 2 * _lds_bytes(plain) <= self.chip.unit_lds_bytes else 1
        room = min(self.chip.lds_bytes, self.chip.unit_lds_bytes // shares)
        # Through registers a span needs less room, as it is written later.
        for size, route in itertools.product(_SPAN_BYTES, ("direct", "registers")):
            spanning = {name: self._spanning(name, x, size, route) for name, x in plain.items()}
            if _lds_bytes(spanning) <= room:
                return spanning
        return plain

    def _as_tensors(self, streams: dict[str, Stream]) -> dict[str, Stream] | None:
        """With the elements left to the data mover, where that is possible."""
        # Expanding needs the registers in which that loop holds a whole tile's fragments.
        if not self.chip.loads_tensors or self.stages < 2 or self.feeding.expansions:
            return None
        moved = {name: streams[name].as_tensor(self.chip, self.waves) for name in self.feeds}
        tensors = streams | {name: stream for name, stream in moved.items() if stream}
        fits = all(moved.values()) and _lds_bytes(tensors) <= self.chip.lds_bytes
        return tensors if fits else None

    def _spanning(self, name: str, stream: Stream, size: int, route: str) -> Stream:
        """`stream` with up to `size` bytes of a row loaded at a time, by `route` at best."""
        # The lines of a few rows stay in L1, and the groups of a ragged contraction are short.
        is_short = stream.rows < 64 or isinstance(self.problem, RaggedContraction)
        is_padded = stream.stage_bytes > stream.loads * stream.granule * self.threads
        reach = stream.part_rows * self.problem.inputs[name].row_bytes
        if name in self.feeds or is_short or is_padded or reach >= 1 << 29:
            return stream
        # A part holds whole groups of the rows that a swizzle or a wide store treats together.
        result, turns = self.feeding.instruction.result, self.tiles[2] // self.split_k
        group = max(stream.access.layout.rows, result.columns * self.fragments_per_store)
        most = min(size // stream.row_bytes, stream.part_rows // group, turns // 2)
        if most < 2:
            return stream
        if route == "registers":
            stream = dataclasses.replace(stream, route="registers")
        return stream.spanning(1 << most.bit_length() - 1)

    def _plain_streams(self) -> dict[str, Stream]:
        tiles = dataclasses.replace(
            self.problem, m=self.tile_m, n=self.tile_n, k=self.tile_k
        ).inputs
        # Any order of K will do if both operands share it. Ours merges several steps, so that a
        # lane's scales, or its short runs of elements, lie next to each other in memory.
        has_selector = self.feeding.instruction.op == "scaled_mfma"
        merged, block_steps = self.feeding.merged_steps, self.feeding.block_steps
        if has_selector:  # Steps under different float32 scales must stay apart.
            merged = min(SCALE_SELECTOR, block_steps or self.fragments[2])
        scale_steps = merged
        if self.feeding.instruction.op == "scaled_wmma":  # Two words of a row in one read.
            scale_steps = min(self.fragments[2], self.feeding.instruction.block // 16)

        def stream(tile: Buffer, granule: int, access: Access, steps: int) -> Stream:
            rows, whole = tile.shape[-2], self.problem.inputs[tile.name]
            alignment = whole.row_bytes & -whole.row_bytes
            last = whole.row_bytes % tile.row_bytes  # A row's bytes in the ragged tile.
            scales_sums = tile.name.endswith("_scale") and tile.dtype == F32.dtype
            if isinstance(self.problem, RaggedContraction):  # A group starts at any block.
                step = self.feeding.float_block if scales_sums else K_MULTIPLE
                last = alignment = tile.row_bytes * step // self.tile_k
            is_aligned = alignment % 4 == 0
            # A thread loads two words of scales where a lane reads two, if there are enough.
            has_pairs = access.width == 8 and rows * tile.row_bytes >= 8 * self.threads
            if has_pairs and is_aligned and not scales_sums and not self.chip.loads_to_lds:
                granule = max(granule, 8)
            loads = -(-rows * tile.row_bytes // (granule * self.threads))
            stage_bytes = -(-loads * granule * self.threads // ALIGNMENT) * ALIGNMENT
            sizes = rows, tile.row_bytes, granule, loads, stage_bytes
            # Whole tiles must not reach into a word that the buffer has only a part of.
            is_shifted = not is_aligned and whole.nbytes % 4 <= last
            is_direct = self.chip.loads_to_lds and is_aligned
            return Stream(
                tile.operand, *sizes, access, steps, scales_sums, self.stages, alignment,
                is_shifted, "direct" if is_direct else "registers",
            )  # fmt: skip

        streams = {}
        for name, feed in self.feeds.items():
            if (tile := tiles.get(f"{name}_scale")) and feed.format.scale:
                streams[tile.name] = stream(tile, 4, _scale_access(feed, scale_steps), scale_steps)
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
        """Waves that share a tile's K add up their sums in LDS too, after the loop."""
        return max(_lds_bytes(self.streams), 4 * (self.waves_k - 1) * self.tile_m * self.tile_n)

    @functools.cached_property
    def shared_tiles(self) -> dict[str, SharedTile]:
        """The first stage of each stream. Its other stages follow it."""
        tiles, start = {}, 0
        for name, stream in self.streams.items():
            if stream.scales_sums:  # Every row of the result has the same scales of `b`.
                tiles[name] = SharedTile(start, stream.pitch if stream.operand == "a" else 0, ())
            elif stream.route == "tensor":
                tiles[name] = SharedTile(start, stream.pitch, (), stream.padding)
            else:
                # On their way through registers, the halves of 16 bytes can trade places too.
                granule = stream.granule if stream.route == "direct" else min(8, stream.granule)
                flips = choose_flips(self.chip, stream.access, stream.pitch, granule)
                tiles[name] = SharedTile(start, stream.pitch, flips)
            start += stream.slots * stream.stage_bytes
        return tiles


def kernel_name(problem: Matmul) -> str:
    kind = re.sub(r"\B(?=[A-Z])", "_", type(problem).__name__).lower()
    return f"{'sparse_' * problem.sparse}{kind}_{problem.a.name}_{problem.b.name}"


def _lds_bytes(streams: dict[str, Stream]) -> int:
    return sum(stream.slots * stream.stage_bytes for stream in streams.values())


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
