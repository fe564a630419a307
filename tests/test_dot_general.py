import dataclasses
import functools
import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import random_plain

import jax_mxmma as mx

LINEAR = (((1,), (0,)), ((), ()))
KEY = jax.random.key(0)


def error(actual, expected):
    actual, expected = np.float64(actual), np.float64(expected)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def three_products(dot, x, w, g, numbers=LINEAR):
    def run(x, w, g):
        out, backward = jax.vjp(lambda x, w: dot(x, w, numbers), x, w)
        return out, *backward(g)

    return jax.jit(run)(x, w, g)


def layer(rng, m=50, k=100, n=16):
    return [random_plain(rng, "float32", shape) for shape in ((m, k), (k, n), (m, n))]


def rounded(x, format):
    return np.float64(mx.dequantize(mx.quantize(np.float32(x), format, scale_rule="rceil")))


@pytest.mark.parametrize("implementation", ["native", "simulate:gfx950"])
def test_each_product_is_quantised_along_its_own_contraction(rng, implementation):
    x, w, g = layer(rng)
    formats = ("mxfp8_e4m3", "mxfp4"), ("mxfp6_e3m2", "mxfp6_e2m3"), ("mxfp8_e5m2", "mxfp4")
    recipe = mx.Recipe(*(mx.ProductRecipe(*pair) for pair in formats))
    dot = functools.partial(mx.dot_general, recipe=recipe, implementation=implementation)
    out, x_bar, w_bar = three_products(dot, x, w, g)
    cases = zip((out, x_bar, w_bar.T), ((x, w.T), (g, w), (g.T, x.T)), formats, strict=True)
    for actual, (a, b), (a_format, b_format) in cases:
        np.testing.assert_allclose(actual, rounded(a, a_format) @ rounded(b, b_format).T, atol=1e-4)


def test_fixed_rotation_and_full_precision(rng):
    x, w, g = layer(rng, 64, 64, 32)
    recipe = mx.Recipe(weight_gradient=mx.ProductRecipe("mxfp4", "mxfp4", rotation="fixed"))
    out, x_bar, w_bar = three_products(functools.partial(mx.dot_general, recipe=recipe), x, w, g)
    rotation = functools.reduce(np.kron, [np.eye(2), *[[[1, 1], [1, -1]]] * 5]) / np.sqrt(32)
    expected = rounded(x.T @ rotation, "mxfp4") @ rounded(g.T @ rotation, "mxfp4").T
    np.testing.assert_allclose(w_bar, expected, atol=1e-4)
    np.testing.assert_allclose(out, x @ w, atol=1e-4)
    np.testing.assert_allclose(x_bar, g @ w.T, atol=1e-4)


@pytest.mark.parametrize(
    ("recipe", "bound"),
    [
        ("mxfp8", 0.1),
        ("mxfp6", 0.1),
        ("mxfp4", 0.35),
        ("mxfp4_deterministic", 0.25),
        ("nvfp4", 0.25),
    ],
)
def test_presets_with_masked_rows_and_tiny_cotangents(rng, recipe, bound):
    x, w, g = layer(rng)
    x[:33], g[:33] = 0, 0
    g *= 1e-20
    actual = three_products(functools.partial(mx.dot_general, recipe=recipe, key=KEY), x, w, g)
    for ours, exact in zip(actual, (x @ w, g @ w.T, x.T @ g), strict=True):
        assert 0.01 < error(ours, exact) < bound
    assert not actual[0][:33].any() and not actual[1][:33].any()


@pytest.mark.parametrize(
    ("lhs", "rhs", "numbers"),
    [
        ((2, 5, 40), (40, 3, 4), (((2,), (0,)), ((), ()))),
        ((5, 3, 8), (8, 3, 6), (((1, 2), (1, 0)), ((), ()))),
        ((5, 2, 33, 3), (3, 33, 4, 2), (((2,), (1,)), ((3, 1), (0, 3)))),
        ((70,), (70,), (((0,), (0,)), ((), ()))),
        ((6,), (7,), (((), ()), ((), ()))),
    ],
)
def test_any_dimension_numbers(rng, lhs, rhs, numbers):
    x, w = (np.abs(random_plain(rng, "bfloat16", shape)) for shape in (lhs, rhs))
    g = np.abs(random_plain(rng, "bfloat16", jax.lax.dot_general(x, w, numbers).shape))
    expected = three_products(jax.lax.dot_general, x, w, g, numbers)
    for ours, exact in zip(three_products(mx.dot_general, x, w, g, numbers), expected, strict=True):
        assert (ours.shape, ours.dtype) == (exact.shape, exact.dtype)
        np.testing.assert_allclose(np.float32(ours), np.float32(exact), rtol=0.15)


def test_no_tokens(rng):
    out, x_bar, w_bar = three_products(
        functools.partial(mx.dot_general, recipe="nvfp4", key=KEY), *layer(rng, m=0)
    )
    assert (out.shape, x_bar.shape, w_bar.shape) == ((0, 16), (0, 100), (100, 16))
    assert not w_bar.any()


def test_einsum_under_vmap_scan_and_checkpoint(rng):
    x, w = random_plain(rng, "float32", (2, 7, 40)), random_plain(rng, "float32", (3, 40, 40)) / 6

    def loss(dot, x, w):
        step = jax.checkpoint(lambda x, w: (jnp.einsum("td,df->tf", x, w, _dot_general=dot), None))
        return (jax.vmap(lambda x: jax.lax.scan(step, x, w)[0])(x) ** 2).sum()

    gradients = jax.jit(jax.grad(loss, (1, 2)), static_argnums=0)
    for ours, exact in zip(
        gradients(mx.dot_general, x, w), gradients(jax.lax.dot_general, x, w), strict=True
    ):
        assert 0.01 < error(ours, exact) < 0.1


def test_random_recipe_gives_unbiased_gradients(rng):
    x, w, g = layer(rng, 32, 32, 32)

    def gradients(key):
        return three_products(functools.partial(mx.dot_general, recipe="mxfp4", key=key), x, w, g)[
            1:
        ]

    draws = jax.vmap(gradients)(jax.random.split(KEY, 400))
    for samples, exact in zip(draws, (g @ w.T, x.T @ g), strict=True):
        # The error of an unbiased mean falls as the square root of the count, here by 20.
        assert error(samples.mean(0), exact) < error(samples[0], exact) / 15


def test_mxarray_is_used_as_it_is(rng):
    x, w, g = layer(rng)
    q = mx.quantize(w, "nvfp4", axis=0)
    values = np.float64(mx.dequantize(q))
    out, backward = jax.vjp(lambda x: mx.dot_general(x, q, LINEAR), x)
    np.testing.assert_allclose(out, rounded(x, "mxfp8") @ values, atol=1e-4)
    np.testing.assert_allclose(backward(g)[0], g @ values.T, atol=1e-4)


def test_rocm_step_has_six_calls_a_layer_and_no_callback(rng, monkeypatch):
    monkeypatch.setenv("JAX_MXMMA_CHIP", "gfx950")

    def loss(x, weights):
        for w in weights:
            x = mx.dot_general(x, w, LINEAR, recipe="mxfp4", key=KEY)
        return (x**2).sum()

    x, w, _ = layer(rng, 64, 64, 64)
    lowered = jax.jit(jax.grad(loss, (0, 1))).trace(x, [w, w]).lower(lowering_platforms=("rocm",))
    text = lowered.as_text()
    # JAX lowers equal calls to one function, so count each custom call once for each caller.
    functions = dict(re.findall(r"func\.func \w+ @([\w.]+)(.*?)(?=func\.func|\Z)", text, re.S))

    def calls(name):
        own = re.findall(r"custom_call @(\w+)", functions[name])
        return own + [
            x for callee in re.findall(r"\bcall @([\w.]+)", functions[name]) for x in calls(callee)
        ]

    assert len(calls("main")) == 12 and all("mxmma" in name for name in calls("main"))


def test_recipes_are_immutable_values():
    recipe = mx.Recipe.preset("mxfp8")
    assert hash(recipe) == hash(dataclasses.replace(recipe)) and not recipe.needs_key
    with pytest.raises(dataclasses.FrozenInstanceError):
        recipe.forward = None
    with pytest.raises(ValueError, match="rotation is 'yes'; expected 'none', 'fixed' or 'random'"):
        mx.ProductRecipe("mxfp4", "mxfp4", rotation="yes")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"recipe": "mxfp4"}, ValueError, "key is None, but recipe 'mxfp4'"),
        ({"recipe": "fp8"}, ValueError, "recipe is 'fp8'; expected 'mxfp8'"),
        (
            {"rhs": jnp.ones((9, 3))},
            ValueError,
            r"contracted axes have sizes \(8,\) in lhs and \(9,\)",
        ),
        ({"dimension_numbers": (((2,), (0,)), ((), ()))}, ValueError, r"names axes \(2,\) of lhs"),
        ({"dimension_numbers": (1, 0)}, TypeError, "dimension_numbers is"),
        ({"lhs": np.ones((2, 8), np.int32)}, TypeError, "lhs has dtype int32"),
    ],
)
def test_bad_arguments(change, error, message):
    good = {"lhs": jnp.ones((2, 8)), "rhs": jnp.ones((8, 3)), "dimension_numbers": LINEAR}
    with pytest.raises(error, match=message):
        mx.dot_general(**good | change)


def test_a_blocked_axis_is_contracted_alone_or_free():
    x, q = jnp.ones((8, 3)), mx.quantize(jnp.ones((8, 3)), "mxfp4")
    for numbers in ((((0,), (0,)), ((1,), (1,))), (((0, 1), (0, 1)), ((), ()))):
        with pytest.raises(ValueError, match="expected its blocked axis to be contracted alone"):
            mx.dot_general(x, q, numbers)


def test_vmap_over_examples_makes_one_weight_gradient(rng):
    def gradients(dot):
        return jax.jit(jax.grad(lambda x, w: (dot(x, w) * g).sum(), (0, 1)))

    x, w, g = layer(rng, 64, 128, 128)
    by_example = gradients(
        jax.vmap(lambda row, w: mx.dot_general(row, w, (((0,), (0,)), ((), ()))), (0, None))
    )
    whole = gradients(lambda x, w: mx.dot_general(x, w, LINEAR))
    jax.tree.map(np.testing.assert_array_equal, by_example(x, w), whole(x, w))
    assert by_example.lower(x, w).compile().memory_analysis().temp_size_in_bytes < 4 * w.nbytes


def test_gradient_of_a_vmap_over_keys_alone(rng):
    x, w, g = layer(rng, 32, 32, 32)
    dot = functools.partial(mx.dot_general, dimension_numbers=LINEAR, recipe="mxfp4")

    def loss(w):
        return (jax.vmap(lambda key: dot(x, w, key=key))(jax.random.split(KEY, 3)) * g).sum()

    assert 0.01 < error(jax.jit(jax.grad(loss))(w), 3 * x.T @ g) < 0.3


def test_forward_mode_goes_straight_through(rng):
    (x, w, _), (x_dot, w_dot, _) = layer(rng), layer(rng)
    _, tangent = jax.jvp(lambda x, w: mx.dot_general(x, w, LINEAR), (x, w), (x_dot, w_dot))
    np.testing.assert_allclose(tangent, x_dot @ w + x @ w_dot, atol=1e-4)


def test_hessian_vector_product(rng):
    (x, w, _), (_, v, _) = layer(rng), layer(rng)
    gradient = jax.grad(lambda w: (mx.dot_general(x, w, LINEAR) ** 2).sum())
    assert error(jax.jit(lambda: jax.jvp(gradient, (w,), (v,))[1])(), 2 * x.T @ x @ v) < 0.1


@pytest.mark.parametrize("rotation", ["fixed", "random"])
def test_a_rotation_that_an_mxarray_rules_out_warns(rng, rotation):
    x, w, _ = layer(rng)
    q, plain = mx.quantize(w, "mxfp4", axis=0), mx.ProductRecipe("mxfp4", "mxfp4")
    recipe = mx.Recipe(dataclasses.replace(plain, rotation=rotation))
    with pytest.warns(
        UserWarning, match=f"rotation='{rotation}', which is left out.*MXArray"
    ) as seen:
        out = mx.dot_general(x, q, LINEAR, recipe=recipe, key=KEY)
    assert seen[0].filename == __file__
    np.testing.assert_array_equal(out, mx.dot_general(x, q, LINEAR, recipe=mx.Recipe(plain)))


@pytest.mark.parametrize("name", ["dot_general", "ragged_dot"])
def test_every_argument_of_jaxs_is_taken_in_the_same_way(name):
    ours, theirs = (inspect.signature(getattr(x, name)).parameters.values() for x in (mx, jax.lax))
    described = [[(x.name, x.kind, x.default) for x in each] for each in (ours, theirs)]
    assert described[0][: len(theirs)] == described[1]


def test_a_reduction_order_is_kept_or_refused():
    x, w = jnp.ones((2, 32)), jnp.ones((1, 32, 3))
    calls = [
        functools.partial(mx.dot_general, x, w[0], (((1,), (0,)), ((), ()))),
        functools.partial(mx.ragged_dot, x, w, jnp.array([2]), None, None, None, None),
    ]
    for call in calls:
        np.testing.assert_array_equal(call(reduction_order="unordered"), np.full((2, 3), 32))
        with pytest.raises(ValueError, match="reduction_order is 'linear'; expected None"):
            call(reduction_order="linear")
