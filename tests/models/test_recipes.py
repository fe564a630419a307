"""With a recipe, `quantized` makes a function's plain products ours."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from models.served import assert_close, normal

import jax_mxmma as mx

# Each operand of each product is treated differently, so a swap shows.
LOPSIDED = mx.Recipe(
    mx.ProductRecipe("mxfp8", "mxfp4"),
    mx.ProductRecipe("mxfp6_e2m3", None),
    mx.ProductRecipe(None, "mxfp4"),
)
RANDOM = mx.Recipe(mx.ProductRecipe("mxfp4", None, a_stochastic=True))


def products(fn, *args):
    seen = []
    jax.eval_shape(mx.quantized(fn, "mxfp8", where=seen.append), *args)
    return seen


def with_gradients(fn, *args):
    return jax.jit(jax.value_and_grad(lambda *args: jnp.sin(fn(*args)).sum(), (0, 1)))(*args)


def test_a_swapped_product_in_a_checkpointed_scan_is_dot_generals(rng):
    def model(product, w, x):
        return lax.scan(jax.checkpoint(lambda x, w: (product(w, x), None)), x, w)[0]

    def ours(w, x):
        return mx.dot_general(x, w, (((1,), (1,)), ((), ())), recipe=LOPSIDED)

    theirs = functools.partial(model, lambda w, x: jax.vmap(lambda x: w @ x)(x))
    args = normal(rng, 2, 32, 32) / 6, normal(rng, 5, 32)
    actual = with_gradients(mx.quantized(theirs, LOPSIDED), *args)
    assert_close(actual, with_gradients(functools.partial(model, ours), *args))


@pytest.mark.parametrize("shape", [(8, 32), (2, 8, 32)])
def test_a_transposed_weight_is_read_as_it_is_stored(rng, shape):
    def ours(w, x):
        batch, k = range(w.ndim - 2), [w.ndim - 1]
        return mx.dot_general(x, w, ((k, k), (batch, batch)), recipe=LOPSIDED)

    theirs = mx.quantized(lambda w, x: x @ w.mT, LOPSIDED, where=lambda _: True)
    args = normal(rng, *shape), normal(rng, *shape[:-2], 5, 32)
    programs = [
        jax.jit(jax.grad(lambda *args, fn=fn: jnp.sin(fn(*args)).sum(), (0, 1)))
        .lower(*args)
        .compile()
        for fn in (theirs, ours)
    ]
    assert_close(*(program(*args) for program in programs))
    assert len({program.as_text().count(" transpose(") for program in programs}) == 1


def test_a_ragged_product_is_ragged_dots(rng):
    w, x, sizes = normal(rng, 2, 32, 8), normal(rng, 5, 32), np.array([3, 2])
    fn = mx.quantized(lambda w, x: lax.ragged_dot(x, w, sizes), LOPSIDED)
    assert_close(
        jax.jit(fn)(w, x),
        jax.jit(mx.ragged_dot, static_argnames="recipe")(x, w, sizes, recipe=LOPSIDED),
    )


@pytest.mark.parametrize(
    "fn",
    [
        lambda a, b: a @ b[:, 0],
        lambda a, b: jnp.einsum("btd,dhk->bhtk", a, b),
        lambda a, b: jnp.einsum("dhk,btd->hbtk", b, a),
        lambda a, b: jnp.einsum("btd,khd->bhtk", a, b.T),
        lambda a, b: b[:, 0].T @ a[0, 0],
        lambda x, w: w[:, 0].T @ x[0].T,
        lambda a, b: b[:, 0].T @ jnp.tanh(a[0] @ b[:, 0] @ b[:, 0].T).T,
        lambda a, b: jax.nn.one_hot(jnp.zeros((2, 7), int), 32) @ b[:, 0],
    ],
)
def test_the_weight_is_found(fn):
    for product in products(fn, np.ones((2, 7, 32), "f4"), np.ones((32, 3, 5), "f4")):
        assert product.weight_name in ("b", "w")
        assert 5 in getattr(product, f"{product.weight}_shape")


def test_what_is_quantised_by_default_and_what_where_sees(rng):
    def fn(params, x):
        with jax.named_scope("attention"):
            q = jax.jit(jnp.matmul)(x, params["q"])
        angles = jnp.einsum("i,j->ij", x[0, :, 0], x[0, 0])
        return q, jnp.einsum("btd,bsd->bts", x, x), angles, jnp.ones(4, int) @ jnp.ones(4, int)

    args = {"q": normal(rng, 32, 8)}, normal(rng, 2, 3, 32)
    seen = products(fn, *args)
    assert [x.by_default for x in seen] == [True, False, False]
    numbers = ((2,), (0,)), ((), ())
    assert seen[0] == mx.TracedProduct(
        "attention", (2, 3, 32), (32, 8), numbers, False, "rhs", "params.q", True
    )

    def changed(**options):
        pairs = zip(jax.jit(mx.quantized(fn, LOPSIDED, **options))(*args), exact, strict=True)
        return [not np.allclose(a, b, atol=1e-4) for a, b in pairs]

    exact = jax.jit(fn)(*args)
    assert changed() == [True, False, False, False]
    assert changed(where=lambda x: x.lhs_shape == x.rhs_shape) == [False, True, False, False]


def test_where_can_name_the_weight(rng):
    a, b = normal(rng, 4, 32), normal(rng, 32, 8)
    actual = jax.jit(mx.quantized(jnp.dot, LOPSIDED, where=lambda _: "lhs"))(a, b)
    assert_close(actual, mx.dot_general(b, a, (((0,), (1,)), ((), ())), recipe=LOPSIDED).T)


def test_every_product_has_its_own_randomness(rng):
    mesh = jax.make_mesh((2,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))

    def fn(w, x):
        once = jax.jit(lambda x: x @ w)
        scanned = lax.scan(lambda _, i: (None, once(x)), None, length=2)[1]
        turn = lambda state: (state[0] + 1, state[1].at[state[0]].set(once(x)))  # noqa: E731
        looped = lax.while_loop(lambda state: state[0] < 2, turn, (0, jnp.zeros((2, 8))))[1]
        split = jax.shard_map(once, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
        return jnp.stack([once(x), once(x), *scanned, *looped, *split(jnp.stack([x, x]))])

    w, x = normal(rng, 64, 8), normal(rng, 64)
    run = jax.jit(lambda key: mx.quantized(fn, RANDOM, key=key)(w, x))
    first, again, other = (np.asarray(run(jax.random.key(seed))) for seed in (0, 0, 1))
    np.testing.assert_array_equal(first, again)
    assert len(np.unique(np.concatenate([first, other]), axis=0)) == 16
    assert abs(first - x @ w).max() < 8


@pytest.mark.parametrize("kind", [jax.custom_jvp, jax.custom_vjp])
def test_a_custom_rule_survives_a_recipe(rng, kind):
    fn = kind(lambda w, x: x @ w)
    if kind is jax.custom_jvp:
        fn.defjvp(lambda p, t: (fn(*p), 3 * t[1] @ p[0]))
    else:
        fn.defvjp(lambda w, x: (x @ w, w), lambda w, g: (None, 3 * g @ w.T))
    w, x, g = normal(rng, 32, 8), normal(rng, 2, 32), normal(rng, 2, 8)

    @jax.jit
    def run(key):
        served = functools.partial(mx.quantized(fn, RANDOM, key=key), w)
        out, pullback = jax.vjp(jax.jit(served), x)
        return served(x), out, pullback(g)[0]

    alone, out, gradient = run(jax.random.key(0))
    assert_close((out, gradient), (alone, 3 * g @ w.T))
    assert abs(out - x @ w).max() > 0.1


def test_our_own_calls_are_left_alone(rng):
    fn = lambda w, x: mx.dot_general(x, w, (((1,), (0,)), ((), ())), recipe=mx.Recipe())  # noqa: E731
    with pytest.raises(ValueError, match="recipe meets no product"):
        products(fn, normal(rng, 32, 8), normal(rng, 2, 32))


def test_products_out_of_reach_are_pointed_out(rng):
    def fn(w, x):
        return lax.custom_linear_solve(lambda v: v @ w, x, lambda _, v: v) @ w

    with pytest.warns(UserWarning, match="does not reach .* custom_linear_solve") as caught:
        assert len(products(fn, normal(rng, 32, 32), normal(rng, 32))) == 1
    assert [x.filename for x in caught] == [__file__]


def test_a_gradient_inside_is_refused_or_left_exact(rng):
    fn, w, x = jax.grad(lambda w, x: (x @ w).sum()), normal(rng, 32, 8), normal(rng, 2, 32)
    with pytest.raises(ValueError, match=r"expected jax\.grad outside"):
        mx.quantized(fn, "mxfp8")(w, x)
    forward = mx.quantized(fn, "mxfp8", where=lambda p: "transpose(" not in p.name_stack)
    assert_close(forward(w, x), fn(w, x))


def test_where_is_asked_again_though_the_function_is_compiled(rng):
    fn, w, x, chosen = jax.jit(lambda w, x: x @ w), normal(rng, 32, 8), normal(rng, 2, 32), set()
    served = mx.quantized(fn, LOPSIDED, where=lambda product: product.weight_name in chosen)
    assert_close(served(w, x), x @ w)
    chosen.add("w")
    assert_close(served(w, x), mx.dot_general(x, w, (((1,), (0,)), ((), ())), recipe=LOPSIDED))
