"""A packed weight times a gain stays packed, and no use costs more than one expansion."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from models.served import assert_close, check, expanded, normal, scratch_bytes, weight

import jax_mxmma as mx

IDS, SIZES = np.array([2, 0, 3, 3, 1]), np.array([1, 0, 2, 1])
# Of a weight `[4, 64, 8]`, gains `[4, 64, 8]` and an input `[5, 64]`.
USES = {
    "scalar": lambda w, g, x: x @ (0.3 * w[1]),
    "outputs": lambda w, g, x: x @ (w[1] * g[0, 0]),
    "inputs": lambda w, g, x: x @ (g[0, :, :1] * w[1]),
    "both, divided": lambda w, g, x: (w[1] * g[0, 0] / (2 + g[1, :, :1] ** 2)).T @ x.T,
    "batch": lambda w, g, x: jnp.einsum("tek,ekn->ten", x[:, None] * g[..., 0], w * g[:, :1]),
    "ragged": lambda w, g, x: lax.ragged_dot(x, w * g[:, :1, :1] * g[:, :1] * g[..., :1], SIZES),
    "gathered": lambda w, g, x: jnp.einsum("tk,tkn->tn", x, (w * g[:, :1])[IDS]),
    "gated": lambda w, g, x: jnp.einsum("tk,tkn->tn", x, w[IDS] * x[:, :1, None]),
    "scanned": lambda w, g, x: lax.scan(lambda _, w: (_, x @ w), None, w * g[:, :1])[1],
    "reshaped": lambda w, g, x: x @ (w * g[:, :1]).transpose(1, 0, 2).reshape(64, 32)[:, 8:],
    "stopped": lambda w, g, x: x @ lax.stop_gradient(w[0] * g[0, 0]) * g[1, 0],
    "looked up": lambda w, g, x: jnp.take((w * g[:, :1]).mT[0], IDS * 3, 0, fill_value=2) * x,
}


@pytest.mark.parametrize("name", USES)
def test_a_gain_keeps_a_weight_packed_and_gets_its_gradient(rng, name):
    def with_gradients(f):
        return lambda *a: (f(*a), jax.grad(lambda *a: jnp.sin(f(*a)).sum(), (1, 2))(*a))

    w = weight(rng, (4, 64, 8), 1, rng.choice(["mxfp4", "nvfp4", "fp8_row"]))
    check(USES[name], w, normal(rng, 4, 64, 8), normal(rng, 5, 64), outside=with_gradients)


def test_a_custom_derivative_sees_the_gain(rng):
    product = jax.custom_jvp(jnp.dot)
    product.defjvp(lambda p, t: (product(*p), t[0] @ p[1] + p[0] @ t[1]))
    w, g, x = weight(rng, (32, 8), 0), normal(rng, 8), normal(rng, 2, 32)

    def fn(g, w):
        return product(x, w * g).sum()

    with pytest.warns(mx.ExpansionWarning, match="with a gain"):
        assert_close(jax.grad(mx.quantized(fn))(g, w), jax.grad(fn)(g, expanded(w)))


def test_a_small_gain_comes_before_the_rounding_to_float16(rng):
    w = mx.quantize(np.float16(rng.uniform(1e3, 2e3, (256, 8))), "mxfp8", axis=0)
    x = jnp.ones((2, 256), jnp.float16)
    out = mx.quantized(lambda w, x: x @ (w * 2**-10))(w, x)
    np.testing.assert_allclose(out, np.ones((2, 256)) @ expanded(w) / 1024, rtol=1e-3)


def test_experts_with_gains_are_calibrated(rng):
    def fn(p, x):
        return lax.ragged_dot(x, p["w"] * p["gain"][:, None], SIZES)

    params, x = {"w": normal(rng, 4, 64, 8), "gain": normal(rng, 4, 8)}, normal(rng, 5, 64)
    packed, report = mx.quantize_model(fn, params, [x], "mxfp8", progress=False)
    assert [*report] == ["w"]
    check(fn, packed, x)


@pytest.mark.filterwarnings("ignore::jax_mxmma.ExpansionWarning")
@pytest.mark.parametrize(
    "fn",
    [
        lambda w, ids: jnp.take_along_axis(w[3], ids, 1),
        lambda w, ids: w[ids[0, 0] % 16][ids, ids.T],
        lambda w, ids: w[ids[:2, :2] % 16, ids[:2, :2], ids[2:4, :2]],
        lambda w, ids: w[3][ids, 1:3],
    ],
)
def test_gathered_elements_cost_one_expansion_of_their_layer(rng, fn):
    w, ids = weight(rng, (16, 128, 128), 2), jnp.asarray(rng.integers(0, 128, (128, 128)))
    program = jax.jit(mx.quantized(fn)).lower(w, ids).compile()
    assert scratch_bytes(program) < 10 * ids.nbytes
    assert_close(program(w, ids), fn(expanded(w), ids), 0)
