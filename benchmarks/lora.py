"""Times a step of examples/lora.py on packed bases, in turns with the same step on a float32 one.

The weights are random, in SmolLM2-135M's shapes. Every matrix is packed, the tied embedding too.
"""

import argparse
import functools
import sys
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_mxmma as mx

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import llama
import lora

WIDTH, HIDDEN, HEADS, SHARED_HEADS, VOCABULARY = 576, 1536, 9, 3, 49152
SHARED_WIDTH = WIDTH // HEADS * SHARED_HEADS
PROJECTIONS = {
    "self_attn.q_proj": (WIDTH, WIDTH),
    "self_attn.k_proj": (SHARED_WIDTH, WIDTH),
    "self_attn.v_proj": (SHARED_WIDTH, WIDTH),
    "self_attn.o_proj": (WIDTH, WIDTH),
    "mlp.gate_proj": (HIDDEN, WIDTH),
    "mlp.up_proj": (HIDDEN, WIDTH),
    "mlp.down_proj": (WIDTH, HIDDEN),
}
RANK, LONGEST = 8, 128
OPTIMISER = optax.adam(1e-3)


def random_base(layers: int, format: str | None) -> dict[str, Any]:
    """Every layer has the same values, in memory of its own."""
    rng = np.random.default_rng(0)

    def matrix(n: int, k: int) -> Any:
        w = jnp.asarray(rng.standard_normal((n, k), np.float32) / k**0.5)
        return mx.quantize(w, format) if format else w

    layer = {name: matrix(*shape) for name, shape in PROJECTIONS.items()}
    layer |= dict.fromkeys(("input_layernorm", "post_attention_layernorm"), jnp.ones(WIDTH))
    base = {llama.EMBEDDING: matrix(VOCABULARY, WIDTH), llama.GAIN: jnp.ones(WIDTH)}
    for index in range(layers):
        for name, w in layer.items():
            base[f"model.layers.{index}.{name}.weight"] = jax.tree.map(jnp.copy, w)
    return base


def compiled_step(layers: int, format: str | None, count: int) -> functools.partial[Any]:
    """A step on `count` tokens: the loss, the adapters' gradients, and Adam's update."""
    config = llama.Config(WIDTH, layers, HEADS, SHARED_HEADS, 8192, 1e-5, 1e5, 2)
    loss = functools.partial(lora.mean_loss, config)
    loss = mx.quantized(loss) if format else loss

    def step(adapters: Any, moments: Any, base: Any, batch: jax.Array) -> Any:
        value, gradients = jax.value_and_grad(loss)(adapters, base, batch)
        updates, moments = OPTIMISER.update(gradients, moments)
        return optax.apply_updates(adapters, updates), moments, value

    base, length = random_base(layers, format), min(count, LONGEST)
    shapes = {name: w.shape for name, w in base.items() if "_proj" in name}
    adapters = jax.device_put(lora.new_adapters(shapes, RANK))
    batch = np.random.default_rng(0).integers(VOCABULARY, size=(count // length, length + 1))
    arguments = adapters, OPTIMISER.init(adapters), base, jnp.asarray(batch)
    return functools.partial(jax.jit(step).lower(*arguments).compile(), *arguments)


def race(steps: list[functools.partial[Any]], seconds: float) -> np.ndarray:
    """Each round's times. There are at least three, after one that warms up."""
    rounds: list[np.ndarray] = []
    while len(rounds) < 4 or np.sum(rounds[1:]) < seconds:
        rounds.append(np.zeros(len(steps)))
        for i in np.roll(range(len(steps)), len(rounds)):
            start = time.perf_counter()
            jax.block_until_ready(steps[i]())
            rounds[-1][i] = time.perf_counter() - start
    return np.array(rounds[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", default=["mxfp4", "nvfp4", "int4_1x32"])
    parser.add_argument("--tokens", type=int, nargs="+", default=[16, 512], help="in a step")
    parser.add_argument("--layers", type=int, default=30)
    parser.add_argument("--seconds", type=float, default=8, help="for each number of tokens")
    options = parser.parse_args()
    if any(count < 1 or count % min(count, LONGEST) for count in options.tokens):
        parser.error(f"--tokens is {options.tokens}; expected 1 to {LONGEST}, or multiples of that")
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}; {options.layers} layers\n")
    print("| tokens | base | ms | times float32's speed | range | base, MB | temporaries, MB |")
    print("|--:|---|--:|--:|--:|--:|--:|")
    formats = [None, *options.formats]
    for count in options.tokens:
        steps = [compiled_step(options.layers, format, count) for format in formats]
        rounds = race(steps, options.seconds)
        for format, step, times in zip(formats, steps, rounds.T, strict=True):
            ratios = rounds[:, 0] / times
            base_bytes = sum(w.nbytes for w in step.args[2].values())
            print(
                f"| {count} | {format or 'float32'} | {np.median(times) * 1e3:.0f} "
                f"| {np.median(ratios):.2f} | {ratios.min():.2f} to {ratios.max():.2f} "
                f"| {base_bytes / 1e6:.0f} "
                f"| {step.func.memory_analysis().temp_size_in_bytes / 1e6:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
