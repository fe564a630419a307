"""How plain values become quantised ones."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Self

import numpy as np

from jax_mxmma._core.formats import E8M0, F32, U32, WIDE_FLOATS, Element, Format
from jax_mxmma._core.problem import K_MULTIPLE, Buffer, Problem, Settings, Shape

SCALE_RULES = ("floor", "ceil", "rceil", "even")


@dataclasses.dataclass(frozen=True)
class Rounding(Settings):
    format: Format
    scale_rule: str = "floor"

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


@dataclasses.dataclass(frozen=True)
class Quantize(Problem):
    """Quantises whole blocks along the last axis of `x`, at random if each has one of `seeds`."""

    input: Element
    shape: Shape
    rounding: Rounding
    stochastic: bool = False

    def __post_init__(self) -> None:
        self._require(self.input in WIDE_FLOATS, "a wide float as input")
        self._require(self.rounding.format.scale == E8M0, "a format with E8M0 scales")
        self._require(self.shape[-1] % K_MULTIPLE == 0, f"rows of a multiple of {K_MULTIPLE}")

    def _inputs(self) -> Iterator[Buffer]:
        yield Buffer("x", self.shape, self.input.dtype, "k", "x")
        if self.stochastic:
            yield Buffer("seeds", self.outputs["scale"].shape, U32.dtype, "k", "x")

    def _outputs(self) -> Iterator[Buffer]:
        format, (*rows, k) = self.rounding.format, self.shape
        yield Buffer("data", (*rows, format.columns(k)), format.storage_dtype, "k")
        yield Buffer("scale", (*rows, format.blocks(k)), E8M0.dtype, "k")

    def resized(self, shapes: Mapping[str, Shape]) -> Self:
        return dataclasses.replace(self, shape=shapes["x"])

    def pieces(self) -> dict[str, int]:
        return {"k": self.shape[-1] // K_MULTIPLE}
