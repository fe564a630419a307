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
    fields = weight.config.fields
    default = (1, 32) if weight.config.producer == "mxfp8" else TILE
    if block := fields.get("weight_block_size", default):
        rows, columns = block
        yield functools.partial(weight.fp8, (rows, columns))
    if not fields.get("weight_block_size") or (scale and scale.shape in ((), (1,))):
        yield functools.partial(weight.fp8, TENSOR)
