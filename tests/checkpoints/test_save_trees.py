"""`save` takes any pytree, and `load(like=)` gives it back."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_mxmma as mx

X = np.random.default_rng(0).normal(size=(3, 64)).astype(np.float32)


def round_trip(file, model, like, call, axis):
    packed = mx.quantize_tree(model, "mxfp4", axis=axis)[0]
    mx.save(file, packed)
    loaded = mx.load(file, like=like)
    assert jax.tree.structure(loaded) == jax.tree.structure(packed)
    np.testing.assert_array_equal(mx.quantized(call)(loaded), mx.quantized(call)(packed))
    return loaded


def test_equinox(tmp_path):
    def make():
        return eqx.nn.MLP(64, 8, 32, 1, jax.nn.gelu, key=jax.random.key(0))

    round_trip(tmp_path / "a", make(), eqx.filter_eval_shape(make), lambda m: m(X[0]), -1)


@pytest.mark.flax
def test_linen_and_nnx(tmp_path):
    linen, nnx = (pytest.importorskip(f"flax.{x}", exc_type=Exception) for x in ("linen", "nnx"))
    layer, key = linen.Dense(8), jax.random.key(0)
    like = jax.eval_shape(layer.init, key, X)
    round_trip(tmp_path / "a", layer.init(key, X), like, lambda p: layer.apply(p, X), -2)

    def make(seed):
        tied = nnx.Linear(64, 64, rngs=(rngs := nnx.Rngs(seed)))
        return nnx.Sequential(tied, nnx.Dropout(0.5, rngs=rngs), nnx.relu, tied)

    loaded = round_trip(
        tmp_path / "b", make(1), nnx.eval_shape(lambda: make(2)), lambda m: m(X), -2
    )
    assert loaded.layers[0].kernel is loaded.layers[3].kernel


def test_numbers_text_and_keys_come_from_the_file(tmp_path):
    def make(n):
        key = jax.random.key(n, impl="rbg")
        return {"step": n, "rate": n / 3, "name": "é" * n, "more": [key, None, n, jax.nn.relu]}

    mx.save(tmp_path / "a", make(7))
    like = make(1)
    like["more"][2] = jax.ShapeDtypeStruct((), jnp.int32)
    loaded = mx.load(tmp_path / "a", like=like)
    assert loaded == make(7) and type(loaded["step"]) is int and loaded["more"][2].dtype == "int32"


def test_a_tree_that_does_not_fit_is_refused(tmp_path):
    mx.save(file := tmp_path / "a", {"a": {"w": mx.quantize(X, "mxfp4"), "b": X[0]}})
    for like, message in [
        ({"w": X}, "like lacks 'a.b'"),
        ({"w": X, "b": X[0], "c": X}, "like has 'a.c', which the file lacks"),
        ({"w": X.T, "b": X[0]}, r"shape \(64, 3\) for 'a.w'"),
    ]:
        with pytest.raises(ValueError, match=message):
            mx.load(file, like={"a": like})
    assert mx.load(file, "a.w", like={"a": {"w": X}})["a"]["w"].format == "mxfp4"


@pytest.mark.parametrize("spec", [jax.P("x"), jax.P(None, "x")])
def test_leaves_are_placed_like_those_of_the_tree(spec, tmp_path):
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu")[:2], "x"), spec)
    q = mx.quantize(np.resize(X, (64, 6)), "mxfp4", axis=0)
    placed = jax.device_put(q, q.shardings(sharding))
    mx.save(tmp_path / "a", [q, q])
    for got in mx.load(
        tmp_path / "a", like=[placed, jax.ShapeDtypeStruct(q.shape, "f", sharding=sharding)]
    ):
        assert got.data_bits.sharding.is_equivalent_to(placed.data_bits.sharding, 2)
        np.testing.assert_array_equal(mx.dequantize(got), mx.dequantize(q))
