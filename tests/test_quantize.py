import pathlib

import gfloat
import gfloat.formats
import jax
import jax.numpy as jnp
import ml_dtypes as md
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import SCALED, decode, unpack

import jax_mxmma as mx
from jax_mxmma._backends.xla import packing

pytestmark = pytest.mark.optimised
VECTORS = np.load(pathlib.Path(__file__).parent / "data/quantize-vectors.npz")
RULES = ("floor", "ceil", "rceil", "even")
GFLOAT = {
    "mxfp8_e4m3": gfloat.formats.format_info_mxfp8_e4m3,
    "mxfp8_e5m2": gfloat.formats.format_info_mxfp8_e5m2,
    "mxfp6_e2m3": gfloat.formats.format_info_mxfp6_e2m3,
    "mxfp6_e3m2": gfloat.formats.format_info_mxfp6_e3m2,
    "mxfp4": gfloat.formats.format_info_mxfp4_e2m1,
    "mxint8": gfloat.formats.format_info_mxint8,
}


@pytest.fixture(params=[None, "xla"])
def quantize(request):
    """`(data, scale)` from the platform's kernel, and from the plain JAX operations."""
    return lambda x, format, rule="floor": tuple(
        mx.quantize(x, format, scale_rule=rule, implementation=request.param)
    )


@pytest.mark.parametrize("format", [name for name in GFLOAT if name != "mxint8"])
def test_matches_torchao_bit_for_bit(quantize, format):
    for rule in RULES:
        data, scale = quantize(VECTORS["x"], format, rule)
        np.testing.assert_array_equal(scale.view(np.uint8), VECTORS[f"{format}/{rule}/scale"])
        codes = unpack(data, SCALED[format][1])
        np.testing.assert_array_equal(codes, VECTORS[f"{format}/{rule}/codes"])


@pytest.mark.parametrize("format", GFLOAT)
def test_agrees_with_gfloat_on_the_ocp_rule(quantize, rng, format):
    exponents = np.array([-140, -130, -126, -118, -60, 0, 1, 2, 3, 70, 120, 125])[:, None]
    x = np.float32(rng.uniform(-4, 4, (12, 32)) * 2.0**exponents)
    x[5] = np.round(x[5] * 16) / 16  # Ties.
    x[6, :2] = 7.999, -7.999
    expected = [
        gfloat.quantize_block(GFLOAT[format], np.float64(row), gfloat.compute_scale_amax)
        for row in x
    ]
    np.testing.assert_array_equal(decode(format, *quantize(x, format)), expected)


@pytest.mark.parametrize("format", SCALED)
def test_zero_and_non_finite_blocks(rng, format):
    block = SCALED[format][2]
    x = rng.normal(size=(5, 2, block)).astype(np.float32)
    x[0, 0], x[1, 0, 3], x[2, 0, 3], x[3, 0, 3], x[4] = 0, np.nan, np.inf, -np.inf, 0
    q = mx.quantize(x.reshape(5, -1), format)
    values = np.asarray(mx.dequantize(q)).reshape(x.shape)
    assert q.scale.view(np.uint8)[0, 0] == 0 and not values[0, 0].any() and not values[4].any()
    assert np.isnan(np.float32(q.scale)[1:4, 0]).all() and np.isnan(values[1:4, 0]).all()
    np.testing.assert_allclose(values[:, 1], x[:, 1], atol=0.8)
    assert not mx.dequantize(mx.quantize(np.zeros_like(x).reshape(5, -1), format)).any()


@pytest.mark.parametrize("magnitude", [1e-30, 1.0, 1e30])
def test_nvfp4_follows_its_definition(rng, magnitude):
    x = np.float32(rng.normal(size=(6, 64)) * 2.0 ** rng.integers(-4, 4, (6, 1)) * magnitude)
    q = mx.quantize(x, "nvfp4")
    overall = np.float64(np.abs(x).max()) / 2688
    blocks = x.reshape(6, 4, 16) / overall
    scale = (np.abs(blocks).max(-1) / 6).astype(md.float8_e4m3fn)
    elements = np.clip(blocks / np.float64(scale)[..., None], -6, 6).astype(md.float4_e2m1fn)
    np.testing.assert_allclose(q.global_scale, np.full((6, 1), overall), rtol=1e-6)
    np.testing.assert_array_equal(q.scale, scale)
    np.testing.assert_array_equal(unpack(q.data, 4), elements.view(np.uint8).reshape(6, 64))
    np.testing.assert_allclose(
        mx.dequantize(q), decode("nvfp4", q.data, scale) * overall, rtol=1e-6
    )


@pytest.mark.parametrize("format", GFLOAT)
def test_dequantize_is_exact_for_every_code_and_scale(format):
    _, bits, _, _, _ = SCALED[format]
    data = np.tile(np.arange(256, dtype=np.uint8).repeat(3), (256, 1))
    k = data.shape[1] * 8 // bits
    scale = np.tile(np.arange(256, dtype=np.uint8)[:, None], (1, k // 32))
    values = mx.dequantize(mx.MXArray(data, scale, format=format, shape=(256, k)))
    with np.errstate(over="ignore", invalid="ignore"):
        np.testing.assert_array_equal(values, np.float32(decode(format, data, scale)))


@given(
    format=st.sampled_from(list(SCALED)),
    shape=st.lists(st.integers(0, 40), min_size=1, max_size=3),
    axis=st.integers(0, 2),
    dtype=st.sampled_from([np.float32, md.bfloat16, np.float16]),
)
def test_any_shape_and_axis(format, shape, axis, dtype):
    axis %= len(shape)
    x = np.random.default_rng(0).normal(size=shape).astype(dtype)
    q = mx.quantize(x, format, axis=axis, scale_rule="rceil")
    assert (q.format, q.shape, q.axis) == (format, x.shape, axis)
    stored = decode(format, q.data, q.scale) * (1 if q.global_scale is None else q.global_scale)
    assert stored.shape[-1] % SCALED[format][2] == 0 and not stored[..., shape[axis] :].any()
    values = mx.dequantize(q)
    np.testing.assert_allclose(values, np.moveaxis(stored[..., : shape[axis]], -1, axis), rtol=1e-6)
    np.testing.assert_allclose(values, np.float32(x), atol=np.abs(np.float32(x)).max(initial=0) / 3)


@pytest.mark.parametrize("format", SCALED)
def test_stochastic_rounding_is_unbiased(rng, format):
    x, draws = rng.normal(size=64).astype(np.float32), 4096
    tiled = np.tile(x, (draws, 1))
    rounded = [
        np.float64(mx.dequantize(mx.quantize(tiled, format, scale_rule="rceil", key=key)))
        for key in (jax.random.key(0), jax.random.PRNGKey(1))
    ]
    assert (rounded[0] != rounded[1]).any()
    step = np.ptp(rounded[0], axis=0)
    assert max(len(np.unique(column)) for column in rounded[0].T) == 2
    # Five standard deviations of a fair coin; rounding to nearest is off by up to 64 of them.
    bound = 5 * np.where(step > 0, step, np.abs(x) / 4) / 2 / np.sqrt(draws)
    np.testing.assert_array_less(np.abs(rounded[0].mean(0) - x), bound)


@pytest.mark.parametrize("format", ["mxfp6_e2m3", "nvfp4"])
def test_vmap_equals_one_by_one(rng, format):
    x = rng.normal(size=(5, 3, 40)).astype(np.float32)
    stacked = jax.vmap(lambda x: mx.quantize(x, format), 1)(x)
    assert stacked.shape == (3, 5, 40)
    for i in range(3):
        jax.tree.map(np.testing.assert_array_equal, stacked[i], mx.quantize(x[:, i], format))


@pytest.mark.parametrize(
    ("kwargs", "error", "message"),
    [
        ({"format": "fp4"}, ValueError, "format is 'fp4'; expected one of mxfp8_e4m3"),
        ({"scale_rule": "up"}, ValueError, "scale_rule is 'up'; expected 'floor', 'ceil'"),
        ({"axis": 2}, ValueError, "axis 2 is out of bounds"),
        ({"key": 3}, TypeError, "key is 3; expected one key"),
        ({"x": np.ones((2, 32), np.int32)}, TypeError, "x has dtype int32; expected float32"),
        ({"x": 1.0}, ValueError, r"x has shape \(\); expected at least 1"),
    ],
)
def test_bad_arguments(kwargs, error, message):
    with pytest.raises(error, match=message):
        mx.quantize(**{"x": jnp.ones((2, 32)), "format": "mxfp4"} | kwargs)


def test_nvfp4_divides_by_one_scale_and_then_the_other(rng):
    """JAX 0.10's XLA would divide by their product, which shows within an ulp of a tie."""
    elements = rng.integers(-24, 25, (32, 64)) / 4
    scales = rng.integers(8, 16, (32, 4)).repeat(16, -1) * 4.0
    elements[:, ::16], scales[0] = 6, 448
    x = np.float32(elements * scales * 0.731)
    q = mx.quantize(x, "nvfp4", implementation="xla")
    quotients = x / np.float32(q.global_scale).reshape(-1, 1) / np.float32(scales)
    codes = quotients.astype(jnp.float4_e2m1fn).view(np.uint8)
    np.testing.assert_array_equal(q.data, codes[:, ::2] | codes[:, 1::2] << 4)


@pytest.mark.parametrize("divisors", [(), (1,), (1 << 16,)])
def test_division_rounds_to_nearest_whatever_xla_makes_of_it(rng, divisors):
    def any_normal(shape):
        signs = rng.choice(np.float32([-1, 1]), shape)
        return signs * rng.integers(1 << 23, 255 << 23, shape, np.int32).view(np.float32)

    divisor = any_normal(divisors) if divisors else np.float32(448)
    x = any_normal(1 << 16)
    x[:4] = 0, -0.0, np.inf, np.nan
    with np.errstate(over="ignore"):
        expected = x / divisor
    expected[abs(expected) < 2.0**-126] = 0
    actual = jax.jit(lambda x: packing.divide(x, jnp.asarray(divisor)))(x)
    np.testing.assert_array_equal(actual, expected)


def test_a_tensors_scale_is_the_true_quotient_in_plain_jax(rng):
    peaks = rng.uniform(1, 2, 64).astype(np.float32)
    quantize = jax.jit(lambda x: mx.quantize(x, "fp8_tensor", implementation="xla").scale[0, 0])
    scales = [quantize(np.full((2, 33), peak)) for peak in peaks]
    np.testing.assert_array_equal(scales, peaks / np.float32(448))
