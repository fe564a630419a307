"""Integer formats on each route, against float64."""

import jax
import ml_dtypes as md
import numpy as np
import pytest
from reference import (
    INTEGERS,
    assert_biased,
    assert_by_rows,
    assert_product,
    matrix_of_rows,
    pack,
    random_integers,
    random_nvfp4,
    random_plain,
)
from test_scale_range import assert_where_it_fits

import jax_mxmma as mx

KERNELS = ["few_rows", "many_rows"]
ROUTES = [*KERNELS, "expanded"]
# Between them, these have each element, block, type of scale and kind of zero.
SOME = [
    "int4_1x32_f16",
    "uint4_1x128_bf16",
    "uint4_1x32_offset",
    "uint8_1x64",
    "int8_row",
    "uint4_row_f16",
    "uint8_row_bf16_offset",
]
BOUND = 1e-4


def array_of(name, codes, scale, zero):
    """An array with those parts, of which `zero` counts if it has one, and its values."""
    element, block, scale_type, kind = INTEGERS[name]
    codes, scale = codes.astype(element), scale.astype(scale_type)
    zero = zero.astype(scale_type if kind == "offset" else np.uint8)

    def each(x):
        return np.repeat(np.float64(x), block or codes.shape[-1], -1)

    with np.errstate(invalid="ignore"):
        values = (np.float64(codes) - each(zero) * (kind == "zero_point")) * each(scale)
        values += each(zero) if kind == "offset" else 0
    data, parts = pack(codes.view(np.uint8), int(element[-1])), {kind: zero} if kind else {}
    family = "_".join(name.split("_")[:2])
    return mx.MXArray(data, scale, format=family, shape=codes.shape, **parts), values


def of_sizes(rng, name, k, sizes):
    """Each row's scales are about one of `sizes`, and each offset cancels one of the codes."""
    element, block, scale_type, kind = INTEGERS[name]
    blocks = len(sizes), k // (block or k)
    scale = rng.choice([-1, 1], blocks) * rng.uniform(1, 2, blocks) * np.array(sizes)[:, None]
    zero = rng.integers(0, 16, blocks)
    if kind == "offset":
        zero = -zero * np.float64(scale.astype(scale_type))
    return array_of(name, random_plain(rng, element, (len(sizes), k)), scale, zero)


def multiply(gpu, a, b, **options):
    return gpu.scaled_matmul(a, None, b, None, **{"preferred_element_type": "f"} | options)


@pytest.mark.parametrize("name", INTEGERS)
@pytest.mark.parametrize("route", KERNELS)
def test_every_format_in_both_kernels(gpu, rng, route, name):
    """Scales are not aligned, every ring goes round, and a one-hot row shows one weight alone."""
    gpu.shrink(2)
    gpu.force(route)
    m, n, k = (21, 75, 8736) if route == "few_rows" else (300, 259, 1056)
    x, (w, values) = random_plain(rng, "bfloat16", (m, k)), random_integers(rng, name, (n, k))
    x[::2] *= np.arange(k) == rng.integers(0, k, (len(x[::2]), 1))
    assert_product(multiply(gpu, x, w), np.float64(x), values, BOUND)


@pytest.mark.parametrize("name", ["uint4_1x128", "uint8_1x32_f16", "uint4_1x64_bf16_offset"])
@pytest.mark.parametrize("route", KERNELS)
def test_every_code_from_every_origin(gpu, rng, route, name):
    gpu.shrink(16)  # Then blocks are as wide as they can be.
    gpu.force(route)
    element, block, _, kind = INTEGERS[name]
    codes = np.broadcast_to(np.arange(256) % 2 ** int(element[-1]), (256, 256))
    scale = rng.uniform(1, 2, (256, 256 // block))
    origins = np.broadcast_to(np.arange(256)[:, None], scale.shape)
    zero = (4 - origins / 8) * scale if kind == "offset" else origins
    (w, values), x = array_of(name, codes, scale, zero), np.eye(256, dtype=md.bfloat16)
    assert_product(multiply(gpu, x, w), np.float64(x), values, 2**-16)


@pytest.mark.parametrize("name", SOME)
@pytest.mark.parametrize(
    "words",
    [
        ("few_rows", "tiles=3"),
        ("few_rows", "tiles=6"),
        ("many_rows", "tile_m=32", "split=1"),
        ("many_rows", "tile_m=160", "split=2"),
        ("expanded",),
    ],
    ids="-".join,
)
def test_plans_with_batches_and_a_bias(gpu, rng, words, name):
    gpu.force(*words)
    x = random_plain(rng, "float32", (2, 1, 7 if "few_rows" in words else 70, 416))
    w, values = random_integers(rng, name, (1, 3, 67, 416))
    bias = random_plain(rng, "float32", (2, 3, 67))
    out = multiply(gpu, x, w, bias=bias, preferred_element_type=md.bfloat16)
    assert_biased(out, np.float64(x), values, bias, BOUND)


@pytest.mark.parametrize("name", SOME)
@pytest.mark.parametrize("words", ["few_rows", "tile_m=128", "tile_m=256", "expanded"])
def test_groups(gpu, rng, words, name):
    gpu.shrink(3)
    gpu.force(words, *["many_rows"] * ("tile" in words))
    x, bias = random_plain(rng, "bfloat16", (420, 288)), random_plain(rng, "float32", (3, 67))
    w, values = random_integers(rng, name, (3, 67, 288))
    options = {"bias": bias, "group_offset": 1, "preferred_element_type": "f"}
    product = jax.jit(lambda sizes: gpu.grouped_matmul(x, None, w, None, sizes, **options))
    for sizes in ([7, 300, 0, 33, 5], [0, 1, 50, 400, 9]):
        matrix = matrix_of_rows(sizes, 420) - 1
        assert_by_rows(product(np.int32(sizes)), x, values, matrix, bias, BOUND)


@pytest.mark.parametrize("name", SOME)
@pytest.mark.parametrize(("rows", "index"), [(1, [4, -1, 0]), (1, [5, 6, 2] * 30), (130, [3, 6])])
def test_gathering_for_rows_in_int8(gpu, rng, name, rows, index):
    x, exact = random_integers(rng, "int8_row", (len(index), rows, 160))
    (w, values), index = random_integers(rng, name, (6, 35, 160)), np.int32(index)
    out = gpu.gather_matmul(x, None, w, None, index, preferred_element_type="f")
    assert_by_rows(out, exact, values, index[:, None], None, BOUND)


@pytest.mark.parametrize("name", SOME)
@pytest.mark.parametrize("route", [*ROUTES, "swapped"])
def test_integers_on_the_left(gpu, rng, route, name):
    a, a_values = random_integers(rng, name, (170, 203))
    if route == "swapped":
        b = b_values = random_plain(rng, "float32", (5, 203))
    else:
        gpu.force(route)
        b, b_values = random_nvfp4(rng, (21, 203))
    assert_product(multiply(gpu, a, b), a_values, np.float64(b_values), BOUND)


@pytest.mark.parametrize("name", ["uint4_1x32", "uint8_1x32_offset"])
@pytest.mark.parametrize("route", KERNELS)
def test_long_sums_of_one_sign(gpu, rng, route, name):
    """Tensor cores cut their sums, and each change of unit rounds them."""
    gpu.force(route)
    scale, codes = rng.uniform(1, 2, (10, 256)), rng.integers(0, 16, (10, 8192))
    w, values = array_of(name, codes, scale, scale / 3)
    x = abs(random_plain(rng, "bfloat16", (9, 8192)))
    assert_product(multiply(gpu, x, w), np.float64(x), values, BOUND)


@pytest.mark.parametrize("name", [x for x in SOME if "_f16" not in x])
@pytest.mark.parametrize("a_format", ["bfloat16", "int8_row", "uint4_1x32_offset"])
@pytest.mark.parametrize("route", ROUTES)
def test_scales_of_any_size(gpu, rng, route, a_format, name):
    gpu.force(route)
    sizes = [0, *np.exp2([-140, -130, -124, -101, -99, -40, 0, 40, 99, 101, 117])]
    w, values = of_sizes(rng, name, 256, sizes)
    if a_format == "bfloat16":
        x = rng.uniform(1, 2, (24, 256)) * np.exp2([-126, -100, 0, 60, 120, 126] * 4)[:, None]
        x[12:] *= np.arange(256) == rng.integers(0, 256, (12, 1))
        exact = np.float64(x := x.astype(md.bfloat16))
    else:
        x, exact = of_sizes(rng, a_format, 256, sizes)
    # The CPU, which stands in for cuBLAS, flushes terms.
    least = 256 * 2.0**-126 / BOUND * (route == "expanded")
    assert_where_it_fits(multiply(gpu, x, w), exact, values, BOUND, least)


@pytest.mark.parametrize("name", SOME)
@pytest.mark.parametrize("route", KERNELS)
def test_infinities_and_nans_keep_their_places(gpu, rng, route, name):
    gpu.force(route)
    w, values = of_sizes(rng, name, 256, [1, 1, np.nan, 1, 0, 1])
    x = random_plain(rng, "bfloat16", (5, 256))
    x[1, 5], x[3, 255] = np.inf, np.nan
    out = np.asarray(multiply(gpu, x, w))
    assert_product(out, np.float64(x), values, BOUND)
    assert np.isfinite(out).sum() == 3 * 5
