"""The four FP8 formats with float32 scales: quantising, arrays, sharding and training."""

import functools

import jax
import jax.numpy as jnp
import ml_dtypes as md
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from reference import (
    FLOAT_SCALED,
    assert_by_rows,
    assert_product,
    decode,
    matrix_of_rows,
    random_operand,
    random_plain,
)
from test_dot_general import LINEAR, three_products
from test_experts_training import assert_close, pulled_back

import jax_mxmma as mx

every_format = pytest.mark.parametrize("format", FLOAT_SCALED)


def uneven(rng, *shape):
    return np.float32(rng.normal(size=shape) * np.exp2(rng.integers(-8, 8, (*shape[:-1], 1))))


def quantised(x, format):
    """`(data, scale)`, a block at a time in NumPy."""
    columns, rows = FLOAT_SCALED[format]
    (n, k), x = x.shape[-2:], np.float32(x)
    columns, rows = columns or k, rows or n
    data = np.zeros(x.shape, md.float8_e4m3fn)
    scale = np.zeros((*x.shape[:-1], -(-k // columns)), np.float32)
    for *batch, i, j in np.ndindex(*x.shape[:-2], -(-n // rows), scale.shape[-1]):
        lines = *batch, slice(i * rows, (i + 1) * rows)
        place = *lines, slice(j * columns, (j + 1) * columns)
        own = np.abs(x[place]).max() / np.float32(448)
        scale[*lines, j] = own if np.isfinite(own) else np.nan
        if 0 < own < np.inf:
            data[place] = np.clip(x[place] / own, -448, 448)
    return data, scale


def rounded(x, format):
    return decode(format, *quantised(x, format))


def assert_same(q, expected):
    np.testing.assert_array_equal(np.float32(q.data), np.float32(expected[0]))
    np.testing.assert_array_equal(q.scale, expected[1], strict=True)


def test_a_scale_is_a_true_quotient(rng):
    x = uneven(rng, 500, 1)
    assert_same(mx.quantize(x, "fp8_1x128", implementation="xla"), quantised(x, "fp8_1x128"))


@every_format
@pytest.mark.parametrize("axis", [-1, -2])
def test_quantize(backend, rng, format, axis):
    x = uneven(rng, 3, 140, 300)
    x[1, :128, :128], x[1, 130], x[2, 5, 290], x[2, 139, 0] = 0, 0, np.nan, -np.inf
    given = np.swapaxes(x, axis, -1)
    q = mx.quantize(given, format, axis=axis, implementation=backend.implementation)
    assert q.shape == given.shape
    assert_same(q, quantised(x, format))


@every_format
def test_dequantize_and_products(rng, format):
    x, w = uneven(rng, 5, 200), uneven(rng, 130, 200)
    q, values = mx.quantize(w, format, scale_rule="even"), rounded(w, format)
    assert_same(q, quantised(w, format))
    np.testing.assert_array_equal(mx.dequantize(q), np.float32(values))
    np.testing.assert_array_equal(mx.dequantize(q[100:]), np.float32(values[100:]))
    out, backward = jax.vjp(lambda x: x @ q.T, x)
    assert_product(out, np.float64(x), values)
    assert_product(backward(jnp.ones_like(out))[0], np.ones(out.shape), values.T)
    with pytest.raises(TypeError, match="quantised data has no gradient"):
        jax.grad(lambda scale: mx.scaled_matmul(x, None, q.data, scale, b_format=format).sum())(
            q.scale
        )


@every_format
@pytest.mark.parametrize("shape", [(7,), (0, 5), (3, 0)])
def test_vectors_and_empty_arrays(format, shape):
    x = np.full(shape, 3.5, np.float32)
    np.testing.assert_array_equal(mx.dequantize(mx.quantize(x, format)), x, strict=True)


@every_format
def test_stochastic_rounding_is_unbiased(rng, format):
    x = random_plain(rng, "float32", (2, 150))
    draw = jax.vmap(lambda key: mx.dequantize(mx.quantize(x, format, key=key)))
    draws = draw(jax.random.split(jax.random.key(0), 400))
    assert np.abs(draws.mean(0) - x).max() < np.abs(draws[0] - x).max() / 8


@pytest.mark.parametrize(
    ("format", "stored", "dtype"),
    [
        ("fp8_128x128", (2, 2, 3), md.bfloat16),
        ("fp8_128x128", (2, 2, 3), md.float8_e8m0fnu),
        ("fp8_row", (2, 130), np.float16),
        ("fp8_tensor", (2, 1, 1), np.float32),
        ("fp8_tensor", (2,), np.float32),
        ("fp8_tensor", (), np.float32),
    ],
)
@pytest.mark.unsampled
def test_scales_as_checkpoints_store_them(rng, format, stored, dtype):
    x, (data, _) = uneven(rng, 3, 300), random_operand(rng, format, (2, 130, 300))
    scale = rng.uniform(0.1, 9, stored).astype(dtype)
    each = np.float64(scale).reshape(stored + (1,) * (3 - len(stored)))
    each = each.repeat(128, 1).repeat(128, 2)[:, :130, :300] if "128" in format else each
    q = mx.MXArray(data, scale, format=format, shape=data.shape)
    for out in (x @ q.mT, mx.scaled_matmul(x, None, data, scale, b_format=format)):
        assert_product(out, np.float64(x), np.float64(data) * each)


@pytest.mark.parametrize(
    ("scale", "format", "error", "message"),
    [
        (np.ones((4, 2), np.float32), None, TypeError, "unless b_format is fp8_1x128, fp8_128x128"),
        (np.ones((1, 2), np.float32), "fp8_1x128", ValueError, r"\(1, 2\); expected \(4, 2\) for"),
        (np.ones((2, 1), np.float32), "fp8_128x128", ValueError, r"expected \(4, 2\) or \(1, 2\)"),
        (np.ones((4, 1), np.uint8), "fp8_row", TypeError, "b_scale has dtype uint8"),
    ],
)
@pytest.mark.unsampled
def test_bad_scales(scale, format, error, message):
    data = np.ones((4, 256), md.float8_e4m3fn)
    with pytest.raises(error, match=message):
        mx.scaled_matmul(jnp.ones((1, 256)), None, data, scale, b_format=format)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda kind: kind.name)
@pytest.mark.parametrize(
    ("format", "n", "k", "moves"),
    [*((format, 256, 512, False) for format in FLOAT_SCALED), ("fp8_128x128", 192, 448, True)],
)
def test_sharding(rng, kind, format, n, k, moves):
    def both(x, w, q):
        return mx.quantize(w, format), mx.scaled_matmul(x, None, q, None, a_format="fp8_1x128")

    x, w = uneven(rng, 4, k), uneven(rng, n, k)
    mesh = jax.make_mesh((2, 2), ("n", "k"), (kind,) * 2, devices=jax.devices("cpu"))
    q, split = mx.quantize(w, format), NamedSharding(mesh, P("n", "k"))
    with jax.set_mesh(mesh):
        placed = jax.device_put(
            (x, w, q), (split.update(spec=P(None, "k")), split, q.shardings(split))
        )
        compiled = jax.jit(both).lower(*placed).compile()
        again, out = compiled(*placed)
    assert moves or "all-gather" not in compiled.as_text()
    assert_same(again, quantised(w, format))
    assert_product(out, rounded(x, "fp8_1x128"), rounded(w, format))


def test_a_shard_that_cuts_a_block_is_refused():
    q = mx.quantize(jnp.ones((4, 448)), "fp8_1x128")
    with pytest.raises(ValueError, match="whose leaves have been changed"):
        mx.dequantize(jax.tree.map(lambda leaf: jnp.split(leaf, 2, -1)[1], q))


@every_format
def test_experts(backend, rng, format):
    x, (data, scale) = uneven(rng, 50, 288), random_operand(rng, format, (3, 20, 288))
    w, sizes = mx.MXArray(data, scale, format=format, shape=data.shape), [9, 0, 33]
    matrix, values = matrix_of_rows(sizes, 50), decode(format, data, scale)
    x[42:] = 0
    expected, x[42:] = rounded(x, format), np.nan
    out = backend.grouped(x, None, w, None, np.int32(sizes), a_format=format)
    assert_by_rows(out, expected, values, matrix, None, backend.tolerance_for(format, format))
    out = backend.gather(x[:3], None, w, None, 2)
    assert_by_rows(out, x[:3], values, 2, None, backend.tolerance)


def blockwise(x, w, g):
    """DeepSeek-V3's three products."""
    tiles, runs = (functools.partial(rounded, format=name) for name in ("fp8_128x128", "fp8_1x128"))
    return runs(x) @ tiles(w.T).T, runs(g) @ tiles(w).T, runs(x.T) @ runs(g.T).T


@pytest.mark.parametrize("implementation", ["native", "xla", "simulate:gfx950"])
@pytest.mark.unsampled
def test_the_blockwise_recipe(rng, implementation):
    x, w, g = (uneven(rng, *shape) for shape in ((300, 140), (140, 130), (300, 130)))
    options = {"recipe": "fp8_blockwise", "implementation": implementation}
    dot = functools.partial(mx.dot_general, **options)
    assert_close(three_products(dot, x, w, g, LINEAR), blockwise(x, w, g))

    sizes, stack = np.int32([150, 0, 130]), np.stack([w, w * np.nan, 3 * w])
    dot = functools.partial(mx.ragged_dot, group_sizes=sizes, **options)
    out, x_bar, w_bar = pulled_back(dot, g, x, stack)
    for group, own in ((0, slice(150)), (2, slice(150, 280))):
        assert_close((out[own], x_bar[own], w_bar[group]), blockwise(x[own], stack[group], g[own]))
    assert not (out[280:].any() or x_bar[280:].any() or w_bar[1].any())
