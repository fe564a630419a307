"""Problems too large to simulate whole, checked by running a few of their workgroups."""

import dataclasses
import tempfile

import numpy as np
import pytest
from reference import assert_product, random_buffers
from simulated import every_pair, generate, make_problem

from jax_mxmma._core.formats import BF16
from jax_mxmma._rocm.config import KernelConfig
from jax_mxmma._rocm.kernels.staged.candidates import make_plan
from jax_mxmma._rocm.simulator import simulate

GIB = 1 << 30
TILE = 32


def zeros_then(tail, size):
    """`size` bytes that end in `tail`. The rest is a hole in a file, and takes no space."""
    with tempfile.TemporaryFile() as file:
        buffer = np.memmap(file, np.uint8, "w+", shape=size)
    buffer[size - tail.nbytes :] = tail.ravel().view(np.uint8)
    return buffer


def check_last_tile(problem, chip, rng, **fields):
    """Only the last rows hold data, so an address that wraps reads zeros."""
    config = KernelConfig(**{"tile_m": TILE, "tile_n": TILE, "split_k": 1} | fields)
    kernel = generate(problem, chip, config)
    m, n = (problem.m - 1) % config.tile_m + 1, (problem.n - 1) % config.tile_n + 1
    corner = dataclasses.replace(problem, m=m, n=n, a_batch=(), b_batch=())
    tails, a, b = random_buffers(rng, corner)
    inputs = {x.name: zeros_then(tails[x.name], x.nbytes) for x in kernel.inputs}
    # Each die has a range of tiles, and the last workgroup of the last die ends the last range.
    last = kernel.grid[0] // 8 * 8 - 1
    result = simulate(
        kernel, inputs, workgroups=[last if chip != "gfx1201" else kernel.grid[0] - 1]
    )
    first_k = problem.k - problem.k // config.split_k
    output = result.outputs[kernel.outputs[0].name].reshape(-1, problem.n)
    assert_product(output[-m:, -n:], a[:, first_k:], b[:, first_k:])
    return {x.name: x.nbytes for x in (*kernel.inputs, *kernel.outputs)}


@pytest.mark.parametrize("size", [2 * GIB, 4 * GIB], ids=["2GiB", "4GiB"])
@pytest.mark.parametrize("chip", ["gfx950", "gfx942", "gfx1201", "gfx1250"])
class TestBeyond:
    def test_the_first_operand(self, chip, size, rng):
        problem = make_problem("mxfp8_e4m3", "mxfp4", size // 288 + 50, 3, 288)
        assert check_last_tile(problem, chip, rng)["a"] > size

    def test_sparse_weights_and_their_index(self, chip, size, rng):
        problem = make_problem("int8", "int8", 2, size // 20 + 50, 160, sparse=True)
        sizes = check_last_tile(problem, chip, rng, tile_n=128)
        assert sizes["b_index"] > size

    def test_the_result(self, chip, size, rng):
        problem = make_problem("mxfp4", "mxfp4", size // 65542 + 50, 32771, 32, BF16)
        assert check_last_tile(problem, chip, rng)["out"] > size


@pytest.mark.parametrize(("chip", "format"), [("gfx950", "mxfp4"), ("gfx1250", "nvfp4")])
def test_scales_beyond_4_gib(chip, format, rng):
    problem = make_problem(format, format, 1, 4 * GIB // 33 + 500, 33 * 32)
    assert check_last_tile(problem, chip, rng)["b_scale"] > 4 * GIB


def test_batches_beyond_4_gib(rng):
    problem = make_problem("mxfp4", "mxfp4", 1000, 100, 8192, a_batch=(3, 400), b_batch=(3, 1))
    assert check_last_tile(problem, "gfx950", rng)["a"] > 4 * GIB
    problem = make_problem("mxfp4", "mxfp4", 1000, 1000, 32, a_batch=(40, 1), b_batch=(1, 30))
    assert check_last_tile(problem, "gfx950", rng)["out"] > 4 * GIB


def test_partial_sums_beyond_4_gib(rng):
    problem = make_problem("mxfp4", "mxfp4", 16400, 16400, 1024)
    sizes = check_last_tile(problem, "gfx950", rng, split_k=4, tile_k=256)
    assert sizes["partial_sums"] > 4 * GIB


DECODING = [("mxfp4", "mxfp4"), ("mxfp8_e4m3", "mxfp8_e4m3"), ("bfloat16", "mxfp4")]


@pytest.mark.parametrize("chip", ["gfx950", "gfx942", "gfx1201", "gfx1250"])
@pytest.mark.parametrize("m", [1, 17, 64])
def test_decoding_gives_every_unit_work_and_has_one_tile_along_m(chip, m):
    for problem in list(every_pair(m, 8192, 8192))[m % 15 :: 15]:
        plan = make_plan(problem, chip)
        assert plan.tile_m >= m and plan.workgroups >= 0.8 * plan.chip.units, problem


@pytest.mark.parametrize("m", [1, 64])
@pytest.mark.parametrize(("a", "b"), DECODING)
def test_a_decoding_workgroup_reads_only_its_share_of_the_weights(a, b, m):
    kernel = generate(make_problem(a, b, m, 8192, 8192), "gfx950")
    inputs = {x.name: np.full(x.nbytes, 127, np.uint8) for x in kernel.inputs}
    count = kernel.grid[0]
    read = simulate(kernel, inputs, workgroups=[0, count - 1]).bytes_read
    shares = {name: read[name] * count / (2 * inputs[name].size) for name in ("b", "b_scale")}
    # A span of scales may reach into the parts of K on either side.
    assert shares["b"] == 1 and 1 <= shares["b_scale"] < 2
