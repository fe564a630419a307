"""One token's attention over a cache of `[batch, position, head, size]`, packed or plain."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from contenders import MOST_COPIES, Calls, normal, operand, size_of, values
from limits import MEMORY_BYTES

import jax_mxmma as mx

HEADS, SIZE = 8, 128


def attend(layout: str, query: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
    """Axes are heads of the cache (h), the queries that share each (g), positions (s) and size."""
    shares = jax.nn.softmax(jnp.einsum(f"bhgd,{layout}->bhgs", query, keys) * SIZE**-0.5)
    return jnp.einsum(f"bhgs,{layout}->bhgd", shares, values)


class Attention:
    """`groups` queries for each head of a cache in `format`, checked against float64."""

    def __init__(self, format: str, positions: int, groups: int, is_swapped: bool = False) -> None:
        shape = 1, positions, HEADS, SIZE
        cache = [operand(format, normal(i, positions * HEADS, SIZE).reshape(shape)) for i in (1, 2)]
        self.query = (normal(0, HEADS * groups, SIZE) / 16).reshape(1, HEADS, groups, SIZE)
        expected = _exact(np.float64(self.query), *(np.float64(values(x)) for x in cache))
        self.cache: Any = [x.transpose(0, 2, 1, 3) for x in cache] if is_swapped else cache
        function = jax.jit(mx.quantized(partial(attend, "bhsd" if is_swapped else "bshd")))
        self.program = function.lower(self.query, *self.cache).compile()
        self.temporary_bytes = self.program.memory_analysis().temp_size_in_bytes
        tolerance = 1e-4 * np.abs(expected).max()
        np.testing.assert_allclose(self.program(self.query, *self.cache), expected, 0, tolerance)

    def calls(self) -> Calls:
        count = min(MOST_COPIES, -(-MEMORY_BYTES // size_of(self.cache)))
        copies = [jax.tree.map(jnp.copy, self.cache) for _ in range(count)]
        return [lambda x=x: self.program(self.query, *x).block_until_ready() for x in copies]


def _exact(query: np.ndarray, keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    shares = np.exp(query @ keys.transpose(0, 2, 3, 1) * SIZE**-0.5)
    return shares / shares.sum(-1, keepdims=True) @ values.swapaxes(1, 2)
