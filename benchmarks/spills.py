"""Compiles the AMD kernels that the chooser can select, and lists any that spill or stall.

A stall is a wait for a load that no matrix instruction has overlapped.

Run this after a change to the generator or to the toolchain. It needs no GPU. A chip has thousands
of kernels, at about half a second each, so by default it takes the largest tile for every pair of
types, and a random share of the smaller ones.
"""

import argparse
import itertools
import random
import sys
import time

from jax_mxmma._core.formats import F32, FORMATS, I32
from jax_mxmma._core.products import Matmul
from jax_mxmma._rocm.analysis import assembly
from jax_mxmma._rocm.hardware.chips import CHIPS
from jax_mxmma._rocm.kernels.choosing import choose, make_plan
from jax_mxmma._rocm.kernels.gemm import generate
from jax_mxmma._rocm.toolchain.compiler import compile_kernel

# Batched, and ragged in every dimension, which takes the most registers. Largest first.
EDGES = (4351, 2047, 1023, 511, 255, 63, 31, 15)
SHAPES = [(m, n, k) for k in (8224, 1056, 352) for m in EDGES for n in (65535, *EDGES)]
BATCHES = {"a_batch": (3,), "b_batch": (1,)}


def types():
    # The other FP8 formats reach a kernel as fp8_1x128 or as plain E4M3.
    formats = [format for format in FORMATS.values() if format.block and format.block_rows == 1]
    for a, b in itertools.product(formats, repeat=2):
        if a.is_plain_integer == b.is_plain_integer:
            for sparse in (False,) if a.scale or b.scale else (False, True):
                yield {"a": a, "b": b, "out": I32 if a.is_plain_integer else F32, "sparse": sparse}


def one_problem_for_each_kernel(chip, fields):
    found = {}
    for m, n, k in SHAPES:
        problem = Matmul(m=m, n=n, k=k, **BATCHES, **fields)
        plan = make_plan(problem, chip)
        kind = plan.tile_m, plan.tile_n, plan.tile_k, plan.stages, plan.split_k > 1, k < 512
        found.setdefault(kind, problem)
    return list(found.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chips", nargs="+", choices=list(CHIPS), default=list(CHIPS))
    parser.add_argument("--share", type=float, default=0.05, help="from 0 to 1; %(default)s")
    arguments = parser.parse_args()
    faults = 0
    for chip in arguments.chips:
        groups = [one_problem_for_each_kernel(chip, fields) for fields in types()]
        smaller = [problem for group in groups for problem in group[1:]]
        sample = random.Random(0).sample(smaller, round(arguments.share * len(smaller)))
        seconds = []
        for problem in [group[0] for group in groups] + sample:
            start = time.perf_counter()
            text = compile_kernel(generate(problem, chip)).assembly
            seconds.append(time.perf_counter() - start)
            used, loop = assembly.resources(text), assembly.main_loop(text)
            stalls = bool(loop) and assembly.least_overlap(loop) == 0
            if used.spills or used.scratch_bytes or stalls:
                faults += 1
                print(f"{problem}\n  {choose(problem, chip)}\n  {used}, {stalls=}", flush=True)
        print(
            f"{chip}: {len(groups)} largest tiles and {len(sample)} of {len(smaller)} smaller; "
            f"the slowest took {max(seconds):.1f} s; {faults} faults so far",
            flush=True,
        )
    return faults > 0


if __name__ == "__main__":
    sys.exit(main())
