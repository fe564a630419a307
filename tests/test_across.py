"""Products that contract the rows of a packed array, and batches that lie behind those rows."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import (
    INTEGERS,
    QUANTISED,
    assert_by_rows,
    assert_product,
    decode,
    matrix_of_rows,
    random_integers,
    random_nvfp4,
    random_operand,
    random_plain,
)

import jax_mxmma as mx

WIDE = ("float32", "bfloat16", "float16")
# A few of the integer rows, so that a sample has as many other formats.
FORMATS = (*QUANTISED, *[*INTEGERS][::7])
ROWS = (((1,), (0,)), ((), ()))
EXACT = mx.Recipe()


def packed(rng, format, shape):
    """An array with any codes and a different scale in every block, and its float64 values."""
    if format in INTEGERS:
        return random_integers(rng, format, shape)
    if format == "nvfp4":
        return random_nvfp4(rng, shape)
    data, scale = random_operand(rng, format, shape)
    values = decode(format, data, scale)[..., : shape[-1]]
    if format.startswith("mx") and data.dtype != np.uint8:
        data = np.pad(data, [(0, 0)] * (len(shape) - 1) + [(0, -shape[-1] % 32)])
    return mx.MXArray(data, scale, format=format, shape=shape), values


def dot(backend, x, q, numbers=ROWS, dtype=jnp.float32):
    return mx.dot_general(
        x, q, numbers, None, dtype, recipe=EXACT, implementation=backend.implementation
    )


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("shape", [(1, 301, 96), (3, 37, 290), (20, 130, 160), (150, 67, 50)])
def test_every_format(rng, backend, format, shape):
    (m, n, k), (a_type, out_type) = shape, rng.choice(WIDE, 2)
    x, (q, values) = random_plain(rng, a_type, (m, n)), packed(rng, format, (n, k))
    out = dot(backend, x, q, dtype=out_type)
    assert out.dtype == out_type
    assert_product(out, np.float64(x), values.T, backend.tolerance)


@pytest.mark.parametrize("format", ["mxfp8_e4m3", "nvfp4", "fp8_row", "uint4_1x32", "int8_row"])
@pytest.mark.parametrize(("tokens", "size"), [(1, 128), (2, 64), (19, 32)])
def test_attention_over_a_cache(rng, backend, format, tokens, size):
    (keys, k), (values, v) = (packed(rng, format, (2, 75, 3, size)) for _ in "kv")
    # Two heads of the queries share each head of the cache.
    x = random_plain(rng, "float32", (2, tokens, 3, 2, size))
    scores = dot(backend, x, keys, (((4,), (3,)), ((0, 2), (0, 2))))
    rows = np.float64(x).transpose(0, 2, 1, 3, 4).reshape(2, 3, -1, size)
    assert_product(scores.reshape(2, 3, -1, 75), rows, k.swapaxes(1, 2), backend.tolerance)
    p = np.asarray(jax.nn.softmax(scores / abs(scores).max()))
    out = dot(backend, p, values, (((4,), (1,)), ((0, 1), (0, 2))))
    rows, columns = np.float64(p).reshape(2, 3, -1, 75), v.transpose(0, 2, 3, 1)
    assert_product(out.reshape(2, 3, -1, size), rows, columns, backend.tolerance)


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "fp8_1x128", "uint4_1x64_f16_offset"])
@pytest.mark.parametrize("sizes", [(1, 0, 2, 1), (40, 3, 0, 21)])
def test_experts(rng, backend, format, sizes):
    m, (q, values) = sum(sizes) + 2, packed(rng, format, (4, 45, 96))
    x = random_plain(rng, "float32", (m, 45))
    x[-1] = np.nan
    out = mx.ragged_dot(x, q, np.array(sizes), implementation=backend.implementation)
    assert_by_rows(out, x, values.mT, matrix_of_rows(sizes, m), tolerance=backend.tolerance)


@pytest.mark.parametrize("m", [2, 24])
@pytest.mark.parametrize("format", ["mxfp8_e4m3", "mxfp4"])
def test_a_nan_scale_spoils_only_its_own_columns(rng, backend, format, m):
    data, scale = random_operand(rng, format, (40, 96))
    scale.view(np.uint8)[17, 1] = 255
    x = random_plain(rng, "float32", (m, 40))
    out = dot(backend, x, mx.MXArray(data, scale, format=format, shape=(40, 96)))
    assert_product(out, np.float64(x), decode(format, data, scale).T, backend.tolerance)


@pytest.mark.parametrize("m", [1, 24])
def test_long_sums_of_equal_terms_keep_the_bound(backend, m):
    q = mx.quantize(np.ones((8192, 32), np.float32), "mxfp8")
    x = np.full((m, 8192), 0.7, np.float32)
    assert_product(dot(backend, x, q), np.float64(x), np.ones((32, 8192)), backend.tolerance)


@pytest.mark.filterwarnings("error")
def test_any_dimension_numbers(rng):
    sizes = {"b": 2, "c": 3, "d": 4, "e": 5, "k": 40, "m": 6}
    cases = itertools.product(itertools.permutations("bcdek"), itertools.permutations("bcdm"))
    for i, (own, other) in enumerate(rng.choice(np.array([*cases], object), 8)):
        q, values = packed(rng, "mxfp4", [sizes[x] for x in own if x != "k"] + [sizes["k"]])
        order = np.argsort([own.index(x) for x in own if x != "k"] + [own.index("k")])
        x = random_plain(rng, "float32", [sizes[x] for x in other])
        sides = [(x, np.float64(x), other), (q.transpose(order), values.transpose(order), own)]
        (lhs, a, left), (rhs, b, right) = sides[:: (-1) ** i]
        numbers = [[[*map(x.index, role)] for x in (left, right)] for role in ("dc", "b")]
        out = "".join(x for x in ("b", *(x for x in left + right if x not in "bcd")))
        formula = f"{''.join(left)},{''.join(right)}->{out}"
        exact, bound = np.einsum(formula, a, b), 1e-5 * np.einsum(formula, abs(a), abs(b))
        served = jax.jit(mx.quantized(jax.lax.dot_general), static_argnums=2)
        frozen = tuple(tuple(map(tuple, x)) for x in numbers)
        for actual in (mx.dot_general(lhs, rhs, numbers), served(lhs, rhs, frozen)):
            np.testing.assert_array_less(abs(actual - exact), bound)


def test_the_operator_takes_either_axis_on_either_side(rng):
    (q, values), (r, others) = packed(rng, "nvfp4", (2, 24, 40)), packed(rng, "mxfp4", (7, 24))
    x = random_plain(rng, "float32", (3, 1, 5, 24))
    assert_product(x @ q, np.float64(x), values.mT)
    assert_product(q.mT @ x.mT, values.mT, np.float64(x))
    assert_product((x[0, 0, 0] @ q)[:, None], np.float64(x[0, 0, :1]), values.mT)
    assert_product((q.mT @ x[0, 0, 0])[:, None], np.float64(x[0, 0, :1]), values.mT)
    assert_product(r @ q, others, values.mT)
    assert_product(q[0].T @ q[1], values[0].T, values[1].T)
    assert (jnp.bfloat16(x) @ q).dtype == jnp.bfloat16
    with pytest.raises(ValueError, match=r"shapes \(5, 23\) and \(2, 24, 40\); expected"):
        x[0, 0, :, 1:] @ q
    with pytest.raises(TypeError, match=r"an operand of @ .*int32"):
        np.int32(x) @ q


def test_derivatives_and_vmap(rng):
    q, values = packed(rng, "nvfp4", (3, 24, 40))
    x, g = (random_plain(rng, "float32", (3, 5, size)) for size in (24, 40))
    out, pull_back = jax.vjp(lambda x: jax.vmap(lambda x, q: x @ q)(x, q), x)
    assert_product(out, np.float64(x), values.mT)
    assert_product(pull_back(g)[0], np.float64(g), values)
    assert_product(jax.jvp(lambda x: x @ q, (x,), (2 * x,))[1], 2 * np.float64(x), values.mT)


@pytest.mark.parametrize("format", ["mxfp8", "nvfp4", "uint4_1x32"])
def test_a_cache_is_read_where_it_lies(format):
    def attend(x, keys, values):
        scores = mx.dot_general(x, keys, (((3,), (3,)), ((0, 2), (0, 2))), recipe=EXACT)
        return mx.dot_general(scores, values, (((3,), (1,)), ((0, 1), (0, 2))), recipe=EXACT)

    cache = jax.eval_shape(lambda: mx.quantize(jnp.zeros((2, 4096, 3, 128)), format))
    with jax.default_device(jax.devices("cpu")[0]):
        compiled = jax.jit(attend).lower(jnp.zeros((2, 1, 3, 128)), cache, cache).compile()
    # The scores, and in NVFP4 a global scale for each row, take four bytes a row.
    assert compiled.memory_analysis().temp_size_in_bytes < 13 * 2 * 4096 * 3
