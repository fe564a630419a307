"""Integer weights that their producers wrote load packed, to the producers' own values."""

import checkpoint_files as files
import gguf
import jax
import numpy as np
import pytest
from checkpoint_files import DATA, refusal

import jax_mxmma as mx
from jax_mxmma._checkpoints import placing, tensors
from jax_mxmma._ops.mxarray import format_of

LAYERS = ("q", "k", "v", "o", "gate", "up", "down")
GGUF_TYPES = {
    "Q4_0": "int4_1x32_f16",
    "Q4_1": "uint4_1x32_f16_offset",
    "Q8_0": "int8_1x32_f16",
    "Q4_K": "uint4_1x32_offset",
    "Q5_0": "int8_1x32_f16",
    "Q5_1": "uint8_1x32_f16_offset",
    "Q5_K": "uint8_1x32_offset",
    "IQ4_NL": "int8_1x32_f16",
    "TQ1_0": "int4_1x128_f16",
    "TQ2_0": "int4_1x128_f16",
    "Q6_K": "float32",
}
# What each layer comes as: a row of the table of formats, or an array's type.
SOURCES = {
    "llm-compressor-packed": {
        "q": "int4_1x32_bf16",
        "k": "uint4_1x64_bf16",
        "v": "int8_1x64_bf16",
        "o": "uint4_row_bf16",
        "gate": "uint4_1x32_bf16",
        "up": "int8_1x128_bf16",
        "down": "float32",
    },
    "llm-compressor-w8a8": {
        "q": "int8_row_bf16",
        "k": "int8_row_bf16",
        "v": "uint8_row_bf16",
        "up": "int4_1x64_bf16",
    },
    "compressed-tensors-act-order": {"up": "float32"},
    "auto-round-gptq": {
        "q": "int4_1x32_f16",
        "k": "int8_1x64_f16",
        "v": "uint4_1x64_f16",
        "gate": "uint4_1x32_f16",
        "up": "int4_row_f16",
        "down": "int4_1x32_f16",
    },
    "auto-round-awq": dict.fromkeys(LAYERS, "uint4_1x32_f16"),
    "auto-round-awq-symmetric": dict.fromkeys(LAYERS, "int4_1x32_f16"),
    "gptqmodel-v2": dict.fromkeys(LAYERS, "uint4_1x32_f16"),
    # Two of the layers have a single group.
    "gptqmodel-act-order": dict.fromkeys(LAYERS, "float32")
    | dict.fromkeys(("o", "down"), "int4_1x32_f16"),
    "mlx-affine": {
        "usual": "uint4_1x64_bf16_offset",
        "wide": "uint8_1x128_f16_offset",
        "narrow": "uint4_1x64_bf16_offset",
        "experts": "uint4_1x32_bf16_offset",
    },
    "llama-cpp.gguf": {f"blk.{n}.ffn_up": x for n, x in enumerate(GGUF_TYPES.values())},
}
UP, K = "model.layers.0.mlp.up_proj", "model.layers.0.self_attn.k_proj"


def kind(weight):
    return format_of(weight).name if isinstance(weight, mx.MXArray) else weight.dtype.name


def layer(name):
    name = name.removesuffix(".weight")
    return name.rpartition(".")[2].removesuffix("_proj") if name.endswith("_proj") else name


@pytest.mark.parametrize("source", SOURCES)
def test_weights_equal_the_producers(source):
    loaded, expected = mx.load(DATA / source), files.expected(source)
    assert {layer(name): kind(loaded[name]) for name in expected} == SOURCES[source]
    for name, values in expected.items():
        np.testing.assert_array_equal(files.values_of(loaded[name]), values, name, strict=True)
    assert all(name.endswith(".weight") for name in loaded)


@pytest.mark.parametrize("source", ["llm-compressor-packed", "auto-round-awq"])
def test_a_weight_has_the_type_of_the_plain_arrays_and_multiplies(source, rng):
    (weight,) = mx.load(DATA / source, f"{K}.weight").values()
    assert weight.dtype == "bfloat16"
    x, w = files.varied(rng, 3, weight.shape[1]), np.float64(files.expected(source)[f"{K}.weight"])
    assert np.all(np.abs(x @ weight.T - x @ w.T) <= 1e-5 * (np.abs(x) @ np.abs(w).T))


@pytest.mark.parametrize("source", ["llm-compressor-packed", "auto-round-gptq"])
def test_in_shards_and_as_stored(source, tmp_path):
    folder = files.shard(DATA / source, tmp_path / "model")
    files.assert_same_bits(mx.load(folder), mx.load(DATA / source))
    files.assert_same_bits(mx.load(folder, decode=False), files.read(DATA / source)[0])


@pytest.mark.parametrize("spec", [jax.P("x"), jax.P(None, "x")])
@pytest.mark.parametrize("source", ["llm-compressor-packed", "auto-round-awq"])
def test_split_across_devices(source, spec):
    sharding = jax.NamedSharding(jax.make_mesh((2,), ("x",)), spec)
    loaded = mx.load(DATA / source, "*_proj.*", sharding=lambda *_: sharding)
    files.assert_same_bits(loaded, mx.load(DATA / source, "*_proj.*"))
    leaves = jax.tree.leaves(loaded[f"{K}.weight"])
    assert [x.sharding.is_equivalent_to(sharding, 2) for x in leaves] == [True] * 3


@pytest.mark.parametrize("source", ["llm-compressor-packed", "mlx-affine", "llama-cpp.gguf"])
def test_a_host_reads_only_its_own_rows(source, monkeypatch):
    read, fill = [], tensors.Tensor._fill

    def counted(tensor, array, *place):
        read.append(array.nbytes)
        fill(tensor, array, *place)

    def last_row(tensor, sharding):
        read.clear()
        whole, size = tensor.read(), sum(read)
        read.clear()
        np.testing.assert_array_equal(tensor.sliced(len(whole) - 1, len(whole)).read(), whole[-1:])
        assert sum(read) * len(whole) == size > 0
        return whole

    monkeypatch.setattr(tensors.Tensor, "_fill", counted)
    monkeypatch.setattr(placing, "_place", last_row)
    symmetric = [x for x in files.expected(source) if layer(x) not in ("k", "o", "gate", "down")]
    assert mx.load(DATA / source, symmetric)


@pytest.mark.parametrize("name", GGUF_TYPES)
def test_gguf_blocks_of_random_bytes(name, rng, tmp_path, monkeypatch):
    monkeypatch.setattr(tensors, "PIECE_BYTES", 1000)
    type = gguf.GGMLQuantizationType[name]
    blocks = rng.integers(0, 256, (2, 5, 3, gguf.GGML_QUANT_SIZES[type][1]), np.uint8)
    # The factors are finite, and of either sign.
    at = [-1] if name in ("TQ1_0", "TQ2_0", "Q6_K") else [1, 3]
    blocks[..., at] &= 0xBF
    files.write_gguf(tmp_path / "m.gguf", {"w": (blocks.reshape(2, 5, -1), name)})
    weight = mx.load(tmp_path / "m.gguf")["w"]
    assert kind(weight) == GGUF_TYPES[name]
    expected = gguf.dequantize(blocks.reshape(2, 5, -1), type)
    np.testing.assert_array_equal(files.values_of(weight), expected, strict=True)


@pytest.mark.parametrize(
    ("source", "part", "change", "complaint"),
    [
        ("llm-compressor-packed", "weight_zero_point", None, "missing"),
        ("llm-compressor-packed", "weight_shape", None, "missing"),
        ("llm-compressor-packed", "weight_shape", lambda x: x * [1, 2], "disagrees"),
        ("llm-compressor-packed", "weight_shape", np.float32, "disagrees"),
        ("llm-compressor-packed", "weight_zero_point", lambda x: x[1:], "disagrees"),
        ("llm-compressor-packed", "weight_scale", lambda x: x[:, :1], "disagrees"),
        ("llm-compressor-packed", "weight_scale", np.int8, "wrong type"),
        ("llm-compressor-packed", "weight_g_idx", np.arange(128), "from 0 to 1"),
        ("llm-compressor-packed", "weight_chan_scale", np.ones(32), "may change"),
        ("llm-compressor-w8a8", "weight_zero_point", np.ones(1, np.int8), "unsupported"),
        ("llm-compressor-w8a8", "weight", np.uint8, "wrong type"),
        ("auto-round-gptq", "qzeros", None, "missing"),
        ("auto-round-gptq", "qweight", None, "missing"),
        ("auto-round-gptq", "qweight", np.int64, "int32"),
        ("auto-round-gptq", "scales", lambda x: x.T, "disagrees"),
        ("auto-round-gptq", "qzeros", lambda x: x[:, 1:], "disagrees"),
        ("auto-round-gptq", "g_idx", lambda x: x[:64], "disagrees"),
        ("auto-round-gptq", "g_idx", lambda x: x - 1, "from 0 to 1"),
        ("auto-round-gptq", "lora_A.weight", np.ones((2, 128)), "may change"),
        ("auto-round-awq", "qweight", lambda x: x.T, "disagrees"),
        ("auto-round-awq", "g_idx", np.zeros(64, np.int32), "may change"),
    ],
)
def test_a_damaged_layer(source, part, change, complaint, tmp_path):
    folder = files.copy(source, tmp_path)
    files.edit_tensors(folder, {f"{K}.{part}": change})
    with refusal("model.safetensors", f"'{K}.{part}'", complaint, f"Leave out '{K}.weight'"):
        mx.load(folder)
    assert len(mx.load(folder, f"{UP}.*")) == 1
