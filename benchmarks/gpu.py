"""Times jax_mxmma beside JAX, and beside PyTorch if that is there, on JAX's default device.

python benchmarks/gpu.py [--shape M,N,K]... [--formats A,B]... [--step M,N,K]...
                         [--experts G,M,N,K]... [--gradient M,N,K]... [--attention B,T]...
                         [--quantize M,K]... [--compile M,N,K]... [--llama]

It times only the kinds of work that are named, or all if none is. Experts, the weights of a
gradient and a cache are in each format B.
"""

import argparse
import dataclasses
import functools
import itertools
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import gpu_llama
import gpu_torch
import jax
import jax.numpy as jnp
import numpy as np

import jax_mxmma as mx
from jax_mxmma._backends import cuda, rocm
from jax_mxmma._commands.selftest import error_bound
from jax_mxmma._core.formats import PLAIN_FORMATS, Format, scaled_format

SHAPES = [(1, 8192, 8192), (16, 8192, 8192), (64, 8192, 8192), (2048,) * 3, (8192,) * 3]
FORMATS = [("mxfp4", "mxfp4"), ("mxfp8", "mxfp8"), ("mxfp8", "mxfp4"), ("bfloat16", "mxfp4")]
# NVIDIA's chips multiply bfloat16 and FP8, so these products replace those above. N and K are 8192.
NVIDIA_PRODUCTS = [
    *((("bfloat16", "mxfp4"), m) for m in (1, 16, 64, 128, 256, 8192)),
    (("bfloat16", "mxfp8"), 1),
    *((("bfloat16", b), 8192) for b in ("nvfp4", "mxfp8", "mxint8", "mxfp6_e2m3", "fp8_row")),
    (("fp8_row", "fp8_row"), 8192),
    (("bfloat16", "fp8_128x128"), 8192),
    (("fp8_1x128", "fp8_128x128"), 8192),
    *((("bfloat16", "uint4_1x128"), m) for m in (1, 16, 64, 256, 8192)),
    *((("bfloat16", b), m) for b in ("uint4_1x32", "uint4_1x32_offset") for m in (1, 8192)),
    *((("int8_row", "int8_row"), m) for m in (1, 8192)),
]
NVIDIA_EXPERTS = ["mxfp4", "uint4_1x128"]
QUANTIZED = [("mxfp8", -1), ("mxfp4", -1), ("mxfp8", 0), ("nvfp4", -1), ("fp8_1x128", -1)]
COMPILED = [(1, 8192, 8192), (8192,) * 3]
STEPS = [(8192, 8192, 8192), (8192, 5760, 2880)]
# gpt-oss-20b's first expert product, for 1, 512 and 8192 tokens.
EXPERTS = [(32, rows, 5760, 2880) for rows in (4, 2048, 32768)]
GRADIENTS = [(8, 5760, 2880), (128, 4096, 4096), (2048, 8192, 8192), (8192,) * 3]
GRADIENT_FORMATS = ["mxfp4", "nvfp4", "mxfp8", "uint4_1x128"]
# The sequences and positions of a cache. Its heads are Llama 3 8B's, with four queries for each.
CACHES = [(1, 1024), (1, 8192), (1, 131072), (32, 8192)]
CACHE_FORMATS = ["mxfp8", "nvfp4"]
HEADS, QUERIES, HEAD_SIZE = 8, 4, 128
# Each with the most that its gradients may be off, in norm.
RECIPES = {"mxfp8": 0.1, "mxfp4": 0.35, "nvfp4": 0.25}
OUT = jnp.bfloat16
MOST_COPIES, REPEATS = 32, 4
LAST_AXES = (((1,), (1,)), ((), ()))


@dataclasses.dataclass
class Contender:
    """Multiplies by several copies of the weights in one call.

    That spreads the cost of dispatch, and reads the weights from memory instead of a cache.
    """

    product: Callable[[Any, Any], jax.Array]
    a: Any
    b: Any
    working_set: int

    def __post_init__(self) -> None:
        copies = min(MOST_COPIES, -(-self.working_set // size_of(self.b)))
        self.weights = [jax.tree.map(jnp.copy, self.b) for _ in range(copies)]
        self.run = jax.jit(lambda a, weights: [self.product(a, b) for b in weights])
        self.result = jax.block_until_ready(self.run(self.a, self.weights))[-1]

    def seconds(self) -> float:
        return seconds(self.run, self.a, self.weights) / len(self.weights)


def size_of(tree: Any) -> int:
    return sum(x.on_device_size_in_bytes() for x in jax.tree.leaves(tree))


def seconds(function: Callable[..., Any], *arguments: Any) -> float:
    """Several calls are queued, so that the device does not wait for the host between them."""
    start = time.perf_counter()
    for _ in range(REPEATS):
        result = function(*arguments)
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / REPEATS


def implementation() -> str:
    """A fall-back is never timed in a kernel's place. TPUs have no kernels."""
    has_kernels = jax.default_backend() == "cpu" or rocm.devices() or cuda.devices()
    return "native" if has_kernels else "xla"


def ours(a: Any, b: Any) -> jax.Array:
    return mx.scaled_matmul(
        a, None, b, None, preferred_element_type=OUT, implementation=implementation()
    )


def scaled_dot(a: Any, b: Any) -> jax.Array:
    return jax.lax.scaled_dot(
        a[0], b[0], lhs_scale=a[1], rhs_scale=b[1],
        dimension_numbers=LAST_AXES, preferred_element_type=OUT,
    )  # fmt: skip


def dense(a: jax.Array, b: jax.Array) -> jax.Array:
    return jax.lax.dot_general(a, b, LAST_AXES, preferred_element_type=OUT)


def for_scaled_dot(x: Any) -> tuple[jax.Array, jax.Array | None]:
    if not isinstance(x, mx.MXArray):
        return x, None
    if x.format == "mxfp4":
        pairs = jax.lax.bitcast_convert_type(x.data, jnp.float4_e2m1fn)
        return pairs.reshape(len(pairs), -1), x.scale
    if not x.format.startswith("mxfp8"):
        raise TypeError(f"it does not take {x.format}")
    return x.data, x.scale


def values(x: Any) -> jax.Array:
    return mx.dequantize(x) if isinstance(x, mx.MXArray) else x


def format_of(name: str) -> Format:
    return PLAIN_FORMATS.get(name) or scaled_format(name)


def stored(x: jax.Array, name: str) -> Any:
    """`quantize` makes no offsets, so those come from its zero points."""
    format = format_of(name)
    if not format.has_offset:
        return mx.quantize(x, name) if format.scale else x
    q = mx.quantize(x, format.family)
    scale = q.scale.astype(format.parts[1].dtype)
    return mx.MXArray(q.data, scale, format=q.format, shape=q.shape, offset=-scale * q.zero_point)


def is_right(result: jax.Array, a: jax.Array, b: jax.Array, bound: float) -> bool:
    """Compares up to 64 rows with float64, allowing for the result's rounding and the FP8 cut."""
    rows = np.unique(np.linspace(0, len(a) - 1, 64).astype(int))
    actual, left, right = (np.asarray(x).astype(np.float64) for x in (result[rows], a[rows], b.T))
    exact = left @ right
    return bool(np.all(abs(actual - exact) <= 2**-8 * abs(exact) + bound * abs(left) @ abs(right)))


def compare(shape: tuple[int, ...], formats: tuple[str, ...], working_set: int, rounds: int) -> str:
    m, n, k = shape
    rng = np.random.default_rng(0)
    wide = [jnp.asarray(rng.standard_normal((rows, k), np.float32), OUT) for rows in (m, n)]
    a, b = map(stored, wide, formats)
    contender = functools.partial(Contender, working_set=working_set)
    running = {"ours": contender(ours, a, b)}
    bound = max(1e-3, error_bound(jax.devices()[0], *map(format_of, formats)))
    if not is_right(running["ours"].result, values(a), values(b), bound):
        raise SystemExit(f"jax_mxmma's result is WRONG for {formats} at {shape}; please report it")

    cells = {}
    peers = {
        "scaled_dot": (lambda: contender(scaled_dot, for_scaled_dot(a), for_scaled_dot(b)), (a, b)),
        "bfloat16": (lambda: contender(dense, *wide), wide),
    }
    for name, (make, operands) in peers.items():
        try:
            peer = make()
        except (TypeError, ValueError, RuntimeError) as error:
            cells[name] = f"fails: {str(error).splitlines()[0][:60]}"
            continue
        if is_right(peer.result, *map(values, operands), bound):
            running[name] = peer
        else:
            cells[name] = "wrong result"

    timers = {name: each.seconds for name, each in running.items()}
    if torch := gpu_torch.product(m, n, k, min(MOST_COPIES, -(-working_set // (2 * n * k)))):
        timers["torch"] = torch
    median = medians(timers, rounds)
    own = median.pop("ours")
    cells |= {name: f"{taken * 1e6:.1f} ({taken / own:.2f}x)" for name, taken in median.items()}
    moved = size_of((a, b, running["ours"].result))
    rates = [f"{own * 1e6:.1f}", f"{2e-12 * m * n * k / own:.4g}", f"{1e-9 * moved / own:.4g}"]
    row = [" x ".join(formats), "x".join(map(str, shape)), *rates]
    return line(*row, *(cells.get(name, "") for name in (*peers, "torch")))


def medians(timers: dict[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    times = [[timer() for timer in timers.values()] for _ in range(rounds)]
    return dict(zip(timers, np.median(times, axis=0), strict=True))


def line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def normal(*shapes: tuple[int, ...]) -> list[jax.Array]:
    return [jax.random.normal(jax.random.key(i), shape, OUT) for i, shape in enumerate(shapes)]


def require_near(ours: jax.Array, exact: jax.Array, bound: float, work: str) -> None:
    ours, exact = (x.astype(jnp.float32).ravel() for x in (ours, exact))
    if not jnp.linalg.norm(ours - exact) <= bound * jnp.linalg.norm(exact):
        raise SystemExit(f"jax_mxmma's result is WRONG for {work}")


def beside_bfloat16(
    work: str,
    runs: dict[str, Any],
    bounds: dict[str, float],
    torch: gpu_torch.Timer | None,
    rounds: int,
) -> str:
    """`runs` has a function and its arguments for each name, and bfloat16's come first."""
    runs = {name: (jax.jit(function), *arguments) for name, (function, *arguments) in runs.items()}
    results = {name: jax.tree.leaves(function(*rest)) for name, (function, *rest) in runs.items()}
    for name, bound in bounds.items():
        for ours, exact in zip(results[name], results["bfloat16"], strict=True):
            require_near(ours, exact, bound, f"{name} at {work}")
    timers = {name: functools.partial(seconds, *run) for name, run in runs.items()}
    times = medians(timers | ({"torch": torch} if torch else {}), rounds)
    cells = {name: f"{x * 1e6:.1f} ({times['bfloat16'] / x:.2f}x)" for name, x in times.items()}
    return line(work, *(cells.get(name, "") for name in (*runs, "torch")))


def compare_steps(shape: tuple[int, ...], rounds: int) -> str:
    """A layer's result and both its gradients, with all the quantising that they need."""

    def step(x: jax.Array, w: jax.Array, g: jax.Array, key: jax.Array, recipe: str) -> Any:
        dot = dense
        if recipe != "bfloat16":
            options = {"recipe": recipe, "key": key, "implementation": implementation()}
            dot = functools.partial(mx.dot_general, dimension_numbers=LAST_AXES, **options)
        out, backward = jax.vjp(dot, x, w)
        return out, backward(g)

    m, n, k = shape
    arguments = *normal((m, k), (n, k), (m, n)), jax.random.key(0)
    runs = {x: (functools.partial(step, recipe=x), *arguments) for x in ("bfloat16", *RECIPES)}
    return beside_bfloat16("x".join(map(str, shape)), runs, RECIPES, gpu_torch.step(*shape), rounds)


def compare_experts(shape: tuple[int, ...], format: str, rounds: int) -> str:
    groups, m, n, k = shape
    x, wide = normal((m, k), (groups, n, k))
    w = stored(wide, format)
    index = jnp.sort(jax.random.randint(jax.random.key(0), [m], 0, groups))
    sizes = jnp.bincount(index, length=groups)
    options = {"preferred_element_type": OUT, "implementation": implementation()}
    grouped = functools.partial(mx.grouped_matmul, **options)
    gathered = functools.partial(mx.gather_matmul, **options)
    runs = {
        "bfloat16": (jax.lax.ragged_dot, x, mx.dequantize(w, OUT).mT, sizes),
        "grouped": (grouped, x, None, w, None, sizes),
        "quantised": (functools.partial(grouped, a_format="mxfp8"), x, None, w, None, sizes),
        "gathered": (gathered, x[:, None], None, w, None, index),
    }
    bounds = {"grouped": 0.01, "quantised": 0.1, "gathered": 0.01}
    torch = gpu_torch.experts(np.asarray(sizes), n, k)
    return beside_bfloat16(f"{format}, {'x'.join(map(str, shape))}", runs, bounds, torch, rounds)


def gradient(g: jax.Array, w: jax.Array) -> jax.Array:
    """That of a layer's input."""
    x = jnp.zeros((len(g), w.shape[1]), OUT)
    return jax.vjp(lambda x: dense(x, w), x)[1](g)[0]


def attention(query: jax.Array, cache: list[jax.Array]) -> jax.Array:
    return jax.nn.dot_product_attention(query, *cache)


def compare_packed(
    function: Callable[[jax.Array, Any], jax.Array],
    sizes: tuple[int, ...],
    format: str,
    working_set: int,
    rounds: int,
) -> str:
    """The same function of a packed operand, and of that operand's values in bfloat16."""
    if function is gradient:
        m, n, k = sizes
        x, wide = normal((m, n), (n, k))
    else:
        cache = (*sizes, HEADS, HEAD_SIZE)
        x, *wide = normal((sizes[0], 1, HEADS * QUERIES, HEAD_SIZE), cache, cache)
    packed = jax.tree.map(lambda x: stored(x, format), wide)
    is_packed = lambda x: isinstance(x, mx.MXArray)  # noqa: E731
    wide = jax.tree.map(lambda x: mx.dequantize(x, OUT), packed, is_leaf=is_packed)
    served = mx.quantized(function, implementation=implementation())
    running = {
        "ours": Contender(served, x, packed, working_set),
        "bfloat16": Contender(function, x, wide, working_set),
    }
    work = f"{format}, {'x'.join(map(str, sizes))}"
    require_near(running["ours"].result, running["bfloat16"].result, 0.02, work)
    own, peer = medians({name: each.seconds for name, each in running.items()}, rounds).values()
    rate = 1e-9 * size_of((x, packed, running["ours"].result)) / own
    return line(work, f"{own * 1e6:.1f}", f"{rate:.4g}", f"{peer * 1e6:.1f} ({peer / own:.2f}x)")


def compare_quantizing(
    shape: tuple[int, ...], format: str, axis: int, working_set: int, rounds: int
) -> str:
    """Its bandwidth counts what it must read and write, as a share of a copy's."""
    (x,) = normal(shape)

    def rounded(_: None, x: jax.Array, implementation: str = implementation()) -> mx.MXArray:
        return mx.quantize(x, format, axis=axis, implementation=implementation)

    def bits(q: mx.MXArray) -> bytes:
        return b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(q))

    works = {"ours": rounded, "copy": lambda _, x: -x}
    running = {name: Contender(work, None, x, working_set) for name, work in works.items()}
    if bits(running["ours"].result) != bits(rounded(None, x, "xla")):
        raise SystemExit(f"jax_mxmma's result is WRONG for {format} at {shape}; please report it")
    own, copy = medians({name: each.seconds for name, each in running.items()}, rounds).values()
    share = size_of((x, running["ours"].result)) / own / (2 * size_of(x) / copy)
    work = f"{format}, axis {axis}", "x".join(map(str, shape))
    return line(*work, f"{own * 1e6:.1f} ({share:.0%})", f"{copy * 1e6:.1f}")


def compare_compiling(shape: tuple[int, ...]) -> str:
    """With empty caches. N grows by a tile, since XLA remembers the shapes that it has tuned."""
    m, n, k = shape
    x, wide = normal((m, k), (n + 128, k))
    times = []
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, JAX_MXMMA_CACHE_DIR=folder),
    ):
        for function, w in ((ours, mx.quantize(wide, "mxfp4")), (dense, wide)):
            start = time.perf_counter()
            jax.jit(function).lower(x, w).compile()
            times.append(time.perf_counter() - start)
    work = "x".join(map(str, shape))
    return line(work, f"{times[0]:.2f}", f"{times[1]:.2f} ({times[1] / times[0]:.2f}x)")


def compare_llama(rounds: int) -> Iterator[str]:
    sizes = gpu_llama.Sizes()
    weights = gpu_llama.make_weights(sizes)
    for batch, length in ((1, 1), (16, 1), (1, sizes.prompt)):
        own, wide = gpu_llama.compare(sizes, weights, batch, length, implementation(), rounds)
        yield line(
            f"{batch} x {length}", f"{own * 1e3:.2f}", f"{wide * 1e3:.2f} ({wide / own:.2f}x)"
        )


def bandwidth(working_set: int, rounds: int) -> float:
    """Bytes read and written in a second, by the simplest kernel that XLA has."""
    x, increment = jnp.zeros(working_set // 4), jax.jit(lambda x: x + 1)
    return 2 * working_set / min(seconds(increment, x) for _ in range(rounds + 1))


def shape(text: str) -> tuple[int, int, int]:
    m, n, k = map(int, text.split(","))
    if min(m, n, k) < 1 or k % 32:
        raise argparse.ArgumentTypeError(f"{text}: expected sizes above 0, and K a multiple of 32")
    return m, n, k


def matrix_shape(text: str) -> tuple[int, int]:
    m, k = map(positive, text.split(","))
    return m, k


def stack_shape(text: str) -> tuple[int, int, int, int]:
    groups, _, sizes = text.partition(",")
    return positive(groups), *shape(sizes)


def formats(text: str) -> tuple[str, str]:
    a, b = text.split(",")
    for name in {a, b} - {"bfloat16"}:
        scaled_format(name)
    return a, b


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def has_room(device: jax.Device, size: float) -> bool:
    return (device.memory_stats() or {}).get("bytes_limit", 0) >= size


def head(*columns: str) -> None:
    print(f"\n| {' | '.join(columns)} |\n|---{'|--:' * (len(columns) - 1)}|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shape", type=shape, action="append", metavar="M,N,K")
    parser.add_argument("--formats", type=formats, action="append", metavar="A,B")
    parser.add_argument("--step", type=shape, action="append", metavar="M,N,K")
    parser.add_argument("--experts", type=stack_shape, action="append", metavar="G,M,N,K")
    parser.add_argument("--gradient", type=shape, action="append", metavar="M,N,K")
    parser.add_argument(
        "--attention", type=matrix_shape, action="append", metavar="B,T",
        help="of one token for each of B sequences, over a packed cache of T positions",
    )  # fmt: skip
    parser.add_argument("--quantize", type=matrix_shape, action="append", metavar="M,K")
    parser.add_argument("--compile", type=shape, action="append", metavar="M,N,K")
    parser.add_argument("--llama", action="store_true", help="a whole model; needs 32 GB")
    parser.add_argument("--rounds", type=positive, default=20, help="how often to time each")
    parser.add_argument(
        "--working-set", type=positive, default=1024, metavar="MIB",
        help="how much of weights each call reads: well over the last cache",
    )  # fmt: skip
    arguments = parser.parse_args()
    working_set, rounds = arguments.working_set << 20, arguments.rounds

    device = jax.devices()[0]
    print(f"{device.device_kind} ({device.platform}), JAX {jax.__version__}, {implementation()}")
    print(f"Measured memory bandwidth: {1e-9 * bandwidth(working_set, rounds):.4g} GB/s")
    print(f"Median of {rounds} interleaved rounds. Above 1x, jax_mxmma is the faster.")
    kinds = "shape formats step experts gradient attention quantize compile llama"
    is_all = not any(getattr(arguments, kind) for kind in kinds.split())
    named = [b for _, b in arguments.formats or () if b != "bfloat16"]
    if is_all or arguments.shape or arguments.formats:
        peers = "scaled_dot, us", "bfloat16, us", "torch, us"
        head("formats", "MxNxK", "jax_mxmma, us", "TFLOP/s", "GB/s", *peers)
        products = [*itertools.product(arguments.formats or FORMATS, arguments.shape or SHAPES)]
        if is_all and cuda.devices():
            products = [(pair, (m, 8192, 8192)) for pair, m in NVIDIA_PRODUCTS]
        for pair, sizes in products:
            print(compare(sizes, pair, working_set, rounds), flush=True)
    if is_all or arguments.step:
        head("training step, MxNxK", *(f"{name}, us" for name in ("bfloat16", *RECIPES, "torch")))
        for sizes in arguments.step or STEPS:
            print(compare_steps(sizes, rounds), flush=True)
    if is_all or arguments.experts:
        calls = "bfloat16 ragged_dot", "grouped_matmul", "with MXFP8 rows", "gather_matmul", "torch"
        head("experts, GxMxNxK", *(f"{name}, us" for name in calls))
        weights = named or (NVIDIA_EXPERTS if is_all and cuda.devices() else ["mxfp4"])
        for format, sizes in itertools.product(weights, arguments.experts or EXPERTS):
            print(compare_experts(sizes, format, rounds), flush=True)
    for title, function, chosen, usual_sizes, usual_formats in (
        ("input's gradient, MxNxK", gradient, arguments.gradient, GRADIENTS, GRADIENT_FORMATS),
        ("one token's attention, BxT", attention, arguments.attention, CACHES, CACHE_FORMATS),
    ):
        if is_all or chosen:
            head(title, "jax_mxmma, us", "GB/s", "bfloat16, us")
            for format, sizes in itertools.product(named or usual_formats, chosen or usual_sizes):
                print(compare_packed(function, sizes, format, working_set, rounds), flush=True)
    if is_all or arguments.quantize:
        head("quantising", "MxK", "jax_mxmma, us (of a copy's bandwidth)", "a copy, us")
        for sizes, work in itertools.product(arguments.quantize or [(8192, 8192)], QUANTIZED):
            print(compare_quantizing(sizes, *work, working_set, rounds), flush=True)
    if is_all or arguments.compile:
        head("compiling, MxNxK", "MXFP4, s", "bfloat16, s")
        for sizes in arguments.compile or COMPILED:
            print(compare_compiling(sizes), flush=True)
    if arguments.llama or (is_all and has_room(device, 32e9)):
        head("Llama 3 8B's shape, batch x tokens", "MXFP4, ms", "bfloat16, ms")
        for row in compare_llama(min(rounds, 5)):
            print(row, flush=True)


if __name__ == "__main__":
    main()
