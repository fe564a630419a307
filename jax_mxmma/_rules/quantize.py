"""The quantising primitive."""

import jax
import jax.numpy as jnp

from jax_mxmma._backends import xla_blocks
from jax_mxmma._core.formats import PLAIN_FORMATS
from jax_mxmma._core.rounding import Quantize, Rounding
from jax_mxmma._rules.operand import Operand, refuse_gradient
from jax_mxmma._rules.primitive import LocalCall, bind, define_primitive


def rounded(
    x: jax.Array, rounding: Rounding, key: jax.Array | None, implementation: str | None
) -> Operand:
    """Quantises along the last axis, which holds whole blocks."""
    x, format = refuse_gradient(x), rounding.format
    buffers = {"x": x}
    if key is not None:
        shape = (*x.shape[:-1], format.blocks(x.shape[-1]))
        buffers["seeds"] = jax.random.bits(key, shape, jnp.uint32)
    if format.has_global_scale:
        data, *scales = xla_blocks.quantize_with_global_scale(x, rounding, buffers.get("seeds"))
        return Operand(data, format, *scales)
    problem = Quantize(PLAIN_FORMATS[x.dtype.name].element, x.shape, rounding, key is not None)
    chosen = "xla" if implementation == "xla" else None
    outputs = bind(quantize_p, problem, buffers, implementation=chosen)
    return Operand(outputs["data"], format, outputs["scale"])


quantize_p = define_primitive("mxmma_quantize", LocalCall.run)
