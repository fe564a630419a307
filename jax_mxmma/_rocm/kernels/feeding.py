"""How a problem's operands reach an instruction: as they are stored, or decoded in registers.

The problem's `b` is the instruction's `a`. Only that one can be sparse, and it leaves each lane
with consecutive elements of a result row, which makes for wide stores.
"""

import dataclasses
import functools
import math

from jax_mxmma._core.formats import (
    BF16,
    E2M1,
    E4M3,
    E8M0,
    F16,
    F32,
    I8,
    I32,
    PLAIN_FORMATS,
    WHOLE,
    Element,
    Format,
    Part,
)
from jax_mxmma._core.grouped import RaggedContraction
from jax_mxmma._core.problem import K_MULTIPLE, LeftToXlaError, UnsupportedError
from jax_mxmma._core.products import Matmul
from jax_mxmma._rocm.config import KernelConfig
from jax_mxmma._rocm.hardware.chips import Chip
from jax_mxmma._rocm.hardware.instructions import (
    FNUZ,
    INSTRUCTIONS,
    MX_BLOCK,
    TERMS,
    Input,
    Instruction,
)
from jax_mxmma._rocm.hardware.layout import Layout

READ_BYTES = 16
_ROW_GROUP = 64  # Where a whole row has one zero, the loop treats so much of it as a block.
# Loops work so many powers of two too high where a value could underflow unseen. An overflow shows.
_TERM_LIFT, _SCALE_LIFT = 16, 32
# A sum of 8192 terms is rounded at most 1536 times, each by 2**-24, so it stays within 1e-4.
_MOST_ROUNDINGS = 1536 / 8192


@dataclasses.dataclass(frozen=True)
class Feed:
    """One operand, from its stored format to the type that the instruction is given.

    Float scales multiply the instruction's sums instead, so `format` leaves them out of `stored`.
    """

    stored: Format
    format: Format
    element: Element
    input: Input
    is_decoded: bool
    evens_first: bool = False  # Whether decoding reorders each eight elements, as the other's does.

    @property
    def layout(self) -> Layout:
        return self.input.layouts[self.element]

    @property
    def terms(self) -> int:
        return TERMS.get(self.format.element, 1) if self.is_decoded and not self.stored.zero else 1

    @property
    def lift(self) -> int:
        """The power of two that keeps the last term of a small float32 within bfloat16's range."""
        return _TERM_LIFT if self.is_decoded and self.format.element == F32 else 0

    @property
    def factors(self) -> dict[str, tuple[Part, ...]]:
        """What the loop needs in float32 for each block, and the stored parts that give each."""
        format, parts = self.stored, self.stored.parts[1:]
        if not format.has_float_scale:
            return {}
        if format.has_offset:
            return {"scale": parts[:1], "zero_point": parts, "offset": parts}
        return {part.name: (part,) for part in parts[format.has_row_scale :]}

    @property
    def group(self) -> int:
        """How much of K shares its factors."""
        return self.stored.block or _ROW_GROUP

    @property
    def has_integer_groups(self) -> bool:
        return self.stored.element.is_integer and "scale" in self.factors

    @property
    def steps_per_read(self) -> int:
        """How many instructions use up a lane's 16 bytes, or its 32 scaled elements."""
        count = MX_BLOCK if self.format.scale else 8 * READ_BYTES // self.format.element.bits
        return max(1, count // self.layout.count)

    @property
    def is_banded(self) -> bool:
        """Whether some scales are too extreme to fold into the decoded elements."""
        return self.is_decoded and self.format.scale == E8M0


@dataclasses.dataclass(frozen=True)
class Feeding:
    instruction: Instruction
    a: Feed  # The problem's `a`.
    b: Feed

    @functools.cached_property
    def float_block(self) -> int:
        """How much of K is summed from zero, and then scaled and added. Zero if all of it."""
        scaled = max(x.group if "scale" in x.factors else 0 for x in (self.a, self.b))
        depth = self.instruction.shape[2]
        is_long = self.a.terms * self.b.terms / depth > _MOST_ROUNDINGS
        return scaled or max(K_MULTIPLE, depth) * (is_long and self.instruction.accumulator == F32)

    @property
    def scale_lift(self) -> int:
        """The power of two that keeps a float scale's partner, or their product, from underflow."""
        is_paired = all("scale" in x.factors for x in (self.a, self.b))
        meets_mx = self.float_block and any(x.format.scale for x in (self.a, self.b))
        return _SCALE_LIFT if is_paired or (meets_mx and self.instruction.scale) else 0

    @property
    def lift(self) -> int:
        """The loop's sums are the true ones times 2 to this power."""
        return self.a.lift + self.b.lift + self.scale_lift

    @property
    def block_steps(self) -> int:
        return self.float_block // self.instruction.shape[2]

    @property
    def is_halved(self) -> bool:
        """Whether both operands become FNUZ on their way to LDS, at half their values."""
        return self.a.element == FNUZ

    @property
    def decodings(self) -> int:
        return self.a.is_decoded + self.b.is_decoded

    @functools.cached_property
    def cycles_per_product(self) -> float:
        """What one SIMD spends in matrix instructions for each `a[m, k] * b[n, k]`."""
        instruction = self.instruction
        is_slow = any(feed.element.bits in instruction.slow_bits for feed in (self.a, self.b))
        cycles = instruction.cycles * (2 if is_slow else 1) * self.a.terms * self.b.terms
        return cycles / math.prod(instruction.shape)

    @property
    def merit(self) -> tuple[int, float, int]:
        """Less is better. Unscaled instructions win a tie, as they read no scales."""
        return self.decodings, self.cycles_per_product, self.instruction.block

    @functools.cached_property
    def merged_steps(self) -> int:
        """How many instructions along K have to take turns in memory for every read to be wide.

        That renumbers k, which is harmless if each lane has the same single run of both operands.
        """
        feeds = (self.a, self.b)
        single_runs = all(feed.layout.run == feed.layout.count for feed in feeds)
        if not single_runs or self.a.layout.turns != self.b.layout.turns:
            return 1
        return max(feed.steps_per_read for feed in feeds)

    @property
    def merged_in_block(self) -> int:
        """As many of those as stay under one float scale."""
        return min(self.merged_steps, self.block_steps or self.merged_steps)

    @functools.cached_property
    def smallest_tile_k(self) -> int:
        """A row of a tile is whole reads, whole 16-byte loads of data and whole words of scales."""
        sizes = [self.instruction.shape[2] * self.merged_in_block]
        for feed in (self.a, self.b):
            bits = feed.format.element.bits * feed.layout.columns // self.instruction.shape[2]
            sizes += [128 // math.gcd(bits, 128), 4 * feed.format.block]
            sizes += [feed.group] * bool(feed.factors)
        return max(32, *sizes)


def rank_feedings(problem: Matmul, chip: Chip, config: KernelConfig) -> list[Feeding]:
    """The feedings that `config` allows, best first."""
    _check_integers(problem)
    wave_size = config.wave_size or chip.wave_sizes[0]
    if wave_size not in chip.wave_sizes:
        raise UnsupportedError(f"wave_size is {wave_size}; {chip.name} has {chip.wave_sizes[0]}")
    rows = [row for row in INSTRUCTIONS[chip.family] if row.wave_size == wave_size]
    feedings = [feeding for row in rows if (feeding := _find_feeding(row, problem, chip))]
    product = f"{problem.a.name} by {'sparse ' * problem.sparse}{problem.b.name} on {chip.name}"
    if config.instruction:
        chosen = [x for x in feedings if x.instruction.mnemonic == config.instruction]
    else:
        chosen = [x for x in feedings if x.instruction.accumulator.bits == 32]
    if not chosen:
        known = ", ".join(feeding.instruction.mnemonic for feeding in feedings) or "none"
        culprit = config.instruction or "the instruction table"
        raise UnsupportedError(f"{culprit} cannot multiply {product}; those that can: {known}")
    return sorted(chosen, key=lambda feeding: feeding.merit)


def _find_feeding(instruction: Instruction, problem: Matmul, chip: Chip) -> Feeding | None:
    if instruction.is_sparse != problem.sparse:
        return None
    accumulator = instruction.accumulator
    if (accumulator == I32) != _has_integer_sums(problem):
        return None
    if accumulator.bits < 32 and (problem.a.has_float_scale or problem.b.has_float_scale):
        return None
    target = I8 if accumulator == I32 else BF16
    fit_halves = all((x.element, x.scale) == (E2M1, E4M3) for x in (problem.a, problem.b))
    if fit_halves and accumulator == F32 and F16 in instruction.a.layouts:
        target = F16  # One instruction scales two of those.
    a = _feed(instruction, instruction.b, problem.a, target)
    b = _feed(instruction, instruction.a, problem.b, target)
    if not (a and b):
        return None
    # FP4 is looked up quicker in the order of its nibbles, which any other decoder can follow.
    looks_up = E2M1 in (problem.a.element, problem.b.element) and target == BF16
    has_decoders = all(x.is_decoded and x.format.scale for x in (a, b))
    if looks_up and has_decoders and not (chip.converts_mx or chip.widens_mx):
        a, b = (dataclasses.replace(x, evens_first=True) for x in (a, b))
    return Feeding(instruction, a, b)


def _has_integer_sums(problem: Matmul) -> bool:
    """Whether the operands are plain integers, or signed rows whose sums cannot leave int32."""
    formats = problem.a, problem.b
    if not all(x.element.is_integer and x.block == WHOLE and not x.zero for x in formats):
        return problem.out == I32
    return problem.k * math.prod(x.element.smallest for x in formats) <= I32.largest


def _check_integers(problem: Matmul) -> None:
    """Raises for the uses of integers with float scales that no loop has."""
    a, b, epilogue = problem.a, problem.b, problem.epilogue
    in_a, in_b = a.is_scaled_integer, b.is_scaled_integer
    if in_a and (a.zero or a.block != WHOLE):
        raise LeftToXlaError(f"the AMD kernels take {a.family} only as b")
    if in_b and not b.has_row_scale and a.scale and a.block != WHOLE:
        raise LeftToXlaError(f"the AMD kernels take {b} only beside an a that has no blocks")
    if (in_a or in_b) and isinstance(problem, RaggedContraction):
        raise LeftToXlaError("the AMD kernels take no integer formats in a ragged contraction")
    if (in_a and epilogue.row_scales) or (in_b and epilogue.column_scales):
        raise UnsupportedError(f"a is {a} and b is {b}, but an integer format has no global scale")


def _feed(instruction: Instruction, input: Input, stored: Format, target: Element) -> Feed | None:
    """`target` is the type that it is decoded to, if the instruction cannot take it as it is."""
    format = PLAIN_FORMATS[stored.element.dtype.name] if stored.has_float_scale else stored
    if instruction.scale:
        # A plain operand gets scales of one.
        same_scales = (format.scale or E8M0) == instruction.scale
    else:
        same_scales = format.scale is None
    element = FNUZ if format.element == E4M3 and FNUZ in input.layouts else format.element
    if same_scales and element in input.layouts:
        return Feed(stored, format, element, input, is_decoded=False)
    return Feed(stored, format, target, input, is_decoded=True) if target in input.layouts else None
