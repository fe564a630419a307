"""A product with stored weights rounds a few rows itself, and gives what two calls would."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_mxmma as mx

FORMATS = ["mxfp8", "mxfp4", "mxint8", "nvfp4", "fp8_1x128", "fp8_row", "fp8_tensor", "int8_row"]
FORMATS += ["int8_1x32", "uint4_1x64", "fp8_128x128"]
GROUPS, N, K = 3, 10, 256


def rows(rng, *shape, dtype=np.float32):
    """Every matrix, row and block has a size of its own."""
    sizes = [2.0 ** rng.integers(-4, 4, shape[:i] + (1,) * -i) for i in (-2, -1)]
    blocks = np.repeat(2.0 ** rng.integers(-3, 3, shape[-1]), 16)[: shape[-1]]
    return (rng.normal(size=shape) * sizes[0] * sizes[1] * blocks).astype(dtype)


def calls(rng, k, **options):
    """Each takes rows and perhaps their `a_format`. Beside it is a shape for those."""
    stack = mx.quantize(rows(rng, GROUPS, N, k), "mxfp4")
    bias = rows(rng, GROUPS, N)

    def call(product, w, *table, **more):
        return lambda x, **format: product(x, None, w, None, *table, **format, **more, **options)

    return {
        "dense": (call(mx.scaled_matmul, stack[0], bias=bias[0]), (3, k)),
        "batch": (call(mx.scaled_matmul, stack[0]), (2, 2, k)),
        "grouped": (call(mx.grouped_matmul, stack, np.int32([1, 0, 4]), bias=bias), (5, k)),
        "gather": (call(mx.gather_matmul, stack, np.int32([[2, 0], [-1, 1]])), (2, 1, 1, k)),
        "layer": (call(mx.gather_matmul, stack, np.int32(1)), (2, 2, k)),
    }


def assert_close(actual, expected):
    """Far closer than any other rounding of the rows would be."""
    assert np.all(abs(actual - expected) <= 1e-5 * abs(expected).max(-1, keepdims=True))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kind", ["dense", "batch", "grouped", "gather", "layer"])
@pytest.mark.parametrize("k", [K, 200])
def test_the_result_is_that_of_quantised_rows(backend, rng, format, kind, k):
    product, shape = calls(rng, k, implementation=backend.implementation)[kind]
    x = rows(rng, *shape, dtype=[np.float32, jnp.bfloat16, np.float16][rng.integers(3)])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* runs plain JAX operations here")
        assert_close(product(x, a_format=format), product(mx.quantize(x, format)))


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "fp8_tensor"])
@pytest.mark.parametrize("kind", ["dense", "grouped", "gather"])
def test_each_example_has_its_own_scales_and_gradient(rng, format, kind):
    product, shape = calls(rng, K)[kind]
    x = rows(rng, 2, *shape) * np.float32([1, 0.0123]).reshape(2, *[1] * len(shape))
    out, pull_back = jax.vjp(jax.vmap(functools.partial(product, a_format=format)), x)
    assert_close(out, np.stack([product(mx.quantize(each, format)) for each in x]))
    assert_close(pull_back(out)[0], jax.vjp(jax.vmap(product), x)[1](out)[0])


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "fp8_row", "fp8_1x128"])
@pytest.mark.parametrize("spec", [P("x"), P(None, "x")], ids=str)
def test_devices_agree_on_the_scales_that_they_share(rng, format, spec):
    x, w = rows(rng, 4, K), mx.quantize(rows(rng, N, K), "mxfp4")
    split = jax.device_put(x, NamedSharding(Mesh(jax.devices("cpu")[:2], "x"), spec))
    run = jax.jit(lambda x, w: mx.scaled_matmul(x, None, w, None, a_format=format))
    assert "all-gather" not in run.lower(split, w).compile().as_text()
    assert_close(np.asarray(run(split, w)), mx.quantize(x, format) @ w.T)


@pytest.mark.parametrize("format", ["mxint8", "mxfp8", "mxfp6_e2m3", "mxfp4"])
def test_the_cpu_rounds_mx_rows_in_the_products_own_call(rng, format):
    with jax.default_device(jax.devices("cpu")[0]):
        x, w = rows(rng, 18, 8192), mx.quantize(rows(rng, 40, 8192), "mxfp4")
        run = jax.jit(lambda x, w: mx.scaled_matmul(x, None, w, None, a_format=format))
        assert run.lower(x, w).compile().as_text().count("custom_call_target") == 1
        np.testing.assert_array_equal(run(x, w), mx.quantize(x, format) @ w.T)
