"""The one canonical product that every backend computes."""

import dataclasses
import math

import numpy as np

from jax_mxmma._core.formats import Element, Format

# Operands reach a backend padded with zeros to a multiple of this many elements along K.
K_MULTIPLE = 32


class UnsupportedError(NotImplementedError):
    """A backend has no kernel for a problem; the message says why."""


@dataclasses.dataclass(frozen=True)
class Problem:
    """`out[..., m, n] = sum over k of a[..., m, k] * b[..., n, k]`, on five row-major buffers.

    | buffer   | shape                | a row holds                                          |
    |----------|----------------------|------------------------------------------------------|
    | `a`      | `(*a_batch, m, ...)` | `k` elements, as `a.storage_dtype` or raw bytes      |
    | `a_side` | `(*a_batch, m, ...)` | `a.blocks(k)` scale bytes: none for a plain operand  |
    | `b`      | `(*b_batch, n, ...)` | `k` elements; if `sparse`, the `k / 2` kept ones     |
    | `b_side` | `(*b_batch, n, ...)` | scale bytes; if `sparse`, `k / 8` bytes of index     |
    | `out`    | `(*batch, m, n)`     | `n` elements of type `out`                           |

    The two batch shapes have one rank and broadcast. No dimension is zero, and `k` is a multiple
    of `K_MULTIPLE`. Plain integers meet only each other and give `I32`; all else gives `F32`,
    `BF16` or `F16`. Both operands of a sparse problem are plain.
    """

    a: Format
    b: Format
    out: Element
    m: int
    n: int
    k: int
    a_batch: tuple[int, ...] = ()
    b_batch: tuple[int, ...] = ()
    sparse: bool = False

    @property
    def batch(self) -> tuple[int, ...]:
        return np.broadcast_shapes(self.a_batch, self.b_batch)

    @property
    def out_shape(self) -> tuple[int, ...]:
        return (*self.batch, self.m, self.n)

    @property
    def row_bytes(self) -> tuple[int, int, int, int, int]:
        """The bytes in one row of each buffer."""
        return (
            self.a.row_bytes(self.k),
            self.a.blocks(self.k),
            self.b.row_bytes(self.k // 2 if self.sparse else self.k),
            self.k // 8 if self.sparse else self.b.blocks(self.k),
            self.n * self.out.bits // 8,
        )

    @property
    def buffer_bytes(self) -> tuple[int, ...]:
        a_rows, b_rows = math.prod(self.a_batch) * self.m, math.prod(self.b_batch) * self.n
        rows = (a_rows, a_rows, b_rows, b_rows, math.prod(self.batch) * self.m)
        return tuple(count * size for count, size in zip(rows, self.row_bytes, strict=True))
