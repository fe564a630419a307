import re
import runpy
import sys
from pathlib import Path

import pytest

import jax_mxmma as mx

SCRIPT = str(Path(__file__).parents[1] / "benchmarks/gpu.py")
SMALL = ["--shape", "3,2048,512", "--formats", "mxfp8,mxfp4", "--rounds", "1", "--working-set", "1"]


@pytest.fixture(autouse=True)
def beside_its_modules(monkeypatch):
    monkeypatch.syspath_prepend(Path(SCRIPT).parent)
    monkeypatch.setattr("gpu_torch._torch", lambda: None)


def test_the_benchmark_times_all_three_on_the_default_device(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [SCRIPT, *SMALL])
    runpy.run_path(SCRIPT, run_name="__main__")
    row = capsys.readouterr().out.splitlines()[-1]
    assert row.startswith("| mxfp8 x mxfp4 | 3x2048x512 |")
    assert len(re.findall(r"\([\d.]+x\)", row)) == 2


def test_the_benchmark_refuses_to_time_a_wrong_result(monkeypatch):
    right = mx.scaled_matmul
    monkeypatch.setattr(mx, "scaled_matmul", lambda *a, **k: right(*a, **k).at[2, -1].add(4))
    monkeypatch.setattr(sys, "argv", [SCRIPT, *SMALL])
    with pytest.raises(SystemExit, match="WRONG"):
        runpy.run_path(SCRIPT, run_name="__main__")


@pytest.mark.parametrize(
    ("option", "shape", "call"),
    [("--step", "64,32,96", "dot_general"), ("--experts", "3,20,16,64", "gather_matmul")],
)
def test_steps_and_experts_are_checked_and_timed(monkeypatch, capsys, option, shape, call):
    monkeypatch.setattr(sys, "argv", [SCRIPT, option, shape, *SMALL[-4:]])
    runpy.run_path(SCRIPT, run_name="__main__")
    assert len(re.findall(r"\([\d.]+x\)", capsys.readouterr().out)) == 4
    right = getattr(mx, call)
    monkeypatch.setattr(mx, call, lambda *a, **k: right(*a, **k) * 1.2)
    with pytest.raises(SystemExit, match="WRONG"):
        runpy.run_path(SCRIPT, run_name="__main__")


@pytest.mark.parametrize("options", ["--gradient 3,2048,512", "--attention 2,300"])
def test_packed_operands_are_checked_and_timed(monkeypatch, capsys, options):
    script = runpy.run_path(SCRIPT)
    script["GRADIENT_FORMATS"][1:] = script["CACHE_FORMATS"][1:] = []
    monkeypatch.setattr(sys, "argv", [SCRIPT, *options.split(), *SMALL[-4:]])
    script["main"]()
    assert len(re.findall(r"\([\d.]+x\)", capsys.readouterr().out)) == 1
    right = mx.quantized
    monkeypatch.setattr(mx, "quantized", lambda f, **k: right(lambda *a: f(*a) * 1.1, **k))
    with pytest.raises(SystemExit, match="WRONG"):
        script["main"]()


@pytest.mark.parametrize(
    ("options", "rows"), [("--quantize 64,96", 5), ("--compile 3,40,64", 1), ("--llama", 3)]
)
def test_the_other_tables(monkeypatch, capsys, options, rows):
    import gpu_llama

    tiny = gpu_llama.Sizes(2, 64, 96, 16, 2, 50, 8, 12)
    monkeypatch.setattr(gpu_llama, "Sizes", lambda: tiny)
    monkeypatch.setattr(sys, "argv", [SCRIPT, *options.split(), *SMALL[-4:]])
    runpy.run_path(SCRIPT, run_name="__main__")
    assert len(re.findall(r"\([\d.]+(x|%)\)", capsys.readouterr().out)) == rows
