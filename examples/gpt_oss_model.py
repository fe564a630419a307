"""gpt-oss, on the tensors that `mx.load` returns for its Hugging Face folder.

Weights stay as stored: the experts in MXFP4, the rest in bfloat16. Activations are float32, unless
`Config.a_format` rounds those that meet quantised weights.
"""

import dataclasses
import functools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jax_mxmma as mx

# A prompt is read in pieces of this many tokens, which bounds activations and the windows' caches.
PIECE = 512
# Attention scores are held for this many tokens at a time.
QUERIES = 32


@dataclasses.dataclass(frozen=True)
class Yarn:
    """The rotary embedding's settings, under config.json's names."""

    rope_theta: float
    factor: float
    original_max_position_embeddings: int
    beta_fast: float
    beta_slow: float
    truncate: bool

    def frequencies(self, head_dim):
        """Pairs that turned often in the original context keep their rate; the rest slow down."""
        pairs = np.arange(head_dim // 2)
        rates = self.rope_theta ** (-pairs / len(pairs))
        # Which pairs made `beta_fast` and `beta_slow` turns.
        turns = self.original_max_position_embeddings / (2 * np.pi)
        fast, slow = len(pairs) * np.emath.logn(
            self.rope_theta, [turns / self.beta_fast, turns / self.beta_slow]
        )
        ends = (np.floor(fast), np.ceil(slow)) if self.truncate else (fast, slow)
        return np.float32(rates * np.interp(pairs, ends, (1, 1 / self.factor)))

    def rotate(self, x, positions):
        """Turns `[tokens, heads, head_dim]`, and lengthens it to keep attention as sharp."""
        angles = jnp.outer(positions.astype(jnp.float32), self.frequencies(x.shape[-1]))[:, None]
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        first, second = jnp.split(x, 2, axis=-1)
        turned = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
        return turned * np.float32(1 + 0.1 * np.log(self.factor))


@dataclasses.dataclass(frozen=True)
class Config:
    """The fields of config.json that we use, under the names that they have there."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    head_dim: int
    num_attention_heads: int
    num_key_value_heads: int
    num_local_experts: int
    num_experts_per_tok: int
    layer_types: tuple[str, ...]
    sliding_window: int
    max_position_embeddings: int
    rms_norm_eps: float
    swiglu_limit: float
    rope_scaling: Yarn
    a_format: str | None = None  # Ours, and not config.json's.

    @classmethod
    def read(cls, folder: Path):
        def pick(kind, values):
            return kind(**{field.name: values[field.name] for field in dataclasses.fields(kind)})

        values = json.loads((folder / "config.json").read_bytes())
        if values.get("model_type") != "gpt_oss":
            raise ValueError(f"model_type is {values.get('model_type')!r}; expected 'gpt_oss'")
        # Transformers 5 saves the same settings under another name.
        yarn = pick(Yarn, values | (values.get("rope_parameters") or values["rope_scaling"]))
        return pick(
            cls,
            values
            | {"a_format": None, "rope_scaling": yarn, "layer_types": (*values["layer_types"],)},
        )

    @property
    def windows(self):
        """How many tokens each layer looks at, the current one included."""
        return [
            self.sliding_window if kind == "sliding_attention" else self.max_position_embeddings
            for kind in self.layer_types
        ]


def linear(config, weights, name, x):
    # `x @ weight.T` would first copy the weight to float32.
    weight, bias = weights[f"{name}.weight"], weights.get(f"{name}.bias")
    a_format = config.a_format if isinstance(weight, mx.MXArray) else None
    return mx.scaled_matmul(x, None, weight, None, bias=bias, a_format=a_format)


def normalize(config, x, gain):
    mean_square = jnp.mean(x * x, axis=-1, keepdims=True)
    return x * jax.lax.rsqrt(mean_square + config.rms_norm_eps) * gain.astype(jnp.float32)[None]


def attend(config, window, weights, x, cache, start):
    """Attention of the tokens at `start` and after, over themselves and those in the cache."""
    positions = start + jnp.arange(len(x))
    query, key, value = (
        linear(config, weights, f"self_attn.{name}_proj", x).reshape(len(x), -1, config.head_dim)
        for name in "qkv"
    )
    query, key = (config.rope_scaling.rotate(heads, positions) for heads in (query, key))

    # The cache is a ring. `held` is the position in each slot, and negative in an empty one.
    slots = cache[0].shape[1]
    keys, values = (
        old.at[:, positions % slots].set(new.swapaxes(0, 1))
        for old, new in zip(cache, (key, value), strict=True)
    )
    held = positions[-1] - (positions[-1] - jnp.arange(slots)) % slots
    # Several query heads share each head of keys and values.
    query = query.reshape(len(x), len(keys), -1, config.head_dim) * config.head_dim**-0.5
    sinks = weights["self_attn.sinks"].astype(jnp.float32).reshape(len(keys), -1, 1)

    def attend_one(token):
        query, position = token
        is_seen = (held >= 0) & (held <= position) & (held > position - window)
        scores = jnp.einsum("hgd,hsd->hgs", query, keys, precision="highest")
        scores = jnp.where(is_seen[None, None], scores, -jnp.inf)
        # A sink takes its share of the attention, and has no value to give.
        shares = jax.nn.softmax(jnp.concatenate([scores, sinks], axis=-1))[..., :-1]
        return jnp.einsum("hgs,hsd->hgd", shares, values, precision="highest").ravel()

    mixed = jax.lax.map(attend_one, (query, positions), batch_size=QUERIES)
    return linear(config, weights, "self_attn.o_proj", mixed), (keys, values)


def feed_forward(config, weights, x, multiply, routing):
    """The experts' two products, where `multiply` reads from `routing` which expert takes a row."""

    def product(name, x):
        stack, bias = weights[f"mlp.experts.{name}"], weights[f"mlp.experts.{name}_bias"]
        return multiply(x, None, stack, None, routing, bias=bias, a_format=config.a_format)

    both, limit = product("gate_up_proj", x), config.swiglu_limit
    gate, up = jnp.minimum(both[..., ::2], limit), jnp.clip(both[..., 1::2], -limit, limit)
    return product("down_proj", gate * jax.nn.sigmoid(1.702 * gate) * (up + 1))


def mix_experts(config, weights, x):
    scores, chosen = jax.lax.top_k(
        linear(config, weights, "mlp.router", x), config.num_experts_per_tok
    )
    if len(x) == 1:
        y = feed_forward(config, weights, x[:, None, None], mx.gather_matmul, chosen)
    else:
        # Sorted by expert, so that each expert is read once for all its rows.
        order = jnp.argsort(chosen.ravel())
        sizes = jnp.bincount(chosen.ravel(), length=config.num_local_experts)
        rows = x[order // config.num_experts_per_tok]
        y = feed_forward(config, weights, rows, mx.grouped_matmul, sizes)[jnp.argsort(order)]
    return jnp.sum(jax.nn.softmax(scores)[..., None] * y.reshape(*chosen.shape, -1), axis=1)


# One compiled program serves every `start`, and every layer whose cache is as long.
@functools.partial(jax.jit, static_argnames="config", donate_argnames="cache")
def layer(config, window, weights, x, cache, start):
    y = normalize(config, x, weights["input_layernorm.weight"])
    y, cache = attend(config, window, weights, y, cache, start)
    x = x + y
    y = normalize(config, x, weights["post_attention_layernorm.weight"])
    return x + mix_experts(config, weights, y), cache


@jax.jit
@mx.quantized
def embed(table, tokens):
    return table[tokens].astype(jnp.float32)


@functools.partial(jax.jit, static_argnames="config")
def logits(config, weights, x):
    return linear(config, weights, "lm_head", normalize(config, x, weights["model.norm.weight"]))


@functools.partial(jax.jit, static_argnames=("config", "temperature"))
def sample(config, weights, x, temperature, key):
    """A token to follow the last of `x`. Adding Gumbel noise samples, and takes a millisecond."""
    scores = logits(config, weights, x[-1:])
    key, subkey = jax.random.split(key)
    if temperature:
        scores += temperature * jax.random.gumbel(subkey, scores.shape)
    return jnp.argmax(scores, axis=-1).astype(jnp.int32), key


class Model:
    def __init__(self, config, weights):
        """Empties `weights` as it goes, so that no more than one tensor is ever held twice."""

        def take(prefix):
            names = [name for name in weights if name.startswith(prefix)]
            return {name.removeprefix(prefix): weights.pop(name) for name in names}

        self.config = config
        self.layers = [take(f"model.layers.{n}.") for n in range(len(config.layer_types))]
        self.table = weights.pop("model.embed_tokens.weight")
        self.head = take("")

    def empty_cache(self, length):
        """Room for `length` tokens, or for a piece and the window of its first token."""
        heads, head_dim = self.config.num_key_value_heads, self.config.head_dim
        shapes = [(heads, min(length, size + PIECE - 1), head_dim) for size in self.config.windows]
        return [(jnp.zeros(shape), jnp.zeros(shape)) for shape in shapes]

    def hidden(self, tokens, cache, start):
        """The last layer's output for at most `PIECE` tokens, which are added to `cache`."""
        x, start = embed(self.table, tokens), jax.device_put(start)
        for n, window in enumerate(self.config.windows):
            x, cache[n] = layer(self.config, window, self.layers[n], x, cache[n], start)
        return x

    def generate(self, prompt, count, temperature=0.0, seed=0):
        """Yields `count` tokens that follow `prompt`."""
        cache, key = self.empty_cache(len(prompt) + count), jax.random.key(seed)
        for start in range(0, len(prompt), PIECE):
            x = self.hidden(prompt[start : start + PIECE], cache, start)
        for start in range(len(prompt), len(prompt) + count):
            token, key = sample(self.config, self.head, x, temperature, key)
            yield token.item()
            x = self.hidden(token, cache, start)
