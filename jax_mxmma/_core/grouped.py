"""Products whose parts are assigned to a stack of matrices at run time.

The stack's axis has the label `g`. A number outside the stack stands for no matrix: its results
are zeros, and its rows are not read.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Self

from jax_mxmma._core.formats import I32
from jax_mxmma._core.problem import Buffer, Shape
from jax_mxmma._core.products import Matmul, Product, TransposedMatmul


@dataclasses.dataclass(frozen=True)
class Stacked(Product):
    """`b_batch` is the size of the stack. A bias has a row for each matrix, or one for all."""

    # Experts are far larger than their tokens, so they stay where they are.
    favoured = "gnk"

    b_batch: Shape = (1,)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(len(self.b_batch) == 1, "one stack of matrices")
        self._require(not getattr(self, "sparse", False), "dense operands")
        if bias := self.inputs.get("bias"):
            self._require(bias.shape[:-2] in ((), (1,), self.b_batch), "one bias, or one for each")

    @property
    def groups(self) -> int:
        return self.b_batch[0]

    def _batches(self) -> list[Shape]:
        return [self.a_batch]

    def _inputs(self) -> Iterator[Buffer]:
        for x in super()._inputs():  # type: ignore[safe-super]
            yield x if x.operand == "a" else dataclasses.replace(x, labels=f"g{x.labels}")


@dataclasses.dataclass(frozen=True)
class Ragged(Stacked):
    """The rows of `a` form consecutive segments, each with the matrix that `matrices` names.

    `ends` never falls, and its last is `m`.
    """

    segments: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(self.segments > 0 and not self.a_batch, "segments of a single matrix")
        self._require(self.m < 1 << 31, "fewer than 2**31 rows")
        source = getattr(self, "a_source", None)
        self._require(not (source and source.format.shares_scales), "rows that round by themselves")

    def _inputs(self) -> Iterator[Buffer]:
        yield from super()._inputs()
        for name in ("ends", "matrices"):
            yield Buffer(name, (self.segments,), I32.dtype, "_", "groups")

    def resized(self, shapes: Mapping[str, Shape]) -> Self:
        resized = super().resized(shapes)  # type: ignore[safe-super]
        return dataclasses.replace(resized, segments=shapes["ends"][0])


@dataclasses.dataclass(frozen=True)
class RaggedMatmul(Ragged, Matmul):
    """`out[m] = a[m] @ b[matrix of row m].T`."""


@dataclasses.dataclass(frozen=True)
class RaggedTransposedMatmul(Ragged, TransposedMatmul):
    """`out[m] = a[m] @ b[matrix of row m]`."""


@dataclasses.dataclass(frozen=True)
class IndexedMatmul(Stacked, Matmul):
    """`out[...] = a[...] @ b[index[...]].T`."""

    index_batch: Shape = ()

    def _batches(self) -> list[Shape]:
        return [self.a_batch, self.index_batch]

    def _inputs(self) -> Iterator[Buffer]:
        yield from super()._inputs()
        yield Buffer("index", (*self.index_batch, 1), I32.dtype, "_", "groups")

    def resized(self, shapes: Mapping[str, Shape]) -> Self:
        a_batch, index_batch = shapes["a"][:-2], shapes["index"][:-1]
        alike = dataclasses.replace(self, a_batch=a_batch, index_batch=index_batch)
        return Matmul.resized(alike, shapes)


@dataclasses.dataclass(frozen=True)
class RaggedContraction(Matmul):
    """`out[g] = a[:, start:end] @ b[:, start:end].T`, with `start, end = spans[g]`.

    Both are multiples of `k_unit`, as `k` is, and `0 <= start <= end <= k`.
    """

    groups: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        is_bare = not (self.a_batch or self.b_batch or self.sparse or self.epilogue.bias)
        self._require(is_bare and not self.a_source, "two dense matrices as they are, and no bias")
        self._require(self.k < 1 << 31 and self.k % self.k_unit == 0, "whole blocks, below 2**31")

    def _batches(self) -> list[Shape]:
        return [(self.groups,)]

    def _inputs(self) -> Iterator[Buffer]:
        yield from super()._inputs()
        yield Buffer("spans", (self.groups, 2), I32.dtype, "g_", "groups")

    def _outputs(self) -> Iterator[Buffer]:
        yield Buffer("out", self.out_shape, self.out.dtype, "gmn")

    def resized(self, shapes: Mapping[str, Shape]) -> Self:
        return dataclasses.replace(super().resized(shapes), groups=shapes["spans"][0])
