"""Times compilation. Needs no GPU.

kernels: the making of AMD kernels, with an empty cache and then from the disk.
layers: `jit` of the gradients of 20 small layers, in `mxfp4` and as plain products.
"""

import argparse
import itertools
import os
import tempfile
import time
from collections.abc import Callable

import jax
import numpy as np

import jax_mxmma as mx
from jax_mxmma._core.formats import BF16, FORMATS
from jax_mxmma._core.products import Matmul
from jax_mxmma._rocm.hardware.chips import CHIPS
from jax_mxmma._rocm.kernels.staged.candidates import make_plan
from jax_mxmma._rocm.kernels.staged.kernel import generate
from jax_mxmma._rocm.toolchain.compiler import compile_kernel

PAIRS = [
    ("mxfp4", "mxfp4"),
    ("mxfp8_e4m3", "mxfp6_e2m3"),
    ("nvfp4", "nvfp4"),
    ("bfloat16", "mxfp4"),
    ("float32", "mxfp6_e3m2"),
]
SHAPES = [(1, 8192, 8192), (8192, 8192, 8192), (5000, 3001, 2880)]
PROBLEMS = [
    *(Matmul(FORMATS[a], FORMATS[b], BF16, *shape) for a, b in PAIRS for shape in SHAPES),
    *(Matmul(*[FORMATS["bfloat16"]] * 2, BF16, *shape, sparse=True) for shape in SHAPES),
]
LAYERS, TOKENS, WIDTH, ROUNDS = 20, 64, 128, 5

Dot = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


def seconds(problem: Matmul, chip: str) -> float:
    generate.cache_clear()
    start = time.perf_counter()
    compile_kernel(generate(make_plan(problem, chip)))
    return time.perf_counter() - start


def kernels() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["JAX_MXMMA_CACHE_DIR"] = folder
        first = seconds(Matmul(FORMATS["mxfp4"], FORMATS["mxfp4"], BF16, *[4096] * 3), "gfx950")
        print(f"The first kernel, which also starts the compiler: {first:.2f} s\n")
        print(f"| slowest of {len(PROBLEMS)} | new, s | cached, ms |\n|---|--:|--:|")
        for chip in CHIPS:
            new, cached = (max(seconds(problem, chip) for problem in PROBLEMS) for _ in range(2))
            print(f"| {chip} | {new:.2f} | {1e3 * cached:.1f} |", flush=True)


def stage_seconds(dot: Dot, widths: list[int]) -> np.ndarray:
    """Of tracing, lowering and compiling, with none of JAX's caches filled."""

    def loss(weights: list[jax.Array], x: jax.Array, keys: list[jax.Array]) -> jax.Array:
        for w, key in zip(weights, keys, strict=True):
            x = jax.nn.relu(dot(x, w, key))
        return x.sum()

    weights = [np.ones(shape, np.float32) for shape in itertools.pairwise(widths)]
    x, keys = np.ones((TOKENS, widths[0]), np.float32), [jax.random.key(0)] * LAYERS
    jax.clear_caches()
    times = [time.perf_counter()]
    traced = jax.jit(jax.grad(loss)).trace(weights, x, keys)
    times.append(time.perf_counter())
    lowered = traced.lower()
    times.append(time.perf_counter())
    lowered.compile()
    return np.diff([*times, time.perf_counter()])


def layers() -> None:
    numbers = (((1,), (0,)), ((), ()))
    dots: dict[str, Dot] = {
        "x @ w": lambda x, w, key: x @ w,
        "mxfp4": lambda x, w, key: mx.dot_general(x, w, numbers, recipe="mxfp4", key=key),
    }
    # JAX traces and lowers a repeated call once, which layers of different shapes rule out.
    models = {
        "alike": [WIDTH] * (LAYERS + 1),
        "all different": [WIDTH + 32 * i for i in range(LAYERS + 1)],
    }
    print(f"{LAYERS} layers with gradients, in seconds, best of {ROUNDS}\n")
    print("| layers | product | trace | lower | compile | all | times plain |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for model, widths in models.items():
        turns = [[stage_seconds(dot, widths) for dot in dots.values()] for _ in range(ROUNDS)]
        best = np.min(turns, 0)
        for name, stages in zip(dots, best, strict=True):
            cells = " | ".join(f"{x:.3f}" for x in (*stages, stages.sum()))
            print(f"| {model} | {name} | {cells} | {stages.sum() / best[0].sum():.1f} |")


def main() -> None:
    parts = {"kernels": kernels, "layers": layers}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", nargs="?", choices=parts, help="by default, both")
    part = parser.parse_args().part
    for name in [part] if part else parts:
        parts[name]()
        print()


if __name__ == "__main__":
    main()
