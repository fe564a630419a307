"""Compiles AMD kernels that the chooser selects, and lists any with a fault.

A fault is a spill, a bank conflict, or a stall: a wait for a load that no matrix instruction has
overlapped. It also says how the chooser's estimates compare with those from the compiled loops.

Run this after a change to the generator or to the toolchain. It needs no GPU. A kernel takes a
second or two, so it takes a share of each kind: the largest shape for each pair of types, the other
shapes, and the cases of sweep.py.
"""

import argparse
import itertools
import random
import statistics
import sys
import time

import sweep

from jax_mxmma._core.formats import F32, FORMATS, I32, INTEGER_FORMATS, SCALED_FORMATS
from jax_mxmma._core.products import Matmul
from jax_mxmma._gpu import tuned
from jax_mxmma._rocm.analysis import counting
from jax_mxmma._rocm.hardware.chips import CHIPS
from jax_mxmma._rocm.kernels import selecting
from jax_mxmma._rocm.toolchain import assembly
from jax_mxmma._rocm.toolchain.compiler import compile_kernel

# Batched, and ragged in every dimension, which takes the most registers. Largest first.
EDGES = (4351, 2047, 1023, 511, 255, 127, 63, 31, 15, 3)
SHAPES = [(m, n, k) for k in (8224, 2880, 352) for m in EDGES for n in (65535, *EDGES[:4], 63)]
BATCHES = {"a_batch": (3,), "b_batch": (1,)}


def types():
    # The other FP8 formats reach a kernel as fp8_1x128 or as plain E4M3.
    formats = [x for x in FORMATS.values() if x == x.in_products and x.name not in INTEGER_FORMATS]
    for a, b in itertools.product(formats, repeat=2):
        if a.is_plain_integer == b.is_plain_integer:
            for sparse in (False,) if a.scale or b.scale else (False, True):
                yield a, b, I32 if a.is_plain_integer else F32, sparse
    weights = [(FORMATS["bfloat16"], b) for b in INTEGER_FORMATS.values()]
    for a, b in [*weights, *((FORMATS["int8_row"], b) for b in SCALED_FORMATS.values())]:
        yield a, b.in_products, F32, False


def edge_case(types, shape):
    *formats, sparse = types
    return Matmul(*formats, *shape, **BATCHES, sparse=sparse)


def layer_case(pair, tokens, layer):
    return sweep.make_problem(pair, tokens, *layer)


def sample(items, share, rng):
    return rng.sample(items := list(items), round(share * len(items)))


def examine(problem, chip):
    """The choice, its faults, the seconds to choose and compile it, and its estimates' ratio."""
    start = time.perf_counter()
    choice = selecting.by_default(problem, chip)
    used = assembly.resources(compile_kernel(choice.kernel()).assembly)
    seconds, counted = time.perf_counter() - start, counting.count(choice)
    faults = {
        "spills": used.spills or used.scratch_bytes,
        "bank conflicts": counted.bank_conflicts,
        "stalls": counted.is_loop and assembly.least_overlap(counted.body) == 0,
    }
    ratio = choice.microseconds / counted.microseconds
    return choice, [name for name, is_found in faults.items() if is_found], seconds, ratio


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chips", nargs="+", choices=list(CHIPS), default=list(CHIPS))
    parser.add_argument("--share", type=float, default=0.01, help="of the others; %(default)s")
    parser.add_argument("--largest", type=float, default=1, help="the share of those; %(default)s")
    parser.add_argument("--layers", type=float, default=0.1, help="of the sweep; %(default)s")
    parser.add_argument("--seed", default="0")
    arguments = parser.parse_args()
    if not all(0 <= x <= 1 for x in (arguments.share, arguments.largest, arguments.layers)):
        parser.error("expected --share, --largest and --layers from 0 to 1")
    faulty = 0
    for chip in arguments.chips:
        rng, results = random.Random(f"{arguments.seed} {chip}"), []
        largest = sample(itertools.product(types(), SHAPES[:1]), arguments.largest, rng)
        others = sample(itertools.product(types(), SHAPES[1:]), arguments.share, rng)
        swept = itertools.product(sweep.PAIRS, sweep.TOKENS, sweep.LAYERS.values())
        layers = [layer_case(*case) for case in sample(swept, arguments.layers, rng)]
        for problem in [edge_case(*case) for case in largest + others] + layers:
            choice, faults, *figures = examine(problem, chip)
            results.append(figures)
            if faults:
                faulty += 1
                print(f"{tuned.key(problem)}: {', '.join(faults)}")
                print(f"  {choice.config}", flush=True)
        if results:
            seconds, ratios = zip(*results, strict=True)
            print(
                f"{chip}: {len(largest)} largest, {len(others)} others and {len(layers)} layers; "
                f"the slowest took {max(seconds):.1f} s; the chooser's estimates are "
                f"{min(ratios):.2f} to "
                f"{max(ratios):.2f} of the counted ones (median {statistics.median(ratios):.2f}); "
                f"{faulty} with faults so far",
                flush=True,
            )
    return faulty > 0


if __name__ == "__main__":
    sys.exit(main())
