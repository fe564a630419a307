"""One side of a product, and the refusal to differentiate it once it is quantised."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jax_mxmma._backends.xla import decoding, packing
from jax_mxmma._core.formats import PLAIN_FORMATS, Format, buffer_name, parts_among
from jax_mxmma._core.problem import K_MULTIPLE, round_up
from jax_mxmma._core.products import Unrounded

NO_GRADIENT = (
    "quantised data has no gradient. To train it, keep the float array and call "
    "scaled_matmul(..., a_format=..., b_format=...) with a scale of None, or dot_general, which "
    "differentiate straight through the rounding, though only once. To leave it as it is, keep it "
    "out of the argument that jax.grad differentiates"
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Operand:
    """Rows of elements, and whatever says what they stand for.

    The parts of a scaled operand come in their own types or as unsigned bits, since XLA would copy
    them to change that.

    Attributes:
      global_scale: a float32 multiplier for each row, `[..., 1]`.
      index: the positions of a sparse operand's elements.
      inner_axes: how many of its batch axes have just been moved from behind its rows.
      source: how the product is to round these plain values.
    """

    data: jax.Array
    format: Format = dataclasses.field(metadata={"static": True})
    scale: jax.Array | None = None
    global_scale: jax.Array | None = None
    index: jax.Array | None = None
    zero_point: jax.Array | None = None
    offset: jax.Array | None = None
    inner_axes: int = dataclasses.field(default=0, metadata={"static": True})
    source: Unrounded | None = dataclasses.field(default=None, metadata={"static": True})

    @classmethod
    def plain(cls, data: jax.Array) -> "Operand":
        return cls(data, PLAIN_FORMATS[data.dtype.name])

    @classmethod
    def among(
        cls, buffers: Mapping[str, Any], name: str, format: Format, inner_axes: int = 0
    ) -> "Operand":
        """The inverse of `buffers`."""
        parts: dict[str, Any] = {x: buffers.get(buffer_name(name, x)) for x in _PARTS}
        return cls(format=format, inner_axes=inner_axes, **parts)

    @property
    def parts(self) -> dict[str, jax.Array]:
        return {name: x for name in _PARTS if (x := getattr(self, name)) is not None}

    def buffers(self, name: str) -> dict[str, jax.Array]:
        """The parts, under the names that a problem has for them."""
        return {buffer_name(name, part): x for part, x in self.parts.items()}

    @property
    def length(self) -> int:
        """The number of elements stored in a row."""
        bits = self.data.shape[-1] * jax.dtypes.itemsize_bits(self.data.dtype)
        return bits // self.format.element.bits

    def values(self) -> jax.Array:
        """What a dense operand stands for, in float32."""
        values = decoding.values(parts_among(self.buffers("x"), "x", self.format), self.format)
        return values if self.global_scale is None else values * self.global_scale.view(jnp.float32)

    def padded(self, k: int | None = None) -> "Operand":
        """The operand as a problem takes it: `k` elements, and then always codes of 0."""
        k = self.length if k is None else k
        format, whole = self.format, round_up(k, K_MULTIPLE)
        data = self.data if self.length == k else packing.zero_from(self.data, k, format.element)
        columns = format.row_bytes(whole) if data.dtype == "uint8" else whole
        data = packing.as_bytes(packing.pad_last(data, columns))
        if self.scale is None:
            return dataclasses.replace(self, data=data)
        seen = format.in_products
        if seen.scale is None:
            return Operand(data, seen, global_scale=self.scale, inner_axes=self.inner_axes)
        scales: dict[str, Any] = {
            x.name: packing.pad_last(self.parts[x.name], x.columns(whole))
            for x in seen.parts[1:]
            if not x.is_optional
        }
        return dataclasses.replace(self, data=data, format=seen, **scales)


_PARTS = [field.name for field in dataclasses.fields(Operand) if not field.metadata]


@jax.custom_jvp
def refuse_gradient(x: Any) -> Any:
    return x


@refuse_gradient.defjvp
def _raise_no_gradient(primals: Any, tangents: Any) -> Any:
    raise TypeError(NO_GRADIENT)
