"""The simulated quantising kernel gives the xla path's bits, and those of the formats' definitions.

`JAX_MXMMA_QUANTIZE_SWEEP=N` runs N random problems on every chip, in place of the sample.
"""

import dataclasses
import os

import gfloat
import gfloat.formats
import jax
import ml_dtypes as md
import numpy as np
import pytest
from quantizing import (
    CHIPS,
    INTEGERS,
    assert_same_bytes,
    hard_values,
    on_chip,
    on_xla,
    random_cut_problem,
    random_float_problem,
    random_inputs,
    random_problem,
)
from reference import SCALED, decode, unpack

import jax_mxmma as mx
from jax_mxmma._core.formats import BF16, F32, FORMATS
from jax_mxmma._core.rounding import SCALE_RULES, Peaks, Quantize, Rotation, Rounding
from jax_mxmma._rocm.kernels.quantizer.kernel import generate
from jax_mxmma._rocm.simulator import simulate

SWEEP = int(os.environ.get("JAX_MXMMA_QUANTIZE_SWEEP", 0))
ELEMENTS = {
    "mxfp8_e4m3": gfloat.formats.format_info_ocp_e4m3,
    "mxfp8_e5m2": gfloat.formats.format_info_ocp_e5m2,
    "mxfp6_e2m3": gfloat.formats.format_info_ocp_e2m3,
    "mxfp6_e3m2": gfloat.formats.format_info_ocp_e3m2,
    "mxfp4": gfloat.formats.format_info_ocp_e2m1,
    "mxint8": gfloat.formats.format_info_ocp_int8,
}


def by_rows(x, rounding, chip, element=F32, **inputs):
    problem = Quantize(element, x.shape, rounding, has_peaks=True)
    return on_chip(problem, inputs | {"x": x}, chip)


@pytest.mark.parametrize("seed", range(SWEEP or 14))
def test_a_random_problem_has_the_bits_of_the_xla_path(seed):
    problem = random_problem(seed)
    inputs = random_inputs(np.random.default_rng(seed), problem)
    expected = on_xla(problem, inputs)
    for chip in CHIPS if SWEEP else (CHIPS[0], CHIPS[1 + seed % 3]):
        assert_same_bytes(on_chip(problem, inputs, chip), expected, f"{problem} on {chip}")


@pytest.mark.parametrize("seed", range(SWEEP or 6))
def test_float_scales_have_the_bits_of_the_xla_path(seed):
    check(random_float_problem(seed), seed)


def check(problem, seed, chips=CHIPS):
    """On one chip, or in a sweep on all. Some may lack the LDS for float32."""
    rng, chips = np.random.default_rng(seed), chips[:2] if problem.input == F32 else chips
    inputs = random_inputs(rng, problem)
    # One NaN would hide all else that shares its scale.
    finite = np.where(np.isfinite(inputs["x"]), inputs["x"], inputs["x"].dtype.type(0))
    for each in (inputs, inputs | {"x": finite}):
        expected = on_xla(problem, each)
        for chip in chips if SWEEP else [chips[seed % len(chips)]]:
            assert_same_bytes(on_chip(problem, each, chip), expected, f"{problem} on {chip}")


@pytest.mark.parametrize("seed", range(SWEEP or 12))
def test_blocks_restart_at_each_cut(seed):
    check(random_cut_problem(seed), seed)


WHOLE_ROWS = [FORMATS[name] for name in ("fp8_row", "fp8_tensor", "int8_row", "fp8_row", "nvfp4")]


@pytest.mark.parametrize("seed", range(SWEEP or 10))
def test_scales_that_span_lines_from_two_passes(seed):
    check(random_problem(seed, WHOLE_ROWS), seed)


@pytest.mark.parametrize("seed", range(SWEEP or 14))
def test_scales_that_span_lines_from_one_pass(seed):
    formats = [*WHOLE_ROWS[:2], *(format for format in INTEGERS if not format.block)]
    shapes = [(1, 1), (300, 31), (2, 35, 70), (9, 1000), (5, 2049), (3, 2880), (2, 8192)]
    rng = np.random.default_rng(seed)
    format, shape = formats[seed % 3 if seed % 3 < 2 else rng.integers(2, 14)], shapes[seed % 7]
    drawn = random_problem(seed, [format], [shape])
    rounding = drawn.rows or drawn.columns
    problem = Quantize(drawn.input, shape, rounding, finds_peaks=True)
    if format.shares_scales and shape[-1] > 1000:
        problem = problem.resized({"x": (1, shape[-1])})
    check(problem, seed)
    if not format.shares_scales or max(shape) <= 64:
        short = (min(shape[-1], 64), shape[-2])
        check(dataclasses.replace(problem, shape=short, rows=None, columns=rounding), seed)


@pytest.mark.parametrize("seed", range(SWEEP or 12))
def test_blocks_of_integers(seed):
    formats = [format for format in INTEGERS if format.block]
    check(random_problem(seed * 5, formats), seed)


def defined_values(x, element, rule):
    """Each row is a block. In float64, from the rules as docs/formats.md words them."""
    largest = np.abs(x).max(-1, keepdims=True)
    # The rules read a subnormal's bits as if it had a leading one.
    fraction, exponent = np.frexp(np.maximum(largest, (largest + 2.0**-126) / 2))
    steps = 2 ** (element.precision - (element.emax == 0))  # MXINT8 has no hidden bit.
    goes_up = {
        "floor": False,
        "ceil": fraction > 0.5,
        "rceil": 2 * fraction > element.max / 2**element.emax,
        "even": fraction * steps >= steps - 0.5,
    }[rule]
    scale = 2.0 ** np.clip(exponent - 1 + goes_up - element.emax, -127, 127)
    # Nothing rounds up to 2^128, which float32 cannot hold.
    limit = (2 - 2 / steps) * 2.0**127
    x = np.clip(x, -limit, limit)
    if element.emax == 0:
        return np.clip(np.rint(x / scale * 64), -128, 127) / 64 * scale
    return gfloat.round_ndarray(element, x / scale, sat=True) * scale


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("format", ELEMENTS)
def test_every_scale_agrees_with_gfloat(rng, format, chip):
    rule = SCALE_RULES[([*ELEMENTS].index(format) + CHIPS.index(chip)) % 4]
    x = rng.integers(-511, 512, (256, 32)) / 256 * 2.0 ** -rng.choice([0, 0, 3, 9, 17], (256, 32))
    x = np.float32(x * 2.0 ** np.array([-140, -130, *range(-126, 128)])[:, None])
    x[:2] /= 4
    out = by_rows(x.reshape(32, -1), Rounding(FORMATS[format], rule), chip)
    actual = decode(format, out["rows"], out["rows_scale"]).reshape(x.shape)
    expected = defined_values(np.float64(x), ELEMENTS[format], rule)
    np.testing.assert_array_equal(actual, expected)
    if format != "mxint8":
        np.testing.assert_array_equal(np.signbit(actual), np.signbit(x))


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("peak", [3e-33, 1.7, 3e38])
def test_nvfp4_divides_exactly_next_to_every_tie(rng, peak, chip):
    overall = np.float32(peak) * np.float32(1 / 2688)
    scale = rng.integers(0x28, 0x7E, (128, 1), np.uint8).view(md.float8_e4m3fn).astype(np.float32)
    ties = rng.choice([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5], (128, 16))
    ties[:, 0] = 6
    bits = np.float32(ties * scale * overall).view(np.int32) + rng.integers(-1, 2, ties.shape)
    x = np.int32(bits).view(np.float32) * rng.choice(np.float32([-1, 1]), ties.shape)
    x[0], scale[0] = peak, 448
    out = by_rows(x.reshape(16, -1), Rounding(FORMATS["nvfp4"]), chip)
    codes = np.clip(x / overall / scale, -6, 6).astype(md.float4_e2m1fn).view(np.uint8)
    np.testing.assert_array_equal(out["rows_global_scale"].view(np.float32), overall)
    np.testing.assert_array_equal(
        np.float32(out["rows_scale"].view(md.float8_e4m3fn)).ravel(), scale.ravel()
    )
    np.testing.assert_array_equal(unpack(out["rows"], 4).ravel(), codes.ravel())


@pytest.mark.parametrize("format", SCALED)
def test_a_block_that_is_not_finite_has_zeros_and_a_nan_scale(format):
    block, chip = SCALED[format][2], CHIPS[[*SCALED].index(format) % 4]
    x = np.full((5, 64), -1, md.bfloat16)
    x[:4, 7], x[4, :block] = (np.nan, -np.nan, np.inf, -np.inf), 0
    out = by_rows(x, Rounding(FORMATS[format]), chip, BF16)
    codes = unpack(out["rows"], SCALED[format][1])
    assert not codes[:, :block].any() and codes[:, block:].all()
    assert np.isnan(np.float32(out["rows_scale"][:4, 0].view(FORMATS[format].scale.dtype))).all()
    assert out["rows_scale"].view(np.uint8)[4, 0] == 0


def test_a_fraction_must_exceed_its_threshold():
    """Seed 0 gives the first element of a block a threshold of 0, and the others known ones."""
    seeds = np.zeros((4, 1), np.uint32)
    bits = np.arange(32, dtype=np.uint32) * np.uint32(0x9E3779B9)
    bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
    thresholds = np.float32(((bits ^ bits >> 13) * np.uint32(0xC2B2AE35) >> 8) * 2.0**-24)
    x = np.stack([thresholds, *[np.nextafter(thresholds, np.float32(1))] * 3]) / 2
    x[1:, 0], x[:, -1] = (2.0**-126, 2.0**-127, 2.0**-40), 4
    out = by_rows(x, Rounding(FORMATS["mxfp4"], is_seeded=True), "gfx950", rows_seeds=seeds)
    codes = unpack(out["rows"], 4)
    assert codes[:, 0].tolist() == [0, 1, 0, 1]
    assert not codes[0, :-1].any() and (codes[1, :-1] == 1).all()


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("peak", [1e4, 1e30])
def test_a_subnormal_quotient_stays_zero_under_a_small_block_scale(peak, chip):
    """Dividing by that scale would make it normal again, and so exceed a threshold of 0."""
    limit = np.float32(peak) * np.float32(1 / 2688) * np.float32(2.0**-126)
    x = np.zeros((6, 32), np.float32)
    x[:, 0] = limit / 2, -limit / 2, np.nextafter(limit, np.float32(0)), limit, -limit, peak
    problem = Quantize(F32, x.shape, Rounding(FORMATS["nvfp4"], is_seeded=True), has_peaks=True)
    inputs = {"x": x, "rows_seeds": np.zeros((6, 2), np.uint32)}
    out = on_chip(problem, inputs, chip)
    assert unpack(out["rows"], 4)[:5, 0].tolist() == [0, 8, 0, 1, 9]
    assert_same_bytes(out, on_xla(problem, inputs))


@pytest.mark.parametrize("size", [16, 32])
def test_a_rotation_is_sylvesters_matrix(size):
    hadamard = (-1.0) ** np.bitwise_count(np.arange(size)[:, None] & np.arange(size))
    x = np.float32(np.eye(32) * size**0.5)
    out = by_rows(x, Rounding(FORMATS["mxfp8_e4m3"], "rceil", Rotation(size)), "gfx942")
    actual = decode("mxfp8_e4m3", out["rows"], out["rows_scale"])
    np.testing.assert_array_equal(actual, np.kron(np.eye(32 // size), hadamard))


def test_the_first_pass_sees_every_tile():
    """With more tiles than workgroups, and a number that they cannot share evenly."""
    problem = Peaks(BF16, (7, 4, 1600), *[Rounding(FORMATS["nvfp4"])] * 2)
    x = np.ones(problem.shape, md.bfloat16)
    x[range(7), 3, [0, 128, 300, 800, 1400, 1535, 1599]] = -np.arange(2, 9)
    x[:, 0, 700] = np.inf
    uneven = Peaks(BF16, (3, 11000), Rounding(FORMATS["nvfp4"]))
    y = np.arange(33000).reshape(3, -1).astype(md.bfloat16)
    for peaks in simulate(generate(problem, "gfx950"), {"x": x}).outputs.values():
        np.testing.assert_array_equal(peaks.max((1, 2)), np.arange(2, 9))
    assert simulate(generate(uneven, "gfx942"), {"x": y}).outputs["rows_peaks"].max() == y.max()


@pytest.mark.parametrize("place", [0, 255, 256, 1023])
def test_every_peak_reaches_the_global_scale(place):
    problem = Quantize(BF16, (1 << 19, 32), Rounding(FORMATS["nvfp4"]), has_peaks=True)
    skinny = problem.resized({"x": (1, 1 << 24)})  # Its 64 threads need several loads.
    peaks = np.where(np.arange(1024) == place, np.float32(2688), np.float32(1))
    for each in (problem, skinny):
        inputs = {"x": np.zeros(each.shape, np.uint16), "rows_peaks": peaks}
        result = simulate(generate(each, "gfx1201"), inputs, workgroups=[0])
        assert result.outputs["rows_global_scale"].view(np.float32)[0, 0] == 1


@pytest.mark.parametrize(("format", "axis", "is_random"), [("nvfp4", 0, True), ("mxfp8", 1, False)])
def test_quantize_takes_a_simulated_chip(rng, format, axis, is_random):
    x, key = hard_values(rng, (37, 70), np.float16), jax.random.key(1) if is_random else None
    actual, expected = (
        jax.tree.leaves(mx.quantize(x, format, axis=axis, key=key, implementation=name))
        for name in ("simulate:gfx1200", "xla")
    )
    assert_same_bytes(dict(enumerate(actual)), dict(enumerate(expected)))
