"""The product primitives, and their derivatives."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_mxmma._backends import dispatch, xla, xla_blocks
from jax_mxmma._core.compat import ad
from jax_mxmma._core.formats import F32, I32, PLAIN_FORMATS, Element, Format
from jax_mxmma._core.problems import Problem
from jax_mxmma._rocm.config import KernelConfig
from jax_mxmma._rules import sharding
from jax_mxmma._rules.primitive import define_primitive

NO_GRADIENT = (
    "quantised data has no gradient. Keep the float array and call "
    "scaled_matmul(..., a_format=..., b_format=...) with a scale of None, or dot_general, which "
    "differentiate straight through the rounding, though only once; or freeze the data with "
    "jax.lax.stop_gradient"
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Operand:
    """One side of a product, padded along K as `Problem` describes."""

    data: jax.Array
    side: jax.Array
    format: Format = dataclasses.field(metadata={"static": True})
    global_scale: jax.Array | None = None

    @classmethod
    def plain(cls, data: jax.Array) -> "Operand":
        return cls(
            data, jnp.zeros((*data.shape[:-1], 0), jnp.uint8), PLAIN_FORMATS[data.dtype.name]
        )


@dataclasses.dataclass(frozen=True)
class Options:
    """The static arguments of a product."""

    out: Element
    implementation: str | None = None
    config: KernelConfig | None = None
    sparse: bool = False

    @property
    def is_simulated(self) -> bool:
        return dispatch.simulated_chip(self.implementation) is not None


def product(a: Operand, b: Operand, options: Options) -> jax.Array:
    """`a @ b.mT`, with leading dimensions that broadcast."""
    rank = max(a.data.ndim, b.data.ndim)
    a, b = jax.tree.map(lambda x: lax.expand_dims(x, range(rank - x.ndim)), (a, b))
    buffers, formats = (a.data, a.side, b.data, b.side), (a.format, b.format)
    if a.global_scale is None and b.global_scale is None:
        return _bind(*buffers, formats=formats, options=options)
    wide = dataclasses.replace(options, out=F32)
    out = _bind(*buffers, formats=formats, options=wide)
    # One at a time: the product of two small global scales may underflow.
    out = out if a.global_scale is None else out * a.global_scale
    out = out if b.global_scale is None else out * b.global_scale.mT
    return out.astype(options.out.dtype)


def stored_length(data: Any, format: Format) -> int:
    """The number of elements in a row of `data`."""
    return data.shape[-1] * jax.dtypes.itemsize_bits(data.dtype) // format.element.bits


def fold_shared_batches(
    shape: tuple[int, ...], g: jax.Array, *others: jax.Array
) -> list[jax.Array]:
    """Moves into the contraction of `g @ other` the batch axes along which `shape` was broadcast.

    That sums the gradient over them, without making one for each batch element.
    """
    shared = [i for i, size in enumerate(shape[:-2]) if size != g.shape[i]]

    def fold_into(x: jax.Array, axis: int) -> jax.Array:
        x = jnp.broadcast_to(x, [g.shape[i] if i in shared else n for i, n in enumerate(x.shape)])
        sizes = [1 if i in shared else size for i, size in enumerate(x.shape)]
        sizes[axis] *= math.prod(x.shape[i] for i in shared)
        return jnp.moveaxis(x, shared, range(axis - len(shared), axis)).reshape(sizes)

    return [fold_into(g, -1), *(fold_into(x, -2) for x in others)]


def _bind(*buffers: jax.Array, formats: tuple[Format, Format], options: Options) -> jax.Array:
    primitive = sparse_matmul_p if options.sparse else scaled_matmul_p
    return primitive.bind(*sharding.vary_together(buffers), formats=formats, options=options)[0]


def _local_product(
    platform: str | None,
    summed_over: sharding.MeshAxes,
    *buffers: jax.Array,
    formats: tuple[Format, Format],
    options: Options,
) -> list[jax.Array]:
    a, a_side, b, b_side = buffers
    a_format, b_format = formats
    batch = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    # Trailing batch dimensions that share their weights are only more rows.
    rank = max((i + 1 for i, size in enumerate(b.shape[:-2]) if size > 1), default=0)
    a, a_side, b, b_side = (
        x.reshape(*x.shape[:rank], math.prod(x.shape[rank:-1]), x.shape[-1]) for x in buffers
    )
    problem = Problem(
        a_format,
        b_format,
        I32 if a_format.is_plain_integer else F32 if summed_over else options.out,
        m=a.shape[-2],
        n=b.shape[-2],
        k=stored_length(a, a_format),
        a_batch=a.shape[:-2],
        b_batch=b.shape[:-2],
        sparse=options.sparse,
    )
    out = dispatch.matmul(
        platform, options.implementation, options.config, problem, a, a_side, b, b_side
    )
    out = lax.psum(out, summed_over).astype(options.out.dtype)
    return [out.reshape(*batch, buffers[0].shape[-2], problem.n)]


def _product_jvp(
    primals: Any, tangents: Any, *, formats: tuple[Format, Format], options: Options
) -> Any:
    terms = []
    for position, tangent in enumerate(tangents):
        if type(tangent) is ad.Zero or tangent.dtype == jax.dtypes.float0:
            continue
        if formats[position // 2].scale:
            raise TypeError(NO_GRADIENT)
        buffers = (*primals[:position], tangent, *primals[position + 1 :])
        terms.append(_bind(*buffers, formats=formats, options=options))
    out = _bind(*primals, formats=formats, options=options)
    return [out], [
        sum(terms[1:], terms[0]) if terms else ad.Zero(jax.typeof(out).to_tangent_aval())
    ]


def _product_transpose(
    cotangents: Any, a: Any, a_side: Any, b: Any, b_side: Any, *, formats: Any, options: Options
) -> list[jax.Array | None]:
    g = ad.instantiate_zeros(cotangents[0]).astype(jnp.float32)
    if ad.is_undefined_primal(a):
        b = xla_blocks.densify(b.astype(jnp.float32), b_side) if options.sparse else b
        a_bar = _pull_back(g, b, b_side, formats[1], a.aval.shape, options)
        return [a_bar.astype(a.aval.dtype), None, None, None]
    b_bar = _pull_back(g.mT, a, a_side, formats[0], b.aval.shape, options)
    b_bar = xla_blocks.select_kept(b_bar, b_side) if options.sparse else b_bar
    return [None, None, b_bar.astype(b.aval.dtype), None]


def _pull_back(
    g: jax.Array,
    data: jax.Array,
    side: jax.Array,
    format: Format,
    shape: tuple[int, ...],
    options: Options,
) -> jax.Array:
    """`g @ operand`, summed over the batch dimensions along which `shape` was broadcast."""
    g, data, side = fold_shared_batches(shape, g, data, side)
    if format.scale is None:
        return xla.dense_matmul(g, data.astype(jnp.float32))
    operands = sharding.vary_together((g, data, side))
    return transposed_matmul_p.bind(*operands, format=format, options=options)[0]


def _transposed_jvp(primals: Any, tangents: Any, **params: Any) -> Any:
    if any(type(tangent) is not ad.Zero for tangent in tangents[1:]):
        raise TypeError(NO_GRADIENT)
    bind = transposed_matmul_p.bind
    return bind(*primals, **params), bind(tangents[0], *primals[1:], **params)


def _transposed_transpose(
    cotangents: Any, g: Any, data: jax.Array, side: jax.Array, *, format: Format, options: Options
) -> list[jax.Array | None]:
    cotangent = Operand.plain(ad.instantiate_zeros(cotangents[0]))
    options = dataclasses.replace(options, out=F32)
    g_bar = product(cotangent, Operand(data, side, format), options)
    shared = [i for i, size in enumerate(g.aval.shape) if size != g_bar.shape[i]]
    return [g_bar.sum(shared, keepdims=True), None, None]


scaled_matmul_p, sparse_matmul_p = (
    define_primitive(
        name,
        "mk,mk,nk,nk->mn",
        lambda a, _, b, __, *, formats, options: [((a.shape[-2], b.shape[-2]), options.out.dtype)],
        lambda a, *_, formats, options: stored_length(a, formats[0]),
        _local_product,
    )
    for name in ("mxmma_scaled_matmul", "mxmma_sparse_matmul")
)
for _primitive in (scaled_matmul_p, sparse_matmul_p):
    ad.primitive_jvps[_primitive] = _product_jvp
    ad.primitive_transposes[_primitive] = _product_transpose

transposed_matmul_p = define_primitive(
    "mxmma_transposed_matmul",
    "mn,nk,nk->mk",
    lambda g, b, _, *, format, options: [((g.shape[-2], stored_length(b, format)), F32.dtype)],
    lambda _, b, __, *, format, options: stored_length(b, format),
    lambda _, summed_over, g, b, b_scale, *, format, options: [
        lax.psum(xla.transposed_matmul(g, b, b_scale, format), summed_over)
    ],
)
ad.primitive_jvps[transposed_matmul_p] = _transposed_jvp
ad.primitive_transposes[transposed_matmul_p] = _transposed_transpose
