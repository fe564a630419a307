"""Settles which of the three routes a product takes, and with which plan.

A configuration that the caller gives comes first, then one that `tune` has kept, then the estimate.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator

from jax_mxmma._core.problem import UnsupportedError
from jax_mxmma._core.products import Matmul
from jax_mxmma._gpu import tuned
from jax_mxmma._rocm.config import KernelConfig
from jax_mxmma._rocm.hardware.chips import Chip, find_chip
from jax_mxmma._rocm.kernels import estimate
from jax_mxmma._rocm.kernels.expanded import candidates as expanded
from jax_mxmma._rocm.kernels.few_rows import candidates as few_rows
from jax_mxmma._rocm.kernels.few_rows.plan import EDGE
from jax_mxmma._rocm.kernels.staged import candidates as staged
from jax_mxmma._rocm.toolchain import assembly
from jax_mxmma._rocm.toolchain.compiler import compile_kernel, toolchain_version

# A plan with its `route`, the `config` that names it, its estimated `microseconds` with every
# launch, and the `kernel()` that multiplies. Generators import only the plan that it extends.
Choice = staged.StagedChoice | few_rows.FewRowsChoice | expanded.ExpandedChoice
TUNED = tuned.Tables(toolchain_version, KernelConfig.parse)

_DENSE_PLANS = 4  # The candidates for each way to expand beforehand.
_SOME_ROWS = 64
# Estimates count each weight once, so a kernel that reads them again has to gain this much.
_LEAST_GAIN = 1.1
_SMALL_PRODUCT = 1 << 26  # With fewer multiplications, the launch takes nearly all the time.
_RELIEF, _MOST_COMPILED = 0.95, 8


def select(problem: Matmul, chip: str | Chip, config: KernelConfig | None = None) -> Choice:
    """Raises `UnsupportedError`, with the reason, if there is no kernel."""
    chip = find_chip(chip)
    if problem.a_source:
        if not isinstance(choice := select(problem.rounded, chip, config), few_rows.FewRowsChoice):
            raise UnsupportedError("only the few-rows kernel rounds its rows")
        return few_rows.with_rounding(choice, problem.a_source)
    if config and str(config):
        return by_estimate(problem, chip, config)
    if kept := TUNED.find(problem, chip):
        with contextlib.suppress(UnsupportedError):
            if _is_listed(choice := by_estimate(problem, chip, kept)):
                return choice
        tuned.ignore_entry(problem, chip)
    return by_default(problem, chip)


@functools.lru_cache(maxsize=256)
def by_default(problem: Matmul, chip: str | Chip) -> Choice:
    """The plan with the least estimate, or if that spills the next that does not."""
    first = by_estimate(problem, chip)
    if estimate.products(problem) < _SMALL_PRODUCT or not _spills(first):
        return first
    spilled = [first]
    for choice in _ranked(problem, find_chip(chip)):
        if len(spilled) < _MOST_COMPILED and all(_is_lighter(choice, x) for x in spilled):
            if not _spills(choice):
                return choice
            spilled.append(choice)
    return first


def _spills(choice: Choice) -> bool:
    """Only LLVM can tell. The kernel is cached, so it is still compiled only once.

    A spill to accumulation registers is not reported, but the loop then waits for a load at once.
    """
    if isinstance(plan := choice.product, few_rows.FewRowsChoice):  # It has registers to spare.
        return False
    try:
        used = assembly.resources(text := compile_kernel(choice.kernel()).assembly)
    except UnsupportedError:  # The simulator does without a linker.
        return False
    if used.spills or used.scratch_bytes:
        return True
    may_stall = used.accumulation_registers and plan.launch.steps > max(2, plan.trip_turns)
    loop = assembly.main_loop(text) if may_stall else []
    return bool(loop) and assembly.least_overlap(loop) == 0


def _is_lighter(choice: Choice, spilled: Choice) -> bool:
    """Whether it should need fewer registers: vector ones, or the scalar ones of a stage."""
    new, old = choice.product, spilled.product
    if isinstance(new, staged.StagedChoice) and isinstance(old, staged.StagedChoice):
        return new.pressure < _RELIEF * old.pressure or new.stages < old.stages
    return True


def _is_listed(choice: Choice) -> bool:
    """Whether `tune` could have timed that plan. Others could spill, or round sums differently."""
    plan = choice.product
    route = few_rows if isinstance(plan, few_rows.FewRowsChoice) else staged
    return plan in route.list_plans(plan.problem, plan.chip)


@functools.lru_cache(maxsize=256)
def by_estimate(problem: Matmul, chip: str | Chip, config: KernelConfig | None = None) -> Choice:
    """Up to 16 rows always take the one launch of the few-rows kernel, if there is one."""
    if config and config.has_few_rows:
        return few_rows.make_plan(problem, chip, config)
    if not (config and str(config)) and estimate.typical(problem)[0] <= EDGE:
        with contextlib.suppress(UnsupportedError):
            return few_rows.make_plan(problem, chip)
    best = expanded.make_plan(problem, chip, config) or staged.make_plan(problem, chip, config)
    if not config and _has_some_rows(problem):
        with contextlib.suppress(UnsupportedError):
            few = few_rows.make_plan(problem, chip)
            return few if _LEAST_GAIN * few.microseconds < best.microseconds else best
    return best


def _has_some_rows(problem: Matmul) -> bool:
    """Whether the few-rows kernel is worth a thought, though it reads weights for each 16 rows."""
    return estimate.typical(problem)[0] <= _SOME_ROWS


def candidates(problem: Matmul, chip: Chip) -> dict[KernelConfig, Choice]:
    """The plans of every route: first the default, then by estimated time."""
    return {x.config: x for x in (by_default(problem, chip), *_ranked(problem, chip))}


def _ranked(problem: Matmul, chip: Chip) -> list[Choice]:
    return sorted(_every_choice(problem, chip), key=lambda x: x.microseconds)


def _every_choice(problem: Matmul, chip: Chip) -> Iterator[Choice]:
    yield from staged.list_plans(problem, chip)
    if _has_some_rows(problem):
        with contextlib.suppress(UnsupportedError):
            yield from few_rows.list_plans(problem, chip)
    for each in expanded.list_plans(problem, chip):
        for dense in itertools.islice(staged.list_plans(each.product.problem, chip), _DENSE_PLANS):
            with contextlib.suppress(UnsupportedError):
                yield expanded.with_product(problem, each.expansion, dense)
