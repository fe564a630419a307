"""Searching a module's scales a panel at a time, which bounds memory and compiles few shapes."""

import math
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jax_mxmma._core.formats import WHOLE, Format
from jax_mxmma._core.problem import round_up
from jax_mxmma._ops import rounding_error
from jax_mxmma._ops.global_scales import choose_bounds, quantize_under
from jax_mxmma._ops.mxarray import MXArray, changed, parts_of
from jax_mxmma._ops.quantize import dequantize, quantize
from jax_mxmma._ops.tree import TensorReport

PANEL_ELEMENTS = 1 << 17
# A multiple of every block. Blocks that stand alone are regrouped into rows of this length.
_WIDTH = 128


def quantize_module(
    tensors: Mapping[str, Any], axes: Mapping[str, int], format: Format
) -> tuple[dict[str, MXArray], dict[str, TensorReport]]:
    """Those that `axes` names, as `quantize_tree` would search them, with NumPy leaves."""
    weights = {name: as_floats(tensors[name]) for name in axes}
    bounds = choose_bounds(weights, axes, format) if format.has_global_scale else {}
    packed, rows = {}, {}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for name, axis in axes.items():
            x = np.moveaxis(np.asarray(weights.pop(name)), axis, -1)
            stack = x.reshape(-1, *x.shape[-2:])
            each = bounds[name].reshape(-1, 1, 1) if bounds else [None] * len(stack)
            found = [_matrix(*pair, format, pool) for pair in zip(stack, each, strict=True)]
            q = found[0][0]
            if x.ndim > 2:
                q = changed(q, _joined(np.stack, [q for q, _ in found]))
            packed[name] = q if axis == -1 else q.mT
            errors = rounding_error.of_panels([x for _, panels in found for x in panels])
            rows[name] = TensorReport(tensors[name].nbytes, q.nbytes, *errors)
    return packed, rows


def as_floats(x: Any) -> Any:
    return dequantize(x, x.dtype) if isinstance(x, MXArray) else x


def _matrix(
    x: np.ndarray, bound: Any, format: Format, pool: ThreadPoolExecutor
) -> tuple[MXArray, list[np.ndarray]]:
    """The quantised matrix, and the errors of its panels."""
    (n, k), block = x.shape, format.block
    is_regrouped = format.block_rows == 1 and block != WHOLE and k % block == 0
    width = _WIDTH if is_regrouped else k
    rows = round_up(math.ceil(PANEL_ELEMENTS / width), format.block_rows or n)
    flat = x.ravel()

    def search(start: int) -> tuple[MXArray, np.ndarray]:
        panel = flat[start : start + rows * width]
        if spare := rows * width - len(panel):
            panel = np.concatenate([panel, np.zeros(spare, x.dtype)])
        return jax.device_get(_search(jax.device_put(panel.reshape(rows, width)), bound, format))

    panels, errors = zip(*pool.map(search, range(0, flat.size, rows * width)), strict=True)
    leaves = _joined(np.concatenate, panels)
    leaves = {x.name: _resized(leaves[x.name], (n, x.columns(k))) for x in format.parts}
    return changed(panels[0], leaves), [*errors]


def _resized(leaf: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Drops the padding with no copy, or repeats a global scale for each row."""
    size = math.prod(shape)
    return leaf.ravel()[:size].reshape(shape) if leaf.size >= size else np.resize(leaf, shape)


def _search(x: jax.Array, bound: jax.Array | None, format: Format) -> tuple[MXArray, jax.Array]:
    # XLA takes over twice as long if these steps are one program.
    if bound is None:
        q = quantize(x, format.name, scale_rule="search")
    else:
        q = quantize_under(x, bound, format, -1, "search")
    return q, rounding_error.measure_panel(x, q, 0, len(x), 0)


def _joined(join: Any, arrays: Any) -> dict[str, np.ndarray]:
    return {name: join([parts_of(q)[name] for q in arrays]) for name in parts_of(arrays[0])}
