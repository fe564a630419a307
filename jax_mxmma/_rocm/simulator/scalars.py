"""Scalars as bit patterns, named as in MLIR, and their values.

XLA's threads flush subnormals, so float32 subnormals never pass through the FPU here: they are
converted by way of integers, and all arithmetic is in float64.
"""

import functools
import math
import re

import ml_dtypes
import numpy as np

_SMALL_FLOATS = {
    "f4E2M1FN": ml_dtypes.float4_e2m1fn,
    "f6E2M3FN": ml_dtypes.float6_e2m3fn,
    "f6E3M2FN": ml_dtypes.float6_e3m2fn,
    "f8E4M3FN": ml_dtypes.float8_e4m3fn,
    "f8E5M2": ml_dtypes.float8_e5m2,
    "f8E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "f8E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
}
_SMALLEST_F32 = 2.0**-149


@functools.cache
def width(scalar: str) -> int:
    return int(re.findall(r"\d+", scalar)[0])


def is_integer(scalar: str) -> bool:
    return scalar[0] in "iu"


@functools.cache
def container(bits: int) -> np.dtype:
    """The narrowest unsigned type that holds `bits` bits."""
    return np.min_scalar_type((1 << bits) - 1)


def wrap(integers: np.ndarray, bits: int) -> np.ndarray:
    """The lowest `bits` bits."""
    codes = integers.astype(container(bits), copy=False)
    return codes if bits == 8 * codes.itemsize else codes & ((1 << bits) - 1)


def signed(codes: np.ndarray, bits: int) -> np.ndarray:
    """Two's complement codes as int64."""
    if bits == 8 * codes.itemsize:
        return codes.view(f"i{codes.itemsize}").astype(np.int64, copy=False)
    return codes.astype(np.int64) << (64 - bits) >> (64 - bits)


def regroup(codes: np.ndarray, bits: int, new_bits: int) -> np.ndarray:
    """Cuts the last axis, read as one little-endian string of bits, into pieces of another size."""
    if bits == new_bits:
        return codes
    if bits == 8 * codes.itemsize and new_bits == 8 * container(new_bits).itemsize:
        return np.ascontiguousarray(codes).view(container(new_bits))
    lanes = codes.shape[:-1]
    if bits % new_bits == 0:
        shifts = np.arange(0, bits, new_bits, dtype=codes.dtype)
        return wrap(codes[..., None] >> shifts, new_bits).reshape(*lanes, -1)
    if new_bits % bits == 0:
        pieces = codes.reshape(*lanes, -1, new_bits // bits).astype(container(new_bits))
        shifted = (pieces[..., i] << (i * bits) for i in range(new_bits // bits))
        return functools.reduce(np.bitwise_or, shifted)
    common = math.gcd(bits, new_bits)
    return regroup(regroup(codes, bits, common), common, new_bits)


@functools.cache
def _table(scalar: str) -> np.ndarray:
    codes = np.arange(1 << width(scalar), dtype=np.uint8)
    if scalar == "f8E8M0FNU":
        return np.where(codes == 255, np.nan, np.ldexp(1.0, codes.astype(int) - 127))
    return codes.view(_SMALL_FLOATS[scalar]).astype(np.float64)


def decode(codes: np.ndarray, scalar: str) -> np.ndarray:
    """The values as float64. An integer type is signed unless it is spelt like `ui8`."""
    if is_integer(scalar):
        return (codes if scalar[0] == "u" else signed(codes, width(scalar))).astype(np.float64)
    if width(scalar) <= 8:
        return _table(scalar).take(codes)
    if scalar in ("f16", "f64"):
        return codes.view(f"f{codes.itemsize}").astype(np.float64)
    if scalar == "bf16":
        codes = codes.astype(np.uint32) << 16
    values = codes.view(np.float32).astype(np.float64)
    magnitude = codes & 0x7FFFFFFF
    if (subnormal := magnitude - np.uint32(1) < 0x7FFFFF).any():
        sign = np.where(codes >> 31, -1.0, 1.0)
        values = np.where(subnormal, sign * magnitude * _SMALLEST_F32, values)
    return values


def encode(values: np.ndarray, scalar: str) -> np.ndarray:
    """Rounds float64 values to a float type, to nearest even."""
    if scalar in ("f16", "f64"):
        return values.astype(f"f{width(scalar) // 8}").view(container(width(scalar)))
    codes = values.astype(np.float32).view(np.uint32)
    magnitude = np.abs(values)
    if (subnormal := (magnitude < 2.0**-126) & (magnitude > 0)).any():
        steps = np.rint(np.where(subnormal, magnitude, 0) / _SMALLEST_F32).astype(np.uint32)
        codes = np.where(subnormal, codes & 0x80000000 | steps, codes)
    if scalar == "f32":
        return codes
    narrow = ml_dtypes.bfloat16 if scalar == "bf16" else _SMALL_FLOATS[scalar]
    return codes.view(np.float32).astype(narrow).view(container(width(scalar)))
