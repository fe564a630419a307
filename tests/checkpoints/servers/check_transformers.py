"""transformers' logits for an export are those of the values that were exported."""

import pytest
import tiny_models as tiny
import torch

import jax_mxmma as mx

FORMATS = (*tiny.FORMATS, "mixed", *tiny.INTEGER_CASES)


def distances(folder, kind, tensors):
    """From the float32 logits of the expanded model: in float32, and in its default type."""
    tiny.save_expanded(folder / "plain", kind, tensors)
    tiny.export(folder / "export", kind, tensors)
    expected = tiny.logits(folder / "plain", kind)
    found = (tiny.logits(folder / "export", kind, x) for x in (torch.float32, torch.bfloat16))
    return [tiny.distance(x, expected) for x in found]


def assert_served(folder, kind, tensors, limit=1e-6):
    exact, usual = distances(folder, kind, tensors)
    print(f"{exact:.1e} in float32, {usual:.1e} in bfloat16")
    assert exact < limit and usual < 2e-2


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kind", tiny.DENSE + tiny.MULTIMODAL)
def test_dense_layers(kind, format, tmp_path):
    tensors = tiny.quantized(kind, format)
    if kind == "gemma3" and "fp8" not in format and format not in tiny.MIXTURES:
        with pytest.raises(AttributeError, match="no attribute 'weight'"):
            distances(tmp_path, kind, tensors)
        tensors |= {name: x for name, x in tiny.checkpoint(kind)[0].items() if "vision" in name}
        tmp_path = tmp_path / "with a plain tower"
    assert_served(tmp_path, kind, tensors)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kind", tiny.EXPERTS)
def test_experts(kind, format, tmp_path):
    """The faults here are transformers' own, and are in the manual's table."""
    tensors = tiny.quantized(kind, format)
    if format == "nvfp4":
        assert min(distances(tmp_path, kind, tensors)) > 0.5
    elif format in ("mxfp8", "fp8_128x128") or format.startswith("uint"):
        with pytest.raises(RuntimeError, match="conversion of the weights"):
            distances(tmp_path, kind, tensors)
    else:
        # It expands integer experts in the type of their scales, whatever the model's is.
        is_rounded = format in ("int4_1x32", "float16_scales", "mixed_integers")
        assert_served(tmp_path, kind, tensors, 4e-3 if is_rounded else 1e-6)


def test_int8_inputs(tmp_path):
    """Rounded inputs move the logits a little. It cannot read experts in this layout."""
    tensors = tiny.quantized("llama", "int8_row")
    tiny.save_expanded(tmp_path / "plain", "llama", tensors)
    tiny.export(tmp_path / "export", "llama", tensors, round_inputs=True)
    found, plain = (tiny.logits(tmp_path / name, "llama") for name in ("export", "plain"))
    assert 1e-3 < tiny.distance(found, plain) < 3e-2

    tensors = tiny.quantized("qwen3_moe", "int8_row")
    tiny.export(tmp_path / "experts", "qwen3_moe", tensors, round_inputs=True)
    with pytest.raises(RuntimeError, match="conversion of the weights"):
        tiny.logits(tmp_path / "experts", "qwen3_moe")


@pytest.mark.parametrize("format", [*tiny.FORMATS, "int4_1x32", "uint4_1x128"])
def test_experts_that_are_linear_layers(format, tmp_path):
    """Llama 4's are stored as `[experts, in, out]`, and round their inputs if told to."""
    tensors, _ = tiny.checkpoint("llama4_text")
    tensors, _ = mx.quantize_tree(tensors, format, match="*.experts.*", axis=-2)
    limit = 3e-2 if format.startswith("fp8") else 1e-6
    assert distances(tmp_path, "llama4_text", tensors)[0] < limit


def test_experts_that_it_expects_stacked_are_reported_missing(tmp_path):
    with pytest.raises(AssertionError, match="missing_keys"):
        distances(tmp_path, "gemma4_text", tiny.quantized("gemma4_text", "fp8_row"))


def test_gpt_oss(tmp_path):
    assert distances(tmp_path, "gpt_oss", tiny.quantized("gpt_oss", "mxfp4"))[0] < 1e-6
