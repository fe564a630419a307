"""The product primitives, and their derivatives."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad

from jax_mxmma._backends.backend import Arrays
from jax_mxmma._backends.xla import decoding, products, segments
from jax_mxmma._backends.xla.packing import move_bits
from jax_mxmma._core.formats import F32, I32, WIDE_FLOATS, Element
from jax_mxmma._core.problem import Problem, Shape
from jax_mxmma._core.products import Epilogue, Matmul, Product, TransposedMatmul
from jax_mxmma._rules import sharding
from jax_mxmma._rules.operand import NO_GRADIENT, Operand
from jax_mxmma._rules.primitive import LocalCall, bind, define_primitive, named
from jax_mxmma._rules.quantize import local_quantize

_BIAS_TYPES = (*WIDE_FLOATS, I32)
P = TypeVar("P", bound=Product)
M = TypeVar("M", bound=Matmul)


@dataclasses.dataclass(frozen=True)
class Options:
    """The static arguments of a product. Of `config`, the rules read only `clamp`."""

    out: Element
    implementation: str | None = None
    config: object = None

    def run(self, primitive: Primitive, problem: Problem, buffers: Arrays) -> jax.Array:
        chosen = {"implementation": self.implementation, "config": self.config}
        return bind(primitive, problem, buffers, **chosen)["out"].astype(self.out.dtype)


def dense_product(
    a: Operand, b: Operand, options: Options, bias: jax.Array | None = None
) -> jax.Array:
    """`a @ b.mT + bias` of padded operands, with leading dimensions that broadcast."""
    buffers = a.buffers("a") | b.buffers("b") | ({} if bias is None else {"bias": bias})
    fields = describe(a, b, options, bias)
    problem = Matmul(**fields, sparse=b.index is not None, inner_axes=b.inner_axes)
    return options.run(matmul_p, problem, _of_one_rank(buffers))


def across_product(a: jax.Array, b: Operand, options: Options) -> jax.Array:
    """`a @ b` of a wide float and a padded operand, likewise."""
    formats = Operand.plain(a).format, b.format
    problem = TransposedMatmul(*formats, options.out, inner_axes=b.inner_axes)
    return options.run(transposed_matmul_p, problem, _of_one_rank({"a": a} | b.buffers("b")))


def _of_one_rank(buffers: Arrays) -> Arrays:
    rank = max(x.ndim for x in buffers.values())
    return {name: lax.expand_dims(x, range(rank - x.ndim)) for name, x in buffers.items()}


def describe(a: Operand, b: Operand, options: Options, bias: jax.Array | None) -> dict[str, Any]:
    """The fields of a `Matmul` that are not sizes."""
    bias_type = None if bias is None else next(x for x in _BIAS_TYPES if x.dtype == bias.dtype)
    row_scales = a.source.has_row_scales if a.source else a.global_scale is not None
    return {
        "a": a.source.format.in_products if a.source else a.format,
        "a_source": a.source,
        "b": b.format,
        "out": I32 if a.format.is_plain_integer else options.out,
        "clamp": bool(getattr(options.config, "clamp", False)),
        "epilogue": Epilogue(row_scales, b.global_scale is not None, bias_type),
    }


def spread_like(x: jax.Array, out: jax.Array) -> jax.Array:
    """A term of the tangent of `out`. It spreads in float32, so its gradient is summed in that."""
    if x.shape != out.shape:
        x = jnp.broadcast_to(x.astype(jnp.float32), out.shape)
    return sharding.vary_together((x.astype(out.dtype), out))[0]


def fold_shared_batches(shape: Shape, g: jax.Array, other: Any) -> tuple[jax.Array, Any]:
    """Moves into the contraction of `g @ other` the batch axes along which `shape` was broadcast.

    That sums the gradient over them, without making one for each batch element.
    """
    shared = [i for i, size in enumerate(shape[:-2]) if size != g.shape[i]]

    def fold_into(x: jax.Array, axis: int) -> jax.Array:
        x = jnp.broadcast_to(x, [g.shape[i] if i in shared else n for i, n in enumerate(x.shape)])
        sizes = [1 if i in shared else size for i, size in enumerate(x.shape)]
        sizes[axis] *= math.prod(x.shape[i] for i in shared)
        return jnp.moveaxis(x, shared, range(axis - len(shared), axis)).reshape(sizes)

    if not shared:
        return g, other
    return fold_into(g, -1), jax.tree.map(lambda x: move_bits(fold_into, x, -2), other)


def _local_matmul(call: LocalCall, problem: Matmul, buffers: Arrays) -> Arrays:
    shared = np.broadcast_shapes(problem.b_batch, problem.epilogue.bias_batch)
    out = finished(call, *_as_more_rows(*ready_to_join(call, problem, buffers, 0), shared))
    return {"out": out.reshape(problem.out_shape)}


def _as_more_rows(problem: P, buffers: Arrays, shared: Shape) -> tuple[P, Arrays]:
    """Trailing batch dimensions along which the weights are `shared` are only more rows."""
    rank = max((i + 1 for i, size in enumerate(shared) if size != 1), default=0)
    buffers = {
        name: x.reshape(*x.shape[:rank], math.prod(x.shape[rank:-1]), x.shape[-1])
        for name, x in buffers.items()
    }
    inner_axes = max(problem.inner_axes - (len(shared) - rank), 0)
    local = problem.resized({name: x.shape for name, x in buffers.items()})
    return dataclasses.replace(local, inner_axes=inner_axes), buffers


def ready_to_join(call: LocalCall, problem: M, buffers: Arrays, rank: int) -> tuple[M, Arrays]:
    """Rounds `a` now, if its matrices from batch axis `rank` on each have a scale of their own."""
    has_scale = problem.a_source and problem.a_source.format.shares_scales
    if has_scale and math.prod(problem.a_batch[rank:]) > 1:
        return _rounded_first(call, problem, buffers)
    return problem, buffers


def _rounded_first(call: LocalCall, problem: M, buffers: Arrays) -> tuple[M, Arrays]:
    assert problem.a_source
    call = dataclasses.replace(call, config=None)
    rows = local_quantize(call, problem.quantizing, {"x": buffers["a"]})
    a = Operand.among(rows, "rows", problem.a_source.format).padded()
    return problem.rounded, buffers | a.buffers("a")


def _run(call: LocalCall, problem: Matmul, buffers: Arrays) -> jax.Array:
    """A kernel may round `a` itself, unless other devices have a say in its scales."""
    if source := problem.a_source:
        shared = "k" * source.rounding.spans_lines + "m" * source.format.shares_scales
        if not call.axes(shared) and (outputs := call.run_at_once(problem, buffers)):
            return outputs["out"]
        problem, buffers = _rounded_first(call, problem, buffers)
    return call.run(problem, buffers)["out"]


def finished(call: LocalCall, problem: Matmul, buffers: Arrays) -> jax.Array:
    """One device's result. Bias and rounding come afterwards where devices add up their sums.

    They also do where sums saturate, since a kernel's addition of the bias would wrap around.
    """
    if call.axes("k") or problem.k == 0 or (problem.clamp and problem.epilogue.bias):
        sums = _run(call, problem.sums, {name: buffers[name] for name in problem.sums.inputs})
        return products.finish(lax.psum(sums, call.axes("k")), problem, buffers)
    return _run(call, problem, buffers)


def bias_term(bias: jax.Array, groups: Arrays | None, stack: int, rows: int) -> jax.Array:
    """What `bias` adds to each row. With `groups`, it has a row for each matrix of a `stack`."""
    if not groups:
        return bias
    matrix = segments.matrix_of_results(groups, rows)
    return segments.pick(bias[:, 0].astype(jnp.float32), matrix, stack)


def linear_jvp(primitive: Primitive) -> Callable[..., Any]:
    """The rule of a product that is linear in each plain operand."""

    def jvp(primals: Any, tangents: Any, *, problem: Any, **params: Any) -> Any:
        buffers, terms = named(problem.inputs, primals), []
        out = bind(primitive, problem, buffers, **params)["out"]
        unbiased = problem
        if buffers.pop("bias", None) is not None:
            unbiased = dataclasses.replace(problem.sums, out=problem.out)
        for name, tangent in named(problem.inputs, tangents).items():
            if type(tangent) is ad.Zero or tangent.dtype == jax.dtypes.float0:
                continue
            if name == "bias":
                groups = {x: buffers[x] for x, y in problem.inputs.items() if y.operand == "groups"}
                term = bias_term(tangent, groups, len(buffers["b"]), problem.m)
            elif getattr(problem, problem.inputs[name].operand).scale:
                raise TypeError(NO_GRADIENT)
            else:
                term = bind(primitive, unbiased, buffers | {name: tangent}, **params)["out"]
            terms.append(spread_like(term, out))
        zero = ad.Zero(jax.typeof(out).to_tangent_aval())
        return [out], [sum(terms[1:], terms[0]) if terms else zero]

    return jvp


def _matmul_transpose(
    cotangents: Any, *operands: Any, problem: Matmul, implementation: str | None, config: object
) -> list[jax.Array | None]:
    buffers = named(problem.inputs, operands)
    a = Operand.among(buffers, "a", problem.a)
    b = Operand.among(buffers, "b", problem.b, problem.inner_axes)
    g = widened(ad.instantiate_zeros(cotangents[0]))
    name = "a" if ad.is_undefined_primal(a.data) else "b"
    shape, dtype = problem.inputs[name].shape, problem.inputs[name].dtype
    options = Options(gradient_element(dtype), implementation)
    if name == "b":
        gradient = _pull_back(g.mT, a, shape, options)
        gradient = gradient if b.index is None else decoding.select_kept(gradient, b.index)
    else:
        if b.index is not None:
            b = Operand.plain(decoding.densify(widened(b.data), b.index))
        gradient = _pull_back(g, b, shape, options)
    return [gradient.astype(dtype) if each == name else None for each in problem.inputs]


def widened(x: jax.Array) -> jax.Array:
    """`x` in float32, unless it is in bfloat16, which some platforms multiply more quickly."""
    return x if x.dtype == jnp.bfloat16 else x.astype(jnp.float32)


def gradient_element(dtype: np.dtype[Any]) -> Element:
    """What a product gives for the gradient of an array of `dtype`, which may be narrower."""
    return next((x for x in WIDE_FLOATS if x.dtype == dtype), F32)


def _pull_back(g: jax.Array, x: Operand, shape: Shape, options: Options) -> jax.Array:
    """`g @ x`, summed over the batch dimensions along which `shape` was broadcast."""
    return across_product(*fold_shared_batches(shape, g, x), options)


def _local_transposed(call: LocalCall, problem: TransposedMatmul, buffers: Arrays) -> Arrays:
    out = summed_across(call, *_as_more_rows(problem, buffers, problem.b_batch))
    return {"out": out.reshape(problem.outputs["out"].shape)}


def summed_across(call: LocalCall, problem: TransposedMatmul, buffers: Arrays) -> jax.Array:
    """One device's result. Where devices add up their sums, rounding comes afterwards."""
    sums = dataclasses.replace(problem, out=F32) if call.axes("n") else problem
    return lax.psum(call.run(sums, buffers)["out"], call.axes("n")).astype(problem.out.dtype)


def _transposed_transpose(
    cotangents: Any,
    *operands: Any,
    problem: TransposedMatmul,
    implementation: str | None,
    config: None,
) -> list[jax.Array | None]:
    buffers = named(problem.inputs, operands)
    cotangent = Operand.plain(ad.instantiate_zeros(cotangents[0]))
    if ad.is_undefined_primal(buffers["b"]):
        b = problem.inputs["b"]
        b_bar = _pull_back(buffers["a"].mT, cotangent, b.shape, Options(F32, implementation))
        return [None, b_bar.astype(b.dtype)]
    rows = Operand.among(buffers, "b", problem.b, problem.inner_axes)
    a_bar = dense_product(cotangent, rows, Options(F32, implementation))
    shared = [i for i, size in enumerate(problem.a_batch) if size != a_bar.shape[i]]
    a_bar = a_bar.sum(shared, keepdims=True).astype(problem.a.element.dtype)
    return [a_bar if name == "a" else None for name in problem.inputs]


matmul_p = define_primitive("mxmma_matmul", _local_matmul)
ad.primitive_jvps[matmul_p] = linear_jvp(matmul_p)
ad.primitive_transposes[matmul_p] = _matmul_transpose

transposed_matmul_p = define_primitive("mxmma_transposed_matmul", _local_transposed)
ad.primitive_jvps[transposed_matmul_p] = linear_jvp(transposed_matmul_p)
ad.primitive_transposes[transposed_matmul_p] = _transposed_transpose
