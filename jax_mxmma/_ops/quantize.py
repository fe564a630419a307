"""`quantize` and `dequantize`."""

import dataclasses
import functools
import numbers
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike
from numpy.lib.array_utils import normalize_axis_index

from jax_mxmma._backends import cpu, xla_blocks
from jax_mxmma._core import packing
from jax_mxmma._core.formats import E8M0, SCALED_FORMATS, Format, scaled_format
from jax_mxmma._ops import checks
from jax_mxmma._ops.mxarray import MXArray, check_leaves
from jax_mxmma._rules import sharding
from jax_mxmma._rules.primitive import define_primitive
from jax_mxmma._rules.product import NO_GRADIENT, Operand


def quantize(
    x: ArrayLike,
    format: str,
    *,
    axis: int = -1,
    scale_rule: str = "floor",
    key: jax.Array | None = None,
) -> MXArray:
    """Quantises `x` in blocks along `axis`.

    Elements round to nearest even and saturate. A block of zeros gets scale byte 0, and a block
    that holds NaN or infinity gets a NaN scale.

    Args:
      x: a float32, bfloat16 or float16 array.
      format: `mxfp8_e4m3` (or `mxfp8`), `mxfp8_e5m2`, `mxfp6_e2m3`, `mxfp6_e3m2`, `mxfp4`,
        `mxint8` or `nvfp4`.
      axis: the axis that a product will contract.
      scale_rule: how a block's maximum becomes its scale: `floor` (the OCP rule), `ceil`, `rceil`
        or `even`. Only `rceil` never saturates and wastes no range.
      key: if given, elements round stochastically.
    """
    x = checks.array("x", x, min_ndim=1)
    checks.wide_float("x", x)
    checks.one_of("scale_rule", scale_rule, xla_blocks.SCALE_RULES)
    if not isinstance(axis, numbers.Integral):
        raise TypeError(f"axis is {axis!r}; expected an integer")
    rounding = Rounding(scaled_format(format), scale_rule)
    return _quantize(
        x, checks.random_key(key), rounding, normalize_axis_index(axis, x.ndim, "axis")
    )


def dequantize(q: MXArray, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """The values of `q`, in its logical shape. They are worked out in float32."""
    if not isinstance(q, MXArray):
        raise TypeError(f"q is a {type(q).__name__}; expected an MXArray")
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"dtype is {jnp.dtype(dtype)}; expected a floating-point type")
    check_leaves("q", q)
    return _dequantize(q, jnp.dtype(dtype))


@dataclasses.dataclass(frozen=True)
class Rounding:
    """How a plain operand becomes a quantised one."""

    format: Format
    scale_rule: str = "floor"

    def apply(self, x: jax.Array, key: jax.Array | None, implementation: str | None) -> Operand:
        """Quantises along the last axis, which holds whole blocks."""
        x, format, rule = _refuse_gradient(x), self.format, self.scale_rule
        seeds = jnp.zeros((*x.shape[:-1], 0), jnp.uint32)
        if key is not None:
            seeds = jax.random.bits(key, (*x.shape[:-1], format.blocks(x.shape[-1])), jnp.uint32)
        if format.has_global_scale:
            data, scale, overall = xla_blocks.quantize_with_global_scale(x, format, rule, seeds)
            return Operand(data, scale, format, overall)
        if implementation == "xla":
            return Operand(*xla_blocks.quantize(x, format, rule, seeds), format)
        operands = sharding.vary_together((x, seeds))
        data, scale = quantize_p.bind(*operands, format=format, scale_rule=rule)
        return Operand(data, scale, format)


@functools.partial(jax.jit, static_argnums=(2, 3), inline=True)
def _quantize(x: jax.Array, key: jax.Array | None, rounding: Rounding, axis: int) -> MXArray:
    def run(x: jax.Array, key: jax.Array | None) -> MXArray:
        length = packing.round_up(x.shape[axis], rounding.format.block)
        q = rounding.apply(packing.pad_last(jnp.moveaxis(x, axis, -1), length), key, None)
        return MXArray(
            q.data, q.side, q.global_scale, format=q.format.name, shape=x.shape, axis=axis
        )

    def out_specs(mesh: Any) -> Any:
        result = jax.eval_shape(run, jax.ShapeDtypeStruct(x.shape, x.dtype), None)
        leaves = result.shardings(NamedSharding(mesh, sharding.explicit_spec(x)))
        return jax.tree.map(lambda leaf: leaf.spec, leaves)

    return sharding.follow_explicit_axes(run, (x, key), out_specs)


@functools.partial(jax.jit, static_argnums=1, inline=True)
def _dequantize(q: MXArray, dtype: Any) -> jax.Array:
    def run(q: MXArray) -> jax.Array:
        values = xla_blocks.dequantize(q.data, q.scale, SCALED_FORMATS[q.format])
        values = values if q.global_scale is None else values * q.global_scale
        return jnp.moveaxis(values[..., : q.shape[q.axis]], -1, q.axis).astype(dtype)

    def out_spec(mesh: Any) -> PartitionSpec:
        labels = sharding.label_blocked(q.shape, q.axis)
        stored = (*labels[: q.axis], *labels[q.axis + 1 :], "k"), sharding.explicit_spec(q.data)
        sizes = dict(zip(labels, q.shape, strict=True))
        return sharding.spec_of(labels, sharding.assign_axes(mesh, [stored], sizes))

    return sharding.follow_explicit_axes(run, (_refuse_gradient(q),), out_spec)


@jax.custom_jvp
def _refuse_gradient(x: Any) -> Any:
    return x


@_refuse_gradient.defjvp
def _raise_no_gradient(primals: Any, tangents: Any) -> Any:
    raise TypeError(NO_GRADIENT)


def _local_quantize(
    platform: str | None, _: Any, x: jax.Array, seeds: jax.Array, *, format: Format, scale_rule: str
) -> tuple[jax.Array, jax.Array]:
    backend = cpu.quantize if platform == "cpu" else xla_blocks.quantize
    return backend(x, format, scale_rule, seeds)


quantize_p = define_primitive(
    "mxmma_quantize",
    "k,k->k,k",
    lambda x, _, *, format, scale_rule: [
        ((format.row_bytes(x.shape[-1]),), format.storage_dtype),
        ((format.blocks(x.shape[-1]),), E8M0.dtype),
    ],
    lambda x, _, **params: x.shape[-1],
    _local_quantize,
)
