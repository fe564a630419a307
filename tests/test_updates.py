"""Rows are written, joined and regrouped, and those that were there keep their bits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from reference import INTEGERS, QUANTISED, assert_product, random_integers, random_operand

import jax_mxmma as mx
from jax_mxmma._ops import updates


def values(q):
    return np.asarray(mx.dequantize(q))


def uneven(rng, *shape):
    """Rows of very different sizes, so that a scale which they shared would show."""
    return np.float32(rng.standard_normal(shape) * 2.0 ** rng.integers(-6, 7, (*shape[:-1], 1)))


def row_by_row(x, format):
    rows = [values(mx.quantize(row, format)) for row in np.reshape(x, (-1, np.shape(x)[-1]))]
    return np.reshape(rows, np.shape(x))


def assert_same_bits(a, b):
    jax.tree.map(np.testing.assert_array_equal, a, b)


@pytest.mark.parametrize("format", [*QUANTISED, "int4_1x32", "uint4_row", "uint8_1x64"])
def test_new_rows_are_rounded_by_themselves(rng, format):
    q, new = mx.quantize(uneven(rng, 2, 5, 150), format), uneven(rng, 2, 2, 150)
    out = jax.jit(lambda q, at: q.at[:, at].set(new))(q, np.array([3, 1]))
    np.testing.assert_array_equal(values(out)[:, [3, 1]], row_by_row(new, format))
    assert_same_bits(out[:, ::2], q[:, ::2])


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("name", INTEGERS)
def test_integers_keep_their_kind_of_scale_and_zero(rng, name, dtype):
    q, _ = random_integers(rng, name, (5, 150))
    new = uneven(rng, 3, 150).astype(dtype)
    new[1], new[2, 7] = 0, np.inf
    out = jax.jit(lambda q: q.at[1:4].set(new))(q)
    assert_same_bits(out[::4], q[::4])
    step = np.repeat(np.abs(np.float64(out.scale[1])), INTEGERS[name][1] or 150)[:150]
    assert step.max() <= 2.2 * np.abs(np.float64(new[0])).max() / (
        2 ** int(name.split("_")[0][-1]) - 2
    )
    actual = values(out)
    assert (np.abs(actual[1] - np.float64(new[0])) <= 0.501 * step).all()
    assert not actual[2].any() and np.isnan(actual[3, 7])


INDICES = [
    np.s_[1],
    np.s_[-1, 2:],
    np.s_[:, ::-2],
    np.s_[..., 1, :],
    np.s_[:, 4, :, :],
    np.s_[None, 2],
    np.s_[[2, 0], [1, 5]],
    np.s_[np.array([[0], [2]]), :, np.array([1, 0])],
    np.s_[np.arange(18).reshape(3, 6) % 4 == 0],
    np.s_[:, jnp.arange(6) > 3],
    np.s_[:, 2:2],
    np.s_[...],
]


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("index", INDICES, ids=range(len(INDICES)))
def test_any_index_of_rows(rng, index, is_packed):
    q = mx.quantize(uneven(rng, 3, 6, 2, 40), "mxfp6_e2m3")
    expected = values(q).copy()
    new = uneven(rng, *expected[index].shape)
    packed = mx.quantize(new, q.format)
    expected[index] = values(packed)
    out = jax.jit(lambda q, new: q.at[index].set(new))(q, packed if is_packed else new)
    np.testing.assert_array_equal(values(out), expected)
    np.testing.assert_array_equal(values(out[index]), values(packed))


@pytest.mark.parametrize("shape", [(), (40,), (2, 1), (3, 1, 40), (1, 1, 2, 40)])
def test_values_broadcast(rng, shape):
    q, new = mx.zeros((3, 6, 2, 40), "nvfp4"), np.float32(rng.standard_normal(shape))
    expected = np.zeros(q.shape, np.float32)
    expected[:, 4] = row_by_row(new + np.zeros(40, np.float32), "nvfp4")
    np.testing.assert_array_equal(values(q.at[:, 4].set(new)), expected)


@pytest.mark.parametrize(("mode", "written"), [(None, [3]), ("drop", [3]), ("clip", [3, 4])])
def test_an_index_out_of_bounds(mode, written):
    q = mx.zeros((5, 32), "mxfp8").at[jnp.array([-2, 9])].set(3, mode=mode)
    np.testing.assert_array_equal(values(q).sum(1), 96 * np.isin(np.arange(5), written))


def test_rows_that_go_to_one_place_agree_in_any_order(rng):
    targets, leaf = np.array([[4, 1, 4], [-1, 1, 0]]), rng.integers(0, 256, (2, 5, 3, 8))
    expected = leaf.copy()
    expected[0, :, 0], expected[0, :, 1] = leaf[0, :, 2], leaf[1, :, 1]
    np.testing.assert_array_equal(updates.agreeing(leaf, jnp.array(targets[:, None])), expected)
    new = uneven(rng, 3, 32)
    q = mx.zeros((4, 32), "nvfp4").at[np.array([3, -1, 0])].set(new)
    np.testing.assert_array_equal(values(q)[[3, 0]], row_by_row(new[1:], "nvfp4"))


def test_the_blocked_axis_need_not_be_last(rng):
    new = uneven(rng, 2, 5, 64)
    q = mx.zeros((3, 64, 5), "nvfp4", axis=1).at[1:].set(new.mT)
    q = mx.concatenate([q, new.mT[..., :1].repeat([2, 1], 0)], axis=-1).reshape(1, -1, 64, 6)
    np.testing.assert_array_equal(values(q)[0, 1:, :, :5], row_by_row(new, "nvfp4").mT)
    np.testing.assert_array_equal(values(q)[0, 1:, :, 5], row_by_row(new[:, 0], "nvfp4"))
    flat = mx.zeros((3, 64), "mxfp4")
    heads = mx.MXArray(*flat, format="mxfp4", shape=(3, 4, 16), axis=(1, 2))
    out = heads.at[2].set(new[0, 0].reshape(4, 16))
    np.testing.assert_array_equal(values(out)[2].ravel(), row_by_row(new[0, 0], "mxfp4"))


def test_nvfp4_gains_the_global_scale_that_new_rows_need(rng):
    q = mx.MXArray(*random_operand(rng, "nvfp4", (3, 32)), format="nvfp4", shape=(3, 32))
    new = 1e6 * uneven(rng, 32)
    expected = np.stack([values(q)[0], row_by_row(new, "nvfp4"), values(q)[2]])
    np.testing.assert_array_equal(values(q.at[1].set(new)), expected)
    assert q.at[1].set(q[0]).global_scale is None


@pytest.mark.parametrize("format", ["nvfp4", "fp8_128x128", "fp8_tensor", "uint4_1x32"])
def test_products_and_files_heed_each_rows_own_scale(rng, format, tmp_path):
    first, second = mx.quantize(uneven(rng, 3, 160), format), uneven(rng, 4, 160)
    q = mx.concatenate([first, second, mx.zeros((2, 160), format)])
    expected = np.concatenate([values(first), row_by_row(second, format), np.zeros((2, 160))])
    x = uneven(rng, 2, 160)
    assert_product(x @ q.T, np.float64(x), expected)
    mx.save(tmp_path / "cache.safetensors", {"q": q})
    np.testing.assert_array_equal(values(mx.load(tmp_path / "cache.safetensors")["q"]), expected)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("format", [*QUANTISED, "int4_1x32", "uint8_row"])
def test_zeros_are_what_quantize_makes_of_them(format, dtype):
    q = mx.zeros((3, 50, 2), format, axis=1, dtype=dtype)
    assert_same_bits(q, mx.quantize(jnp.zeros((3, 50, 2), dtype), format, axis=1))
    assert not values(q).any()


@pytest.mark.optimised
@pytest.mark.parametrize("format", ["mxfp8", "nvfp4", "uint4_1x32"])
@pytest.mark.parametrize("index", [lambda at: np.s_[:, at[0]], lambda at: np.s_[np.arange(2), at]])
def test_a_donated_cache_is_updated_in_place(format, index):
    make = jax.jit(lambda: mx.zeros((2, 8192, 4, 64), format)).lower().compile()
    assert make.memory_analysis().temp_size_in_bytes < 1000
    q, new = make(), jnp.ones((2, 4, 64))
    write = jax.jit(lambda q, at: q.at[index(at)].set(new), donate_argnums=0)
    program = write.lower(q, np.array([5, 7])).compile()
    memory, places = program.memory_analysis(), jax.tree.map(lambda x: x.unsafe_buffer_pointer(), q)
    assert memory.alias_size_in_bytes == q.nbytes and memory.temp_size_in_bytes < 8192
    out = program(q, np.array([5, 7]))
    assert [x.unsafe_buffer_pointer() for x in jax.tree.leaves(out)] == jax.tree.leaves(places)
    assert values(out[0, 5]).all()


@pytest.mark.parametrize("spec", [P("x", None, "y"), P(None, "x", None, "y")])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_cache_stays_so(rng, kind, spec):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (kind,) * 2, devices=jax.devices("cpu"))
    q = mx.zeros((2, 8, 2, 64), "nvfp4", sharding=NamedSharding(mesh, spec))
    new, expected = uneven(rng, 2, 2, 64), np.zeros((2, 10, 2, 64), np.float32)
    expected[[0, 1], [6, 1]] = expected[:, 8] = expected[:, 9] = row_by_row(new, "nvfp4")

    def update(q, new, at):
        q = q.at[jnp.arange(2), at].set(new)
        return q, mx.concatenate([q, new[:, None], new[:, None]], 1)

    with jax.set_mesh(mesh):
        placed = jax.device_put(new, P("x")), jax.device_put(np.array([6, 1]), P("x"))
        out, longer = jax.jit(update)(q, *placed)
    np.testing.assert_array_equal(values(longer), expected)
    assert out.data_bits.sharding.is_equivalent_to(NamedSharding(mesh, spec), 4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda q: q.at[0, 0, 0], IndexError, "for the 2 axes before the blocked one"),
        (lambda q: q.at[..., :16], IndexError, "index is"),
        (lambda q: q.at[0].set(np.ones((3, 32))), ValueError, r"broadcasts to \(4, 32\)"),
        (lambda q: q.at[0].set("1"), TypeError, "values is a str"),
        (lambda q: q.at[0].set(np.complex64(1j)), TypeError, "values has dtype complex64"),
        (lambda q: q.at[0].set(mx.zeros(32, "mxfp4")), ValueError, "expected the format"),
        (lambda q: q.reshape(3, 128), ValueError, "only the axes before the blocked one"),
        (lambda q: q.reshape(5, -1, 32), ValueError, "whose product is 12"),
        (lambda q: mx.concatenate([q, q], 2), ValueError, "axis is 2"),
        (lambda q: mx.concatenate([q, q[:, 1:]]), ValueError, r"arrays\[1\] has shape"),
        (lambda q: mx.concatenate([np.ones(3)]), TypeError, "no MXArray"),
        (lambda q: mx.zeros((3, -1), "mxfp8"), ValueError, "shape is"),
        (lambda q: jnp.concatenate([q, q]), TypeError, "join it with jax_mxmma.concatenate"),
        (lambda q: jax.grad(lambda x: values(q.at[0].set(x)).sum())(1.0), TypeError, "no gradient"),
    ],
)
@pytest.mark.unsampled
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(mx.zeros((3, 4, 32), "mxfp8"))
