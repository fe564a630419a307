"""Each check of the simulator, proved by breaking a generated kernel on purpose."""

import dataclasses
import re

import numpy as np
import pytest
from reference import random_buffers
from simulated import check_product, generate, make_problem

from jax_mxmma._core.problem import Buffer
from jax_mxmma._rocm.config import KernelConfig
from jax_mxmma._rocm.ir import emit, tile
from jax_mxmma._rocm.kernels import staged
from jax_mxmma._rocm.kernels.staged import plan
from jax_mxmma._rocm.kernels.staged.candidates import make_plan
from jax_mxmma._rocm.kernels.staged.kernel import build
from jax_mxmma._rocm.simulator import MAX_BYTES, SimulationError, simulate
from jax_mxmma._rocm.simulator.machine import _HANDLERS

PROBLEM = make_problem("bfloat16", "bfloat16", 40, 56, 320)
CONFIG = KernelConfig(tile_m=32, tile_n=32, tile_k=64, stages=2)
BUFFERS = random_buffers(np.random.default_rng(0), PROBLEM)[0]
# One loads straight to LDS, and the other through registers.
BOTH_PIPELINES = pytest.mark.parametrize("chip", ["gfx950", "gfx1201"])


def run(chip, edit=lambda mlir: mlir, **fields):
    kernel = build(make_plan(PROBLEM, chip, CONFIG))  # Past the caches, as it may be broken.
    return simulate(dataclasses.replace(kernel, source=edit(kernel.source), **fields), BUFFERS)


def without(op):
    return lambda mlir: re.sub(rf".*{re.escape(op)}.*\n", "", mlir)


def tamper(monkeypatch, owner, name, change):
    """Passes the arguments of one of the generator's functions through `change`."""
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *x, **keywords: original(*change(*x), **keywords))


@BOTH_PIPELINES
def test_the_unbroken_kernel_is_right(chip):
    result = check_product(PROBLEM, chip, CONFIG)
    # Each operand is read once for each of two tiles of the other.
    assert result.bytes_read == {name: 2 * x.nbytes for name, x in PROBLEM.inputs.items()}


@BOTH_PIPELINES
def test_without_barriers_a_read_races_with_a_write(chip):
    complaint = (
        r"llvm.load at line \d+: missing (barrier|wait): read of byte \d+ .* wave \d's write"
    )
    with pytest.raises(SimulationError, match=complaint):
        run(chip, without("lds_barrier"))


def test_each_barrier_of_the_loop_is_missed():
    kernel = generate(PROBLEM, "gfx950", CONFIG)
    lines = kernel.source.splitlines()
    start, end = (
        next(number for number, line in enumerate(lines) if op in line)
        for op in ("scf.for", "scf.yield")
    )
    races = set()
    for number in (number for number in range(start, end) if "lds_barrier" in lines[number]):
        mlir = "\n".join(lines[:number] + lines[number + 1 :])
        with pytest.raises(SimulationError, match="missing") as error:
            simulate(dataclasses.replace(kernel, source=mlir), BUFFERS)
        races.add(re.search(r"(\w+) of byte .*'s (\w+)", str(error.value)).groups())
    assert races == {("read", "write"), ("write", "read")}


def test_a_bare_barrier_does_not_finish_lds_writes(monkeypatch):
    def bare_barrier(machine, op):
        machine.queues.barrier(machine.lanes)

    monkeypatch.setitem(_HANDLERS, "rocdl.s.barrier", bare_barrier)
    with pytest.raises(SimulationError, match="missing wait: read"):
        run("gfx1201", lambda mlir: mlir.replace("amdgpu.lds_barrier", "rocdl.s.barrier"))


def test_a_missing_wait():
    with pytest.raises(SimulationError, match="missing wait: read"):
        run("gfx950", without("memory_counter_wait"))


def test_a_wait_that_lets_one_load_too_many_stay_in_flight(monkeypatch):
    tamper(monkeypatch, tile, "wait_for_loads", lambda count: [count + 1])
    with pytest.raises(SimulationError, match="missing wait"):
        run("gfx950")


def test_a_wait_after_the_barrier_helps_only_its_own_wave():
    def swap(mlir):
        return re.sub(r"(.*memory_counter_wait.*\n)(.*lds_barrier.*\n)", r"\2\1", mlir)

    with pytest.raises(SimulationError, match="missing barrier: read"):
        run("gfx950", swap)


@pytest.mark.parametrize(("chip", "op"), [("gfx950", "async.lds"), ("gfx1201", "llvm.store")])
def test_a_read_of_unwritten_lds(chip, op):
    with pytest.raises(SimulationError, match="read of unwritten LDS"):
        run(chip, without(op))


@BOTH_PIPELINES
def test_an_access_beyond_lds(chip):
    with pytest.raises(SimulationError, match=r"out-of-range .* @lds, which has 1024 bytes"):
        run(chip, lambda mlir: re.sub(r"llvm.array<\d+", "llvm.array<1024", mlir))


@BOTH_PIPELINES
def test_a_descriptor_that_reaches_past_its_buffer(chip, monkeypatch):
    def whole(buffer, rows, *others):
        size = CONFIG.tile_m * rows.pitch
        return [buffer, dataclasses.replace(rows, count=CONFIG.tile_m, size=size), *others]

    tamper(monkeypatch, staged.kernel, "Rows", whole)
    with pytest.raises(SimulationError, match=r"out-of-range .* of [ab], which has"):
        run(chip)


@BOTH_PIPELINES
def test_a_descriptor_that_ends_inside_an_access(chip, monkeypatch):
    tamper(
        monkeypatch, tile.Descriptor, "at", lambda pointer, size, flags: [pointer, size - 2, flags]
    )
    with pytest.raises(SimulationError, match="not every chip checks"):
        run(chip)


@BOTH_PIPELINES
def test_a_descriptor_with_the_wrong_flags(chip, monkeypatch):
    tamper(monkeypatch, tile.Descriptor, "at", lambda pointer, size, _: [pointer, size, 0])
    with pytest.raises(SimulationError, match="flags"):
        run(chip)


@pytest.mark.parametrize(
    ("chip", "flipped"), [("gfx950", 1 << 24), ("gfx1201", 1 << 25), ("gfx1201", 39 << 12)]
)
def test_a_descriptor_with_a_reserved_bit_compression_or_no_format(chip, flipped, monkeypatch):
    tamper(monkeypatch, tile.Descriptor, "at", lambda *x: [*x[:2], x[2] ^ flipped])
    with pytest.raises(SimulationError, match="flags"):
        run(chip)


def test_a_masked_offset_that_the_scalar_offset_wraps_round(monkeypatch):
    def masked(buffer, size, *_):
        return buffer, size, emit.constant(tile.MASKED), tile.MASKED

    tamper(monkeypatch, tile.Descriptor, "load", masked)
    with pytest.raises(SimulationError, match="wraps it round"):
        run("gfx1201")


def test_a_store_beyond_the_output():
    with pytest.raises(SimulationError, match=r"out-of-range access .* of out,"):
        run("gfx950", outputs=(Buffer("out", (PROBLEM.m * PROBLEM.n - 1,), PROBLEM.out.dtype),))


def test_a_misaligned_lds_access(monkeypatch):
    tamper(monkeypatch, tile, "load_shared", lambda at, size: [emit.offset(at, 8), size])
    with pytest.raises(SimulationError, match="no multiple of 16"):
        run("gfx950")


@pytest.mark.parametrize("chip", ["gfx950", "gfx1201", "gfx1250"])
def test_a_load_from_an_address_that_is_no_multiple_of_4(chip, monkeypatch):
    tamper(monkeypatch, staged.kernel, "Rows", lambda buffer, *x: [emit.offset(buffer, 2), *x])
    with pytest.raises(SimulationError, match=r"misaligned access .* no multiple of 4"):
        run(chip)


def test_an_lds_access_that_is_aligned_only_as_it_declares(monkeypatch):
    tamper(monkeypatch, tile, "load_shared", lambda at, size: [emit.offset(at, 8), size])
    with pytest.raises(SimulationError, match="no multiple of 16"):
        run("gfx950", lambda mlir: mlir.replace("alignment = 16 ", "alignment = 8 "))


def test_scales_that_go_straight_to_lds_from_rows_of_90_bytes(monkeypatch):
    """As they would at K=2880, if the plan took no notice."""
    careless, channel = {"is_shifted": False, "path": "direct"}, plan.Channel
    monkeypatch.setattr(plan, "Channel", lambda **fields: channel(**fields | careless))
    problem = make_problem("mxfp4", "mxfp4", 32, 32, 2880)
    kernel = build(make_plan(problem, "gfx950", KernelConfig(tile_m=32, tile_n=32, split_k=1)))
    with pytest.raises(SimulationError, match=r"async.lds .* misaligned .* 90 of a_scale"):
        simulate(kernel, random_buffers(np.random.default_rng(0), problem)[0])


def test_an_immediate_offset_that_its_field_cannot_hold(monkeypatch):
    tamper(monkeypatch, tile.Descriptor, "load_to_lds", lambda *x: [*x[:5], 4096])
    with pytest.raises(SimulationError, match="does not fit in 12 bits"):
        run("gfx950")


def test_a_scalar_register_for_a_value_that_lanes_disagree_on(monkeypatch):
    tamper(monkeypatch, emit, "pinned", lambda _: [emit.op("rocdl.workitem.id.x", "i32")])
    with pytest.raises(SimulationError, match="scalar register differs within a wave"):
        run("gfx950")


def test_a_tensor_at_a_misaligned_place_in_lds(monkeypatch):
    tamper(monkeypatch, tile, "load_tensor", lambda *x: [*x[:2], emit.offset(x[2], 8), x[3]])
    with pytest.raises(SimulationError, match="LDS address is no multiple of 16"):
        run("gfx1250")


def test_a_tensor_without_rows(monkeypatch):
    load = tile.load_tensor
    monkeypatch.setattr(tile, "load_tensor", lambda *x, shape, existing: load(*x, (0, 4), existing))
    with pytest.raises(SimulationError, match="size of zero"):
        run("gfx1250")


def test_a_store_to_an_address_that_is_no_multiple_of_4(monkeypatch):
    tamper(monkeypatch, tile.Descriptor, "store", lambda *x: [*x[:2], x[2] & -32 | 2])
    with pytest.raises(SimulationError, match=r"misaligned access .* of out"):
        run("gfx950")


def test_a_wait_that_lets_one_tensor_too_many_stay_in_flight(monkeypatch):
    tamper(monkeypatch, tile, "wait_for_tensors", lambda count: [count + 1])
    with pytest.raises(SimulationError, match="missing wait"):
        run("gfx1250")


def test_the_counter_of_loads_does_not_wait_for_tensors():
    with pytest.raises(SimulationError, match="missing wait"):
        run("gfx1250", lambda mlir: mlir.replace("wait tensor(", "wait load("))


@pytest.mark.parametrize(
    "a, instruction, lacking",
    [("mxfp4", "v_wmma_scale_f32_32x16x128_f4", "instruction"), ("bfloat16", None, "conversion")],
)
def test_first_silicon_lacks_some_instructions(a, instruction, lacking):
    problem = make_problem(a, "mxfp4", 16, 32, 128)
    kernel = generate(problem, "gfx1250", KernelConfig(instruction=instruction))
    buffers = random_buffers(np.random.default_rng(0), problem)[0]
    with pytest.raises(SimulationError, match=f"gfx1250-strict has no such {lacking}"):
        simulate(dataclasses.replace(kernel, chip="gfx1250-strict"), buffers)


def test_output_left_unwritten():
    with pytest.raises(SimulationError, match=r"out at byte \d+ is never written"):
        run("gfx950", grid=(3, 1, 1))


def test_output_written_by_two_workgroups():
    with pytest.raises(SimulationError, match=r"out at byte \d+ is written twice"):
        run("gfx950", grid=(4, 2, 1))


def test_output_written_twice_in_turn():
    with pytest.raises(SimulationError, match="written twice"):
        run("gfx950", lambda mlir: re.sub(r"(.*buffer.store.*\n)", r"\1\1", mlir))


def test_an_unknown_operation_is_an_error():
    with pytest.raises(SimulationError, match=r"arith.divsi at line \d+: .* does not know"):
        run("gfx950", lambda mlir: mlir.replace("arith.muli", "arith.divsi"))


def test_a_kernel_for_another_chip():
    kernel = generate(PROBLEM, "gfx950", CONFIG)
    with pytest.raises(SimulationError, match="gfx942 has no 16-byte load to LDS"):
        simulate(dataclasses.replace(kernel, chip="gfx942"), BUFFERS)
    with pytest.raises(SimulationError, match="gfx1250 has no waves of 64"):
        simulate(dataclasses.replace(kernel, chip="gfx1250"), BUFFERS)


def test_wrong_arguments_are_named():
    kernel = generate(PROBLEM, "gfx950", CONFIG)
    with pytest.raises(ValueError, match="inputs hold"):
        simulate(kernel, {"a": BUFFERS["b"], "b": BUFFERS["a"]})
    with pytest.raises(ValueError, match="workgroups holds 4; expected 0 to 3"):
        simulate(kernel, BUFFERS, workgroups=[0, 4])
    with pytest.raises(ValueError, match=f"at most {MAX_BYTES}"):
        huge = Buffer("out", (MAX_BYTES + 1,), np.dtype(np.uint8))
        simulate(dataclasses.replace(kernel, inputs=(), outputs=(huge,)), {})
