"""Arithmetic, control flow and LDS banks, on kernels of a few lines."""

from concurrent.futures import ThreadPoolExecutor

import jax
import ml_dtypes
import numpy as np
import pytest
from lanewise import run_lanes
from simulated import check_product, make_problem

from jax_mxmma._rocm.simulator import SimulationError, scalars

LANES = np.arange(64, dtype=np.int32)


def evaluate(body, dtype=np.int32, count=1, **operands):
    types = {"int32": "i32", "float32": "f32"}
    typed = {name: (types[array.dtype.name], array) for name, array in operands.items()}
    return (
        run_lanes("gfx950", body, np.dtype(dtype).itemsize * count, typed)
        .outputs["result"]
        .view(dtype)
    )


def test_integers_are_unsigned_and_wrap(rng):
    x, y = rng.integers(-(2**31), 2**31, (2, 64), np.int32)
    ux, uy = x.view(np.uint32), y.view(np.uint32)
    expected = {
        "minui %x, %y": np.minimum(ux, uy),
        "shrui %x, %shift": ux.astype(np.int64) >> LANES % 32,
        "divui %x, %y": ux // uy,
        "muli %x, %y": x.astype(np.int64) * y,
    }
    for op, values in expected.items():
        actual = evaluate(f"%result = arith.{op} : i32", x=x, y=y, shift=LANES % 32)
        np.testing.assert_array_equal(actual, values.astype(np.int32), err_msg=op)


def test_an_unknown_comparison_is_an_error():
    body = "%holds = arith.cmpi slt, %x, %x : i32  %result = arith.extui %holds : i1 to i32"
    with pytest.raises(SimulationError, match="does not know this comparison"):
        evaluate(body, x=LANES)


@pytest.mark.parametrize(
    ("op", "complaint"), [("shli", r"shift by 32 .* lane 32\)"), ("remui", r"by zero .* lane 0\)")]
)
def test_undefined_arithmetic_names_its_lane(op, complaint):
    with pytest.raises(SimulationError, match=complaint):
        evaluate(f"%result = arith.{op} %x, %x : i32", x=LANES)


def test_subnormals_survive_on_a_thread_that_flushes_them():
    x = np.arange(1, 65, dtype=np.int32) << 17  # The bits of subnormal floats.

    def doubled():
        return evaluate("%result = arith.addf %x, %x : f32", x=x.view(np.float32))

    actual = jax.jit(lambda: jax.pure_callback(doubled, x))()
    np.testing.assert_array_equal(actual, 2 * x)


@pytest.mark.parametrize(("scalar", "dtype"), [("bf16", ml_dtypes.bfloat16), ("f16", np.float16)])
def test_every_16_bit_float_decodes_and_encodes(scalar, dtype):
    codes = np.arange(1 << 16, dtype=np.uint16)
    codes = codes[~np.isnan(codes.view(dtype).astype(np.float32))]
    values = scalars.decode(codes, scalar)
    np.testing.assert_array_equal(values, codes.view(dtype).astype(np.float64))
    np.testing.assert_array_equal(scalars.encode(values, scalar), codes)


def test_lanes_leave_loops_at_different_times():
    body = """
        %one = arith.constant 1 : i32
        %triangle = scf.for %i = %zero to %x step %one iter_args(%sum = %zero) -> i32 : i32 {
            %next = arith.addi %sum, %i : i32
            scf.yield %next : i32
        }
        %count = scf.for %i = %x to %triangle step %one iter_args(%sum = %zero) -> i32 : i32 {
            %next = arith.addi %sum, %one : i32
            scf.yield %next : i32
        }
        %result = arith.addi %triangle, %count : i32"""
    triangles = np.array([sum(range(lane)) for lane in range(64)])
    expected = triangles + np.maximum(triangles - LANES, 0)
    np.testing.assert_array_equal(evaluate(body, x=LANES), expected)


def test_a_barrier_that_one_wave_skips():
    body = """
        %one = arith.constant 1 : i32
        scf.for %i = %zero to %x step %one : i32 { amdgpu.lds_barrier }
        %result = arith.addi %x, %x : i32"""
    with pytest.raises(SimulationError, match="not every lane reaches this barrier"):
        evaluate(body, x=np.arange(128, dtype=np.int32) // 64)


def test_lanes_may_share_an_lds_address_only_for_equal_data():
    body = """
        llvm.store %x, %lds : i32, !llvm.ptr<3>
        %result = llvm.load %lds : !llvm.ptr<3> -> i32"""
    assert evaluate(body, x=np.full(64, 7, np.int32)).tolist() == [7] * 64
    with pytest.raises(SimulationError, match="two lanes write different data"):
        evaluate(body, x=LANES)


def test_an_lds_access_of_three_words_is_refused():
    body = "%result = llvm.load %lds : !llvm.ptr<3> -> vector<3xi32>"
    with pytest.raises(SimulationError, match="LDS access of 12 bytes is not modelled"):
        evaluate(body, count=3, x=LANES)


def conflicts(chip, size, address):
    """The cycles lost by one write and by one read of `size` bytes a lane."""
    type = f"vector<{size // 4}xi32>"
    write = f"""
        %at = llvm.getelementptr %lds[%x] : (!llvm.ptr<3>, i32) -> !llvm.ptr<3>, i8
        %ones = arith.constant dense<1> : {type}
        llvm.store %ones, %at : {type}, !llvm.ptr<3>"""
    endings = [f"arith.addi %ones, %ones : {type}", f"llvm.load %at : !llvm.ptr<3> -> {type}"]
    operands = {"x": ("i32", address)}
    alone, both = (
        run_lanes(chip, f"{write}\n%result = {end}", size, operands).bank_conflicts
        for end in endings
    )
    return alone, both - alone


@pytest.mark.parametrize("size", [4, 8, 16])
@pytest.mark.parametrize(
    ("chip", "lanes"), [("gfx942", 64), ("gfx950", 64), ("gfx1201", 32), ("gfx1250", 32)]
)
def test_neighbours_and_broadcasts_do_not_conflict(chip, lanes, size):
    assert conflicts(chip, size, LANES[:lanes] * size) == (0, 0)
    assert conflicts(chip, size, LANES[:lanes] * 0) == (0, 0)


@pytest.mark.parametrize(
    ("chip", "lanes", "write_phases", "read_phases"),
    [("gfx942", 64, 8, 8), ("gfx950", 64, 8, 4), ("gfx1201", 32, 4, 4), ("gfx1250", 32, 2, 2)],
)
def test_lanes_on_one_bank_take_a_cycle_each(chip, lanes, write_phases, read_phases):
    assert conflicts(chip, 16, LANES[:lanes] * 256) == (lanes - write_phases, lanes - read_phases)


@pytest.mark.parametrize(
    ("chip", "size", "phase"),
    [
        ("gfx950", 16, [*range(4), *range(12, 16), *range(20, 28)]),
        ("gfx950", 8, range(32)),
        ("gfx942", 16, [*range(4), *range(20, 24)]),
    ],
)
def test_the_lanes_that_conflict_with_lane_0_are_the_measured_ones(chip, size, phase):
    def collides(lane):
        # All others share one address, on other banks.
        address = np.select([LANES == 0, lane == LANES], [0, 256], 64).astype(np.int32)
        return conflicts(chip, size, address)[1] > 0

    assert [lane for lane in range(1, 36) if collides(lane)] == list(phase)[1:]


def test_threads_can_simulate_at_once():
    problems = [make_problem("mxfp4", "mxfp8_e5m2", 17, 16 + n % 2, 160) for n in range(4)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda problem: check_product(problem, "gfx950"), problems))
    np.testing.assert_array_equal(results[0].outputs["out"], results[2].outputs["out"])
