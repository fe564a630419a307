"""Products across blocks on each route, and operands whose heads lie behind their rows."""

import zlib

import ml_dtypes as md
import numpy as np
import pytest
import test_scale_range as scale_range
from reference import (
    INTEGERS,
    SCALED,
    assert_by_rows,
    assert_product,
    decode,
    matrix_of_rows,
    pack,
    random_buffers,
    random_operand,
    random_plain,
)

from jax_mxmma._backends.xla import matrix_units
from jax_mxmma._core.formats import FORMATS
from jax_mxmma._core.grouped import RaggedTransposedMatmul
from jax_mxmma._core.products import Epilogue, Matmul, TransposedMatmul
from jax_mxmma._cuda import source
from jax_mxmma._rules.grouped import transposed_p
from jax_mxmma._rules.primitive import bind
from jax_mxmma._rules.product import matmul_p, transposed_matmul_p

WIDE = ["bfloat16", "float32", "float16"]
# A plain float8 with a global scale is `fp8_row`. With "shared", a matrix has one global scale.
FLOATS = [*SCALED, "fp8_1x128", "float8_e5m2", "float8_e4m3fn rows", "nvfp4 rows", "nvfp4 shared"]
SOME_INTEGERS = ["int4_1x32_f16", "uint4_1x128_bf16", "uint8_1x64_f16_offset", "int8_row"]
ROUTES = ["across,split=1", "across,split=2", "expanded"]
BOUND = 1e-4

pytestmark = pytest.mark.filterwarnings("ignore:.*XLA multiplies what the kernels have expanded")


def weights(rng, name, shape):
    """The format, parts and values of `b`."""
    format, _, global_scales = name.partition(" ")
    kinds = FORMATS["bfloat16"], FORMATS[format], FORMATS["float32"].element
    *batch, n, k = shape
    parts, _, values = random_buffers(rng, Matmul(*kinds, 1, n, k, (*batch,), (*batch,)))
    del parts["a"]
    if global_scales:
        scales = rng.uniform(0.1, 10, (*batch, n if global_scales == "rows" else 1, 1))
        parts["b_global_scale"] = np.float32(np.broadcast_to(scales, (*batch, n, 1)))
        values = values * parts["b_global_scale"]
    return format, parts, values


def across(gpu, a, format, parts, out="float32", **fields):
    kinds = FORMATS[a.dtype.name], FORMATS[format], FORMATS[out].element
    is_ragged = "ends" in parts
    problem = (RaggedTransposedMatmul if is_ragged else TransposedMatmul)(*kinds, **fields)
    primitive = transposed_p if is_ragged else transposed_matmul_p
    options = {"implementation": gpu.implementation, "config": None}
    return np.asarray(bind(primitive, problem, {"a": a} | parts, **options)["out"])


def check(gpu, a, format, parts, values, **options):
    out = across(gpu, a, format, parts, **options)
    assert_product(out, np.float64(a), np.swapaxes(values, -1, -2), BOUND)
    return out


@pytest.fixture
def without(monkeypatch):
    """Takes a slow way out of the kernels, since it would hide a quick one that gave NaN."""
    make = source.make_kernel

    def leave_out(way):
        macro = {"float64": "ExactlyAcross(...) 0", "mending": "IsFinite(...) true"}[way]
        text = f'}}\n#include "across/recompute.cuh"\n#define {macro}\nnamespace mxmma {{\n'

        def changed(name, chip, declarations, *rest, **options):
            return make(name, chip, declarations + text * ("across" in name), *rest, **options)

        monkeypatch.setattr(source, "make_kernel", changed)

    return leave_out


def slow_way(name):
    """Global scales that differ are beyond the quick routes' one term."""
    return "float64" if name == "nvfp4 rows" else "mending"


@pytest.fixture
def rng(request):
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", FLOATS + SOME_INTEGERS)
def test_formats_on_every_route(gpu, rng, without, route, name):
    gpu.shrink(3)
    gpu.force(route)
    without(slow_way(name))
    # The last tiles are partial, and a ring goes round more than once.
    m, n, k = map(int, map(rng.choice, ([1, 5, 13, 30, 61, 70], [1201, 1202, 1208], [96, 288])))
    a = random_plain(rng, rng.choice(WIDE), (m, n))
    check(gpu, a, *weights(rng, name, (n, k)), out=rng.choice(WIDE))


@pytest.mark.parametrize("name", INTEGERS)
def test_every_integer_format(gpu, rng, without, name):
    test_formats_on_every_route(gpu, rng, without, rng.choice(ROUTES), name)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("dtype", WIDE[1:])
def test_rows_are_not_rounded(gpu, rng, without, route, dtype):
    """Against ones on a diagonal, each result is one value of `a`."""
    gpu.force(route)
    without("mending")
    a, ones = random_plain(rng, dtype, (9, 160)), pack(2 * np.eye(160, dtype=np.uint8), 4)
    parts = {"b": ones, "b_scale": np.full((160, 5), 127, np.uint8)}
    np.testing.assert_array_equal(across(gpu, a, "mxfp4", parts), a)


@pytest.mark.parametrize("dtype", WIDE[:2])
@pytest.mark.parametrize("name", ["mxfp8_e4m3", "fp8_1x128"])
@pytest.mark.parametrize("m", [33, 64])
def test_long_sums_across_of_one_sign(gpu, rng, dtype, name, m):
    """Tensor cores cut their sums, so here the errors add up."""
    gpu.force("across", "split=1")
    format, parts, values = weights(rng, name, (8192, 160))
    parts["b"] = parts["b"].view(np.uint8) & 0x7F
    check(gpu, abs(random_plain(rng, dtype, (m, 8192))), format, parts, abs(values))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", ["mxfp8_e4m3", "nvfp4 shared", "mxfp6_e2m3", *SOME_INTEGERS[1:3]])
@pytest.mark.parametrize("inner_axes", [0, 1, 2])
def test_heads_behind_positions_across(gpu, rng, without, route, name, inner_axes):
    gpu.force(route)
    without("mending")
    a = random_plain(rng, rng.choice(WIDE), (2, 1, 3, 4, 139))
    check(gpu, a, *weights(rng, name, (2, 2, 3, 139, 96)), inner_axes=inner_axes)


@pytest.mark.parametrize("route", ["few_rows", "tiles=2", "many_rows", "expanded"])
@pytest.mark.parametrize("name", ["mxfp8_e4m3", "nvfp4 rows", "fp8_1x128", *SOME_INTEGERS[1:]])
@pytest.mark.parametrize("k", [32, 64, 128, 224, 544])
def test_heads_behind_positions_along(gpu, rng, route, name, k):
    gpu.force(route)
    format, parts, values = weights(rng, name, (2, 3, 141, k))
    a = random_plain(rng, "bfloat16", (2, 3, rng.choice([1, 4, 20, 40]), k))
    if name == "mxfp8_e4m3":  # These results are mended.
        parts["b_scale"].view(np.uint8)[1, 1, 7], a = 1, a * md.bfloat16(2.0**60)
        values = decode(format, parts["b"], parts["b_scale"])
    kinds = FORMATS["bfloat16"], FORMATS[format], FORMATS["float32"].element
    problem = Matmul(*kinds, inner_axes=1, epilogue=Epilogue(column_scales="rows" in name))
    out = bind(matmul_p, problem, {"a": a} | parts, implementation=gpu.implementation, config=None)
    assert_product(out["out"], np.float64(a), values, BOUND)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", ["mxfp4", "mxfp8_e4m3", "nvfp4 rows", "uint4_1x128_f16"])
def test_groups_across(gpu, rng, route, name):
    gpu.force(route)
    a, (format, parts, values) = (
        random_plain(rng, "bfloat16", (150, 136)),
        weights(rng, name, (3, 136, 96)),
    )
    a[20, 3] = np.inf
    for sizes in ([7, 100, 0, 33, 10], [0, 1, 149, 0, 0], [150, 0, 0, 0, 0]):
        table = {"ends": np.cumsum(sizes, dtype=np.int32), "matrices": np.int32([-1, 2, 0, 1, 3])}
        matrix = table["matrices"][matrix_of_rows(sizes, 150)]
        assert_by_rows(across(gpu, a, format, parts | table), a, values.mT, matrix, None, BOUND)


def test_panels_across(gpu, rng, without, monkeypatch):
    monkeypatch.setattr(matrix_units, "PANEL_ELEMENTS", 1)
    gpu.force("expanded")
    without("mending")
    a = random_plain(rng, "bfloat16", (2, 5, 300))
    check(gpu, a, *weights(rng, "nvfp4 shared", (2, 300, 64)), out="bfloat16", inner_axes=1)


def test_the_library_rounds_a_large_result(gpu, rng, without, monkeypatch):
    monkeypatch.setattr(matrix_units, "_NEVER_SPLIT", 1)
    gpu.force("expanded")
    without("mending")
    a = random_plain(rng, "bfloat16", (5, 50))
    check(gpu, a, *weights(rng, "mxfp4", (50, 64)), out="bfloat16")


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("format", SCALED)
def test_every_code_under_every_scale_across(gpu, rng, route, format):
    """Row i has scale i, and every code. Each row of `a` picks one, at some size."""
    gpu.force(route)
    template, scale = random_operand(rng, format, (256, 256))
    bits = 8 * template.nbytes // 256**2
    data = pack(np.broadcast_to((np.arange(256) % 2**bits).astype(np.uint8), (256, 256)), bits)
    # A NaN scale would spoil every column.
    scales = np.where(np.isnan(np.arange(256, dtype=np.uint8).view(scale.dtype)), 0, range(256))
    parts = {"b": data, "b_scale": np.broadcast_to(np.uint8(scales)[:, None], scale.shape)}
    a = np.diag(2.0 ** np.linspace(100, -100, 256).round()).astype(md.bfloat16)
    a = a[[0, 1, 254, *rng.choice(256, 13)]]
    check(gpu, a, format, parts, decode(format, *parts.values()))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("format", ["mxfp4", "mxfp8_e4m3", "fp8_1x128"])
def test_empty_blocks_take_no_slow_way(gpu, rng, without, route, format):
    """A cache's unused positions are zeros under the least scale, and may be negative zeros."""
    gpu.force(route)
    without("mending")
    _, parts, values = weights(rng, format, (200, 128))
    parts["b"].view(np.uint8)[90:], values[90:] = 0x88 if format == "mxfp4" else 0x80, 0
    parts["b_scale"][90:] = 2.0**-127
    check(gpu, random_plain(rng, "float32", (2, 200)), format, parts, values)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("format", ["mxfp8_e4m3", "mxfp8_e5m2", "fp8_1x128"])
@pytest.mark.parametrize("dtype", WIDE[:2])
def test_infinities_and_nans_keep_their_places_across(gpu, rng, route, format, dtype):
    gpu.force(route)
    a, (_, parts, _) = random_plain(rng, dtype, (70, 140)), weights(rng, format, (140, 160))
    a[3, 5], a[4, 139], a[5] = np.inf, np.nan, 1
    parts["b"][2, 40], parts["b"][3, 1], parts["b_scale"][135, -1] = -np.inf, np.nan, np.nan
    out = check(gpu, a, format, parts, decode(format, *parts.values()))
    assert np.isinf(out[3]).any() and np.isfinite(out[5]).sum() == 126


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", ["nvfp4 shared", "float8_e4m3fn rows", "uint8_1x32_offset"])
@pytest.mark.parametrize("dtype", WIDE[:2])
def test_scales_of_any_size_across(gpu, rng, route, name, dtype):
    gpu.force(route)
    for a_size, b_size in [(2.0**120, 2.0**-115), (2.0**-120, 2.0**115), (2.0**-120, 2.0**90)]:
        format, parts, values = weights(rng, name, (130, 64))
        for part in [x for x in parts if parts[x].dtype == np.float32]:
            parts[part] = parts[part] * np.float32(b_size)
        a = scale_range.plain(rng, (7, 130), a_size, dtype)
        check(gpu, a, format, parts, values * b_size)
