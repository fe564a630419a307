"""How plain values become quantised ones. `_backends/xla/quantizing.py` defines every bit."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np

from jax_mxmma._core.formats import (
    F32,
    I32,
    U32,
    WHOLE,
    WIDE_FLOATS,
    Element,
    Format,
    Scaling,
)
from jax_mxmma._core.problem import (
    K_MULTIPLE,
    Buffer,
    Problem,
    Settings,
    Shape,
    pieces_of,
    round_up,
)

SCALE_RULES = ("floor", "ceil", "rceil", "even")
# 2**32 over the golden ratio, whose multiples fall evenly; and MurmurHash3's multipliers.
GOLDEN = 0x9E3779B9
MIXERS = (0x85EBCA6B, 0xC2B2AE35)

_LABELS = {"rows": "mk", "columns": "km"}
_ELEMENTS_PER_PEAK, _MAX_PEAKS = 1 << 14, 1024


@dataclasses.dataclass(frozen=True)
class Rotation(Settings):
    """A Hadamard rotation of each `size` elements, after signs from a stream of the key, if any."""

    size: int
    sign_stream: int | None = None


@dataclasses.dataclass(frozen=True)
class Rounding(Settings):
    """How values are rounded to a format: to nearest, unless it has a `stream` or `is_seeded`.

    Attributes:
      stream: which of the key's independent draws decide a stochastic rounding.
      is_seeded: the draws come instead from a seed that is given for each `run`.
      peak: a bound on the values that is known beforehand, from which a global scale follows.
    """

    format: Format
    scale_rule: str = "floor"
    rotation: Rotation | None = None
    stream: int | None = None
    is_seeded: bool = False
    peak: float | None = None

    def __post_init__(self) -> None:
        if self.format.has_offset:
            raise ValueError(
                f"format is {self.format}, whose offsets come only from checkpoints; expected "
                f"{self.format.family}, which rounds to zero points"
            )

    def for_values(self, dtype: np.dtype[Any]) -> Self:
        return dataclasses.replace(self, format=self.format.for_values(dtype))

    @property
    def needs_key(self) -> bool:
        has_signs = self.rotation is not None and self.rotation.sign_stream is not None
        return has_signs or self.stream is not None

    @property
    def run(self) -> int:
        """How many elements are rotated together, and share a seed."""
        return self.format.run

    @property
    def spans_lines(self) -> bool:
        """Whether a scale depends on a whole line, or on more."""
        return self.format.has_global_scale or self.format.block == WHOLE

    @property
    def needs_peaks(self) -> bool:
        return self.spans_lines and not self.format.is_lopsided

    @property
    def scale_carry(self) -> int:
        """What the rule adds to the bits of a block's maximum before it takes their exponent."""
        element, mask = self.format.element, (1 << F32.mantissa_bits) - 1
        return {
            "floor": 0,
            "ceil": mask,
            "rceil": mask - (int(np.float32(element.largest).view(np.int32)) & mask),
            "even": 1 << (F32.mantissa_bits - element.mantissa_bits - 1),
        }[self.scale_rule]

    @property
    def may_pass_float32(self) -> bool:
        """Whether inputs need clamping to `finite_limit`, lest they round to 2^128."""
        is_saturated = self.scale_rule == "floor" and not self.format.element.is_integer
        return self.format.scaling is Scaling.POWER_OF_TWO and not is_saturated

    @property
    def rounds_scales_up(self) -> bool:
        """What the rule means for scales that are not powers of two."""
        return self.scale_rule in ("ceil", "rceil")


@dataclasses.dataclass(frozen=True)
class _Pass(Problem):
    """One read of the matrices `x[..., m, k]`, for results in either direction or in both.

    Attributes:
      rows: for blocks that run along the rows of `x`.
      columns: for blocks that run down its columns. This result is transposed, to `[..., k, m]`.
    """

    input: Element
    shape: Shape
    rows: Rounding | None = None
    columns: Rounding | None = None

    def __post_init__(self) -> None:
        self._require(self.input in WIDE_FLOATS, "a wide float as input")
        self._require(len(self.shape) >= 2, "at least two dimensions")
        self._require(self.roundings, "a rounding of rows or of columns")
        for each in self.roundings.values():
            self._require(each.format.scale, "scaled formats")
            self._require(each.format.element.bits <= 8, "elements of at most 8 bits")
            self._require(each.stream is None or not each.is_seeded, "a stream or seeds, not both")
            self._require(
                not each.rotation or each.rotation.size in (16, 32), "rotations of 16 or 32"
            )

    @property
    def batch(self) -> Shape:
        return self.shape[:-2]

    @property
    def roundings(self) -> dict[str, Rounding]:
        directions = {"rows": self.rows, "columns": self.columns}
        return {name: rounding for name, rounding in directions.items() if rounding}

    @property
    def places(self) -> int:
        """The length of a column, as its blocks see it."""
        return self.shape[-2]

    def extents(self, direction: str) -> tuple[int, int]:
        """The number of rows in a result, and their length, which zeros make whole blocks."""
        lines, length = self.shape[-2:] if direction == "rows" else (self.shape[-1], self.places)
        return lines, round_up(length, K_MULTIPLE)

    def resized(self, shapes: Mapping[str, Shape]) -> Self:
        return dataclasses.replace(self, shape=shapes["x"])

    def _inputs(self) -> Iterator[Buffer]:
        yield Buffer("x", self.shape, self.input.dtype, "mk", "x")
        if any(rounding.needs_key for rounding in self.roundings.values()):
            yield Buffer("key", (*self.batch, 1, 2), U32.dtype, "__", "x")

    def _peaks(self, direction: str) -> Buffer:
        if not self.roundings[direction].format.shares_scales:
            shape = (*self.batch, self.extents(direction)[0], 1)
            return Buffer(f"{direction}_peaks", shape, F32.dtype, _LABELS[direction][0] + "_", "x")
        count = min(math.ceil(math.prod(self.shape[-2:]) / _ELEMENTS_PER_PEAK), _MAX_PEAKS)
        return Buffer(f"{direction}_peaks", (*self.batch, 1, count), F32.dtype, "__", "x")


@dataclasses.dataclass(frozen=True)
class Peaks(_Pass):
    """The first pass for a global scale: numbers whose largest is that of a matrix's finite blocks.

    There are several, so that workers need not meet. None is negative, and all are written. For a
    float scale, NaN and infinity count too, as infinity; and a scale for each row has one for each.
    """

    @property
    def has_line_peaks(self) -> bool:
        return not all(each.format.shares_scales for each in self.roundings.values())

    def _outputs(self) -> Iterator[Buffer]:
        return map(self._peaks, self.roundings)


@dataclasses.dataclass(frozen=True)
class Quantize(_Pass):
    """Rounds `x`, and gives each part of the results as unsigned bits, as an `MXArray` holds them.

    The input `origin` is the row and column at which each matrix lies in the plane of a key's
    draws.

    Attributes:
      has_peaks: the outputs of `first_pass` are among its inputs, as a backend needs them to be.
      finds_peaks: the backend does without that pass instead.
      runs: if not 0, each column is first laid out in so many runs of 32, so that blocks can
        restart. Run `i` has the rows from `cuts[i]` to `cuts[i + 1]`, and then zeros. The input
        `cuts` goes from 0 to `m` in steps of 0 to 32.
    """

    has_peaks: bool = False
    finds_peaks: bool = False
    runs: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        has_blocks = self.columns and not self.columns.spans_lines
        self._require(has_blocks or not self.runs, "runs only for columns that have blocks")

    @property
    def places(self) -> int:
        return self.runs * K_MULTIPLE or super().places

    def without(self, direction: str) -> Self:
        changes: dict[str, Any] = {direction: None} | (
            {"runs": 0} if direction == "columns" else {}
        )
        return dataclasses.replace(self, **changes)

    @property
    def first_pass(self) -> Peaks | None:
        needy = {
            direction: Rounding(rounding.format, rotation=rounding.rotation)
            for direction, rounding in self.roundings.items()
            if rounding.needs_peaks
        }
        return Peaks(self.input, self.shape, **needy) if needy and not self.finds_peaks else None

    def _inputs(self) -> Iterator[Buffer]:
        yield from super()._inputs()
        if any(rounding.stream is not None for rounding in self.roundings.values()):
            yield Buffer("origin", (*self.batch, 1, 2), U32.dtype, "__", "x")
        if self.runs:
            yield Buffer("cuts", (*self.batch, 1, self.runs + 1), I32.dtype, "__", "x")
        for direction, rounding in self.roundings.items():
            if rounding.is_seeded:
                lines, length = self.extents(direction)
                shape = (*self.batch, lines, length // rounding.run)
                yield Buffer(f"{direction}_seeds", shape, U32.dtype, self._labels(direction), "x")
            if rounding.needs_peaks and self.has_peaks:
                yield self._peaks(direction)

    def _outputs(self) -> Iterator[Buffer]:
        for direction, rounding in self.roundings.items():
            (lines, length), labels = self.extents(direction), self._labels(direction)
            for part in rounding.format.parts:
                typed = part.buffer(direction, (*self.batch, lines), length, labels)
                yield dataclasses.replace(typed, dtype=part.bits_dtype)

    def _labels(self, direction: str) -> str:
        return "k_" if self.runs and direction == "columns" else _LABELS[direction]

    def pieces(self) -> dict[str, int]:
        units, sizes = {"m": 1, "k": 1}, dict(zip("mk", self.shape[-2:], strict=True))
        for direction, rounding in self.roundings.items():
            across, along = tuple(_LABELS[direction])
            units[across] = max(units[across], rounding.format.block_rows)
            if self.runs and direction == "columns":  # Every device then needs every row.
                units[along] = units[along] if self.rows else max(sizes[along], 1)
                continue
            units[along] = max(units[along], rounding.format.block, K_MULTIPLE)
            if rounding.spans_lines and not rounding.needs_peaks:
                units[along] = max(units[along], sizes[along])
        return {label: pieces_of(sizes[label], unit) for label, unit in units.items()}
