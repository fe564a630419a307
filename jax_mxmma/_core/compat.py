"""Every import from an unstable part of JAX, so that a new release needs changes only here."""

from jax._src.callback import _callback_op_sharding as callback_sharding
from jax._src.callback import emit_python_callback
from jax._src.dispatch import prim_requires_devices_during_lowering
from jax._src.interpreters.batching import BatchTracer
from jax._src.interpreters.partial_eval import dce_rules
from jax.core import ShapedArray, Tracer
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

__all__ = [
    "BatchTracer",
    "Primitive",
    "ShapedArray",
    "Tracer",
    "ad",
    "batching",
    "callback_sharding",
    "custom_partitioning",
    "dce_rules",
    "emit_python_callback",
    "mlir",
    "prim_requires_devices_during_lowering",
]
