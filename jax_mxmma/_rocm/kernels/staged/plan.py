"""Every size of the staged kernel that follows from a problem, a feeding and a choice of tiles."""

import dataclasses
import functools
import itertools
import math

from jax_mxmma._core.formats import F32, Part, buffer_name
from jax_mxmma._core.grouped import RaggedContraction
from jax_mxmma._core.problem import K_MULTIPLE, Buffer
from jax_mxmma._rocm.hardware.chips import SIMDS_PER_UNIT
from jax_mxmma._rocm.hardware.layout import Layout
from jax_mxmma._rocm.ir.lds import ALIGNMENT, Access, SharedTile, choose_flips
from jax_mxmma._rocm.kernels.feeding import Feed
from jax_mxmma._rocm.kernels.staged.channels import Channel
from jax_mxmma._rocm.kernels.tiled import TiledPlan

SCALE_SELECTOR = 4  # A scaled MFMA picks its scale from the four bytes of a register.
# How much of a row's scales or positions is loaded at a time: the first that LDS has room for.
_SPAN_BYTES = (64, 32, 16, 8)
BANK_REGISTERS = 256
# The factors that a lane needs for each column of its sums, and not for the row that it holds.
_BY_COLUMN = ("b_scale", "b_offset")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan(TiledPlan):
    @property
    def fragments(self) -> tuple[int, int, int]:
        """How many instructions span a wave's part of a tile along M, N and K."""
        n, m, k = self.feeding.instruction.shape
        along_k = self.tile_k // self.waves_k // k
        return self.tile_m // self.waves_m // m, self.tile_n // self.waves_n // n, along_k

    @property
    def lane_registers(self) -> int:
        """How many registers a lane can have while the whole workgroup is on one unit."""
        return self.registers_for(-(-self.waves // SIMDS_PER_UNIT))

    def registers_for(self, simd_waves: int) -> int:
        lanes = self.wave_size * simd_waves
        return min(self.chip.registers, self.chip.simd_register_bytes // 4 // lanes)

    @property
    def simd_waves(self) -> int:
        """LLVM has to leave registers for so many waves on a SIMD."""
        return -(-self.waves // SIMDS_PER_UNIT)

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
    def fragments_per_store(self) -> int:
        """How many neighbouring fragments along N pool their runs, so a lane stores 16 bytes."""
        run_bits = self.feeding.instruction.result.run * self.out.bits
        return math.gcd(self.fragments[1], max(1, 128 // run_bits))

    @property
    def loads_to_lds(self) -> bool:
        """Whether the elements bypass the registers."""
        return self.channels["a"].path != "registers"

    @property
    def has_stages_in_registers(self) -> bool:
        """Whether LDS holds one tile, and registers the one before it and those after it."""
        return self.stages > 2 and not (self.chip.loads_to_lds or self.chip.loads_tensors)

    @property
    def slots(self) -> int:
        """How many tiles LDS holds."""
        return 1 if self.has_stages_in_registers else self.stages

    @property
    def trip_turns(self) -> int:
        """After so many turns, each stage is where it began."""
        return self.stages - self.has_stages_in_registers

    @property
    def reads_ahead(self) -> bool:
        """Whether a wave reads all of a tile early in its turn, so that it can be replaced."""
        return self.loads_to_lds or self.has_stages_in_registers

    @property
    def lookahead(self) -> int:
        """How many turns a load has to arrive in.

        Where loads to LDS share a counter with loads to registers, a wait for the one kind includes
        the last turn's of the other.
        """
        is_mixed = {x.path for x in self.channels.values()} >= {"direct", "registers"}
        return self.trip_turns - 1 if self.reads_ahead and not is_mixed else 1

    @property
    def barriers(self) -> int:
        """In a turn. A second lets a slot be filled again sooner, which pays if there are few."""
        return 2 if self.slots <= 1 + self.loads_to_lds else 1

    @property
    def kept_for_scales(self) -> range:
        """Registers that nothing may hold, which leaves gaps too short for a fragment.

        gfx1250 takes scales only from its first bank, and LLVM would fill that with fragments.
        """
        is_crowded = self.accumulator_registers >= BANK_REGISTERS // 4
        return range(7, 64 * (is_crowded and self.feeding.instruction.op == "scaled_wmma"), 8)

    @property
    def changes_banks(self) -> bool:
        """Whether the sums need gfx1250's further banks. Each change is an instruction."""
        is_banked = not self.chip.has_accumulation_registers
        return is_banked and self.accumulator_registers >= BANK_REGISTERS

    @property
    def vacates_first_bank(self) -> bool:
        """Whether sums leave the first bank to the scales. Wider operands would fill it."""
        return self.changes_banks and all(x.element.bits < 8 for x in self.feeds.values())

    @functools.cached_property
    def channels(self) -> dict[str, Channel]:
        """The channel of each input, by name. Elements come last, as they do in LDS."""
        plain = self._as_tensors(channels := self._plain_channels()) or channels
        # Spans may not cost a unit its second workgroup.
        sums = self.accumulator_registers * (2 if self.feeding.float_block else 1)
        may_share = self.workgroups > self.chip.units and 4 * sums <= self.lane_registers
        shares = 2 if may_share and 2 * _lds_bytes(plain) <= self.chip.unit_lds_bytes else 1
        room = min(self.chip.lds_bytes, self.chip.unit_lds_bytes // shares)
        # Through registers a span needs less room, as it is written later. But see `lookahead`.
        is_deep = self.chip.loads_to_lds and self.stages > 2
        for size, path in itertools.product(_SPAN_BYTES, ("direct", "registers")[: 2 - is_deep]):
            spanning = {name: self._spanning(name, x, size, path) for name, x in plain.items()}
            if _lds_bytes(spanning) <= room:
                return spanning
        return plain

    def _as_tensors(self, channels: dict[str, Channel]) -> dict[str, Channel] | None:
        """The channels with the elements left to the data mover, or None if it cannot serve."""
        if not self.chip.loads_tensors or self.stages < 2:
            return None
        moved = {name: channels[name].as_tensor(self.chip, self.waves) for name in self.feeds}
        tensors = channels | {name: channel for name, channel in moved.items() if channel}
        fits = all(moved.values()) and _lds_bytes(tensors) <= self.chip.lds_bytes
        return tensors if fits else None

    def _spanning(self, name: str, channel: Channel, size: int, path: str) -> Channel:
        """`channel` with up to `size` bytes of a row loaded at a time, by `path` at best."""
        # The lines of a few rows stay in L1, and the groups of a ragged contraction are short.
        is_short = channel.rows < 64 or isinstance(self.problem, RaggedContraction)
        is_padded = channel.stage_bytes > channel.loads * channel.granule * self.threads
        reach = channel.part_rows * self.problem.inputs[channel.input].row_bytes
        stored = channel.stored(channel.row_bytes)
        if name in self.feeds or is_short or is_padded or reach >= 1 << 29 or not stored:
            return channel
        # A part holds whole groups of the rows that a swizzle or a wide store treats together.
        result, turns = self.feeding.instruction.result, self.tiles[2] // self.split_k
        group = max(channel.access.layout.rows, result.columns * self.fragments_per_store)
        most = min(size // channel.row_bytes, channel.part_rows // group, turns // 2)
        if most < 2:
            return channel
        if path == "registers":
            channel = dataclasses.replace(channel, path="registers")
        return channel.spanning(1 << most.bit_length() - 1)

    def _plain_channels(self) -> dict[str, Channel]:
        tiles = dataclasses.replace(
            self.problem, m=self.tile_m, n=self.tile_n, k=self.tile_k
        ).inputs
        # Any order of K will do if both operands share it. Ours merges several steps, so that a
        # lane's scales, or its short runs of elements, lie next to each other in memory.
        has_selector = self.feeding.instruction.op == "scaled_mfma"
        merged, block_steps = self.feeding.merged_in_block, self.feeding.block_steps
        if has_selector:  # Steps under different float32 scales must stay apart.
            merged = min(SCALE_SELECTOR, block_steps or self.fragments[2])
        scale_steps = merged
        if self.feeding.instruction.op == "scaled_wmma":  # Two words of a row in one read.
            scale_steps = min(self.fragments[2], self.feeding.instruction.block // 16)
        channels = {}

        def add(
            tile: Buffer, granule: int, access: Access, steps: int, parts: tuple[Part, ...] = ()
        ) -> None:
            input = buffer_name(tile.operand, parts[0].name) if parts else tile.name
            rows, whole = tile.shape[-2], self.problem.inputs[input]
            if tile.name not in self.feeds:  # Places in a ring of scales are found by XOR.
                rows = ceil2(rows)
            alignment = whole.row_bytes & -whole.row_bytes
            last = whole.row_bytes % tile.row_bytes  # A row's bytes in the ragged tile.
            if isinstance(self.problem, RaggedContraction):  # A group starts at any block.
                step = self.feeding.float_block if parts else K_MULTIPLE
                last = alignment = tile.row_bytes * step // self.tile_k
            is_aligned = alignment % 4 == 0
            # A thread loads two words of scales where a lane reads two, if there are enough.
            has_pairs = access.width == 8 and rows * tile.row_bytes >= 8 * self.threads
            if has_pairs and is_aligned and not parts and not self.chip.loads_to_lds:
                granule = max(granule, 8)
            loads = -(-rows * tile.row_bytes // (granule * self.threads))
            stage_bytes = -(-loads * granule * self.threads // ALIGNMENT) * ALIGNMENT
            # Whole tiles must not reach into a word that the buffer has only a part of.
            is_shifted = not is_aligned and not parts and whole.nbytes % 4 <= last
            channel = Channel(
                operand=tile.operand, input=input, rows=rows, row_bytes=tile.row_bytes,
                granule=granule, loads=loads, stage_bytes=stage_bytes, access=access,
                steps_per_read=steps, parts=parts, slots=self.slots, alignment=alignment,
                is_shifted=is_shifted, path="registers",
            )  # fmt: skip
            if self.chip.loads_to_lds and is_aligned and not channel.is_converted:
                channel = dataclasses.replace(channel, path="direct")
            channels[tile.name] = channel

        for name, feed in self.feeds.items():
            if (tile := tiles.get(f"{name}_scale")) and feed.format.scale:
                add(tile, 4, _scale_access(feed, scale_steps), scale_steps)
            for factor, parts in feed.factors.items():
                shape = tiles[name].shape[-2], self.tile_k // feed.group
                factors = Buffer(buffer_name(name, factor), shape, F32.dtype, operand=name)
                access = _factor_access(self.feeding.instruction.result, factors.name)
                add(factors, 4, access, feed.group // self.feeding.instruction.shape[2], parts)
            if tile := tiles.get(f"{name}_index"):
                assert feed.input.index
                add(tile, 4, Access(feed.input.index.widened(merged), 2), merged)
        for name, feed in self.feeds.items():
            steps = min(merged, feed.steps_per_read)
            layout = feed.layout.widened(steps)
            unit = self.feeding.instruction.block if has_selector else layout.run
            access = Access(layout, feed.format.element.bits, unit, merged // steps)
            # A load straight to LDS keeps its bytes together, so a narrow read needs a narrow load.
            is_narrow = self.chip.loads_to_lds and access.width == 4
            add(tiles[name], 4 if is_narrow else 16, access, steps)
        return channels

    @property
    def lds_bytes(self) -> int:
        """Waves that share a tile's K add up their sums in LDS too, after the loop."""
        return max(_lds_bytes(self.channels), 4 * (self.waves_k - 1) * self.tile_m * self.tile_n)

    @functools.cached_property
    def shared_tiles(self) -> dict[str, SharedTile]:
        """The first stage of each channel. Its other stages follow it."""
        tiles, start = {}, 0
        for name, channel in self.channels.items():
            if channel.has_factors:
                tiles[name] = SharedTile(start, 0 if name in _BY_COLUMN else channel.pitch, ())
            elif channel.path == "tensor":
                tiles[name] = SharedTile(start, channel.pitch, (), channel.padding)
            else:
                # On their way through registers, the halves of 16 bytes can trade places too.
                granule = channel.granule if channel.path == "direct" else min(8, channel.granule)
                flips = choose_flips(self.chip, channel.access, channel.pitch, granule)
                tiles[name] = SharedTile(start, channel.pitch, flips)
            start += channel.slots * channel.stage_bytes
        return tiles


def ceil2(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _lds_bytes(channels: dict[str, Channel]) -> int:
    return sum(channel.slots * channel.stage_bytes for channel in channels.values())


def _factor_access(result: Layout, name: str) -> Access:
    one_each = Layout(result.lanes, (0,) * len(result.turns), 1, 1)
    return Access(result if name in _BY_COLUMN else one_each, F32.bits)


def _scale_access(feed: Feed, steps: int) -> Access:
    if feed.input.scales:
        return Access(feed.input.scales.widened(steps), 8)
    # The instruction takes no scales, so each lane gets those of the blocks that it decodes.
    layout = feed.layout
    blocks = layout.count * steps // feed.format.block
    return Access(Layout(layout.lanes, layout.turns, blocks, blocks), 8)
