"""What `quantize_model` did."""

import dataclasses
import math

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
    """

    def __init__(self) -> None:
        self.left_alone: dict[str, str] = {}

    def __repr__(self) -> str:
        names: dict[str, list[str]] = {}
        for name, reason in self.left_alone.items():
            names.setdefault(reason, []).append(name)
        left = [f"Left alone, since {reason}: {_listed(x)}" for reason, x in names.items()]
        return "\n".join([super().__repr__(), *left])


def _listed(names: list[str], most: int = 4) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")
