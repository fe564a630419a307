"""Calls the compiled handlers. XLA keeps their registrations until their platform starts."""

import importlib
import pkgutil
import sys
from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from jax_mxmma._backends.backend import Arrays
from jax_mxmma._core.problem import Buffer
from jax_mxmma._gpu.kernel import Kernel

MATMUL_TARGET = "jax_mxmma_cpu_matmul"
PEAKS_TARGET = "jax_mxmma_cpu_peaks"
QUANTIZE_TARGET = "jax_mxmma_cpu_quantize"
ROCM_TARGET = "jax_mxmma_rocm_launch"
CUDA_TARGET = "jax_mxmma_cuda_launch"

# Run in a clone, Python finds the sources first, and they lie apart from the installed extension.
_package = sys.modules["jax_mxmma"]
_package.__path__ = pkgutil.extend_path(_package.__path__, _package.__name__)
native = importlib.import_module("jax_mxmma._native")
VERSION: str = native.release.partition("+")[0]

_CPU_HANDLERS = {f"jax_mxmma_cpu_{name}": x for name, x in native.cpu_handlers().items()}
TARGETS = (*_CPU_HANDLERS, ROCM_TARGET, CUDA_TARGET)

for _target, _handler in _CPU_HANDLERS.items():
    jax.ffi.register_ffi_target(_target, _handler, platform="cpu")
for _vendor, (_stages, _state) in native.gpu_handlers().items():
    jax.ffi.register_ffi_type(f"jax_mxmma_{_vendor}_kernel", _state, platform=_vendor.upper())
    jax.ffi.register_ffi_target(f"jax_mxmma_{_vendor}_launch", _stages, platform=_vendor.upper())


def call(
    target: str,
    inputs: Collection[Buffer],
    outputs: Collection[Buffer],
    arrays: Arrays,
    attributes: dict[str, Any],
    is_in_place: bool = False,
) -> Arrays:
    """If it `is_in_place`, the last input becomes the first output."""
    types, aliases = result_types(outputs), {len(inputs) - 1: 0} if is_in_place else None
    results = jax.ffi.ffi_call(target, [*types.values()], input_output_aliases=aliases)(
        *(arrays[x.name] for x in inputs), **buffer_attributes(inputs, outputs), **attributes
    )
    return dict(zip(types, results, strict=True))


def launch(target: str, kernel: Kernel, code_object: bytes, arrays: Arrays) -> Arrays:
    attributes = kernel_attributes(kernel, code_object)
    return call(target, kernel.inputs, kernel.outputs, arrays, attributes, kernel.is_in_place)


def kernel_attributes(kernel: Kernel, code_object: bytes) -> dict[str, Any]:
    """What csrc/gpu/handler.h expects."""
    maps = np.array(kernel.tensor_maps, np.int64).ravel()
    return {
        "code_object": code_object,
        "name": kernel.name,
        "chip": kernel.chip,
        "grid": np.array(kernel.grid, np.int64),
        "threads": np.int64(kernel.threads),
        "shared_bytes": np.int64(kernel.shared_bytes),
    } | ({"tensor_maps": maps} if maps.size else {})


def buffer_attributes(inputs: Collection[Buffer], outputs: Collection[Buffer]) -> dict[str, Any]:
    """What csrc/buffers.h expects."""
    return {
        "release": native.release,
        "inputs": " ".join(x.name for x in inputs),
        "outputs": " ".join(x.name for x in outputs),
        "buffer_bytes": np.array([x.nbytes for x in (*inputs, *outputs)], np.int64),
    }


def result_types(outputs: Collection[Buffer]) -> dict[str, jax.ShapeDtypeStruct]:
    return {x.name: jax.ShapeDtypeStruct(x.shape, x.dtype) for x in outputs}
