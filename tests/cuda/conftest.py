"""The fixture `gpu`: the NVIDIA kernels in the simulator, or on a card if JAX sees one."""

import functools

import jax
import pytest

import jax_mxmma as mx
from jax_mxmma._backends import cuda, simulate
from jax_mxmma._cuda import selecting
from jax_mxmma._cuda.chips import CHIPS


class Gpu:
    def __init__(self, is_real, patch):
        self.is_real, self._patch = is_real, patch
        self.chip = cuda.target() if is_real else CHIPS["sm_90"]
        self.implementation = "native" if is_real else "simulate:sm_90"
        self.device = cuda.devices()[0] if is_real else jax.devices("cpu")[0]
        for call in ("scaled_matmul", "grouped_matmul", "gather_matmul"):
            function = functools.partial(getattr(mx, call), implementation=self.implementation)
            setattr(self, call, function)
        self.routes, select = [], selecting.select

        def recording(*arguments, **options):
            self.routes.append((choice := select(*arguments, **options)).route)
            return choice

        patch.setattr(selecting, "select", recording)

    def shrink(self, units):
        """Small products then have more tiles than the chip has units."""
        self.chip = self.chip.with_units(units)
        self._patch.setattr(cuda, "target", lambda: self.chip)
        self._patch.setitem(simulate.NVIDIA_CHIPS, "sm_90", self.chip)
        jax.clear_caches()

    def force(self, *words):
        """Products take their first candidate whose name has all these parts."""
        if "many_rows" in words and not self.chip.is_hopper:
            pytest.skip("the kernel for many rows needs Hopper")

        select = functools.partial(selecting.select, name=",".join(words))
        self._patch.setattr(selecting, "select", lambda problem, chip, _: select(problem, chip))
        jax.clear_caches()


@pytest.fixture(params=["simulator", pytest.param("card", marks=pytest.mark.device("cuda"))])
def gpu(request, monkeypatch):
    gpu = Gpu(request.param == "card", monkeypatch)
    with jax.default_device(gpu.device):
        yield gpu
    jax.clear_caches()
