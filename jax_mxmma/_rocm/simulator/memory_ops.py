"""Operations on pointers, buffer descriptors and LDS, and those that order them."""

import dataclasses

import numpy as np

from jax_mxmma._rocm.simulator import banks, scalars
from jax_mxmma._rocm.simulator.errors import SimulationError
from jax_mxmma._rocm.simulator.machine import Machine, handles
from jax_mxmma._rocm.simulator.memory import DS, LOADS, GlobalMemory, Lds, Pointer, Transfer
from jax_mxmma._rocm.simulator.program import Op, Type


@handles("llvm.mlir.addressof")
def _address_of(machine: Machine, op: Op) -> Pointer:
    return Pointer(machine.lds)


@handles("llvm.getelementptr")
def _advance(machine: Machine, op: Op, pointer: Pointer, index: np.ndarray) -> Pointer:
    count = scalars.signed(index, op.operands[1].type.bits)
    offset = pointer.offset + count * op.attributes["elem_type"].bytes
    return dataclasses.replace(pointer, offset=offset)


def _lds(pointer: Pointer) -> Lds:
    if not isinstance(pointer.memory, Lds):
        raise SimulationError("global memory is modelled only through buffer descriptors")
    return pointer.memory


def _lds_address(
    machine: Machine, op: Op, pointer: Pointer, type: Type, *, is_read: bool
) -> np.ndarray:
    """Checks the alignment that LLVM or a chip may assume, and counts bank conflicts."""
    if type.bytes not in (1, 2, 4, 8, 16):
        raise SimulationError(f"an LDS access of {type.bytes} bytes is not modelled")
    alignment = max(op.attributes.get("alignment") or 0, type.bytes)
    machine.require(pointer.offset % alignment == 0, f"the address is no multiple of {alignment}")
    lanes = machine.lanes
    # Workgroups nearly always share their addresses, and then one of them stands for all.
    alike = len(pointer.offset) == 1 and lanes.count == lanes.active.size
    address = np.where(lanes.active[:1] if alike else lanes.active, pointer.offset[..., 0], -1)
    waves = address.reshape(-1, machine.kernel.wave_size)
    cycles = banks.conflicts(machine.target, waves, type.bytes, is_read=is_read)
    machine.bank_conflicts += cycles * (len(lanes.active) // len(address))
    return lanes.pick(pointer.offset)[:, 0]


@handles("llvm.load")
def _load(machine: Machine, op: Op, pointer: Pointer) -> np.ndarray:
    address = _lds_address(machine, op, pointer, op.type, is_read=True)
    rows = _lds(pointer).read(machine.lanes, address, op.type.bytes)
    return scalars.regroup(machine.lanes.spread(rows), 8, op.type.bits)


@handles("llvm.store")
def _store(machine: Machine, op: Op, value: np.ndarray, pointer: Pointer) -> None:
    type = op.operands[0].type
    address = _lds_address(machine, op, pointer, type, is_read=False)
    rows = machine.lanes.pick(scalars.regroup(value, type.bits, 8))
    _lds(pointer).write(machine.lanes, address, rows, DS)


def _require_uniform(machine: Machine, value: np.ndarray, name: str) -> None:
    if value.shape[2] > 1:
        machine.require(value == machine.lanes.first(value), f"{name} differs within a wave")


@handles("rocdl.make.buffer.rsrc")
def _describe(
    machine: Machine,
    op: Op,
    base: Pointer,
    stride: np.ndarray,
    num_records: np.ndarray,
    flags: np.ndarray,
) -> Pointer:
    machine.require(stride == 0, "only raw buffers, of stride 0, are modelled")
    mask, expected = machine.target.raw_buffer_flags
    machine.require(flags & mask == expected, "the flags are not those of a checked raw buffer")
    bits = machine.target.num_records_bits
    machine.require(num_records < 1 << bits, f"num_records does not fit in {bits} bits")
    _require_uniform(machine, base.offset, "the descriptor's base")
    _require_uniform(machine, num_records, "num_records")
    return Pointer(base.memory, base.offset, num_records.astype(np.int64))


def _buffer_access(
    machine: Machine, descriptor: Pointer, offset: np.ndarray, scalar_offset: np.ndarray, size: int
) -> tuple[GlobalMemory, Transfer]:
    """Applies the range check to each dword. Where chips would disagree on it, this stops."""
    assert isinstance(descriptor.memory, GlobalMemory) and descriptor.num_records is not None
    _require_uniform(machine, scalar_offset, "the scalar offset")
    unit = min(size, 4)
    offset = offset.astype(np.int64) + np.arange(0, size, unit)
    enabled = offset < descriptor.num_records
    machine.require(offset + unit <= 1 << 32, "out-of-range access: its offset passes 32 bits")
    offset = offset + scalar_offset
    machine.require(
        ~enabled | (offset + unit <= descriptor.num_records),
        "out-of-range access: it passes num_records in the middle of a dword or by way of the "
        "scalar offset, which not every chip checks",
    )
    machine.require(
        enabled | (offset % (1 << 32) >= descriptor.num_records),
        "out-of-range access: the scalar offset wraps it round into range on some chips",
    )
    pick = machine.lanes.pick
    return descriptor.memory, Transfer(pick(descriptor.offset + offset), unit, pick(enabled))


@handles("rocdl.raw.ptr.buffer.load")
def _buffer_load(
    machine: Machine, op: Op, descriptor: Pointer, offset: np.ndarray, scalar_offset: np.ndarray
) -> np.ndarray:
    buffer, access = _buffer_access(machine, descriptor, offset, scalar_offset, op.type.bytes)
    rows = buffer.read(machine.lanes, access)
    return scalars.regroup(machine.lanes.spread(rows), 8, op.type.bits)


@handles("rocdl.raw.ptr.buffer.store")
def _buffer_store(
    machine: Machine,
    op: Op,
    value: np.ndarray,
    descriptor: Pointer,
    offset: np.ndarray,
    scalar_offset: np.ndarray,
) -> None:
    type = op.operands[0].type
    buffer, access = _buffer_access(machine, descriptor, offset, scalar_offset, type.bytes)
    buffer.write(machine.lanes, access, machine.lanes.pick(scalars.regroup(value, type.bits, 8)))


@handles("rocdl.raw.ptr.buffer.load.async.lds")
def _load_to_lds(
    machine: Machine,
    op: Op,
    descriptor: Pointer,
    target: Pointer,
    size_operand: np.ndarray,
    offset: np.ndarray,
    scalar_offset: np.ndarray,
    immediate: np.ndarray,
) -> None:
    """Lanes land side by side. The immediate offset moves both the source and the target."""
    size = size_operand.item()
    if size not in machine.target.direct_load_bytes:
        raise SimulationError(f"{machine.kernel.chip} has no {size}-byte load to LDS")
    machine.require(immediate < 1 << 12, "the immediate offset does not fit in 12 bits")
    _require_uniform(machine, target.offset, "the LDS address")
    machine.require((target.offset + immediate) % 4 == 0, "the LDS address is no multiple of 4")
    buffer, access = _buffer_access(machine, descriptor, offset + immediate, scalar_offset, size)
    lane = np.arange(machine.kernel.wave_size)[:, None]
    address = machine.lanes.pick(target.offset + immediate + lane * (4 if size == 4 else 16))
    _lds(target).write(machine.lanes, address[:, 0], buffer.read(machine.lanes, access), LOADS)


@handles("amdgpu.memory_counter_wait")
def _wait(machine: Machine, op: Op) -> None:
    """Only loads to LDS count: LLVM may move or merge the others that share their counter."""
    if machine.target.loads_tensors:
        if "tensor" in op.attributes:
            machine.queues.wait(machine.lanes, LOADS, op.attributes["tensor"])
    elif "load" in op.attributes:
        # Before gfx12 there is one counter, and MLIR waits for the sum.
        outstanding = op.attributes["load"] + op.attributes.get("store", 0)
        machine.queues.wait(machine.lanes, LOADS, outstanding)
    if "ds" in op.attributes:
        machine.queues.wait(machine.lanes, DS, op.attributes["ds"])


@handles("amdgpu.lds_barrier")
def _lds_barrier(machine: Machine, op: Op) -> None:
    machine.queues.wait(machine.lanes, DS, 0)
    machine.queues.barrier(machine.lanes)
