"""`quantized`: runs a function that knows nothing of us on our products."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.typing import DTypeLike

from jax_mxmma._core.recipes import Recipe, read_a_format, read_recipe
from jax_mxmma._interpreter import tracing
from jax_mxmma._ops import checks
from jax_mxmma._ops.mxarray import MXArray, check_leaves
from jax_mxmma._ops.quantize import dequantize
from jax_mxmma._serving.rounding import Quantizing, TracedProduct

_Result = TypeVar("_Result")


def quantized(
    fn: Callable[..., _Result],
    recipe: Recipe | str | None = None,
    *,
    where: Callable[[TracedProduct], bool | str] | None = None,
    key: jax.Array | None = None,
    implementation: str | None = None,
    a_format: Recipe | str | None = None,
    dtype: DTypeLike | None = None,
) -> Callable[..., _Result]:
    """Returns `fn`, able to take an `MXArray` wherever it takes a float array.

    Products and row look-ups read such an array packed. A cache stays packed as rows are written
    to it, which rounds them. Any other use gets its values, with an `ExpansionWarning`.
    Each call traces `fn`, so put `jax.jit`, and `jax.grad`, outside.

    Args:
      fn: any function that JAX can trace. Arguments and results that are not arrays pass as they
        are, and what it changes in its arguments is changed in the caller's.
      recipe: as in `dot_general`. It applies to `fn`'s products between plain arrays, pointwise and
        patch convolutions included; by default to those of a weight and an input, with no batch
        dimensions. If it meets none, the call raises.
      where: given a `TracedProduct`, says whether `recipe` or `a_format` applies to it. `"lhs"` or
        `"rhs"` says yes, and names the weight.
      key: a fresh random key for each step, if the recipe rounds or rotates at random.
      implementation: as in `scaled_matmul`.
      a_format: quantises whatever is multiplied by a packed weight, as in `scaled_matmul`. If
        nothing is, the call raises. A `Recipe` rounds as its forward product does.
      dtype: the type that every `MXArray` seems to have, in place of its own `dtype`.
    """
    if not callable(fn):
        raise TypeError(f"fn is a {type(fn).__name__}; expected a function")
    chosen = None if recipe is None else read_recipe(recipe)
    if not (where is None or callable(where)):
        raise TypeError(f"where is {where!r}; expected a function of a TracedProduct")
    if where is not None and chosen is None and a_format is None:
        raise ValueError("where was given; expected a recipe or an a_format for it to apply")
    key = checks.random_key(key)
    checks.key_for(chosen or Recipe(), recipe, key)
    key = key if chosen and chosen.needs_key else None
    checks.backend(implementation)
    inputs = read_a_format(a_format)
    seen_as = None if dtype is None else checks.result_element(dtype, name="dtype").dtype

    # A module's attributes stay its own.
    @functools.wraps(fn, updated=())
    def transformed(*args: Any, **kwargs: Any) -> _Result:
        handler = Quantizing(chosen, where, inputs, implementation)

        def follow(name: str, leaf: object) -> object:
            if not isinstance(leaf, MXArray):
                return leaf
            check_leaves(name, leaf)
            own = seen_as or leaf.dtype
            if 0 in leaf.shape and (leaf.blocked_axes[1:] or not leaf.shape[leaf.axis]):
                return dequantize(leaf, own)
            return handler.view(name, leaf, own)

        try:
            return tracing.call(fn, args, kwargs, handler, follow, key)
        except (TypeError, AttributeError) as error:
            if "MXArray" in str(error):
                error.add_note(
                    "An MXArray looks like a float array only if it is in an argument of the "
                    "function that quantized returns, and not if fn closes over it."
                )
            elif seen_as is None and "float16" in str(error):
                error.add_note(
                    "Each MXArray seems to have its own dtype. To change that, call its astype, or "
                    "pass quantized a dtype, such as jnp.bfloat16."
                )
            raise

    return transformed
