"""A quantised weight on the host, where slicing it copies nothing."""

import dataclasses
from typing import Any

import numpy as np

from jax_mxmma._core.formats import Format
from jax_mxmma._ops.mxarray import MXArray, format_of, parts_of


@dataclasses.dataclass(frozen=True)
class HostMatrix:
    """An `MXArray`'s parts. They lie as `[..., out, in]`, whichever axis is the blocked one."""

    format: Format
    data: np.ndarray
    scale: np.ndarray
    global_scale: np.ndarray
    """For each row; 1 where the array has none."""

    @classmethod
    def of(cls, q: MXArray) -> "HostMatrix":
        format, bits = format_of(q), parts_of(q)
        parts = {
            x.name: np.asarray(bits[x.name]).view(x.dtype) for x in format.parts if x.name in bits
        }
        ones = np.broadcast_to(np.float32(1), (*q.data_bits.shape[:-1], 1))
        return cls(format, **{"global_scale": ones} | parts)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.data.shape[:-1], self.format.length(self.data.shape[-1]))

    def __getitem__(self, rows: Any) -> "HostMatrix":
        return HostMatrix(self.format, self.data[rows], self.scale[rows], self.global_scale[rows])
