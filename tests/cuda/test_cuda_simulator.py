"""The simulator notices faults, and reaches the parts of large problems that no other test does."""

import dataclasses
import math
import mmap
import subprocess
import sys

import ml_dtypes as md
import numpy as np
import pytest
from reference import assert_product, decode, random_operand

from jax_mxmma._core.formats import BF16, F32, FORMATS
from jax_mxmma._core.grouped import IndexedMatmul
from jax_mxmma._core.problem import Buffer
from jax_mxmma._core.products import Matmul
from jax_mxmma._core.rounding import Quantize, Rounding
from jax_mxmma._cuda import expansion, quantize, selecting, simulator, source
from jax_mxmma._cuda.chips import CHIPS

CHIP, BFLOAT16, MXFP8 = CHIPS["sm_90"], FORMATS["bfloat16"], FORMATS["mxfp8_e4m3"]


def tiny_kernel(body):
    code = f"""struct Buffers {{ const u8* x; u32* out; }};
    void Main(const Buffers& buffers) {{
      u8* shared = SharedMemory();
      Barrier& barrier = *reinterpret_cast<Barrier*>(shared + 1024);
      const u32 thread = ThreadIndex();
      if (thread == 0) InitBarrier(barrier, 64);
      SyncBlock();
      {body}
      buffers.out[thread] = Load<u32>(shared + 4 * (63 - thread));
    }}"""
    x, out = (Buffer(name, (64,), np.dtype(np.uint32)) for name in ("x", "out"))
    sizes = {"grid": (1, 1, 1), "threads": 64, "shared_bytes": 1032}
    return source.make_kernel("tiny", CHIP, code, [], [x], [out], **sizes)


def run_tiny(body):
    return simulator.simulate(tiny_kernel(body), {"x": np.arange(64, dtype=np.uint32)})["out"]


COPY = "StartCopy<4>(shared + 4 * thread, buffers.x + 4 * thread, 4); ArriveAfterCopies(barrier);"


def test_a_missing_wait_gives_wrong_values():
    np.testing.assert_array_equal(run_tiny(f"{COPY} AwaitRound(barrier, 0);"), np.arange(64)[::-1])
    assert 2**32 - 1 in run_tiny(COPY)


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ("if (thread) Arrive(barrier); AwaitRound(barrier, 0);", "wait for one another for ever"),
        ("if (thread % 2) ShuffleXor(0, 1);", "wait for one another for ever"),
        ("StartCopy<16>(shared + 1024, buffers.x, 16);", "outside shared memory"),
        ("StartCopy<16>(shared, buffers.x + 4, 16);", "misaligned"),
    ],
)
def test_faults_are_named(body, fault):
    with pytest.raises(RuntimeError, match=f"mxmma_tiny fails in the simulator: .*{fault}"):
        run_tiny(body)


@pytest.mark.parametrize("load", ["Load<u32>(buffers.x + 256)", "Load<u32>(buffers.x + thread)"])
def test_a_stray_or_misaligned_load_ends_the_process(load):
    body = f"reinterpret_cast<u32*>(shared)[thread] = {load};"
    script = f"import sys; sys.path[:0] = {sys.path}; import {__name__} as x; x.run_tiny({body!r})"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode < 0


def untouched(kernel):
    """Zeros for each buffer, which take no memory until they are written."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    return {
        x.name: np.frombuffer(mmap.mmap(-1, x.nbytes, flags), x.dtype).reshape(x.shape)
        for x in (*kernel.inputs, *kernel.outputs)
    }


def run_last_blocks(kernel, arrays, count):
    end = math.prod(kernel.grid)
    simulator.run_on(kernel, [*arrays.values()], range(end - count, end))


@pytest.mark.parametrize("m", [2, 70])
def test_the_last_matrix_of_a_stack_above_four_gib(rng, m):
    problem = IndexedMatmul(BFLOAT16, MXFP8, F32, m, 64, 1024, (), (66_000,))
    kernel = selecting.generate(problem, selecting.select(problem, CHIP), CHIP)
    arrays, b = untouched(kernel), random_operand(rng, MXFP8.name, (64, 1024))
    arrays["a"][:], arrays["index"][:] = rng.normal(size=(m, 1024)), problem.groups - 1
    arrays["b"][-1], arrays["b_scale"][-1] = b
    simulator.run_on(kernel, [*arrays.values()])
    assert_product(arrays["out"], np.float64(arrays["a"]), decode(MXFP8.name, *b), 1e-4)


def test_more_tasks_than_one_axis_of_a_grid_has(rng):
    problem = Matmul(BFLOAT16, MXFP8, F32, 1, 16, 32, (66_000,), (66_000,))
    kernel = selecting.generate(problem, selecting.select(problem, CHIP), CHIP)
    assert kernel.grid == (1, 65_535, 2)
    arrays, b = untouched(kernel), random_operand(rng, MXFP8.name, (2, 16, 32))
    arrays["a"][:], (arrays["b"][-2:], arrays["b_scale"][-2:]) = 1, b
    simulator.run_on(kernel, [*arrays.values()], range(65_998, 66_004))
    assert_product(arrays["out"][-2:], np.ones((1, 32)), decode(MXFP8.name, *b), 1e-4)


@pytest.mark.parametrize("columns", [None, Rounding(MXFP8)])
def test_quantising_and_expanding_the_end_of_a_matrix_above_four_gib(rng, columns):
    problem = Quantize(BF16, (2**19 + 128, 8192), Rounding(MXFP8), columns)
    corner = rng.integers(-8, 9, 128).astype(md.bfloat16)
    arrays = untouched(kernel := quantize.generate(problem, CHIP))
    arrays["x"][-1, -128:] = corner
    run_last_blocks(kernel, arrays, 1)
    if columns:
        ends = (
            arrays[name][-128:, -size:] for name, size in (("columns", 32), ("columns_scale", 1))
        )
        np.testing.assert_array_equal(decode(MXFP8.name, *ends)[:, -1], np.float64(corner))
    kernel = expansion.expand(MXFP8, arrays["rows"].shape, CHIP, has_global=False, interleaved=1)
    arrays = untouched(kernel) | {"x": arrays["rows"], "x_scale": arrays["rows_scale"]}
    run_last_blocks(kernel, arrays, 1)
    np.testing.assert_array_equal(arrays["values"][-1, -128:], corner)


def test_too_large_a_problem_is_refused():
    kernel = tiny_kernel("")
    huge = dataclasses.replace(kernel.inputs[0], shape=(2**28,))
    with pytest.raises(ValueError, match="the simulator takes at most"):
        simulator.prepare(dataclasses.replace(kernel, inputs=(huge,)))
