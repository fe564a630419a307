"""Counts the cache lines that a workgroup fetches from L2, from the simulator's addresses."""

import collections
import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_mxmma._gpu.kernel import Kernel
from jax_mxmma._rocm.hardware.chips import CHIPS, LINE_BYTES
from jax_mxmma._rocm.simulator.machine import Machine
from jax_mxmma._rocm.simulator.memory import GlobalMemory, Lanes, Pointer, Transfer
from jax_mxmma._rocm.simulator.program import Block, Program, parse

_MATRIX_OP = re.compile("mfma|wmma|swmmac")
# The first trip fills L1, and the loads of the last may find nothing left to fetch.
_TRIPS = 4
_MODERATE = 0x3F  # As the bytes of a scale of any type.


@dataclasses.dataclass(frozen=True)
class Traffic:
    """What one workgroup fetches while each wave issues `products` matrix instructions."""

    products: int
    lines: collections.Counter[str]  # For each buffer.
    loaded_bytes: int
    bank_conflicts: int
    all_bank_conflicts: int  # In the rest of what was simulated too.


def count(kernel: Kernel, neighbours: int = 1, rows: int = 0) -> Traffic:
    """The traffic of two trips from the middle of the loop, or of the whole run if short.

    A line is fetched unless it is among the last that this workgroup used, in its share of an L1
    that serves `neighbours` workgroups. If the product is ragged, its groups have `rows`.
    """
    stretches = _trace(kernel, rows)
    trips = [stretch for stretch in stretches if stretch.is_trip]
    # Loads run ahead, so in a short loop those of the middle may be past the end.
    has_middle = len(trips) == _TRIPS and all(x.loaded_bytes for x in trips[1:-1])
    counted = trips[1:-1] if has_middle else stretches
    recent: collections.OrderedDict[tuple[str, int], None] = collections.OrderedDict()
    fetched: collections.Counter[str] = collections.Counter()
    for stretch in stretches:
        is_counted = any(stretch is each for each in counted)
        for buffer, _, addresses in stretch.loads:
            for number in np.unique(addresses // LINE_BYTES).tolist():
                fetched[buffer] += is_counted and (buffer, number) not in recent
                recent[buffer, number] = None
                recent.move_to_end((buffer, number))
                if len(recent) > CHIPS[kernel.chip].l1_lines // neighbours:
                    recent.popitem(last=False)
    return Traffic(
        products=sum(stretch.products for stretch in counted),
        lines=fetched,
        loaded_bytes=sum(stretch.loaded_bytes for stretch in counted),
        bank_conflicts=sum(stretch.bank_conflicts for stretch in counted),
        all_bank_conflicts=sum(stretch.bank_conflicts for stretch in stretches),
    )


@dataclasses.dataclass
class _Stretch:
    """A part of a workgroup's run.

    Attributes:
      loads: for each load from global memory, its buffer, the size of its pieces, and the bytes
        at which they start.
      products: the matrix instructions of one wave.
    """

    loads: list[tuple[str, int, np.ndarray]] = dataclasses.field(default_factory=list)
    products: int = 0
    bank_conflicts: int = 0
    is_trip: bool = False

    @property
    def loaded_bytes(self) -> int:
        return sum(size * at.size for _, size, at in self.loads)


def _trace(kernel: Kernel, rows: int) -> list[_Stretch]:
    """The first workgroup's run, cut wherever a trip round a loop of products starts or ends.

    Trips after the first `_TRIPS` are left out.
    """
    program = parse(kernel.source, kernel.name)
    machine = _Tracer(kernel, program)
    memories = [
        _Repeating(x.name, _pattern(x.name, rows), machine.stretches)
        for x in (*kernel.inputs, *kernel.outputs)
    ]
    with np.errstate(all="ignore"):
        machine.run(program.body, [Pointer(memory) for memory in memories])
    machine.cut(is_trip=False)
    return machine.stretches


def _pattern(buffer: str, rows: int) -> np.ndarray:
    """Moderate scales, which take one pass, and a first workgroup that has work."""
    if buffer == "ends":
        return np.array([rows], np.int32)
    return np.array([_MODERATE * buffer.endswith("_scale")], np.uint8)


class _Repeating(GlobalMemory):
    """A buffer that repeats the bytes of a pattern, and so takes no memory."""

    def __init__(self, name: str, pattern: np.ndarray, stretches: list[_Stretch]) -> None:
        super().__init__(name, pattern.view(np.uint8))
        self._stretches = stretches

    def read(self, lanes: Lanes, access: Transfer) -> np.ndarray:
        self._stretches[-1].loads.append((self.name, access.unit, access.address[access.enabled]))
        pieces = self.data[(access.address[..., None] + np.arange(access.unit)) % self.data.size]
        return (pieces * access.enabled[..., None]).reshape(len(pieces), -1)

    def write(self, lanes: Lanes, access: Transfer, rows: np.ndarray) -> None:
        """Nothing reads an output."""


class _Tracer(Machine):
    def __init__(self, kernel: Kernel, program: Program) -> None:
        super().__init__(kernel, program, np.zeros((1, 3), np.int64))
        self.stretches = [_Stretch()]
        self._trips_left = _TRIPS
        self._body = program.body

    def run(self, block: Block, arguments: Sequence[Any]) -> list[Any]:
        products = sum(bool(_MATRIX_OP.search(op.name)) for op in block.ops)
        is_loop = block is not self._body and bool(arguments)  # A branch takes no arguments.
        is_trip = is_loop and products > 0
        if is_trip and not self._trips_left:
            self.lds.settle()  # A ring moves on, with the barriers that we leave out.
            return list(arguments[1:])
        if is_trip:
            self.cut(is_trip=True)
            self._trips_left -= 1
        results = super().run(block, arguments)
        self.stretches[-1].products += products
        if is_trip:
            self.cut(is_trip=False)
        return results

    def cut(self, *, is_trip: bool) -> None:
        """Ends the last stretch, and starts another."""
        self.stretches[-1].bank_conflicts = self.bank_conflicts
        self.bank_conflicts = 0
        self.stretches.append(_Stretch(is_trip=is_trip))
