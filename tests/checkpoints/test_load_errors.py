"""A checkpoint that is damaged or unsupported is refused, naming the file and the tensor."""

import json
import pickle
import re
import subprocess
import sys

import checkpoint_files as files
import gguf
import numpy as np
import pytest
import safetensors.numpy
from checkpoint_files import DATA, refusal

import jax_mxmma as mx

DOWN = "model.layers.0.mlp.down_proj.weight"
EXPERTS = "model.layers.0.mlp.experts.down_proj"


@pytest.mark.parametrize(
    ("source", "last"), [("mxfp4.gguf", "norm.weight"), ("compressed-tensors-mxfp4", "up.weight")]
)
def test_truncated_anywhere(source, last, tmp_path):
    path = files.copy(source, tmp_path)
    file = files.tensor_file(path)
    whole = file.read_bytes()
    for length in (*range(0, len(whole), 13), len(whole) - 1):
        files.overwrite(file, whole[:length])
        with refusal(file, "truncated"):
            mx.load(path)
    with refusal(last):
        mx.load(path)


@pytest.mark.parametrize("source", ["mxfp4.gguf", "torchao.safetensors", "version-1.safetensors"])
def test_a_damaged_header_loads_or_is_refused(source, tmp_path):
    file = files.copy(source, tmp_path)
    whole = file.read_bytes()
    header = 192 if source.endswith("gguf") else 8 + int.from_bytes(whole[:8], "little")
    rng, refusals = np.random.default_rng(0), 0
    for _ in range(90):
        damaged = bytearray(whole)
        damaged[rng.integers(header)] ^= 1 << rng.integers(8)
        files.overwrite(file, damaged)
        try:
            mx.load(file)
        except ValueError as error:
            assert str(file) in str(error)
            refusals += 1
    assert refusals > 30


@pytest.mark.parametrize(
    ("source", "part"),
    [
        ("compressed-tensors-mxfp4", "gate.weight_scale"),
        ("compressed-tensors-mxfp4", "gate.weight_packed"),
        ("compressed-tensors-mxfp8", "gate.weight_scale"),
        ("compressed-tensors-nvfp4", "up.weight_global_scale"),
        ("modelopt-nvfp4", f"{DOWN}_scale_2"),
        ("modelopt-nvfp4", DOWN),
        ("modelopt-experts", f"{EXPERTS}_weight_scale_2"),
        ("quark-mixed", f"{DOWN}_scale"),
        ("gpt-oss-hf", f"{EXPERTS}_scales"),
        ("gpt-oss-original", "block.0.mlp.mlp1_weight.blocks"),
        ("torchao.safetensors", "mxfp4._weight_scale"),
        ("torchao.safetensors", "nvfp4._weight_per_tensor_scale"),
        ("version-1.safetensors", "nvfp4.global_scale"),
    ],
)
def test_a_missing_part(source, part, tmp_path):
    path = files.copy(source, tmp_path)
    files.edit_tensors(path, {part: None})
    with refusal(files.tensor_file(path), repr(part), "missing"):
        mx.load(path)


@pytest.mark.parametrize(
    ("source", "part", "change", "complaint"),
    [
        ("compressed-tensors-mxfp4", "gate.weight_scale", lambda s: s[:, :2], "disagrees"),
        ("compressed-tensors-mxfp4", "gate.weight_scale", lambda s: s.T, "disagrees"),
        ("compressed-tensors-mxfp4", "gate.weight_scale", lambda s: s[:1], "disagrees"),
        ("compressed-tensors-mxfp4", "gate.weight_scale", np.float32, "wrong type"),
        ("compressed-tensors-mxfp6", "up.weight_packed", lambda d: d[:, :-1], "disagrees"),
        ("compressed-tensors-nvfp4", "up.weight_global_scale", np.ones(2, "f4"), "global scale"),
        ("compressed-tensors-nvfp4", "up.weight_global_scale", np.zeros(1, "f4"), "positive"),
        ("compressed-tensors-mxfp4", "up.weight_global_scale", np.ones(1, "f4"), "unsupported"),
        ("compressed-tensors-mxfp4", "up.weight_zero_point", np.ones(1, "u1"), "unsupported"),
        ("modelopt-nvfp4", f"{DOWN}_scale_2", np.uint8(1), "wrong type"),
        ("modelopt-experts", EXPERTS, lambda d: d.mT, "disagrees"),
        ("modelopt-experts", EXPERTS, lambda d: d[0], "no stack of experts"),
        ("quark-mxfp4", DOWN, lambda d: d[:-1], "disagrees"),
        ("gpt-oss-hf", f"{EXPERTS}_scales", lambda s: s[:2], "disagrees"),
        ("gpt-oss-hf", f"{EXPERTS}_blocks", lambda b: b[..., :8], "disagrees"),
        ("torchao.safetensors", "mxfp4.swizzled._weight_scale", lambda s: s[:32], "swizzled"),
        ("torchao.safetensors", "mxfp6_e2m3._weight_qdata", lambda d: d[:, :72], "whole blocks"),
        ("version-1.safetensors", "mxfp4.scale", lambda s: s[:1], "disagrees"),
    ],
)
def test_parts_that_disagree(source, part, change, complaint, tmp_path):
    path = files.copy(source, tmp_path)
    files.edit_tensors(path, {part: change})
    with refusal(files.tensor_file(path), repr(part), complaint):
        mx.load(path)


@pytest.mark.parametrize(
    ("source", "old", "new", "named"),
    [
        ("compressed-tensors-mxfp4", '"compressed-tensors"', '"awq"', "awq"),
        ("compressed-tensors-mxfp4", "mxfp4-pack-quantized", "pack-quantized", "'pack-quantized'"),
        ("compressed-tensors-mxfp8", "mxfp8-quantized", "int-quantized", "int-quantized"),
        ("compressed-tensors-mxfp4", '\n    "format": "mxfp4', '"format": "mxfp6', "overall"),
        (
            "compressed-tensors-mxfp4",
            '"transform_config": {}',
            '"transform_config": {"config_groups": {"u": {"apply": [{"location": "input"}]}}}',
            "rotated",
        ),
        ("modelopt-nvfp4", '"W4A16_NVFP4"', '"NVFP4_AWQ"', "NVFP4_AWQ"),
        ("quark-mxfp4", '"fp4"', '"mx"', "'mx'"),
        ("quark-mxfp4", '"e8m0"', '"e4m3"', "e4m3"),
        (
            "quark-mxfp4",
            '"algo_config": null',
            '"algo_config": [{"online_config": {"online_rotation_layers": ["mlp.down_proj"]}}]',
            "rotated",
        ),
    ],
)
def test_an_unsupported_scheme_in_the_config(source, old, new, named, tmp_path):
    folder = files.copy(source, tmp_path)
    files.edit_text(folder / "config.json", old, new)
    with refusal(folder / "model.safetensors", min(files.expected(source)), "unsupported", named):
        mx.load(folder)


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("quark-mxfp4", DOWN.replace("weight", "input_rotation")),
        ("quark-mxfp4", "shared_input_rotation_32"),
        ("modelopt-mixed", DOWN.replace("weight", "pre_quant_scale")),
        ("modelopt-nvfp4", DOWN.replace("weight", "input_quantizer._pre_quant_scale")),
        ("modelopt-nvfp4", DOWN.replace("weight", "svdquant_lora_a")),
    ],
)
def test_a_weight_whose_input_is_transformed_first(source, name, tmp_path):
    folder = files.copy(source, tmp_path)
    files.edit_tensors(folder, {name: np.ones(64)})
    with refusal(folder / "model.safetensors", name, "unsupported"):
        mx.load(folder, DOWN)


def test_modelopt_experts_in_mxfp4(tmp_path):
    folder = files.copy("modelopt-experts", tmp_path)
    files.edit_text(folder / "config.json", "W4A16_NVFP4", "W4A16_MXFP4")
    files.edit_tensors(folder, {f"{EXPERTS}_weight_scale_2": None})
    with refusal(folder / "model.safetensors", EXPERTS, "unsupported", "experts' outputs"):
        mx.load(folder, EXPERTS)


def test_an_unsupported_tensor_can_be_left_out(tmp_path):
    tensors = {"a.qweight": np.ones((4, 4), np.int32), "norm.weight": np.ones(4, np.float32)}
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"quantization_config": {"quant_method": "quip"}}')
    with refusal("model.safetensors", "a.qweight", "unsupported", "quip"):
        mx.load(tmp_path)
    assert list(mx.load(tmp_path, "norm.*")) == ["norm.weight"]


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [("NVFP4Tensor", "Int4Tensor", "Int4Tensor"), ('"block_size": 16', '"block_size": 8', "8")],
)
def test_an_unsupported_torchao_scheme(old, new, named, tmp_path):
    file = files.copy("torchao.safetensors", tmp_path)
    files.edit_metadata(file, old, new)
    with refusal(file, "nvfp4.", "unsupported", named):
        mx.load(file)


def test_a_torchao_weight_whose_input_is_scaled_first(tmp_path):
    file = files.copy("torchao.safetensors", tmp_path)
    files.edit_metadata(file, "act_per_tensor_scale", "act_pre_scale")
    with refusal(file, "nvfp4.", "unsupported", "act_pre_scale"):
        mx.load(file, "nvfp4.weight")


def test_unsupported_gguf(tmp_path):
    values = np.ones((2, 64), np.float32)
    files.write_gguf(file := tmp_path / "a.gguf", {"w": (np.ones((2, 292), np.uint8), "Q8_K")})
    with refusal(file, "'w'", "unsupported", "Q8_K"):
        mx.load(file)
    files.write_gguf(file, {"w": (values, "F32")}, endianess=gguf.GGUFEndian.BIG)
    with refusal(file, "big-endian"):
        mx.load(file)


def test_the_format_is_never_guessed(tmp_path):
    folder = files.copy("compressed-tensors-mxfp4", tmp_path)
    (folder / "config.json").unlink()
    with refusal("model.safetensors", "gate.weight_packed", "config.json"):
        mx.load(folder)
    file = tmp_path / "stripped.safetensors"
    safetensors.numpy.save_file(files.read(DATA / "torchao.safetensors")[0], file)
    with refusal(file, "mxfp4._weight_qdata", "metadata"):
        mx.load(file)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        '{"quantization_config": 4}',
        '{"quantization_config": {"quant_method": "quark"}}',
        '{"quantization_config": {"quant_method": ["quark"]}}',
    ],
)
def test_a_malformed_config(text, tmp_path):
    folder = files.copy("quark-mxfp4", tmp_path)
    (folder / "config.json").write_text(text)
    with refusal(folder / "config.json", "malformed"):
        mx.load(folder)


@pytest.fixture
def index(tmp_path):
    folder = files.shard(DATA / "compressed-tensors-mxfp4", tmp_path / "model")
    return folder / "model.safetensors.index.json"


def test_a_missing_shard(index):
    (shard := index.with_name("model-00002-of-00003.safetensors")).unlink()
    with refusal(shard, "gate.weight_packed", kind=FileNotFoundError):
        mx.load(index.parent)
    index.unlink()
    with refusal(shard, kind=FileNotFoundError):
        mx.load(index.parent)


def test_a_missing_gguf_shard(tmp_path):
    tensors = dict.fromkeys("ab", (np.ones((2, 32), np.float32), "MXFP4"))
    files.write_gguf(tmp_path / "m.gguf", tensors, split_max_tensors=1)
    first, second = sorted(tmp_path.iterdir())
    second.unlink()
    with refusal(second, kind=FileNotFoundError):
        mx.load(first)
    with refusal("renamed.gguf", "one of 2 shards"):
        mx.load(first.rename(tmp_path / "renamed.gguf"))


def test_a_tensor_missing_from_its_shard(index):
    shard = index.with_name("model-00001-of-00003.safetensors")
    files.edit_tensors(shard, {"gate.bias": None})
    with refusal(shard, "gate.bias", "missing"):
        mx.load(index.parent)


@pytest.mark.parametrize("name", ["../{file}", "{parent}/{file}", "a/../../{file}", "..\\{file}"])
def test_a_shard_outside_the_folder(name, index, tmp_path):
    file = "model-00001-of-00003.safetensors"
    index.with_name(file).rename(tmp_path / file)
    files.edit_text(index, f'"{file}"', json.dumps(name.format(parent=tmp_path, file=file)))
    with refusal(index, "gate.bias", "outside the folder"):
        mx.load(index.parent)


def test_one_name_in_two_files(tmp_path):
    for name in "ab":
        safetensors.numpy.save_file({"w": np.ones(1)}, tmp_path / f"{name}.safetensors")
    with refusal("a.safetensors", "b.safetensors", "'w'"):
        mx.load(tmp_path)


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (pickle.dumps({"w": [1.0, 2.0]}), "pickle"),
        (b"PK\x03\x04" + bytes(60), "pickle"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"<html>Not found</html>", "neither"),
    ],
)
def test_a_file_of_another_kind(contents, cause, tmp_path):
    (file := tmp_path / "pytorch_model.bin").write_bytes(contents)
    with refusal(file, cause):
        mx.load(file)
    with refusal(tmp_path, "Pickles", kind=FileNotFoundError):
        mx.load(tmp_path)


def test_a_name_that_matches_nothing():
    with refusal("mxfp4.gguf", "'gate.wieght'", "nearest are ['gate.weight'"):
        mx.load(DATA / "mxfp4.gguf", ["norm.weight", "gate.wieght"])


def test_bad_arguments():
    with refusal("org/model", "snapshot_download", kind=FileNotFoundError):
        mx.load("org/model")
    with refusal("path is a bytes", kind=TypeError):
        mx.load(b"model")
    with refusal("names is False", kind=TypeError):
        mx.load(DATA / "mxfp4.gguf", False)


def test_without_the_extra():
    script = """
import sys
sys.modules.update(safetensors=None, gguf=None)
import jax_mxmma
jax_mxmma.load(sys.argv[1])
jax_mxmma.load(sys.argv[2])
"""
    command = [sys.executable, "-c", script, DATA / "torchao.safetensors", DATA / "mxfp4.gguf"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert re.search("line 6.*load needs gguf: .*`checkpoints` extra", result.stderr, re.S)


def test_a_missing_shard_beside_another_file(tmp_path):
    for name in ("adapter", "model-00001-of-00002"):
        safetensors.numpy.save_file({name: np.ones(2)}, tmp_path / f"{name}.safetensors")
    with pytest.raises(FileNotFoundError, match=r"00002-of-00002\.safetensors: this shard is"):
        mx.load(tmp_path)
