"""The LoRA example on a tiny random model: it learns, resumes exactly, and exports the result."""

import contextlib
import io
import json
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from test_calibrate_example import CONFIG, EXAMPLES, GAINS, PROJECTIONS, WIDTH, letter_tokenizer

import jax_mxmma as mx

# An epoch has 11 steps, so the run is stopped in the first and ends in the second.
OPTIONS = ["--steps=16", "--save-every=4", "--batch=4", "--length=16", "--rank=4"]


def run(folder, source, *options):
    """The held-out losses that it prints."""
    options = [folder, "--source", source, "--text", source / "text.txt", *OPTIONS, *options]
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as output:
        patch.syspath_prepend(EXAMPLES)
        patch.setattr(sys, "argv", ["lora.py", *map(str, options)])
        runpy.run_path(str(EXAMPLES / "lora.py"), run_name="__main__")
    return [float(x) for x in re.findall(r": ([\d.]+)$", output.getvalue(), re.MULTILINE)]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("source"), np.random.default_rng(0)
    matrices = [*PROJECTIONS, "model.embed_tokens.weight"]
    weights = {name: np.float32(rng.normal(size=(WIDTH, WIDTH)) / 8) for name in matrices}
    weights |= {name: np.ones(WIDTH, np.float32) for name in (*GAINS, "model.norm.weight")}
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    config = CONFIG | {"model_type": "llama", "tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(letter_tokenizer()))
    (folder / "text.txt").write_text(" ".join(rng.choice(["block", "scale", "round"], 145)))
    return folder


@pytest.fixture(scope="module")
def unbroken(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return folder, run(folder, source)


def test_the_export_keeps_what_was_learnt(unbroken, source):
    folder, (before, after, exported) = unbroken
    assert after < before - 0.5 and exported == pytest.approx(after, abs=0.02)
    weights, original = mx.load(folder / "model"), mx.load(source)
    assert weights.keys() == original.keys()
    assert {name for name, x in weights.items() if isinstance(x, mx.MXArray)} == {*PROJECTIONS}
    assert json.loads((folder / "model" / "tokenizer.json").read_bytes()) == letter_tokenizer()


def test_a_run_that_is_stopped_while_saving_ends_as_an_unbroken_one(unbroken, source, tmp_path):
    replace, saves = Path.replace, []

    def stop_the_third(draft, path):
        saves.append(path)
        if len(saves) == 3:
            raise KeyboardInterrupt
        return replace(draft, path)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "replace", stop_the_third)
        with pytest.raises(KeyboardInterrupt):
            run(tmp_path, source)
        run(tmp_path, source)
    # The second run saves steps 12 and 16 alone.
    assert saves.count(tmp_path / "checkpoint.safetensors") == 5
    for name in ("checkpoint.safetensors", "model/model.safetensors"):
        assert (tmp_path / name).read_bytes() == (unbroken[0] / name).read_bytes()


def test_four_bits_keep_a_change_that_is_far_below_their_step(rng, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    merge = runpy.run_path(str(EXAMPLES / "lora.py"))["merge"]
    original = {"w": np.float32(rng.normal(size=(512, 512)))}
    base, _ = mx.quantize_tree(original, "nvfp4")
    down, up = np.float32(rng.normal(size=(2, 4, 512)) / 14)
    merged = merge(original, base, {"w": (down, up.T)}, "nvfp4")
    kept, change = np.asarray(mx.dequantize(merged["w"]) - mx.dequantize(base["w"])), up.T @ down
    assert np.vdot(kept, change) / np.vdot(change, change) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("option", ["--learning-rate=0.1", "--steps=3", "--length=999"])
def test_an_option_that_does_not_fit_the_run_is_named(option, unbroken, source):
    with pytest.raises(SystemExit, match=option.split("=")[0]):
        run(unbroken[0], source, option)


def test_a_model_that_no_run_made_is_not_replaced(source, tmp_path, capsys):
    (tmp_path / "model").mkdir()
    with pytest.raises(SystemExit):
        run(tmp_path, source)
    assert "in use" in capsys.readouterr().err
