"""What `selftest` runs. Each check takes a `Runner`, and returns its worst error."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jax_mxmma._commands.selftest_operands import pack, random_array, random_operand
from jax_mxmma._core.formats import FORMATS, INTEGER_FORMATS, SCALED_FORMATS, Format, scaled_format
from jax_mxmma._core.recipes import Recipe
from jax_mxmma._ops.dot_general import dot_general
from jax_mxmma._ops.experts import gather_matmul, grouped_matmul, ragged_dot
from jax_mxmma._ops.matmul import scaled_matmul
from jax_mxmma._ops.quantize import dequantize, quantize
from jax_mxmma._ops.sparse import sparse_matmul
from jax_mxmma._rocm.config import KernelConfig

_ROWS, _COLUMNS, _K = (1, 45, 150), 70, 416
_SIZES = np.array([33, 0, 12], np.int32)
_LINEAR = (((1,), (0,)), ((), ()))
_GROUPS = np.repeat(np.arange(len(_SIZES)), _SIZES)
_FLOATS = [x for x in SCALED_FORMATS.values() if x.name not in INTEGER_FORMATS]
# Between them they have each element, each group, each type of scale and each kind of zero.
_INTEGERS = ("int4_1x32_f16", "uint4_1x128", "uint8_1x64_bf16_offset", "int8_row")


@dataclasses.dataclass(frozen=True)
class Runner:
    device: jax.Device
    implementation: str

    def run(self, call: Callable[..., Any], *arrays: Any) -> Any:
        compiled = jax.jit(functools.partial(call, implementation=self.implementation))
        return jax.device_get(compiled(*jax.device_put(arrays, self.device)))


@dataclasses.dataclass(frozen=True)
class Check:
    """`formats` are those of a product's operands, and None where no bit may differ."""

    name: str
    formats: tuple[Format, Format] | None
    error: Callable[[Runner], float]


def against_float64() -> Iterator[Check]:
    def check(name: str, error: Callable[..., float], a: Format, b: Format) -> Check:
        return Check(name, (a, b), functools.partial(error, a, b))

    wide, fp8, fp4 = (FORMATS[name] for name in ("bfloat16", "mxfp8_e4m3", "mxfp4"))
    pairs = [(a, b) for b in _FLOATS for a in (b, wide)] + [(wide, FORMATS[x]) for x in _INTEGERS]
    for a, b in [*pairs, (fp8, fp4), (FORMATS["int8_row"],) * 2]:
        yield check(f"{a} x {b}", _scaled, a, b)
    for a, b in ((FORMATS["float32"], fp4), (FORMATS["float16"], fp8)):
        yield check(f"{a} x {b}", _scaled, a, b)
    # Waves and workgroups share long sums, and these rows of scales are no whole words.
    long = functools.partial(_scaled, rows=(7, 16, 100), k=2880)
    for a, b in ((wide, fp4), (fp8, fp4)):
        yield check(f"{a} x {b}, long sums", long, a, b)
    # Kernels have paths of their own for sums that would leave float32's range on the way.
    extreme = functools.partial(_scaled, rows=_ROWS[:2], sizes=(2.0**120, 2.0**-100))
    for a, b in ((fp4, fp4), (wide, fp4), (wide, FORMATS["fp8_1x128"])):
        yield check(f"{a} x {b}, extreme values", extreme, a, b)
    beforehand = functools.partial(_scaled, config=KernelConfig(expand="both"))
    yield check(f"mxint8 x {fp4}, expanded first", beforehand, FORMATS["mxint8"], fp4)
    for name in ("float16", "bfloat16", "float8_e4m3fn", "int8", "int4"):
        yield check(f"2:4 sparse {name}", _sparse, FORMATS[name], FORMATS[name])
    nvfp4, floats, integers = (FORMATS[name] for name in ("nvfp4", "fp8_1x128", "uint4_1x128"))
    for a, b in ((wide, fp4), (fp8, fp4), (floats, floats), (wide, integers)):
        yield check(f"experts, {a} x {b}", _experts, a, b)
    for b in (fp4, nvfp4, floats, integers):
        yield check(f"across blocks, {wide} x {b}", _across, wide, b)
    yield check(f"experts across blocks, {wide} x {fp4}", _experts_across, wide, fp4)
    for b in (fp8, integers):
        yield check(f"attention over a cache of {b}", _attention, wide, b)


def against(other: Runner) -> Iterator[Check]:
    """Whatever rounds its operands is held to another implementation, which gives the same bits."""
    for name in (*(x.name for x in _FLOATS), "int8_row"):
        yield Check(f"quantize to {name}", None, functools.partial(_quantizing, name, other))
    for a, b in (("mxfp8", "mxfp4"), ("nvfp4", "nvfp4"), ("fp8_1x128", "fp8_1x128")):
        formats = scaled_format(a), scaled_format(b)
        error = functools.partial(_quantizing_inputs, *formats, other)
        yield Check(f"a_format={a} x {b}", formats, error)
    dense = [(name, False) for name in ("mxfp8", "mxfp4", "nvfp4", "fp8_blockwise")]
    for name, has_experts in [*dense, ("mxfp8", True), ("nvfp4", True)]:
        format = scaled_format(name.replace("blockwise", "1x128"))
        error = functools.partial(_training, name, has_experts, other)
        yield Check(f"training step, {name}{', experts' * has_experts}", (format, format), error)


def _worst(out: np.ndarray, a: np.ndarray, b: np.ndarray) -> float:
    return np.max(np.abs(out - a @ b.mT) / (np.abs(a) @ np.abs(b).mT))


def _with_formats(call: Callable[..., Any], a: Format, b: Format) -> Callable[..., Any]:
    return functools.partial(call, a_format=a.family if a.scale else None, b_format=b.family)


def _scaled(
    a: Format,
    b: Format,
    runner: Runner,
    config: KernelConfig | None = None,
    rows: tuple[int, ...] = _ROWS,
    k: int = _K,
    sizes: tuple[float, float] = (1, 1),
) -> float:
    rng, errors = np.random.default_rng(0), []
    multiply = functools.partial(_with_formats(scaled_matmul, a, b), config=config)
    for m in rows:
        *left, a_values = random_operand(rng, a, (m, k), sizes[0])
        *right, b_values = random_operand(rng, b, (_COLUMNS, k), sizes[1])
        out = runner.run(multiply, *left, *right)
        errors.append(_worst(out, a_values, b_values))
    return np.max(errors)


def _sparse(a: Format, b: Format, runner: Runner) -> float:
    rng, errors = np.random.default_rng(0), []
    for m in _ROWS:
        dense, _, a_values = random_operand(rng, a, (m, _K))
        kept, _, kept_values = random_operand(rng, b, (_COLUMNS, _K // 2))
        positions = np.sort(rng.random((_COLUMNS, _K // 4, 4)).argsort()[..., :2])
        b_values = np.zeros((_COLUMNS, _K // 4, 4))
        np.put_along_axis(b_values, positions, kept_values.reshape(positions.shape), -1)
        out = runner.run(sparse_matmul, dense, kept, pack(positions.reshape(_COLUMNS, -1), 2))
        errors.append(_worst(out, a_values, b_values.reshape(_COLUMNS, _K)))
    return np.max(errors)


def _experts(a: Format, b: Format, runner: Runner) -> float:
    rng = np.random.default_rng(0)
    *left, a_values = random_operand(rng, a, (len(_GROUPS), _K))
    *right, b_values = random_operand(rng, b, (len(_SIZES), _COLUMNS, _K))
    rows = jax.tree.map(lambda x: x[:, None], left)
    grouped = runner.run(_with_formats(grouped_matmul, a, b), *left, *right, _SIZES)
    gathered = runner.run(_with_formats(gather_matmul, a, b), *rows, *right, _GROUPS)
    return _worst(np.stack([grouped[:, None], gathered]), a_values[:, None], b_values[_GROUPS])


def _exact_dot(numbers: Any) -> Callable[..., Any]:
    options = {"dimension_numbers": numbers, "preferred_element_type": np.float32}
    return functools.partial(dot_general, recipe=Recipe(), **options)


def _across(a: Format, b: Format, runner: Runner) -> float:
    rng, errors = np.random.default_rng(0), []
    for m in _ROWS[:2]:
        x, _, a_values = random_operand(rng, a, (m, _COLUMNS))
        q, b_values = random_array(rng, b, (_COLUMNS, _K))
        errors.append(_worst(runner.run(_exact_dot(_LINEAR), x, q), a_values, b_values.T))
    return np.max(errors)


def _experts_across(a: Format, b: Format, runner: Runner) -> float:
    rng = np.random.default_rng(0)
    x, _, a_values = random_operand(rng, a, (len(_GROUPS), _COLUMNS))
    q, b_values = random_array(rng, b, (len(_SIZES), _COLUMNS, _K))
    dot = functools.partial(ragged_dot, preferred_element_type=np.float32, recipe=Recipe())
    out = runner.run(dot, x, q, _SIZES)
    return _worst(out[:, None], a_values[:, None], b_values[_GROUPS].mT)


def _attention(a: Format, b: Format, runner: Runner) -> float:
    """Both products with a cache, whose heads lie behind its positions."""
    rng, errors, (positions, heads, size) = np.random.default_rng(0), [], (75, 3, 128)
    cache, values = random_array(rng, b, (positions, heads, size))
    for axis, b_values in ((2, values.transpose(1, 0, 2)), (0, values.transpose(1, 2, 0))):
        x, _, a_values = random_operand(rng, a, (heads, 2, cache.shape[axis]))
        out = runner.run(_exact_dot((((2,), (axis,)), ((0,), (1,)))), x, cache)
        errors.append(_worst(out, a_values, b_values))
    return np.max(errors)


def _quantizing_inputs(a: Format, b: Format, other: Runner, runner: Runner) -> float:
    def rounded(x: jax.Array, implementation: str) -> jax.Array:
        return dequantize(quantize(x, a.name, implementation=implementation))

    rng, errors = np.random.default_rng(0), []
    multiply = functools.partial(scaled_matmul, a_format=a.name)
    for m in (1, 12):
        x, _, _ = random_operand(rng, FORMATS["bfloat16"], (m, _K))
        q, b_values = random_array(rng, b, (_COLUMNS, _K))
        out = runner.run(multiply, x, None, q, None)
        errors.append(_worst(out, other.run(rounded, x).astype(np.float64), b_values))
    return np.max(errors)


def _quantizing(format: str, other: Runner, runner: Runner) -> float:
    """The share of bytes that differ."""

    def both_ways(x: jax.Array, key: jax.Array, implementation: str) -> Any:
        rounded = functools.partial(quantize, x, format, implementation=implementation)
        return jax.tree.leaves([rounded(), rounded(axis=0, scale_rule="rceil", key=key)])

    rng = np.random.default_rng(0)
    x = rng.normal(size=(_COLUMNS, _K)) * np.exp2(rng.integers(-9, 9, (_COLUMNS, 1)))
    x[3], x[40, 7], x[41, 300] = 0, np.nan, -np.inf
    results = (each.run(both_ways, np.float32(x), jax.random.key(0)) for each in (runner, other))
    ours, theirs = (np.concatenate([x.view(np.uint8) for x in each], None) for each in results)
    return float(np.mean(ours != theirs))


def _training(recipe: str, has_experts: bool, other: Runner, runner: Runner) -> float:
    def step(x: jax.Array, w: jax.Array, g: jax.Array, key: jax.Array, **options: Any) -> Any:
        options |= {"recipe": recipe, "key": key}
        if has_experts:
            dot = functools.partial(ragged_dot, group_sizes=_SIZES, **options)
        else:
            dot = functools.partial(dot_general, dimension_numbers=_LINEAR, **options)
        out, backward = jax.vjp(dot, x, w)
        return out, *backward(g)

    rng, rows, stack = np.random.default_rng(0), len(_GROUPS), (len(_SIZES),) * has_experts
    shapes = (rows, _K), (*stack, _K, _COLUMNS), (rows, _COLUMNS)
    arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]
    results = (each.run(step, *arrays, jax.random.key(0)) for each in (runner, other))
    # Products of standard normal values are about 1 in size, so their count stands for their sum.
    pairs = zip(*results, (_K, _COLUMNS, rows), strict=True)
    return np.max([np.max(np.abs(ours - theirs)) / count for ours, theirs, count in pairs])
