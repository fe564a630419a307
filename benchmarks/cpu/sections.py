"""Each section of the benchmark yields the lines of a Markdown table."""

import functools
import itertools
import multiprocessing
import os
import re
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import models
import numpy as np
from attention import HEADS, SIZE, Attention
from contenders import Calls, GradientRace, Race, Work, best_seconds, normal, size_of, time_turn
from experts import EXPERTS, ExpertRace, K, N, stack
from limits import MEMORY_BYTES, THREADS, arithmetic, bandwidth, memory_loops

import jax_mxmma as mx
from jax_mxmma._backends import cpu
from jax_mxmma._rules.layer import treatments
from jax_mxmma._rules.quantize import key_words, rounded

DECODE, SMALL_BATCH, CUBE = (1, 8192, 8192), (16, 4096, 4096), (2048, 2048, 2048)
PRODUCTS = [
    *(Work("mxfp4", "mxfp4", *shape) for shape in (DECODE, SMALL_BATCH, CUBE)),
    *(Work("float32>mxint8", "mxfp4", *shape) for shape in (DECODE, SMALL_BATCH, CUBE)),
    *(Work("bfloat16", "mxfp4", *shape) for shape in (DECODE, SMALL_BATCH, CUBE)),
    *(Work("mxfp8", "mxfp8", *shape) for shape in (DECODE, CUBE)),
    *(Work("fp8_1x128", "fp8_128x128", *shape) for shape in (DECODE, CUBE)),
    Work("mxfp8", "mxfp4", *CUBE),
    Work("mxfp6_e2m3", "mxfp6_e2m3", *CUBE),
    Work("nvfp4", "nvfp4", *CUBE),
    *(Work("bfloat16", "sparse", *shape) for shape in (DECODE, CUBE)),
]
ROWS = (1, 2, 3, 4, 6, 8, 12, 16, 17, 24, 32, 48, 64, 128, 256, 257, 512, 1024, 4096)
LAYERS = {
    "SmolLM2 up": (1536, 576),
    "SmolLM2 down": (576, 1536),
    "Llama 3 8B up": (14336, 4096),
    "Llama 3 8B down": (4096, 14336),
    "gpt-oss up": (5760, 2880),
    "gpt-oss down": (2880, 2880),
}
FORMATS = ("mxfp4", "mxfp6_e2m3", "mxfp8", "mxint8", "nvfp4")
FLOAT_SCALED = ("fp8_1x128", "fp8_128x128", "fp8_row", "fp8_tensor")
INTEGERS = (
    "int4_1x32_f16",
    "int4_1x128_f16",
    "uint4_1x128_f16",
    "uint4_1x64_f16_offset",
    "int8_row",
)
PAIRS = (("mxfp4", "mxfp4"), ("bfloat16", "mxfp4"), ("mxfp8", "mxfp8"))


def headline() -> Iterator[str]:
    kinds = ("bfloat16", "float32>mxint8")
    yield from _head(
        "Beside a dense product",
        "MXFP4 weights, N = K = 4096. The time of XLA's quickest dense product over ours.",
        ["M", *kinds],
    )
    for m in (1, 16, 64, 256, 8192):
        races = {kind: Race(Work(kind, "mxfp4", m, 4096, 4096)) for kind in kinds}
        contenders = {kind: dict(race.ours())["ours"] for kind, race in races.items()}
        times = best_seconds(contenders | dict(races["bfloat16"].dense()), rounds=5)
        ours = [times.pop(kind) for kind in kinds]
        yield _row(m, *(f"{min(times.values()) / x:.2f}" for x in ours))


def whole_models() -> Iterator[str]:
    yield from _head(
        "Whole models",
        f"Tokens a second, with random weights and a prompt of {models.PROMPT} tokens. Both read "
        "the same GGUF file, which is in MXFP4 unless a row says otherwise. In "
        "brackets is the multiple of llama.cpp's, which rounds activations to 8 bits. Memory's "
        "limit is that of reading each weight in use once.",
        ["shapes", "phase", "llama.cpp", "ours, `mxint8`", "ours, float32", "memory's limit"],
    )
    for name, shapes in models.MODELS.items():
        contenders, reads = models.contenders(shapes), memory_loops()
        turns, reading = {x: [] for x in contenders}, []
        for _ in range(6):
            for x, contender in contenders.items():
                turns[x].append(models.time_turn(contender))
            reading.append(best_seconds(reads, rounds=1)["memory"])
        # The first turn compiles.
        rates = {x: 1 / np.array(seconds[1:]) for x, seconds in turns.items()}
        limit = MEMORY_BYTES / np.median(reading) / shapes.bytes_per_token()
        peer = rates.get("llama.cpp", np.nan * rates["mxint8"])
        for i, phase in enumerate(("prompt", "generating")):
            ours = (rates[x][:, i] for x in ("mxint8", "float32"))
            cells = (f"{np.median(x):.1f} ({np.median(x / peer[:, i]):.2f})" for x in ours)
            yield _row(name, phase, f"{np.median(peer[:, i]):.1f}", *cells, f"{limit:.1f}" * i)


def chain() -> Iterator[str]:
    yield from _head(
        "A chain of short products",
        "SmolLM2's 120 products at M = 1 with `mxint8`, in one `jit` with a `tanh` after each, "
        "beside one product over as many bytes with K = 8192.",
        ["chain, ms", "one product, ms", "ratio"],
    )
    shapes = [(960, 576), (576, 576), (3072, 576), (576, 1536)] * 30
    long = [(sum(n * k for n, k in shapes) // 8192, 8192)]
    times = best_seconds({"chain": _chain(*shapes), "long": _chain(*long)}, rounds=20)
    yield _row(*map(_ms, times.values()), f"{times['chain'] / times['long']:.2f}")


def cores() -> Iterator[str]:
    yield from _head(
        "Chains on many cores",
        "Such chains of square products, in GB/s of weights. Two processes take turns, one of "
        "them held to two cores; these are medians.",
        ["products", "2 cores", f"{THREADS} cores", "ratio", "memory's limit"],
    )
    with _process(2) as two, _process(THREADS) as every:
        for count, n in ((96, 1024), (48, 4096)):
            shapes = [(n, n)] * count
            turns = [[x.apply(_chain_turn, shapes) for x in (two, every)] for _ in range(10)]
            few, many = count * n * n * 17 / 32 / np.median(turns, 0) / 1e9
            cells = (f"{x:.1f}" for x in (few, many, many / few, bandwidth(THREADS) / 1e9))
            yield _row(f"{count} of {n} x {n}", *cells)


def beside_torch() -> Iterator[str]:
    kinds = ("bfloat16", "float32", "float32>mxint8")
    yield from _head(
        "Beside torch",
        "MXFP4 weights, N = K = 4096. Our Gop/s, and in brackets their multiple of torch's with "
        "plain bfloat16 weights.",
        ["M", "torch", *kinds],
    )
    for m in (8, 16, 64, 512):
        races = {kind: Race(Work(kind, "mxfp4", m, 4096, 4096)) for kind in kinds}
        contenders = {kind: dict(race.ours())["ours"] for kind, race in races.items()}
        times = best_seconds(contenders | dict(races["bfloat16"].torch()), rounds=5)
        rates = {name: 2 * m * 4096**2 / seconds / 1e9 for name, seconds in times.items()}
        peer = rates.get("torch", np.nan)
        yield _row(m, f"{peer:.0f}", *(f"{rates[x]:.0f} ({rates[x] / peer:.2f})" for x in kinds))


def gradients() -> Iterator[str]:
    formats = ("mxfp4", "nvfp4", "mxfp8", "uint4_1x128")
    yield from _head(
        "An input's gradient",
        "Through packed weights, in float32. Our time in ms, and in brackets XLA's with float32 "
        "weights as a multiple of it.",
        ["M x N x K", *formats],
    )
    for shape in ((8, 5760, 2880), (16, 576, 1536), (128, 4096, 4096), (1024, 2048, 2048)):
        races = {name: GradientRace(Work("float32", name, *shape)) for name in formats}
        contenders = {name: dict(race.ours())["ours"] for name, race in races.items()}
        times = best_seconds(contenders | dict(races["mxfp4"].dense([jnp.float32])), rounds=6)
        cells = (f"{_ms(times[x])} ({times['float32'] / times[x]:.2f})" for x in formats)
        yield _row(" x ".join(map(str, shape)), *cells)


def few_rows() -> Iterator[str]:
    kinds = ("bfloat16", "float32", "float32>mxint8")
    yield from _head(
        "A few rows against MXFP4",
        "N = K = 4096. Our time in ms, and in brackets ggml's as a multiple of it.",
        ["M", *kinds],
    )
    for m in (1, 2, 3, 4, 6, 8, 12, 16):
        races = {kind: Race(Work(kind, "mxfp4", m, 4096, 4096)) for kind in kinds}
        contenders = {kind: dict(race.ours())["ours"] for kind, race in races.items()}
        times = best_seconds(contenders | dict(races["float32"].ggml()), rounds=10)
        peer = times.get("ggml", np.nan)
        yield _row(m, *(f"{_ms(times[x])} ({peer / times[x]:.2f})" for x in kinds))


def products() -> Iterator[str]:
    peers = {"float32": "XLA float32", "bfloat16": "XLA bfloat16"}
    peers |= {"scaled_dot": "`scaled_dot`", "ggml": "ggml"}
    yield from _head(
        "Products",
        "Each peer's time is a multiple of ours. `float32>mxint8` is quantised inside the call.",
        ["a x b, M x N x K", "ours, ms", *peers.values(), "weights, of memory's limit", "Gop/s"],
    )
    forced = [Work("mxfp4", "mxfp4", *shape, "avx2") for shape in (DECODE, CUBE)]
    for work in PRODUCTS + (forced if "avx2" in cpu.instruction_sets()[1:] else []):
        race = Race(work)
        contenders = dict([*race.ours(), *race.dense(), *race.scaled_dot(), *race.ggml()])
        times = best_seconds(contenders | (memory_loops() if work.m == 1 else {}), rounds=20)
        ours = times["ours"]
        ratios = (f"{times[name] / ours:.2f}" if name in times else "" for name in peers)
        share = _share(size_of(race.b) / ours, times["memory"]) if work.m == 1 else ""
        yield _row(work, _ms(ours), *ratios, share, f"{work.operations / ours / 1e9:.0f}")


def fp8() -> Iterator[str]:
    yield from _head(
        "FP8 with float32 scales",
        "The format of the weights heads each column. Times are multiples of MXFP8's.",
        ["activations, M x N x K", "mxfp8, ms", *FLOAT_SCALED],
    )
    for shape in (DECODE, CUBE):
        for a in ("bfloat16", None):
            works = (Work(a or b, b, *shape) for b in ("mxfp8", *FLOAT_SCALED))
            times = best_seconds({x.b: dict(Race(x).ours())["ours"] for x in works}, rounds=20)
            ratios = (f"{times[name] / times['mxfp8']:.2f}" for name in FLOAT_SCALED)
            label = f"{a or 'the same format'}, {' x '.join(map(str, shape))}"
            yield _row(label, _ms(times["mxfp8"]), *ratios)


def integers() -> Iterator[str]:
    yield from _head(
        "Integer weights",
        "N = K = 4096. The 4-bit formats' times are multiples of MXFP4's, and `int8_row`'s of "
        "MXINT8's. Scales are float16, and `uint4_1x64` has offsets, as MLX's weights do.",
        ["kernels", "activations", "M", "mxfp4, ms", *(x.partition("_f16")[0] for x in INTEGERS)],
    )
    kinds = ("float32", "bfloat16", "float32>mxint8")
    for isa in [x for x in cpu.instruction_sets() if x in (cpu.instruction_set(), "avx2")]:
        for a, m in itertools.product(kinds, (1, 4, 16, 256)):
            if a == "bfloat16" and (m < 16 or "bf16" not in isa):
                continue  # They take float32's routes.
            works = (Work(a, b, m, 4096, 4096, isa) for b in ("mxfp4", "mxint8", *INTEGERS))
            times = best_seconds({x.b: dict(Race(x).ours())["ours"] for x in works}, rounds=6)
            ratios = (times[x] / times["mxint8" if "int8" in x else "mxfp4"] for x in INTEGERS)
            yield _row(isa, a, m, _ms(times["mxfp4"]), *(f"{x:.2f}" for x in ratios))


def quantize() -> Iterator[str]:
    yield from _head(
        "Quantising",
        "4096 x 4096 float32 values. The bytes counted are the input's, once, and the results'. "
        "`both` is what a recipe does to a weight: its rows and its columns from one read.",
        ["format", "blocks along", "ms", "GB/s", "of memory's limit"],
    )
    x = normal(0, 4096, 4096)
    copies = [jnp.copy(x) for _ in range(MEMORY_BYTES // x.nbytes)]
    formats = (*FORMATS, *FLOAT_SCALED)
    runs = {(name, "rows"): functools.partial(mx.quantize, format=name) for name in formats}
    recipes = {name: name for name in ("mxfp4", "mxfp8", "nvfp4")} | {
        "fp8_128x128": "fp8_blockwise"
    }
    for name, preset in recipes.items():
        runs[name, "columns"] = functools.partial(mx.quantize, format=name, axis=0)
        runs[name, "both"] = jax.jit(functools.partial(_both_ways, recipe=mx.Recipe.preset(preset)))
    contenders = {
        str(case): [lambda x=x, run=run: jax.block_until_ready(run(x)) for x in copies]
        for case, run in runs.items()
    }
    times = best_seconds(contenders | memory_loops(), rounds=20)
    for case, run in runs.items():
        q, seconds = run(x), times[str(case)]
        if isinstance(q, mx.MXArray):
            assert jnp.linalg.norm(mx.dequantize(q) - x) < 0.2 * jnp.linalg.norm(x)
        rate = size_of((x, q)) / seconds
        yield _row(*case, _ms(seconds), f"{rate / 1e9:.1f}", _share(rate, times["memory"]))


def experts() -> Iterator[str]:
    columns = {"grouped": "`grouped_matmul`", "gathered": "`gather_matmul`", "dense": "dense"}
    peers = {"memory": "reading", "ragged_dot": "`ragged_dot`", "ggml": "ggml"}
    yield from _head(
        "Experts",
        f"{EXPERTS} experts of {N} x {K} in MXFP4, four for each token; times in ms. `dense` is "
        "our product of as many rows by one matrix, or of one token by its four experts joined. "
        "`reading` is what memory's limit needs for the experts in use. `jax.lax.ragged_dot` is "
        "in bfloat16, and ggml's `mul_mat_id` rounds activations to 8 bits.",
        ["tokens", "activations", *columns.values(), *peers.values()],
    )
    w = stack()
    wide = jnp.stack([mx.dequantize(w[i], jnp.bfloat16).T for i in range(EXPERTS)])
    for tokens, is_even in ((1, True), (16, False), (512, True), (512, False)):
        races = {x or "float32": ExpertRace(w, tokens, is_even, x) for x in (None, "mxint8")}
        contenders = {f"{x} {kind}": getattr(races[kind], x)() for kind in races for x in columns}
        race = races["float32"]
        contenders |= dict(race.ggml()) | memory_loops()
        times = best_seconds(contenders, rounds=4 if tokens > EXPERTS else 20)
        times["memory"] *= race.bytes_read() / MEMORY_BYTES
        # It multiplies every row by every expert, which is too slow to take turns.
        times["ragged_dot"] = timeit.timeit(race.ragged_dot(wide)[0], number=1)
        for kind in races:
            cells = [times.get(x) for x in (*(f"{name} {kind}" for name in columns), *peers)]
            label = f"{tokens}{', uneven' * (not is_even)}"
            yield _row(label, kind, *(_ms(x) if x else "" for x in cells))


def attention() -> Iterator[str]:
    yield from _head(
        "Attention over a cache",
        f"One token, {HEADS} heads of {SIZE} in a cache of `[batch, position, head, size]`, under "
        "`quantized`. `float32` is XLA on the same layout, and `heads first` on a float32 cache "
        "that has its heads before its positions.",
        [
            "positions",
            "queries a head",
            "cache",
            "ms",
            "x float32",
            "x heads first",
            "temporaries, MB",
        ],
    )
    for positions, groups in ((512, 1), (8192, 1), (8192, 4)):
        ours = {x: Attention(x, positions, groups) for x in ("mxfp8", "mxint8", "nvfp4")}
        plain = {f"float32 {x}": Attention("float32", positions, groups, x) for x in (False, True)}
        times = best_seconds({name: x.calls() for name, x in (ours | plain).items()}, rounds=5)
        for name, x in ours.items():
            ratios = (f"{times[peer] / times[name]:.2f}" for peer in plain)
            megabytes = f"{x.temporary_bytes / 1e6:.2f}"
            yield _row(positions, groups, name, _ms(times[name]), *ratios, megabytes)


def threads() -> Iterator[str]:
    yield from _head(
        "Threads",
        "Two processes take turns, one of them held to a single core; these are medians. The "
        "limit is memory's at M = 1, and otherwise that of arithmetic.",
        ["work", "one thread, ms", f"{THREADS} threads, ms", "ratio", "the limit's own ratio"],
    )
    with _process(1) as one, _process(THREADS) as every:
        for work in (*PRODUCTS[:3], Work("mxfp8", "mxfp8", *CUBE)):
            turns = [[pool.apply(_one_turn, [work]) for pool in (one, every)] for _ in range(40)]
            alone, together = np.transpose(turns)
            kind = "int8" if work.a == "mxfp4" else "float32"
            limit = bandwidth if work.m == 1 else functools.partial(arithmetic, kind)
            ratios = (np.median(alone / together), limit(THREADS) / limit(1))
            times = (_ms(np.median(seconds)) for seconds in (alone, together))
            yield _row(work, *times, *(f"{ratio:.2f}" for ratio in ratios))


def rows() -> Iterator[str]:
    yield from _head("From 1 to 4096 rows", f"N = K = 2880. {_BESIDE}", ["M", *_PAIR_COLUMNS])
    for m in ROWS:
        yield _row(m, *(_beside(_against_scaled_dot(Work(*x, m, 2880, 2880))) for x in PAIRS))


def layers() -> Iterator[str]:
    yield from _head("Real layers", _BESIDE, ["layer, N x K", "M", *_PAIR_COLUMNS])
    for name, (n, k) in LAYERS.items():
        for m in (1, 32, 512):
            times = (_against_scaled_dot(Work(*pair, m, n, k)) for pair in PAIRS)
            yield _row(f"{name}, {n} x {k}", m, *map(_beside, times))


def memory() -> Iterator[str]:
    yield from _head(
        "Ten times the weights",
        "MXFP4, M = 64, K = 8192. The peak is the growth in resident memory, the result included.",
        ["N", "weights, MiB", "result, MiB", "peak, MiB", "ms"],
    )
    for n in (8192, 81920):
        with _process(THREADS) as pool:
            *sizes, seconds = pool.apply(_time_and_peak, [n])
        yield _row(n, *(f"{size / 2**20:.1f}" for size in sizes), _ms(seconds))


_BESIDE = "Our time in ms, and in brackets `scaled_dot`'s as a multiple of it."
_PAIR_COLUMNS = [" x ".join(pair) for pair in PAIRS]


def _both_ways(w: jax.Array, recipe: mx.Recipe) -> Any:
    rows, columns = (treatments(x)[1] for x in (recipe.forward, recipe.input_gradient))
    return rounded(w, rows, columns, None, key=key_words(jax.random.key(0), w.ndim))


def _against_scaled_dot(work: Work) -> dict[str, float]:
    race = Race(work)
    return best_seconds(dict([*race.ours(), *race.scaled_dot()]), rounds=5)


def _beside(times: dict[str, float]) -> str:
    return f"{_ms(times['ours'])} ({times['scaled_dot'] / times['ours']:.1f})"


def _process(cores: int) -> Any:
    allowed = sorted(os.sched_getaffinity(0))[:cores]
    return multiprocessing.get_context("spawn").Pool(1, os.sched_setaffinity, (0, allowed))


def _one_turn(work: Work) -> float:
    return time_turn(_our_calls(work))


@functools.lru_cache(1)
def _our_calls(work: Work) -> Calls:
    return dict(Race(work).ours())["ours"]


@functools.lru_cache(2)
def _chain(*shapes: tuple[int, int]) -> Calls:
    @jax.jit
    def run(x: jax.Array, weights: list[mx.MXArray]) -> jax.Array:
        for w in weights:
            x = jnp.tanh(mx.scaled_matmul(x[:, : w.shape[1]], None, w, None, a_format="mxint8"))
        return x

    made = {shape: mx.quantize(normal(1, *shape) / 64, "mxfp4") for shape in set(shapes)}
    weights = [made[shape] for shape in shapes]
    copies = [jax.tree.map(jnp.copy, weights) for _ in range(-(-MEMORY_BYTES // size_of(weights)))]
    x = normal(0, 1, 8192)
    return [lambda weights=weights: run(x, weights).block_until_ready() for weights in copies]


def _chain_turn(*shapes: tuple[int, int]) -> float:
    return time_turn(_chain(*shapes))


def _time_and_peak(n: int) -> tuple[int, int, int, float]:
    def resident(field: str) -> int:
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    a, part = (
        mx.quantize(normal(seed, size, 8192), "mxfp4") for seed, size in enumerate((64, 512))
    )
    b = jax.block_until_ready([jnp.tile(x, (n // 512, 1)) for x in part])
    product: Callable[..., Any] = jax.jit(mx.scaled_matmul).lower(*a, *b).compile()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = resident("VmRSS")
    out = product(*a, *b).block_until_ready()
    peak = resident("VmHWM") - before
    np.testing.assert_array_equal(out[:, -512:], mx.scaled_matmul(*a, *part))
    calls = {"ours": [lambda: product(*a, *b).block_until_ready()]}
    return size_of(b), size_of(out), peak, best_seconds(calls, rounds=7)["ours"]


def _head(title: str, note: str, columns: list[str]) -> list[str]:
    return [f"\n## {title}\n\n{note}\n", _row(*columns), "|---" * len(columns) + "|"]


def _row(*cells: Any) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def _share(rate: float, memory_seconds: float) -> str:
    limit = MEMORY_BYTES / memory_seconds
    return f"{rate / limit:.0%} of {limit / 1e9:.1f} GB/s"


def _ms(seconds: float) -> str:
    return np.format_float_positional(seconds * 1e3, 3, fractional=False, trim="-")
