"""The table of number formats. Every other module derives its facts from it."""

import dataclasses
import math
from typing import Any

import ml_dtypes
import numpy as np


@dataclasses.dataclass(frozen=True)
class Element:
    """A scalar type, as one code of `bits` bits."""

    name: str
    bits: int
    dtype: np.dtype[Any]

    def __repr__(self) -> str:
        return self.name

    @property
    def is_integer(self) -> bool:
        return self.name[0] in "iu"

    @property
    def is_signed(self) -> bool:
        return self.name[0] != "u"

    @property
    def largest(self) -> float:
        info = ml_dtypes.iinfo if self.is_integer else ml_dtypes.finfo
        return float(info(self.dtype).max)

    @property
    def max_exponent(self) -> int:
        """The exponent of the largest value."""
        return math.frexp(self.largest)[1] - 1

    @property
    def min_exponent(self) -> int:
        """The exponent of the smallest normal value. Integers count as one subnormal range."""
        return self.max_exponent if self.is_integer else ml_dtypes.finfo(self.dtype).minexp

    @property
    def mantissa_bits(self) -> int:
        return self.max_exponent if self.is_integer else ml_dtypes.finfo(self.dtype).nmant

    def values(self) -> np.ndarray:
        """The value of every code, for types of at most 8 bits."""
        return np.arange(1 << self.bits, dtype=np.uint8).view(self.dtype).astype(np.float64)


E2M1 = Element("e2m1", 4, np.dtype(ml_dtypes.float4_e2m1fn))
E2M3 = Element("e2m3", 6, np.dtype(ml_dtypes.float6_e2m3fn))
E3M2 = Element("e3m2", 6, np.dtype(ml_dtypes.float6_e3m2fn))
E4M3 = Element("e4m3", 8, np.dtype(ml_dtypes.float8_e4m3fn))
E5M2 = Element("e5m2", 8, np.dtype(ml_dtypes.float8_e5m2))
E8M0 = Element("e8m0", 8, np.dtype(ml_dtypes.float8_e8m0fnu))
BF16 = Element("bf16", 16, np.dtype(ml_dtypes.bfloat16))
F16 = Element("f16", 16, np.dtype(np.float16))
F32 = Element("f32", 32, np.dtype(np.float32))
I4 = Element("i4", 4, np.dtype(ml_dtypes.int4))
U4 = Element("u4", 4, np.dtype(ml_dtypes.uint4))
I8 = Element("i8", 8, np.dtype(np.int8))
U8 = Element("u8", 8, np.dtype(np.uint8))
I32 = Element("i32", 32, np.dtype(np.int32))
U32 = Element("u32", 32, np.dtype(np.uint32))
WIDE_FLOATS = (F32, BF16, F16)

E8M0_BIAS = 127
E8M0_NAN = 255
# As the extent of a block: all that there is.
WHOLE = 0


@dataclasses.dataclass(frozen=True)
class Format:
    """How an operand is stored. A value is `element * 2**shift * scale`; plain ones have no scale.

    Elements narrower than a byte are packed along a row as one little-endian string of bits.

    Attributes:
      block: how many elements of a row share a scale.
      block_rows: how many rows `quantize` gives the same scale. Each row still stores its own.
    """

    name: str
    element: Element
    scale: Element | None = None
    block: int = 1
    shift: int = 0
    has_global_scale: bool = False
    block_rows: int = 1

    def __repr__(self) -> str:
        return self.name

    @property
    def is_packed(self) -> bool:
        return self.element.bits < 8

    @property
    def is_plain_integer(self) -> bool:
        return self.element.is_integer and not self.scale

    @property
    def has_float_scale(self) -> bool:
        return self.scale == F32

    @property
    def has_wide_range(self) -> bool:
        """Whether an element times its scale can lie beyond float32's range."""
        return self.scale in (E8M0, F32)

    @property
    def bfloat16_terms(self) -> int:
        """How many bfloat16 stand for one value on matrix units. With one, the value is exact."""
        return {F32: 3, F16: 2}.get(self.element, 1) + self.has_float_scale

    @property
    def shares_scales(self) -> bool:
        """Whether one row's values have a say in another's scales."""
        return self.has_global_scale or self.block_rows != 1

    @property
    def storage_dtype(self) -> np.dtype[Any]:
        return U8.dtype if self.is_packed else self.element.dtype

    @property
    def in_products(self) -> "Format":
        """Products need not know which rows share scales; a whole row's is for their epilogue."""
        if self.block == WHOLE:
            return PLAIN_FORMATS[self.element.dtype.name]
        return SCALED_FORMATS["fp8_1x128"] if self.block_rows > 1 else self

    def row_bytes(self, k: int) -> int:
        return k * self.element.bits // 8

    def columns(self, k: int) -> int:
        """The length of a stored row of `k` elements, in `storage_dtype`."""
        return self.row_bytes(k) // self.storage_dtype.itemsize

    def length(self, columns: int) -> int:
        """The inverse of `columns`."""
        return columns * self.storage_dtype.itemsize * 8 // self.element.bits

    def blocks(self, k: int) -> int:
        """The number of scales in a row of `k` elements."""
        if not self.scale:
            return 0
        return 1 if self.block == WHOLE else -(-k // self.block)

    def stored_length(self, k: int) -> int:
        """With an `MXArray`'s padding. Checkpoints with float scales have none."""
        return k if self.has_float_scale else self.blocks(k) * self.block


SCALED_FORMATS = {
    row.name: row
    for row in (
        Format("mxfp8_e4m3", E4M3, E8M0, 32),
        Format("mxfp8_e5m2", E5M2, E8M0, 32),
        Format("mxfp6_e2m3", E2M3, E8M0, 32),
        Format("mxfp6_e3m2", E3M2, E8M0, 32),
        Format("mxfp4", E2M1, E8M0, 32),
        Format("mxint8", I8, E8M0, 32, shift=-6),
        Format("nvfp4", E2M1, E4M3, 16, has_global_scale=True),
        Format("fp8_1x128", E4M3, F32, 128),
        Format("fp8_128x128", E4M3, F32, 128, block_rows=128),
        Format("fp8_row", E4M3, F32, WHOLE),
        Format("fp8_tensor", E4M3, F32, WHOLE, block_rows=WHOLE),
    )
}
# Named after their dtypes: "float32", "bfloat16", "float8_e4m3fn", "uint4", ...
PLAIN_FORMATS = {
    element.dtype.name: Format(element.dtype.name, element)
    for element in (F32, BF16, F16, E4M3, E5M2, I8, U8, I4, U4)
}
FORMATS = SCALED_FORMATS | PLAIN_FORMATS
ALIASES = {"mxfp8": "mxfp8_e4m3"}


def scaled_format(name: object, argument: str = "format") -> Format:
    """Looks up a format that a user named in `argument`."""
    found = SCALED_FORMATS.get(ALIASES.get(name, name)) if isinstance(name, str) else None
    if found is None:
        known = ", ".join([*SCALED_FORMATS, *ALIASES])
        raise ValueError(f"{argument} is {name!r}; expected one of {known}")
    return found
