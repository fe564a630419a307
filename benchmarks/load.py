"""Times `load` on integer layers of Llama 8B's largest size, from the page cache.

Usage: `python benchmarks/load.py`. Needs the `checkpoints` extra. "stored" is `decode=False`, which
only reads. Times are the least processor time of several runs.
"""

import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
import safetensors.numpy

import jax_mxmma as mx

N, K, GROUP, LAYERS, RUNS = 14336, 4096, 128, 4, 5
RNG = np.random.default_rng(0)


def words(*shape: int) -> np.ndarray:
    return RNG.integers(0, 2**31, shape, np.int32)


def checkpoints(folder: Path) -> Iterator[tuple[str, Path]]:
    scales = np.ones((K // GROUP, N), np.float16)
    shared = {"scales": scales, "qzeros": words(K // GROUP, N // 8)}
    gptq = shared | {"qweight": words(K // 8, N)}
    scattered = {"g_idx": np.int32(RNG.permutation(K) // GROUP)}
    packed = {"weight_packed": words(N, K // 8), "weight_scale": scales.T.copy()}
    scheme = {"weights": {"type": "int", "num_bits": 4, "group_size": GROUP}}
    config = {"bits": 4, "group_size": GROUP, "sym": False, "config_groups": {"all": scheme}}
    for title, method, parts in (
        ("compressed-tensors", "compressed-tensors", packed | {"weight_shape": np.array([N, K])}),
        ("GPTQ", "gptq", gptq),
        ("GPTQ, act-order", "gptq", gptq | scattered),
        ("AWQ", "awq", shared | {"qweight": words(K, N // 8)}),
    ):
        tensors = {f"{n}.{name}": x for n in range(LAYERS) for name, x in parts.items()}
        safetensors.numpy.save_file(tensors, folder / "model.safetensors")
        document = {"quantization_config": config | {"quant_method": method}}
        (folder / "config.json").write_text(json.dumps(document))
        yield title, folder / "model.safetensors"
    for title in ("Q4_0", "Q4_1", "Q8_0", "Q4_K", "Q5_0", "Q6_K"):
        length, size = gguf.GGML_QUANT_SIZES[kind := gguf.GGMLQuantizationType[title]]
        blocks = RNG.integers(0, 64, (N, K // length * size), np.uint8)
        writer = gguf.GGUFWriter(folder / "model.gguf", "llama")
        for n in range(LAYERS):
            writer.add_tensor(f"{n}.weight", blocks, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        yield title, folder / "model.gguf"


def seconds(file: Path, decode: bool) -> float:
    start = time.process_time()
    mx.load(file, decode=decode, progress=False)
    return time.process_time() - start


if __name__ == "__main__":
    print("| layout | stored, ms a layer | decoded, ms a layer | GB of the file a second |")
    with tempfile.TemporaryDirectory() as scratch:
        for title, file in checkpoints(Path(scratch)):
            stored, decoded = (min(seconds(file, x) for _ in range(RUNS)) for x in (False, True))
            times = " | ".join(f"{x / LAYERS * 1e3:.0f}" for x in (stored, decoded))
            print(f"| {title} | {times} | {file.stat().st_size / decoded / 1e9:.2f} |", flush=True)
