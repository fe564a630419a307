"""Quantising under one global scale for all the matrices of a module, which servers may then join.

It is a power of two, so it inverts exactly, and block scales can move under another unrounded.
A matrix's bound is the largest value that its global scale allows.
"""

import functools
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.sharding import PartitionSpec

from jax_mxmma._backends.xla import packing, scaling, searching
from jax_mxmma._core.formats import F32, Format
from jax_mxmma._core.layer_names import module_of
from jax_mxmma._core.rounding import Rounding
from jax_mxmma._ops.mxarray import MXArray, parts_of
from jax_mxmma._ops.quantize import as_rows, assemble, sharded_like, standing_for
from jax_mxmma._rules import sharding, two_passes

# A matrix whose own bound is within this share of its module's always takes the module's.
_NEAR = 2.0**-4
# Below this share of the bound, typical blocks have subnormal scales with too few bits.
_LEAST_MEAN = 2.0**-17


def may_be_joined(names: Collection[str]) -> bool:
    """A lone weight in no module has nothing to share a scale with, now or in a later call."""
    return len(names) > 1 or any(map(module_of, names))


def choose_bounds(
    weights: Mapping[str, Any], axes: Mapping[str, int], format: Format
) -> dict[str, Any]:
    """A bound for each matrix of each weight, as `[..., 1, 1]`, given their blocked axes.

    A matrix keeps its own where that of its module would cost it precision.
    """
    bounds = {
        name: _on_host(_own_bound(x, axes[name] % x.ndim, format)) for name, x in weights.items()
    }
    keys = {name: (module_of(name), own.shape) for name, own in bounds.items()}
    largest: dict[object, Any] = {}
    for name, own in bounds.items():
        other = largest.get(keys[name], own)
        largest[keys[name]] = _numpy_for(own, other).maximum(own, other)

    for name, own in bounds.items():
        bounds[name] = shared = largest[keys[name]]
        is_far = own < shared * _NEAR
        if isinstance(is_far, Tracer) or is_far.any():
            mean = _on_host(_mean(weights[name], axes[name] % weights[name].ndim))
            is_kept = is_far & (own > 0) & (mean < shared * _LEAST_MEAN)
            bounds[name] = _numpy_for(is_kept).where(is_kept, own, shared)
    return bounds


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def quantize_under(
    x: jax.Array, bound: jax.Array, format: Format, axis: int, scale_rule: str
) -> MXArray:
    """`quantize`, under the global scales of `bound`."""
    axis %= x.ndim

    def run(x: jax.Array, bound: jax.Array) -> MXArray:
        rounding = Rounding(format, "floor" if scale_rule == "search" else scale_rule)
        matrices, direction = _matrices(x, axis)
        parts = two_passes.rounded_under(matrices, bound, direction, rounding).parts
        q = standing_for(x, axis, format, parts)
        if scale_rule != "search":
            return q
        start = scaling.of(format, parts_of(q))
        return assemble(x, axis, searching.search(as_rows(x, axis), start, None), None)

    return sharded_like(run, x, bound)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _own_bound(x: jax.Array, axis: int, format: Format) -> jax.Array:
    unit = format.element.largest * format.parts[1].element.largest

    def run(x: jax.Array) -> jax.Array:
        peak = two_passes.peak_of(*_matrices(x, axis), Rounding(format))
        least = jnp.maximum(peak / unit, 2.0**-126)
        bits = packing.magnitude_bits(least) + packing.MANTISSA_MASK
        bound = packing.from_bits(bits & ~packing.MANTISSA_MASK) * unit
        return jnp.where(peak > 0, jnp.minimum(bound, F32.largest), 0)

    return sharding.follow_explicit_axes(run, (x,), lambda _: PartitionSpec())


@functools.partial(jax.jit, static_argnums=1)
def _mean(x: jax.Array, axis: int) -> jax.Array:
    def run(x: jax.Array) -> jax.Array:
        return jnp.abs(_matrices(x, axis)[0]).mean((-2, -1), jnp.float32, keepdims=True)

    return sharding.follow_explicit_axes(run, (x,), lambda _: PartitionSpec())


def _matrices(x: jax.Array, axis: int) -> tuple[jax.Array, str]:
    """`x` as the kernels take it, and the direction of its blocks there."""
    return (x, "columns") if axis == x.ndim - 2 else (as_rows(x, axis), "rows")


def _on_host(x: jax.Array) -> jax.Array | np.ndarray:
    """The matrices of a module may be on different devices."""
    return x if isinstance(x, Tracer) or not x.is_fully_addressable else np.asarray(x)


def _numpy_for(*arrays: Any) -> Any:
    return np if all(isinstance(x, np.ndarray) for x in arrays) else jnp
