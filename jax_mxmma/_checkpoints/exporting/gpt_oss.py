"""gpt-oss's own layout: stacks of MXFP4 experts as blocks and scales, and all else plain."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from jax_mxmma._checkpoints.exporting import checking
from jax_mxmma._core.layer_names import experts_of
from jax_mxmma._ops.mxarray import MXArray

_STACKS = ("experts.gate_up_proj", "experts.down_proj")
# transformers reads these as patterns.
_PLAIN = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
QUANTIZATION = {"quant_method": "mxfp4", "modules_to_not_convert": _PLAIN}


def is_wanted(names: Collection[str], packed: Collection[str], config: Mapping[str, Any]) -> bool:
    """Whether the experts are quantised, and have gpt-oss's interleaved rows and its biases."""
    return any(
        experts_of(name) and (config.get("model_type") == "gpt_oss" or f"{name}_bias" in names)
        for name in packed
    )


def lay_out(tensors: Mapping[str, Any], config: Mapping[str, Any]) -> list[dict[str, np.ndarray]]:
    """The tensors of each layer."""
    stored = []
    for name, tensor in tensors.items():
        if name.endswith(_STACKS) != isinstance(tensor, MXArray):
            given = tensor if isinstance(tensor, MXArray) else "plain"
            raise ValueError(
                f"tensors[{name!r}] is {given}; expected every {' and '.join(_STACKS)} in mxfp4 "
                "and all else plain, as gpt-oss's layout has them"
            )
        if not isinstance(tensor, MXArray):
            stored.append({name: np.asarray(tensor)})
            continue
        if (model_type := config.get("model_type")) != "gpt_oss":
            raise ValueError(
                f"tensors[{name!r}] has a bias as gpt-oss's experts do, but config has model_type "
                f"{model_type!r}; expected 'gpt_oss', the only one with a layout for them, or a "
                "plain array"
            )
        stack = checking.on_host(name, tensor, ["mxfp4"], is_stack=True)
        checking.check_bias(name, stack, tensors.get(f"{name}_bias"))
        blocks = stack.data_bits.reshape(*stack.scale_bits.shape, -1)
        stored.append({f"{name}_blocks": blocks, f"{name}_scales": stack.scale_bits})
    return stored
