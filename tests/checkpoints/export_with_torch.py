"""Has compressed-tensors and transformers read what `export` writes. It is not part of the suite.

Usage: `python export_with_torch.py [weights] [experts] [smollm2]`, where torch, compressed-tensors,
transformers and jax_mxmma's `checkpoints` extra are installed. It exits non-zero on a mismatch.
"""

import json
import sys
import tempfile
from pathlib import Path

import huggingface_hub
import jax.numpy as jnp
import numpy as np
import safetensors.torch
import torch
import transformers
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

import jax_mxmma as mx
from jax_mxmma._checkpoints.exporting import model_folder

FORMATS = ("mxfp4", "nvfp4", "mxfp8", "fp8_1x128", "fp8_128x128", "fp8_row", "fp8_tensor")
JOINED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
# Sizes with short FP8 blocks, and without.
TINY = {"vocab_size": 192, "hidden_size": 192, "intermediate_size": 256, "head_dim": 192}
TINY |= {"num_attention_heads": 1, "num_key_value_heads": 1}
failures = []


def report(case, error, limit):
    print(f"{case:48} {error:.1e}{'' if error <= limit else '  MISMATCH'}", flush=True)
    if not error <= limit:
        failures.append(case)


def relative(actual, expected):
    return np.abs(actual - expected).max() / np.abs(expected).max()


def values(x):
    return np.asarray(mx.dequantize(x) if isinstance(x, mx.MXArray) else x, np.float32)


def limit(formats):
    """compressed-tensors expands NVFP4 in bfloat16."""
    return 2**-7 if "nvfp4" in formats else 0


def quantize(tensors, formats):
    """Layer `n` gets format `n`, cyclically. NVFP4 matrices are quantised as servers join them."""
    result = dict(tensors)
    for name in (name for name in tensors if name.endswith("_proj.weight")):
        format = formats[int(name.split(".")[2]) % len(formats)]
        kind = name.split(".")[-2]
        kinds = next((x for x in JOINED if kind in x and format == "nvfp4"), [kind])
        if kind == kinds[0]:
            names, start = [name.replace(kind, other) for other in kinds], 0
            whole = mx.quantize(np.concatenate([tensors[x] for x in names]), format)
            for part in names:
                result[part] = whole[start : (start := start + len(tensors[part]))]
    return result


def read_back(tensors, config):
    """The float32 model that transformers makes of an export."""
    with tempfile.TemporaryDirectory() as folder:
        mx.export(folder, tensors, config=config)
        model, info = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True
        )
        assert not any(info.values()), info
        model.hf_quantizer.compressor.decompress_model(model)
    return torch.nn.Module.float(model)  # FP4 and MXFP8 layers were expanded to bfloat16.


def served_logits(tensors, config, tokens):
    """With no option at all: in the config's type, and decompressed by the first call."""
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        mx.export(folder, tensors, config=config)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        return model(torch.tensor([tokens])).logits[0].float().numpy()


def random_model(config):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    return {name: x.numpy() for name, x in model.state_dict().items()}, config.to_dict()


def compare_weights(case, model, tensors, formats):
    state = model.state_dict()
    errors = [relative(state[name].numpy(), values(x)) for name, x in tensors.items()]
    report(case, max(errors), limit(formats))


def weights():
    for formats in [*((x,) for x in FORMATS), FORMATS]:
        tensors, config = random_model(
            transformers.LlamaConfig(num_hidden_layers=len(formats), **TINY)
        )
        tensors = quantize(tensors, formats)
        for name in ("lm_head.weight", "model.embed_tokens.weight"):
            tensors[name] = mx.quantize(tensors[name], formats[0])
        case = formats[0] if len(formats) == 1 else "mixed, in shards"
        model_folder.SHARD_BYTES = 10**6 if formats == FORMATS else 10**9
        compare_weights(f"weights, {case}", read_back(tensors, config), tensors, formats)

    for format, scale in (("fp8_tensor", "input_scale"), ("nvfp4", "input_global_scale")):
        tensors, config = random_model(transformers.LlamaConfig(num_hidden_layers=1, **TINY))
        tensors = quantize(tensors, [format])
        tensors[f"model.layers.0.mlp.down_proj.{scale}"] = np.float32([0.5])
        compare_weights(f"weights, {scale}", read_back(tensors, config), tensors, [format])


def experts():
    sizes = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 256}
    plain, config = random_model(transformers.Qwen3MoeConfig(num_hidden_layers=1, **sizes, **TINY))
    # transformers 5.27 expands experts by itself, and gets only these formats right.
    for format in ("mxfp4", "fp8_row", "fp8_tensor"):
        tensors = {n: mx.quantize(x, format) if "experts" in n else x for n, x in plain.items()}
        compare_weights(f"experts, {format}", read_back(tensors, config), tensors, [format])

    for format in FORMATS:
        stack = mx.quantize(plain["model.layers.0.mlp.experts.gate_up_proj"], format)
        layers = [torch.nn.ModuleDict({"w1": torch.nn.Linear(192, 512, False)}) for _ in range(2)]
        model = torch.nn.ModuleDict({"experts": torch.nn.ModuleList(layers)})
        with tempfile.TemporaryDirectory() as folder:
            mx.export(folder, {"experts.w1.weight": stack}, config={})
            fields = json.loads(Path(folder, "config.json").read_bytes())["quantization_config"]
            scheme = QuantizationConfig.model_validate(fields)
            compressor = ModelCompressor(quantization_config=scheme)
            apply_quantization_config(model, scheme)
            compressor.compress_model(model)
            model.load_state_dict(safetensors.torch.load_file(Path(folder, "model.safetensors")))
            compressor.decompress_model(model)
        expected = {f"experts.{n}.w1.weight": x for n, x in enumerate(values(stack))}
        compare_weights(f"experts as modules, {format}", model.float(), expected, [format])


def smollm2():
    sys.path.append(str(Path(__file__).parents[2] / "examples"))
    import llama

    files = ["config.json", "model.safetensors"]
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    folder = Path(huggingface_hub.snapshot_download(name, allow_patterns=files))
    config, plain = json.loads((folder / "config.json").read_bytes()), mx.load(folder)
    plain = {name: np.asarray(x) for name, x in plain.items()}
    tokens = [1, 4093, 198, 4898, 314, 260, 6376, 4461]

    def our_logits(tensors):
        model = llama.Model(llama.Config.read(folder), tensors)
        x = model.hidden(jnp.array(tokens), model.empty_cache(len(tokens)))
        return np.asarray(llama.logits(model.config, model.gain, model.table, x))

    def compare(case, theirs, ours, limit):
        same = np.sum(ours.argmax(-1) == theirs.argmax(-1))
        report(f"logits, {case} ({same} of {len(tokens)} agree)", relative(theirs, ours), limit)

    exact = [format for format in FORMATS if format != "nvfp4"]
    table = {llama.EMBEDDING: mx.quantize(plain[llama.EMBEDDING], "mxfp8")}
    mixed = quantize(plain, exact) | table
    for case, tensors, limit in (
        ("six formats", mixed, 1e-4),
        ("nvfp4 joined", quantize(plain, ["nvfp4"]), 0.03),
        # This one warns, and is measured only.
        ("nvfp4 apart", mx.quantize_tree(plain, "nvfp4", match="*_proj.*")[0], np.inf),
    ):
        ours = our_logits(tensors)
        with torch.no_grad():
            theirs = read_back(tensors, config)(torch.tensor([tokens])).logits[0].numpy()
        compare(case, theirs, ours, limit)
        if tensors is mixed:
            compare(f"{case}, bfloat16", served_logits(tensors, config, tokens), ours, 0.1)


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    for check in (weights, experts, smollm2):
        if check.__name__ in sys.argv[1:] or not sys.argv[1:]:
            check()
    sys.exit(f"Mismatches: {failures}" if failures else 0)
