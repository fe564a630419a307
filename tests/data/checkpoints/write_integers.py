"""As write.py, for the checkpoints of integers. `llama-quantize` must be on the path."""

import functools
import json
import subprocess
import tempfile
from pathlib import Path

import safetensors.torch
import tokenizers
import torch
import transformers
from write import main, projections, tiny_llama, varied

SIZES = {"hidden_size": 128, "intermediate_size": 32, "head_dim": 32}


def tokenizer():
    words = tokenizers.models.WordLevel({f"{n}": n for n in range(8)}, "0")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="0"
    )


def keep(source, folder):
    """Moves the config and the weights, and leaves the producer's other files."""
    folder.mkdir()
    for name in ("config.json", "model.safetensors"):
        (folder / name).write_bytes(next(Path(source).rglob(name)).read_bytes())


def layers(folder, leaf):
    """The stored tensors of each layer that has one called `leaf`."""
    stored = safetensors.torch.load_file(folder / "model.safetensors")
    for prefix in (name.removesuffix(leaf) for name in stored if name.endswith(f"_proj.{leaf}")):
        yield prefix, {n.removeprefix(prefix): x for n, x in stored.items() if n.startswith(prefix)}


def in_float32(parts):
    """With float32 scales, a producer's decoder rounds nothing."""
    return {name: x.float() if x.is_floating_point() else x for name, x in parts.items()}


def llm_compressor(folder, rules):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    groups = {
        name: QuantizationScheme(targets=[rf"re:.*\.{name}_proj"], **rule)
        for name, rule in rules.items()
    }
    with tempfile.TemporaryDirectory() as scratch:
        tiny_llama(**SIZES).save_pretrained(f"{scratch}/plain")
        model = transformers.AutoModelForCausalLM.from_pretrained(f"{scratch}/plain")
        oneshot(model, recipe=QuantizationModifier(config_groups=groups), processor=tokenizer())
        model.save_pretrained(f"{scratch}/packed", save_compressed=True)
        keep(f"{scratch}/packed", folder)
    written = json.loads((folder / "config.json").read_text())["quantization_config"]
    expected = {}
    for prefix, parts in layers(folder, "weight_scale"):
        target = rf"re:.*\.{prefix.split('.')[-2]}"
        (group,) = (x for x in written["config_groups"].values() if target in x["targets"])
        reader = BaseCompressor.get_value_from_registry(group["format"])
        scheme = QuantizationScheme(**group)
        expected[f"{prefix}weight"] = reader.decompress(in_float32(parts), scheme)["weight"]
    return expected


def integers(bits, group, symmetric=True, inputs=False):
    shape = {"strategy": group} if isinstance(group, str) else {"group_size": group}
    tokens = {"num_bits": 8, "strategy": "token", "dynamic": True}
    weights = {"num_bits": bits, "symmetric": symmetric, **shape}
    return {"weights": weights, "input_activations": tokens if inputs else None}


def compressed_tensors_act_order(folder):
    """Needs compressed-tensors 0.13, since later releases dropped `weight_g_idx`."""
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    args = quantization.QuantizationArgs(
        num_bits=4, group_size=32, symmetric=False, actorder="group"
    )
    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=args)
    model = torch.nn.ModuleDict({"up_proj": torch.nn.Linear(128, 12, bias=False)})
    layer = model["up_proj"].bfloat16()
    layer.weight.data = varied(12, 128)
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme})
    quantization.apply_quantization_config(model, config)
    layer.weight_g_idx.data = (torch.randperm(128) // 32).int()
    groups = layer.weight.data[:, layer.weight_g_idx.argsort()].unflatten(-1, (-1, 32))
    parameters = calculate_qparams(*groups.aminmax(dim=-1), args)
    layer.weight_scale.data, layer.weight_zero_point.data = parameters
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    compressor.compress_model(model)
    folder.mkdir()
    safetensors.torch.save_file(model.state_dict(), folder / "model.safetensors")
    compressor.update_config(folder)
    reader = compressor.quantization_compressor["pack-quantized"]
    return {"up_proj.weight": reader.decompress_weight(in_float32(layer.state_dict()), args)}


def auto_round(folder, format, sizes=SIZES, **options):
    from auto_round import AutoRound

    with tempfile.TemporaryDirectory() as scratch:
        tiny_llama(**sizes).save_pretrained(f"{scratch}/plain")
        model = transformers.AutoModelForCausalLM.from_pretrained(f"{scratch}/plain")
        shapes = {name: layer.weight.shape for name, layer in projections(model).items()}
        tool = AutoRound(model, tokenizer(), iters=0, disable_opt_rtn=True, **options)
        tool.quantize_and_save(f"{scratch}/packed", format=format)
        keep(f"{scratch}/packed", folder)
    decode = {"auto_gptq": gptq_values, "auto_awq": awq_values}[format]
    return {
        f"{prefix}weight": decode(in_float32(parts), *shapes[f"{prefix}weight"]).T
        for prefix, parts in layers(folder, "qweight")
    }


def gptq_values(parts, n, k):
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    bits, group = 32 * len(parts["qweight"]) // k, k // len(parts["scales"])
    layer = QuantLinear(bits, group, k, n, bias=False).float()
    layer.load_state_dict({name: x for name, x in parts.items() if name != "g_idx"})
    return layer(torch.eye(k))


def awq_values(parts, n, k):
    from auto_round.export.export_to_awq.utils import dequantize_gemm

    group = k // len(parts["scales"])
    return dequantize_gemm(parts["qweight"], parts["qzeros"], parts["scales"], 4, group)


def gptqmodel(folder, **settings):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    sizes = SIZES | {"hidden_size": 64, "intermediate_size": 32}
    with tempfile.TemporaryDirectory() as scratch:
        tiny_llama(**sizes).half().save_pretrained(f"{scratch}/plain")
        tokenizer().save_pretrained(f"{scratch}/plain")
        config = QuantizeConfig(
            bits=4, group_size=32, device="cpu", offload_to_disk=False, **settings
        )
        model = GPTQModel.load(f"{scratch}/plain", config)
        ids = torch.randint(1, 8, (8, 64)).tolist()
        model.quantize(
            [{"input_ids": x, "attention_mask": [1] * 64} for x in ids], backend=BACKEND.TORCH
        )
        model.save(f"{scratch}/packed")
        keep(f"{scratch}/packed", folder)
        model = GPTQModel.load(
            f"{scratch}/packed", device="cpu", backend=BACKEND.TORCH, dtype=torch.float16
        )
    found = projections(model.model)
    return {name: layer.float().dequantize_weight().T for name, layer in found.items()}


def mlx(folder):
    import mlx.core as mx
    import mlx.nn as nn
    from mlx_lm import utils
    from mlx_lm.models.switch_layers import SwitchLinear

    rules = {
        "wide": {"bits": 8, "group_size": 128},
        "narrow": {"bits": 3, "group_size": 64},
        "experts": {"bits": 4, "group_size": 32},
    }
    model = nn.Module()
    for name in ("usual", "wide", "narrow"):
        model[name] = nn.Linear(256, 5, bias=False)
    model["experts"] = SwitchLinear(128, 3, 2, bias=False)
    for name, layer in model.items():
        values = mx.array(varied(*layer.weight.shape).float().numpy())
        layer.weight = values.astype(mx.float16 if name == "wide" else mx.bfloat16)
    model, config = utils.quantize_model(
        model, {}, 64, 4, quant_predicate=lambda x, _: rules.get(x, True)
    )
    utils.save_model(folder, model)
    utils.save_config(config, folder / "config.json")

    def values(layer):
        floats = (x.astype(mx.float32) for x in (layer.scales, layer.biases))
        return mx.dequantize(layer.weight, *floats, layer.group_size, layer.bits).tolist()

    return {f"{name}.weight": torch.tensor(values(layer)) for name, layer in model.items()}


def llama_cpp(file):
    import gguf

    kinds = [
        "q4_0",
        "q4_1",
        "q8_0",
        "q4_K",
        "q5_0",
        "q5_1",
        "q5_K",
        "iq4_nl",
        "tq1_0",
        "tq2_0",
        "q6_K",
    ]
    names = [f"blk.{n}.ffn_up.weight" for n in range(len(kinds))]
    with tempfile.TemporaryDirectory() as scratch:
        writer = gguf.GGUFWriter(f"{scratch}/plain.gguf", "llama")
        writer.add_context_length(8)
        writer.add_embedding_length(512)
        writer.add_block_count(len(kinds))
        writer.add_feed_forward_length(3)
        writer.add_head_count(1)
        writer.add_layer_norm_rms_eps(1e-5)
        for name in names:
            writer.add_tensor(name, varied(3, 512).float().numpy())
        writer.add_tensor("output_norm.weight", varied(512).float().numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        pairs = zip(names, kinds, strict=True)
        rules = [x for pair in pairs for x in ("--tensor-type", "=".join(pair))]
        for arguments in (
            [*rules, f"{scratch}/plain.gguf", file, "Q4_0"],
            ["--allow-requantize", file, f"{scratch}/back.gguf", "F32"],
        ):
            subprocess.run(["llama-quantize", *arguments], check=True)
        tensors = gguf.GGUFReader(f"{scratch}/back.gguf").tensors
        return {x.name: torch.tensor(x.data) for x in tensors if x.name in names}


WRITERS = {
    "llm-compressor-packed": functools.partial(
        llm_compressor,
        rules={
            "q": integers(4, 32),
            "k": integers(4, 64, symmetric=False),
            "v": integers(8, 64),
            "o": integers(4, "channel", symmetric=False),
            "gate": integers(3, 32, symmetric=False),
            "up": integers(6, 128),
            "down": integers(4, 16),
        },
    ),
    "llm-compressor-w8a8": functools.partial(
        llm_compressor,
        rules={
            "q": integers(8, "channel", inputs=True),
            "k": integers(8, "tensor", inputs=True),
            "v": integers(8, "channel", symmetric=False, inputs=True),
            "up": integers(4, 64, inputs=True),
        },
    ),
    "compressed-tensors-act-order": compressed_tensors_act_order,
    "auto-round-gptq": functools.partial(
        auto_round,
        format="auto_gptq",
        bits=4,
        group_size=32,
        layer_config={
            "k_proj": {"bits": 8, "group_size": 64},
            "v_proj": {"sym": False, "group_size": 64},
            "o_proj": {"bits": 16},
            "gate_proj": {"bits": 3, "sym": False},
            "up_proj": {"group_size": -1},
            "down_proj": {"bits": 2},
        },
    ),
    **{
        f"auto-round-awq{suffix}": functools.partial(
            auto_round,
            format="auto_awq",
            bits=4,
            group_size=32,
            sym=bool(suffix),
            sizes=SIZES | {"hidden_size": 64},
        )
        for suffix in ("", "-symmetric")
    },
    "mlx-affine": mlx,
    "llama-cpp.gguf": llama_cpp,
    "gptqmodel-v2": functools.partial(gptqmodel, format="gptq_v2", sym=False, desc_act=False),
    "gptqmodel-act-order": functools.partial(gptqmodel, desc_act=True, act_group_aware=False),
}

if __name__ == "__main__":
    main(WRITERS)
