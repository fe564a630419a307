"""Random inputs whose product no order of summing rounds, so that every bit can be checked."""

import numpy as np

from jax_mxmma._commands.selftest_operands import pack
from jax_mxmma._core.grouped import Stacked
from jax_mxmma._core.problem import Buffer
from jax_mxmma._core.products import Matmul

# A buffer repeats after so many items. It is a prime, so that rows and blocks differ.
_PERIOD = 65521
# The six ways to keep two of four elements, as two 2-bit positions.
_POSITIONS = [first | second << 2 for second in range(4) for first in range(second)]


def exact_inputs(problem: Matmul) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    return {name: _fill(problem, x, rng) for name, x in problem.inputs.items()}


def _fill(problem: Matmul, buffer: Buffer, rng: np.random.Generator) -> np.ndarray:
    if buffer.operand == "groups":
        assert isinstance(problem, Stacked)
        return _routing(problem, buffer, rng).astype(buffer.dtype)
    if buffer.name == "b_index":
        low, high = rng.choice(_POSITIONS, (2, _PERIOD))
        period = (low | high << 4).astype(np.uint8)
    elif buffer.name in ("a", "b"):
        format = problem.a if buffer.name == "a" else problem.b
        element = format.element
        least = 0 if element.is_integer and not element.is_signed else -3
        period = rng.integers(least, 4, 4 * _PERIOD).astype(np.float32).astype(element.dtype)
        if format.is_packed:
            period = pack(period.view(np.uint8)[None], element.bits)
    else:
        period = rng.choice([0.5, 1, 2], _PERIOD).astype(buffer.dtype)
    return np.resize(period.view(np.uint8), buffer.nbytes).view(buffer.dtype).reshape(buffer.shape)


def _routing(problem: Stacked, buffer: Buffer, rng: np.random.Generator) -> np.ndarray:
    """Every expert is as likely as any other."""
    if buffer.name == "index":
        return rng.integers(problem.groups, size=buffer.shape)
    if buffer.name == "matrices":
        return np.arange(-1, problem.groups + 1)
    sizes = rng.multinomial(problem.m, np.full(problem.groups, 1 / problem.groups))
    return np.cumsum([0, *sizes, 0])
