"""The handler that also keeps caches packed, by rounding what is written to them."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Jaxpr
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jax_mxmma._interpreter.handler import Site
from jax_mxmma._interpreter.names import Leaf
from jax_mxmma._interpreter.scope import typed
from jax_mxmma._interpreter.stored import RowForm, Stored, is_cache
from jax_mxmma._interpreter.views import MustExpand, Value, View, sizes_of
from jax_mxmma._ops import updates
from jax_mxmma._ops.mxarray import MXArray, changed, format_of, move_rows
from jax_mxmma._ops.quantize import dequantize
from jax_mxmma._rules.sharding import AnyMesh
from jax_mxmma._serving import packed
from jax_mxmma._serving.finding import find_caches
from jax_mxmma._serving.serving import WIDE_DTYPES, Serving, rounding_cast
from jax_mxmma._serving.writes import IN_PLACE, WRITES, result_form


class Caching(Serving):
    def arguments(self, jaxpr: Jaxpr, inputs: Sequence[Value], leaves: Sequence[Leaf]) -> list[Any]:
        found = find_caches(jaxpr, {i: leaves[i] for i, x in enumerate(inputs) if _is_view(x)})
        marked: list[Any] = [
            dataclasses.replace(x, is_cache=True) if i in found else x  # type: ignore[type-var]
            for i, x in enumerate(inputs)
        ]
        # An empty cache still has a format to give to its first rows.
        return [self.values(x) if _is_empty(x) and not x.is_cache else x for x in marked]

    def values(self, w: View) -> jax.Array:
        return dequantize(w.source, w.dtype) if _is_empty(w) else super().values(w)

    def write(self, site: Site, operands: Sequence[Value]) -> View:
        name = site.eqn.primitive.name
        if name not in WRITES:
            return super().write(site, operands)
        among = operands[:1] if name in IN_PLACE else operands
        cache: Any = next(filter(is_cache, among), None)
        if cache is None:
            is_weight = any(map(_is_view, among))
            advice = ", and is taken for a weight, since its name does not say cache" * is_weight
            raise MustExpand(f"it is an operand of {name}{advice}")
        if not all(role.is_finite for role in site.roles):
            raise MustExpand("it is filled with a constant that is not finite")
        form = RowForm.of(cache)

        def run(*operands: Any) -> MXArray:
            function, sources = WRITES[name](site, form, *operands)
            arrays = [
                self._new_rows(site, *source) if i and name in IN_PLACE else _rows(*source)
                for i, source in enumerate(sources)
            ]
            like = next(x for x in arrays if isinstance(x, MXArray))
            out = updates.combine(function, like, arrays, self.implementation)
            return updates.written_once(out) if name in IN_PLACE else out

        return _typed(run, operands, result_form(site, form), site.eqn.outvars[0].aval).view()

    def store(self, w: View, form: RowForm, aval: ShapedArray) -> Stored:
        return _typed(lambda w: _packed_rows(w, form), [w], form, aval)

    def shard(
        self, w: View, spec: PartitionSpec, mesh: AnyMesh
    ) -> tuple[Any, Any, Callable[[Any], View]]:
        if _is_empty(w):
            raise MustExpand("it is empty")
        whole, specs, own_part = super().shard(w, spec, mesh)
        return whole, specs, lambda q: dataclasses.replace(own_part(q), is_cache=w.is_cache)

    def _new_rows(self, site: Site, x: Value, form: RowForm) -> MXArray | jax.Array:
        """Packed rows that do not fit the cache are rounded again."""
        try:
            return _rows(x, form)
        except MustExpand as reason:
            assert isinstance(x, View)
            return _rows(self.expand(site, x, f"it is written to {form.name}, and {reason}"), form)


def _rows(x: Value, form: RowForm) -> MXArray | jax.Array:
    if isinstance(x, View):
        return _packed_rows(x, form)
    x = jnp.transpose(x, form.rows + form.blocked)
    return x.reshape(*x.shape[: len(form.rows)], math.prod(form.sizes))


def _packed_rows(w: View, form: RowForm) -> MXArray:
    if format_of(w.source) != form.format or RowForm.of(w).blocked != form.blocked:
        raise MustExpand(f"its format or its blocks are not those of {form.name}")
    if w.gains:
        raise MustExpand("it has been multiplied by a gain")
    if cast := rounding_cast(w) or (w.dtype not in WIDE_DTYPES and w.dtype):
        raise MustExpand(f"it has been cast to {cast}")
    rows, run = [w.axes[axis] for axis in form.rows], w.digits(form.blocked)
    shape = [w.shape[axis] for axis in form.rows]
    if _is_empty(w):
        q = move_rows(lambda leaf: leaf.reshape(*shape, leaf.shape[-1]), w.source)
    else:
        q = packed.as_array(w, rows, run)
    q = changed(q, axis=-1, dtype=form.dtype)
    for valid, fill in w.fills(digits := w.digits(form.rows)):  # Indices were out of bounds.
        is_valid = jnp.broadcast_to(valid, sizes_of(digits)).reshape(*shape, 1)
        row = jnp.full((*[1] * len(shape), q.shape[-1]), fill, jnp.float32)
        choose: Any = functools.partial(jnp.where, is_valid)
        q = updates.combine(choose, q, [q, row])
    return q


def _typed(
    function: Callable[..., MXArray], operands: Sequence[Any], form: RowForm, aval: ShapedArray
) -> Stored:
    """The rows that `function` makes, sharded as those of an array of type `aval`."""

    def specs(mesh: AbstractMesh) -> MXArray:
        shape = (*(aval.shape[axis] for axis in form.rows), math.prod(form.sizes))
        spec = PartitionSpec(*(aval.sharding.spec[axis] for axis in (*form.rows, form.blocked[0])))
        q = jax.eval_shape(lambda: updates.zeros(shape, form.format.name)).astype(form.dtype)
        return jax.tree.map(lambda leaf: leaf.spec, q.shardings(NamedSharding(mesh, spec)))

    def rows(*operands: Any) -> MXArray:
        return updates.with_global_scale(function(*operands))

    return Stored(typed(rows, operands, aval, specs), form)


def _is_view(x: object) -> bool:
    return isinstance(x, View)


def _is_empty(x: object) -> bool:
    return isinstance(x, View) and 0 in x.shape
