"""The grouped kernels: their loops, their traffic, and addresses beyond 32 bits."""

import numpy as np
import pytest
from reference import assert_by_rows, assert_product, decode, named, random_buffers, random_operand
from simulated import generate
from test_gemm_large import zeros_then

from jax_mxmma._core.formats import BF16, F32, FORMATS
from jax_mxmma._core.grouped import IndexedMatmul, RaggedContraction, RaggedMatmul
from jax_mxmma._core.products import Epilogue, Matmul
from jax_mxmma._rocm.config import KernelConfig
from jax_mxmma._rocm.kernels import selecting
from jax_mxmma._rocm.simulator import simulate
from jax_mxmma._rocm.toolchain import assembly
from jax_mxmma._rocm.toolchain.compiler import compile_kernel

CHIPS = ("gfx950", "gfx942", "gfx1201", "gfx1250")


def experts(a, b, rows):
    """Each kind of product with gpt-oss-20b's first layer, and a dense one of that size."""
    kinds, stack = (FORMATS[a], FORMATS[b], BF16), {"b_batch": (32,)}
    return {
        "dense": Matmul(*kinds, rows, 5760, 2880),
        "ragged": RaggedMatmul(*kinds, rows, 5760, 2880, segments=34, **stack),
        "indexed": IndexedMatmul(*kinds, rows, 5760, 2880, **stack),
        "contraction": RaggedContraction(*kinds, 2880, 5760, rows + 992, groups=32),
    }


def compiled(problem, chip):
    text = compile_kernel(selecting.select(problem, chip).kernel()).assembly
    resources = assembly.resources(text)
    assert (resources.spills, resources.scratch_bytes) == (0, 0), problem
    return assembly.mix(assembly.main_loop(text))


@pytest.mark.parametrize("formats", [("mxfp4", "mxfp4"), ("mxfp8_e4m3", "mxfp8_e4m3")])
def test_the_main_loop_on_gfx950_is_the_dense_one(formats):
    mixes = {kind: compiled(x, "gfx950") for kind, x in experts(*formats, 32768).items()}
    for kind, mix in mixes.items():
        assert mix["matrix"] == mixes["dense"]["matrix"], kind
        assert mix.total() <= 1.05 * mixes["dense"].total(), kind


@pytest.mark.parametrize("chip", CHIPS)
def test_no_kernel_spills(chip, sweep):
    pairs = [("bfloat16", "mxfp4"), ("mxfp8_e4m3", "mxfp4"), ("nvfp4", "nvfp4"), ("mxfp4",) * 2]
    for pair in pairs if sweep else [pairs[CHIPS.index(chip)]]:
        for rows in (1024, 2048, 32768) if sweep else (32768,):
            for kind in ("ragged", "contraction"):
                assert compiled(experts(*pair, rows)[kind], chip)["matrix"]


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("formats", [("mxfp4", "mxfp6_e3m2"), ("nvfp4", "bfloat16")])
@pytest.mark.parametrize("stages", [None, 3, 4])
def test_a_contraction_sums_only_its_span(rng, chip, formats, stages):
    ends = np.cumsum([1, 0, 4, 9, 1, 23]) * 32
    spans = np.int32([ends - np.diff(ends, prepend=0), ends]).T.copy()
    (a, a_scale), b = (random_operand(rng, name, (19, 1280)) for name in formats)
    a_scale.view(np.uint8)[:, 0] = a_scale.view(np.uint8)[:, -1] = 255
    problem = RaggedContraction(*map(FORMATS.get, formats), F32, 19, 19, 1280, groups=6)
    kernel = generate(problem, chip, KernelConfig(stages=stages))
    result = simulate(kernel, named(a, a_scale, *b) | {"spans": spans})
    values = decode(formats[0], a, a_scale), decode(formats[1], *b)
    for out, (start, end) in zip(result.outputs["out"], spans, strict=True):
        assert_product(out, *(x[:, start:end] for x in values))


@pytest.mark.parametrize("chip", CHIPS)
def test_only_chosen_matrices_and_their_rows_are_read(rng, chip):
    a, b = random_operand(rng, "mxfp4", (40, 256)), random_operand(rng, "mxfp4", (3, 32, 256))
    kinds = FORMATS["mxfp4"], FORMATS["mxfp4"], F32
    problem = RaggedMatmul(*kinds, 40, 32, 256, b_batch=(3,), segments=4)
    table = {"ends": np.int32([7, 12, 12, 40]), "matrices": np.int32([-1, 2, 0, 3])}
    read = simulate(generate(problem, chip), named(*a, *b) | table).bytes_read
    assert (read["a"], read["b"]) == (5 * 128, 32 * 128)


def test_experts_with_scales_and_bias_in_wave64(rng):
    """There are more segments than lanes, so the search for a tile's takes two rounds."""
    kinds, epilogue = (FORMATS["bfloat16"], FORMATS["mxfp4"], BF16), Epilogue(True, True, F32, (3,))
    problem = RaggedMatmul(*kinds, 40, 21, 96, b_batch=(3,), segments=70, epilogue=epilogue)
    buffers, a, b = random_buffers(rng, problem)
    for name in ("a_global_scale", "b_global_scale", "bias"):
        buffers[name] = np.float32(rng.uniform(0.1, 10, problem.inputs[name].shape))
    ends, matrices = np.int32([*np.sort(rng.integers(0, 41, 69)), 40]), np.int32(range(70)) % 5 - 1
    kernel = generate(problem, "gfx1201", KernelConfig(wave_size=64, split_k=1))
    out = simulate(kernel, buffers | {"ends": ends, "matrices": matrices}).outputs["out"]
    a, b = a * buffers["a_global_scale"], b * buffers["b_global_scale"]
    assert_by_rows(out, a, b, matrices.repeat(np.diff(ends, prepend=0)), buffers["bias"][:, 0])


@pytest.mark.parametrize("chip", CHIPS)
def test_a_stack_beyond_4_gib(rng, chip):
    groups = (1 << 32) // (32 * 1024) + 2
    a, b = random_operand(rng, "mxfp4", (3, 2048)), random_operand(rng, "mxfp4", (1, 32, 2048))
    sizes = FORMATS["mxfp4"], FORMATS["mxfp4"], F32, 3, 32, 2048
    last = np.int32([groups - 1])
    for problem, table in [
        (IndexedMatmul(*sizes, b_batch=(groups,)), {"index": last}),
        (RaggedMatmul(*sizes, b_batch=(groups,)), {"ends": np.int32([3]), "matrices": last}),
    ]:
        kernel, tails = generate(problem, chip, KernelConfig(split_k=1)), named(*a, *b) | table
        inputs = {x.name: zeros_then(tails[x.name], x.nbytes) for x in kernel.inputs}
        out = simulate(kernel, inputs, workgroups=range(kernel.grid[0])).outputs["out"]
        assert_by_rows(out, decode("mxfp4", *a), decode("mxfp4", *b), 0)
