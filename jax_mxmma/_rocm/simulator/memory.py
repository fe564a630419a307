"""Global memory and LDS, which check every access."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from jax_mxmma._rocm.simulator.errors import SimulationError


class Lanes:
    """The lanes that are running. An access has a row for each of them."""

    def __init__(self, workgroups: np.ndarray, active: np.ndarray) -> None:
        self.active = active
        self.count = int(np.count_nonzero(active))
        self._workgroups = workgroups

    @functools.cached_property
    def places(self) -> tuple[np.ndarray, ...]:
        """The workgroup, wave and lane of each row."""
        return np.nonzero(self.active)

    @functools.cached_property
    def waves(self) -> np.ndarray:
        """Whether each wave has a running lane."""
        return np.asarray(self.active.any(axis=2))

    def pick(self, value: np.ndarray) -> np.ndarray:
        everywhere = np.empty((*self.active.shape, value.shape[-1]), value.dtype)
        everywhere[...] = value
        if self.count == self.active.size:
            return everywhere.reshape(self.count, -1)
        return everywhere[self.active]

    def spread(self, rows: np.ndarray) -> np.ndarray:
        if self.count == self.active.size:
            return rows.reshape(*self.active.shape, -1)
        value = np.zeros((*self.active.shape, rows.shape[-1]), rows.dtype)
        value[self.active] = rows
        return value

    def first(self, value: np.ndarray) -> np.ndarray:
        """The value in each wave's first running lane."""
        if value.shape[2] == 1 or self.count == self.active.size:
            return value[:, :, :1]
        return np.take_along_axis(value, self.active.argmax(axis=2)[..., None, None], axis=2)

    def forbid(self, faults: np.ndarray, complaint: Callable[[int], str]) -> None:
        """Stops at the first row that holds a fault."""
        if faults.any():
            row = int(np.nonzero(faults)[0][0])
            group, wave, lane = (axis[row] for axis in self.places)
            workgroup = tuple(self._workgroups[group].tolist())
            raise SimulationError(
                f"{complaint(row)} (workgroup {workgroup}, wave {wave}, lane {lane})"
            )


def _windows(array: np.ndarray, size: int) -> np.ndarray:
    """Every run of `size` items along the last axis."""
    shape = (*array.shape[:-1], array.shape[-1] - size + 1, size)
    return np.ndarray(shape, array.dtype, array, strides=(*array.strides, array.itemsize))


def _check_range(
    lanes: Lanes, outside: np.ndarray, address: np.ndarray, name: str, size: int
) -> None:
    lanes.forbid(
        outside,
        lambda row: (
            f"out-of-range access at byte {address[row][outside[row]][0]} of {name}, "
            f"which has {size} bytes"
        ),
    )


@dataclasses.dataclass(frozen=True)
class Transfer:
    """Each row's `address` of pieces of `unit` bytes, and whether they passed the range check."""

    address: np.ndarray
    unit: int
    enabled: np.ndarray


class GlobalMemory:
    """One argument of the kernel."""

    def __init__(self, name: str, data: np.ndarray, *, is_output: bool = False) -> None:
        self.name = name
        self.data = data
        self.bytes_read = 0
        # Zeroed pages take no memory until they are touched.
        self.written = np.zeros(data.size, bool) if is_output else None

    def read(self, lanes: Lanes, access: Transfer) -> np.ndarray:
        if self.written is not None:
            raise SimulationError(f"the kernel reads {self.name}, which is an output")
        rows = np.zeros(access.address.shape, f"u{access.unit}")
        if (starts := self._starts(lanes, access)).size:
            rows[access.enabled] = _windows(self.data, access.unit).view(rows.dtype)[starts, 0]
            self.bytes_read += starts.size * access.unit
        return rows.view(np.uint8)

    def write(self, lanes: Lanes, access: Transfer, rows: np.ndarray) -> None:
        if self.written is None:
            raise SimulationError(f"the kernel writes to {self.name}, which is an input")
        if not (starts := self._starts(lanes, access)).size:
            return
        written, ordered = _windows(self.written, access.unit), np.sort(starts)
        overlaps = ordered[1:][np.diff(ordered) < access.unit]
        if (twice := np.append(overlaps, starts[written[starts].any(axis=-1)])).size:
            lanes.forbid(
                access.enabled & (access.address == twice[0]),
                lambda _: f"{self.name} at byte {twice[0]} is written twice",
            )
        written[starts] = True
        pieces = rows.reshape(len(rows), -1, access.unit)
        _windows(self.data, access.unit)[starts] = pieces[access.enabled]

    def _starts(self, lanes: Lanes, access: Transfer) -> np.ndarray:
        address, size = access.address, self.data.size
        outside = access.enabled & ((address < 0) | (address > size - access.unit))
        _check_range(lanes, outside, address, self.name, size)
        misaligned = access.enabled & (address % access.unit != 0)
        lanes.forbid(
            misaligned,
            lambda row: (
                f"misaligned access at byte {address[row][misaligned[row]][0]} of {self.name}, "
                f"which is no multiple of {access.unit}: a chip may ignore the low bits"
            ),
        )
        return address[access.enabled]


# A wave has two queues that touch LDS, and each finishes its work in order.
DS, LOADS = 0, 1


class Queues:
    """Numbers each wave's LDS accesses, and tracks which of them every wave may rely on."""

    def __init__(self, groups: int, waves: int) -> None:
        self.issued = np.zeros((groups, waves, 2), np.int32)
        self.finished = np.zeros_like(self.issued)
        # By workgroup and observing wave, then by the other wave and its queue.
        self.visible = np.zeros((groups, waves, waves, 2), np.int32)
        self._own = np.arange(waves)
        self.visible[:, self._own, self._own, DS] = np.iinfo(np.int32).max

    def issue(self, lanes: Lanes, queue: int, count: int = 1) -> np.ndarray:
        """The number of a new access, for each row."""
        self.issued[..., queue] += count * lanes.waves
        return self.issued[*lanes.places[:2], queue]

    def wait(self, lanes: Lanes, queue: int, outstanding: int) -> None:
        finished = self.finished[..., queue]
        reached = self.issued[..., queue] - outstanding
        np.maximum(finished, reached, out=finished, where=lanes.waves)
        self.visible[:, self._own, self._own, LOADS] = self.finished[..., LOADS]

    def barrier(self, lanes: Lanes) -> None:
        arrived = lanes.active.all(axis=(1, 2))
        lanes.forbid(~arrived[lanes.places[0]], lambda _: "not every lane reaches this barrier")
        self.visible[arrived] = np.maximum(self.visible, self.finished[:, None])[arrived]

    def missing(self, group: int, wave: int, queue: int, number: int) -> str:
        """What the kernel lacks, given an access that another cannot rely on."""
        finished = number <= self.finished[group, wave, queue]
        return "missing barrier" if finished else "missing wait"


class Lds:
    """The LDS of every workgroup. Each byte remembers who last wrote it and read it."""

    def __init__(self, name: str, size: int, queues: Queues) -> None:
        groups, waves, _ = queues.issued.shape
        self.name = name
        self.size = size
        self._queues = queues
        self._data = np.zeros((groups, size), np.uint8)
        # A writer is `2 * wave + queue`. Numbers start at 1.
        self._writer = np.zeros((groups, size), np.uint8)
        self._write_number = np.zeros((groups, size), np.int32)
        self._read_number = np.zeros((groups, waves, size), np.int32)

    def read(self, lanes: Lanes, address: np.ndarray, size: int) -> np.ndarray:
        group, wave, _ = lanes.places
        self._check_range(lanes, address, size)
        numbers = _windows(self._write_number, size)[group, address]
        lanes.forbid(
            numbers == 0,
            lambda row: (
                f"read of unwritten LDS at byte {address[row] + numbers[row].argmin()} "
                f"of {self.name}"
            ),
        )
        self._check_writers(lanes, address, numbers, "read")
        issued = self._queues.issue(lanes, DS)
        _windows(self._read_number, size)[group, wave, address] = issued[:, None]
        return _windows(self._data, size)[group, address]

    def write(
        self,
        lanes: Lanes,
        address: np.ndarray,
        rows: np.ndarray,
        queue: int,
        *,
        is_new: bool = True,
    ) -> None:
        """Writes each row. Unless the write `is_new`, it is part of the queue's last access."""
        group, wave, _ = lanes.places
        size = rows.shape[-1]
        self._check_range(lanes, address, size)
        numbers = _windows(self._write_number, size)
        self._check_writers(lanes, address, numbers[group, address], "write")
        self._check_readers(lanes, address, size)
        numbers[group, address] = self._queues.issue(lanes, queue, int(is_new))[:, None]
        _windows(self._writer, size)[group, address] = (2 * wave + queue)[:, None]
        data = _windows(self._data, size)
        data[group, address] = rows
        lanes.forbid(
            data[group, address] != rows,
            lambda row: f"two lanes write different data to byte {address[row]} of {self.name}",
        )

    def settle(self) -> None:
        """Every byte now counts as written by the first wave's first access, and as unread."""
        if self._write_number.any():  # A loop that leaves LDS alone has had no such access.
            self._writer[:], self._write_number[:], self._read_number[:] = DS, 1, 0

    def _check_range(self, lanes: Lanes, address: np.ndarray, size: int) -> None:
        address = address[:, None]
        outside = (address < 0) | (address > self.size - size)
        _check_range(lanes, outside, address, self.name, self.size)

    def _check_writers(
        self, lanes: Lanes, address: np.ndarray, numbers: np.ndarray, access: str
    ) -> None:
        group, wave, _ = lanes.places
        visible = self._queues.visible
        waves = visible.shape[1]
        writers = _windows(self._writer, numbers.shape[-1])[group, address]
        hazards = numbers > visible.take(((group * waves + wave) * 2 * waves)[:, None] + writers)

        def complaint(row: int) -> str:
            byte = hazards[row].argmax()
            other, queue = divmod(int(writers[row, byte]), 2)
            return (
                f"{self._queues.missing(group[row], other, queue, numbers[row, byte])}: {access} "
                f"of byte {address[row] + byte} of {self.name} races with wave {other}'s write"
            )

        lanes.forbid(hazards, complaint)

    def _check_readers(self, lanes: Lanes, address: np.ndarray, size: int) -> None:
        group, wave, _ = lanes.places
        numbers = _windows(self._read_number, size)[group, :, address]
        hazards = numbers > self._queues.visible[group, wave, :, DS, None]

        def complaint(row: int) -> str:
            other, byte = np.argwhere(hazards[row])[0].tolist()
            return (
                f"{self._queues.missing(group[row], other, DS, numbers[row, other, byte])}: write "
                f"of byte {address[row] + byte} of {self.name} races with wave {other}'s read"
            )

        lanes.forbid(hazards, complaint)


@dataclasses.dataclass(frozen=True)
class Pointer:
    """A pointer or a buffer descriptor. Offsets are int64 values, in bytes."""

    memory: GlobalMemory | Lds
    offset: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros((1, 1, 1, 1), np.int64))
    # Of a descriptor: loads from here on give zero, and stores are dropped.
    num_records: np.ndarray | None = None
