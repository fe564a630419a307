"""The memory and time of `quantize_model` as a model grows deeper. For Linux.

Each run is a new process, in which a stack of MLPs with bfloat16 weights is calibrated.
"""

import argparse
import concurrent.futures
import multiprocessing
import re
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jax_mxmma as mx

WIDTH, HIDDEN, TOKENS, BATCHES = 256, 1024, 512, 2


def layer(x, weights):
    return x + jax.nn.gelu(x @ weights["up"]) @ weights["down"], None


def scanned(params, x):
    return jax.lax.scan(layer, x, params)[0]


def unrolled(params, x):
    for weights in params:
        x, _ = layer(x, weights)
    return x


def megabytes(field):
    status = Path("/proc/self/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+)", status)[1]) * 1024 / 1e6


def measure(model, layers, method):
    rng = np.random.default_rng(0)

    def weights(*stack):
        shapes = {"up": (*stack, WIDTH, HIDDEN), "down": (*stack, HIDDEN, WIDTH)}
        return {
            name: jnp.asarray((rng.standard_normal(shape, np.float32) / 64).astype(jnp.bfloat16))
            for name, shape in shapes.items()
        }

    params = weights(layers) if model is scanned else [weights() for _ in range(layers)]
    batches = rng.standard_normal((BATCHES, TOKENS, WIDTH), np.float32)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, start = megabytes("VmRSS"), time.process_time()
    _, report = mx.quantize_model(model, params, batches, "mxfp4", method=method, progress=False)
    seconds, grown = time.process_time() - start, megabytes("VmHWM") - before
    given = sum(row.bytes_before for row in report.values()) / 1e6
    result = sum(row.bytes_after for row in report.values()) / 1e6
    statistics = layers * (WIDTH**2 + HIDDEN**2) * 4 / 1e6
    return given, result, statistics, grown, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[10, 100])
    parser.add_argument("--method", choices=("nearest", "search", "gptq", "guided"), default="gptq")
    arguments = parser.parse_args()
    columns = ("model MB", "result MB", "moments MB", "peak grew MB", "CPU seconds")
    print(f"{'':10}{'layers':>8}", *(f"{x:>13}" for x in columns))
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for model in (scanned, unrolled):
            for layers in arguments.layers:
                row = pool.submit(measure, model, layers, arguments.method).result()
                print(f"{model.__name__:10}{layers:8}", *(f"{x:13.0f}" for x in row), flush=True)


if __name__ == "__main__":
    main()
