"""Which chip's kernels each AMD GPU gets."""

from collections.abc import Sequence

import jax

from jax_mxmma._backends.extension import native
from jax_mxmma._rocm.hardware.chips import chip_name


def chip_names(devices: Sequence[jax.Device]) -> list[str]:
    """One for each device.

    ROCm may report gfx1250's first silicon as plain `gfx1250`, so only its revision tells. Later
    silicon runs the first one's kernels too, and gets them if a process has both.
    """
    names = [chip_name(device.compute_capability) for device in devices]
    if any(
        name.startswith("gfx1250") and native.amd_revision(device.local_hardware_id) == 0
        for name, device in zip(names, devices, strict=True)
    ):
        return ["gfx1250-strict" if name == "gfx1250" else name for name in names]
    return names


def with_chip(devices: Sequence[jax.Device], chip: str) -> list[jax.Device]:
    return [x for x, name in zip(devices, chip_names(devices), strict=True) if name == chip]
