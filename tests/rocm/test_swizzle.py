"""The generator's swizzles, judged by the simulator's model of the LDS banks."""

import numpy as np
import pytest
from simulated import every_pair

from jax_mxmma._rocm.kernels.staged.candidates import make_plan
from jax_mxmma._rocm.simulator import banks
from jax_mxmma._rocm.simulator.targets import TARGETS


@pytest.mark.parametrize("chip", ["gfx942", "gfx950", "gfx1201", "gfx1250"])
@pytest.mark.parametrize("shape", [(8192, 8192, 8192), (1, 8192, 8192), (64, 64, 64)], ids=str)
def test_no_default_kernel_reads_lds_with_conflicts(chip, shape):
    """Simulating every one would take minutes, so this works out their addresses."""
    reads = {}
    for problem in every_pair(*shape):
        plan = make_plan(problem, chip)
        for buffer, channel in plan.channels.items():
            reads[channel.access, channel.row_bytes, channel.granule] = plan, buffer
    for plan, buffer in reads.values():
        channel, lanes = plan.channels[buffer], np.arange(plan.wave_size)
        access, steps = channel.access, plan.fragments[2] // channel.steps_per_read
        pieces = np.array([access.piece_bytes(step) for step in range(steps)]).reshape(-1, 1)
        rows, columns = access.layout.row(lanes), access.lane_byte(lanes) + pieces
        addresses = plan.shared_tiles[buffer].address(rows, columns)
        lost = banks.conflicts(TARGETS[chip], addresses, access.width, is_read=True)
        assert lost == 0, plan.problem
