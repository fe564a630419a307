"""The table of number formats. Every other module derives its facts from it."""

import dataclasses
import enum
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import ml_dtypes
import numpy as np

from jax_mxmma._core.problem import K_MULTIPLE, Buffer, Settings, Shape, round_up

T = TypeVar("T")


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
    def smallest(self) -> float:
        return -self.largest - self.is_integer if self.is_signed else 0.0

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

    @property
    def finite_limit(self) -> float:
        """The largest float32 that an element times a power of two can be."""
        return (2 - 2.0**-self.mantissa_bits) * 2.0**127

    def bits_of(self, value: float) -> int:
        """The code of `value`, for types of at least 8 bits."""
        return int(np.array(value, self.dtype).view(f"u{self.dtype.itemsize}"))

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


class Scaling(enum.Enum):
    """The kinds of scale. `_backends/xla/scaling.py` has the arithmetic of each."""

    POWER_OF_TWO = "an E8M0 exponent"
    TWO_LEVEL = "a float of 8 bits, under a float32 global scale"
    FLOAT = "a float of 16 or 32 bits"


class Part(NamedTuple):
    """One of the arrays that hold an operand. Each has a row for each row of the operand.

    Attributes:
      extent: how many elements of a row each of its values is for.
      is_optional: whether an operand may do without it.
    """

    name: str
    element: Element
    extent: int
    is_optional: bool = False

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type that users see. Values narrower than a byte are packed into bytes."""
        return U8.dtype if self.element.bits < 8 else self.element.dtype

    @property
    def bits_dtype(self) -> np.dtype[Any]:
        """The unsigned type of the same size, in which an `MXArray` holds it."""
        return np.dtype(f"u{self.dtype.itemsize}")

    def columns(self, k: int) -> int:
        """The length of its rows, for rows of `k` elements."""
        values = 1 if self.extent == WHOLE else -(-k // self.extent)
        return values * self.element.bits // (8 * self.dtype.itemsize)

    def buffer(self, operand: str, rows: Shape, k: int, labels: str) -> Buffer:
        """`labels` names the last of `rows`, and then K."""
        labels = labels[0] + "_" if self.extent == WHOLE else labels
        shape = (*rows, self.columns(k))
        return Buffer(buffer_name(operand, self.name), shape, self.dtype, labels, operand)


def buffer_name(operand: str, part: str) -> str:
    return operand if part == "data" else f"{operand}_{part}"


def parts_among(buffers: Mapping[str, T], operand: str, format: "Format") -> dict[str, T]:
    """The parts of `operand` that a main loop reads, under their own names."""
    return {
        x.name: buffers[buffer_name(operand, x.name)] for x in format.parts if not x.is_optional
    }


GLOBAL_SCALE = Part("global_scale", F32, WHOLE, is_optional=True)


@dataclasses.dataclass(frozen=True)
class Format(Settings):
    """How an operand is stored. A value is `element * 2**shift * scale`; plain ones have no scale.

    Elements narrower than a byte are packed along a row as one little-endian string of bits.

    Attributes:
      block: how many elements of a row share a scale.
      block_rows: how many rows `quantize` gives the same scale. Each row still stores its own.
      zero: what says where zero lies among a block's unsigned elements. A byte is a zero point, as
        in `(element - zero_point) * scale`. A float is an offset, as in `element * scale + offset`.
    """

    name: str
    element: Element
    scale: Element | None = None
    block: int = 1
    shift: int = 0
    block_rows: int = 1
    zero: Element | None = None

    def __post_init__(self) -> None:
        rules = {
            "signed elements or a zero, not both": self.element.is_signed == (self.zero is None),
            "a zero only beside a wide scale": self.has_float_scale or not self.zero,
            "a zero that is a byte, or of the scale's type": self.zero in (None, U8, self.scale),
            "a float scale": self.scale and self.scale.bits >= 8 and not self.scale.is_integer,
            "blocks of 8, 16, 32, ...": self.block % 8 == 0 and self.block.bit_count() <= 1,
            "a shift only beside E8M0 scales": self.scale == E8M0 or not self.shift,
            "wide scales for whole rows and for several": self.has_float_scale
            or (self.block != WHOLE and self.block_rows == 1),
            "whole rows in a block of all rows": self.block_rows != WHOLE or self.block == WHOLE,
        }
        if self.scale and (broken := [rule for rule, holds in rules.items() if not holds]):
            raise ValueError(f"format {self.name} cannot be stored; expected {broken[0]}")

    def __repr__(self) -> str:
        return self.name

    @functools.cached_property
    def scaling(self) -> Scaling | None:
        if self.scale is None:
            return None
        if self.scale == E8M0:
            return Scaling.POWER_OF_TWO
        return Scaling.FLOAT if self.scale in WIDE_FLOATS else Scaling.TWO_LEVEL

    @functools.cached_property
    def parts(self) -> tuple[Part, ...]:
        """The arrays that hold an operand, in order."""
        data = Part("data", self.element, 1)
        if self.scale is None:
            return (data,)
        scale = Part("scale", self.scale, self.block)
        if self.zero:
            return (
                data,
                scale,
                Part("offset" if self.has_offset else "zero_point", self.zero, self.block),
            )
        return data, scale, *[GLOBAL_SCALE] * self.has_global_scale

    @property
    def family(self) -> str:
        """The name that users see. The rows of an integer family differ in their scales' types."""
        return "_".join(self.name.split("_")[:2]) if self.name in VARIANTS else self.name

    def with_scales(self, dtype: object, has_offset: bool = False) -> "Format":
        """The row of an integer family for scales of `dtype`. Any other row is as it is."""
        scale = next((x for x in (BF16, F16) if x.dtype == dtype), F32)
        return VARIANTS.get(_variant_name(self.name, scale, has_offset), self)

    def for_values(self, dtype: np.dtype[Any]) -> "Format":
        """The row that values of `dtype` are rounded to. A row's one scale can afford float32."""
        return self if self.block == WHOLE else self.with_scales(dtype)

    @property
    def is_packed(self) -> bool:
        return self.element.bits < 8

    @property
    def is_plain_integer(self) -> bool:
        return self.element.is_integer and not self.scale

    @property
    def is_scaled_integer(self) -> bool:
        """Whether it is integers times a float scale, which MXINT8 is not."""
        return self.element.is_integer and self.has_float_scale

    @property
    def has_row_scale(self) -> bool:
        """Whether a row is its elements times one scale, which can wait for the finished sums."""
        return self.block == WHOLE and not self.has_offset

    @property
    def has_float_scale(self) -> bool:
        return self.scaling is Scaling.FLOAT

    @property
    def has_global_scale(self) -> bool:
        return self.scaling is Scaling.TWO_LEVEL

    @property
    def has_offset(self) -> bool:
        return self.zero in WIDE_FLOATS

    @property
    def is_lopsided(self) -> bool:
        """Whether a block's scale follows from its least and greatest values, not its magnitude."""
        is_short = self.element.is_integer and self.is_packed
        return self.has_float_scale and (is_short or self.zero is not None)

    @property
    def has_wide_range(self) -> bool:
        """Whether an element times its scale can lie beyond float32's range."""
        return self.scale is not None and self.scale.max_exponent == F32.max_exponent

    @property
    def bfloat16_terms(self) -> int:
        """How many bfloat16 stand for one value on matrix units. With one, the value is exact."""
        factors = [x for x in (self.element, self.scale) if x and x != E8M0]
        exact = -(-sum(x.mantissa_bits + 1 for x in factors) // (BF16.mantissa_bits + 1))
        return min(exact, 2) if self.scale else exact

    @property
    def shares_scales(self) -> bool:
        """Whether one row's values have a say in another's scales."""
        return self.has_global_scale or self.block_rows != 1

    @property
    def storage_dtype(self) -> np.dtype[Any]:
        return self.parts[0].dtype

    @property
    def run(self) -> int:
        """The most neighbouring elements that always share a scale, wherever a product cuts K."""
        return min(self.block or K_MULTIPLE, K_MULTIPLE)

    @property
    def padding_unit(self) -> int:
        """An `MXArray`'s rows are padded to a multiple of this many elements.

        Checkpoints with float scales have no padding, so those rows are only made whole bytes.
        """
        return 8 // math.gcd(8, self.element.bits) if self.has_float_scale else self.run

    @functools.cached_property
    def in_products(self) -> "Format":
        """The format as a product sees it, in which no rows share a scale.

        FP8 with a float32 scale for a whole row is plain there, and the epilogue has that scale.
        """
        plain = PLAIN_FORMATS.get(self.element.dtype.name)
        if self.block == WHOLE and self.scale == F32 and plain and not plain.is_plain_integer:
            return plain
        own = dataclasses.replace(self, block_rows=1)
        alike = (x for x in SCALED_FORMATS.values() if x.parts == own.parts and x.block_rows == 1)
        return self if own == self else next(alike, own)

    def row_bytes(self, k: int) -> int:
        return k * self.element.bits // 8

    def columns(self, k: int) -> int:
        """The length of a stored row of `k` elements, in `storage_dtype`."""
        return self.parts[0].columns(k)

    def length(self, columns: int) -> int:
        """The inverse of `columns`."""
        return columns * self.storage_dtype.itemsize * 8 // self.element.bits

    def blocks(self, k: int) -> int:
        """The number of scales in a row of `k` elements."""
        return self.parts[1].columns(k) if self.scale else 0

    def stored_length(self, k: int) -> int:
        """How many elements an `MXArray` stores for a row of `k`, its padding included."""
        return round_up(k, self.padding_unit)


def _variant_name(family: str, scale: Element, has_offset: bool) -> str:
    return family + f"_{scale}" * (scale != F32) + "_offset" * has_offset


def _integer_rows(scale: Element, has_offset: bool) -> Iterator[Format]:
    """Each integer with each block: `int4_1x32`, `uint8_row`, `uint4_1x64_f16_offset`, ..."""
    for element in (U4, U8) if has_offset else (I4, U4, I8, U8):
        zero = None if element.is_signed else scale if has_offset else U8
        for block in (32, 64, 128, WHOLE):
            family = f"{element.dtype.name}_{f'1x{block}' if block else 'row'}"
            yield Format(_variant_name(family, scale, has_offset), element, scale, block, zero=zero)


SCALED_FORMATS = {
    row.name: row
    for row in (
        Format("mxfp8_e4m3", E4M3, E8M0, 32),
        Format("mxfp8_e5m2", E5M2, E8M0, 32),
        Format("mxfp6_e2m3", E2M3, E8M0, 32),
        Format("mxfp6_e3m2", E3M2, E8M0, 32),
        Format("mxfp4", E2M1, E8M0, 32),
        Format("mxint8", I8, E8M0, 32, shift=-6),
        Format("nvfp4", E2M1, E4M3, 16),
        Format("fp8_1x128", E4M3, F32, 128),
        Format("fp8_128x128", E4M3, F32, 128, block_rows=128),
        Format("fp8_row", E4M3, F32, WHOLE),
        Format("fp8_tensor", E4M3, F32, WHOLE, block_rows=WHOLE),
        *_integer_rows(F32, has_offset=False),
    )
}
INTEGER_FORMATS = {
    row.name: row
    for has_offset in (False, True)
    for scale in WIDE_FLOATS
    for row in _integer_rows(scale, has_offset)
}
# The integer rows with narrower scales than their family's own row has, or with offsets.
VARIANTS = {name: row for name, row in INTEGER_FORMATS.items() if name not in SCALED_FORMATS}
# Named after their dtypes: "float32", "bfloat16", "float8_e4m3fn", "uint4", ...
PLAIN_FORMATS = {
    element.dtype.name: Format(element.dtype.name, element)
    for element in (F32, BF16, F16, E4M3, E5M2, I8, U8, I4, U4)
}
FORMATS = SCALED_FORMATS | VARIANTS | PLAIN_FORMATS
ALIASES = {"mxfp8": "mxfp8_e4m3"}


def scaled_format(name: object, argument: str = "format") -> Format:
    """Looks up a format that a user named in `argument`."""
    key = ALIASES.get(name, name) if isinstance(name, str) else ""
    if (found := SCALED_FORMATS.get(key) or VARIANTS.get(key)) is None:
        known = ", ".join([*SCALED_FORMATS, *ALIASES])
        raise ValueError(f"{argument} is {name!r}; expected one of {known}")
    return found
