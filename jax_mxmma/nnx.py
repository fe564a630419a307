"""Quantised layers for Flax NNX. Needs the `flax` extra."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from flax import nnx

from jax_mxmma._core.messages import either
from jax_mxmma._core.recipes import Recipe, read_recipe
from jax_mxmma._ops import checks
from jax_mxmma._ops.dot_general import dot_general
from jax_mxmma._ops.mxarray import MXArray

__all__ = ["DotGeneral", "Linear", "convert"]

_Model = TypeVar("_Model", bound=nnx.Module)
_STREAMS = ["rounding", "default", "params"]


class DotGeneral(nnx.Module):
    """`jax_mxmma.dot_general` with its own stream of keys, for any layer's `dot_general`.

    Like `nnx.Dropout`, it holds state when the recipe is random, and draws a key on every call
    except after `model.eval()`. `stack` is the leading shape of layers stacked by `nnx.vmap`.
    """

    def __init__(
        self,
        recipe: Recipe | str = "mxfp8",
        *,
        rngs: nnx.Rngs | None = None,
        implementation: str | None = None,
        stack: tuple[int, ...] = (),
    ) -> None:
        checks.backend(implementation)
        self.deterministic = False
        self.recipe = read_recipe(recipe)
        self.implementation = implementation
        self.keys = nnx.data(None)
        if self.recipe.needs_key:
            streams = [name for name in _STREAMS if isinstance(rngs, nnx.Rngs) and name in rngs]
            if rngs is None or not streams:
                raise ValueError(
                    f"rngs is {rngs!r}, but recipe {recipe!r} rounds or rotates at random; "
                    f"expected an nnx.Rngs with a stream called {either(_STREAMS)}"
                )
            self.keys = nnx.RngStream(jax.random.split(rngs[streams[0]](), stack), tag="rounding")

    def set_view(self, deterministic: bool | None = None) -> None:
        """Called by `nnx.view`."""
        if deterministic is not None:
            self.deterministic = deterministic

    def __call__(self, *args: Any, **kwargs: Any) -> jax.Array:
        key = None
        if self.keys is not None:
            key = self.keys.key[...] if self.deterministic else self.keys()
        return dot_general(
            *args, recipe=self.recipe, key=key, implementation=self.implementation, **kwargs
        )


class Linear(nnx.Linear):
    """`nnx.Linear`, with the same arguments and parameters, whose products follow `recipe`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        recipe: Recipe | str = "mxfp8",
        implementation: str | None = None,
        rngs: nnx.Rngs,
        **kwargs: Any,
    ) -> None:
        super().__init__(in_features, out_features, rngs=rngs, **kwargs)
        _follow(self, recipe, rngs, implementation)


def convert(
    model: _Model,
    recipe: Recipe | str = "mxfp8",
    *,
    rngs: nnx.Rngs | None = None,
    where: Callable[[str], bool] | None = None,
    implementation: str | None = None,
) -> _Model:
    """Makes every `nnx.Linear` and `nnx.LinearGeneral` in `model` follow `recipe`, in place.

    Args:
      model: any NNX module. Its parameters stay as they are.
      recipe: as in `jax_mxmma.dot_general`.
      rngs: needed if the recipe is random.
      where: given a layer's path, such as `"blocks.0.up"`, says whether to convert it.
      implementation: as in `jax_mxmma.scaled_matmul`.

    Returns:
      `model`.
    """
    if not isinstance(model, nnx.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected an nnx.Module")
    if not (where is None or callable(where)):
        raise TypeError(f"where is {where!r}; expected a function of a layer's path")
    layers = {
        ".".join(map(str, path)): layer
        for path, layer in nnx.iter_graph(model)
        if isinstance(layer, nnx.Linear | nnx.LinearGeneral)
    }
    if not layers:
        raise ValueError("model has no layer to convert; expected an nnx.Linear or LinearGeneral")
    if not (chosen := list(filter(where, layers) if where else layers)):
        raise ValueError(
            f"where accepts no layer; expected it to accept one such as {min(layers)!r}"
        )
    for path in chosen:
        _follow(layers[path], recipe, rngs, implementation)
    return model


def _follow(
    layer: Any, recipe: Recipe | str, rngs: nnx.Rngs | None, implementation: str | None
) -> None:
    rank = 2
    if isinstance(layer, nnx.LinearGeneral):
        rank = len(layer.batch_axis) + len(layer.in_features) + len(layer.out_features)
        layer.dot_general_cls = None  # It would take precedence.
    stack = layer.kernel.shape[:-rank]
    dot = DotGeneral(recipe, rngs=rngs, implementation=implementation, stack=stack)
    layer.dot_general = nnx.data(dot)
    if not isinstance(layer.promote_dtype, _PromotePlain):
        layer.promote_dtype = _PromotePlain(layer.promote_dtype)


@dataclasses.dataclass(frozen=True)
class _PromotePlain:
    """A layer's `promote_dtype`, which lets a quantised kernel pass."""

    promote: Callable[..., Any]

    def __call__(self, arrays: tuple[Any, ...], **kwargs: Any) -> tuple[Any, ...]:
        plain = self.promote(tuple(None if isinstance(x, MXArray) else x for x in arrays), **kwargs)
        return tuple(x if y is None else y for x, y in zip(arrays, plain, strict=True))
