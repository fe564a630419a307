"""Counts in the kernels that a call gets by default, as in docs/internals/amd-kernels.md."""

import itertools

import pytest
from simulated import make_problem

from jax_mxmma._core.formats import BF16, FORMATS
from jax_mxmma._core.grouped import IndexedMatmul
from jax_mxmma._rocm.analysis import counting
from jax_mxmma._rocm.hardware.chips import CHIPS
from jax_mxmma._rocm.kernels import selecting
from jax_mxmma._rocm.toolchain import assembly
from jax_mxmma._rocm.toolchain.compiler import compile_kernel

pytestmark = pytest.mark.unsampled


def counted(chip, a, b, *shape):
    """Also checks that it has no spill, no bank conflict, and no atomic to reorder its sums."""
    choice = selecting.select(make_problem(a, b, *shape, BF16), chip)
    text = compile_kernel(choice.kernel()).assembly
    used, count = assembly.resources(text), counting.count(choice)
    assert not any("atomic" in line.mnemonic for line in assembly.instructions(text))
    assert count.is_loop and (used.spills, used.scratch_bytes, count.bank_conflicts) == (0, 0, 0)
    return count, assembly.mix(count.body)


def others(mix):
    return mix.total() - mix["matrix"]


def test_mxfp4_on_gfx950():
    count, mix = counted("gfx950", "mxfp4", "mxfp4", 8192, 8192, 8192)
    assert others(mix) <= 0.81 * mix["matrix"]
    # A tile of 256 cubed is 128 products for each wave.
    assert sum(count.lines.values()) * count.tiles * 128 <= 640 * mix["matrix"]


def test_rows_of_scales_that_are_no_whole_words():
    _, mix = counted("gfx950", "mxfp4", "mxfp4", 8191, 8001, 2880)
    assert others(mix) <= 0.95 * mix["matrix"]


def test_waves_share_k_where_tiles_are_small():
    count, mix = counted("gfx950", "mxfp4", "mxfp4", 512, 4096, 4096)
    reads = sum(line.mnemonic == "ds_read_b128" for line in count.body)
    assert 0 < 64 * reads <= 32 * mix["matrix"] and 64 * mix["barrier"] <= 4 * mix["matrix"]


def test_mxfp4_on_gfx1250():
    count, mix = counted("gfx1250", "mxfp4", "mxfp4", 8192, 8192, 8192)
    products = {line.mnemonic for line in count.body if line.kind == "matrix"}
    assert products == {"v_wmma_scale_f32_32x16x128_f4"}
    assert others(mix) <= 1.5 * 2 * mix["matrix"]


@pytest.mark.parametrize(("m", "most"), [(1, 0.6), (512, 0.61)])
def test_gfx950_expands_a_weight_in_0_6_vector_instructions(m, most):
    count, mix = counted("gfx950", "bfloat16", "mxfp4", m, 8192, 28672 if m == 1 else 4096)
    weights = 2 * sum(line.mnemonic == "v_cvt_scalef32_pk_bf16_fp4" for line in count.body)
    assert 0 < mix["vector ALU"] + mix["accumulator move"] <= most * weights
    if m == 1:
        streamed = sum(x.text.endswith(" nt") for x in count.body if "dwordx4" in x.mnemonic)
        assert 32 * streamed == weights and count.launch.bound == "memory"


@pytest.mark.parametrize(
    ("chip", "a", "b"),
    [
        ("gfx942", "mxfp8_e4m3", "mxfp8_e4m3"),
        ("gfx950", "nvfp4", "nvfp4"),
        ("gfx1201", "bfloat16", "mxfp4"),
    ],
)
def test_the_matrix_unit_binds_where_the_chip_must_expand(chip, a, b):
    count, mix = counted(chip, a, b, 8192, 8192, 8192)
    assert mix["vector ALU"] + mix["accumulator move"] <= mix["matrix"] / 8
    assert count.launch.bound == "matrix unit"


@pytest.mark.parametrize("chip", ["gfx942", "gfx1201", "gfx1250"])
def test_one_row_keeps_enough_in_flight_to_fill_memory(chip):
    count, mix = counted(chip, "bfloat16", "mxfp4", 1, 8192, 28672)
    assert not {"barrier", "LDS read", "LDS write", "load to LDS"} & set(mix)
    assert count.launch.cycles["latency"] <= count.launch.cycles["memory"]


@pytest.mark.parametrize("chip", CHIPS)
def test_few_rows_take_one_launch(chip):
    """`test_few_rows.py` has that kernel's loop, and `test_plugin.py` what XLA adds."""
    pairs = [("bfloat16", "mxfp4"), ("nvfp4", "nvfp4"), ("fp8_1x128", "fp8_1x128")]
    for (a, b), (m, n, k) in itertools.product(pairs, [(1, 576, 7168), (16, 201088, 2880)]):
        kinds = FORMATS[a], FORMATS[b], BF16
        gathered = IndexedMatmul(*kinds, m, n, k, (1,), (32,), index_batch=(4,))
        for problem in (make_problem(a, b, m, n, k, BF16), gathered):
            assert selecting.select(problem, chip).route == "few rows"
