"""Follows the addresses of one workgroup, on buffers that take no memory."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jax_mxmma._gpu.kernel import Kernel
from jax_mxmma._rocm.simulator.machine import Machine
from jax_mxmma._rocm.simulator.memory import GlobalMemory, Lanes, Pointer, Transfer
from jax_mxmma._rocm.simulator.program import Block, Op, Program, parse

_MATRIX_OP = re.compile("mfma|wmma|swmmac")


@dataclasses.dataclass
class Stretch:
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


def trace(kernel: Kernel, trips: int, patterns: Mapping[str, np.ndarray]) -> list[Stretch]:
    """The first workgroup's run, cut wherever a trip round a loop of products starts or ends.

    Trips after the first `trips` are left out. An input repeats the bytes of its pattern, and is
    zeros if it has none.
    """
    program = parse(kernel.source, kernel.name)
    machine = _Tracer(kernel, program, trips)
    memories = [
        _Repeating(x.name, patterns.get(x.name, np.zeros(1, np.uint8)), machine.stretches)
        for x in (*kernel.inputs, *kernel.outputs)
    ]
    with np.errstate(all="ignore"):
        machine.run(program.body, [Pointer(memory) for memory in memories])
    return machine.stretches


class _Repeating(GlobalMemory):
    def __init__(self, name: str, pattern: np.ndarray, stretches: list[Stretch]) -> None:
        super().__init__(name, pattern.view(np.uint8))
        self._stretches = stretches

    def read(self, lanes: Lanes, access: Transfer) -> np.ndarray:
        self._stretches[-1].loads.append((self.name, access.unit, access.address[access.enabled]))
        pieces = self.data[(access.address[..., None] + np.arange(access.unit)) % self.data.size]
        return (pieces * access.enabled[..., None]).reshape(len(pieces), -1)

    def write(self, lanes: Lanes, access: Transfer, rows: np.ndarray) -> None:
        """Nothing reads an output."""


class _Tracer(Machine):
    def __init__(self, kernel: Kernel, program: Program, trips: int) -> None:
        super().__init__(kernel, program, np.zeros((1, 3), np.int64))
        self.stretches = [Stretch()]
        self._trips_left = trips
        self._loops = [op.regions[0] for op in _ops(program.body) if _is_product_loop(op)]

    def run(self, block: Block, arguments: Sequence[Any]) -> list[Any]:
        is_trip = any(block is body for body in self._loops)
        if is_trip and not self._trips_left:
            self.lds.settle()  # A ring moves on, with the barriers that we leave out.
            return list(arguments[1:])
        if is_trip:
            self._cut(is_trip=True)
            self._trips_left -= 1
        results = super().run(block, arguments)
        self.stretches[-1].products += sum(map(_is_product, block.ops))
        self._count_conflicts()
        if is_trip:
            self._cut(is_trip=False)
        return results

    def _cut(self, *, is_trip: bool) -> None:
        self._count_conflicts()
        self.stretches.append(Stretch(is_trip=is_trip))

    def _count_conflicts(self) -> None:
        self.stretches[-1].bank_conflicts += self.bank_conflicts
        self.bank_conflicts = 0


def _ops(block: Block) -> list[Op]:
    return [*block.ops, *(x for op in block.ops for region in op.regions for x in _ops(region))]


def _is_product(op: Op) -> bool:
    return bool(_MATRIX_OP.search(op.name))


def _is_product_loop(op: Op) -> bool:
    return op.name == "scf.for" and any(map(_is_product, op.regions[0].ops))
