"""A weight that a config describes: its parts' names, and the layouts that producers share."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jax_mxmma._checkpoints import layouts
from jax_mxmma._checkpoints.configs import Config
from jax_mxmma._checkpoints.configured import joined
from jax_mxmma._checkpoints.errors import CheckpointError
from jax_mxmma._checkpoints.fp8 import ROW, TENSOR, Block, check_block, fp8
from jax_mxmma._checkpoints.tensors import Pending, Tensor
from jax_mxmma._core.formats import F32, I8, SCALED_FORMATS, U8

# What the parts of `x.weight` are called, after `x.`.
ROLES = {
    "data": ("weight", "weight_packed"),
    "scale": ("weight_scale",),
    "multiplier": ("weight_scale_2",),
    "divisor": ("weight_global_scale",),
    "zero": ("weight_zero_point",),
    "shape": ("weight_shape",),
    "order": ("weight_g_idx",),
}
# Other names for the scale, all of multipliers: DeepSeek-V3's, V4's, Mistral's and ComfyUI's.
SCALE_ALIASES = ["weight_scale_inv", "scale", "qscale_weight", "scale_weight"]
# Models whose stacked experts are `[experts, in, out]`.
_TRANSPOSED_MODELS = ("gpt_oss", "llama4", "qwen3_vl_moe", "aria", "ergo", "openai_privacy_filter")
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
    neighbours: Mapping[str, Tensor]
    """The checkpoint's tensors, by name."""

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
        factor = _inverted(factor) if role == "divisor" else factor
        factor = joined.for_each_row(self.layer, self.config, data, factor)
        return layouts.quantized(SCALED_FORMATS["nvfp4"], data, scale, factor)

    def fp8(self, block: Block) -> Pending:
        data, scale = self.upright().take("data", "scale")
        if block == TENSOR:
            return fp8(data, joined.for_each_row(self.layer, self.config, data, scale), block)
        if block == ROW:
            return fp8(data, scale, block)
        check_block(block)
        heights = joined.grids(self.layer, self.config, data, scale, block[0])
        return fp8(data, scale, block, heights)

    def upright(self) -> "Weight":
        """FP8 has no packing to show which axis of a stack is the input; the model's sizes do."""
        is_stack = self.is_bare_stack and len(self.first.shape) == 3
        return self.transposed() if is_stack and self._is_transposed() else self

    def _is_transposed(self) -> bool:
        module, dot, leaf = self.layer.rpartition(".")
        names = (leaf, "gate_up_proj", "down_proj")
        own, up, down = (self.neighbours.get(module + dot + name) for name in names)
        hidden = self.config.model.get("hidden_size")
        # A square stack lies as the others of its module do.
        for stack in (own, up, down):
            if stack and len(stack.shape) == 3 and stack.name.endswith(_FROM_HIDDEN + _TO_HIDDEN):
                _, outer, inner = stack.shape
                if outer != inner and hidden in (outer, inner):
                    return (inner if stack.name.endswith(_TO_HIDDEN) else outer) == hidden
        if up and down and len(up.shape) == len(down.shape) == 3:
            if up.shape[1:] == (down.shape[2], 2 * down.shape[1]):
                return True
            if up.shape[1:] == (2 * down.shape[2], down.shape[1]):
                return False
        return str(self.config.model.get("model_type")).startswith(_TRANSPOSED_MODELS)


def _inverted(divisor: Tensor) -> Tensor:
    def invert(values: np.ndarray) -> np.ndarray:
        if not np.all(np.isfinite(values) & (values > 0)):
            raise divisor.error(f"holds {values}; expected a positive, finite divisor")
        return 1 / values.astype(np.float32)

    return divisor.converted(divisor.shape, invert, F32.dtype)
