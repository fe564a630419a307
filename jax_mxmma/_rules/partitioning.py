"""Tells XLA how to split one of our primitives over an Auto mesh."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jax_mxmma._core.compat import custom_partitioning
from jax_mxmma._rules.sharding import Labels, MeshAxes, Shape, assign_axes, spec_of


class Labelled(NamedTuple):
    labels: Labels
    shape: Shape


def partitioned(
    local: Callable[..., Sequence[jax.Array]],
    operands: Sequence[Labelled],
    results: Sequence[Labelled],
    k_groups: int,
) -> Callable[..., Sequence[jax.Array]]:
    """A function that XLA runs as `local(*shards, summed_over=mesh_axes)` on each device."""
    kept, given = (
        {label: size for x in arrays for label, size in zip(*x, strict=True) if label}
        for arrays in (results, operands)
    )
    # Result dimensions have first claim to a mesh axis, since a split contraction costs a sum.
    sizes = {label: k_groups if label == "k" else size for label, size in (kept | given).items()}
    contracted = tuple(label for label, size in sizes.items() if label not in kept and size > 1)

    def partition(mesh: Mesh, operand_types: Any, _: Any) -> tuple[Any, ...]:
        specs = [
            (x.labels, _whole_axes(mesh, typed.sharding, typed.ndim))
            for x, typed in zip(operands, operand_types, strict=True)
        ]
        assigned = assign_axes(mesh, specs, sizes)
        summed_over: MeshAxes = sum((assigned.get(label, ()) for label in contracted), ())
        shardings = (
            tuple(NamedSharding(mesh, spec_of(x.labels, assigned)) for x in arrays)
            for arrays in (results, operands)
        )
        return mesh, lambda *shards: tuple(local(*shards, summed_over=summed_over)), *shardings

    rule, factor_sizes = _shardy_rule(operands, results, k_groups)
    function = custom_partitioning(lambda *arrays: tuple(local(*arrays, summed_over=())))
    function.def_partition(
        partition,
        decode_shardings=False,
        sharding_rule=rule,
        reduction_factors=contracted,
        **factor_sizes,
    )
    return function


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


def _shardy_rule(
    operands: Sequence[Labelled], results: Sequence[Labelled], k_groups: int
) -> tuple[str, dict[str, int]]:
    """A rule such as `m (k e16), m k -> m n`, where `e16` is the 16 bytes of one group."""
    # JAX wants the sizes of just those factors that are never a whole dimension.
    sizes = {"k": k_groups} if k_groups > 1 else {}
    unnamed = (f"other{i}" for i in itertools.count())

    def factor(label: str | None, size: int) -> str:
        if label is None or (label == "k" and k_groups == 1):
            return next(unnamed)
        if label != "k" or size == k_groups:
            sizes.pop(label, None)
            return label
        sizes[f"e{size // k_groups}"] = size // k_groups
        return f"(k e{size // k_groups})"

    sides = (", ".join(" ".join(map(factor, *x)) for x in side) for side in (operands, results))
    return " -> ".join(sides), sizes
