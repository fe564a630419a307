"""Each producer's files load to the values that the producer itself dequantises them to."""

import checkpoint_files as files
import gguf
import jax
import ml_dtypes
import numpy as np
import pytest
import safetensors
from checkpoint_files import DATA

import jax_mxmma as mx
from jax_mxmma._checkpoints import loading

FP8 = {"fp8_tensor", "fp8_row", "fp8_128x128"}
SOURCES = {
    "compressed-tensors-experts": {"nvfp4", "fp8_row"},
    "compressed-tensors-fp8": {"nvfp4", *FP8},
    "compressed-tensors-mixed": {"nvfp4", "mxfp4", "mxfp6_e2m3", "mxfp8_e4m3"},
    "compressed-tensors-mxfp4": {"mxfp4"},
    "compressed-tensors-mxfp6": {"mxfp6_e2m3"},
    "compressed-tensors-mxfp8": {"mxfp8_e4m3"},
    "compressed-tensors-nvfp4": {"nvfp4"},
    "gpt-oss-hf": {"mxfp4"},
    "gpt-oss-original": {"mxfp4"},
    "modelopt-experts": {"nvfp4"},
    "modelopt-fp8": FP8,
    "modelopt-mixed": {"nvfp4", "mxfp4", "mxfp8_e4m3"},
    "modelopt-nvfp4": {"nvfp4"},
    "quark-mixed": {"mxfp4", "mxfp6_e2m3", "mxfp6_e3m2"},
    "quark-mxfp4": {"mxfp4"},
    "quark-others": {
        *("fp8_tensor", "fp8_row", "nvfp4"),
        *("mxfp4", "mxfp6_e2m3", "mxfp6_e3m2"),
    },
    "transformers-fp8": {"fp8_128x128"},
    "torchao-fp8.safetensors": {"fp8_tensor", "fp8_row", "fp8_1x128"},
    "torchao.safetensors": {
        *("mxfp4", "nvfp4"),
        *("mxfp6_e2m3", "mxfp6_e3m2", "mxfp8_e4m3", "mxfp8_e5m2"),
    },
    "mxfp4.gguf": {"mxfp4"},
}
SAFETENSORS = [source for source in SOURCES if not source.endswith(".gguf")]


def assert_weights(loaded, source):
    # A float scale rounds once in float32, and some producers then round to bfloat16.
    rounding = 2**-7 if source.startswith(("compressed-tensors", "quark")) else 2**-22
    expected = files.expected(source)
    assert expected
    for name, values in expected.items():
        weight = loaded[name]
        tolerance = 0 if weight.format.startswith("mx") else rounding
        np.testing.assert_allclose(mx.dequantize(weight), values, rtol=tolerance, strict=True)


@pytest.mark.parametrize("source", SOURCES)
def test_weights_equal_the_producers(source):
    loaded = mx.load(DATA / source)
    weights = {name: w for name, w in loaded.items() if isinstance(w, mx.MXArray)}
    assert weights.keys() == files.expected(source).keys()
    assert {weight.format for weight in weights.values()} == SOURCES[source]
    assert_weights(loaded, source)


@pytest.mark.parametrize("source", SAFETENSORS)
def test_every_other_tensor_is_returned_as_stored(source):
    parts = ("_packed", "_scale", "_scale_2", "_inv", "blocks", "scales", "_qdata")
    others = {
        name: array
        for name, array in files.read(DATA / source)[0].items()
        if name not in files.expected(source)
        and (not name.endswith(parts) or "_act_" in name or "input_" in name)
    }
    loaded = {n: w for n, w in mx.load(DATA / source).items() if isinstance(w, jax.Array)}
    assert others and loaded.keys() == others.keys()
    for name, array in others.items():
        np.testing.assert_array_equal(loaded[name], array, strict=True)


@pytest.mark.parametrize(
    "source", [*SAFETENSORS, "mlx", "modelopt-swizzled", "version-1.safetensors"]
)
def test_without_decoding_every_tensor_is_as_stored(source):
    files.assert_same_bits(mx.load(DATA / source, decode=False), files.read(DATA / source)[0])


@pytest.mark.parametrize("source", SAFETENSORS)
def test_shards_that_part_weights_from_their_scales(source, tmp_path):
    folder = files.shard(DATA / source, tmp_path / "model")
    assert_weights(mx.load(folder), source)
    (folder / "model.safetensors.index.json").unlink()
    (folder / "._model-00001-of-00003.safetensors").write_bytes(b"\0\5\x16\7")
    assert_weights(mx.load(str(folder)), source)


def test_scales_that_modelopt_padded_and_swizzled():
    source = "modelopt-swizzled"
    assert_weights(mx.load(DATA / source, swizzled=True), source)
    with files.refusal("'whole.weight'", "swizzled=True", "swizzled=False"):
        mx.load(DATA / source)
    weight = mx.load(DATA / source, "padded.weight")["padded.weight"]
    # Its rows were padded to a whole tile, which only swizzling does.
    np.testing.assert_allclose(mx.dequantize(weight), files.expected(source)["padded.weight"], 1e-6)


def test_mlx():
    loaded, expected = mx.load(DATA / "mlx"), files.expected("mlx")
    assert {name for name in loaded if not name.endswith(".bias")} == expected.keys()
    formats = {"mxfp4": "mxfp4", "mxfp8": "mxfp8_e4m3", "nvfp4": "nvfp4", "experts": "nvfp4"}
    formats |= {f"affine{n}": "uint4_1x32" if n <= 4 else "uint8_1x32" for n in range(2, 9)}
    for name, values in expected.items():
        weight = loaded[name]
        assert weight.format == formats[name.removesuffix(".weight")]
        # MLX rounds the product with a float32 scale before it adds the offset.
        rounding = 2**-23 * np.abs(values).max() * name.startswith("affine")
        np.testing.assert_allclose(mx.dequantize(weight), values, 2**-21, rounding, strict=True)


def test_a_file_takes_its_format_from_the_config_beside_it():
    assert_weights(mx.load(DATA / "quark-mixed" / "model.safetensors"), "quark-mixed")


def test_shards_linked_to_blobs_as_in_the_hugging_face_cache(tmp_path):
    blobs = files.shard(DATA / "quark-mxfp4", tmp_path / "blobs")
    (snapshot := tmp_path / "snapshot").mkdir()
    for blob in blobs.iterdir():
        (snapshot / blob.name).symlink_to(f"../blobs/{blob.name}")
    assert_weights(mx.load(snapshot), "quark-mxfp4")


@pytest.mark.parametrize("source", ["modelopt-nvfp4", "modelopt-mixed"])
def test_modelopt_with_the_format_in_its_own_file_alone(source, tmp_path):
    folder = files.copy(source, tmp_path)
    (folder / "config.json").write_text("{}")
    assert_weights(mx.load(folder), source)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_multimodal_config_saved_on_windows(encoding, tmp_path):
    config = files.copy("quark-mxfp4", tmp_path) / "config.json"
    config.write_text(f'{{"text_config": {config.read_text()}}}', encoding, newline="\r\n")
    assert_weights(mx.load(config.parent), "quark-mxfp4")


@pytest.mark.parametrize("shape", [(16,), (16, 1)])
def test_a_global_scale_for_each_row(shape, tmp_path):
    folder = files.copy("compressed-tensors-nvfp4", tmp_path)
    before = mx.dequantize(mx.load(folder)["gate.weight"])
    divisors = np.float32(2.0 ** np.arange(16))
    files.edit_tensors(
        folder, {"gate.weight_global_scale": lambda g: (g * divisors).reshape(shape)}
    )
    after = mx.dequantize(mx.load(folder)["gate.weight"])
    np.testing.assert_array_equal(after, np.asarray(before) / divisors[:, None])


def test_the_scale_of_the_activations_stays_a_tensor(tmp_path):
    folder, name = files.copy("modelopt-nvfp4", tmp_path), "model.layers.0.mlp.up_proj.input_scale"
    files.edit_tensors(folder, {name: np.float32(0.25)})
    files.edit_text(folder / "config.json", "W4A16_NVFP4", "NVFP4")
    loaded = mx.load(folder)
    assert loaded[name] == 0.25
    assert_weights(loaded, "modelopt-nvfp4")


def test_a_short_last_block(tmp_path):
    folder = files.copy("compressed-tensors-mxfp8", tmp_path)
    files.edit_tensors(folder, {"gate.weight": lambda data: data[:, :70]})
    expected = files.expected("compressed-tensors-mxfp8")["gate.weight"][:, :70]
    np.testing.assert_array_equal(mx.dequantize(mx.load(folder)["gate.weight"]), expected)


def test_elements_typed_as_pytorch_pairs(tmp_path):
    folder = files.copy("compressed-tensors-mxfp4", tmp_path)
    tensors, _ = files.read(folder)
    specs = {
        name: safetensors.TensorSpec(
            dtype="float4_e2m1fn_x2" if name.endswith("_packed") else array.dtype.name,
            shape=array.shape,
            data_ptr=array.ctypes.data,
            data_len=array.nbytes,
        )
        for name, array in tensors.items()
    }
    safetensors.serialize_file(specs, folder / "model.safetensors")
    assert_weights(mx.load(folder), "compressed-tensors-mxfp4")
    files.assert_same_bits(mx.load(folder, decode=False), tensors)


def test_weights_that_were_calibrated_but_never_packed_stay_plain(tmp_path):
    folder = files.copy("compressed-tensors-mxfp8", tmp_path)
    files.edit_tensors(folder, {"gate.weight": ml_dtypes.bfloat16, "gate.weight_scale": np.float32})
    loaded = mx.load(folder)
    assert loaded["gate.weight"].dtype == ml_dtypes.bfloat16 and "gate.weight_scale" in loaded


def test_one_expert_of_gpt_oss_multiplies():
    name = "model.layers.0.mlp.experts.gate_up_proj"
    x = files.varied(np.random.default_rng(0), 4, 96)
    weight = np.float64(files.expected("gpt-oss-hf")[name][2])
    result = x @ mx.load(DATA / "gpt-oss-hf")[name][2].T
    assert np.all(np.abs(result - x @ weight.T) <= 1e-5 * (np.abs(x) @ np.abs(weight).T))


@pytest.mark.parametrize("tensors_per_shard", [0, 2])
def test_gguf_as_llama_cpp_writes_gpt_oss(tensors_per_shard, tmp_path):
    rng = np.random.default_rng(0)
    tensors = {
        "experts": (files.varied(rng, 3, 60, 2880), "MXFP4"),
        "attention": (files.varied(rng, 5, 64), "Q8_0"),
        "embedding": (files.varied(rng, 3, 7), "BF16"),
        "router": (files.varied(rng, 3, 7), "F16"),
        "norm": (files.varied(rng, 7), "F32"),
    }
    files.write_gguf(tmp_path / "m.gguf", tensors, split_max_tensors=tensors_per_shard)
    expected = {
        tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type)
        for file in tmp_path.iterdir()
        for tensor in gguf.GGUFReader(file).tensors
    }
    loaded = mx.load(max(tmp_path.iterdir()))
    assert loaded.keys() == expected.keys()
    files.assert_weight(loaded.pop("experts"), "mxfp4", expected["experts"])
    files.assert_weight(loaded.pop("attention"), "int8_1x32", expected["attention"])
    assert [w.dtype.name for w in loaded.values()] == ["bfloat16", "float32", "float16"]
    for name, array in loaded.items():
        np.testing.assert_array_equal(np.float32(array), expected[name])


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        ("gate.weight", ["gate.weight"]),
        ("gate.*", ["gate.bias", "gate.weight"]),
        (("up.weight", "*.weight"), ["gate.weight", "up.weight"]),
        ([], []),
    ],
)
def test_picking_tensors(names, chosen):
    assert list(mx.load(DATA / "compressed-tensors-nvfp4", names)) == chosen


def test_loading_while_tracing():
    assert_weights(jax.jit(lambda: mx.load(DATA / "modelopt-nvfp4"))(), "modelopt-nvfp4")


def test_progress_shows_only_on_a_long_load(monkeypatch, capsys):
    mx.load(DATA / "mxfp4.gguf", [])
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(loading, "QUIET_SECONDS", 0)
    mx.load(DATA / "mxfp4.gguf", progress=False)
    assert capsys.readouterr() == ("", "")
    mx.load(DATA / "mxfp4.gguf")
    assert "Loading mxfp4.gguf: 100%" in capsys.readouterr().err
