"""The generated kernel in the simulator: its pipelines, edges, tile order and decoding."""

import ml_dtypes
import numpy as np
import pytest
from reference import SCALED, assert_product, decode, named, pack, random_buffers
from simulated import check_product, choose, generate, make_problem, product

from jax_mxmma._core.formats import BF16, F16, F32
from jax_mxmma._gpu import cache
from jax_mxmma._rocm.config import KernelConfig
from jax_mxmma._rocm.kernels import staged
from jax_mxmma._rocm.kernels.selecting import by_estimate
from jax_mxmma._rocm.kernels.staged.candidates import make_plan
from jax_mxmma._rocm.simulator import simulate

CHIPS = ["gfx942", "gfx950", "gfx1201", "gfx1250"]
ONE_WAVE = KernelConfig(tile_m=16, tile_n=16)


def multiply(problem, chip, buffers, config=None):
    return product(problem, simulate(generate(problem, chip, config), named(*buffers)))


@pytest.mark.parametrize(
    "chip, stages",
    [(chip, stages) for chip in CHIPS for stages in range(1 + (chip == "gfx950"), 5)],
)
def test_every_number_of_turns_through_the_pipeline(chip, stages):
    config = KernelConfig(tile_m=32, tile_n=32, tile_k=128, waves_m=1, stages=stages, split_k=1)
    for turns in range(1, 2 * stages + 4):
        k = 128 * turns - 32 * (turns % 4)
        check_product(make_problem("mxfp4", "mxfp6_e3m2", 19, 21, k), chip, config)


@pytest.mark.parametrize("chip", ["gfx950", "gfx1250"])
@pytest.mark.parametrize("k, split_k", [(1824, 2), (1824, 4), (1792, 3), (576, 5)])
def test_uneven_splits_read_every_element_once(chip, k, split_k):
    problem = make_problem("mxfp8_e4m3", "mxfp4", 7, 29, k, BF16)
    result = check_product(problem, chip, KernelConfig(tile_n=32, tile_k=128, split_k=split_k))
    for name, x in problem.inputs.items():
        most = 2 if x.row_bytes % 4 else 1  # A word that straddles two is cut out of both.
        assert x.nbytes <= result.bytes_read[name] <= most * x.nbytes


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(
    "a, b, k", [("mxfp6_e2m3", "mxfp6_e3m2", 160), ("mxfp8_e4m3", "nvfp4", 32)]
)
def test_nan_in_the_next_row_stays_out_of_a_tail(chip, a, b, k, rng):
    problem = make_problem(a, b, 6, 6, k)
    buffers = [*random_buffers(rng, problem)[0].values()]
    for scale in buffers[1::2]:
        scale.view(np.uint8)[1::2] = 0xFF
    result = multiply(problem, chip, buffers, ONE_WAVE)
    assert np.isfinite(result).sum() == 9
    assert_product(result, decode(a, *buffers[:2]), decode(b, *buffers[2:]))


@pytest.mark.parametrize("chip", ["gfx950", "gfx1201"])
@pytest.mark.parametrize("out", [F32, BF16, F16], ids=lambda out: out.name)
@pytest.mark.parametrize("n", [64, 72, 70, 67])
def test_rows_of_any_alignment_are_stored(chip, out, n):
    config = KernelConfig(tile_m=32, tile_n=64, waves_m=2, waves_n=1)
    check_product(make_problem("float16", "float16", 17, n, 32, out), chip, config)


@pytest.mark.parametrize("m, n", [(16, 16), (7 * 16 - 3, 3 * 16), (8 * 16, 5 * 16 - 1), (40, 16)])
def test_the_order_of_tiles_covers_each_once(m, n):
    """The simulator stops if a byte of the result is written twice, or never."""
    check_product(
        make_problem("mxfp4", "mxfp4", m, n, 32, a_batch=(3,), b_batch=(1,)), "gfx950", ONE_WAVE
    )


def test_one_die_gets_a_compact_block_of_tiles(rng):
    problem = make_problem("mxfp4", "mxfp4", 32 * 16, 32 * 16, 32)
    kernel = generate(problem, "gfx950", ONE_WAVE)
    first_on_die_3 = range(3, 32 * 8, 8)
    result = simulate(kernel, random_buffers(rng, problem)[0], workgroups=first_on_die_3)
    written = result.written["out"].reshape(32, 16, 32, -1).any(axis=(1, 3))
    assert (written.sum(), written.any(axis=1).sum(), written.any(axis=0).sum()) == (32, 4, 8)


@pytest.mark.parametrize(
    "a_batch, b_batch", [((2, 3), (2, 3)), ((2, 1, 2), (1, 3, 2)), ((1, 1), (3, 2))]
)
def test_batches_broadcast_in_one_launch(a_batch, b_batch):
    problem = make_problem("mxfp4", "mxfp8_e5m2", 5, 20, 288, a_batch=a_batch, b_batch=b_batch)
    check_product(problem, "gfx950", KernelConfig(split_k=2))


@pytest.mark.parametrize("chip", ["gfx950", "gfx942", "gfx1250"])
@pytest.mark.parametrize("format", SCALED)
def test_every_code_and_every_scale_expand_exactly(chip, format):
    """A row holds one code in a block of zeros, and meets a power of two that keeps it in range."""
    _, bits, block, scale_type, _ = SCALED[format]
    n = 512
    rows = np.arange(n)
    codes = np.zeros((n, 32), np.uint8)
    codes[rows, rows // 3 % 32] = rows % (1 << bits)
    scale_bytes = (rows[:, None] // 2 + 5 * np.arange(32 // block)) % 256
    b, scale = pack(codes, bits), scale_bytes.astype(np.uint8).view(scale_type)
    a = (2.0 ** np.array([[-100], [0], [100]]) * np.ones(32)).astype(ml_dtypes.bfloat16)
    result = multiply(make_problem("bfloat16", format, 3, n, 32), chip, (a, None, b, scale))
    values = decode(format, b, scale)
    infinite = np.isinf(values).any(axis=1)
    assert (result[:, infinite] == values[infinite].sum(axis=1)).all()
    assert_product(result[:, ~infinite], a.astype(np.float64), values[~infinite], tolerance=0)


@pytest.mark.parametrize("chip", ["gfx942", "gfx950", "gfx1201", "gfx1250-strict"])
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
@pytest.mark.unsampled
def test_fp4_meets_itself_exactly_with_every_code_and_scale(chip, format):
    """A row of `a` picks one element of each row of `b`, so it shows a change of order too."""
    _, bits, block, scale_type, _ = SCALED[format]
    rows = np.arange(256)[:, None]
    b = pack(np.uint8((rows + np.arange(32) + np.arange(32) // 16) % 16), bits)
    b_scale = np.uint8((rows + 5 * np.arange(32 // block)) % 256).view(scale_type)
    a = pack(2 * np.eye(32, dtype=np.uint8), bits)
    a_scale = np.full((32, 32 // block), 0.125).astype(scale_type)
    result = multiply(make_problem(format, format, 32, 256, 32), chip, (a, a_scale, b, b_scale))
    assert_product(result, decode(format, a, a_scale), decode(format, b, b_scale), tolerance=0)


@pytest.mark.parametrize("chip", ["gfx942", "gfx1201", "gfx1250-strict"])
@pytest.mark.parametrize("few_rows", [False, True])
@pytest.mark.parametrize("other", SCALED)
def test_any_decoder_follows_the_order_of_fp4(chip, few_rows, other):
    for a, b in ((other, "nvfp4"), ("mxfp4", other)):
        problem = make_problem(a, b, 7, 19, 160)
        buffers, *values = random_buffers(np.random.default_rng(0), problem)
        kernel = by_estimate(problem, chip, KernelConfig(few_rows=few_rows)).kernel()
        assert_product(product(problem, simulate(kernel, buffers)), *values)


@pytest.mark.parametrize("chip", CHIPS)
def test_extremes_mixed_within_a_row_cancel(chip, rng):
    problem = make_problem("mxint8", "mxfp4", 20, 20, 352)
    a, a_scale, b, b_scale = random_buffers(rng, problem)[0].values()
    extremes = np.array([0, 254, 127, 31, 32, 223, 224, 1, 253, 100, 0], np.uint8)
    a_scale.view(np.uint8)[:16], b_scale.view(np.uint8)[:] = extremes, 254 - extremes
    a_scale.view(np.uint8)[16:] = np.minimum(extremes, 127)
    config = KernelConfig(tile_m=32, tile_n=16)
    result = multiply(problem, chip, (a, a_scale, b, b_scale), config)
    assert np.isfinite(result).all()
    assert_product(result, decode("mxint8", a, a_scale), decode("mxfp4", b, b_scale))


@pytest.mark.parametrize("format", ["mxfp4", "mxfp6_e2m3", "mxfp8_e4m3"])
def test_only_a_huge_scale_or_nan_has_weights_read_again(format, rng):
    problem, bits = make_problem("bfloat16", format, 16, 16, 128), SCALED[format][1]
    a, b, scale = random_buffers(rng, problem)[0].values()

    def passes(code, scale_byte):
        b.view(np.uint8)[3, : 4 * bits] = pack(np.full(32, code, np.uint8), bits)
        scale.view(np.uint8)[3, 0] = scale_byte
        result = simulate(generate(problem, "gfx950", ONE_WAVE), named(a, None, b, scale))
        return result.bytes_read["b"] / b.nbytes

    assert [passes(0, 0), passes(1, 0), passes(1, 191)] == [1] * 3
    assert min(passes(1, 192), passes(1, 255)) > 1


@pytest.mark.parametrize("config", [None, ONE_WAVE], ids=["few rows", "staged"])
def test_sums_near_the_end_of_float32_do_not_overflow(config, rng):
    problem = make_problem("bfloat16", "mxfp4", 3, 16, 64)
    a, b, scale = random_buffers(rng, problem)[0].values()
    a[1], scale.view(np.uint8)[:] = rng.uniform(-1, 1, 64) * 2.0**119, 127
    result = multiply(problem, "gfx950", (a, None, b, scale), config)
    assert 2.0**120 < abs(result).max() < np.inf
    assert_product(result, a.astype(np.float64), decode("mxfp4", b, scale))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_wide_types_are_split_exactly(dtype, rng):
    info = np.finfo(dtype)
    a = (rng.normal(size=(16, 32)) * 2.0 ** rng.integers(-20, 12, (16, 32))).astype(dtype)
    a[0, :3] = info.max, -info.max, info.tiny
    a[1, 0], a[2, 0] = -np.inf, np.nan
    ones = np.eye(32, dtype=ml_dtypes.bfloat16)
    result = multiply(make_problem(dtype, "bfloat16", 16, 32, 32), "gfx950", (a, None, ones, None))
    with np.errstate(invalid="ignore"):
        expected = (a.astype(np.float64)[:, None] * np.eye(32)).sum(axis=-1)
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("chip, wave_size", [("gfx942", 64), ("gfx1201", 32), ("gfx1201", 64)])
@pytest.mark.parametrize("a, b", [("uint8", "int4"), ("uint4", "int8")])
def test_integers_of_different_widths(chip, wave_size, a, b, sparse):
    problem = make_problem(a, b, 5, 19, 160, sparse=sparse)
    check_product(problem, chip, KernelConfig(wave_size=wave_size))


def test_a_kernel_is_read_back_from_disk_until_the_generator_changes(monkeypatch):
    problem, other = (make_problem("mxfp4", "mxfp4", 3, 5, k) for k in (32, 64))
    kernel = generate(problem, "gfx950")

    def from_disk(problem, chip):
        return staged.kernel.generate.__wrapped__(make_plan(problem, chip))

    monkeypatch.setattr(staged.kernel, "build", lambda plan: 1 / 0)
    assert from_disk(problem, "gfx950") == kernel
    with pytest.raises(ZeroDivisionError):
        from_disk(other, "gfx950")
    monkeypatch.setattr(cache, "_SOURCES", b"edited")
    with pytest.raises(ZeroDivisionError):
        from_disk(problem, "gfx950")


# One of each way through LDS: widths of element, kinds of scale, and the sparse types.
_LARGE = [
    ("mxfp4", "mxfp4", False),
    ("mxfp8_e4m3", "mxfp6_e2m3", False),
    ("bfloat16", "nvfp4", False),
    ("float16", "float16", False),
    ("int8", "int8", False),
    ("bfloat16", "bfloat16", True),
    ("float8_e4m3fn", "float8_e5m2", True),
    ("int4", "int4", True),
]


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("a, b, sparse", _LARGE)
def test_the_kernel_of_a_large_product_is_right_and_has_no_bank_conflicts(chip, a, b, sparse):
    config = choose(make_problem(a, b, 8192, 8192, 8192, sparse=sparse), chip)
    shape = config.tile_m - 3, config.tile_n - 8, 3 * config.tile_k + 32
    assert (
        check_product(make_problem(a, b, *shape, sparse=sparse), chip, config).bank_conflicts == 0
    )
