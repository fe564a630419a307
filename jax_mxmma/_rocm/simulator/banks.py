"""Counts the cycles that an LDS access loses to bank conflicts."""

import functools

import numpy as np

from jax_mxmma._rocm.simulator.targets import Banking, Target


@functools.cache
def phases(banking: Banking, size: int, wave_size: int) -> np.ndarray:
    """The lanes of each phase, one phase a row, for accesses of `size` bytes a lane."""
    if banking.partners is None:
        dwords = max(size // 4, 1)
        return np.arange(wave_size).reshape(-1, min(banking.banks // dwords, wave_size))
    lanes = np.arange(wave_size)[:, None]
    for partner in banking.partners:
        lanes = np.hstack([lanes, lanes ^ partner])
    return np.unique(np.sort(lanes), axis=0)


def conflicts(target: Target, address: np.ndarray, size: int, *, is_read: bool) -> int:
    """The cycles lost by one access of `size` bytes a lane.

    `address` has a row per wave and a column per lane, and is negative for inactive lanes.
    """
    banking = target.read_banking.get(size, target.banking) if is_read else target.banking
    start = address[:, phases(banking, size, address.shape[1]), None]
    touched = (start + np.array([*range(0, size, 4), size - 1])) >> 2
    dwords = np.sort(np.where(start < 0, -1, touched).reshape(-1, touched[0, 0].size))
    # Lanes that share a dword are served together.
    distinct = dwords >= 0
    distinct[:, 1:] &= dwords[:, 1:] != dwords[:, :-1]
    slot = np.arange(len(dwords))[:, None] * banking.banks + dwords % banking.banks
    demand = np.bincount(slot[distinct], minlength=len(dwords) * banking.banks)
    return int(np.maximum(demand.reshape(-1, banking.banks).max(axis=1) - 1, 0).sum())
