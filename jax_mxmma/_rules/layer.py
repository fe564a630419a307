"""A linear layer whose three products follow a recipe.

Its tangent is a primitive: a plain product, whose two transposes are the quantised gradients. A
`custom_vjp` would not do, since under `vmap` it makes a whole weight gradient for each example.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jax_mxmma._backends import xla
from jax_mxmma._backends.backend import Arrays
from jax_mxmma._core import packing
from jax_mxmma._core.compat import ad
from jax_mxmma._core.formats import F32, PLAIN_FORMATS, scaled_format
from jax_mxmma._core.problem import K_MULTIPLE
from jax_mxmma._core.products import LayerTangent
from jax_mxmma._core.recipes import ProductRecipe, Recipe
from jax_mxmma._core.rounding import Rounding
from jax_mxmma._rules.multiply import Keys, Roundings, multiply
from jax_mxmma._rules.operand import Operand
from jax_mxmma._rules.primitive import LocalCall, bind, define_primitive
from jax_mxmma._rules.product import Options, fold_shared_batches


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def layer(
    recipe: Recipe, precision: Any, options: Options, x: jax.Array, w: jax.Array, key: Any
) -> jax.Array:
    """`x @ w.mT`, for `[..., M, K]` and `[..., N, K]`."""
    out = _product(x, w, _subkey(key, 0), recipe.forward, precision, options)
    # The tangent depends on the key, and JAX assumes that `vmap` maps it just when it maps `out`.
    return out if key is None else jnp.where(jax.random.bernoulli(key), out, out)


def roundings(recipe: ProductRecipe) -> Roundings:
    a, b = (
        None if name is None else Rounding(scaled_format(name), recipe.scale_rule)
        for name in (recipe.a_format, recipe.b_format)
    )
    return a, b


def rounding_keys(recipe: ProductRecipe, key: Any) -> Keys:
    return (
        _subkey(key, 0) if recipe.a_stochastic else None,
        _subkey(key, 1) if recipe.b_stochastic else None,
    )


@functools.partial(layer.defjvp, symbolic_zeros=True)
def _layer_jvp(
    recipe: Recipe, precision: Any, options: Options, primals: Any, tangents: Any
) -> tuple[jax.Array, jax.Array]:
    x, w, key = primals
    seed = jnp.zeros((1,) * x.ndim, jnp.uint32)
    if key is not None:
        seed = jax.random.bits(_subkey(key, 1), seed.shape, seed.dtype)
    moving = [None if isinstance(t, SymbolicZero) else t for t in tangents[:2]]
    tangent = _tangent(x, w, seed, *moving, recipe=recipe, precision=precision, options=options)
    return layer(recipe, precision, options, x, w, key), tangent


def _tangent(x: Any, w: Any, seed: Any, x_dot: Any, w_dot: Any, **params: Any) -> jax.Array:
    formats = PLAIN_FORMATS[x.dtype.name], PLAIN_FORMATS[w.dtype.name]
    problem = LayerTangent(*formats, params["options"].out)
    terms = [
        bind(layer_tangent_p, problem, {"a": a, "b": b, "seed": seed}, **params)["out"]
        for a, b in ((x_dot, w), (x, w_dot))
        if a is not None and b is not None
    ]
    return sum(terms[1:], terms[0])


def _tangent_jvp(primals: Any, tangents: Any, *, problem: LayerTangent, **params: Any) -> Any:
    moving = [None if type(t) is ad.Zero else t for t in tangents[:2]]
    out = layer_tangent_p.bind(*primals, problem=problem, **params)
    return out, [_tangent(*primals, *moving, **params)]


def _tangent_transpose(
    cotangents: Any,
    x: Any,
    w: Any,
    seed: Any,
    *,
    recipe: Recipe,
    precision: Any,
    options: Options,
    **_: Any,
) -> list[jax.Array | None]:
    def gradient(
        aval: Any, g: jax.Array, other: jax.Array, product: ProductRecipe | None, use: int
    ) -> jax.Array:
        key = _subkey(jax.random.key(seed.sum(dtype=seed.dtype)), use) if recipe.needs_key else None
        g, other = fold_shared_batches(aval.shape, g, other)
        wide = Options(F32, options.implementation)
        return _product(g, other.mT, key, product, precision, wide).astype(aval.dtype)

    g = ad.instantiate_zeros(cotangents[0])
    if ad.is_undefined_primal(x):
        return [gradient(x.aval, g, w, recipe.input_gradient, 0), None, None]
    return [None, gradient(w.aval, g.mT, x, recipe.weight_gradient, 1), None]


def _product(
    a: jax.Array,
    b: jax.Array,
    key: Any,
    recipe: ProductRecipe | None,
    precision: Any,
    options: Options,
) -> jax.Array:
    if recipe is None:
        return _full_precision(a, b, precision).astype(options.out.dtype)
    rounding = roundings(recipe)
    if recipe.rotation != "none":
        size = max((x.format.block for x in rounding if x), default=K_MULTIPLE)
        rotation = _hadamard(size)
        if recipe.rotation == "random":
            rotation *= jax.random.rademacher(_subkey(key, 2), (size, 1), jnp.float32)
        a, b = _rotate(a, rotation), _rotate(b, rotation)
    keys = rounding_keys(recipe, key)
    return multiply(Operand.plain(a), Operand.plain(b), keys, a.shape[-1], rounding, options)


def _full_precision(a: jax.Array, b: jax.Array, precision: Any) -> jax.Array:
    a, b = (x.astype(jnp.promote_types(a.dtype, b.dtype)) for x in (a, b))
    return jnp.matmul(a, b.mT, precision=precision, preferred_element_type=jnp.float32)


def _subkey(key: Any, use: int) -> Any:
    return None if key is None else jax.random.fold_in(key, use)


def _hadamard(size: int) -> jax.Array:
    """Sylvester's matrix, scaled to be orthogonal."""
    shared_bits = np.bitwise_count(np.arange(size)[:, None] & np.arange(size))
    return jnp.asarray((-1.0) ** shared_bits / math.sqrt(size), jnp.float32)


def _rotate(x: jax.Array, rotation: jax.Array) -> jax.Array:
    size = len(rotation)
    x = packing.pad_last(x.astype(jnp.float32), packing.round_up(x.shape[-1], size))
    return packing.merge_last(xla.dense_matmul(packing.split_last(x, size), rotation))


def _local_tangent(
    call: LocalCall, problem: LayerTangent, buffers: Arrays, *, precision: Any, **_: Any
) -> Arrays:
    out = lax.psum(_full_precision(buffers["a"], buffers["b"], precision), call.axes("k"))
    return {"out": jnp.broadcast_to(out.astype(problem.out.dtype), problem.outputs["out"].shape)}


layer_tangent_p = define_primitive("mxmma_layer_tangent", _local_tangent)
ad.primitive_jvps[layer_tangent_p] = _tangent_jvp
ad.primitive_transposes[layer_tangent_p] = _tangent_transpose
