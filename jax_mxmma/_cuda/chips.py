"""What the kernels need to know of an NVIDIA GPU."""

import dataclasses

from jax_mxmma._core.messages import either
from jax_mxmma._core.problem import UnsupportedError

OLDEST = 80


@dataclasses.dataclass(frozen=True)
class NvidiaChip:
    """An NVIDIA GPU, by the figures that a device reports.

    Attributes:
      capability: ten times its compute capability.
      units: its multiprocessors.
      shared_bytes: the most shared memory that a block may ask for.
    """

    capability: int
    units: int
    shared_bytes: int

    def __post_init__(self) -> None:
        if self.capability < OLDEST:
            raise UnsupportedError(f"the GPU is {self.name}; expected sm_{OLDEST} or later")

    @property
    def name(self) -> str:
        return f"sm_{self.capability}"

    @property
    def is_hopper(self) -> bool:
        """Whether the chip has wgmma, which later chips lack again."""
        return self.capability == 90

    @property
    def rounds_to_float8(self) -> bool:
        return self.capability >= 89

    def with_units(self, units: int) -> "NvidiaChip":
        return dataclasses.replace(self, units=units)


# What a name stands for when there is no device to ask.
CHIPS = {
    row.name: row
    for row in (
        NvidiaChip(80, 108, 163 << 10),  # A100
        NvidiaChip(86, 84, 99 << 10),  # A40
        NvidiaChip(89, 142, 99 << 10),  # L40S
        NvidiaChip(90, 132, 227 << 10),  # H100 SXM and H200
        NvidiaChip(100, 148, 227 << 10),  # B200
        NvidiaChip(103, 148, 227 << 10),  # B300
        NvidiaChip(120, 170, 99 << 10),  # RTX 5090
        NvidiaChip(121, 48, 99 << 10),  # GB10
    )
}


def nvidia_name(text: str) -> str:
    """NVIDIA's tools also write sm_90 as sm_90a."""
    return text.removesuffix("a")


def find_chip(name: str) -> NvidiaChip:
    if chip := CHIPS.get(name):
        return chip
    raise UnsupportedError(f"JAX_MXMMA_CHIP is {name!r}; expected {either([*CHIPS])}")
