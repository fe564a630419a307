"""Takes the gains off a weight, and applies them to a product's input or result instead."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from jax_mxmma._interpreter.handler import Site
from jax_mxmma._interpreter.views import MustExpand, View


def split(site: Site, side: int, x: jax.Array, w: View) -> tuple[jax.Array, View, jax.Array | None]:
    """The input with its gains, the bare weight, and what the result is to be multiplied by.

    The result has the batch axes, then the free ones of `x`, and then those of `w`.
    """
    x_axes, w_axes = site.axes[1 - side], site.axes[side]
    after = None
    for gain in (each.factors.compact() for each in w.gains):
        batch, free, contracted = ([gain.shape[axis] for axis in axes] for axes in w_axes)
        gain, spread = gain.transpose(sum(w_axes, ())), [1] * len(x_axes.free)
        if site.group_sizes is not None:  # Each row of `x` takes the gain of its group.
            rows = x.shape[x_axes.free[0]]
            if batch != [1]:
                ends = jnp.cumsum(jnp.maximum(site.group_sizes, 0))
                groups = jnp.searchsorted(ends, jnp.arange(rows), "right", method="compare_all")
                gain = jnp.take(gain, groups, 0, mode="clip")
            batch, spread = [], [len(gain)]
        if math.prod(contracted) == 1:
            gain = gain.reshape(*batch, *spread, *free)
            after = gain if after is None else after * gain
        elif math.prod(free) == 1:
            order = sum(x_axes, ())
            gain = gain.reshape(*batch, *spread, *contracted)
            x = x * gain.transpose([*map(order.index, range(x.ndim))])
        else:
            raise MustExpand("its gain differs along both its rows and its columns")
    return x, dataclasses.replace(w, gains=()), after
