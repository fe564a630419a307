"""The handler that reads `MXArray`s packed, and says where it cannot."""

import dataclasses
import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from jax_mxmma._core.formats import WHOLE, WIDE_FLOATS, Scaling
from jax_mxmma._core.problem import Shape
from jax_mxmma._core.rounding import Rounding
from jax_mxmma._interpreter import gains
from jax_mxmma._interpreter.handler import Handler, Site, count_parts
from jax_mxmma._interpreter.views import MustExpand, Value, View, count, in_stored_order
from jax_mxmma._ops.mxarray import (
    MXArray,
    changed,
    format_of,
    join_blocked,
    parts_of,
    split_blocked,
)
from jax_mxmma._ops.quantize import dequantize
from jax_mxmma._serving import packed
from jax_mxmma._serving.products import PackedProduct

WIDE_DTYPES = [element.dtype for element in WIDE_FLOATS]


class ExpansionWarning(UserWarning):
    """`quantized` gave an operation the values of an `MXArray`, as it could not read it packed."""


class SkippedCastWarning(UserWarning):
    """`quantized` multiplied by an `MXArray`'s own values, which a cast would have rounded."""


class Serving(Handler):
    def __init__(self, implementation: str | None) -> None:
        self.implementation = implementation
        # The sizes of each source's blocked axes. Rules that outlive a trace hold no array by it.
        self._blocked: dict[int, Shape] = {}
        self._types: dict[Hashable, Any] = {}
        self._said: set[Any] = set()

    def view(self, name: str, source: MXArray, dtype: np.dtype | None = None) -> View:
        w = View.of(name, join_blocked(source), dtype).reshape(source.shape)
        self._blocked[id(w.source)] = tuple(source.shape[axis] for axis in source.blocked_axes)
        return w

    def _argument(self, w: View) -> MXArray:
        sizes = self._blocked[id(w.source)]
        return split_blocked(w.source, sizes) if sizes[1:] else w.source

    def a_format(self, site: Site, weight: int, w: View) -> Rounding | None:
        return None

    def type_of(self, w: View) -> Any:
        q = self._argument(w)
        kind = jax.typeof(q.data_bits), format_of(q), q.shape, q.blocked_axes, w.dtype
        if kind not in self._types:  # A model has many weights, and few kinds of them.
            traced = jax.make_jaxpr(dequantize, static_argnums=1)(q, w.dtype)
            self._types[kind] = traced.out_avals[0]
        return self._types[kind]

    def values(self, w: View) -> jax.Array:
        return packed.values(w)

    def product(self, site: Site, lhs: Any, rhs: Any) -> jax.Array:
        dtype = site.eqn.outvars[0].aval.dtype
        # Such as a mask, which JAX too converts to the type of the result.
        lhs, rhs = (
            x if isinstance(x, View) or x.dtype in WIDE_DTYPES else x.astype(dtype)
            for x in (lhs, rhs)
        )
        if other := [x for x in (dtype, lhs.dtype, rhs.dtype) if x not in WIDE_DTYPES]:
            raise MustExpand(f"the product is in {other[0]}")
        if 0 in (*lhs.shape, *rhs.shape):
            raise MustExpand("the product is empty")
        if site.group_sizes is not None and not isinstance(rhs, View):
            raise MustExpand("it is the rows of a ragged product with plain matrices")
        if not isinstance(rhs, View):
            return site.swapped(self._multiply(site, 0, rhs, lhs))
        try:
            return self._multiply(site, 1, lhs, rhs)
        except MustExpand as reason:
            if not isinstance(lhs, View):
                raise
            if site.group_sizes is None and math.prod(lhs.shape) > math.prod(rhs.shape):
                return self.product(site, lhs, self.expand(site, rhs, str(reason)))
            return self.product(site, self.expand(site, lhs, str(reason)), rhs)

    def _multiply(self, site: Site, weight: int, x: Value, w: View) -> jax.Array:
        w_axes, dtype = site.axes[weight], site.eqn.outvars[0].aval.dtype
        if isinstance(x, View) and (x.gains or w.gains):
            raise MustExpand("both operands are packed, and one has a gain")
        x, bare, gain = (x, w, None) if isinstance(x, View) else gains.split(site, weight, x, w)
        is_across = packed.blocked_run(w, w.digits(w_axes.free))
        a_format = None if is_across else self.a_format(site, weight, w)
        sums = dtype if gain is None else jnp.float32
        product = PackedProduct(
            site.axes[1 - weight], w_axes, site.group_sizes, sums, a_format, self.implementation
        )
        if is_across and not isinstance(x, View):
            out = product.across_blocks(x, bare)
        else:
            out = product(x, bare)
        for each in (x, w):
            if isinstance(each, View) and (cast := rounding_cast(each)):
                text = f"skips its cast to {cast}, and multiplies by its exact values"
                self._warn(SkippedCastWarning, site, each, text)
        return out if gain is None else (out * gain).astype(dtype)

    def lookup(self, site: Site, w: View) -> jax.Array:
        if w.source.axis in w.picked_axes and not packed.blocked_run(w, w.digits()):
            return self.expand(site, w, f"the look-up is along its blocked axis, {w.source.axis}")
        return self.values(w)

    def expand(self, site: Site, w: View, reason: str) -> jax.Array:
        self._warn(ExpansionWarning, site, w, f"expands it to {w.dtype}{[*w.shape]}: {reason}")
        return self.values(w)

    def result(self, site: Site, w: View) -> Any:
        # Moves may cancel, as when NNX scans a later axis and then stores the weight again.
        is_in_order = not (w.tables or w.gains) and w.digits() == in_stored_order(w.digits())
        is_argument = is_in_order and len(w.casts) == 1 and id(w.source) in self._blocked
        if is_argument and (q := self._argument(w)).shape == w.shape:
            return q
        return self.expand(site, w, "the function returns it rearranged or cast")

    def shard(
        self, w: View, spec: PartitionSpec, mesh: Mesh | AbstractMesh
    ) -> tuple[Any, Any, Callable[[Any], View]]:
        """Passes an `MXArray` with a leaf axis for each axis of `w`, but one for the blocked."""
        q, names = w.source, [*spec, *[None] * (w.ndim - len(spec))]
        run = packed.blocked_run(w, w.digits())
        stored = sorted(range(w.ndim), key=lambda i: [(x.axis, -x.stride) for x in w.axes[i][:1]])
        blocked = [axis for axis in stored if set(w.axes[axis]) & set(run)]
        rows = [axis for axis in stored if axis not in blocked]
        outer, *inner = [count_parts(mesh, names[axis]) for axis in blocked] or [1]
        format = format_of(q)
        unit = format.block or format.padding_unit
        is_cut = math.prod(inner) > 1 or (outer > 1 and count(run) % (outer * unit))
        if is_cut or w.digits(blocked) != run or w.fills(w.digits()):
            raise MustExpand("shard_map cuts its blocks")
        whole = packed.as_array(w, [w.axes[axis] for axis in rows], run)
        by_rows = jax.P(*(names[axis] for axis in rows))
        by_blocks = jax.P(*(names[axis] for axis in rows + blocked[:1]))
        specs = {part.name: by_rows if part.extent == WHOLE else by_blocks for part in format.parts}
        shape = [w.shape[axis] // count_parts(mesh, names[axis]) for axis in rows + blocked]

        def own_part(q: MXArray) -> View:
            part = dataclasses.replace(View.of(w.name, q, w.dtype), casts=w.casts)
            return part.reshape(shape).transpose(np.argsort(rows + blocked).tolist())

        return whole, changed(whole, {name: specs[name] for name in parts_of(q)}), own_part

    def _warn(self, category: type[Warning], site: Site, w: View, text: str) -> None:
        """Once for each line and reason, so that a deep model does not bury the rest."""
        if (site.place, text) not in self._said:
            self._said.add((site.place, text))
            scope = f" in {site.name_stack}" if site.name_stack else ""
            site.warn(f"{w.name} is {w.source.format}, but quantized{scope} {text}", category)


def rounding_cast(w: View) -> Any:
    """The first cast that could change a value. Only a power of two scales exactly in bfloat16."""
    exact = [jnp.bfloat16] if format_of(w.source).scaling is Scaling.POWER_OF_TWO else []
    harmless = (*exact, w.casts[0])
    casts = [x for x in w.casts[1:] if x not in harmless]
    casts += [x for gain in w.gains for x in gain.casts[1:]]
    return next((x.name for x in casts if x.itemsize < 4), None)
