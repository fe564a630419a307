"""The handlers refuse buffers and attributes that disagree, whatever Python has checked."""

import jax
import numpy as np
import pytest
from reference import random_buffers

from jax_mxmma._backends import cpu, extension
from jax_mxmma._core.formats import F32, FORMATS
from jax_mxmma._core.problems import Problem

PROBLEM = Problem(FORMATS["mxfp4"], FORMATS["mxfp8_e4m3"], F32, 3, 5, 64)


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def call(buffers, out_shape=PROBLEM.out_shape, **changes):
    run = jax.ffi.ffi_call(extension.MATMUL_TARGET, jax.ShapeDtypeStruct(out_shape, np.float32))
    attributes = cpu.matmul_attributes(PROBLEM) | changes
    return jax.jit(lambda *x: run(*x, **attributes))(*buffers).block_until_ready()


@pytest.mark.parametrize(("position", "name"), [*enumerate(["a", "a_side", "b", "b_side"])])
def test_short_buffer(rng, position, name):
    buffers = list(random_buffers(rng, PROBLEM)[0])
    size, buffers[position] = buffers[position].size, buffers[position][1:]
    with pytest.raises(
        jax.errors.JaxRuntimeError, match=rf" {name} has \d+ bytes; expected {size}"
    ):
        call(buffers)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"out_shape": (3, 4)}, "out has 48 bytes; expected 60"),
        ({"a_shape": np.array([3, 96])}, "K must be one multiple of 32"),
        ({"a_shape": np.array([-3, 64])}, "out of range"),
        ({"a_shape": np.array([1, 3, 64])}, "ranks differ"),
        ({"a_shape": np.array([2**55, 2**55]), "b_shape": np.array([5, 2**55])}, "overflow"),
        ({"a_block": np.int32(8)}, "block size"),
        ({"b_table": np.zeros(3, np.float32)}, "table has the wrong length"),
        ({"sparse": True}, "sparse elements must be plain"),
        ({"instruction_set": "sve"}, "cannot run the sve kernels"),
    ],
)
def test_attributes_that_do_not_fit(rng, changes, message):
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        call(random_buffers(rng, PROBLEM)[0], **changes)


def test_quantize_checks_its_seeds():
    x, seeds = np.ones((2, 64), np.float32), np.ones((2, 1), np.uint32)
    with pytest.raises(jax.errors.JaxRuntimeError, match="one for each block"):
        jax.block_until_ready(jax.jit(lambda: cpu.quantize(x, PROBLEM.a, "floor", seeds))())


def test_unknown_instruction_set(monkeypatch):
    monkeypatch.setenv("JAX_MXMMA_CPU_ISA", "sse")
    with pytest.raises(
        ValueError, match=r"JAX_MXMMA_CPU_ISA is 'sse'; this machine runs .*portable"
    ):
        cpu.instruction_set()
