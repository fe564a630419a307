"""The quantising primitive."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_mxmma._backends.backend import Arrays
from jax_mxmma._backends.xla import segments
from jax_mxmma._core import compat
from jax_mxmma._core.formats import PLAIN_FORMATS
from jax_mxmma._core.problem import Problem
from jax_mxmma._core.rounding import Peaks, Quantize, Rounding
from jax_mxmma._rules.operand import Operand, refuse_gradient
from jax_mxmma._rules.primitive import LocalCall, bind, define_primitive, named

# A random key or its `key_words`, if anything is drawn.
Key = jax.Array | None


def key_words(key: jax.Array | None, rank: int) -> jax.Array | None:
    """A key as kernels take it: two words, in an array of the operands' rank."""
    if key is None:
        return None
    words = jax.random.key_data(key)
    words = words if words.shape == (2,) else jax.random.bits(key, (2,), jnp.uint32)
    return lax.expand_dims(words, range(rank - 1))


def rounded(
    x: jax.Array,
    rows: Rounding | None,
    columns: Rounding | None,
    implementation: str | None,
    **tables: jax.Array | None,
) -> tuple[Operand | None, Operand | None]:
    """`x` and its transpose, quantised in one read and padded as a product takes them.

    Args:
      tables: those of `key`, `rows_seeds` and `columns_seeds` that the roundings need, and `cuts`
        if blocks restart down the columns.
    """
    if not rows and not columns:
        return None, None
    rows, columns = (each and each.for_values(x.dtype) for each in (rows, columns))
    given = {name: x for name, x in tables.items() if x is not None} | {"x": refuse_gradient(x)}
    runs = given["cuts"].shape[-1] - 1 if columns and "cuts" in given else 0
    problem = Quantize(PLAIN_FORMATS[x.dtype.name].element, x.shape, rows, columns, runs=runs)
    given = _inputs_of(problem, given)
    batch = np.broadcast_shapes(*(x.shape[:-2] for x in given.values()))
    buffers = {name: jnp.broadcast_to(x, (*batch, *x.shape[-2:])) for name, x in given.items()}
    if "origin" in problem.inputs:
        # One matrix lies below another, so that each has its own draws.
        tops = np.arange(math.prod(batch)).reshape(*batch, 1, 1) * problem.places
        buffers["origin"] = jnp.asarray((tops * [1, 0]).astype(np.uint32))
    outputs = bind(quantize_p, problem, buffers, implementation=implementation)
    results = {x: Operand.among(outputs, x, each.format) for x, each in problem.roundings.items()}
    return results.get("rows"), results.get("columns")


def _inputs_of(problem: Problem, buffers: Arrays) -> Arrays:
    return {name: x for name, x in buffers.items() if name in problem.inputs}


def local_quantize(call: LocalCall, problem: Quantize, buffers: Arrays) -> Arrays:
    placed = buffers
    if "origin" in buffers and call.axes("mk"):
        corner = [*map(call.start, "mk", problem.shape[-2:])]
        placed = buffers | {"origin": buffers["origin"] + jnp.array(corner, jnp.uint32)}
    if problem.runs:
        rows = problem.rows
        is_local = not (
            call.axes("m") or (rows and (rows.spans_lines or rows.format.shares_scales))
        )
        outputs = is_local and call.run_at_once(problem, placed)
        return outputs or _direction_by_direction(call, problem, buffers)
    if problem.first_pass:
        return _with_peaks(call, problem, problem.first_pass, placed)
    return _without_peaks(call, problem, placed)


def _direction_by_direction(call: LocalCall, problem: Quantize, buffers: Arrays) -> Arrays:
    """Quantises the columns from a copy of all rows, which is laid out in runs."""
    x, outputs = buffers["x"], {}
    if problem.rows:
        rows = problem.without("columns")
        outputs = local_quantize(call, rows, _inputs_of(rows, buffers))
    if call.axes("m"):
        x = lax.all_gather(x, call.axes("m"), axis=x.ndim - 2, tiled=True)
        call = dataclasses.replace(call, split=tuple(each for each in call.split if each[0] != "m"))
    x = segments.in_runs(x, buffers["cuts"])
    columns = Quantize(problem.input, x.shape, columns=problem.columns)
    return outputs | local_quantize(call, columns, _inputs_of(columns, buffers | {"x": x}))


def _with_peaks(call: LocalCall, problem: Quantize, first_pass: Peaks, buffers: Arrays) -> Arrays:
    known = {f"{x}_peaks": problem.roundings[x].peak or 0.0 for x in first_pass.roundings}
    pooled = {
        name: call.axes("".join({*"mk"} - {*x.labels})) for name, x in first_pass.outputs.items()
    }
    is_alone = not any([*known.values(), *pooled.values()])
    alone = dataclasses.replace(problem, finds_peaks=True)
    if is_alone and (out := call.run_at_once(alone, buffers)):
        return out
    peaks = {
        name: jnp.full_like(x, known[name]) if known[name] else lax.pmax(x, pooled[name])
        for name, x in call.run(first_pass, _inputs_of(first_pass, buffers)).items()
    }
    return call.run(dataclasses.replace(problem, has_peaks=True), buffers | peaks)


def _without_peaks(call: LocalCall, problem: Quantize, buffers: Arrays) -> Arrays:
    by_rows_alone = problem.rows and not (problem.columns or problem.rows.format.shares_scales)
    if problem.batch and by_rows_alone and "key" not in buffers:
        # A batch is then only more rows, which fill a kernel's tiles better.
        rows = math.prod(problem.shape[:-1])
        buffers = {name: x.reshape(rows, x.shape[-1]) for name, x in buffers.items()}
        outputs = call.run(problem.resized({"x": buffers["x"].shape}), buffers)
        return {name: x.reshape(problem.outputs[name].shape) for name, x in outputs.items()}
    return call.run(problem, buffers)


def _drop_unused(used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    """A direction whose results nothing reads is not computed."""
    equation = rest[-1]  # JAX 0.12 passes the live inputs before it.
    problem = equation.params["problem"]
    read = [name for name, is_used in named(problem.outputs, used).items() if is_used]
    if not read:
        return [False] * len(problem.inputs), None
    unread = [x for x in problem.roundings if not any(name.startswith(x) for name in read)]
    smaller = problem.without(*unread) if unread else problem
    variables = named(problem.buffers, [*equation.invars, *equation.outvars])
    return [name in smaller.inputs for name in problem.inputs], equation.replace(
        invars=[variables[name] for name in smaller.inputs],
        outvars=[variables[name] for name in smaller.outputs],
        params=equation.params | {"problem": smaller},
    )


quantize_p = define_primitive("mxmma_quantize", local_quantize)
compat.dce_rules[quantize_p] = _drop_unused
