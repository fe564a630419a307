"""Laying out a model a part at a time, so that no more than a part need be in memory."""

import json
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from jax_mxmma._checkpoints.exporting import gpt_oss, layers, layout
from jax_mxmma._core.problem import Shape


class ExportedModel:
    """Turns tensors into those that are stored, and then describes them.

    Args:
      shapes: those of all the model's tensors.
      packed: the names of those that are quantised.
    """

    def __init__(
        self,
        shapes: Mapping[str, Shape],
        packed: Collection[str],
        config: object,
        linear: set[str],
        round_inputs: bool,
    ) -> None:
        self._outline = layers.outline(shapes, _without_quantization(config), linear)
        self._is_gpt_oss = gpt_oss.is_wanted(shapes, packed, self._outline.config)
        self._layout = layout.CompressedLayout(round_inputs) if packed else None

    def store(self, part: Mapping[str, Any]) -> list[dict[str, np.ndarray]]:
        """The tensors of each layer. A part holds whole modules, and whole sets of experts."""
        if self._is_gpt_oss:
            return gpt_oss.lay_out(part, self._outline.config)
        served = layers.read(part, self._outline)
        plain = [{name: x} for name, x in served.plain.items()]
        return plain + (self._layout.store(served) if self._layout else [])

    def config(self) -> dict[str, Any]:
        """config.json, once every part has been stored."""
        if not self._layout:
            return self._outline.config
        quantization = gpt_oss.QUANTIZATION if self._is_gpt_oss else self._layout.describe()
        return self._outline.config | {"quantization_config": quantization}


def _without_quantization(config: object) -> dict[str, Any]:
    """A copy of `config` that no longer describes the checkpoint that it came from."""
    if not isinstance(config, Mapping):
        raise TypeError(
            f"config is a {type(config).__name__}; expected the model's config.json as a dictionary"
        )
    try:
        model = json.loads(json.dumps(dict(config)))
    except (TypeError, ValueError) as error:
        raise TypeError(f"config holds what JSON cannot; expected plain values: {error}") from error
    sections = [model]
    for section in sections:
        section.pop("quantization_config", None)
        section.pop("compression_config", None)
        if isinstance(section.get("quantization"), dict):  # MLX's.
            del section["quantization"]
        sections += [x for x in section.values() if isinstance(x, dict)]
    return model
