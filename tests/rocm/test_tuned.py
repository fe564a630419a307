"""The table of tuned configurations. hip_double/tuning.py has the command that fills it."""

import concurrent.futures
import dataclasses
import json
import warnings

import jax
import numpy as np
import pytest
from simulated import make_problem

from jax_mxmma.__main__ import main
from jax_mxmma._backends import rocm, table
from jax_mxmma._commands.exact_inputs import exact_inputs
from jax_mxmma._core.formats import BF16
from jax_mxmma._core.products import Epilogue
from jax_mxmma._gpu import tuned
from jax_mxmma._rocm.config import KernelConfig
from jax_mxmma._rocm.hardware.chips import CHIPS
from jax_mxmma._rocm.kernels import selecting
from jax_mxmma._rocm.kernels.selecting import TUNED

CHIP = CHIPS["gfx950"]
PROBLEM = make_problem("mxfp4", "mxfp4", 512, 4096, 4096)


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("JAX_MXMMA_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def runner_up():
    return list(selecting.candidates(PROBLEM, CHIP))[1]


def chosen(problem=PROBLEM, chip=CHIP, config=None):
    return selecting.select(problem, chip, config).config


def test_an_entry_serves_its_product_on_its_gpu_unless_overridden(runner_up):
    others = [
        (dataclasses.replace(PROBLEM, m=511), CHIP),
        (PROBLEM, CHIP.with_units(128)),
        (PROBLEM, CHIPS["gfx1250"]),
        (PROBLEM, CHIP, KernelConfig(wave_size=64)),
    ]
    before = [chosen(*each) for each in others]
    assert chosen() != runner_up
    TUNED.store(PROBLEM, CHIP, runner_up)
    with_bias = dataclasses.replace(PROBLEM, out=BF16, epilogue=Epilogue(bias=BF16))
    assert chosen() == chosen(with_bias) == chosen(config=KernelConfig()) == runner_up
    assert [chosen(*each) for each in others] == before


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda text: text[: len(text) // 2], "damaged"),
        (lambda text: "", "damaged"),
        (lambda text: "[1]", "damaged"),
        (lambda text: "\xff" + text, "damaged"),
        (lambda text: json.dumps(json.loads(text) | {"configs": {"a": 1}}), "damaged"),
        (lambda text: text.replace("wave_size=64", "wave_size=65"), "damaged"),
        (lambda text: text.replace('"generator": "', '"generator": "0'), "stale"),
        (lambda text: text.replace("clamp=False", "clamp=True"), "not among"),
    ],
)
def test_a_bad_table_is_ignored_with_one_warning_and_can_be_tuned_again(runner_up, spoil, reason):
    default, file = chosen(), tuned.path(CHIP)
    TUNED.store(PROBLEM, CHIP, runner_up)
    file.write_bytes(spoil(file.read_text()).encode("latin-1"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert chosen() == chosen() == default
        TUNED.store(PROBLEM, CHIP, runner_up)
        assert chosen() == runner_up
    (warning,) = caught
    assert reason in str(warning.message) and str(file) in str(warning.message)


def test_a_table_that_cannot_be_read_is_ignored():
    default = chosen()
    tuned.path(CHIP).mkdir(parents=True)
    with pytest.warns(UserWarning, match="cannot be read"):
        assert chosen() == default


def test_runs_at_the_same_time_lose_nothing_and_readers_see_whole_files():
    def store(m):
        TUNED.store(dataclasses.replace(PROBLEM, m=m), CHIP, KernelConfig(split_k=m))
        return TUNED.find(dataclasses.replace(PROBLEM, m=m), CHIP).split_k

    # Each opens the lock for itself, as a process would.
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert list(pool.map(store, range(1, 33))) == list(range(1, 33))
    assert len(TUNED.read(CHIP)) == 32


@pytest.mark.parametrize(
    ("a", "b", "sparse"),
    [("mxfp6_e3m2", "mxint8", False), ("fp8_1x128", "nvfp4", False), ("uint4", "int8", True)],
)
def test_tuning_inputs_give_the_same_bits_in_any_order(a, b, sparse):
    problem = make_problem(a, b, 3, 16, 640, sparse=sparse)
    inputs = exact_inputs(problem)
    config = KernelConfig(split_k=2, tile_m=16)

    def multiply(implementation):
        return jax.jit(lambda x: table.lower(problem, x, "cpu", implementation, config))(inputs)

    ours = multiply("simulate:gfx1201")["out"]
    np.testing.assert_array_equal(ours, multiply("native")["out"])
    assert len(np.unique(ours)) > 30


def test_tune_needs_a_gpu(monkeypatch, capsys):
    monkeypatch.setattr(rocm, "devices", list)
    assert main(["tune", "--shape", "1,64,64"]) == 2
    assert "GPU" in capsys.readouterr().err
