"""The kinds of product."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Self

import numpy as np

from jax_mxmma._core.formats import (
    F32,
    GLOBAL_SCALE,
    I32,
    U8,
    WHOLE,
    WIDE_FLOATS,
    Element,
    Format,
)
from jax_mxmma._core.problem import (
    K_MULTIPLE,
    Buffer,
    Problem,
    Settings,
    Shape,
    broadcast_batches,
    pieces_of,
)
from jax_mxmma._core.rounding import Quantize, Rounding


@dataclasses.dataclass(frozen=True)
class Product(Problem):
    """What all products share: sizes, and two operands whose batches broadcast.

    Attributes:
      inner_axes: so many of the last batch axes of `b` came from behind its rows, as the heads of
        a cache `[batch, position, head, size]` do. It changes no shape and no result. A backend
        that reads `b` in that order saves a copy.
    """

    a: Format
    b: Format
    out: Element
    m: int = 0
    n: int = 0
    k: int = 0
    a_batch: Shape = ()
    b_batch: Shape = ()
    inner_axes: int = 0

    def __post_init__(self) -> None:
        self._require(min(self.m, self.n, self.k) >= 0, "no negative size")
        batch = broadcast_batches(*self._batches())
        self._require(batch is not None, "batches of one rank that broadcast")
        for format in (self.a, self.b):
            self._require(format == format.in_products, "operands from `Operand.padded`")

    def _batches(self) -> list[Shape]:
        return [self.a_batch, self.b_batch]

    @functools.cached_property
    def batch(self) -> Shape:
        return np.broadcast_shapes(*self._batches())

    @property
    def interleaved(self) -> int:
        """How many matrices of `b` take turns, row by row, in the order that it came in."""
        return math.prod(self.b_batch[::-1][: self.inner_axes])

    @property
    def k_unit(self) -> int:
        """K may be cut at multiples of this. Its last block may be short, if that is above 32."""
        return max(K_MULTIPLE, self.a.block, self.b.block)

    def _operand(self, name: str, rows: Shape, k: int, labels: str) -> list[Buffer]:
        """The parts that the main loop reads. Optional ones belong to the epilogue."""
        parts = getattr(self, name).parts
        return [part.buffer(name, rows, k, labels) for part in parts if not part.is_optional]


@dataclasses.dataclass(frozen=True)
class Epilogue(Settings):
    """What happens to each whole sum, in this order, before it is rounded to the result's type.

    Attributes:
      row_scales: it is multiplied by its row's `a_global_scale`.
      column_scales: and by its column's `b_global_scale`, with no loss of range on the way.
      bias: the type of a value for each column, which is added.
    """

    row_scales: bool = False
    column_scales: bool = False
    bias: Element | None = None
    bias_batch: Shape = ()


@dataclasses.dataclass(frozen=True)
class Unrounded(Settings):
    """Values of type `input`, which are yet to be rounded to nearest in `format`."""

    input: Element
    format: Format
    scale_rule: str = "floor"

    @classmethod
    def of(cls, input: Element, rounding: Rounding) -> Self | None:
        """None if `rounding` asks for more, or if a product could not be split as it is."""
        format = rounding.format.for_values(input.dtype)
        source = cls(input, format, rounding.scale_rule)
        is_splittable = format.block_rows in (1, WHOLE) and (format.block or not format.is_lopsided)
        is_alike = source.rounding == rounding.for_values(input.dtype)
        return source if is_splittable and is_alike else None

    @property
    def rounding(self) -> Rounding:
        return Rounding(self.format, self.scale_rule)

    @property
    def has_row_scales(self) -> bool:
        """Whether the rounded rows have scales for the epilogue."""
        return self.format.has_global_scale or self.format.in_products.scale is None


@dataclasses.dataclass(frozen=True)
class Matmul(Product):
    """`out[..., m, n] = sum over k of a[..., m, k] * b[..., n, k]`.

    Attributes:
      sparse: `b` holds two of every four elements, and `b_index` their positions.
      clamp: integer sums saturate, in the order of K.
      a_source: the input `a` holds these values in the place of all its parts, and the product
        first rounds them to the bits that `quantizing` gives. That saves a call. A backend that
        refuses it is asked for `quantizing`, and then for the `rounded` product.
    """

    sparse: bool = False
    clamp: bool = False
    epilogue: Epilogue = Epilogue()
    a_source: Unrounded | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        integers = self.a.is_plain_integer
        self._require(self.k % K_MULTIPLE == 0, f"k to be a multiple of {K_MULTIPLE}")
        self._require(integers == self.b.is_plain_integer, "integers on both sides or neither")
        results = [I32] if integers else WIDE_FLOATS
        self._require(self.out in results, "int32 from integers, and otherwise a wide float")
        self._require(
            not self.sparse or not (self.a.scale or self.b.scale), "plain sparse operands"
        )
        if bias := self.epilogue.bias:
            self._require(bias in results, "a bias of one of the types that a result can have")
        has_scales = self.epilogue.row_scales or self.epilogue.column_scales
        self._require(not (integers and has_scales), "no scales for integers")
        if source := self.a_source:
            wanted = source.format.in_products, source.has_row_scales
            self._require((self.a, self.epilogue.row_scales) == wanted, "`a` as its source rounds")

    @property
    def rounded(self) -> Self:
        """The same product, of an `a` that has been quantised."""
        return dataclasses.replace(self, a_source=None)

    @property
    def quantizing(self) -> Quantize:
        assert self.a_source
        return Quantize(self.a_source.input, self.inputs["a"].shape, self.a_source.rounding)

    def _batches(self) -> list[Shape]:
        return super()._batches() + [self.epilogue.bias_batch] * bool(self.epilogue.bias)

    @property
    def sums(self) -> Self:
        """The problem less its bias and rounding. Without its scales, a sum may not fit float32."""
        epilogue = dataclasses.replace(self.epilogue, bias=None, bias_batch=())
        return dataclasses.replace(self, out=I32 if self.out == I32 else F32, epilogue=epilogue)

    @property
    def out_shape(self) -> Shape:
        return (*self.batch, self.m, self.n)

    def _inputs(self) -> Iterator[Buffer]:
        a_rows, b_rows = (*self.a_batch, self.m), (*self.b_batch, self.n)
        if self.a_source:
            yield Buffer("a", (*a_rows, self.k), self.a_source.input.dtype, "mk", "a")
        else:
            yield from self._operand("a", a_rows, self.k, "mk")
        yield from self._operand("b", b_rows, self.k // 2 if self.sparse else self.k, "nk")
        if self.sparse:
            yield Buffer("b_index", (*b_rows, self.k // 8), U8.dtype, "nk", "b")
        if self.epilogue.row_scales and not self.a_source:
            yield GLOBAL_SCALE.buffer("a", a_rows, self.k, "mk")
        if self.epilogue.column_scales:
            yield GLOBAL_SCALE.buffer("b", b_rows, self.k, "nk")
        if bias := self.epilogue.bias:
            yield Buffer("bias", (*self.epilogue.bias_batch, 1, self.n), bias.dtype, "_n", "bias")

    def _outputs(self) -> Iterator[Buffer]:
        yield Buffer("out", self.out_shape, self.out.dtype, "mn")

    def resized(self, shapes: Mapping[str, Shape]) -> Self:
        a, b = shapes["a"], shapes["b"]
        epilogue = dataclasses.replace(self.epilogue, bias_batch=shapes.get("bias", ())[:-2])
        m, n, k = a[-2], b[-2], a[-1] if self.a_source else self.a.length(a[-1])
        return dataclasses.replace(
            self, m=m, n=n, k=k, a_batch=a[:-2], b_batch=b[:-2], epilogue=epilogue
        )

    def pieces(self) -> dict[str, int]:
        # Sums that have saturated cannot be added up afterwards.
        return {"k": 1 if self.clamp else pieces_of(self.k, self.k_unit)}


@dataclasses.dataclass(frozen=True)
class TransposedMatmul(Product):
    """`out[..., m, k] = sum over n of a[..., m, n] * b[..., n, k]`: across the blocks of `b`."""

    has_global_scale: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(self.k % K_MULTIPLE == 0, f"k to be a multiple of {K_MULTIPLE}")
        self._require(self.a.element in WIDE_FLOATS, "a wide float on the left")
        self._require(self.out in WIDE_FLOATS, "a wide float as the result")

    def _inputs(self) -> Iterator[Buffer]:
        yield from self._operand("a", (*self.a_batch, self.m), self.n, "mn")
        yield from self._operand("b", (*self.b_batch, self.n), self.k, "nk")
        if self.has_global_scale:
            yield GLOBAL_SCALE.buffer("b", (*self.b_batch, self.n), self.k, "nk")

    def _outputs(self) -> Iterator[Buffer]:
        yield Buffer("out", (*self.batch, self.m, self.k), self.out.dtype, "mk")

    def resized(self, shapes: Mapping[str, Shape]) -> Self:
        a, b = shapes["a"], shapes["b"]
        m, n, k, is_scaled = a[-2], a[-1], self.b.length(b[-1]), "b_global_scale" in shapes
        return dataclasses.replace(
            self, m=m, n=n, k=k, a_batch=a[:-2], b_batch=b[:-2], has_global_scale=is_scaled
        )

    def pieces(self) -> dict[str, int]:
        return {"k": pieces_of(self.k, self.k_unit)}
