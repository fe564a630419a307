"""Builds the double of NVIDIA's driver, and runs its scenarios on two builds of the handler."""

from pathlib import Path

import pytest
from launcher import doubles

DOUBLE = Path(__file__).with_name("driver_double")


@pytest.fixture
def folder(tmp_path):
    return doubles.build_double(DOUBLE / "driver.cc", tmp_path, "libcuda.so.1")


def test_the_shipped_handler(folder):
    doubles.run_scenarios(DOUBLE / "driver_scenarios.py", folder)


@pytest.mark.sanitizers
def test_the_handler_under_sanitizers(folder):
    environment = doubles.build_sanitised(folder, "cuda", "CudaHandler")
    # These launch nothing, and so keep the simulator's own stacks from the sanitizer.
    chosen = "no_driver or wrong_attributes"
    doubles.run_scenarios(DOUBLE / "driver_scenarios.py", folder, "-k", chosen, **environment)
