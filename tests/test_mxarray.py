import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import SCALED, assert_product, decode, random_operand, random_plain

import jax_mxmma as mx


def values(q):
    return np.float64(mx.dequantize(q))


@pytest.fixture(params=["mxfp4", "nvfp4"])
def stacked(request, rng):
    return mx.quantize(random_plain(rng, "float32", (3, 8, 100)), request.param)


def test_unpacks_unless_a_global_scale_would_be_lost():
    data, scale = q = mx.quantize(jnp.ones((2, 40)), "mxfp8")
    assert (data.dtype, data.shape, scale.shape) == (jnp.float8_e4m3fn, (2, 64), (2, 2))
    assert (q.format, q.nbytes) == ("mxfp8_e4m3", 132)
    with pytest.raises(TypeError, match="would drop its global scale"):
        data, scale = mx.quantize(jnp.ones((2, 40)), "nvfp4")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_matmul_operator_acts_like_a_float_weight(rng, stacked, dtype):
    q, x = stacked[1], random_plain(rng, dtype, (2, 5, 100))
    for out in (x @ q.T, jnp.asarray(x) @ q.T, jax.jit(lambda x, q: x @ q.T)(x, q)):
        assert out.dtype == x.dtype
        assert_product(out, np.float64(x), values(q))
    assert_product((x[0, 0] @ q.T)[None], np.float64(x[0, :1]), values(q))
    assert_product((q @ x[0, 0])[:, None], values(q), np.float64(x[0, :1]))
    assert_product(q @ stacked.mT, values(q), values(stacked))


def test_matmul_operator_checks_the_true_length(stacked):
    with pytest.raises(ValueError, match=r"shapes \(2, 100\) and \(8, 100\); expected"):
        jnp.ones((2, 100)) @ stacked[0]
    with pytest.raises(ValueError, match=r"K=99 and b \(.*\) has K=100"):
        jnp.ones((2, 99)) @ stacked[0].T


def test_weight_blocked_along_its_first_axis(rng):
    x, q = (
        random_plain(rng, "float32", (4, 70)),
        mx.quantize(random_plain(rng, "float32", (70, 6)), "mxfp4", axis=0),
    )
    assert_product(x @ q, np.float64(x), values(q).T)


def test_transposes(stacked):
    np.testing.assert_array_equal(values(stacked.T), values(stacked).T)
    np.testing.assert_array_equal(values(stacked.mT), values(stacked).mT)


@pytest.mark.parametrize(
    "index", [-1, slice(1, None), (2, 3), np.array([2, 0]), (None, 1), (slice(None), [1, 5])]
)
def test_indexing(stacked, index):
    np.testing.assert_array_equal(values(stacked[index]), values(stacked)[index])


@pytest.mark.parametrize("index", [3, (0, 0, 0), (..., 0), (0, 0, slice(32)), True])
def test_bad_index(stacked, index):
    with pytest.raises(IndexError, match="index is"):
        stacked[index]


def test_scan_over_layers_and_traced_expert(rng, stacked):
    x = random_plain(rng, "float32", (5, 100))
    _, out = jax.lax.scan(lambda _, layer: (None, x @ layer.T), None, stacked)
    assert_product(out, np.float64(x), values(stacked))
    out = jax.jit(lambda q, expert: x @ q[expert].T)(stacked, 2)
    assert_product(out, np.float64(x), values(stacked)[2])


def test_is_never_taken_for_its_bytes(stacked):
    with pytest.raises(TypeError, match="dequantize"):
        np.asarray(stacked)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"shape": (2, 70)}, ValueError, r"data has shape \(2, 32\); expected \(2, 48\)"),
        ({"scale": np.ones((2, 2), np.float32)}, TypeError, "scale has dtype float32"),
        ({"global_scale": 2.0}, ValueError, "global_scale was given; expected None for mxfp4"),
        (
            {"format": "nvfp4", "scale": np.ones((2, 4), np.uint8), "global_scale": np.ones(2)},
            ValueError,
            r"global_scale has shape \(2,\); expected a scalar, or \(2, 1\)",
        ),
    ],
)
def test_constructor_checks_its_leaves(change, error, message):
    good = {"data": np.ones((2, 32), np.uint8), "scale": np.ones((2, 2), np.uint8)}
    with pytest.raises(error, match=message):
        mx.MXArray(**good | {"format": "mxfp4", "shape": (2, 64)} | change)


def test_astype_changes_only_the_type(stacked):
    q = stacked.astype(jnp.float16)
    assert (stacked.dtype, q.dtype, q[1].T.dtype) == ("float32", "float16", "float16")
    np.testing.assert_array_equal(values(q), values(stacked))
    with pytest.raises(TypeError, match="dtype is int8; expected float32"):
        q.astype(jnp.int8)


@pytest.mark.parametrize("format", SCALED)
@pytest.mark.parametrize("implementation", ["native", "xla"])
def test_padding_counts_for_nothing(rng, format, implementation):
    data, scale = random_operand(rng, format, (3, 48 if format == "nvfp4" else 64))
    expected = decode(format, data, scale)[:, :41]
    data.view(np.uint8)[:, -1] = 0xFF  # NaN in FP8.
    q = mx.MXArray(data, scale, format=format, shape=(3, 41))
    product = functools.partial(mx.scaled_matmul, b_format=format, implementation=implementation)
    assert_product(product(q, None, q, None), expected, expected)
    assert_product(product(*q, *q, a_format=format), expected, expected)
    assert_product(product(np.float32(expected), None, data, scale), expected, expected)
    with_itself = mx.dot_general(q, q, (((1,), (1,)), ((), ())), implementation=implementation)
    assert_product(with_itself, expected, expected)


def test_padding_of_ones_is_not_summed():
    q = mx.MXArray(*mx.quantize(jnp.ones((3, 64)), "mxfp4"), format="mxfp4", shape=(3, 41))
    assert (q @ q.T == 41).all()
