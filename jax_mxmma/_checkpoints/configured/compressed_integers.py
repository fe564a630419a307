"""compressed-tensors' integers: packed into int32 words, or one to a byte."""

from typing import Any

import numpy as np

from jax_mxmma._checkpoints import bit_strings, integers
from jax_mxmma._checkpoints.configured import joined
from jax_mxmma._checkpoints.configured.weight import Weight
from jax_mxmma._checkpoints.fp8 import ROW, TENSOR, Block, check_block, repeated
from jax_mxmma._checkpoints.layouts import spread
from jax_mxmma._checkpoints.tensors import Pending, Tensor
from jax_mxmma._core.formats import I8, I32, U8

PACKED, BYTES = "pack-quantized", "int-quantized"
# With these, each input has its own group. "weight" and "static" only order the rounding.
_SCATTERED = (True, "group", "dynamic")


def check(weight: Weight, scheme: str, args: dict[str, Any], block: Block) -> Pending:
    bits, group, is_symmetric = args["num_bits"], block[1], args.get("symmetric", True)
    integers.check_scheme(bits, group)
    if weight.is_bare_stack:
        raise weight.unsupported(f"{scheme!r} in a stack that does not show its input axis")
    is_packed = scheme == PACKED or (scheme != BYTES and weight.first.dtype == I32.dtype)
    roles = ["data", "scale", *["shape"] * is_packed, *["zero"] * (not is_symmetric)]
    if "order" in weight.parts or (group and args.get("actorder") in _SCATTERED):
        roles.append("order")
    parts = dict(zip(roles, weight.take(*roles), strict=True))
    data, zero, order = parts["data"], parts.get("zero"), parts.get("order")
    if data.dtype != (dtype := I32.dtype if is_packed else I8.dtype) or len(data.shape) < 2:
        raise data.error(f"has the wrong type for {scheme!r}; expected matrices of {dtype.name}")
    if not data.nbytes:
        raise data.error("is empty; expected a matrix of codes")
    if is_packed:
        k = _length(data, parts["shape"], bits, not is_symmetric)
        codes = integers.as_bytes(data)
    else:
        k, bits = data.shape[-1], 4 if bits <= 4 else 8
        codes = _unsigned(data, bits)
    if zero and zero.dtype == I32.dtype and is_packed:
        zero = _unpacked_down(zero, data, bits)
    elif zero:
        if zero.dtype != I8.dtype:
            raise zero.error("has the wrong type for zero points; expected int8 or packed int32")
        zero = _unsigned(zero, bits, is_paired=False)
    elif (stray := weight.parts.get("zero")) and stray.dtype == I32.dtype:
        raise stray.error("belongs to an unsupported scheme; a symmetric weight has none")
    # Releases up to 0.13 fill it with -1 until the inputs are reordered.
    order = None if order and np.all(order.read() == -1) else order

    def by_row(part: Tensor) -> Tensor:
        if block == TENSOR:
            return spread(joined.for_each_row(weight.layer, weight.config, data, part), data)
        if block == ROW or block[0] == 1:
            return part
        check_block(block)
        heights = joined.grids(weight.layer, weight.config, data, part, block[0])
        return repeated(part, data, k, block, group, heights)

    scale, zero = by_row(parts["scale"]), zero and by_row(zero)
    return integers.Integers(codes, k, bits, group, scale, zero, order=order).checked()


def _length(words: Tensor, shape: Tensor, bits: int, has_zero_points: bool) -> int:
    """How many codes a row has. Its last word may have room for more."""
    *stack, n, columns = words.shape
    sizes = shape.read()
    k = int(sizes.flat[-1]) if sizes.dtype.kind in "iu" and sizes.size else 0
    # Experts that were stacked after they were packed list the shape of each of their matrices.
    if k and stack and shape.shape[:-1] == tuple(stack) and shape.shape[-1] % 2 == 0:
        heights, widths = sizes[..., ::2], sizes[..., 1::2]
        fits = np.all(heights.sum(-1) == n) and np.all(widths == k)
        if has_zero_points and np.any(heights[..., :-1] * bits % 32):
            raise words.error(
                "is in an unsupported scheme: it joins matrices whose zero points end inside a word"
            )
    else:
        fits = sizes.tolist() == [*stack, n, k]
    if not fits or k < 1 or -(-k * bits // 32) != columns:
        raise words.error(f"disagrees with {shape}, which holds {sizes}, for codes of {bits} bits")
    if 32 % bits and -(-k // (32 // bits)) == columns:
        raise words.error(
            f"is in an unsupported scheme: its {k} codes of {bits} bits may or may not cross "
            "words, by the release that packed them"
        )
    return k


def _unsigned(signed: Tensor, bits: int, is_paired: bool = True) -> Tensor:
    """Codes counted from the lowest value, from the int8 values themselves."""
    is_paired &= bits == 4

    def convert(values: np.ndarray) -> np.ndarray:
        codes = values.view(np.uint8)
        codes += 1 << bits - 1
        if bits < 8 and codes.max(initial=0) >> bits:
            raise signed.error(f"holds values that do not fit its {bits} bits")
        return bit_strings.paired(codes) if is_paired else codes

    if not signed.shape:
        signed = signed.viewed(signed.dtype, (1,))
    length = signed.shape[-1]
    if is_paired:
        return signed.viewed(U8.dtype).regrouped(length, -(-length // 2), convert)
    return signed.row_wise(length, convert, U8.dtype)


def _unpacked_down(zero: Tensor, data: Tensor, bits: int) -> Tensor:
    """Zero points are packed along the outputs."""
    *stack, n, _ = data.shape
    groups = zero.shape[-1] if zero.shape else 1
    shape = (*stack, -(-n * bits // 32), groups)
    integers.check_shape(zero, shape, data, f"zero points of {bits} bits")

    def convert(words: np.ndarray) -> np.ndarray:
        return bit_strings.unpacked(words.mT.copy().view(np.uint8), bits, n).mT.copy()

    return zero.converted((*stack, n, groups), convert, U8.dtype)
