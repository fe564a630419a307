"""A pickle names the module of each class, so modules of a release that have moved keep a name."""

import sys

from jax_mxmma._core import problem, recipes

_MOVED = {"jax_mxmma._ops.recipes": recipes, "jax_mxmma._problem": problem}


def register() -> None:
    sys.modules.update(_MOVED)
