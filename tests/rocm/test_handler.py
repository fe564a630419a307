"""Builds the double of HIP, and runs hip_double/scenarios.py on two builds of the handler."""

from pathlib import Path

import pytest
from launcher import doubles

DOUBLE = Path(__file__).with_name("hip_double")


@pytest.fixture
def folder(tmp_path):
    return doubles.build_double(DOUBLE / "hip_double.cc", tmp_path, "libamdhip64.so.7")


def test_the_shipped_handler(folder):
    doubles.run_scenarios(DOUBLE / "scenarios.py", folder)


def test_tuning(folder):
    doubles.run_scenarios(DOUBLE / "tuning.py", folder)


@pytest.mark.sanitizers
def test_the_handler_under_sanitizers(folder):
    environment = doubles.build_sanitised(folder, "hip", "RocmHandler")
    doubles.run_scenarios(DOUBLE / "scenarios.py", folder, "-k", "not backend", **environment)
