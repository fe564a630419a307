"""Grouped products in plain JAX operations: a loop of dense ones, over the tiles that exist."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_mxmma._backends.backend import Arrays, Lower, Lowering, heeding
from jax_mxmma._backends.xla import products, quantizing, segments
from jax_mxmma._backends.xla.packing import move_bits
from jax_mxmma._core.grouped import (
    IndexedMatmul,
    Ragged,
    RaggedContraction,
    RaggedMatmul,
    RaggedTransposedMatmul,
)
from jax_mxmma._core.problem import Problem, round_up
from jax_mxmma._core.products import Matmul, TransposedMatmul
from jax_mxmma._core.rounding import Peaks, Quantize


@dataclasses.dataclass(frozen=True)
class DenseProducts:
    """The lowerings that do each tile.

    Attributes:
      tile_rows: the most rows of a group that share one expansion of its matrix.
      is_on_a_device: whether the host waits at each turn of a loop whose length it does not know.
    """

    matmul: Callable[..., Arrays]
    transposed: Callable[..., Arrays]
    tile_rows: int = 512
    is_on_a_device: bool = False


def ragged(dense: DenseProducts, problem: Ragged, buffers: Arrays, config: object = None) -> Arrays:
    ends, matrices = buffers["ends"], buffers["matrices"]
    starts = jnp.where(segments.is_within(matrices, problem.groups), segments.starts_of(ends), ends)
    # A tile is about as long as the average group.
    tile = min(round_up(-(-problem.m // problem.segments), 8), dense.tile_rows, problem.m)

    def add_tile(out: jax.Array, segment: jax.Array, first: jax.Array, own: jax.Array) -> jax.Array:
        parts = {}
        for name, buffer in problem.inputs.items():
            if buffer.operand == "a":
                parts[name] = move_bits(lax.dynamic_slice_in_dim, buffers[name], first, tile)
            elif buffer.operand != "groups":
                # An index is clamped, so a single bias serves every matrix.
                matrix = move_bits(lax.dynamic_slice_in_dim, buffers[name], matrices[segment], 1)
                parts[name] = matrix[0]
        old = lax.dynamic_slice_in_dim(out, first, tile)
        new = jnp.where(own[:, None], _dense(dense, problem, parts), old)
        return lax.dynamic_update_slice_in_dim(out, new, first, 0)

    out = jnp.zeros(problem.outputs["out"].shape, problem.out.dtype)
    return {"out": _fold_tiles(add_tile, out, starts, ends, tile, problem.m)}


def indexed(
    dense: DenseProducts, problem: IndexedMatmul, buffers: Arrays, config: object = None
) -> Arrays:
    if not dense.is_on_a_device or math.prod(problem.index_batch) > problem.groups:
        return segments.by_sorting(problem, buffers, functools.partial(ragged, dense))
    # A copy of the chosen matrices is no larger than the stack, and needs no loop.
    index, sums = buffers["index"], problem.sums
    parts = {name: buffers[name] for name in sums.inputs if name != "index"}
    for name in parts:
        if sums.inputs[name].operand == "b":
            parts[name] = move_bits(lambda x: x[index[..., 0]], parts[name])
    is_live = segments.is_within(index, problem.groups)[..., None]
    return {
        "out": products.finish(jnp.where(is_live, _dense(dense, sums, parts), 0), problem, buffers)
    }


def contraction(
    dense: DenseProducts, problem: RaggedContraction, buffers: Arrays, config: object = None
) -> Arrays:
    sums, blocks = problem.sums, problem.k // problem.k_unit
    tile = min(-(-blocks // problem.groups), dense.tile_rows // problem.k_unit)

    def add_tile(out: jax.Array, group: jax.Array, first: jax.Array, own: jax.Array) -> jax.Array:
        def cut(x: jax.Array) -> jax.Array:
            x = lax.dynamic_slice_in_dim(x.reshape(len(x), blocks, -1), first, tile, 1)
            return jnp.where(own[None, :, None], x, 0).reshape(len(x), -1)

        parts = {
            name: move_bits(cut, buffers[name]) if "k" in x.labels else buffers[name]
            for name, x in sums.inputs.items()
            if name != "spans"
        }
        total = lax.dynamic_index_in_dim(out, group) + _dense(dense, sums, parts)[None]
        return lax.dynamic_update_slice_in_dim(out, total, group, 0)

    starts, ends = buffers["spans"].T // problem.k_unit
    out = _fold_tiles(
        add_tile, jnp.zeros(sums.out_shape, sums.out.dtype), starts, ends, tile, blocks
    )
    return {"out": products.finish(out, problem, buffers)}


def _dense(dense: DenseProducts, problem: Any, buffers: Arrays) -> jax.Array:
    kinds, shapes = (problem.a, problem.b, problem.out), {x: y.shape for x, y in buffers.items()}
    if isinstance(problem, TransposedMatmul):
        return dense.transposed(TransposedMatmul(*kinds).resized(shapes), buffers)["out"]
    epilogue = dataclasses.replace(problem.epilogue, bias_batch=())
    return dense.matmul(Matmul(*kinds, epilogue=epilogue).resized(shapes), buffers)["out"]


def _fold_tiles(
    add_tile: Callable[[jax.Array, jax.Array, jax.Array, jax.Array], jax.Array],
    out: jax.Array,
    starts: jax.Array,
    ends: jax.Array,
    tile: int,
    length: int,
) -> jax.Array:
    """Calls `add_tile(out, span, first, own)`, where `own` marks the part that is new to a span."""
    last_tiles = jnp.cumsum((ends - starts + (tile - 1)) // tile)
    first_tiles = segments.starts_of(last_tiles)

    def step(number: jax.Array, out: jax.Array) -> jax.Array:
        span = jnp.sum(last_tiles <= number, dtype=jnp.int32)
        start = starts[span] + (number - first_tiles[span]) * tile
        first = jnp.minimum(start, length - tile)
        positions = first + jnp.arange(tile, dtype=jnp.int32)
        return add_tile(out, span, first, (start <= positions) & (positions < ends[span]))

    return lax.fori_loop(jnp.int32(0), last_tiles[-1], step, out)


def lowerings(dense: DenseProducts) -> dict[type[Problem], Lowering]:
    """The lowerings of every problem, which take any format."""
    functions: dict[type[Problem], Lower] = {
        Matmul: dense.matmul,
        TransposedMatmul: dense.transposed,
        RaggedMatmul: functools.partial(ragged, dense),
        RaggedTransposedMatmul: functools.partial(ragged, dense),
        IndexedMatmul: functools.partial(indexed, dense),
        RaggedContraction: functools.partial(contraction, dense),
        Quantize: quantizing.quantize,
        Peaks: quantizing.peaks,
    }
    return heeding(functions, formats=None)
