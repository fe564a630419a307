"""What a key decides: the signs of a rotation, and the thresholds of stochastic rounding."""

from jax_mxmma._core.rounding import GOLDEN, MIXERS
from jax_mxmma._rocm.ir import emit, floats
from jax_mxmma._rocm.ir.emit import Int, Value
from jax_mxmma._rocm.ir.narrow import FRACTION_BITS

_ALL_BITS = 2**32 - 1


def state(key: list[Value], stream: int) -> Value:
    return _hash(_hash(key[0] + (stream + 1) * GOLDEN % 2**32) ^ key[1])


def signs(state: Value, size: int, count: int) -> Value:
    """`count` factors of 1 or -1, which repeat after `size`."""
    shifts = emit.literal([31 - position % size for position in range(count)], "i32")
    return floats.from_bits(
        emit.broadcast(state, count) << shifts & floats.SIGN | floats.bits_of(1)
    )


def block_seed(state: Value, row: Int, column: Int) -> Value:
    return _hash(_hash(state + row) + column)


def boosts(seed: Value, count: int, *, is_mixed: bool) -> Value:
    """The complement of each threshold: a fraction exceeds that if adding this carries."""
    steps = emit.literal([position * GOLDEN % 2**32 for position in range(count)], "i32")
    if is_mixed:
        bits = _mix(emit.broadcast(seed, count) + steps) ^ _ALL_BITS
    else:
        bits = emit.broadcast(seed ^ _ALL_BITS, count) - steps
    return bits >> 32 - FRACTION_BITS


def _hash(bits: Value) -> Value:
    bits = _mix(bits)
    return bits ^ bits >> 16


def _mix(bits: Value) -> Value:
    bits = (bits ^ bits >> 16) * MIXERS[0]
    return (bits ^ bits >> 13) * MIXERS[1]
