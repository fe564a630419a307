"""The handlers that send the host whatever is multiplied by a weight."""

import functools
import threading
from collections.abc import Callable, Mapping
from typing import IO, Any

import jax
import numpy as np

from jax_mxmma._calibration.meetings import Meetings, Use, looked_up
from jax_mxmma._calibration.moments import GuidedMoments, InputMoments
from jax_mxmma._calibration.survey import Matrices, blocked_axes, weight_side
from jax_mxmma._interpreter import gains
from jax_mxmma._interpreter.handler import Handler, Site
from jax_mxmma._interpreter.views import View

# The products of longer inputs would take over 4 GiB, and several times that to factor.
_LONGEST_FOR_PRODUCTS = 1 << 15
# Taller matrices are mostly output layers, whose rows' gradients have little in common.
_MOST_GUIDED_ROWS = 1 << 14


class Recorder(Handler):
    """Gathers `moments` for each matrix of each weight. Their products go in `file`, if any.

    Attributes:
      wanted: the weights whose inputs are counted when they arrive.
      met: those for which some input, or its gradient if that is gathered, was not all zeros.
    """

    _gathers = "input"

    def __init__(self, weights: Mapping[str, Matrices], file: IO[bytes] | None) -> None:
        self._weights, self._lock = weights, threading.Lock()
        self._failure: tuple[str, Exception] | None = None
        self.moments: dict[str, list[Any]] = {}
        self.wanted, self.met = {*weights}, set[str]()
        for name, x in weights.items():
            own = file if x.length <= _LONGEST_FOR_PRODUCTS else None
            self.moments[name] = [self._start(x, own) for _ in range(x.count)]

    def _start(self, matrices: Matrices, file: IO[bytes] | None) -> InputMoments:
        return InputMoments(matrices.length, file)

    def product(self, site: Site, lhs: Any, rhs: Any) -> jax.Array:
        if use := self.use_of(site, lhs, rhs):
            self.send(use)
        return super().product(site, lhs, rhs)

    def use_of(self, site: Site, lhs: Any, rhs: Any) -> Use | None:
        """None unless the weight is one whose inputs are gathered."""
        side = weight_side(lhs, rhs)
        w, x = (lhs, rhs)[side], (rhs, lhs)[side]
        if w.name not in self._weights:
            return None
        blocked = self._weights[w.name].blocked
        if blocked_axes(w, site.axes[side].contracted) != blocked:
            raise ValueError(
                f"fn contracts other axes of {w.name}, at {site.line}, than for the first batch; "
                f"expected {blocked}"
            )
        x, w, gain = gains.split(site, side, self.values(x) if isinstance(x, View) else x, w)
        axes = site.axes[1 - side], site.axes[side]
        return None if 0 in x.shape else Use(x, w, gain, site.group_sizes, side, *axes)

    def wait(self) -> None:
        """Until all that was sent has been counted. Raises what went wrong with any of it."""
        jax.effects_barrier()
        if self._failure is None:
            return
        name, error = self._failure
        if isinstance(error, FloatingPointError):
            raise ValueError(
                f"the {self._gathers} of {name} holds NaN or infinity; expected fn to be finite "
                "on batches"
            )
        if isinstance(error, OSError):
            error.add_note("the statistics go in a temporary file, which TMPDIR moves")
        raise error

    def send(self, use: Use) -> None:
        self._post(use.w.name, use.meetings(self._weights[use.w.name]))

    def _post(self, name: str, meetings: Meetings) -> None:
        jax.debug.callback(functools.partial(self._receive, name), meetings)

    def _receive(self, name: str, meetings: Meetings) -> None:
        with self._lock:
            try:
                if self._failure is None and name in self.wanted:
                    for matrix, *vectors in jax.tree.map(np.asarray, meetings).by_matrix():
                        self._add(self.moments[name][matrix], *vectors)
                        if vectors[-1].any():
                            self.met.add(name)
            except Exception as error:  # XLA would bury it in one of its own.
                self._failure = name, error

    def _add(self, moments: Any, *vectors: np.ndarray) -> None:
        moments.add(*vectors)


class UnmaskedRecorder(Handler):
    """Sends `recorder` its inputs in the backward pass, less those that the result ignores."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def product(self, site: Site, lhs: Any, rhs: Any) -> jax.Array:
        out, use = super().product(site, lhs, rhs), self._recorder.use_of(site, lhs, rhs)
        return _tapped(out, use, lambda use, g: self._recorder.send(use.where_felt(g)))


class GuidedRecorder(Recorder):
    """Gathers each input with the gradient of its output, and the gradients of look-ups."""

    _gathers = "input or gradient"

    def _start(self, matrices: Matrices, file: IO[bytes] | None) -> GuidedMoments:
        rows = matrices.height if _keeps_gradients(matrices) else None
        # A table's look-ups and products add up only if both count as they do in the loss.
        return GuidedMoments(matrices.length, file, rows, 2 if matrices.is_looked_up else 1)

    def product(self, site: Site, lhs: Any, rhs: Any) -> jax.Array:
        out = Handler.product(self, site, lhs, rhs)
        return _tapped(out, self.use_of(site, lhs, rhs), self._send_pairs)

    def lookup(self, site: Site, w: View) -> jax.Array:
        saved = w if w.name in self._weights else None
        return _tapped(super().lookup(site, w), saved, self._send_rows)

    def _send_rows(self, w: View, cotangent: jax.Array) -> None:
        self._post(w.name, looked_up(w, self._weights[w.name], cotangent))

    def _send_pairs(self, use: Use, cotangent: jax.Array) -> None:
        matrices = self._weights[use.w.name]
        gradients = use.gradients(matrices, cotangent)
        gradients = gradients if _keeps_gradients(matrices) else gradients.norms()
        self._post(use.w.name, use.meetings(matrices)._replace(gradients=gradients))

    def _add(self, moments: GuidedMoments, *vectors: np.ndarray) -> None:
        moments.add_pairs(*vectors)


def _keeps_gradients(matrices: Matrices) -> bool:
    fits = matrices.length <= _LONGEST_FOR_PRODUCTS and matrices.height <= _MOST_GUIDED_ROWS
    return fits and not matrices.is_looked_up


def _tapped(out: jax.Array, saved: Any, listen: Callable[[Any, jax.Array], None]) -> jax.Array:
    """`out`. Unless the pytree `saved` is None, `listen` is given that and the cotangent."""
    if saved is None:
        return out

    def backward(saved: Any, cotangent: jax.Array) -> tuple[jax.Array, None]:
        listen(saved, cotangent)
        return cotangent, None

    tap = jax.custom_vjp(lambda out, saved: out)
    tap.defvjp(lambda out, saved: (out, saved), backward)
    return tap(out, saved)
