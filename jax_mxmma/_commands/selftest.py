"""Checks every format on this machine's devices against float64."""

import argparse
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jax_mxmma._backends import rocm, rocm_plugin
from jax_mxmma._backends.table import IMPLEMENTATIONS
from jax_mxmma._core.formats import E3M2, E4M3, E5M2, PLAIN_FORMATS, SCALED_FORMATS, Format
from jax_mxmma._ops.matmul import scaled_matmul
from jax_mxmma._ops.sparse import sparse_matmul
from jax_mxmma._rocm.hardware.chips import chip_name

_ROWS, _COLUMNS, _K = (1, 45), 70, 416

# A call that takes `implementation`, its arrays, and the float64 values of its two operands.
_Case = tuple[Callable[..., jax.Array], tuple[Any, ...], np.ndarray, np.ndarray]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--implementation",
        choices=[name for name in IMPLEMENTATIONS if name],
        help="by default native on CPUs and AMD GPUs, and xla elsewhere",
    )


def run(arguments: argparse.Namespace) -> int:
    if reason := rocm_plugin.failure():
        print(f"FAILED: {reason}\nTo check the CPU alone, set JAX_PLATFORMS=cpu")
        return 1
    failures = 0
    for device in _devices():
        has_kernels = device.platform == "cpu" or device in rocm.devices()
        implementation = arguments.implementation or ("native" if has_kernels else "xla")
        print(f"{device} ({device.device_kind}), {implementation}: worst error / sum(|a| |b|)")
        for name, a, b, make_case in _cases():
            bound = error_bound(device, a, b)
            error = np.max([_error(make_case(a, b, m), device, implementation) for m in _ROWS])
            passed = error <= bound
            print(f"  {name:<36} {error:8.1e}  {'ok' if passed else f'FAILED, above {bound}'}")
            failures += not passed
    print(f"{failures} checks FAILED" if failures else "all checks passed")
    return int(failures > 0)


def error_bound(device: jax.Device, a: Format, b: Format) -> float:
    """As a fraction of `sum(|a| |b|)`."""
    if a.is_plain_integer:
        return 0
    # gfx950 cuts narrow products to 13 bits below the largest of each eight. The rest of FP6 and
    # FP4 span too few bits to lose any, and against a wider type FP8 is expanded first.
    elements = {a.element, b.element}
    is_narrow = max(element.bits for element in elements) <= 8
    is_cut = is_narrow and (elements & {E4M3, E5M2} or elements == {E3M2})
    is_gfx950 = device in rocm.devices() and chip_name(device.compute_capability) == "gfx950"
    return 1e-3 if is_cut and is_gfx950 else 1e-5


def _devices() -> list[jax.Device]:
    """One CPU and every accelerator. `JAX_PLATFORMS` may omit the CPU, or make it the default."""
    devices = [device for device in jax.local_devices() if device.platform != "cpu"]
    with contextlib.suppress(RuntimeError):
        devices.insert(0, jax.local_devices(backend="cpu")[0])
    return list(dict.fromkeys(devices + rocm.devices()))


def _cases() -> Iterator[tuple[str, Format, Format, Callable[[Format, Format, int], _Case]]]:
    for b in SCALED_FORMATS.values():
        for a in (b, PLAIN_FORMATS["bfloat16"]):
            yield f"{a} x {b}", a, b, _scaled_case
    yield "mxfp8_e4m3 x mxfp4", SCALED_FORMATS["mxfp8_e4m3"], SCALED_FORMATS["mxfp4"], _scaled_case
    for name in ("float16", "bfloat16", "float8_e4m3fn", "int8", "int4"):
        yield f"2:4 sparse {name}", PLAIN_FORMATS[name], PLAIN_FORMATS[name], _sparse_case


def _error(case: _Case, device: jax.Device, implementation: str) -> float:
    call, arrays, a, b = case
    out = call(*jax.device_put(arrays, device), implementation=implementation)
    return np.max(np.abs(np.asarray(out) - a @ b.T) / (np.abs(a) @ np.abs(b).T))


def _scaled_case(a: Format, b: Format, m: int) -> _Case:
    rng = np.random.default_rng(m)
    *left, a_values = _random_operand(rng, a, (m, _K))
    *right, b_values = _random_operand(rng, b, (_COLUMNS, _K))
    call = functools.partial(scaled_matmul, a_format=a.name if a.scale else None, b_format=b.name)
    return call, (*left, *right), a_values, b_values


def _sparse_case(a: Format, b: Format, m: int) -> _Case:
    rng = np.random.default_rng(m)
    dense, _, a_values = _random_operand(rng, a, (m, _K))
    kept, _, kept_values = _random_operand(rng, b, (_COLUMNS, _K // 2))
    positions = np.sort(rng.random((_COLUMNS, _K // 4, 4)).argsort()[..., :2])
    b_values = np.zeros((_COLUMNS, _K // 4, 4))
    np.put_along_axis(b_values, positions, kept_values.reshape(positions.shape), -1)
    index = _pack(positions.reshape(_COLUMNS, -1), 2)
    return sparse_matmul, (dense, kept, index), a_values, b_values.reshape(_COLUMNS, _K)


def _random_operand(
    rng: np.random.Generator, format: Format, shape: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray | None, np.ndarray]:
    """Data, scales that differ in every block, and the values that they stand for."""
    element = format.element
    if element.bits > 8:
        elements = rng.normal(size=shape).astype(element.dtype)
    else:
        finite = np.flatnonzero(np.isfinite(element.values())).astype(np.uint8)
        elements = rng.choice(finite, shape).view(element.dtype)
    values = elements.astype(np.float64) * 2.0**format.shift
    if format.scale is None:
        return elements, None, values
    scale = rng.uniform(0.05, 20, (shape[0], format.blocks(shape[1]))).astype(format.scale.dtype)
    values *= np.repeat(scale.astype(np.float64), format.block, -1)
    return _pack(elements.view(np.uint8), element.bits), scale, values


def _pack(codes: np.ndarray, bits: int) -> np.ndarray:
    stream = np.unpackbits(codes.astype(np.uint8)[..., None], -1, count=bits, bitorder="little")
    return np.packbits(stream.reshape(len(codes), -1), -1, bitorder="little")
