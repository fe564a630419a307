"""Which plans of the staged kernel can be built, and which are unlikely to spill."""

from jax_mxmma._core.grouped import RaggedContraction
from jax_mxmma._rocm.hardware.chips import MAX_THREADS
from jax_mxmma._rocm.kernels.staged import costs
from jax_mxmma._rocm.kernels.staged.plan import Plan

_VECTOR_REGISTERS = 256  # Those that the vector unit can reach, except on gfx1250.
_MOST_WITH_FNUZ = 270  # In phases, such a loop takes about 40 fewer than `costs.registers` says.


def has_room(plan: Plan) -> bool:
    """Whether the plan can be built, and should have registers enough."""
    beside = 0 if plan.feeding.decodings else plan.reserved_registers
    most = min(_VECTOR_REGISTERS + beside, plan.lane_registers)
    if plan.chip.loads_tensors and not (plan.problem.sparse and plan.feeding.decodings):
        most = plan.lane_registers * (4 - plan.feeding.b.has_integer_groups) // 4
    elif plan.feeding.is_halved and not (plan.reads_ahead or plan.problem.sparse):
        most = _MOST_WITH_FNUZ
    bits = plan.tile_m * plan.problem.a.element.bits + plan.tile_n * plan.problem.b.element.bits
    least_lds = plan.slots * plan.tile_k * bits // 8 // (1 + plan.problem.sparse)
    if plan.accumulator_registers > most or least_lds > plan.chip.lds_bytes:
        return False  # Without working out its channels, which takes far longer.
    return not obstacle(plan) and costs.registers(plan) <= most


def is_compact(plan: Plan, instructions: int) -> bool:
    """Whether the plan has room, and no more than so many instructions in its loop."""
    return has_room(plan) and plan.trip_turns * costs.step(plan).instructions <= instructions


def obstacle(plan: Plan) -> str | None:
    """Why no kernel can be built from `plan`."""
    problem, chip, instruction = plan.problem, plan.chip, plan.feeding.instruction
    name = instruction.mnemonic
    if plan.clamp and not instruction.can_clamp:
        return f"{name} cannot clamp"
    if plan.clamp and plan.split_k > 1:
        return "clamp needs split_k=1"
    if plan.waves_k.bit_count() > 1:
        return f"waves_k is {plan.waves_k}, and the staged kernel needs a power of two"
    if plan.waves_k > 1 and (plan.clamp or instruction.accumulator.bits < 32):
        return "clamp and 16-bit accumulators need waves_k=1"
    if isinstance(problem, RaggedContraction) and plan.split_k > 1:
        return "a ragged contraction needs split_k=1"
    if plan.reuse and (plan.feeding.decodings or not instruction.can_reuse):
        return f"{name} takes no reuse hints for these types"
    if plan.tile_k < (least := plan.feeding.smallest_tile_k * plan.waves_k):
        shared = f" with waves_k={plan.waves_k}" * (plan.waves_k > 1)
        return f"tile_k is {plan.tile_k}, and {name} needs {least} or more{shared}"
    n, m, _ = instruction.shape
    if plan.tile_m % (plan.waves_m * m) or plan.tile_n % (plan.waves_n * n):
        part = f"{plan.tile_m // plan.waves_m}x{plan.tile_n // plan.waves_n}"
        size = "less than one" if 0 in plan.fragments else "no whole number of"
        return f"a wave's part of the tile is {part}, {size} {name}"
    if plan.threads > MAX_THREADS:
        waves = f"waves_m={plan.waves_m}, waves_n={plan.waves_n} and waves_k={plan.waves_k}"
        return f"{waves} make {plan.threads} threads, over the limit of {MAX_THREADS}"
    if plan.accumulator_registers > plan.lane_registers // 2:
        count = plan.accumulator_registers
        return f"accumulators take {count} registers, over half of a lane's {plan.lane_registers}"
    if chip.loads_to_lds and plan.stages < 2:
        return "loads straight to LDS need two stages or more"
    if plan.lds_bytes > chip.lds_bytes:
        tiles = f"{plan.stages} stages of {plan.tile_m}x{plan.tile_n} with tile_k={plan.tile_k}"
        return f"{tiles} take {plan.lds_bytes} bytes of LDS, over the limit of {chip.lds_bytes}"
    rows = {"a": min(plan.tile_m, problem.m), "b": min(plan.tile_n, problem.n)}
    spans = [rows[x.operand] * problem.inputs[x.input].row_bytes for x in plan.channels.values()]
    spans.append(min(instruction.shape[1], problem.m) * problem.n * plan.out.bits // 8)
    return plan.out_of_reach(*spans, (plan.tiles[0] - 1) * plan.tile_m + 1, problem.m)
