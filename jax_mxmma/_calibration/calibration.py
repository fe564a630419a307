"""`quantize_model`: finds a model's weights in its trace, and fits them to its inputs."""

import contextlib
import functools
import itertools
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import tqdm
from jax.core import Tracer

from jax_mxmma._calibration.recording import Recorder
from jax_mxmma._calibration.report import ModelReport
from jax_mxmma._calibration.survey import Matrices, Survey
from jax_mxmma._calibration.weight import quantize_weight
from jax_mxmma._core.formats import Format, scaled_format
from jax_mxmma._core.messages import one_of
from jax_mxmma._interpreter import tracing
from jax_mxmma._interpreter.handler import Handler
from jax_mxmma._interpreter.views import View
from jax_mxmma._ops.mxarray import MXArray
from jax_mxmma._ops.tree import Match, find_weights, matching, named_leaves
from jax_mxmma._serving.quantized import quantized
from jax_mxmma._serving.serving import WIDE_DTYPES

_Params = TypeVar("_Params")
METHODS = ("nearest", "search", "gptq")


def quantize_model(
    fn: Callable[[_Params, Any], Any],
    params: _Params,
    batches: Iterable[Any],
    format: str | Mapping[str, str | None],
    *,
    match: Match = "*",
    method: str = "search",
    progress: bool = True,
) -> tuple[_Params, ModelReport]:
    """Quantises the weights that `fn(params, batch)` multiplies by or looks rows up in.

    A trace shows which leaves those are, and which axes are contracted. Serve the result with
    `quantized(fn)`.

    Args:
      fn: any function that JAX can trace. Its result is ignored.
      params: any pytree. It is not changed.
      batches: examples of `fn`'s second argument, which are read once. Each new shape compiles.
      format: as for `quantize`; or a mapping from names or patterns to formats, in which the
        first that matches counts, and None leaves a weight alone.
      match: which weights to consider, as in `quantize_tree`.
      method: `nearest` is `quantize`'s default, and only traces the first batch. `search` picks
        scales by error weighted with each input's mean square. `gptq` also makes up for each
        rounding error in the elements still to be rounded; its statistics go in a temporary file.
      progress: whether to show bars on stderr.

    Returns:
      `params` with an `MXArray` for each weight, and a report.
    """
    if not callable(fn):
        raise TypeError(f"fn is a {type(fn).__name__}; expected a function of params and a batch")
    one_of("method", method, METHODS)
    names, leaves, _ = named_leaves(params)
    if any(isinstance(x, Tracer) for x in jax.tree.leaves(leaves)):
        raise TypeError("params is being traced; expected quantize_model to be called outside jit")
    # A variable that modules share is one weight, and goes by its first name.
    owners = jax.tree.leaves(tracing.rebuild(params, names))
    positions = {x: i for x, i in find_weights("params", names, leaves).items() if owners[i] == x}
    candidates = {name: leaves[i] for name, i in positions.items()}
    formats, reasons = _choose_formats(candidates, format, match)
    first, every = _peek(batches)
    packed = {name: x for name, x in zip(names, leaves, strict=True) if isinstance(x, MXArray)}
    if packed:
        fn = quantized(fn)

    followed, survey = {i: name for name, i in positions.items() if leaves[i].size}, Survey()
    _Program(fn, params, leaves, followed, survey).trace(first)
    weights: dict[str, Matrices] = {}
    for name, verdict in survey.verdicts(candidates, packed).items():
        if name not in formats:
            continue
        if isinstance(verdict, str):
            reasons[name] = verdict
        elif reason := _obstacle(candidates[name], verdict, formats[name]):
            reasons[name] = reason
        else:
            weights[name] = verdict

    report = ModelReport()
    for name, owner, leaf in zip(names, owners, leaves, strict=True):
        is_left = name == owner and name not in weights
        if is_left and isinstance(leaf, jax.Array | np.ndarray | MXArray):
            report.left_alone[name] = reasons.get(name) or _why_no_weight(leaf)
    if not weights:
        warnings.warn(f"quantize_model found nothing to quantise:\n{report}", stacklevel=2)

    bar = functools.partial(tqdm.tqdm, disable=not progress)
    # The file has no name, so even a killed process leaves nothing behind.
    with tempfile.TemporaryFile() if method == "gptq" else contextlib.nullcontext() as file:
        watched = {name: x for name, x in weights.items() if x.is_multiplied}
        recorder = Recorder({} if method == "nearest" else watched, file)
        if recorder.moments:
            program = _Program(fn, params, leaves, followed, recorder)
            total = len(batches) if isinstance(batches, Sized) else None
            for number, batch in enumerate(bar(every, "Calibrating", total, unit="batch")):
                with _noting(f"while running batch {number}"):
                    program.run(batch)
                    recorder.wait()

        total = sum(candidates[name].size for name in weights)
        with bar(None, "Quantising", total, unit="weight", unit_scale=True) as done:
            for name, matrices in weights.items():
                moments = recorder.moments.pop(name, [])
                with _noting(f"while quantising {name!r}"):
                    leaves[positions[name]], report[name] = quantize_weight(
                        candidates[name], matrices, formats[name], method, moments, done.update
                    )
    return tracing.rebuild(params, leaves), report


class _Program:
    """`fn` of a batch, under a handler that follows the leaves at some positions."""

    def __init__(
        self,
        fn: Callable[..., Any],
        params: Any,
        leaves: list[Any],
        followed: Mapping[int, str],
        handler: Handler,
    ) -> None:
        self._arrays, fixed = _split(leaves)

        def run(arrays: Any, batch_arrays: Any, batch_fixed: Any, batch_structure: Any) -> None:
            own = _merge(arrays, fixed)
            own = [View.of(followed[i], x) if i in followed else x for i, x in enumerate(own)]
            batch = batch_structure.unflatten(_merge(batch_arrays, batch_fixed))
            # With no results, XLA drops all that comes after the last weight's input.
            tracing.call(fn, (tracing.rebuild(params, own), batch), {}, handler)

        self._jitted = jax.jit(run, static_argnums=(2, 3))

    def trace(self, batch: Any) -> None:
        self._jitted.trace(*self._arguments(batch))

    def run(self, batch: Any) -> None:
        self._jitted(*self._arguments(batch))

    def _arguments(self, batch: Any) -> tuple[Any, ...]:
        leaves, structure = jax.tree.flatten(batch)
        return self._arrays, *_split(leaves), structure


def _split(leaves: list[Any]) -> tuple[list[Any], tuple[Any, ...]]:
    """The arrays, and the other leaves, each with None in the places of the rest."""
    pairs = [
        (x, None) if tracing.is_array(x) or isinstance(x, MXArray) else (None, x) for x in leaves
    ]
    return [x for x, _ in pairs], tuple(x for _, x in pairs)


def _merge(arrays: list[Any], fixed: tuple[Any, ...]) -> list[Any]:
    return [other if x is None else x for x, other in zip(arrays, fixed, strict=True)]


def _choose_formats(
    weights: Mapping[str, Any], format: str | Mapping[str, str | None], match: Match
) -> tuple[dict[str, Format], dict[str, str]]:
    """The format of each weight that has one, and for the others why not."""
    rules: dict[str, Format | None]
    if isinstance(format, Mapping):
        rules = {
            pattern: None if name is None else scaled_format(name, f"format[{pattern!r}]")
            for pattern, name in format.items()
        }
    else:
        rules = {"*": scaled_format(format)}
    if not weights:
        raise ValueError("params has no float array of two or more dimensions; expected weights")
    matched, chosen = matching(weights, match), dict[str, Format | None]()
    for pattern, own in rules.items():
        chosen = dict.fromkeys(matching(weights, [pattern], "format"), own) | chosen
    formats = {name: own for name in matched if (own := chosen.get(name))}
    reasons = {
        name: "format gives it none" if name in matched else "match leaves it out"
        for name in weights.keys() - formats.keys()
    }
    return formats, reasons


def _peek(batches: object) -> tuple[Any, Iterator[Any]]:
    """The first batch, and all of them."""
    if not isinstance(batches, Iterable) or isinstance(batches, Mapping | str | bytes):
        raise TypeError(
            f"batches is a {type(batches).__name__}; expected an iterable of batches, such as "
            "[batch]"
        )
    rest = iter(batches)
    for first in rest:
        return first, itertools.chain([first], rest)
    raise ValueError("batches is empty; expected at least one batch, on which to trace fn")


def _obstacle(leaf: Any, matrices: Matrices, format: Format) -> str | None:
    if jax.dtypes.canonicalize_dtype(leaf.dtype) not in WIDE_DTYPES:
        return f"it is {leaf.dtype}"
    k = matrices.length
    packed = sum(x.columns(format.stored_length(k)) * x.dtype.itemsize for x in format.parts)
    if packed >= k * leaf.dtype.itemsize:
        return f"rows of {k} elements are no smaller in {format}"
    return None if _is_finite(leaf) else "it holds NaN or infinity"


@jax.jit
def _is_finite(x: jax.Array) -> jax.Array:
    return jnp.isfinite(x).all()


def _why_no_weight(leaf: Any) -> str:
    if isinstance(leaf, MXArray):
        return "it is already quantised"
    return "it has fewer than two dimensions" if leaf.ndim < 2 else f"it is {leaf.dtype}"


@contextlib.contextmanager
def _noting(note: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(note)
        raise
