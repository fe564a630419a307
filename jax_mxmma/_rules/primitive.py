"""Makes a primitive of a kind of problem: its shape rule, batching, partitioning and lowering."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jax_mxmma._backends import table
from jax_mxmma._backends.backend import Arrays
from jax_mxmma._backends.xla.packing import move_bits
from jax_mxmma._core import compat
from jax_mxmma._core.problem import Problem, UnsupportedError
from jax_mxmma._rules import sharding
from jax_mxmma._rules.partitioning import Split, partitioned
from jax_mxmma._rules.sharding import MeshAxes


@dataclasses.dataclass(frozen=True)
class LocalCall:
    """One device's view of a call while it is lowered."""

    platform: str | None
    implementation: str | None
    config: object
    split: Split

    def axes(self, labels: str) -> MeshAxes:
        """The mesh axes that split these dimensions."""
        return tuple(axis for label, axes in self.split if label in labels for axis in axes)

    def start(self, label: str, size: int) -> jax.Array | int:
        """Where this device's `size` elements of a dimension start."""
        return lax.axis_index(self.axes(label)) * size if self.axes(label) else 0

    def run(self, problem: Problem, buffers: Arrays) -> Arrays:
        if any(buffer.nbytes == 0 for buffer in problem.buffers.values()):
            return {x.name: lax.full(x.shape, 0, x.dtype) for x in problem.outputs.values()}
        return table.lower(problem, buffers, self.platform, self.implementation, self.config)

    def run_at_once(self, problem: Problem, buffers: Arrays) -> Arrays | None:
        """The outputs, if the first backend has a kernel. Otherwise its simpler ones are best."""
        if all(buffer.nbytes for buffer in problem.buffers.values()):
            for backend in table.asked(self.platform, self.implementation)[:1]:
                with contextlib.suppress(UnsupportedError):
                    return backend.lower(problem, buffers, self.config)
        return None


def bind(primitive: Primitive, problem: Problem, buffers: Arrays, **params: Any) -> Arrays:
    """The outputs of `problem`, resized to `buffers`."""
    problem = problem.resized({name: x.shape for name, x in buffers.items()})
    problem.check(buffers)
    operands = sharding.vary_together([buffers[name] for name in problem.inputs])
    return named(problem.outputs, primitive.bind(*operands, problem=problem, **params))


def named(buffers: Mapping[str, Any], values: Sequence[Any]) -> dict[str, Any]:
    return dict(zip(buffers, values, strict=True))


def define_primitive(name: str, local: Callable[..., Arrays]) -> Primitive:
    """Its parameters are `problem`, perhaps `implementation` and `config`, and those of `local`.

    Args:
      local: `(call, problem, buffers, **params)` to the outputs on one device. It does whatever
        communication the split of `call` calls for.
    """
    primitive = Primitive(name)
    primitive.multiple_results = True

    def rebind(*operands: jax.Array, problem: Problem, **params: Any) -> list[jax.Array]:
        return [*bind(primitive, problem, named(problem.inputs, operands), **params).values()]

    def abstract_eval(*avals: ShapedArray, problem: Problem, **_: Any) -> list[ShapedArray]:
        # `update` keeps the mesh and the axes that a value varies over.
        return [
            avals[0].update(shape=buffer.shape, dtype=buffer.dtype, weak_type=False)
            for buffer in problem.outputs.values()
        ]

    @functools.cache
    def compiled(**params: Any) -> Callable[..., Sequence[jax.Array]]:
        return jax.jit(functools.partial(primitive.bind, **params))

    def run_eagerly(*operands: jax.Array, **params: Any) -> Sequence[jax.Array]:
        with jax.disable_jit(False):
            return compiled(**params)(*operands)

    def batch(_: Any, operands: Sequence[jax.Array], dims: Sequence[Any], **params: Any) -> Any:
        problem = params["problem"]
        if all(dim is None for dim in dims):
            return primitive.bind(*operands, **params), [None] * len(problem.outputs)
        parts = list(zip(operands, dims, problem.inputs.values(), strict=True))
        sizes = {buffer.operand: x.shape[dim] for x, dim, buffer in parts if dim is not None}
        led = [leading(x, dim, sizes.get(buffer.operand, 1)) for x, dim, buffer in parts]
        return rebind(*led, **params), [0] * len(problem.outputs)

    def on_one_device(
        platform: str | None,
        *operands: jax.Array,
        problem: Problem,
        implementation: str | None = None,
        config: object = None,
        split: Split = (),
        **params: Any,
    ) -> list[jax.Array]:
        call = LocalCall(platform, implementation, config, split)
        outputs = local(call, problem, named(problem.inputs, operands), **params)
        return [outputs[name] for name in problem.outputs]

    def lower(platform: str | None, ctx: Any, *values: Any, **params: Any) -> Any:
        function: Callable[..., Sequence[jax.Array]]
        if _needs_partitioning(ctx, params):
            # Each device binds the primitive again, and comes back here with its shards.
            function = partitioned(functools.partial(rebind, **params), params["problem"])
        else:
            function = functools.partial(on_one_device, platform, **params)
        # Backends work on one device's arrays, so they see no mesh.
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            bare = [ShapedArray(aval.shape, aval.dtype) for aval in ctx.avals_in]
            return mlir.lower_fun(function)(ctx.replace(avals_in=bare), *values)

    primitive.def_abstract_eval(abstract_eval)
    primitive.def_impl(run_eagerly)
    batching.fancy_primitive_batchers[primitive] = batch
    for platform in table.PLATFORMS:
        mlir.register_lowering(primitive, functools.partial(lower, platform), platform=platform)
    compat.needs_devices.add(primitive)
    return primitive


def leading(x: jax.Array, dim: int | None, size: int) -> jax.Array:
    """Gives `x` a first dimension of `size`: its mapped one, if it has one."""
    if dim is None:
        return lax.expand_dims(x, [0]) if size == 1 else move_bits(lax.broadcast, x, [size])
    return x if dim == 0 else move_bits(jnp.moveaxis, x, dim, 0)


def _needs_partitioning(ctx: Any, params: dict[str, Any]) -> bool:
    """False inside `shard_map`, and for the simulator, whose host callback XLA cannot split."""
    context = ctx.module_context.axis_context
    if not (
        isinstance(context, mlir.ShardingContext)
        and context.num_devices > 1
        and all(buffer.nbytes for buffer in params["problem"].buffers.values())
        and not table.is_simulated(params.get("implementation"))
    ):
        return False
    if ctx.module_context.lowering_parameters.for_export:
        # Partitioning calls back into this process.
        warnings.warn(
            "jax.export cannot keep jax_mxmma's rules for splitting a call, so each device may "
            "gather whole operands; put the call in jax.shard_map to keep it split",
            stacklevel=2,
        )
        return False
    return context.device_assignment is not None and context.abstract_mesh is not None
