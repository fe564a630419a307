"""Declaring each layer such that servers have a kernel for it, and keep its values."""

import collections
import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jax_mxmma._core import joined
from jax_mxmma._core.formats import INTEGER_FORMATS
from jax_mxmma._core.layer_names import experts_of
from jax_mxmma._ops.mxarray import MXArray, format_of

_FLOATS = ("mxfp4", "nvfp4", "mxfp8_e4m3", "fp8_128x128", "fp8_row", "fp8_tensor")
FORMATS = (*_FLOATS, *dict.fromkeys(x.family for x in INTEGER_FORMATS.values()))
INPUT_SCALE = re.compile(r"(.*)[._](input_(?:(?:global_)?scale|zero_point))")
# The tensor beside a weight that holds its input's calibrated scale.
_INPUT_SCALES = {
    "nvfp4": "input_global_scale",
    "fp8_row": "input_scale",
    "fp8_tensor": "input_scale",
}
# What a format is written as when its inputs are rounded at run time.
_ROUNDED = {x: x for x in ("mxfp8_e4m3", "fp8_128x128", "fp8_row", "int8_row")}
_ROUNDED["fp8_tensor"] = "fp8_row"


class Scheme(NamedTuple):
    format: str
    inputs: str = "plain"
    """One of plain, dynamic and calibrated."""

    def __str__(self) -> str:
        return self.format + f" with {self.inputs} inputs" * (self.inputs != "plain")


PLAIN = Scheme("plain")


def choose(
    matrices: Mapping[str, MXArray],
    plain: Mapping[str, np.ndarray],
    sets: list[list[str]],
    round_inputs: bool,
) -> dict[str, Scheme]:
    """The scheme of each layer in `sets`. A kernel takes one set, or all of a layer's experts."""
    input_scales = _input_scales(matrices, plain)
    kernels = collections.defaultdict(list)
    for layers in sets:
        kernels[experts_of(layers[0]) or layers[0]].append(layers)

    chosen: dict[str, Scheme] = {}
    for kernel in kernels.values():
        given = {
            layer: Scheme(
                matrices[layer].format, "calibrated" if layer in input_scales else "plain"
            )
            if layer in matrices
            else PLAIN
            for layers in kernel
            for layer in layers
        }
        scheme = _only_scheme(given)
        if scheme.inputs == "calibrated":
            _check_input_scales(kernel, input_scales)
        if scheme != PLAIN:
            scheme = _fitted(scheme, [{x: matrices[x] for x in layers} for layers in kernel])
        if round_inputs and scheme.inputs == "plain" and scheme.format in _ROUNDED:
            _check_whole_blocks({layer: matrices[layer] for layer in given})
            scheme = Scheme(_ROUNDED[scheme.format], "dynamic")
        chosen |= dict.fromkeys(given, scheme)
    return chosen


def _only_scheme(given: Mapping[str, Scheme]) -> Scheme:
    (first, scheme), *_ = given.items()
    for layer, other in given.items():
        if other != scheme:
            raise ValueError(
                f"tensors has {first!r} ({scheme}) and {layer!r} ({other}), which servers may run "
                "in one kernel; expected one format for both"
                + ("" if experts_of(first) else joined.way_round([layer, first, *given]))
            )
    return scheme


def _fitted(scheme: Scheme, kernel: list[dict[str, MXArray]]) -> Scheme:
    """The scheme under which servers take these matrices as they are."""
    format, is_calibrated = scheme.format, scheme.inputs == "calibrated"
    matrices = {layer: q for each in kernel for layer, q in each.items()}
    first = next(iter(matrices))
    are_experts = experts_of(first) is not None
    uneven = [layer for layer, q in matrices.items() if not _is_shared(q)]
    if format == "fp8_128x128" and uneven:
        raise ValueError(
            f"tensors['{uneven[0]}.weight'] is fp8_128x128 whose rows were cut or joined within a "
            "block; expected whole blocks of 128 rows. Quantise each matrix apart, or use fp8_row"
        )
    if format == "fp8_tensor":
        # Kernels for rounded inputs would round a joined matrix again, to one scale.
        is_split = any(len({q.scale_bits[0, 0] for q in each.values()}) > 1 for each in kernel)
        if uneven or (is_split if is_calibrated else are_experts):
            format = "fp8_row"
    if is_calibrated and are_experts and format == "fp8_row":
        raise ValueError(
            f"tensors['{first}.input_scale'] is beside experts in {scheme.format}; expected none, "
            "since servers take one only for fp8_tensor with one scale for gate and up. Leave the "
            "experts' input scales out, and servers work them out for each token"
        )
    if is_calibrated:
        return Scheme(format, "calibrated")
    # vLLM and SGLang have no weight-only kernel for these experts.
    return Scheme(format, "dynamic" if are_experts and format.startswith("fp8") else "plain")


def _check_whole_blocks(matrices: Mapping[str, MXArray]) -> None:
    for layer, q in matrices.items():
        if q.shape[-1] % (block := format_of(q).block or 1):
            raise ValueError(
                f"tensors['{layer}.weight'] has {q.shape[-1]} inputs; expected a multiple of "
                f"{block}, since round_inputs is true. Use fp8_row for this layer"
            )


def _is_shared(q: MXArray) -> bool:
    """Whether repeated scales are still equal. Slicing and joining rows may have ended that."""
    scale, rows = q.scale_bits, format_of(q).block_rows or len(q.scale_bits)
    return rows == 1 or np.array_equal(scale, scale[np.arange(len(scale)) // rows * rows])


def _input_scales(
    matrices: Mapping[str, MXArray], plain: Mapping[str, np.ndarray]
) -> dict[str, float]:
    """That of each layer which has one. Servers fail on one that the config does not declare."""
    found = {}
    for match in filter(None, map(INPUT_SCALE.fullmatch, plain)):
        name, (layer, kind) = match[0], match.groups()
        format = matrices[layer].format if layer in matrices else "plain"
        if name != f"{layer}.{_INPUT_SCALES.get(format)}" or plain[name].size != 1:
            raise ValueError(
                f"tensors[{name!r}] has {plain[name].size} values, beside a {format} weight; "
                "expected one value, as input_scale beside fp8_tensor or fp8_row, or as "
                "input_global_scale (a divisor) beside nvfp4. Without it, inputs stay plain"
            )
        found[layer] = value = float(plain[name][0])
        if not 0 < value < np.inf:
            raise ValueError(f"tensors[{name!r}] is {value}; expected a positive, finite {kind}")
    return found


def _check_input_scales(kernel: list[list[str]], input_scales: Mapping[str, float]) -> None:
    for layers in kernel:
        if len({input_scales[layer] for layer in layers}) > 1:
            raise ValueError(
                f"tensors has the input scales { {x: input_scales[x] for x in layers} }; expected "
                "one value, since a server that joins these layers rounds their input once"
                + joined.way_round(layers)
            )
