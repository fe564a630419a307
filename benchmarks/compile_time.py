"""Times the making of AMD kernels, with an empty cache and then from the disk. Needs no GPU."""

import os
import tempfile
import time

from jax_mxmma._core.formats import BF16, FORMATS
from jax_mxmma._core.products import Matmul
from jax_mxmma._rocm.hardware.chips import CHIPS
from jax_mxmma._rocm.kernels.gemm import generate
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


def seconds(problem: Matmul, chip: str) -> float:
    generate.cache_clear()
    start = time.perf_counter()
    compile_kernel(generate(problem, chip))
    return time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["JAX_MXMMA_CACHE_DIR"] = folder
        first = seconds(Matmul(FORMATS["mxfp4"], FORMATS["mxfp4"], BF16, *[4096] * 3), "gfx950")
        print(f"The first kernel, which also starts the compiler: {first:.2f} s\n")
        print(f"| slowest of {len(PROBLEMS)} | new, s | cached, ms |\n|---|--:|--:|")
        for chip in CHIPS:
            new, cached = (max(seconds(problem, chip) for problem in PROBLEMS) for _ in range(2))
            print(f"| {chip} | {new:.2f} | {1e3 * cached:.1f} |", flush=True)


if __name__ == "__main__":
    main()
