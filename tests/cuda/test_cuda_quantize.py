"""The quantising kernels give the bits of the CPU's."""

import dataclasses

import jax
import ml_dtypes as md
import numpy as np
import pytest
from quantizing import assert_same_bytes, on_xla, random_cut_problem, random_inputs, random_problem
from ties import blocks_of_every_size, near_nvfp4_ties

from jax_mxmma._backends import table
from jax_mxmma._core.formats import BF16, F32, INTEGER_FORMATS, SCALED_FORMATS
from jax_mxmma._core.rounding import SCALE_RULES, Quantize, Rounding
from jax_mxmma._cuda import quantize
from jax_mxmma._cuda.chips import CHIPS

FORMATS = [x for name, x in SCALED_FORMATS.items() if name not in INTEGER_FORMATS]
NVFP4 = SCALED_FORMATS["nvfp4"]


def check(gpu, problem, *cases, implementation=None):
    def both_passes(buffers, platform, implementation):
        if first := problem.first_pass:
            given = {name: buffers[name] for name in first.inputs}
            buffers = buffers | table.lower(first, given, platform, implementation, None)
        second = dataclasses.replace(problem, has_peaks=True)
        return table.lower(second, buffers, platform, implementation, None)

    run = jax.jit(both_passes, static_argnums=(1, 2))
    for buffers in cases:
        ours = run(buffers, "cuda", implementation or gpu.implementation)
        with jax.default_device(jax.devices("cpu")[0]):
            assert_same_bytes(ours, run(buffers, "cpu", "native"), problem)


@pytest.mark.parametrize("seed", range(66))
def test_a_sample_of_problems(gpu, seed):
    """In the simulator, every other one is rounded without the instructions of sm_89."""
    rng, problem = np.random.default_rng(seed), random_problem(seed, FORMATS)
    older = "simulate:sm_80" if seed % 2 and not gpu.is_real else None
    cases = [random_inputs(rng, problem) for _ in range(4)]
    finite = [x | {"x": np.where(np.isfinite(x["x"]), x["x"], x["x"].dtype.type(0))} for x in cases]
    check(gpu, problem, *cases, *finite, implementation=older)


@pytest.mark.parametrize("seed", range(16))
def test_blocks_restart_at_each_cut(gpu, rng, seed):
    inputs = random_inputs(rng, problem := random_cut_problem(seed))
    ours = jax.jit(lambda x: table.lower(problem, x, "cuda", gpu.implementation, None))(inputs)
    with jax.default_device(jax.devices("cpu")[0]):
        assert_same_bytes(ours, on_xla(problem, inputs), problem)


@pytest.mark.parametrize("format", ["mxfp8_e4m3", "mxfp4"])
@pytest.mark.parametrize("rule", SCALE_RULES)
def test_every_bfloat16_in_pairs(gpu, rng, format, rule):
    values = np.arange(1 << 16, dtype=np.uint16)
    # In order each block has values of one size, and shuffled it has all sizes.
    nearby = values[np.argsort(values % (1 << 15) + rng.uniform(0, 2000, len(values)))]
    x = np.concatenate([values, nearby, rng.permutation(values)]).view(md.bfloat16)
    problem = Quantize(BF16, (2047, 96), Rounding(SCALED_FORMATS[format], rule))
    assert quantize.generate(problem, CHIPS["sm_90"]).name == "mxmma_quantize_pairs"
    check(gpu, problem, {"x": x[96:].reshape(problem.shape)})


@pytest.mark.parametrize("format", ["mxint8", "mxfp8_e5m2", "mxfp6_e2m3"])
def test_blocks_of_every_size_and_of_any_bits(gpu, rng, format):
    x = blocks_of_every_size(rng)
    roundings = (Rounding(SCALED_FORMATS[format], is_seeded=each) for each in (False, True))
    problem = Quantize(F32, x.shape, *roundings)
    check(gpu, problem, random_inputs(rng, problem) | {"x": x})


@pytest.mark.parametrize("rule", ["floor", "rceil"])
def test_nvfp4_divides_exactly_under_every_global_scale(gpu, rng, rule):
    x = near_nvfp4_ties(rng, 256)
    check(gpu, Quantize(F32, x.shape, Rounding(NVFP4, rule), Rounding(NVFP4, rule)), {"x": x})


def test_float_scales_divide_exactly(gpu, rng):
    values = NVFP4.scale.values()[:127]
    ties = np.append((values[1:] + values[:-1]) / 2, [448, 0])
    scales = rng.integers(1 << 23, 246 << 23, (4096, 1), np.int32).view(np.float32)
    scales[:2] = np.nextafter(np.float32([[1], [2]]), 0)  # The hardest reciprocals.
    problem = Quantize(F32, (4096, 128), Rounding(SCALED_FORMATS["fp8_1x128"]))
    check(gpu, problem, {"x": np.float32(ties * scales)})


@pytest.mark.device("cuda")
@pytest.mark.parametrize("format", ["nvfp4", "fp8_tensor", "fp8_1x128"])
@pytest.mark.parametrize("gpu", ["card"], indirect=True)
def test_plain_jax_gives_the_same_bits_on_a_card(gpu, rng, format):
    problem = Quantize(F32, (130, 264), Rounding(SCALED_FORMATS[format]))
    cases = [{"x": rng.standard_normal(problem.shape, np.float32)} for _ in range(8)]
    check(gpu, problem, *cases, implementation="xla")
