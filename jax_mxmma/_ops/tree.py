"""Quantising the weights of a whole parameter tree."""

import contextlib
import dataclasses
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import EllipsisType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from jax_mxmma._core.formats import scaled_format
from jax_mxmma._core.layer_names import find_plain
from jax_mxmma._core.messages import one_of
from jax_mxmma._core.names import parts_of_path, select
from jax_mxmma._core.rounding import SCALE_RULES
from jax_mxmma._ops import checks
from jax_mxmma._ops.global_scales import choose_bounds, may_be_joined, quantize_under
from jax_mxmma._ops.mxarray import MXArray
from jax_mxmma._ops.quantize import quantize
from jax_mxmma._ops.rounding_error import measure_errors

Match = str | Iterable[str] | Callable[[str, jax.Array], bool]


@dataclasses.dataclass(frozen=True)
class TensorReport:
    """What quantising one tensor saved and cost.

    Errors are NaN if it held NaN or infinity, or had no values, as under `jax.eval_shape`.
    """

    bytes_before: int
    bytes_after: int
    relative_error: float
    """The norm of the error over the norm of the tensor."""
    max_error: float
    """The largest absolute error of any element."""

    def _cells(self) -> dict[str, str]:
        """Its line of a report's table, under the headings."""
        return {
            "bytes before": f"{self.bytes_before:,}",
            "after": f"{self.bytes_after:,}",
            "rel. error": f"{self.relative_error:.2%}",
            "max error": f"{self.max_error:.3g}",
        }


class TreeReport(dict[str, TensorReport]):
    """A `TensorReport` under the name of each quantised tensor. It prints as a table."""

    def __repr__(self) -> str:
        before = sum(row.bytes_before for row in self.values())
        after = sum(row.bytes_after for row in self.values())
        rows = [{"tensor": name} | row._cells() for name, row in self.items()]
        rows.append({"tensor": "total", "bytes before": f"{before:,}", "after": f"{after:,}"})
        columns = []
        for heading in rows[0]:
            cells = [heading, *(row.get(heading, "") for row in rows)]
            align, width = str.ljust if heading == "tensor" else str.rjust, max(map(len, cells))
            columns.append([align(cell, width) for cell in cells])
        return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def quantize_tree(
    tree: Any,
    format: str,
    *,
    match: Match | EllipsisType = ...,
    axis: int = -1,
    scale_rule: str = "floor",
) -> tuple[Any, TreeReport]:
    """Quantises the matching weights of a pytree, and reports bytes and error for each.

    A weight is a floating-point array of at least 16 bits and two dimensions, so biases, norms
    and `MXArray`s stay as they are. Its name is its path joined by dots: `layers.0.kernel`.
    In `nvfp4` the matrices of a module share a global scale, which is a power of two.

    Args:
      tree: Any pytree.
      format: As for `quantize`, like `scale_rule`.
      match: Names or patterns such as `"*.mlp.*"`, each of which must match a weight; or a
        function of a weight's name and value. The default is every weight, but for those in a
        flat mapping of Hugging Face names that servers keep plain, such as embeddings and routers.
      axis: The axis that products contract: -1 for `[out, in]` weights, -2 for Flax's kernels.

    Returns:
      The tree with an `MXArray` in place of each matching weight, and the report.
    """
    found = scaled_format(format)
    names, leaves, structure = named_leaves(tree)
    positions = find_weights("tree", names, leaves)
    weights = {name: leaves[position] for name, position in positions.items()}
    chosen = matching(weights, "*") - kept_plain(tree) if match is ... else matching(weights, match)
    weights = {name: weight for name, weight in weights.items() if name in chosen}

    bounds = {}
    if found.has_global_scale and may_be_joined(weights):
        for name, weight in {(x.dtype, x.ndim): (n, x) for n, x in weights.items()}.values():
            with _naming(name):
                _check(weight, axis, scale_rule)
        bounds = choose_bounds(weights, dict.fromkeys(weights, axis), found)
    report = TreeReport()
    for name, weight in weights.items():
        with _naming(name):
            if bounds:
                packed = quantize_under(weight, bounds[name], found, axis, scale_rule)
            else:
                packed = quantize(weight, format, axis=axis, scale_rule=scale_rule)
        leaves[positions[name]] = packed
        report[name] = TensorReport(weight.nbytes, packed.nbytes, *measure_errors(weight, packed))
    return jax.tree.unflatten(structure, leaves), report


def _check(weight: jax.Array | np.ndarray, axis: int, scale_rule: str) -> None:
    """Raises what `quantize` would."""
    checks.wide_float("x", jax.typeof(weight))
    one_of("scale_rule", scale_rule, (*SCALE_RULES, "search"))
    if not isinstance(axis, numbers.Integral):
        raise TypeError(f"axis is {axis!r}; expected an integer")
    normalize_axis_index(axis, weight.ndim, "axis")


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        error.add_note(f"while quantising {name!r}")
        raise


def named_leaves(tree: Any) -> tuple[list[str], list[Any], Any]:
    """The names of the leaves, the leaves with each `MXArray` whole, and the structure."""
    paths, structure = jax.tree.flatten_with_path(tree, is_leaf=lambda x: isinstance(x, MXArray))
    names = [".".join(parts_of_path(path)) for path, _ in paths]
    return names, [leaf for _, leaf in paths], structure


def find_weights(argument: str, names: list[str], leaves: list[Any]) -> dict[str, int]:
    """The position of each float array of two or more dimensions."""
    positions: dict[str, int] = {}
    for position, (name, leaf) in enumerate(zip(names, leaves, strict=True)):
        if _is_weight(leaf) and positions.setdefault(name, position) != position:
            raise ValueError(f"{argument} has two weights named {name!r}")
    return positions


def kept_plain(tree: Any) -> set[str]:
    """The weights that servers keep plain, if `tree` is a flat mapping such as `export` takes."""
    items = tree.items() if isinstance(tree, Mapping) else ()
    # Experts that are quantised already still show where their router is.
    return find_plain(
        {str(n): x.shape for n, x in items if _is_weight(x) or isinstance(x, MXArray)}
    )


def matching(weights: Mapping[str, Any], match: Match, argument: str = "match") -> set[str]:
    if callable(match):
        return {name for name, weight in weights.items() if match(name, weight)}
    return select(weights, match, argument, "float weight of two or more dimensions")


def _is_weight(leaf: object) -> bool:
    return (
        isinstance(leaf, jax.Array | np.ndarray)
        and leaf.ndim >= 2
        and jnp.issubdtype(leaf.dtype, jnp.floating)
        and leaf.dtype.itemsize >= 2
    )
