"""What every implementation of the grouped products must do, against float64."""

import functools
import mmap
import random

import jax
import jax.numpy as jnp
import ml_dtypes as md
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import (
    PLAIN,
    QUANTISED,
    assert_by_rows,
    decode,
    matrix_of_rows,
    random_nvfp4,
    random_operand,
    random_plain,
)

import jax_mxmma as mx

FORMATS = (*QUANTISED, *PLAIN)
BF16_FP8 = "bfloat16", "mxfp8_e4m3"
INT32 = np.iinfo(np.int32)


def operands(rng, formats, a_shape, b_shape):
    """The four arguments, the keywords that name their formats, and both operands' values."""
    a, b = random_operand(rng, formats[0], a_shape), random_operand(rng, formats[1], b_shape)
    names = {f"{side}_format": x for side, x in zip("ab", formats, strict=True) if x in QUANTISED}
    return (*a, *b), names, (decode(formats[0], *a), decode(formats[1], *b))


def check_grouped(backend, rng, formats, shape, all_sizes, offset=None, groups=None):
    """One compiled product, for each list of sizes."""
    m, n, k = shape
    groups = groups or len(all_sizes[0])
    arguments, names, values = operands(rng, formats, (m, k), (groups, n, k))
    bias = random_plain(rng, "float32", (groups, n))
    product = jax.jit(functools.partial(backend.grouped, **names))
    for sizes in all_sizes:
        out = product(*arguments, np.int32(sizes), group_offset=offset, bias=bias)
        matrix = matrix_of_rows(sizes, m) - (offset or 0)
        assert_by_rows(out, *values, matrix, bias, backend.tolerance_for(*formats))
    assert product._cache_size() == 1


def test_sizes_on_which_others_have_failed(backend, rng):
    all_sizes = [
        [33, 0, 1, 70, 46],
        [0, 0, 150, 0, 0],
        [0, 0, 0, 0, 0],
        [3, 17, 0, 2, 9],
        [40, -7, 31, INT32.min, 5],
        [100, 100, 100, 0, 100],
        [1, INT32.max, INT32.max, INT32.max, 4],
    ]
    check_grouped(backend, rng, ("mxfp8_e4m3", "mxfp4"), (150, 37, 160), all_sizes)


def test_pairs_of_formats(backend, rng, sweep):
    pairs = [(a, b) for a in FORMATS for b in FORMATS]
    for pair in pairs if sweep else random.Random(backend.name).sample(pairs, 3):
        check_grouped(backend, rng, pair, (45, 21, 96), [[20, 0, 3, 19]])
        arguments, names, (a, b) = operands(rng, pair, (3, 2, 96), (4, 21, 96))
        out = backend.gather(*arguments, np.int32([3, 4, 0]), **names)
        assert_by_rows(out, a, b, np.int32([[3], [4], [0]]), None, backend.tolerance)


@pytest.mark.parametrize("offset", [0, 2, 5, -1, 2**31 - 1])
def test_group_offset(rng, offset):
    sizes = np.int32([4, 9, 0, 7, 11, 3])
    arguments, _, values = operands(rng, ("bfloat16", "mxfp4"), (40, 64), (2, 5, 64))
    out = mx.grouped_matmul(*arguments, sizes, group_offset=np.int32([offset]))
    matrix = matrix_of_rows(sizes, 40)
    assert_by_rows(out, *values, np.where(matrix < 6, matrix - offset, -1))


def test_512_experts_with_an_offset(backend, rng):
    sizes = rng.multinomial(90, rng.dirichlet(np.full(520, 0.1)))
    check_grouped(backend, rng, ("bfloat16", "mxfp4"), (100, 8, 32), [sizes], 5, 512)


@pytest.mark.extremes
def test_nan_in_dead_rows_and_unused_experts_reaches_nothing(backend, rng):
    (a, a_values), (b, b_values) = random_nvfp4(rng, (50, 96)), random_nvfp4(rng, (3, 20, 96))
    bias, sizes = random_plain(rng, "bfloat16", (3, 20)), np.int32([5, 18, 0, 9])

    def spoiled(q, *parts):
        scale, global_scale = np.array(q.scale), np.array(q.global_scale)
        for part in parts:
            scale[part] = global_scale[part] = np.nan
        return mx.MXArray(q.data, scale, global_scale, format="nvfp4", shape=q.shape)

    a, b, bias[1] = spoiled(a, np.s_[:5], np.s_[32:]), spoiled(b, 1), np.nan
    for config in (None, mx.KernelConfig(tile_k=64, split_k=2))[: 1 + ("gfx1201" in backend.name)]:
        out = backend.grouped(a, None, b, None, sizes, group_offset=1, bias=bias, config=config)
        matrix = matrix_of_rows(sizes, 50) - 1
        assert_by_rows(out, a_values, b_values, matrix, bias, backend.tolerance)


@pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
def test_dead_rows_have_no_say_in_quantising(rng, format):
    x, (w, values) = random_plain(rng, "float32", (20, 100)), random_nvfp4(rng, (2, 9, 100))
    rounded = np.float64(mx.dequantize(mx.quantize(x * (np.arange(20) < 15)[:, None], format)))
    x[15:18], x[18:] = 1e30, np.nan
    out = mx.grouped_matmul(x, None, w, None, np.uint8([8, 7]), a_format=format)
    assert_by_rows(out, rounded, values, matrix_of_rows([8, 7], 20))


def test_integers_and_narrow_results(backend, rng):
    arguments, _, values = operands(rng, ("int8", "int4"), (40, 70), (3, 9, 70))
    bias, sizes = rng.integers(-1000, 1000, 9, np.int32), np.int32([7, 20, 10])
    out = backend.grouped(*arguments, sizes, bias=bias)
    assert out.dtype == np.int32
    assert_by_rows(out, *values, matrix_of_rows(sizes, 40), np.tile(bias, (3, 1)))
    arguments, _, values = operands(rng, ("bfloat16", "mxfp4"), (2, 2048), (3, 40, 2048))
    out = backend.gather(*arguments, 2, preferred_element_type=md.bfloat16)
    assert out.dtype == md.bfloat16
    assert_by_rows(out, *values, 2, None, backend.tolerance)


@pytest.mark.parametrize("tokens", [1, 9])
def test_routing(backend, rng, tokens):
    x, (w, values) = random_plain(rng, "bfloat16", (tokens, 100)), random_nvfp4(rng, (6, 35, 100))
    bias, x = random_plain(rng, "float32", (6, 35)), x[:, None, None]
    product = jax.jit(lambda index: backend.gather(x, None, w, None, index, bias=bias))
    for choices in (range(6), [-1, 6, 2, 2], [INT32.min, INT32.max, 5]):
        index = rng.choice(choices, (tokens, 4)).astype(np.int32)
        assert_by_rows(product(index), x, values, index[..., None], bias, backend.tolerance)


def test_a_layer_of_a_stack_inside_scan(backend, rng):
    arguments, _, values = operands(rng, ("float32", "mxfp4"), (2, 20, 64), (3, 17, 64))
    _, outs = jax.lax.scan(lambda _, i: (None, backend.gather(*arguments, i)), None, jnp.arange(4))
    for layer, out in enumerate(outs):
        assert_by_rows(out, *values, layer, None, backend.tolerance)


@pytest.mark.parametrize("implementation", ["native", "xla"])
def test_a_stack_above_four_gib(rng, implementation):
    groups, (x, _, *last), names, values = 8200, *operands(rng, BF16_FP8, (2, 8192), (64, 8192))

    def stack(matrix):
        """Pages that are never touched take no memory, and JAX does not copy aligned arrays."""
        zeros = np.frombuffer(mmap.mmap(-1, groups * matrix.size), np.uint8)
        zeros[-matrix.size :] = matrix.view(np.uint8).ravel()
        return jax.device_put(zeros.reshape(groups, *matrix.shape), jax.devices("cpu")[0])

    arguments, options = (x, None, *map(stack, last)), names | {"implementation": implementation}
    grouped = mx.grouped_matmul(*arguments, 2 * (np.arange(groups) == groups - 1), **options)
    for out in (grouped, mx.gather_matmul(*arguments, groups - 1, **options)):
        assert_by_rows(out, values[0], values[1][None], 0)


@pytest.mark.parametrize("index", [2**32, -(2**32), np.int64(2**32), np.uint32([2**32 - 1])])
def test_an_index_does_not_wrap_into_range(index):
    assert not mx.gather_matmul(jnp.ones((2, 32)), None, jnp.ones((1, 3, 32)), None, index).any()


@given(
    sizes=st.lists(st.integers(-3, 40), max_size=6),
    shape=st.tuples(st.integers(0, 90), st.integers(0, 40), st.integers(0, 100)),
    implementation=st.sampled_from(["native", "xla"]),
    seed=st.integers(0, 2**32),
)
def test_any_shape(sizes, shape, implementation, seed):
    (m, n, k), groups, rng = shape, len(sizes), np.random.default_rng(seed)
    arguments, _, values = operands(rng, ("float32", "mxint8"), (m, k), (groups, n, k))
    options = {"bias": random_plain(rng, "float32", (groups, n)), "implementation": implementation}
    out = mx.grouped_matmul(*arguments, np.int32(sizes), **options)
    assert_by_rows(out, *values, matrix_of_rows(sizes, m), options["bias"])
    out = mx.gather_matmul(*arguments, np.int32(sizes) % 7, **options)
    assert_by_rows(out, *values, np.int32(sizes)[:, None] % 7, options["bias"])


@pytest.mark.parametrize("mapped", ["a", "b", "table", "bias", "a b table bias"])
@pytest.mark.parametrize("is_grouped", [True, False])
def test_vmap(rng, mapped, is_grouped):
    a, (b, values) = random_plain(rng, "float32", (2, 12, 64)), random_nvfp4(rng, (2, 3, 5, 64))
    bias = random_plain(rng, "float32", (2, 3, 5))
    tables = np.int32([[5, 0, 4], [1, 8, 9]] if is_grouped else [[2, 3, 0], [-1, 1, 1]])
    call = mx.grouped_matmul if is_grouped else mx.gather_matmul
    axes = [0 if name in mapped.split() else None for name in ("a", "b", "table", "bias")]
    given = [x if axis == 0 else x[0] for x, axis in zip((a, b, tables, bias), axes, strict=True)]
    outs = jax.vmap(lambda a, b, t, bias: call(a, None, b, None, t, bias=bias), axes)(*given)
    for example, out in enumerate(outs):
        i, j, t, c = (example if axis == 0 else 0 for axis in axes)
        matrix = matrix_of_rows(tables[t], 12) if is_grouped else tables[t][:, None]
        assert_by_rows(out, a[i], values[j], matrix, bias[c])


@pytest.mark.parametrize("implementation", ["native", "xla"])
def test_work_and_memory_do_not_grow_with_the_experts(implementation):
    def cost(groups):
        w = jax.eval_shape(lambda: mx.quantize(jnp.ones((groups, 256, 512)), "mxfp4"))
        product = functools.partial(mx.grouped_matmul, implementation=implementation)
        lowered = jax.jit(product).lower(jnp.ones((512, 512)), None, w, None, jnp.ones(groups, int))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert cost(80) < cost(8) + 10_000


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"a": np.ones((2, 4, 32))}, ValueError, r"a has 3 dimensions; expected 2, \[M, K\]"),
        ({"b": np.ones((5, 32))}, ValueError, r"b has 2 dimensions; expected 3, \[G, N, K\]"),
        ({"group_sizes": np.ones(4, int)}, ValueError, r"group_sizes has shape \(4,\); exp"),
        ({"group_sizes": np.ones(3)}, TypeError, "group_sizes has dtype float32"),
        ({"group_sizes": [1, 1, 1]}, TypeError, "group_sizes is a list"),
        ({"group_offset": np.ones(2, int)}, ValueError, "group_offset has shape"),
        ({"group_offset": 0, "group_sizes": np.ones(2, int)}, ValueError, "at least the 3"),
        ({"bias": np.ones((2, 5))}, ValueError, r"bias has shape \(2, 5\); expected \(3, 5\)"),
        ({"index": np.ones(3, int), "a": np.ones((2, 4, 32))}, ValueError, "index has shape"),
        ({"index": True}, TypeError, "index has dtype bool"),
    ],
)
@pytest.mark.unsampled
def test_bad_arguments(change, error, message):
    good = {"a": np.ones((4, 32)), "a_scale": None, "b": np.ones((3, 5, 32)), "b_scale": None}
    with pytest.raises(error, match=message):
        if "index" in change:
            mx.gather_matmul(**good | change)
        else:
            mx.grouped_matmul(**good | {"group_sizes": np.ones(3, int)} | change)


@pytest.mark.parametrize("k", [512, 500])
def test_gathering_does_not_copy_the_stack(k):
    w = jax.eval_shape(lambda: mx.quantize(jnp.ones((32, 512, k)), "mxfp8"))
    compiled = jax.jit(mx.gather_matmul).lower(jnp.ones((1, k)), None, w, None, 3).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < w.nbytes / 8


def test_vmap_of_no_examples():
    over_rows = jax.vmap(mx.grouped_matmul, (0, None, None, None, None))
    out = over_rows(jnp.ones((0, 4, 32)), None, jnp.ones((2, 3, 32)), None, jnp.ones(2, int))
    assert out.shape == (0, 4, 3)
