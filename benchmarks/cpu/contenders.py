"""The products that are timed, each checked against float64 before it runs."""

import dataclasses
import functools
import importlib.util
import os
import time
import timeit
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import ggml
import jax
import jax.numpy as jnp
import numpy as np
from limits import MEMORY_BYTES, THREADS

import jax_mxmma as mx

# Each contender cycles through MEMORY_BYTES of copies of its weights, so that none stays in cache.
MOST_COPIES = 64
CALLS_PER_TURN = 7
CHECKED_ROWS = 48
# Long enough for the last contender's threads to stop spinning.
PAUSE = 0.03
# Cores are slow after a pause, which would count against short calls only.
WARM_UP = 0.03

Calls = list[Callable[[], Any]]


@dataclasses.dataclass(frozen=True)
class Work:
    """`a` may be a format, a dtype, or "float32>FORMAT", which is quantised inside the call."""

    a: str
    b: str
    m: int
    n: int
    k: int
    instruction_set: str = ""

    @property
    def operations(self) -> int:
        return 2 * self.m * self.n * self.k

    def __str__(self) -> str:
        forced = f", {self.instruction_set} forced" if self.instruction_set else ""
        return f"{self.a} x {self.b}, {self.m} x {self.n} x {self.k}{forced}"


@functools.lru_cache(4)
def normal(seed: int, *shape: int) -> jax.Array:
    """Every block of 32 has its own magnitude."""
    rng = np.random.default_rng(seed)
    magnitudes = np.exp2(rng.integers(-3, 4, (shape[0], shape[1] // 32), np.int8), dtype=np.float32)
    return jnp.asarray(rng.standard_normal(shape, np.float32) * magnitudes.repeat(32, 1))


def operand(name: str, x: jax.Array) -> Any:
    if name == "sparse":
        return mx.sparsify(x.astype(jnp.bfloat16))
    if name.endswith("_offset"):
        q = mx.quantize(x, name.removesuffix("_offset"))
        offset = -q.scale * q.zero_point.astype(q.scale.dtype)
        return mx.MXArray(q.data, q.scale, offset=offset, format=q.format, shape=q.shape)
    return x.astype(name.partition(">")[0]) if "float" in name else mx.quantize(x, name)


def values(x: Any) -> jax.Array:
    if isinstance(x, tuple):
        return mx.densify(*x).astype(jnp.float32)
    return mx.dequantize(x) if isinstance(x, mx.MXArray) else x.astype(jnp.float32)


def size_of(tree: Any) -> int:
    return sum(x.on_device_size_in_bytes() for x in jax.tree.leaves(tree))


class Race:
    """One piece of work, and the ways to do it. A name before a colon groups variants."""

    def __init__(self, work: Work) -> None:
        self.work = work
        self.a = operand(work.a, normal(0, work.m, work.k))
        self.b = operand(work.b, normal(1, work.n, work.k))
        self.a_format = work.a.partition(">")[2] or None
        self.a_values = values(mx.quantize(self.a, self.a_format) if self.a_format else self.a)
        self.b_values = values(self.b)

    def ours(self) -> Iterator[tuple[str, Calls]]:
        def product(a: Any, b: Any) -> jax.Array:
            if self.work.b == "sparse":
                return mx.sparse_matmul(a, *b)
            return mx.scaled_matmul(a, None, b, None, a_format=self.a_format)

        with mock.patch.dict(os.environ, JAX_MXMMA_CPU_ISA=self.work.instruction_set):
            calls = self._jitted(product, self.a, self.b, 1e-5)
        yield "ours", calls

    def dense(self, dtypes: Any = (jnp.float32, jnp.bfloat16)) -> Iterator[tuple[str, Calls]]:
        for dtype in dtypes:
            a, b = self.a_values.astype(dtype), self.b_values.astype(dtype)
            for layout, weights, axis in (("NK", b, 1), ("KN", b.T, 0)):
                product = functools.partial(
                    jax.lax.dot_general,
                    dimension_numbers=(((1,), (axis,)), ((), ())),
                    preferred_element_type=jnp.float32,
                )
                yield f"{a.dtype}:{layout}", self._jitted(product, a, weights, 1e-2)

    def scaled_dot(self) -> Iterator[tuple[str, Calls]]:
        def product(a: Any, b: Any) -> jax.Array:
            return jax.lax.scaled_dot(
                a[0], b[0], lhs_scale=a[1], rhs_scale=b[1], preferred_element_type=jnp.float32
            )

        if {self.work.a, self.work.b} <= {"mxfp4", "mxfp8", "bfloat16"}:
            a, b = _unpacked(self.a), jax.tree.map(jnp.transpose, _unpacked(self.b))
            yield "scaled_dot", self._jitted(product, a, b, 1e-2)

    def ggml(self) -> Iterator[tuple[str, Calls]]:
        if self.work.b != "mxfp4" or not ggml.is_installed():
            return
        arrays = [np.asarray(x) for x in (self.a_values, self.b.data, self.b.scale)]
        for layout in ggml_library().layouts:
            calls = [ggml.Product(ggml_library(), layout, *arrays) for _ in self._copies(self.b)]
            calls[0]()
            self._check(calls[0].result(), 1e-2)
            yield f"ggml:{layout}", calls

    def torch(self) -> Iterator[tuple[str, Calls]]:
        """Its plain bfloat16 product, which uses AMX where there is any."""
        if not importlib.util.find_spec("torch"):
            return
        import torch

        torch.set_num_threads(THREADS)
        a, b = (torch.tensor(np.asarray(x)).bfloat16() for x in (self.a_values, self.b_values))
        self._check((a @ b.T).float(), 1e-2)
        for layout, weights in (("NK", b.T), ("KN", b.T.contiguous())):
            copies = [weights.clone() for _ in self._copies(self.b_values.astype(jnp.bfloat16))]
            yield f"torch:{layout}", [functools.partial(torch.mm, a, b) for b in copies]

    def _jitted(self, product: Callable[..., Any], a: Any, b: Any, tolerance: float) -> Calls:
        run = jax.jit(product)
        self._check(run(a, b), tolerance)
        copies = [jax.tree.map(jnp.copy, b) for _ in self._copies(b)]
        return [lambda b=b: run(a, b).block_until_ready() for b in copies]

    def _copies(self, weights: Any) -> range:
        if self.work.m > 256:  # Arithmetic hides where the weights come from.
            return range(1)
        return range(min(MOST_COPIES, -(-MEMORY_BYTES // size_of(weights))))

    def _check(self, out: Any, tolerance: float) -> None:
        """Every column, in rows from all over the result."""
        rows = np.unique(np.linspace(0, self.work.m - 1, CHECKED_ROWS).astype(int))
        exact, magnitude = self._reference(tuple(rows))
        np.testing.assert_array_less(np.abs(np.asarray(out)[rows] - exact), tolerance * magnitude)

    @functools.lru_cache(1)  # noqa: B019
    def _reference(self, rows: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        a, b = np.asarray(self.a_values)[list(rows)], np.asarray(self.b_values)
        return np.float64(a) @ np.float64(b).T, np.abs(a) @ np.abs(b).T


class GradientRace(Race):
    """The gradient of a layer's input, which contracts the weights across their blocks."""

    def __init__(self, work: Work) -> None:
        self.work = work
        self.a = self.a_values = operand(work.a, normal(0, work.m, work.n))
        self.b = operand(work.b, normal(1, work.n, work.k))
        self.b_values = values(self.b).T

    def ours(self) -> Iterator[tuple[str, Calls]]:
        def gradient(g: jax.Array, w: mx.MXArray) -> jax.Array:
            x = jnp.zeros((self.work.m, self.work.k), g.dtype)
            return jax.vjp(lambda x: mx.scaled_matmul(x, None, w, None), x)[1](g)[0]

        yield "ours", self._jitted(gradient, self.a, self.b, 1e-5)


def best_seconds(contenders: dict[str, Calls], rounds: int) -> dict[str, float]:
    """The quickest turn of each contender's quickest variant."""
    best = dict.fromkeys(contenders, np.inf)

    def best_of_group(name: str) -> float:
        group = name.partition(":")[0]
        return min(seconds for other, seconds in best.items() if other.partition(":")[0] == group)

    for done in range(rounds):
        for name, calls in contenders.items():
            if done < 3 or best[name] < 3 * best_of_group(name):  # Else it only wastes time.
                best[name] = min(best[name], time_turn(calls))
    return {name.partition(":")[0]: best_of_group(name) for name in contenders}


def time_turn(calls: Calls) -> float:
    """The median of the next few calls: the quickest may be of a copy that stayed in cache."""

    def time_next() -> float:
        calls.append(calls.pop(0))
        return timeit.timeit(calls[0], number=1)

    time.sleep(PAUSE)
    warm = time.perf_counter() + WARM_UP
    while time.perf_counter() < warm:
        time_next()
    return np.median([time_next() for _ in range(min(len(calls), CALLS_PER_TURN))])


@functools.cache
def ggml_library() -> ggml.Ggml:
    return ggml.Ggml(THREADS)


def _unpacked(x: Any) -> tuple[jax.Array, jax.Array | None]:
    if not isinstance(x, mx.MXArray):
        return x, None
    if x.format == "mxfp4":
        return jax.lax.bitcast_convert_type(x.data, jnp.float4_e2m1fn).reshape(x.shape), x.scale
    return x.data, x.scale
