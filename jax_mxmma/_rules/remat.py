"""Shows a product to `jax.checkpoint`'s policies as the `dot_general` that it stands for.

Policies cannot see inside a custom derivative, so an identity follows the product and takes the
policy's verdict for it.
"""

from collections.abc import Callable, Sequence
from typing import cast

import jax
from jax import lax
from jax.ad_checkpoint import Offloadable, Recompute, checkpoint_name
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir

from jax_mxmma._core import compat


def as_dot(out: jax.Array, a: jax.Array, b: jax.Array, is_batched: bool | None = None) -> jax.Array:
    """Marks `out` as the product of `a` and `b`, by default batched if both have a batch."""
    if is_batched is None:
        pairs = zip(a.shape[-3::-1], b.shape[-3::-1], strict=False)
        is_batched = any(min(pair) > 1 for pair in pairs)
    return dot_p.bind(out, a, b, is_batched=is_batched)


def _split(policy: Callable, unknown: list[bool], is_held: list[bool], eqn: JaxprEqn) -> object:
    """Gives the forward and backward equations, which pass has the result, and the residuals."""
    verdict = Recompute if any(unknown) else _ask(policy, eqn)
    if isinstance(verdict, Offloadable):
        # JAX knows how to offload a named value.
        named = jax.jit(lambda out, *_: checkpoint_name(out, "product"))
        (call,) = jax.make_jaxpr(named)(*(x.aval for x in eqn.invars)).eqns
        call = call.replace(invars=eqn.invars, outvars=eqn.outvars)
        return compat.remat_rules[call.primitive](lambda *_, **__: verdict, unknown, is_held, call)
    if verdict and verdict is not Recompute:
        return eqn, None, [False], [False], []
    residuals = [x for x, held in zip(eqn.invars, is_held, strict=True) if not held]
    return None if any(unknown) else eqn, eqn, [any(unknown)], [True], residuals


def _ask(policy: Callable, eqn: JaxprEqn) -> object:
    out, a, b = (cast(ShapedArray, x.aval) for x in eqn.invars)
    batch = (0,) if eqn.params["is_batched"] else ()
    return policy(
        lax.dot_general_p,
        a,
        b,
        dimension_numbers=(((a.ndim - 1,), (b.ndim - 1,)), (batch, batch)),
        precision=None,
        preferred_element_type=out.dtype,
        out_sharding=None,
    )


def _batch(
    _: object, operands: Sequence[jax.Array], dims: Sequence[int | None], is_batched: bool
) -> tuple[jax.Array, int | None]:
    return dot_p.bind(*operands, is_batched=is_batched or None not in dims[1:]), dims[0]


dot_p = Primitive("mxmma_dot")
dot_p.def_impl(lambda out, *_, **__: out)
dot_p.def_abstract_eval(lambda out, *_, **__: out)
mlir.register_lowering(dot_p, lambda _, out, *__, **___: [out])
batching.fancy_primitive_batchers[dot_p] = _batch
ad.primitive_jvps[dot_p] = lambda primals, tangents, **kw: (as_dot(*primals, **kw), tangents[0])
ad.primitive_transposes[dot_p] = lambda g, *_, **__: [g, None, None]
compat.remat_rules[dot_p] = _split
