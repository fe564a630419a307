"""gpt-oss is exported in its own layout."""

import json

import numpy as np
import pytest
import safetensors.numpy
from exported import ONES, Exported, weight

import jax_mxmma as mx

GATE_UP, DOWN = (f"model.layers.0.mlp.experts.{x}_proj" for x in ("gate_up", "down"))


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_checkpoint_comes_back_byte_for_byte(is_transposed, rng, tmp_path):
    theirs = {"model.layers.0.mlp.router.weight": ONES}
    for name, rows, blocks in ((GATE_UP, 192, 2), (DOWN, 64, 3)):
        theirs[f"{name}_blocks"] = rng.integers(0, 256, (3, rows, blocks, 16), np.uint8)
        theirs[f"{name}_scales"] = rng.integers(110, 130, (3, rows, blocks), np.uint8)
        theirs[f"{name}_bias"] = np.float32(rng.normal(size=(3, rows)))
    config = {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}
    safetensors.numpy.save_file(theirs, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config))

    tensors = mx.load(tmp_path)
    if is_transposed:  # As transformers holds them.
        tensors |= {name: tensors[name].mT for name in (GATE_UP, DOWN)}
    out = Exported(tmp_path / "again", tensors, **config)
    assert out.quantization["quant_method"] == "mxfp4" and out.stored.keys() == theirs.keys()
    for name, x in theirs.items():
        np.testing.assert_array_equal(out.stored[name], x, strict=True)


@pytest.mark.parametrize(
    ("name", "tensor", "model_type", "message"),
    [
        (DOWN, weight("nvfp4", 2, 64, 32), "gpt_oss", "expected a plain array or mxfp4"),
        (DOWN, weight("mxfp4", 2, 32, 64), "gpt_oss", "its bias shows to be the outputs"),
        (GATE_UP, ONES[None], "gpt_oss", "is plain; expected every experts"),
        ("q_proj.weight", weight("mxfp4", 4, 32), "gpt_oss", "all else plain"),
        (DOWN, weight("mxfp4", 2, 64, 32), "other", "model_type 'other'; expected 'gpt_oss'"),
    ],
)
def test_what_its_layout_cannot_hold_is_refused(name, tensor, model_type, message, tmp_path):
    tensors = {DOWN: weight("mxfp4", 2, 64, 32), f"{DOWN}_bias": np.ones((2, 64), np.float32)}
    with pytest.raises(ValueError, match=rf"tensors\['{name}'\].*{message}"):
        mx.export(tmp_path, tensors | {name: tensor}, config={"model_type": model_type})
