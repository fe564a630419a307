"""Integers with a wide scale for each group or row, against float64."""

import pickle

import jax
import jax.numpy as jnp
import ml_dtypes as md
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from reference import (
    INTEGERS,
    assert_by_rows,
    assert_product,
    matrix_of_rows,
    random_integers,
    unpack,
)

import jax_mxmma as mx

FAMILIES = [name for name in INTEGERS if name.count("_") == 1]
each_row = pytest.mark.parametrize("name", INTEGERS)
each_family = pytest.mark.parametrize("family", FAMILIES)


def uneven(rng, *shape):
    """Runs of different sizes, some of them all on one side of zero."""
    runs = (*shape[:-1], shape[-1] // 32 + 1)
    size, shift = 2.0 ** rng.integers(-3, 4, runs), rng.choice([0, 0, 4, -4], runs)
    size, shift = (x.repeat(32, -1)[..., : shape[-1]] for x in (size, shift))
    return np.float32((rng.normal(size=shape) + shift) * size)


def grid_of(q):
    """The value of each code at each place, and that of the code which is there."""
    element, block, *_ = INTEGERS[q.format]
    k, info = q.shape[-1], md.iinfo(np.dtype(element))

    def each(x):
        return np.repeat(np.float64(x), block or k, -1)[..., :k]

    scale, zero = each(q.scale), each(q.zero_point) if element[0] == "u" else np.zeros(q.shape)
    codes = unpack(q.data, info.bits)[..., :k].view(element).astype(float)
    grid = (np.arange(info.min, info.max + 1) - zero[..., None]) * scale[..., None]
    return grid, (codes - zero) * scale


@each_row
def test_values(rng, name):
    q, values = random_integers(rng, name, (2, 5, 203))
    assert q.format == "_".join(name.split("_")[:2]) and q.scale.dtype == INTEGERS[name][2]
    for copy in (q, pickle.loads(pickle.dumps(q)), jax.jit(lambda q: q.mT)(q).mT):
        np.testing.assert_allclose(mx.dequantize(copy), values, rtol=2.0**-22)


@each_row
def test_products(rng, backend, name):
    """A one-hot row shows each weight alone, however nearly its offset cancels it."""
    q, values = random_integers(rng, name, (37, 331))
    one_hot = np.eye(331, dtype=np.float32)[::9] * np.float32(0.7)
    for x in (uneven(rng, 1, 331), one_hot[:3], np.concatenate([uneven(rng, 9, 331), one_hot])):
        assert_product(backend.scaled(x, None, q, None), np.float64(x), values, backend.tolerance)


@each_row
def test_experts(rng, backend, name):
    q, values = random_integers(rng, name, (3, 21, 160))
    x, sizes, index = uneven(rng, 30, 160).astype(md.bfloat16), [2, 0, 25], np.int32([2, 0])
    out = backend.grouped(x, None, q, None, np.int32(sizes))
    assert_by_rows(out, x, values, matrix_of_rows(sizes, 30), tolerance=backend.tolerance)
    out = backend.gather(x[:2, None], None, q, None, index)
    assert_by_rows(out, x[:2, None], values, index[:, None], tolerance=backend.tolerance)


@pytest.mark.parametrize("other", ["int8_row", "mxint8", "uint4_1x32", "uint8_row_f16_offset"])
@each_row
def test_quantised_on_both_sides(rng, name, other):
    """K is ragged, and an unsigned format's padding does not stand for zero."""
    q, values = random_integers(rng, name, (19, 267))
    for m in (2, 40):
        if other == "mxint8":
            x = mx.quantize(uneven(rng, m, 267), other)
            exact = np.float64(mx.dequantize(x))
        else:
            x, exact = random_integers(rng, other, (m, 267))
        assert_product(x @ q.T, exact, values)
        assert_product(q @ x.T, values, exact)


@pytest.mark.parametrize("m", [1, 70])
@pytest.mark.parametrize("name", ["int8_row", "int8_row_bf16", "int4_1x128_f16"])
@pytest.mark.filterwarnings("ignore:.*runs plain JAX operations here")
def test_rows_rounded_to_int8(rng, backend, name, m):
    q, values = random_integers(rng, name, (45, 288))
    x = uneven(rng, m, 288).astype(md.bfloat16)
    scale = np.abs(np.float32(x)).max(-1, keepdims=True) / np.float32(127)
    rounded = np.round(np.float32(x) / scale) * np.float64(scale)
    out = backend.scaled(x, None, q, None, a_format="int8_row")
    assert_product(out, rounded, values, backend.tolerance)


@each_row
def test_gradients_through_them(rng, name):
    q, values = random_integers(rng, name, (3, 19, 139))
    x, g, sizes = uneven(rng, 7, 139), uneven(rng, 7, 19), np.int32([0, 0, 7])
    for product in (lambda x: x @ q[2].T, lambda x: mx.grouped_matmul(x, None, q, None, sizes)):
        assert_product(jax.vjp(product, x)[1](g)[0], np.float64(g), values[2].T)


@pytest.mark.parametrize("dtype", [np.float32, md.bfloat16, np.float16])
@each_family
def test_rounding(rng, family, dtype):
    x = uneven(rng, 2, 7, 203).astype(dtype)
    x[0, 0] = 0
    exact, errors = np.float64(x), []
    for rule in ("search", "floor"):
        q = mx.quantize(x, family, scale_rule=rule)
        assert q.format == family and q.scale.dtype == (np.float32 if "row" in family else dtype)
        grid, values = grid_of(q)
        error, step = np.abs(values - exact), np.abs(grid[..., 1] - grid[..., 0])
        assert (error <= np.abs(grid - exact[..., None]).min(-1) + 1e-4 * step).all()
        errors.append((error**2).sum(-1))
    # By the rule, nothing saturates and no step is longer than a symmetric grid's.
    assert (error <= 0.5001 * step).all() and not values[0, 0].any()
    most = 127 if "8_" in family else 7
    assert (step <= 1.01 * np.abs(exact).max(-1, keepdims=True) / most).all()
    assert (errors[0] <= errors[1] * (1 + 1e-4)).all() and errors[0].sum() < errors[1].sum()
    again = mx.quantize(x, family, scale=(q.scale, q.zero_point))
    jax.tree.map(np.testing.assert_array_equal, again, q)


@pytest.mark.parametrize("dtype", [np.float32, md.bfloat16, np.float16])
@each_family
def test_extreme_values(family, dtype):
    top, x = float(md.finfo(dtype).max), np.zeros((6, 32))
    x[:, :2] = [[top, -top], [-top, 0.3 * top], [top, top], [1e-7, 0], [np.nan, 1], [1, -np.inf]]
    x = x.astype(dtype)
    for rule in ("floor", "search"):
        values = np.float64(mx.dequantize(mx.quantize(x, family, scale_rule=rule), dtype))
        np.testing.assert_allclose(values[:4], np.float64(x[:4]), rtol=0.25)
        assert np.isnan(values[4:]).all()


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@each_family
def test_sharding(rng, family, kind):
    mesh = jax.make_mesh((2, 2), ("n", "k"), (kind,) * 2, devices=jax.devices("cpu"))
    x, w, split = uneven(rng, 4, 256), uneven(rng, 16, 256), NamedSharding(mesh, P("n", "k"))
    q = mx.quantize(w, family)
    with jax.set_mesh(mesh):
        placed = jax.device_put(q, q.shardings(split))
        made = jax.jit(lambda w: mx.quantize(w, family))(jax.device_put(w, split))
        out = jax.jit(lambda x, q: x @ q.T)(x, placed)
    assert placed.data_bits.addressable_shards[0].data.size == q.data_bits.size // 4
    jax.tree.map(np.testing.assert_array_equal, made, q)
    assert_product(out, np.float64(x), grid_of(q)[1])


@each_row
def test_unedited_models(rng, name):
    q, values = random_integers(rng, name, (2, 24, 256))
    x, tokens = uneven(rng, 5, 128), np.int32([3, 0, 23])
    out, rows = mx.quantized(lambda w: (x @ w[1, :, 128:].T, w[0][tokens]))(q)
    assert_product(out, np.float64(x), values[1, :, 128:])
    np.testing.assert_allclose(rows, values[0, tokens], rtol=2.0**-22)


@each_family
def test_each_method_of_calibration_beats_the_last(rng, family):
    w = rng.normal(size=(200, 48)).astype(md.bfloat16)
    x = np.float32(rng.normal(size=(900, 200)) @ uneven(rng, 200, 200) * rng.uniform(0.1, 3, 200))
    errors = []
    for method in ("nearest", "search", "gptq"):
        q, report = mx.quantize_model(
            lambda w, x: x @ w, w, [x], family, method=method, progress=False
        )
        assert {q.format, *(row.format for row in report.values())} == {family}
        assert q.scale.dtype == (np.float32 if "row" in family else md.bfloat16)
        errors.append(np.linalg.norm(x @ (mx.dequantize(q) - np.float32(w))))
    # A search sees no correlation between inputs, and with 8 bits it has little else to gain.
    assert errors[2] < min(errors[:2]) and (errors[1] < errors[0] or "8_" in family)


@each_family
def test_recipes(rng, family):
    x, w = uneven(rng, 40, 75), uneven(rng, 75, 24)
    recipe = mx.Recipe(*[mx.ProductRecipe(family, family)] * 3)
    out, backward = jax.vjp(
        lambda x, w: mx.dot_general(x, w, (((1,), (0,)), ((), ())), recipe=recipe), x, w
    )

    def rounded(x):
        return grid_of(mx.quantize(x, family))[1]

    assert_product(out, rounded(x), rounded(w.T))
    assert_product(backward(out)[1], rounded(x.T), rounded(out.T))


def test_raw_arrays_keep_their_scales_type(rng):
    q, values = random_integers(rng, "int4_1x64_f16", (9, 128))
    x, nibbles = uneven(rng, 3, 128), unpack(q.data, 4).view(md.int4)
    for data in (q.data, jnp.asarray(nibbles)):
        out = mx.scaled_matmul(x, None, data, q.scale, b_format="int4_1x64")
        assert_product(out, np.float64(x), values)
    assert mx.quantize(x, "int4_1x64_f16").scale.dtype == np.float16


def test_a_zero_is_never_dropped_or_guessed(rng):
    q, _ = random_integers(rng, "uint4_1x32", (4, 64))
    x, sizes = uneven(rng, 4, 64), {"format": q.format, "shape": q.shape}
    with pytest.raises(TypeError, match="would drop its zero point"):
        _data, _scale = q
    with pytest.raises(TypeError, match="b is a plain array; expected an MXArray"):
        mx.scaled_matmul(x, None, q.data, q.scale, b_format=q.format)
    with pytest.raises(ValueError, match="zero_point and offset are None"):
        mx.MXArray(q.data, q.scale, **sizes)
    with pytest.raises(ValueError, match="zero_point was given"):
        mx.MXArray(q.data, q.scale, zero_point=q.zero_point, offset=q.scale, **sizes)
    with pytest.raises(ValueError, match=r"expected \(scale, zero_point\)"):
        mx.quantize(x, q.format, scale=q.scale)
    with pytest.raises(ValueError, match="offsets come only from checkpoints"):
        mx.quantize(x, "uint4_1x32_offset")


@pytest.mark.parametrize("other", [np.float32, md.bfloat16])
def test_orbax_never_reads_scales_as_another_type(rng, tmp_path, other):
    ocp = pytest.importorskip("orbax.checkpoint")
    w = uneven(rng, 8, 128)
    q, target = (mx.quantize(w.astype(x), "uint4_1x32").astype(other) for x in (np.float16, other))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "q", {"w": q})
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "q", jax.eval_shape(lambda: {"w": q}))
        np.testing.assert_array_equal(mx.dequantize(restored["w"]), mx.dequantize(q))
        with pytest.raises(ValueError, match="f16_scale_bits"):
            checkpointer.restore(tmp_path / "q", {"w": target})
