"""Quantising in plain JAX operations. The kernels give the same bits."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_mxmma._backends.backend import Arrays
from jax_mxmma._backends.xla import packing, scaling
from jax_mxmma._backends.xla.decoding import unfused
from jax_mxmma._backends.xla.packing import INFINITY_BITS, MANTISSA_MASK
from jax_mxmma._core.formats import Scaling, buffer_name
from jax_mxmma._core.problem import K_MULTIPLE, round_up
from jax_mxmma._core.rounding import GOLDEN, MIXERS, Peaks, Quantize, Rotation, Rounding


def peaks(problem: Peaks, buffers: Arrays, config: object = None) -> Arrays:
    outputs = {}
    for direction, rounding in problem.roundings.items():
        _, largest = _runs(buffers, direction, rounding)
        format, name = rounding.format, f"{direction}_peaks"
        beyond = INFINITY_BITS if format.has_float_scale else 0
        counted = jnp.where(largest < INFINITY_BITS, largest, beyond)
        peak = jnp.max(counted, (-2, -1) if format.shares_scales else -1, keepdims=True)
        outputs[name] = jnp.broadcast_to(packing.from_bits(peak), problem.outputs[name].shape)
    return outputs


def quantize(problem: Quantize, buffers: Arrays, config: object = None) -> Arrays:
    outputs: Arrays = {}
    for direction, rounding in problem.roundings.items():
        runs, largest = _runs(buffers, direction, rounding)
        found = buffers.get(f"{direction}_peaks")
        overall = None if found is None else jnp.max(found, -1, keepdims=True)
        scales = scaling.by_rule(rounding, runs, largest, overall)
        if rounding.format.is_lopsided:  # Or XLA chooses the scale anew for each element.
            scales = lax.optimization_barrier(scales)
        data = elements_under(scales, runs, _thresholds(buffers, direction, rounding, runs.shape))
        parts = {"data": data} | scales.parts
        outputs |= {buffer_name(direction, name): part for name, part in parts.items()}
    return outputs


def elements_under(
    scales: scaling.BlockScales, pieces: jax.Array, thresholds: jax.Array | None
) -> jax.Array:
    """The packed codes of `[..., pieces, size]`. Those under a NaN scale are zero."""
    units = jnp.where(scales.spread(jnp.isnan(scales.floats), pieces), 0, scales.remove(pieces))
    element = scales.format.element
    codes = packing.merge_last(packing.encode(units, element, thresholds))
    return packing.pack(codes, element.bits)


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


def _runs(buffers: Arrays, direction: str, rounding: Rounding) -> tuple[jax.Array, jax.Array]:
    """The runs of each line, and the bits of their largest magnitudes."""
    x = buffers["x"] if direction == "rows" else buffers["x"].mT
    x = unfused(x)
    x = packing.pad_last(x.astype(jnp.float32), round_up(x.shape[-1], K_MULTIPLE))
    if rounding.rotation:
        x = rotate(x, rounding.rotation, buffers.get("key"))
    if rounding.format.scaling is not Scaling.POWER_OF_TWO:
        # This arithmetic is in floats, where some platforms keep subnormals and some do not.
        bits = x.view(jnp.int32)
        is_normal = packing.magnitude_bits(x) > MANTISSA_MASK
        x = packing.from_bits(jnp.where(is_normal, bits, bits & -(2**31)))
    runs = packing.split_last(x, rounding.run)
    return runs, jnp.max(packing.magnitude_bits(runs), -1)


def _thresholds(
    buffers: Arrays, direction: str, rounding: Rounding, shape: tuple[int, ...]
) -> jax.Array | None:
    """A uniform number below 1 for each element, at a fraction of the cost of drawing them all.

    Each number is a bijection of its block's seed, and so is as uniform as the seed.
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
