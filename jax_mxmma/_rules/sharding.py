"""How operations follow the sharding of their operands: Auto, Explicit and `shard_map`.

Dimensions are named by labels, as in einsum. Leading dimensions are a batch.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from jax_mxmma._core.problem import Shape

T = TypeVar("T")
Labels = tuple[str | None, ...]
MeshAxes = tuple[str, ...]
AnyMesh = Mesh | AbstractMesh


def label_dimensions(labels: str, shape: Shape) -> Labels:
    """Names every dimension. One that is empty or broadcast cannot be split, and has no name."""
    names = [*(f"batch{i}" for i in range(len(shape) - len(labels), 0, -1)), *labels]
    pairs = zip(names, shape, strict=True)
    return tuple(name if size > 1 and name != "_" else None for name, size in pairs)


def label_blocked(shape: Shape, axis: int) -> Labels:
    return tuple("k" if i == axis else f"axis{i}" for i in range(len(shape)))


def assign_axes(
    mesh: AnyMesh, arrays: Sequence[tuple[Labels, PartitionSpec]], sizes: Mapping[Any, int]
) -> dict[str | None, MeshAxes]:
    """Gives each mesh axis to one label at most. Labels choose in the order of `sizes`."""
    assigned: dict[str | None, MeshAxes] = {}
    for label, size in sizes.items():
        taken = {axis for axes in assigned.values() for axis in axes}
        for labels, spec in arrays:
            entry = dict(zip(labels, spec, strict=False)).get(label)
            wanted = entry if isinstance(entry, tuple) else (entry,) if entry else ()
            axes = tuple(axis for axis in wanted if axis not in taken)
            if label and axes and size % math.prod(mesh.shape[axis] for axis in axes) == 0:
                assigned[label] = axes
                break
    return assigned


def spec_of(labels: Labels, assigned: dict[str | None, MeshAxes]) -> PartitionSpec:
    return PartitionSpec(*(assigned.get(label) for label in labels))


def explicit_spec(x: jax.Array) -> PartitionSpec:
    return jax.typeof(x).sharding.spec


def follow_explicit_axes(
    function: Callable[..., T], operands: Sequence[Any], out_specs: Callable[[AbstractMesh], object]
) -> T:
    """Calls `function` with Explicit mesh axes made Auto, and types its result by `out_specs`."""
    meshes = [jax.typeof(x).sharding.mesh for x in jax.tree.leaves(operands)]
    mesh = next((m for m in (jax.sharding.get_abstract_mesh(), *meshes) if not m.empty), None)
    if mesh is None or not mesh.explicit_axes:
        return function(*operands)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(
            function, axes=mesh.explicit_axes, out_sharding=out_specs(mesh)
        )(*operands)


def product_spec(
    mesh: AnyMesh, a: jax.Array, b: jax.Array, bias: jax.Array | None = None
) -> PartitionSpec:
    """The sharding of `a @ b.mT + bias`: a mesh axis goes to the first dimension that wants it."""
    operands = {own: x for own, x in (("mk", a), ("nk", b), ("_n", bias)) if x is not None}
    batch = np.broadcast_shapes(*(x.shape[:-2] for x in operands.values()))
    shape = (*batch, a.shape[-2], b.shape[-2])
    labels = label_dimensions("mn", shape)
    arrays = [(label_dimensions(own, x.shape), explicit_spec(x)) for own, x in operands.items()]
    return spec_of(labels, assign_axes(mesh, arrays, dict(zip(labels, shape, strict=True))))


def across_spec(mesh: AnyMesh, a: jax.Array, b: jax.Array, k: int, is_stack: bool) -> PartitionSpec:
    """The sharding of `a @ b`, where the rows of `b` hold `k` elements."""
    batch = np.broadcast_shapes(a.shape[:-2], () if is_stack else b.shape[:-2])
    labels = label_dimensions("mk", shape := (*batch, a.shape[-2], k))
    operands = ("mn", a), ("gnk" if is_stack else "nk", b)
    arrays = [(label_dimensions(own, x.shape), explicit_spec(x)) for own, x in operands]
    return spec_of(labels, assign_axes(mesh, arrays, dict(zip(labels, shape, strict=True))))


def grouped_spec(
    mesh: AnyMesh, a: jax.Array, b: jax.Array, index: jax.Array | None = None, b_labels: str = "gnk"
) -> PartitionSpec:
    """The sharding of a product with a stack `b`, whose rows keep an axis that `a` names too."""
    operands = [("mk", a), (b_labels, b)] + ([] if index is None else [("", index)])
    batch = np.broadcast_shapes(a.shape[:-2], () if index is None else index.shape)
    shape = (*batch, a.shape[-2], b.shape[b_labels.index("n")])
    labels = label_dimensions("mn", shape)
    arrays = [(label_dimensions(own, x.shape), explicit_spec(x)) for own, x in operands]
    sizes = {labels[-1]: shape[-1]} | dict(zip(labels, shape, strict=True))
    return spec_of(labels, assign_axes(mesh, arrays, sizes))


def vary_together(tree: T) -> T:
    """Makes all leaves vary over the same `shard_map` axes, so that shared ones sum gradients."""

    def varying(x: jax.Array) -> frozenset[str]:
        return jax.typeof(x).manual_axis_type.varying

    def vary(x: jax.Array) -> jax.Array:
        missing = tuple(sorted(union - varying(x)))
        return lax.pcast(x, missing, to="varying") if missing else x

    union = frozenset().union(*map(varying, jax.tree.leaves(tree)))
    return jax.tree.map(vary, tree)
