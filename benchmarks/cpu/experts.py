"""One layer's first expert product in gpt-oss-20b, and the ways to do it."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import ggml
import jax
import jax.numpy as jnp
import numpy as np
from contenders import Calls, ggml_library, normal

import jax_mxmma as mx

EXPERTS, N, K, CHOSEN = 32, 5760, 2880, 4
# Calls take turns among this many routings, so that few tokens do not keep their experts in cache.
ROUTINGS = 8


def stack(experts: int = EXPERTS) -> mx.MXArray:
    """Each matrix is the first with its rows rolled."""
    first = mx.quantize(normal(1, N, K), "mxfp4")
    rows = (np.arange(N) + np.arange(experts)[:, None]) % N
    return jax.tree.map(lambda x: x[rows], first)


def routing(rng: np.random.Generator, tokens: int, is_even: bool, turn: int) -> np.ndarray:
    """Unevenly, the nth expert is 1/n as likely to be chosen as the first."""
    if is_even:
        ids = (np.arange(tokens * CHOSEN) + turn * CHOSEN) % EXPERTS
        return np.int32(ids).reshape(tokens, CHOSEN)
    scores = rng.gumbel(size=(tokens, EXPERTS)) - np.log(np.arange(1, EXPERTS + 1))
    return np.int32(np.argsort(-scores)[:, :CHOSEN] + turn * CHOSEN) % EXPERTS


class ExpertRace:
    """Tokens come unsorted. The calls that need them sorted get that for nothing."""

    def __init__(self, w: mx.MXArray, tokens: int, is_even: bool, a_format: str | None) -> None:
        rng = np.random.default_rng(0)
        self.w, self.x, self.a_format = w, normal(0, tokens, K), a_format
        turns = range(ROUTINGS if tokens < EXPERTS else 1)
        self.routings = [routing(rng, tokens, is_even, turn) for turn in turns]

    def bytes_read(self) -> float:
        used = np.mean([len(np.unique(ids)) for ids in self.routings])
        return used * self.w.nbytes / EXPERTS

    def gathered(self) -> Calls:
        def product(x: jax.Array, w: mx.MXArray, ids: jax.Array) -> jax.Array:
            return mx.gather_matmul(x[:, None, None], None, w, None, ids, a_format=self.a_format)

        calls = _jitted(product, [(self.x, self.w, jnp.asarray(ids)) for ids in self.routings])
        self._check(calls[0]())
        return calls

    def grouped(self) -> Calls:
        def product(rows: jax.Array, w: mx.MXArray, sizes: jax.Array) -> jax.Array:
            return mx.grouped_matmul(rows, None, w, None, sizes, a_format=self.a_format)

        return self._sorted(product, self.x, self.w)

    def dense(self) -> Calls:
        """For one token, its experts as one matrix. Otherwise, one expert for all the rows."""

        def product(x: jax.Array, w: mx.MXArray) -> jax.Array:
            return mx.scaled_matmul(x, None, w, None, a_format=self.a_format)

        def joined(ids: np.ndarray) -> mx.MXArray:
            return jax.tree.map(lambda x: x[ids].reshape(-1, x.shape[-1]), self.w)

        if len(self.x) == 1:
            return _jitted(product, [(self.x, joined(ids)) for ids in self.routings])
        return _jitted(product, [(self.x.repeat(CHOSEN, 0), self.w[0])])

    def ragged_dot(self, wide: jax.Array) -> Calls:
        product = functools.partial(jax.lax.ragged_dot, preferred_element_type=jnp.float32)
        return self._sorted(product, self.x.astype(jnp.bfloat16), wide)

    def ggml(self) -> Iterator[tuple[str, Calls]]:
        arrays = [np.asarray(x) for x in (self.x, self.w.data, self.w.scale)]
        for layout in ggml_library().layouts if ggml.is_installed() else ():
            product = ggml.Product(ggml_library(), layout, *arrays, self.routings[0])
            product()
            self._check(product.result())
            yield f"ggml:{layout}", [functools.partial(product.route, ids) for ids in self.routings]

    def _sorted(self, product: Callable[..., jax.Array], x: jax.Array, w: Any) -> Calls:
        orders = [np.argsort(ids, None) for ids in self.routings]
        sizes = [jnp.bincount(ids.ravel(), length=EXPERTS) for ids in self.routings]
        pairs = zip(orders, sizes, strict=True)
        calls = _jitted(product, [(x[order // CHOSEN], w, size) for order, size in pairs])
        self._check(np.asarray(calls[0]())[np.argsort(orders[0])])
        return calls

    def _check(self, out: Any) -> None:
        """The last token's results, allowing for its rounding to 8 bits."""
        x, w = np.float64(self.x[-1]), np.float64(mx.dequantize(self.w[self.routings[0][-1]]))
        error = np.abs(np.asarray(out).reshape(-1, CHOSEN, N)[-1] - w @ x)
        np.testing.assert_array_less(error, 1e-2 * np.abs(w) @ np.abs(x))


def _jitted(product: Callable[..., jax.Array], arguments: list[tuple[Any, ...]]) -> Calls:
    run = jax.jit(product)
    return [lambda each=each: run(*each).block_until_ready() for each in arguments]
