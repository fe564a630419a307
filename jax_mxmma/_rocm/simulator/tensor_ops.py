"""gfx1250's tensor data mover, for tiles of two dimensions (CDNA5 ISA guide, section 10.11)."""

import math

import numpy as np

from jax_mxmma._rocm.simulator import scalars
from jax_mxmma._rocm.simulator.errors import SimulationError
from jax_mxmma._rocm.simulator.machine import Machine, handles
from jax_mxmma._rocm.simulator.memory import LOADS, Lds, Pointer, Transfer
from jax_mxmma._rocm.simulator.program import Op

# Each buffer lies in the middle of a range of addresses of its own.
_RANGE_BITS = 48
_MIDDLE = 1 << _RANGE_BITS - 1


@handles("llvm.ptrtoint")
def _address(machine: Machine, op: Op, pointer: Pointer) -> np.ndarray:
    if isinstance(pointer.memory, Lds):
        return scalars.wrap(pointer.offset, op.type.bits)
    if pointer.memory not in machine.exposed:
        machine.exposed.append(pointer.memory)
    start = (machine.exposed.index(pointer.memory) << _RANGE_BITS) + _MIDDLE
    return scalars.wrap(pointer.offset + start, op.type.bits)


class _Group:
    """Words of a descriptor."""

    def __init__(self, machine: Machine, words: np.ndarray) -> None:
        machine.require(words == machine.lanes.first(words), "the descriptor differs within a wave")
        self._bits = scalars.regroup(machine.lanes.pick(words)[:: machine.shape[2]], 32, 1)

    def field(self, high: int, low: int) -> np.ndarray:
        """The bits from `high` down to `low`, as a column with a row for each running wave."""
        weights = 1 << np.arange(high - low + 1, dtype=np.int64)
        return self._bits[:, low : high + 1] @ weights[:, None]

    def constant(self, high: int, low: int) -> int:
        return _same(self.field(high, low))


def _same(values: np.ndarray) -> int:
    if (values != values[0]).any():
        raise SimulationError("tiles whose shapes or buffers differ between waves are not modelled")
    return int(values[0, 0])


@handles("rocdl.tensor.load.to.lds")
def _load_tensor(machine: Machine, op: Op, *groups: np.ndarray) -> None:
    lanes, wave_size = machine.lanes, machine.kernel.wave_size
    if not machine.target.loads_tensors:
        raise SimulationError(f"{machine.kernel.chip} has no tensor loads")
    machine.require(lanes.active.all(axis=2)[..., None, None], "a tensor load ignores lane masks")
    place, shape = (_Group(machine, words) for words in groups[:2])
    if (place.constant(31, 0), place.constant(127, 121)) != (1, 2 << 5):
        raise SimulationError("the descriptor is not that of one plain tile")
    extras = [shape.constant(*bits) for bits in [(15, 0), (19, 18), (21, 21), (159, 144)]]
    if any(extras) or any(words.any() for words in groups[2:]):
        raise SimulationError("multicast, barriers, iteration and more dimensions are not modelled")

    size = 1 << shape.constant(17, 16)
    length, rows = shape.constant(127, 112) * size, shape.constant(143, 128)
    if not length * rows:
        raise SimulationError(
            "a tile with a size of zero has fewer dimensions, and is not modelled"
        )
    interval, amount = 8 << shape.constant(24, 22), 0
    if shape.constant(20, 20):
        amount = 4 * (shape.constant(31, 25) + 1)
        if length % 4 or (interval == 8) != (amount == 4):
            raise SimulationError("the result of this padding is unpredictable")
    address = place.field(120, 64)
    source = machine.exposed[_same(address >> _RANGE_BITS)]
    corner = address % (1 << _RANGE_BITS) - _MIDDLE
    existing_length, existing_rows = shape.field(79, 48) * size, shape.field(111, 80)
    pitch, target = shape.field(207, 160) * size, place.field(63, 32)
    if (target % 16).any():
        raise SimulationError("the tile's LDS address is no multiple of 16")

    # The lanes stand in for the mover: each takes a run that no gap interrupts.
    run = math.gcd(length, interval if amount else length)
    for first in range(0, rows * length, wave_size * run):
        position = np.arange(first, rows * length, run)[:wave_size]
        row, byte = divmod((position[:, None] + np.arange(0, run, size)).ravel(), length)
        places = (target + position + position // interval * amount).ravel()
        enabled = ((row < existing_rows) & (byte < existing_length)).reshape(len(places), -1)
        access = Transfer((corner + row * pitch + byte).reshape(enabled.shape), size, enabled)
        with machine.only(np.arange(wave_size)[:, None] < len(position)):
            data = source.read(machine.lanes, access)
            machine.lds.write(machine.lanes, places, data, LOADS, is_new=not first)
