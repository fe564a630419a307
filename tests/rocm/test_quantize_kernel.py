"""What the quantising kernel costs, how far it reaches, and how it is launched and inspected."""

import collections
import functools
import itertools
import re

import jax
import numpy as np
import pytest
from quantizing import CHIPS, assert_same_bytes, on_chip, random_inputs
from test_gemm_large import zeros_then

import jax_mxmma as mx
from jax_mxmma.__main__ import main
from jax_mxmma._backends import extension, rocm
from jax_mxmma._core.formats import BF16, F16, F32, FORMATS
from jax_mxmma._core.rounding import Peaks, Quantize, Rotation, Rounding
from jax_mxmma._rocm.hardware import chips
from jax_mxmma._rocm.kernels.quantizer.kernel import generate
from jax_mxmma._rocm.kernels.quantizer.tiling import RUN, Tiling
from jax_mxmma._rocm.simulator import memory, simulate
from jax_mxmma._rocm.toolchain import assembly
from jax_mxmma._rocm.toolchain.compiler import compile_kernel

MXFP4, MXFP6, NVFP4 = (Rounding(FORMATS[name]) for name in ("mxfp4", "mxfp6_e2m3", "nvfp4"))
MXFP8 = Rounding(FORMATS["mxfp8_e4m3"], "rceil")
UNBIASED = Rounding(FORMATS["mxfp4"], "rceil", Rotation(32, 2), stream=0)
FP8_ROW, INT4 = (Rounding(FORMATS[name]) for name in ("fp8_row", "int4_1x128_bf16"))
# Each with the most vector instructions for each element, on the chips in the order of `CHIPS`.
REAL = {
    "mxfp4 rows": (Quantize(BF16, (8192, 8192), MXFP4), (3.2, 4, 13.5, 13.5)),
    "mxfp8 both": (Quantize(BF16, (8192, 2880), MXFP8, MXFP8), (9.3, 8, 25, 10.5)),
    "mxfp6 columns": (Quantize(F32, (2880, 5760), None, MXFP6), (4.5, 5, 14.5, 15)),
    "unbiased both": (Quantize(BF16, (2880, 5760), UNBIASED, UNBIASED), (38, 39, 39, 41)),
    "nvfp4 rows": (Quantize(F16, (8192, 2880), NVFP4, has_peaks=True), (13, 13.5, 22, 24.5)),
    "fp8_row": (Quantize(BF16, (8192, 8192), FP8_ROW, finds_peaks=True), (10.5, 10, 18, 12)),
    "int4 rows": (Quantize(BF16, (8192, 8192), INT4), (14.5, 14, 14.5, 16)),
    "peaks both": (Peaks(BF16, (8192, 8192), NVFP4, NVFP4), (6, 6, 7, 6.5)),
}
every_real_kernel = pytest.mark.parametrize(
    ("name", "chip"), [(name, chip) for name in REAL for chip in CHIPS]
)


def zeros(kernel):
    return {x.name: np.zeros(x.nbytes, np.uint8) for x in kernel.inputs}


@every_real_kernel
def test_the_assembly_is_short_and_never_spills(name, chip):
    problem, limits = REAL[name]
    text = compile_kernel(generate(problem, chip)).assembly
    used, lines = assembly.resources(text), assembly.instructions(text)
    assert (used.spills, used.scratch_bytes) == (0, 0)
    assert 3 * used.lds_bytes <= chips.CHIPS[chip].unit_lds_bytes
    assert assembly.mix(lines)["vector ALU"] / RUN <= limits[CHIPS.index(chip)]
    assert ".amdhsa_float_denorm_mode_32 3" in text  # Subnormals are kept.
    # A descriptor in vector registers would cost a loop for each access.
    assert sum(x.mnemonic.startswith("s_cbranch") for x in lines) == isinstance(problem, Peaks)
    # Only scales, peaks and the key's words are narrower than 16 bytes.
    accesses = [x.mnemonic for x in lines if x.kind in ("load", "store")]
    narrow = [x for x in accesses if not x.endswith(("dwordx4", "b128"))]
    assert len(narrow) == sum(bool(re.search("scale|key|origin", x)) for x in problem.buffers) + (
        len(problem.outputs) if isinstance(problem, Peaks) else 0
    )


@pytest.mark.unsampled
@pytest.mark.parametrize(
    "problem", [REAL["mxfp8 both"][0], Quantize(BF16, (8192, 8192), MXFP6, NVFP4, has_peaks=True)]
)
def test_gfx950_leaves_a_gap_between_conversions_into_one_word(problem):
    lines = assembly.instructions(compile_kernel(generate(problem, "gfx950")).assembly)
    targets = [re.match(r"v_cvt_scalef32_pk_\w+_f32 v\d+,", x.text) for x in lines]
    assert any(targets)
    assert not any(x and y and x[0] == y[0] for x, y in itertools.pairwise(targets))


@every_real_kernel
def test_accesses_are_coalesced_and_free_of_bank_conflicts(name, chip, monkeypatch):
    sectors = collections.defaultdict(list)
    starts = memory.GlobalMemory._starts

    def record(self, lanes, access):
        for wave in np.split(np.where(access.enabled, access.address, -1), lanes.active.shape[1]):
            sectors[self.name] += [*np.unique(wave[wave >= 0] // 32, return_counts=True)[1]]
        return starts(self, lanes, access)

    monkeypatch.setattr(memory.GlobalMemory, "_starts", record)
    problem = REAL[name][0]
    kernel = generate(problem, chip)
    assert simulate(kernel, zeros(kernel), workgroups=[0]).bank_conflicts == 0
    for buffer in {"x", "rows", "columns"} & problem.buffers.keys():
        # Each instruction of a wave takes all eight words of a 32-byte sector, unless a line of
        # FP6 starts or ends halfway through one.
        share = np.mean(sectors[buffer]) / 8
        assert share == 1 or ("mxfp6" in name and buffer != "x" and share >= 0.75), buffer


def test_without_its_gaps_a_tile_has_bank_conflicts(monkeypatch):
    monkeypatch.setattr(Tiling, "address", lambda self, row, byte: row * self.width * 2 + byte)
    for directions in ((MXFP4, None), (None, MXFP4)):
        kernel = generate.__wrapped__(Quantize(BF16, (128, 256), *directions), "gfx950")
        assert simulate(kernel, zeros(kernel)).bank_conflicts > 0


def test_both_directions_come_from_one_read():
    kernel = generate(Quantize(BF16, (2, 130, 70), MXFP4, MXFP8), "gfx950")
    assert simulate(kernel, zeros(kernel)).bytes_read == {"x": 2 * 130 * 70 * 2}


def test_groups_of_rows_come_from_one_read(rng):
    problem = Quantize(BF16, (130, 70), MXFP4, MXFP8, runs=9)
    read = simulate(generate(problem, "gfx950"), random_inputs(rng, problem)).bytes_read
    assert read["x"] == 130 * 70 * 2


@pytest.mark.parametrize("chip", CHIPS)
def test_cuts_leave_descriptors_in_scalar_registers(chip):
    problem = Quantize(BF16, (8192, 2880), MXFP8, MXFP8, runs=288)
    text = compile_kernel(generate(problem, chip)).assembly
    assert assembly.resources(text).spills == 0 and "s_cbranch" not in text


@pytest.mark.parametrize(
    ("format", "shape", "axis", "launches"),
    [
        ("fp8_row", (3, 5000), 1, 1),
        ("fp8_row", (2, 40000), 1, 2),
        ("int8_row", (300, 20), 0, 2),
        ("fp8_tensor", (4, 900), 1, 1),
        ("fp8_tensor", (300, 200), 1, 2),
    ],
)
def test_a_line_that_fits_a_workgroup_needs_no_first_pass(rng, format, shape, axis, launches):
    x = rng.normal(size=shape).astype(np.float32) * np.float32(rng.uniform(0.1, 9, shape[1:]))
    ours, plain = (
        jax.jit(functools.partial(mx.quantize, format=format, axis=axis, implementation=name))
        for name in ("simulate:gfx950", "xla")
    )
    assert ours.lower(x).as_text().count("custom_call") == launches
    assert_same_bytes(*(dict(enumerate(jax.tree.leaves(run(x)))) for run in (ours, plain)))


@pytest.mark.parametrize(
    ("chip", "shape", "directions"),
    [
        ("gfx950", (1 << 20 | 5, 4128), (MXFP8, MXFP8)),
        ("gfx1250", (70000, 256, 256), (MXFP8, MXFP8)),
        ("gfx942", (1, (1 << 31) - 253), (MXFP6, None)),
        ("gfx1201", ((1 << 27) + 3, 40), (MXFP8, None)),
    ],
)
def test_the_last_tile_of_more_than_4_gib(rng, chip, shape, directions):
    problem = Quantize(F32, shape, *directions)
    kernel, dies = generate(problem, chip), chips.CHIPS[chip].dies
    corner = rng.normal(size=(1, (shape[-1] - 1) % 32 + 1)).astype(np.float32)
    inputs = {"x": zeros_then(corner, problem.inputs["x"].nbytes)}
    assert inputs["x"].nbytes > 4 << 30
    result = simulate(kernel, inputs, workgroups=[kernel.grid[0] // dies * dies - 1])
    tall = np.pad(corner, [((shape[-2] - 1) % 32, 0), (0, 0)])
    expected = on_chip(problem.resized({"x": tall.shape}), {"x": tall}, chip)
    ends = {
        name: x.reshape(-1, x.shape[-1])[-len(expected[name]) :, -expected[name].shape[1] :]
        for name, x in result.outputs.items()
    }
    assert_same_bytes(ends, expected)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((1 << 31, 32), r"fewer than 2\^31 rows"),
        ((1 << 19, 1 << 19), r"fewer than 2\^32 threads"),
        ((128, 1 << 24), "x has rows of 33554432 bytes; .* 128 of them to span less than 2 GiB"),
        ((1 << 25, 128), "columns has rows of 33554432 bytes"),
    ],
)
def test_a_matrix_that_is_too_large_is_refused(shape, message):
    with pytest.raises(mx.UnsupportedError, match=message):
        generate(Quantize(BF16, shape, None, MXFP8), "gfx950")


@pytest.mark.parametrize(
    "problem", [Quantize(F16, (3, 37, 51), MXFP8, UNBIASED), REAL["peaks both"][0]]
)
def test_a_problem_is_one_launch_and_nothing_else(problem, monkeypatch):
    monkeypatch.setattr(rocm, "devices", list)
    monkeypatch.setenv("JAX_MXMMA_CHIP", "gfx950")
    lower = rocm.LOWERINGS[type(problem)].function
    traced = jax.jit(lambda x: lower(problem, x, None)).trace(
        extension.result_types(problem.inputs.values())
    )
    text = traced.lower(lowering_platforms=("rocm",)).as_text()
    assert re.findall(r"stablehlo\.(\w+)", text) == ["custom_call"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--rows mxfp4 --columns mxfp8,rceil,rotated", "v_cvt_scalef32_pk_fp4_f32"),
        ("--chip gfx1201 --columns mxfp8 --input float32", "v_cvt_pk_fp8_f32"),
        ("--rows nvfp4,stochastic --peaks", "peaks_bf16_rows_nvfp4"),
        ("--chip gfx942 --rows fp8_128x128 --columns fp8_1x128,rotated", "ds_swizzle_b32"),
        ("--rows fp8_row", "ds_swizzle_b32"),
        ("--columns int8_row --peaks", "peaks_bf16_columns_int8_row"),
    ],
)
def test_the_kernel_command_prints_it(tmp_path, capsys, options, expected):
    assert main(["kernel", "--shape", "300,500", *options.split(), "--out", str(tmp_path)]) == 0
    assert expected in (tmp_path / "kernel.s").read_text()
    assert re.search(r"for each element read\n.*\nbank conflicts  0 ", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--shape 8,32", "for a product, expected M,N,K"),
        ("--shape 8,8,32 --peaks", "expected --rows or --columns"),
        ("--shape 8,8,32 --rows mxfp4", "to quantise, expected M,K"),
        ("--shape 8,32 --rows mxfp4 --a mxfp8", "--a is for products"),
        ("--shape 8,32 --rows int8", "the format of --rows is 'int8'"),
        ("--shape 8,32 --columns mxfp4,up", "a word of --columns is 'up'; expected 'floor'"),
        ("--shape 8,32 --rows mxfp4 --peaks", "a format with a global scale"),
        ("--shape 8,99999 --rows int4_row", "spans more than a quantising workgroup holds"),
        ("--shape 99,99 --rows fp8_128x128 --input float32 --chip gfx942", "does not fit"),
    ],
)
def test_the_kernel_command_explains_bad_options(capsys, options, message):
    assert main(["kernel", *options.split()]) == 2
    assert message in capsys.readouterr().err
