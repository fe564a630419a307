"""LLVM leaves the gaps that the ISA guides ask for, in each kind of kernel."""

import re

import hazards
import pytest
from simulated import generate, make_problem

from jax_mxmma._core.formats import BF16, FORMATS
from jax_mxmma._core.rounding import Quantize, Rounding
from jax_mxmma._rocm.config import KernelConfig
from jax_mxmma._rocm.kernels import selecting
from jax_mxmma._rocm.kernels.expanded import expander
from jax_mxmma._rocm.kernels.quantizer.kernel import generate as generate_quantizer
from jax_mxmma._rocm.toolchain.compiler import compile_kernel

CHIPS = ["gfx942", "gfx950", "gfx1201", "gfx1250", "gfx1250-strict"]
# The formats, and a configuration.
PRODUCTS = {
    "staged": ("mxfp4", "mxfp4", "tile_m=64,tile_n=64,stages=2"),
    "waves along K": ("bfloat16", "mxfp4", "tile_m=32,tile_n=32,waves_m=1,waves_n=2,waves_k=2"),
    "float32 scales": ("fp8_1x128", "fp8_1x128", "tile_m=32,tile_n=32"),
    "few rows": ("bfloat16", "nvfp4", "few_rows=True"),
    "expanded": ("bfloat16", "mxfp6_e3m2", "expand=b"),
    "integers": ("bfloat16", "uint4_1x32_offset", "tile_m=32,tile_n=32"),
    "integers in few rows": ("bfloat16", "uint4_1x64_f16_offset", "few_rows=True"),
    "sparse": ("int8", "int8", "tile_m=32,tile_n=32"),
}


def assemblies(kind, chip):
    if kind == "quantising":
        roundings = (Rounding(FORMATS[name]) for name in ("mxfp8_e4m3", "mxfp4"))
        kernels = [generate_quantizer(Quantize(BF16, (256, 256), *roundings), chip)]
    else:
        a, b, config = PRODUCTS[kind]
        problem = make_problem(a, b, 13, 61, 2880, sparse=kind == "sparse")
        choice = selecting.select(problem, chip, KernelConfig.parse(config))
        kernels = [choice.kernel()]
        if kind == "expanded":
            kernels.append(expander.generate(choice.expansion))
    return [compile_kernel(kernel).assembly for kernel in kernels]


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("kind", [*PRODUCTS, "quantising"])
def test_no_instruction_comes_too_soon(kind, chip):
    for assembly in assemblies(kind, chip):
        assert not hazards.find(assembly, chip)


@pytest.mark.unsampled
@pytest.mark.parametrize("chip", ["gfx950", "gfx1250"])
def test_a_kernel_without_its_no_ops_is_reported(chip):
    (assembly,) = assemblies("few rows", chip)
    assert not hazards.find(assembly, chip)
    assert hazards.find(re.sub(r"\t[sv]_nop.*\n", "", assembly), chip)


@pytest.mark.unsampled
def test_a_tensor_load_is_not_taken_for_part_of_a_gap():
    config = KernelConfig(tile_m=64, tile_n=64, waves_m=2, waves_n=2, stages=2, split_k=1)
    kernel = generate(make_problem("fp8_1x128", "fp8_1x128", 61, 64, 928), "gfx1250", config)
    assembly = compile_kernel(kernel).assembly
    assert not hazards.find(assembly, "gfx1250")
    # Since the last matrix instruction, each load has had a no-op that LLVM did not count.
    events = re.findall(r"ASMSTART\s+(v_nop)|\t(tensor_load|v_wmma)", assembly)
    text = " ".join(map("".join, events))
    assert text.count("v_nop tensor_load") == text.count("tensor_load") > 4
    load, writer = "tensor_load_to_lds s[0:3], s[4:11]", "v_mov_b32 v9, 0"
    assert hazards.find("\n\t".join(["", WMMA, *["v_nop"] * 3, load, writer]), "gfx1250")


MFMA = "v_mfma_f32_16x16x16_bf16 v[0:3], v[4:5], v[6:7], v[8:11]"
WMMA = "v_wmma_f32_16x16x32_bf16 v[0:7], v[8:15], v[16:23], v[0:7]"
TO_FP4 = "v_cvt_scalef32_pk_fp4_f32 v0, v1, v2, v3"


@pytest.mark.unsampled
@pytest.mark.parametrize(
    "chip, first, gap, second",
    [
        ("gfx942", MFMA, 7, "v_mov_b32 v20, v3"),
        ("gfx950", MFMA, 8, "ds_write_b32 v20, v3"),
        ("gfx942", MFMA, 3, "v_mov_b32 v8, 0"),
        ("gfx942", "v_mov_b32 v4, 0", 2, MFMA),
        ("gfx950", "v_readfirstlane_b32 s5, v0", 5, "buffer_load_dword v0, v1, s[4:7], 0 offen"),
        ("gfx950", "s_mov_b32 m0, s0", 1, "buffer_load_dword v1, s[4:7], 0 offen lds"),
        ("gfx942", "buffer_store_dwordx4 v[0:3], v4, s[4:7], 0 offen", 2, "v_mov_b32 v2, 0"),
        ("gfx950", TO_FP4, 1, f"{TO_FP4} op_sel:[0,0,1,0]"),
        ("gfx1201", WMMA, 1, "v_wmma_f32_16x16x16_bf16 v[24:31], v[0:3], v[16:19], 0"),
        ("gfx1250", WMMA, 4, "v_dual_mov_b32 v30, 0 :: v_dual_mov_b32 v9, 0"),
    ],
)
def test_a_gap_is_needed_round_a_loop_too(chip, first, gap, second):
    def loop(count):
        lines = [second, *["v_nop"] * 20, first, *["v_nop"] * count, "s_cbranch_scc1 .LBB0_1"]
        return "\n\t".join([".LBB0_1:", *lines, "s_endpgm"])

    least = gap - chip.startswith("gfx9")  # There the branch counts.
    assert not hazards.find(loop(least), chip)
    assert hazards.find(loop(least - 1) if least else f"\t{first}\n\t{second}", chip)


@pytest.mark.unsampled
def test_a_result_that_was_replaced_needs_no_gap():
    first, second = MFMA, "v_mfma_f32_16x16x16_bf16 v[20:23], v[12:13], v[6:7], v[2:5]"
    between = "v_mfma_f32_16x16x16_bf16 v[2:5], v[12:13], v[6:7], v[0:3]"
    assert hazards.find(f"\t{first}\n\t{second}", "gfx942")
    assert not hazards.find(f"\t{first}\n\t{between}\n\t{second}", "gfx942")
