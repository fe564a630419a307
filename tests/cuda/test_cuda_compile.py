"""NVRTC compiles every kernel for every chip, with no spills and with wgmma left asynchronous."""

import dataclasses
import itertools
import random
import re
from unittest import mock

import jax
import numpy as np
import pytest
from quantizing import random_cut_problem, random_problem

import jax_mxmma as mx
from jax_mxmma._commands.kernel import launches
from jax_mxmma._core.formats import BF16, F16, FORMATS, INTEGER_FORMATS, SCALED_FORMATS, WIDE_FLOATS
from jax_mxmma._core.grouped import IndexedMatmul, RaggedMatmul, RaggedTransposedMatmul
from jax_mxmma._core.products import Epilogue, Matmul, TransposedMatmul
from jax_mxmma._cuda import nvrtc, quantize, source
from jax_mxmma._cuda.chips import CHIPS
from jax_mxmma._gpu.kernel import CompileError

FLOATS = [x for name, x in SCALED_FORMATS.items() if name not in INTEGER_FORMATS]
WEIGHTS = [x.name for x in FLOATS if x.block_rows == 1]
PAIRS = [("bfloat16", x) for x in WEIGHTS]
PAIRS += [(x, x) for x in ("mxfp8_e4m3", "nvfp4", "fp8_1x128", "fp8_row")] + [("float32", "mxfp4")]
INTEGER_PAIRS = [("bfloat16", x) for x in INTEGER_FORMATS]
INTEGER_PAIRS += [("int8_row", x) for x in ("int8_row", "uint4_1x128_f16")]
# The experts, if any, and M, N and K.
SHAPES = [
    *((0, m, 8192, 8192) for m in (1, 16, 64, 128, 256, 8192)),
    (0, 32, 28672, 8192),
    (0, 45, 5761, 2880),
    (0, 700, 1536, 576),
    *((0, m, 65536, k) for m, k in ((4, 64), (16, 128), (64, 256))),
    *((32, m, 5760, 2880) for m in (4, 128, 2048, 32768)),
]


def product(pair, shape):
    (a, b), (groups, m, n, k) = (FORMATS[name] for name in pair), shape
    scales = (x.has_global_scale or x.name == "fp8_row" for x in (a, b))
    epilogue = Epilogue(*scales, BF16, (groups,)) if groups else Epilogue(*scales)
    types = a.in_products, b.in_products, BF16
    if not groups:
        return Matmul(*types, m, n, k, epilogue=epilogue)
    if m < groups:
        return IndexedMatmul(*types, 1, n, k, (m,), (groups,), epilogue=epilogue, index_batch=(m,))
    return RaggedMatmul(*types, m, n, k, (), (groups,), epilogue=epilogue, segments=groups + 2)


def assert_clean(problem, chip):
    kernels = launches(problem, CHIPS[chip])
    assert kernels or problem.b.scale == F16  # XLA expands these, and nothing is left to mend.
    for kernel in kernels:
        cubin = nvrtc.compile_kernel(kernel)
        assert kernel.shared_bytes <= CHIPS[chip].shared_bytes
        assert 0 < cubin.registers * kernel.threads <= 1 << 16
        assert cubin.spilled_bytes == 0, kernel.name
        assert not re.search(r"warning|Performance Loss", cubin.log), cubin.log


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(("pair", "shape"), [*itertools.product(PAIRS, SHAPES)], ids=str)
def test_products(chip, pair, shape):
    assert_clean(product(pair, shape), chip)


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("seed", range(24))
def test_integer_products(chip, seed):
    draw = random.Random(f"{chip} {seed}").choice
    assert_clean(product(draw(INTEGER_PAIRS), draw(SHAPES)), chip)


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("seed", range(64))
def test_products_across_blocks(chip, seed):
    draw = random.Random(f"{chip} {seed}").choice
    a, b = (
        draw(["bfloat16", "bfloat16", "float32", "float16"]),
        draw(draw([WEIGHTS, [*INTEGER_FORMATS]])),
    )
    groups, *sizes = draw(SHAPES)
    types = FORMATS[a], FORMATS[b].in_products, draw(WIDE_FLOATS)
    fields = {"has_global_scale": b in ("nvfp4", "fp8_row")}
    if groups:
        fields |= {"b_batch": (groups,), "segments": groups + 2}
    assert_clean(
        (RaggedTransposedMatmul if groups else TransposedMatmul)(*types, *sizes, **fields), chip
    )


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("seed", range(33))
def test_quantising(chip, seed):
    problem = random_problem(seed, FLOATS, [(8192, 8192), (3, 517, 2881)])
    for each in filter(None, (problem, problem.first_pass)):
        assert_clean(each, chip)


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("seed", range(16))
def test_quantising_with_cuts(chip, seed):
    assert_clean(dataclasses.replace(random_cut_problem(seed), shape=(8192, 2880), runs=288), chip)


def test_a_step_with_experts_reads_each_array_once(monkeypatch):
    monkeypatch.setenv("JAX_MXMMA_CHIP", "sm_90")
    monkeypatch.setattr(quantize, "generate", mock.Mock(wraps=quantize.generate))
    step = jax.grad(lambda *x: (mx.ragged_dot(*x, np.int32([90, 50])) ** 2).sum(), (0, 1))
    x, w = np.ones((150, 96), np.float32), np.ones((2, 96, 80), np.float32)
    jax.jit(step).trace(x, w).lower(lowering_platforms=("cuda",))
    passes = [call.args[0] for call in quantize.generate.call_args_list]
    assert len(passes) == 3 and all(each.rows and each.columns for each in passes)


@pytest.fixture
def kernel():
    return launches(product(PAIRS[0], SHAPES[0]), CHIPS["sm_90"])[0]


def test_spills_are_seen():
    kernel = launches(product(PAIRS[0], SHAPES[2]), CHIPS["sm_90"])[0]
    cramped = kernel.source.replace(f"({kernel.threads}, 1)", f"({kernel.threads}, 5)")
    assert nvrtc.compile_kernel(dataclasses.replace(kernel, source=cramped)).spilled_bytes > 0


def test_a_kernel_is_compiled_once_until_a_header_changes(kernel, monkeypatch):
    first = nvrtc.compile_kernel(kernel)
    with monkeypatch.context() as patch:
        patch.setattr(nvrtc, "_compile", None)
        assert nvrtc.compile_kernel(kernel) == first
    edited = source.headers() | {"window.cuh": "no C++"}
    monkeypatch.setattr(source, "headers", lambda: edited)
    with pytest.raises(CompileError, match=r"(?s)mxmma_few_rows for sm_90.*window\.cuh"):
        nvrtc.compile_kernel(kernel)
