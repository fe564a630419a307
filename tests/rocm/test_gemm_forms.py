"""Every matrix instruction compiles to itself, and computes a ragged product in the simulator."""

import itertools
import re

import ml_dtypes
import numpy as np
import pytest
from simulated import check_product, generate, make_problem, product

from jax_mxmma._rocm.config import KernelConfig
from jax_mxmma._rocm.hardware.chips import CHIPS
from jax_mxmma._rocm.hardware.instructions import INSTRUCTIONS
from jax_mxmma._rocm.simulator import simulate
from jax_mxmma._rocm.toolchain import assembly
from jax_mxmma._rocm.toolchain.compiler import compile_kernel

# In the order of the hardware's format codes, and as gfx1250's assembly names them.
MX = {
    "mxfp8_e4m3": "FP8",
    "mxfp8_e5m2": "BF8",
    "mxfp6_e2m3": "FP6",
    "mxfp6_e3m2": "BF6",
    "mxfp4": "FP4",
}
PLAIN = {
    "f32": "float32",
    "f16": "float16",
    "bf16": "bfloat16",
    "fp8": "float8_e4m3fn",
    "bf8": "float8_e5m2",
    "i8": "int8",
    "iu8": "int8",
    "iu4": "int4",
}
FP8 = "{fp8_fp8,fp8_bf8,bf8_fp8,bf8_bf8}"
CDNA = """
    mfma_f32_{16x16x4,32x32x2}_f32 mfma_f32_{16x16x16,32x32x8}_{f16,bf16}
    mfma_i32_{16x16x32,32x32x16}_i8
    smfmac_f32_{16x16x32,32x32x16}_{f16,bf16} smfmac_i32_{16x16x64,32x32x32}_i8
"""
CDNA3 = "mfma_f32_{16x16x32,32x32x16}_fp8_fp8 smfmac_f32_{16x16x64,32x32x32}_fp8_fp8"
CDNA4 = f"""
    mfma_f32_{{16x16x32,32x32x16}}_{{f16,bf16}} mfma_f32_{{16x16x32,32x32x16}}_{FP8}
    mfma_i32_{{16x16x64,32x32x32}}_i8 smfmac_i32_{{16x16x128,32x32x64}}_i8
    smfmac_f32_{{16x16x64,32x32x32}}_{{f16,bf16}}
    smfmac_f32_{{16x16x64,32x32x32,16x16x128,32x32x64}}_{FP8}
"""
RDNA4 = f"""
    wmma_{{f32,f16}}_16x16x16_f16 wmma_{{f32,bf16}}_16x16x16_bf16 wmma_f32_16x16x16_{FP8}
    wmma_i32_16x16x16_iu8 wmma_i32_16x16x32_iu4
    swmmac_{{f32,f16}}_16x16x32_f16 swmmac_{{f32,bf16}}_16x16x32_bf16 swmmac_f32_16x16x32_{FP8}
    swmmac_i32_16x16x32_{{iu8,iu4}} swmmac_i32_16x16x64_iu4
"""
GFX1250 = f"""
    wmma_f32_16x16x4_f32 wmma_{{f32,f16}}_16x16x32_f16 wmma_{{f32,bf16}}_16x16x32_bf16
    wmma_{{f32,f16}}_16x16x{{64,128}}_{FP8} wmma_i32_16x16x64_iu8
    swmmac_{{f32,f16}}_16x16x64_f16 swmmac_{{f32,bf16}}_16x16x64_bf16
    swmmac_{{f32,f16}}_16x16x128_{FP8} swmmac_i32_16x16x128_iu8
"""


def expand(patterns):
    """Expands braces as a shell does."""
    return [
        "v_" + "".join(parts)
        for pattern in patterns.split()
        for parts in itertools.product(*(part.split(",") for part in re.split("[{}]", pattern)))
    ]


UNSCALED = [
    (chip, wave_size, mnemonic)
    for chip, wave_size, patterns in [
        ("gfx942", 64, CDNA + CDNA3),
        ("gfx950", 64, CDNA + CDNA4),
        ("gfx1201", 32, RDNA4),
        ("gfx1201", 64, RDNA4),
        ("gfx1250", 32, GFX1250),
    ]
    for mnemonic in expand(patterns)
]
SCALED_MFMA = expand("mfma_scale_f32_{16x16x128,32x32x64}_f8f6f4")
SCALED_WMMA = expand("wmma_{scale,scale16}_f32_{16x16x128_f8f6f4,32x16x128_f4}")


def is_sparse(mnemonic):
    return mnemonic.startswith(("v_smfmac", "v_swmmac"))


def formats(mnemonic):
    types = mnemonic.split("_")[4:]
    return PLAIN[types[0]], PLAIN[types[-1]]


def run_form(chip, mnemonic, first, second, **fields):
    """Returns the kernel's matrix instructions. Their first operand is the problem's `b`."""
    m, n, k = map(int, re.search(r"(\d+)x(\d+)x(\d+)", mnemonic).groups())
    depth = 96 if k < 32 else 2 * k + 32
    problem = make_problem(second, first, n + 3, 2 * m + 5, depth, sparse=is_sparse(mnemonic))
    config = KernelConfig(instruction=mnemonic, **{"tile_m": n, "tile_n": 2 * m} | fields)
    accumulator = mnemonic.split("_")[2]
    # A 16-bit accumulator is rounded after each instruction.
    is_narrow = accumulator in ("f16", "bf16")
    tolerance = 2 * float(ml_dtypes.finfo(PLAIN[accumulator]).eps) if is_narrow else 1e-5
    check_product(problem, chip, config, tolerance)
    text = compile_kernel(generate(problem, chip, config)).assembly
    # A pointer for each buffer, and no hidden argument.
    assert int(re.search(r"\.kernarg_segment_size: +(\d+)", text)[1]) == 8 * len(problem.buffers)
    if chip.startswith("gfx120"):
        assert re.search(r"\.wavefront_size: +(\d+)", text)[1] == str(fields.get("wave_size", 32))
    found = [each for each in assembly.instructions(text) if each.kind == "matrix"]
    assert {each.mnemonic.removesuffix("_e64") for each in found} == {mnemonic}
    return [each.text for each in found]


def modifier(name, lines, default=None):
    """The values that a modifier takes."""
    return {
        found[1] if (found := re.search(rf" {name}:(\S+)", line)) else default for line in lines
    }


def operands(line):
    return [operand.split()[0] for operand in re.sub(r"/\*.*?\*/", "", line).split(", ")[1:]]


def test_these_tests_cover_the_instruction_table():
    tested = {(CHIPS[chip].family, wave_size, name) for chip, wave_size, name in UNSCALED}
    tested |= {("cdna4", 64, name) for name in SCALED_MFMA}
    tested |= {("cdna5", 32, name) for name in SCALED_WMMA}
    rows = [(family, row) for family, rows in INSTRUCTIONS.items() for row in rows]
    assert {row.mnemonic for row in INSTRUCTIONS["cdna5-strict"]} < {name for *_, name in tested}
    rows = [(family, row) for family, row in rows if family != "cdna5-strict"]
    assert tested == {(family, row.wave_size, row.mnemonic) for family, row in rows}


@pytest.mark.parametrize(("chip", "wave_size", "mnemonic"), UNSCALED)
def test_unscaled_form(chip, wave_size, mnemonic):
    lines = run_form(chip, mnemonic, *formats(mnemonic), wave_size=wave_size)
    assert modifier("neg_lo", lines) == {"[1,1,0]" if "_iu" in mnemonic else None}
    assert not any("clamp" in line or "reuse" in line for line in lines)


@pytest.mark.parametrize("wave_size", [32, 64])
@pytest.mark.parametrize("mnemonic", expand("wmma_f32_16x16x16_f16 swmmac_i32_16x16x64_iu4"))
def test_gfx1200_has_the_forms_of_gfx1201(mnemonic, wave_size):
    run_form("gfx1200", mnemonic, *formats(mnemonic), wave_size=wave_size)


@pytest.mark.parametrize("mnemonic", SCALED_MFMA)
@pytest.mark.parametrize(("first", "second"), list(itertools.product(MX, MX)))
def test_every_pair_on_gfx950(mnemonic, first, second):
    lines = run_form("gfx950", mnemonic, first, second)
    assert modifier("cbsz", lines, "0") == {str(list(MX).index(first))}
    assert modifier("blgp", lines, "0") == {str(list(MX).index(second))}


def assert_scales_in_vector_registers(lines):
    """Of a scalar register, only the low byte would count."""
    assert {operand[0] for line in lines for operand in operands(line)[3:5]} == {"v"}


@pytest.mark.parametrize(("first", "second"), list(itertools.product(MX, MX)))
def test_every_pair_on_gfx1250(first, second):
    lines = run_form("gfx1250", "v_wmma_scale_f32_16x16x128_f8f6f4", first, second)
    assert modifier("matrix_a_fmt", lines, "MATRIX_FMT_FP8") == {f"MATRIX_FMT_{MX[first]}"}
    assert modifier("matrix_b_fmt", lines, "MATRIX_FMT_FP8") == {f"MATRIX_FMT_{MX[second]}"}
    assert_scales_in_vector_registers(lines)


@pytest.mark.parametrize("mnemonic", SCALED_WMMA)
def test_fp4_with_either_kind_of_scale_on_gfx1250(mnemonic):
    format = "nvfp4" if "scale16" in mnemonic else "mxfp4"
    lines = run_form("gfx1250", mnemonic, format, format)
    expected = {"MATRIX_SCALE_FMT_E4M3" if format == "nvfp4" else None}
    assert modifier("matrix_a_scale_fmt", lines) == expected
    assert modifier("matrix_b_scale_fmt", lines) == expected
    assert_scales_in_vector_registers(lines)


INTEGER_FORMS = [form for form in UNSCALED if "_iu" in form[2]]


@pytest.mark.parametrize(("chip", "wave_size", "mnemonic"), INTEGER_FORMS)
@pytest.mark.parametrize("signs", [(0, 0), (0, 1), (1, 0)], ids=["uu", "us", "su"])
def test_unsigned_integers(chip, wave_size, mnemonic, signs):
    first, second = (("" if sign else "u") + f"int{mnemonic[-1]}" for sign in signs)
    lines = run_form(chip, mnemonic, first, second, wave_size=wave_size)
    assert modifier("neg_lo", lines, "[0,0,0]") == {"[{},{},0]".format(*signs)}


@pytest.mark.parametrize(("chip", "wave_size", "mnemonic"), INTEGER_FORMS)
def test_clamp_reaches_the_instruction(chip, wave_size, mnemonic):
    lines = run_form(chip, mnemonic, *formats(mnemonic), wave_size=wave_size, clamp=True)
    assert all(" clamp" in line for line in lines)
    assert modifier("neg_lo", lines) == {"[1,1,0]"}


@pytest.mark.parametrize("sparse", [False, True])
def test_clamp_saturates_a_sum_that_otherwise_wraps(sparse):
    kept = 33280
    problem = make_problem("uint8", "uint8", 1, 1, kept * (1 + sparse), sparse=sparse)
    fills = {"a": 255, "b": 255, "b_index": 0x44}
    buffers = {name: np.full(x.shape, fills[name], np.uint8) for name, x in problem.inputs.items()}
    for clamp, expected in ((True, 2**31 - 1), (False, kept * 255**2 - 2**32)):
        result = simulate(generate(problem, "gfx1250", KernelConfig(clamp=clamp)), buffers)
        assert product(problem, result).item() == expected


@pytest.mark.parametrize(
    "mnemonic", expand("swmmac_{f32_16x16x128_fp8_bf8,f16_16x16x128_bf8_fp8,i32_16x16x128_iu8}")
)
def test_eight_bit_sparse_forms_on_gfx1250_get_both_halves_of_their_index(mnemonic):
    """The simulator has checked the upper half's bits; MLIR's own operation would not load it."""
    for line in run_form("gfx1250", mnemonic, *formats(mnemonic)):
        low, high = re.fullmatch(r"v\[(\d+):(\d+)\]", operands(line)[2]).groups()
        assert int(high) == int(low) + 1


@pytest.mark.parametrize(
    "mnemonic", expand("swmmac_{f32_16x16x64_bf16,f32_16x16x128_fp8_bf8,i32_16x16x128_iu8}")
)
@pytest.mark.parametrize(("tile_m", "expected"), [(64, "matrix_a_reuse"), (16, "matrix_b_reuse")])
def test_a_reuse_hint_is_followed_by_the_same_operand(mnemonic, tile_m, expected):
    one_wave = {"tile_m": tile_m, "tile_n": 64, "waves_m": 1, "waves_n": 1}
    lines = run_form("gfx1250", mnemonic, *formats(mnemonic), reuse=True, **one_wave)
    assert any(expected in line for line in lines)
    for line, following in itertools.pairwise([*lines, "end, none, none"]):
        for position, hint in enumerate(("matrix_a_reuse", "matrix_b_reuse")):
            assert hint not in line or operands(line)[position] == operands(following)[position]
