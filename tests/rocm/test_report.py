import re

import pytest
from simulated import choose, generate, make_problem

from jax_mxmma._rocm.analysis.report import describe
from jax_mxmma._rocm.config import KernelConfig
from jax_mxmma._rocm.kernels import estimate
from jax_mxmma._rocm.kernels.staged import plan
from jax_mxmma._rocm.kernels.staged.candidates import StagedChoice, list_plans, make_plan
from jax_mxmma._rocm.kernels.staged.kernel import build
from jax_mxmma._rocm.toolchain import assembly
from jax_mxmma._rocm.toolchain.compiler import compile_kernel

SMALL_TILES = KernelConfig(tile_m=32, tile_n=32, stages=2)


def report(*arguments):
    return {line[:16].strip(): line[16:] for line in describe(*arguments).splitlines()}


def figure(pattern, line):
    return float(re.search(pattern.replace("#", r"([\d.e+-]+)"), line)[1])


def test_the_report_is_of_the_compiled_kernel():
    problem = make_problem("mxfp4", "mxfp4", 8192, 8192, 8192)
    lines = report(problem, "gfx950")
    text = compile_kernel(generate(problem, "gfx950")).assembly
    used, mix = assembly.resources(text), assembly.mix(assembly.main_loop(text))
    assert KernelConfig.parse(lines["configuration"]) == choose(problem, "gfx950")
    assert figure("# vector", lines["registers"]) == used.vector_registers
    assert figure("# of 163840", lines["LDS"]) == used.lds_bytes
    assert figure("# LDS read", lines["main loop"]) == mix["LDS read"]
    assert figure("# other", lines[""]) == round(mix.total() / mix["matrix"] - 1, 2)
    assert lines["occupancy"] == (
        "workgroups a unit: 1, waves a SIMD: 1, limited by registers and LDS"
    )
    assert figure("# cycles", lines["bank conflicts"]) == 0
    assert all("estimate" in lines[label] for label in ("roofline", "cycles a trip"))
    assert "not a measurement" in lines["estimate"] and "fills 100%" in lines["estimate"]
    assert figure("# matrix unit", lines["cycles a trip"]) == 16 * mix["matrix"]


@pytest.mark.parametrize(
    ("chip", "format", "published"),
    [
        ("gfx950", "mxfp4", 10000),
        ("gfx950", "mxfp8_e4m3", 5000),
        ("gfx942", "bfloat16", 1307),
        ("gfx1201", "float16", 195),
        ("gfx1250", "mxfp4", 40260),
    ],
)
def test_a_large_product_is_bound_by_the_published_peak(chip, format, published):
    chosen = make_plan(make_problem(format, format, 8192, 8192, 8192), chip)
    cause, least = estimate.roofline(chosen.problem, chosen.chip, chosen.feeding)
    assert 2e-6 * 8192**3 / least == pytest.approx(published, rel=0.01)
    assert cause == "matrix instructions" and least < chosen.microseconds


def test_decoding_is_bound_by_reading_the_weights():
    lines = report(make_problem("mxfp4", "mxfp4", 1, 8192, 8192), "gfx950")
    line = lines["roofline"]
    assert figure("# us", line) == pytest.approx(8192**2 * 17 / 32 / 8e6, rel=0.01)
    assert line.endswith("memory") and "bound by memory" in lines["estimate"]
    assert lines["route"] == "few rows"


def test_a_kernel_without_a_loop_is_counted_whole():
    lines = report(
        make_problem("bfloat16", "bfloat16", 16, 16, 32), "gfx1201", KernelConfig(tile_m=16)
    )
    assert "the whole kernel has 2 matrix" in lines["main loop"]


def test_conflicts_show_once_the_swizzle_is_gone(monkeypatch):
    problem = make_problem("bfloat16", "bfloat16", 64, 64, 4096)
    assert figure("# cycles", report(problem, "gfx950", SMALL_TILES)["bank conflicts"]) == 0
    monkeypatch.setattr(plan, "choose_flips", lambda *_: ())
    # Past the caches, which hold the kernel with its swizzle.
    fresh = build(next(list_plans(problem, "gfx950", SMALL_TILES)))
    monkeypatch.setattr(StagedChoice, "kernel", lambda _: fresh)
    lines = report(problem, "gfx950", SMALL_TILES)
    assert figure("# cycles", lines["bank conflicts"]) > 0
