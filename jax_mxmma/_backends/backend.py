"""What a backend is: a lowering for each kind of problem that it knows."""

import dataclasses
import warnings
from collections.abc import Callable, Collection, Mapping
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp

from jax_mxmma._backends.xla.packing import move_bits
from jax_mxmma._core.formats import FORMATS, INTEGER_FORMATS, Format
from jax_mxmma._core.problem import Problem, UnsupportedError
from jax_mxmma._core.products import Product

Arrays = dict[str, jax.Array]
# It takes a problem, that problem's inputs, and the caller's `config`.
Lower = Callable[[Any, Arrays, Any], Arrays]

# The fields of formats, products and roundings that every backend heeds. A new one starts in the
# `also` of a backend that has learnt it.
_FIELDS = """name element scale block shift block_rows zero
    a b out m n k a_batch b_batch inner_axes sparse segments index_batch groups has_global_scale
    epilogue row_scales column_scales bias bias_batch
    input shape rows columns format rotation size sign_stream scale_rule stream is_seeded peak
    has_peaks"""


def devices_of(platform: str) -> list[jax.Device]:
    """This process's devices, or none if JAX has no such platform."""
    try:
        return jax.local_devices(backend=platform)
    except RuntimeError:
        return []


def interleave(problem: Product, buffers: Arrays) -> Arrays:
    """Puts the parts of `b` back in the order that they came in, so XLA cancels both moves.

    They keep their shapes. Row `j` of matrix `i` is then row `(i // h * n + j) * h + i % h` of the
    whole buffer, where `h` is `problem.interleaved`.
    """

    def move(x: jax.Array) -> jax.Array:
        return jnp.moveaxis(x, -2, -2 - problem.inner_axes).reshape(x.shape)

    moved = (x.name for x in problem.inputs.values() if x.operand == "b")
    return buffers | {name: move_bits(move, buffers[name]) for name in moved}


# Every backend takes these: the integer families, and the rest by name, so that a new row of the
# table is never misread.
KERNEL_FORMATS = frozenset(INTEGER_FORMATS.values()) | frozenset(
    FORMATS[name]
    for name in """mxfp8_e4m3 mxfp8_e5m2 mxfp6_e2m3 mxfp6_e3m2 mxfp4 mxint8 nvfp4 fp8_1x128
        fp8_128x128 fp8_row fp8_tensor float32 bfloat16 float16 float8_e4m3fn float8_e5m2 int8 uint8
        int4 uint4""".split()  # noqa: SIM905
)


# The implementation that the call which is being lowered named, if any.
asked_for: ContextVar[str | None] = ContextVar("asked_for", default=None)


def announce_plain(reason: str) -> None:
    """Tells a caller who asked for kernels that, by design, plain operations do some work."""
    if asked := asked_for.get():
        message = f'implementation="{asked}" runs plain JAX operations here: {reason}'
        warnings.warn(message, stacklevel=2)


@dataclasses.dataclass(frozen=True)
class Lowering:
    """Turns one device's inputs into its outputs. It never sees an empty buffer.

    Attributes:
      fields: those that `function` heeds, with spaces between. A problem that sets any other is
        refused, so a new field is never silently ignored.
      formats: those that `function` takes, or None if it works from any format's row.
    """

    function: Lower
    fields: str
    formats: Collection[Format] | None = KERNEL_FORMATS


def heeding(
    functions: Mapping[type[Problem], Lower],
    also: str = "",
    formats: Collection[Format] | None = KERNEL_FORMATS,
) -> dict[type[Problem], Lowering]:
    """Lowerings that heed the fields which every backend knows, and those in `also`."""
    return {kind: Lowering(x, f"{_FIELDS} {also}", formats) for kind, x in functions.items()}


@dataclasses.dataclass(frozen=True)
class Backend:
    """A row of the table.

    Attributes:
      implementation: how a call asks for it.
      platform: the only one that it runs on, if any.
      is_default: whether a call that names no implementation tries it.
      warns: whether it gives its reason, once, when a call falls back from it.
      heeds_config: whether a call with a `config` raises instead of falling back.
    """

    name: str
    implementation: str
    platform: str | None
    lowerings: Mapping[type[Problem], Lowering]
    is_default: bool = True
    warns: bool = False
    heeds_config: bool = False

    def lacks(self, problem: Problem) -> str | None:
        """The kind of `problem` or one of its settings, if this backend does not know that."""
        if (lowering := self.lowerings.get(type(problem))) is None:
            return type(problem).__name__
        known, formats = lowering.fields.split(), lowering.formats
        for field, value in problem.settings():
            is_foreign = isinstance(value, Format) and formats is not None and value not in formats
            if field not in known or is_foreign:
                return f"{field}={value}"
        return None

    def lower(self, problem: Problem, buffers: Arrays, config: object) -> Arrays:
        if lacking := self.lacks(problem):
            raise UnsupportedError(f"{self.name} cannot do {lacking}")
        problem.check(buffers)
        return self.lowerings[type(problem)].function(problem, buffers, config)
