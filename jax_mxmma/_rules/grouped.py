"""The primitives of the grouped products: their shards, batching and derivatives."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jax_mxmma._backends.backend import Arrays
from jax_mxmma._backends.xla import segments
from jax_mxmma._core.formats import F32, PLAIN_FORMATS
from jax_mxmma._core.grouped import (
    IndexedMatmul,
    Ragged,
    RaggedContraction,
    RaggedMatmul,
    RaggedTransposedMatmul,
    Stacked,
)
from jax_mxmma._rules import product as dense
from jax_mxmma._rules.operand import Operand
from jax_mxmma._rules.primitive import LocalCall, bind, define_primitive, leading, named
from jax_mxmma._rules.product import Options


def grouped_product(
    a: Operand, b: Operand, options: Options, bias: jax.Array | None, groups: Arrays
) -> jax.Array:
    """The product of padded operands, of the kind whose table `groups` is."""
    buffers = a.buffers("a") | b.buffers("b") | groups | ({} if bias is None else {"bias": bias})
    primitive, kind = next(row for table, row in _KINDS.items() if table in groups)
    return options.run(primitive, kind(**dense.describe(a, b, options, bias)), buffers)


def grouped_across(a: jax.Array, b: Operand, options: Options, table: Arrays) -> jax.Array:
    """Each row of `a` times its own matrix of a padded stack, across the blocks of that."""
    problem = RaggedTransposedMatmul(Operand.plain(a).format, b.format, options.out)
    return options.run(transposed_p, problem, {"a": a} | b.buffers("b") | table)


def aligned_rows(x: jax.Array, source: jax.Array) -> jax.Array:
    """The rows of `x` as `segments.aligned` lays them out, with zeros between the groups."""
    return x.at[source].get(mode="fill", fill_value=0)


def fold_examples(
    values: Mapping[str, jax.Array], dims: Mapping[str, int | None], size: int
) -> Arrays:
    """Makes one product of all the examples of a `vmap`: their rows follow one another."""
    rows, groups = _unmapped_length(values, dims, "a"), _unmapped_length(values, dims, "b")
    stack = [name for name in values if name.startswith("b")]
    has_own_stacks = any(dims[name] is not None for name in stack)
    folded = {}
    for name, x in values.items():
        if name in stack and not has_own_stacks:
            folded[name] = x
            continue
        is_indexed = "index" in values and name not in stack
        needs_all = dims[name] is not None or (name == "index" and has_own_stacks)
        if name.startswith("a"):
            needs_all = any(dims[part] is not None for part in values if part.startswith("a"))
        x = leading(x, dims[name], size if needs_all or not is_indexed else 1)
        if name == "ends":
            x += lax.broadcasted_iota(jnp.int32, x.shape, 0) * rows
        elif name in ("index", "matrices") and has_own_stacks:
            example = lax.broadcasted_iota(jnp.int32, x.shape, 0)
            x = jnp.where(segments.is_within(x, groups), x + example * groups, -1)
        elif name == "bias":
            x = jnp.broadcast_to(x, (size, groups, *x.shape[2:]))
        folded[name] = x if is_indexed else x.reshape(size * x.shape[1], *x.shape[2:])
    return folded


def _unmapped_length(values: Mapping[str, Any], dims: Mapping[str, int | None], name: str) -> int:
    return values[name].shape[dims[name] == 0]


def _batch_stacked(
    primitive: Primitive, axis: Any, operands: Sequence[Any], dims: Sequence[Any], **params: Any
) -> Any:
    if all(dim is None for dim in dims):
        return primitive.bind(*operands, **params), [None]
    mapped = named(params["problem"].inputs, dims)
    # Folding would copy a shared stack for each bias.
    if axis.size == 0 or (mapped["b"] is None and mapped.get("bias") is not None):
        return _batch_in_turn(primitive, axis, operands, dims, **params)
    problem = params.pop("problem")
    folded = fold_examples(named(problem.inputs, operands), mapped, axis.size)
    out = bind(primitive, problem, folded, **params)["out"]
    return [out.reshape(axis.size, *problem.outputs["out"].shape)], [0]


def _batch_in_turn(primitive: Primitive, _: Any, operands: Any, dims: Any, **params: Any) -> Any:
    mapped = {i: leading(operands[i], dim, 1) for i, dim in enumerate(dims) if dim is not None}

    def run(example: dict[int, jax.Array]) -> Any:
        return primitive.bind(*(example.get(i, x) for i, x in enumerate(operands)), **params)

    return (lax.map(run, mapped), [0]) if mapped else (run({}), [None])


def _own_table(call: LocalCall, problem: Stacked, buffers: Arrays) -> Arrays:
    """The buffers, with a table that counts from this device's first row and first matrix."""
    own = dict(buffers)
    if call.axes("g"):
        name = "index" if "index" in buffers else "matrices"
        own[name] = jnp.maximum(buffers[name], -1) - call.start("g", problem.groups)
    if call.axes("m") and "ends" in buffers:
        own["ends"] = jnp.clip(buffers["ends"] - call.start("m", problem.m), 0, problem.m)
    return own


def _local_ragged(call: LocalCall, problem: RaggedMatmul, buffers: Arrays) -> Arrays:
    out = dense.finished(call, problem, _own_table(call, problem, buffers))
    return {"out": lax.psum(out, call.axes("g"))}


def _local_indexed(call: LocalCall, problem: IndexedMatmul, buffers: Arrays) -> Arrays:
    # Trailing batch dimensions that share an index are only more rows.
    rank = max((i + 1 for i, size in enumerate(problem.index_batch) if size != 1), default=0)
    problem, buffers = dense.ready_to_join(call, problem, _own_table(call, problem, buffers), rank)
    for name, x in problem.inputs.items():
        if x.operand == "a":
            rows = math.prod(x.shape[rank:-1])
            buffers[name] = buffers[name].reshape(*x.shape[:rank], rows, x.shape[-1])
    buffers["index"] = buffers["index"].reshape(*problem.index_batch[:rank], 1)
    local = problem.resized({name: x.shape for name, x in buffers.items()})
    out = dense.finished(call, local, buffers).reshape(problem.out_shape)
    return {"out": lax.psum(out, call.axes("g"))}


def _local_transposed(call: LocalCall, problem: RaggedTransposedMatmul, buffers: Arrays) -> Arrays:
    out = dense.summed_across(call, problem, _own_table(call, problem, buffers))
    return {"out": lax.psum(out, call.axes("g"))}


def _local_contraction(call: LocalCall, problem: RaggedContraction, buffers: Arrays) -> Arrays:
    if call.axes("k"):
        spans = jnp.clip(buffers["spans"] - call.start("k", problem.k), 0, problem.k)
        buffers = buffers | {"spans": spans}
    return {"out": dense.finished(call, problem, buffers)}


def _indexed_transpose(
    cotangents: Any, *operands: Any, problem: IndexedMatmul, **params: Any
) -> list[jax.Array | None]:
    """Transposes the same product with its entries sorted, so that each matrix is met once."""
    buffers = named(problem.inputs, operands)
    name = "a" if ad.is_undefined_primal(buffers["a"]) else "b"
    aval, dtype = buffers[name].aval, problem.inputs[name].dtype
    if name == "a":
        # The gradient of a row that several entries share is summed in float32.
        problem = dataclasses.replace(problem, a=PLAIN_FORMATS["float32"])
        aval = aval.update(dtype=F32.dtype)

    def linear(x: jax.Array) -> jax.Array:
        ragged = functools.partial(bind, ragged_p, **params)
        return segments.by_sorting(problem, buffers | {name: x}, ragged)["out"]

    g = ad.instantiate_zeros(cotangents[0])
    (gradient,) = jax.linear_transpose(linear, aval)(g)
    return [gradient.astype(dtype) if each == name else None for each in problem.inputs]


def _ragged_transpose(
    cotangents: Any, *operands: Any, problem: Ragged, implementation: str | None, config: object
) -> list[jax.Array | None]:
    buffers, options = named(problem.inputs, operands), Options(F32, implementation)
    a, b = Operand.among(buffers, "a", problem.a), Operand.among(buffers, "b", problem.b)
    table = {name: buffers[name] for name in ("ends", "matrices")}
    g = dense.widened(ad.instantiate_zeros(cotangents[0]))
    name = "a" if ad.is_undefined_primal(a.data) else "b"
    is_transposed = isinstance(problem, RaggedTransposedMatmul)
    if name == "b":
        source, spans = segments.aligned(table, problem.groups, problem.m)
        rows = a.data if a.data.dtype == jnp.bfloat16 else a.values()
        pair = [Operand.plain(aligned_rows(x, source).T) for x in (g, rows)]
        left, right = pair[::-1] if is_transposed else pair
        gradient = grouped_product(left, right, options, None, {"spans": spans})
    elif is_transposed:
        gradient = grouped_product(Operand.plain(g), b, options, None, table)
    else:
        rounded = Options(dense.gradient_element(problem.inputs["a"].dtype), implementation)
        gradient = grouped_across(g, b, rounded, table)
    dtype = problem.inputs[name].dtype
    return [gradient.astype(dtype) if each == name else None for each in problem.inputs]


def _contraction_transpose(
    cotangents: Any,
    *operands: Any,
    problem: RaggedContraction,
    implementation: str | None,
    config: object,
) -> list[jax.Array | None]:
    buffers, g = named(problem.inputs, operands), ad.instantiate_zeros(cotangents[0])
    name, other = ("a", "b") if ad.is_undefined_primal(buffers["a"]) else ("b", "a")
    values = Operand.among(buffers, other, getattr(problem, other)).values()
    # Spans follow one another, so their ends are those of segments.
    ends = jnp.append(buffers["spans"][:, 1], jnp.int32(problem.k))
    table = {"ends": ends, "matrices": jnp.arange(len(ends), dtype=jnp.int32)}
    rows, stack = (Operand.plain(x).padded() for x in (values.T, g if name == "a" else g.mT))
    gradient = grouped_product(rows, stack, Options(F32, implementation), None, table).T
    dtype = problem.inputs[name].dtype
    return [gradient.astype(dtype) if each == name else None for each in problem.inputs]


ragged_p = define_primitive("mxmma_ragged_matmul", _local_ragged)
indexed_p = define_primitive("mxmma_indexed_matmul", _local_indexed)
transposed_p = define_primitive("mxmma_ragged_transposed_matmul", _local_transposed)
contraction_p = define_primitive("mxmma_ragged_contraction", _local_contraction)
_KINDS = {
    "ends": (ragged_p, RaggedMatmul),
    "index": (indexed_p, IndexedMatmul),
    "spans": (contraction_p, RaggedContraction),
}

for _each in (ragged_p, indexed_p, transposed_p):
    batching.fancy_primitive_batchers[_each] = functools.partial(_batch_stacked, _each)
batching.fancy_primitive_batchers[contraction_p] = functools.partial(_batch_in_turn, contraction_p)
for _each in (ragged_p, indexed_p, transposed_p, contraction_p):
    ad.primitive_jvps[_each] = dense.linear_jvp(_each)
ad.primitive_transposes[indexed_p] = _indexed_transpose
ad.primitive_transposes[ragged_p] = ad.primitive_transposes[transposed_p] = _ragged_transpose
ad.primitive_transposes[contraction_p] = _contraction_transpose
