"""vLLM and SGLang give each layer of an export its scheme, and fill it from the tensors."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import tiny_models as tiny
import torch
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

import jax_mxmma as mx

KINDS = tiny.DENSE + tiny.MULTIMODAL + tiny.EXPERTS
ROUNDED = ("mxfp8", "fp8_128x128")
CASES = [(kind, format, False) for kind in KINDS for format in (*tiny.FORMATS, "mixed")]
CASES += [(kind, format, True) for kind in KINDS for format in (*ROUNDED, "fp8_row")]
INTEGERS = [(kind, format, False) for kind in KINDS for format in tiny.INTEGER_CASES]
INTEGERS += [(kind, "int8_row", True) for kind in KINDS]
CASES += INTEGERS
CASES += [(kind, "last_experts", False) for kind in tiny.EXPERTS]
CASES += [
    ("gpt_oss", "mxfp4", False),
    ("gemma4_text", "fp8_row", False),
    ("gemma4_text", "nvfp4", False),
]
# A stored layer that is part of each layer which servers join or rename.
PARTS = {
    "qkv_proj": ["q_proj"],
    "gate_up_proj": ["gate_proj"],
    "fused_qkv_a_proj": ["q_a_proj"],
    "fused_qkv_a_proj_with_mqa": ["q_a_proj"],
    "experts": ["experts.0.gate_proj", "experts.0.w1", "experts.down_proj"],
    "proj": ["o_proj", "out_proj"],
}
# What the name of each format's scheme holds, in lower case.
SCHEMES = {"mxfp4": "mxfp4", "nvfp4": r"(\d|nv)fp4", "mxfp8_e4m3": "mxfp8", None: "unquantized"}
# What servers make room for and need not fill: the input scales of weight-only NVFP4 experts, and
# the order of integer experts' inputs.
UNUSED = re.compile(r"input_global_scale|g_idx")


def folder_of(root, case):
    return root / "-".join(map(str, case))


@pytest.fixture(scope="module")
def root(request, tmp_path_factory):
    """The exports of the selected cases, each with what the servers made of it."""
    root = tmp_path_factory.mktemp("exports")
    selected = {x.callspec.params["case"] for x in request.session.items if x.path == request.path}
    for kind, format, round_inputs in selected:
        folder = folder_of(root, (kind, format, round_inputs))
        tiny.export(folder, kind, tiny.quantized(kind, format), round_inputs=round_inputs)
    for server in ("vllm", "sglang"):
        script = Path(__file__).with_name("build_layers.py")
        subprocess.run([sys.executable, script, server, *root.iterdir()], check=True)
    return root


def place(name):
    """A layer's tower, and its name from the block's number on, less what servers change."""
    name = re.sub(r"\.(weight|routed_experts)$", "", name)
    name = re.sub(
        r"\.(moe|mlp|block_sparse_moe|feed_forward|self_attn|attn|attention)\.", ".", name
    )
    name = name.replace("experts._shared_experts._layer.", "").replace(
        "shared_experts", "shared_expert"
    )
    block = re.search(r"\.\d+\..*", name)
    return "vision" in name, block[0] if block else f".{name.rpartition('.')[2]}"


def format_of(layer, formats):
    is_vision, name = place(layer)
    start, _, last = name.rpartition(".")
    found = [(is_vision, f"{start}.{part}") for part in (last, *PARTS.get(last, ()))]
    if start:
        return formats[next(x for x in found if x in formats)]
    return formats.get(found[0])  # A tied head has no tensor.


def sglang_refuses(kind, format, round_inputs):
    """The manual's table has these."""
    has_experts = kind in tiny.EXPERTS
    if format in ROUNDED:
        return not round_inputs or (has_experts and format == "mxfp8")
    if format in tiny.INTEGER_CASES:
        if has_experts and (round_inputs or format.startswith("uint")):
            return True
        # It narrows float32 scales only in joined layers and in those that it splits along K.
        if format.endswith("row") and not round_inputs:
            return kind in ("gemma3", "deepseek_v3")
        return (kind, format) == ("deepseek_v3", "mixed_integers")
    if kind == "deepseek_v3":
        return format not in ("fp8_row", "last_experts")
    return has_experts and format == "mxfp4"


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case)))
@pytest.mark.parametrize("server", ["vllm", "sglang"])
def test_every_layer(server, case, root):
    result = json.loads((folder_of(root, case) / f"{server}.json").read_text())
    if server == "sglang" and sglang_refuses(*case):
        # It may skip MXFP4 experts with no error.
        assert "error" in result or (case[1] == "mxfp4" and result["unfilled"])
        return
    assert "error" not in result, result["error"]
    assert [x for x in result["unfilled"] if not UNUSED.search(x)] == []
    tensors = tiny.quantized(*case[:2])
    formats = {
        place(n): x.format if isinstance(x, mx.MXArray) else None for n, x in tensors.items()
    }
    assert len(result["schemes"]) >= 8
    for layer, scheme in result["schemes"].items():
        format = format_of(layer, formats)
        usual = r"\dfp8" if "int" not in str(format) else "w8a8int8" if case[2] else "wna16"
        assert re.search(SCHEMES.get(format, usual), scheme.lower()), layer


def values(parameters, prefix, bits, is_transposed):
    """The matrix in a server's parameters, or that of its last expert, by compressed-tensors."""
    found = (parameters.get(f"{prefix}weight{x}") for x in ("", "_packed", "_scale", "_zero_point"))
    codes, packed, scale, zero = (
        x if x is None or x.ndim == 2 else x[-1].T if is_transposed else x[-1] for x in found
    )
    if codes is None:
        codes = unpack_from_int32(packed, bits, (len(packed), packed.shape[1] * 32 // bits))
    zero = (
        0 if zero is None else unpack_from_int32(zero, bits, scale.shape, packed_dim=0)[..., None]
    )
    groups = codes.reshape(*scale.shape, -1).to(torch.int32) - zero
    return (groups * scale.float()[..., None]).flatten(1).numpy()


@pytest.mark.parametrize(
    "case",
    [case for case in INTEGERS if case[0] in ("llama", "qwen3_moe")],
    ids=lambda case: "-".join(map(str, case)),
)
@pytest.mark.parametrize("server", ["vllm", "sglang"])
def test_joined_integers_keep_their_values(server, case, root):
    """Weight-only layers hold their scales in the model's type, which rounds those of another."""
    kind, format, round_inputs = case
    if server == "sglang" and sglang_refuses(*case):
        pytest.skip("test_every_layer expects its error")
    parameters = safetensors.torch.load_file(folder_of(root, case) / f"{server}.parameters")
    experts = "mlp.experts." + "routed_experts." * (server == "vllm")
    sets = {"self_attn.qkv_proj.": [f"self_attn.{x}_proj" for x in "qkv"]}
    if kind == "llama":
        sets["mlp.gate_up_proj."] = ["mlp.gate_proj", "mlp.up_proj"]
    else:
        sets[f"{experts}w13_"] = ["mlp.experts.3.gate_proj", "mlp.experts.3.up_proj"]
        sets[f"{experts}w2_"] = ["mlp.experts.3.down_proj"]
    tensors = tiny.quantized(kind, format)
    for prefix, layers in sets.items():
        parts = [tensors[f"model.layers.0.{layer}.weight"] for layer in layers]
        bits = 4 if "int4" in parts[0].format else 8
        is_exact = round_inputs or parts[0].scale.dtype == "bfloat16"
        np.testing.assert_allclose(
            values(parameters, f"model.layers.0.{prefix}", bits, server == "sglang"),
            np.concatenate([mx.dequantize(q, dtype="float32") for q in parts]),
            rtol=0 if is_exact else 2**-8,
        )
