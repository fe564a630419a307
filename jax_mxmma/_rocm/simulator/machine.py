"""Runs several workgroups in lockstep, one MLIR operation at a time.

A value is an array of bit patterns with axes `(workgroup, wave, lane, element)`. An axis along
which the value cannot vary has length 1, so uniform values cost little and are known as such.
"""

import contextlib
import fnmatch
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from jax_mxmma._gpu.kernel import Kernel
from jax_mxmma._rocm.simulator import scalars
from jax_mxmma._rocm.simulator.errors import SimulationError
from jax_mxmma._rocm.simulator.memory import GlobalMemory, Lanes, Lds, Queues
from jax_mxmma._rocm.simulator.program import Block, Op, Program, Variable
from jax_mxmma._rocm.simulator.targets import TARGETS

# Called with the machine, the operation and its operands; returns its result, or a list of them.
Handler = Callable[..., Any]
_Handler = TypeVar("_Handler", bound=Handler)
_HANDLERS: dict[str, Handler] = {}


def handles(*names: str) -> Callable[[_Handler], _Handler]:
    """Registers a handler. A name like `rocdl.swmmac.*` stands for all that start so.

    A call of an LLVM intrinsic goes by the intrinsic's name.
    """

    def register(handler: _Handler) -> _Handler:
        _HANDLERS.update(dict.fromkeys(names, handler))
        return handler

    return register


@functools.cache
def _handler(name: str) -> Handler:
    for pattern, handler in _HANDLERS.items():
        if fnmatch.fnmatchcase(name, pattern):
            return handler
    raise SimulationError("the simulator does not know this operation")


class _LocatedError(SimulationError):
    """An error that already names its operation, so enclosing loops leave it alone."""


class Machine:
    def __init__(self, kernel: Kernel, program: Program, workgroups: np.ndarray) -> None:
        self.kernel = kernel
        self.target = TARGETS[kernel.chip]
        self.workgroups = workgroups
        self.bank_conflicts = 0
        self.shape = (len(workgroups), kernel.threads // kernel.wave_size, kernel.wave_size)
        self.queues = Queues(*self.shape[:2])
        self.lds = Lds("@lds", program.lds_bytes, self.queues)
        self.lanes = Lanes(workgroups, np.ones(self.shape, bool))
        self.exposed: list[GlobalMemory] = []  # Those whose address has become a number.
        self._values: dict[Variable, Any] = {}

    def run(self, block: Block, arguments: Sequence[Any]) -> list[Any]:
        values = self._values
        values.update(zip(block.arguments, arguments, strict=True))
        for op in block.ops:
            try:
                results = _handler(op.name)(self, op, *[values[value] for value in op.operands])
            except _LocatedError:
                raise
            except SimulationError as error:
                line = re.findall(r":(\d+):\d+", op.location)
                place = f"{op.name} at line {line[0]}" if line else op.name
                raise _LocatedError(f"{self.kernel.name}: {place}: {error}") from None
            if isinstance(results, list):
                values.update(zip(op.results, results, strict=True))
            elif op.results:
                values[op.results[0]] = results
            for value in op.last_uses:
                del values[value]
        return [values[value] for value in block.yields]

    @contextlib.contextmanager
    def only(self, condition: np.ndarray) -> Iterator[bool]:
        """Switches off the lanes where `condition` is false, and says whether any are left."""
        outer = self.lanes
        if not condition.all():
            self.lanes = Lanes(self.workgroups, outer.active & condition[..., 0])
        yield self.lanes.count > 0
        self.lanes = outer

    def require(self, condition: np.ndarray, complaint: str) -> None:
        """Stops unless `condition` holds in every active lane."""
        if not condition.all():
            self.lanes.forbid(~self.lanes.pick(condition), lambda _: complaint)


@handles("scf.if")
def _if(machine: Machine, op: Op, condition: np.ndarray) -> None:
    if op.results:
        raise SimulationError("a branch with results is not modelled")
    for region, taken in zip(op.regions, (condition != 0, condition == 0), strict=True):
        with machine.only(taken) as any_left:
            if any_left:
                machine.run(region, [])


@handles("scf.for")
def _for(machine: Machine, op: Op, *operands: Any) -> list[Any]:
    bits = op.operands[0].type.bits
    position, end, step = (scalars.signed(bound, bits) for bound in operands[:3])
    machine.require(step > 0, "the loop's step is not positive")
    carried = list(operands[3:])
    while True:
        running = position < end
        with machine.only(running) as any_left:
            if not any_left:
                return carried
            results = machine.run(op.regions[0], [scalars.wrap(position, bits), *carried])
        if not running.all():
            results = [np.where(running, *pair) for pair in zip(results, carried, strict=True)]
        carried = results
        position = position + step


@handles("rocdl.workitem.id.x")
def _thread_id(machine: Machine, op: Op) -> np.ndarray:
    return np.arange(machine.kernel.threads, dtype=np.uint32).reshape(1, *machine.shape[1:], 1)


@handles("rocdl.workgroup.id.x")
def _workgroup_id(machine: Machine, op: Op) -> np.ndarray:
    return machine.workgroups[:, 0].astype(np.uint32).reshape(-1, 1, 1, 1)


@handles("rocdl.readfirstlane")
def _read_first_lane(machine: Machine, op: Op, value: np.ndarray) -> np.ndarray:
    return machine.lanes.first(value)


@handles("llvm.intr.ctpop")
def _count_bits(machine: Machine, op: Op, value: np.ndarray) -> np.ndarray:
    return scalars.wrap(np.bitwise_count(value), op.type.bits)


@handles("rocdl.ballot")
def _ballot(machine: Machine, op: Op, votes: np.ndarray) -> np.ndarray:
    cast = votes[..., 0] & machine.lanes.active
    return scalars.wrap(scalars.regroup(cast, 1, cast.shape[-1]), op.type.bits)[..., None]


@handles("rocdl.ds_swizzle")
def _swizzle(machine: Machine, op: Op, value: np.ndarray, pattern: np.ndarray) -> np.ndarray:
    """Within each 32 lanes, three masks give the lane to read. An inactive one gives zero."""
    if (masks := pattern.item()) >> 15:
        raise SimulationError("only the mode with masks is modelled")
    lane = np.arange(machine.kernel.wave_size)
    source = lane & 32 | ((lane & masks | masks >> 5) ^ masks >> 10) & 31
    return np.where(machine.lanes.active[..., None], value, 0)[:, :, source]


@handles("llvm.inline_asm")
def _opaque(machine: Machine, op: Op, *operands: np.ndarray) -> np.ndarray | None:
    """An empty string with a tied operand only pins a value to a kind of register."""
    text, constraints = op.attributes["asm_string"], op.attributes["constraints"]
    only_clobbers = not text and all(x.startswith("~{v") for x in constraints.split(","))
    if only_clobbers or (text, constraints) == ("v_nop", ""):
        return None
    if text or constraints not in ("=v,0", "=s,0"):
        raise SimulationError("inline assembly is not modelled")
    (value,) = operands
    if constraints == "=s,0":
        first = machine.lanes.first(value)
        machine.require(value == first, "a value for a scalar register differs within a wave")
        return first
    return value.repeat(machine.shape[2] // value.shape[2], axis=2)


@handles("rocdl.sched.barrier")
def _scheduling_hint(machine: Machine, op: Op) -> None:
    """Only LLVM heeds a scheduling barrier."""
