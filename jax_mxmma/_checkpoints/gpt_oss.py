"""gpt-oss: MXFP4 experts as blocks `[experts, N, K / 32, 16]` and scales `[experts, N, K / 32]`.

Transformers names them `x_blocks` and `x_scales`, OpenAI `x.blocks` and `x.scales`. OpenAI's
config.json names no format, so the names alone identify them.
"""

import functools
import re
from collections.abc import Iterator, Mapping

from jax_mxmma._checkpoints.layouts import quantized
from jax_mxmma._checkpoints.tensors import Entry, Pending, Tensor, among, needed
from jax_mxmma._core.formats import E8M0, SCALED_FORMATS, U8

_FORMAT = SCALED_FORMATS["mxfp4"]
_PART = re.compile(r"(.+[._])(?:blocks|scales)")


def entries(tensors: Mapping[str, Tensor]) -> Iterator[Entry]:
    matches = (_PART.fullmatch(n) for n, t in tensors.items() if t.dtype in (U8.dtype, E8M0.dtype))
    for prefix in dict.fromkeys(match[1] for match in matches if match):
        parts = among(tensors, f"{prefix}blocks", f"{prefix}scales")
        if f"{prefix}blocks" not in parts and among(tensors, f"{prefix}weight", f"{prefix}qweight"):
            continue  # Other producers call theirs `scales` too.
        yield Entry(prefix[:-1], parts, functools.partial(_check, prefix, parts))


def _check(prefix: str, parts: Mapping[str, Tensor]) -> Pending:
    blocks, scales = needed(parts, f"{prefix}blocks", f"{prefix}scales")
    block_bytes = _FORMAT.row_bytes(_FORMAT.block)
    if not scales.shape or blocks.shape != (*scales.shape, block_bytes):
        raise blocks.error(
            f"disagrees with the shape of {scales}: expected {block_bytes} bytes for each scale"
        )
    data = blocks.viewed(blocks.dtype, (*scales.shape[:-1], scales.shape[-1] * block_bytes))
    return quantized(_FORMAT, data, scales)
