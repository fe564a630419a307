"""Global and row scales lose nothing where the inputs and the result fit float32."""

import jax
import ml_dtypes as md
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from reference import PLAIN, assert_biased, assert_product, decode, matrix_of_rows

import jax_mxmma as mx

SMALL, LARGE = 1e-36, 1e37
# Typical values of the two operands. With several, each row draws one.
MIXED = (SMALL, 1e-18, 1e-2, 1, 1e18, LARGE)
OPPOSITE = [(LARGE, SMALL), (SMALL, LARGE)]
SIZES = [*OPPOSITE, (LARGE, 1e-2), (1e-2, LARGE), (SMALL, 1), (1, SMALL), (MIXED, MIXED)]
WHOLE = ("nvfp4", "fp8_row")
OTHERS = ("float32", "bfloat16", "mxfp4", "mxfp6_e3m2", "mxfp8_e5m2", "mxint8", "fp8_1x128")
PAIRS = [(x, y) for x in (*WHOLE, *OTHERS) for y in WHOLE] + [(x, y) for x in WHOLE for y in OTHERS]
FEW_PAIRS = [("nvfp4", "nvfp4"), ("bfloat16", "nvfp4"), ("float32", "fp8_row"), ("nvfp4", "mxfp4")]


def plain(rng, shape, size, dtype="float32"):
    x = rng.normal(size=shape) * rng.choice(np.ravel(size), (*shape[:-1], 1))
    return np.where(abs(x) < 2.0**-125, 0, x).astype(dtype)


def values_of(q):
    values = decode(q.format, q.data, q.scale)[..., : q.shape[-1]]
    return values if q.global_scale is None else values * np.float64(q.global_scale)


def operand(rng, format, shape, size):
    """It and its float64 values. Each row has a global scale of its own."""
    if format in PLAIN:
        return (x := plain(rng, shape, size, format)), np.float64(x)
    rows = mx.quantize(plain(rng, shape, size)[..., None, :], format, implementation="xla")
    parts = (x if x is None else x[..., 0, :] for x in (rows.data, rows.scale, rows.global_scale))
    return (q := mx.MXArray(*parts, format=format, shape=shape)), values_of(q)


def assert_where_it_fits(out, a, b, tolerance, least):
    """Terms that overflow together may cancel, but not in any float32 sum."""
    size = abs(a) @ abs(b).T
    fits = (size >= least) & (size < np.finfo(np.float32).max)
    with np.errstate(over="ignore"):
        assert_product(np.where(fits, out, (a @ b.T).astype(out.dtype)), a, b, tolerance)


def least_result(backend, k, is_by_library=True):
    """A TPU flushes terms below 2^-126, and so does a CPU that stands in for it or for cuBLAS."""
    flushes = backend.name == "xla" or (is_by_library and "simulate" in backend.name)
    return k * 2.0**-126 / backend.tolerance if flushes and backend.tolerance > 1e-5 else 0


def check(backend, rng, pair, shape, sizes, **options):
    m, n, k = shape
    has_no_tiles = backend.name == "simulate:sm_80" or "fp6" in pair[1]
    least = least_result(backend, k, pair[1] in PLAIN or (has_no_tiles and m > 64))
    for a_size, b_size in sizes:
        a, a_values = operand(rng, pair[0], (m, k), a_size)
        b, b_values = operand(rng, pair[1], (n, k), b_size)
        out = backend.scaled(a, None, b, None, preferred_element_type=np.float32, **options)
        assert_where_it_fits(out, a_values, b_values, backend.tolerance_for(*pair), least)


@pytest.mark.parametrize("pair", PAIRS, ids="-".join)
@pytest.mark.parametrize("shape", [(5, 19, 168), (131, 21, 160)], ids=["few", "many"])
@pytest.mark.extremes
def test_extreme_operands(backend, rng, pair, shape):
    check(backend, rng, pair, shape, SIZES)


@pytest.mark.parametrize(
    ("pair", "fields"),
    [(x, {"split_k": 2}) for x in FEW_PAIRS] + [(x, {"expand": "b"}) for x in FEW_PAIRS[1:]],
    ids=str,
)
def test_other_routes(backend, rng, pair, fields):
    if not backend.name.startswith(("simulate:gfx", "rocm")):
        pytest.skip("only AMD's kernels take a configuration")
    check(backend, rng, pair, (18, 20, 544), OPPOSITE, config=mx.KernelConfig(**fields))


@pytest.mark.parametrize("formats", [("nvfp4", "fp8_tensor"), ("fp8_tensor", "nvfp4")])
@pytest.mark.parametrize("result", [np.float16, md.bfloat16])
def test_rounding_on_the_way_in_and_out(backend, rng, formats, result):
    for sizes in OPPOSITE:
        a, b = (plain(rng, (rows, 72), size) for rows, size in zip((7, 19), sizes, strict=True))
        bias, named = plain(rng, (19,), 100), {"a_format": formats[0], "b_format": formats[1]}
        out = backend.scaled(a, None, b, None, bias=bias, preferred_element_type=result, **named)
        values = (values_of(mx.quantize(*x)) for x in zip((a, b), formats, strict=True))
        assert_biased(out, *values, bias, backend.tolerance)


@pytest.mark.parametrize("pair", FEW_PAIRS, ids="-".join)
@pytest.mark.parametrize("kind", ["grouped", "gather"])
def test_experts(backend, rng, pair, kind):
    counts = np.int32([6, 0, 3])
    matrix = matrix_of_rows(counts, 11)
    for a_size, b_size in OPPOSITE:
        a, a_values = operand(rng, pair[0], (11, 96) if kind == "grouped" else (11, 1, 96), a_size)
        b, b_values = operand(rng, pair[1], (3, 18, 96), b_size)
        bias, table = plain(rng, (3, 18), 100), counts if kind == "grouped" else np.int32(matrix)
        options = {"bias": bias, "preferred_element_type": np.float32}
        out = np.reshape(getattr(backend, kind)(a, None, b, None, table, **options), (11, 18))
        for group in (0, 2):
            own, rows = matrix == group, a_values.reshape(11, 96)
            assert_biased(out[own], rows[own], b_values[group], bias[group], backend.tolerance)
        assert not out[matrix == 3].any()


@pytest.mark.parametrize("pair", FEW_PAIRS, ids="-".join)
@pytest.mark.parametrize("implementation", ["native", "xla"])
def test_k_across_devices(rng, pair, implementation):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:4], ("x",))
    place = NamedSharding(mesh, P(None, "x"))
    options = {"implementation": implementation, "preferred_element_type": np.float32}
    run = jax.jit(lambda a, b, bias: mx.scaled_matmul(a, None, b, None, bias=bias, **options))
    for a_size, b_size in OPPOSITE:
        a, a_values = operand(rng, pair[0], (5, 256), a_size)
        b, b_values = operand(rng, pair[1], (9, 256), b_size)
        places = [x.shardings(place) if isinstance(x, mx.MXArray) else place for x in (a, b)]
        bias = plain(rng, (9,), 100)
        assert_biased(run(*jax.device_put([a, b], places), bias), a_values, b_values, bias)


@pytest.mark.parametrize("backend", ["xla", "xla:bfloat16"], indirect=True)
@pytest.mark.parametrize("format", WHOLE)
@pytest.mark.parametrize("is_grouped", [False, True])
@pytest.mark.extremes
def test_extreme_gradients(backend, rng, format, is_grouped):
    @jax.jit
    def gradient(g, w):
        def product(x):
            if is_grouped:
                return backend.grouped(x, None, w, None, np.int32([7]))
            return backend.scaled(x, None, w, None)

        return jax.vjp(product, np.zeros((7, 40), np.float32))[1](g)[0]

    for g_size, w_size in [*SIZES, (1e-18, 1e-18), (1e-30, 1e-6)]:
        w, values = operand(rng, format, (1, 19, 40) if is_grouped else (19, 40), w_size)
        g, values = plain(rng, (7, 19), g_size), values.reshape(19, 40)
        least = least_result(backend, 19)
        assert_where_it_fits(gradient(g, w), np.float64(g), values.T, backend.tolerance, least)


@pytest.mark.parametrize("format", ["nvfp4", "fp8_row", "fp8_tensor"])
@pytest.mark.parametrize("is_ragged", [False, True])
def test_recipes(backend, rng, format, is_ragged):
    """Powers of two change no rounding, so they must only scale the results."""
    recipe = mx.Recipe(*[mx.ProductRecipe(format, format)] * 3)
    options = {"recipe": recipe, "implementation": backend.implementation}

    def product(x, w):
        if is_ragged:
            return mx.ragged_dot(x, w[None], np.int32([len(x)]), **options)
        return mx.dot_general(x, w, (((1,), (0,)), ((), ())), **options)

    @jax.jit
    def results(x, w, g):
        out, backward = jax.vjp(product, x, w)
        return out, *backward(g)

    x, w, g = (plain(rng, shape, 1) for shape in ((40, 32), (32, 24), (40, 24)))
    expected = results(x, w, g)
    for x_size, w_size, g_size in 2.0 ** np.array([[124, -110, -9], [-110, -9, 124]]):
        found = results(*(np.float32(a * b) for a, b in ((x, x_size), (w, w_size), (g, g_size))))
        sizes = x_size * w_size, g_size * w_size, x_size * g_size
        for each, wanted, size in zip(found, expected, sizes, strict=True):
            np.testing.assert_allclose(np.float64(each), np.float64(wanted) * size, 1e-5, 2.0**-126)


def test_a_tiny_scale_before_a_huge_one(backend, rng):
    """The least codes, so that a sum times its row's scale is far below 2^-126."""
    for m in (3, 131):
        data, scale = np.full((m, 16), 0x10, np.uint8), np.ones((m, 2), np.uint8)
        sizes = (np.float32(rng.uniform(1, 2, (m, 1)) * x) for x in (2.0**-116, 2.0**120))
        scale = scale.view(md.float8_e4m3fn)
        a, b = (mx.MXArray(data, scale, x, format="nvfp4", shape=(m, 32)) for x in sizes)
        out = backend.scaled(a, None, b, None, preferred_element_type=np.float32)
        assert_product(out, values_of(a), values_of(b), 1e-6)
