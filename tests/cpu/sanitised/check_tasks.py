"""How products are divided among 64 threads. test_sanitised.py runs this on its own build."""

import ctypes
import math

import numpy as np
import pytest
from use_sanitised_build import library

from jax_mxmma._backends import cpu

THREADS = 64


def shares_of_work(parts, m, n, k):
    """For each instruction set, with `mxint8` and with float32 activations."""
    for kernels in range(len(cpu.instruction_sets())):
        for is_float in (False, True):
            shares = np.zeros(1 << 12)
            arguments = map(ctypes.c_int64, (kernels, is_float, parts, m, n, k, THREADS))
            yield shares[: library.ShareOut(*arguments, np.ctypeslib.as_ctypes(shares))]


@pytest.mark.parametrize(
    "sizes",
    [
        (1, 1, 4096, 4096),
        (1, 1, 128256, 2048),
        (1, 16, 4096, 4096),
        (1, 128, 3072, 576),
        (1, 512, 4096, 14336),
        (1, 8192, 64, 4096),
        (1, 8192, 8192, 8192),
        (4, 1, 5760, 2880),
        (32, 64, 2880, 2880),
    ],
)
def test_every_thread_gets_an_even_share_in_few_tasks(sizes):
    for shares in shares_of_work(*sizes):
        loads = np.zeros(THREADS)
        for share in sorted(shares, reverse=True):
            loads[loads.argmin()] += share
        assert loads.sum() == pytest.approx(1)
        assert loads.max() < 1.25 / THREADS
        assert len(shares) <= 12 * THREADS


@pytest.mark.parametrize("sizes", [(1, 1, 64, 576), (1, 1, 576, 576), (1, 1, 3072, 576)])
def test_short_products_make_no_tiny_tasks(sizes):
    for shares in shares_of_work(*sizes):
        assert len(shares) == 1 or np.median(shares) * math.prod(sizes) > 60_000
