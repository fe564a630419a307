"""The calibration example, from a tiny model's folder to its export."""

import json
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import jax_mxmma as mx

EXAMPLES = Path(__file__).parents[2] / "examples"
WIDTH = 64
CONFIG = {
    "hidden_size": WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e4,
    "eos_token_id": 0,
}
PROJECTIONS = [f"model.layers.0.self_attn.{x}_proj.weight" for x in "qkvo"]
PROJECTIONS += [f"model.layers.0.mlp.{x}_proj.weight" for x in ("gate", "up", "down")]
GAINS = [f"model.layers.0.{x}_layernorm.weight" for x in ("input", "post_attention")]


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*options):
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr(sys, "argv", ["calibrate.py", *map(str, options)])
        runpy.run_path(str(EXAMPLES / "calibrate.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


def letter_tokenizer():
    vocabulary = {x: i for i, x in enumerate(" abcdefghijklmnopqrstuvwxyz")}
    return {"version": "1.0", "model": {"type": "BPE", "vocab": vocabulary, "merges": []}}


def test_a_folder_is_calibrated_exported_and_scored(run, rng, tmp_path):
    matrices = [*PROJECTIONS, "model.embed_tokens.weight"]
    weights = {name: np.float32(rng.normal(size=(WIDTH, WIDTH)) / 8) for name in matrices}
    weights |= {name: np.ones(WIDTH, np.float32) for name in (*GAINS, "model.norm.weight")}
    safetensors.numpy.save_file(weights, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    (tmp_path / "tokenizer.json").write_text(json.dumps(letter_tokenizer()))

    folder = tmp_path / "exported"
    output = run(folder, "--source", tmp_path, "--sequences=4", "--length=64", "--text-tokens=32")
    divergence = dict(re.findall(r"^(\w+) +[\d.]+ +([\d.]+)$", output, re.MULTILINE))
    assert float(divergence["nothing"]) == 0
    # The logits have unit variance, so a uniform guess would give about 0.5.
    assert 0 < float(divergence["projections"]) < 0.1
    assert len(re.findall(r" 256 +mxfp4 +gptq ", output)) == len(PROJECTIONS)
    exported = mx.load(folder)
    assert {name for name, x in exported.items() if isinstance(x, mx.MXArray)} == {*PROJECTIONS}
    assert exported.keys() == weights.keys() and (folder / "tokenizer.json").exists()
    np.testing.assert_array_equal(exported[matrices[-1]], weights[matrices[-1]])


@pytest.mark.parametrize("option", ["--length=0", "--texts=absent.txt", "--method=awq"])
def test_a_bad_option_is_named(option, run, tmp_path, capsys):
    with pytest.raises(SystemExit):
        run(tmp_path / "new", option)
    assert option.split("=")[0] in capsys.readouterr().err.split("error:")[1]
