"""A layer that may compute something other than `x @ weight.T` is refused, and no other is."""

import json
import shutil

import checkpoint_files as files
import numpy as np
import pytest
from checkpoint_files import refusal

import jax_mxmma as mx

DOWN, UP = (f"model.layers.0.mlp.{name}_proj" for name in ("down", "up"))
EXPERTS = "model.layers.0.mlp.experts"
MXFP4 = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
QUARK = {"quant_method": "quark", "global_quant_config": {"weight": MXFP4}}


def layers(*names):
    parts = {"weight": np.full((4, 16), 0x22, np.uint8), "weight_scale": np.ones((4, 1), np.uint8)}
    return {f"{name}.{part}": array for name in names for part, array in parts.items()}


@pytest.mark.parametrize(
    ("source", "weight", "companion"),
    [
        ("compressed-tensors-nvfp4", "up.weight", "up.weight_offset"),
        ("compressed-tensors-nvfp4", "up.weight", "up.v_input.weight"),
        ("compressed-tensors-nvfp4", "up.weight", "up.scale"),
        ("compressed-tensors-nvfp4", "up.weight", "up.weight_shape"),
        ("modelopt-nvfp4", f"{UP}.weight", f"{UP}.lora_A.weight"),
        ("modelopt-experts", f"{EXPERTS}.down_proj", f"{EXPERTS}.down_proj_perm"),
        ("modelopt-experts", f"{EXPERTS}.down_proj", f"{EXPERTS}.pre_quant_scale"),
        ("quark-mxfp4", f"{UP}.weight", f"{UP}.bias_scale"),
        ("quark-mxfp4", f"{UP}.weight", "other.shared_input_rotation_32"),
        ("gpt-oss-hf", f"{EXPERTS}.down_proj", f"{EXPERTS}.down_proj_zeros"),
        ("gpt-oss-original", "block.0.mlp.mlp1_weight", "block.0.mlp.mlp1_weight.zeros"),
        ("torchao.safetensors", "mxfp4.weight", "mxfp4._weight_zero_point"),
        ("mlx", "affine4.weight", "affine4.signs"),
        ("mlx", "affine4.weight", "affine4.global_scale"),
        ("mlx", "mxfp4.weight", "mxfp4.biases"),
        ("mlx", "mxfp8.weight", "mxfp8.global_scale"),
    ],
)
def test_an_unknown_tensor_in_a_layer(source, weight, companion, tmp_path):
    path = files.copy(source, tmp_path)
    files.edit_tensors(path, {companion: np.ones(2, np.float32)})
    with refusal(repr(companion), "unsupported", f"Leave out {weight!r}", "decode=False"):
        mx.load(path, weight)


@pytest.mark.parametrize(
    ("layer", "companions"),
    [
        ("m.up.layer", {"m.up.smooth_factor": np.ones(32)}),
        ("m.up.layer", {"m.up.correction.l1.weight": np.ones((2, 32))}),
        ("m.up.original_module", {"m.up.anything": np.ones(32)}),
        ("m.up", {"m.up.input_rotation": np.eye(32, dtype=np.int8)}),
        ("m.up", {"m.up.input_scale": np.ones(32)}),
        ("m.up", layers("m.up.lora_A")),
    ],
)
def test_names_get_past_a_layer_that_is_refused(layer, companions, tmp_path):
    folder = files.write_model(tmp_path, layers(layer, "m.up_2") | companions, QUARK)
    with refusal(f"{layer}.weight", next(iter(companions))):
        mx.load(folder, f"{layer}.weight")
    assert list(mx.load(folder, "m.up_2.*")) == ["m.up_2.weight"]


def test_what_models_keep_in_and_around_their_layers(tmp_path):
    names = [
        *("attn.k_proj.bias", "attn.k_proj.k_scale", "attn.k_proj.k_bias", "attn.v_scale"),
        *("attn.k_proj.input_scale", "attn.k_proj.input_global_scale", "attn.k_proj.qscale_act"),
        *("attn.k_proj.output_scale", "attn.k_proj.activation_scale", "attn.k_proj_norm.weight"),
        *("attn.sinks", "attn.k_norm.weight", "attn.A_log", "attn.scale"),
        *("gate.e_score_correction_bias", "gate.tid2eid", "embed.embed_norm.weight"),
        *("clipped.input_min", "adapted.lora_A.speech.weight"),
    ]
    weights = ("attn.k_proj", "gate", "gate.inner", "embed", "clipped.linear", "adapted.base_layer")
    tensors = dict.fromkeys(names, np.ones(2, np.float32)) | {
        "gate.weight_shape": np.array([4, 32])
    }
    loaded = mx.load(files.write_model(tmp_path, layers(*weights) | tensors, QUARK))
    assert loaded.keys() == {*tensors, *(f"{name}.weight" for name in weights)}


def test_our_own_files_may_name_their_tensors_anything(tmp_path):
    tensors = {
        "a.weight": mx.quantize(np.ones((2, 32), "f4"), "mxfp4"),
        "a.signs": np.ones(2, "f4"),
    }
    mx.save(tmp_path / "saved", tensors)
    files.assert_same_bits(mx.load(tmp_path / "saved"), tensors)


def transform(**use):
    return {"transform_config": {"config_groups": {"u": {"apply": [use]}}}}


def table(**rule):
    rules = {DOWN: {"quant_algo": "NVFP4", **rule}, UP: {"quant_algo": "NVFP4"}}
    return {"quantized_layers": rules}


@pytest.mark.parametrize(
    ("source", "change", "refused"),
    [
        ("quark-mxfp4", {"algo_config": [{"name": "awq"}, {"name": "rotation", "r2": True}]}, []),
        ("quark-mxfp4", {"algo_config": {"name": "rotation", "r4": True}}, [DOWN]),
        ("quark-mxfp4", {"algo_config": [{"name": "quarot"}]}, [DOWN]),
        (
            "quark-mxfp4",
            {"algo_config": [{"name": "rotation", "online_r1_rotation": 1}]},
            [DOWN, UP],
        ),
        ("quark-mxfp4", {"algo_config": [{"name": "svdquant"}]}, [DOWN, UP]),
        ("compressed-tensors-mixed", transform(location="weight_input", targets=["Linear"]), []),
        ("compressed-tensors-mixed", transform(location="input", targets="re:.*down_proj"), [DOWN]),
        (
            "compressed-tensors-mixed",
            transform(location="new", targets=["Linear"], ignore=[UP]),
            [DOWN],
        ),
        ("modelopt-nvfp4", table(pre_quant_scale=False), []),
        ("modelopt-nvfp4", table(pre_quant_scale=True), [DOWN]),
    ],
)
def test_a_config_that_transforms_inputs(source, change, refused, tmp_path):
    shutil.copy(files.DATA / source / "model.safetensors", tmp_path)
    config = json.loads((files.DATA / source / "config.json").read_text())
    config["quantization_config"] |= change
    (tmp_path / "config.json").write_text(json.dumps(config))
    for layer in (DOWN, UP):
        if layer in refused:
            with refusal(layer, "unsupported", "config.json"):
                mx.load(tmp_path, f"{layer}.weight")
        else:
            assert mx.load(tmp_path, f"{layer}.weight")
