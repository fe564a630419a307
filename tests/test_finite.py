"""No rule rounds a finite value past the largest of its type."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import FLOAT_SCALED, SCALED

import jax_mxmma as mx


@pytest.mark.parametrize("format", [*SCALED, *FLOAT_SCALED])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_finite_values_stay_finite(backend, rng, format, dtype):
    """Those next to the largest of each type, such as an attention mask's."""
    for rule in ("floor", "ceil", "rceil", "even"):
        x = near_the_largest(rng, dtype)
        key = jax.random.key(0) if rule == "rceil" else None
        q = mx.quantize(x, format, scale_rule=rule, key=key, implementation=backend.implementation)
        assert_finite_and_near(q, x)
        plain = mx.quantize(x, format, scale_rule=rule, key=key, implementation="xla")
        jax.tree.map(np.testing.assert_array_equal, q, plain)


@pytest.mark.parametrize("format", [*SCALED, *FLOAT_SCALED])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_finite_values_stay_finite_under_searched_and_given_scales(rng, format, dtype):
    x = near_the_largest(rng, dtype)
    q = mx.quantize(x, format, scale_rule="search")
    assert_finite_and_near(q, x)
    # Under these, the largest values lie between two elements.
    scale = q.scale_bits + 1 if format.startswith("mx") else q.scale.astype(np.float32) * 1.1
    scale = np.minimum(scale, 254) if format.startswith("mx") else scale
    given = (q.scale, q.global_scale * 1.1) if format == "nvfp4" else scale
    assert_finite_and_near(mx.quantize(x, format, scale=given, key=jax.random.key(0)), x)


def near_the_largest(rng, dtype):
    """Each row starts with one of the type's eight largest magnitudes."""
    bits = np.array(jnp.finfo(dtype).max, dtype).view(f"u{jnp.dtype(dtype).itemsize}")
    x = rng.uniform(0.5, 1, (16, 64)) * float(jnp.finfo(dtype).max)
    x[:, 0] = np.float64((bits - np.arange(16, dtype=bits.dtype) // 2).view(dtype))
    return (x * np.resize([1, -1], (16, 1))).astype(dtype)


def assert_finite_and_near(q, x):
    for dtype in (jnp.float32, x.dtype):
        np.testing.assert_allclose(np.float64(mx.dequantize(q, dtype)), np.float64(x), rtol=0.5)
