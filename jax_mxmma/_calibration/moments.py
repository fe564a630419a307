"""The second moments of the inputs that one matrix meets, and of its outputs' gradients."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np

# Inputs wait until there are enough to repay reading and writing the sums.
_MOST_WAITING = 1024
_PANEL = 512
_LEAST_NORM = float(np.finfo(np.float32).tiny)
# The largest pairs of each batch count only as much as this quantile, so that none hides the rest.
_CLIPPED_FROM = 0.99
# Keeps the sums within float32, however batches differ.
_WIDEST_RATIO = 2.0**24


def norms_of(x: np.ndarray) -> np.ndarray:
    """Those of the rows, in float64, or 0 where float32 has no room for the reciprocal."""
    norms = np.sqrt(np.einsum("tk,tk->t", x, x, dtype=np.float64))
    if not np.isfinite(norms).all():
        raise FloatingPointError
    return np.where(norms > _LEAST_NORM, norms, 0)


class StoredRows:
    """A float32 matrix at the end of a binary `file`. It starts as zeros, which take no room."""

    def __init__(self, file: Any, rows: int, length: int) -> None:
        self.rows, self._file, self._length = rows, file, length
        self._start = file.seek(0, os.SEEK_END)
        file.truncate(self._start + 4 * rows * length)

    def read(self, rows: int) -> np.ndarray:
        x = np.empty((rows, self._length), np.float32)
        self._file.seek(self._start)
        self._file.readinto(x)
        return x

    def write(self, x: np.ndarray, first: int = 0) -> None:
        self._file.seek(self._start + 4 * first * self._length)
        self._file.write(np.ascontiguousarray(x))


class InputMoments:
    """Sums of squares; and, given a `file` to keep them in, sums of all products.

    Those grow with the square of `length`, and for a whole model outweigh it. Only their lower
    triangle is kept, as panels of rows.

    Attributes:
      count: how many vectors it met.
      distinct: how many of those are in the sums.
      peak: the largest magnitude in any of them.
    """

    def __init__(self, length: int, file: Any) -> None:
        self.count, self.distinct, self._squares = 0, 0.0, np.zeros(length)
        self.has_products, self._waiting, self.peak = file is not None, 0, 0.0
        if self.has_products:
            spans = [(first, min(first + _PANEL, length)) for first in range(0, length, _PANEL)]
            self._sums = {(i, j): StoredRows(file, j - i, j) for i, j in spans}
            self._inputs = StoredRows(file, min(length // 2, _MOST_WAITING), length)

    def add(self, x: np.ndarray) -> None:
        """Takes float32 rows, and gives each the same norm, so that no huge one hides the rest.

        Rows of zeros do not count, and a row that is repeated, as padding is, is added once.
        """
        norms, self.peak = norms_of(x), float(np.abs(x).max(initial=self.peak))
        rows = np.ascontiguousarray(x).view(np.dtype((np.void, x.shape[1] * x.itemsize)))
        kept = np.unique(rows.ravel(), return_index=True)[1]
        kept = kept[norms[kept] > 0]
        self.count += int(np.count_nonzero(norms))
        self.distinct += len(kept)
        self.accumulate(x[kept] * (1 / norms[kept, None]).astype(np.float32))

    def accumulate(self, x: np.ndarray) -> None:
        """Adds the float32 rows to the sums as they are."""
        self._squares += np.einsum("tk,tk->k", x, x)
        if not (self.has_products and len(x)):
            return
        if self._waiting + len(x) <= self._inputs.rows:
            self._inputs.write(x, self._waiting)
            self._waiting += len(x)
        else:
            for span, sums in self._panels(np.concatenate([self._inputs.read(self._waiting), x])):
                self._sums[span].write(sums)
            self._waiting = 0

    def mean_squares(self) -> np.ndarray:
        """Like `mean_products`, in units that make their mean 1."""
        return (self._squares / self._squares.mean()).astype(np.float32)

    def mean_products(self) -> np.ndarray:
        products = np.empty((len(self._squares),) * 2, np.float32)
        for (first, last), sums in self._panels(self._inputs.read(self._waiting)):
            sums /= np.float32(self._squares.mean())
            products[first:last, :last], products[:first, first:last] = sums, sums[:, :first].T
        return products

    def _panels(self, x: np.ndarray) -> Iterator[tuple[tuple[int, int], np.ndarray]]:
        """The stored sums, with those of `x`."""
        for (first, last), stored in self._sums.items():
            own, sums = x[:, first:last], stored.read(stored.rows)
            sums[:, :first] += own.T @ x[:, :first]
            sums[:, first:] += own.T @ own  # NumPy halves the work of this one.
            yield (first, last), sums


class GuidedMoments(InputMoments):
    """Inputs that count by how much the model's result feels them, and the outputs' gradients.

    An error `E` in the matrix costs the sum of `(g E x)^2` over inputs `x` with gradients `g`. That
    is close to a multiple of `trace(G E H E.T)`, where `H` is these sums and `G` the `gradients`.
    In both, a pair's weight is the `power` of `|x| |g|`.

    Attributes:
      distinct: how many pairs of equal weight would tell as much.
      gradients: None if their `rows` are not given.
    """

    def __init__(self, length: int, file: Any, rows: int | None, power: int) -> None:
        super().__init__(length, file)
        self.gradients = None if rows is None else InputMoments(rows, file)
        self._power, self._unit, self._weights = power, 0.0, np.zeros(2)

    def add_pairs(self, x: np.ndarray, g: np.ndarray) -> None:
        """Without `gradients`, only the norms of the rows of `g` matter."""
        norms = np.stack([norms_of(x), norms_of(g)])
        if not len(kept := np.flatnonzero(norms.all(0))):
            return
        sizes, self.peak = norms[:, kept].prod(0), float(np.abs(x[kept]).max(initial=self.peak))
        sizes = np.minimum(sizes, np.quantile(sizes, _CLIPPED_FROM))
        self._unit = self._unit or sizes.max()
        weights = np.clip(sizes / self._unit, 1 / _WIDEST_RATIO, _WIDEST_RATIO) ** self._power
        self._weights += weights.sum(), weights @ weights
        self.count += len(kept)
        self.distinct = self._weights[0] ** 2 / self._weights[1]
        for moments, rows, own in zip((self, self.gradients), (x, g), norms, strict=True):
            if moments is not None:
                units = rows[kept] * (1 / own[kept, None]).astype(np.float32)
                moments.accumulate(units * np.sqrt(weights[:, None], dtype=np.float32))
