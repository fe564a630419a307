"""A convolution whose windows never overlap is a product of its patches and its kernel."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn
from jax.sharding import PartitionSpec as P


def is_patchwise(eqn: Any) -> bool:
    """Whether it is such a convolution. A pointwise one has patches of one pixel."""
    if eqn.primitive.name != "conv_general_dilated":
        return False
    params = eqn.params
    sides = zip(_window(eqn), params["window_strides"], params["rhs_dilation"], strict=True)
    return (
        {params["feature_group_count"], params["batch_group_count"], *params["lhs_dilation"]} == {1}
        and all(size == 1 or (stride >= size and step == 1) for size, stride, step in sides)
        and all(x.aval.size for x in (*eqn.invars, *eqn.outvars))
    )


def patches(eqn: Any, x: jax.Array) -> jax.Array:
    """`[batch, *positions, *patch]`, where a patch has the axes of the kernel, in their order."""
    x_spec, w_spec, out_spec = eqn.params["dimension_numbers"]
    x, strides = x.transpose(x_spec), eqn.params["window_strides"]
    counts = [eqn.outvars[0].aval.shape[axis] for axis in out_spec[2:]]
    sides = zip(eqn.params["padding"], x.shape[2:], counts, strides, strict=True)
    padding = [(low, count * stride - low - size, 0) for (low, _), size, count, stride in sides]
    if any(map(any, padding)):
        x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0)] * 2 + padding)
    x = x.reshape(*x.shape[:2], *(n for pair in zip(counts, strides, strict=True) for n in pair))
    x = x[:, :, *(part for size in _window(eqn) for part in (slice(None), slice(size)))]
    inside = dict(zip(w_spec[1:], range(1, x.ndim, 2), strict=True))
    return x.transpose(0, *range(2, x.ndim, 2), *(inside[axis] for axis in sorted(inside)))


def as_product(eqn: Any, patches: jax.Array) -> JaxprEqn:
    """The `dot_general` of the patches and the kernel, which gives `[batch, *positions, out]`."""
    kernel, out = eqn.invars[1].aval, eqn.outvars[0].aval
    contracted = sorted(eqn.params["dimension_numbers"].rhs_spec[1:])
    product = functools.partial(
        lax.dot_general,
        dimension_numbers=((range(kernel.ndim - 1, patches.ndim), contracted), ((), ())),
        precision=eqn.params["precision"],
        preferred_element_type=out.dtype,
    )
    # The kernel may be a view, and explicit mesh axes are Auto by now.
    own = jax.typeof(patches)
    like = own.update(
        shape=kernel.shape, dtype=kernel.dtype, sharding=own.sharding.update(spec=P())
    )
    (found,) = jax.make_jaxpr(product)(patches, like).eqns
    return found.replace(source_info=eqn.source_info)


def arranged(eqn: Any, product: jax.Array) -> jax.Array:
    """The convolution's result."""
    batch, features, *positions = eqn.params["dimension_numbers"].out_spec
    return jnp.moveaxis(product, range(product.ndim), (batch, *positions, features))


def _window(eqn: Any) -> list[int]:
    shape = eqn.invars[1].aval.shape
    return [shape[axis] for axis in eqn.params["dimension_numbers"].rhs_spec[2:]]
