"""Matrices that were joined after they were quantised, so that each has scales of its own."""

from jax_mxmma._checkpoints.configs import Config
from jax_mxmma._checkpoints.fp8 import block_heights
from jax_mxmma._checkpoints.tensors import Tensor


def for_each_row(layer: str, config: Config, data: Tensor, scale: Tensor) -> Tensor:
    """A scale for each row, if `scale` has one for each of the matrices that were joined."""
    if len(data.shape) < 2 or not (heights := _parts(layer, config, data.shape[-2])):
        return scale
    shape = (*data.shape[:-2], len(heights))
    if scale.shape not in (shape, (*shape, 1)) or _is_sharded(layer, config):
        return scale
    return scale.converted(data.shape[:-1], lambda x: x.reshape(shape).repeat(heights, -1))


def grids(layer: str, config: Config, data: Tensor, scale: Tensor, height: int) -> list[int]:
    """How many rows each grid of scales covers, if there are several, in blocks of `height`."""
    rank = len(data.shape)
    if height == 1 or rank < 2 or len(scale.shape) < rank:
        return []
    rows, down = data.shape[-2], scale.shape[rank - 2]

    def fits(heights: list[int]) -> bool:
        return bool(heights) and len(block_heights(heights, height)) == down

    parts, shards = _parts(layer, config, rows), _shards(layer, config, rows)
    # These are known to be cut up, even where one grid would have as many rows.
    if _is_sharded(layer, config):
        return shards if fits(shards) else []
    is_packed = rank == 3 and data.name != layer and config.producer.startswith("compressed")
    if is_packed and fits(parts):
        return parts
    if fits([rows]):
        return []
    found = [heights for heights in (parts, shards) if fits(heights)]
    if len({tuple(block_heights(heights, height)) for heights in found}) > 1:
        raise data.error(
            f"has {scale}, which fits a grid for each of Q, K and V, and also one for each of "
            f'{len(shards)} shards; expected "attention_projection_layout" in {config.file.name} '
            'to be "fused_qkv" if it has shards'
        )
    return found[0] if found else []


def _parts(layer: str, config: Config, rows: int) -> list[int]:
    """The heights of the matrices that were joined in this one. Only its name tells."""
    name, model, shares = layer.rpartition(".")[2], config.model, []
    if name == "qkv_proj" and (heads := model.get("num_attention_heads")):
        groups = model.get("num_key_value_heads") or heads
        key = model.get("head_dim") or 1
        value = (model.get("head_dim") and model.get("v_head_dim")) or key
        shares = [heads * key, groups * key, groups * value]
    elif name in ("gate_up_proj", "w13") and model.get("model_type") != "gpt_oss":
        shares = [1, 1]  # gpt-oss interleaves its two.
    heights = [rows * share // sum(shares) for share in shares]
    return heights if sum(heights) == rows else []


def _shards(layer: str, config: Config, rows: int) -> list[int]:
    """Attention may be stored ready for several devices, with a shard for each key head."""
    count = config.model.get("num_key_value_heads") if layer.endswith("qkv_proj") else None
    return [rows // count] * count if count and count <= rows and rows % count == 0 else []


def _is_sharded(layer: str, config: Config) -> bool:
    """Whether the config says so, as MiMo's does."""
    is_fused = config.model.get("attention_projection_layout") == "fused_qkv"
    is_mimo = str(config.model.get("model_type")).startswith("mimo_v2")
    return layer.endswith("qkv_proj") and (is_fused or is_mimo)
