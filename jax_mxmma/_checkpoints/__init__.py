"""Reading the checkpoints of other quantisers, and reading and writing our own.

The packages of the `checkpoints` extra are imported inside the functions that need them.
"""

from jax_mxmma._checkpoints.exporting import export
from jax_mxmma._checkpoints.loading import load
from jax_mxmma._checkpoints.saved import save

__all__ = ["export", "load", "save"]
