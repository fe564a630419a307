"""A format is a row of the table: a new one runs through plain JAX, and no kernel reads it."""

import dataclasses

import jax
import jax.numpy as jnp
import ml_dtypes as md
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from reference import assert_product

import jax_mxmma as mx
from jax_mxmma._backends import table
from jax_mxmma._core import formats
from jax_mxmma._core.formats import (
    BF16,
    E2M1,
    E4M3,
    E5M2,
    E8M0,
    F16,
    F32,
    I4,
    I8,
    WHOLE,
    Element,
    Format,
)
from jax_mxmma._core.products import Matmul

I2, E3M4 = Element("i2", 2, np.dtype(md.int2)), Element("e3m4", 8, np.dtype(md.float8_e3m4))
ROWS = [
    Format("new_int2", I2, F16, 64),
    Format("new_e3m4", E3M4, BF16, 8),
    Format("new_q4", I4, F16, 32),
    Format("new_int4", I4, F32, 128),
    Format("new_int4_row", I4, BF16, WHOLE),
    Format("new_int8_tiles", I8, F32, 16, block_rows=8),
    Format("new_mxint4", I4, E8M0, 64, shift=-2),
    Format("new_two_level", I8, E5M2, 64),
    Format("new_fp4_row", E2M1, F32, WHOLE),
]


@pytest.fixture(params=ROWS, ids=str)
def row(request, monkeypatch):
    monkeypatch.setitem(formats.SCALED_FORMATS, request.param.name, request.param)
    return request.param


def uneven(rng, *shape):
    return np.float32(rng.normal(size=shape) * 2.0 ** rng.integers(-3, 4, (*shape[:-1], 1))) * (
        np.float32(2) ** rng.integers(-2, 3, shape[-1] // 8 + 1).repeat(8)[: shape[-1]]
    ).astype(np.float32)


def units(row, q):
    """What an element of 1 stands for at each place, from the stored parts alone."""
    scale = np.float64(q.scale) * 2.0**row.shift
    scale = scale if q.global_scale is None else scale * np.float64(q.global_scale)
    return scale.repeat(row.block or q.shape[-1], -1)[..., : q.shape[-1]]


def stored_values(row, q):
    bits = np.unpackbits(np.asarray(q.data).view(np.uint8), -1, bitorder="little")
    codes = np.packbits(bits.reshape(*q.shape[:-1], -1, row.element.bits), -1, bitorder="little")
    return np.float64(codes[..., : q.shape[-1], 0].view(row.element.dtype)) * units(row, q)


@pytest.mark.parametrize("options", [{"scale_rule": "rceil"}, {"scale_rule": "search"}], ids=str)
def test_each_value_gets_the_nearest_element(rng, row, options):
    x = uneven(rng, 2, 19, 139)
    q = mx.quantize(x, row.name, **options)
    values, grid = stored_values(row, q), row.element.values()
    np.testing.assert_allclose(mx.dequantize(q), values, rtol=2.0**-23)
    candidates = units(row, q)[..., None] * grid[np.isfinite(grid)]
    least = np.abs(candidates - x[..., None]).min(-1)
    assert (np.abs(values - x) <= least + 1e-6 * np.abs(x)).all()
    if options["scale_rule"] == "rceil":  # No value saturates, and no scale wastes much range.
        reach = x / units(row, q)
        lowest = grid.min() if row.is_lopsided else -row.element.largest
        reach = np.maximum(reach / row.element.largest, reach / lowest)
        assert reach.max() <= 1 + 1e-6 and reach.max(-1).max(-1).min() > 0.5
        again = mx.quantize(x, row.name, scale=(q.scale, q.global_scale))
        np.testing.assert_array_equal(again.data_bits, q.data_bits)


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_products_and_gradients(rng, row, platform, monkeypatch):
    """For a TPU, the operations are those for matrix units."""
    if platform == "tpu":
        (units_path,) = (x for x in table.BACKENDS if x.platform == "tpu")
        monkeypatch.setattr(table, "BACKENDS", [dataclasses.replace(units_path, platform=None)])
        jax.clear_caches()
    close = {"tolerance": 1e-4} if platform == "tpu" else {}
    x, q = uneven(rng, 7, 139), mx.quantize(uneven(rng, 3, 19, 139), row.name)
    exact, values = np.float64(x), stored_values(row, q)
    out, backward = jax.vjp(lambda x: x @ q[1].T, x)
    assert_product(out, exact, values[1], **close)
    assert_product(backward(out)[0], np.float64(out), values[1].T, **close)
    assert_product(mx.scaled_matmul(x, None, q[0], None), exact, values[0], **close)
    rounded = stored_values(row, mx.quantize(x, row.name))
    assert_product(mx.scaled_matmul(x, None, q, None, a_format=row.name), rounded, values, **close)
    assert_product(
        mx.grouped_matmul(x, None, q, None, np.array([0, 0, 7])), exact, values[2], **close
    )
    assert_product(mx.quantized(lambda q, x: x @ q[2].T)(q, x), exact, values[2], **close)
    if platform == "tpu":
        jax.clear_caches()


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_sharding(rng, row, kind):
    mesh = jax.make_mesh((2, 2), ("n", "k"), (kind,) * 2, devices=jax.devices("cpu"))
    x, w, split = uneven(rng, 4, 256), uneven(rng, 16, 256), NamedSharding(mesh, P("n", "k"))
    q = mx.quantize(w, row.name)
    with jax.set_mesh(mesh):
        placed = jax.device_put(q, q.shardings(split))
        made = jax.jit(lambda w: mx.quantize(w, row.name))(jax.device_put(w, split))
        out = jax.jit(lambda x, q: x @ q.T)(x, placed)
    assert placed.data_bits.addressable_shards[0].data.size == q.data_bits.size // 4
    jax.tree.map(np.testing.assert_array_equal, made, q)
    assert_product(out, np.float64(x), stored_values(row, q))


def test_saving_and_calibrating(rng, row, tmp_path):
    w, x = uneven(rng, 139, 24), uneven(rng, 300, 139)
    tensors = {"plain": mx.quantize(w.astype(np.float16), row.name, axis=0)}
    tensors["fitted"], _ = mx.quantize_model(
        lambda w, x: x @ w, w, [x], row.name, method="gptq", progress=False
    )
    errors = [np.linalg.norm(x @ (mx.dequantize(q) - w)) for q in tensors.values()]
    assert errors[1] < errors[0]
    tensors |= mx.quantize_tree({"mlp.up.weight": w.T}, row.name)[0]
    assert {q.format for q in tensors.values()} == {row.name}
    mx.save(tmp_path / "q", tensors)
    jax.tree.map(np.testing.assert_array_equal, mx.load(tmp_path / "q"), tensors)


def test_the_kernels_decline_it(row):
    x = jnp.ones((2, 128))
    for implementation in ("native", "simulate:gfx950", "simulate:sm_90"):
        with pytest.raises(mx.UnsupportedError, match=f"cannot do format={row}"):
            mx.quantize(x, row.name, implementation=implementation)
        with pytest.raises(mx.UnsupportedError, match=f"cannot do b={row}"):
            mx.scaled_matmul(x, None, mx.quantize(x, row.name), None, implementation=implementation)


def test_no_backend_ignores_a_new_field():
    @dataclasses.dataclass(frozen=True)
    class Twisted(Format):
        twist: int = 0

    problem = Matmul(formats.FORMATS["float32"], Twisted("new", I4, F16, 32, twist=8), F32)
    assert all(backend.lacks(problem) for backend in table.BACKENDS)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ((formats.U4, F16, 32), "signed elements or a zero"),
        ((I4, I8, 32), "a float scale"),
        ((I4, F16, 48), "blocks of 8, 16, 32"),
        ((I4, F16, 32, -2), "a shift only"),
        ((I4, E4M3, WHOLE), "wide scales"),
    ],
)
def test_a_row_that_nothing_could_read_is_refused(fields, expected):
    with pytest.raises(ValueError, match=f"expected {expected}"):
        Format("new", *fields)
