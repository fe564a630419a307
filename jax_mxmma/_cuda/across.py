"""Plans for csrc/cuda/across: the kernels of a product across blocks, which serve every chip."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jax_mxmma._core.formats import BF16, F32, GLOBAL_SCALE
from jax_mxmma._core.problem import Buffer, round_up
from jax_mxmma._core.products import TransposedMatmul
from jax_mxmma._cuda import expansion, few_rows, product, source
from jax_mxmma._cuda.chips import NvidiaChip
from jax_mxmma._cuda.source import ceil_div
from jax_mxmma._gpu.kernel import Kernel

_STAGE_ROWS = 128
# With more tokens than these, only four warps have registers enough for their sums.
_TOKENS_OF_EIGHT_WARPS = 48
# On an H100 the kernel for few rows was quickest with so many bytes of weights on their way.
_IN_FLIGHT, _MOST_SLOTS = 64 << 10, 8
# In the time that a unit takes to read so many bytes, a block starts and ends, or a launch does.
_LATENCY = 48 << 10


@dataclasses.dataclass(frozen=True)
class Streaming(product.Choice):
    """A plan for the kernel that multiplies packed weights across their blocks.

    Attributes:
      tokens: the rows of `a` in a block.
      columns: those of the result in a block.
      run: the neighbouring columns that a lane has.
      slots: the stages in the ring.
      split: how many blocks divide N.
    """

    route = "across"

    tokens: int
    columns: int
    run: int
    slots: int
    split: int


def weight_terms(problem: TransposedMatmul) -> int:
    """How many bfloat16 stand for a weight with all its scales."""
    return 2 if problem.has_global_scale else problem.b.bfloat16_terms


def quick_terms(problem: TransposedMatmul) -> int:
    """The same, on the guess that a matrix's rows share their global scale, as NVFP4's do."""
    return problem.b.bfloat16_terms if problem.b.has_global_scale else weight_terms(problem)


def candidates(problem: TransposedMatmul, chip: NvidiaChip) -> list[Streaming]:
    """The plans, the likeliest first."""
    tokens = few_rows.tokens_in_a_block(problem)
    if (products := _products(problem)) > 1:
        # Eight warps must then divide N, and each further term takes registers.
        tokens = ceil_div(tokens, ceil_div(tokens, 32 if products == 2 else 24))
    plans = []
    for columns in _widths(problem, tokens):
        run = 16 if tokens <= 16 and columns > 64 and products < 4 else 8
        wanted = min(max(_IN_FLIGHT // _stage_bytes(problem, columns), 3), _MOST_SLOTS)
        slots = min(wanted, (chip.shared_bytes - 256) // _slot_bytes(problem, tokens, columns))
        if slots > 1:
            splits = _best_split(problem, tokens, columns, chip), 1, min(_stages(problem), 2)
            plans += [Streaming(tokens, columns, run, slots, x) for x in dict.fromkeys(splits)]
    return plans


def _products(problem: TransposedMatmul) -> int:
    """At most so many products of terms are added to a sum in each step."""
    return problem.a.bfloat16_terms * weight_terms(problem)


def _widths(problem: TransposedMatmul, tokens: int) -> Iterator[int]:
    """The widest has 128 bytes of each row, or more where that spares reading many tokens again."""
    # Tensor cores cut their sums, so four warps divide N if each step adds more than twice.
    is_long = tokens > 16 and _products(problem) > 2
    columns = 256 if (problem.b.element.bits == 4 or tokens > 32) and not is_long else 128
    while columns >= 64:
        if columns == 64 or columns < 2 * problem.k:
            yield columns
        columns //= 2


def _stages(problem: TransposedMatmul) -> int:
    return ceil_div(problem.n, _STAGE_ROWS)


def _stage_bytes(problem: TransposedMatmul, columns: int) -> int:
    return _STAGE_ROWS * problem.b.row_bytes(columns)


def _best_split(problem: TransposedMatmul, tokens: int, columns: int, chip: NvidiaChip) -> int:
    tiles = ceil_div(problem.k, columns) * product.likely_pieces(problem, tokens)
    stage = _stage_bytes(problem, columns) * max(tokens, 32) // 32

    def cost(split: int) -> int:
        """In bytes that one unit reads. Partial sums are written and read."""
        block = ceil_div(_stages(problem), split) * stage + _LATENCY
        waves = ceil_div(tiles * split, chip.units)
        return waves * block if split == 1 else waves * (block + 8 * tokens * columns) + _LATENCY

    # Once the chip is full, a split only evens out the last wave.
    most = min(_stages(problem), ceil_div(4 * chip.units, tiles), chip.units)
    return min(range(1, most + 1), key=cost)


def _slot_bytes(problem: TransposedMatmul, tokens: int, columns: int) -> int:
    """A bound on a stage's shared memory. The kernel asserts that it holds."""

    def window(rows: int, buffer: Buffer, length: int, skew: int = 16) -> int:
        size = length * buffer.dtype.itemsize
        is_shuffled = size % 128 == 0 and buffer.row_bytes % 16 == 0
        lead = 4 * bool((size | buffer.row_bytes) % 4)
        pitch = size if is_shuffled else (ceil_div(size + lead, skew) | 1) * skew
        return round_up(rows * pitch, 128)

    a, *of_b = problem.inputs.values()
    parts = zip(of_b, (*problem.b.parts, GLOBAL_SCALE), strict=False)
    weights = sum(window(_STAGE_ROWS, x, part.columns(columns)) for x, part in parts)
    return weights + window(tokens, a, _STAGE_ROWS, 8 * a.dtype.itemsize)


def generate(
    problem: TransposedMatmul, plan: Streaming, chip: NvidiaChip
) -> tuple[Kernel, Kernel | None]:
    """The kernel that multiplies, and if it has left `partial_sums`, the one that adds them."""
    inputs, out = [*problem.inputs.values()], problem.outputs["out"]
    if plan.split == 1:
        return _streaming(problem, plan, chip, inputs, out), None
    sums = Buffer("out", (plan.split, *out.shape), F32.dtype)
    threads = 128
    finish = _make(
        "finish",
        problem,
        chip,
        {"kSplit": plan.split, "kThreads": threads},
        [*inputs, dataclasses.replace(sums, name="partial_sums")],
        [out],
        grid=(ceil_div(math.prod(out.shape), threads), 1, 1),
        threads=threads,
    )
    return _streaming(dataclasses.replace(problem, out=F32), plan, chip, inputs, sums), finish


def mend(problem: TransposedMatmul, chip: NvidiaChip) -> Kernel:
    """The kernel that makes anew the tiles of a `result` in which weights were lost."""
    plan = next(x for x in candidates(problem, chip) if x.split == 1)
    out = problem.outputs["out"]
    inputs = [*problem.inputs.values(), dataclasses.replace(out, name="result")]
    return _streaming(problem, plan, chip, inputs, out, mends=True)


def expand(problem: TransposedMatmul, chip: NvidiaChip) -> Kernel:
    """The kernel whose outputs are the `quick_terms` of `b`."""
    terms, shape = quick_terms(problem), (*problem.b_batch, problem.n, problem.k)
    return _make(
        "expand",
        dataclasses.replace(problem, out=BF16),
        chip,
        {"kTerms": terms, "kThreads": expansion.THREADS, "kLoads": expansion.LOADS},
        [x for x in problem.inputs.values() if x.operand == "b"],
        [Buffer(name, shape, BF16.dtype) for name in ("out", "second_out")[:terms]],
        grid=(ceil_div(math.prod(shape), 8 * expansion.THREADS * expansion.LOADS), 1, 1),
        threads=expansion.THREADS,
    )


def _streaming(
    problem: TransposedMatmul,
    plan: Streaming,
    chip: NvidiaChip,
    inputs: Sequence[Buffer],
    out: Buffer,
    mends: bool = False,
) -> Kernel:
    tasks, warps_k = product.most_pieces(problem, plan.tokens), plan.columns // (8 * plan.run)
    tiles = ceil_div(problem.k, plan.columns) * tasks * plan.split
    source.check_size("the number of tiles", tiles)
    warps = 8 if plan.tokens <= _TOKENS_OF_EIGHT_WARPS else 4
    warps_n = warps // warps_k
    ring = plan.slots * _slot_bytes(problem, plan.tokens, plan.columns)
    shared_bytes = max(ring, warps_n * 8 * (plan.columns + 4) * 4) + 256
    constants = {
        "kTokens": plan.tokens,
        "kRun": plan.run,
        "kWarpsK": warps_k,
        "kWarpsN": warps_n,
        "kSteps": _STAGE_ROWS // (16 * warps_n),
        "kSlots": plan.slots,
        "kSplit": plan.split,
        "kTasks": tasks,
        "kTerms": weight_terms(problem),
        "kTokenTerms": problem.a.bfloat16_terms,
        "kMends": mends,
        "kSharedBytes": shared_bytes,
    }
    return source.make_kernel(
        "across_mend" if mends else "across",
        chip,
        product.declarations(problem) + source.constants(constants),
        ["across/streaming.cuh"],
        inputs,
        [out],
        grid=(min(tiles, chip.units) if mends else tiles, 1, 1),
        threads=few_rows.COPIERS + 32 * warps,
        blocks_in_a_unit=1,
        is_in_place=mends,
        shared_bytes=shared_bytes,
    )


def _make(
    name: str,
    problem: TransposedMatmul,
    chip: NvidiaChip,
    constants: Mapping[str, object],
    inputs: Sequence[Buffer],
    outputs: Sequence[Buffer],
    **launch: Any,
) -> Kernel:
    declarations = product.declarations(problem) + source.constants(constants)
    includes = [f"across/{name}.cuh"]
    return source.make_kernel(
        f"across_{name}", chip, declarations, includes, inputs, outputs, **launch
    )
