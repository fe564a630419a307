"""The kept checkpoints, and ways to rewrite a copy of one. jax_mxmma writes none of them."""

import contextlib
import json
import os
import shutil
from pathlib import Path

import gguf
import jax
import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy

import jax_mxmma as mx

DATA = Path(__file__).parents[1] / "data" / "checkpoints"
E4M3, E8M0 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu
DTYPES = {
    "U32": np.uint32,
    "I8": np.int8,
    "I32": np.int32,
    "F16": np.float16,
    "I64": np.int64,
    "U8": np.uint8,
    "F32": np.float32,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}


@contextlib.contextmanager
def refusal(*phrases, kind=ValueError):
    with pytest.raises(kind) as caught:
        yield
    for phrase in phrases:
        assert str(phrase) in str(caught.value)


def expected(source):
    """The producer's own dequantised weights."""
    with np.load(DATA / "expected.npz") as kept:
        prefix = f"{source}/"
        return {key.removeprefix(prefix): kept[key] for key in kept if key.startswith(prefix)}


def copy(source, folder):
    copier = shutil.copytree if (DATA / source).is_dir() else shutil.copy
    return Path(copier(DATA / source, folder / source))


def tensor_file(path):
    return path / "model.safetensors" if path.is_dir() else path


def read(path):
    file = tensor_file(path)
    with safetensors.safe_open(file, "numpy") as opened:
        metadata = opened.metadata()
    tensors = {
        name: np.frombuffer(t["data"], DTYPES[t["dtype"]]).reshape(t["shape"])
        for name, t in safetensors.deserialize(file.read_bytes())
    }
    return tensors, metadata


def write_folder(folder, tensors, documents, metadata=None):
    arrays = {name: np.array(array, order="C") for name, array in tensors.items()}
    safetensors.numpy.save_file(arrays, folder / "model.safetensors", metadata)
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document))
    return folder


def write_model(folder, tensors, quantization=None, *, metadata=None, others=None, **model):
    config = {"config.json": {"quantization_config": quantization, **model}}
    return write_folder(folder, tensors, config | (others or {}), metadata)


def overwrite(file, contents):
    """Writes in place. `load` would wait for a tick of the clock if the file seemed new."""
    file.write_bytes(contents)
    os.utime(file, (0, 0))


def edit_tensors(path, changes):
    """Each change is a new array, a function of the old one, or None to remove it."""
    tensors, metadata = read(path)
    for name, change in changes.items():
        if change is None:
            del tensors[name]
        else:
            tensors[name] = np.array(
                change(tensors[name]) if callable(change) else change, order="C"
            )
    safetensors.numpy.save_file(tensors, tensor_file(path), metadata)


def edit_metadata(path, old, new):
    tensors, metadata = read(path)
    assert any(old in value for value in metadata.values())
    metadata = {key: value.replace(old, new) for key, value in metadata.items()}
    safetensors.numpy.save_file(tensors, tensor_file(path), metadata)


def edit_text(file, old, new):
    text = file.read_text()
    assert old in text
    file.write_text(text.replace(old, new))


def shard(path, folder):
    """Deals the tensors out to three shards, which parts every weight from its scales."""
    tensors, metadata = read(path)
    weight_map = {
        name: f"model-{n % 3 + 1:05}-of-00003.safetensors" for n, name in enumerate(sorted(tensors))
    }
    folder.mkdir()
    for file in set(weight_map.values()):
        dealt = {name: array for name, array in tensors.items() if weight_map[name] == file}
        safetensors.numpy.save_file(dealt, folder / file, metadata)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    if (path / "config.json").exists():
        shutil.copy(path / "config.json", folder)
    return folder


def write_gguf(file, tensors, **options):
    """`tensors` maps each name to float32 values or ready bytes, and their ggml type."""
    writer = gguf.GGUFWriter(file, "llama", **options)
    writer.add_token_list(["a", "", "größer"])
    writer.add_token_scores([0.5, 1.5, 2.5])
    for name, (values, kind) in tensors.items():
        kind = gguf.GGMLQuantizationType[kind]
        raw = values if values.dtype == np.uint8 else gguf.quantize(values, kind)
        writer.add_tensor(name, raw, raw_dtype=kind)
    finish_gguf(writer)


def finish_gguf(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def fp8(rng, shape, block, dtype=np.float32, elements=E4M3):
    """Elements, a scale for each block, and their values."""
    data = rng.standard_normal(shape).astype(elements)
    grid = (*shape[:-2], *(-(-n // size) for n, size in zip(shape[-2:], block, strict=True)))
    scale = np.exp2(rng.uniform(-4, 4, grid)).astype(dtype)
    spread = np.float32(scale).repeat(block[0], -2).repeat(block[1], -1)
    return data, scale, np.float32(data) * spread[..., : shape[-2], : shape[-1]]


def assert_weight(weight, format, values):
    """A `format` of None stands for a weight that is expanded."""
    assert (weight.format if isinstance(weight, mx.MXArray) else None) == format
    np.testing.assert_array_equal(values_of(weight), np.float32(values), strict=True)


def values_of(weight):
    return mx.dequantize(weight) if isinstance(weight, mx.MXArray) else weight


def varied(rng, *shape):
    """Random values with a different magnitude in every run of 16."""
    exponents = rng.integers(-6, 6, (*shape[:-1], -(-shape[-1] // 16))).repeat(16, axis=-1)
    return np.float32(rng.standard_normal(shape) * 2.0 ** exponents[..., : shape[-1]])


def assert_same_bits(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        assert np.asarray(a).tobytes() == np.asarray(b).tobytes()
