"""Headers and configs that are nested too deeply, or that do not describe their file."""

import json
import struct

import checkpoint_files as files
import numpy as np
import pytest
from checkpoint_files import E4M3, refusal

import jax_mxmma as mx

DEEP = '{"a":' + "[" * 100_000 + "]" * 100_000 + "}"
TOO_DEEP = "at most 64 levels"
FP8 = {"a.weight": np.ones((2, 2), E4M3), "a.weight_scale_inv": np.float32(1)}


def write(file, header, body=b""):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    file.write_bytes(len(text).to_bytes(8, "little") + text + body)
    return file


def field(dtype, shape, start, stop):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}


def test_a_deep_header(tmp_path):
    with refusal("deep", TOO_DEEP):
        mx.load(write(tmp_path / "deep", DEEP))


@pytest.mark.parametrize("name", ["config.json", "hf_quant_config.json", "params.json"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_deep_config(name, encoding, tmp_path):
    (files.write_folder(tmp_path, FP8, {}) / name).write_text(DEEP, encoding)
    with refusal(name, TOO_DEEP):
        mx.load(tmp_path)
    assert mx.load(tmp_path, decode=False).keys() == FP8.keys()


def test_a_deep_index(tmp_path):
    (index := tmp_path / "model.safetensors.index.json").write_text(DEEP)
    with refusal(index, TOO_DEEP):
        mx.load(tmp_path)


@pytest.mark.parametrize("key", ["jax_mxmma", "quantization_config", "tensor_names", "a.weight"])
def test_deep_metadata(key, tmp_path):
    files.write_folder(
        tmp_path, FP8, {}, {"tensor_names": '["a.weight"]', "a.weight": "{}", key: DEEP}
    )
    with refusal("model.safetensors", TOO_DEEP):
        mx.load(tmp_path)


def test_the_limit_counts_no_bracket_in_a_string(tmp_path):
    def config(depth):
        value = ["[" * 99, "\\", '"[' * 99, "", "]" * 99]
        for _ in range(depth - 2):
            value = ['\\"]', value]
        return {"config.json": {"a": value}}

    assert mx.load(files.write_folder(tmp_path, FP8, config(64)))
    with refusal(TOO_DEEP):
        mx.load(files.write_folder(tmp_path, FP8, config(65)))


@pytest.mark.parametrize(
    ("value", "complaint"),
    [
        (struct.pack("<IQ", 9, 1) * 63 + struct.pack("<IQ", 0, 0), None),
        (struct.pack("<IQ", 9, 1) * 64 + struct.pack("<IQ", 0, 0), TOO_DEEP),
        (struct.pack("<IQ", 9, 1) * 100_000, TOO_DEEP),
        *((struct.pack("<IQ", kind, 2**60), "truncated") for kind in (0, 8, 9)),
    ],
    ids=lambda x: len(x) if isinstance(x, bytes) else x,
)
def test_gguf_lists_that_are_deep_or_endless(value, complaint, tmp_path):
    (file := tmp_path / "m.gguf").write_bytes(
        b"GGUF" + struct.pack("<IQQQcI", 3, 0, 1, 1, b"a", 9) + value
    )
    if complaint:
        with refusal(file, complaint):
            mx.load(file)
    else:
        assert mx.load(file) == {}


@pytest.mark.parametrize(
    ("header", "complaint"),
    [
        ({"a": field("U8", [4], 0, 4), "b": field("U8", [6], 2, 8)}, "expected byte"),
        ({"a": field("U8", [4], 4, 8)}, "expected byte"),
        ({"a": field("U8", [4], 0, 4)}, "the file has"),
        ({"a": field("F32", [3], 0, 8)}, "has 8 bytes"),
        ({"a": field("U8", [-2, -4], 0, 8)}, "malformed"),
        ({"a": field("U8", [8.0], 0, 8)}, "malformed"),
        ({"a": field("U8", [8], 0, 8), "__metadata__": {"a": 1}}, "malformed"),
        ("[]", "malformed"),
    ],
)
def test_a_header_that_does_not_describe_its_file(header, complaint, tmp_path):
    with refusal(file := write(tmp_path / "file", header, bytes(8)), complaint):
        mx.load(file)


@pytest.mark.parametrize(
    ("dtype", "shape", "stored"),
    [("F4", [2, 6], (2, 3)), ("F6_E2M3", [2, 4], (2, 3)), ("F4", [4, 3], (6,)), ("F3", [16], (6,))],
)
def test_a_type_that_numpy_lacks_comes_only_as_stored(dtype, shape, stored, tmp_path):
    header = {"odd": field(dtype, shape, 0, 6), "plain": field("U8", [2], 6, 8)}
    file = write(tmp_path / "file", header, bytes(range(8)))
    with refusal("'odd'", dtype, "decode=False"):
        mx.load(file)
    assert mx.load(file, "plain")["plain"].tolist() == [6, 7]
    np.testing.assert_array_equal(mx.load(file, decode=False)["odd"], np.arange(6).reshape(stored))
