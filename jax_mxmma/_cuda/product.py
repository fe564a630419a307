"""A product as csrc/cuda/product.cuh sees it: segments of rows, each with one matrix."""

import dataclasses
import math

from jax_mxmma._core.formats import F32
from jax_mxmma._core.grouped import IndexedMatmul, Ragged, Stacked
from jax_mxmma._core.problem import Shape
from jax_mxmma._core.products import Epilogue, Matmul, Product, TransposedMatmul
from jax_mxmma._cuda import source


class Choice:
    """A dataclass that says how a product is done. `tune` and `kernel` know it by its text."""

    route: str

    def __str__(self) -> str:
        fields = dataclasses.asdict(self)  # type: ignore[call-overload]
        return ",".join([self.route, *(f"{name}={value}" for name, value in fields.items())])


def segments(problem: Product) -> int:
    return problem.segments if isinstance(problem, Ragged) else math.prod(problem.batch)


def rows(problem: Product) -> int:
    """How many rows the whole result has."""
    return math.prod(problem.batch) * problem.m


def typical_rows(problem: Product) -> int:
    """How many rows meet one matrix, if groups are of one size."""
    if isinstance(problem, Ragged):
        return source.ceil_div(problem.m, min(problem.groups, problem.segments))
    return problem.m


def most_pieces(problem: Product, length: int) -> int:
    """How many pieces there can be, when each segment is cut into pieces of `length` rows."""
    pieces = source.ceil_div(problem.m, length)
    if isinstance(problem, Ragged):
        return min(problem.m, pieces + problem.segments - 1)
    return pieces * segments(problem)


def likely_pieces(problem: Product, length: int) -> int:
    """The same, if groups are of one size."""
    if isinstance(problem, Ragged):
        return max(min(problem.m, problem.groups), source.ceil_div(problem.m, length))
    return most_pieces(problem, length)


def declarations(problem: Matmul | TransposedMatmul, b_element: str | None = None) -> str:
    is_across, matrices = isinstance(problem, TransposedMatmul), math.prod(problem.b_batch)
    epilogue = getattr(
        problem, "epilogue", Epilogue(column_scales="b_global_scale" in problem.inputs)
    )
    source.check_size("the number of the result's rows", rows(problem))
    source.check_size("the number of b's rows", matrices * problem.n)
    source.check_size("K", problem.k, source.MOST_K)
    source.check_size("N", problem.n * is_across, source.MOST_K)
    is_stacked, ones = isinstance(problem, Stacked), (1,) * len(problem.batch)
    batches = {
        "A": problem.a_batch,
        "B": getattr(problem, "index_batch", ones) if is_stacked else problem.b_batch,
        "Bias": ones if is_stacked else epilogue.bias_batch or ones,
    }
    types = {
        "A": source.format_type(problem.a),
        "B": source.format_type(problem.b, b_element),
        "Bias": (epilogue.bias or F32).name.upper(),
        "Result": problem.out.name.upper(),
    }
    sizes = {
        "kM": problem.m,
        "kN": problem.n,
        "kK": problem.k,
        "kRows": rows(problem),
        "kRowsOfA": math.prod(problem.a_batch) * problem.m,
        "kMatrices": matrices,
        "kInterleaved": problem.interleaved,
        "kSegments": segments(problem),
        "kIsRagged": isinstance(problem, Ragged),
        "kIsIndexed": isinstance(problem, IndexedMatmul),
        "kHasRowScales": epilogue.row_scales,
        "kHasColumnScales": epilogue.column_scales,
        "kHasBias": bool(epilogue.bias),
        "kHasBiasForEachMatrix": is_stacked and math.prod(epilogue.bias_batch) > 1,
    }
    lines = [f"using {name} = {kind};\n" for name, kind in types.items()]
    for name, batch in batches.items():
        entry = _entry(batch, problem.batch)
        lines.append(f"MXMMA_DEVICE int EntryOf{name}(int entry) {{ return {entry}; }}\n")
    return "".join(lines) + source.constants(sizes)


def _entry(own: Shape, whole: Shape) -> str:
    """Which entry of the batch `own` is broadcast to one of the batch `whole`."""
    if own == whole and math.prod(own) > 1:
        return "entry"
    terms = [
        f"entry / {math.prod(whole[axis + 1 :])} % {size} * {math.prod(own[axis + 1 :])}"
        for axis, size in enumerate(own)
        if size > 1
    ]
    return " + ".join(terms) or "0"
