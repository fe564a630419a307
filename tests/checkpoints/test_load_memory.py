"""`load` never holds more than its result and one tensor."""

import subprocess
import sys

import checkpoint_files as files
import numpy as np
import pytest
import safetensors.numpy

# A process of its own has no freed memory lying about to hide an allocation in.
SCRIPT = r"""
import pathlib, re, sys
import jax
import jax_mxmma as mx

jax.config.update("jax_num_cpu_devices", 2)
split = jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.P(None, "x"))

def kilobytes(field):
    return int(re.search(field + r":\s*(\d+)", pathlib.Path("/proc/self/status").read_text())[1])

kept = [mx.load(sys.argv[1])]
for file in sys.argv[2:]:
    before = kilobytes("VmRSS")
    sharding = (lambda *_: split) if "experts" in file else None
    kept.append(mx.load(file, stack_experts=True, sharding=sharding))
    sizes = [tensor.nbytes for tensor in kept[-1].values()]
    print((kilobytes("VmHWM") - before) * 1024, sum(sizes), max(sizes))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_peak_memory(tmp_path):
    large, shape = [tmp_path / "large.gguf", tmp_path / "large.safetensors"], (32, 512, 90)
    blocks = np.ones((*shape[:-1], shape[-1] * 17), np.uint8)
    files.write_gguf(large[0], dict.fromkeys("abcd", (blocks, "MXFP4")))
    parts = {"blocks": np.ones((*shape, 16), np.uint8), "scales": np.ones(shape, np.uint8)}
    tensors = {f"{name}.{part}": array for name in "abcd" for part, array in parts.items()}
    safetensors.numpy.save_file(tensors, large[1])
    experts = {
        f"{name}.experts.{number}.w.{part}": array[number]
        for name in "abcd"
        for number in range(shape[0])
        for part, array in parts.items()
    }
    large.append(tmp_path / "experts.safetensors")
    safetensors.numpy.save_file(experts, large[2])
    # With float16 scales for groups of 64, these have as many bytes as the others.
    (k, n), rows = (shape[-1] * 32, shape[0] * shape[1]), shape[-1] // 2
    parts = {"qweight": np.ones((k, n // 8), np.int32), "scales": np.ones((rows, n), np.float16)}
    parts["qzeros"] = np.full((rows, n // 8), 0x88888888, np.uint32).view(np.int32)
    tensors = {f"{name}.{part}": array for name in "abcd" for part, array in parts.items()}
    (folder := tmp_path / "awq").mkdir()
    config = {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": False}
    large.append(files.tensor_file(files.write_model(folder, tensors, config)))
    command = [sys.executable, "-c", SCRIPT, files.DATA / "mxfp4.gguf", *large]
    for file, line in zip(large, subprocess.check_output(command).splitlines(), strict=True):
        file.unlink()
        peak, total, largest = map(int, line.split())
        assert total == 4 * 17 * np.prod(shape)
        # The half is for the allocator and for what JAX sets up; a second tensor would show.
        assert total / 2 < peak <= total + 1.5 * largest
