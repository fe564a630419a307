"""A problem is one piece of work for one device, and lists the buffers that it reads and writes.

Shape rules, batching, sharding, the handlers' size checks, the generator and the simulator all
work from that list.
"""

import abc
import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, Self

import numpy as np

Shape = tuple[int, ...]

# Operands reach a backend padded with zeros to a multiple of this many elements along K.
K_MULTIPLE = 32


class UnsupportedError(NotImplementedError):
    """A backend has no kernel for a problem; the message says why."""


class LeftToXlaError(UnsupportedError):
    """By design there is no kernel, and plain JAX operations do the work. The message says why."""


@dataclasses.dataclass(frozen=True)
class Buffer:
    """A row-major array.

    Attributes:
      labels: names the trailing dimensions, as in einsum; `_` is one that is never split. The
        dimensions before them are a batch, which has one rank in all buffers and broadcasts.
      operand: what it is a part of. The parts of an operand have the same batch.
    """

    name: str
    shape: Shape
    dtype: np.dtype[Any]
    labels: str = "_"
    operand: str = ""

    @property
    def batch(self) -> Shape:
        return self.shape[: -len(self.labels)]

    @property
    def row_bytes(self) -> int:
        return self.shape[-1] * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def holds(self, x: Any) -> bool:
        """Bytes and scales may also come as unsigned bits, since XLA would copy to retype them."""
        may_be_bits = self.dtype.itemsize == 1 or self.name.endswith(("_scale", "_offset"))
        is_bits = may_be_bits and x.dtype == f"u{self.dtype.itemsize}"
        return x.shape == self.shape and (x.dtype == self.dtype or is_bits)


class Settings:
    """A dataclass whose fields a backend has to know. A field at its default asks for nothing."""

    def settings(self: Any) -> Iterator[tuple[str, Any]]:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value != field.default:
                yield field.name, value
                if isinstance(value, Settings):
                    yield from value.settings()


class Problem(Settings, abc.ABC):
    """Each kind is a frozen dataclass, which refuses fields that do not fit together."""

    # Where one mesh axis splits several dimensions, those with these labels keep it.
    favoured: ClassVar[str] = ""

    @abc.abstractmethod
    def _inputs(self) -> Iterable[Buffer]: ...

    @abc.abstractmethod
    def _outputs(self) -> Iterable[Buffer]: ...

    @abc.abstractmethod
    def resized(self, shapes: Mapping[str, Shape]) -> Self:
        """The same work on inputs of other shapes: a batch of them, or one device's shards."""

    def pieces(self) -> dict[str, int]:
        """For each label that cannot be split just anywhere, the most parts that it can have."""
        return {}

    @functools.cached_property
    def inputs(self) -> dict[str, Buffer]:
        return {buffer.name: buffer for buffer in self._inputs()}

    @functools.cached_property
    def outputs(self) -> dict[str, Buffer]:
        return {buffer.name: buffer for buffer in self._outputs()}

    @property
    def buffers(self) -> dict[str, Buffer]:
        return self.inputs | self.outputs

    def check(self, arrays: Mapping[str, Any]) -> None:
        """Raises unless `arrays` are this problem's inputs."""
        if arrays.keys() != self.inputs.keys():
            raise TypeError(f"got {[*arrays]}; expected {[*self.inputs]} for {self}")
        for name, buffer in self.inputs.items():
            if not buffer.holds(x := arrays[name]):
                raise TypeError(
                    f"{name} is {x.dtype}{[*x.shape]}; expected {buffer.dtype}{[*buffer.shape]} "
                    f"for {self}"
                )

    def _require(self, condition: object, expected: str) -> None:
        if not condition:
            raise ValueError(f"got {self}; expected {expected}")


def broadcast_batches(*batches: Shape) -> Shape | None:
    """The batch of a result, or None if those of its operands do not go together."""
    if len(set(map(len, batches))) > 1:
        return None
    sizes = [set(axis) - {1} for axis in zip(*batches, strict=True)]
    return None if any(len(x) > 1 for x in sizes) else tuple(max(x, default=1) for x in sizes)


def pieces_of(size: int, unit: int) -> int:
    """The most equal parts that `size` can have, if each is a multiple of `unit`."""
    return size // unit if size % unit == 0 else 1


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
