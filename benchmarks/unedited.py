"""Times a transformer under `quantized`, in turns with the same one written with our calls.

Attention has no cache, and so a token's time is nearly all in its products.
"""

import argparse
import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from cpu import limits
from jax import lax

import jax_mxmma as mx

WIDTH, HEADS, HIDDEN, VOCABULARY, EXPERTS = 1024, 16, 4096, 4096, 4
HEAD = (HEADS, WIDTH // HEADS)
# The axes of each weight's inputs, and of its outputs.
ATTENTION = dict.fromkeys("qkv", ((WIDTH,), HEAD)) | {"out": (HEAD, (WIDTH,))}
MLP = {"up": ((WIDTH,), (HIDDEN,)), "down": ((HIDDEN,), (WIDTH,))}
# Tokens and layers. One token's weights must not fit in the cache.
JOBS = {"token": (1, 8), "prompt": (256, 2), "training": (256, 2)}
# Stacked kernels, as in Flax; `x @ w.T`; `w @ x` under `vmap`, as in Equinox; `ragged_dot`.
STYLES = ("scanned", "listed", "mapped", "experts")


class Products(NamedTuple):
    """How a model multiplies. `rows` takes `[N, K]`, and the others have their inputs first."""

    kernel: Callable[..., jax.Array]
    rows: Callable[..., jax.Array]
    ragged: Callable[..., jax.Array]
    look_up: Callable[..., jax.Array] = lambda table, tokens: table[tokens]
    each_token: Callable[..., Any] = lambda layer: layer


PLAIN = Products(
    lambda x, w: jnp.tensordot(x, w, x.ndim - 1),
    lambda x, w: x.reshape(len(x), -1) @ w.T,
    lax.ragged_dot,
)
MAPPED = PLAIN._replace(rows=lambda x, w: w @ x.ravel(), each_token=jax.vmap)


def served_by_hand(a_format: str | None) -> Products:
    def rows(x: jax.Array, w: mx.MXArray) -> jax.Array:
        return mx.scaled_matmul(x.reshape(len(x), -1), None, w, None, a_format=a_format)

    def kernel(x: jax.Array, w: tuple[mx.MXArray, jax.Array]) -> jax.Array:
        return mx.gather_matmul(x.reshape(len(x), -1), None, w[0], None, w[1], a_format=a_format)

    def ragged(x: jax.Array, w: mx.MXArray, sizes: jax.Array) -> jax.Array:
        return mx.grouped_matmul(x, None, w.mT, None, sizes, a_format=a_format)

    return Products(kernel, rows, ragged, lambda table, tokens: mx.dequantize(table[tokens]))


def trained_by_hand(recipe: str, key: jax.Array) -> Products:
    keys = iter(jax.random.split(key, len(ATTENTION | MLP) + 1))

    def dot(x: jax.Array, w: jax.Array, axes: range) -> jax.Array:
        numbers = (range(1, x.ndim), axes), ((), ())
        return mx.dot_general(x, w, numbers, recipe=recipe, key=next(keys))

    return Products(
        lambda x, w: dot(x, w, range(x.ndim - 1)),
        lambda x, w: dot(x.reshape(len(x), -1), w, range(1, 2)),
        lambda x, w, sizes: mx.ragged_dot(x, w, sizes, recipe=recipe, key=next(keys)),
    )


def block(style: str, products: Products, x: jax.Array, w: dict[str, Any]) -> jax.Array:
    def dot(name: str, x: jax.Array) -> jax.Array:
        return (products.kernel if style == "scanned" else products.rows)(x, w[name])

    def project(name: str, x: jax.Array) -> jax.Array:
        return products.each_token(functools.partial(dot, name))(x)

    h = jax.nn.standardize(x)
    q, k, v = (project(name, h).reshape(len(x), *HEAD) for name in "qkv")
    x += project("out", jax.nn.dot_product_attention(q, k, v, is_causal=True))
    h = jax.nn.standardize(x)
    if style != "experts":
        return x + products.each_token(lambda h: dot("down", jax.nn.relu(dot("up", h))))(h)
    sizes = jnp.bincount(jnp.arange(len(x)) % EXPERTS, length=EXPERTS)
    return x + products.ragged(jax.nn.relu(products.ragged(h, w["up"], sizes)), w["down"], sizes)


@dataclasses.dataclass(frozen=True)
class Model:
    """`products` takes the number of a layer. With `by_index`, a scan leaves its stacks whole."""

    style: str
    layers: int
    products: Callable[[Any], Products]
    by_index: bool = False

    def __call__(self, weights: dict[str, Any], tokens: jax.Array) -> jax.Array:
        def turn(x: jax.Array, own: Any) -> tuple[jax.Array, None]:
            i, w = own
            if self.by_index:
                w = {name: (stack, i) for name, stack in weights["layers"].items()}
            return block(self.style, self.products(i), x, w), None

        ends = self.products(self.layers)
        x = ends.look_up(weights["table"], tokens)
        if self.style == "scanned":
            stacks = None if self.by_index else weights["layers"]
            x, _ = lax.scan(turn, x, (jnp.arange(self.layers), stacks))
        else:
            for i, w in enumerate(weights["layers"]):
                x = block(self.style, self.products(i), x, w)
        return ends.each_token(lambda x: ends.rows(x, weights["table"]))(jax.nn.standardize(x))

    def loss(self, weights: dict[str, Any], tokens: jax.Array) -> jax.Array:
        return -jnp.take_along_axis(
            jax.nn.log_softmax(self(weights, tokens)), tokens[:, None]
        ).mean()


@functools.cache
def matrix(shape: tuple[int, ...], k: int) -> jax.Array:
    return jnp.asarray(np.random.default_rng(0).standard_normal(shape, np.float32) / k**0.5)


def weights_of(style: str, layers: int, format: str | None, as_rows: bool = False) -> Any:
    """Every layer has the same values, in memory of its own."""

    def weight(inputs: Any, outputs: Any, is_kernel: bool, experts: tuple[int, ...] = ()) -> Any:
        k, n = (int(np.prod(axes)) for axes in (inputs, outputs))
        w = matrix((*experts, n, k), k)
        if format is None:
            return w.mT.reshape(*experts, *inputs, *outputs) if is_kernel else w
        q = mx.quantize(w, format)
        if not is_kernel:
            return q
        leaves = [x.reshape(*experts, *outputs, -1) for x in jax.tree.leaves(q)]
        axis = tuple(range(len(experts), len(experts + inputs)))
        return mx.MXArray(*leaves, format=format, shape=experts + inputs + outputs, axis=axis)

    is_kernel = style == "scanned" and not as_rows
    layer = {name: weight(*axes, is_kernel) for name, axes in (ATTENTION | MLP).items()}
    if style == "experts":
        layer |= {name: weight(*axes, True, (EXPERTS,)) for name, axes in MLP.items()}
    if style == "scanned":
        stack = jax.tree.map(lambda x: jnp.stack([x] * layers), layer)
    else:
        stack = [jax.tree.map(jnp.copy, layer) for _ in range(layers)]
    return {"table": weight((WIDTH,), (VOCABULARY,), False), "layers": stack}


def contenders(job: str, style: str, options: argparse.Namespace) -> list[tuple[Any, ...]]:
    """A function and its arguments: by hand, and then unedited."""
    count, layers = JOBS[job]
    tokens = jnp.arange(count) * 7 % VOCABULARY
    unedited = Model(style, layers, lambda _: MAPPED if style == "mapped" else PLAIN)
    if job != "training":
        by_hand = Model(style, layers, lambda _: served_by_hand(options.a_format), by_index=True)
        served = mx.quantized(unedited, a_format=options.a_format)
        return [
            (by_hand, weights_of(style, layers, options.format, as_rows=True), tokens),
            (served, weights_of(style, layers, options.format), tokens),
        ]

    def loss_by_hand(weights: Any, key: jax.Array) -> jax.Array:
        def products(i: Any) -> Products:
            return trained_by_hand(options.recipe, jax.random.fold_in(key, i))

        return Model(style, layers, products).loss(weights, tokens)

    def loss(weights: Any, key: jax.Array) -> jax.Array:
        return mx.quantized(unedited.loss, options.recipe, key=key)(weights, tokens)

    arguments = weights_of(style, layers, None), jax.random.key(0)
    return [(jax.value_and_grad(each), *arguments) for each in (loss_by_hand, loss)]


def race(entries: list[tuple[Any, ...]], seconds: float) -> tuple[Any, list[float]]:
    """The times of each round, and those that tracing and compiling took."""
    calls, compiling = [], []
    for function, *arguments in entries:
        jax.clear_caches()
        start = time.perf_counter()
        calls.append(functools.partial(jax.jit(function).lower(*arguments).compile(), *arguments))
        compiling.append(time.perf_counter() - start)
    first, second = (jax.tree.leaves(call())[0] for call in calls)
    np.testing.assert_allclose(first, second, atol=1e-3 * abs(first).max())
    rounds: list[Any] = []
    while np.sum(rounds) < seconds:
        rounds.append(np.zeros(2))
        for i in (0, 1) if len(rounds) % 2 else (1, 0):
            start = time.perf_counter()
            jax.block_until_ready(calls[i]())
            rounds[-1][i] = time.perf_counter() - start
    return np.array(rounds), compiling


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--format", default="mxfp4")
    parser.add_argument("--a-format")
    parser.add_argument("--recipe", default="mxfp4")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--styles", nargs="+", choices=STYLES, default=STYLES)
    parser.add_argument("--seconds", type=float, default=5, help="for each row")
    options = parser.parse_args()
    print(f"JAX {jax.__version__}; {limits.describe()}", end="; ")
    print(f"{limits.bandwidth(limits.THREADS) / 1e9:.0f} GB/s from memory\n")
    print("| job | model | by hand, ms | its rate | `quantized` over it | quartiles | compiling |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for job in options.jobs:
        count, layers = JOBS[job]
        used = layers * (4 * WIDTH + 2 * HIDDEN) * WIDTH + VOCABULARY * WIDTH
        if job == "token":
            work, unit = used * mx.quantize(jnp.ones((8, WIDTH)), options.format).nbytes, "GB/s"
            work /= 8 * WIDTH
        else:
            work, unit = used * count * (6 if job == "training" else 2), "Gop/s"
        for style in options.styles:
            times, compiling = race(contenders(job, style, options), options.seconds)
            by_hand = np.median(times[:, 0])
            low, ratio, high = np.quantile(times[:, 1] / times[:, 0], [0.25, 0.5, 0.75])
            print(
                f"| {job} | {style} | {by_hand * 1e3:.1f} | {work / by_hand / 1e9:.0f} {unit} "
                f"| {ratio:.3f} | {low:.2f} to {high:.2f} | {compiling[1] / compiling[0]:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
