"""NVIDIA's ModelOpt: one algorithm for the model, or a table of them by layer."""

import fnmatch
import functools
from collections.abc import Callable, Iterator
from typing import Any

from jax_mxmma._checkpoints.configs import MIXED, Config
from jax_mxmma._checkpoints.configured.weight import Weight
from jax_mxmma._checkpoints.fp8 import TENSOR, TILE, repeated
from jax_mxmma._checkpoints.layouts import SWIZZLE_COLUMNS, SWIZZLE_ROWS, unswizzled
from jax_mxmma._checkpoints.tensors import Pending
from jax_mxmma._core.formats import SCALED_FORMATS
from jax_mxmma._core.problem import round_up

_NVFP4 = ("NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8")
_MX = {
    **dict.fromkeys(("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"), "mxfp4"),
    "MXFP8": "mxfp8_e4m3",
}
_FP8 = {
    # The shape of the scale tells these two apart.
    **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN"), TENSOR),
    **dict.fromkeys(("FP8_PB_WO", "FP8_PB_REAL", "FP8_BLOCK_SCALES"), TILE),
}
# Its `row_col` padding rounds the number of scales in a row up to this.
_PADDING = 16
# A rule that sets one of these is for a layer that does more than multiply.
_TRANSFORMS = ("pre_quant_scale", "has_zero_point", "lora_rank")


def candidates(weight: Weight) -> Iterator[Callable[[], Pending]]:
    for rule in _rules(weight.config, weight.layer):
        if transforms := [key for key in _TRANSFORMS if rule.get(key)]:
            raise weight.unsupported(f"{rule.get('quant_algo')!r} with {transforms}")
        yield functools.partial(_check, weight, rule)


def _rules(config: Config, layer: str) -> list[dict[str, Any]]:
    """A table names a layer, a module that holds it, or a pattern of either."""
    fields = config.modelopt
    if not (table := fields.get("quantized_layers")):
        return [fields]
    overall = [] if fields.get("quant_algo", MIXED) == MIXED else [fields]
    patterns, distinct = _summary(config)
    for depth in range(layer.count(".") + 1):
        name = layer.rsplit(".", depth)[0]
        keys = [name] if name in table else [p for p in patterns if fnmatch.fnmatchcase(name, p)]
        if keys:
            return [table[keys[0]], *overall]
    # It may also use the names of a model in memory, which joins and renames layers. No weight
    # has the types and shapes of two algorithms, so then those decide.
    return overall or distinct


@functools.lru_cache(1)
def _summary(config: Config) -> tuple[list[str], list[dict[str, Any]]]:
    """The patterns and the distinct rules of a table, which may have a row for every expert."""
    table = config.modelopt["quantized_layers"]
    distinct = {(rule.get("quant_algo"), rule.get("group_size")): rule for rule in table.values()}
    return [key for key in table if "*" in key], [*distinct.values()]


def _check(weight: Weight, rule: dict[str, Any]) -> Pending:
    algorithm = str(rule["quant_algo"]).upper()
    if algorithm not in (known := [*_NVFP4, *_MX, *_FP8]):
        raise weight.unsupported(f"{rule['quant_algo']!r}; expected {known}")
    if algorithm in _MX:
        if weight.is_bare_stack and weight.parts["scale"].name.endswith("_weight_scale"):
            raise weight.unsupported(f"{algorithm!r} in blocks along the experts' outputs")
        return weight.mx(_MX[algorithm])
    if algorithm in _FP8:
        size = _FP8[algorithm] == TILE and rule.get("group_size")
        return weight.fp8((size, size) if size else _FP8[algorithm])
    return _nvfp4(weight, rule.get("group_size"))


def _nvfp4(weight: Weight, group: int | None) -> Pending:
    data, scale, _ = weight.take("data", "scale", "multiplier")
    if weight.is_bare_stack and data.shape[:-1] != scale.shape[:-1]:
        weight = weight.transposed()  # gpt-oss and Llama 4 keep their inputs first.
        data, scale, _ = weight.take("data", "scale", "multiplier")
    format = SCALED_FORMATS["nvfp4"]
    columns = format.blocks(format.length(data.shape[-1]))
    if group == 2 * format.block and scale.shape[-1:] != (columns,):
        scale = repeated(scale, data, format.length(data.shape[-1]), (1, group), format.block)
        return weight.changed(scale=scale).nvfp4()
    if len(data.shape) != 2 or len(scale.shape) != 2:
        # ModelOpt itself pads and swizzles only matrices.
        scale = unswizzled(scale, data, columns) if weight.swizzled else scale
        return weight.changed(scale=scale).nvfp4()

    rows, width, padded = data.shape[0], scale.shape[1], round_up(columns, _PADDING)
    fits_rows = scale.shape in ((rows, columns), (rows, padded))
    tiled = (round_up(columns, SWIZZLE_COLUMNS), padded)
    fits_tiles = scale.shape[0] == round_up(rows, SWIZZLE_ROWS) and width in tiled
    is_suspect = fits_rows and fits_tiles and (weight.is_post_processed or width != columns)
    if is_suspect and weight.swizzled is None:
        raise data.error(
            f"has {scale}, which ModelOpt may have put in cuBLAS's tile order without recording "
            "it; expected swizzled=True if it was exported with enable_swizzle_layout, and "
            "swizzled=False if not"
        )
    if weight.swizzled or (weight.swizzled is None and fits_tiles and not fits_rows):
        scale = unswizzled(scale, data, width if fits_tiles else columns)
    elif not fits_rows:
        return weight.nvfp4()  # Which says what is wrong.
    scale = scale.converted((rows, columns), lambda array: array[:, :columns])
    return weight.changed(scale=scale).nvfp4()
