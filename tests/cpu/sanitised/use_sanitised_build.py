"""A pytest plugin that sends every CPU call to the library that test_sanitised.py has built."""

import ctypes
import os

import jax

from jax_mxmma._backends import cpu, extension

library = ctypes.CDLL(os.environ["SANITISED_BUILD"])
for name in ("Matmul", "Peaks", "Quantize"):
    stages = {"instantiate": library[f"MxmmaCpu{name}"], "execute": library.MxmmaCpuExecute}
    setattr(extension, f"{name.upper()}_TARGET", f"sanitised_{name}")
    jax.ffi.register_ffi_target(f"sanitised_{name}", jax.tree.map(jax.ffi.pycapsule, stages))
if "avx2" in cpu.instruction_sets():
    cpu.instruction_sets = lambda: ("amx", "avx512_bf16", "avx512", "avx2", "portable")
