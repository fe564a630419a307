"""Times CPU products whose operands hold infinity or NaN, as when training diverges."""

import time

import jax
import numpy as np

import jax_mxmma as mx

M, N, K = 256, 1024, 1024
PAIRS = [(None, "mxfp4"), (None, "mxfp8"), ("mxfp8", "mxfp8"), ("mxfp4", "mxfp4")]


def main() -> None:
    rng = np.random.default_rng(0)
    x, w = (rng.normal(size=(rows, K)).astype(np.float32) for rows in (M, N))
    once = np.arange(K) == rng.integers(K, size=(M, 1))
    inputs = {
        "finite": x,
        "one infinity a row": np.where(once, np.inf, x),
        "one NaN a row": np.where(once, np.nan, x),
        "all infinite": x * np.inf,
    }
    product = jax.jit(lambda a, b: mx.scaled_matmul(a, None, b, None))
    print(f"| a x b | finite, ms | {' | '.join([*inputs][1:])} |", "|---" * 5 + "|", sep="\n")
    for a_format, b_format in PAIRS:
        b = mx.quantize(w, b_format)
        operands = [
            mx.quantize(a, a_format) if a_format else jax.device_put(a) for a in inputs.values()
        ]
        seconds = np.zeros((50, len(operands)))
        for turn, i in np.ndindex(seconds.shape):
            start = time.perf_counter()
            product(operands[i], b).block_until_ready()
            seconds[turn, i] = time.perf_counter() - start
        finite, *others = seconds.min(0)
        ratios = " | ".join(f"{each / finite:.1f}x" for each in others)
        print(f"| {a_format or 'float32'} x {b_format} | {finite * 1e3:.2f} | {ratios} |")


if __name__ == "__main__":
    main()
