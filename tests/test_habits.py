"""Frozen arrays survive what JAX and its libraries do to a tree's leaves."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from reference import SCALED, assert_product, random_plain

import jax_mxmma as mx

FORMATS = ["mxfp8", "mxfp4", "nvfp4"]


def bits(q):
    parts = q.data, q.scale, q.global_scale
    return [(x.dtype, x.shape, np.asarray(x).tobytes()) for x in parts if x is not None]


def temporaries(function, *arguments, **options):
    compiled = jax.jit(function, **options).lower(*arguments).compile()
    return compiled.memory_analysis().temp_size_in_bytes


def abstract(format, *shape):
    x = jax.ShapeDtypeStruct(shape, jnp.float32)
    return jax.eval_shape(lambda x: mx.quantize(x, format), x)


@pytest.mark.parametrize("format", SCALED)
def test_holds_the_same_bits_and_works_in_every_call(rng, format, tmp_path):
    x = random_plain(rng, "float32", (5, 100))
    q = mx.quantize(random_plain(rng, "float32", (3, 8, 100)), format)
    frozen, other = [q, x]
    assert other is x and frozen is frozen and isinstance(frozen, mx.MXArray)
    assert all(leaf.dtype.kind == "u" for leaf in jax.tree.leaves(frozen))
    assert bits(frozen) == bits(q) and (frozen.shape, frozen.nbytes) == (q.shape, q.nbytes)

    def calls(q):
        layer = q[1]
        return (
            mx.dequantize(q.transpose((1, 2, 0))),
            x @ layer.T,
            mx.scaled_matmul(x, None, q, None, a_format="mxfp8", implementation="xla"),
            mx.dot_general(x, q, (((1,), (2,)), ((), ()))),
            jax.grad(lambda x: jax.vmap(lambda q: x @ q.T)(q).sum())(x),
        )

    jax.tree.map(np.testing.assert_array_equal, jax.jit(calls)(frozen), jax.jit(calls)(q))
    assert jax.tree.structure(frozen[1:].T.T) == jax.tree.structure(frozen)
    mx.save(tmp_path / "q", {"q": frozen})
    assert bits(mx.load(tmp_path / "q")["q"]) == bits(q)
    assert bits(pickle.loads(pickle.dumps(frozen))) == bits(q)


@pytest.mark.parametrize("format", FORMATS)
def test_zeros_like_gives_zeros(format):
    q = jax.tree.map(jnp.zeros_like, mx.quantize(jnp.ones((2, 64)), format))
    assert not mx.dequantize(q).any() and not (q @ q.T).any()


@pytest.mark.parametrize("format", FORMATS)
def test_grad_refuses_the_leaves_and_an_optimiser_keeps_them(rng, format):
    x, q = random_plain(rng, "float32", (4, 64)), mx.quantize(rng.normal(size=(8, 64)), format)
    params = {"weight": q, "bias": jnp.ones(8)}

    def loss(params):
        return ((x @ params["weight"].T + params["bias"]) ** 2).mean()

    with pytest.raises(TypeError, match="uint8"):
        jax.grad(loss)(params)
    groups = {"weight": optax.set_to_zero(), "bias": optax.adam(0.1)}
    optimiser = optax.multi_transform(groups, {name: name for name in groups})

    def step(params):
        gradients = jax.grad(loss, allow_int=True)(params)
        gradients["weight"] = jax.tree.map(jnp.zeros_like, params["weight"])
        return optax.apply_updates(params, optimiser.update(gradients, optimiser.init(params))[0])

    for updated in (step(params), jax.jit(step)(params)):
        assert bits(updated["weight"]) == bits(q) and loss(updated) < loss(params)


def test_freezing_what_is_being_differentiated_raises():
    """The gradient would be zeros, and so NaN."""
    q = mx.quantize(jnp.ones((2, 32)), "mxfp8")
    with pytest.raises(TypeError, match=r"no gradient.*freeze, and keep it out of what jax.grad"):
        jax.grad(lambda q: mx.dequantize(q).sum())(q)


def test_leaves_that_were_cast_are_refused():
    q = mx.quantize(jnp.ones((2, 32)), "nvfp4")
    with pytest.raises(TypeError, match="leaves have been changed"):
        jax.tree.map(lambda x: x.astype(jnp.bfloat16), q)
    frozen = q
    widened = jax.tree.map(lambda x: x.astype(jnp.float32) if x.itemsize == 4 else x, frozen)
    for cast in (jax.tree.map(lambda x: x.astype(jnp.float32), frozen), widened):
        with pytest.raises(TypeError, match="leaves have been changed"):
            mx.dequantize(cast)


@pytest.mark.parametrize("format", FORMATS)
def test_scan_copies_one_layer_at_a_time(format):
    def model(x, stack):
        return jax.lax.scan(lambda x, layer: (x @ layer.T, None), x, stack)[0]

    stack = abstract(format, 16, 1024, 1024)
    assert temporaries(model, jnp.ones((1, 1024)), stack) < stack.nbytes / 8


def append(cache, x, position):
    new = mx.quantize(x, cache.format)
    return jax.tree.map(
        lambda old, new: jax.lax.dynamic_update_slice(old, new, (position, 0)), cache, new
    )


@pytest.mark.parametrize("format", FORMATS)
def test_a_donated_cache_is_updated_in_place(rng, format):
    x = random_plain(rng, "float32", (2, 128))
    small, large = (
        temporaries(append, abstract(format, rows, 128), x, 3, donate_argnums=0)
        for rows in (1024, 65536)
    )
    assert small == large
    empty = jax.tree.map(jnp.zeros_like, abstract(format, 8, 128))
    expected = np.zeros((8, 128))
    expected[3:5] = mx.dequantize(mx.quantize(x, format))
    assert_product(x @ append(empty, x, 3).T, np.float64(x), expected)
