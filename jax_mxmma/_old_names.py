"""Pickles from before 0.2 name the private module of each class. Those modules keep a name."""

import sys
import types

_MODULES = """_problem _ops.recipes _ops.freeze _models _models.calibration _models.quantized
    _models.report _models.serving""".split()  # noqa: SIM905


def register(public: dict[str, object]) -> None:
    stand_in = types.ModuleType(__name__)
    vars(stand_in).update(public, _FrozenMXArray=public["MXArray"], __path__=[])
    sys.modules.update({f"jax_mxmma.{name}": stand_in for name in _MODULES})
