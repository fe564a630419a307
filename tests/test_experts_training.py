"""Gradients of the grouped products, and `ragged_dot`."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import matrix_of_rows, random_nvfp4, random_plain
from test_dot_general import KEY, error, rounded
from test_training_step import kept_share

import jax_mxmma as mx
from jax_mxmma._backends.xla import segments

SIZES = np.int32([37, 0, 5, 41])
M, K, N, G = 90, 70, 40, len(SIZES)
LIVE = SIZES.sum()


def layer(rng):
    return [random_plain(rng, "float32", shape) for shape in ((M, K), (G, K, N), (M, N))]


def exact_products(x, w, g, matrix):
    """The result and the gradients of the input, the weight and a bias, in float64."""
    chosen = np.float64(matrix[:, None] == np.arange(len(w)))
    x, g = (np.where(chosen.any(1, keepdims=True), np.float64(each), 0) for each in (x, g))
    w = np.where(chosen.any(0)[:, None, None], np.float64(w), 0)
    einsum = functools.partial(np.einsum, optimize=True)
    out, x_bar = einsum("mg,mk,gkn->mn", chosen, x, w), einsum("mg,mn,gkn->mk", chosen, g, w)
    return out, x_bar, einsum("mg,mk,mn->gkn", chosen, x, g), chosen.T @ g


def pulled_back(function, g, *arguments):
    def run(g, *arguments):
        out, backward = jax.vjp(function, *arguments)
        return out, *backward(g)

    return jax.jit(run)(g, *arguments)


def assert_close(actual, expected):
    for ours, exact in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, exact, atol=2e-5 * np.abs(exact).max())


@pytest.mark.parametrize("implementation", ["native", "xla", "simulate:gfx950"])
def test_plain_operands_and_bias_get_gradients(rng, implementation):
    (x, w, g), matrix = layer(rng), matrix_of_rows(SIZES, M)
    x[LIVE:] = g[LIVE:] = w[1] = np.nan

    def product(x, w, bias):
        options = {"bias": bias, "implementation": implementation}
        return mx.grouped_matmul(x, None, w.mT, None, SIZES, **options)

    actual = pulled_back(product, g, x, w, jnp.zeros((G, N)))
    assert_close(actual, exact_products(x, w, g, matrix))
    assert not actual[1][LIVE:].any() and not actual[2][1].any()


@pytest.mark.parametrize("tokens", [1, 20])
def test_gradients_of_routing(rng, tokens):
    x, w, g = layer(rng)
    x, g, index = x[:tokens], g[: 3 * tokens], rng.integers(-1, G + 1, (tokens, 3))

    def product(x, w, bias):
        out = mx.gather_matmul(x[:, None, None], None, w.mT, None, index, bias=bias)
        return out.reshape(-1, N)

    out, x_bar, *others = exact_products(x.repeat(3, 0), w, g, index.ravel())
    expected = out, x_bar.reshape(tokens, 3, K).sum(1), *others
    assert_close(pulled_back(product, g, x, w, jnp.zeros((G, N))), expected)


@pytest.mark.parametrize("a_format", [None, "mxfp8"])
@pytest.mark.parametrize("is_grouped", [True, False])
def test_gradients_through_frozen_experts(rng, is_grouped, a_format):
    (x, _, g), (w, values) = layer(rng), random_nvfp4(rng, (G, N, K))
    matrix = matrix_of_rows(SIZES, M)

    def product(x, bias):
        options = {"bias": bias, "a_format": a_format}
        if is_grouped:
            return mx.grouped_matmul(x, None, w, None, SIZES, **options)
        return mx.gather_matmul(x[:, None], None, w, None, matrix, **options)[:, 0]

    _, x_bar, _, bias_bar = exact_products(x, values.mT, g, matrix)
    assert_close(pulled_back(product, g, x, jnp.zeros((G, N)))[1:], (x_bar, bias_bar))


def test_frozen_experts_are_not_expanded():
    def loss(x, w, sizes):
        return (mx.grouped_matmul(x, None, w, None, sizes) ** 2).sum()

    w = jax.eval_shape(lambda: mx.quantize(jnp.ones((128, 256, 512)), "mxfp4"))
    compiled = jax.jit(jax.grad(loss)).lower(jnp.ones((64, 512)), w, jnp.ones(128, int)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < w.nbytes / 4


@pytest.mark.parametrize("is_ragged_dot", [False, True])
def test_second_derivatives(rng, is_ragged_dot):
    (x, w, _), (_, v, _) = layer(rng), layer(rng)

    def ours(x, w):
        if is_ragged_dot:
            return mx.ragged_dot(x, w, SIZES, recipe=mx.Recipe())
        return mx.grouped_matmul(x, None, w.mT, None, SIZES)

    def theirs(x, w):
        return jnp.einsum("mg,mk,gkn->mn", jax.nn.one_hot(matrix_of_rows(SIZES, M), G), x, w)

    def curvature(product):
        gradients = jax.grad(lambda x, w: (product(x, w) ** 2).sum(), (0, 1))

        def slope(x, w):
            x_bar, w_bar = gradients(x, w)
            return (w_bar * v).sum() + x_bar.sum()

        return jax.jit(jax.grad(slope, (0, 1)))(x, w)

    assert_close(curvature(ours), curvature(theirs))


@pytest.mark.parametrize("implementation", ["native", "xla", "simulate:gfx950"])
def test_each_product_follows_its_recipe_and_blocks_restart_at_each_group(rng, implementation):
    x, w, g = layer(rng)
    x[37:42] *= 1e6
    x[LIVE:] = g[LIVE:] = w[1] = np.nan
    formats = ("mxfp8_e4m3", "mxfp4"), ("mxfp6_e3m2", "mxfp6_e2m3"), ("mxfp8_e5m2", "mxfp4")
    recipe = mx.Recipe(*(mx.ProductRecipe(*pair) for pair in formats))
    dot = functools.partial(mx.ragged_dot, recipe=recipe, implementation=implementation)
    out, x_bar, w_bar = pulled_back(lambda x, w: dot(x, w, SIZES), g, x, w)
    for group in (0, 2, 3):
        own = matrix_of_rows(SIZES, M) == group
        pairs = (x[own], w[group].T), (g[own], w[group]), (g[own].T, x[own].T)
        expected = [
            rounded(a, a_format) @ rounded(b, b_format).T
            for (a, b), (a_format, b_format) in zip(pairs, formats, strict=True)
        ]
        assert_close((out[own], x_bar[own], w_bar[group].T), expected)
    assert not (out[LIVE:].any() or x_bar[LIVE:].any() or w_bar[1].any())


@pytest.mark.parametrize("implementation", ["native", "simulate:gfx950", "simulate:gfx1201"])
@pytest.mark.parametrize("recipe", ["mxfp4", "fp8_blockwise"])
def test_every_backend_restarts_and_draws_alike_after_an_offset(rng, recipe, implementation):
    x, w, g = (each.astype(jnp.bfloat16) for each in layer(rng))
    x[:11] = g[:11] = x[79:] = g[79:] = np.nan  # Other devices' rows.
    sizes, options = np.int32([11, 33, 0, 3, 32, 7]), {"group_offset": 1, "key": KEY}

    def step(implementation):
        dot = functools.partial(mx.ragged_dot, recipe=recipe, implementation=implementation)
        return pulled_back(lambda x, w: dot(x, w, sizes, **options), g, x, w)

    exact = exact_products(x, w, g, matrix_of_rows(sizes, M) - 1)
    for ours, plain, wanted in zip(step(implementation), step("xla"), exact, strict=False):
        assert error(ours, plain) < 1e-3 and error(ours, wanted) < 0.35


@pytest.mark.parametrize("unit", [32, 128])
@pytest.mark.parametrize("platform", ["cpu", "default"])
def test_the_tables_of_restarts(rng, monkeypatch, platform, unit):
    """Each platform's way of making them is run here."""
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *x, **ways: ways[platform](*x))
    tables = jax.jit(
        lambda sizes: segments.restarts(
            segments.from_sizes(sizes, jnp.int32(2), 5, 600)["ends"], 600, unit
        )
    )
    for _ in range(50):
        sizes = rng.choice([-3, 0, 0, 1, 31, 32, 33, 129, 256], 9).astype(np.int32)
        ends = np.minimum(np.maximum(sizes, 0).cumsum(), 600)[1:7]
        cuts, firsts = [], []
        for start, end in zip([0, *ends], [*ends, 600], strict=True):
            firsts.append(32 * len(cuts))
            cuts += [min(at, end) for at in range(start, end + (start - end) % unit, 32)]
        found = tables(sizes)
        assert found["cuts"][0].tolist() == cuts + [600] * max(1, found["cuts"].size - len(cuts))
        assert found["spans"].tolist() == [firsts[i : i + 2] for i in range(1, 6)]


@pytest.mark.parametrize(("wanted", "launches"), [((), 3), ((0,), 5), ((1,), 5), ((0, 1), 6)])
@pytest.mark.parametrize("implementation", ["native", "simulate:gfx950"])
def test_each_operand_is_read_once(rng, implementation, wanted, launches):
    def step(x, w, g):
        dot = functools.partial(mx.ragged_dot, group_sizes=SIZES, implementation=implementation)
        out, *gradients = pulled_back(dot, g, x, w)
        return out, [gradients[side] for side in wanted]

    text = jax.jit(step).lower(*layer(rng)).compile().as_text()
    assert len(re.findall(r" custom-call\(", text)) == launches


def test_a_scan_keeps_about_half_of_what_bfloat16_keeps():
    def dot(x, w, _):
        return mx.ragged_dot(x, jnp.stack([w, -w]), jnp.int32([20000, 12768]))

    assert 0.5 < kept_share(dot) <= 0.56


@pytest.mark.parametrize(("recipe", "bound"), [("mxfp8", 0.1), ("mxfp4", 0.35), ("nvfp4", 0.25)])
def test_one_experts_outliers_leave_the_others_gradients_alone(rng, recipe, bound):
    x, w, g = layer(rng)
    x[37:42] *= 1e12
    x[LIVE:], g[LIVE:] = 1e30, np.inf
    dot = functools.partial(mx.ragged_dot, group_sizes=SIZES, recipe=recipe, key=KEY)
    _, x_bar, w_bar = pulled_back(dot, g, x, w)
    _, x_exact, w_exact, _ = exact_products(x, w, g, matrix_of_rows(SIZES, M))
    assert 0.01 < error(x_bar, x_exact) < bound
    assert all(0.01 < error(w_bar[group], w_exact[group]) < bound for group in (0, 2, 3))


def test_it_replaces_jax_lax_ragged_dot_under_scan_checkpoint_and_vmap(rng):
    x, w = random_plain(rng, "bfloat16", (2, 50, 40)), random_plain(rng, "bfloat16", (2, 3, 40, 40))
    sizes = np.int32([[10, 30, 4], [0, 25, 25]])

    def model(dot, x, w, sizes):
        step = jax.checkpoint(lambda x, w: (dot(x, w, sizes) / 6, None))
        return (jax.lax.scan(step, x, w)[0].astype(jnp.float32) ** 2).sum()

    def ours(x, w):
        return jax.vmap(functools.partial(model, mx.ragged_dot), (0, None, 0))(x, w, sizes).sum()

    def theirs(x, w):
        return sum(model(jax.lax.ragged_dot, x[i], w, sizes[i]) for i in range(2))

    actual, expected = (jax.jit(jax.grad(loss, (0, 1)))(x, w) for loss in (ours, theirs))
    for one, other in zip(actual, expected, strict=True):
        assert one.dtype == other.dtype and 0.01 < error(one, other) < 0.1


def test_vmap_of_a_gradient_over_keys_is_unbiased(rng):
    x, w, g = layer(rng)

    def gradients(key):
        dot = functools.partial(mx.ragged_dot, group_sizes=SIZES, recipe="mxfp4", key=key)
        return pulled_back(dot, g, x, w)[1:]

    draws = jax.vmap(gradients)(jax.random.split(KEY, 100))
    expected = exact_products(x, w, g, matrix_of_rows(SIZES, M))[1:3]
    for samples, exact in zip(draws, expected, strict=True):
        assert error(samples.mean(0), exact) < error(samples[0], exact) / 8


def test_forward_mode_goes_straight_through(rng):
    (x, w, g), (x_dot, w_dot, _), matrix = layer(rng), layer(rng), matrix_of_rows(SIZES, M)
    _, tangent = jax.jvp(lambda x, w: mx.ragged_dot(x, w, SIZES), (x, w), (x_dot, w_dot))
    terms = (exact_products(*pair, g, matrix)[0] for pair in ((x_dot, w), (x, w_dot)))
    assert_close([tangent], [sum(terms)])


def test_an_mxarray_is_used_as_it_is(rng):
    (x, w, g), matrix = layer(rng), matrix_of_rows(SIZES, M)
    q = mx.quantize(w, "mxfp4", axis=1)
    expected = exact_products(rounded(x, "mxfp8"), mx.dequantize(q), g, matrix)[:2]
    assert_close(pulled_back(lambda x: mx.ragged_dot(x, q, SIZES), g, x), expected)
    with pytest.raises(ValueError, match="expected it to be blocked along K"):
        mx.ragged_dot(x, mx.quantize(w, "mxfp4", axis=0), SIZES)


@pytest.mark.parametrize("shape", [(0, 8, 4, 2), (5, 0, 4, 2), (5, 8, 0, 2), (5, 8, 4, 0)])
def test_empty_dimensions(shape):
    m, k, n, groups = shape
    dot = functools.partial(mx.ragged_dot, recipe="nvfp4", key=KEY)
    x, w, sizes = jnp.ones((m, k)), jnp.ones((groups, k, n)), jnp.ones(groups, int)
    results = pulled_back(lambda x, w: dot(x, w, sizes), jnp.ones((m, n)), x, w)
    assert [each.shape for each in results] == [(m, n), x.shape, w.shape]
    assert not any(each.any() for each in results)


def test_no_expert_has_a_say_in_anothers_nvfp4_weight_gradient(rng):
    x, w, g = layer(rng)
    dot = functools.partial(mx.ragged_dot, group_sizes=SIZES, recipe="nvfp4", key=KEY)
    before = pulled_back(dot, g, x, w)[2]
    x[0, 0] = g[0, 0] = 1.9e5
    np.testing.assert_array_equal(pulled_back(dot, g, x, w)[2][1:], before[1:])


def test_gradients_of_gathered_float8(rng):
    x, w, g = (each.astype(jnp.float8_e4m3fn) for each in layer(rng))
    index, g = np.int32([2, -1, 0]), np.float32(g[:3])

    def product(x, w):
        return mx.gather_matmul(x[:, None], None, w.mT, None, index)[:, 0]

    expected = exact_products(x[:3], w, g, index)[:3]
    for ours, exact in zip(pulled_back(product, g, x[:3], w), expected, strict=True):
        np.testing.assert_allclose(np.float32(ours), exact, rtol=0.07, atol=2e-3)


@pytest.mark.parametrize("k", [256, 250])
@pytest.mark.parametrize("call", ["scaled", "grouped", "gather"])
def test_a_scan_keeps_no_copy_of_shared_weights_for_each_step(call, k):
    def loss(x, w):
        def step(x, layer):
            if call == "scaled":
                return mx.scaled_matmul(x, None, w, None, a_format="mxfp8")[0, :, :k], None
            table = layer if call == "gather" else jnp.full(len(w.scale), layer)
            return getattr(mx, f"{call}_matmul")(x, None, w, None, table)[:, :k], None

        return (jax.lax.scan(step, x, jnp.arange(32))[0] ** 2).sum()

    def residuals(x):
        w = mx.quantize(jnp.ones((3, 256, k)), "nvfp4")
        return jax.vjp(lambda x: loss(x, w), x)[1]

    kept = jax.tree.leaves(jax.eval_shape(residuals, jnp.ones((2, k))))
    assert max(x.size for x in kept) == 3 * 256 * 128
