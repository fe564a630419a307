"""Settles how a product is done: by a kernel, by an expansion and cuBLAS, or as another.

A choice that the caller names comes first, then one that `tune` has kept, then the rule.
"""

import dataclasses

from jax_mxmma._core.formats import E2M1, E8M0, PLAIN_FORMATS, Format
from jax_mxmma._core.grouped import IndexedMatmul, Ragged, RaggedMatmul
from jax_mxmma._core.products import Matmul, Product, TransposedMatmul
from jax_mxmma._cuda import across, expansion, few_rows, many_rows, nvrtc, product
from jax_mxmma._cuda.across import Streaming
from jax_mxmma._cuda.chips import NvidiaChip
from jax_mxmma._cuda.few_rows import FewRows
from jax_mxmma._cuda.many_rows import ManyRows
from jax_mxmma._cuda.product import Choice
from jax_mxmma._gpu import tuned
from jax_mxmma._gpu.kernel import Kernel

TUNED = tuned.Tables(nvrtc.version, str)

# These count the rows that meet one matrix. docs/internals/nvidia-kernels.md gives the reasons.
_FEW_IN_A_GROUP = 4
# Up to here, reading the weights once for each 64 rows is quicker than expanding them.
_SOME_ROWS, _SOME_IN_A_GROUP = 128, 1024
# From here on, an expansion costs less than decoding 8-bit MX weights in the main loop does.
_PAYS_FOR_EXPANSION = 1536


@dataclasses.dataclass(frozen=True)
class ByLibrary(Choice):
    """Narrow operands are expanded to bfloat16, and XLA multiplies."""

    route = "expanded"


@dataclasses.dataclass(frozen=True)
class Sorted(Choice):
    """A gathered product is done as a grouped one, in which each matrix is read once."""

    route = "sorted"


@dataclasses.dataclass(frozen=True)
class Swapped(Choice):
    """The weights are on the left, so the operands change places."""

    route = "swapped"


def is_narrow(problem: Product, side: str) -> bool:
    """Whether the kernels decode that operand."""
    format = getattr(problem, side)
    return format.element.bits <= 8 and not (format.is_plain_integer or "b_index" in problem.inputs)


def select(problem: Matmul | TransposedMatmul, chip: NvidiaChip, name: str | None = None) -> Choice:
    """`name` may leave out any of its parts, such as all but `tile_m=64`."""
    choices = candidates(problem, chip)
    if name:
        for each, choice in choices.items():
            if {*name.split(",")} <= {*each.split(",")}:
                return choice
        listed = "".join(f"\n  {each}" for each in choices)
        raise ValueError(f"the configuration is {name!r}; expected parts of one of these:{listed}")
    if isinstance(problem, Matmul) and (kept := TUNED.find(problem, chip)):
        if kept in choices:
            return choices[kept]
        tuned.ignore_entry(problem, chip)
    return next(iter(choices.values()))


def candidates(problem: Matmul | TransposedMatmul, chip: NvidiaChip) -> dict[str, Choice]:
    """The choices by name. The rule's comes first, and then the best of each other route."""
    if isinstance(problem, TransposedMatmul):
        routes: dict[type, list] = {
            Streaming: across.candidates(problem, chip),
            ByLibrary: [ByLibrary()],
        }
        first = _route_across(problem)
    else:
        routes, first = _routes(problem, chip), _route(problem, chip)
    ranked = [routes.pop(first), *routes.values()]
    choices = [*(x[0] for x in ranked), *(plan for x in ranked for plan in x[1:])]
    return {str(choice): choice for choice in choices}


def _route_across(problem: TransposedMatmul) -> type:
    rows = product.typical_rows(problem)
    most = _SOME_IN_A_GROUP if isinstance(problem, Ragged) else _SOME_ROWS
    is_some = rows * problem.a.bfloat16_terms <= most * across.quick_terms(problem)
    return Streaming if rows <= few_rows.MOST_TOKENS or is_some else ByLibrary


def _routes(problem: Matmul, chip: NvidiaChip) -> dict[type, list]:
    routes: dict[type, list] = {ByLibrary: [ByLibrary()]}
    if is_narrow(problem, "b"):
        routes[FewRows] = few_rows.candidates(in_bfloat16(problem), chip)
        if many_rows.serves(problem, chip):
            routes[ManyRows] = many_rows.candidates(for_kernel(problem, ManyRows), chip)
        if isinstance(problem, IndexedMatmul):
            routes[Sorted] = [Sorted()]
    elif _can_swap(problem):
        routes[Swapped] = [Swapped()]
    return routes


def _route(problem: Matmul, chip: NvidiaChip) -> type:
    if not is_narrow(problem, "b"):
        is_tall = problem.n <= _SOME_ROWS < problem.m
        return Swapped if is_tall and _can_swap(problem) else ByLibrary
    wide = in_bfloat16(problem)
    rows, b = product.typical_rows(wide), problem.b
    is_ragged = isinstance(problem, RaggedMatmul)
    if isinstance(problem, IndexedMatmul) and wide.m <= few_rows.MOST_TOKENS < product.rows(wide):
        # Reading its matrix is most of a short product's cost, and many of them share matrices.
        return Sorted if 2 * product.segments(problem) > problem.groups else FewRows
    if wide.m <= few_rows.MOST_TOKENS or (is_ragged and rows <= _FEW_IN_A_GROUP):
        return FewRows
    if problem.interleaved > 1 and rows <= _SOME_ROWS:
        return FewRows  # To read `b` twice costs less than to copy it for TMA.
    if many_rows.serves(problem, chip):
        is_slow = b.scale == E8M0 and b.element != E2M1 and rows >= _PAYS_FOR_EXPANSION
        return ByLibrary if is_slow and not is_ragged else ManyRows
    most = _SOME_IN_A_GROUP if is_ragged else _SOME_ROWS
    return FewRows if rows <= most * _terms(b) else ByLibrary


def _can_swap(problem: Matmul) -> bool:
    return type(problem) is Matmul and is_narrow(problem, "a")


def _terms(format: Format) -> int:
    # Without their row's scale, the elements are exact in bfloat16.
    return 1 if format.has_row_scale else format.bfloat16_terms


def in_bfloat16(problem: Matmul) -> Matmul:
    """The product with each row of `a` as its bfloat16 terms, whose sums are finished later."""
    if problem.a.has_row_scale:
        epilogue = dataclasses.replace(problem.epilogue, row_scales=True)
        problem = dataclasses.replace(problem, epilogue=epilogue)
    terms = _terms(problem.a)
    problem = problem if terms == 1 else problem.sums
    return dataclasses.replace(problem, a=PLAIN_FORMATS["bfloat16"], m=problem.m * terms)


def for_kernel(problem: Matmul, route: type) -> Matmul:
    """The product as the kernel of that route sees it."""
    return problem if _is_in_float8(problem, route) else in_bfloat16(problem)


def _is_in_float8(problem: Matmul, route: type) -> bool:
    return route is ManyRows and many_rows.is_float8(problem.a, problem.b)


def reads_interleaved(problem: Matmul, choice: Choice) -> bool:
    """Whether that route's kernels read `b` in the order that it came in. TMA's boxes do not."""
    if isinstance(choice, ByLibrary):
        return expansion.can_expand(problem.b)
    return isinstance(choice, FewRows)


def generate(problem: Matmul, choice: Choice, chip: NvidiaChip) -> Kernel:
    """The kernel that multiplies."""
    given = for_kernel(problem, type(choice))
    if isinstance(choice, FewRows):
        return few_rows.generate(given, choice, chip)
    assert isinstance(choice, ManyRows)
    return many_rows.generate(given, choice, chip)


def mender(problem: Matmul, choice: Choice, chip: NvidiaChip) -> Kernel | None:
    """The kernel that follows, unless the product is right under every scale."""
    route, formats = type(choice), {"a": problem.a, "b": problem.b}
    doubted = [x for x in "ab" if formats[x].has_wide_range and not _keeps(problem, route, x)]
    expanded = [
        x for x in ("ab" if route is ByLibrary else "a") if expansion.can_expand(formats[x])
    ]
    return expansion.mend(problem, doubted, expanded, chip) if doubted else None


def _keeps(problem: Matmul, route: type, side: str) -> bool:
    """Whether a route loses none of that operand's values, whatever their scales."""
    if route is ByLibrary:
        return False
    if side == "a":
        return problem.a.has_row_scale
    b = problem.b
    if b.is_scaled_integer and in_bfloat16(problem).epilogue.row_scales:
        return False  # A row's scale may raise a sum that a tiny one of `b` has cut short.
    # FP4 fits bfloat16 as the kernels decode it, and these others multiply a sum by b's scale.
    scales_sums = route is FewRows or _is_in_float8(problem, route) or b.has_row_scale
    return scales_sums or b.element == E2M1
