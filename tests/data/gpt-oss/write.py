"""Writes a small random gpt-oss in the published layout, then has transformers read and run it.

Usage: `python write.py FOLDER`, with the releases that ../README.md lists. No code of jax_mxmma
takes part.
"""

import json
import sys
from pathlib import Path

import numpy as np
import safetensors.torch
import tokenizers
import torch
import transformers

MARKERS = ["endoftext", "return", "constrain", "channel", "start", "end", "message", "call"]
TOKENS, GENERATED = 40, 12
# gpt-oss-20b's keys and constants. The sizes are small, and differ so that a mix-up shows.
CONFIG = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "vocab_size": 256 + len(MARKERS),
    "hidden_size": 64,
    "intermediate_size": 32,
    "head_dim": 16,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "num_local_experts": 10,
    "num_experts_per_tok": 4,
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 7,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "swiglu_limit": 7.0,
    "rope_theta": 150000,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 32.0,
        "original_max_position_embeddings": 4096,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "truncate": False,
    },
    "tie_word_embeddings": False,
    "quantization_config": {"quant_method": "mxfp4"},
}
# Scale bytes that carry many sums past the clamp, and then bring the result back to about 1.
SCALES = {"gate_up_proj": (123, 126), "down_proj": (117, 120)}


def random_tensors(config):
    """Names and shapes come from transformers' own model."""
    for name, parameter in transformers.GptOssForCausalLM(config).named_parameters():
        if scales := SCALES.get(name.rpartition(".")[2]):
            experts, k, n = parameter.shape
            yield f"{name}_blocks", torch.randint(256, (experts, n, k // 32, 16)).byte()
            yield f"{name}_scales", torch.randint(*scales, (experts, n, k // 32)).byte()
            continue
        values = torch.randn(parameter.shape)
        if name.endswith("norm.weight"):
            values = 1 + values / 4
        elif name.endswith("weight"):
            values /= values.shape[1] ** 0.5
        elif name.endswith("bias"):
            values /= 4
        else:
            values += 2  # Sinks, large enough to compete with the scores.
        yield name, values.bfloat16()


def write_shards(folder, tensors):
    """The published shards count from 0 up to the number after "of"."""
    files = {name: f"model-0000{n % 2}-of-00001.safetensors" for n, name in enumerate(tensors)}
    for file in set(files.values()):
        shard = {name: tensor for name, tensor in tensors.items() if files[name] == file}
        safetensors.torch.save_file(shard, folder / file, {"format": "pt"})
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=1) + "\n")


def write_tokenizer(file):
    """A token for each byte, and the harmony format's markers."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    model = tokenizers.models.BPE({letter: n for n, letter in enumerate(alphabet)}, [])
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens([f"<|{marker}|>" for marker in MARKERS])
    tokenizer.save(str(file), pretty=False)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    torch.manual_seed(0)
    (folder / "config.json").write_text(json.dumps(CONFIG, indent=1) + "\n")
    write_shards(folder, dict(random_tensors(transformers.AutoConfig.from_pretrained(folder))))
    write_tokenizer(folder / "tokenizer.json")

    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        quantization_config=transformers.Mxfp4Config(dequantize=True),
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not any(report.values()), report
    model, tokens = model.float(), torch.randint(256, (1, TOKENS))
    with torch.no_grad():
        logits = model(tokens).logits
        generated = model.generate(tokens, max_new_tokens=GENERATED, do_sample=False)[:, TOKENS:]
    np.savez(
        folder / "expected.npz",
        tokens=tokens[0].int().numpy(),
        logits=logits[0].numpy(),
        generated=generated[0].int().numpy(),
    )
