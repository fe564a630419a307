"""MLX's affine mode, in which MX models keep their other layers."""

import numpy as np

from jax_mxmma._checkpoints.tensors import PIECE_BYTES, Tensor, aligned
from jax_mxmma._core.formats import F32, WIDE_FLOATS


def check_scheme(bits: int, group: int) -> None:
    if bits not in range(1, 9) or group <= 0 or group % 8:
        raise ValueError(f"bits is {bits} and group_size is {group}")


def codes(groups: np.ndarray, bits: int) -> np.ndarray:
    """Unpacks each row of bytes. Eight codes fill `bits` bytes, and so fit one 64-bit word."""
    words = np.pad(groups.reshape(-1, bits), ((0, 0), (0, 8 - bits))).view("<u8")
    return (words >> np.arange(8, dtype=np.uint64) * bits & (1 << bits) - 1).reshape(
        len(groups), -1
    )


def expanded(data: Tensor, scales: Tensor, biases: Tensor, bits: int, group: int) -> Tensor:
    """`code * scale + bias`, in float32."""
    *rows, row_bytes = data.shape
    group_bytes = group * bits // 8
    for part in (scales, biases):
        if part.shape != (*rows, row_bytes / group_bytes):
            raise data.error(
                f"disagrees with the shape of {part}: expected one for every {group} codes of "
                f"{bits} bits"
            )
        if part.dtype not in [element.dtype for element in WIDE_FLOATS]:
            raise part.error("has the wrong type for MLX's affine mode; expected floats")

    def expand(raw: np.ndarray) -> np.ndarray:
        groups = raw.reshape(-1, group_bytes)
        scale, bias = (part.read().reshape(-1, 1) for part in (scales, biases))
        result, step = aligned((len(groups), group), F32.dtype), max(PIECE_BYTES // group, 1)
        for start in range(0, len(groups), step):
            piece = slice(start, start + step)
            values = np.float32(codes(groups[piece], bits))
            result[piece] = values * np.float32(scale[piece]) + np.float32(bias[piece])
        return result

    return data.converted((*rows, row_bytes * 8 // bits), expand, F32.dtype)
