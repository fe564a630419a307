"""A Llama-style language model. `forward` is plain JAX, and `Model` serves the same layers quickly.

No layer knows whether its weights or its cache are quantised: `mx.quantized` sees to that.
"""

import dataclasses
import functools
import json
import math
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_mxmma as mx

EMBEDDING, GAIN = "model.embed_tokens.weight", "model.norm.weight"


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
    """A layer's weights. The matrices in one list take the same input."""

    attention_gain: jax.Array
    query_key_value: list[jax.Array]
    output: list[jax.Array]
    mlp_gain: jax.Array
    gate_up: list[jax.Array]
    down: list[jax.Array]

    @classmethod
    def pick(cls, weights, index):
        def find(*names):
            return [weights[f"model.layers.{index}.{name}.weight"] for name in names]

        return cls(
            *find("input_layernorm"),
            find("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            find("self_attn.o_proj"),
            *find("post_attention_layernorm"),
            find("mlp.gate_proj", "mlp.up_proj"),
            find("mlp.down_proj"),
        )

    def joined(self):
        """With one matrix in each list, which makes one product."""

        def join(matrices):
            return [jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *matrices)]

        return Layer(*(join(x) if isinstance(x, list) else x for x in self))


def linear(x, matrices):
    options = {"precision": "highest", "preferred_element_type": jnp.float32}
    parts = [jnp.einsum("mk,nk->mn", x.astype(w.dtype), w, **options) for w in matrices]
    return jnp.concatenate(parts, axis=-1)


def normalize(config, x, gain):
    mean_square = jnp.mean(x * x, axis=-1, keepdims=True)
    return x * jax.lax.rsqrt(mean_square + config.rms_norm_eps) * gain.astype(jnp.float32)[None]


def rotary(config, positions):
    """The function that turns `[heads, tokens, head size]` to these positions."""
    exponents = jnp.arange(0, config.head_size, 2, dtype=jnp.float32) / config.head_size
    angles = jnp.outer(positions.astype(jnp.float32), config.rope_theta**-exponents)[None]
    cos, sin = jnp.cos(angles), jnp.sin(angles)

    def rotate(x):
        first, second = jnp.split(x, 2, axis=-1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)

    return rotate


def attend_causally(query, key, value, multiply=lambda a, b: a @ b.mT):
    """Also returns the keys and values, for a cache."""
    heads, _, count, size = query.shape
    scores = multiply(query.reshape(heads, -1, size), key).reshape(heads, -1, count, count)
    scores = jnp.where(jnp.tri(count, dtype=bool)[None, None], scores, -jnp.inf)
    shares = jnp.exp(scores - scores.max(axis=-1, keepdims=True)).reshape(heads, -1, count)
    mixed = multiply(shares, value.mT) / shares.sum(axis=-1, keepdims=True)
    return mixed.reshape(query.shape), (key, value.mT)


def attention(config, weights, x, rotate, attend):
    """What each token gathers from those before it, and whatever `attend` keeps."""
    count, size, shared = len(x), config.head_size, config.num_key_value_heads
    heads = linear(normalize(config, x, weights.attention_gain), weights.query_key_value)
    heads = heads.reshape(count, -1, size).swapaxes(0, 1)
    heads, value = rotate(heads[:-shared]), heads[-shared:]
    query, key = heads[:-shared], heads[-shared:]
    # Several query heads share each head of keys and values.
    mixed, kept = attend(query.reshape(shared, -1, count, size) * size**-0.5, key, value)
    return jnp.moveaxis(mixed, 2, 0).reshape(count, -1), kept


def digest(config, weights, x, mixed):
    """The rest of a layer, which takes each token alone."""
    x = x + linear(mixed, weights.output)
    gate, up = jnp.split(
        linear(normalize(config, x, weights.mlp_gain), weights.gate_up), 2, axis=-1
    )
    return x + linear(jax.nn.silu(gate) * up, weights.down)


def layer(config, weights, x, rotate, attend=attend_causally):
    mixed, kept = attention(config, weights, x, rotate, attend)
    return digest(config, weights, x, mixed), kept


def embed(weights, tokens):
    return weights[EMBEDDING][tokens].astype(jnp.float32)


def logits(config, weights, x):
    """The output layer, whose weight is the embedding table."""
    return linear(normalize(config, x, weights[GAIN]), [weights[EMBEDDING]])


def forward(config, weights, tokens):
    """The logits after each token, from the weights as a Hugging Face folder has them."""
    x, rotate = embed(weights, tokens), rotary(config, jnp.arange(len(tokens)))
    for index in range(config.num_hidden_layers):
        x, _ = layer(config, Layer.pick(weights, index), x, rotate)
    return logits(config, weights, x)


def read(config, weights, tokens, wanted, cache_format):
    """The output for the last `wanted` tokens, and all keys and values. The layers are stacked."""
    rotate, count = rotary(config, jnp.arange(len(tokens))), config.num_hidden_layers

    def multiply(a, b):
        """XLA's own products would hand the work to other threads than ours, and back."""
        return mx.scaled_matmul(a, None, b, None)

    def attend(query, *pair):
        if cache_format is None:
            return attend_causally(query, *pair, multiply)
        # Each token sees the keys and values as it would find them in the cache.
        kept = [mx.zeros(x.shape, cache_format).at[:].set(x) for x in pair]
        return attend_causally(query, *map(mx.dequantize, kept), multiply)[0], kept

    def one_layer(x, own):
        layer_weights, is_last = own
        mixed, kept = attention(config, layer_weights, x, rotate, attend)

        def digest_last(rows):
            return x.at[-rows:].set(digest(config, layer_weights, x[-rows:], mixed[-rows:]))

        return jax.lax.cond(is_last, lambda: digest_last(wanted), lambda: digest_last(len(x))), kept

    layers = weights["layers"], jnp.arange(count) == count - 1
    x, kept = jax.lax.scan(one_layer, embed(weights, tokens), layers)
    return x[-wanted:], kept


def start(config, weights, prompt, length, *, cache_format):
    """The logits after `prompt`, and a cache for `length` tokens, with a matrix for each head."""
    x, (keys, values) = read(config, weights, prompt, 1, cache_format)
    # A product would copy the cache to pad its rows to a multiple of 32.
    room = length + -length % 32 - len(prompt)
    if cache_format is None:
        none, more = (0, 0), (0, room)
        cache = jnp.pad(keys, [none, none, more, none]), jnp.pad(values, [none, none, none, more])
        return logits(config, weights, x), [x.reshape(-1, *x.shape[2:]) for x in cache]
    empty = mx.zeros((*keys.shape[:2], room, config.head_size), cache_format)
    return logits(config, weights, x), [mx.concatenate([x, empty], 2) for x in (keys, values)]


def shares_until(position, scores):
    is_past = jnp.arange(scores.shape[-1]) <= position
    return jax.nn.softmax(jnp.where(is_past[None, None, None], scores, -jnp.inf))


def attend_to_cache(cache, index, position, query, *pair):
    """Plain JAX, for keys and values of `[layers, heads, positions, size]` that may be packed."""
    keys, values = (
        jax.lax.dynamic_update_slice(old, new[None], (index, 0, position, 0))
        for old, new in zip(cache, pair, strict=True)
    )
    shares = shares_until(position, jnp.einsum("hgtd,hsd->hgts", query, keys[index]))
    return jnp.einsum("hgts,hsd->hgtd", shares, values[index]), [keys, values]


def attend_to_floats(cache, index, position, query, key, value):
    """Reads a layer's heads where they lie. XLA's own products would copy them."""
    first = index * len(key)
    keys = jax.lax.dynamic_update_slice(cache[0], key, (first, position, 0))
    values = jax.lax.dynamic_update_slice(cache[1], value.mT, (first, 0, position))
    heads = (first + jnp.arange(len(key)))[:, None]
    shares = shares_until(position, mx.gather_matmul(query, None, keys, None, heads))
    return mx.gather_matmul(shares, None, values, None, heads), [keys, values]


def step(config, weights, token, position, cache, *, cache_format):
    """The logits after one more token, and the cache with it."""
    rotate = rotary(config, position[None])
    attend = attend_to_floats if cache_format is None else attend_to_cache

    def one_layer(state, own):
        (x, cache), (layer_weights, index) = state, own
        attend_here = functools.partial(attend, cache, index, position)
        return layer(config, layer_weights, x, rotate, attend_here), None

    layers = weights["layers"], jnp.arange(config.num_hidden_layers)
    (x, cache), _ = jax.lax.scan(one_layer, (embed(weights, token), cache), layers)
    return logits(config, weights, x), cache


def mean_loss(config, weights, tokens, *, cache_format):
    x, _ = read(config, weights, tokens[:-1], len(tokens) - 1, cache_format)
    scores = jax.nn.log_softmax(logits(config, weights, x))
    return -jnp.mean(jnp.take_along_axis(scores, tokens[1:, None], axis=-1))


def likeliest(scores):
    """The `argmax` of one row, which XLA would not vectorise on a CPU."""
    runs = jnp.pad(scores[0], (0, -scores.size % 256), constant_values=-jnp.inf).reshape(256, -1)
    run = jnp.argmax(runs.max(axis=1))
    return (run * runs.shape[1] + jnp.argmax(runs[run])).astype(jnp.int32)[None]


class Model:
    """A token is one compiled program, in which one layer's code serves all the layers."""

    def __init__(self, config, weights, a_format=None, implementation=None, cache_format=None):
        layers = [Layer.pick(weights, n).joined() for n in range(config.num_hidden_layers)]
        self.config = config
        self.weights = {name: weights[name] for name in (EMBEDDING, GAIN)}
        self.weights["layers"] = jax.tree.map(lambda *leaves: jnp.stack(leaves), *layers)

        def serve(function):
            function = functools.partial(function, config, cache_format=cache_format)
            options = {"a_format": a_format, "implementation": implementation}
            return mx.quantized(function, dtype=jnp.float32, **options)

        def greedy(function):
            def choose(*arguments):
                scores, cache = serve(function)(*arguments)
                return likeliest(scores), cache

            return choose

        self.start = jax.jit(greedy(start), static_argnums=2)
        self.step = jax.jit(greedy(step), donate_argnums=3)
        self._scores = jax.jit(serve(start), static_argnums=2), jax.jit(serve(step))
        self._mean_loss = jax.jit(serve(mean_loss))

    def generate(self, prompt, count):
        """Yields the likeliest next token, `count` times."""
        token, cache = self.start(self.weights, prompt, len(prompt) + count)
        yield token.item()
        for position in range(len(prompt), len(prompt) + count - 1):
            # A step is queued before the last one's token is awaited, so the two overlap.
            last, (token, cache) = token, self.step(self.weights, token, np.int32(position), cache)
            if position > len(prompt):
                yield last.item()
        if count > 1:
            yield token.item()

    def cache_bytes(self, length):
        _, cache = self.start.eval_shape(self.weights, np.int32([0]), length)
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(cache))

    def logits(self, prompt, reply):
        """Those after the prompt, and after each token of the reply."""
        start, step = self._scores
        scores, cache = start(self.weights, prompt, len(prompt) + len(reply))
        rows = [scores]
        for position, token in enumerate(reply, len(prompt)):
            scores, cache = step(self.weights, np.int32([token]), np.int32(position), cache)
            rows.append(scores)
        return np.concatenate(rows)

    def perplexity(self, tokens):
        return math.exp(self._mean_loss(self.weights, tokens))
