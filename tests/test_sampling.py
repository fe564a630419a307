"""Each seed draws its own sample, the same in every process, and the seeds cover every case."""

import os
import subprocess
import sys
import types
from pathlib import Path

import pytest
import sampling

HERE = Path(__file__).parent


class Case:
    """As much of a pytest item as `sampling` reads."""

    path, originalname = Path("test_epilogue.py"), "test_something"

    def __init__(self, backend):
        self.callspec = types.SimpleNamespace(params={"backend": backend})

    def get_closest_marker(self, name):
        return None


BACKENDS = ("cpu:portable", "card", *sampling.XLA_BACKENDS, *sampling.SLOW_BACKENDS)
CASES = [Case(backend) for backend in BACKENDS for _ in range(10)]


def drawn(seed, most=None):
    return frozenset(CASES).difference(sampling.left_out(CASES, seed, most))


def test_each_seed_draws_another_sample_of_one_size():
    samples = {drawn(seed) for seed in range(20)}
    assert len(samples) == 20 and {len(sample) for sample in samples} == {6}


@pytest.mark.parametrize("most", [None, 1])
def test_the_seeds_together_cover_every_case(most):
    assert frozenset().union(*(drawn(seed, most) for seed in range(500))) == set(CASES)


def collected(*arguments, **environment):
    command = [sys.executable, "-P", "-m", "pytest", "-q", "--co", "-p", "no:cacheprovider"]
    command += [HERE / "test_epilogue.py", *arguments]
    environment = os.environ | {"PYTEST_ADDOPTS": ""} | environment
    *lines, _timing = subprocess.check_output(command, env=environment, text=True).splitlines()
    return lines


def test_the_printed_option_replays_an_inherited_seed():
    inherited = collected(PYTHONHASHSEED="1", **{sampling.SEED_VARIABLE: "c0ffee"})
    assert "--sample-seed=c0ffee " in inherited[-1]
    assert collected("--sample-seed=c0ffee", PYTHONHASHSEED="2") == inherited


def test_child_processes_inherit_this_runs_seed(pytestconfig):
    assert os.environ[sampling.SEED_VARIABLE] == pytestconfig.getoption("sample_seed")


def test_ci_finds_every_file_that_needs_flax():
    for path in {*HERE.rglob("test_*.py")} - {Path(__file__)}:
        text = path.read_text()
        assert 'importorskip("flax' not in text or "pytest.mark.flax" in text, path
