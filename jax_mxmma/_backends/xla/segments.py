"""The tables that say which rows meet which matrix, made in plain JAX operations."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_mxmma._backends.backend import Arrays
from jax_mxmma._backends.xla.packing import move_bits
from jax_mxmma._core.grouped import IndexedMatmul, RaggedMatmul
from jax_mxmma._core.problem import K_MULTIPLE, round_up

# Up to this many sizes, each running total is a sum of its own, which is one launch on a GPU.
_SUMMED_APART = 4096
# Rows of so many elements of a byte are whole cache lines.
_LINE = 128
_WAVE = 64


def as_int32(x: jax.Array) -> jax.Array:
    """Integers of any type. One that does not fit saturates, so it cannot wrap into range."""
    ours, theirs = np.iinfo(np.int32), jnp.iinfo(x.dtype)
    if theirs.max > ours.max:
        x = jnp.clip(x, max(ours.min, theirs.min), ours.max)
    return x.astype(jnp.int32)


def from_sizes(sizes: jax.Array, offset: jax.Array | None, groups: int, rows: int) -> Arrays:
    """A segment for each of `groups` sizes from `offset` on, between two that have no matrix."""
    # A last size takes whatever rows are left.
    sizes = jnp.append(jnp.clip(as_int32(sizes), 0, rows), np.int32(rows))
    count, position = len(sizes) - 1, jnp.arange(groups + 2, dtype=jnp.int32)
    first = 0 if offset is None else jnp.clip(as_int32(offset).reshape(()), -groups, count)
    summed = jnp.where(position > groups, count + 1, jnp.clip(first + position, 0, count))
    matrices = jnp.asarray(np.arange(-1, groups + 1, dtype=np.int32))
    return {"ends": _totals(sizes, summed, rows), "matrices": matrices}


def _totals(sizes: jax.Array, counts: jax.Array, most: int) -> jax.Array:
    """For each of `counts`, the sum of so many of the first `sizes`, cut off at `most`."""

    def add(x: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.minimum(x + y, np.uint32(most))

    def in_turn(sizes: jax.Array, counts: jax.Array) -> jax.Array:
        return jnp.pad(lax.associative_scan(add, sizes), (1, 0))[counts]

    def apart(sizes: jax.Array, counts: jax.Array) -> jax.Array:
        sizes = lax.expand_dims(_in_waves(sizes), range(counts.ndim))
        is_term = lax.broadcasted_iota(jnp.int32, sizes.shape, counts.ndim) < counts[..., None]
        return lax.reduce(jnp.where(is_term, sizes, 0), np.uint32(0), add, [counts.ndim])

    on_gpu = apart if len(sizes) <= _SUMMED_APART else in_turn
    totals = lax.platform_dependent(sizes.astype(jnp.uint32), counts, cpu=in_turn, default=on_gpu)
    return totals.astype(jnp.int32)


def _in_waves(terms: jax.Array) -> jax.Array:
    """Adds zeros. XLA splits a sum of some other lengths, such as 34, into two launches."""
    return jnp.pad(terms, (0, -len(terms) % _WAVE))


def restarts(ends: jax.Array, rows: int, unit: int) -> Arrays:
    """Lays out the segments of `from_sizes` in their order, each from a multiple of `unit` on.

    Returns:
      The `cuts` of a `Quantize`, and the `spans` of the matrices, of which there must be some.
    """
    padding = (min(len(ends), rows) - 1) * (unit - 1)
    places = round_up(rows + max(padding, 0), max(unit, _LINE))
    sizes, marks = (
        ends - starts_of(ends),
        lax.iota(jnp.int32, places // K_MULTIPLE + 1) * K_MULTIPLE,
    )
    group, side = (lax.broadcasted_iota(jnp.int32, (len(ends) - 2, 2), axis) for axis in (0, 1))
    spans = _totals(sizes + (unit - 1) & -unit, group + side + 1, places)
    firsts = jnp.concatenate([jnp.zeros(1, jnp.int32), spans[:, 0], spans[-1:, 1]])

    def in_turn() -> jax.Array:
        own = segment_of(firsts[1:] // K_MULTIPLE, len(marks))
        return jnp.minimum(starts_of(ends)[own] + marks - firsts[own], ends[own])

    def apart() -> jax.Array:
        passed = marks[:, None] - _in_waves(firsts)[None]
        return jnp.clip(passed, 0, _in_waves(sizes)[None]).sum(1, dtype=jnp.int32)

    on_gpu = apart if len(ends) * len(marks) <= _SUMMED_APART**2 else in_turn
    return {"cuts": lax.platform_dependent(cpu=in_turn, default=on_gpu)[None], "spans": spans}


def in_runs(x: jax.Array, cuts: jax.Array) -> jax.Array:
    """The rows of `x[..., m, k]` as `cuts[..., 1, runs + 1]` lays them out, with zeros between."""
    starts, ends = cuts[..., :-1].mT, cuts[..., 1:].mT
    rows = starts + lax.broadcasted_iota(jnp.int32, (*starts.shape[:-1], K_MULTIPLE), x.ndim - 1)
    rows = jnp.where(rows < ends, rows, x.shape[-2])
    rows = rows.reshape(*rows.shape[:-2], math.prod(rows.shape[-2:]), 1)
    return jnp.take_along_axis(x, rows, -2, mode="fill", fill_value=0)


def is_within(matrix: jax.Array, groups: int) -> jax.Array:
    return (matrix >= 0) & (matrix < groups)


def starts_of(ends: jax.Array) -> jax.Array:
    return jnp.pad(ends[:-1], (1, 0))


def matrix_of_results(table: Arrays, rows: int) -> jax.Array:
    """For each row of a ragged or indexed product's result, or for all of a matrix's at once."""
    if "index" in table:
        return table["index"]
    return jnp.asarray(table["matrices"])[segment_of(table["ends"], rows)]


def pick(stack: jax.Array, matrix: jax.Array, groups: int) -> jax.Array:
    """`stack[matrix]`, or zeros where that is no matrix. A stack of one serves every group."""
    index = jnp.where(is_within(matrix, groups), matrix if len(stack) > 1 else 0, len(stack))
    return jnp.pad(stack, [(0, 1)] + [(0, 0)] * (stack.ndim - 1))[index]


def aligned(
    table: Arrays, groups: int, rows: int, unit: int = K_MULTIPLE
) -> tuple[jax.Array, jax.Array]:
    """Lays the rows out so that each matrix's lie together, from a multiple of `unit` on.

    Returns:
      For each place its row, which is `rows` where it has none; and the span of each matrix.
    """
    places = round_up(rows + min(groups, rows) * (unit - 1), unit)
    matrices = jnp.where(is_within(table["matrices"], groups), table["matrices"], groups)
    order = jnp.argsort(matrices)
    matrices, starts = matrices[order], starts_of(table["ends"])[order]
    sizes = jnp.where(matrices < groups, table["ends"][order] - starts, 0)
    counts = jax.ops.segment_sum(sizes, matrices, groups)
    padding = -counts % unit
    ends = jnp.cumsum(counts + padding)
    shifts = jnp.pad(jnp.cumsum(padding), (1, 0))[matrices]
    segment_ends = jnp.cumsum(sizes) + shifts
    segment = jnp.minimum(segment_of(segment_ends, places), len(sizes) - 1)
    within = jnp.arange(places, dtype=jnp.int32) - (segment_ends - sizes)[segment]
    source = jnp.where((within >= 0) & (within < sizes[segment]), starts[segment] + within, rows)
    return source, jnp.stack([ends - counts - padding, ends], 1)


def by_sorting(
    problem: IndexedMatmul, buffers: Arrays, run: Callable[[RaggedMatmul, Arrays], Arrays]
) -> Arrays:
    """Does an indexed product as a ragged one, in which each matrix is met once."""
    batch, groups, entries = problem.batch, problem.groups, math.prod(problem.batch)
    index = jnp.broadcast_to(buffers["index"][..., 0], batch).ravel()
    index = jnp.where(is_within(index, groups), index, groups)
    index, order = lax.sort_key_val(index, jnp.arange(entries, dtype=jnp.int32))
    matrices = index if entries <= groups else jnp.arange(groups + 1, dtype=jnp.int32)
    ends = jnp.searchsorted(index, matrices, "right").astype(jnp.int32) * problem.m
    sources = jnp.arange(math.prod(problem.a_batch), dtype=jnp.int32).reshape(problem.a_batch)
    sources = jnp.broadcast_to(sources, batch).ravel()[order]

    def in_order(x: jax.Array) -> jax.Array:
        taken = x.reshape(math.prod(problem.a_batch), *x.shape[-2:])[sources]
        return taken.reshape(entries * problem.m, x.shape[-1])

    # Plain rows may be a tangent, which cannot be retyped.
    is_coded = problem.a.scale and not problem.a_source
    move = functools.partial(move_bits, in_order) if is_coded else in_order
    buffers = {"ends": ends, "matrices": matrices} | {
        name: move(buffers[name]) if x.operand == "a" else buffers[name]
        for name, x in problem.inputs.items()
        if name != "index"
    }
    kept = "a", "b", "out", "clamp", "epilogue", "a_source"
    kinds = {name: getattr(problem, name) for name in kept}
    ragged = RaggedMatmul(**kinds, b_batch=problem.b_batch)
    out = run(ragged.resized({name: x.shape for name, x in buffers.items()}), buffers)["out"]
    out = out.reshape(entries, problem.m, problem.n)[jnp.argsort(order)]
    return {"out": out.reshape(problem.out_shape)}


def segment_of(ends: jax.Array, rows: int) -> jax.Array:
    """How many segments end at or before each row."""
    return jnp.cumsum(jnp.zeros(rows, jnp.int32).at[ends].add(1, mode="drop"))
