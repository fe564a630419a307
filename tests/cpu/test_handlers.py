"""The handlers refuse buffers and attributes that disagree, whatever Python has checked."""

import dataclasses

import jax
import numpy as np
import pytest
from reference import random_buffers

from jax_mxmma._backends import cpu, extension
from jax_mxmma._core.formats import F32, FORMATS
from jax_mxmma._core.products import Matmul

PROBLEM = Matmul(FORMATS["mxfp4"], FORMATS["mxfp8_e4m3"], F32, 3, 5, 64)


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def call(buffers, out_shape=PROBLEM.out_shape, listed=PROBLEM, **changes):
    run = jax.ffi.ffi_call(extension.MATMUL_TARGET, jax.ShapeDtypeStruct(out_shape, np.float32))
    attributes = extension.buffer_attributes(listed.inputs.values(), listed.outputs.values())
    attributes |= cpu.matmul_attributes(PROBLEM) | changes
    return jax.jit(lambda *x: run(*x, **attributes))(*buffers.values()).block_until_ready()


@pytest.mark.parametrize("name", PROBLEM.inputs)
def test_short_buffer(rng, name):
    buffers = random_buffers(rng, PROBLEM)[0]
    size, buffers[name] = buffers[name].size, buffers[name][1:]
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
        ({"a_block": np.int32(128)}, "block size"),
        ({"b_table": np.zeros(3, np.float32)}, "table has the wrong length"),
        ({"inputs": "a a_scale b scale"}, "b_scale is missing"),
        ({"buffer_bytes": np.array([96])}, "buffer_bytes is too short"),
        ({"across": True}, "contracted sizes equal"),
        ({"interleaved": np.int64(2)}, "take turns"),
        ({"sparse": True}, "sparse elements must be plain"),
        ({"release": "0.1.0+abc", "inputs": 3}, r"made by release 0\.1\.0\+abc of jax_mxmma"),
        ({"instruction_set": "sve"}, "cannot run the sve kernels"),
    ],
)
def test_attributes_that_do_not_fit(rng, changes, message):
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        call(random_buffers(rng, PROBLEM)[0], **changes)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": 32}, "a has 48 bytes; expected 96"),
        ({"a": FORMATS["bfloat16"], "k": 32}, "a has 192"),
    ],
)
def test_a_list_of_buffers_that_is_not_the_kernels(rng, change, message):
    listed = dataclasses.replace(PROBLEM, **change)
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        call(random_buffers(rng, listed)[0], listed=listed)


def test_a_buffer_that_no_kernel_takes(rng):
    sizes = [x.nbytes for x in PROBLEM.buffers.values()]
    listed = {"inputs": " ".join(["more", *PROBLEM.inputs]), "buffer_bytes": np.array([4, *sizes])}
    with pytest.raises(jax.errors.JaxRuntimeError, match="no kernel takes more"):
        call({"more": np.ones(1, np.float32)} | random_buffers(rng, PROBLEM)[0], **listed)


def test_unknown_instruction_set(monkeypatch):
    monkeypatch.setenv("JAX_MXMMA_CPU_ISA", "sse")
    with pytest.raises(
        ValueError, match=r"JAX_MXMMA_CPU_ISA is 'sse'; this machine runs .*portable"
    ):
        cpu.instruction_set()
