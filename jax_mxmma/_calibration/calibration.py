"""`quantize_model`: finds a model's weights in its trace, and fits them to its inputs."""

import contextlib
import functools
import itertools
import math
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from types import EllipsisType
from typing import IO, Any, TypeVar

import jax
import tqdm
from jax.core import Tracer

from jax_mxmma._calibration import input_scales, outcome, probes
from jax_mxmma._calibration.moments import InputMoments
from jax_mxmma._calibration.recording import GuidedRecorder, Recorder, UnmaskedRecorder
from jax_mxmma._calibration.report import ModelReport
from jax_mxmma._calibration.runner import ModelRunner
from jax_mxmma._calibration.selection import Selection
from jax_mxmma._calibration.trained import RecipeSelection
from jax_mxmma._calibration.weight import quantize_weight
from jax_mxmma._core.messages import one_of
from jax_mxmma._core.recipes import Recipe, read_a_format
from jax_mxmma._interpreter.copies import rebuild
from jax_mxmma._ops.global_scales import choose_bounds, may_be_joined
from jax_mxmma._ops.mxarray import MXArray
from jax_mxmma._ops.tree import Match
from jax_mxmma._serving.quantized import quantized
from jax_mxmma._serving.rounding import TracedProduct, Where

_Params = TypeVar("_Params")
METHODS = ("nearest", "search", "gptq", "guided")


def quantize_model(
    fn: Callable[[_Params, Any], Any],
    params: _Params,
    batches: Iterable[Any],
    format: str | Mapping[str, str | None] | Recipe,
    *,
    match: Match | EllipsisType = ...,
    method: str | None = None,
    a_format: Recipe | str | None = None,
    where: Callable[[TracedProduct], bool | str] | None = None,
    progress: bool = True,
) -> tuple[_Params, ModelReport]:
    """Quantises the weights that `fn(params, batch)` multiplies by or looks rows up in.

    A trace shows which leaves those are, and which axes are contracted. Serve the result with
    `quantized(fn)`.

    Args:
      fn: any function that JAX can trace. Inputs that its result masks out do not count.
      params: any pytree. It is not changed.
      batches: examples of `fn`'s second argument, which are read once. Each new shape compiles.
      format: as for `quantize`; or a mapping from names or patterns to formats, in which the
        first that matches counts, and None leaves a weight alone. A `Recipe` gives exactly the
        weights that its forward product multiplied by, and takes no `method`.
      match: which weights to consider, as in `quantize_tree`. Adapters, and tables that are no
        embeddings of tokens, are left alone unless this or `format` has their names in full.
      method: `nearest` is `quantize`'s default. `search`, the default here, picks scales
        by error weighted with each input's mean square. `gptq` also makes up for each
        rounding error in the elements still to be rounded; its statistics go in a temporary file.
        `guided` also follows gradients, to put the errors where `fn`'s result feels them least.
        That result must be one array: logits along its last axis, or a scalar loss. Batches
        should be as long as real inputs.
      a_format: as in `quantized`. The report's errors include it. For `nvfp4` and `fp8_tensor` it
        also gathers the report's `input_scales`, with which servers round inputs.
      where: with a `Recipe`, that which `quantized` had in training.
      progress: whether to show bars on stderr.

    Returns:
      `params` with an `MXArray` for each weight, and a report.
    """
    if not callable(fn):
        raise TypeError(f"fn is a {type(fn).__name__}; expected a function of params and a batch")
    method, inputs = _read_method(method, format, where), read_a_format(a_format)
    if any(isinstance(x, Tracer) for x in jax.tree.leaves(params)):
        raise TypeError("params is being traced; expected quantize_model to be called outside jit")
    if isinstance(format, Recipe):
        selection: Selection = RecipeSelection(params, format, match, where)
    else:
        selection = Selection(params, format, match)
    first, every = _peek(batches)
    served = quantized(fn) if any(isinstance(x, MXArray) for x in selection.leaves) else fn
    selection.decide(served, first)
    weights, leaves, report = selection.weights, [*selection.leaves], ModelReport()
    report.left_alone = selection.left_alone
    if not weights:
        warnings.warn(f"quantize_model found nothing to quantise:\n{report}", stacklevel=2)

    bar = functools.partial(tqdm.tqdm, disable=not progress)
    # The file has no name, so even a killed process leaves nothing behind.
    with tempfile.TemporaryFile() if method in METHODS[2:] else contextlib.nullcontext() as file:
        total = len(batches) if isinstance(batches, Sized) else None
        gathered: dict[str, list[InputMoments]] = {}
        if method in METHODS[1:] or input_scales.find_layers(weights, inputs):
            shown = functools.partial(bar, every, "Calibrating", total, unit="batch")
            gathered = _record(served, params, selection, method == "guided", file, shown)
        report.input_scales = input_scales.choose(weights, gathered, inputs)

        bounds = {} if method == "recipe" else _choose_bounds(selection, method)
        total = sum(math.prod(x.matrices.shape) for x in weights.values())
        with bar(None, "Quantising", total, unit="weight", unit_scale=True) as done:
            for name, (positions, matrices, own) in weights.items():
                moments = gathered.pop(name, [])
                with _noting(f"while quantising {name!r}"):
                    q, report[name] = quantize_weight(
                        leaves[positions[0]],
                        matrices,
                        own,
                        method,
                        moments,
                        done.update,
                        bounds.get(name),
                        selection.trained(name),
                    )
                for i in positions:
                    leaves[i] = q
    packed = rebuild(params, leaves)
    if weights:
        errors = outcome.measure(fn, params, packed, first, a_format)
        report.result_error, report.kl_divergence = errors
    return packed, report


def _read_method(method: str | None, format: object, where: Where) -> str:
    if not (where is None or callable(where)):
        raise TypeError(f"where is {where!r}; expected a function of a TracedProduct")
    if isinstance(format, Recipe):
        if method is not None:
            raise ValueError(f"method is {method!r}; expected None, since a recipe has its own")
        return "recipe"
    if where is not None:
        raise ValueError(f"where was given, but format is {format!r}; expected a Recipe, or match")
    one_of("method", method := "search" if method is None else method, METHODS)
    return method


def _choose_bounds(selection: Selection, method: str) -> dict[str, Any]:
    """The global scales that the NVFP4 matrices of each module share."""
    bounds: dict[str, Any] = {}
    for format in {x.format for x in selection.weights.values() if x.format.has_global_scale}:
        own = {name: x for name, x in selection.weights.items() if x.format == format}
        if method != "nearest" or may_be_joined(own):
            arrays = {
                name: x.matrices.joined(selection.leaves[x.positions[0]]) for name, x in own.items()
            }
            axes = {name: x.matrices.blocked[0] for name, x in own.items()}
            bounds |= choose_bounds(arrays, axes, format)
    return bounds


def _record(
    fn: Callable[..., Any],
    params: Any,
    selection: Selection,
    is_guided: bool,
    file: IO[bytes] | None,
    batches: Callable[[], Iterable[Any]],
) -> dict[str, list[InputMoments]]:
    """Runs the batches: backwards too if gradients guide, or would show which inputs are masked."""
    runner = functools.partial(ModelRunner, fn, params, selection.leaves, selection.followed)
    every = {name: x.matrices for name, x in selection.weights.items()}
    plain = Recorder({name: x for name, x in every.items() if x.is_multiplied}, file)
    felt = GuidedRecorder(every, file) if is_guided else plain
    forward, backward = runner(plain), None
    if is_guided:
        backward = runner(felt, probes.likelihood)
    elif selection.may_mask:
        backward = runner(UnmaskedRecorder(plain), probes.random_sum)
    reached: set[str] = set()
    for number, batch in enumerate(batches() if felt.moments else ()):
        with _noting(f"while running batch {number}"):
            if backward and number == 0 and (obstacle := _obstacle(backward, batch)):
                backward = None
                if is_guided:
                    message = f"fn has no gradient, so 'guided' gives way to 'gptq': {obstacle}"
                    warnings.warn(message, stacklevel=3)
            if backward:
                felt.wanted = {*felt.moments}
                felt.met.clear()
                backward.run(batch, number)
                felt.wait()
                reached |= felt.met
            # The result says nothing of weights that no derivative reaches, so all inputs count.
            plain.wanted = plain.moments.keys() - reached
            if plain.wanted:
                forward.run(batch)
                plain.wait()
    return plain.moments | {name: felt.moments[name] for name in reached}


def _obstacle(runner: ModelRunner, batch: Any) -> Exception | None:
    """JAX cannot differentiate backwards through a `while_loop`, a callback or some kernels."""
    try:
        runner.trace(batch)
    except probes.ResultError:
        raise
    except (NotImplementedError, TypeError, ValueError) as error:
        return error
    return None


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


@contextlib.contextmanager
def _noting(note: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(note)
        raise
