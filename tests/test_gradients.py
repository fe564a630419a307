"""Derivatives of `scaled_matmul` and `sparse_matmul`, against those of a dense product."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from reference import random_plain

import jax_mxmma as mx


def assert_close(actual, expected, tolerance=1e-5):
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (x.dtype, x.shape) == (y.dtype, y.shape)
        x, y = np.float32(x), np.float32(y)
        np.testing.assert_allclose(x, y, atol=tolerance * np.abs(y).max(), rtol=0)


def assert_same_derivatives(rng, function, expected, *arguments, tolerance=1e-5):
    tangents = tuple(random_plain(rng, x.dtype, x.shape) for x in arguments)
    out = jax.eval_shape(function, *arguments)
    cotangent = random_plain(rng, out.dtype, out.shape)

    def both_modes(f):
        return jax.jvp(f, arguments, tangents), jax.vjp(f, *arguments)[1](cotangent)

    run = jax.jit(both_modes, static_argnums=0)
    assert_close(run(function), run(expected), tolerance)


def straight_through(x, format):
    if format is None:
        return x
    return (
        x - jax.lax.stop_gradient(x) + mx.dequantize(mx.quantize(jax.lax.stop_gradient(x), format))
    )


@pytest.mark.parametrize(
    ("a_format", "b_format", "a_batch", "b_batch"),
    [
        (None, None, (2, 1), (3,)),
        ("mxfp8", None, (), ()),
        (None, "mxfp6_e2m3", (2, 3), ()),
        ("mxfp8", "mxfp4", (3, 1), (2,)),
        ("nvfp4", "nvfp4", (2,), ()),
    ],
)
def test_plain_operands_straight_through(rng, a_format, b_format, a_batch, b_batch):
    assert_same_derivatives(
        rng,
        lambda a, b: mx.scaled_matmul(a, None, b, None, a_format=a_format, b_format=b_format),
        lambda a, b: straight_through(a, a_format) @ straight_through(b, b_format).mT,
        random_plain(rng, "float32", (*a_batch, 5, 100)),
        random_plain(rng, "float32", (*b_batch, 7, 100)),
    )


@pytest.mark.parametrize("format", ["mxfp4", "mxfp8", "nvfp4"])
def test_frozen_weights_under_vmap_scan_and_checkpoint(rng, format):
    q = mx.quantize(random_plain(rng, "float32", (3, 40, 40)) / 6, format)

    def model(weights):
        layer = jax.checkpoint(lambda x, w: (jnp.tanh(x @ w.T), None))
        return jax.vmap(lambda x: jax.lax.scan(layer, x, weights)[0])

    assert_same_derivatives(
        rng, model(q), model(mx.dequantize(q)), random_plain(rng, "float32", (2, 5, 40))
    )


def test_bfloat16_operand_gets_a_bfloat16_gradient(rng):
    q = mx.quantize(random_plain(rng, "float32", (9, 64)), "mxfp4")
    assert_same_derivatives(
        rng,
        lambda x: mx.scaled_matmul(*q, x, None),
        lambda x: mx.dequantize(q) @ x.astype(jnp.float32).T,
        random_plain(rng, "bfloat16", (5, 64)),
        tolerance=2**-7,
    )


def test_second_derivatives(rng):
    q = mx.quantize(random_plain(rng, "float32", (6, 32)) / 6, "mxfp4")
    x = random_plain(rng, "float32", (2, 32))
    hessians = [
        jax.jit(jax.jacrev(jax.jacrev(lambda x, w=w: jnp.sin(x @ w.T).sum())))(x)
        for w in (q, mx.dequantize(q))
    ]
    assert_close(*hessians)


def test_lora_keeps_no_expanded_copy_of_the_weights(rng):
    n = k = 8192 - 32
    q = jax.eval_shape(lambda w: mx.quantize(w, "mxfp4"), jax.ShapeDtypeStruct((n, k), jnp.float32))

    def loss(lora, x, q):
        for _ in range(2):
            x = x @ q.T + x @ lora[0] @ lora[1]
        return (x**2).sum()

    lora, x = (jnp.ones((k, 4)), jnp.ones((4, n))), jnp.ones((2, k))
    compiled = jax.jit(jax.grad(loss)).lower(lora, x, q).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < n * k


def test_gradient_over_several_panels_of_weights(rng):
    q = mx.quantize(random_plain(rng, "float32", (1100, 8192)), "mxfp4")
    x, g = random_plain(rng, "float32", (2, 8192)), random_plain(rng, "float32", (2, 1100))
    gradient = jax.jit(jax.grad(lambda x, q: (x @ q.T * g).sum()))(x, q)
    assert_close(gradient, g @ np.asarray(mx.dequantize(q)))


@pytest.mark.parametrize("format", ["mxfp8", "mxfp4", "nvfp4"])
def test_gradient_through_quantised_data_names_the_alternative(format):
    x = jnp.ones((2, 32))
    q = mx.quantize(x, format)
    attempts = [
        (lambda w: (x @ mx.quantize(w, format).T).sum(), x),
        (
            lambda scale: (x @ mx.MXArray(q.data, scale, format=format, shape=q.shape).T).sum(),
            q.scale,
        ),
        (lambda scale: mx.scaled_matmul(x, None, q.data, scale).sum(), q.scale),
        (lambda scale: mx.scaled_matmul(x, None, q.data, scale, a_format="mxfp8").sum(), q.scale),
    ]
    for loss, argument in attempts:
        with pytest.raises(TypeError, match=r"no gradient.*a_format.*dot_general"):
            jax.grad(loss, allow_int=True)(argument)


@pytest.mark.parametrize(("a_batch", "b_batch"), [((), ()), ((2, 1), (3,))])
def test_sparse_operand_and_kept_values(rng, a_batch, b_batch):
    a = random_plain(rng, "float32", (*a_batch, 5, 44))
    values, index = mx.sparsify(random_plain(rng, "float32", (*b_batch, 7, 44)))
    assert_same_derivatives(
        rng,
        lambda a, values: mx.sparse_matmul(a, values, index),
        lambda a, values: a @ mx.densify(values, index).mT,
        a,
        values,
    )


def test_sparse_against_finite_differences(rng):
    a, w = random_plain(rng, "float32", (3, 8)), rng.permutation(32).reshape(4, 8) / np.float32(4)
    check_grads(
        jax.jit(lambda a, w: mx.sparse_matmul(a, *mx.sparsify(w))),
        (a, np.float32(w)),
        order=1,
        eps=1e-2,
    )


def test_a_tangent_does_not_inherit_a_forced_instruction(rng):
    q = mx.quantize(random_plain(rng, "float32", (7, 64)), "mxfp4")
    config = mx.KernelConfig(instruction="v_mfma_scale_f32_32x32x64_f8f6f4")
    options = {"a_format": "mxfp4", "implementation": "simulate:gfx950", "config": config}
    x = random_plain(rng, "float32", (5, 64))
    functions = (
        lambda x: mx.scaled_matmul(x, None, q, None, **options),
        lambda x: straight_through(x, "mxfp4") @ mx.dequantize(q).T,
    )
    assert_same_derivatives(rng, *functions, x)
    # Transposing the gradient is a product with a plain operand again.
    g = random_plain(rng, "float32", (5, 7))
    assert_same_derivatives(rng, *(lambda g, f=f: jax.vjp(f, x)[1](g)[0] for f in functions), g)


def test_padding_keeps_the_gradient_of_a_plain_float8_operand(rng):
    b = np.float32(rng.integers(-2, 3, (3, 40)))
    a = random_plain(rng, "float8_e4m3fn", (2, 40))
    gradient = jax.grad(lambda a: mx.scaled_matmul(a, None, b, None).sum())(a)
    np.testing.assert_array_equal(np.float32(gradient), np.tile(b.sum(0), (2, 1)))


@pytest.mark.parametrize("k", [32, 40])
def test_moving_quantised_data_does_not_hide_a_gradient(k):
    x, (data, scale) = jnp.ones((2, k)), mx.quantize(jnp.ones((3, 2, k)), "mxfp8")
    for use in (
        lambda data: mx.scaled_matmul(x, None, data[..., :k], scale),
        lambda data: jax.vmap(mx.scaled_matmul, (None, None, 1, 1))(x, None, data[..., :k], scale),
    ):
        with pytest.raises(TypeError, match="no gradient"):
            jax.grad(jax.jit(lambda data, use=use: use(data).sum()))(data)


@pytest.mark.parametrize("format", [None, "mxfp4"])
def test_a_long_sum_of_equal_terms_in_a_gradient(format):
    w = mx.quantize(jnp.ones((8192, 64)), format) if format else jnp.ones((8192, 64))
    _, backward = jax.vjp(lambda a: mx.scaled_matmul(a, None, w, None), jnp.ones((1, 64)))
    np.testing.assert_allclose(backward(jnp.full((1, 8192), 0.7))[0], 8192 * 0.7, rtol=1e-5)
