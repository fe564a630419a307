"""Operations on a lane's own registers: arithmetic, conversions and vectors."""

from collections.abc import Sequence

import numpy as np

from jax_mxmma._rocm.simulator import scalars
from jax_mxmma._rocm.simulator.errors import SimulationError
from jax_mxmma._rocm.simulator.machine import Machine, handles
from jax_mxmma._rocm.simulator.program import Op

_INTEGER: dict[str, np.ufunc] = {
    "arith.addi": np.add,
    "arith.subi": np.subtract,
    "arith.muli": np.multiply,
    "arith.divui": np.floor_divide,
    "arith.remui": np.remainder,
    "arith.andi": np.bitwise_and,
    "arith.ori": np.bitwise_or,
    "arith.xori": np.bitwise_xor,
    "arith.shli": np.left_shift,
    "arith.shrui": np.right_shift,
    "arith.minui": np.minimum,
    "arith.maxui": np.maximum,
}
_FLOAT: dict[str, np.ufunc] = {
    "arith.addf": np.add,
    "arith.subf": np.subtract,
    "arith.mulf": np.multiply,
    "arith.divf": np.divide,
    "arith.maximumf": np.maximum,
    "llvm.ceil": np.ceil,
}
# By MLIR's number for the predicate. Both are unsigned.
_TESTS: dict[int, np.ufunc] = {0: np.equal, 6: np.less}


@handles("arith.constant")
def _constant(machine: Machine, op: Op) -> np.ndarray | None:
    return op.results[0].constant


@handles(*_INTEGER)
def _integer(machine: Machine, op: Op, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    bits = op.type.bits
    if op.name.startswith("arith.sh"):
        machine.require(right < bits, f"a shift by {bits} bits or more is undefined")
    elif op.name in ("arith.divui", "arith.remui"):
        machine.require(right != 0, "division by zero")
    return scalars.wrap(_INTEGER[op.name](left, right), bits)


@handles("arith.maxsi")
def _signed_maximum(machine: Machine, op: Op, *operands: np.ndarray) -> np.ndarray:
    left, right = (scalars.signed(operand, op.type.bits) for operand in operands)
    return scalars.wrap(np.maximum(left, right), op.type.bits)


@handles(*_FLOAT)
def _float(machine: Machine, op: Op, *operands: np.ndarray) -> np.ndarray:
    values = (scalars.decode(operand, op.type.scalar) for operand in operands)
    return scalars.encode(_FLOAT[op.name](*values), op.type.scalar)


@handles("arith.cmpi")
def _compare(machine: Machine, op: Op, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    if (predicate := op.attributes["predicate"]) not in _TESTS:
        raise SimulationError("the simulator does not know this comparison")
    return _TESTS[predicate](left, right).view(np.uint8)


@handles("arith.select")
def _select(
    machine: Machine, op: Op, condition: np.ndarray, chosen: np.ndarray, other: np.ndarray
) -> np.ndarray:
    return np.where(condition, chosen, other)


@handles("arith.extui", "arith.trunci")
def _resize(machine: Machine, op: Op, codes: np.ndarray) -> np.ndarray:
    return scalars.wrap(codes, op.type.bits)


@handles("arith.extf", "arith.truncf", "arith.sitofp")
def _convert(machine: Machine, op: Op, codes: np.ndarray) -> np.ndarray:
    return scalars.encode(scalars.decode(codes, op.operands[0].type.scalar), op.type.scalar)


@handles("arith.uitofp")
def _convert_unsigned(machine: Machine, op: Op, codes: np.ndarray) -> np.ndarray:
    return scalars.encode(codes.astype(np.float64), op.type.scalar)


@handles("vector.bitcast", "llvm.bitcast", "llvm.arithmetic.fence")
def _keep_bits(machine: Machine, op: Op, codes: np.ndarray) -> np.ndarray:
    return scalars.regroup(codes, op.operands[0].type.bits, op.type.bits)


def _join(parts: Sequence[np.ndarray]) -> np.ndarray:
    shapes = {part.shape[:-1] for part in parts}
    if len(shapes) > 1:
        lanes = np.broadcast_shapes(*shapes)
        parts = [np.broadcast_to(part, (*lanes, part.shape[-1])) for part in parts]
    return np.concatenate(parts, axis=-1)


@handles("vector.extract")
def _extract(machine: Machine, op: Op, vector: np.ndarray) -> np.ndarray:
    (position,) = op.attributes["static_position"]
    return vector[..., position : position + 1]


@handles("vector.from_elements")
def _from_elements(machine: Machine, op: Op, *elements: np.ndarray) -> np.ndarray:
    return _join(elements)


@handles("vector.shuffle")
def _shuffle(machine: Machine, op: Op, *vectors: np.ndarray) -> np.ndarray:
    return _join(vectors).take(op.attributes["mask"], axis=-1)


@handles("vector.broadcast")
def _broadcast(machine: Machine, op: Op, element: np.ndarray) -> np.ndarray:
    return element.repeat(op.type.count // element.shape[-1], axis=-1)


@handles("llvm.amdgcn.perm")
def _permute(
    machine: Machine, op: Op, high: np.ndarray, low: np.ndarray, selectors: np.ndarray
) -> np.ndarray:
    """Selectors 0 to 7 pick a byte, 8 to 11 spread a sign bit, 12 gives 0 and the rest 255."""
    source = scalars.regroup(_join([low, high]), 32, 8)
    constants = np.array([0, 255], np.uint8).reshape(1, 1, 1, 2)
    choices = _join([source, (source[..., 1::2] >> 7) * np.uint8(255), constants])
    picks = np.minimum(scalars.regroup(selectors, 32, 8), 13)
    return scalars.regroup(np.take_along_axis(choices, picks, axis=-1), 8, 32)


@handles("rocdl.cvt.pk.f32.fp8", "rocdl.cvt.f32.fp8")
def _widen_bytes(machine: Machine, op: Op, word: np.ndarray) -> np.ndarray:
    if machine.target.is_first_silicon:
        raise SimulationError(f"{machine.kernel.chip} has no such conversion")
    (which,), count = op.attributes.values(), op.type.count
    codes = scalars.regroup(word, 32, 8)[..., count * int(which) :][..., :count]
    return scalars.encode(scalars.decode(codes, machine.target.scalar("fp8")), "f32")


@handles("rocdl.cvt.scale.pk*.bf16.[fb][pf][468]")
def _widen(machine: Machine, op: Op, packed: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Sources disagree on which lane and byte give the scale, so all of them must be one."""
    if machine.target.family != "gfx1250" or machine.target.is_first_silicon:
        raise SimulationError(f"{machine.kernel.chip} has no such conversion")
    machine.require(scales == 0x7F7F7F7F, "only scales of one are modelled")
    scalar = machine.target.scalar(op.name.rsplit(".", 1)[1])
    codes = scalars.regroup(packed, 32, scalars.width(scalar))
    return scalars.encode(scalars.decode(codes, scalar), op.type.scalar)


@handles("rocdl.cvt.scalef32.pk*.bf16.[fb][pf][468]", "rocdl.cvt.scalef32.pk.f[13][62].fp4")
def _widen_and_scale(machine: Machine, op: Op, packed: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Widens one run of packed elements. Only the exponent field of a scale counts."""
    scalar = machine.target.scalar(op.name.rsplit(".", 1)[1])
    codes = scalars.regroup(packed, 32, scalars.width(scalar))
    (run,) = [int(value) for value in op.attributes.values()] or [0]
    values = scalars.decode(codes[..., run * op.type.count :][..., : op.type.count], scalar)
    factor = scalars.decode(scalars.wrap(scale >> 23, 8), "f8E8M0FNU")
    return scalars.encode(values * factor, op.type.scalar)
