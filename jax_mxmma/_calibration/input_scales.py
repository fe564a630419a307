"""The scales with which servers round a layer's input, where those are fixed beforehand."""

import collections
import re
from collections.abc import Mapping, Sequence

import numpy as np

from jax_mxmma._calibration.moments import InputMoments
from jax_mxmma._calibration.selection import SelectedWeight
from jax_mxmma._core import joined
from jax_mxmma._core.formats import E2M1, E4M3
from jax_mxmma._core.layer_names import experts_of
from jax_mxmma._core.rounding import Rounding

# For each format of inputs that has such a scale, the formats of the weights that it goes with.
_WEIGHTS = {"nvfp4": ("nvfp4",), "fp8_tensor": ("fp8_tensor", "fp8_row")}
_EXPERT_NUMBER = re.compile(r"(?<=experts\.)\d+\.")


def find_layers(weights: Mapping[str, SelectedWeight], inputs: Rounding | None) -> list[str]:
    """The weights that get one. Servers scale the inputs of FP8 experts by token."""
    formats = _WEIGHTS.get(inputs.format.name, ()) if inputs else ()
    return [
        name
        for name, x in weights.items()
        if not x.matrices.is_looked_up and x.format.name in formats
        if x.format.has_global_scale or not experts_of(name)
    ]


def choose(
    weights: Mapping[str, SelectedWeight],
    moments: Mapping[str, Sequence[InputMoments]],
    inputs: Rounding | None,
) -> dict[str, np.ndarray]:
    """Under compressed-tensors' names. Each covers all the inputs that one kernel may round."""
    layers = {name.removesuffix(".weight"): name for name in find_layers(weights, inputs)}
    peaks = {}
    for layer, name in layers.items():
        matrices, own = weights[name].matrices, np.array([x.peak for x in moments[name]])
        # An expert sees too few tokens to go by, and so does a layer that was never run.
        own = np.where((own == 0) | bool(experts_of(name)), own.max(), own)
        peaks[layer] = own.reshape(matrices.sizes(matrices.stack))

    widths = {layer: weights[name].matrices.length for layer, name in layers.items()}
    alike = collections.defaultdict(list)
    for layer in layers:
        alike[_EXPERT_NUMBER.sub("", layer)].append(layer)
    for group in (*joined.find_sets(widths, ()), *alike.values()):
        if len({peaks[layer].shape for layer in group}) == 1:
            peaks |= dict.fromkeys(group, np.max([peaks[layer] for layer in group], 0))

    met = {layer: peak for layer, peak in peaks.items() if peak.all()}
    if inputs and inputs.format.has_global_scale:
        most = E2M1.largest * E4M3.largest
        return {f"{x}.input_global_scale": np.asarray(most / y, np.float32) for x, y in met.items()}
    return {f"{x}.input_scale": np.asarray(y / E4M3.largest, np.float32) for x, y in met.items()}
