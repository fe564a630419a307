"""The ways into LDS: spans of scales, rows at any alignment, tensor loads and shares of K."""

import random

import numpy as np
import pytest
from reference import assert_product, random_buffers
from simulated import check_product, generate, make_problem, product

from jax_mxmma._core.problem import UnsupportedError
from jax_mxmma._rocm.config import KernelConfig
from jax_mxmma._rocm.hardware.chips import CHIPS, chip_name
from jax_mxmma._rocm.kernels.staged.candidates import make_plan
from jax_mxmma._rocm.simulator import simulate
from jax_mxmma._rocm.toolchain import assembly
from jax_mxmma._rocm.toolchain.compiler import compile_kernel

SMALL = {"tile_m": 64, "tile_n": 64, "waves_m": 2, "waves_n": 2}
PAIRS = [
    ("mxfp4", "mxfp4"), ("mxfp8_e4m3", "mxfp6_e2m3"), ("nvfp4", "nvfp4"), ("bfloat16", "mxfp4"),
    ("fp8_1x128", "mxfp4"), ("int8", "int8"), ("fp8_1x128", "fp8_1x128"),
    ("mxfp8_e4m3", "mxfp8_e4m3"),
]  # fmt: skip


def random_case(seed):
    """A problem, a chip and a configuration that fits it."""
    pick = random.Random(seed).choice
    chip = ["gfx950", "gfx1250", "gfx950", "gfx942", "gfx1250-strict", "gfx1201"][seed % 6]
    while True:
        (a, b), batch = pick(PAIRS), pick([(), (), (2,)])
        shape = pick([61, 64, 99]), pick([61, 64, 118]), pick(range(1024, 2400, 32))
        problem = make_problem(a, b, *shape, sparse=a == "int8", a_batch=batch, b_batch=batch)
        config = KernelConfig(
            tile_m=pick([48, 64, 80, 96]), tile_n=pick([48, 64, 96, 112]), waves_m=pick([1, 2]),
            waves_n=pick([1, 2, 2]), waves_k=pick([1, 1, 2, 4]),
            stages=pick([1, 2, 2, 3, 4]), split_k=pick([1, 1, 2, 3]),
        )  # fmt: skip
        try:
            make_plan(problem, chip, config)
        except UnsupportedError:
            continue
        return problem, chip, config


@pytest.mark.parametrize("seed", range(3))
def test_random_shapes_and_configurations(seed, sweep):
    for each in range(seed, 120 if sweep else 3, 3):
        check_product(*random_case(each))


@pytest.mark.parametrize("chip", CHIPS)
def test_plans_for_middling_products_are_right(chip, rng, sweep):
    """Each is tried on a few tiles, with the rows as long as they were."""
    pick = random.Random(int(rng.integers(1 << 30))).choice
    for _ in range(30 if sweep else 1):
        (a, b), k = pick(PAIRS), pick([1536, 2080, 2880, 4096])
        large = make_problem(a, b, pick(range(17, 1025)), pick(range(1000, 30000)), k)
        config = make_plan(large, chip).config
        small = make_problem(a, b, config.tile_m - pick([0, 3]), config.tile_n + pick([0, 5]), k)
        assert check_product(small, chip, config).bank_conflicts == 0, config


@pytest.mark.parametrize(
    "chip, k, path, is_shifted",
    [
        ("gfx950", 2176, "direct", False),
        ("gfx950", 2112, "registers", True),
        # The buffer ends in the middle of a word that a whole tile reaches into.
        ("gfx950", 2080, "registers", False),
        ("gfx1250", 2144, "registers", True),
    ],
)
def test_a_nan_scale_stays_in_its_row_at_any_alignment(rng, chip, k, path, is_shifted):
    problem = make_problem("mxfp4", "mxfp4", 63, 63, k)
    # The tiles do not divide evenly, so one part of K has a spare turn.
    config = KernelConfig(**SMALL, tile_k=256, stages=2, split_k=2)
    channel = make_plan(problem, chip, config).channels["a_scale"]
    assert (channel.path, channel.is_shifted, channel.span) == (path, is_shifted, 2)
    buffers, a, b = random_buffers(rng, problem)
    for name, values in (("a_scale", a), ("b_scale", b)):
        buffers[name].view(np.uint8)[3::5], values[3::5] = 255, np.nan
    result = simulate(generate(problem, chip, config), buffers)
    out, is_clean = product(problem, result), np.arange(63) % 5 != 3
    assert (np.isnan(out) == ~np.outer(is_clean, is_clean)).all()
    assert_product(out[is_clean][:, is_clean], a[is_clean], b[is_clean])
    assert result.bank_conflicts == 0


@pytest.mark.parametrize(
    "chip, fields, span, path",
    [
        ("gfx950", {"tile_m": 256, "tile_n": 256, "stages": 2}, 4, "direct"),
        ("gfx950", {"tile_m": 128, "tile_n": 256, "stages": 3}, 1, "direct"),
        ("gfx1250", {"tile_m": 256, "tile_n": 256, "stages": 2}, 8, "tensor"),
        ("gfx1250", {"tile_m": 512, "tile_n": 64, "stages": 4}, 2, "registers"),
    ],
)
def test_a_full_lds_narrows_the_staging_and_refuses_nothing(chip, fields, span, path):
    problem = make_problem("mxfp4", "mxfp4", 8192, 8192, 8192)
    plan = make_plan(problem, chip, KernelConfig(tile_k=256, **fields))
    assert (plan.channels["a_scale"].span, plan.channels["a"].path) == (span, path)
    assert plan.lds_bytes <= CHIPS[chip].lds_bytes


def test_waves_that_share_a_sum_cannot_saturate_it():
    config = KernelConfig(waves_k=2, clamp=True)
    with pytest.raises(UnsupportedError, match="need waves_k=1"):
        make_plan(make_problem("int8", "int8", 64, 64, 512), "gfx1201", config)


@pytest.mark.parametrize(
    "format, lacking",
    [
        ("mxfp4", "v_wmma_scale_f32_32x16x128_f4"),
        ("nvfp4", "v_wmma_scale16_f32_16x16x128_f8f6f4"),
        ("float8_e4m3fn", "v_wmma_f32_16x16x128_fp8_fp8"),
    ],
)
def test_first_silicon_gets_only_instructions_that_it_has(format, lacking):
    """For this target LLVM drops the others."""
    chip = chip_name("amdgcn-amd-amdhsa--gfx1250-strict:xnack-")
    large, small = (make_problem(format, format, size, size, 128) for size in (8192, 32))
    with pytest.raises(UnsupportedError, match=f"{lacking} cannot multiply .* on gfx1250-strict"):
        make_plan(large, chip, KernelConfig(instruction=lacking))
    chosen = make_plan(large, chip).feeding.instruction.mnemonic
    text = compile_kernel(generate(small, chip, KernelConfig(instruction=chosen))).assembly
    assert "gfx1250-strict" in text
    assert {x.mnemonic for x in assembly.instructions(text) if x.kind == "matrix"} == {chosen}
