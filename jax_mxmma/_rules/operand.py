"""One side of a product, and the refusal to differentiate it once it is quantised."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jax_mxmma._backends.xla import decoding, packing
from jax_mxmma._core.formats import PLAIN_FORMATS, WHOLE, Format
from jax_mxmma._core.problem import K_MULTIPLE, round_up

NO_GRADIENT = (
    "quantised data has no gradient. To train it, keep the float array and call "
    "scaled_matmul(..., a_format=..., b_format=...) with a scale of None, or dot_general, which "
    "differentiate straight through the rounding, though only once. To leave it as it is, pass it "
    "through jax_mxmma.freeze, and keep it out of what jax.grad and the optimiser are given"
)
_PARTS = ("scale", "global_scale", "index")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Operand:
    """Rows of elements, and whatever says what they stand for.

    Attributes:
      global_scale: a float32 multiplier for each row, `[..., 1]`.
      index: the positions of a sparse operand's elements.
    """

    data: jax.Array
    format: Format = dataclasses.field(metadata={"static": True})
    scale: jax.Array | None = None
    global_scale: jax.Array | None = None
    index: jax.Array | None = None

    @classmethod
    def plain(cls, data: jax.Array) -> "Operand":
        return cls(data, PLAIN_FORMATS[data.dtype.name])

    @classmethod
    def among(cls, buffers: Mapping[str, Any], name: str, format: Format) -> "Operand":
        """The inverse of `buffers`."""
        return cls(buffers[name], format, *(buffers.get(f"{name}_{part}") for part in _PARTS))

    def buffers(self, name: str) -> dict[str, jax.Array]:
        """Its parts, under the names that a problem has for them."""
        parts = {name: self.data} | {f"{name}_{part}": getattr(self, part) for part in _PARTS}
        return {name: part for name, part in parts.items() if part is not None}

    @property
    def length(self) -> int:
        """The number of elements stored in a row."""
        bits = self.data.shape[-1] * jax.dtypes.itemsize_bits(self.data.dtype)
        return bits // self.format.element.bits

    def values(self) -> jax.Array:
        """What a dense operand stands for, in float32, perhaps with padding."""
        x = self.padded() if self.format.has_float_scale else self
        values = decoding.values(x.data, x.scale, x.format)
        return values if x.global_scale is None else values * x.global_scale

    def padded(self, k: int | None = None) -> "Operand":
        """As a problem takes it: `k` elements and then zeros, whatever was stored after them."""
        k = self.length if k is None else k
        format, whole = self.format, round_up(k, K_MULTIPLE)
        data = self.data if self.length == k else packing.zero_from(self.data, k, format.element)
        columns = format.row_bytes(whole) if data.dtype == "uint8" else whole
        data = packing.as_bytes(packing.pad_last(data, columns))
        if self.scale is None:
            return dataclasses.replace(self, data=data)
        if format.block == WHOLE:
            return Operand(data, format.in_products, global_scale=self.scale.view(jnp.float32))
        scale = packing.pad_last(self.scale, format.blocks(whole))
        return dataclasses.replace(self, data=data, format=format.in_products, scale=scale)


@jax.custom_jvp
def refuse_gradient(x: Any) -> Any:
    return x


@refuse_gradient.defjvp
def _raise_no_gradient(primals: Any, tangents: Any) -> Any:
    raise TypeError(NO_GRADIENT)
