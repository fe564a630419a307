"""What `jax.export` and `flax.serialization` need to know of us."""

import json
import types
from typing import Any

import jax
import wrapt

from jax_mxmma._backends import extension
from jax_mxmma._ops.blocking import Blocking
from jax_mxmma._ops.mxarray import MXArray


def disabled_export_checks() -> tuple[jax.export.DisabledSafetyCheck, ...]:
    """The `disabled_checks` with which `jax.export.export` lets our custom calls through.

    JAX's check is for calls whose meaning may change. Ours check that for themselves: a program
    runs only in a process that has imported the release of `jax_mxmma` that exported it.
    """
    return tuple(map(jax.export.DisabledSafetyCheck.custom_call, extension.TARGETS))


jax.export.register_pytree_node_serialization(
    MXArray,
    serialized_name="jax_mxmma frozen MXArray",  # Stored programs have this name for these leaves.
    serialize_auxdata=lambda blocking: json.dumps(blocking.encoded()).encode(),
    deserialize_auxdata=lambda text: Blocking.decoded(json.loads(text)),
)


@wrapt.when_imported("flax.serialization")
def _register_with_flax(serialization: types.ModuleType) -> None:
    """The format is stored with the leaves, so that no target can make them mean something else."""

    def to_state(q: MXArray) -> dict[str, Any]:
        state = q.__getstate__()
        return state | {"_static": json.dumps(state["_static"])}

    def from_state(target: MXArray, state: dict[str, Any]) -> MXArray:
        q = object.__new__(MXArray)
        q.__setstate__(state | {"_static": json.loads(state["_static"])})
        return q

    serialization.register_serialization_state(MXArray, to_state, from_state)
