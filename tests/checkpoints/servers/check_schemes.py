"""vLLM and SGLang give each layer of an export its scheme, and fill it from the tensors."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import tiny_models as tiny

import jax_mxmma as mx

KINDS = tiny.DENSE + tiny.MULTIMODAL + tiny.EXPERTS
ROUNDED = ("mxfp8", "fp8_128x128")
CASES = [(kind, format, False) for kind in KINDS for format in (*tiny.FORMATS, "mixed")]
CASES += [(kind, format, True) for kind in KINDS for format in (*ROUNDED, "fp8_row")]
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


def folder_of(root, case):
    return root / "-".join(map(str, case))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("exports")
    for kind, format, round_inputs in CASES:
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
    # vLLM makes room for the input scales of weight-only NVFP4 experts too.
    assert [x for x in result["unfilled"] if not x.endswith("input_global_scale")] == []
    tensors = tiny.quantized(*case[:2])
    formats = {
        place(n): x.format if isinstance(x, mx.MXArray) else None for n, x in tensors.items()
    }
    assert len(result["schemes"]) >= 8
    for layer, scheme in result["schemes"].items():
        assert re.search(SCHEMES.get(format_of(layer, formats), r"\dfp8"), scheme.lower()), layer
