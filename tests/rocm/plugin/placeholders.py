"""Stands in for the ROCm libraries that the plugin links, which it needs only in order to load."""

import collections
import ctypes
import importlib.metadata
import os
import re
import subprocess

HIP_ERROR_NO_DEVICE = 100
NO_PLUGIN = "JAX's ROCm plugin is not installed; the `test-plugin` extra has it"


def plugin_libraries():
    """XLA itself, and the module that registers handlers with it. Empty if there is no plugin."""
    return [
        file.locate()
        for entry in importlib.metadata.entry_points(group="jax_plugins")
        if "rocm" in entry.name
        for package in (entry.dist.name, entry.dist.name.replace("pjrt", "plugin"))
        for file in importlib.metadata.files(package)
        if file.name in ("xla_rocm_plugin.so", "rocm_plugin_extension.so")
    ]


def build(folder):
    """Fills `folder` with the libraries that the loader misses. Each has every missing symbol."""
    command = ["ldd", "-r", *plugin_libraries()]
    report = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
    versions = dict(re.findall(r"undefined symbol: (?!_?Py)(\w+)(?:, version (\S+))?", report))
    names = collections.defaultdict(str)
    for name, version in versions.items():
        names[version or "UNVERSIONED"] += f"{name}; "
    (folder / "versions").write_text("".join(f"{key} {{ {x}}};\n" for key, x in names.items()))
    (folder / "source.c").write_text("\n".join(map(_definition, versions)))

    compiler = [os.environ.get("CC", "cc"), "-w", "-fPIC"]
    subprocess.run([*compiler, "-c", "source.c"], cwd=folder, check=True)
    for library in set(re.findall(r"(\S+) => not found", report)):
        link = ["-shared", f"-Wl,-soname={library},--version-script=versions", "-o", library]
        subprocess.run([*compiler, "source.o", *link], cwd=folder, check=True)


def _definition(name):
    # These results are pointers, which the plugin follows.
    if name.endswith(("ErrorName", "ErrorString", "RegisterFatBinary")):
        return f'char* {name}() {{ static char text[64] = "placeholder"; return text; }}'
    return f"int {name}() {{ return {HIP_ERROR_NO_DEVICE}; }}"


def load(folder):
    """The loader takes a library that is already loaded for any other of that name."""
    for library in folder.glob("*.so*"):
        ctypes.CDLL(library)


def pretend_there_is_a_gpu():
    """The plugin asks the kernel's driver first, and gives up if that has none."""
    from jax._src import hardware_utils

    hardware_utils.num_available_amd_gpus = lambda stop_at=None: 1
