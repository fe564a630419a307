"""Access to JAX's private names, and the differences between its releases.

A release that lacks a private name costs only the feature that needs it. We also depend on JAX's
internals elsewhere: `_interpreter` knows the names and parameters of about 30 primitives, and
`_rules` follows the signatures of the rules in `jax.interpreters`.
"""

import logging
import pkgutil
from collections.abc import Sequence
from typing import Any

import jax


def private(name: str, feature: str) -> Any:
    """Imports `module:attribute` from `jax._src`. Call it only once `feature` is in use."""
    try:
        return pkgutil.resolve_name(f"jax._src.{name}")
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"{feature} needs jax._src.{name}, which JAX {jax.__version__} does not have"
        ) from error


def _registry(name: str, unread: object) -> Any:
    """One of JAX's tables of rules, or else `unread`: our entries only save time or memory."""
    try:
        return private(name, "an optimisation in jax_mxmma")
    except ImportError as error:
        logging.getLogger(__name__).warning(error)
        return unread


dce_rules = _registry("interpreters.partial_eval:dce_rules", {})
remat_rules = _registry("interpreters.partial_eval:partial_eval_jaxpr_custom_rules", {})
needs_devices = _registry("dispatch:prim_requires_devices_during_lowering", set())


def scan_counts(params: dict[str, Any], operands: Sequence[object]) -> tuple[int, int]:
    """How many of the operands of a `scan` are constants, and how many are carried."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].update(operands).unpack()
    return len(consts), len(carry)
