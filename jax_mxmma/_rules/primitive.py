"""What all our primitives share: shape rule, batching, partitioning and lowering by platform."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_mxmma._core import compat
from jax_mxmma._core.compat import Primitive, ShapedArray, batching, mlir
from jax_mxmma._core.problems import K_MULTIPLE
from jax_mxmma._rules import sharding
from jax_mxmma._rules.partitioning import Labelled, partitioned
from jax_mxmma._rules.sharding import MeshAxes, Shape


def define_primitive(
    name: str,
    signature: str,
    result_types: Callable[..., Sequence[tuple[Shape, Any]]],
    blocked_length: Callable[..., int],
    local: Callable[..., Sequence[jax.Array]],
) -> Primitive:
    """Defines a primitive on operands of one rank, whose leading dimensions broadcast.

    Args:
      signature: the labels of the trailing dimensions, such as `"mk,nk->mn"`.
      result_types: `(*operands, **params)` to the trailing shape and the dtype of each result.
      blocked_length: `(*operands, **params)` to the number of elements along `k`.
      local: `(platform, summed_over, *operands, **params)` to the results on one device, summed
        over the mesh axes that split the contraction. It never sees an empty problem.
    """
    operand_labels, result_labels = (side.split(",") for side in signature.split("->"))
    primitive = Primitive(name)
    primitive.multiple_results = True

    def abstract_eval(
        *avals: ShapedArray, summed_over: MeshAxes = (), **params: Any
    ) -> list[ShapedArray]:
        rank = avals[0].ndim - len(operand_labels[0])
        batch = np.broadcast_shapes(*(aval.shape[:rank] for aval in avals))
        # `update` keeps the mesh and the axes that a value varies over.
        return [
            avals[0].update(shape=(*batch, *shape), dtype=np.dtype(dtype), weak_type=False)
            for shape, dtype in result_types(*avals, **params)
        ]

    @functools.cache
    def compiled(**params: Any) -> Callable[..., Sequence[jax.Array]]:
        return jax.jit(functools.partial(primitive.bind, **params))

    def run_eagerly(*operands: jax.Array, **params: Any) -> Sequence[jax.Array]:
        with jax.disable_jit(False):
            return compiled(**params)(*operands)

    def batch(_: Any, operands: Sequence[jax.Array], dims: Sequence[Any], **params: Any) -> Any:
        if all(dim is None for dim in dims):
            return primitive.bind(*operands, **params), [None] * len(result_labels)
        named = list(zip(operands, dims, operand_labels, strict=True))
        # Data and its scales share their labels, and are mapped together.
        sizes = {labels: x.shape[dim] for x, dim, labels in named if dim is not None}
        leading = [
            lax.broadcast(x, [sizes.get(labels, 1)]) if dim is None else jnp.moveaxis(x, dim, 0)
            for x, dim, labels in named
        ]
        return primitive.bind(*sharding.vary_together(leading), **params), [0] * len(result_labels)

    def lower(
        platform: str | None, ctx: Any, *values: Any, summed_over: MeshAxes = (), **params: Any
    ) -> Any:
        def zeros(*_: jax.Array) -> list[jax.Array]:
            return [lax.full(aval.shape, 0, aval.dtype) for aval in ctx.avals_out]

        function: Callable[..., Sequence[jax.Array]]
        if ctx.avals_in[0].size == 0 or ctx.avals_out[0].size == 0:
            function = zeros
        elif _needs_partitioning(ctx, params):
            # Each device binds the primitive again, and comes back here with its shards.
            function = partitioned(
                functools.partial(primitive.bind, **params),
                _labelled(operand_labels, ctx.avals_in),
                _labelled(result_labels, ctx.avals_out),
                blocked_length(*ctx.avals_in, **params) // K_MULTIPLE,
            )
        else:
            function = functools.partial(local, platform, summed_over, **params)
        # Backends work on one device's arrays, so they see no mesh.
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            bare = [ShapedArray(aval.shape, aval.dtype) for aval in ctx.avals_in]
            return mlir.lower_fun(function)(ctx.replace(avals_in=bare), *values)

    primitive.def_abstract_eval(abstract_eval)
    primitive.def_impl(run_eagerly)
    batching.fancy_primitive_batchers[primitive] = batch
    for platform in (None, "cpu", "rocm"):
        mlir.register_lowering(primitive, functools.partial(lower, platform), platform=platform)
    compat.prim_requires_devices_during_lowering.add(primitive)
    return primitive


def _needs_partitioning(ctx: Any, params: dict[str, Any]) -> bool:
    """False inside `shard_map`, and for the simulator, whose host callback XLA cannot split."""
    context = ctx.module_context.axis_context
    return (
        isinstance(context, mlir.ShardingContext)
        and len(context.device_assignment or ()) > 1
        and context.abstract_mesh is not None
        and not ("options" in params and params["options"].is_simulated)
    )


def _labelled(labels: Sequence[str], avals: Sequence[ShapedArray]) -> list[Labelled]:
    return [
        Labelled(sharding.label_dimensions(own, aval.shape), aval.shape)
        for own, aval in zip(labels, avals, strict=True)
    ]
