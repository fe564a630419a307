"""What every implementation must do. Each result is compared with float64, element by element."""

import itertools

import jax
import jax.numpy as jnp
import ml_dtypes as md
import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from reference import PLAIN, QUANTISED, SCALED, assert_product, decode, random_operand, random_plain

import jax_mxmma as mx

FORMATS = (*QUANTISED, *PLAIN)
E8M0_FORMATS = [name for name in SCALED if name != "nvfp4"]


def ones(format, rows, k, scales):
    element, bits, _, _, factor = SCALED[format]
    codes = np.full((rows, k), 1 / factor).astype(element).view(np.uint8)
    if bits < 8:
        codes = np.pad(codes, [(0, 0), (0, -k % 32)])
    return reference.pack(codes, bits), np.tile(np.array(scales, np.uint8), (rows, 1))


@pytest.mark.parametrize("a_format", FORMATS)
def test_pairs_of_formats(backend, rng, sweep, a_format):
    partners = FORMATS
    if not sweep:
        position = FORMATS.index(a_format)
        steps = (2, 7) if backend.name.startswith("cpu") else (7,)
        partners = [FORMATS[(position + step) % len(FORMATS)] for step in steps]
    for b_format in partners:
        backend.check_random(rng, a_format, (19, 160), b_format, (21, 160))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_narrow_results(backend, rng, dtype):
    out = backend.check_random(
        rng, "mxfp4", (5, 96), "mxfp6_e2m3", (35, 96), preferred_element_type=dtype
    )
    assert out.dtype == dtype


@pytest.mark.parametrize(
    ("m", "n", "k", "a_format", "b_format"),
    [
        (1, 1, 1, "mxfp8_e4m3", "mxfp8_e5m2"),
        (1, 70, 32, "mxfp4", "mxfp4"),
        (1, 33, 576, "bfloat16", "mxfp4"),
        (7, 17, 576, "mxfp8_e4m3", "mxfp4"),
        (31, 3, 1824, "mxfp6_e2m3", "mxfp6_e3m2"),
        (2, 19, 2880, "mxfp4", "mxfp4"),
        (3, 5, 100, "float32", "nvfp4"),
        (4, 6, 40, "nvfp4", "mxint8"),
        (133, 67, 288, "mxfp4", "mxfp8_e4m3"),
    ],
)
def test_ragged_shapes(backend, rng, m, n, k, a_format, b_format):
    backend.check_random(rng, a_format, (m, k), b_format, (n, k))


@given(
    formats=st.tuples(st.sampled_from(FORMATS), st.sampled_from(FORMATS)),
    sizes=st.tuples(st.integers(1, 70), st.integers(1, 70), st.integers(1, 300)),
    batches=st.sampled_from([((), ()), ((2,), ()), ((), (3,)), ((2, 1), (1, 2)), ((2,), (2,))]),
    seed=st.integers(0, 2**32),
)
def test_any_product_matches_float64(backend, formats, sizes, batches, seed):
    m, n, k = sizes
    a_shape, b_shape = (*batches[0], m, k), (*batches[1], n, k)
    backend.check_random(np.random.default_rng(seed), formats[0], a_shape, formats[1], b_shape)


@pytest.mark.parametrize(
    "shapes", [((0, 32), (3, 32)), ((3, 32), (0, 32)), ((3, 0), (2, 0)), ((0, 3, 32), (2, 32))]
)
def test_empty_dimensions(backend, rng, shapes):
    out = backend.check_random(rng, "mxfp4", shapes[0], "mxfp8_e4m3", shapes[1])
    assert not out.any()


@pytest.mark.parametrize("format", ["mxfp8_e4m3", "mxfp4"])
def test_short_last_block_and_scale_bytes(backend, format):
    a, b = ones(format, 1, 100, [127, 127, 127, 128]), ones(format, 1, 100, [127] * 4)
    assert backend.check(format, a, format, b) == 104


@pytest.mark.parametrize("format", E8M0_FORMATS)
@pytest.mark.extremes
def test_extreme_scales(backend, format):
    data, _ = ones(format, 4, 32, [0])
    scales = np.array([[0], [134], [254], [255]], np.uint8)
    out = backend.check(format, (data, scales), format, (data, scales))
    assert out[0, 2] == out[2, 0] == 32
    assert out[0, 1] == 2.0**-115
    assert out[1, 1] == 2.0**19
    assert out[2, 2] == np.inf
    assert np.isnan(out[3]).all() and np.isnan(out[:, 3]).all()


@pytest.mark.parametrize("m", [1, 40])
@pytest.mark.parametrize("formats", [("mxfp4", "mxfp4"), ("mxfp8_e5m2", "mxint8")])
@pytest.mark.extremes
def test_opposite_extremes_cancel_block_by_block(backend, rng, m, formats):
    (a, _), (b, _) = (
        random_operand(rng, formats[0], (m, 192)),
        random_operand(rng, formats[1], (9, 192)),
    )
    exponents = np.array([2, 252, 127, 5, 200, 60])
    a_scale = (exponents + rng.integers(-2, 3, (m, 6))).astype(np.uint8)
    b_scale = (254 - exponents + rng.integers(-2, 3, (9, 6))).astype(np.uint8)
    assert np.isfinite(backend.check(formats[0], (a, a_scale), formats[1], (b, b_scale))).all()


@pytest.mark.parametrize("m", [3, 40])
@pytest.mark.extremes
def test_a_plain_row_may_span_all_of_float32(backend, rng, m):
    exponents = np.array([120, -120, 0, -60, 70, -100])
    a = (rng.uniform(-2, 2, (m, 192)) * 2.0 ** exponents.repeat(32)).astype(np.float32)
    a = np.where(abs(a) < 2.0**-126, 0, a)
    b, _ = random_operand(rng, "mxfp4", (9, 192))
    b_scale = (127 - exponents + rng.integers(-2, 3, (9, 6))).astype(np.uint8)
    assert np.isfinite(backend.check("float32", (a, None), "mxfp4", (b, b_scale))).all()


@pytest.mark.parametrize("dtype", [np.float32, md.bfloat16])
def test_the_xla_path_keeps_subnormal_inputs(dtype):
    a, b = np.full((1, 32), 2.0**-129, dtype), mx.quantize(np.full((1, 32), 2.0**120, "f"), "mxfp4")
    assert mx.scaled_matmul(a, None, b, None, implementation="xla").item() == 1 / 16


@pytest.mark.extremes
def test_infinity_meets_the_least_of_a_deep_row(backend):
    a, b = np.ones((1, 64), np.float32), np.full((2, 32), 0x22, np.uint8)
    a[0, 40], b[1] = np.inf, 0xAA
    out = backend.check("float32", (a, None), "mxfp4", (b, np.uint8([[240, 3]] * 2)))
    assert out.tolist() == [[np.inf, -np.inf]]


@pytest.mark.parametrize("dtype", [np.float32, md.bfloat16])
@pytest.mark.parametrize(("magnitude", "scale"), [(2.0**120, 0), (2.0**-110, 254)])
@pytest.mark.extremes
def test_plain_operand_against_extreme_scales(backend, rng, dtype, magnitude, scale):
    a = (rng.uniform(1, 2, (3, 64)) * magnitude).astype(dtype)
    b, _ = random_operand(rng, "mxfp4", (5, 64))
    out = backend.check("float32", (a, None), "mxfp4", (b, np.full((5, 2), scale, np.uint8)))
    assert np.isfinite(out).all() and out.any()


def test_a_result_near_the_largest_float(backend):
    a, b = np.zeros((1, 32), np.float32), mx.quantize(np.full((1, 32), 1.5, np.float32), "mxfp4")
    a[0, 0] = 1.0078 * 2.0**127
    assert np.isfinite(backend.check("float32", (a, None), "mxfp4", tuple(b))).all()


@pytest.mark.parametrize(("format", "k"), [("mxfp4", 160), ("mxfp8_e4m3", 100), ("nvfp4", 48)])
@pytest.mark.extremes
def test_nan_scale_next_to_a_tail_stays_in_its_row(backend, rng, format, k):
    a, b = random_operand(rng, format, (4, k)), random_operand(rng, format, (5, k))
    a[1][2, 0] = b[1][1, 0] = b[1][3, -1] = np.nan
    out = backend.check(format, a, format, b)
    expected = np.zeros((4, 5), bool)
    expected[2] = expected[:, 1] = expected[:, 3] = True
    np.testing.assert_array_equal(np.isnan(out), expected)


@pytest.mark.parametrize("format", ["mxfp8_e4m3", "mxfp8_e5m2"])
@pytest.mark.extremes
def test_nan_element_reaches_its_row(backend, rng, format):
    a, b = random_operand(rng, "mxfp4", (3, 64)), random_operand(rng, format, (5, 64))
    b[0][2, 40] = np.nan
    assert np.isnan(backend.check("mxfp4", a, format, b)).sum() == 3


@pytest.mark.parametrize("scale", [0, 254])
def test_all_zero_block(backend, rng, scale):
    a, b = random_operand(rng, "mxfp4", (4, 96)), random_operand(rng, "mxfp8_e4m3", (5, 96))
    a[0][:, 16:32] = a[0][3] = 0
    a[1].view(np.uint8)[:, 1] = scale
    out = backend.check("mxfp4", a, "mxfp8_e4m3", b)
    assert np.isfinite(out).all() and out[:3].all() and not out[3].any()


def test_long_sum_of_positive_terms(backend, rng):
    a = rng.uniform(0.5, 1, (2, 8192)).astype(md.bfloat16)
    b, scale = random_operand(rng, "mxfp4", (3, 8192))
    backend.check("bfloat16", (a, None), "mxfp4", (b & 0x77, scale))


@pytest.mark.parametrize("format", ["mxfp4", "float32"])
def test_long_sum_of_equal_terms(backend, format):
    """Each rounding then errs the same way."""
    # The xla path sums in another way once the result is large.
    for m, n, k in [(1, 1, 8192), *[(130, 520, 8160)] * (backend.name == "xla")]:
        a, b = np.full((m, k), 0.7, np.float32), np.ones((n, k), np.float32)
        stored = tuple(mx.quantize(b, format)) if format in SCALED else (b, None)
        backend.check("float32", (a, None), format, stored)


@pytest.mark.parametrize("k", [64, 45])
def test_float4_dtype(backend, rng, k):
    a, (_, scale) = (
        random_plain(rng, md.float4_e2m1fn, (3, k)),
        random_operand(rng, "mxfp4", (3, k)),
    )
    b = random_operand(rng, "mxfp4", (5, k))
    values = a.astype(np.float64) * np.repeat(scale.astype(np.float64), 32, -1)[:, :k]
    assert_product(backend.scaled(a, scale, *b), values, decode("mxfp4", *b))


@pytest.mark.parametrize(("a", "b"), [("int8", "int8"), ("uint4", "int4"), ("int8", "int4")])
def test_integers_give_int32(backend, rng, a, b):
    assert backend.check_random(rng, a, (19, 101), b, (21, 101)).dtype == np.int32


@pytest.mark.parametrize("format", ["mxfp8_e4m3", "nvfp4"])
def test_quantising_on_the_way_in(backend, rng, format):
    x, w = random_plain(rng, np.float32, (5, 100)), random_plain(rng, md.bfloat16, (7, 100))
    q = mx.quantize(w, "nvfp4")
    expected = [np.float64(mx.dequantize(x)) for x in (mx.quantize(x, format), q)]
    assert_product(backend.scaled(x, None, q, None, a_format=format), *expected, backend.tolerance)


def test_nested_vmap_and_scan(backend, rng):
    a, b = (
        random_operand(rng, "mxfp4", (2, 3, 5, 64)),
        random_operand(rng, "mxfp8_e4m3", (2, 4, 7, 64)),
    )
    over_a = jax.vmap(backend.scaled, (1, 1, None, None))
    over_both = jax.vmap(over_a, (None, None, 0, 0))
    layers = (*(x.swapaxes(1, 2) for x in a), *b)
    _, out = jax.lax.scan(lambda _, layer: (None, over_both(*layer)), None, layers)
    values = decode("mxfp4", *a)[:, None], decode("mxfp8_e4m3", *b)[:, :, None]
    assert_product(out, *values, backend.tolerance)


def test_forty_independent_calls(backend, rng):
    m, n, k = (40, 256, 256) if backend.name.startswith("cpu") else (2, 3, 32)
    a = random_operand(rng, "mxfp4", (m, k))
    weights = [random_operand(rng, "mxfp4", (n, k)) for _ in range(40)]
    outs = jax.jit(lambda a, weights: [backend.scaled(*a, *b) for b in weights])(a, weights)
    for out, b in zip(outs, weights, strict=True):
        assert_product(out, decode("mxfp4", *a), decode("mxfp4", *b))


def test_same_bits_on_every_run(backend, rng):
    operands = (
        *random_operand(rng, "mxfp8_e4m3", (33, 1024)),
        *random_operand(rng, "mxfp4", (70, 1024)),
    )
    first, *others = (np.asarray(backend.scaled(*operands)).tobytes() for _ in range(3))
    assert others == [first, first]


@pytest.mark.huge
@pytest.mark.optimised
def test_operand_above_two_gib(backend, rng):
    k, n = 8192, 2**18 + 40
    a, (tail, tail_scale) = (random_operand(rng, "mxfp8_e4m3", (rows, k)) for rows in (1, 48))

    def run(a, tail, tail_scale):
        b = jnp.pad(tail.view(np.uint8), [(n - 48, 0), (0, 0)])
        scale = jnp.pad(tail_scale.view(np.uint8), [(n - 48, 0), (0, 0)])
        return backend.scaled(*a, b, scale, b_format="mxfp8")

    if backend.name.startswith("simulate"):
        # Too much to simulate whole: tests/rocm runs the last workgroups of such products.
        with pytest.raises(ValueError, match="simulat"):
            jax.jit(run).lower(a, tail, tail_scale)
        return
    out = np.asarray(jax.jit(run)(a, tail, tail_scale))
    assert not out[:, :-48].any()
    values = decode("mxfp8_e4m3", *a), decode("mxfp8_e4m3", tail, tail_scale)
    assert_product(out[:, -48:], *values, backend.tolerance)


SPARSE_TYPES = [
    ("float16", "float16"),
    ("bfloat16", "bfloat16"),
    *itertools.product(["float8_e4m3fn", "float8_e5m2"], repeat=2),
    *itertools.product(["int8", "uint8"], repeat=2),
    *itertools.product(["int4", "uint4"], repeat=2),
]


def random_sparse(rng, dtype, shape):
    values = random_plain(rng, dtype, (*shape[:-1], shape[-1] // 2))
    return values, reference.random_index(rng, shape)


@pytest.mark.parametrize(("a_type", "b_type"), SPARSE_TYPES)
def test_sparse_types(backend, rng, a_type, b_type):
    a, b = random_plain(rng, a_type, (19, 172)), random_sparse(rng, b_type, (21, 172))
    out = backend.sparse(a, *b)
    assert out.dtype == (np.int32 if "int" in a_type else np.float32)
    assert_product(out, a.astype(np.float64), reference.densify(*b), backend.tolerance)


@given(
    sizes=st.tuples(st.integers(0, 40), st.integers(0, 70), st.integers(0, 80)),
    batches=st.sampled_from([((), ()), ((2,), ()), ((), (3,)), ((2, 1), (1, 2))]),
    dtype=st.sampled_from([jnp.float32, jnp.bfloat16]),
    seed=st.integers(0, 2**32),
)
def test_any_sparse_product_matches_float64(backend, sizes, batches, dtype, seed):
    (m, n, groups), rng = sizes, np.random.default_rng(seed)
    a = random_plain(rng, "bfloat16", (*batches[0], m, 4 * groups))
    b = random_sparse(rng, "bfloat16", (*batches[1], n, 4 * groups))
    out = backend.sparse(a, *b, preferred_element_type=dtype)
    assert out.dtype == dtype
    assert_product(out, a.astype(np.float64), reference.densify(*b), backend.tolerance)


def test_any_sparse_index_is_safe_and_stays_in_its_row(backend, rng):
    a, (b, index) = (
        random_plain(rng, "float16", (3, 2048)),
        random_sparse(rng, "float16", (4, 2048)),
    )
    index[-1] = np.arange(256)
    out = np.asarray(backend.sparse(a, b, index))
    assert np.isfinite(out).all()
    assert_product(out[:, :-1], a.astype(np.float64), reference.densify(b, index)[:-1])
