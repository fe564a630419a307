"""Rearranging packed codes. NumPy is slow on short axes, so all this works on whole words."""

from collections.abc import Callable

import numpy as np

from jax_mxmma._checkpoints.tensors import aligned

# Transposing works on a copy of a tile, which stays in the cache if its width is no power of two.
_TILE_ROWS, _TILE_COLUMNS = 128, 1008


def field(blocks: np.ndarray, start: int, stop: int) -> np.ndarray:
    """A copy of `blocks[:, start:stop]`, whose bytes move as one value in each row."""
    size = stop - start
    kind = f"u{size}" if size in (1, 2, 4, 8) else f"V{size}"
    return blocks[:, start:stop].view(kind).copy().view(np.uint8)


def unpacked(rows: np.ndarray, bits: int, count: int) -> np.ndarray:
    """The first `count` codes in each row's little-endian string of bits, one to a byte."""
    if bits == 8:
        return rows[..., :count]
    if bits == 4:
        pairs = rows.astype(np.uint16)
        return ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)[..., :count]
    # Eight codes fill `bits` bytes. Each step moves the upper half of every run to its own lane.
    eights = -(-rows.shape[-1] // bits)
    padded = np.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, eights * bits - rows.shape[-1])])
    runs = np.zeros(padded.size // bits, [("codes", f"V{bits}"), ("spare", f"V{8 - bits}")])
    runs["codes"] = padded.reshape(-1).view(f"V{bits}")
    words = runs.view(np.uint64).reshape(*rows.shape[:-1], eights)
    for half in (4, 2, 1):
        mask = sum((1 << half * bits) - 1 << lane for lane in range(0, 64, 16 * half))
        words = words & mask | (words >> half * bits & mask) << 8 * half
    return words.view(np.uint8)[..., :count]


def paired(codes: np.ndarray) -> np.ndarray:
    """The low four bits of each code, two to a byte."""
    if codes.shape[-1] % 2:
        codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, 1)])
    pairs = codes.view(np.uint16) & 0x0F0F
    return (pairs | pairs >> 4).astype(np.uint8)


def paired_halves(runs: np.ndarray, size: int) -> np.ndarray:
    """ggml's byte j of a run of `size` holds element j of each half; ours holds 2j and 2j + 1."""
    words = runs.reshape(-1).view(np.uint16)
    middle = (words ^ words >> 4) & 0x00F0
    words = words ^ middle * 0x11
    kind = f"u{size // 2}" if size <= 16 else f"V{size // 2}"
    halves = [half.astype(np.uint8).view(kind) for half in (words, words >> 8)]
    return np.stack(halves, -1).view(np.uint8).reshape(runs.shape)


def _turned(tile: np.ndarray) -> np.ndarray:
    return tile.copy().T


def transposed(
    matrix: np.ndarray, turn: Callable[[np.ndarray], np.ndarray] = _turned, fold: int = 1
) -> np.ndarray:
    """The transpose, by tiles. `turn` may make `fold` times the rows and as many fewer columns."""
    rows, columns = matrix.shape
    result = aligned((columns * fold, rows // fold), matrix.dtype)
    height, width = _TILE_ROWS * fold, _TILE_COLUMNS // fold
    for row in range(0, rows, height):
        for column in range(0, columns, width):
            piece = turn(matrix[row : row + height, column : column + width])
            result[column * fold :, row // fold :][: len(piece), : piece.shape[1]] = piece
    return result
