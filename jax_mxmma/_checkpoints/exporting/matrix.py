"""A quantised weight on the host, where slicing it copies nothing."""

import dataclasses
from typing import Any

import numpy as np

from jax_mxmma._core.formats import SCALED_FORMATS, Format
from jax_mxmma._ops.mxarray import MXArray


@dataclasses.dataclass(frozen=True)
class HostMatrix:
    """An `MXArray`'s leaves. They lie as `[..., out, in]`, whichever axis is the blocked one."""

    format: Format
    data: np.ndarray
    scale: np.ndarray
    global_scale: np.ndarray
    """For each row; 1 where the array has none."""

    @classmethod
    def of(cls, q: MXArray) -> "HostMatrix":
        ones = np.broadcast_to(np.float32(1), (*q.data.shape[:-1], 1))
        leaves = q.data, q.scale, ones if q.global_scale is None else q.global_scale
        return cls(SCALED_FORMATS[q.format], *map(np.asarray, leaves))

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.data.shape[:-1], self.format.length(self.data.shape[-1]))

    def __getitem__(self, rows: Any) -> "HostMatrix":
        return HostMatrix(self.format, self.data[rows], self.scale[rows], self.global_scale[rows])
