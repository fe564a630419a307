"""What `quantize_model` reports of a whole model: its result's error, and its inputs' scales."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from served import normal

import jax_mxmma as mx


def test_the_error_and_the_divergence_ignore_what_is_masked(rng):
    def fn(params, x):
        logits = jnp.where(jnp.arange(24) == 3, -jnp.inf, x @ params["w"].T)
        return {"count": 7, "hidden": x, "logits": logits.at[0].set(0).at[1, 5].set(-1e9)}

    params, x = {"w": normal(rng, 24, 64) / 4}, normal(rng, 9, 64)
    packed, report = mx.quantize_model(fn, params, iter([x, 2 * x]), "mxfp4")
    exact, rounded = (
        np.float64(fn(own, x)["logits"][1:]) for own in (params, {"w": mx.dequantize(packed["w"])})
    )
    live = exact > -1e9
    error = np.linalg.norm(rounded[live] - exact[live]) / np.linalg.norm(exact[live])
    p, q = ((np.exp(x) / np.exp(x).sum(-1, keepdims=True))[live] for x in (exact, rounded))
    divergence = np.sum(p * np.log(p / q)) / len(exact)
    assert (report.result_error, report.kl_divergence) == pytest.approx((error, divergence), 1e-3)
    assert f"{error:.2%}" in str(report) and f"logits: {divergence:.3g}" in str(report)


def test_a_loss_has_no_divergence_and_a_failure_loses_no_weights(rng):
    w, x = normal(rng, 24, 64), normal(rng, 9, 64)
    _, report = mx.quantize_model(lambda w, x: (x @ w.T).var(), w, [x], "mxfp4", method="nearest")
    assert 0 < report.result_error < 0.2 and "KL" not in str(report)

    def elsewhere(w, x):
        return jax.ffi.ffi_call("no_such_kernel", x)(x @ w.T)

    with pytest.warns(UserWarning, match="the report lacks the error.*no_such_kernel"):
        packed, report = mx.quantize_model(elsewhere, w, [x], "mxfp4", method="nearest")
    assert packed.format == "mxfp4" and np.isnan(report.result_error)


@pytest.mark.parametrize(
    ("format", "a_format", "method"),
    [("nvfp4", "nvfp4", "search"), ("fp8_row", "fp8_tensor", "nearest")],
)
def test_input_scales_are_exported(format, a_format, method, rng, tmp_path):
    def fn(params, batch):
        return [
            lax.ragged_dot(x, w.mT, jnp.array([2, 0, 3])) if w.ndim == 3 else x @ w.T
            for x, w in zip(batch, map(params.get, names), strict=True)
        ]

    layers = [f"layers.0.{x}_proj" for x in ("attn.q", "attn.k", "attn.o", "mlp.experts.down")]
    layers += [f"layers.1.mlp.experts.{i}.down_proj" for i in range(2)]
    names = [f"{layer}.weight" for layer in layers]
    params = {name: normal(rng, *[3] * ("experts.down" in name), 24, 64) for name in names}
    batches = [[normal(rng, 5, 64) * rng.uniform(1, 9) for _ in names] for _ in range(3)]
    packed, report = mx.quantize_model(
        fn, params, batches, format, method=method, a_format=a_format
    )
    mx.export(tmp_path, packed | report.input_scales, config={})

    q, k, o, stack, *experts = np.abs(np.float64(batches)).max((0, 2, 3))
    peaks = dict(zip(layers, (max(q, k), max(q, k), o), strict=False))
    if format == "nvfp4":
        peaks |= {f"layers.0.mlp.experts.{i}.down_proj": stack for i in range(3)}
        peaks |= dict.fromkeys(layers[4:], max(experts))
        expected = {f"{name}.input_global_scale": 6 * 448 / x for name, x in peaks.items()}
    else:
        expected = {f"{name}.input_scale": x / 448 for name, x in peaks.items()}
    stored = mx.load(tmp_path, "*.input_*", decode=False)
    assert {name: x.item() for name, x in stored.items()} == pytest.approx(expected, 1e-6)
    groups = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert all(x["input_activations"] for x in groups["config_groups"].values())


@pytest.mark.parametrize("method", ["search", "guided"])
def test_each_layer_of_a_stack_has_its_own_input_scale(method, rng):
    def fn(params, x):
        return lax.map(lambda pair: pair[0] @ pair[1].T, (x, params["w"]))

    params, x = {"w": normal(rng, 2, 24, 64) / 8}, normal(rng, 2, 5, 64)
    _, report = mx.quantize_model(fn, params, [x], "fp8_row", a_format="fp8_tensor", method=method)
    np.testing.assert_allclose(report.input_scales["w.input_scale"], abs(x).max((1, 2)) / 448, 1e-6)
