"""Quantises one weight, a matrix at a time, and reports on it."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_mxmma._calibration import fitting
from jax_mxmma._calibration.moments import GuidedMoments, InputMoments
from jax_mxmma._calibration.report import WeightReport
from jax_mxmma._calibration.survey import Matrices
from jax_mxmma._core.formats import Format
from jax_mxmma._ops.global_scales import quantize_under
from jax_mxmma._ops.mxarray import MXArray, parts_of, split_blocked
from jax_mxmma._ops.quantize import dequantize, quantize
from jax_mxmma._ops.rounding_error import measure_errors

# What is added to each input's mean square, as a multiple of the median one, which the outliers of
# language models do not move. Larger ones did no better on held-out text.
_LEAST_DAMPING = 0.03
# Times the length over the count of inputs: correlations among few are mostly chance.
_CHANCE_DAMPING = 1.5
# A look-up feels the error of every element alike.
_LOOKUP_DAMPING = 0.2
# Over the count, for a search: an expert that saw few tokens knows little of its mean squares.
_PRIOR_INPUTS = 8
# A share of its own as well outweighs float32's errors in summing the products of outliers.
_OWN_DAMPING = 1e-3
# Gradients' correlations are trusted far less, since `trace(G E H E.T)` is only near the true cost.
_OWN_GRADIENT_DAMPING = 1.0
_LEAST_GRADIENT_DAMPING = 0.01
_MOST_RETRIES = 4
_SAMPLED_ROWS = 128


def quantize_weight(
    leaf: jax.Array | np.ndarray,
    matrices: Matrices,
    format: Format,
    method: str,
    moments: Sequence[InputMoments],
    advance: Callable[[int], Any],
    bound: np.ndarray | None,
    trained: MXArray | None,
) -> tuple[MXArray, WeightReport]:
    """`advance` is told how many elements were done. A table that is looked up has no `moments`.

    `bound` is that of `choose_bounds`, in a format with global scales. `trained` is the result, if
    a recipe has settled that.
    """
    joined, output_error = np.asarray(leaf).reshape(matrices.joined_shape), math.nan
    if trained is not None:
        q = trained
        advance(leaf.size)
    elif method == "nearest":
        axis = matrices.blocked[0]
        q = (
            quantize(joined, format.name, axis=axis)
            if bound is None
            else quantize_under(joined, bound, format, axis, "floor")
        )
        advance(leaf.size)
    else:
        q, output_error = _fit(np.asarray(leaf), matrices, format, moments, advance, bound)
        if not any(x.has_products and x.count for x in moments):
            method = "search"
        elif not isinstance(moments[0], GuidedMoments):
            method = "gptq"
    errors = measure_errors(joined, q)
    inputs = min((x.count for x in moments), default=0)
    report = WeightReport(
        leaf.nbytes, q.nbytes, *errors, q.format, matrices.blocked, method, inputs, output_error
    )
    q = split_blocked(q, matrices.sizes(matrices.blocked))
    if isinstance(leaf, jax.Array) and isinstance(leaf.sharding, jax.NamedSharding):
        q = jax.device_put(q, q.shardings(leaf.sharding))
    elif isinstance(leaf, jax.Array) and leaf.committed:
        q = jax.device_put(q, leaf.sharding)
    return q, report


def _fit(
    leaf: np.ndarray,
    matrices: Matrices,
    format: Format,
    moments: Sequence[InputMoments],
    advance: Callable[[int], Any],
    bound: np.ndarray | None,
) -> tuple[MXArray, float]:
    others = matrices.stack + matrices.rows
    stack = leaf.transpose(others + matrices.blocked)
    parts, outputs = [], np.zeros(2)
    if bound is not None:
        by_row = np.broadcast_to(bound[..., 0], matrices.sizes(tuple(sorted(others))))
        bound = by_row.transpose([sorted(others).index(axis) for axis in others])
    for i, index in enumerate(np.ndindex(matrices.sizes(matrices.stack))):
        rows = stack[index].reshape(-1, matrices.length)
        seen = moments[i] if moments and moments[i].count else None
        own = None if bound is None else bound[index].max().reshape(1, 1)
        q, sums = _fit_matrix(rows, format, seen, matrices.is_looked_up, own)
        parts.append(jax.tree.map(np.asarray, parts_of(q)))
        outputs += sums
        advance(rows.size)

    q = matrices.unstacked(jax.tree.map(lambda *x: np.stack(x), *parts), format, leaf.dtype)
    return q, math.sqrt(max(outputs[0], 0) / outputs[1]) if outputs[1] else math.nan


def _fit_matrix(
    rows: np.ndarray,
    format: Format,
    seen: InputMoments | None,
    is_looked_up: bool,
    bound: np.ndarray | None,
) -> tuple[MXArray, np.ndarray]:
    """The quantised matrix; and the summed squares of its outputs' errors, and of its outputs."""
    if seen is None:
        return fitting.by_search(jnp.asarray(rows), format, None, bound), np.zeros(2)
    squares = seen.mean_squares()
    median = np.median(squares[squares > 0])
    # Guided moments already hold what look-ups feel.
    is_blind = is_looked_up and not isinstance(seen, GuidedMoments)
    even = _PRIOR_INPUTS / seen.distinct + _LOOKUP_DAMPING * is_blind
    if not seen.has_products:
        q = fitting.by_search(jnp.asarray(rows), format, squares + even * median, bound)
        return q, seen.distinct * np.sum(_sample(rows, q) ** 2 * squares, (1, 2))
    moments = seen.mean_products()
    even += _LEAST_DAMPING + _CHANCE_DAMPING * len(squares) / seen.distinct
    attempts: list[Any] = [(level, fitting.by_gptq) for level in _damping_levels(median)]
    if isinstance(seen, GuidedMoments):
        gradients = _damped(seen.gradients, seen.distinct) if seen.gradients else None
        attempts.insert(0, (median, functools.partial(fitting.by_guidance, gradients=gradients)))
    for level, fit in attempts:
        damping = even * level + _OWN_DAMPING * squares
        np.fill_diagonal(moments, squares + damping)
        q = fit(jnp.asarray(rows), format, moments, bound)
        sample = _sample(rows, q)
        if _is_near(sample, format):
            break
    return q, seen.distinct * np.sum(sample * (sample @ moments - sample * damping), (1, 2))


def _damped(gradients: InputMoments, count: float) -> np.ndarray:
    squares, moments = gradients.mean_squares(), gradients.mean_products()
    own = _OWN_GRADIENT_DAMPING + _CHANCE_DAMPING * len(squares) / count
    even = _LEAST_GRADIENT_DAMPING * np.median(squares[squares > 0])
    np.fill_diagonal(moments, (1 + own) * squares + even)
    return moments


def _damping_levels(median: float) -> np.ndarray:
    """The levels to try: from the median square up to the mean one of 1, about tenfold apart."""
    steps = np.clip(round(-math.log10(median)), 0, _MOST_RETRIES)
    return np.geomspace(median, 1, steps + 1, dtype=np.float32)


def _is_near(sample: np.ndarray, format: Format) -> bool:
    """Whether errors are within about twice those of plain rounding.

    To make up for a huge input, GPTQ can ruin the weights of the rest, and so every ordinary token.
    """
    errors, rows = sample
    element = format.element
    # Most of a block lies well below its peak, where integers have few bits left.
    bits = element.bits - 3 - (not format.block) if element.is_integer else element.mantissa_bits
    share = 2.0 ** -(min(bits, 4) + 1)
    return bool(np.linalg.norm(errors) <= share * np.linalg.norm(rows))


def _sample(rows: np.ndarray, q: MXArray) -> np.ndarray:
    """The errors of some evenly spaced rows, and those rows."""
    chosen = np.s_[:: -(-len(rows) // _SAMPLED_ROWS)]
    exact = rows[chosen].astype(np.float32)
    rounded = dequantize(jax.tree.map(lambda leaf: np.asarray(leaf)[chosen], q))
    return np.stack([np.asarray(rounded) - exact, exact])
