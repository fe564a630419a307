"""A weight that a config describes: its parts' names, and the layouts that producers share."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jax_mxmma._checkpoints import layouts
from jax_mxmma._checkpoints.configs import Config
from jax_mxmma._checkpoints.tensors import CheckpointError, Pending, Tensor
from jax_mxmma._core.formats import F32, I8, SCALED_FORMATS, U8

# What the parts of `x.weight` are called, after `x.`.
ROLES = {
    "data": ("weight", "weight_packed"),
    "scale": ("weight_scale",),
    "multiplier": ("weight_scale_2",),
    "divisor": ("weight_global_scale",),
    "zero": ("weight_zero_point",),
    # A layer that has one of these computes something other than `x @ weight.T`.
    "transform": (
        *("weight_g_idx", "input_rotation", "svdquant_lora_a"),
        *("pre_quant_scale", "input_quantizer._pre_quant_scale"),
    ),
}
# Other names for the scale, all of multipliers: DeepSeek-V3's, V4's, Mistral's and ComfyUI's.
SCALE_ALIASES = ["weight_scale_inv", "scale", "qscale_weight", "scale_weight"]
# Models whose stacked experts are `[experts, in, out]`.
_TRANSPOSED_MODELS = ("gpt_oss", "llama4", "qwen3_vl_moe")
# Experts' layers whose input, and whose output, has the model's hidden size.
_FROM_HIDDEN = ("gate_proj", "up_proj", "w1", "w3", "w13", "input_linear")
_TO_HIDDEN = ("down_proj", "w2", "output_linear")


class Weight(NamedTuple):
    prefix: str
    """What the names of its parts start with."""
    parts: Mapping[str, Tensor]
    """The stored tensors, by role."""
    config: Config
    is_post_processed: bool
    """Whether its file has the trace that ModelOpt leaves when it pads, merges or swizzles."""
    swizzled: bool | None

    @property
    def layer(self) -> str:
        return self.prefix[:-1]

    @property
    def first(self) -> Tensor:
        return next(iter(self.parts.values()))

    @property
    def is_bare_stack(self) -> bool:
        """Whether the weight is a parameter such as `experts.down_proj`, with no `.weight`."""
        return self.first.name == self.layer

    def unsupported(self, scheme: object) -> CheckpointError:
        return self.first.error(
            f"is in an unsupported scheme: {self.config.file.name} gives it "
            f"{self.config.producer} {scheme}"
        )

    def take(self, *roles: str) -> list[Tensor]:
        """The parts in these roles. Any other would change what the weight means."""
        for role in roles:
            if role not in self.parts:
                names = " or ".join(repr(self.prefix + name) for name in ROLES[role])
                raise self.first.error(f"needs {names}, which is missing")
        for role, part in self.parts.items():
            if role not in roles and (role != "zero" or part.read().any()):
                raise part.error(f"belongs to an unsupported scheme; expected only {list(roles)}")
        return [self.parts[role] for role in roles]

    def changed(self, **parts: Tensor) -> "Weight":
        return self._replace(parts={**self.parts, **parts})

    def transposed(self) -> "Weight":
        """This stack of experts as `[experts, out, in]`, from `[experts, in, out]`."""
        if len(self.first.shape) != 3:
            raise self.first.error("is no stack of experts; expected [experts, in, out]")
        parts = {role: x for role, x in self.parts.items() if role in ("data", "scale")}
        if (scale := parts.get("scale")) and scale.shape[2::2] == (1, 1):
            # ModelOpt keeps the axes that it reduced.
            parts["scale"] = scale.viewed(scale.dtype, (*scale.shape[:2], scale.shape[3]))
        return self.changed(**{r: x.transposed() for r, x in parts.items() if len(x.shape) == 3})

    def mx(self, format: str) -> Pending:
        data, scale = self.take("data", "scale")
        if format == "mxfp4" and data.dtype == I8.dtype:  # As DeepSeek-V4 types its pairs.
            data = data.viewed(U8.dtype)
        return layouts.quantized(SCALED_FORMATS[format], data, scale)

    def nvfp4(self, role: str = "multiplier") -> Pending:
        data, scale, factor = self.take("data", "scale", role)
        factor = self._unjoined(_inverted(factor) if role == "divisor" else factor, data)
        return layouts.quantized(SCALED_FORMATS["nvfp4"], data, scale, factor)

    def fp8(self, block: layouts.Block) -> Pending:
        data, scale = (self.transposed() if self._is_transposed() else self).take("data", "scale")
        if block == layouts.TENSOR:
            scale = self._unjoined(scale, data)
        elif block[0] > 1 and self._has_two_grids(data, scale, block[0]):
            return layouts.fp8(data, scale, block, matrices=2)
        return layouts.fp8(data, scale, block)

    def _is_transposed(self) -> bool:
        """FP8 has no packing to show which axis of a stack is the input; the model's sizes do."""
        if not self.is_bare_stack or len(self.first.shape) != 3:
            return False
        model, (_, outer, inner) = self.config.model, self.first.shape
        if self.layer.endswith(_TO_HIDDEN):
            outer, inner = inner, outer
        is_known = self.layer.endswith(_FROM_HIDDEN + _TO_HIDDEN)
        if is_known and outer != inner and model.get("hidden_size") in (outer, inner):
            return outer == model["hidden_size"]
        return str(model.get("model_type")).startswith(_TRANSPOSED_MODELS)

    def _has_two_grids(self, data: Tensor, scale: Tensor, height: int) -> bool:
        """Whether gate and up were joined after quantising, so that each ends in a short block."""
        if self._shares != (1, 1) or len(data.shape) < 2 or len(scale.shape) != len(data.shape):
            return False
        apart, together = 2 * -(-data.shape[-2] // (2 * height)), -(-data.shape[-2] // height)
        # Where the counts agree, only compressed-tensors' packer writes a stack as `.weight`.
        is_packed = len(data.shape) == 3 and not self.is_bare_stack
        is_packed &= self.config.producer.startswith("compressed")
        return scale.shape[-2] == apart and (apart != together or is_packed)

    def _unjoined(self, scale: Tensor, data: Tensor) -> Tensor:
        """A scale for each row, if `scale` has one for each of the matrices that were joined."""
        if len(data.shape) < 2 or not (shares := self._shares):
            return scale
        *stack, rows, _ = data.shape
        shape = (*stack, len(shares))
        if scale.shape not in (shape, (*shape, 1)) or rows % sum(shares):
            return scale
        counts = [rows // sum(shares) * share for share in shares]
        return scale.converted((*stack, rows), lambda x: x.reshape(shape).repeat(counts, -1))

    @property
    def _shares(self) -> tuple[int, ...]:
        """How the matrices that were joined in this one share its rows. Only its name tells."""
        name, model = self.layer.rpartition(".")[2], self.config.model
        if name == "qkv_proj" and (heads := model.get("num_attention_heads")):
            groups = model.get("num_key_value_heads") or heads
            key, value = model.get("head_dim"), model.get("v_head_dim")
            if key and value:
                return heads * key, groups * key, groups * value
            return heads, groups, groups
        return (1, 1) if name in ("gate_up_proj", "w13") else ()


def _inverted(divisor: Tensor) -> Tensor:
    def invert(values: np.ndarray) -> np.ndarray:
        if not np.all(np.isfinite(values) & (values > 0)):
            raise divisor.error(f"holds {values}; expected a positive, finite divisor")
        return 1 / values.astype(np.float32)

    return divisor.converted(divisor.shape, invert, F32.dtype)
