"""Unedited models of each framework, served and trained."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from models.served import assert_close, check, expanded, is_packed, normal, scratch_bytes, weight

import jax_mxmma as mx

pytestmark = pytest.mark.flax
D, VOCABULARY = 256, 512
TOKENS = np.array([3, 500, 41, 7])
# A quarter of the smallest weight's bytes in float32.
SCRATCH = D * D


def random_parameters(rng, outline, axis_of):
    """Weights are packed along the axis that `axis_of` gives for their name and shape."""

    def make(path, x):
        if not isinstance(x, jax.ShapeDtypeStruct):
            return x
        axis = axis_of(jax.tree_util.keystr(path, simple=True, separator="."), x.shape)
        if axis is None:
            return normal(rng, *x.shape, dtype=x.dtype)
        return weight(rng, x.shape, axis, dtype=x.dtype)

    return jax.tree.map_with_path(make, outline)


def flax_axis(stacked):
    def axis_of(name, shape):
        if "kernel" in name:
            return (stacked, stacked + 1) if ".out." in name else stacked
        return 1 if "embedding" in name else None

    return axis_of


def count_products(fn, *args, **options):
    seen = []
    jax.eval_shape(lambda: mx.quantized(fn, "mxfp8", where=seen.append)(*args, **options))
    return [product for product in seen if product.by_default]


def test_linen(rng):
    nn = pytest.importorskip("flax.linen", exc_type=ImportError)

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            x += nn.MultiHeadDotProductAttention(4, name="attention")(nn.LayerNorm()(x) / 4)
            return x + nn.Dense(D)(nn.gelu(nn.Dense(2 * D)(nn.LayerNorm()(x)))), None

    class Model(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            embed = nn.Embed(VOCABULARY, D)
            blocks = nn.scan(
                nn.remat(Block), variable_axes={"params": 0}, split_rngs={"params": True}, length=3
            )
            return embed.attend(blocks(name="blocks")(embed(tokens), None)[0])

    outline = jax.eval_shape(Model().init, jax.random.key(0), TOKENS)
    variables = random_parameters(rng, outline, flax_axis(1))
    assert scratch_bytes(check(Model().apply, variables, TOKENS)) < SCRATCH
    seen = count_products(Model().apply, expanded(variables), TOKENS)
    assert [x.weight_name.rsplit(".")[-1] for x in seen] == ["kernel"] * 6 + ["embedding"]
    assert "blocks/attention/query" in seen[0].name_stack


def test_linen_trains_as_with_our_dot_general(rng):
    nn = pytest.importorskip("flax.linen", exc_type=ImportError)

    def gradients(wrap, dot):
        class Block(nn.Module):
            @nn.compact
            def __call__(self, x, _):
                attention = nn.MultiHeadDotProductAttention(
                    2, qkv_dot_general=dot, out_dot_general=dot, name="attention"
                )
                return x + attention(x), None

        model = nn.scan(
            nn.remat(Block), variable_axes={"params": 0}, split_rngs={"params": True}, length=2
        )()
        outline = jax.eval_shape(model.init, jax.random.key(0), x, None)
        variables = random_parameters(np.random.default_rng(1), outline, lambda *_: None)
        loss = wrap(lambda variables: jnp.sin(model.apply(variables, x, None)[0] / 64).sum())
        return jax.jit(jax.grad(loss))(variables)["params"]["attention"]["value"]

    x = normal(rng, 5, 32) / 8
    actual = gradients(functools.partial(mx.quantized, recipe="mxfp8"), None)
    assert_close(actual, gradients(lambda loss: loss, mx.dot_general))


def test_plain_jax_in_bfloat16(rng):
    def model(params, tokens):
        x = params["table"][tokens] * params["gain"]
        q, k, v = jnp.einsum("td,sndh->stnh", x, params["qkv"])
        mixed = jax.nn.dot_product_attention(q / 8, k, v, is_causal=True)
        return jnp.einsum("tnh,nhd->td", mixed, params["out"]) @ params["table"].T

    params = {
        "table": weight(rng, (VOCABULARY, D), 1, dtype=jnp.bfloat16),
        "gain": normal(rng, D, dtype=jnp.bfloat16),
        "qkv": weight(rng, (3, 4, D, 64), 2, dtype=jnp.bfloat16),
        "out": weight(rng, (4, 64, D), (0, 1), dtype=jnp.bfloat16),
    }
    served = jax.jit(mx.quantized(model)).lower(params, TOKENS).compile()
    expected = jax.jit(model)(expanded(params, jnp.bfloat16), TOKENS)
    assert_close(served(params, TOKENS), expected, 2**-7)
    assert scratch_bytes(served) < SCRATCH


def test_nnx(rng):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Model(nnx.Module):
        def __init__(self, rngs):
            self.embed = nnx.Embed(VOCABULARY, D, rngs=rngs)
            self.attention = nnx.MultiHeadAttention(4, D, decode=False, rngs=rngs)
            self.linear = nnx.Linear(D, D, rngs=rngs)
            self.calls = nnx.Variable(jnp.zeros(()))

        def __call__(self, tokens):
            self.calls[...] += 1
            return self.embed.attend(self.linear(self.attention(self.embed(tokens))))

    model = random_parameters(rng, nnx.eval_shape(lambda: Model(nnx.Rngs(0))), flax_axis(0))
    graph, state = nnx.split(model)
    served = check(lambda state: nnx.merge(graph, state, copy=True)(TOKENS), state)
    assert scratch_bytes(served) < SCRATCH
    before = float(model.calls[...])
    assert_close(nnx.jit(mx.quantized(Model.__call__))(model, TOKENS), served(state))
    assert model.calls[...] == pytest.approx(before + 1)
    assert is_packed(model.linear.kernel.get_value())


def test_equinox(rng):
    eqx = pytest.importorskip("equinox")

    class Model(eqx.Module):
        embed: eqx.nn.Embedding
        attention: eqx.nn.MultiheadAttention
        mlp: eqx.nn.MLP

        def __call__(self, tokens):
            x = jax.vmap(self.embed)(tokens)
            return jax.vmap(eqx.filter_checkpoint(self.mlp))(self.attention(x, x, x))

    def make(key):
        embed = eqx.nn.Embedding(VOCABULARY, D, key=key)
        return Model(
            embed, eqx.nn.MultiheadAttention(4, D, key=key), eqx.nn.MLP(D, D, D, 1, key=key)
        )

    outline = eqx.filter_eval_shape(make, jax.random.key(0))
    model = random_parameters(rng, outline, lambda name, shape: 1 if len(shape) == 2 else None)
    arrays, rest = eqx.partition(model, eqx.is_array)
    served = check(lambda arrays: eqx.combine(arrays, rest)(TOKENS), arrays)
    assert scratch_bytes(served) < SCRATCH
    assert_close(eqx.filter_jit(lambda model: mx.quantized(model)(TOKENS))(model), served(arrays))
    seen = count_products(expanded(model), TOKENS)
    assert [x.weight_name.rsplit(".")[-1] for x in seen] == ["weight"] * 6


def test_a_published_mixture_of_experts(rng, sweep):
    zoo = pytest.importorskip("eqx_zoo")
    config = zoo.Config(
        "Qwen3MoeForCausalLM", VOCABULARY, D, D, 1, 4, 4, 64, 1e-6, 1e4, True, False, True, None,
        num_experts=4, num_experts_per_tok=2, moe_intermediate_size=D, moe_layers=(0,),
    )  # fmt: skip
    outline = jax.eval_shape(lambda: zoo.CausalLM(config, key=jax.random.key(0)))
    model = random_parameters(rng, outline, lambda name, shape: -1 if len(shape) > 1 else None)
    assert scratch_bytes(check(lambda model: model(TOKENS)[0], model)) < SCRATCH * 2
    seen = count_products(expanded(model), TOKENS)
    assert sum(x.is_ragged for x in seen) == 3
    assert {x.weight_name.rsplit(".")[-1] for x in seen} == {"weight"}
    if sweep:
        check(functools.partial(zoo.generate, max_new_tokens=5), model, TOKENS)


def test_nnx_variables_that_modules_share_stay_one(rng):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Layer(nnx.Module):
        def __init__(self, kernel, calls):
            self.kernel, self.calls = kernel, calls

        def __call__(self, x):
            self.calls[...] += 1
            return x @ self.kernel[...] * self.calls[...]

    shared, x = (nnx.Param(normal(rng, 32, 32)), nnx.Variable(jnp.zeros(()))), normal(rng, 2, 32)
    model = nnx.Sequential(Layer(*shared), Layer(*shared))
    model, report = mx.quantize_model(
        nnx.Sequential.__call__, model, [x], "mxfp4", method="nearest"
    )
    first, second = model.layers
    assert first.kernel is second.kernel and [*report] == ["layers.0.kernel"]
    w = expanded(first.kernel.get_value())
    assert_close(nnx.jit(mx.quantized(nnx.Sequential.__call__))(model, x), 2 * x @ w @ w)
    assert first.calls[...] == 2
