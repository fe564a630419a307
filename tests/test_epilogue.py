"""Global scales, bias and rounding happen once, to whole sums."""

import jax
import jax.numpy as jnp
import ml_dtypes as md
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from reference import assert_biased, assert_product, random_nvfp4, random_plain

import jax_mxmma as mx


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "bias_shape", "bias_type", "result"),
    [
        ((70, 96), (131, 96), (131,), np.float32, md.bfloat16),
        ((2, 1, 5, 40), (3, 36, 40), (2, 1, 36), md.bfloat16, np.float32),
        ((1, 2048), (40, 2048), (3, 40), np.float16, np.float16),  # A GPU splits this K.
        ((3, 0), (5, 0), (5,), np.float32, md.bfloat16),
    ],
)
def test_scales_and_bias(backend, rng, a_shape, b_shape, bias_shape, bias_type, result):
    (a, a_values), (b, b_values) = random_nvfp4(rng, a_shape), random_nvfp4(rng, b_shape)
    bias = (100 * rng.normal(size=bias_shape)).astype(bias_type)
    out = backend.scaled(a, None, b, None, bias=bias, preferred_element_type=result)
    assert out.dtype == result
    assert_biased(out, a_values, b_values, bias, backend.tolerance)


def test_bias_comes_before_the_rounding(backend):
    a, b = np.float32([[1024, 1]]), np.float32([[1, 1]])
    out = backend.scaled(a, None, b, None, bias=-a[0, :1], preferred_element_type=md.bfloat16)
    assert out.item() == 1


def test_integer_bias(backend, rng):
    a, b = random_plain(rng, "int8", (19, 70)), random_plain(rng, "int8", (21, 70))
    bias = rng.integers(-(2**30), 2**30, 21, np.int32)
    assert_biased(backend.scaled(a, None, b, None, bias=bias), np.float64(a), np.float64(b), bias)


def test_a_clamped_bias_saturates():
    a, bias = np.int8([[100], [-100]]), np.int32([2**31 - 5, -(2**31) + 5])
    options = {"implementation": "simulate:gfx1201", "config": mx.KernelConfig(clamp=True)}
    out = mx.scaled_matmul(a, None, np.int8([[1], [1]]), None, bias=bias, **options)
    np.testing.assert_array_equal(out, np.clip(np.int64(a) + bias, -(2**31), 2**31 - 1))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("specs", [(P(None, "x"), P(None, "x"), P()), (P(), P("x"), P("x"))])
def test_across_devices(rng, kind, specs):
    mesh = jax.make_mesh((4,), ("x",), axis_types=(kind,), devices=jax.devices("cpu"))
    x, (w, values) = random_plain(rng, "float32", (6, 256)), random_nvfp4(rng, (8, 256))
    bias = 100 * random_plain(rng, "float32", (8,))
    x_place, w_place, bias_place = (NamedSharding(mesh, spec) for spec in specs)
    arguments = jax.device_put((x, w, bias), (x_place, w.shardings(w_place), bias_place))

    def run(x, w, bias):
        out, backward = jax.vjp(lambda bias: mx.scaled_matmul(x, None, w, None, bias=bias), bias)
        return out, *backward(jnp.ones_like(out))

    with jax.set_mesh(mesh):
        out, bias_bar = jax.jit(run)(*arguments)
    assert_biased(out, np.float64(x), values, bias)
    np.testing.assert_array_equal(bias_bar, np.full(8, 6))


@pytest.mark.parametrize("a_format", [None, "mxfp8"])
def test_gradients(rng, a_format):
    x, (w, values) = random_plain(rng, "float32", (2, 300, 64)), random_nvfp4(rng, (9, 64))
    bias, g = random_plain(rng, "bfloat16", (9,)), 1 + random_plain(rng, "bfloat16", (2, 300, 9))

    def product(x, bias):
        options = {"a_format": a_format, "preferred_element_type": md.bfloat16}
        return mx.scaled_matmul(x, None, w, None, bias=bias, **options)

    x_bar, bias_bar = jax.vjp(product, x, bias)[1](g)
    assert_product(x_bar, np.float64(g), values.T)
    np.testing.assert_allclose(np.float64(bias_bar), np.float64(g).sum((0, 1)), rtol=2**-8)
    tangent = jax.jvp(lambda bias: product(x, bias), (bias,), (bias,))[1]
    np.testing.assert_array_equal(tangent, np.broadcast_to(bias, g.shape))


def test_vmap_over_the_bias_alone(rng):
    (a, a_values), (b, b_values) = random_nvfp4(rng, (4, 32)), random_nvfp4(rng, (5, 32))
    biases = random_plain(rng, "float32", (5, 3))
    out = jax.vmap(lambda bias: mx.scaled_matmul(a, None, b, None, bias=bias), 1)(biases)
    assert_biased(out, a_values, b_values, biases.T)


@pytest.mark.parametrize(
    ("bias", "error", "message"),
    [
        (np.ones(4, np.float32), ValueError, r"bias has shape \(4,\); expected 5 values"),
        (np.ones((3, 5), np.float32), ValueError, r"broadcast with \(2,\)"),
        (1.0, ValueError, r"bias has shape \(\)"),
        (np.ones(5, np.int32), TypeError, "bias has dtype int32"),
        ([1.0] * 5, TypeError, "bias is a list"),
    ],
)
def test_bad_bias(bias, error, message):
    with pytest.raises(error, match=message):
        mx.scaled_matmul(jnp.ones((2, 4, 32)), None, jnp.ones((5, 32)), None, bias=bias)
