"""The few-rows kernel: in the simulator against float64, and what its assembly shows."""

import dataclasses
import random

import numpy as np
import pytest
from reference import assert_biased, assert_by_rows, assert_product, decode, named, random_buffers
from simulated import every_pair, make_problem

from jax_mxmma._core.formats import BF16, F16, F32, FORMATS
from jax_mxmma._core.grouped import IndexedMatmul, RaggedMatmul
from jax_mxmma._core.problem import UnsupportedError
from jax_mxmma._core.products import Epilogue
from jax_mxmma._rocm.config import KernelConfig
from jax_mxmma._rocm.ir import emit
from jax_mxmma._rocm.kernels.few_rows.candidates import list_plans, make_plan
from jax_mxmma._rocm.kernels.few_rows.kernel import generate
from jax_mxmma._rocm.simulator import simulate
from jax_mxmma._rocm.toolchain import assembly
from jax_mxmma._rocm.toolchain.compiler import CompileError, compile_kernel

CHIPS = ["gfx942", "gfx950", "gfx1201", "gfx1250"]


def run(plan, buffers):
    result = simulate(plan.kernel(), buffers)
    assert result.bank_conflicts == 0
    return result


def any_plan(problem, chip, seed):
    """Any that the chooser lists, but for those of many threads, which are slow to simulate."""
    plans = [x for x in list_plans(problem, chip) if x.waves_k <= 4 and x.fragments["b"] <= 2]
    return random.Random(seed).choice(plans)


def with_epilogue(rng, problem):
    """Random inputs, the values of both operands with their scales, and the bias."""
    buffers, a, b = random_buffers(rng, problem)
    for name in ("a_global_scale", "b_global_scale", "bias"):
        buffer = problem.inputs[name]
        buffers[name] = rng.uniform(0.1, 10, buffer.shape).astype(buffer.dtype)
    bias = np.float64(buffers["bias"][..., 0, :])
    return buffers, a * buffers["a_global_scale"], b * buffers["b_global_scale"], bias


@pytest.mark.parametrize("chip", CHIPS)
def test_every_pair_of_types_on_ragged_shapes(chip, sweep):
    problems = [*enumerate(every_pair(1, 1, 32))]
    for seed, problem in problems if sweep else random.Random(chip).sample(problems, 6):
        rng = np.random.default_rng(seed)
        m, n, blocks = (int(x) for x in rng.integers(1, (17, 20, 40)))
        problem = dataclasses.replace(problem, m=m, n=n, k=32 * blocks)
        buffers, a, b = random_buffers(rng, problem)
        assert_product(run(any_plan(problem, chip, seed), buffers).outputs["out"], a, b)


@pytest.mark.parametrize("stages", [1, 2, 3])
def test_every_number_of_turns_reads_each_weight_once(stages, rng):
    config = KernelConfig(fold=1, columns=16, waves_k=3, stages=stages)
    for turns in range(1, 2 * stages + 2):
        problem = make_problem("mxfp8_e4m3", "mxfp4", 3, 19, 384 * turns - 160 * (turns % 3))
        buffers, a, b = random_buffers(rng, problem)
        result = run(make_plan(problem, "gfx950", config), buffers)
        assert_product(result.outputs["out"], a, b)
        assert all(result.bytes_read[x] == buffers[x].nbytes for x in ("b", "b_scale"))


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("fold", [1, 2, 4])
def test_nan_stays_in_its_row_and_extreme_scales_cancel(chip, fold, rng):
    problem = make_problem("mxint8", "mxfp4", 4, 6, 352)
    a, a_scale, b, b_scale = random_buffers(rng, problem)[0].values()
    extremes = np.array([0, 254, 127, 31, 32, 223, 224, 1, 253, 100, 0], np.uint8)
    a_scale.view(np.uint8)[:], b_scale.view(np.uint8)[:] = extremes, 254 - extremes
    a_scale.view(np.uint8)[1, 0] = b_scale.view(np.uint8)[3, 0] = 255
    plan = make_plan(problem, chip, KernelConfig(fold=fold, columns=16 // fold, waves_k=2))
    out = run(plan, named(a, a_scale, b, b_scale)).outputs["out"]
    assert np.isfinite(out).sum() == 3 * 5
    assert_product(out, decode("mxint8", a, a_scale), decode("mxfp4", b, b_scale))


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("m, out", [(1, BF16), (11, F16), (21, F32)], ids=str)
def test_batches_broadcast_and_the_whole_epilogue_runs(chip, m, out, rng):
    batches = {"a_batch": (2, 1), "b_batch": (1, 3), "epilogue": Epilogue(True, True, BF16, (2, 3))}
    problem = make_problem("mxfp4", "mxfp4", m, 13, 160, out, **batches)
    buffers, a, b, bias = with_epilogue(rng, problem)
    assert_biased(run(any_plan(problem, chip, m), buffers).outputs["out"], a, b, bias)


@pytest.mark.parametrize("chip", CHIPS)
def test_an_index_outside_the_stack_gives_zeros_and_reads_nothing(chip, rng):
    kinds, epilogue = (FORMATS["bfloat16"], FORMATS["mxfp4"], BF16), Epilogue(True, True, F32, (3,))
    problem = IndexedMatmul(*kinds, 2, 21, 96, (1,), (3,), epilogue=epilogue, index_batch=(5,))
    buffers, a, b, bias = with_epilogue(rng, problem)
    index = np.int32([[2], [-1], [0], [3], [2]])
    result = run(make_plan(problem, chip), buffers | {"index": index})
    assert_by_rows(result.outputs["out"], a, b, index, bias)
    assert result.bytes_read["b"] == 3 * buffers["b"][0].nbytes


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("m, segments", [(9, 70), (45, 7)], ids=["by row", "by tile"])
def test_ragged_groups_of_any_length(chip, m, segments, rng):
    kinds, stack = (FORMATS["bfloat16"], FORMATS["nvfp4"], F32), (segments - 2,)
    epilogue = Epilogue(True, True, F32, stack)
    problem = RaggedMatmul(*kinds, m, 9, 64, (), stack, epilogue=epilogue, segments=segments)
    buffers, a, b, bias = with_epilogue(rng, problem)
    # A group longer than any tile, after rows that belong to none.
    cuts = np.sort(rng.integers(2 * m // 3, m + 1, segments - 2))
    ends, matrices = np.int32([1, *cuts, m]), np.arange(segments, dtype=np.int32) - 1
    plan = make_plan(problem, chip, KernelConfig(fold=4))
    out = run(plan, buffers | {"ends": ends, "matrices": matrices}).outputs["out"]
    assert_by_rows(out, a, b, matrices.repeat(np.diff(ends, prepend=0)), bias)


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("m", [1, 16])
@pytest.mark.parametrize(
    "a, b",
    [
        ("bfloat16", "mxfp4"),
        ("float32", "nvfp4"),
        ("float16", "mxfp8_e4m3"),
        ("mxfp8_e4m3", "mxfp6_e2m3"),
        ("mxfp4", "mxfp4"),
        ("fp8_1x128", "fp8_1x128"),
    ],
)
def test_the_loop_has_no_lds_and_keeps_loads_in_flight(chip, m, a, b):
    problem = make_problem(a, b, m, 8190, 28672 + 64, BF16)
    plan = make_plan(problem, chip)
    assert make_plan(problem, chip, plan.config) == plan
    text = compile_kernel(plan.kernel()).assembly
    resources, loop = assembly.resources(text), assembly.main_loop(text)
    assert (resources.spills, resources.scratch_bytes) == (0, 0)
    assert not {"barrier", "LDS read", "LDS write", "load to LDS"} & set(assembly.mix(loop))
    assert assembly.least_overlap(loop) >= assembly.mix(loop)["matrix"] // (2 * plan.stages)


def test_a_load_that_is_masked_in_every_lane_compiles(monkeypatch):
    config = KernelConfig(fold=2, columns=16, waves_k=1, stages=3)
    plan = make_plan(make_problem("mxfp4", "mxfp4", 3, 5, 1600), "gfx1250", config)
    assert assembly.main_loop(compile_kernel(plan.kernel()).assembly)
    # If LLVM sees the mask, it drops an instruction, and still gives a code object.
    monkeypatch.setattr(emit, "opaque", lambda value: value)
    with pytest.raises(CompileError, match="LLVM reported an error"):
        compile_kernel(generate.__wrapped__(plan))


@pytest.mark.parametrize(
    "config, reason",
    [
        ("few_rows=True,tile_m=16", "tile_m is given"),
        ("few_rows=True,split_k=2", "no clamp, reuse or split_k"),
        ("few_rows=True,instruction=v_mfma_scale_f32_32x32x64_f8f6f4", "one of 16x16"),
        ("fold=1,columns=8", "fold=1 needs 16 or more"),
    ],
)
def test_what_it_cannot_heed_is_refused(config, reason):
    with pytest.raises(UnsupportedError, match=reason):
        make_plan(make_problem("mxfp4", "mxfp4", 1, 64, 64), "gfx950", KernelConfig.parse(config))
