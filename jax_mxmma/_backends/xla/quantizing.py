"""Quantising in plain JAX operations. The kernels give the same bits."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_mxmma._backends.backend import Arrays, Lowering
from jax_mxmma._backends.xla import packing
from jax_mxmma._backends.xla.decoding import unfused
from jax_mxmma._backends.xla.packing import INFINITY_BITS, MANTISSA_BITS, MANTISSA_MASK, divide
from jax_mxmma._core.formats import E8M0, E8M0_BIAS, E8M0_NAN, WHOLE, Format
from jax_mxmma._core.problem import K_MULTIPLE, Problem, round_up
from jax_mxmma._core.rounding import (
    GOLDEN,
    MIXERS,
    PEAKS_FIELDS,
    QUANTIZE_FIELDS,
    Peaks,
    Quantize,
    Rotation,
    Rounding,
)


def peaks(problem: Peaks, buffers: Arrays, config: object = None) -> Arrays:
    outputs = {}
    for direction, rounding in problem.roundings.items():
        _, largest = _blocks(buffers, direction, rounding)
        format, name = rounding.format, f"{direction}_peaks"
        beyond = INFINITY_BITS if format.has_float_scale else 0
        counted = jnp.where(largest < INFINITY_BITS, largest, beyond)
        peak = jnp.max(counted[..., 0], (-2, -1) if format.shares_scales else -1, keepdims=True)
        outputs[name] = jnp.broadcast_to(packing.from_bits(peak), problem.outputs[name].shape)
    return outputs


def quantize(problem: Quantize, buffers: Arrays, config: object = None) -> Arrays:
    outputs = {}
    for direction, rounding in problem.roundings.items():
        format, (blocks, largest) = rounding.format, _blocks(buffers, direction, rounding)
        if format.has_global_scale:
            peak = jnp.max(buffers[f"{direction}_peaks"], -1, keepdims=True)
            global_scale = _global_scale(peak, rounding)
            elements, scale = _scale_twice(blocks, largest, global_scale[..., None], rounding)
            name = f"{direction}_global_scale"
            outputs[name] = jnp.broadcast_to(global_scale, problem.outputs[name].shape)
        elif format.has_float_scale:
            peak = _block_peaks(largest[..., 0], buffers.get(f"{direction}_peaks"), format)
            elements, scale = _scale_by_floats(blocks, peak, format)
        else:
            elements, scale = _scale_by_powers(blocks, largest, rounding)
        thresholds = _thresholds(buffers, direction, rounding, blocks.shape)
        codes = packing.merge_last(packing.encode(elements, format.element, thresholds))
        data = packing.pack(codes, format.element.bits)
        for name, part in ((direction, data), (f"{direction}_scale", scale[..., 0])):
            dtype = problem.outputs[name].dtype
            outputs[name] = part.astype(f"u{dtype.itemsize}").view(dtype)
    return outputs


def rotate(x: jax.Array, rotation: Rotation, key: jax.Array | None) -> jax.Array:
    """The float32 rows of `x`, padded and then multiplied by Sylvester's orthogonal matrix.

    Subnormal values may count as zero here.
    """
    x = packing.pad_last(x.astype(jnp.float32), round_up(x.shape[-1], K_MULTIPLE))
    size, shape = rotation.size, x.shape
    if rotation.sign_stream is not None:
        assert key is not None
        position = lax.broadcasted_iota(jnp.uint32, shape, x.ndim - 1) % size
        x = jnp.where(_state(key, rotation.sign_stream) >> position & 1, -x, x)
    for stride in (1 << i for i in range(size.bit_length() - 1)):
        pairs = x.reshape(*x.shape[:-1], shape[-1] // (2 * stride), 2, stride)
        low, high = pairs[..., :1, :], pairs[..., 1:, :]
        x = jnp.concatenate([low + high, low - high], -2).reshape(x.shape)
    return x * np.float32(1 / math.sqrt(size))


def _blocks(buffers: Arrays, direction: str, rounding: Rounding) -> tuple[jax.Array, jax.Array]:
    """Runs, zeroed where one holds NaN or infinity, and the bits of their largest magnitudes."""
    x = buffers["x"] if direction == "rows" else buffers["x"].mT
    x = unfused(x)
    x = packing.pad_last(x.astype(jnp.float32), round_up(x.shape[-1], K_MULTIPLE))
    if rounding.rotation:
        x = rotate(x, rounding.rotation, buffers.get("key"))
    if rounding.format.scale != E8M0:
        # This arithmetic is in floats, where some platforms keep subnormals and some do not.
        bits = x.view(jnp.int32)
        x = jnp.where(packing.magnitude_bits(x) > MANTISSA_MASK, bits, bits & -(2**31)).view(
            x.dtype
        )
    blocks = packing.split_last(x, rounding.run)
    largest = jnp.max(packing.magnitude_bits(blocks), -1, keepdims=True)
    return jnp.where(largest < INFINITY_BITS, blocks, 0), largest


def _scale_by_powers(
    blocks: jax.Array, largest: jax.Array, rounding: Rounding
) -> tuple[jax.Array, jax.Array]:
    """The blocks over their E8M0 scales, and the bytes of those."""
    format = rounding.format
    carry = jnp.minimum(largest, INFINITY_BITS) + rounding.scale_carry
    top_exponent = format.element.max_exponent + format.shift
    scale = jnp.clip((carry >> MANTISSA_BITS) - top_exponent, 0, E8M0_NAN - 1)
    elements = packing.ldexp(blocks, E8M0_BIAS - format.shift - scale)
    return elements, jnp.where(largest < INFINITY_BITS, scale, E8M0_NAN)


def _global_scale(peak: jax.Array, rounding: Rounding) -> jax.Array:
    """With it, a matrix's largest value takes the largest block scale."""
    element, scale = rounding.format.element, rounding.format.scale
    assert scale is not None
    ratio = peak * np.float32(1 / (element.largest * scale.largest))
    return jnp.where(peak > 0, jnp.maximum(ratio, 2.0**-126), 1)


def _scale_twice(
    blocks: jax.Array, largest: jax.Array, global_scale: jax.Array, rounding: Rounding
) -> tuple[jax.Array, jax.Array]:
    """The blocks over the global scale and then their own, and the bytes of those."""
    format, is_finite = rounding.format, largest < INFINITY_BITS
    assert format.scale is not None
    largest = packing.from_bits(jnp.where(is_finite, largest, 0))
    wanted = divide(largest, global_scale) * np.float32(1 / format.element.largest)
    threshold = jnp.float32(0) if rounding.rounds_scales_up else None
    scale = jnp.where(
        largest > 0, jnp.maximum(packing.encode(wanted, format.scale, threshold), 1), 0
    )
    divisor = jnp.where(largest > 0, packing.decode(scale, format.scale), 1)
    nan = np.array(np.nan, format.scale.dtype).view(np.uint8)
    return divide(divide(blocks, global_scale), divisor), jnp.where(is_finite, scale, nan)


def _block_peaks(largest: jax.Array, found: jax.Array | None, format: Format) -> jax.Array:
    """The bits of the largest magnitude under each scale, from those of runs or of a first pass."""

    def pooled(x: jax.Array, size: int) -> jax.Array:
        return packing.split_last(packing.pad_last(x, round_up(x.shape[-1], size)), size).max(-1)

    if found is not None:
        peak = jnp.max(packing.magnitude_bits(found), -1, keepdims=True)
        return jnp.broadcast_to(peak, (*largest.shape[:-1], 1))
    by_rows, rows = pooled(largest, format.block // K_MULTIPLE), format.block_rows
    return jnp.repeat(pooled(by_rows.mT, rows).mT, rows, -2)[..., : largest.shape[-2], :]


def _scale_by_floats(runs: jax.Array, peak: jax.Array, format: Format) -> tuple[jax.Array, ...]:
    """The runs over their float32 scales, and the bits of those."""
    largest, is_finite = packing.from_bits(peak), peak < INFINITY_BITS
    scale = jnp.maximum(divide(largest, jnp.float32(format.element.largest)), 2.0**-126)
    scale = jnp.where(is_finite, jnp.where(peak > 0, scale, 0), jnp.nan)[..., None]
    divisor = scale
    if format.block != WHOLE:
        divisor = jnp.repeat(scale, format.block // K_MULTIPLE, -2)[..., : runs.shape[-2], :]
    return divide(jnp.where(jnp.isnan(divisor), 0, runs), divisor), scale.view(jnp.uint32)


def _thresholds(
    buffers: Arrays, direction: str, rounding: Rounding, shape: tuple[int, ...]
) -> jax.Array | None:
    """A uniform number below 1 for each element, at a fraction of the cost of drawing them all.

    Each is a bijection of its block's seed, and so is as uniform as that.
    """
    steps = lax.broadcasted_iota(jnp.uint32, shape, len(shape) - 1) * np.uint32(GOLDEN)
    if rounding.is_seeded:
        bits = _mix(buffers[f"{direction}_seeds"][..., None] + steps)
    elif rounding.stream is not None:
        bits = _block_seeds(buffers, direction, rounding, shape[:-1])[..., None] + steps
    else:
        return None
    return (bits >> 8).astype(jnp.float32) * 2.0**-24


def _block_seeds(
    buffers: Arrays, direction: str, rounding: Rounding, shape: tuple[int, ...]
) -> jax.Array:
    """A hash of the key and of where each block starts in `x`, which any shard can work out."""
    assert rounding.stream is not None
    line, block = (lax.broadcasted_iota(jnp.uint32, shape, len(shape) + axis) for axis in (-2, -1))
    start, origin = block * rounding.run, buffers["origin"]
    row, column = (line, start) if direction == "rows" else (start, line)
    state = _state(buffers["key"], rounding.stream)
    return _hash(_hash(state + origin[..., :1] + row) + origin[..., 1:] + column)


def _state(key: jax.Array, stream: int) -> jax.Array:
    """`[..., 1, 1]`: 32 bits for each stream of a key."""
    return _hash(_hash(key[..., :1] + np.uint32((stream + 1) * GOLDEN % 2**32)) ^ key[..., 1:])


def _hash(bits: jax.Array) -> jax.Array:
    bits = _mix(bits)
    return bits ^ bits >> 16


def _mix(bits: jax.Array) -> jax.Array:
    """Every bit reaches the top ones."""
    bits = (bits ^ bits >> 16) * np.uint32(MIXERS[0])
    return (bits ^ bits >> 13) * np.uint32(MIXERS[1])


LOWERINGS: dict[type[Problem], Lowering] = {
    Peaks: Lowering(peaks, PEAKS_FIELDS),
    Quantize: Lowering(quantize, QUANTIZE_FIELDS),
}
