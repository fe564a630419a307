"""One NVFP4 global scale for the matrices that a server joins, with every value unchanged."""

import collections
from collections.abc import Mapping

import numpy as np

from jax_mxmma._backends.xla.packing import MANTISSA_MASK
from jax_mxmma._core import joined
from jax_mxmma._core.formats import E4M3
from jax_mxmma._ops.mxarray import MXArray, changed, parts_of

# The bits of a block of sixteen elements, but for their signs.
_MAGNITUDES = np.uint64(0x7777777777777777)


def share(matrices: Mapping[str, MXArray], sets: list[list[str]]) -> dict[str, MXArray]:
    """A whole module gets one if it can, which is right whatever a server joins. Each set must."""
    result = dict(matrices)
    modules = collections.defaultdict(list)
    for layers in sets:
        if layers[0] in matrices and matrices[layers[0]].global_scale_bits is not None:
            modules[joined.split(layers[0])[0]].append(layers)
    for module in modules.values():
        whole = {x: matrices[x] for layers in module for x in layers}
        fractions = {q.global_scale_bits[0, 0] & MANTISSA_MASK for q in whole.values()}
        if len(fractions) == 1 and (moved := _under_one(whole)):
            result |= moved
            continue
        for layers in module:
            if not (part := _under_one({x: matrices[x] for x in layers})):
                raise ValueError(
                    f"tensors {[f'{x}.weight' for x in layers]} have nvfp4 global scales that "
                    "cannot be made one without rounding; expected one, since a server applies one "
                    "to all that it joins. Quantise them in one call of quantize_tree, or as one "
                    "matrix that you then slice, or use another format" + joined.way_round(layers)
                )
            result |= part
    return result


def _under_one(matrices: dict[str, MXArray]) -> dict[str, MXArray] | None:
    """The same values under one global scale, if moving the block scales' exponents gives that."""
    multipliers = np.concatenate([q.global_scale for q in matrices.values()])
    if np.all(multipliers == multipliers[0]):
        return matrices
    scales = {layer: _live_scales(q) for layer, q in matrices.items()}
    peaks = np.concatenate([np.abs(x).max(axis=1) for x in scales.values()])
    # The least that keeps every scale in range, since scales lose bits only on their way down.
    shared = multipliers[peaks.argmax()]
    least = multipliers[peaks > 0].min(initial=shared[0])
    while shared / 2 >= least and peaks.max() <= E4M3.largest * np.float64(shared) / 2:
        shared = shared / 2

    result = {}
    for layer, q in matrices.items():
        wanted = scales[layer] / shared
        scale = wanted.astype(np.float32).astype(E4M3.dtype)
        if not np.array_equal(scale.astype(np.float32), wanted):
            return None
        bits = np.broadcast_to(shared.view(np.uint32), q.global_scale_bits.shape)
        parts = {"scale": scale.view(np.uint8), "global_scale": bits}
        result[layer] = changed(q, parts_of(q) | parts)
    return result


def _live_scales(q: MXArray) -> np.ndarray:
    """What an element of 1 stands for in each block, or 0 where all its elements are zero."""
    blocks = np.ascontiguousarray(q.data_bits).view(np.uint64)
    return np.where(blocks & _MAGNITUDES, E4M3.values()[q.scale_bits] * q.global_scale, 0.0)
