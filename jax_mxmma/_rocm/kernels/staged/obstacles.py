"""What rules out a plan for the staged kernel, and the limits that it shares with other kernels."""

from jax_mxmma._core.grouped import RaggedContraction
from jax_mxmma._rocm.hardware.chips import MAX_THREADS, SPAN_LIMIT, THREAD_LIMIT
from jax_mxmma._rocm.kernels.few_rows.plan import FewRowsPlan
from jax_mxmma._rocm.kernels.staged.plan import Plan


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
    if plan.reuse and (plan.feeding.expansions or not instruction.can_reuse):
        return f"{name} takes no reuse hints for these types"
    if plan.tile_k < (least := plan.feeding.smallest_tile_k * plan.waves_k):
        shared = f" with waves_k={plan.waves_k}" * (plan.waves_k > 1)
        return f"tile_k is {plan.tile_k}, and {name} needs {least} or more{shared}"
    if 0 in plan.fragments:
        part = f"{plan.tile_m // plan.waves_m}x{plan.tile_n // plan.waves_n}"
        return f"a wave's part of the tile is {part}, less than one {name}"
    if plan.threads > MAX_THREADS:
        return f"a workgroup has {plan.threads} threads, over the limit of {MAX_THREADS}"
    if plan.accumulator_registers > plan.lane_registers // 2:
        count = plan.accumulator_registers
        return f"accumulators take {count} registers, over half of a lane's {plan.lane_registers}"
    if chip.loads_to_lds and plan.stages < 2:
        return "loads straight to LDS need two stages or more"
    if plan.lds_bytes > chip.lds_bytes:
        return f"tiles take {plan.lds_bytes} bytes of LDS, over the limit of {chip.lds_bytes}"
    rows = {"a": min(plan.tile_m, problem.m), "b": min(plan.tile_n, problem.n)}
    spans = [
        rows[stream.operand] * problem.inputs[x].row_bytes for x, stream in plan.streams.items()
    ]
    spans.append(min(instruction.shape[1], problem.m) * problem.n * plan.out.bits // 8)
    return out_of_reach(plan, *spans, (plan.tiles[0] - 1) * plan.tile_m + 1, problem.m)


def out_of_reach(plan: Plan | FewRowsPlan, *spans: int) -> str | None:
    """Why 32 bits cannot count its threads, or the bytes and rows in `spans`."""
    problem = plan.problem
    tables = [x.nbytes for x in problem.inputs.values() if x.operand == "groups"]
    if max(*spans, *tables, problem.n, problem.k) >= SPAN_LIMIT:
        return "a dimension reaches 2**31, or the rows of one tile span 2 GiB"
    if plan.workgroups * plan.threads >= THREAD_LIMIT:
        return f"{plan.workgroups} workgroups are more than one launch can have"
    return None
