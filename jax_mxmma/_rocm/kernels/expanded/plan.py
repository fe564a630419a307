"""The sizes of a launch that expands whole operands to bfloat16, and of the product after it."""

import dataclasses
import math

from jax_mxmma._core.formats import BF16, E8M0, PLAIN_FORMATS, U32, Format
from jax_mxmma._core.problem import Buffer
from jax_mxmma._core.products import Matmul
from jax_mxmma._rocm.hardware.chips import SIMDS_PER_UNIT, SPAN_LIMIT, Chip
from jax_mxmma._rocm.kernels.staged.plan import Plan

WIDEST_STORE = 8  # In elements.


@dataclasses.dataclass(frozen=True)
class Expansion:
    """Operand `x` becomes `x_wide`, with its E8M0 or E4M3 scales folded in.

    A block whose E8M0 scale is too extreme for that becomes zeros, and marks its row in `x_marks`.

    Attributes:
      operands: "a", "b" or "ab".
    """

    problem: Matmul
    chip: Chip
    operands: str

    def format(self, operand: str) -> Format:
        return self.problem.a if operand == "a" else self.problem.b

    def rows(self, operand: str) -> int:
        """How many rows an operand has, in all its matrices together."""
        return math.prod(self.problem.inputs[operand].shape[:-1])

    def workgroups(self, operand: str) -> int:
        """Each wave has one row."""
        return -(-self.rows(operand) // SIMDS_PER_UNIT)

    @property
    def threads(self) -> int:
        return SIMDS_PER_UNIT * self.chip.wave_sizes[0]

    @property
    def marked(self) -> list[str]:
        return [name for name in self.operands if self.format(name).scale == E8M0]

    @property
    def dense(self) -> Matmul:
        """The product that is left."""
        a, b = (_wide(self.format(x)) if x in self.operands else self.format(x) for x in "ab")
        return dataclasses.replace(self.problem, a=a, b=b)

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        kept = self.dense.inputs
        return tuple(x for name, x in self.problem.inputs.items() if kept.get(name) != x)

    @property
    def outputs(self) -> tuple[Buffer, ...]:
        buffers = []
        for name in self.operands:
            wide = self.dense.inputs[name]
            buffers.append(dataclasses.replace(wide, name=f"{name}_wide"))
            if name in self.marked:
                shape = (*wide.shape[:-1], 1)
                buffers.append(Buffer(f"{name}_marks", shape, U32.dtype, wide.labels, name))
        return tuple(buffers)


@dataclasses.dataclass(frozen=True)
class ExpandedPlan:
    """Two launches for each panel of `problem`.

    Attributes:
      expansion: the launch that expands one panel.
      banded: how a workgroup of `product` multiplies the stored operands, if rows can be marked.
    """

    problem: Matmul
    expansion: Expansion
    product: Plan
    banded: Plan | None

    @property
    def panel(self) -> Matmul:
        return self.expansion.problem

    @property
    def panels(self) -> int:
        return -(-self.problem.m // self.panel.m) * -(-self.problem.n // self.panel.n)

    @property
    def is_in_place(self) -> bool:
        """Whether each panel's product writes straight into the whole result."""
        # No store may straddle a panel's edge, and an instruction's rows must span under 2 GiB.
        is_even = self.panel.n % math.gcd(WIDEST_STORE, self.problem.n) == 0
        span = self.product.feeding.instruction.result.rows * self.problem.outputs["out"].row_bytes
        return self.panels > 1 and self.product.split_k == 1 and is_even and span < SPAN_LIMIT


def _wide(format: Format) -> Format:
    if format.has_float_scale:  # bfloat16 has too few bits for these, so they stay as they are.
        return dataclasses.replace(format, name=f"bf16_1x{format.block}", element=BF16)
    return PLAIN_FORMATS[BF16.dtype.name]
