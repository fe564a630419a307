"""Tiny random models that transformers saves, for the checks in this folder to export."""

import functools
import json
import re
import tempfile
from pathlib import Path

import safetensors.torch
import torch
import transformers

import jax_mxmma as mx

FORMATS = ("mxfp4", "nvfp4", "mxfp8", "fp8_128x128", "fp8_row", "fp8_tensor")
# About half of int4's scales are negative. Those of whole rows are float32, and the rest bfloat16.
INTEGERS = ("int4_1x32", "uint4_1x128", "uint4_row", "int8_row", "uint8_1x64")
# The format of the first block's attention, and that of the rest.
MIXTURES = {"mixed": ("nvfp4", "fp8_row"), "mixed_integers": ("uint4_1x64", "int4_1x128")}
INTEGER_CASES = (*INTEGERS, "float16_scales", "mixed_integers")
TOKENS = [2, 17, 101, 33, 250, 8, 64, 199]

TEXT = {"vocab_size": 384, "hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 2}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
TEXT |= {"max_position_embeddings": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
VISION = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
VISION |= {"num_attention_heads": 2, "image_size": 56, "patch_size": 14}
ROUTED = {"moe_intermediate_size": 128, "num_experts_per_tok": 4}
LATENT = {"q_lora_rank": 128, "kv_lora_rank": 128, "qk_nope_head_dim": 64, "v_head_dim": 64}
LATENT |= {"qk_rope_head_dim": 64, "num_key_value_heads": 4, "n_group": 1, "topk_group": 1}
LATENT |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1}
MINIMAX = {"rotary_dim": 64, "scoring_func": "sigmoid", "use_routing_bias": True}
GEMMA4 = {"enable_moe_block": True, "top_k_experts": 4, "hidden_size_per_layer_input": 0}
# Every token goes to every expert, so that a small error cannot change a route.
CONFIGS = {
    "llama": TEXT,
    "qwen3": TEXT | {"tie_word_embeddings": True},
    "gemma3": {
        "text_config": TEXT,
        "vision_config": VISION | {"vision_use_head": False},
        "mm_tokens_per_image": 4,
        "image_token_index": 383,
    },
    "mistral3": {
        "text_config": TEXT | {"model_type": "mistral", "architectures": ["MistralForCausalLM"]},
        "vision_config": VISION | {"model_type": "pixtral", "head_dim": 64},
        "image_token_index": 383,
        "tie_word_embeddings": False,
    },
    "qwen3_moe": TEXT | ROUTED | {"num_experts": 4},
    "qwen2_moe": TEXT | ROUTED | {"num_experts": 4, "shared_expert_intermediate_size": 128},
    "mixtral": TEXT | {"num_local_experts": 4, "num_experts_per_tok": 4},
    "minimax_m2": TEXT | MINIMAX | {"num_local_experts": 4, "num_experts_per_tok": 4},
    "deepseek_v3": TEXT | ROUTED | LATENT | {"n_routed_experts": 4, "first_k_dense_replace": 1},
    "llama4_text": TEXT
    | {"num_local_experts": 4, "num_experts_per_tok": 4, "intermediate_size_mlp": 256},
    "gemma4_text": TEXT | GEMMA4 | {"num_experts": 4, "moe_intermediate_size": 128},
    "gpt_oss": TEXT | {"num_local_experts": 4, "num_experts_per_tok": 4},
}
DENSE, MULTIMODAL = ("llama", "qwen3"), ("gemma3", "mistral3")
EXPERTS = ("qwen3_moe", "qwen2_moe", "mixtral", "minimax_m2", "deepseek_v3")
LEFT_PLAIN = re.compile(r"vision|\.1\.(self_attn\.o_proj|mlp\.(gate|up)_proj)")


def auto_class(kind):
    if kind in MULTIMODAL:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


@functools.cache
def checkpoint(kind):
    """Its tensors under the names that transformers stores, and its config."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **json.loads(json.dumps(CONFIGS[kind])))
    model = auto_class(kind).from_config(config)
    with torch.no_grad():
        for x in model.parameters():
            if x.ndim in (2, 3):
                x.normal_(std=0.03 * float(torch.empty(()).uniform_(0.3, 1.5)))
    with tempfile.TemporaryDirectory() as folder:
        model.bfloat16().save_pretrained(folder)
        tensors, saved = mx.load(folder), json.loads(Path(folder, "config.json").read_bytes())
    if kind == "gemma3":  # As it is published.
        tensors = {n.replace("tower.", "tower.vision_model."): x for n, x in tensors.items()}
    return tensors, saved


def quantized(kind, format):
    """The default choice of weights in one format; or in a mixture, with some left plain."""
    tensors, _ = checkpoint(kind)
    if kind == "gpt_oss":
        return mx.quantize_tree(tensors, format, match="*.experts.*_proj", axis=-2)[0]
    if format == "last_experts":
        return mx.quantize_tree(tensors, "nvfp4", match="*.1.*.experts.*")[0]
    if format == "float16_scales":
        halves = {name: x.astype("float16") if x.ndim > 1 else x for name, x in tensors.items()}
        packed = mx.quantize_tree(halves, "int4_1x64")[0]
        return tensors | {name: x for name, x in packed.items() if isinstance(x, mx.MXArray)}
    if format not in MIXTURES:
        return mx.quantize_tree(tensors, format)[0]
    packed = mx.quantize_tree(tensors, MIXTURES[format][0], match="*.0.self_attn.*")[0]
    packed = mx.quantize_tree(packed, MIXTURES[format][1])[0]
    return packed | {name: x for name, x in tensors.items() if LEFT_PLAIN.search(name)}


def export(folder, kind, tensors, **options):
    mx.export(folder, tensors, config=checkpoint(kind)[1], **options)


def save_expanded(folder, kind, tensors):
    """What the user measured, as a plain model that `export` had no part in."""
    folder.mkdir(parents=True)
    values = {n: mx.dequantize(x) if isinstance(x, mx.MXArray) else x for n, x in tensors.items()}
    values = {name: torch.from_dlpack(x.astype("float32")).clone() for name, x in values.items()}
    safetensors.torch.save_file(values, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(checkpoint(kind)[1]))


def logits(folder, kind, dtype=torch.float32):
    """Those of transformers, which must have found every tensor. Multimodal models see an image."""
    options = {"dtype": dtype, "output_loading_info": True}
    if '"quant_method": "mxfp4"' in (folder / "config.json").read_text():
        # Otherwise it would download kernels.
        options["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
    model, info = auto_class(kind).from_pretrained(folder, **options)
    assert not any(info.values()), info
    if dtype == torch.float32:
        # FP4 and MXFP8 layers are expanded to bfloat16, which holds their values exactly.
        if compressor := getattr(getattr(model, "hf_quantizer", None), "compressor", None):
            compressor.decompress_model(model)
        torch.nn.Module.float(model)
    tokens, image = TOKENS, {}
    if kind in MULTIMODAL:
        pixels = torch.randn(1, 3, 56, 56, generator=torch.Generator().manual_seed(0))
        image = {"pixel_values": pixels.to(dtype)}
        tokens = [383] * 4 + TOKENS
        if kind == "mistral3":
            image["image_sizes"] = torch.tensor([[56, 56]])
    with torch.no_grad():
        return model(torch.tensor([tokens]), **image).logits[0].float().numpy()


def distance(actual, expected):
    return float(abs(actual - expected).max() / abs(expected).max())
