"""A release of JAX that drops a private name costs only the feature that needs it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from jax_mxmma._core import compat

HERE = Path(__file__).parent
SOURCES = {path: path.read_text() for path in (HERE.parent / "jax_mxmma").rglob("*.py")}
REGISTRIES, FUNCTIONS = (
    re.findall(rf'{call}\(\s*"([\w.]+:\w+)"', "".join(SOURCES.values()))
    for call in ("_registry", "private")
)


def test_this_release_has_every_name():
    assert (len(REGISTRIES), len(FUNCTIONS)) == (3, 3)
    for name in REGISTRIES + FUNCTIONS:
        compat.private(name, "this test")


def test_no_other_module_imports_a_private_name():
    statement = re.compile(r"(from|import) jax\._src|from jax import _src")
    assert {path.name for path, text in SOURCES.items() if statement.search(text)} <= {"compat.py"}


@pytest.mark.parametrize("loss", ["attribute", "module"])
def test_products_outlive_the_private_names(loss):
    command = [sys.executable, "-P", HERE / "without_private_names.py", loss]
    done = subprocess.run([*command, *REGISTRIES, *FUNCTIONS], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for name in REGISTRIES:
        assert f"an optimisation in jax_mxmma needs jax._src.{name}" in done.stderr
