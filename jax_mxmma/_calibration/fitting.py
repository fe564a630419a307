"""Quantising one matrix to fit the inputs that it was seen to meet."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_mxmma._backends.xla import scaling, searching
from jax_mxmma._calibration import gptq, guided
from jax_mxmma._core.formats import F32, WHOLE, Format
from jax_mxmma._core.problem import round_up
from jax_mxmma._ops.global_scales import quantize_under
from jax_mxmma._ops.mxarray import MXArray, parts_of
from jax_mxmma._ops.quantize import quantize, standing_for

_SEARCH_ELEMENTS = 1 << 22
# On a CPU a run of this many rows stays in cache under every scale. Elsewhere launches cost most.
_GPTQ_ROWS = {"cpu": 256}
_GPTQ_ROWS_ELSEWHERE = 1 << 14
# What a block's scale may grow by in a search, at the least.
_HEADROOM = 2


def by_search(
    rows: jax.Array, format: Format, importance: np.ndarray | None, bound: np.ndarray | None
) -> MXArray:
    return _array(rows, *_search(rows, format, importance, bound))


def by_gptq(
    rows: jax.Array, format: Format, moments: np.ndarray, bound: np.ndarray | None
) -> MXArray:
    """`rows` must be finite, and `moments` positive definite."""
    start, feedback = _prepare(rows, format, moments, bound)
    return _array(rows, *_by_panels(gptq.round_rows, _panel_rows(rows), rows, start, feedback))


def by_guidance(
    rows: jax.Array,
    format: Format,
    moments: np.ndarray,
    bound: np.ndarray | None,
    gradients: np.ndarray | None,
) -> MXArray:
    """As `by_gptq`. The moments of `gradients`, if any, must be positive definite too."""
    start, feedback = _prepare(rows, format, moments, bound)
    inputs = guided.prepare(rows, start, moments, feedback)
    if gradients is None:
        return _array(rows, *_by_panels(guided.round_rows, _panel_rows(rows), rows, start, inputs))
    return _array(rows, *guided.round_matrix(rows, start, inputs, gradients))


def _prepare(
    rows: jax.Array, format: Format, moments: np.ndarray, bound: np.ndarray | None
) -> tuple[scaling.BlockScales, gptq.Feedback]:
    start = (
        _search(rows, format, np.diag(moments), bound)[1]
        if gptq.is_settled(format)
        else _start(rows, format, bound)
    )
    feedback = gptq.factor(moments, format)
    if not jnp.isfinite(feedback.cost).all():
        raise FloatingPointError("the inputs' second moments could not be factored in float32")
    return start, feedback


def _panel_rows(rows: jax.Array) -> int:
    most = _GPTQ_ROWS.get(next(iter(rows.devices())).platform, _GPTQ_ROWS_ELSEWHERE)
    return -(-len(rows) // -(-len(rows) // most))


def _search(
    rows: jax.Array, format: Format, importance: np.ndarray | None, bound: np.ndarray | None
) -> tuple[jax.Array, scaling.BlockScales]:
    size = len(rows)
    if format.block_rows != WHOLE:
        size = round_up(max(_SEARCH_ELEMENTS // rows.shape[1], 1), format.block_rows)
    weights = np.ones(rows.shape[1], np.float32) if importance is None else importance
    return _by_panels(_search_panel, size, rows, _start(rows, format, bound), weights[None])


@jax.jit
def _search_panel(
    rows: jax.Array, start: scaling.BlockScales, importance: jax.Array
) -> tuple[jax.Array, scaling.BlockScales]:
    return searching.round_under(rows, searching.search(rows, start, importance))


@functools.partial(jax.jit, static_argnums=1)
def _start(rows: jax.Array, format: Format, bound: np.ndarray | None) -> scaling.BlockScales:
    """The `floor` rule's scales, under the global scale of the module's `bound` if there is one."""
    if not format.has_global_scale:
        return scaling.of(format, parts_of(quantize(rows, format.name)))
    assert bound is not None
    q = quantize_under(rows, jnp.minimum(bound * _HEADROOM, F32.largest), format, -1, "floor")
    return scaling.of(format, parts_of(q))


def _by_panels(
    run: Callable[..., Any], size: int, rows: jax.Array, start: scaling.BlockScales, shared: Any
) -> Any:
    firsts = range(0, len(rows), size)
    panels = [run(*_panel((rows, start), i, min(size, len(rows) - i)), shared) for i in firsts]
    return jax.tree.map(_join_rows, *panels)


@functools.partial(jax.jit, static_argnums=2)
def _panel(tree: Any, first: int, size: int) -> Any:
    return jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, first, size), tree)


def _join_rows(*parts: jax.Array) -> np.ndarray:
    """Joins them on the host, since XLA would compile for each number of parts."""
    return np.concatenate(parts)


def _array(rows: jax.Array, data: jax.Array, chosen: scaling.BlockScales) -> MXArray:
    return standing_for(rows, 1, chosen.format, {"data": data} | chosen.parts)
