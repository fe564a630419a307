"""Times every public call, eager and under `jit`, in turns with its like in plain JAX.

    python benchmarks/calls.py [--shapes 3,160,192] [--format nvfp4] [--only sparse]

The plain side has float32 arrays. Where it has no such call, it makes one pass over the same
values, and its files are safetensors' own. Needs the `checkpoints` extra.
"""

import argparse
import functools
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.flax
from jax import lax

import jax_mxmma as mx

EXPERTS, LAYERS, HEADS, HEAD = 4, 4, 4, 64
ROWS_BY_ROWS = (((1,), (1,)), ((), ()))
PROJECTIONS = [f"model.layers.{i}.mlp.down_proj.weight" for i in range(LAYERS)]


class Case(NamedTuple):
    """Our call and the plain one, each a function and then its arguments."""

    name: str
    ours: tuple[Any, ...]
    plain: tuple[Any, ...]
    can_be_jitted: bool = True


def normal(*shape: int) -> jax.Array:
    return jnp.asarray(np.random.default_rng(0).standard_normal(shape, np.float32))


def linear(x: jax.Array, w: Any) -> jax.Array:
    return x @ w.T


def narrowed(x: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), x)


def with_gradients(product: Callable[..., jax.Array], *argnums: int) -> Callable[..., Any]:
    return jax.value_and_grad(lambda *operands: (product(*operands) ** 2).sum(), argnums)


def arrays(m: int, n: int, k: int, format: str) -> Iterator[Case]:
    w, rows, ids = normal(n, k), normal(m, k), jnp.arange(m) * 7 % n
    q, quantize = mx.quantize(w, format), functools.partial(mx.quantize, format=format)

    def both(name: str, function: Callable[..., Any], *others: Any) -> Case:
        return Case(name, (function, q, *others), (function, w, *others))

    yield Case("quantize", (quantize, w), (narrowed, w))
    yield Case("quantize, axis=0", (functools.partial(quantize, axis=0), w), (narrowed, w))
    search = functools.partial(quantize, scale_rule="search")
    yield Case("quantize, search", (search, w), (narrowed, w))
    widened = (lambda x: x.astype(jnp.float32), narrowed(w))
    yield Case("dequantize", (mx.dequantize, q), widened)
    yield Case("dequantize, axis=0", (mx.dequantize, quantize(w, axis=0)), widened)
    to_half = functools.partial(mx.dequantize, dtype=jnp.bfloat16)
    yield Case("dequantize, to bfloat16", (to_half, q), (narrowed, w))
    layer = (lambda q, i: mx.dequantize(q[i]), quantize(jnp.stack([w, w])), jnp.int32(1))
    yield Case("dequantize, q[i]", layer, widened)
    yield Case("zeros", (lambda: mx.zeros((n, k), format),), (lambda: jnp.zeros((n, k)),))
    yield Case("concatenate", (mx.concatenate, [q, rows]), (jnp.concatenate, [w, rows]))
    yield both("q[ids]", lambda x, ids: x[ids], ids)
    yield both("q[2:5]", lambda x: x[2:5])
    yield both("q.at[5].set", lambda x, row: x.at[5].set(row), rows[0])
    yield both("q.at[ids].set", lambda x, ids, rows: x.at[ids].set(rows), ids, rows)
    yield both("q.reshape", lambda x: x.reshape(2, -1, k))
    yield both("q.T", lambda x: x.T)


def products(m: int, n: int, k: int, format: str) -> Iterator[Case]:
    x, y, w = normal(m, k), normal(m, n), normal(n, k)
    q, plain = mx.quantize(w, format), (linear, x, w)

    def scaled(x: jax.Array, q: mx.MXArray, **options: Any) -> jax.Array:
        return mx.scaled_matmul(x, None, q, None, **options)

    yield Case("scaled_matmul", (scaled, x, q), plain)
    yield Case("scaled_matmul, mxint8", (functools.partial(scaled, a_format="mxint8"), x, q), plain)
    yield Case("x @ q.T", (linear, x, q), plain)
    yield Case("y @ q", (lambda y, q: y @ q, y, q), (jnp.matmul, y, w))
    gradient = with_gradients(linear, 0)
    yield Case("x @ q.T, gradient", (gradient, x, q), (gradient, x, w))
    ours = functools.partial(mx.dot_general, dimension_numbers=ROWS_BY_ROWS)
    theirs = functools.partial(lax.dot_general, dimension_numbers=ROWS_BY_ROWS)
    yield Case("dot_general", (ours, x, w), (theirs, x, w))
    ours, theirs = with_gradients(ours, 0, 1), with_gradients(theirs, 0, 1)
    yield Case("dot_general, gradients", (ours, x, w), (theirs, x, w))


def experts(m: int, n: int, k: int, format: str) -> Iterator[Case]:
    x, w, chosen = normal(m, k), normal(EXPERTS, n // EXPERTS, k), jnp.arange(m) % EXPERTS
    q, sizes = mx.quantize(w, format), jnp.bincount(chosen, length=EXPERTS)
    plain = (lax.ragged_dot, x, w.mT, sizes)

    def grouped(x: jax.Array, q: mx.MXArray, sizes: jax.Array) -> jax.Array:
        return mx.grouped_matmul(x, None, q, None, sizes)

    def gathered(x: jax.Array, q: mx.MXArray, chosen: jax.Array) -> jax.Array:
        return mx.gather_matmul(x, None, q, None, chosen)

    yield Case("grouped_matmul", (grouped, x, q, sizes), plain)
    yield Case("gather_matmul", (gathered, x[:, None], q, chosen), plain)
    yield Case("ragged_dot", (mx.ragged_dot, *plain[1:]), plain)


def sparse(m: int, n: int, k: int, format: str) -> Iterator[Case]:
    x, w = normal(m, k), normal(n, k)
    kept = mx.sparsify(w)
    yield Case("sparsify", (mx.sparsify, w), (jnp.negative, w))
    yield Case("densify", (mx.densify, *kept), (jnp.negative, w))
    yield Case("sparse_matmul", (mx.sparse_matmul, x, *kept), (linear, x, w))
    halves = narrowed(x), narrowed(kept[0]), kept[1]
    yield Case("sparse_matmul, bfloat16", (mx.sparse_matmul, *halves), (linear, x, w))
    gradients = with_gradients(mx.sparse_matmul, 0, 1), with_gradients(linear, 0, 1)
    yield Case("sparse_matmul, gradients", (gradients[0], x, *kept), (gradients[1], x, w))


def one_layer(x: jax.Array, w: jax.Array) -> tuple[jax.Array, None]:
    return x + jnp.tanh(x @ w.T).mean(-1, keepdims=True), None


def listed(weights: list[jax.Array], x: jax.Array) -> jax.Array:
    return functools.reduce(lambda x, w: one_layer(x, w)[0], weights, x)


def scanned(weights: jax.Array, x: jax.Array) -> jax.Array:
    return lax.scan(one_layer, x, weights)[0]


def attend(cache: list[jax.Array], new: jax.Array, position: jax.Array) -> Any:
    cache = [lax.dynamic_update_slice(old, new, (0, position, 0, 0)) for old in cache]
    return jax.nn.dot_product_attention(new, *cache), cache


def models(m: int, n: int, k: int, format: str) -> Iterator[Case]:
    x, stack = normal(m, k), normal(LAYERS, n // LAYERS, k)
    packed, layers = mx.quantize(stack, format), [*stack]
    each = [packed[i] for i in range(LAYERS)]
    yield Case("quantized", (mx.quantized(listed), each, x), (listed, layers, x))
    yield Case("quantized, scan", (mx.quantized(scanned), packed, x), (scanned, stack, x))
    yield Case("quantized, recipe", (mx.quantized(listed, "mxfp8"), layers, x), (listed, layers, x))
    keys, new = normal(1, n, HEADS, HEAD), (normal(1, 1, HEADS, HEAD), jnp.int32(5))
    ours = mx.quantized(attend), [mx.quantize(keys, format)] * 2, *new
    yield Case("quantized, cache", ours, (attend, [keys] * 2, *new))
    ours = (lambda tree: mx.quantize_tree(tree, format)[0], layers)
    yield Case("quantize_tree", ours, (narrowed, layers), False)
    ours = (lambda: mx.quantize_model(listed, layers, [x], format, progress=False)[0],)
    yield Case("quantize_model", ours, (listed, layers, x), False)


def files(m: int, n: int, k: int, format: str) -> Iterator[Case]:
    weights = dict.fromkeys(PROJECTIONS, normal(n // LAYERS, k))
    packed, _ = mx.quantize_tree(weights, format)
    with tempfile.TemporaryDirectory() as scratch:
        ours, theirs, folder = (Path(scratch, x) for x in ("a.safetensors", "b.safetensors", "c"))
        config = {"model_type": "llama", "hidden_size": n // LAYERS}
        export = functools.partial(mx.export, folder, packed, config=config, overwrite=True)
        write = (safetensors.flax.save_file, weights, theirs)
        read = (safetensors.flax.load_file, theirs)
        for name, call, written in (
            ("", (mx.save, ours, packed), ours),
            (", plain arrays", (mx.save, ours, weights), ours),
            (", a folder", (export,), folder),
        ):
            # Loading may be timed alone, so the files are written here.
            for function, *arguments in call, write:
                function(*arguments)
            yield Case("export" if written == folder else f"save{name}", call, write, False)
            load = functools.partial(mx.load, written, progress=False)
            yield Case(f"load{name}", (load,), read, False)


def race(calls: list[Callable[[], Any]], seconds: float) -> np.ndarray:
    """The least time of each, in microseconds, over at least three rounds after the first."""
    rounds: list[list[float]] = []
    spent = 0.0
    while len(rounds) < 4 or spent < seconds:
        rounds.append([])
        for call in calls:
            start = time.perf_counter()
            jax.block_until_ready(call())
            rounds[-1].append(time.perf_counter() - start)
        spent += sum(rounds[-1]) * (len(rounds) > 1)
    return np.min(rounds[1:], axis=0) * 1e6


def cells(case: Case, seconds: float) -> Iterator[str]:
    for wrap in [lambda function: function, jax.jit][: 1 + case.can_be_jitted]:
        calls = [functools.partial(wrap(f), *rest) for f, *rest in (case.ours, case.plain)]
        ours, plain = race(calls, seconds)
        yield from (f"{ours:.0f}", f"{plain:.0f}", f"{ours / plain:.2f}")


def shape(text: str) -> tuple[int, ...]:
    m, n, k = map(int, text.split(","))
    if m < 1 or n < 8 or n % 4 or k < 1 or k % 32:
        raise argparse.ArgumentTypeError(f"{text}: expected 4 to divide N from 8 on, and 32 K")
    return m, n, k


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--shapes", type=shape, nargs="+", default=[(3, 160, 192), (200, 3072, 2560)], help="M,N,K")
    add("--format", default="mxfp4", help="of the weights")
    add("--only", nargs="+", default=[""], help="the calls whose names have one of these texts")
    add("--seconds", type=float, default=0.2, help="for each ratio")
    options = parser.parse_args()
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}; {options.format}\n")
    print("| M, N, K | call | eager, us | plain | ratio | `jit`, us | plain | ratio |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    for sizes in options.shapes:
        for group in arrays, products, experts, sparse, models, files:
            for case in group(*sizes, options.format):
                if any(text in case.name for text in options.only):
                    row = str(sizes)[1:-1], f"`{case.name}`", *cells(case, options.seconds)
                    print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
