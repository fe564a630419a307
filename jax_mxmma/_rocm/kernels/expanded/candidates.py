"""Decides whether a product expands its operands once, beforehand, and in which panels."""

import contextlib
import dataclasses
import functools
import math

from jax_mxmma._core.formats import Format
from jax_mxmma._core.problem import UnsupportedError, round_up
from jax_mxmma._core.products import Matmul
from jax_mxmma._gpu.kernel import Kernel
from jax_mxmma._rocm.config import EXPANDED, KernelConfig
from jax_mxmma._rocm.hardware.chips import Chip, find_chip
from jax_mxmma._rocm.kernels import estimate
from jax_mxmma._rocm.kernels.expanded.plan import WIDEST_STORE, ExpandedPlan, Expansion
from jax_mxmma._rocm.kernels.feeding import rank_feedings
from jax_mxmma._rocm.kernels.few_rows.plan import EDGE
from jax_mxmma._rocm.kernels.staged import candidates as staged
from jax_mxmma._rocm.kernels.staged.candidates import StagedChoice
from jax_mxmma._rocm.kernels.staged.plan import Plan

WORKSPACE_BYTES = 512 << 20
_ADDRESSING = 2  # Vector instructions for an element, besides those that expand it.
_LARGEST_TILE = 256
# A workspace is not worth a smaller gain, which the estimate could not tell from none.
_LEAST_GAIN = 1.1


@dataclasses.dataclass(frozen=True)
class ExpandedChoice(ExpandedPlan):
    product: StagedChoice
    route = "expanded"

    @property
    def config(self) -> KernelConfig:
        (name,) = (x for x, operands in EXPANDED.items() if operands == self.expansion.operands)
        return dataclasses.replace(self.product.config, expand=name)

    @property
    def expansion_microseconds(self) -> float:
        """The estimated time to expand the operands of one panel."""
        expansion, chip = self.expansion, self.expansion.chip
        moved = sum(x.nbytes for x in (*expansion.inputs, *expansion.outputs))
        column = sum(
            expansion.rows(x) * (estimate.decoding(chip, expansion.format(x)) + _ADDRESSING)
            for x in expansion.operands
        )
        return estimate.pass_microseconds(chip, moved, column * self.panel.k / chip.wave_sizes[0])

    @functools.cached_property
    def microseconds(self) -> float:
        """The estimated time of every launch together."""
        total = self.panels * (self.expansion_microseconds + self.product.microseconds)
        if self.panels == 1:
            return total
        # XLA counts the panels, and may copy their parts out of the whole or into it.
        parts = self.panel.inputs if self.is_in_place else self.panel.buffers
        copied = [2 * x.nbytes for name, x in parts.items() if x != self.problem.buffers[name]]
        passes = [estimate.pass_microseconds(self.product.chip, size) for size in (0, 0, *copied)]
        return total + self.panels * sum(passes)

    def kernel(self) -> Kernel:
        from jax_mxmma._rocm.kernels.expanded.kernel import generate  # It needs the `rocm` extra.

        return generate(self)


def make_plan(
    problem: Matmul, chip: str | Chip, config: KernelConfig | None = None
) -> ExpandedChoice | None:
    """The best plan, or None if one kernel is to read the operands as they are stored."""
    chip, config = find_chip(chip), config or KernelConfig()
    if config != KernelConfig():
        operands = EXPANDED[config.expand or "neither"]
        return _expanding(problem, chip, operands, config) if operands else None
    limit = staged.make_plan(problem, chip).microseconds / _LEAST_GAIN
    best = min(list_plans(problem, chip, limit), key=lambda x: x.microseconds, default=None)
    return best if best and best.microseconds < limit else None


def list_plans(problem: Matmul, chip: Chip, limit: float = math.inf) -> list[ExpandedChoice]:
    """A plan for each set of operands, unless it is sure to take over `limit` microseconds."""
    if estimate.typical(problem)[0] <= EDGE:  # So few rows keep to one launch.
        return []
    found, feeding = [], staged.make_plan(problem, chip).feeding
    product = chip.fit.launch_microseconds + estimate.roofline(problem, chip, feeding)[1]
    for operands in filter(None, EXPANDED.values()):
        rows = sum(math.prod(problem.inputs[name].shape[:-1]) for name in operands)
        if product + estimate.pass_microseconds(chip, 2 * rows * problem.k) < limit:
            with contextlib.suppress(UnsupportedError):
                found.append(_expanding(problem, chip, operands, KernelConfig()))
    return found


def _expanding(problem: Matmul, chip: Chip, operands: str, config: KernelConfig) -> ExpandedChoice:
    """Raises `UnsupportedError`, with the reason, if there is no such plan."""
    if problem.sparse:
        raise UnsupportedError("expand is for dense products only")
    feeds = staged.make_plan(problem, chip).feeds
    for name in operands:
        if not (feeds[name].is_decoded and _is_narrow_float(feeds[name].format)):
            raise UnsupportedError(
                f"expand names {name}, but {chip.name} does not expand it to one bfloat16 term "
                f"when it multiplies {problem.a} by {problem.b}"
            )
    expansion = _in_panels(Expansion(problem, chip, operands))
    product = staged.make_plan(expansion.dense, chip, dataclasses.replace(config, expand=None))
    return with_product(problem, expansion, product)


def with_product(problem: Matmul, expansion: Expansion, product: StagedChoice) -> ExpandedChoice:
    banded = _banded_plan(expansion.problem, product) if expansion.marked else None
    return ExpandedChoice(problem, expansion, product, banded)


def _is_narrow_float(format: Format) -> bool:
    return format.element.bits <= 8 and not format.is_plain_integer


def _in_panels(whole: Expansion) -> Expansion:
    """An operand gets half the workspace, and whatever the other leaves of its own half."""
    sizes = {"a": whole.problem.m, "b": whole.problem.n}
    needs = {x: sum(y.nbytes for y in whole.outputs if y.operand == x) for x in sizes}
    for name in whole.operands:
        room = max(WORKSPACE_BYTES // 2, WORKSPACE_BYTES - (sum(needs.values()) - needs[name]))
        if needs[name] <= room:
            continue
        if not (most := room * sizes[name] // needs[name]):
            raise UnsupportedError(
                f"one row of each matrix of {name} takes {needs[name] // sizes[name]} bytes in "
                f"bfloat16, and the workspace has {room} for it"
            )
        unit = next(size for size in (_LARGEST_TILE, WIDEST_STORE, 1) if size <= most)
        count = -(-sizes[name] // (most - most % unit))
        sizes[name] = round_up(-(-sizes[name] // count), unit)
    panel = dataclasses.replace(whole.problem, m=sizes["a"], n=sizes["b"])
    return dataclasses.replace(whole, problem=panel)


def _banded_plan(problem: Matmul, dense: Plan) -> Plan:
    """The plan for marked rows. It has the waves and split of K of `dense`, and little LDS."""
    feeding = rank_feedings(problem, dense.chip, KernelConfig(wave_size=dense.wave_size))[0]
    config = KernelConfig(
        wave_size=dense.wave_size,
        tile_m=16 * dense.waves_m,
        tile_n=16 * dense.waves_n,
        tile_k=feeding.smallest_tile_k * dense.waves_k,
        waves_m=dense.waves_m,
        waves_n=dense.waves_n,
        waves_k=dense.waves_k,
        stages=1 + dense.chip.loads_to_lds,
        split_k=dense.split_k,
    )
    plan = staged.make_plan(problem, dense.chip, config)
    if plan.split_k != dense.split_k:
        raise UnsupportedError(
            f"split_k is {dense.split_k}; with expand, this product takes at most {plan.split_k}"
        )
    return plan
