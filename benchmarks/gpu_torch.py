"""PyTorch as a peer for gpu.py, in bfloat16. Each function gives a timer, or None if it cannot."""

import functools
import importlib.util
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

Timer = Callable[[], float]


@functools.cache
def _torch() -> Any:
    """It must run where JAX does."""
    if not importlib.util.find_spec("torch"):
        return None
    import torch

    is_there = {"cpu": True, "gpu": torch.cuda.is_available()}.get(jax.default_backend())
    return torch if is_there else None


def product(m: int, n: int, k: int, copies: int) -> Timer | None:
    if not _torch():
        return None
    a, weights = _normal(m, k), [_normal(n, k) for _ in range(copies)]
    return _timer(lambda: [a @ b.T for b in weights], copies)


def step(m: int, n: int, k: int) -> Timer | None:
    if not _torch():
        return None
    x, w, g = _normal(m, k), _normal(n, k), _normal(m, n)
    return _timer(lambda: (x @ w.T, g @ w, g.T @ x))


def experts(sizes: np.ndarray, n: int, k: int) -> Timer | None:
    if not hasattr(_torch(), "_grouped_mm"):
        return None
    x, w = _normal(int(sizes.sum()), k), _normal(len(sizes), n, k)
    ends = _torch().tensor(np.cumsum(sizes), dtype=_torch().int32, device=x.device)
    return _timer(lambda: _torch()._grouped_mm(x, w.mT, offs=ends))


def _normal(*shape: int) -> Any:
    device = "cpu" if jax.default_backend() == "cpu" else "cuda"
    return _torch().randn(shape, dtype=_torch().bfloat16, device=device)


def _timer(work: Callable[[], object], count: int = 1, repeats: int = 4) -> Timer | None:
    def seconds() -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        if jax.default_backend() != "cpu":
            _torch().cuda.synchronize()
        return (time.perf_counter() - start) / repeats / count

    try:
        seconds()
    except RuntimeError as error:
        print(f"torch fails: {str(error).splitlines()[0]}")
        return None
    return seconds
