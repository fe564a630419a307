"""Each route and form of a product, against float64. The conformance suite has only few rows."""

import jax
import jax.numpy as jnp
import ml_dtypes as md
import numpy as np
import pytest
import test_scale_range as scale_range
from reference import (
    FLOAT_SCALED,
    QUANTISED,
    assert_biased,
    assert_by_rows,
    assert_product,
    decode,
    matrix_of_rows,
    pack,
    random_nvfp4,
    random_operand,
    random_plain,
)

import jax_mxmma as mx

WEIGHTS = [x for x in QUANTISED if x not in ("fp8_128x128", "fp8_tensor")] + ["float8_e5m2"]
ROUTES = ["few_rows", "many_rows", "expanded"]
CASES = [(x, y) for x in ROUTES for y in WEIGHTS if not (x == "many_rows" and "fp6" in y)]
POWERS = ["mxfp4", "mxfp8_e4m3", "mxfp8_e5m2", "mxint8"]
FLOAT8_PAIRS = [(a, b) for a in ("fp8_row", "fp8_1x128") for b in ("fp8_row", "fp8_1x128")]
BOUND, FLOAT8_BOUND = 1e-4, 2e-3


def operands(rng, formats, a_shape, b_shape):
    a, b = random_operand(rng, formats[0], a_shape), random_operand(rng, formats[1], b_shape)
    return a, b, names_of(formats), (decode(formats[0], *a), decode(formats[1], *b))


def names_of(formats):
    return {f"{side}_format": x for side, x in zip("ab", formats, strict=True) if x in QUANTISED}


def bound_of(formats):
    return FLOAT8_BOUND if all(x in FLOAT_SCALED for x in formats) else BOUND


def check(gpu, formats, a, b, **options):
    out = gpu.scaled_matmul(*a, *b, **names_of(formats), **options)
    assert_product(out, decode(formats[0], *a), decode(formats[1], *b), bound_of(formats))
    return np.asarray(out)


def check_random(gpu, rng, formats, a_shape, b_shape, **options):
    return check(gpu, formats, *operands(rng, formats, a_shape, b_shape)[:2], **options)


@pytest.mark.parametrize(("route", "format"), CASES)
def test_every_format_on_every_route(gpu, rng, route, format):
    gpu.shrink(2)
    gpu.force(route)
    # The rows of scales are not aligned, and every ring goes round more than once.
    m, n, k = (21, 75, 4640) if route == "few_rows" else (300, 259, 1120)
    check_random(gpu, rng, ("bfloat16", format), (m, k), (n, k))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("format", ["float32", "float16", "mxfp6_e3m2", "nvfp4", "fp8_1x128"])
def test_activations_are_not_rounded(gpu, rng, route, format):
    """Against ones on a diagonal, each result is one activation."""
    gpu.force(route)
    a, ones = random_operand(rng, format, (70, 160)), mx.quantize(np.eye(160, dtype="f"), "mxfp4")
    out = gpu.scaled_matmul(*a, ones, None, **names_of((format, None)))
    np.testing.assert_allclose(out, decode(format, *a), rtol=2**-16 * (format in FLOAT_SCALED))


@pytest.mark.parametrize(
    "words",
    [
        *(("few_rows", f"tiles={x}", "warps_n=1") for x in (1, 3, 8)),
        ("few_rows", "warps_n=2"),
        ("few_rows", "run=16", "slots=2"),
        *(("many_rows", f"tile_m={x}", "split=1") for x in (32, 160, 256)),
        *(("many_rows", f"tile_m={x}", "split=2") for x in (96, 256)),
    ],
    ids="-".join,
)
@pytest.mark.parametrize("result", [np.float32, md.bfloat16, np.float16])
def test_plans_with_an_epilogue(gpu, rng, words, result):
    gpu.force(*words)
    m = 7 if "few_rows" in words else 270
    (a, a_values), (b, b_values) = random_nvfp4(rng, (m, 416)), random_nvfp4(rng, (134, 416))
    bias = (100 * rng.normal(size=134)).astype(result)
    out = gpu.scaled_matmul(a, None, b, None, bias=bias, preferred_element_type=result)
    assert_biased(out, a_values, b_values, bias, BOUND)


@pytest.mark.parametrize("formats", FLOAT8_PAIRS, ids="-".join)
@pytest.mark.parametrize("words", [("tile_m=256", "split=1"), ("tile_m=96",), ("tile_m=192",)])
def test_float8_by_float8(gpu, rng, formats, words):
    gpu.shrink(2 if "split=1" in words else 24)
    gpu.force("many_rows", *words)
    check_random(gpu, rng, formats, (300, 1120), (131, 1120))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    "formats", [("bfloat16", "mxfp4"), ("bfloat16", "fp8_1x128"), *FLOAT8_PAIRS[::3]], ids="-".join
)
def test_long_sums_of_one_sign(gpu, rng, route, formats):
    """Tensor cores cut their sums, so here the errors add up."""
    gpu.force(route)
    a, b, *_ = operands(rng, formats, (9, 8192), (10, 8192))
    b = b[0].view(np.uint8) & (0x77 if formats[1] == "mxfp4" else 0x7F), b[1]
    check(gpu, formats, (abs(a[0]), a[1]), b)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("formats", "batches"),
    [
        (("bfloat16", "mxfp8_e4m3"), ((2, 1), (1, 3), (2, 3))),
        (("float32", "nvfp4"), ((1, 2), (3, 2), (3, 1))),
        (("fp8_row", "fp8_1x128"), ((2,), (2,), (1,))),
    ],
)
def test_batches_broadcast(gpu, rng, route, formats, batches):
    gpu.force(route)
    a, b, names, values = operands(rng, formats, (*batches[0], 70, 96), (*batches[1], 37, 96))
    bias = 100 * random_plain(rng, "float32", (*batches[2], 37))
    out = gpu.scaled_matmul(*a, *b, **names, bias=bias)
    assert_biased(out, *values, bias, bound_of(formats))


GROUPED = [
    ("bfloat16", "mxfp4"),
    ("mxfp8_e4m3", "mxfp8_e4m3"),
    ("float32", "nvfp4"),
    ("bfloat16", "fp8_1x128"),
    ("fp8_1x128", "fp8_1x128"),
    ("fp8_row", "fp8_row"),
]


@pytest.mark.parametrize("formats", GROUPED, ids="-".join)
@pytest.mark.parametrize(
    "words",
    [("few_rows",), ("many_rows", "tile_m=128"), ("many_rows", "tile_m=256"), ("expanded",)],
    ids="-".join,
)
def test_groups(gpu, rng, words, formats):
    gpu.shrink(3)
    gpu.force(*words)
    a, b, names, values = operands(rng, formats, (420, 288), (3, 67, 288))
    bias = 100 * random_plain(rng, "bfloat16", (3, 67))
    product = jax.jit(
        lambda sizes: gpu.grouped_matmul(*a, *b, sizes, **names, bias=bias, group_offset=1)
    )
    for sizes in ([7, 300, 0, 33, 5], [0, 1, 500, 9, 9], [0, 0, 0, 0, 0]):
        matrix = matrix_of_rows(sizes, 420) - 1
        assert_by_rows(product(np.int32(sizes)), *values, matrix, bias, bound_of(formats))


def test_a_batch_of_groups_keeps_its_own_order(gpu, rng):
    a, b, _, values = operands(rng, ("bfloat16", "mxfp4"), (2, 150, 64), (3, 20, 64))
    sizes = np.int32([[100, 3, 20], [0, 140, 10]])
    outs = jax.vmap(lambda a, sizes: gpu.grouped_matmul(a, None, *b, sizes))(a[0], sizes)
    for out, rows, own in zip(outs, values[0], sizes, strict=True):
        assert_by_rows(out, rows, values[1], matrix_of_rows(own, 150), None, BOUND)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("rows", "index"), [(70, [4, -1, 0]), (1, [5, 6, 2] * 30), (130, 3)])
def test_gathering(gpu, rng, route, rows, index):
    gpu.force(route)
    x, (w, values) = random_plain(rng, "bfloat16", (rows, 160)), random_nvfp4(rng, (6, 35, 160))
    bias, index = random_plain(rng, "float32", (6, 35)), np.int32(index)
    out = gpu.gather_matmul(x, None, w, None, index, bias=bias)
    assert_by_rows(out, x, values, index[..., None], bias, BOUND)


def test_many_short_gathered_products_are_sorted(gpu, rng):
    x, (w, values) = random_plain(rng, "bfloat16", (90, 1, 160)), random_nvfp4(rng, (6, 35, 160))
    bias, index = random_plain(rng, "float32", (6, 35)), rng.integers(-1, 7, 90, np.int32)
    out = gpu.gather_matmul(x, None, w, None, index, bias=bias)
    assert_by_rows(out, x, values, index[..., None], bias, BOUND)
    assert "sorted" in gpu.routes


def test_weights_on_the_left(gpu, rng):
    (w, values), x = random_nvfp4(rng, (2, 90, 64)), random_plain(rng, "float32", (3, 64))
    assert_product(gpu.scaled_matmul(w, None, x, None), values, np.float64(x), BOUND)
    assert "swapped" in gpu.routes


@pytest.mark.parametrize(("route", "format"), [x for x in CASES if x[1] not in FLOAT_SCALED])
def test_every_code_under_every_scale(gpu, route, format):
    """Row i has scale i, and one block for each code. Each activation picks one, at some size."""
    gpu.force(route)
    template, scale = random_operand(np.random.default_rng(0), format, (256, 256))
    bits = 8 * template.nbytes // 256**2
    codes = np.broadcast_to((np.arange(256) % 2**bits).astype(np.uint8), (256, 256))
    # NaN or infinity would spoil a whole row.
    with np.errstate(invalid="ignore"):
        codes = np.where(np.isfinite(codes.view(template.dtype).astype(float)), codes, 0)
    data = pack(codes, bits).view(template.dtype)
    if scale is not None:
        scale = np.broadcast_to(np.arange(256, dtype=np.uint8)[:, None], scale.shape)
    for size in (2.0**-60, 2.0**60):
        check(
            gpu,
            ("bfloat16", format),
            (md.bfloat16(size) * np.eye(256, dtype=md.bfloat16), None),
            (data, scale),
        )


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("formats", list(zip(POWERS, POWERS[1:] + POWERS[:1], strict=True)))
def test_opposite_extremes_cancel_in_groups(gpu, rng, route, formats):
    gpu.force(route)
    (a, _), (b, _), names, _ = operands(rng, formats, (70, 192), (2, 9, 192))
    exponents = np.array([2, 252, 127, 5, 200, 60])
    a_scale = (exponents + rng.integers(-2, 3, (70, 6))).astype(np.uint8)
    b_scale = (254 - exponents + rng.integers(-2, 3, (2, 9, 6))).astype(np.uint8)
    # These rows are ordinary themselves, and meet just the smallest weights.
    a[::3].view(np.uint8)[:], a_scale[::3] = 0, 220
    a[::3, a.shape[1] // 6 : a.shape[1] // 3] = a[1, : a.shape[1] // 6]
    bias, sizes = random_plain(rng, "float32", (2, 9)) * 1e-20, np.int32([30, 35])
    out = gpu.grouped_matmul(a, a_scale, b, b_scale, sizes, **names, bias=bias)
    values = decode(formats[0], a, a_scale), decode(formats[1], b, b_scale)
    assert np.isfinite(out).all()
    assert_by_rows(out, *values, matrix_of_rows(sizes, 70), bias, BOUND)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("a_format", ["bfloat16", "fp8_1x128"])
def test_any_float_scale(gpu, rng, route, a_format):
    gpu.force(route)
    formats = a_format, "fp8_1x128"
    (a, a_scale), (b, b_scale), *_ = operands(rng, formats, (70, 384), (8, 384))
    b_scale[:, 0] *= 2.0**119
    b_scale[:, 1] *= 2.0**-120
    b_scale[1, 2], b_scale[2, 0], b_scale[3, 2], b_scale[4] = 0, 0, np.nan, -b_scale[4]
    sizes = np.float32([2.0**-120, 2.0**119, 1])
    if a_scale is None:
        a = (a * sizes.repeat(128) * 16).astype(a.dtype)
    else:
        a_scale *= sizes
    out = check(gpu, formats, (a, a_scale), (b, b_scale))
    np.testing.assert_array_equal(np.isfinite(out).all(0), np.arange(8) != 3)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("a_format", ["float32", "bfloat16"])
def test_infinities_and_nans_keep_their_places(gpu, rng, route, a_format):
    gpu.force(route)
    a, b, *_ = operands(rng, (a_format, "mxfp8_e5m2"), (70, 160), (9, 160))
    a[0][3, 5], a[0][4, 159], a[0][5] = np.inf, np.nan, 1
    b[0][2, 40], b[0][3, 0], b[1][5, 4] = -np.inf, np.nan, np.nan
    out = check(gpu, (a_format, "mxfp8_e5m2"), a, b)
    assert out[5, 2] == -np.inf and np.isinf(out[3, 0])


@pytest.mark.parametrize("recipe", ["mxfp8", "nvfp4", "fp8_blockwise"])
@pytest.mark.parametrize("has_experts", [False, True])
def test_a_training_step_agrees_with_the_cpus(gpu, rng, recipe, has_experts):
    def step(implementation, x, w, g):
        options = {"recipe": recipe, "key": jax.random.key(0), "implementation": implementation}

        def layer(x, w):
            if has_experts:
                return mx.ragged_dot(x, w, np.int32([90, 50]), **options)
            return mx.dot_general(x, w, (((1,), (0,)), ((), ())), **options)

        out, backward = jax.vjp(layer, x, w)
        return out, *backward(g)

    shapes = (150, 96), (2,) * has_experts + (96, 80), (150, 80)
    arrays = [random_plain(rng, "float32", shape) for shape in shapes]
    ours = jax.jit(step, static_argnums=0)(gpu.implementation, *arrays)
    with jax.default_device(jax.devices("cpu")[0]):
        theirs = jax.jit(step, static_argnums=0)("native", *arrays)
    # A product of standard normal values is below 1 in size, so their count bounds their sum.
    bound = FLOAT8_BOUND if recipe == "fp8_blockwise" else BOUND
    for actual, expected, count in zip(ours, theirs, (96, 80, 150), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=bound * count)


def test_a_scan_over_stacked_weights_with_changing_buffers(gpu, rng):
    """On a card, XLA passes slices in place, and captures the loop with its tensor maps."""
    product = jax.jit(lambda x, w: jax.lax.map(lambda w: gpu.scaled_matmul(x, None, *w), w))
    for _ in range(3):
        a, b, _, values = operands(rng, ("bfloat16", "mxfp4"), (80, 128), (3, 64, 128))
        assert_product(product(jnp.asarray(a[0]), b), *values, BOUND)


@pytest.mark.parametrize("pair", scale_range.FEW_PAIRS, ids="-".join)
@pytest.mark.parametrize("words", ["few_rows", "split=1", "split=2", "tile_n=256", "expanded"])
def test_global_scales_of_any_size(gpu, rng, pair, words):
    gpu.force(words)
    for sizes in [*scale_range.OPPOSITE, (scale_range.LARGE, 1e-2)]:
        a, a_values = scale_range.operand(rng, pair[0], (70, 288), sizes[0])
        b, b_values = scale_range.operand(rng, pair[1], (1, 21, 288), sizes[1])
        if words == "tile_n=256":  # Only grouped products have such tiles.
            out = gpu.grouped_matmul(a, None, b, None, np.int32([70]), preferred_element_type="f")
        else:
            out = gpu.scaled_matmul(a, None, b, None, preferred_element_type="f")[0]
        scale_range.assert_where_it_fits(out, a_values, b_values[0], BOUND, 0)
