"""Values on and near the ties of rounding, for every quantiser."""

import numpy as np

from jax_mxmma._core.formats import SCALED_FORMATS


def blocks_of_every_size(rng):
    """Rows of 32: ties under each exponent, tiny values among ones, and random bits."""
    ties = rng.integers(-64, 65, (290, 32)) * np.exp2(np.arange(-160.0, 130))[:, None] / 64
    lone = np.where(np.arange(32), 1, np.exp2(np.arange(-149.0, -120))[:, None]) * [[[1]], [[2]]]
    noise = rng.integers(0, 2**32, (64, 32), np.uint32).view(np.float32)
    with np.errstate(over="ignore"):
        return np.concatenate([np.float32(ties), *np.float32(lone), noise])


def near_nvfp4_ties(rng, count, rows=32):
    """Matrices under every global scale. Their values show whether both divisions are true ones."""
    peaks = rng.uniform(1, 2, (count, 1, 1)) * np.exp2(np.linspace(-135, 126, count))[:, None, None]
    codes = rng.integers(0, 127, (count, rows, 4))
    scales = SCALED_FORMATS["nvfp4"].scale.values()[codes].repeat(16, -1)
    elements = rng.integers(-24, 25, scales.shape) / 4
    elements[..., ::16], scales[:, 0] = 6, 448
    return np.float32(elements * scales * peaks / (6 * 448))
