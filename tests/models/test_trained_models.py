"""`quantize_model` with a recipe serves exactly what was trained."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from served import assert_close, normal

import jax_mxmma as mx

MXFP4 = mx.Recipe.preset("mxfp4_deterministic")
NVFP4 = mx.Recipe(mx.Recipe.preset("nvfp4").forward)
TILES = mx.Recipe.preset("fp8_blockwise")


def uneven(rng, *shape):
    return jnp.asarray(np.float32(rng.normal(size=shape) * rng.lognormal(size=shape)))


def model(params, x):
    """Each product has its own input, so that no rounding of one can tip another's."""
    cast = params["cast"].astype(jnp.bfloat16)
    heads, sizes = x.reshape(len(x), 4, 40), jnp.array([2, 0, 3])
    return {
        "cast": jnp.dot(x.astype(cast.dtype), cast, preferred_element_type=jnp.float32),
        "heads": jnp.einsum("thd,hdn->tn", heads, params["heads"]),
        "layers": lax.map(lambda w: x @ w.T, params["layers"]),
        "experts": lax.ragged_dot(x, params["experts"], sizes),
        "conv": lax.conv(x[:, :, None], params["conv"], (1,), "VALID"),
        "exact": x @ params["lora_a"] + x @ params["head"],
    }


@pytest.mark.filterwarnings("ignore::jax_mxmma.SkippedCastWarning")
@pytest.mark.parametrize(
    "recipe", [MXFP4, NVFP4, TILES, mx.Recipe(mx.ProductRecipe(None, "uint4_1x32"))]
)
def test_the_served_model_is_the_trained_one(recipe, rng):
    def where(product):
        return product.by_default and product.weight_name != "params.head"

    shapes = {"cast": (160, 6), "heads": (4, 40, 6), "layers": (2, 130, 160), "conv": (6, 160, 1)}
    shapes |= {"experts": (3, 160, 6), "lora_a": (160, 6), "head": (160, 6)}
    params, x = {name: uneven(rng, *shape) for name, shape in shapes.items()}, uneven(rng, 5, 160)
    packed, report = mx.quantize_model(model, params, [x], recipe, where=where, a_format=recipe)
    assert report.left_alone == dict.fromkeys(("head", "lora_a"), "the recipe does not round it")
    trained = jax.jit(mx.quantized(model, recipe, where=where))(params, x)
    assert_close(jax.jit(mx.quantized(model, a_format=recipe))(packed, x), trained, 1e-5)
    errors = jax.tree.map(
        lambda a, b: np.linalg.norm(a - b) / np.linalg.norm(b), trained, model(params, x)
    )
    assert report.result_error == pytest.approx(max(errors.values()), 1e-3)


@pytest.mark.parametrize(
    ("recipe", "use", "reason"),
    [
        (MXFP4, lambda w, x: (x @ w.T, w[jnp.arange(3)]), "leaves a look-up in it exact"),
        (MXFP4, lambda w, x: x @ (w * 3).T, "with a gain"),
        (MXFP4, lambda w, x: x @ (w + 1).T, "does not round it"),
        (MXFP4, lambda w, x: x[:, :32] @ w[:, 16:48].T, "other blocks"),
        (MXFP4, lambda w, x: (x @ w.T, x @ w.astype("f2").astype("f").T), "two ways"),
        (NVFP4, lambda w, x: x @ w[:3].T, "other blocks"),
    ],
)
def test_what_no_array_can_stand_for_stays_plain(recipe, use, reason, rng):
    def fn(params, x):
        return use(params["w"], x), x @ params["v"].T

    params, x = {"w": uneven(rng, 6, 64), "v": uneven(rng, 6, 64)}, normal(rng, 5, 64)
    with pytest.warns(UserWarning, match=r"the recipe rounds \['(params.)?w'\]"):
        packed, report = mx.quantize_model(fn, params, [x], recipe)
    assert [*report] == ["v"] and reason in report.left_alone["w"]
    served = jax.jit(mx.quantized(fn, recipe, a_format=recipe))
    assert_close(served(packed, x), jax.jit(mx.quantized(fn, recipe))(params, x), 1e-5)


def test_slices_between_blocks_and_a_tied_head_are_packed(rng):
    def fn(params, x):
        return x[:, :32] @ params["head"][2:, 32:].T, params["table"][jnp.arange(3)]

    params, x = dict.fromkeys(("table", "head"), uneven(rng, 6, 64)), normal(rng, 5, 64)
    packed, report = mx.quantize_model(fn, params, [x], MXFP4)
    assert [*report] == ["head"] and report["head"].method == "recipe"
    served = jax.jit(mx.quantized(fn, a_format=MXFP4))
    assert_close(served(packed, x), jax.jit(mx.quantized(fn, MXFP4))(params, x), 1e-5)


def test_what_serving_cannot_repeat_is_refused():
    def changed(**changes):
        return mx.Recipe(dataclasses.replace(MXFP4.forward, **changes))

    for format, settings, message in [
        (changed(rotation="fixed"), {}, "expected no rotation"),
        (changed(b_stochastic=True), {}, "format is a recipe .* no b_stochastic"),
        (MXFP4, {"a_format": changed(a_stochastic=True)}, "a_format is .* no a_stochastic"),
        (mx.Recipe(), {}, "leaves weights plain"),
        (MXFP4, {"method": "gptq"}, "method is 'gptq'; expected None"),
        ("mxfp4", {"where": print}, "where was given"),
    ]:
        with pytest.raises(ValueError, match=message):
            mx.quantize_model(jnp.dot, np.eye(32, dtype="f"), [np.ones(32)], format, **settings)
