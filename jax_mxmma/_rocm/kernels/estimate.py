"""Estimates the time of a launch from what one step of its loop needs of each resource.

The chooser fills in a `Step` from a plan, and the `kernel` command from the compiled kernel. Rates
are peak ones, times the factors in the chip's `Fit`.
"""

import dataclasses
import functools
import math

from jax_mxmma._core.formats import E2M1, E2M3, E3M2, E4M3, E5M2, E8M0, F16, F32, I8, Format
from jax_mxmma._core.grouped import IndexedMatmul, RaggedContraction, RaggedMatmul
from jax_mxmma._core.products import Matmul
from jax_mxmma._rocm.hardware.chips import LINE_BYTES, SIMDS_PER_UNIT, Chip
from jax_mxmma._rocm.kernels.feeding import Feed, Feeding

# These are assumed, and alike for all chips.
# A load's latency, from where caches serve nearly all to where memory is fully loaded.
_CACHED_MICROSECONDS, _LOADED_MICROSECONDS = 0.3, 1.0
_BARRIER_CYCLES = 64
# Resources never overlap perfectly, so a step takes this norm of their cycles, not the largest.
_NORM = 4

_LDS_LANES = 32  # The most that LDS serves in a cycle.
_REGISTER_BLOCKS = 64  # A SIMD hands out its registers in this many equal blocks.

# Vector instructions that decode one element, and that apply its scale, as counted in compiled
# loops: without conversions, with those of `Chip.converts_mx`, and with those of `Chip.widens_mx`.
_DECODING = {
    E2M1: (2.35, 0.5, 0.3), E2M3: (5.0, 0.2, 0.25), E3M2: (5.0, 0.2, 0.25), E4M3: (2.7, 0.5, 0.35),
    E5M2: (3.0, 0.5, 0.35), I8: (2.5, 2.1, 2.1), F16: (6.5, 5.5, 6.5), F32: (7.0, 6.5, 7.0),
}  # fmt: skip
_SCALING = {None: (0, 0, 0), E8M0: (0.15, 0.07, 0.6), E4M3: (1.05, 1.5, 1.0)}
_TO_FLOAT16 = (2.35, 1.15)  # Both together, without `Chip.converts_mx` and with it.
_REORDERING = 3 / 8  # The part of looking FP4 up that `Feed.evens_first` saves.
_WIDENING = 0.8  # Of a plain integer.
_CENTRING = (2.2, 2.0, 1.4)  # Of an integer with a float scale.
SPLITTING = 10  # Of an offset, into a zero point and a rest.
TO_FNUZ = 5  # For a word.


@dataclasses.dataclass(frozen=True)
class Step:
    """One workgroup's work on a part of K."""

    # Of each wave:
    matrix_cycles: float
    vector_instructions: float
    instructions: float  # Of all kinds.
    barriers: float
    # Of all its waves together:
    lds_cycles: float
    lines: float  # From L2.
    loaded_bytes: float
    bytes_in_flight: float
    exposed_cycles: float = 0  # In which it cannot multiply, apart from those at barriers.


@dataclasses.dataclass(frozen=True)
class Launch:
    """A grid of workgroups that each take `steps` steps.

    Attributes:
      workgroups: how many have work.
      waves: how many a workgroup has.
      resident: how many workgroups a unit can hold.
      memory_bytes: all that the launch reads, each byte once.
      stored_bytes: all that it writes.
    """

    chip: Chip
    step: Step
    steps: float
    workgroups: int
    waves: int
    resident: int
    memory_bytes: float
    stored_bytes: float
    wave_size: int | None = None  # The chip's default.

    @property
    def share(self) -> int:
        """The workgroups of the busiest unit."""
        return -(-self.workgroups // self.chip.units)

    @property
    def together(self) -> int:
        """How many of the busiest unit's workgroups run at once."""
        return max(1, min(self.resident, self.share))

    @property
    def fill(self) -> float:
        """The part of the chip that has work, on average, until the busiest unit has finished."""
        return self.workgroups / (self.share * self.chip.units)

    @functools.cached_property
    def cycles(self) -> dict[str, float]:
        """What a unit needs of each resource, for one step of the workgroups that it holds."""
        return self._cycles(self.together)

    @property
    def bound(self) -> str:
        return max(self.cycles, key=self.cycles.__getitem__)

    @functools.cached_property
    def microseconds(self) -> float:
        chip, (rounds, left) = self.chip, divmod(self.share, self.together)
        loop = rounds * self._step_cycles(self.cycles, self.together)
        loop += self._step_cycles(self._cycles(left), left) if left else 0
        # Each later workgroup waits for its first loads too, which its neighbours partly hide.
        refills = (self.share - self.together) / self.together**2
        unit_stores = self.stored_bytes / self.workgroups * self.share / chip.l2_bytes_per_cycle
        stores = max(unit_stores, self.stored_bytes / _memory_bytes_per_cycle(chip))
        waiting = chip.fit.launch_microseconds + refills * _CACHED_MICROSECONDS / chip.fit.pace
        return waiting + (self.steps * loop + stores) / _cycles_per_microsecond(chip)

    def _cycles(self, workgroups: int) -> dict[str, float]:
        chip, step = self.chip, self.step
        simd_waves = -(-workgroups * self.waves // SIMDS_PER_UNIT)
        vector_cycles = (self.wave_size or chip.wave_sizes[0]) / chip.simd_lanes
        memory_bytes = self.memory_bytes / (self.share * self.steps)
        l2_rate = min(chip.l2_bytes_per_cycle, chip.l2_share / self.fill)
        cycles = {
            "matrix unit": simd_waves * step.matrix_cycles,
            "vector unit": simd_waves * step.vector_instructions * vector_cycles,
            "issue": step.instructions * chip.wave_sizes[0] / chip.simd_lanes,
            "LDS": workgroups * step.lds_cycles,
            "L2": workgroups * step.lines * LINE_BYTES / l2_rate,
            "memory": workgroups * memory_bytes / _memory_bytes_per_cycle(chip),
        }
        load = cycles["memory"] / max(cycles.values())
        latency = (1 - load) * _CACHED_MICROSECONDS + load * _LOADED_MICROSECONDS
        waits = step.loaded_bytes / step.bytes_in_flight
        return cycles | {"latency": waits * latency * 1e3 * chip.clock_ghz}

    def _step_cycles(self, cycles: dict[str, float], workgroups: int) -> float:
        matrix, vector, *others = cycles.values()
        needs = [matrix, vector] if self.chip.has_separate_matrix_unit else [matrix + vector]
        overlapped = sum(need**_NORM for need in needs + others) ** (1 / _NORM)
        stalls = self.step.barriers * _BARRIER_CYCLES + self.step.exposed_cycles
        return float(overlapped + stalls / workgroups)


def pass_microseconds(chip: Chip, moved_bytes: float, wave_instructions: float = 0) -> float:
    """The time of a launch that moves so many bytes, with so many vector instructions."""
    memory = moved_bytes / _memory_bytes_per_cycle(chip)
    vector = wave_instructions * chip.wave_sizes[0] / chip.simd_lanes / SIMDS_PER_UNIT / chip.units
    cycles = float((memory**_NORM + vector**_NORM) ** (1 / _NORM))
    return chip.fit.launch_microseconds + cycles / _cycles_per_microsecond(chip)


def load_cycles(chip: Chip) -> float:
    """How long a wave waits for a load that a cache serves."""
    return _CACHED_MICROSECONDS * 1e3 * chip.clock_ghz


def lds_cycles(chip: Chip, wave_size: int, width: int) -> float:
    """The cycles that one wave takes to read or write `width` bytes a lane."""
    return wave_size * max(width / chip.lds_bytes_per_cycle, 1 / _LDS_LANES)


def residents(
    chip: Chip, waves: int, wave_size: int, registers: int, lds_bytes: int
) -> dict[str, int]:
    """How many workgroups a unit can hold, by each of its limits."""
    block = chip.simd_register_bytes // (4 * wave_size) // _REGISTER_BLOCKS
    limits = {
        "wave slots": chip.simd_waves * SIMDS_PER_UNIT // waves,
        "registers": _REGISTER_BLOCKS // math.ceil(registers / block) * SIMDS_PER_UNIT // waves,
    }
    return limits | ({"LDS": chip.unit_lds_bytes // lds_bytes} if lds_bytes else {})


def decoding(chip: Chip, format: Format) -> float:
    """The vector instructions that turn one element into bfloat16 or int8."""
    if format.is_plain_integer:
        return _WIDENING
    column = 2 if chip.widens_mx else int(chip.converts_mx)
    if format.is_scaled_integer:
        return _CENTRING[column * format.is_packed]
    scale = None if format.has_float_scale else format.scale  # That multiplies the sums instead.
    return _DECODING[format.element][column] + _SCALING[scale][column]


def feed_decoding(chip: Chip, feed: Feed) -> float:
    """The same, on an element's way to a matrix instruction."""
    if not feed.is_decoded:
        return 0
    if feed.element == F16:
        return _TO_FLOAT16[chip.converts_mx]
    is_quicker = feed.evens_first and feed.format.element == E2M1
    return decoding(chip, feed.stored) - _REORDERING * is_quicker


def roofline(problem: Matmul, chip: Chip, feeding: Feeding) -> tuple[str, float]:
    """What bounds any kernel with such instructions, and the microseconds that it allows."""
    cycles = products(problem) * feeding.cycles_per_product / (chip.units * SIMDS_PER_UNIT)
    moved = bytes_read(problem) + problem.outputs["out"].nbytes
    least = {
        "matrix instructions": cycles / (chip.clock_ghz * 1e3),
        "memory": moved / (chip.memory_tb_per_s * 1e6),
    }
    return max(least.items(), key=lambda item: item[1])


def products(problem: Matmul) -> int:
    return math.prod(problem.out_shape) * typical(problem)[1]


def typical(problem: Matmul) -> tuple[int, int]:
    """The M and K of one group. Half of them are longer than the mean, so this is too."""
    if isinstance(problem, RaggedMatmul):
        return min(problem.m, -(-5 * problem.m // (4 * problem.groups))), problem.k
    if isinstance(problem, RaggedContraction):
        return problem.m, -(-problem.k // problem.groups)
    return problem.m, problem.k


def bytes_read(problem: Matmul) -> float:
    """The inputs' size, with only as many matrices of a stack as rows or indices can name."""
    used = 1.0
    if isinstance(problem, RaggedMatmul):
        used = min(1, problem.m / problem.groups)
    elif isinstance(problem, IndexedMatmul):
        used = min(1, math.prod(problem.index_batch) / problem.groups)
    return sum(x.nbytes * (used if x.operand == "b" else 1) for x in problem.inputs.values())


def _cycles_per_microsecond(chip: Chip) -> float:
    return 1e3 * chip.clock_ghz * chip.fit.pace


def _memory_bytes_per_cycle(chip: Chip) -> float:
    return 1e6 * chip.memory_tb_per_s * chip.fit.memory / _cycles_per_microsecond(chip)
