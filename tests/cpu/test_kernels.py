"""Every route of every instruction set, on both sides of the sizes at which it is chosen."""

import itertools
import os
from unittest import mock

import jax
import numpy as np
import pytest
from reference import (
    INTEGERS,
    PLAIN,
    SCALED,
    assert_product,
    decode,
    densify,
    named,
    random_buffers,
    random_operand,
    unpack,
)

from jax_mxmma._backends import cpu
from jax_mxmma._core.formats import BF16, F16, F32, FORMATS, I32
from jax_mxmma._core.grouped import IndexedMatmul, RaggedContraction, RaggedMatmul
from jax_mxmma._core.products import Epilogue, Matmul

COUNTED = ("mxfp4", "nvfp4", "mxfp6_e2m3", "mxint8")


def on_every_instruction_set(function, *arrays):
    def run(*arrays):
        results = {}
        for name in cpu.instruction_sets():
            with mock.patch.dict(os.environ, JAX_MXMMA_CPU_ISA=name):
                results[name] = function(*arrays)
        return results

    with jax.default_device(jax.devices("cpu")[0]):
        return jax.jit(run)(*arrays).values()


def problem(a, b, m, n, k, out=F32, **fields):
    a, b = FORMATS[a], FORMATS[b]
    return Matmul(a, b, I32 if a.is_plain_integer else out, m, n, k, **fields)


def check(problem, buffers, a, b):
    for out in on_every_instruction_set(lambda x: cpu.matmul(problem, x)["out"], buffers):
        assert_product(out, a, b)


def check_random(rng, *arguments, **fields):
    drawn = problem(*arguments, **fields)
    check(drawn, *random_buffers(rng, drawn))


@pytest.mark.parametrize("b", [*SCALED, *PLAIN])
@pytest.mark.parametrize(("m", "k"), [(7, 96), (1, 2080), (17, 544)])
def test_every_format_of_weights(rng, b, m, k):
    check_random(rng, "float32" if m < 17 else "mxfp8_e4m3", b, m, 7, k)


@pytest.mark.parametrize(("a", "b"), [*itertools.product(COUNTED, repeat=2)])
def test_formats_that_multiply_as_integers(rng, a, b):
    check_random(rng, a, b, 17, 7, 544)


@pytest.mark.parametrize("a", ["mxfp4", "mxint8", "mxfp6_e2m3"])
@pytest.mark.parametrize(("m", "k"), [(1, 16416), (5, 16896), (1, 2080), (3, 160), (2, 800)])
def test_few_rows_against_mxfp4(rng, a, m, k):
    check_random(rng, a, "mxfp4", m, 23, k)


def wild_rows(rng, k):
    """Rows that 24 bits to a block cannot hold, that fill them, or that are not finite."""
    rows = rng.standard_normal((14, k))
    rows[1] *= np.exp2(rng.uniform(-20, 20, k))
    for row, factor in zip(rows[2:7], [2.0**9, 2.0**14, 2.0**23, 2.0**40, 2.0**90], strict=True):
        row[5::32] *= factor
    rows[7] = np.repeat(np.linspace(1, 2, k // 32), 32)
    rows[8], rows[9] = rows[8] * 2.0**-105, rows[9] * 2.0**122
    rows[10, ::2] *= 2.0**-130
    rows[11, 5], rows[12, -1], rows[13] = np.inf, np.nan, 0
    return np.float32(rows)[:, None]


@pytest.mark.parametrize("k", [160, 2080, 16416])
@pytest.mark.parametrize("b", ["mxfp4", "int4_1x32_f16", "int4_row"])
def test_one_row_of_floats_keeps_its_small_elements(rng, b, k):
    """Some weights are zero wherever the row is large, and some are as large as they can be."""
    drawn = problem("float32", b, 1, 11, k, a_batch=(14,), b_batch=(1,))
    buffers = random_buffers(rng, drawn)[0] | {"a": wild_rows(rng, k)}
    data = buffers["b"].view(np.uint8)[0]
    data[::2, 2::16] &= 0x0F
    data[1], data[3], data[5], data[7] = 0x77, 0x88, 0xFF, 0
    if b == "mxfp4":
        buffers["b_scale"].view(np.uint8)[0, 8:] += np.uint8([100, -120 % 256, 0])[:, None]
        values = decode(b, buffers["b"], buffers["b_scale"])
    else:
        elements = (unpack(data, 4).astype(int) ^ 8) - 8
        scales = np.float64(buffers["b_scale"])
        values = elements * np.repeat(scales, k // scales.shape[-1], -1)
    check(drawn, buffers, np.float64(buffers["a"]), values)


@pytest.mark.unsampled
@pytest.mark.parametrize(("a", "b"), [("float32", "mxfp4"), ("float16", "uint4_1x64_f16_offset")])
def test_many_rows_of_floats_keep_every_bit(rng, a, b):
    """Each result is a single product, however an instruction set splits a float."""
    drawn = problem(a, b, 40, 35, 544)
    buffers, values, weights = random_buffers(rng, drawn)
    values = np.where(np.arange(544) == rng.integers(544, size=(40, 1)), values, 0)
    buffers["a"] = values.astype(buffers["a"].dtype)
    for out in on_every_instruction_set(lambda x: cpu.matmul(drawn, x)["out"], buffers):
        assert_product(out, values, weights, 5e-7)


@pytest.mark.parametrize("b", COUNTED)
@pytest.mark.parametrize(
    ("a", "m", "k"), [("mxint8", 1, 8224), ("nvfp4", 2, 192), ("mxfp4", 2, 352)]
)
def test_one_or_two_rows_of_counts(rng, a, b, m, k):
    check_random(rng, a, b, m, 7, k)


@pytest.mark.parametrize("b", INTEGERS)
def test_integer_weights_on_every_route(b):
    """A last chunk may be shorter than a vector of blocks, and a last block may be short."""
    rng = np.random.default_rng(list(b.encode()))
    for a in (rng.choice(["float32", "bfloat16", "fp8_1x128"]), rng.choice([*COUNTED, "int8_row"])):
        m = int(rng.choice([1, 2, 3, 4, 7, 12, 19, 37]))
        lengths = [32, 96, 160, 544, 2080, *[16416] * (m < 8)]
        check_random(rng, a, b, m, int(rng.integers(1, 30)), int(rng.choice(lengths)))


@pytest.mark.parametrize("b", ["mxfp4", "nvfp4"])
@pytest.mark.parametrize(("a", "m"), [("mxint8", 1), ("bfloat16", 1), ("bfloat16", 15)])
def test_nibbles_under_every_scale_byte(rng, a, b, m):
    left, right = random_operand(rng, a, (m, 128)), random_operand(rng, b, (256, 128))
    right[1].view(np.uint8)[:] = np.arange(256)[:, None]
    if a == "bfloat16":  # So that the smallest weights give results that are not tiny.
        left[0][:] *= left[0].dtype.type(2.0**60)
    check(problem(a, b, m, 256, 128), named(*left, *right), decode(a, *left), decode(b, *right))


@pytest.mark.parametrize("b", ["mxfp4", "nvfp4", "float16", "bfloat16", "float32"])
@pytest.mark.parametrize(
    ("m", "k"), [(2, 1056), (5, 64), (6, 800), (11, 2080), (12, 96), (15, 288), (23, 1056)]
)
def test_few_float_rows(rng, b, m, k):
    check_random(rng, "bfloat16", b, m, 37, k)


@pytest.mark.parametrize("m", [1, 20])
@pytest.mark.parametrize(("a", "b"), [("mxint8", "mxfp4"), *((name, name) for name in COUNTED)])
def test_largest_elements_do_not_saturate_a_dot_product(a, b, m):
    def extremes(name, rows):
        data, scale = random_operand(np.random.default_rng(0), name, (rows, 512))
        codes = {"mxint8": [0x80, 0x7F], "mxfp6_e2m3": [0xFF]}.get(name, [0xFF, 0x77])
        data.view(np.uint8)[:] = np.resize(codes, rows)[:, None]
        return data, scale

    left, right = extremes(a, m), extremes(b, 2)
    check(problem(a, b, m, 2, 512), named(*left, *right), decode(a, *left), decode(b, *right))


@pytest.mark.parametrize("m", [1, 3, 18])
@pytest.mark.parametrize("name", ["float32", "bfloat16", "float8_e4m3fn", "int8", "uint4"])
def test_sparse(rng, name, m):
    check_random(rng, name, name, m, 6, 288, sparse=True)


@pytest.mark.parametrize("m", [1, 18])
def test_integer_sums_beyond_float32(rng, m):
    a, b = (rng.integers(100, 128, (rows, 2080), np.int8) for rows in (m, 3))
    buffers = {"a": a, "b": b}
    check(problem("int8", "int8", m, 3, 2080), buffers, np.float64(a), np.float64(b))


@pytest.mark.parametrize(
    ("m", "n", "k", "out"), [(530, 5, 32, BF16), (2, 1100, 32, F16), (33, 2, 4160, F32)]
)
def test_more_than_one_block_of_work(rng, m, n, k, out):
    check_random(rng, "bfloat16", "mxfp4", m, n, k, out)


def test_threads_share_bands_and_ranges_that_cross_them(rng):
    check_random(rng, "mxfp4", "mxfp4", 17, 530, 64, a_batch=(3,), b_batch=(3,))


@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize(
    ("name", "picker"),
    [
        *((name, "mxfp8_e4m3") for name in SCALED if name.startswith("mxfp")),
        ("mxfp4", "mxint8"),
        ("mxfp6_e2m3", "mxint8"),
    ],
)
def test_elements_under_every_scale(rng, name, picker, swap):
    """Each result is a single product, so no element's error hides behind a larger one."""
    data, scale = random_operand(rng, name, (256, 32))
    data.view(np.uint8)[:] = rng.integers(0, 256, data.shape)
    if name.startswith("mxfp8"):  # NaN and infinity would hide the rest of their row.
        data[~np.isfinite(data)] = 0
        data[:, :2] = FORMATS[name].element.values()[1], FORMATS[name].element.largest
    scale.view(np.uint8)[:, 0] = np.arange(256)
    picks = np.tile(np.eye(32), (2, 1)).astype(FORMATS[picker].storage_dtype)
    pick_scales = np.repeat(np.uint8([127 - 60, 127 + 60]), 32)[:, None]
    sides = [(name, (data, scale)), (picker, (picks, pick_scales))]
    (a, left), (b, right) = sides[::-1] if swap else sides
    drawn = problem(a, b, len(left[0]), len(right[0]), 32)
    check(drawn, named(*left, *right), decode(a, *left), decode(b, *right))


@pytest.mark.parametrize(("m", "k"), [(1, 2208), (7, 96), (35, 672)])
@pytest.mark.parametrize("other", ["fp8_1x128", "float32", "bfloat16", "mxfp4", "nvfp4"])
def test_float_scales_on_either_side(rng, other, m, k):
    check_random(rng, "fp8_1x128", other, m, 13, k)
    if other != "fp8_1x128":
        check_random(rng, other, "fp8_1x128", m, 13, k)


@pytest.mark.parametrize("m", [1, 11])
@pytest.mark.parametrize("other", ["fp8_1x128", "mxfp8_e5m2", "bfloat16"])
def test_float_scales_of_any_value(rng, other, m):
    """Every size of scale meets every size of the other side, and infinity there."""
    sizes = [0, 2.0**-149, 2.0**-130, 2.0**-120, 2.0**-70, -1, 2.0**70, -(2.0**127), np.inf, np.nan]
    count, k = len(sizes), 160
    data, scale = random_operand(rng, "fp8_1x128", (count, 1, m, k))
    data.view(np.uint8)[..., ::2, :] = rng.integers(1, 8, k)  # Small, and all of one sign.
    scale[:] = rng.uniform(1, 1.9, scale.shape) * np.reshape(sizes, (-1, 1, 1, 1))
    scale[-2:, ..., 0] = 1

    far = np.reshape([-126, -60, 0, 0, 60, 100], (1, -1, 1, 1))
    others, other_scale = random_operand(rng, other, (1, far.size, m, k))
    if other == "bfloat16":
        others = (others * np.exp2(far)).astype(others.dtype)
    else:
        other_scale[:] = np.exp2(far)
    others[0, 3, :, 130] = np.inf  # NaN in E4M3.

    sides = [
        ("fp8_1x128", (data, scale), (count, 1)),
        (other, (others, other_scale), (1, far.size)),
    ]
    for (a, left, a_batch), (b, right, b_batch) in (sides, sides[::-1]):
        drawn = problem(a, b, m, m, k, a_batch=a_batch, b_batch=b_batch)
        with np.errstate(invalid="ignore"):
            check(drawn, named(*left, *right), decode(a, *left), decode(b, *right))


@pytest.mark.parametrize(("a", "m"), [("mxint8", 17), ("float32", 34), ("mxfp8_e4m3", 9)])
def test_rows_just_past_a_tile(rng, a, m):
    check_random(rng, a, "mxfp4", m, 131, 1056, a_batch=(2,), b_batch=(1,))


def test_batches(rng):
    check_random(rng, "mxfp4", "mxfp8_e5m2", 3, 5, 64, a_batch=(2, 1, 2), b_batch=(1, 3, 2))


WILD = np.int32([-(2**31), -1, 0, 1, 2, 3, 17, 32, 40, 64, 95, 96, 97, 128, 200, 2**31 - 1])


@pytest.mark.parametrize("kind", ["ragged", "indexed", "contraction"])
@pytest.mark.parametrize(("a", "k"), [("float32", 96), ("mxfp4", 96), ("fp8_1x128", 256)])
def test_tables_of_any_values_stay_inside_the_buffers(rng, a, k, kind):
    """Python never makes such tables. Each row of the result is zeros or one matrix's product."""
    sizes = FORMATS[a], FORMATS["mxfp4"], F32, 40, 7, k
    stack = {"b_batch": (3,), "epilogue": Epilogue(bias=F32, bias_batch=(3,))}
    drawn = {
        "ragged": RaggedMatmul(*sizes, **stack, segments=6),
        "indexed": IndexedMatmul(*sizes, (1,), **stack, index_batch=(6,)),
        "contraction": RaggedContraction(*sizes, groups=6),
    }[kind]
    operands, left, right = random_buffers(rng, Matmul(*sizes, (1,), (3,)))
    spans = itertools.combinations_with_replacement(range(0, k + 1, 32), 2)
    spans = spans if kind == "contraction" else [(0, 0), (0, k)]
    allowed = np.concatenate([left[..., i:j] @ right[..., i:j].mT for i, j in spans])

    def draw(buffer):
        if buffer.name in operands:
            return np.resize(operands[buffer.name], buffer.shape)
        return rng.choice([0] if buffer.name == "bias" else WILD, buffer.shape).astype(buffer.dtype)

    for _ in range(3):
        buffers = {name: draw(buffer) for name, buffer in drawn.inputs.items()}
        for out in on_every_instruction_set(lambda x: cpu.matmul(drawn, x)["out"], buffers):
            errors = np.abs(np.asarray(out).reshape(-1, 1, 40, 7) - allowed).max(-1).min(1)
            assert errors.max() <= 1e-5 * np.abs(allowed).max()


@pytest.mark.parametrize("m", [1, 18])
@pytest.mark.parametrize("name", ["mxfp4", "mxfp8_e4m3", "mxfp8_e5m2"])
def test_extreme_scales_and_nan(rng, name, m):
    a, b = random_operand(rng, name, (m, 512)), random_operand(rng, name, (9, 512))
    a[1].view(np.uint8)[:] = 55
    # Each product of the fourth row is below the normal range, but their sum is not.
    b[1].view(np.uint8)[:5] = np.array([0, 254, 255, 70 - 16 * ("e" in name), 199])[:, None]
    a[0].view(np.uint8)[:] &= 0x77 if name == "mxfp4" else 0x5F
    b[0].view(np.uint8)[3] &= 0x77 if name == "mxfp4" else 0x5F
    b[0].view(np.uint8)[6:8, [0, 33]] = [[0x7F, 1], [1, 0xFF]]
    check(problem(name, name, m, 9, 512), named(*a, *b), decode(name, *a), decode(name, *b))


@pytest.mark.parametrize("m", [3, 40])
@pytest.mark.parametrize(
    ("a", "b", "sparse"),
    [
        ("float32", "mxfp4", False),
        ("bfloat16", "mxfp8_e5m2", False),
        ("mxfp8_e5m2", "float16", False),
        ("float16", "nvfp4", False),
        ("bfloat16", "bfloat16", True),
        ("float32", "float8_e5m2", True),
    ],
)
def test_infinite_terms_decide_a_sum(rng, a, b, sparse, m):
    """From none to most of a row, of one sign or both, among finite terms that overflow."""
    drawn = problem(a, b, m, 24, 544, sparse=sparse)
    buffers, values = random_buffers(rng, drawn)[0], []
    for side, name in (("a", a), ("b", b)):
        data, scale = buffers[side], buffers.get(f"{side}_scale")
        for i, row in enumerate(data if data.dtype != np.uint8 else ()):
            row[:] = np.abs(row) + 1 if i % 3 else row
            row[rng.choice(len(row), rng.choice([0, 0, 1, 2, 17, 200]))] = np.inf
            row[rng.integers(len(row))] = rng.choice([0, 1, 1, 1, np.nan, -np.inf])
        if scale is not None:
            scale.view(np.uint8)[::2, :3] = rng.choice([0, 1, 254], scale[::2, :3].shape)
            scale.view(np.uint8)[2, -1] = 255
        is_sparse = sparse and side == "b"
        values.append(densify(data, buffers["b_index"]) if is_sparse else decode(name, data, scale))
    check(drawn, buffers, *values)


@pytest.mark.parametrize("m", [1, 18])
def test_products_below_the_normal_range_add_up(m):
    ones = np.ones((m, 256), FORMATS["mxfp8_e4m3"].storage_dtype)
    scale = np.full((m, 8), 63, np.uint8)
    values = decode("mxfp8_e4m3", ones, scale)
    check(
        problem("mxfp8_e4m3", "mxfp8_e4m3", m, m, 256),
        named(ones, scale, ones, scale),
        values,
        values,
    )
