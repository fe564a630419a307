"""What a layer's step keeps, what it leaves out, and that every backend rounds it alike."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from test_dot_general import KEY, LINEAR, error, layer, three_products

import jax_mxmma as mx


def kept_share(dot):
    """What each further layer of a `scan` adds to a step's temporaries, over its input's size."""

    def loss(x, weights):
        out = jax.lax.scan(lambda x, w: (dot(x, w, LINEAR), None), x, weights)[0]
        return out.astype(jnp.float32).sum()

    def temporaries(layers):
        weights = jax.ShapeDtypeStruct((layers, 128, 128), x.dtype)
        compiled = jax.jit(jax.grad(loss, (0, 1))).lower(x, weights).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    x = jnp.ones((32768, 128), jnp.bfloat16)
    return (temporaries(16) - temporaries(8)) / 8 / x.nbytes


def test_a_scan_keeps_about_half_of_what_bfloat16_keeps():
    assert 0.5 < kept_share(mx.dot_general) <= 0.55


@pytest.mark.parametrize(
    ("wanted", "transposes", "products"), [((), 0, 1), ((0,), 1, 2), ((1,), 2, 2), ((0, 1), 3, 3)]
)
def test_only_transposes_that_are_used_are_made(rng, wanted, transposes, products):
    def step(x, w, g):
        out, backward = jax.vjp(lambda x, w: mx.dot_general(x, w, (((1,), (1,)), ((), ()))), x, w)
        return out, [backward(g)[side] for side in wanted]

    x, w, g = layer(rng, 64, 96, 32)
    text = jax.jit(step).lower(x, w.T, g).compile().as_text()
    results = re.findall(r'custom_call_target="jax_mxmma.*outputs = "([^"]*)"', text)
    assert sum("columns" in each for each in results) == transposes
    assert results.count("out") == products


def test_linearize_transposes_to_the_gradients(rng):
    (x, w, g), (x_dot, w_dot, _) = layer(rng), layer(rng)
    dot = functools.partial(mx.dot_general, recipe="mxfp4", key=KEY)
    _, linear = jax.linearize(lambda x, w: dot(x, w, LINEAR), x, w)
    np.testing.assert_allclose(linear(x_dot, w_dot), x_dot @ w + x @ w_dot, atol=1e-4)
    gradients = jax.linear_transpose(linear, x, w)(g)
    jax.tree.map(np.testing.assert_array_equal, gradients, three_products(dot, x, w, g)[1:])


@pytest.mark.parametrize(
    ("recipe", "implementation"),
    [
        ("mxfp4", "native"),
        ("nvfp4", "native"),
        ("mxfp4", "simulate:gfx950"),
        ("nvfp4", "simulate:gfx1201"),
    ],
)
def test_a_key_gives_the_same_draws_on_every_backend(rng, recipe, implementation):
    arrays, dot = layer(rng), functools.partial(mx.dot_general, recipe=recipe, key=KEY)
    expected = three_products(functools.partial(dot, implementation="xla"), *arrays)
    actual = three_products(functools.partial(dot, implementation=implementation), *arrays)
    assert all(error(*pair) < 1e-6 for pair in zip(actual, expected, strict=True))


@pytest.mark.parametrize("recipe", ["mxfp4", "nvfp4"])
@pytest.mark.parametrize(
    "specs",
    [(P("x", "y"), P("y"), P("x")), (P("x"), P(None, "y"), P("x", "y"))],
    ids=["tokens and inputs", "tokens and outputs"],
)
def test_a_key_gives_the_same_draws_under_every_sharding(rng, recipe, specs):
    arrays, dot = (
        layer(rng, 128, 64, 192),
        functools.partial(mx.dot_general, recipe=recipe, key=KEY),
    )
    mesh = jax.make_mesh((2, 2), ("x", "y"), (AxisType.Auto,) * 2, devices=jax.devices("cpu"))
    placed = jax.device_put(arrays, [NamedSharding(mesh, spec) for spec in specs])
    pairs = zip(three_products(dot, *placed), three_products(dot, *arrays), strict=True)
    assert all(error(*pair) < 1e-6 for pair in pairs)
