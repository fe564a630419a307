"""What the plugin must compile: every public call and preset, on the arrays of one layer."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

import jax_mxmma as mx


class Arrays(NamedTuple):
    x: jax.Array  # [tokens, inputs]
    w: jax.Array  # [outputs, inputs]
    g: jax.Array  # [tokens, outputs], the gradient of the result
    ids: jax.Array  # [tokens]
    key: jax.Array


class Layer(NamedTuple):
    tokens: int
    inputs: int
    outputs: int

    def __str__(self):
        return "x".join(map(str, self))

    def arrays(self):
        m, k, n = self
        matrices = (jax.ShapeDtypeStruct(x, jnp.bfloat16) for x in ((m, k), (n, k), (m, n)))
        ids = jax.ShapeDtypeStruct((m,), jnp.int32)
        return Arrays(*matrices, ids, jax.eval_shape(jax.random.key, 0))


class Case(NamedTuple):
    kernels: int  # How many of its launches are ours, apart from those that expand operands.
    function: Callable
    arguments: Callable  # From `Arrays` to the function's arguments. This part is not compiled.
    specs: tuple[P, ...] | None = None  # Shards the arguments over four devices.


def matmul(x, w, **options):
    return mx.scaled_matmul(x, None, w, None, **options)


def dot(x, w, key=None, **options):
    return mx.dot_general(x, w, (((1,), (1,)), ((), ())), key=key, **options)


def flax_dot(x, w, key=None, **options):
    return mx.dot_general(x, w, (((1,), (0,)), ((), ())), key=key, **options)


def step(product, **options):
    """A layer's result and both its gradients."""

    def run(x, w, g, *rest):
        out, backward = jax.vjp(lambda x, w: product(x, w, *rest, **options), x, w)
        return out, backward(g.astype(out.dtype))

    return run


def training(kernels, specs=None, **options):
    return Case(kernels, step(dot, **options), lambda t: (t.x, t.w, t.g, t.key), specs)


def stored(x_format, w_format):
    """The arguments `x` and `w`, each quantised beforehand if it has a format."""
    return lambda t: (mx.quantize(t.x, x_format) if x_format else t.x, mx.quantize(t.w, w_format))


def generating(format):
    def arguments(t):
        return t.x[:1], mx.quantize(t.w, format)

    return Case(1, partial(matmul, a_format=format), arguments)


def gradient_and_experts(t):
    stack = jnp.broadcast_to(t.w, (EXPERTS, *t.w.shape))
    return t.g, mx.quantize(stack, "mxfp4"), t.ids[:EXPERTS]


def attention(contracted):
    """One token's product with that axis of a cache `[batch, position, head, size]`."""

    def run(x, cache):
        numbers = ((3,), (contracted,)), ((0, 1), (0, 2))
        return mx.dot_general(x, cache, numbers, recipe=mx.Recipe(None))

    def arguments(t):
        cache = jnp.zeros((2, len(t.x), 8, 128), t.x.dtype)
        return jnp.zeros((2, 8, 4, cache.shape[contracted]), t.x.dtype), mx.quantize(cache, "mxfp8")

    return Case(1, run, arguments)


def quantizing(format, axis, random=False, kernels=1):
    def run(x, key):
        return mx.quantize(x, format, axis=axis, key=key if random else None)

    return Case(kernels, run, lambda t: (t.x, t.key))


def experts(call, routing, **options):
    """A call on `x` and a stack of `EXPERTS` matrices like `w` in MXFP4, with a bias."""

    def run(x, w, bias, table):
        return call(x, None, w, None, table, bias=bias, **options)

    def arguments(t):
        x, table = routing(t)
        stack = jnp.broadcast_to(t.w, (EXPERTS, *t.w.shape))
        return x, mx.quantize(stack, "mxfp4"), stack[..., 0], table

    return run, arguments


def sorted_rows(t):
    return t.x, t.ids[:EXPERTS]


def one_token(t):
    return t.x[:1, None, None], t.ids[None, :4]


def ragged_training(kernels, recipe):
    def dot(x, w, sizes, key):
        return mx.ragged_dot(x, w, sizes, recipe=recipe, key=key)

    def arguments(t):
        stack = jnp.broadcast_to(t.w.T, (EXPERTS, *t.w.T.shape))
        return t.x, stack, t.g, t.ids[:EXPERTS], t.key

    return Case(kernels, step(dot), arguments)


EXPERTS = 32
PRESETS = {
    "mxfp8": 6,
    "mxfp6": 6,
    "mxfp4": 6,
    "mxfp4_deterministic": 6,
    "nvfp4": 9,
    "fp8_blockwise": 6,
}
CASES = {
    **{f"train_{name}": training(count, recipe=name) for name, count in PRESETS.items()},
    "train_xla": training(0, implementation="xla"),
    "train_flax": Case(6, step(flax_dot, recipe="mxfp4"), lambda t: (t.x, t.w.T, t.g, t.key)),
    "train_sharded": training(6, specs=(P("devices"), P(), P("devices"), P())),
    "dot_general": Case(3, dot, lambda t: (t.x, t.w)),
    "dot_general_stored": Case(2, dot, stored(None, "mxfp4")),
    "matmul_leaves": Case(
        1, mx.scaled_matmul, lambda t: (*mx.quantize(t.x, "mxfp8"), *mx.quantize(t.w, "mxfp4"))
    ),
    "matmul_mxfp6": Case(1, matmul, stored("mxfp6_e3m2", "mxfp6_e2m3")),
    "matmul_nvfp4": Case(1, matmul, stored("nvfp4", "nvfp4")),
    "matmul_weight_only": Case(1, matmul, stored(None, "mxint8")),
    "matmul_in_panels": Case(
        1,
        partial(matmul, config=mx.KernelConfig(expand="b")),
        lambda t: (t.x, mx.quantize(jnp.tile(t.w, (20, 1)), "mxfp8")),
    ),
    "matmul_plain": Case(1, matmul, lambda t: (t.x.astype(jnp.int8), t.w.astype(jnp.int4))),
    "matmul_one_row": Case(1, matmul, lambda t: (t.x[:1], mx.quantize(t.w, "mxfp4"))),
    "matmul_16_rows": Case(
        1,
        lambda x, w, bias: matmul(x, w, bias=bias, preferred_element_type=jnp.bfloat16),
        lambda t: (mx.quantize(t.x[:16], "nvfp4"), mx.quantize(t.w, "nvfp4"), t.w[:, 0]),
    ),
    "matmul_a_format": Case(2, partial(matmul, a_format="mxfp4"), stored(None, "mxfp4")),
    "matmul_a_format_nvfp4": Case(3, partial(matmul, a_format="nvfp4"), stored(None, "nvfp4")),
    "matmul_a_format_one_row": generating("mxfp4"),
    "matmul_a_format_nvfp4_one_row": generating("nvfp4"),
    "matmul_xla": Case(0, partial(matmul, implementation="xla"), stored("mxfp8", "mxfp4")),
    "matmul_gradients": Case(
        5, step(matmul, a_format="mxfp8", b_format="mxfp4"), lambda t: (t.x, t.w, t.g)
    ),
    "quantize_mxfp8_rows": quantizing("mxfp8", 1),
    "quantize_mxfp8_columns": quantizing("mxfp8", 0),
    "quantize_mxfp6_rows_random": quantizing("mxfp6_e2m3", 1, random=True),
    "quantize_mxfp4_columns_random": quantizing("mxfp4", 0, random=True),
    "quantize_mxint8_columns": quantizing("mxint8", 0),
    "quantize_nvfp4_rows": quantizing("nvfp4", 1, kernels=2),
    "quantize_nvfp4_columns": quantizing("nvfp4", 0, kernels=2),
    "quantize_nvfp4_columns_random": quantizing("nvfp4", 0, random=True, kernels=2),
    "quantize_fp8_row": quantizing("fp8_row", 1),
    "quantize_fp8_row_columns": quantizing("fp8_row", 0, kernels=2),
    "quantize_fp8_tensor": quantizing("fp8_tensor", 1, kernels=2),
    "quantize_int8_row": quantizing("int8_row", 1),
    "quantize_uint4_columns": quantizing("uint4_1x64", 0),
    "quantize_xla_columns": Case(
        0, partial(mx.quantize, format="mxfp8", axis=0, implementation="xla"), lambda t: (t.x,)
    ),
    "dequantize_rows": Case(0, mx.dequantize, lambda t: (mx.quantize(t.w, "nvfp4"),)),
    "dequantize_columns": Case(0, mx.dequantize, lambda t: (mx.quantize(t.w, "mxfp8", axis=0),)),
    "dequantize_transposed": Case(
        0, lambda q: mx.dequantize(q).T, lambda t: (mx.quantize(t.w, "mxfp8"),)
    ),
    "sparsify": Case(0, mx.sparsify, lambda t: (t.w,)),
    "densify": Case(0, mx.densify, lambda t: mx.sparsify(t.w)),
    "sparse_matmul": Case(1, mx.sparse_matmul, lambda t: (t.x, *mx.sparsify(t.w))),
    "sparse_gradients": Case(
        1, step(mx.sparse_matmul), lambda t: (t.x, mx.sparsify(t.w)[0], t.g, mx.sparsify(t.w)[1])
    ),
    "index": Case(0, lambda q, ids: (q[ids], q[2:5]), lambda t: (mx.quantize(t.w, "mxfp8"), t.ids)),
    "grouped": Case(1, *experts(mx.grouped_matmul, sorted_rows)),
    "grouped_a_format": Case(2, *experts(mx.grouped_matmul, sorted_rows, a_format="mxfp8")),
    "gather": Case(1, *experts(mx.gather_matmul, one_token)),
    "gather_a_format": Case(1, *experts(mx.gather_matmul, one_token, a_format="mxfp8")),
    "gather_layer": Case(1, *experts(mx.gather_matmul, lambda t: (t.x, t.ids[0]))),
    "train_experts_mxfp8": ragged_training(6, "mxfp8"),
    "train_experts_fp8_blockwise": ragged_training(6, "fp8_blockwise"),
    "train_experts_nvfp4": ragged_training(11, "nvfp4"),
    "across": Case(1, lambda g, q: g @ q, lambda t: (t.g, mx.quantize(t.w, "mxfp4"))),
    "across_experts": Case(1, mx.ragged_dot, gradient_and_experts),
    "cached_keys": attention(3),
    "cached_values": attention(1),
    "operator": Case(1, lambda x, q: x @ q.T, stored(None, "mxfp4")),
}
