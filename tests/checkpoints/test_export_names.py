"""An export's config finds each layer under the names that servers give it."""

import numpy as np
import pytest
from exported import ONES, Exported, weight

import jax_mxmma as mx

pytestmark = pytest.mark.filterwarnings("error")

STRATEGIES = {"fp8_row": "channel", "fp8_tensor": "tensor", "mxfp4": "group", None: None}
ATTENTION = [f"self_attn.{x}_proj" for x in "qkvo"]
MLP = [f"mlp.{x}_proj" for x in ("gate", "up", "down")]
WEIGHTS = {format: weight(format, 8, 32) if format else ONES for format in STRATEGIES}


def check(folder, formats, renamed):
    """Both map layers to formats: the first as they are stored, the second as servers name them."""
    out = Exported(folder, {f"{layer}.weight": WEIGHTS[x] for layer, x in formats.items()})
    for layer, format in (formats | renamed).items():
        group = out.group(layer)
        assert (group and group["weights"]["strategy"]) == STRATEGIES[format], layer
    return out


def block(start, paths, format):
    return {f"{start}.{path}": format for path in paths}


@pytest.mark.parametrize("vision", [None, "fp8_row"])
def test_towers_are_told_apart_under_any_wrappers(vision, tmp_path):
    formats = block("language_model.model.layers.0", ATTENTION + MLP, "mxfp4")
    formats |= block("language_model.model.layers.10", ATTENTION + MLP, "fp8_tensor")
    formats |= block("vision_tower.vision_model.encoder.layers.0", ATTENTION, vision)
    formats |= {"multi_modal_projector.linear_1": vision, "language_model.lm_head": None}
    renamed = {
        "model.language_model.layers.0.self_attn.q_proj": "mxfp4",
        "model.language_model.layers.10.mlp.up_proj": "fp8_tensor",
        "model.layers.0.self_attn.qkv_proj": "mxfp4",
        "model.vision_tower.encoder.layers.0.self_attn.q_proj": vision,
        "vision_tower.encoder.layers.0.self_attn.proj": vision,
        "model.multi_modal_projector.linear_1": vision,
        "lm_head": None,
    }
    check(tmp_path, formats, renamed)


def test_a_joined_matrix_has_its_parts_format_under_any_name(tmp_path):
    parts = ["attn.wq_du", "attn.wk_dv", "linear_attn.in_proj_qkv", "linear_attn.in_proj_z"]
    formats = block("layers.0", parts + ATTENTION, "mxfp4") | block("layers.0", MLP, None)
    formats |= block(
        "layers.0", ["attn.wo", "linear_attn.in_proj_a", "linear_attn.in_proj_b"], None
    )
    formats |= {"layers.0.self_attn.o_proj": "fp8_row", "layers.0.mlp.down_proj": "fp8_row"}
    renamed = block("layers.0", ["attn.qkvr", "self_attn.qkv_proj", "self_attn.new"], "mxfp4")
    renamed |= block("layers.0", ["mlp.gate_up_proj", "linear_attn.in_proj_ba"], None)
    check(tmp_path, formats, renamed | {"layers.0.linear_attn.in_proj_qkvz": "mxfp4"})


@pytest.mark.parametrize("experts", [None, "mxfp4"])
def test_experts_and_routers_are_found_under_another_module(experts, tmp_path):
    shared = [f"shared_experts.{x}_proj" for x in ("gate", "up", "down")]
    formats = block("model.layers.0", ATTENTION, "fp8_tensor")
    formats |= block("model.layers.0.block_sparse_moe", shared, "fp8_row")
    formats |= block("model.layers.0.block_sparse_moe.experts.0", ["w1", "w2", "w3"], experts)
    formats["model.layers.0.block_sparse_moe.gate"] = None
    renamed = block("model.layers.0.mlp", ["experts.0.gate_proj", "experts.0.w2"], experts)
    renamed |= block("model.layers.0.mlp", ["gate", "router"], None)
    renamed |= {"model.layers.0.mlp.shared_experts.gate_up_proj": "fp8_row"}
    out = check(tmp_path, formats, renamed | {"model.layers.0.attn.qkv": "fp8_tensor"})
    if experts:
        # transformers takes the first group with such a pattern for that of the experts.
        first = out.quantization["config_groups"]["group_0"]
        assert first is out.group("model.layers.0.mlp.experts.0.w2")
        assert any(x.startswith("re:") and "experts" in x for x in first["targets"])


def test_a_module_is_found_inside_a_new_one(tmp_path):
    formats = block("layers.0", MLP, "fp8_tensor") | {"layers.0.experts.0.w1": "mxfp4"}
    check(tmp_path, formats, {"layers.0.moe.experts.0.gate_proj": "mxfp4"})


def test_experts_outside_the_blocks_are_no_blocks(tmp_path):
    check(tmp_path, block("layers.0", MLP, None) | {"mtp.experts.0.up_proj": "mxfp4"}, {})


def test_a_quantised_head_may_lie_in_a_plain_block(tmp_path):
    check(tmp_path, block("mtp.0", MLP, None) | {"mtp.0.lm_head": "mxfp4"}, {})


def test_no_target_is_a_block_a_norm_or_an_activation(tmp_path):
    tensors = {f"layers.0.{x}.weight": WEIGHTS["mxfp4"] for x in ATTENTION + MLP}
    out = Exported(tmp_path, tensors | {"layers.0.input_layernorm.weight": np.ones(32, "f4")})
    assert out.group("model.layers.0.mlp.gate_up_proj")
    for path in ("", ".mlp", ".self_attn", ".input_layernorm", ".mlp.act_fn", ".mlp.dropout"):
        assert out.group(f"model.layers.0{path}") is None, path


def test_a_head_with_no_tensor_stays_plain(tmp_path):
    check(tmp_path, block("h.0", MLP, "mxfp4"), dict.fromkeys(["lm_head", "output_projection"]))


def test_names_are_text_and_no_patterns(tmp_path):
    formats = {"a+(.0.b|c*": "mxfp4", "a+(.0.[x.y": None, "aa(.0.b": None, "a+(.1.b|c*": "fp8_row"}
    check(tmp_path, formats | {"t$p": "fp8_row", "tp": None}, {})


def test_patterns_find_each_layer_of_random_models_once(rng, tmp_path):
    words = ["model", "a", "b", "ab", "0", "1", "10", "2d"]
    for attempt in range(30):
        layers = [".".join(rng.choice(words, rng.integers(1, 6))) for _ in range(25)]
        formats = {layer: [*STRATEGIES][rng.integers(4)] for layer in layers}
        tensors = {f"{layer}.weight": WEIGHTS[x] for layer, x in formats.items()}
        out = Exported(tmp_path / str(attempt), tensors, {"linear": "*"})
        for group in out.quantization["config_groups"].values():
            group["targets"] = [x for x in group["targets"] if x.startswith("re:")]
        for layer, format in formats.items():
            group = out.group(layer)
            assert (group and group["weights"]["strategy"]) == STRATEGIES[format], layer


@pytest.mark.parametrize(
    ("layer", "role"),
    [
        ("model.embed_tokens", "an embedding"),
        ("embeddings.3", "an embedding"),
        ("x_embedder", "an embedding"),
        ("lookup", "an embedding"),
        ("moe.gate", "a router"),
        ("moe.gate.wg", "a router"),
        ("moe.shared_expert_gate", "a router"),
        ("moe.chooser", "a router"),
        ("layers.0.router.proj", "a router"),
    ],
)
def test_what_servers_keep_plain_is_refused_quantised(layer, role, tmp_path):
    q = weight("mxfp4", 64, 3, axis=0)
    tensors = {f"{layer}.weight": q, "moe.experts.w1.weight": weight("mxfp4", 3, 8, 32)}
    config = {"vocab_size": 64} if layer == "lookup" else {}
    with pytest.raises(ValueError, match=f"seems to be {role}.*pass linear='{layer}.weight'"):
        Exported(tmp_path, tensors, **config)
    Exported(tmp_path, tensors, {"linear": f"{layer}.weight"}, **config).assert_holds(layer, q.T)


@pytest.mark.parametrize("layer", ["ensemble_fc", "embedding_projection", "mlp.gate", "embed_out"])
def test_a_linear_layer_lies_as_its_blocked_axis_says(layer, tmp_path):
    q = weight("mxfp4", 64, 64, axis=0)
    Exported(tmp_path, {f"{layer}.weight": q}).assert_holds(layer, q.T)


def test_the_default_path_writes_the_original_embedding_head_and_router(rng, tmp_path):
    shapes = {"embed_tokens.weight": (40, 32), "layers.0.router.proj.weight": (3, 32)}
    plain = {name: np.float32(rng.normal(size=shape)) for name, shape in shapes.items()}
    plain["lm_head.weight"] = plain["embed_tokens.weight"]
    experts = {"layers.0.experts.down_proj": np.float32(rng.normal(size=(3, 32, 64)))}
    packed, _ = mx.quantize_tree(plain | experts, "fp8_row")
    out = Exported(tmp_path, packed, tie_word_embeddings=True)
    assert out.group("layers.0.experts.2.down_proj")
    for name, x in plain.items():
        np.testing.assert_array_equal(out.stored[name], x, strict=True)
        assert out.group(name.removesuffix(".weight")) is None


@pytest.mark.parametrize("layer", ["lm_head", "decoder"])
def test_a_quantised_head_is_not_tied(layer, tmp_path):
    q = weight("mxfp4", 40, 32)
    tensors = {f"{layer}.weight": q, "wte.weight": np.ones((40, 32), np.float32)}
    with pytest.raises(ValueError, match="differs from the embedding"):
        Exported(tmp_path, tensors, text_config={"tie_word_embeddings": True})
    out = Exported(tmp_path, tensors, text_config={"hidden_size": 32})
    out.assert_holds(layer, q)
    assert out.config["tie_word_embeddings"] is out.config["text_config"]["tie_word_embeddings"]
    assert out.config["tie_word_embeddings"] is False
