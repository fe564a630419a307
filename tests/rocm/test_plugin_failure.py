"""`selftest` and `info`, when JAX's ROCm plugin is installed and gives no GPU."""

import os
import subprocess
import sys

import pytest
from rocm.plugin import placeholders

from jax_mxmma._backends import rocm

PRETEND_A_GPU = "placeholders.pretend_there_is_a_gpu()"
FAILS_TO_LOAD = "def initialize(): raise OSError('the reason')"
FAILS_TO_START = """
from jax.extend.backend import register_backend_factory
def start(): raise OSError('the reason')
def initialize(): register_backend_factory('rocm', start, fail_quietly=False)
"""


def run(command, setup="", platforms="", path=()):
    script = f"""
from jax_mxmma.__main__ import main
from rocm.plugin import placeholders
{setup}
raise SystemExit(main([{command!r}]))"""
    settings = {"JAX_PLATFORMS": platforms, "PYTHONPATH": os.pathsep.join([*path, *sys.path])}
    done = subprocess.run(
        [sys.executable, "-P", "-c", script],
        env=os.environ | settings,
        capture_output=True,
        text=True,
    )
    return done.returncode, done.stdout


def check_selftest(reason, **options):
    status, text = run("selftest", **options)
    assert status == 1 and reason in text and "passed" not in text


def check_info(reason, **options):
    status, text = run("info", **options)
    assert status == 0 and reason in text.partition("\nrocm ")[2]


@pytest.fixture
def real_plugin(placeholder_libraries):
    if rocm.devices() or not any(placeholder_libraries.glob("*.so*")):
        pytest.skip("ROCm is installed here")
    return placeholder_libraries


def test_the_real_plugin_finds_no_gpu(real_plugin):
    check_selftest("No AMD GPUs were found")


def test_the_real_plugin_lacks_a_library(real_plugin):
    for check in (check_selftest, check_info):
        check("cannot open shared object file", setup=PRETEND_A_GPU)


def test_the_real_plugin_loads_but_hip_has_no_device(real_plugin):
    load = f"import pathlib; placeholders.load(pathlib.Path({str(real_plugin)!r}))"
    check_selftest("Unable to initialize backend 'rocm'", setup=f"{load}; {PRETEND_A_GPU}")


@pytest.fixture
def install_plugin(tmp_path):
    """For the versions of JAX that CI tests without the real one."""
    if placeholders.plugin_libraries():
        pytest.skip("the real plugin is installed")

    def install(source):
        (tmp_path / "xla_rocm.py").write_text(source)
        (metadata := tmp_path / "xla_rocm-1.dist-info").mkdir()
        (metadata / "METADATA").write_text("Name: xla_rocm")
        (metadata / "entry_points.txt").write_text("[jax_plugins]\nxla_rocm = xla_rocm")
        return [str(tmp_path)]

    return install


@pytest.mark.parametrize(
    ("check", "source", "platforms"),
    [
        pytest.param(check_selftest, FAILS_TO_LOAD, "", id="selftest, not loaded"),
        pytest.param(check_info, FAILS_TO_LOAD, "rocm", id="info, with no backend left"),
        pytest.param(check_info, FAILS_TO_START, "", id="info, not started"),
    ],
)
def test_the_reason_is_given(install_plugin, check, source, platforms):
    check("the reason", path=install_plugin(source), platforms=platforms)


def test_the_cpu_alone_may_be_asked_for(install_plugin):
    no_products = "from jax_mxmma._commands import selftest; selftest._devices = list"
    status, text = run("selftest", no_products, "cpu", install_plugin(FAILS_TO_LOAD))
    assert status == 0 and "all checks passed" in text
