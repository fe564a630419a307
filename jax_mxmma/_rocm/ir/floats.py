"""Exact operations on a lane's float32 values, and on their bits. Subnormals are kept."""

import functools

from jax_mxmma._core.formats import BF16, F32, Element
from jax_mxmma._rocm.hardware.chips import Chip
from jax_mxmma._rocm.ir import emit
from jax_mxmma._rocm.ir.emit import Int, Value

BIAS = 1 - F32.min_exponent
SMALLEST_NORMAL = 1 << F32.mantissa_bits
INFINITY = 0xFF << F32.mantissa_bits
SIGN = 1 << 31
bits_of = F32.bits_of


def to_bits(values: Value) -> Value:
    return emit.bitcast(values, values.type.replace("f32", "i32"))


def from_bits(bits: Value) -> Value:
    return emit.bitcast(bits, bits.type.replace("i32", "f32"))


def like(model: Value, number: Value | float) -> Value:
    """`number`, once for each element of `model`."""
    if not isinstance(number, Value):
        return emit.constant(number, model.type)
    is_ready = number.type != number.scalar or model.type == model.scalar
    return number if is_ready else emit.broadcast(number, model.length)


def widen(codes: Value, element: Element) -> Value:
    """The values of a vector of integers, each as wide as `element`."""
    if element == BF16:
        return from_bits(emit.convert("extui", codes, "i32") << 16)
    return emit.convert("extf", emit.bitcast(codes, emit.vector(codes.length, element.name)), "f32")


def negated(values: Value) -> Value:
    return emit.pure("arith.negf", values.type, values)


def absolute(values: Value) -> Value:
    return emit.pure("llvm.intr.fabs", values.type, values)


def is_below(values: Value, limit: Value | float) -> Value:
    result = values.type.replace("f32", "i1")
    return emit.pure("arith.cmpf", result, values, like(values, limit), predicate="4 : i64")


def fma(values: Value, factor: Value | float, addend: Value | float) -> Value:
    """Rounds once. Nothing else is fused, because no operation carries a flag that allows it."""
    operands = like(values, factor), like(values, addend)
    return emit.pure("llvm.intr.fma", values.type, values, *operands)


def ldexp(values: Value, exponent: Value) -> Value:
    return emit.intrinsic("llvm.ldexp", values.type, values, like(values, exponent))


def clamp(values: Value, low: Value | float, high: Value | float) -> Value:
    """One instruction for each value. What NaN becomes differs between chips."""
    limits = [emit.constant(limit, "f32") for limit in (low, high)]
    return emit.from_elements(
        [emit.pure("rocdl.fmed3", "f32", value, *limits) for value in emit.elements(values)]
    )


def divide(values: Value, divisor: Value) -> Value:
    """Rounds as a division does, in three operations for each value and one true division.

    This is Markstein's correction by the remainder, which must not underflow. The signs are
    arranged so that -0 stays -0.
    """
    reciprocal = emit.pure("arith.divf", "f32", emit.constant(1.0, "f32"), divisor)
    estimate = values * like(values, reciprocal)
    excess = fma(estimate, divisor, negated(values))
    return fma(negated(excess), reciprocal, estimate)


def larger(left: Value, right: Int) -> Value:
    """The maximum of unsigned integers, and so also of the bits of magnitudes."""
    return emit.pure("arith.maxui", left.type, left, emit.constant(right, left.type))


def smaller(value: Value, limit: float) -> Value:
    """The smaller of two positive floats."""
    return from_bits(emit.constant(emit.minimum(to_bits(value), bits_of(limit))))


def largest_magnitude(chip: Chip, values: Value) -> Value:
    """The bits of the largest magnitude, in which NaN lies above infinity."""
    if chip.has_maximum:
        return to_bits(fold("arith.maximumf", absolute(values))) & SIGN - 1
    # Unsigned, the largest negative value wins, and signed, the largest positive one.
    unsigned, signed = (fold(name, to_bits(values)) for name in ("arith.maxui", "arith.maxsi"))
    return emit.pure("arith.maxsi", "i32", unsigned & SIGN - 1, signed)


def fold(name: str, values: Value) -> Value:
    """Reduces a vector in chains, of which LLVM makes instructions with three operands."""

    def combine(left: Value, right: Value) -> Value:
        return emit.pure(name, left.type, left, right)

    parts = max(1, values.length // 2)
    pair = functools.reduce(combine, [emit.part(values, at, parts) for at in range(parts)])
    return functools.reduce(combine, emit.elements(pair))
