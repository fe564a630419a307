"""Operations that quantising needs: float arithmetic that rounds exactly, and narrowing."""

import re

import numpy as np

from jax_mxmma._rocm.simulator import scalars
from jax_mxmma._rocm.simulator.errors import SimulationError
from jax_mxmma._rocm.simulator.machine import Machine, handles
from jax_mxmma._rocm.simulator.program import Op

_SIGN = np.uint32(1 << 31)
_ORDERED_LESS = 4  # MLIR's number for the predicate.
# What stands for a result that the ISA guides or LLVM leave open, so that relying on one shows.
_UNDEFINED = 0x55555555


def _values(*operands: np.ndarray) -> list[np.ndarray]:
    return [scalars.decode(operand, "f32") for operand in operands]


@handles("arith.negf", "llvm.intr.fabs")
def _change_sign(machine: Machine, op: Op, codes: np.ndarray) -> np.ndarray:
    return codes ^ _SIGN if op.name == "arith.negf" else codes & ~_SIGN


@handles("llvm.ldexp")
def _ldexp(machine: Machine, op: Op, codes: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    (values,) = _values(codes)
    return scalars.encode(np.ldexp(values, exponent.view(np.int32)), "f32")


@handles("llvm.intr.fma")
def _fused(machine: Machine, op: Op, *operands: np.ndarray) -> np.ndarray:
    """The product is exact in float64. The sum rounds to odd, so that rounding again is right."""
    left, right, addend = (scalars.decode(operand, op.type.scalar) for operand in operands)
    product = left * right
    total = product + addend
    part = total - product
    error = (product - (total - part)) + (addend - part)
    if (moves := (np.abs(error) > 0) & (total.view(np.int64) & 1 == 0)).any():
        total = np.where(moves, np.nextafter(total, error * np.inf), total)
    return scalars.encode(total, op.type.scalar)


@handles("llvm.amdgcn.rcp")
def _reciprocal(machine: Machine, op: Op, codes: np.ndarray) -> np.ndarray:
    """Subnormal inputs and results count as zero, in every mode."""

    def flushed(values: np.ndarray) -> np.ndarray:
        return np.where(np.abs(values) < 2.0**-126, values * 0, values)

    return scalars.encode(flushed(1 / flushed(*_values(codes))), "f32")


@handles("rocdl.fmed3")
def _median(machine: Machine, op: Op, *operands: np.ndarray) -> np.ndarray:
    first, second, third = _values(*operands)
    median = np.clip(third, np.minimum(first, second), np.maximum(first, second))
    return np.where(np.isnan(median), _UNDEFINED, scalars.encode(median, "f32"))


@handles("arith.cmpf")
def _compare(machine: Machine, op: Op, *operands: np.ndarray) -> np.ndarray:
    if op.attributes["predicate"] != _ORDERED_LESS:
        raise SimulationError("the simulator does not know this comparison")
    return np.less(*_values(*operands)).view(np.uint8)


@handles("arith.fptoui")
def _to_unsigned(machine: Machine, op: Op, codes: np.ndarray) -> np.ndarray:
    (values,) = _values(codes)
    return np.where((values > -1) & (values < 2**32), values, _UNDEFINED).astype(np.uint32)


def _narrow(machine: Machine, op: Op, codes: np.ndarray, scale: np.ndarray | None) -> np.ndarray:
    """The bytes of the results."""
    if not re.match(machine.target.narrowing, op.name.removeprefix("rocdl.cvt.")):
        raise SimulationError(f"{machine.kernel.chip} has no such conversion")
    scalar = machine.target.scalar(op.name.split(".")[-2])
    (values,) = _values(codes)
    if scale is not None:
        # AMD's emulator reads only its exponent on gfx950, and all of it on gfx1250.
        field = scalars.wrap(scale >> 23, 8)
        is_clear = scale == np.maximum(scale >> 23 << 23, 1 << 22)
        values = np.where(is_clear, values / scalars.decode(field, "f8E8M0FNU"), np.nan)
    bits, narrow = scalars.width(scalar), scalars.encode(values, scalar)
    if bits < 8:  # FP8 has codes for NaN and overflow. Only gfx950's guide says these saturate.
        largest = scalars.decode(np.array([(1 << bits - 1) - 1], np.uint8), scalar)
        limit = np.inf if machine.target.family == "cdna" else largest
        narrow = np.where(np.abs(values) <= limit, narrow, _UNDEFINED % (1 << bits))
    return scalars.regroup(narrow, bits, 8)


def _interleave(even: np.ndarray, odd: np.ndarray) -> np.ndarray:
    pairs = np.stack(np.broadcast_arrays(even, odd), axis=-1)
    return pairs.reshape(*pairs.shape[:-2], -1)


@handles("rocdl.cvt.scalef32.pk.[fb][pf][48].f32", "rocdl.cvt.pk.[fb][pf]8.f32")
def _narrow_pair(machine: Machine, op: Op, *operands: np.ndarray) -> np.ndarray:
    """Replaces one part of a word, and keeps the rest."""
    if "scalef32" in op.name:
        old, new = operands[0], _narrow(machine, op, _interleave(*operands[1:3]), operands[3])
    else:
        old, new = operands[2], _narrow(machine, op, _interleave(*operands[:2]), None)
    word = scalars.regroup(old, op.type.bits, 8)
    word = np.broadcast_to(word, (*np.broadcast_shapes(word.shape[:-1], new.shape[:-1]), 4)).copy()
    (part,) = map(int, op.attributes.values())
    word[..., part * new.shape[-1] : (part + 1) * new.shape[-1]] = new
    return scalars.regroup(word, 8, op.type.bits)


@handles(*(f"rocdl.cvt.scalef32.{x}.[fb][pf][468].f32" for x in ("pk8", "pk16", "2xpk16")))
def _narrow_vector(machine: Machine, op: Op, *operands: np.ndarray) -> np.ndarray:
    *sources, scale = operands
    codes = _interleave(*sources) if sources[1:] else sources[0]
    return scalars.regroup(_narrow(machine, op, codes, scale), 8, 32)
