"""`quantized` follows weights into loops, calls and custom derivatives, and out to gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType
from models.served import assert_close, check, expanded, normal, scratch_bytes, weight

import jax_mxmma as mx

LAYERS, D = 4, 256


def layer(x, w):
    return jnp.tanh(x @ w)


@jax.custom_jvp
def tripled_jvp(x, w):
    return x @ w


tripled_jvp.defjvp(lambda p, t: (tripled_jvp(*p), 3 * (t[0] @ p[1])))


@jax.custom_vjp
def tripled_vjp(x, w):
    return x @ w


tripled_vjp.defvjp(lambda x, w: (x @ w, (x, w)), lambda r, g: (3 * g @ r[1].T, r[0].T @ g))


def scanned(block, **options):
    return lambda w, x: lax.scan(lambda x, w: (block(x, w), x.sum()), x, w, **options)[0]


def carried(w, x):
    step = jax.jit(lambda w, x, i: (w, layer(x, w[i])))
    (w, x), _ = lax.scan(lambda carry, i: (step(*carry, i), None), (w, x), jnp.arange(LAYERS))
    return x @ w[0]


def looped(w, x):
    turn = lambda s: (s[0] + 1, s[1], layer(s[2], s[1][s[0]]))  # noqa: E731
    return lax.while_loop(lambda s: s[0] + (s[2] @ s[1][0]).sum() * 0 < LAYERS, turn, (0, w, x))[2]


def each_in_its_time(w, x):
    def run(x, turns):
        return lax.fori_loop(0, turns, lambda i, x: layer(x, w[1]), x)

    return jax.vmap(run)(x, jnp.array([1, 2]))


def by_platform(w, x):
    return lax.platform_dependent(w, x, cpu=lambda w, x: x @ w[1], default=lambda w, x: x @ w[2])


FLOWS = {
    "scan": scanned(layer),
    "reversed": scanned(layer, reverse=True, unroll=2),
    "checkpoint": scanned(jax.checkpoint(layer)),
    "custom_jvp": scanned(tripled_jvp),
    "custom_vjp": scanned(tripled_vjp),
    "carried": carried,
    "nested": lambda w, x: scanned(lambda x, w: scanned(layer)(w, x))(w.reshape(2, 2, D, D), x),
    "cond": lambda w, x: lax.cond(x.sum() > 0, lambda: x @ w[0], lambda: layer(x, w[1])),
    "platform": by_platform,
    "while": looped,
    "mapped while": each_in_its_time,
    "gradient inside": lambda w, x: jax.grad(lambda x: scanned(layer)(w, x).sum())(x),
}


def with_gradient(fn):
    return lambda w, x: jax.value_and_grad(lambda x: (fn(w, x) ** 2).sum())(x)


@pytest.mark.parametrize("name", FLOWS)
def test_no_layer_is_even_copied(rng, name):
    w = weight(rng, (LAYERS, D, D), 1)
    served = check(FLOWS[name], w, normal(rng, 2, D))
    if name != "gradient inside":
        assert scratch_bytes(served) < w.nbytes / LAYERS


@pytest.mark.parametrize("name", [*FLOWS][:8])
def test_gradients_reach_the_input_by_the_functions_own_rules(rng, name):
    w = weight(rng, (LAYERS, 64, 64), 1, "nvfp4")
    fn = FLOWS[name]
    if name == "nested":
        fn = lambda w, x: scanned(lambda x, w: scanned(layer)(w, x))(w.reshape(2, 2, 64, 64), x)  # noqa: E731
    check(fn, w, normal(rng, 2, 64), outside=with_gradient)


def test_adapters_learn_through_packed_weights_under_vmap(rng):
    def loss(adapters, w, x):
        block = lambda x, p: (jnp.tanh(x @ p[0] + x @ p[1] @ p[2]), None)  # noqa: E731
        return lax.scan(block, x, (w, *adapters))[0].sum()

    adapters = normal(rng, 2, 64, 4) / 8, normal(rng, 2, 4, 64) / 8
    w, x = weight(rng, (2, 64, 64), 1), normal(rng, 3, 2, 64)
    check(loss, adapters, w, x, outside=lambda f: jax.vmap(jax.grad(f), (None, None, 0)))


def test_vmap_over_weights(rng):
    check(scanned(layer), weight(rng, (3, 2, 64, 64), 2), normal(rng, 3, 2, 64), outside=jax.vmap)


def test_each_example_takes_its_own_branch(rng):
    def fn(w, x):
        return lax.cond(x[0] > 0, layer, jnp.dot, x, w)

    check(jax.vmap(fn, (None, 0)), weight(rng, (D, D), 0), normal(rng, 6, D))


def test_quantised_data_gets_no_gradient(rng):
    served = mx.quantized(lambda w, x: tripled_vjp(x, w).sum())
    with pytest.raises(TypeError, match=r"grad requires real.* uint8"):
        jax.grad(served)(weight(rng, (64, 8), 0, "mxfp8"), normal(rng, 2, 64))


def mesh_of(kind):
    return jax.make_mesh((2, 2), ("data", "model"), axis_types=(kind,) * 2)


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "fp8_row"])
def test_shard_map_splits_rows_and_blocks(rng, format):
    def blocks(up, down, x):
        def block(x, w):
            hidden = jnp.einsum("td,dhk->thk", x, w[0])
            return lax.psum(jnp.einsum("thk,hkd->td", hidden, w[1]), "model"), None

        return lax.scan(block, x, (up, down))[0]

    specs = P(None, None, "model"), P(None, "model"), P("data")
    fn = jax.shard_map(blocks, mesh=mesh_of(AxisType.Auto), in_specs=specs, out_specs=P("data"))
    w = weight(rng, (2, 64, 4, 16), 1, format), weight(rng, (2, 4, 16, 64), (1, 2), format)
    check(lambda w, x: fn(*w, x), w, normal(rng, 4, 64), outside=with_gradient)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_weights_are_not_gathered(rng, kind):
    def model(table, up, down, ids):
        def block(x, w):
            hidden = jnp.einsum("td,dhk->thk", x, w[0])
            return jnp.einsum("thk,hkd->td", hidden, w[1], out_sharding=rows), None

        return lax.scan(block, table.at[ids].get(out_sharding=rows), (up, down))[0]

    mesh, rows = mesh_of(kind), P("data") if kind == AxisType.Explicit else None
    weights = (
        weight(rng, (8, 64), 1),
        weight(rng, (2, 64, 4, 32), 1),
        weight(rng, (2, 4, 32, 64), (1, 2)),
    )
    specs = P(), P(None, None, "model"), P(None, "model")
    with jax.set_mesh(mesh):
        placed = [
            jax.device_put(w, w.shardings(jax.NamedSharding(mesh, spec)))
            for w, spec in zip(weights, specs, strict=True)
        ]
        served = check(model, *placed, jax.device_put(np.array([5, 1, 0, 7]), P("data")))
    assert "all-gather" not in served.as_text()


def test_a_weight_that_a_loop_changes_is_expanded(rng):
    def fn(w, x):
        return x @ lax.scan(lambda w, _: (w.T, None), w, length=3)[0]

    w, x = weight(rng, (64, 64), 0), normal(rng, 2, 64)
    with pytest.warns(mx.ExpansionWarning, match="scan changes it"):
        assert_close(jax.jit(mx.quantized(fn))(w, x), fn(expanded(w), x))
