"""The language-model example, end to end on the real model."""

import re
import runpy
import sys
from pathlib import Path

import huggingface_hub
import jax
import numpy as np
import pytest

import jax_mxmma as mx

pytestmark = pytest.mark.optimised
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    try:
        huggingface_hub.hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "config.json")
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")

    def run(*options):
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr(sys, "argv", ["generate.py", *options])
        runpy.run_path(str(EXAMPLES / "generate.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_smollm2_runs_from_its_saved_weights(run, tmp_path):
    output = run(
        *("--formats=mxfp4", "--prompt=What is the capital of France?", "--tokens=8"),
        *("--text-tokens=32", "--simulate", f"--save={tmp_path / 'new'}"),
    )
    rows = re.findall(r"^(\w+)((?: +[\d.]+)+)$", output, re.MULTILINE)
    table = {name: [float(cell) for cell in cells.split()] for name, cells in rows}
    megabytes = {name: row[0] for name, row in table.items()}
    assert megabytes == {"float32": 538.1, "bfloat16": 269.0, "mxfp4": 71.5}
    unquantised, (quantised, dequantised) = table["float32"][3], table["mxfp4"][3:]
    # transformers 5.27.1 gives this for the same tokens, in float32.
    assert unquantised == pytest.approx(46.9275, rel=1e-4)
    assert quantised > unquantised
    assert quantised == pytest.approx(dequantised, rel=1e-4)
    assert re.findall(r"^(\w+): .*Paris", output, re.MULTILINE) == ["float32", "mxfp4"]
    assert "on simulated gfx950 agrees" in output

    saved = mx.load(tmp_path / "new" / "mxfp4.safetensors")
    assert [w.format for w in saved.values() if w.ndim == 2] == ["mxfp4"] * (30 * 7 + 1)


@pytest.mark.filterwarnings("error::jax_mxmma.ExpansionWarning")
def test_an_a_format_and_a_cache_format_leave_the_unquantised_rows_alone(run):
    options = "--a-format=mxint8", "--cache-format=mxfp8", "--tokens=2", "--text-tokens=32"
    output = run("--formats=mxfp4", *options)
    (exact,), (rounded,) = (re.findall(rf"^{x} .*", output, re.M) for x in ("float32", "mxfp4"))
    assert float(exact.split()[-1]) == pytest.approx(46.9275, rel=1e-4)
    assert len({*rounded.split()[-2:]}) == 2
    # There is room for 64 tokens of 11,520 numbers, in 32 bits or in 8.25.
    assert [row.split()[2] for row in (exact, rounded)] == ["2.95", "0.76"]


@pytest.fixture
def small_llama(monkeypatch, rng):
    monkeypatch.syspath_prepend(EXAMPLES)
    import llama

    shapes = {f"self_attn.{x}_proj": (64 if x in "qo" else 32, 64) for x in "qkvo"}
    shapes |= {"mlp.gate_proj": (96, 64), "mlp.up_proj": (96, 64), "mlp.down_proj": (64, 96)}
    shapes |= {"input_layernorm": (64,), "post_attention_layernorm": (64,)}
    shapes = {f"model.layers.{i}.{name}.weight": x for i in range(2) for name, x in shapes.items()}
    shapes |= {llama.EMBEDDING: (50, 64), llama.GAIN: (64,)}
    weights = {name: rng.standard_normal(shape, "f") / 4 for name, shape in shapes.items()}
    weights, _ = mx.quantize_tree(weights, "mxfp4", match="*")
    return llama, llama.Config(64, 2, 2, 1, 64, 1e-5, 1e4, 0), weights


def test_token_by_token_a_packed_cache_gives_the_perplexity_that_is_reported(small_llama, rng):
    llama, config, weights = small_llama
    model, tokens = llama.Model(config, weights, cache_format="nvfp4"), rng.integers(0, 50, 9, "i")
    scores = jax.nn.log_softmax(model.logits(tokens[:1], tokens[1:-1]))
    stepped = np.exp(-scores[np.arange(8), tokens[1:]].mean())
    assert stepped == pytest.approx(model.perplexity(tokens), rel=1e-4)
    assert stepped != pytest.approx(llama.Model(config, weights).perplexity(tokens), rel=1e-3)


@pytest.mark.parametrize(
    "implementation", ["simulate:sm_90", pytest.param("native", marks=pytest.mark.device("cuda"))]
)
def test_a_small_llama_has_the_cpus_logits_on_nvidias_kernels(small_llama, rng, implementation):
    import generate

    llama, config, weights = small_llama
    model, prompt = llama.Model(config, weights, None, implementation), rng.integers(0, 50, 30, "i")
    assert "agree with the CPU's" in generate.compare_with_the_cpu(model, weights, prompt, [3, 4])

    model.weights[llama.GAIN] = 1.01 * weights[llama.GAIN]
    with pytest.raises(SystemExit, match="differ from the CPU's"):
        generate.compare_with_the_cpu(model, weights, prompt, [3, 4])


@pytest.mark.parametrize("option", ["--tokens=1", "--text=absent.txt", f"--save={__file__}"])
def test_a_bad_option_is_named(option, run, capsys):
    with pytest.raises(SystemExit):
        run(option)
    assert f"error: {option.split('=')[0]} " in capsys.readouterr().err
