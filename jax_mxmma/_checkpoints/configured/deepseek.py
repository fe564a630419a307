"""The `fp8` method: DeepSeek's layout, shared by Qwen, Kimi, MiniMax, Mistral and others."""

import functools
from collections.abc import Callable, Iterator

from jax_mxmma._checkpoints.configured import joined
from jax_mxmma._checkpoints.configured.weight import Weight
from jax_mxmma._checkpoints.fp8 import TENSOR, TILE, Block, check_block
from jax_mxmma._checkpoints.tensors import Pending
from jax_mxmma._core.formats import E8M0, I8

# The method of a weight that no config describes, whose scale has a name of this layout.
IMPLIED = "FP8 by its tensors' names"

_SIDES = [2**n for n in range(4, 11)]


def candidates(weight: Weight) -> Iterator[Callable[[], Pending]]:
    data, scale = weight.first, weight.parts.get("scale")
    producer, fields = weight.config.producer, weight.config.fields
    if data.dtype.kind in "iu" and scale and scale.dtype.itemsize == 1:
        # Bytes beside E8M0 scales: DeepSeek-V4's experts, or MXFP8 that has lost its type.
        if producer == IMPLIED and (data.dtype, scale.dtype) != (I8.dtype, E8M0.dtype):
            raise data.error(
                f"is in an unsupported scheme: no config.json names the format of it and {scale}"
            )
        yield from (functools.partial(weight.mx, format) for format in ("mxfp4", "mxfp8_e4m3"))
        return
    stated = fields.get("weight_block_size") or ((1, 32) if producer == "mxfp8" else None)
    if stated:
        rows, columns = stated
        check_block((rows, columns))
        yield functools.partial(weight.fp8, (rows, columns))
    elif "weight_block_size" not in fields:
        yield functools.partial(_unstated, weight, TILE)
    # One file may mix shapes of block, of which the config states just one.
    yield functools.partial(weight.fp8, TENSOR)
    yield functools.partial(_by_shapes, weight)


def _by_shapes(weight: Weight) -> Pending:
    """Blocks that are square or one row high, with a power of two for a side. One at most fits."""
    data, scale = weight.upright().take("data", "scale")
    if len(scale.shape) == len(data.shape) >= 2:
        (n, k), (down, across) = data.shape[-2:], scale.shape[-2:]
        for side in _SIDES if across > 1 else ():
            if -(-k // side) == across and (
                down in (n, -(-n // side))
                or joined.grids(weight.layer, weight.config, data, scale, side)
            ):
                return _unstated(weight, (1 if down == n else side, side))
    raise data.error(
        f"disagrees with the shape of {scale}: other blocks than weight_block_size in config.json "
        "must be square or one row high, and a power of two wide"
    )


def _unstated(weight: Weight, block: Block) -> Pending:
    """Reads blocks of a size that the config does not give, unless another fits more plainly."""
    item = weight.fp8(block)
    data, scale = weight.upright().take("data", "scale")
    if joined.grids(weight.layer, weight.config, data, scale, block[0]):
        return item
    stated = weight.config.fields.get("weight_block_size") or ()
    for size, count, side in zip(data.shape[-2:], scale.shape[-2:], block, strict=True):
        is_even = count > 1 and size % (count * _SIDES[0]) == 0
        if is_even and size // count != side and side not in stated:
            raise data.error(
                f"has {scale}, which fits blocks of {side} and of {size // count}; expected "
                "weight_block_size in a config.json beside the file to say which"
            )
    return item
