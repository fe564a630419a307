"""Counts the cache lines that a workgroup fetches from L2, from the simulator's addresses."""

import collections
import dataclasses

import numpy as np

from jax_mxmma._core.formats import E8M0_BIAS
from jax_mxmma._core.problem import Buffer
from jax_mxmma._gpu.kernel import Kernel
from jax_mxmma._rocm.hardware.chips import L1_LINES, LINE_BYTES
from jax_mxmma._rocm.simulator.tracing import trace

# The first fills L1, and the loads of the last may find nothing left to fetch.
_TRIPS = 4


@dataclasses.dataclass(frozen=True)
class Traffic:
    """What one workgroup fetches while each wave issues `products` matrix instructions."""

    products: int
    lines: collections.Counter[str]  # For each buffer.
    loaded_bytes: int
    bank_conflicts: int
    all_bank_conflicts: int  # In the rest of what was simulated too.


def count(kernel: Kernel, neighbours: int = 1, rows: int = 0) -> Traffic:
    """The traffic of two trips from the middle of the loop, or of the whole run if short.

    A line is fetched unless it is among the last that this workgroup used, in its share of an L1
    that serves `neighbours` workgroups. If the product is ragged, its groups have `rows`.
    """
    patterns = {x.name: _pattern(x, rows) for x in kernel.inputs}
    stretches = trace(kernel, _TRIPS, patterns)
    trips = [stretch for stretch in stretches if stretch.is_trip]
    counted = trips[1:-1] if len(trips) == _TRIPS else stretches
    recent: collections.OrderedDict[tuple[str, int], None] = collections.OrderedDict()
    fetched: collections.Counter[str] = collections.Counter()
    for stretch in stretches:
        is_counted = any(stretch is each for each in counted)
        for buffer, _, addresses in stretch.loads:
            for number in np.unique(addresses // LINE_BYTES).tolist():
                fetched[buffer] += is_counted and (buffer, number) not in recent
                recent[buffer, number] = None
                recent.move_to_end((buffer, number))
                if len(recent) > L1_LINES // neighbours:
                    recent.popitem(last=False)
    return Traffic(
        products=sum(stretch.products for stretch in counted),
        lines=fetched,
        loaded_bytes=sum(size * at.size for stretch in counted for _, size, at in stretch.loads),
        bank_conflicts=sum(stretch.bank_conflicts for stretch in counted),
        all_bank_conflicts=sum(stretch.bank_conflicts for stretch in stretches),
    )


def _pattern(buffer: Buffer, rows: int) -> np.ndarray:
    """Moderate scales, which take one pass, and a first workgroup that has work."""
    if buffer.name == "ends":
        return np.array([rows], np.int32)
    return np.array([E8M0_BIAS * buffer.name.endswith("_scale")], np.uint8)
