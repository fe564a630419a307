"""What the interpreter asks of its client at each use of a weight."""

import dataclasses
import math
import os
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Jaxpr
from jax.extend.source_info_util import register_exclusion
from jax.sharding import PartitionSpec

from jax_mxmma._core import compat
from jax_mxmma._interpreter.names import Leaf
from jax_mxmma._interpreter.roles import Role
from jax_mxmma._interpreter.stored import RowForm, Stored
from jax_mxmma._interpreter.views import MustExpand, Value, View
from jax_mxmma._ops.contraction import Axes
from jax_mxmma._rules.sharding import AnyMesh, vary_together

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
# What `warnings` has shown, so that a function called outside `jit` does not repeat itself.
_SHOWN: dict[Any, Any] = {}
# Source lines are those of the model, and not of the interpreter.
register_exclusion(os.path.dirname(__file__))


@dataclasses.dataclass(frozen=True)
class Site:
    """One equation of the traced function.

    Attributes:
      eqn: the equation, or None for the function as a whole.
      name_stack: the named scopes round the equation, joined by slashes.
      roles: the role of each operand.
      key: a random key that no other equation or turn of a loop has, if the caller gave one.
      is_backward: whether the equation is part of a gradient.
      is_adapter: whether it is one of the two products of a low-rank adapter.
      group_sizes: the sizes of the groups, if the equation is a ragged product.
      permutation: the axes of a transpose of the result, if that is the next equation.
      steady_axes: those along which the first operand is known not to vary.
    """

    eqn: Any
    name_stack: str
    roles: tuple[Role, ...] = ()
    key: jax.Array | None = None
    is_backward: bool = False
    is_adapter: bool = False
    group_sizes: jax.Array | None = None
    permutation: tuple[int, ...] | None = None
    steady_axes: tuple[int, ...] = ()

    @property
    def place(self) -> tuple[str, int]:
        """The file and line of the model that the equation comes from."""
        user_frame = compat.private("source_info_util:user_frame", "quantized")
        frame = self.eqn and user_frame(self.eqn.source_info.traceback)
        return (frame.file_name, frame.start_line) if frame else ("<unknown>", 0)

    @property
    def line(self) -> str:
        return "{}:{}".format(*self.place)

    @property
    def is_ours(self) -> bool:
        """Whether the equation is part of a call to this library."""
        return self.place[0].startswith(_PACKAGE)

    @property
    def dimension_numbers(self) -> lax.DotDimensionNumbers:
        ragged = self.eqn.params.get("ragged_dot_dimension_numbers")
        return ragged.dot_dimension_numbers if ragged else self.eqn.params["dimension_numbers"]

    @property
    def axes(self) -> tuple[Axes, Axes]:
        """The axes of a product's two operands. A ragged product's groups are `rhs`'s batch."""
        contracted, batch = self.dimension_numbers
        if ragged := self.eqn.params.get("ragged_dot_dimension_numbers"):
            batch = (), ragged.rhs_group_dimensions

        def side(i: int) -> Axes:
            named = (*batch[i], *contracted[i])
            free = [axis for axis in range(self.eqn.invars[i].aval.ndim) if axis not in named]
            return Axes(tuple(batch[i]), tuple(free), tuple(contracted[i]))

        return side(0), side(1)

    def warn(self, message: str, category: type[Warning] = UserWarning) -> None:
        warnings.warn_explicit(message, category, *self.place, registry=_SHOWN)

    def swapped(self, out: jax.Array) -> jax.Array:
        """Turns `out`, the product of the operands in reverse order, into the equation's result."""
        batch, rest = len(self.axes[0].batch), out.ndim - len(self.axes[0].free)
        return out.transpose([*range(batch), *range(rest, out.ndim), *range(batch, rest)])

    def bind(self, *operands: jax.Array) -> Any:
        """Applies the equation's own primitive to `operands`."""
        primitive, sizes = self.eqn.primitive, self.group_sizes
        operands = operands if sizes is None else (*operands, sizes)
        params = primitive.get_bind_params(self.eqn.params)
        if params.get("out_sharding") and jax.sharding.get_abstract_mesh().are_all_axes_auto:
            params = params | {"out_sharding": None}  # `typed` applies it.
        return primitive.bind(*operands, **params)


class Handler:
    """Computes each use of a view. This base class does as the function would, on plain arrays."""

    # Whether `product` also gets the products between plain arrays.
    sees_plain_products = False
    # What the handler's work depends on besides its `decisions`, if that work can be cached.
    settings: tuple[Hashable, ...] | None = None
    decisions: Sequence[Any] = ()

    def view(self, name: str, source: Any) -> View:
        return View.of(name, source)

    def arguments(self, jaxpr: Jaxpr, inputs: Sequence[Value], leaves: Sequence[Leaf]) -> list[Any]:
        """What the traced function runs on. This is where a view may become a cache."""
        return [*inputs]

    def finish(self) -> None:
        """May raise, before any change reaches the caller's arguments."""

    def repeats(self, decisions: Sequence[Any]) -> bool:
        """Makes another handler's `decisions` again, and says whether they came out the same."""
        return True

    def type_of(self, w: View) -> ShapedArray:
        """The type that the function is traced with in the place of the argument `w`."""
        return jax.typeof(w.source)

    def values(self, w: View) -> jax.Array:
        return w.values()

    def product(self, site: Site, lhs: Value, rhs: Value) -> jax.Array:
        """Computes a `dot_general`, or a ragged one of `[M, K]` rows, or raises `MustExpand`."""
        operands = [self.values(x) if isinstance(x, View) else x for x in (lhs, rhs)]
        return site.bind(*vary_together(operands))

    def lookup(self, site: Site, w: View) -> jax.Array:
        """The values of `w`, a view of the vectors that a `gather` or a `dynamic_slice` chose."""
        return self.values(w)

    def expand(self, site: Site, w: View, reason: str) -> jax.Array:
        """Writes the values of `w` out to memory, for a use that is no product or look-up."""
        return self.values(w)

    def write(self, site: Site, operands: Sequence[Value]) -> View:
        """The cache that an equation makes, if it is one that writes rows to a cache."""
        raise MustExpand(f"it is an operand of {site.eqn.primitive.name}")

    def store(self, w: View, form: RowForm, aval: ShapedArray) -> Stored:
        """The rows of a cache in `form`, sharded as those of `aval`, or else `MustExpand`."""
        raise NotImplementedError

    def pass_over(self, site: Site) -> None:
        """Hears of an equation that runs unchanged, hiding its products from `product`."""

    def result(self, site: Site, w: View) -> Any:
        """What the function returns in the place of `w`."""
        return self.values(w)

    def shard(
        self, w: View, spec: PartitionSpec, mesh: AnyMesh
    ) -> tuple[Any, Any, Callable[[Any], View]]:
        """What to pass to `shard_map` for `w`, its specs, and how a device makes its view."""

        def own_part(w: View) -> View:
            for axis, names in enumerate(spec):
                if (parts := count_parts(mesh, names)) > 1:
                    shape = (*w.shape[:axis], parts, w.shape[axis] // parts, *w.shape[axis + 1 :])
                    w = w.reshape(shape).pick(axis, lax.axis_index(names))
            return w

        return w, PartitionSpec(), own_part


def count_parts(mesh: AnyMesh, names: str | tuple[str, ...] | None) -> int:
    """The number of parts into which an entry of a `PartitionSpec` splits its axis."""
    names = names if isinstance(names, tuple) else (names,) if names else ()
    return math.prod(mesh.shape[name] for name in names)
