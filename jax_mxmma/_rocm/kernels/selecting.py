"""Settles which of the three routes a product takes, and with which plan.

A configuration that the caller gives comes first, then one that `tune` has kept, then the estimate.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator

from jax_mxmma._core.problem import UnsupportedError
from jax_mxmma._core.products import Matmul
from jax_mxmma._gpu import tuned
from jax_mxmma._gpu.kernel import Kernel
from jax_mxmma._rocm.config import EXPANDED, KernelConfig
from jax_mxmma._rocm.hardware.chips import Chip, find_chip
from jax_mxmma._rocm.kernels import estimate
from jax_mxmma._rocm.kernels.expanded import candidates as route
from jax_mxmma._rocm.kernels.expanded.candidates import ExpandedPlan
from jax_mxmma._rocm.kernels.few_rows import candidates as gemv_choosing
from jax_mxmma._rocm.kernels.few_rows.plan import FewRowsPlan
from jax_mxmma._rocm.kernels.staged import choice as choosing
from jax_mxmma._rocm.kernels.staged import costs
from jax_mxmma._rocm.kernels.staged.plan import Plan
from jax_mxmma._rocm.toolchain.compiler import toolchain_version

Choice = Plan | FewRowsPlan | ExpandedPlan
TUNED = tuned.Tables(toolchain_version, KernelConfig.parse)

_DENSE_PLANS = 4  # The candidates for each way to expand beforehand.
_SOME_ROWS = 64
# Estimates count each weight once, so a kernel that reads them again has to gain this much.
_LEAST_GAIN = 1.1


def select(problem: Matmul, chip: str | Chip, config: KernelConfig | None = None) -> Choice:
    """Raises `UnsupportedError`, with the reason, if there is no kernel."""
    chip = find_chip(chip)
    if config and str(config):
        return by_estimate(problem, chip, config)
    if kept := TUNED.find(problem, chip):
        with contextlib.suppress(UnsupportedError):
            if _is_listed(choice := by_estimate(problem, chip, kept)):
                return choice
        tuned.ignore_entry(problem, chip)
    return by_estimate(problem, chip)


def _is_listed(choice: Choice) -> bool:
    """Other plans could spill, or change how sums are rounded."""
    plan = product_of(choice)
    listed = gemv_choosing.candidates if isinstance(plan, FewRowsPlan) else choosing.rank
    return plan in listed(plan.problem, plan.chip)


@functools.lru_cache(maxsize=256)
def by_estimate(problem: Matmul, chip: str | Chip, config: KernelConfig | None = None) -> Choice:
    """Up to 16 rows always take the one launch of the few-rows kernel, if there is one."""
    if gemv_choosing.is_wanted(problem, config):
        try:
            return gemv_choosing.make_plan(problem, chip, config)
        except UnsupportedError:
            if config:
                raise
    best = route.choose_route(problem, chip, config) or choosing.make_plan(problem, chip, config)
    has_two_launches = isinstance(best, ExpandedPlan) or best.split_k > 1
    if has_two_launches and not config and _has_some_rows(problem):
        with contextlib.suppress(UnsupportedError):
            few = gemv_choosing.make_plan(problem, chip)
            return few if _LEAST_GAIN * microseconds(few) < microseconds(best) else best
    return best


def _has_some_rows(problem: Matmul) -> bool:
    """Whether the few-rows kernel is worth a thought, though it reads weights for each 16 rows."""
    return costs.typical(problem)[0] <= _SOME_ROWS


def candidates(problem: Matmul, chip: Chip) -> dict[KernelConfig, Choice]:
    """Of every route: first what `by_estimate` gives, then from the least estimated time up."""
    others = sorted(_every_choice(problem, chip), key=microseconds)
    return {config_of(choice): choice for choice in (by_estimate(problem, chip), *others)}


def _every_choice(problem: Matmul, chip: Chip) -> Iterator[Choice]:
    yield from choosing.rank(problem, chip)
    if _has_some_rows(problem):
        with contextlib.suppress(UnsupportedError):
            yield from gemv_choosing.candidates(problem, chip)
    for each in route.candidates(problem, chip):
        for dense in itertools.islice(choosing.rank(each.dense.problem, chip), _DENSE_PLANS):
            with contextlib.suppress(UnsupportedError):
                config = choosing.config_of(dense)
                yield route.make_route(problem, chip, each.expansion.operands, config)


def generate(choice: Choice) -> Kernel:
    """The kernel that multiplies."""
    from jax_mxmma._rocm.kernels import expanded_gemm, gemm, gemv  # They need the `rocm` extra.

    if isinstance(choice, ExpandedPlan):
        return expanded_gemm.generate(choice)
    if isinstance(choice, FewRowsPlan):
        return gemv.build(choice)
    return gemm.generate(choice.problem, choice.chip, config_of(choice))


def route_of(choice: Choice) -> str:
    return {Plan: "staged", FewRowsPlan: "few rows", ExpandedPlan: "expanded"}[type(choice)]


def product_of(choice: Choice) -> Plan | FewRowsPlan:
    """The plan of the kernel that multiplies."""
    return choice.dense if isinstance(choice, ExpandedPlan) else choice


def config_of(choice: Choice) -> KernelConfig:
    if isinstance(choice, ExpandedPlan):
        (name,) = (x for x, operands in EXPANDED.items() if operands == choice.expansion.operands)
        return dataclasses.replace(choosing.config_of(choice.dense), expand=name)
    if isinstance(choice, FewRowsPlan):
        return gemv_choosing.config_of(choice)
    return choosing.config_of(choice)


def launch(choice: Choice) -> estimate.Launch:
    """Of the kernel that multiplies."""
    plan = product_of(choice)
    return gemv_choosing.launch(plan) if isinstance(plan, FewRowsPlan) else costs.launch(plan)


def microseconds(choice: Choice) -> float:
    """An estimate, with every launch."""
    if isinstance(choice, ExpandedPlan):
        return choice.microseconds
    return costs.microseconds(choice) if isinstance(choice, Plan) else launch(choice).microseconds
