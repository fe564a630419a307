"""Pointwise and patch convolutions are products, in serving, calibration and training."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from served import assert_close, check, normal, weight

import jax_mxmma as mx

LAST, FIRST = ("NHWC", "HWIO", "NHWC"), ("NCHW", "OIHW", "NCHW")


def patchwise(w, x):
    return lax.conv_general_dilated(x, w, (2, 2), "SAME", dimension_numbers=LAST)


@pytest.mark.parametrize(
    ("numbers", "x_shape", "w_shape", "axis", "strides", "padding"),
    [
        (LAST, (2, 5, 3, 40), (1, 1, 40, 6), 2, (1, 1), "SAME"),
        (FIRST, (2, 40, 5, 7), (6, 40, 1, 1), 1, (2, 3), ((1, 2), (-1, 0))),
        (LAST, (2, 9, 10, 3), (4, 3, 3, 6), (0, 1, 2), (4, 3), "SAME"),
        (FIRST, (2, 3, 13, 11), (6, 3, 4, 3), (1, 2, 3), (5, 3), "VALID"),
        (("WCN", "IWO", "CNW"), (7, 20, 3), (20, 2, 6), (0, 1), (2,), "SAME"),
    ],
)
def test_kernels_are_read_packed(numbers, x_shape, w_shape, axis, strides, padding, rng):
    def fn(w, x):
        return lax.conv_general_dilated(x, w, strides, padding, dimension_numbers=numbers)

    check(fn, weight(rng, w_shape, axis), normal(rng, *x_shape))


@pytest.mark.parametrize(
    "other", [{"window_strides": (1, 2)}, {"rhs_dilation": (2, 1)}, {"feature_group_count": 2}]
)
def test_other_convolutions_expand(other, rng):
    def fn(w, x):
        settings = {"window_strides": (2, 2), "padding": "SAME", "dimension_numbers": LAST}
        return lax.conv_general_dilated(x, w, **settings | other)

    w = weight(rng, (2, 2, 8, 6), (0, 1, 2))
    x = normal(rng, 1, 4, 4, 8 * other.get("feature_group_count", 1))
    with pytest.warns(mx.ExpansionWarning, match="conv_general_dilated"):
        assert_close(jax.jit(mx.quantized(fn))(w, x), fn(mx.dequantize(w), x))


def test_a_recipe_trains_them_as_it_does_a_product_of_patches(rng):
    def by_hand(w, x):
        rows = x.reshape(2, 3, 2, 2, 2, 16).swapaxes(2, 3).reshape(2, 3, 2, 64)
        return mx.dot_general(rows, w.reshape(64, 8), (((3,), (0,)), ((), ())), recipe="mxfp6")

    def with_gradients(fn):
        return jax.jit(jax.value_and_grad(lambda *pair: jnp.sum(fn(*pair) ** 2), (0, 1)))(w, x)

    w, x = normal(rng, 2, 2, 16, 8), normal(rng, 2, 6, 4, 16)
    assert_close(with_gradients(mx.quantized(patchwise, "mxfp6")), with_gradients(by_hand))


def test_a_recipe_leaves_fixed_filters_and_adapters_exact(rng):
    def fn(p, x):
        x = patchwise(jnp.ones((2, 2, 16, 16)), x)
        return patchwise(p["w"], x) + patchwise(p["b"], patchwise(p["a"], x))

    shapes = {"w": (2, 2, 16, 8), "a": (2, 2, 16, 2), "b": (1, 1, 2, 8)}
    params, seen = {name: normal(rng, *x) for name, x in shapes.items()}, []
    jax.eval_shape(mx.quantized(fn, "mxfp8", where=seen.append), params, normal(rng, 2, 4, 4, 16))
    assert len(seen) == 4 and [x.weight_name for x in seen if x.by_default] == ["p.w"]


def test_on_a_mesh(rng):
    w, x = weight(rng, (2, 2, 16, 8), (0, 1, 2)), normal(rng, 2, 5, 4, 16)
    plain = mx.dequantize(w)
    expected = [patchwise(plain, x), jax.jit(mx.quantized(patchwise, "mxfp8"))(plain, x)]
    with jax.set_mesh(jax.make_mesh((2,), ("x",), devices=jax.devices("cpu")[:2])):
        split = jax.device_put(x, jax.P("x"))
        mapped = jax.shard_map(patchwise, in_specs=(jax.P(), jax.P("x")), out_specs=jax.P("x"))
        for fn in (patchwise, mapped):
            pairs = (mx.quantized(fn), w), (mx.quantized(fn, "mxfp8"), plain)
            assert_close([jax.jit(run)(own, split) for run, own in pairs], expected)


def test_quantize_model_finds_them(rng):
    def fn(layers, x):
        return jax.vmap(eqx.nn.Sequential(layers))(x)

    key, sizes = jax.random.key(0), [(4, 64, 4, 4), (64, 24, 1, 1), (24, 8, 3, 1)]
    layers = [eqx.nn.Conv2d(*x, use_bias=False, key=key) for x in sizes]
    x = normal(rng, 3, 4, 12, 16)
    packed, report = mx.quantize_model(fn, layers, [x], "mxfp4")
    found = {name: (row.axes, row.inputs) for name, row in report.items()}
    assert found == {"0.weight": ((1, 2, 3), 36), "1.weight": ((1,), 36)}
    assert "conv_general_dilated" in report.left_alone["2.weight"]
    check(fn, packed, x)
    np.testing.assert_allclose(mx.dequantize(packed[0].weight), layers[0].weight, atol=0.04)
