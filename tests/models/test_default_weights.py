"""By default a recipe and `quantize_model` round weights, and leave all else exact."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from models.served import assert_close, check, normal, weight

import jax_mxmma as mx

RECIPE, K = "mxfp4_deterministic", 64
DFT = np.cos(np.outer(np.arange(K), np.arange(K))).astype(np.float32)


def rounded_by_default(fn, *args):
    seen = []
    jax.eval_shape(mx.quantized(fn, RECIPE, where=seen.append), *args)
    return [x.weight_name for x in seen if x.by_default]


def fitted(fn, params, batch, format="mxfp4", **options):
    options = {"method": "nearest", "progress": False} | options
    return mx.quantize_model(fn, params, [batch], format, **options)


def dropped(x):
    return jnp.where(jax.random.bernoulli(jax.random.key(0), 0.9, x.shape), x / 0.9, 0)


# Each has one product with a weight, `w`, and others that must stay exact.
MODELS = {
    "masked mean": lambda p, b: b["mask"][0] @ (b["x"] @ p["w"]),
    "pooling": lambda p, b: b["mask"] @ (b["x"] @ p["w"]),
    "mask of integers": lambda p, b: jnp.float32(b["ids"] > 2)[None] @ (b["x"] @ p["w"]),
    "resize": lambda p, b: jax.image.resize(b["x"] @ p["w"], (5, 40), "linear"),
    "resized parameter": lambda p, b: b["x"] @ p["w"] + jax.image.resize(p["a"], (8, K), "cubic"),
    "fixed matrix": lambda p, b: b["x"] @ DFT @ p["w"] @ DFT,
    "scores": lambda p, b: (h := b["x"] @ p["w"]) @ h.T,
    "adapter": lambda p, b: b["x"] @ p["w"] + 2 * (dropped(b["x"]) @ p["a"]) @ p["b"],
    "named adapter": lambda p, b: jnp.tanh(b["x"] @ p["w"] @ p["adapter"]),
    "rotary": lambda p, b: b["x"] @ p["w"] * p["rope"]["cos"][b["ids"]],
    "positions": lambda p, b: (b["x"] + p["table"][jnp.arange(8)]) @ p["w"],
    "unnamed table": lambda p, b: (b["x"] + p["pe"][b["ids"]]) @ p["w"],
}


@pytest.fixture
def arguments(rng):
    params = {name: normal(rng, K, K) for name in ("w", "adapter", "table", "pe")}
    params |= {"a": normal(rng, K, 32), "b": normal(rng, 32, K), "rope": {"cos": normal(rng, K, K)}}
    return params, {"x": normal(rng, 8, K), "mask": jnp.ones((2, 8)), "ids": jnp.arange(8)}


@pytest.mark.parametrize("name", MODELS)
def test_only_the_weight_is_rounded(arguments, name):
    fn = lambda params, batch: MODELS[name](params, batch)  # noqa: E731
    assert rounded_by_default(fn, *arguments) == ["params.w"]
    assert [*fitted(fn, *arguments)[1]] == ["w"]


def test_a_merged_adapter_is_not_rounded_away(arguments):
    def fn(params, batch):
        return batch["x"] @ (params["w"] + 2 * (params["a"] @ params["b"]))

    assert rounded_by_default(fn, *arguments) == []
    with pytest.warns(UserWarning, match="nothing to quantise"):
        fitted(fn, *arguments)


def test_weights_count_whatever_they_are_called(rng):
    def fn(params, head, adjacency, x):
        return adjacency @ (params["latents"] @ params["lorax"] * (x @ params["input"])) @ head

    params = {name: normal(rng, K, K) for name in ("input", "lorax")} | {
        "latents": normal(rng, 8, K)
    }
    found = rounded_by_default(fn, params, normal(rng, K, 3), normal(rng, 8, 8), normal(rng, 8, K))
    assert found == ["params.lorax", "params.input", "head"]


def test_a_factored_layer_is_no_adapter(arguments):
    fn = lambda params, batch: batch["x"] @ params["a"] @ params["b"] + batch["x"]  # noqa: E731
    assert rounded_by_default(fn, *arguments) == ["params.a", "params.b"]


def test_a_residual_is_no_adapter(arguments):
    fn = lambda params, h: h + h @ params["w"]  # noqa: E731
    assert rounded_by_default(fn, arguments[0], arguments[1]["x"]) == ["params.w"]


def test_a_name_in_full_overrides_the_default(arguments):
    assert [*fitted(MODELS["adapter"], *arguments, match=["w", "a"])[1]] == ["a", "w"]
    _, report = fitted(MODELS["positions"], *arguments, {"table": "mxfp8", "*": "mxfp4"})
    assert report["table"].format == "mxfp8_e4m3"


def test_data_and_weights_that_are_closed_over(arguments):
    params, batch = arguments
    assert rounded_by_default(lambda w: batch["x"] @ w, params["w"]) == ["w"]

    def gradient(wrap):
        return jax.grad(lambda w: jnp.sin(wrap(lambda x: x @ w)(batch["x"])).sum())(params["w"])

    assert abs(gradient(lambda f: mx.quantized(f, RECIPE)) - gradient(lambda f: f)).max() > 0.1


def test_a_masked_mean_alone_is_exact(rng):
    def mean(mask, losses):
        return jnp.dot(mask, losses) / mask.sum()

    mask, losses = np.float32(rng.random(K) < 0.7), np.float32(rng.uniform(2.2, 2.4, K))
    np.testing.assert_allclose(
        mx.quantized(mean, RECIPE)(mask, losses), losses[mask > 0].mean(), 1e-6
    )


@pytest.mark.filterwarnings("ignore::jax_mxmma.ExpansionWarning")
def test_a_setting_that_meets_no_product_raises(rng):
    q, x = weight(rng, (K, K), 0), normal(rng, 2, K)
    for fn, args in [(jnp.tanh, [x]), (lambda x: x @ DFT, [x]), (jnp.dot, [x, q])]:
        with pytest.raises(ValueError, match="recipe meets no product"):
            mx.quantized(fn, RECIPE)(*args)
    for w in (DFT, q.T):
        with pytest.raises(ValueError, match="a_format meets no product"):
            mx.quantized(jax.jit(jnp.dot), a_format="mxfp4")(x, w)


def test_a_model_under_hugging_faces_names_exports_as_it_was_calibrated(rng, tmp_path):
    def fn(p, ids):
        table, up = p.values()
        return table[ids] @ up.T @ table.T

    names = "model.embed_tokens.weight", "model.layers.0.mlp.up_proj.weight"
    params = {name: normal(rng, K, K) for name in names}
    packed, report = fitted(fn, params, jnp.arange(4))
    assert [*report] == [names[1]] and "servers keep it plain" in report.left_alone[names[0]]
    mx.export(tmp_path, packed, config={})
    assert_close(mx.load(tmp_path), packed, 0)
    assert len(fitted(fn, params, jnp.arange(4), match="*")[1]) == 2


def test_a_tied_array_is_quantised_once(rng):
    def fn(p, ids):
        return jnp.tanh(p["embedding"][ids] @ p["blocks"][1]["w"]) @ p["head"].T

    table = normal(rng, K, K)
    params = {"embedding": table, "head": table, "blocks": [{"w": normal(rng, K, K)}] * 2}
    packed, report = fitted(fn, params, jnp.arange(9), method="search")
    assert packed["embedding"] is packed["head"] and packed["blocks"][0] is packed["blocks"][1]
    assert ([*report], report.left_alone) == (["blocks.0.w", "embedding"], {})
    assert report["embedding"].inputs == 9
    packed, _ = fitted(fn, params, jnp.arange(9), {"head": "mxfp8"})
    assert packed["embedding"] is table and packed["head"].format == "mxfp8_e4m3"
    with pytest.warns(UserWarning, match="different axes.*: a, b"):
        fitted(lambda p, x: x @ p["a"] @ p["b"].T, {"a": table, "b": table}, normal(rng, 2, K))


@pytest.mark.parametrize(
    "use",
    [
        lambda w, x: x[:, :40] @ w[8:48],
        lambda w, x: x[:, :32] @ w[::2],
        lambda w, x: x[:, :32] @ lax.dynamic_slice_in_dim(w, x.argmax() % 32, 32),
        lambda w, x: (x @ w, w.T),
    ],
)
def test_a_weight_that_serving_would_expand_is_left_alone(rng, use):
    def fn(p, x):
        return use(p["cut"], x @ p["whole"])

    x = normal(rng, 2, K)
    packed, report = fitted(fn, {"cut": normal(rng, K, 8), "whole": normal(rng, K, K)}, x)
    assert [*report] == ["whole"] and "serving would expand it" in report.left_alone["cut"]
    check(fn, packed, x)


@pytest.mark.flax
def test_nnx_says_what_is_a_parameter(rng):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Model(nnx.Module):
        def __init__(self):
            self.layer = nnx.LoRALinear(K, K, lora_rank=K, rngs=nnx.Rngs(0))
            self.words, self.fixed = nnx.Param(normal(rng, K, K)), nnx.Variable(normal(rng, K, K))

        def __call__(self, ids):
            return self.layer(self.words[...][ids] * self.fixed[...][ids]) @ self.fixed[...].T

    model, ids = Model(), jnp.arange(4)
    assert rounded_by_default(Model.__call__, model, ids) == ["self.layer.kernel"]
    packed, report = fitted(Model.__call__, model, ids)
    assert [*report] == ["layer.kernel", "words"]
    assert_close(packed.fixed[...], model.fixed[...], 0)
