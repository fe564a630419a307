"""A Llama-style language model whose weight matrices may be `MXArray`s.

`linear` and `embed` are the only places that know about quantisation.
"""

import dataclasses
import functools
import json
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp

import jax_mxmma as mx

EMBEDDING = "model.embed_tokens.weight"


@dataclasses.dataclass(frozen=True)
class Config:
    """The fields of config.json that we use, under the names that they have there."""

    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    max_position_embeddings: int
    rms_norm_eps: float
    rope_theta: float
    eos_token_id: int

    @classmethod
    def read(cls, folder: Path):
        values = json.loads((folder / "config.json").read_bytes())
        return cls(**{field.name: values[field.name] for field in dataclasses.fields(cls)})

    @property
    def head_size(self):
        return self.hidden_size // self.num_attention_heads


class Layer(NamedTuple):
    """A layer's weights. Matrices that take the same input are joined, to make one product."""

    attention_gain: jax.Array
    query_key_value: jax.Array | mx.MXArray
    output: jax.Array | mx.MXArray
    mlp_gain: jax.Array
    gate_up: jax.Array | mx.MXArray
    down: jax.Array | mx.MXArray

    @classmethod
    def pick(cls, weights, index):
        def join(*names):
            parts = (weights[f"model.layers.{index}.{name}.weight"] for name in names)
            return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *parts)

        return cls(
            join("input_layernorm"),
            join("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            join("self_attn.o_proj"),
            join("post_attention_layernorm"),
            join("mlp.gate_proj", "mlp.up_proj"),
            join("mlp.down_proj"),
        )


def linear(x, weight):
    if isinstance(weight, mx.MXArray):
        # `x @ weight.T` does the same, but falls back to XLA where there is no native kernel.
        return mx.scaled_matmul(x, None, weight, None, implementation="native")
    return jnp.einsum(
        "mk,nk->mn",
        x.astype(weight.dtype),
        weight,
        precision="highest",
        preferred_element_type=jnp.float32,
    )


@jax.jit
def embed(table, tokens):
    rows = table[tokens]
    return mx.dequantize(rows) if isinstance(rows, mx.MXArray) else rows.astype(jnp.float32)


def normalize(config, x, gain):
    mean_square = jnp.mean(x * x, axis=-1, keepdims=True)
    return x * jax.lax.rsqrt(mean_square + config.rms_norm_eps) * gain.astype(jnp.float32)[None]


def rotate(config, x, positions):
    """Rotary position embedding of `[tokens, heads, head size]`."""
    exponents = jnp.arange(0, config.head_size, 2, dtype=jnp.float32) / config.head_size
    angles = jnp.outer(positions.astype(jnp.float32), config.rope_theta**-exponents)[:, None]
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def attend(config, weights, x, cache, start):
    """Attention of the tokens at `start` and after, over themselves and those in the cache."""
    count = len(x)
    positions = start + jnp.arange(count)
    heads = linear(x, weights.query_key_value).reshape(count, -1, config.head_size)
    query, shared = jnp.split(heads, [config.num_attention_heads], axis=1)
    key, value = jnp.split(shared, 2, axis=1)
    keys, values = (
        jax.lax.dynamic_update_slice(old, new.swapaxes(0, 1), (0, start, 0))
        for old, new in zip(cache, (rotate(config, key, positions), value), strict=True)
    )
    # Several query heads share each head of keys and values.
    query = rotate(config, query, positions).reshape(count, len(keys), -1, config.head_size)
    scores = jnp.einsum("thgd,hsd->htgs", query, keys) * config.head_size**-0.5
    is_past = jnp.arange(keys.shape[1])[None, :] <= positions[:, None]
    shares = jax.nn.softmax(jnp.where(is_past[None, :, None], scores, -jnp.inf))
    mixed = jnp.einsum("htgs,hsd->thgd", shares, values).reshape(count, -1)
    return linear(mixed, weights.output), (keys, values)


# Every layer runs this one compiled program. Unrolling them runs no faster and compiles more
# slowly, and a scan would copy each layer's weights out of the stack for every token.
@functools.partial(jax.jit, static_argnames="config", donate_argnames="cache")
def layer(config, weights, x, cache, start):
    y = normalize(config, x, weights.attention_gain)
    y, cache = attend(config, weights, y, cache, start)
    x = x + y
    y = normalize(config, x, weights.mlp_gain)
    gate, up = jnp.split(linear(y, weights.gate_up), 2, axis=-1)
    return x + linear(jax.nn.silu(gate) * up, weights.down), cache


@functools.partial(jax.jit, static_argnames="config")
def logits(config, gain, table, x):
    """The output layer, whose weight is the embedding table."""
    return linear(normalize(config, x, gain), table)


@functools.partial(jax.jit, static_argnames="config")
def likeliest(config, gain, table, x):
    return jnp.argmax(logits(config, gain, table, x[-1:]), axis=-1).astype(jnp.int32)


@functools.partial(jax.jit, static_argnames="config")
def mean_loss(config, gain, table, x, targets):
    log_probabilities = jax.nn.log_softmax(logits(config, gain, table, x))
    return -jnp.mean(jnp.take_along_axis(log_probabilities, targets[:, None], axis=-1))


class Model:
    def __init__(self, config, weights):
        # JAX converts float8 leaves when it joins or slices them. Frozen ones move as bytes.
        self.config, weights = config, mx.freeze(weights)
        self.table, self.gain = weights[EMBEDDING], weights["model.norm.weight"]
        self.layers = [Layer.pick(weights, n) for n in range(config.num_hidden_layers)]

    def empty_cache(self, length):
        shape = (self.config.num_key_value_heads, length, self.config.head_size)
        return [(jnp.zeros(shape), jnp.zeros(shape)) for _ in self.layers]

    def hidden(self, tokens, cache, start=0):
        """The last layer's output for `tokens`, whose keys and values are added to `cache`."""
        x, start = embed(self.table, tokens), jax.device_put(start)
        for n, weights in enumerate(self.layers):
            x, cache[n] = layer(self.config, weights, x, cache[n], start)
        return x

    def generate(self, prompt, count):
        """Yields the likeliest next token, `count` times."""
        cache = self.empty_cache(len(prompt) + count)
        tokens, start = prompt, 0
        for _ in range(count):
            x = self.hidden(tokens, cache, start)
            start += len(tokens)
            tokens = likeliest(self.config, self.gain, self.table, x)
            yield tokens.item()

    def perplexity(self, tokens):
        x = self.hidden(tokens[:-1], self.empty_cache(len(tokens) - 1))
        return float(jnp.exp(mean_loss(self.config, self.gain, self.table, x, tokens[1:])))
