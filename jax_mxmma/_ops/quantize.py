"""`quantize` and `dequantize`."""

import functools
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike
from numpy.lib.array_utils import normalize_axis_index

from jax_mxmma._backends.xla import decoding, packing, scaling, searching
from jax_mxmma._core.formats import Format, scaled_format
from jax_mxmma._core.messages import one_of
from jax_mxmma._core.problem import K_MULTIPLE, UnsupportedError, round_up
from jax_mxmma._core.rounding import SCALE_RULES, Rounding
from jax_mxmma._ops import checks
from jax_mxmma._ops.mxarray import MXArray, check_leaves, format_of, join_blocked, parts_of
from jax_mxmma._rules import sharding
from jax_mxmma._rules.operand import refuse_gradient
from jax_mxmma._rules.quantize import rounded

# The bits of an array's parts, but for its elements.
_Scales = dict[str, jax.Array]


def quantize(
    x: ArrayLike,
    format: str,
    *,
    axis: int = -1,
    scale_rule: str = "floor",
    key: jax.Array | None = None,
    importance: ArrayLike | None = None,
    scale: ArrayLike | tuple[ArrayLike, ArrayLike | None] | None = None,
    implementation: str | None = None,
) -> MXArray:
    """Quantises `x` in blocks along `axis`.

    Elements round to nearest even and saturate. A block of zeros gets scale byte 0, and a block
    that holds NaN or infinity gets a NaN scale.

    Args:
      x: a float32, bfloat16 or float16 array.
      format: `mxfp8_e4m3` (or `mxfp8`), `mxfp8_e5m2`, `mxfp6_e2m3`, `mxfp6_e3m2`, `mxfp4`,
        `mxint8` or `nvfp4`; with float32 scales, `fp8_1x128`, `fp8_128x128`, `fp8_row` or
        `fp8_tensor`; or `int4`, `uint4`, `int8` or `uint8` followed by `_1x32`, `_1x64`, `_1x128`
        or `_row`. A group of integers gets a scale of the type of `x`, and a row a float32.
      axis: the axis that a product will contract.
      scale_rule: how a block's maximum becomes its scale: `floor` (the OCP rule), `ceil`, `rceil`
        or `even`. Only `rceil` never saturates and wastes no range. Wide scales ignore these.
        `search` tries several scales in any format, and keeps that with the least squared error.
      key: if given, elements round stochastically. Not with `search`.
      importance: for `search`, what each squared error is multiplied by, such as the mean square
        of the input that it meets. It is a vector along `axis`, or has the rank of `x` and
        broadcasts to it.
      scale: the scales to use, as `MXArray.scale` has them. For `nvfp4` it may be the pair
        `(scale, global_scale)`; otherwise the global scale follows from `x` as usual. For an
        unsigned format it is the pair `(scale, zero_point)`.
      implementation: as in `scaled_matmul`. Each gives the same bits. `search` and `scale` have no
        kernels, and run as `"xla"`.
    """
    x = checks.array("x", x, min_ndim=1)
    checks.wide_float("x", x)
    one_of("scale_rule", scale_rule, (*SCALE_RULES, "search"))
    if not isinstance(axis, numbers.Integral):
        raise TypeError(f"axis is {axis!r}; expected an integer")
    checks.backend(implementation)
    found, key = scaled_format(format).for_values(x.dtype), checks.random_key(key)
    axis = normalize_axis_index(axis, x.ndim, "axis")
    if importance is not None and scale_rule != "search":
        raise ValueError(f"importance was given with scale_rule {scale_rule!r}; expected 'search'")
    if scale is None and scale_rule != "search":
        rounding = Rounding(found, scale_rule, is_seeded=key is not None)
        return _quantize(x, key, rounding, axis, implementation)

    if implementation not in (None, "xla"):
        raise UnsupportedError(
            f"implementation is {implementation!r}, which has no kernel for searched or given "
            "scales; expected None or 'xla'"
        )
    if scale is None:
        if key is not None:
            raise ValueError("key was given with scale_rule 'search', which rounds to nearest")
        weights = None if importance is None else _read_importance(importance, x, axis)
        return _search(x, weights, found, axis, implementation)
    if scale_rule != "floor":
        raise ValueError(f"scale was given with scale_rule {scale_rule!r}; expected only one")
    found, given = _read_scale(scale, x, Rounding(scaled_format(format)).format, axis)
    if found.has_global_scale and not isinstance(scale, tuple):
        usual = _quantize(x, None, Rounding(found), axis, implementation)
        given["global_scale"] = usual.global_scale_bits
    return _round_under(x, given, key, found, axis)


def dequantize(q: MXArray, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """The values of `q`, in its logical shape. They are worked out in float32."""
    if not isinstance(q, MXArray):
        raise TypeError(f"q is a {type(q).__name__}; expected an MXArray")
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"dtype is {jnp.dtype(dtype)}; expected a floating-point type")
    check_leaves("q", q)
    joined = join_blocked(q)
    values = _dequantize(joined, jnp.dtype(dtype))
    return values if joined is q else values.reshape(q.shape)


def _read_importance(importance: object, x: jax.Array, axis: int) -> jax.Array:
    """The weights, with the rank of `x` and its whole length along `axis`."""
    weights = checks.array("importance", importance)
    if not jnp.issubdtype(weights.dtype, jnp.floating) and weights.dtype.kind not in "biu":
        raise TypeError(f"importance has dtype {weights.dtype}; expected real numbers")
    if weights.shape == (x.shape[axis],):
        weights = jnp.expand_dims(weights, [i for i in range(x.ndim) if i != axis])
    if weights.ndim != x.ndim or any(
        given not in (1, size) for given, size in zip(weights.shape, x.shape, strict=True)
    ):
        raise ValueError(
            f"importance has shape {weights.shape}; expected {(x.shape[axis],)}, or {x.shape} with "
            "any of its dimensions set to 1"
        )
    weights = weights.astype(jnp.float32)
    is_valid = jnp.all(jnp.isfinite(weights) & (weights >= 0))
    if not isinstance(is_valid, Tracer) and not is_valid:
        raise ValueError("importance holds a negative number, NaN or infinity; expected none")
    if weights.shape[axis] != x.shape[axis]:
        weights = jnp.repeat(weights, x.shape[axis], axis)
    return weights


def _read_scale(scale: object, x: jax.Array, format: Format, axis: int) -> tuple[Format, _Scales]:
    """The scales, and the row of `format`'s family that has their type."""
    second = "zero_point" if format.zero else "global_scale"
    pair = scale if isinstance(scale, tuple) else (scale, None)
    if len(pair) != 2 or (format.zero and pair[1] is None):
        count = len(scale) if isinstance(scale, tuple) else 1
        raise ValueError(f"scale has {count} parts; expected (scale, {second})")
    rows = x.shape[:axis] + x.shape[axis + 1 :]
    shape = (*rows, format.columns(format.stored_length(x.shape[axis])))
    # The constructor knows the forms that scales take, and what to say of any other.
    parts = {
        "data": jnp.zeros(shape, jnp.uint8),
        "scale": checks.array("scale", pair[0]),
        second: pair[1],
    }
    q = MXArray(**parts, format=format.name, shape=x.shape, axis=axis)
    return format_of(q), {name: x for name, x in parts_of(q).items() if name != "data"}


@functools.partial(jax.jit, static_argnums=(2, 3, 4), inline=True)
def _search(
    x: jax.Array,
    importance: jax.Array | None,
    format: Format,
    axis: int,
    implementation: str | None,
) -> MXArray:
    def run(x: jax.Array, importance: jax.Array | None) -> MXArray:
        q = _quantize(x, None, Rounding(format), axis, implementation)
        weights = None if importance is None else as_rows(lax.stop_gradient(importance), axis)
        start = _block_scales(parts_of(q), format)
        return assemble(x, axis, searching.search(as_rows(x, axis), start, weights), None)

    return sharded_like(run, refuse_gradient(x), importance)


@functools.partial(jax.jit, static_argnums=(3, 4), inline=True)
def _round_under(
    x: jax.Array, given: _Scales, key: jax.Array | None, format: Format, axis: int
) -> MXArray:
    def run(x: jax.Array, given: _Scales, key: jax.Array | None) -> MXArray:
        return assemble(x, axis, _block_scales(given, format), key)

    return sharded_like(run, refuse_gradient(x), given, key)


def as_rows(x: jax.Array, axis: int) -> jax.Array:
    return jnp.atleast_2d(jnp.moveaxis(x, axis, -1))


def _block_scales(given: _Scales, format: Format) -> scaling.BlockScales:
    return scaling.of(format, jax.tree.map(jnp.atleast_2d, given))


def assemble(
    x: jax.Array, axis: int, chosen: scaling.BlockScales, key: jax.Array | None
) -> MXArray:
    data, chosen = searching.round_under(as_rows(x, axis), chosen, key)
    return standing_for(x, axis, chosen.format, {"data": data} | chosen.parts)


def standing_for(
    x: jax.Array, axis: int, format: Format, parts: Mapping[str, jax.Array]
) -> MXArray:
    """The array that stands for `x`, from the parts of its rows, which may have more padding."""
    rows, length = x.shape[:axis] + x.shape[axis + 1 :], format.stored_length(x.shape[axis])
    sizes = {part.name: part.columns(length) for part in format.parts}
    cut = {name: y[..., : sizes[name]].reshape(*rows, sizes[name]) for name, y in parts.items()}
    return MXArray(**cut, format=format.name, shape=x.shape, axis=axis, dtype=x.dtype)


def sharded_like(run: Callable[..., MXArray], x: jax.Array, *others: Any) -> MXArray:
    """`run(x, *others)`, whose result is split over Explicit mesh axes as `x` is."""

    def out_specs(mesh: AbstractMesh) -> Any:
        whole = jax.tree.map(lambda y: jax.ShapeDtypeStruct(y.shape, y.dtype), (x, *others))
        sharded = NamedSharding(mesh, sharding.explicit_spec(x))
        return jax.tree.map(lambda leaf: leaf.spec, jax.eval_shape(run, *whole).shardings(sharded))

    return sharding.follow_explicit_axes(run, (x, *others), out_specs)


@functools.partial(jax.jit, static_argnums=(2, 3, 4), inline=True)
def _quantize(
    x: jax.Array, key: jax.Array | None, rounding: Rounding, axis: int, implementation: str | None
) -> MXArray:
    format, k = rounding.format, x.shape[axis]
    rows = x.shape[:axis] + x.shape[axis + 1 :]

    def run(x: jax.Array, key: jax.Array | None) -> MXArray:
        seeds = None
        if key is not None:
            seeds = jnp.atleast_2d(jax.random.bits(key, (*rows, -(-k // rounding.run)), jnp.uint32))
            seeds = packing.pad_last(seeds, round_up(k, K_MULTIPLE) // rounding.run)
        if axis == x.ndim - 2:
            _, q = rounded(x, None, rounding, implementation, columns_seeds=seeds)
        else:
            q, _ = rounded(as_rows(x, axis), rounding, None, implementation, rows_seeds=seeds)
        assert q is not None
        return standing_for(x, axis, format, q.parts)

    return sharded_like(run, x, key)


@functools.partial(jax.jit, static_argnums=1, inline=True)
def _dequantize(q: MXArray, dtype: np.dtype[Any]) -> jax.Array:
    def run(q: MXArray) -> jax.Array:
        format, k = format_of(q), q.shape[q.axis]
        # A loop that also sliced or gathered the parts would not be vectorised.
        parts = jax.tree.map(decoding.in_one_loop, parts_of(q))
        data = packing.pad_last(parts["data"], format.columns(round_up(k, format.run)))
        values = decoding.values(parts | {"data": data}, format)[..., :k]
        if jnp.finfo(dtype).maxexp >= jnp.finfo(q.dtype).maxexp and dtype.itemsize < 4:
            # No input lay beyond this type's range, so only rounding can have led there.
            limit, size = float(jnp.finfo(dtype).max), jnp.abs(values)
            is_carried = (size > limit) & (size / 2 <= limit)
            values = jnp.where(is_carried, jnp.copysign(limit, values), values)
        return jnp.moveaxis(decoding.unfused(values.astype(dtype)), -1, q.axis)

    def out_spec(mesh: AbstractMesh) -> PartitionSpec:
        labels = sharding.label_blocked(q.shape, q.axis)
        spec = sharding.explicit_spec(q.data_bits)
        stored = (*labels[: q.axis], *labels[q.axis + 1 :], "k"), spec
        sizes = dict(zip(labels, q.shape, strict=True))
        return sharding.spec_of(labels, sharding.assign_axes(mesh, [stored], sizes))

    return sharding.follow_explicit_axes(run, (q,), out_spec)
