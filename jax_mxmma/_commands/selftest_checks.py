"""What `selftest` runs. Each check takes a `Runner`, and returns its worst error."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jax_mxmma._core.formats import FORMATS, INTEGER_FORMATS, SCALED_FORMATS, Format, scaled_format
from jax_mxmma._ops.dot_general import dot_general
from jax_mxmma._ops.experts import gather_matmul, grouped_matmul, ragged_dot
from jax_mxmma._ops.matmul import scaled_matmul
from jax_mxmma._ops.mxarray import MXArray
from jax_mxmma._ops.quantize import quantize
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
    beforehand = functools.partial(_scaled, config=KernelConfig(expand="both"))
    yield check(f"mxint8 x {fp4}, expanded first", beforehand, FORMATS["mxint8"], fp4)
    for name in ("float16", "bfloat16", "float8_e4m3fn", "int8", "int4"):
        yield check(f"2:4 sparse {name}", _sparse, FORMATS[name], FORMATS[name])
    for a, b in ((wide, fp4), (fp8, fp4), (wide, FORMATS["uint4_1x128"])):
        yield check(f"experts, {a} x {b}", _experts, a, b)


def against(other: Runner) -> Iterator[Check]:
    """Whatever rounds its operands is held to another implementation, which gives the same bits."""
    for name in (*(x.name for x in _FLOATS), "int8_row"):
        yield Check(f"quantize to {name}", None, functools.partial(_quantizing, name, other))
    dense = [(name, False) for name in ("mxfp8", "mxfp4", "nvfp4", "fp8_blockwise")]
    for name, has_experts in [*dense, ("mxfp8", True)]:
        format = scaled_format(name.replace("blockwise", "1x128"))
        error = functools.partial(_training, name, has_experts, other)
        yield Check(f"training step, {name}{', experts' * has_experts}", (format, format), error)


def _worst(out: np.ndarray, a: np.ndarray, b: np.ndarray) -> float:
    return np.max(np.abs(out - a @ b.mT) / (np.abs(a) @ np.abs(b).mT))


def _with_formats(call: Callable[..., Any], a: Format, b: Format) -> Callable[..., Any]:
    return functools.partial(call, a_format=a.family if a.scale else None, b_format=b.family)


def _scaled(a: Format, b: Format, runner: Runner, config: KernelConfig | None = None) -> float:
    rng, errors = np.random.default_rng(0), []
    multiply = functools.partial(_with_formats(scaled_matmul, a, b), config=config)
    for m in _ROWS:
        *left, a_values = _random_operand(rng, a, (m, _K))
        *right, b_values = _random_operand(rng, b, (_COLUMNS, _K))
        out = runner.run(multiply, *left, *right)
        errors.append(_worst(out, a_values, b_values))
    return np.max(errors)


def _sparse(a: Format, b: Format, runner: Runner) -> float:
    rng, errors = np.random.default_rng(0), []
    for m in _ROWS:
        dense, _, a_values = _random_operand(rng, a, (m, _K))
        kept, _, kept_values = _random_operand(rng, b, (_COLUMNS, _K // 2))
        positions = np.sort(rng.random((_COLUMNS, _K // 4, 4)).argsort()[..., :2])
        b_values = np.zeros((_COLUMNS, _K // 4, 4))
        np.put_along_axis(b_values, positions, kept_values.reshape(positions.shape), -1)
        out = runner.run(sparse_matmul, dense, kept, pack(positions.reshape(_COLUMNS, -1), 2))
        errors.append(_worst(out, a_values, b_values.reshape(_COLUMNS, _K)))
    return np.max(errors)


def _experts(a: Format, b: Format, runner: Runner) -> float:
    rng = np.random.default_rng(0)
    *left, a_values = _random_operand(rng, a, (len(_GROUPS), _K))
    *right, b_values = _random_operand(rng, b, (len(_SIZES), _COLUMNS, _K))
    rows = jax.tree.map(lambda x: x[:, None], left)
    grouped = runner.run(_with_formats(grouped_matmul, a, b), *left, *right, _SIZES)
    gathered = runner.run(_with_formats(gather_matmul, a, b), *rows, *right, _GROUPS)
    return _worst(np.stack([grouped[:, None], gathered]), a_values[:, None], b_values[_GROUPS])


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


def _random_operand(
    rng: np.random.Generator, format: Format, shape: tuple[int, ...]
) -> tuple[np.ndarray | MXArray, np.ndarray | None, np.ndarray]:
    """Data, scales that differ in every block, and the values that they stand for.

    Data with a zero comes as one `MXArray`, which holds its scales too.
    """
    element = format.element
    if element.bits > 8:
        elements = rng.normal(size=shape).astype(element.dtype)
    else:
        finite = np.flatnonzero(np.isfinite(element.values())).astype(np.uint8)
        elements = rng.choice(finite, shape).view(element.dtype)
    values = elements.astype(np.float64) * 2.0**format.shift
    if format.scale is None:
        return elements, None, values
    *rows, k = shape
    scale = rng.uniform(0.05, 20, (*rows, format.blocks(k))).astype(format.scale.dtype)
    data = pack(elements.view(np.uint8), element.bits)

    def for_each(x: np.ndarray) -> np.ndarray:
        return np.repeat(x.astype(np.float64), format.block or k, -1)[..., :k]

    values *= for_each(scale)
    if format.zero is None:
        return data, scale, values
    zero = rng.integers(1 << element.bits, size=scale.shape).astype(format.zero.dtype)
    if format.has_offset:
        zero *= -scale
    values += for_each(zero) if format.has_offset else -for_each(zero) * for_each(scale)
    part: dict[str, Any] = {format.parts[2].name: zero}
    return MXArray(data, scale, format=format.family, shape=shape, **part), None, values


def pack(codes: np.ndarray, bits: int) -> np.ndarray:
    stream = np.unpackbits(codes.astype(np.uint8)[..., None], -1, count=bits, bitorder="little")
    return np.packbits(stream.reshape(*codes.shape[:-1], -1), -1, bitorder="little")
