"""How a problem's operands reach an instruction: as they are stored, or decoded in registers.

The problem's `b` is the instruction's `a`. Only that one can be sparse, and it leaves each lane
with consecutive elements of a result row, which makes for wide stores.
"""

import dataclasses
import math

from jax_mxmma._core.formats import BF16, E4M3, E8M0, F32, I8, PLAIN_FORMATS, Element, Format
from jax_mxmma._core.problem import UnsupportedError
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


@dataclasses.dataclass(frozen=True)
class Feed:
    """One operand, from its stored format to the type that the instruction is given.

    Float32 scales multiply the instruction's sums instead, so `format` leaves them out.
    """

    format: Format
    element: Element
    input: Input
    is_decoded: bool

    @property
    def layout(self) -> Layout:
        return self.input.layouts[self.element]

    @property
    def terms(self) -> int:
        return TERMS.get(self.format.element, 1) if self.is_decoded else 1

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
    # How much of K is summed before float32 scales are applied. Zero if there are none.
    float_block: int = 0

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

    @property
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

    @property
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
    def smallest_tile_k(self) -> int:
        """A row of a tile is whole reads, whole 16-byte loads of data and whole words of scales."""
        sizes = [self.instruction.shape[2] * self.merged_steps, self.float_block]
        for feed in (self.a, self.b):
            bits = feed.format.element.bits * feed.layout.columns // self.instruction.shape[2]
            sizes += [128 // math.gcd(bits, 128), 4 * feed.format.block]
        return max(32, *sizes)


def rank_feedings(problem: Matmul, chip: Chip, config: KernelConfig) -> list[Feeding]:
    """The feedings that `config` allows, best first."""
    wave_size = config.wave_size or chip.wave_sizes[0]
    if wave_size not in chip.wave_sizes:
        raise UnsupportedError(f"wave_size is {wave_size}, which {chip.name} does not have")
    rows = [row for row in INSTRUCTIONS[chip.family] if row.wave_size == wave_size]
    feedings = [feeding for row in rows if (feeding := _find_feeding(row, problem))]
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


def _find_feeding(instruction: Instruction, problem: Matmul) -> Feeding | None:
    if instruction.is_sparse != problem.sparse:
        return None
    float_block = max(x.block if x.has_float_scale else 0 for x in (problem.a, problem.b))
    if float_block and instruction.accumulator != F32:
        return None
    a = _feed(instruction, instruction.b, problem.a)
    b = _feed(instruction, instruction.a, problem.b)
    return Feeding(instruction, a, b, float_block) if a and b else None


def _feed(instruction: Instruction, input: Input, format: Format) -> Feed | None:
    if format.has_float_scale:
        format = PLAIN_FORMATS[format.element.dtype.name]
    if instruction.scale:
        # A plain operand gets scales of one.
        same_scales = (format.scale or E8M0) == instruction.scale
    else:
        same_scales = format.scale is None
    element = FNUZ if format.element == E4M3 and FNUZ in input.layouts else format.element
    if same_scales and element in input.layouts:
        return Feed(format, element, input, is_decoded=False)
    target = I8 if format.element.is_integer and not format.scale else BF16
    return Feed(format, target, input, is_decoded=True) if target in input.layouts else None
