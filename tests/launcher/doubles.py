"""Runs a GPU handler under XLA's CPU runtime, against a double of its vendor's driver.

Scenarios need a process of their own, since a double takes the name of the real library.
"""

import collections
import ctypes
import os
import subprocess
import sys
from pathlib import Path

import jax

from jax_mxmma._backends import extension

HERE = Path(__file__).parent
CXX = os.environ.get("CXX", "c++")
STREAM = 0x5712EA0
ANSWER = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_size_t), ctypes.c_int
)


def build(source, library, *flags):
    common = ["-std=c++17", "-shared", "-fPIC", "-isystem", jax.ffi.include_dir(), "-I", HERE]
    subprocess.run([CXX, *common, source, "-o", library, *flags], check=True)


def build_double(source, folder, name):
    build(source, folder / name, f"-Wl,-soname,{name}")
    build(HERE / "host.cc", folder / "host.so")
    return folder


def build_sanitised(folder, driver, make_handler):
    """Gives the environment that running it needs."""
    flags = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-D_GLIBCXX_ASSERTIONS"]
    flags += [f'-DMXMMA_RELEASE="{extension.native.release}"', f"-DMAKE_HANDLER={make_handler}"]
    flags += [f'-DDRIVER_SOURCE="gpu/{driver}.cc"', "-I", HERE.parents[1] / "csrc", "-ldl"]
    build(HERE / "sanitised.cc", folder / "sanitised.so", *flags)
    # Python links neither library, and the first intercepts exceptions thrown through the second.
    runtimes = [
        subprocess.check_output([CXX, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    return {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}


def run_scenarios(file, folder, *arguments, **environment):
    pytest_arguments = ["-q", "--capture=sys", "-p", "no:cacheprovider", "--noconftest", *arguments]
    done = subprocess.run(
        [sys.executable, "-P", "-m", "pytest", *pytest_arguments, file],
        env=os.environ | environment | {"DOUBLE_BUILD": str(folder), "JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr


# The rest is for the scenarios' own process.


def built(name):
    return Path(os.environ["DOUBLE_BUILD"], name)


def register_on_cpu(vendor):
    """The sanitised build's handler if there is one, and else the one that we ship."""
    stages, state = extension.native.gpu_handlers()[vendor]
    if built("sanitised.so").exists():
        fields = (ctypes.c_void_p * 5).in_dll(ctypes.CDLL(built("sanitised.so")), "handler")
        capsules = [jax.ffi.pycapsule(ctypes.c_void_p(address)) for address in fields]
        stages = dict(zip(("instantiate", "initialize", "execute"), capsules, strict=False))
        state = {"type_id": capsules[3], "type_info": capsules[4]}

    host = ctypes.CDLL(built("host.so"))
    address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    for stage in ("initialize", "execute"):
        ctypes.c_void_p.in_dll(host, stage).value = address_in(stages[stage], None)
    ctypes.c_void_p.in_dll(host, "stream").value = STREAM
    jax.devices()
    jax.ffi.register_ffi_type("double_state", state, platform="cpu")
    execute = jax.ffi.pycapsule(host.InitializeAndExecute)
    on_cpu = {"instantiate": stages["instantiate"], "execute": execute}
    jax.ffi.register_ffi_target(f"jax_mxmma_{vendor}_launch", on_cpu, platform="cpu")
    return host


class Double:
    """Each of a driver's functions is a method, which gives a status or None."""

    def __init__(self, name):
        self._callback = ANSWER(self._answer)
        ctypes.CDLL(built(name)).SetAnswer(self._callback)
        self._objects = {}

    def reset(self, host):
        self.device = 0
        self.capturing = ctypes.c_bool.in_dll(host, "capturing")
        self.calls = collections.Counter()
        self.failing = {}
        self.launches = []

    def _answer(self, name, arguments, count):
        name = name.decode()
        self.calls[name] += 1
        return self.failing.get(name) or getattr(self, name)(*arguments[:count]) or 0

    def _make(self, result, *value):
        handle = max(self._objects, default=0) + 1
        self._objects[handle] = value
        ctypes.c_void_p.from_address(result).value = handle
