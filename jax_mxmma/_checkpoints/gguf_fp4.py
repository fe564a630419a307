"""GGUF's FP4 types. A block is its scale bytes and then its elements."""

import numpy as np

from jax_mxmma._checkpoints.bit_strings import field, paired_halves, unpacked
from jax_mxmma._checkpoints.layouts import for_each_row, quantized
from jax_mxmma._checkpoints.tensors import Pending, Tensor
from jax_mxmma._core.formats import E4M3, E8M0_BIAS, F32, SCALED_FORMATS

_MXFP4, _NVFP4 = SCALED_FORMATS["mxfp4"], SCALED_FORMATS["nvfp4"]
# The bytes of a block, and how many of them are scales.
_MXFP4_BYTES, _NVFP4_BYTES, _NVFP4_SCALES = 17, 36, 4
# The exponents of the powers of two that E4M3 holds.
_LOWEST, _HIGHEST = E4M3.min_exponent - E4M3.mantissa_bits, E4M3.max_exponent


def mxfp4(blocks: Tensor, is_paired: bool) -> Pending:
    """`is_paired` says that the elements are in our order already."""
    scale = blocks.regrouped(_MXFP4_BYTES, 1, lambda x: x[:, :1])
    return quantized(_MXFP4, _mxfp4_elements(blocks, is_paired), scale)


def nvfp4(blocks: Tensor, multiplier: Tensor | None) -> Pending:
    def elements(rows: np.ndarray) -> np.ndarray:
        return paired_halves(
            field(rows, _NVFP4_SCALES, _NVFP4_BYTES), _NVFP4.row_bytes(_NVFP4.block)
        )

    def scales(rows: np.ndarray) -> np.ndarray:
        # ggml's E4M3 scales have no sign, and the code for NaN means zero.
        return np.where((codes := rows[:, :_NVFP4_SCALES]) == 0x7F, 0, codes & 0x7F)

    data = blocks.regrouped(_NVFP4_BYTES, _NVFP4_BYTES - _NVFP4_SCALES, elements)
    return quantized(
        _NVFP4, data, blocks.regrouped(_NVFP4_BYTES, _NVFP4_SCALES, scales), multiplier
    )


def multiplied_mxfp4(blocks: Tensor, is_paired: bool, multiplier: Tensor) -> Pending | None:
    """MXFP4 times a float as NVFP4, if each row's exponents lie close enough for E4M3."""

    def live_exponents(rows: np.ndarray) -> np.ndarray:
        # A block of zeros takes any scale, and ggml gives it the smallest.
        is_live = (rows[:, 1:] & 0x77).any(1, keepdims=True)
        return np.where(is_live, rows[:, :1].astype(np.int16) + 1, 0)

    # These are one above the stored exponents, so that zero can stand for a block of zeros.
    live = blocks.regrouped(_MXFP4_BYTES, 1, live_exponents, np.dtype(np.int16))
    exponents = live.read()
    top = exponents.max(-1, keepdims=True, initial=0)
    shifts = np.where(top, top - 1 - E8M0_BIAS - _HIGHEST, 0)
    factor = for_each_row(multiplier, blocks)
    factors = np.ldexp(factor.read().astype(np.float64), shifts)
    sizes = np.abs(factors[factors != 0])
    is_normal = np.all((sizes >= 2.0**F32.min_exponent) & (sizes <= F32.largest))
    if not is_normal or np.any((exponents > 0) & (top - exponents > _HIGHEST - _LOWEST)):
        return None
    powers = np.exp2(np.arange(_HIGHEST, _LOWEST - 1, -1.0)).astype(E4M3.dtype)

    def scales(exponents: np.ndarray) -> np.ndarray:
        return powers[np.where(exponents, top - exponents, 0)].repeat(2, -1)

    scale = live.converted((*live.shape[:-1], 2 * live.shape[-1]), scales, E4M3.dtype)
    factor = factor.converted(factor.shape, lambda x: np.ldexp(x, shifts))
    return quantized(_NVFP4, _mxfp4_elements(blocks, is_paired), scale, factor)


def expanded_mxfp4(blocks: Tensor, is_paired: bool) -> Tensor:
    def expand(rows: np.ndarray) -> np.ndarray:
        codes = unpacked(_pairs(rows, is_paired), 4, _MXFP4.block)
        return np.ldexp(_MXFP4.element.values()[codes], rows[:, :1].astype(int) - E8M0_BIAS)

    return blocks.regrouped(_MXFP4_BYTES, _MXFP4.block, expand, F32.dtype)


def _mxfp4_elements(blocks: Tensor, is_paired: bool) -> Tensor:
    return blocks.regrouped(_MXFP4_BYTES, _MXFP4_BYTES - 1, lambda rows: _pairs(rows, is_paired))


def _pairs(rows: np.ndarray, is_paired: bool) -> np.ndarray:
    elements = field(rows, 1, _MXFP4_BYTES)
    return elements if is_paired else paired_halves(elements, _MXFP4_BYTES - 1)
