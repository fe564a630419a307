"""Fits the constants of the AMD estimate to published times, and gives the error that remains.

It reads the tuned tables in a checkout of ROCm/aiter, and needs no GPU. Those times are of other
kernels than ours, so the fit assumes that our best plan is as fast as theirs. It takes a sample of
each kind of table, fits half of that, and reports on the other half.
"""

import argparse
import collections
import csv
import dataclasses
import random
from pathlib import Path

import numpy as np
import sweep

from jax_mxmma._rocm.hardware.chips import CHIPS, Fit
from jax_mxmma._rocm.kernels import selecting

# The first of these words in a table's name tells its operands.
KINDS = {
    "a4w4": "mxfp4",
    "a8w8_blockscale": "fp8_1x128",
    "a8w8": "float8_e4m3fn",
    "bf16": "bfloat16",
}
# PyTorch's TFLOP/s on square bfloat16 matrices, on two RX 9070 XT. From reports 173 and 201 in
# zzc0721/torch-performance-test-data.
RADEON = {
    1024: (77.45, 75.03), 2048: (116.55, 113.0), 4096: (133.36, 125.21), 8192: (116.63, 91.17),
    10240: (128.46, 122.41),
}  # fmt: skip
PRIOR = 0.5  # How firmly a constant keeps its assumed value, as against one published time.


def published(folder):
    """The best time of each shape on a whole chip, by chip and format."""
    times = collections.defaultdict(dict)
    for path in sorted(folder.glob("aiter/configs/**/*_tuned_gemm*.csv")):
        kind = next((format for word, format in KINDS.items() if word in path.name), None)
        for row in csv.DictReader(path.read_text().splitlines()) if kind else ():
            chip, time = CHIPS.get(row["gfx"]), float(row["us"])
            shape = tuple(int(row[x]) for x in "MNK")
            is_like_ours = row.get("q_dtype_w") != "torch.int8" and shape[2] % 32 == 0
            if chip and chip.units == int(row["cu_num"]) and time > 0 and is_like_ours:
                table = times[chip.name, kind]
                table[shape] = min(time, table.get(shape, time))
    radeon = {(x, x, x): 2e-6 * x**3 / max(rates) for x, rates in RADEON.items()}
    return times | {("gfx1201", "bfloat16"): radeon} if times else {}


def sample(shapes, count):
    """Each power of two of M is about as likely, though some tables list thousands of large M."""
    rng, sizes = random.Random(0), collections.Counter(m.bit_length() for m, _, _ in shapes)
    return sorted(shapes, key=lambda x: rng.expovariate(1) * sizes[x[0].bit_length()])[:count]


def choose(chip, kind, shape):
    problem = sweep.make_problem(f"{kind},{kind}", *shape)
    return selecting.by_estimate(problem, chip)


def log_errors(cases, fit):
    """Of the estimates with those constants. The plans stay the same."""
    chip = dataclasses.replace(cases[0][0].chip, fit=fit)
    return np.log([dataclasses.replace(x, chip=chip).microseconds / time for x, time in cases])


def fitted(cases):
    """By Gauss-Newton steps on the constants' logarithms. Large errors weigh less."""

    def residuals(logs):
        return np.concatenate([log_errors(cases, Fit(*np.exp(logs) * assumed)), PRIOR * logs])

    assumed = dataclasses.astuple(Fit())
    logs, nudges = np.zeros(len(assumed)), 1e-3 * np.eye(len(assumed))
    for _ in range(5):
        errors = residuals(logs)
        slopes = np.transpose([(residuals(logs + x) - errors) / 1e-3 for x in nudges])
        weights = (1 + (errors / 0.3) ** 2) ** -0.25
        logs -= np.linalg.lstsq(slopes * weights[:, None], errors * weights)[0]
        logs[1:] = np.minimum(logs[1:], 0)  # No rate exceeds its peak.
    return Fit(*(round(float(x), 2) for x in np.exp(logs) * assumed))


def summary(errors):
    low, middle, high = np.exp(np.percentile(errors, [10, 50, 90]))
    return f"{middle:.2f} ({low:.2f} to {high:.2f})", f"{np.expm1(np.median(abs(errors))):.0%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("aiter", type=Path, help="a checkout of ROCm/aiter")
    parser.add_argument("--sample", type=sweep.positive, default=200, help="shapes of each kind")
    arguments = parser.parse_args()
    if not (times := published(arguments.aiter)):
        parser.error(f"{arguments.aiter} has no tuned tables in aiter/configs")
    samples = collections.defaultdict(dict)
    for (chip, kind), table in sorted(times.items()):
        shapes = sample(table, arguments.sample)
        samples[chip][kind] = [(choose(chip, kind, x), table[x]) for x in shapes]
    print("Estimated over published time: the median, its tenths, and the median error.")
    sweep.table("chip", "operands", "published", "held out", "at peaks", "error", "fitted", "error")
    fits = {}
    for chip, kinds in samples.items():
        fits[chip] = fitted([case for cases in kinds.values() for case in cases[::2]])
        for kind, cases in kinds.items():
            held = cases[1::2]
            cells = [x for fit in (Fit(), fits[chip]) for x in summary(log_errors(held, fit))]
            sweep.row(chip, kind, len(times[chip, kind]), len(held), *cells)
    print()
    for chip, fit in fits.items():
        print(f"{chip}: {fit}")


if __name__ == "__main__":
    main()
