"""The simulator's matrix instructions, against AMD's emulator and AMD's calculator."""

import csv
import re
from pathlib import Path

import numpy as np
import pytest
from lanewise import run_lanes
from reference import RISING_PAIRS

from jax_mxmma._rocm.simulator import SimulationError, matrix, scalars
from jax_mxmma._rocm.simulator.targets import TARGETS

TESTS = Path(__file__).parents[1]
VECTORS = dict(np.load(TESTS / "data/register-vectors.npz"))
FORMS = sorted({key.rpartition("/")[0] for key in VECTORS})
TABLES = TESTS.parents[1] / "shared/data/layout-tables"
TYPES = {
    "e2m1": "f4E2M1FN",
    "e2m3": "f6E2M3FN",
    "e3m2": "f6E3M2FN",
    "e4m3": "f8E4M3FN",
    "e5m2": "f8E5M2",
}
SCALES = "vector<4xf8E8M0FNU>"


def vector(array, scalar):
    return f"vector<{array[0].nbytes * 8 // scalars.width(scalar)}x{scalar}>", array


def recorded(form):
    """The chip, MLIR's shape attributes, the operands, and the emulator's result."""
    chip, m, n, k, a, b = re.fullmatch(
        r"(\w+)/w\d+/\w+_(\d+)x(\d+)x(\d+)_(\w+)_(\w+)", form
    ).groups()
    arrays = {key.rpartition("/")[2]: VECTORS[key] for key in VECTORS if key.startswith(form + "/")}
    operands = {
        "a": vector(arrays["a"], TYPES.get(a, a)),
        "b": vector(arrays["b"], TYPES.get(b, b)),
        "c": vector(arrays["c"], "i32" if a == "i8" else "f32"),
    }
    for name in ("scale_a", "scale_b"):
        if name in arrays:
            operands[name] = SCALES, arrays[name]
    if "index" in arrays:
        operands["index"] = vector(arrays["index"], "i8")
    return chip, f"m = {m} : i32, n = {n} : i32, k = {k} : i32", operands, arrays["d"]


def apply(chip, op, attributes, operands, prelude="", **constants):
    """Runs one operation on `operands`, followed by the `constants` that `prelude` defines."""
    types = {name: type for name, (type, _) in operands.items()} | constants
    result, c = operands["c"]
    body = f"""{prelude}
        %result = "{op}"({", ".join("%" + name for name in types)}) <{{{attributes}}}>
            : ({", ".join(types.values())}) -> {result}"""
    return (
        run_lanes(chip, body, c[0].nbytes, operands)
        .outputs["result"]
        .view(c.dtype)
        .reshape(c.shape)
    )


def words(operands):
    """As the operations below the amdgpu dialect take them."""
    index = operands["index"][1]
    return operands | {
        "a": vector(operands["a"][1], "i32"),
        "b": vector(operands["b"][1], "i32"),
        "index": (f"i{8 * index.shape[1]}", index),
    }


def selectors(a=0, b=0):
    return f"scalesIdxA = {a} : i32, scalesIdxB = {b} : i32"


def halves(a=0, b=0):
    return f"a_first_scale_lane = {a} : i32, b_first_scale_lane = {b} : i32"


def with_index_sets(operands, roll=0):
    """A set holds two bits for each value of a lane."""
    set_bits = 2 * int(re.search(r"\d+", operands["a"][0])[0])
    index = np.roll(operands["index"][1], roll * set_bits // 8, axis=1)
    return operands | {"index": ("i32", index) if set_bits == 32 else vector(index, f"i{set_bits}")}


@pytest.mark.parametrize("form", FORMS)
def test_registers_match_the_emulator(form):
    chip, shape, operands, expected = recorded(form)
    if "scaled" in form and chip == "gfx950":
        actual = apply(chip, "amdgpu.scaled_mfma", f"{shape}, {selectors()}", operands)
    elif "scaled" in form:
        actual = apply(chip, "amdgpu.scaled_wmma", f"{shape}, {halves()}", operands)
    elif chip == "gfx950":
        actual = apply(chip, "amdgpu.sparse_mfma", shape, with_index_sets(operands))
    elif "i8" in form:
        signs = "signA = true, signB = true"
        actual = apply(chip, "rocdl.swmmac.i32.16x16x32.iu8", signs, words(operands))
    elif "x128" in form:
        call = (
            'intrin = "llvm.amdgcn.swmmac.f32.16x16x128.fp8.fp8", op_bundle_sizes = array<i32>, '
            "operandSegmentSizes = array<i32: 6, 0>"
        )
        prelude = "%reuse_a = arith.constant false  %reuse_b = arith.constant false"
        hints = {"reuse_a": "i1", "reuse_b": "i1"}
        actual = apply(chip, "llvm.call_intrinsic", call, words(operands), prelude, **hints)
    else:
        actual = apply(chip, "amdgpu.sparse_wmma", shape, operands)
    np.testing.assert_array_equal(actual, expected)


def test_selectors_pick_a_byte_for_each_operand():
    chip, shape, operands, expected = recorded("gfx950/w64/scaled_16x16x128_e4m3_e2m1")
    for name, byte in (("scale_a", 3), ("scale_b", 1)):
        operands[name] = SCALES, np.roll(operands[name][1], byte, axis=1)
    actual = apply(chip, "amdgpu.scaled_mfma", f"{shape}, {selectors(3, 1)}", operands)
    np.testing.assert_array_equal(actual, expected)


def test_scales_can_come_from_the_upper_half_of_the_wave():
    chip, shape, operands, expected = recorded("gfx1250/w32/scaled_16x16x128_e4m3_e2m1")
    operands["scale_b"] = SCALES, np.roll(operands["scale_b"][1], 16, axis=0)
    actual = apply(chip, "amdgpu.scaled_wmma", f"{shape}, {halves(b=16)}", operands)
    np.testing.assert_array_equal(actual, expected)


def test_abid_picks_an_index_set():
    chip, shape, operands, expected = recorded("gfx950/w64/sparse_16x16x32_f16_f16")
    actual = apply(
        chip, "amdgpu.sparse_mfma", f"{shape}, abid = 2 : i32", with_index_sets(operands, 2)
    )
    np.testing.assert_array_equal(actual, expected)


def fp4_ones(scale_a, scale_b):
    chip, shape, operands, _ = recorded("gfx950/w64/scaled_16x16x128_e2m1_e2m1")
    fills = {"a": 0x22, "b": 0x22, "c": 0, "scale_a": scale_a, "scale_b": scale_b}
    filled = {name: (type, np.full_like(x, fills[name])) for name, (type, x) in operands.items()}
    return chip, f"{shape}, {selectors()}", filled


@pytest.mark.parametrize(
    ("scales", "expected"), [((0, 254), 128), ((0, 120), 2.0**-127), ((255, 127), np.nan)]
)
def test_extreme_scales(scales, expected):
    chip, attributes, operands = fp4_ones(*scales)
    actual = apply(chip, "amdgpu.scaled_mfma", attributes, operands)
    np.testing.assert_array_equal(actual, np.float32(expected))


def constant_scales(codes):
    return f"""%bytes = arith.constant dense<{codes}> : vector<4xi8>
        %scale_a = vector.bitcast %bytes : vector<4xi8> to {SCALES}
        %scale_b = vector.bitcast %bytes : vector<4xi8> to {SCALES}"""


def test_constant_zero_scales_select_the_unscaled_instruction():
    chip, attributes, operands = fp4_ones(0, 0)
    assert not apply(chip, "amdgpu.scaled_mfma", attributes, operands).any()
    scales = {name: operands.pop(name)[0] for name in ("scale_a", "scale_b")}
    actual = apply(chip, "amdgpu.scaled_mfma", attributes, operands, constant_scales(0), **scales)
    np.testing.assert_array_equal(actual, 128)


def test_a_uniform_scale_word_with_different_bytes_is_refused_on_gfx1250():
    chip, shape, operands, _ = recorded("gfx1250/w32/scaled_16x16x128_e2m1_e2m1")
    scales = {name: operands.pop(name)[0] for name in ("scale_a", "scale_b")}
    prelude = constant_scales([127, 126, 127, 127])
    with pytest.raises(SimulationError, match="SGPR"):
        apply(chip, "amdgpu.scaled_wmma", f"{shape}, {halves()}", operands, prelude, **scales)


def test_the_traps_of_sparse_wmma_are_modelled():
    chip, shape, operands, signed = recorded("gfx1201/w32/sparse_16x16x32_i8_i8")
    unsigned = apply(chip, "rocdl.swmmac.i32.16x16x32.iu8", "", words(operands))
    assert (unsigned != signed).any()
    np.testing.assert_array_equal(apply(chip, "amdgpu.sparse_wmma", shape, operands), unsigned)
    with pytest.raises(SimulationError, match="cannot lower clamp"):
        apply(chip, "amdgpu.sparse_wmma", f"{shape}, clamp", operands)

    chip, shape, operands, _ = recorded("gfx1250/w32/sparse_16x16x128_e4m3_e4m3")
    operands["index"] = vector(operands["index"][1][:, :4], "i8")
    with pytest.raises(SimulationError, match=r"index has 16 elements a lane, but .* reads 32"):
        apply(chip, "amdgpu.sparse_wmma", shape, operands)


def test_fp8_is_the_fnuz_kind_on_gfx942():
    _, shape, operands, ocp = recorded("gfx950/w64/sparse_16x16x64_e4m3_e5m2")
    operands = with_index_sets(operands)
    with pytest.raises(SimulationError, match="gfx942 would read f8E4M3FN as"):
        apply("gfx942", "amdgpu.sparse_mfma", shape, operands)
    for name, scalar in (("a", "f8E4M3FNUZ"), ("b", "f8E5M2FNUZ")):
        codes = operands[name][1]
        operands[name] = vector(np.where(codes == 0x80, 0, codes), scalar)  # Not -0 but NaN.
    c = operands["c"][1]
    # Each bias is larger by one.
    actual = apply("gfx942", "amdgpu.sparse_mfma", shape, operands)
    np.testing.assert_array_equal(actual - c, (ocp - c) / 4)


def read_table(name):
    with open(TABLES / name) as file:
        return list(csv.DictReader(file))


def to_registers(table, operand, codes, bits, wave_size, rng):
    """Places a matrix of codes where the calculator says, among noise."""
    cells = [cell for cell in table if cell["operand"] == operand]
    row, column, lane, bit, width = (
        np.array([int(cell[key]) for cell in cells])
        for key in ("row", "col", "lane", "bit", "width")
    )
    stream = rng.integers(0, 2, (wave_size, (bit + width).max()), np.uint8)
    count = width[0] // bits
    for member in range(count):
        code = codes[row, column // count + member].astype(np.int64)
        for place in range(bits):
            stream[lane, bit + member * bits + place] = code >> place & 1
    return np.packbits(stream, axis=-1, bitorder="little")


@pytest.mark.skipif(not TABLES.is_dir(), reason=f"AMD's layout tables are not at {TABLES}")
def test_every_form_agrees_with_the_calculator(rng):
    entries = read_table("index.csv")
    assert len(entries) == 58
    for entry in entries:
        target = TARGETS["gfx942" if entry["arch"] == "cdna3" else "gfx1201"]
        _, stem, accumulator, shape, *types = entry["instruction"].split("_")
        m, n, k = map(int, shape.split("x"))
        a_type, b_type = target.scalar(types[0]), target.scalar(types[-1])
        sparse, wave_size = stem.startswith("s"), int(entry["wave"])
        form = matrix.Form(target.family, wave_size, m, n, k, a_type, b_type, accumulator, sparse)
        inputs, results = read_table(entry["inputs"]), read_table(entry["accumulator"])

        def place(table, operand, values, scalar, wave_size=wave_size):
            codes = values if scalar[0] == "i" else scalars.encode(values.astype(float), scalar)
            return to_registers(table, operand, codes, scalars.width(scalar), wave_size, rng)

        a, b, c = (rng.integers(-3, 4, size) for size in ((m, k >> sparse), (k, n), (m, n)))
        dense, index = a, None
        if sparse:
            nibbles = rng.choice(RISING_PAIRS, (m, k // 4))
            positions = np.stack([nibbles & 3, nibbles >> 2], axis=-1).reshape(m, -1)
            index = place(inputs, "I", positions, "i2")
            dense = np.zeros((m, k), int)
            np.put_along_axis(dense, np.arange(k // 2) // 2 * 4 + positions, a, axis=1)
        registers = place(inputs, "A", a, a_type), place(inputs, "B", b, b_type)
        actual = matrix.execute(form, *registers, place(results, "D", c, accumulator), index)
        expected = place(results, "D", c + dense @ b, accumulator)
        np.testing.assert_array_equal(actual, expected, err_msg=str(entry))

        # A product cannot see a renumbering of k, so compare B's places themselves too.
        layout = matrix.b_layout(form)
        for cell in (cell for cell in inputs if cell["operand"] == "B"):
            where = divmod(layout[int(cell["col"]), int(cell["row"])], n * k // wave_size)
            assert where == (int(cell["lane"]), int(cell["bit"]) // int(cell["width"])), entry
