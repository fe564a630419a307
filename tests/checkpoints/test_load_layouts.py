"""Layouts whose producers publish no writer that runs here, built from their descriptions."""

import functools
import json

import checkpoint_files as files
import ml_dtypes
import numpy as np
import pytest
from checkpoint_files import E4M3, E8M0, assert_weight, fp8, refusal

import jax_mxmma as mx

BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
MIXED = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
MISTRAL = {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"}
EXPERT = "model.layers.0.mlp.experts.0.gate_proj"

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def write(tmp_path):
    return functools.partial(files.write_model, tmp_path)


def nvfp4(layer, rows=4, blocks=2):
    """ModelOpt's tensors for a weight that is 1.5 throughout."""
    return {
        f"{layer}.weight": np.full((rows, blocks * 8), 0x22, np.uint8),
        f"{layer}.weight_scale": np.full((rows, blocks), 3, E4M3),
        f"{layer}.weight_scale_2": np.float32(0.5),
    }


@pytest.mark.parametrize(
    ("name", "dtype", "block", "format"),
    [
        ("weight_scale_inv", np.float32, (128, 128), "fp8_128x128"),
        ("weight_scale_inv", ml_dtypes.bfloat16, (128, 128), "fp8_128x128"),
        ("weight_scale", np.float16, (1, 128), "fp8_1x128"),
        ("scale", E8M0, (128, 128), "fp8_128x128"),
        ("qscale_weight", E8M0, (128, 128), "fp8_128x128"),
        ("weight_scale_inv", np.float32, (64, 256), "fp8_1x128"),
        ("scale", E8M0, (32, 32), "mxfp8_e4m3"),
    ],
)
def test_fp8_in_blocks(name, dtype, block, format, rng, write):
    data, scale, values = fp8(rng, (130, 300), block, dtype)
    folder = write({"a.weight": data, f"a.{name}": scale}, BLOCKS | {"weight_block_size": block})
    (weight,) = mx.load(folder).values()
    assert_weight(weight, format, values)


@pytest.mark.parametrize("method", ["fp8", "fbgemm_fp8"])
@pytest.mark.parametrize(
    ("shape", "format"),
    [((), "fp8_tensor"), ((1,), "fp8_tensor"), ((5,), "fp8_row"), ((5, 1), "fp8_row")],
)
def test_fp8_by_tensor_or_row(method, shape, format, rng, write):
    data, scale, values = fp8(rng, (5, 200), (1 if format == "fp8_row" else 5, 200))
    tensors = {"a.weight": data, "a.weight_scale": scale.reshape(shape), "a.input_scale": scale[0]}
    loaded = mx.load(write(tensors, {"quant_method": method}))
    assert list(loaded) == ["a.input_scale", "a.weight"]
    assert_weight(loaded["a.weight"], format, values)


@pytest.mark.parametrize(
    ("block", "change", "phrases"),
    [
        ((128, 128), {"a.weight_scale_inv": np.ones((3, 2), "f4")}, ["disagrees", "[2, 3]"]),
        ((128, 128), {"a.weight_scale_inv": np.ones((2, 3), "i4")}, ["wrong type"]),
        ((128, 128), {"a.weight": np.ones((130, 300), "i1")}, ["unsupported", "int8"]),
        ((128, 128), {"a.weight": np.ones((130, 300), "f2")}, ["lost its type"]),
        ((128, 128), {"a.pre_quant_scale": np.ones(300)}, ["unsupported", "pre_quant_scale"]),
    ],
)
def test_fp8_that_is_refused(block, change, phrases, rng, write):
    data, scale, _ = fp8(rng, (130, 300), block)
    tensors = {"a.weight": data, "a.weight_scale_inv": scale} | change
    with refusal("model.safetensors", *phrases):
        mx.load(write(tensors, BLOCKS | {"weight_block_size": block}))


@pytest.mark.parametrize("block", [[0, 128], [128], "128", [1.5, 128]])
def test_a_malformed_block_size(block, rng, write):
    data, scale, _ = fp8(rng, (4, 8), (128, 128))
    folder = write({"a.weight": data, "a.scale": scale}, BLOCKS | {"weight_block_size": block})
    with refusal("config.json", "malformed"):
        mx.load(folder)


def test_a_scale_under_another_name_can_be_picked_without_its_weight(rng, write):
    data, scale, _ = fp8(rng, (4, 8), (128, 128))
    folder = write({"a.weight": data, "a.weight_scale_inv": scale}, BLOCKS)
    np.testing.assert_array_equal(mx.load(folder, "*_inv")["a.weight_scale_inv"], scale)
    assert list(mx.load(folder, "a.*")) == ["a.weight"]


@pytest.mark.parametrize(
    ("name", "shape", "block", "is_transposed"),
    [
        ("gate_up_proj", (2, 300, 130), (128, 128), False),
        ("gate_up_proj", (2, 130, 300), (128, 128), True),
        ("down_proj", (2, 300, 130), (128, 128), True),
        ("down_proj", (2, 130, 300), (130, 300), False),
    ],
)
def test_fp8_experts_that_are_stored_stacked(name, shape, block, is_transposed, rng, write):
    data, scale, values = fp8(rng, shape, block)
    config = BLOCKS if block == (128, 128) else BLOCKS | {"weight_block_size": None}
    tensors = {f"experts.{name}": data, f"experts.{name}_scale_inv": scale}
    loaded = mx.load(write(tensors, config, text_config={"hidden_size": 130}))
    assert list(loaded) == [f"experts.{name}"]
    format = "fp8_128x128" if block == (128, 128) else "fp8_tensor"
    assert_weight(loaded[f"experts.{name}"], format, values.mT if is_transposed else values)


def test_deepseek_v4_and_its_nvfp4_export(rng, write):
    data, scale, values = fp8(rng, (4, 200), (128, 128), E8M0)
    tensors = {
        "attn.wq.weight": data,
        "attn.wq.scale": scale,
        "mtp.experts.0.w1.weight": np.full((4, 16), 0x55, np.int8),
        "mtp.experts.0.w1.scale": np.full((4, 1), 0.5, E8M0),
        "ffn.gate.tid2eid": np.ones((8, 2), np.int32),
    }
    config = BLOCKS | {"scale_fmt": "ue8m0"}
    loaded = mx.load(write(tensors, config, expert_dtype="fp4"))
    assert_weight(loaded["attn.wq.weight"], "fp8_128x128", values)
    assert_weight(loaded["mtp.experts.0.w1.weight"], "mxfp4", np.full((4, 32), 1.5))
    assert loaded["ffn.gate.tid2eid"].dtype == np.int32

    tensors |= nvfp4("ffn.experts.0.w1")
    table = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"ffn.experts": NVFP4}}
    for inline, others in ((table, {}), ({}, {"hf_quant_config.json": {"quantization": table}})):
        again = mx.load(write(tensors, config | inline, others=others))
        assert again.keys() == {*loaded, "ffn.experts.0.w1.weight"}
        assert_weight(again["ffn.experts.0.w1.weight"], "nvfp4", np.full((4, 32), 1.5))


@pytest.mark.parametrize(
    "config",
    [
        MIXED | {"quantized_layers": {"q_proj": {"quant_algo": "MXFP8"}}},
        {"quant_method": "mxfp8", "weight_block_size": [1, 32]},
        {"quant_method": "mxfp8"},
    ],
)
def test_minimax_calls_an_e8m0_multiplier_scale_inv(config, write):
    tensors = {
        "q_proj.weight": np.full((4, 32), 3, E4M3),
        "q_proj.weight_scale_inv": np.full((4, 1), 126, np.uint8),
    }
    weight = mx.load(write(tensors, config))["q_proj.weight"]
    assert_weight(weight, "mxfp8_e4m3", np.full((4, 32), 1.5))


@pytest.mark.parametrize(
    ("name", "block", "params", "format"),
    [
        ("qscale_weight", (130, 300), {"quantization": MISTRAL}, "fp8_tensor"),
        (
            "qscale_weight",
            (1, 128),
            {
                "quantization": MISTRAL
                | {"qscheme_weight": "BLOCK", "block_size_out": 1, "block_size_in": 128}
            },
            "fp8_1x128",
        ),
        ("scale", (128, 128), {}, "fp8_128x128"),
        ("weight_scale_inv", (128, 128), {}, "fp8_128x128"),
        ("scale_weight", (130, 300), {}, "fp8_tensor"),
    ],
)
def test_fp8_with_no_hugging_face_config(name, block, params, format, rng, write):
    data, scale, values = fp8(rng, (130, 300), block)
    folder = write({"a.weight": data, f"a.{name}": scale}, others={"params.json": params})
    (weight,) = mx.load(folder).values()
    assert_weight(weight, format, values)


@pytest.mark.parametrize(
    ("codes", "dtype", "companion", "cause"),
    [
        ("a.qweight", np.int32, "a.scales", "GPTQ"),
        ("a.weight", np.uint8, "a.weight.absmax", "bitsandbytes"),
        ("a.weight", ml_dtypes.bfloat16, "a.weight.absmax", "bitsandbytes"),
        ("a.weight", np.int8, "a.SCB", "bitsandbytes"),
        ("a.W_q", np.uint8, "a.scale", "HQQ"),
        ("a.codes", np.int16, "a.codebooks", "no config names"),
        ("a.weight._data", np.int8, "a.weight._scale", "no config names"),
        ("e.up", E4M3, "e.up_scale", "no config names"),
        ("a.weight", E4M3, "a.weight_scales", "no config names"),
        ("a.weight", E4M3, "a.scales", "no config names"),
        ("a.weight", E4M3, "a.step", "'a.step'"),
        ("a.weight", np.int8, "a.scale", "8-bit floats"),
    ],
)
def test_codes_that_nothing_describes(codes, dtype, companion, cause, write):
    tensors = {codes: np.ones((4, 8), dtype), companion: np.ones((4, 1), np.float32)}
    with refusal(repr(codes), cause, "names=", "decode=False"):
        mx.load(folder := write(tensors))
    files.assert_same_bits(mx.load(folder, decode=False), tensors)


def test_elements_whose_scale_or_type_is_lost(write):
    with refusal("a.weight", "params.json"):
        params = {"params.json": {"quantization": MISTRAL}}
        mx.load(write({"a.weight": np.ones((2, 2), E4M3)}, others=params))
    for name, scale in (("a.weight", "a.weight_scale"), ("e.up", "e.up_scale_inv")):
        with refusal(name, scale, "lost its type"):
            mx.load(write({name: np.ones((2, 2), "f2"), scale: np.float32(2)}, BLOCKS))


def test_plain_tensors_under_the_names_of_parts(write):
    tensors = {
        "cast.weight": np.ones((2, 2), E4M3),
        "norm.weight": np.ones((2, 2), np.float32),
        "norm.scale": np.ones(2, np.float32),
        "experts.up": np.ones((2, 2, 2), np.float32),
        "experts.up_weight_scale": np.ones(2, np.float32),
    }
    assert mx.load(write(tensors)).keys() == tensors.keys()
    del tensors["cast.weight"]
    assert mx.load(write(tensors, NVFP4)).keys() == tensors.keys()


@pytest.mark.parametrize(
    "key",
    [
        EXPERT,
        "model.layers.0.mlp.experts",
        "*.experts.*.gate_proj",
        "model.layers.*.mlp",
        "language_model.model.layers.0.mlp.experts.gate_up_proj",
    ],
)
def test_how_modelopts_table_names_a_layer(key, write):
    table = {"model.layers.0.mlp.exp": {"quant_algo": "FP8"}, key: {"quant_algo": "W4A16_NVFP4"}}
    weight = mx.load(write(nvfp4(EXPERT), MIXED | {"quantized_layers": table}))[f"{EXPERT}.weight"]
    assert_weight(weight, "nvfp4", np.full((4, 32), 1.5))


def test_the_nearest_entry_of_the_table_decides(write):
    table = {"model": {"quant_algo": "NVFP4"}, "model.layers.0.mlp": {"quant_algo": "NVFP4_AWQ"}}
    with refusal(EXPERT, "unsupported", "NVFP4_AWQ"):
        mx.load(write(nvfp4(EXPERT), MIXED | {"quantized_layers": table}))


TABLE = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "NVFP4"}}}


@pytest.mark.parametrize(
    "where",
    [
        {"quantization": TABLE},
        {"quantization": {"quant_method": "modelopt", "quantization": TABLE}},
        {"quantization": MIXED, "others": {"hf_quant_config.json": {"quantization": TABLE}}},
        {"others": {"hf_quant_config.json": TABLE}},
        {"others": {"params.json": {"quantization_config": NVFP4}}},
        {"llm_config": {"quantization_config": NVFP4}},
        {"metadata": {"quantization_config": json.dumps(NVFP4)}},
    ],
)
def test_where_the_table_lives(where, write):
    assert_weight(mx.load(write(nvfp4("a"), **where))["a.weight"], "nvfp4", np.full((4, 32), 1.5))


def test_a_layer_that_modelopt_left_in_its_original_fp8(rng, write):
    data, scale, values = fp8(rng, (130, 8), (128, 128))
    loaded = mx.load(write({"mtp.weight": data, "mtp.weight_scale_inv": scale}, NVFP4))
    assert_weight(loaded["mtp.weight"], "fp8_128x128", values)


def test_nvfp4_in_blocks_of_32(write):
    tensors = nvfp4("a", blocks=4) | {"a.weight_scale": np.tile(np.array([2, 4], E4M3), (4, 1))}
    config = NVFP4 | {"quant_algo": "W4A8_NVFP4_FP8", "group_size": 32}
    values = np.tile(np.repeat([1, 2], 32), (4, 1))
    assert_weight(mx.load(write(tensors, config))["a.weight"], "nvfp4", values)


@pytest.mark.parametrize("model_type", ["llama4_text", "other"])
def test_modelopts_stacked_experts_either_way_round(model_type, rng, write):
    name, is_transposed = "experts.gate_up_proj", model_type == "llama4_text"
    data, scale, values = fp8(rng, (2, 8, 8), (1, 8))
    tensors = {name: data.mT if is_transposed else data, f"{name}_weight_scale": scale[..., 0]}
    config = NVFP4 | {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}
    assert_weight(mx.load(write(tensors, config, model_type=model_type))[name], "fp8_row", values)

    parts = np.full((2, 8, 16), 0x22, np.uint8), np.full((2, 8, 2), 3, E4M3)
    data, scale = (part.mT if is_transposed else part for part in parts)
    tensors = {name: data, f"{name}_weight_scale": scale}
    tensors[f"{name}_weight_scale_2"] = np.float32([[1, 2]] * 2)
    values = np.broadcast_to(np.repeat([3, 6], 4)[:, None], (2, 8, 32))
    assert_weight(mx.load(write(tensors, NVFP4))[name], "nvfp4", values)


@pytest.mark.parametrize(
    ("block", "spec", "format"),
    [
        ((128, 128), {"qscheme": "per_block", "block_size": [128, 128]}, "fp8_128x128"),
        ((1, 128), {"qscheme": "per_group", "group_size": 128, "ch_axis": -1}, "fp8_1x128"),
        ((1, 256), {"qscheme": "per_channel", "ch_axis": 1}, None),
    ],
)
def test_quarks_other_fp8(block, spec, format, rng, write):
    data, scale, values = fp8(rng, (256, 256), block)
    rule = {"weight": {"dtype": "fp8_e4m3", **spec}}
    config = {"quant_method": "quark", "global_quant_config": rule}
    folder = write({"a.weight": data, "a.weight_scale": scale}, config)
    if format:
        assert_weight(mx.load(folder)["a.weight"], format, values)
    else:
        with refusal("a.weight", "unsupported", "'ch_axis': 1"):
            mx.load(folder)


def test_scales_that_may_be_swizzled(write):
    scale = (1 + (np.arange(128)[:, None] + np.arange(4)) % 15).astype(E4M3)
    tiled = np.empty_like(scale)
    for row in range(128):
        tiled[row % 32 * 4 + row // 32] = scale[row]
    tensors = nvfp4("a", 128, 4) | {"a.weight_scale": tiled}
    right, as_stored = (np.float32(x).repeat(16, 1) / 2 for x in (scale, tiled))
    assert_weight(mx.load(write(tensors, NVFP4))["a.weight"], "nvfp4", as_stored)

    trace = {"quantization_config": json.dumps(NVFP4)}
    folder = write(tensors, NVFP4, metadata=trace)
    with refusal("a.weight_scale", "swizzled=True", "swizzled=False"):
        mx.load(folder)
    assert_weight(mx.load(folder, swizzled=False)["a.weight"], "nvfp4", as_stored)
    assert_weight(mx.load(folder, swizzled=True)["a.weight"], "nvfp4", right)

    # These are not whole tiles, so they cannot be.
    folder = write(nvfp4("a"), NVFP4, metadata=trace)
    mx.load(folder)
    with refusal("a.weight_scale", "swizzled"):
        mx.load(folder, swizzled=True)


def compressed(format, **weights):
    group = {"targets": ["Linear"], "weights": {"type": "float", **weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"g": group}}


@pytest.mark.parametrize(
    ("layer", "stack", "divisors", "rows"),
    [
        ("experts.gate_up_proj", (3,), [2, 8], [4, 4]),
        ("experts.gate_up_proj", (2,), [2, 8], [4, 4]),
        ("mlp.gate_up_proj", (), [2, 8], [4, 4]),
        ("qkv_proj", (), [2, 8, 1], [4, 2, 2]),
    ],
)
def test_joined_matrices_with_a_global_scale_each(layer, stack, divisors, rows, write):
    stored = np.broadcast_to(np.float32(divisors), (*stack, len(divisors)))
    values = np.broadcast_to(4 / np.repeat(divisors, rows)[:, None], (*stack, 8, 32))
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    tensors = {
        f"{layer}.weight_packed": np.full((*stack, 8, 16), 0x22, np.uint8),
        f"{layer}.weight_scale": np.full((*stack, 8, 2), 4, E4M3),
        f"{layer}.weight_global_scale": stored,
    }
    folder = write(tensors, compressed("nvfp4-pack-quantized", num_bits=4, group_size=16), **heads)
    assert_weight(mx.load(folder)[f"{layer}.weight"], "nvfp4", values)

    tensors = {f"{layer}.weight": np.ones(values.shape, E4M3), f"{layer}.weight_scale": 4 / stored}
    folder = write(tensors, compressed("float-quantized", num_bits=8, strategy="tensor"), **heads)
    assert_weight(mx.load(folder)[f"{layer}.weight"], "fp8_row", values)


@pytest.mark.parametrize("rows", [32, 200])
def test_gate_and_up_joined_after_each_was_cut_into_blocks(rows, rng, write):
    halves = [fp8(rng, (2, rows, 256), (128, 128)) for _ in range(2)]
    data, scale, values = (np.concatenate(parts, 1) for parts in zip(*halves, strict=True))
    name = "experts.gate_up_proj.weight"
    config = compressed("float-quantized", num_bits=8, strategy="block", block_structure=[128, 128])
    loaded = mx.load(write({name: data, f"{name}_scale": scale}, config))
    assert_weight(loaded[name], "fp8_128x128", values)


def test_a_zero_point_of_zeros(rng, write):
    data, scale, values = fp8(rng, (4, 8), (1, 8))
    tensors = {"a.weight": data, "a.weight_scale": scale, "a.weight_zero_point": np.zeros(4, E4M3)}
    config = compressed("naive-quantized", num_bits=8, strategy="channel")
    assert_weight(mx.load(write(tensors, config))["a.weight"], "fp8_row", values)
    with refusal("a.weight_scale", "each row"):
        mx.load(write(tensors | {"a.weight_scale": scale[:1]}, config))


@pytest.mark.parametrize("name", ["w2", "output_linear", "unknown"])
def test_stacked_experts_whose_output_has_the_hidden_size(name, rng, write):
    data, scale, values = fp8(rng, (2, 256, 128), (128, 128))
    folder = write({f"e.{name}": data, f"e.{name}_scale_inv": scale}, BLOCKS, hidden_size=256)
    assert_weight(mx.load(folder)[f"e.{name}"], "fp8_128x128", values)


def test_transposed_experts_whose_scales_keep_their_reduced_axes(rng, write):
    data, scale, values = fp8(rng, (2, 256, 256), (128, 128))
    tensors = {"e.up_proj": data, "e.up_proj_weight_scale": scale.reshape(2, 2, 1, 2, 1)}
    folder = write(tensors, NVFP4 | {"quant_algo": "FP8_PB_WO"}, model_type="llama4")
    assert_weight(mx.load(folder)["e.up_proj"], "fp8_128x128", values.mT)


def test_joined_attention_with_narrower_values(write):
    tensors = {
        "qkv_proj.weight": np.ones((44, 8), E4M3),
        "qkv_proj.weight_scale": np.float32([1, 2, 3]),
    }
    sizes = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 12, "v_head_dim": 8}
    loaded = mx.load(write(tensors, {"quant_method": "fp8"}, **sizes))
    values = np.repeat([1, 2, 3], [24, 12, 8])[:, None] * np.ones(8)
    assert_weight(loaded["qkv_proj.weight"], "fp8_row", values)


@pytest.mark.parametrize("model", [{"hidden_size": 256}, {}])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_square_stack_lies_as_its_neighbour_does(is_transposed, model, rng, write):
    stacks = {"e.gate_up_proj": (2, 512, 256), "e.down_proj": (2, 256, 256)}
    tensors, weights = {}, {}
    for name, shape in stacks.items():
        *parts, weights[name] = fp8(rng, shape, (128, 128))
        tensors[name], tensors[f"{name}_scale_inv"] = (x.mT if is_transposed else x for x in parts)
    for name, weight in mx.load(write(tensors, BLOCKS, **model)).items():
        assert_weight(weight, "fp8_128x128", weights[name])
