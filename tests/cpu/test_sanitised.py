"""Runs this folder's other tests under AddressSanitizer and UBSan.

AVX-512 and AMX are done in software here, so any processor with AVX2 tests their kernels.
"""

import os
import platform
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from jax_mxmma._backends import cpu, extension

HERE = Path(__file__).parent
SOURCE = HERE.parents[1] / "csrc"
CXX = os.environ.get("CXX", "c++")
FLAGS = [
    "-std=c++17",
    "-fPIC",
    "-w",
    "-Wno-psabi",
    "-fsanitize=address,undefined",
    "-fno-sanitize-recover=all",
    # Unoptimised code that is inlined all the same takes far longer to compile.
    "-Dalways_inline=unused",
    "-Dflatten=unused",
]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]


def build(folder):
    files = {path: [] for path in [*SOURCE.glob("cpu/*.cc"), SOURCE / "cpu/isa/portable.cc"]}
    files[SOURCE / "release.cc"] = [f'-DMXMMA_RELEASE="{extension.native.release}"']
    files[HERE / "sanitised/tasks.cc"] = []
    if platform.machine() == "x86_64":
        files[SOURCE / "cpu/isa/avx2.cc"] = AVX2
        software = ["-include", HERE / "sanitised/software_avx512.h"]
        files[SOURCE / "cpu/isa/avx512.cc"] = AVX2 + software
    if platform.machine() == "aarch64":
        files[SOURCE / "cpu/isa/neon.cc"] = []
    if "avx2" in cpu.instruction_sets():
        files[SOURCE / "cpu/dispatch.cc"] = ["-include", HERE / "sanitised/every_extension.h"]
    includes = ["-I", HERE / "sanitised", "-I", SOURCE, "-isystem", jax.ffi.include_dir()]
    for path, flags in files.items():
        subprocess.run([CXX, *FLAGS, *includes, *flags, "-c", path], cwd=folder, check=True)
    objects = [f"{path.stem}.o" for path in files]
    subprocess.run([CXX, *FLAGS, "-shared", *objects, "-o", "cpu.so"], cwd=folder, check=True)
    return folder / "cpu.so"


@pytest.mark.sanitizers
def test_kernels_and_handlers_under_sanitizers(tmp_path, sweep):
    # Python links neither library, and the first intercepts exceptions thrown through the second.
    runtimes = [
        subprocess.check_output([CXX, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = {
        "SANITISED_BUILD": str(build(tmp_path)),
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0",
        "PYTHONPATH": str(HERE / "sanitised"),
        "PYTEST_ADDOPTS": "-q --capture=sys -p no:cacheprovider -p use_sanitised_build",
    }
    names = ("kernels", "across_kernels", "handlers", "quantize_kernels")
    tests = [HERE / f"test_{name}.py" for name in names]
    tests.append(HERE / "sanitised/check_tasks.py")
    sample = ["--sweep"] if sweep else ["--cases", "8"]
    done = subprocess.run(
        [sys.executable, "-P", "-m", "pytest", *tests, *sample],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
