import functools
import re

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from reference import random_plain

import jax_mxmma as mx

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
import jax_mxmma.nnx  # noqa: E402

pytestmark = pytest.mark.flax


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


class Block(nnx.Module):
    def __init__(self, rngs):
        self.attention = nnx.MultiHeadAttention(2, 32, decode=False, rngs=rngs)
        self.head = nnx.Linear(32, 16, rngs=rngs)

    def __call__(self, x):
        return self.head(self.attention(x))


def test_linen_dense_takes_dot_general(rng):
    x = random_plain(rng, "float32", (2, 25, 100))
    plain = flax.linen.Dense(16)
    parameters = plain.init(jax.random.key(0), x)
    quantised = flax.linen.Dense(16, dot_general=functools.partial(mx.dot_general, recipe="mxfp8"))
    assert 0.01 < error(quantised.apply(parameters, x), plain.apply(parameters, x)) < 0.1


def test_convert_reaches_every_linear_layer_and_keeps_parameters(rng):
    x, model = random_plain(rng, "float32", (2, 9, 32)), Block(nnx.Rngs(0))
    expected, parameters = model(x), jax.tree.leaves(nnx.state(model, nnx.Param))
    assert mx.nnx.convert(model, "mxfp8") is model
    compiled = jax.jit(lambda x: model(x)).lower(x).compile().as_text()
    assert len(re.findall(r'custom_call_target="[^"]*matmul', compiled)) == 5
    assert 0.01 < error(nnx.jit(Block.__call__)(model, x), expected) < 0.2
    jax.tree.map(
        np.testing.assert_array_equal, jax.tree.leaves(nnx.state(model, nnx.Param)), parameters
    )


def test_convert_chosen_layers():
    model = mx.nnx.convert(Block(nnx.Rngs(0)), where=lambda path: path.startswith("attention."))
    assert isinstance(model.attention.out.dot_general, mx.nnx.DotGeneral)
    assert model.head.dot_general is jax.lax.dot_general
    with pytest.raises(ValueError, match="where accepts no layer"):
        mx.nnx.convert(model, where=lambda path: False)
    with pytest.raises(ValueError, match="rngs is None, but recipe 'mxfp4'"):
        mx.nnx.convert(model, "mxfp4")


def test_linear_draws_a_fresh_key_each_step_and_learns(rng):
    x = random_plain(rng, "float32", (50, 32))
    y = x @ random_plain(rng, "float32", (32, 16)) / 6
    model = mx.nnx.Linear(32, 16, recipe="mxfp4", rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.sgd(2.0), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, rate):
        loss, gradients = nnx.value_and_grad(lambda model: jnp.mean((model(x) - y) ** 2))(model)
        optimizer.update(model, jax.tree.map(lambda g: rate * g, gradients))
        return loss, gradients["kernel"][...]

    (start, first), (same, second) = step(model, optimizer, 0.0), step(model, optimizer, 0.0)
    assert start == same and (first != second).any()
    assert [step(model, optimizer, 1.0)[0] for _ in range(40)][-1] < start / 10


def test_convert_stacked_layers_with_a_random_recipe(rng):
    x = random_plain(rng, "float32", (40, 32))
    make = nnx.vmap(lambda key: nnx.Linear(32, 32, rngs=nnx.Rngs(key)))
    layers = make(jax.random.split(jax.random.key(0), 3))
    run = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    gradient = nnx.jit(nnx.grad(lambda layers: (run(x, layers) ** 2).sum()))
    expected = gradient(layers)["kernel"][...]
    mx.nnx.convert(layers, "mxfp4", rngs=nnx.Rngs(1))
    first, second = (gradient(layers)["kernel"][...] for _ in range(2))
    assert 0.01 < error(first, expected) < 0.6 and (first != second).any()


def test_eval_stops_drawing_keys(rng):
    x, model = random_plain(rng, "float32", (5, 32)), nnx.Linear(32, 16, rngs=nnx.Rngs(0))
    expected = mx.nnx.convert(model, "mxfp4", rngs=nnx.Rngs(0))(x)
    model.eval()
    np.testing.assert_array_equal(jax.jit(lambda x: model(x))(x), expected)


def test_a_converted_layer_takes_a_quantised_kernel(rng):
    x, model = random_plain(rng, "float32", (2, 9, 32)), Block(nnx.Rngs(0))
    graph, state = nnx.split(mx.nnx.convert(model, mx.Recipe(), where=lambda path: path == "head"))
    state, report = mx.quantize_tree(state, "mxfp4", match="head.kernel", axis=-2)
    quantised = nnx.merge(graph, state)
    assert list(report) == ["head.kernel"]
    expected = model.attention(x) @ mx.dequantize(quantised.head.kernel[...])
    np.testing.assert_allclose(nnx.jit(Block.__call__)(quantised, x), expected, atol=1e-5)
