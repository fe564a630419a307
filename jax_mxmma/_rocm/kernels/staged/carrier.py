"""Takes tiles from global memory to LDS by way of registers."""

import functools
import itertools
from collections.abc import Iterator

from jax_mxmma._rocm.ir import tile
from jax_mxmma._rocm.ir.emit import Int, Value
from jax_mxmma._rocm.kernels.staged.loaders import ThreadLoader
from jax_mxmma._rocm.kernels.staged.span import Span

Held = list[list[Value]]  # A thread's part of one tile: the pieces of each of its loads.


class Carrier:
    def __init__(self, loaders: list[ThreadLoader], span: Span) -> None:
        self._loaders, self.span = loaders, span
        self.loads = [(loader, load) for loader in loaders for load in range(loader.channel.loads)]

    def begin(self) -> list[functools.partial[None]]:
        """Starts the loads that the first turn needs. Gives the calls that write them to LDS."""
        span, stores = self.span, []
        for loader in self._loaders:
            sources = span.head_start(loader) + [span.at(0)] * (not span.is_ragged)
            for source, load in itertools.product(sources, range(loader.channel.loads)):
                pieces = loader.load(load, source)
                stores.append(functools.partial(loader.store, load, pieces, source.order, 0))
            if span.is_ragged:
                parts = loader.load_ragged(span.end - 1)
                stores.append(functools.partial(loader.store_ragged, parts))
        return stores

    def load(self, turn: Int) -> Held:
        return [self.load_one(index, turn) for index in range(len(self.loads))]

    def store(self, held: Held, turn: Int, stage: int) -> None:
        for index, pieces in enumerate(held):
            self.store_one(index, pieces, turn, stage)

    def load_one(self, index: int, turn: Int) -> list[Value]:
        loader, load = self.loads[index]
        pieces = loader.load(load, self.span.at(turn))
        # If LLVM reordered the loads before the loop, the loop would wait for more of them.
        if self.span.plan.lookahead > 1:
            tile.keep_order()
        return pieces

    def store_one(self, index: int, pieces: list[Value], turn: Int, stage: int) -> None:
        loader, load = self.loads[index]
        loader.store(load, pieces, self.span.order(turn), stage)

    def take(self, values: Iterator[Value]) -> Held:
        """The next tile in the state of a loop."""
        return [[*itertools.islice(values, loader.pieces)] for loader, _ in self.loads]
