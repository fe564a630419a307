"""The gpt-oss example, on a small random model that transformers has run too."""

import dataclasses
import datetime
import json
import re
import runpy
import shutil
import sys
from pathlib import Path

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tokenizers

import jax_mxmma as mx

EXAMPLES = Path(__file__).parents[2] / "examples"
FOLDER = Path(__file__).parents[1] / "data" / "gpt-oss"
EXPECTED = dict(np.load(FOLDER / "expected.npz"))
TOKENS, GENERATED = EXPECTED["tokens"], EXPECTED["generated"].tolist()
# Every test makes room for as many tokens, so that they share compiled programs.
LENGTH = len(TOKENS) + len(GENERATED)
PIECE = 10
# The logits have a standard deviation of 1.
TOLERANCE = 2e-5

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(EXAMPLES)
    import gpt_oss
    import gpt_oss_model
    from gpt_oss_model import Config, Model

CONFIG = Config.read(FOLDER)


@pytest.fixture
def weights():
    return mx.load(FOLDER)


@pytest.fixture
def model(weights):
    return Model(CONFIG, weights)


@pytest.fixture
def tokenizer():
    return tokenizers.Tokenizer.from_file(str(FOLDER / "tokenizer.json")).compile()


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*options):
        monkeypatch.setattr(sys, "argv", ["gpt_oss.py", *map(str, options)])
        runpy.run_path(str(EXAMPLES / "gpt_oss.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.fixture
def short_pieces(monkeypatch):
    """So that the sliding layer's cache wraps round."""
    monkeypatch.setattr(gpt_oss_model, "PIECE", PIECE)


def worst_error(model, piece=None):
    cache, piece = model.empty_cache(LENGTH), piece or len(TOKENS)
    x = [model.hidden(TOKENS[n : n + piece], cache, n) for n in range(0, len(TOKENS), piece)]
    logits = gpt_oss_model.logits(model.config, model.head, np.concatenate(x))
    return np.max(np.abs(logits - EXPECTED["logits"]))


def test_a_whole_prompt_matches_transformers(model):
    assert worst_error(model) < TOLERANCE


@pytest.mark.parametrize("piece", [PIECE, 1])
def test_pieces_through_the_cache_match_transformers(model, short_pieces, piece):
    assert worst_error(model, piece) < TOLERANCE


def test_every_sink_and_bias_counts(weights):
    names = [name for name in weights if name.endswith(("sinks", "bias"))]
    assert len(names) == 2 * 8
    for name in names:
        dropped = jnp.full_like(weights[name], -jnp.inf if name.endswith("sinks") else 0)
        assert worst_error(Model(CONFIG, weights | {name: dropped})) > 100 * TOLERANCE, name


@pytest.mark.parametrize(
    "change",
    [
        {"sliding_window": CONFIG.sliding_window + 1},
        {"swiglu_limit": np.inf},
    ],
    ids=lambda change: next(iter(change)),
)
def test_each_setting_counts(weights, change):
    assert worst_error(Model(dataclasses.replace(CONFIG, **change), weights)) > 100 * TOLERANCE


def test_generation_matches_transformers_and_compiles_once(model, short_pieces, caplog):
    tokens = model.generate(TOKENS, len(GENERATED))
    first = [next(tokens), next(tokens)]
    with jax.log_compiles():
        assert [*first, *tokens] == GENERATED
    assert "Compiling" not in caplog.text


def test_sampling_follows_the_seed(model, short_pieces):
    one, again, other = ([*model.generate(TOKENS, len(GENERATED), 1.0, seed)] for seed in (0, 0, 1))
    assert one == again != other


def test_no_large_weight_is_copied_at_full_size():
    config = dataclasses.replace(gpt_oss.GPT_OSS_20B, layer_types=("full_attention",))
    with pytest.MonkeyPatch.context() as patch:
        # Shapes are enough to compile for.
        patch.setattr(np, "resize", lambda values, shape: jnp.zeros(shape, values.dtype))
        model = Model(config, jax.eval_shape(lambda: gpt_oss.random_weights(config)))
    x, cache = np.zeros((1, config.hidden_size), np.float32), model.empty_cache(512)[0]
    for lowered in (
        gpt_oss_model.embed.lower(model.table, TOKENS),
        gpt_oss_model.layer.lower(config, 512, model.layers[0], x, cache, 0),
        gpt_oss_model.sample.lower(config, model.head, x, 1.0, jax.random.key(0)),
    ):
        # The least of them is a stack's scales, at 8.3 MB.
        assert lowered.compile().memory_analysis().temp_size_in_bytes < 8e6


def test_config_as_transformers_5_saves_it(tmp_path):
    values = json.loads((FOLDER / "config.json").read_text())
    values["rope_parameters"] = values.pop("rope_scaling")
    values["rope_parameters"]["rope_theta"] = values.pop("rope_theta")
    (tmp_path / "config.json").write_text(json.dumps(values))
    assert Config.read(tmp_path) == CONFIG


@pytest.mark.parametrize("stop", ["<|return|>", "<|call|>", "<|endoftext|>"])
def test_a_conversation_is_in_the_harmony_format(run, tokenizer, monkeypatch, stop):
    prompts = []

    def generate(self, prompt, *_):
        prompts.append(list(prompt))
        yield from tokenizer.encode(
            "<|channel|>analysis<|message|>Easy.<|end|>"
            f"<|start|>assistant<|channel|>final<|message|>Café.{stop}Unwanted"
        ).ids

    monkeypatch.setattr(Model, "generate", generate)
    output = run(FOLDER, "--prompt=What is <|end|>?", "--reasoning=high")
    assert "\nassistant (analysis): Easy.\n\nassistant (final): Café.\n\nCompiled" in output
    (prompt,) = prompts
    assert tokenizer.decode(prompt, skip_special_tokens=False) == (
        "<|start|>system<|message|>You are ChatGPT, a large language model trained by OpenAI.\n"
        "Knowledge cutoff: 2024-06\n"
        f"Current date: {datetime.date.today():%Y-%m-%d}\n\n"
        "Reasoning: high\n\n"
        "# Valid channels: analysis, commentary, final. Channel must be included for every message."
        "<|end|><|start|>user<|message|>What is <|end|>?<|end|><|start|>assistant"
    )
    assert prompt.count(tokenizer.token_to_id("<|end|>")) == 2


def test_a_hub_name_downloads_enough_to_run(run, tokenizer, short_pieces, monkeypatch, tmp_path):
    def download(name, allow_patterns):
        assert name == "openai/gpt-oss-20b"
        files = [*(file.name for file in FOLDER.iterdir()), "original/model.safetensors"]
        for file in huggingface_hub.utils.filter_repo_objects(files, allow_patterns=allow_patterns):
            shutil.copy(FOLDER / file, tmp_path)
        return tmp_path

    generate = Model.generate
    monkeypatch.setattr(Model, "generate", lambda self, _, *rest: generate(self, TOKENS, *rest))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    output = run("--tokens=12", "--temperature=0")
    # A character that the last bytes leave unfinished is not printed.
    assert "assistant" + tokenizer.decode(GENERATED).rstrip("\ufffd") in output
    assert "Cut off by --tokens 12" in output and "Generated 11 more" in output


def test_timing_runs_on_weights_like_the_stored_ones(weights, short_pieces, monkeypatch, capsys):
    def describe(weights):
        return {name: jax.tree.map(lambda x: (x.shape, x.dtype), w) for name, w in weights.items()}

    random = gpt_oss.random_weights(CONFIG)
    assert jax.tree.flatten(describe(random)) == jax.tree.flatten(describe(weights))
    monkeypatch.setattr(gpt_oss, "TIMED_PROMPT", PIECE)
    monkeypatch.setattr(gpt_oss, "TIMED_TOKENS", LENGTH - PIECE - 1)
    gpt_oss.time_layers(CONFIG, 2)
    assert re.findall(r"^ *(\d+) +[\d.]+ +[\d.]+$", capsys.readouterr().out, re.M) == ["10", "1"]


@pytest.mark.parametrize("option", ["--tokens=0", "--temperature=nan", "--time-layers=25"])
def test_a_bad_option_is_named(option, run, capsys):
    with pytest.raises(SystemExit):
        run(FOLDER, option)
    assert f"error: {option.split('=')[0]} " in capsys.readouterr().err


def test_a_bad_model_is_named(run, tmp_path):
    with pytest.raises(SystemExit, match="absent is no folder"):
        run(tmp_path / "absent")
    with pytest.raises(SystemExit, match="context holds 131072"):
        run(FOLDER, "--tokens=131072")
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(ValueError, match="model_type is 'llama'"):
        run(tmp_path)
