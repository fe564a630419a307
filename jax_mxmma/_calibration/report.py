"""What `quantize_model` did."""

import dataclasses
import math

import numpy as np

from jax_mxmma._ops.tree import TensorReport, TreeReport


@dataclasses.dataclass(frozen=True)
class WeightReport(TensorReport):
    """A `TensorReport` with what `quantize_model` knows besides.

    Attributes:
      axes: those that blocks run along.
      method: the one that was used. `guided` gives way to `gptq` where it has no gradients, and
        both to `search` where they have no statistics.
      inputs: how many vectors it met in calibration; for a stack, the fewest that any matrix met.
      output_error: the relative error of its products with those, each scaled to the same norm,
        over up to 128 rows of each matrix. Under `search` that takes inputs to be uncorrelated.
        NaN if it met none.
    """

    format: str
    axes: tuple[int, ...]
    method: str
    inputs: int
    output_error: float

    def _cells(self) -> dict[str, str]:
        return super()._cells() | {
            "output error": "" if math.isnan(self.output_error) else f"{self.output_error:.2%}",
            "inputs": f"{self.inputs:,}",
            "format": self.format,
            "method": self.method,
            "axes": ", ".join(map(str, self.axes)),
        }


class ModelReport(TreeReport):
    """A `WeightReport` under the name of each quantised tensor. It prints as a table.

    Attributes:
      left_alone: for each other array, the reason.
      result_error: the relative error of `fn`'s result on the first batch. Of several arrays, the
        worst counts. NaN if there is none of floats.
      kl_divergence: the mean KL divergence there from the unquantised model, if the result is
        logits along its last axis. Of several arrays, that named `logits` counts, or the first.
      input_scales: the tensors that `export` takes beside the weights, for an `a_format`.
    """

    result_error = kl_divergence = math.nan

    def __init__(self) -> None:
        self.left_alone: dict[str, str] = {}
        self.input_scales: dict[str, np.ndarray] = {}

    def __repr__(self) -> str:
        names: dict[str, list[str]] = {}
        for name, reason in self.left_alone.items():
            names.setdefault(reason, []).append(name)
        left = [f"Left alone, since {reason}: {_listed(x)}" for reason, x in names.items()]
        lines = [super().__repr__(), *left]
        if not math.isnan(self.result_error):
            lines.append(f"Relative error of the first batch's result: {self.result_error:.2%}")
        if not math.isnan(self.kl_divergence):
            lines.append(f"KL divergence, if that is logits: {self.kl_divergence:.3g}")
        return "\n".join(lines)


def _listed(names: list[str], most: int = 4) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")
