"""Has each producer write a small checkpoint and dequantise it. No code of jax_mxmma takes part.

Usage: `python write.py FOLDER [NAME ...]`, with the releases that ../README.md lists. It replaces
the named checkpoints in FOLDER, or all of its own, and their entries in FOLDER/expected.npz.
"""

import json
import shutil
import sys
import types
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import transformers

TINY = {
    "vocab_size": 8,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}


def varied(*shape):
    """Random values with a different magnitude in every run of 16, and in every tensor."""
    exponents = torch.randint(-3, 3, (*shape[:-1], shape[-1] // 16)).repeat_interleave(16, -1)
    return (torch.randn(shape) * 2.0 ** (exponents - 4 * torch.rand(()))).bfloat16()


def tiny_llama(**sizes):
    config = transformers.LlamaConfig(architectures=["LlamaForCausalLM"], **TINY | sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    for layer in projections(model).values():
        layer.weight.data = varied(*layer.weight.shape)
    return model


def projections(model):
    return {f"{name}.weight": m for name, m in model.named_modules() if name.endswith("_proj")}


def compressed_tensors_mixed(folder):
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    targets = {"NVFP4A16": "[qk]|gate|up", "MXFP4A16": "v", "MXFP6A16": "o", "MXFP8A16": "down"}
    groups = {
        preset: quantization.preset_name_to_scheme(preset, [rf"re:.*\.({layers})_proj"])
        for preset, layers in targets.items()
    }
    model = tiny_llama()
    config = quantization.QuantizationConfig(config_groups=groups)
    quantization.apply_quantization_config(model, config)
    for layer in projections(model).values():
        scheme = layer.quantization_scheme.weights
        low, high = layer.weight.data.unflatten(-1, (-1, scheme.group_size)).aminmax(dim=-1)
        divisor = None
        if hasattr(layer, "weight_global_scale"):
            divisor = layer.weight_global_scale.data = generate_gparam(low.min(), high.max())
        layer.weight_scale.data.copy_(calculate_qparams(low, high, scheme, divisor)[0])
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {name: layer.weight for name, layer in projections(model).items()}


def compress(folder, model, targets):
    """Saves `model` with presets for the layers in `targets`; returns the decompressed weights."""
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization import utils

    groups = {
        preset: quantization.preset_name_to_scheme(preset, [rf"re:.*\.({layers})_proj"])
        for preset, layers in targets.items()
    }
    config = quantization.QuantizationConfig(config_groups=groups)
    quantization.apply_quantization_config(model, config)
    layers = {n: m for n, m in projections(model).items() if hasattr(m, "quantization_scheme")}
    for layer in layers.values():
        scheme, (n, k) = layer.quantization_scheme.weights, layer.weight.shape
        rows = n if scheme.strategy == "tensor" else 1
        block = scheme.block_structure or (rows, scheme.group_size or k)
        magnitudes = layer.weight.data.abs()[None]
        high = torch.nn.functional.max_pool2d(magnitudes, block, ceil_mode=True)
        high, divisor = high.reshape(layer.weight_scale.shape), None
        if hasattr(layer, "weight_global_scale"):
            divisor = utils.generate_gparam(-high.max(), high.max())
            layer.weight_global_scale.data = divisor
        layer.weight_scale.data.copy_(utils.calculate_qparams(-high, high, scheme, divisor)[0])
        if hasattr(layer, "input_scale"):
            layer.input_scale.data.fill_(0.25)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    stored = {name: tensor.contiguous().clone() for name, tensor in model.state_dict().items()}
    safetensors.torch.save_file(stored, folder / "model.safetensors")
    (folder / "config.json").write_text("{}")
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {name: layer.weight for name, layer in layers.items()}


def modules(shapes):
    """A model that is nothing but linear layers of these names and shapes."""
    model = torch.nn.Module()
    for name, (n, k) in shapes.items():
        parent, (*path, leaf) = model, name.split(".")
        for part in path:
            if not hasattr(parent, part):
                parent.add_module(part, torch.nn.Module())
            parent = getattr(parent, part)
        parent.add_module(leaf, torch.nn.Linear(k, n, bias=False, dtype=torch.bfloat16))
        getattr(parent, leaf).weight.data = varied(n, k)
    model.register_buffer("norm", varied(16))
    return model


def compressed_tensors_fp8(folder):
    folder.mkdir()
    shapes = {"q": (4, 32), "k": (4, 32), "v": (4, 32), "up": (130, 256)}
    model = modules({f"model.{name}_proj": shape for name, shape in shapes.items()})
    targets = {"FP8": "q", "FP8_DYNAMIC": "k", "NVFP4A16": "v", "FP8_BLOCK": "up"}
    return compress(folder, model, targets)


def compressed_tensors_experts(folder):
    from compressed_tensors.entrypoints.convert.converters import MoEExpertPacker

    folder.mkdir()
    # With 72 rows each, gate and up have a block each, as their 144 joined rows would have two.
    shapes = {"a": (4, 32), "b": (4, 32), "c": (72, 128)}
    layer = "{}.experts.{}.{}_proj".format
    model = modules(
        {
            layer(f"model.{name}", expert, half): shape
            for name, shape in shapes.items()
            for expert in range(1 if name == "c" else 3)
            for half in ("gate", "up")
        }
    )
    targets = {"NVFP4A16": "a", "FP8": "b", "FP8_BLOCK": "c"}
    apart = compress(folder, model, {p: rf"{name}\.experts.*" for p, name in targets.items()})
    stored = safetensors.torch.load_file(folder / "model.safetensors")
    packed = MoEExpertPacker.from_pretrained(folder).process(stored)
    safetensors.torch.save_file(packed, folder / "model.safetensors")
    return {
        f"model.{name}.experts.gate_up_proj.weight": torch.stack(
            [w for key, w in apart.items() if key.startswith(f"model.{name}.")]
        ).reshape(-1, 2 * n, k)
        for name, (n, k) in shapes.items()
    }


def transformers_fp8(folder):
    """DeepSeek-V3's layout, with float32 scales and with V4's E8M0 ones."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    tensors, expected = {"norm.weight": varied(16)}, {}
    layers = {
        "float.weight": ((256, 128), {}),
        "ue8m0.weight": ((128, 128), {"scale_fmt": "ue8m0"}),
    }
    for name, (shape, options) in layers.items():
        config = transformers.FineGrainedFP8Config(**options)
        quantizer = types.SimpleNamespace(quantization_config=config)
        # Rows are repeated so that the files compress.
        values = varied(shape[0] // 16, shape[1]).repeat_interleave(16, 0)
        stored = Fp8Quantize(quantizer).convert({name: values})
        expected[name] = Fp8Dequantize(quantizer)._dequantize_one(*stored.values(), torch.float32)
        tensors |= stored
    folder.mkdir()
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    config = {"quantization_config": transformers.FineGrainedFP8Config().to_dict()}
    (folder / "config.json").write_text(json.dumps(config))
    return expected


def quark(folder, default, layers, cached):
    from quark.torch import ModelQuantizer, export_safetensors
    from quark.torch.quantization.config import config

    def layer_config(element):
        spec = getattr(config, f"OCP_MX{element}Spec")(ch_axis=-1, is_dynamic=False)
        return config.QLayerConfig(weight=spec.to_quantization_spec())

    quantizer = ModelQuantizer(
        config.QConfig(
            global_quant_config=layer_config(default),
            layer_quant_config={pattern: layer_config(name) for pattern, name in layers.items()},
            kv_cache_quant_config={pattern: layer_config(name) for pattern, name in cached.items()},
            exclude=["lm_head"],
        )
    )
    model = quantizer.freeze(quantizer.quantize_model(tiny_llama()))
    frozen = {name: layer.weight.clone() for name, layer in projections(model).items()}
    export_safetensors(model, folder)
    return frozen


def quark_mxfp4(folder):
    return quark(folder, "FP4", {}, {})


def quark_mixed(folder):
    layers = {"*.q_proj": "FP4", "*.mlp.*": "FP6E3M2", "model.layers.0.mlp.up_proj": "FP6E2M3"}
    return quark(folder, "FP6E2M3", layers, {"*.k_proj": "FP6E3M2"})


def quark_others(folder):
    from quark.torch import ModelQuantizer, export_safetensors
    from quark.torch.quantization.config import config
    from quark.torch.quantization.config.type import Dtype
    from quark.torch.utils import create_pack_method

    def mx_type(element):
        return config.QTensorConfig(
            dtype=Dtype.mx,
            mx_element_dtype=element,
            ch_axis=-1,
            group_size=32,
            is_dynamic=True,
            scale_calculation_mode="even",
        )

    static = {"is_dynamic": False}
    by_tensor = config.FP8E4M3PerTensorSpec(observer_method="min_max", **static)
    specs = {
        "q": by_tensor,
        "k": config.FP8E4M3PerChannelSpec(ch_axis=0, **static),
        "gate": config.ScaleQuantSpec(
            config.FP4PerGroupSpec(ch_axis=-1, group_size=16, **static), by_tensor
        ),
    }
    specs = {name: spec.to_quantization_spec() for name, spec in specs.items()}
    specs |= {"up": mx_type(Dtype.fp4), "down": mx_type(Dtype.fp6_e2m3)}
    specs["v"] = mx_type(Dtype.fp6_e3m2)
    rules = {f"*.{name}_proj": config.QLayerConfig(weight=spec) for name, spec in specs.items()}
    quantizer = ModelQuantizer(
        config.QConfig(rules["*.q_proj"], layer_quant_config=rules, exclude=["lm_head"])
    )
    model = quantizer.freeze(quantizer.quantize_model(tiny_llama()))
    frozen = {name: layer.weight.clone() for name, layer in projections(model).items()}
    export_safetensors(model, folder)
    stored = safetensors.torch.load_file(folder / "model.safetensors")
    # Freezing leaves NVFP4 and the `mx` type unrounded, so Quark unpacks what it stored.
    for name, original in frozen.items():
        spec = specs.get(name.split(".")[-2].removesuffix("_proj"))
        if getattr(spec, "dtype", None) == Dtype.mx:
            scale = stored[f"{name}_scale"].reshape(-1, 1)
            blocks = torch.cat([scale, stored[name].reshape(len(scale), -1)], 1)
            method = create_pack_method(None, "mx", spec.mx_element_dtype.value)
            unpacked = method.unpack(blocks, True)
            frozen[name] = (unpacked[:, :1] * unpacked[:, 1:]).reshape(original.shape)
        elif isinstance(spec, list):
            scale = stored[f"{name}_scale"].float() * stored[f"{name}_scale_2"].float()
            elements = create_pack_method(None, "fp4").unpack(stored[name], True)
            frozen[name] = elements * scale.repeat_interleave(16, -1)
        assert (frozen[name] - original).norm() < 0.2 * original.norm()
    return frozen


def modelopt_export(folder, model, formats):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    rules = [{"quantizer_name": "*", "enable": False}]
    for pattern, format in formats.items():
        preset = getattr(mtq, format if format.endswith("CFG") else f"{format}_DEFAULT_CFG")
        preset = preset["quant_cfg"]
        (rule,) = (rule for rule in preset if rule["quantizer_name"] == "*weight_quantizer")
        rules.append(rule | {"quantizer_name": f"{pattern}*weight_quantizer"})
    mtq.quantize(model, {"quant_cfg": rules, "algorithm": "max"})
    # Simulated rounding needs CUDA, and the export's trial run of the model can do without it.
    for module in model.modules():
        if isinstance(module, mtq.nn.TensorQuantizer):
            module.disable_quant()
    export_hf_checkpoint(model, export_dir=folder)
    return safetensors.torch.load_file(folder / "model.safetensors")


def modelopt_dequantize(format, original, data, scale, multiplier):
    from modelopt.torch.quantization import qtensor

    values = getattr(qtensor, f"{format}QTensor")(original.shape, torch.float32, data).dequantize(
        scale=scale, double_scale=multiplier, block_sizes={-1: 16 if format == "NVFP4" else 32}
    )
    # We chose which stored tensor plays which part, so see that the weight came back.
    assert (values - original).norm() < 0.2 * original.norm()
    return values


def modelopt_mixed(folder, others=(("self_attn.o_proj", "MXFP8"), ("mlp.down_proj", "MXFP4"))):
    model, others = tiny_llama(), {f"model.layers.0.{name}": format for name, format in others}
    originals = {name: layer.weight.float() for name, layer in projections(model).items()}
    stored = modelopt_export(folder, model, {"*_proj": "NVFP4"} | others)
    return {
        name: modelopt_dequantize(
            others.get(name.removesuffix(".weight"), "NVFP4"),
            original,
            *(stored.get(name + suffix) for suffix in ("", "_scale", "_scale_2")),
        )
        for name, original in originals.items()
    }


def modelopt_nvfp4(folder):
    return modelopt_mixed(folder, others=())


def modelopt_fp8(folder):
    from modelopt.torch.quantization.qtensor import FP8QTensor

    model = tiny_llama(hidden_size=128, intermediate_size=256, head_dim=16)
    originals = {name: layer.weight.float() for name, layer in projections(model).items()}
    formats = {
        "*q_proj": "FP8",
        "*k_proj": "FP8_PER_CHANNEL_PER_TOKEN_CFG",
        "*down_proj": "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG",
    }
    stored, expected = modelopt_export(folder, model, formats), {}
    for name, original in originals.items():
        if (scale := stored.get(f"{name}_scale")) is None:
            del stored[name]  # To keep the file small.
            continue
        blocks = {-1: 128, -2: 128} if "down" in name else None
        scale = scale.reshape(1, 2) if blocks else scale.reshape(-1, 1)
        weight = FP8QTensor(original.shape, torch.float32, stored[name])
        expected[name] = weight.dequantize(scale=scale, block_sizes=blocks)
        assert (expected[name] - original).norm() < 0.05 * original.norm()
    safetensors.torch.save_file(stored, folder / "model.safetensors")
    return expected


def modelopt_swizzled(folder):
    """As its export of diffusion models leaves a file, with padding and swizzling asked for."""
    from modelopt.torch.export.unified_export_hf import _postprocess_safetensors
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    tensors, expected = {"norm.weight": varied(16)}, {}
    for name, shape in {"whole.weight": (128, 256), "padded.weight": (16, 96)}.items():
        original = varied(*shape).float()
        data, scale, multiplier = NVFP4QTensor.quantize(original, 16)
        parts = (data._quantized_data, scale, multiplier)
        tensors |= dict(zip((name, f"{name}_scale", f"{name}_scale_2"), parts, strict=True))
        expected[name] = modelopt_dequantize("NVFP4", original, *parts)
    folder.mkdir()
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    config = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    options = {"padding_strategy": "row_col", "enable_swizzle_layout": True}
    _postprocess_safetensors(folder, hf_quant_config=config, **options)
    return expected


def mlx(folder):
    import mlx.core as mx
    import mlx.nn as nn
    from mlx_lm import utils
    from mlx_lm.models.switch_layers import SwitchLinear

    rules = {mode: {"mode": mode} for mode in ("mxfp8", "nvfp4")}
    rules["mxfp8"] |= {"bits": 8, "group_size": 32}
    rules["nvfp4"] |= {"bits": 4, "group_size": 16}
    rules |= {f"affine{bits}": {"bits": bits, "group_size": 32} for bits in (2, 3, 4, 5, 6, 8)}
    model = nn.Module()
    for name in ("mxfp4", *rules):
        model[name] = nn.Linear(64, 3)
    model["experts"], rules["experts"] = SwitchLinear(64, 3, 2), rules["nvfp4"]
    for layer in model.values():
        layer.weight = mx.array(varied(*layer.weight.shape).float().numpy())
    model, config = utils.quantize_model(
        model,
        {},
        32,
        4,
        "mxfp4",
        global_scale=True,
        quant_predicate=lambda x, _: rules.get(x, True),
    )
    utils.save_model(folder, model)
    utils.save_config(config, folder / "config.json")

    def values(layer, index):
        parts = (layer[part][index] for part in ("weight", "scales", "biases") if part in layer)
        extra = {"global_scale": layer.global_scale[index]} if "global_scale" in layer else {}
        options = {key: getattr(layer, key) for key in ("group_size", "bits", "mode")}
        return torch.tensor(mx.dequantize(*parts, **options, **extra, dtype=mx.float32).tolist())

    expected = {f"{name}.weight": values(model[name], ...) for name in model if name != "experts"}
    return expected | {"experts.weight": torch.stack([values(model.experts, n) for n in (0, 1)])}


def modelopt_experts(folder):
    config = transformers.GptOssConfig(
        architectures=["GptOssForCausalLM"],
        num_key_value_heads=1,
        head_dim=8,
        num_local_experts=2,
        num_experts_per_tok=1,
        **TINY | {"intermediate_size": 48},
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    originals = {}
    for name, stack in model.named_parameters():
        if name.endswith("_proj"):
            stack.data = varied(*stack.mT.shape).mT.contiguous()
            originals[name] = stack.mT.float()
    stored = modelopt_export(folder, model, {"*experts": "NVFP4"})
    return {
        name: modelopt_dequantize(
            "NVFP4",
            original,
            stored[name].mT,
            stored[f"{name}_weight_scale"].mT,
            stored[f"{name}_weight_scale_2"],
        )
        for name, original in originals.items()
    }


def torchao(file):
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict

    def nvfp4(x, **options):
        largest = x.abs().amax((1, 2), keepdim=True) if x.ndim == 3 else x.abs().max()
        multiplier = per_tensor_amax_to_scale(largest)
        return NVFP4Tensor.to_nvfp4(x, per_tensor_scale=multiplier, **options)

    elements = {
        "mxfp4": torch.float4_e2m1fn_x2,
        "mxfp6_e2m3": "fp6_e2m3",
        "mxfp6_e3m2": "fp6_e3m2",
        "mxfp8_e4m3": torch.float8_e4m3fn,
        "mxfp8_e5m2": torch.float8_e5m2,
    }
    swizzled = {"is_swizzled_scales": True}
    layers = {name: MXTensor.to_mx(varied(5, 96), dtype) for name, dtype in elements.items()} | {
        "mxfp4.swizzled": MXTensor.to_mx(varied(130, 160), elements["mxfp4"], **swizzled),
        "nvfp4": nvfp4(varied(5, 48), act_per_tensor_scale=torch.tensor(0.25)),
        "nvfp4.unscaled": NVFP4Tensor.to_nvfp4(varied(5, 48)),
        "nvfp4.swizzled": nvfp4(varied(37, 80), **swizzled),
        "nvfp4.experts": nvfp4(varied(2, 128, 16), **swizzled),
    }
    weights = {f"{name}.weight": weight for name, weight in layers.items()}
    tensors, metadata = flatten_tensor_state_dict(weights | {"mxfp4.bias": varied(16)[:5]})
    safetensors.torch.save_file(tensors, file, metadata)
    return {name: weight.dequantize(torch.float32) for name, weight in weights.items()}


def torchao_fp8(file):
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict
    from torchao.quantization import Float8Tensor, PerBlock, PerRow, PerTensor

    layers = {"tensor": PerTensor(), "row": PerRow(), "block": PerBlock([1, 128])}
    weights = {
        f"{name}.weight": Float8Tensor.from_hp(varied(3, 256), granularity=granularity)
        for name, granularity in layers.items()
    }
    tensors, metadata = flatten_tensor_state_dict(weights | {"row.bias": varied(16)[:3]})
    safetensors.torch.save_file(tensors, file, metadata)
    return {name: weight.dequantize(torch.float32) for name, weight in weights.items()}


def random_experts(folder, names, separator):
    """gpt-oss publishes readers and no writer, so these are random bytes under its names."""
    tensors = {}
    for name, shape in zip(names, [(3, 8, 3), (3, 6, 1)], strict=True):
        tensors[f"{name}{separator}blocks"] = torch.randint(256, (*shape, 16)).byte()
        tensors[f"{name}{separator}scales"] = torch.randint(115, 135, shape).byte()
        tensors[name.removesuffix("_weight") + "_bias"] = torch.randn(shape[:2]).bfloat16()
    folder.mkdir()
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    return tensors


def gpt_oss_original(folder):
    from gpt_oss.torch.weights import Checkpoint

    names = ["block.0.mlp.mlp1_weight", "block.0.mlp.mlp2_weight"]
    random_experts(folder, names, ".")
    return {name: Checkpoint(str(folder), torch.device("cpu")).get(name) for name in names}


def gpt_oss_hf(folder):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors as decode

    names = [f"model.layers.0.mlp.experts.{name}_proj" for name in ("gate_up", "down")]
    stored = random_experts(folder, names, "_")
    config = {"quantization_config": transformers.Mxfp4Config().to_dict()}
    (folder / "config.json").write_text(json.dumps(config))
    return {name: decode(stored[f"{name}_blocks"], stored[f"{name}_scales"]).mT for name in names}


WRITERS = {
    "compressed-tensors-mixed": compressed_tensors_mixed,
    "gpt-oss-hf": gpt_oss_hf,
    "gpt-oss-original": gpt_oss_original,
    "modelopt-experts": modelopt_experts,
    "modelopt-mixed": modelopt_mixed,
    "modelopt-nvfp4": modelopt_nvfp4,
    "quark-mixed": quark_mixed,
    "quark-mxfp4": quark_mxfp4,
    "torchao.safetensors": torchao,
    "compressed-tensors-fp8": compressed_tensors_fp8,
    "compressed-tensors-experts": compressed_tensors_experts,
    "transformers-fp8": transformers_fp8,
    "modelopt-fp8": modelopt_fp8,
    "modelopt-swizzled": modelopt_swizzled,
    "mlx": mlx,
    "torchao-fp8.safetensors": torchao_fp8,
    "quark-others": quark_others,
}


def main(writers):
    root, chosen = Path(sys.argv[1]), sys.argv[2:] or writers
    with np.load(root / "expected.npz") as kept:
        expected = {key: kept[key] for key in kept if key.split("/")[0] not in chosen}
    for seed, (source, write) in enumerate(writers.items()):
        if source not in chosen:
            continue
        torch.manual_seed(seed)
        if (root / source).is_dir():
            shutil.rmtree(root / source)
        for name, values in write(root / source).items():
            expected[f"{source}/{name}"] = values.detach().float().numpy()
    np.savez_compressed(root / "expected.npz", **expected)


if __name__ == "__main__":
    main(WRITERS)
