"""Times a training step of a two-layer MLP in each recipe, in turns with plain ones.

MXFP8 also runs through `jax.nn.scaled_dot_general` and qwix, an optional peer: `pip install qwix`.
"""

import argparse
import importlib.metadata
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jax_mxmma.nnx

RECIPES = ("mxfp8", "mxfp4", "nvfp4")
FLOAT32 = "float32, unquantised"


class Mlp(nnx.Module):
    def __init__(self, width: int, **linear: Any) -> None:
        rngs = nnx.Rngs(0)
        self.up = nnx.Linear(width, 4 * width, use_bias=False, rngs=rngs, **linear)
        self.down = nnx.Linear(4 * width, width, use_bias=False, rngs=rngs, **linear)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down(jax.nn.gelu(self.up(x)))


def jax_nn_dot(lhs: jax.Array, rhs: jax.Array, *_: Any, **__: Any) -> jax.Array:
    configs = [jax.nn.get_scaled_dot_general_config("mxfp8")] * 3
    numbers = (((2,), (1,)), ((0,), (0,)))
    return jax.nn.scaled_dot_general(lhs[None], rhs[None], numbers, configs=configs)[0]


def models(width: int, x: jax.Array) -> dict[str, nnx.Module]:
    found: dict[str, nnx.Module] = {FLOAT32: Mlp(width)}
    found["bfloat16, unquantised"] = Mlp(width, dtype=jnp.bfloat16)
    for recipe in RECIPES:
        found[f"jax_mxmma, {recipe}"] = jax_mxmma.nnx.convert(Mlp(width), recipe, rngs=nnx.Rngs(1))
    found["jax.nn.scaled_dot_general, mxfp8"] = Mlp(width, dot_general=jax_nn_dot)
    try:
        import qwix
    except ImportError:
        print("qwix is not installed, so it is left out")
        return found
    # Like ours: all three products in MXFP8, each quantised from the unrounded values.
    residuals = {f"{product}_residual_qtype": "mxfp8" for product in ("dlhs", "drhs")}
    rule = qwix.QtRule(
        weight_qtype="mxfp8",
        act_qtype="mxfp8",
        bwd_qtype="mxfp8",
        tile_size=32,
        bwd_weight_grad_tile_size=32,
        additional_qt_config={"use_original_residuals": True, "dlhs_tile_size": 32, **residuals},
    )
    name = f"qwix {importlib.metadata.version('qwix')}, mxfp8"
    return found | {name: qwix.quantize_model(Mlp(width), qwix.QtProvider([rule]), x)}


def training_step(model: nnx.Module, x: jax.Array, y: jax.Array) -> Callable[[], Any]:
    """A jitted SGD step that returns the new parameters and all gradients."""
    graph, parameters, rest = nnx.split(model, nnx.Param, ...)

    def loss(parameters: Any, x: jax.Array, y: jax.Array, rest: Any) -> jax.Array:
        return jnp.mean((nnx.merge(graph, parameters, rest, copy=True)(x) - y) ** 2)

    @jax.jit
    def step(parameters: Any, x: jax.Array, y: jax.Array, rest: Any) -> Any:
        gradients = jax.grad(loss, (0, 1))(parameters, x, y, rest)
        return jax.tree.map(lambda p, g: p - 0.01 * g, parameters, gradients[0]), gradients

    return lambda: jax.block_until_ready(step(parameters, x, y, rest))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    width, tokens = arguments.width, arguments.tokens
    x, y = jax.random.normal(jax.random.key(0), (2, tokens, width))
    steps = {name: training_step(model, x, y) for name, model in models(width, x).items()}
    square = jnp.ones((2048, 2048))
    steps["limit"] = lambda: (square @ square).block_until_ready()

    best, results = dict.fromkeys(steps, np.inf), {}
    for _ in range(arguments.rounds + 1):
        for name, step in steps.items():
            start = time.perf_counter()
            results[name] = step()
            best[name] = min(best[name], time.perf_counter() - start)

    rate = 2 * 2048**3 / best.pop("limit")
    floor = 6 * 2 * tokens * width * 4 * width / rate
    print(f"JAX {jax.__version__}, width {width}, {tokens} tokens, best of {arguments.rounds}")
    print(f"XLA's float32 product reaches {rate / 1e9:.0f} GFLOP/s: {floor * 1e3:.0f} ms for six\n")
    print("| step | ms | speed over float32 | worst gradient error in norm |\n|---|---|---|---|")
    exact = jax.tree.leaves(results[FLOAT32][1])
    for name, seconds in best.items():
        pairs = zip(jax.tree.leaves(results[name][1]), exact, strict=True)
        error = np.max([np.linalg.norm(np.float32(a) - b) / np.linalg.norm(b) for a, b in pairs])
        print(f"| {name} | {seconds * 1e3:.1f} | {best[FLOAT32] / seconds:.2f} | {error:.1%} |")


if __name__ == "__main__":
    main()
