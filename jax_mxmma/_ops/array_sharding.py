"""How the leaves of an `MXArray` are split among devices, and indexed once they are."""

from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jax_mxmma._core.formats import WHOLE, Format
from jax_mxmma._core.problem import Shape, pieces_of
from jax_mxmma._rules import sharding as rules


def of_parts(
    format: Format, shape: Shape, axis: int, sharding: NamedSharding
) -> dict[str, NamedSharding]:
    """The sharding of each part, for an array of `shape` that is blocked along `axis`."""
    labels = rules.label_blocked(shape, axis)
    sizes = dict(zip(labels, shape, strict=True))
    sizes["k"] = pieces_of(format.stored_length(sizes["k"]), format.block or format.padding_unit)
    assigned = rules.assign_axes(sharding.mesh, [(labels, sharding.spec)], sizes)
    rows = (*labels[:axis], *labels[axis + 1 :])
    specs = {x.name: (*rows, None if x.extent == WHOLE else "k") for x in format.parts}
    return {name: sharding.update(spec=rules.spec_of(x, assigned)) for name, x in specs.items()}


def index(leaf: jax.Array, items: tuple[Any, ...]) -> jax.Array:
    """`leaf[items]`. JAX cannot type that where an Explicit mesh splits an axis that it indexes."""
    spec = rules.explicit_spec(leaf)
    is_whole = [isinstance(x, slice) and x == slice(None) for x in items if x is not None]
    is_whole += [True] * (leaf.ndim - len(is_whole))
    kept = PartitionSpec(*(x if whole else None for x, whole in zip(spec, is_whole, strict=True)))
    # Arrays in the index are operands too, but slices are static.
    arrays = {i: x for i, x in enumerate(items) if isinstance(x, jax.Array)}
    split = [x for x in arrays.values() if any(rules.explicit_spec(x))]
    if kept == spec and not split:
        return leaf[items]

    def out_spec(mesh: AbstractMesh) -> PartitionSpec:
        if len(arrays) == 1 and split and split[0] is items[0]:  # Rows of an embedding.
            own = rules.explicit_spec(split[0])
            return PartitionSpec(*own, *[None] * (jax.eval_shape(whole).ndim - len(own)))
        return jax.eval_shape(whole).sharding.spec

    def whole() -> jax.Array:
        return run(jax.sharding.reshard(leaf, kept), jax.sharding.reshard(arrays, PartitionSpec()))

    def run(leaf: jax.Array, arrays: dict[int, jax.Array]) -> jax.Array:
        return leaf[tuple(arrays.get(i, x) for i, x in enumerate(items))]

    return rules.follow_explicit_axes(run, (leaf, arrays), out_spec)
