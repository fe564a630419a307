"""A decoder of Llama 3 8B's shape for gpu.py, with random weights and plain attention."""

import functools
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_mxmma as mx

BF16, F32 = jnp.bfloat16, jnp.float32


class Sizes(NamedTuple):
    layers: int = 32
    width: int = 4096
    hidden: int = 14336
    head: int = 128
    kv_heads: int = 8
    vocabulary: int = 128256
    positions: int = 1024
    prompt: int = 2048


def rms_norm(x: jax.Array, gain: jax.Array) -> jax.Array:
    wide = x.astype(F32)
    return (wide * lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + 1e-5)).astype(BF16) * gain


def rotate(x: jax.Array, positions: jax.Array) -> jax.Array:
    half = x.shape[-1] // 2
    angles = positions[:, None, None] * 5e5 ** (-jnp.arange(half) / half)
    cos, sin, (low, high) = jnp.cos(angles), jnp.sin(angles), jnp.split(x.astype(F32), 2, -1)
    return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], -1).astype(BF16)


def decoder(s: Sizes, params: Any, tokens: jax.Array, cache: Any, start: jax.Array) -> Any:
    """The last token's logits, and the cache. With no cache, a prompt gives its keys and values."""
    (batch, length), positions = tokens.shape, start + jnp.arange(tokens.shape[1])

    def layer(carry: Any, numbered: Any) -> Any:
        (x, cache), (i, p) = carry, numbered
        heads = (rms_norm(x, p["gain1"]) @ p["qkv"].T).reshape(batch, length, -1, s.head)
        q, k, v = jnp.split(heads, [s.width // s.head, s.width // s.head + s.kv_heads], 2)
        q = rotate(q, positions).reshape(batch, length, s.kv_heads, -1, s.head)
        k, v = new = [y.swapaxes(1, 2) for y in (rotate(k, positions), v)]
        if cache is not None:
            pairs, at = zip(cache, new, strict=True), (i, 0, 0, start, 0)
            cache = [lax.dynamic_update_slice(old, y[None], at) for old, y in pairs]
            (k, v), new = (each[i] for each in cache), None
        scores = jnp.einsum("bthgd,bhsd->bhgts", q, k, preferred_element_type=F32) / s.head**0.5
        scores = jnp.where(jnp.arange(k.shape[2]) <= positions[:, None], scores, -jnp.inf)
        mixed = jnp.einsum("bhgts,bhsd->bthgd", jax.nn.softmax(scores).astype(BF16), v)
        x += mixed.reshape(x.shape) @ p["out"].T
        gate, up = jnp.split(rms_norm(x, p["gain2"]) @ p["gate_up"].T, 2, -1)
        return (x + (jax.nn.silu(gate) * up) @ p["down"].T, cache), new

    carry = params["embedding"][tokens], cache
    if isinstance(params["layers"], list):
        new = []
        for numbered in enumerate(params["layers"]):
            carry, each = layer(carry, numbered)
            new.append(each)
    else:
        carry, new = lax.scan(layer, carry, (jnp.arange(s.layers), params["layers"]))
    x, cache = carry
    return rms_norm(x[:, -1], params["gain"]) @ params["head"].T, new if cache is None else cache


def make_weights(s: Sizes) -> tuple[Any, Any]:
    """Stacked in MXFP4, and the same values in bfloat16, which XLA reads quicker layer by layer."""
    shapes = {
        "qkv": (s.width + 2 * s.kv_heads * s.head, s.width),
        "out": (s.width, s.width),
        "gate_up": (2 * s.hidden, s.width),
        "down": (s.width, s.hidden),
    }
    keys, gain = (
        iter(jax.random.split(jax.random.key(0), 4 * s.layers + 2)),
        jnp.ones(s.width, BF16),
    )

    @functools.partial(jax.jit, static_argnums=1)
    def matrix(key: jax.Array, shape: tuple[int, int]) -> mx.MXArray:
        return mx.quantize(jax.random.normal(key, shape, BF16) * shape[1] ** -0.5, "mxfp4")

    layers = [
        {name: matrix(next(keys), shape) for name, shape in shapes.items()}
        | {"gain1": gain, "gain2": gain}
        for _ in range(s.layers)
    ]
    ends = {name: matrix(next(keys), (s.vocabulary, s.width)) for name in ("embedding", "head")}
    params = ends | {"gain": gain, "layers": layers}

    def is_packed(x: Any) -> bool:
        return isinstance(x, mx.MXArray)

    wide = jax.tree.map(
        lambda x: mx.dequantize(x, BF16) if is_packed(x) else x, params, is_leaf=is_packed
    )
    return params | {"layers": jax.tree.map(lambda *x: jnp.stack(x), *layers)}, wide


def compare(
    s: Sizes, weights: Any, batch: int, length: int, implementation: str, rounds: int
) -> Any:
    """The seconds that a step takes in MXFP4 and in bfloat16. A `length` of 1 has a full cache."""
    plain = functools.partial(decoder, s)
    functions = mx.quantized(plain, implementation=implementation), plain
    steps = [jax.jit(function, donate_argnums=2) for function in functions]
    tokens = jnp.asarray(
        np.random.default_rng(0).integers(0, s.vocabulary, (batch, length), np.int32)
    )
    start, count = jnp.int32(s.positions - 1 if length == 1 else 0), 20 if length == 1 else 3

    def run(step: Any, params: Any) -> tuple[float, np.ndarray]:
        shape = (s.layers, batch, s.kv_heads, s.positions, s.head)
        cache = [jax.random.normal(jax.random.key(i), shape, BF16) for i in range(2)]
        cache = jax.block_until_ready(cache) if length == 1 else None
        began = time.perf_counter()
        for _ in range(count):
            logits, kept = step(params, tokens, cache, start)
            cache = cache and kept
        logits.block_until_ready()
        return (time.perf_counter() - began) / count, np.asarray(logits, np.float32)

    pairs = [*zip(steps, weights, strict=True)]
    ours, theirs = (run(*pair)[1] for pair in pairs)
    if not np.linalg.norm(ours - theirs) <= 0.1 * np.linalg.norm(theirs):
        raise SystemExit(f"jax_mxmma's logits are WRONG at batch {batch} of {length} tokens")
    return np.median([[run(*pair)[0] for pair in pairs] for _ in range(rounds)], axis=0)
