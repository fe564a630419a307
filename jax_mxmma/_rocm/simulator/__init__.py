"""Runs a kernel's MLIR on the CPU, lane by lane, and stops at anything unsafe on hardware."""

import dataclasses
import math
from collections.abc import Iterable, Mapping

import numpy as np

from jax_mxmma._gpu.kernel import Kernel
from jax_mxmma._rocm.simulator import matrix_ops, memory_ops, register_ops, rounding_ops, tensor_ops  # noqa: F401
from jax_mxmma._rocm.simulator.errors import SimulationError
from jax_mxmma._rocm.simulator.machine import Machine
from jax_mxmma._rocm.simulator.memory import GlobalMemory, Pointer
from jax_mxmma._rocm.simulator.program import Program, parse
from jax_mxmma._rocm.simulator.targets import TARGETS

__all__ = ["MAX_BYTES", "Result", "SimulationError", "check_size", "simulate"]

# Of all the buffers of a launch together.
MAX_BYTES = 128 << 20
# Enough lanes at once to hide NumPy's cost per call, and few enough to stay in cache.
_LANES_AT_ONCE = 4096
_LDS_BYTES_AT_ONCE = 1 << 20


@dataclasses.dataclass(frozen=True)
class Result:
    # Each output, and which of its bytes were written.
    outputs: dict[str, np.ndarray]
    written: dict[str, np.ndarray]
    # Of each input. Bytes that a descriptor's range check turns away do not count.
    bytes_read: dict[str, int]
    # Cycles lost, summed over every LDS read and write of every wave.
    bank_conflicts: int


def check_size(kernel: Kernel) -> None:
    """Refuses a launch that is too large to simulate whole."""
    if (size := sum(x.nbytes for x in (*kernel.inputs, *kernel.outputs))) > MAX_BYTES:
        raise ValueError(
            f"the operands and result hold {size} bytes; "
            f"the simulator takes at most {MAX_BYTES} ({MAX_BYTES >> 20} MiB)"
        )


def simulate(
    kernel: Kernel,
    inputs: Mapping[str, np.ndarray],
    *,
    workgroups: Iterable[int] | None = None,
) -> Result:
    """Runs a launch on `inputs`, which are taken as bytes.

    `workgroups` runs only those, numbered with x fastest. The buffers may then have any size,
    because memory that these workgroups do not address is never touched.
    """
    total = math.prod(kernel.grid)
    if workgroups is None:
        check_size(kernel)
    chosen = np.arange(total) if workgroups is None else np.array(list(workgroups), np.int64)
    if (strays := chosen[(chosen < 0) | (chosen >= total)]).size:
        raise ValueError(f"workgroups holds {strays[0]}; expected 0 to {total - 1}")
    sizes = {name: array.nbytes for name, array in inputs.items()}
    if sizes != (expected := {x.name: x.nbytes for x in kernel.inputs}):
        raise ValueError(f"inputs hold {sizes} bytes; expected {expected}")

    program = parse(kernel.source, kernel.name)
    _check_launch(kernel, program)
    sources = [GlobalMemory(x.name, inputs[x.name].ravel().view(np.uint8)) for x in kernel.inputs]
    targets = [
        GlobalMemory(x.name, np.zeros(x.nbytes, np.uint8), is_output=True) for x in kernel.outputs
    ]
    if kernel.is_in_place:
        targets[0].data[:] = sources[-1].data
    arguments = [Pointer(memory) for memory in (*sources, *targets)]
    places = np.stack(np.unravel_index(chosen, kernel.grid, order="F"), axis=1)
    lds_bytes = max(program.lds_bytes, 1)
    step = max(min(_LANES_AT_ONCE // kernel.threads, _LDS_BYTES_AT_ONCE // lds_bytes), 1)
    bank_conflicts = 0
    with np.errstate(all="ignore"):
        for start in range(0, len(places), step):
            machine = Machine(kernel, program, places[start : start + step])
            machine.run(program.body, arguments)
            bank_conflicts += machine.bank_conflicts

    outputs, written = {}, {}
    for buffer, target in zip(kernel.outputs, targets, strict=True):
        assert target.written is not None
        if workgroups is None and not kernel.is_in_place and not target.written.all():
            byte = target.written.argmin()
            raise SimulationError(f"{kernel.name}: {buffer.name} at byte {byte} is never written")
        outputs[buffer.name] = target.data.view(buffer.dtype).reshape(buffer.shape)
        written[buffer.name] = target.written
    bytes_read = {source.name: source.bytes_read for source in sources}
    return Result(outputs, written, bytes_read, bank_conflicts)


def _check_launch(kernel: Kernel, program: Program) -> None:
    if kernel.chip not in TARGETS:
        raise ValueError(f"the chip is {kernel.chip!r}; expected one of {', '.join(TARGETS)}")
    target = TARGETS[kernel.chip]
    if kernel.wave_size not in target.wave_sizes:
        raise SimulationError(f"{kernel.chip} has no waves of {kernel.wave_size} lanes")
    if kernel.threads % kernel.wave_size or not 0 < kernel.threads <= 1024:
        raise SimulationError(f"{kernel.threads} threads are not whole waves of at most 1024")
    if (size := program.lds_bytes) > target.lds_bytes:
        raise SimulationError(f"{size} bytes of LDS exceed {kernel.chip}'s {target.lds_bytes}")
