"""Products whose operands are expanded to bfloat16 by a launch of their own."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from reference import (
    SCALED,
    assert_biased,
    assert_by_rows,
    assert_product,
    decode,
    matrix_of_rows,
    random_buffers,
    random_nvfp4,
    random_operand,
)
from rocm.simulated import make_problem

import jax_mxmma as mx
from jax_mxmma._backends import simulate as simulating
from jax_mxmma._core.formats import F32, FORMATS
from jax_mxmma._core.grouped import RaggedContraction
from jax_mxmma._core.problem import UnsupportedError
from jax_mxmma._rocm.hardware.chips import find_chip
from jax_mxmma._rocm.kernels import selecting
from jax_mxmma._rocm.kernels.expanded import candidates, expander
from jax_mxmma._rocm.kernels.expanded.plan import Expansion
from jax_mxmma._rocm.simulator import simulate

CHIPS = ("gfx942", "gfx950", "gfx1201", "gfx1250")
# The chips that expand both operands of any MX product.
WITHOUT_MX = ("gfx942", "gfx1201")


def expanding(chip, operands, **fields):
    config = mx.KernelConfig(expand=operands, **fields)
    return {"implementation": f"simulate:{chip}", "config": config}


def with_scale(operand, where, byte):
    operand[1].view(np.uint8)[where] = byte


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("format", [*SCALED, "float8_e4m3fn", "float8_e5m2"])
def test_expansion_is_exact_or_marks_its_row(rng, chip, format):
    """Each row has one scale byte of its own, in a block that is zeros in every third."""
    rows, k = 257, 32 * int(rng.choice([3, 147]))
    data, scale = random_operand(rng, format, (rows, k))
    is_mx, blocks = format.startswith("mx"), rng.integers(k // 32, size=rows)
    is_zero, bytes_ = rng.random(rows) < 1 / 3, np.arange(rows) % 256
    if scale is not None:
        scale.view(np.uint8)[np.arange(rows), blocks] = bytes_
        data.view(np.uint8).reshape(rows, k // 32, -1)[is_zero, blocks[is_zero]] = 0
    expansion = Expansion(make_problem("bfloat16", format, 1, rows, k), find_chip(chip), "b")
    inputs = {"b": data} | ({} if scale is None else {"b_scale": scale})
    outputs = simulate(expander.generate(expansion), inputs).outputs

    is_marked = is_mx & ~is_zero & ((bytes_ < 32) | (bytes_ >= 224)) & (bytes_ != 255)
    if is_mx:
        np.testing.assert_array_equal(outputs["b_marks"][:, 0] != 0, is_marked)
    actual, expected = np.float64(outputs["b_wide"]), decode(format, data, scale)
    has_nan = np.isnan(expected).any(1)
    np.testing.assert_array_equal(np.isnan(actual).any(1), has_nan)
    np.testing.assert_array_equal(actual[~is_marked & ~has_nan], expected[~is_marked & ~has_nan])


@pytest.mark.parametrize(
    ("chip", "a", "b", "operands", "split_k"),
    [
        ("gfx942", "mxfp8_e4m3", "mxfp8_e5m2", "both", 1),
        ("gfx942", "mxfp6_e2m3", "mxfp4", "a", 2),
        ("gfx942", "bfloat16", "fp8_1x128", "b", 1),
        ("gfx950", "mxint8", "mxfp6_e3m2", "both", 2),
        ("gfx950", "float16", "mxfp4", "b", 1),
        ("gfx1201", "bfloat16", "mxfp4", "b", 1),
        ("gfx1201", "fp8_1x128", "mxfp4", "both", 1),
        ("gfx1201", "mxfp4", "float8_e5m2", "b", 1),
        ("gfx1250", "mxint8", "nvfp4", "both", 1),
        ("gfx1250", "float32", "mxfp8_e4m3", "b", 2),
    ],
)
def test_product_of_batches(rng, chip, a, b, operands, split_k):
    x, y = random_operand(rng, a, (2, 1, 21, 288)), random_operand(rng, b, (1, 2, 37, 288))
    formats = {"a_format": None if x[1] is None else a, "b_format": None if y[1] is None else b}
    out = mx.scaled_matmul(*x, *y, **formats, **expanding(chip, operands, split_k=split_k))
    assert_product(out, decode(a, *x), decode(b, *y))


@pytest.mark.parametrize("chip", WITHOUT_MX)
@pytest.mark.parametrize("operands", ["both", "a"])
def test_opposite_extremes_cancel_in_some_tiles_and_nan_stays_in_its_row(rng, chip, operands):
    """Of four tiles, one has no mark, two have marks on one side, and one on both."""
    a, b = random_operand(rng, "mxfp4", (140, 96)), random_operand(rng, "mxfp8_e4m3", (100, 96))
    with_scale(a, 70, [0, 254, 127]), with_scale(b, 99, [254, 0, 127])
    with_scale(a, (139, 1), 255), with_scale(b, (5, 2), 255)
    options = expanding(chip, operands, tile_m=128, tile_n=64)
    out = np.asarray(mx.scaled_matmul(*a, *b, **options))
    assert np.isfinite(out[70, 99]) and np.isnan(out).sum() >= 239
    # Where nothing cancels them, the largest scales overflow in either direction.
    rows, columns = np.arange(140) != 70, np.arange(100) != 99
    x, y = decode("mxfp4", *a), decode("mxfp8_e4m3", *b)
    assert_product(out[rows][:, columns], x[rows], y[columns])
    assert_product(out[70:71, 99:], x[70:71], y[99:])


@pytest.mark.parametrize("chip", CHIPS)
def test_marked_weights_fill_a_large_tile_with_small_ones(rng, chip):
    a = (random_operand(rng, "bfloat16", (70, 64))[0] * 2.0**60).astype("bfloat16")
    b = random_operand(rng, "mxfp4", (150, 64))
    with_scale(b, 127, 0), with_scale(b, 128, [31, 2])
    out = mx.scaled_matmul(a, None, *b, **expanding(chip, "b", tile_m=128, tile_n=128))
    assert_product(out, np.float64(a), decode("mxfp4", *b))


@pytest.mark.unsampled
@pytest.mark.parametrize(("split_k", "n", "dtype"), [(1, 52, "bfloat16"), (2, 35, "float32")])
def test_panels_share_a_bounded_workspace(rng, monkeypatch, split_k, n, dtype):
    monkeypatch.setattr(candidates, "WORKSPACE_BYTES", 30000)
    (a, x), (b, y) = random_nvfp4(rng, (2, 41, 128)), random_nvfp4(rng, (2, n, 128))
    bias, options = np.float32(rng.normal(size=n)), expanding("gfx950", "both", split_k=split_k)
    out = mx.scaled_matmul(a, None, b, None, preferred_element_type=dtype, bias=bias, **options)
    assert_biased(out, x, y, bias)
    problem = make_problem("nvfp4", "nvfp4", 41, n, 128, a_batch=(2,), b_batch=(2,))
    chosen = candidates.make_plan(problem, "gfx950", options["config"])
    assert chosen.panel.m < 41 and chosen.panel.n < n and chosen.is_in_place == (split_k == 1)
    assert sum(x.nbytes for x in chosen.expansion.outputs) <= 30000


@pytest.mark.parametrize("chip", WITHOUT_MX)
@pytest.mark.parametrize("workspace", [12000, candidates.WORKSPACE_BYTES])
def test_ragged_rows(rng, monkeypatch, chip, workspace):
    monkeypatch.setattr(candidates, "WORKSPACE_BYTES", workspace)
    a, b = random_operand(rng, "mxfp8_e4m3", (61, 64)), random_operand(rng, "mxfp4", (3, 21, 64))
    with_scale(a, 33, 20), with_scale(b, (0, 20), 3), with_scale(a, 60, 255), with_scale(b, 1, 255)
    sizes, bias = np.int32([27, 0, 30]), rng.normal(size=(3, 21)).astype(np.float32) * 1e-35
    options = expanding(chip, "both", tile_m=16 + 16 * (workspace == 12000))
    out = mx.grouped_matmul(*a, *b, sizes, bias=bias, **options)
    values = decode("mxfp8_e4m3", *a), decode("mxfp4", *b)
    assert_by_rows(out, *values, matrix_of_rows(sizes, 61), bias)


@pytest.mark.parametrize("chip", CHIPS)
def test_indexed_matrices(rng, chip):
    a, b = random_operand(rng, "bfloat16", (4, 19, 64)), random_operand(rng, "mxfp4", (3, 21, 64))
    with_scale(b, (2, 7), 30)
    index = np.int32([2, -1, 0, 3])
    out = mx.gather_matmul(*a, *b, index, **expanding(chip, "b"))
    assert_by_rows(out, a[0], decode("mxfp4", *b), index[:, None])


@pytest.mark.parametrize("chip", WITHOUT_MX)
def test_ragged_contraction(rng, chip):
    problem = RaggedContraction(FORMATS["mxfp4"], FORMATS["mxfp8_e5m2"], F32, 20, 19, 256, groups=3)
    buffers, a, _ = random_buffers(rng, problem)
    buffers["b_scale"].view(np.uint8)[18] = 25
    b, spans = (
        decode("mxfp8_e5m2", buffers["b"], buffers["b_scale"]),
        [(0, 96), (96, 96), (96, 224)],
    )
    config = mx.KernelConfig(expand="both", tile_n=16)
    lower = functools.partial(simulating.amd(chip)[RaggedContraction].function, problem)
    out = jax.jit(lambda x: lower(x, config))(buffers | {"spans": np.int32(spans)})["out"]
    for each, (start, end) in zip(out, spans, strict=True):
        assert_product(each, a[:, start:end], b[:, start:end])


LARGE = [
    ("gfx942", "mxfp8_e4m3", "mxfp8_e4m3", "ab"),
    ("gfx950", "nvfp4", "nvfp4", "ab"),
    ("gfx1201", "bfloat16", "mxfp4", "b"),
]


@pytest.mark.parametrize(("chip", "a", "b", "operands"), LARGE)
def test_many_rows_take_the_route_unless_configured_and_few_do_not(chip, a, b, operands):
    problem = make_problem(a, b, 8192, 8192, 8192)
    assert selecting.select(problem, chip).expansion.operands == operands
    assert candidates.make_plan(dataclasses.replace(problem, m=1), chip) is None
    for config in (mx.KernelConfig(stages=2), mx.KernelConfig(expand="neither")):
        assert candidates.make_plan(problem, chip, config) is None


@pytest.mark.parametrize(
    "shape", [(8192, 128256, 4096), (1 << 20, 4096, 8192), (70001, 70001, 7168)]
)
def test_the_workspace_is_bounded_at_any_size(shape):
    problem = make_problem("mxfp8_e4m3", "mxfp4", *shape)
    chosen = candidates.make_plan(problem, "gfx942", mx.KernelConfig(expand="both"))
    assert chosen.is_in_place
    assert sum(x.nbytes for x in chosen.expansion.outputs) <= 512 << 20
    assert chosen.panels * chosen.panel.m * chosen.panel.n < 1.1 * shape[0] * shape[1]


@pytest.mark.parametrize(
    ("problem", "reason"),
    [
        (make_problem("mxfp4", "mxfp4", 64, 64, 64), "names b, but gfx950 does not expand it"),
        (make_problem("mxfp4", "float32", 64, 64, 64), "to one bfloat16 term"),
        (make_problem("bfloat16", "float8_e4m3fn", 64, 64, 64, sparse=True), "dense products"),
        (make_problem("bfloat16", "mxfp4", 1, 1, 1 << 29), "workspace has"),
    ],
)
def test_what_cannot_be_expanded_is_refused(problem, reason):
    with pytest.raises(UnsupportedError, match=reason):
        candidates.make_plan(problem, "gfx950", mx.KernelConfig(expand="b"))
