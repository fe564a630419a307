"""The fixture `backend`: each implementation in turn."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from reference import FLOAT_SCALED, QUANTISED, assert_product, decode, random_operand

import jax_mxmma as mx
from jax_mxmma._backends import cpu, cuda, table

CHIPS = ("gfx950", "gfx942", "gfx1201", "gfx1250", "sm_90", "sm_80")
# gfx950 cuts FP8 products to 13 bits below the largest of eight. Matrix units cut their sums.
TOLERANCES = {"rocm": 1e-3, "cuda": 1e-4, "xla:bfloat16": 1e-4}
TOLERANCES |= {f"simulate:{chip}": 1e-4 for chip in CHIPS if chip.startswith("sm_")}
LAST_BACKEND = pytest.StashKey()


class Backend:
    def __init__(self, name):
        self.tolerance = TOLERANCES.get(name, 1e-5)
        self.name = name = name.removesuffix(":bfloat16")
        self.implementation = name if name == "xla" or "simulate" in name else "native"
        self.scaled = functools.partial(mx.scaled_matmul, implementation=self.implementation)
        self.sparse = functools.partial(mx.sparse_matmul, implementation=self.implementation)
        self.grouped = functools.partial(mx.grouped_matmul, implementation=self.implementation)
        self.gather = functools.partial(mx.gather_matmul, implementation=self.implementation)

    def tolerance_for(self, *formats):
        """Hopper's tensor cores keep 14 bits of a short sum of FP8 products."""
        is_float8 = all(x in FLOAT_SCALED or x == "float8_e4m3fn" for x in formats)
        return 2e-3 if is_float8 and self.name in ("cuda", "simulate:sm_90") else self.tolerance

    def check(self, a_format, a, b_format, b, **kwargs):
        names = {"a_format": a_format, "b_format": b_format}
        out = self.scaled(*a, *b, **{k: v for k, v in names.items() if v in QUANTISED}, **kwargs)
        values = decode(a_format, *a), decode(b_format, *b)
        assert_product(out, *values, self.tolerance_for(a_format, b_format))
        return np.asarray(out)

    def check_random(self, rng, a_format, a_shape, b_format, b_shape, **kwargs):
        a, b = random_operand(rng, a_format, a_shape), random_operand(rng, b_format, b_shape)
        return self.check(a_format, a, b_format, b, **kwargs)


@pytest.fixture(
    scope="module",
    params=[
        "xla",
        "xla:bfloat16",
        *(pytest.param(f"cpu:{x}", marks=pytest.mark.cpu(isa=x)) for x in cpu.instruction_sets()),
        *(f"simulate:{chip}" for chip in CHIPS),
        pytest.param("rocm", marks=pytest.mark.device),
        pytest.param("cuda", marks=pytest.mark.device("cuda")),
    ],
)
def backend(request):
    """The test runs under its settings. Its scope only groups the tests that share them."""
    return Backend(request.param)


@pytest.fixture(autouse=True)
def settings_of_the_backend(request):
    """They end with each test, since the next one may take no `backend`."""
    params = request.node.callspec.params if hasattr(request.node, "callspec") else {}
    name = params["backend"] if isinstance(params.get("backend"), str) else ""
    if request.config.stash.get(LAST_BACKEND, "") != name:
        request.config.stash[LAST_BACKEND] = name
        jax.clear_caches()  # These settings are read when a call is lowered.
    with pytest.MonkeyPatch.context() as patch:
        if name.startswith("cpu:"):
            patch.setenv("JAX_MXMMA_CPU_ISA", name.removeprefix("cpu:"))
        if name == "xla:bfloat16":
            # The arithmetic of NVIDIA GPUs and TPUs, on whatever device is here.
            (row,) = (x for x in table.BACKENDS if x.platform == "tpu")
            patch.setattr(table, "BACKENDS", (dataclasses.replace(row, platform=None),))
        # Only these tests allow for an NVIDIA GPU's own bound.
        is_for_cuda = name == "xla:bfloat16" or request.node.get_closest_marker("device")
        on_cpu = name.startswith(("cpu", "simulate")) or (cuda.devices() and not is_for_cuda)
        with jax.default_device(jax.devices("cpu")[0] if on_cpu else None):
            yield
