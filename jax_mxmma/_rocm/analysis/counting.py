"""Counts what a trip round a compiled kernel's loop needs, in the terms of the estimate."""

import dataclasses
import math

from jax_mxmma._gpu.kernel import Kernel
from jax_mxmma._rocm.analysis import traffic
from jax_mxmma._rocm.hardware.chips import Chip
from jax_mxmma._rocm.kernels import estimate
from jax_mxmma._rocm.kernels.expanded.candidates import ExpandedChoice
from jax_mxmma._rocm.kernels.selecting import Choice
from jax_mxmma._rocm.toolchain import assembly
from jax_mxmma._rocm.toolchain.compiler import compile_kernel


@dataclasses.dataclass(frozen=True)
class Count:
    """The figures of the kernel that multiplies.

    Attributes:
      body: the main loop, or the whole kernel if that has none.
      launch: each of its steps is a run through `body`.
      tiles: of K, in such a step.
      lines: from L2 for a tile of K, for each buffer.
      microseconds: the estimate, with the product's other launches.
    """

    body: list[assembly.Line]
    is_loop: bool
    launch: estimate.Launch
    tiles: float
    lines: dict[str, float]
    bank_conflicts: int
    microseconds: float


def count(choice: Choice) -> Count:
    kernel, planned = choice.kernel(), choice.product.launch
    chip, feeding = planned.chip, choice.product.feeding
    text = compile_kernel(kernel).assembly
    rows = estimate.typical(choice.problem)[0]
    resident = min(residents(kernel, chip, assembly.resources(text)).values())
    traced = traffic.count(kernel, max(1, min(resident, planned.share)), rows)

    cycles = feeding.cycles_per_product * math.prod(feeding.instruction.shape)
    cycles /= feeding.a.terms * feeding.b.terms
    per_tile = planned.step.matrix_cycles / cycles
    # If K is short, the only loops are those for extreme scales, which hardly ever run.
    straight = assembly.outside_loops(text)
    is_loop = assembly.mix(straight)["matrix"] < round(planned.steps * per_tile)
    body = (is_loop and assembly.main_loop(text)) or straight
    mix = assembly.mix(body)
    products, is_loop = mix["matrix"], body is not straight
    trips, tiles = traced.products / products, products / per_tile
    lds = sum(estimate.lds_cycles(chip, kernel.wave_size, x) for x in assembly.lds_widths(body))
    loaded = traced.loaded_bytes / trips
    direct = loaded * any(x.kind == "load to LDS" for x in body) / chip.lds_bytes_per_cycle
    step = estimate.Step(
        matrix_cycles=products * cycles,
        vector_instructions=(mix["vector ALU"] + mix["accumulator move"]),
        instructions=len(body),
        barriers=sum(x.kind == "barrier" and "signal" not in x.mnemonic for x in body),
        lds_cycles=planned.waves * lds + direct + traced.bank_conflicts / trips,
        lines=traced.lines.total() / trips,
        loaded_bytes=loaded,
        bytes_in_flight=loaded / (assembly.round_trips(body) if is_loop else 1),
        exposed_cycles=planned.step.exposed_cycles * tiles,
    )
    launch = dataclasses.replace(planned, step=step, steps=planned.steps / tiles, resident=resident)
    repeats = choice.panels if isinstance(choice, ExpandedChoice) else 1
    others = choice.microseconds - repeats * planned.microseconds
    lines = {name: lines / trips / tiles for name, lines in traced.lines.items()}
    total = repeats * launch.microseconds + others
    return Count(body, is_loop, launch, tiles, lines, traced.all_bank_conflicts, total)


def residents(kernel: Kernel, chip: Chip, used: assembly.Resources) -> dict[str, int]:
    waves = kernel.threads // kernel.wave_size
    return estimate.residents(chip, waves, kernel.wave_size, used.vector_registers, used.lds_bytes)
