"""Plans for csrc/cuda/few_rows.cuh, which serves every chip."""

import dataclasses
from collections.abc import Iterator

from jax_mxmma._core.formats import E2M1, WHOLE, Format, Part
from jax_mxmma._core.grouped import Ragged
from jax_mxmma._core.products import Matmul, Product
from jax_mxmma._cuda import product, source
from jax_mxmma._cuda.chips import NvidiaChip
from jax_mxmma._cuda.source import ceil_div
from jax_mxmma._gpu.kernel import Kernel

MOST_TOKENS = 64
COPIERS, _WARPS_K = 128, 4
# Rows of up to so many elements are one stage, of which each warp takes all of K.
_SHORT_ROW = 256
_MOST_TASKS_ALONG_Y = 65535


@dataclasses.dataclass(frozen=True)
class FewRows(product.Choice):
    """A plan for the few-rows kernel.

    Attributes:
      tokens: the rows of `a` in a block.
      tiles: how many times 16 columns a warp has.
      warps_n: how many warps divide the block's columns.
      run: the neighbouring weights that a lane takes in a step.
      steps: those of each warp in a stage.
      slots: the stages in the ring. One is for short rows, which it holds whole.
    """

    route = "few_rows"

    tokens: int
    tiles: int
    warps_n: int
    run: int
    steps: int
    slots: int

    @property
    def columns(self) -> int:
        return 16 * self.tiles * self.warps_n

    @property
    def warps_k(self) -> int:
        return 1 if self.slots == 1 else _WARPS_K

    def shared_bytes(self, format: Format) -> int:
        """A bound on the shared memory that the kernel needs. The kernel asserts that it holds."""
        stage_k = 4 * self.run * self.steps * self.warps_k
        weights = format.row_bytes(stage_k) + 32 * (format.element.bits == 6)
        parts = [x for x in format.parts[1:] if not x.is_optional]
        if self.slots == 1:
            # Rows that are shorter than a line are padded, and a window is whole lines.
            weights += 64 * (weights % 128 > 0)
            scales = sum(x.columns(stage_k) * x.dtype.itemsize + 32 for x in parts)
            stage = self.tokens * (stage_k * 2 + 64) + self.columns * (weights + 2 * scales)
            return max(stage + 256, self.tokens * (self.columns + 4) * 4) + 256
        slot = self.tokens * stage_k * 2 + self.columns * weights
        scales = sum(_span_bytes(format, x, stage_k) + 32 for x in parts)
        sums = self.warps_k * self.tokens * (self.columns + 4) * 4
        return max(self.slots * slot + 2 * self.columns * max(scales, 32), sums) + 256


def _span_bytes(format: Format, part: Part, stage_k: int) -> int:
    """What a row has of a part in one span of stages, which is 64 bytes of its scales, or more."""
    blocks = max(64 // format.parts[1].dtype.itemsize, 4 * format.blocks(stage_k))
    return part.dtype.itemsize * (1 if format.block == WHOLE else blocks)


def candidates(problem: Matmul, chip: NvidiaChip) -> list[FewRows]:
    """The plans, first the narrowest that cover the result in fewest waves of one to a unit."""
    tokens = _tokens(problem, chip)
    tasks = product.likely_pieces(problem, tokens)
    fitting = (x for x in _plans(problem, tokens) if x.shared_bytes(problem.b) <= chip.shared_bytes)
    return sorted(
        fitting, key=lambda x: ceil_div(ceil_div(problem.n, x.columns) * tasks, chip.units)
    )


def tokens_in_a_block(problem: Product) -> int:
    if isinstance(problem, Ragged):
        # There is room for twice the mean group, but more than 32 pay only if they are used.
        mean = product.typical_rows(problem)
        return min(problem.m, 8 * ceil_div(mean, 4), MOST_TOKENS if mean > 32 else 32)
    return ceil_div(problem.m, ceil_div(problem.m, MOST_TOKENS))


def _tokens(problem: Matmul, chip: NvidiaChip) -> int:
    if isinstance(problem, Ragged):
        return tokens_in_a_block(problem)
    # A result too narrow to occupy the chip is divided by rows too, down to 16.
    spare = chip.units // (ceil_div(problem.n, 16) * product.segments(problem))
    return ceil_div(problem.m, max(ceil_div(problem.m, MOST_TOKENS), min(spare, problem.m // 16)))


def _plans(problem: Matmul, tokens: int) -> Iterator[FewRows]:
    format, is_dense = problem.b, product.segments(problem) == 1
    # FP4 is decoded with its scale. For the rest, the four lanes of a row must share one.
    longest_run = format.block if format.element == E2M1 else format.block // 4 or 32
    if format.element != E2M1 and tokens > 32:
        longest_run = 8  # Or the registers could not hold a run of every token.
    if problem.k <= _SHORT_ROW:
        # Blocks are brief, so several share a unit, and some copy while others multiply.
        stage_k = max(1 << (problem.k - 1).bit_length(), format.block, 64)
        run = min(longest_run, stage_k // 4, 32)
        for tiles in (1, 2) if tokens > 16 else (1, 2, 4):
            yield FewRows(tokens, tiles, 4, run, stage_k // (4 * run), 1)
        return
    widest, may_divide = 4 if tokens > 32 else 8 if is_dense else 6, is_dense
    if format.has_offset and tokens > 16:  # The sums of the tokens take registers too.
        widest, may_divide = widest - (tokens > 32 and not is_dense), False
    for width in range(1, widest + 1):
        warps_n = 2 if width == 4 and may_divide else 1
        # More bytes in flight than about 64 KiB are slower. Experts' blocks share multiprocessors.
        most_slots = 2 if not is_dense else 4 if width <= 4 else 3
        for stage_k in (256,) if format.element.bits == 8 else (512, 256):
            run = min(longest_run, stage_k // 16, 16 if tokens > 32 and width == 4 else 32)
            for slots in range(most_slots, 1, -1):
                yield FewRows(tokens, width // warps_n, warps_n, run, stage_k // (16 * run), slots)


def generate(problem: Matmul, plan: FewRows, chip: NvidiaChip) -> Kernel:
    """`a` is in bfloat16."""
    tasks, shared_bytes = product.most_pieces(problem, plan.tokens), plan.shared_bytes(problem.b)
    constants = {
        "kTokens": plan.tokens,
        "kTiles": plan.tiles,
        "kWarpsN": plan.warps_n,
        "kWarpsK": plan.warps_k,
        "kRun": plan.run,
        "kSteps": plan.steps,
        "kSlots": plan.slots,
        "kSharedBytes": shared_bytes,
        "kTasks": tasks,
        "kMostTasksAlongY": _MOST_TASKS_ALONG_Y,
    }
    along_y = min(tasks, _MOST_TASKS_ALONG_Y)
    return source.make_kernel(
        plan.route,
        chip,
        product.declarations(problem) + source.constants(constants),
        ["few_rows.cuh"],
        [*problem.inputs.values()],
        [*problem.outputs.values()],
        grid=(ceil_div(problem.n, plan.columns), along_y, ceil_div(tasks, along_y)),
        threads=COPIERS + 32 * plan.warps_n * plan.warps_k,
        blocks_in_a_unit=1,
        shared_bytes=shared_bytes,
    )
