"""The estimate's arithmetic, and the chooser's figures against those of compiled kernels."""

import dataclasses
import random
import runpy
import sys
from pathlib import Path

import pytest
from simulated import every_pair, generate, make_problem

from jax_mxmma._core.problem import UnsupportedError
from jax_mxmma._rocm.analysis import counting, traffic
from jax_mxmma._rocm.config import KernelConfig
from jax_mxmma._rocm.hardware.chips import CHIPS, Fit
from jax_mxmma._rocm.kernels import estimate, selecting
from jax_mxmma._rocm.kernels.staged import costs
from jax_mxmma._rocm.kernels.staged.candidates import list_plans
from jax_mxmma._rocm.toolchain import assembly, linker

CHIP = dataclasses.replace(CHIPS["gfx950"], fit=Fit())
IDLE = estimate.Step(1, 0, 0, 0, 0, 0, loaded_bytes=0, bytes_in_flight=1)


def launch(workgroups=256, resident=1, memory_bytes=0, **needs):
    step = dataclasses.replace(IDLE, **needs)
    return estimate.Launch(CHIP, step, 1000, workgroups, 4, resident, memory_bytes, 0)


@pytest.mark.parametrize(
    ("needs", "bound"),
    [
        ({"matrix_cycles": 2400}, "matrix unit"),
        ({"vector_instructions": 600}, "vector unit"),
        ({"instructions": 600}, "issue"),
        ({"lds_cycles": 2400}, "LDS"),
        ({"lines": 1200}, "L2"),
        ({"memory_bytes": 8e9}, "memory"),
        ({"loaded_bytes": 10, "bytes_in_flight": 3}, "latency"),
    ],
)
def test_each_resource_can_bind_for_a_millisecond(needs, bound):
    assert launch(**needs).bound == bound
    assert launch(**needs).microseconds == pytest.approx(1002.5)


def test_fitted_constants_slow_what_they_name():
    chip = dataclasses.replace(CHIP, fit=Fit(4, pace=0.5, memory=0.8))
    for needs, time in (({"lines": 1200}, 2004), ({"memory_bytes": 8e9}, 1254)):
        assert dataclasses.replace(launch(**needs), chip=chip).microseconds == pytest.approx(time)


def test_one_workgroup_too_many_doubles_the_time_unless_it_only_waits():
    assert launch(257).fill == 257 / 512
    assert launch(257, 2, matrix_cycles=2400).microseconds == pytest.approx(2002.5)
    waiting = {"loaded_bytes": 10, "bytes_in_flight": 3}
    assert launch(257, 2, **waiting).microseconds == pytest.approx(1002.5)
    assert launch(257, 1, **waiting).microseconds == pytest.approx(2002.8)


@pytest.mark.parametrize(
    ("text", "latencies"),
    [
        ("load, load, s_waitcnt vmcnt(0)", 1),
        ("load, s_waitcnt vmcnt(0), load, s_waitcnt vmcnt(0)", 2),
        ("load, s_wait_loadcnt 0x3", 0.25),
        ("tensor_load_to_lds s[0:3], s_wait_loadcnt 0x0, s_wait_tensorcnt 0x1", 0.5),
    ],
)
def test_loads_that_overlap_share_a_latency(text, latencies):
    lines = ["buffer_load_dword v0" if x == "load" else x for x in text.split(", ")]
    assert assembly.round_trips([assembly.Line(x) for x in lines]) == latencies


def test_a_paired_access_to_lds_is_two():
    names = [
        "ds_read_u8",
        "ds_read2st64_b32",
        "ds_store_2addr_stride64_b64",
        "ds_load_b128",
        "s_nop",
    ]
    assert assembly.lds_widths([assembly.Line(x) for x in names]) == [1, 4, 4, 8, 8, 16]


@pytest.mark.parametrize(
    ("k", "tile_k", "lines"), [(4096, 64, 1), (4096, 32, 0.5), (4128, 64, 1.5)]
)
def test_lines_are_counted_from_addresses_and_an_l1(k, tile_k, lines):
    """Half a line waits in L1 for the next tile, and a row may start in the middle of one."""
    config = KernelConfig(tile_m=64, tile_n=64, tile_k=tile_k, stages=2, split_k=1)
    kernel = generate(make_problem("bfloat16", "bfloat16", 64, 64, k), CHIP, config)
    counted = traffic.count(kernel, neighbours=1 if tile_k == 32 else 4)
    assert counted.lines["b"] == lines * 64 * counted.products / (tile_k // 8)


def test_a_loop_whose_later_trips_load_nothing_is_counted():
    config = KernelConfig(tile_m=64, tile_n=32, tile_k=256, stages=1, split_k=9)
    problem = make_problem("bfloat16", "mxfp4", 63, 63, 8224)
    assert traffic.count(generate(problem, "gfx1201", config)).loaded_bytes > 0


def test_leaving_trips_out_finds_no_race_in_a_ring_of_scales():
    problem = make_problem("mxfp8_e4m3", "mxfp6_e2m3", 64, 128, 2880)
    config = KernelConfig(tile_m=64, tile_n=128, waves_m=2, waves_n=2, stages=4, split_k=1)
    assert traffic.count(generate(problem, CHIP, config)).all_bank_conflicts == 0


@pytest.mark.parametrize(
    ("chip", "a", "b", "shape", "route"),
    [
        ("gfx950", "mxfp4", "mxfp4", (512, 4096, 4096), "staged"),
        ("gfx950", "bfloat16", "mxfp4", (128, 5120, 2880), "staged"),
        ("gfx1250", "mxfp8_e4m3", "mxfp4", (512, 6144, 4096), "staged"),
        ("gfx1201", "bfloat16", "mxfp4", (4, 4096, 14336), "few rows"),
        ("gfx942", "nvfp4", "nvfp4", (512, 4096, 4096), "expanded"),
    ],
)
def test_the_chooser_foresees_the_compiled_loop(chip, a, b, shape, route):
    choice = selecting.by_estimate(make_problem(a, b, *shape), chip)
    planned, counted = choice.product.launch, counting.count(choice)
    assert choice.route == route
    for name in ("matrix_cycles", "lines", "loaded_bytes"):
        expected = getattr(counted.launch.step, name) / counted.tiles
        assert getattr(planned.step, name) == pytest.approx(expected, rel=0.25), name
    assert choice.microseconds == pytest.approx(counted.microseconds, rel=0.15)


def test_leaving_tiles_unmade_never_changes_the_ranking():
    rng = random.Random(0)
    for problem in rng.sample(list(every_pair(0, 0, 0)), 16):
        m, n, k = (round(2 ** rng.uniform(0, top)) for top in (13, 15, 9))
        problem, chip = dataclasses.replace(problem, m=m, n=n, k=32 * k), rng.choice(list(CHIPS))
        plans = list(list_plans(problem, chip))
        times = [plan.microseconds for plan in plans]
        assert times[0] <= 1.02 * min(times)  # The loop of a split K may differ a little.
        for plan, time in zip(plans, times, strict=True):
            tile = plan.feeding, plan.tile_m, plan.tile_n
            assert costs.least_microseconds(problem, plan.chip, *tile) <= time + 1e-9


def test_a_plan_that_spills_gives_way_to_the_next_that_needs_less(monkeypatch):
    problem, tried = make_problem("mxfp8_e4m3", "mxfp4", 333, 7001, 4096), []

    def spills(choice):
        tried.append(choice)
        return len(tried) < 3

    monkeypatch.setattr(selecting, "_spills", spills)
    chosen = selecting.by_default.__wrapped__(problem, CHIP)
    first, second, third = tried
    assert first == selecting.by_estimate(problem, CHIP) and chosen == third
    assert third.microseconds >= second.microseconds
    assert all(third.pressure < x.pressure or third.stages < x.stages for x in (first, second))


def test_a_plan_is_chosen_without_a_linker(monkeypatch):
    def refuse():
        raise UnsupportedError("no linker")

    monkeypatch.setattr(linker, "find_linker", refuse)
    problem = make_problem("mxfp4", "mxfp4", 334, 7002, 4096)
    assert selecting.select(problem, CHIP) == selecting.by_estimate(problem, CHIP)


def test_every_candidate_is_what_its_configuration_selects():
    problem = make_problem("mxfp8_e4m3", "nvfp4", 40, 4096, 7168)
    candidates = selecting.candidates(problem, CHIP)
    assert {x.route for x in candidates.values()} == {
        "staged",
        "few rows",
        "expanded",
    }
    for config, choice in candidates.items():
        assert selecting.select(problem, CHIP, config) == choice


def test_the_sweep_lists_its_worst_cases_first(monkeypatch, capsys):
    script = str(Path(__file__).parents[2] / "benchmarks/sweep.py")
    options = "--chips gfx950 --formats mxfp4,mxfp4 --tokens 1 2048 --worst 28"
    monkeypatch.setattr(sys, "argv", [script, *options.split()])
    runpy.run_path(script, run_name="__main__")
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if "% |" in line]
    shares = [int(row[0][2:-1]) for row in rows]
    assert len(shares) == 28 and shares == sorted(shares) and 0 < shares[0] < shares[-1] <= 100
