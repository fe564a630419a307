"""The `fp8` method: DeepSeek's layout, shared by Qwen, Kimi, MiniMax, Mistral and others."""

import functools
from collections.abc import Callable, Iterator

from jax_mxmma._checkpoints.configured.weight import Weight
from jax_mxmma._checkpoints.layouts import TENSOR, TILE
from jax_mxmma._checkpoints.tensors import Pending


def candidates(weight: Weight) -> Iterator[Callable[[], Pending]]:
    data, scale = weight.first, weight.parts.get("scale")
    if data.dtype.kind in "iu" and scale and scale.dtype.itemsize == 1:
        # Bytes beside E8M0 scales: DeepSeek-V4's experts, or MXFP8 that has lost its type.
        yield from (functools.partial(weight.mx, format) for format in ("mxfp4", "mxfp8_e4m3"))
        return
    if _is_transposed(weight):
        weight = weight.transposed()
    fields = weight.config.fields
    default = (1, 32) if weight.config.producer == "mxfp8" else TILE
    if block := fields.get("weight_block_size", default):
        rows, columns = block
        yield functools.partial(weight.fp8, (rows, columns))
    if not fields.get("weight_block_size") or (scale and scale.shape in ((), (1,))):
        yield functools.partial(weight.fp8, TENSOR)


def _is_transposed(weight: Weight) -> bool:
    """Qwen3-VL stacks its experts as `[experts, in, out]`, and only their sizes show it."""
    if not weight.is_bare_stack or len(weight.first.shape) != 3:
        return False
    _, inputs, outputs = weight.first.shape
    outer, inner = (outputs, inputs) if weight.layer.endswith("down_proj") else (inputs, outputs)
    if outer == inner:
        return weight.config.model.get("model_type") in ("qwen3_vl_moe", "qwen3_vl_moe_text")
    return outer == weight.config.model.get("hidden_size")
