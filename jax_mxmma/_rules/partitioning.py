"""Tells XLA how to split one of our primitives over an Auto mesh."""

import itertools
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jax_mxmma._core.problem import Buffer, Problem
from jax_mxmma._rules.sharding import Labels, MeshAxes, assign_axes, label_dimensions, spec_of

# The mesh axes of each label that is split.
Split = tuple[tuple[str, MeshAxes], ...]


def partitioned(
    local: Callable[..., Sequence[jax.Array]], problem: Problem
) -> Callable[..., Sequence[jax.Array]]:
    """A function that XLA runs as `local(*shards, split=...)` on each device."""
    inputs, outputs = problem.inputs.values(), problem.outputs.values()
    kept, given = (
        {
            label: size
            for x in side
            for label, size in zip(_labels(x), x.shape, strict=True)
            if label
        }
        for side in (outputs, inputs)
    )
    # Result dimensions have first claim to a mesh axis, since a split contraction costs a sum.
    sizes = {label: given[label] for label in problem.favoured if label in given} | kept | given
    pieces = {label: problem.pieces().get(label, size) for label, size in sizes.items()}
    pieces = {label: count for label, count in pieces.items() if count > 1}

    def partition(
        mesh: Mesh, types: Sequence[jax.ShapeDtypeStruct], _: object
    ) -> tuple[object, ...]:
        specs = [
            (_labels(x), _whole_axes(mesh, typed.sharding, typed.ndim))
            for x, typed in zip(inputs, types, strict=True)
        ]
        assigned = assign_axes(mesh, specs, pieces)
        shardings = (
            tuple(NamedSharding(mesh, spec_of(_labels(x), assigned)) for x in side)
            for side in (outputs, inputs)
        )
        return mesh, lambda *shards: tuple(local(*shards, split=(*assigned.items(),))), *shardings

    rule, factor_sizes = _shardy_rule(problem, pieces)
    function = custom_partitioning(lambda *arrays: tuple(local(*arrays)))
    function.def_partition(
        partition,
        decode_shardings=False,
        sharding_rule=rule,
        reduction_factors=tuple(label for label in given if label in pieces and label not in kept),
        **factor_sizes,
    )
    return function


def _labels(buffer: Buffer) -> Labels:
    return label_dimensions(buffer.labels, buffer.shape)


def _whole_axes(mesh: Mesh, sharding: jax.sharding.Sharding, ndim: int) -> PartitionSpec:
    """The mesh axes that split each dimension.

    XLA may use part of an axis, as for 90 blocks on four devices, which JAX's own decoding rejects.
    """
    slices = sharding.devices_indices_map((mesh.size,) * ndim)
    starts = np.array([[part.start or 0 for part in slices[x]] for x in mesh.devices.flat])
    starts = starts.reshape(*mesh.devices.shape, ndim)
    strides: list[dict[str, int]] = [{} for _ in range(ndim)]
    for (position, axis), dim in itertools.product(enumerate(mesh.axis_names), range(ndim)):
        steps = np.unique(np.diff(starts[..., dim], axis=position))
        if len(steps) == 1 and steps[0] > 0:
            strides[dim][axis] = steps[0]
    return PartitionSpec(*(tuple(sorted(x, key=x.__getitem__, reverse=True)) for x in strides))


def _shardy_rule(problem: Problem, pieces: dict[str, int]) -> tuple[str, dict[str, int]]:
    """Shardy's rule, such as `m (k k16), m k -> m n`, where `k16` is the 16 bytes of one piece."""
    # JAX wants the sizes of just those factors that are never a whole dimension.
    sizes = dict(pieces)
    unnamed = (f"other{i}" for i in itertools.count())

    def factor(label: str | None, size: int) -> str:
        if label is None or label not in pieces:
            return next(unnamed)
        if size == pieces[label]:
            sizes.pop(label, None)
            return label
        within = size // pieces[label]
        sizes[f"{label}{within}"] = within
        return f"({label} {label}{within})"

    sides = (
        ", ".join(" ".join(map(factor, _labels(x), x.shape)) for x in side.values())
        for side in (problem.inputs, problem.outputs)
    )
    return " -> ".join(sides), sizes
