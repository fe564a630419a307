"""NVIDIA's ModelOpt: one algorithm for the model, or a table of them by layer."""

import fnmatch
import functools
from collections.abc import Callable, Iterator
from typing import Any

from jax_mxmma._checkpoints.configs import MIXED
from jax_mxmma._checkpoints.configured.weight import Weight
from jax_mxmma._checkpoints.layouts import (
    SWIZZLE_COLUMNS,
    SWIZZLE_ROWS,
    TENSOR,
    TILE,
    repeated,
    unswizzled,
)
from jax_mxmma._checkpoints.tensors import Pending
from jax_mxmma._core.formats import SCALED_FORMATS
from jax_mxmma._core.problem import round_up

_NVFP4 = ("NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8")
_MX = {
    **dict.fromkeys(("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8", "W4A8_MXFP4_MXFP8"), "mxfp4"),
    "MXFP8": "mxfp8_e4m3",
}
_FP8 = {
    # The shape of the scale tells these two apart.
    **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN"), TENSOR),
    **dict.fromkeys(("FP8_PB_WO", "FP8_PB_REAL", "FP8_BLOCK_SCALES"), TILE),
}
# Its `row_col` padding rounds the number of scales in a row up to this.
_PADDING = 16
_EITHER_ORDER = (
    "is read with its scales in row order, but ModelOpt may have put them in cuBLAS's tile order, "
    "which it does not record; pass swizzled=True if it did, and swizzled=False if not"
)


def candidates(weight: Weight) -> Iterator[Callable[[], Pending]]:
    for rule in _rules(weight.config.modelopt, weight.layer):
        yield functools.partial(_check, weight, rule)


def _rules(fields: dict[str, Any], layer: str) -> list[dict[str, Any]]:
    """A table names a layer, a module that holds it, or a pattern of either."""
    table = fields.get("quantized_layers") or {}
    if layer in table:
        return [table[layer]]
    if not table:
        return [fields]
    names = [layer.rsplit(".", depth)[0] for depth in range(layer.count(".") + 1)]
    patterns = [key for key in table if "*" in key]
    keys = (k for name in names for k in (name, *patterns) if fnmatch.fnmatchcase(name, k))
    found = [table[key] for key in keys if key in table][:1]
    if fields.get("quant_algo", MIXED) != MIXED:
        found.append(fields)
    # It may also use the names of a model in memory, which joins and renames layers. No weight
    # has the types and shapes of two algorithms, so then those decide.
    return found or [*{(x["quant_algo"], x.get("group_size")): x for x in table.values()}.values()]


def _check(weight: Weight, rule: dict[str, Any]) -> Pending:
    algorithm = str(rule["quant_algo"]).upper()
    if algorithm not in (known := [*_NVFP4, *_MX, *_FP8]):
        raise weight.unsupported(f"{rule['quant_algo']!r}; expected {known}")
    if weight.is_bare_stack:
        if algorithm in _MX:
            raise weight.unsupported(f"{algorithm!r} in blocks along the experts' outputs")
        weight = weight.transposed()
    if algorithm in _MX:
        return weight.mx(_MX[algorithm])
    if algorithm in _FP8:
        return weight.fp8(_FP8[algorithm])
    return _nvfp4(weight, rule.get("group_size"))


def _nvfp4(weight: Weight, group: int | None) -> Pending:
    data, scale, _ = weight.take("data", "scale", "multiplier")
    format = SCALED_FORMATS["nvfp4"]
    columns = format.blocks(format.length(data.shape[-1]))
    if group == 2 * format.block and scale.shape[-1:] != (columns,):
        return weight.changed(scale=repeated(scale, data, (1, group), format)).nvfp4()
    if len(data.shape) != 2 or len(scale.shape) != 2:
        # ModelOpt itself pads and swizzles only matrices.
        scale = unswizzled(scale, data, columns) if weight.swizzled else scale
        return weight.changed(scale=scale).nvfp4()

    rows, width, padded = data.shape[0], scale.shape[1], round_up(columns, _PADDING)
    fits_rows = scale.shape in ((rows, columns), (rows, padded))
    tiled = (round_up(columns, SWIZZLE_COLUMNS), padded)
    fits_tiles = scale.shape[0] == round_up(rows, SWIZZLE_ROWS) and width in tiled
    if weight.swizzled or (weight.swizzled is None and fits_tiles and not fits_rows):
        scale = unswizzled(scale, data, width if fits_tiles else columns)
    elif not fits_rows:
        return weight.nvfp4()  # Which says what is wrong.
    scale = scale.converted((rows, columns), lambda array: array[:, :columns])
    item = weight.changed(scale=scale).nvfp4()
    is_suspect = fits_rows and fits_tiles and (weight.is_post_processed or width != columns)
    return item._replace(warning=_EITHER_ORDER if is_suspect and weight.swizzled is None else None)
