"""compressed-tensors' `pack-quantized`: unsigned codes in int32 words, and whole zero points."""

import numpy as np

from jax_mxmma._checkpoints.bit_strings import paired
from jax_mxmma._ops.mxarray import MXArray, format_of


def pack(layer: str, q: MXArray) -> dict[str, np.ndarray]:
    """The tensors of a matrix in an integer format, but for its scales."""
    format, data = format_of(q), q.data_bits
    bits = format.element.bits
    parts = {"weight_shape": np.array(q.shape, np.int64)}
    if format.zero is None:
        # Adding half of the range to a two's complement code turns its top bit over.
        data = data ^ np.uint8(0x88 if bits == 4 else 0x80)
    else:
        # Zero points are packed along the outputs.
        columns = np.ascontiguousarray(_zero_points(layer, q).T)
        parts["weight_zero_point"] = _words(paired(columns) if bits == 4 else columns).T
    return parts | {"weight_packed": _words(data)}


def _zero_points(layer: str, q: MXArray) -> np.ndarray:
    """Those that give exactly the values of `q`, which may have offsets in their place."""
    largest = 2 ** format_of(q).element.bits - 1
    if q.offset is None:
        points = np.asarray(q.zero_point)
        if not (wrong := points > largest).any():
            return points
        found = f"a zero point of {points[wrong][0]}; expected 0 to {largest}"
    else:
        scale, offset = (np.asarray(x, np.float64) for x in (q.scale, q.offset))
        points = np.clip(np.rint(-offset / np.where(scale == 0, 1, scale)), 0, largest)
        if not (wrong := points * scale != -offset).any():
            return points.astype(np.uint8)
        found = (
            f"an offset of {offset[wrong][0]:.8g} beside a scale of {scale[wrong][0]:.8g}; "
            f"expected that scale times a whole number from -{largest} to 0"
        )
    raise ValueError(
        f"tensors['{layer}.weight'] has {found}, since compressed-tensors stores zero points as "
        f"it does codes. Quantise the original weight in {q.format}, or failing that "
        "dequantize's result, which rounds again; or leave this layer plain"
    )


def _words(rows: np.ndarray) -> np.ndarray:
    if spare := -rows.shape[1] % 4:
        rows = np.pad(rows, [(0, 0), (0, spare)])
    return np.ascontiguousarray(rows).view("<i4")
