"""Describes a kernel by what can be counted without a GPU."""

import math

from jax_mxmma._core.products import Matmul
from jax_mxmma._gpu.kernel import Kernel
from jax_mxmma._rocm.analysis import counting
from jax_mxmma._rocm.config import KernelConfig
from jax_mxmma._rocm.hardware.chips import KIB, SIMDS_PER_UNIT, Chip
from jax_mxmma._rocm.kernels import estimate, selecting
from jax_mxmma._rocm.kernels.expanded.candidates import ExpandedChoice
from jax_mxmma._rocm.kernels.feeding import Feeding
from jax_mxmma._rocm.toolchain import assembly
from jax_mxmma._rocm.toolchain.compiler import compile_kernel


def describe(problem: Matmul, chip: str | Chip, config: KernelConfig | None = None) -> str:
    choice = selecting.select(problem, chip, config)
    kernel, counted = choice.kernel(), counting.count(choice)
    text, plan = compile_kernel(kernel).assembly, choice.product
    parts = ", ".join(f"{lines:.4g} of {name}" for name, lines in counted.lines.items() if lines)
    lines = {
        "configuration": str(choice.config),
        "route": _route(choice),
        **resources(kernel, text, plan.chip),
        **_instruction_mix(counted),
        "cache lines": f"{sum(counted.lines.values()):.4g} from L2 for a tile of K: {parts}",
        "bank conflicts": f"{counted.bank_conflicts} cycles lost, in one simulated workgroup",
        **_estimate(counted),
        "roofline": _roofline(problem, plan.chip, plan.feeding),
    }
    return tabulate(lines)


def tabulate(lines: dict[str, str]) -> str:
    return "\n".join(f"{label:<16}{line}" for label, line in lines.items())


def resources(kernel: Kernel, text: str, chip: Chip) -> dict[str, str]:
    """The lines that every kind of kernel has, from its assembly."""
    used = assembly.resources(text)
    return {
        "launch": f"{math.prod(kernel.grid)} workgroups of {kernel.threads} threads, "
        f"for the {chip.units} units of {chip.name}",
        "registers": f"{used.vector_registers} vector ({used.accumulation_registers} of them "
        f"accumulation), {used.scalar_registers} scalar",
        "spills": f"{used.spills} registers, {used.scratch_bytes} bytes of scratch a lane",
        "LDS": f"{used.lds_bytes} of {chip.lds_bytes} bytes",
        "occupancy": _occupancy(kernel, counting.residents(kernel, chip, used)),
    }


def _route(choice: selecting.Choice) -> str:
    text = choice.route
    if isinstance(choice, ExpandedChoice):
        panels = f", for each of {choice.panels} panels" * (choice.panels > 1)
        time = f"an estimated {choice.expansion_microseconds:.4g} us"
        text += f", by a launch of {time} before this kernel{panels}"
    if (parts := choice.product.split_k) > 1:
        text += f"; XLA then adds the {parts} parts of K"
    return text


def _occupancy(kernel: Kernel, limits: dict[str, int]) -> str:
    workgroups, waves = min(limits.values()), kernel.threads // kernel.wave_size
    causes = " and ".join(name for name, limit in limits.items() if limit == workgroups)
    return (
        f"workgroups a unit: {workgroups}, waves a SIMD: {workgroups * waves / SIMDS_PER_UNIT:g}, "
        f"limited by {causes}"
    )


def _instruction_mix(counted: counting.Count) -> dict[str, str]:
    loop, mix = counted.is_loop, assembly.mix(counted.body)
    counts = ", ".join(f"{mix[kind]} {kind}" for kind in assembly.KINDS if mix[kind])
    ratio = (mix.total() - mix["matrix"]) / mix["matrix"]
    lines = {
        "main loop": counts if loop else f"none for so short a K; the whole kernel has {counts}",
        "": f"{ratio:.2f} other instructions for each matrix instruction",
    }
    if loop:
        overlap = assembly.least_overlap(counted.body)
        lines["prefetch"] = f"at least {overlap} matrix instructions between a load and its wait"
    return lines


def _estimate(counted: counting.Count) -> dict[str, str]:
    launch = counted.launch
    cycles = ", ".join(f"{count:.0f} {name}" for name, count in launch.cycles.items())
    in_flight = launch.together * launch.step.bytes_in_flight / KIB
    return {
        "in flight": f"{in_flight:.1f} KiB on a unit, from {launch.together} of the workgroups",
        "cycles a trip": f"an estimate: {cycles}",
        "estimate": f"not a measurement: {counted.microseconds:.4g} us in all, bound by "
        f"{launch.bound}; the grid fills {launch.fill:.0%} of the units",
    }


def _roofline(problem: Matmul, chip: Chip, feeding: Feeding) -> str:
    cause, least = estimate.roofline(problem, chip, feeding)
    return (
        f"an estimate from peak rates, not a measurement: at least {least:.4g} us, "
        f"at most {2e-6 * estimate.products(problem) / least:.5g} TFLOP/s, bound by {cause}"
    )
