"""GGUF's integer types that a format holds. Each block starts or ends with float16 factors."""

from collections.abc import Callable

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from jax_mxmma._checkpoints.bit_strings import field, paired, paired_halves
from jax_mxmma._checkpoints.layouts import quantized
from jax_mxmma._checkpoints.tensors import Pending, Tensor
from jax_mxmma._core.formats import INTEGER_FORMATS

# From rows that each hold one block to one part of those blocks.
Convert = Callable[[np.ndarray], np.ndarray]


def dequantized(blocks: np.ndarray, kind: Type) -> np.ndarray:
    """The library's values. It works on 16 rows at a time, so it is given all blocks as one."""
    return gguf.dequantize(blocks.reshape(1, -1), kind).reshape(len(blocks), -1)


def _float16(start: int, times: int = 1) -> Convert:
    return lambda blocks: field(blocks, start, start + 2).view(np.float16).repeat(times, 1)


def _nibbles(start: int, stop: int, run: int, flip: int = 0) -> Convert:
    return lambda blocks: paired_halves(field(blocks, start, stop), run) ^ flip


def _k_scales(blocks: np.ndarray) -> np.ndarray:
    return _six_bits(blocks, 0) * _float16(0)(blocks).astype(np.float32)


def _k_offsets(blocks: np.ndarray) -> np.ndarray:
    return _six_bits(blocks, 1) * -_float16(2)(blocks).astype(np.float32)


def _six_bits(blocks: np.ndarray, which: int) -> np.ndarray:
    """A K type's eight scales or minima. The last four borrow the spare bits of the first four."""
    first, shared = (field(blocks, at, at + 4).view(np.uint32) for at in (4 + 4 * which, 12))
    last = shared >> 4 * which & 0x0F0F0F0F | first >> 2 & 0x30303030
    return np.hstack([first & 0x3F3F3F3F, last]).view(np.uint8)


def _codes(kind: Type, start: int, factors: bytes) -> Convert:
    """The integers of a rarer type, which the library gives if the scales are 1 and offsets 0."""

    def convert(blocks: np.ndarray) -> np.ndarray:
        blocks = blocks.copy()
        blocks[:, start : start + len(factors)] = np.frombuffer(factors, np.uint8)
        codes = dequantized(blocks, kind).astype(np.int8).view(np.uint8)
        return paired(codes) if INTEGER_FORMATS[TYPES[kind][0]].is_packed else codes

    return convert


_ONE, _ZERO = np.float16(1).tobytes(), bytes(2)
_K_ONES = _ONE + _ZERO + bytes([1] * 4 + [0] * 4 + [1] * 4)
_K = (_k_scales, _k_offsets)
# The format of each type, and how to get each of its parts.
TYPES: dict[Type, tuple[str, tuple[Convert, ...]]] = {
    Type.Q4_0: ("int4_1x32_f16", (_nibbles(2, 18, 16, flip=0x88), _float16(0))),
    Type.Q4_1: ("uint4_1x32_f16_offset", (_nibbles(4, 20, 16), _float16(0), _float16(2))),
    Type.Q4_K: ("uint4_1x32_offset", (_nibbles(16, 144, 32), *_K)),
    Type.Q8_0: ("int8_1x32_f16", (lambda blocks: field(blocks, 2, 34), _float16(0))),
    Type.Q5_0: ("int8_1x32_f16", (_codes(Type.Q5_0, 0, _ONE), _float16(0))),
    Type.Q5_1: (
        "uint8_1x32_f16_offset",
        (_codes(Type.Q5_1, 0, _ONE + _ZERO), _float16(0), _float16(2)),
    ),
    Type.Q5_K: ("uint8_1x32_offset", (_codes(Type.Q5_K, 0, _K_ONES), *_K)),
    Type.IQ4_NL: ("int8_1x32_f16", (_codes(Type.IQ4_NL, 0, _ONE), _float16(0))),
    Type.TQ1_0: ("int4_1x128_f16", (_codes(Type.TQ1_0, 52, _ONE), _float16(52, times=2))),
    Type.TQ2_0: ("int4_1x128_f16", (_codes(Type.TQ2_0, 64, _ONE), _float16(64, times=2))),
}


def packed(kind: Type, blocks: Tensor) -> Pending:
    (name, converters), (length, size) = TYPES[kind], gguf.GGML_QUANT_SIZES[kind]
    format = INTEGER_FORMATS[name]

    def part(number: int) -> Tensor:
        part, convert = format.parts[number], converters[number]
        return blocks.regrouped(
            size, part.columns(length), lambda x: convert(x).view(part.dtype), part.dtype
        )

    return quantized(format, *map(part, range(len(converters))))
