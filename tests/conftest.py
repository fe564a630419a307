import gc
import os

import jax
import numpy as np
import pytest
import sampling
from backends import backend, settings_of_the_backend  # noqa: F401
from hypothesis import HealthCheck, settings

# Workers and child processes share a GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax.config.update("jax_num_cpu_devices", 4)
gc.set_threshold(50_000)  # Tracing makes many objects, and little garbage.

settings.register_profile(
    "quick",
    max_examples=6,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption(
        "--require-plugin", action="store_true", help="fail if JAX's ROCm plugin is not installed"
    )
    parser.addoption("--sweep", action="store_true", help="try every combination, not a sample")
    parser.addoption(
        "--sample-seed",
        default=os.environ.get(sampling.SEED_VARIABLE) or "0",
        help=f"any text, which draws another sample (default: ${sampling.SEED_VARIABLE}, or 0)",
    )
    parser.addoption("--cases", type=int, help="keep at most so many cases of each sampled test")
    parser.addoption(
        "--plugin-sweep",
        action="store_true",
        help="have the plugin compile each case on every chip and at every size, not at one",
    )


def pytest_configure(config):
    os.environ[sampling.SEED_VARIABLE] = config.getoption("sample_seed")


def is_sampled(config):
    # Tests that were asked for by name are all wanted.
    is_by_name = any("::" in each for each in config.args)
    return not (config.getoption("sweep") or config.getoption("plugin_sweep") or is_by_name)


def pytest_terminal_summary(terminalreporter, config):
    if is_sampled(config):
        seed = config.getoption("sample_seed")
        terminalreporter.line(f"Slow tests are sampled; --sample-seed={seed} draws the same cases.")


def pytest_collection_modifyitems(config, items):
    option = config.getoption
    if not is_sampled(config):
        return
    left_out = set(sampling.left_out(items, option("sample_seed"), option("cases")))
    config.hook.pytest_deselected(items=[*left_out])
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(scope="session")
def placeholder_libraries(request, tmp_path_factory):
    """A folder of stand-ins for ROCm's libraries, over which the real plugin loads."""
    from rocm.plugin import placeholders

    if not placeholders.plugin_libraries():
        stop = pytest.fail if request.config.getoption("require_plugin") else pytest.skip
        stop(placeholders.NO_PLUGIN)
    folder = tmp_path_factory.mktemp("placeholders")
    placeholders.build(folder)
    return folder


@pytest.fixture
def sweep(request):
    return request.config.getoption("sweep")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session", autouse=True)
def private_kernel_cache(tmp_path_factory):
    """Kernels are compiled afresh on every run, and the user's cache is left alone."""
    os.environ["JAX_MXMMA_CACHE_DIR"] = str(tmp_path_factory.mktemp("kernels"))


@pytest.fixture(scope="session", autouse=True)
def private_compilation_cache(tmp_path_factory):
    """Many tests compile the same small programs, and reading one back costs a third as much."""
    jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("programs")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(scope="module", autouse=True)
def release_compiled_programs():
    yield
    jax.clear_caches()


def pytest_runtest_setup(item):
    from jax_mxmma._backends import cuda, rocm

    # LLVM's optimiser is half of what a small test costs.
    is_optimised = item.config.getoption("sweep") or any(
        map(item.get_closest_marker, ("device", "optimised"))
    )
    jax.config.update("jax_disable_most_optimizations", not is_optimised)
    if marker := item.get_closest_marker("device"):
        name, vendor = ("NVIDIA", cuda) if marker.args == ("cuda",) else ("ROCm", rocm)
        if not vendor.devices():
            pytest.skip(f"JAX sees no {name} device")
