"""Huge activations and padding do not lead calibration astray."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from models.served import expanded, normal

import jax_mxmma as mx

K = 64


def fitted(fn, params, batch, format="mxfp4", method="search"):
    return mx.quantize_model(fn, params, [batch], format, method=method, progress=False)


@pytest.mark.parametrize("size", [3e3, 1e30])
def test_one_huge_token_does_not_spoil_the_rest(rng, size):
    w, (x, ordinary) = normal(rng, K, 24), np.float32(rng.normal(size=(2, 512, K)))
    x[::128, [5, 47]] = size
    nearest, *others = (
        np.linalg.norm(ordinary @ (expanded(fitted(lambda w, x: x @ w, w, x, method=m)[0]) - w))
        for m in ("nearest", "search", "gptq")
    )
    assert max(others) < 1.05 * nearest


def layers(p, x):
    return lax.scan(jax.checkpoint(lambda x, w: (jnp.tanh(x @ w), None)), x, p["stack"])[0]


def attended(p, x, mask):
    h = layers(p, x)
    return jax.nn.softmax(h[0] @ h.T + jnp.where(mask, 0, -1e9)) @ h


MASKED = {
    "where": lambda p, x, mask: jnp.where(mask[:, None], layers(p, x), 0),
    "loss": lambda p, x, mask: (jax.nn.logsumexp(layers(p, x), -1) * mask).sum() / mask.sum(),
    "attention": attended,
    "vmap": lambda p, x, mask: jax.vmap(lambda x, m: p["stack"][0].T @ x * m)(x, mask),
    "experts": lambda p, x, mask: mask @ lax.ragged_dot(x, p["stack"], jnp.array([100, 100])),
}


@pytest.mark.parametrize("name", MASKED)
def test_what_the_model_masks_out_changes_nothing(rng, name):
    params, mask = {"stack": normal(rng, 2, K, K) / 8}, np.arange(200) % 4 == 0
    real = np.float32(rng.normal(size=(200, K)) * rng.lognormal(size=K))
    results = []
    for _ in range(2):
        padding = np.float32(rng.normal(size=(200, K)) * rng.lognormal(0, 2, K))
        batch = np.where(mask[:, None], real, padding), mask
        packed, report = fitted(lambda p, batch: MASKED[name](p, *batch), params, batch)
        results.append(expanded(packed)["stack"])
    np.testing.assert_array_equal(*results)
    assert report["stack"].inputs == {"experts": 25, "vmap": 0}.get(name, 50)


@pytest.mark.parametrize(
    "finish",
    [
        lambda y: y.argmax(-1),
        lambda y: lax.while_loop(lambda y: y.max() < 9, lambda y: 2 * abs(y), y),
    ],
)
def test_every_input_counts_where_there_is_no_derivative(rng, finish):
    batch = normal(rng, 20, K), np.arange(20)[:, None] < 5
    _, report = fitted(lambda w, b: finish(b[0] @ w * b[1]), normal(rng, K, K), batch)
    assert report[""].inputs == 20


def test_padding_that_repeats_counts_once(rng):
    w, x = normal(rng, K, 24), np.float32(rng.normal(size=(50, K)))
    padded = np.concatenate([x, np.tile(x[:1], (400, 1))])
    few, many = (expanded(fitted(lambda w, x: x @ w, w, each)[0]) for each in (x, padded))
    np.testing.assert_array_equal(few, many)


def test_a_residual_costs_no_backward_pass(rng):
    double = jax.custom_vjp(lambda x: 2 * x)
    double.defvjp(lambda x: (2 * x, None), lambda *_: pytest.fail("it was differentiated"))
    _, report = fitted(lambda w, x: x + double(x @ w), normal(rng, K, K), normal(rng, 5, K))
    assert report[""].inputs == 5
