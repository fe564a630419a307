"""Compares a served function with the same one on dequantised weights."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np

import jax_mxmma as mx


def is_packed(x):
    return isinstance(x, mx.MXArray)


def normal(rng, *shape, dtype=np.float32):
    return jnp.asarray(rng.standard_normal(shape).astype(dtype))


def weight(rng, shape, axis, format="mxfp4", dtype=jnp.float32):
    """Random codes with a different scale in every block, made with nothing to compile."""
    axes = axis if isinstance(axis, tuple) else (axis % len(shape),)
    rows = [size for i, size in enumerate(shape) if i not in axes]
    k = int(np.prod([shape[i] for i in axes]))
    level = -int(np.log2(k) / 2) - 2
    if format in ("mxfp4", "nvfp4"):
        block = 32 if format == "mxfp4" else 16
        blocks = -(-k // block)
        data = rng.integers(0, 256, (*rows, blocks * block // 2), np.uint8)
    else:
        blocks = {"mxfp8": -(-k // 32), "fp8_1x128": -(-k // 128), "fp8_row": 1}[format]
        length = blocks * 32 if format == "mxfp8" else k
        data = (3 * rng.standard_normal((*rows, length))).astype(jnp.float8_e4m3fn)
    scale, global_scale = 2.0 ** (level + rng.uniform(-1, 2, (*rows, blocks))), None
    if format == "nvfp4":
        scale = (scale * 64).astype(jnp.float8_e4m3fn)
        global_scale = rng.uniform(0.01, 0.02, (*rows, 1))
    else:
        scale = scale.astype(jnp.float8_e8m0fnu if format.startswith("mx") else np.float32)
    return mx.MXArray(data, scale, global_scale, format=format, shape=shape, axis=axis, dtype=dtype)


def expanded(tree, dtype=jnp.float32):
    return jax.tree.map(
        lambda x: mx.dequantize(x, dtype) if is_packed(x) else x, tree, is_leaf=is_packed
    )


def assert_close(actual, expected, tolerance=2e-5):
    def compare(a, b):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = (np.asarray(x, np.float64) for x in (a, b))
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.nanmax(abs(b), initial=0))

    jax.tree.map(compare, actual, expected)


def check(fn, *args, outside=lambda f: f, tolerance=2e-5):
    """Also checks that nothing is reported as expanded. Returns the served program."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", mx.ExpansionWarning)
        served = jax.jit(outside(mx.quantized(fn))).lower(*args).compile()
    expected = jax.jit(lambda *args: outside(fn)(*expanded(args)))(*args)
    assert_close(served(*args), expected, tolerance)
    return served


def scratch_bytes(program):
    return program.memory_analysis().temp_size_in_bytes
