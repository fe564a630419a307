"""The checks that `load`, `save` and `export` share."""

import importlib.util
import os
from collections.abc import Mapping
from pathlib import Path

import jax
import numpy as np

from jax_mxmma._ops.mxarray import MXArray, check_leaves


def require(function: str, *packages: str) -> None:
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        raise ModuleNotFoundError(
            f"jax_mxmma.{function} needs {', '.join(missing)}: install jax_mxmma with its "
            "`checkpoints` extra"
        )


def as_path(name: str, path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{name} is a {type(path).__name__}; expected a string or a Path")
    return Path(path)


def check_mapping(tensors: object) -> None:
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors is a {type(tensors).__name__}; expected a mapping of names")


def check_item(name: object, tensor: object) -> None:
    """Checks one key of `tensors`, and its value."""
    if not isinstance(name, str) or name == "__metadata__":
        raise TypeError(f"tensors has the key {name!r}; expected a string, and not __metadata__")
    if isinstance(tensor, MXArray):
        check_leaves(f"tensors[{name!r}]", tensor)
    elif not isinstance(tensor, jax.Array | np.ndarray | np.generic):
        raise TypeError(
            f"tensors[{name!r}] is a {type(tensor).__name__}; expected an MXArray or an array"
        )
