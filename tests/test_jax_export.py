"""Programs go through `jax.export`, and run in a process that has only imported us."""

import importlib.metadata
import importlib.resources
import pickle
import subprocess
import sys
import warnings

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from reference import assert_product, random_plain

import jax_mxmma as mx
from jax_mxmma._backends import extension

RUNNER = """
import pathlib, pickle, jax, numpy as np, jax_mxmma
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
for path in pathlib.Path().glob("*.exported"):
    program = jax.export.deserialize(bytearray(path.read_bytes()))
    x, w = pickle.loads(path.with_suffix(".pickle").read_bytes())
    if program.nr_devices > 1:
        kind = AxisType.Explicit if path.stem == "explicit" else AxisType.Auto
        mesh = jax.make_mesh((2,), ("x",), (kind,))
        x, w = jax.device_put((x, w), (NamedSharding(mesh, P()), NamedSharding(mesh, P("x"))))
    np.save(path.stem, program.call(x, w))
"""


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def x_and_w(rng):
    w = mx.quantize(random_plain(rng, "float32", (8, 96)), "nvfp4")
    return random_plain(rng, "float32", (5, 96)), w


def linear(x, w):
    return mx.scaled_matmul(x, None, w, None)


def export(function, *arguments, platforms=("cpu",), **options):
    checks = mx.disabled_export_checks()
    exporter = jax.export.export(jax.jit(function), platforms=platforms, disabled_checks=checks)
    return exporter(*arguments).serialize(**options)


def test_programs_run_in_a_new_process(x_and_w, tmp_path):
    x, w = x_and_w

    def save(name, function, w, mesh=None, **options):
        (tmp_path / f"{name}.pickle").write_bytes(pickle.dumps((x, w)))
        w = jax.device_put(w, NamedSharding(mesh, P("x"))) if mesh else w
        (tmp_path / f"{name}.exported").write_bytes(export(function, x, w, **options))

    auto, explicit = (
        jax.make_mesh((2,), ("x",), (kind,), devices=jax.devices("cpu")[:2])
        for kind in (AxisType.Auto, AxisType.Explicit)
    )
    save("stored", linear, w, platforms=("cpu", "tpu"))
    save("rounded", lambda x, w: mx.quantize(x, "nvfp4") @ w, w.T)
    mapped = jax.shard_map(linear, mesh=auto, in_specs=(P(), P("x")), out_specs=P(None, "x"))
    with warnings.catch_warnings(action="error", category=UserWarning):
        save("mapped", mapped, w, auto)
    for name, mesh in {"auto": auto, "explicit": explicit}.items():
        with pytest.warns(UserWarning, match="put the call in jax.shard_map"):
            save(name, linear, w, mesh)

    subprocess.run([sys.executable, "-c", RUNNER], cwd=tmp_path, check=True)
    rounded, values = (np.float64(mx.dequantize(q)) for q in (mx.quantize(x, "nvfp4"), w))
    for name in ("stored", "rounded", "mapped", "auto", "explicit"):
        a = rounded if name == "rounded" else np.float64(x)
        assert_product(np.load(tmp_path / f"{name}.npy"), a, values)


def test_a_gradient_can_go_with_it(x_and_w):
    x, w = x_and_w
    program = jax.export.deserialize(export(lambda x: linear(x, w), x, vjp_order=1))
    gradient = jax.grad(lambda x: program.call(x).sum())(x)
    assert_product(gradient, np.ones((5, 8)), np.float64(mx.dequantize(w)).T)


def test_a_program_for_rocm_carries_its_kernel_and_its_release(x_and_w, monkeypatch):
    monkeypatch.setenv("JAX_MXMMA_CHIP", "gfx950")
    text = jax.export.deserialize(export(linear, *x_and_w, platforms=("rocm",))).mlir_module()
    assert f"@{extension.ROCM_TARGET}" in text and r"\7FELF" in text
    assert f'release = "{extension.native.release}"' in text


@pytest.mark.parametrize("call", [linear, lambda x, _: mx.quantize(x, "nvfp4")])
def test_another_build_of_the_same_version_is_refused(x_and_w, monkeypatch, call):
    with monkeypatch.context() as patch:
        patch.setattr(extension.native, "release", f"{mx.__version__}+000000000000")
        program = jax.export.deserialize(export(lambda *x: call(*x), *x_and_w))
    jax.clear_caches()
    message = r"made by release \S+\+0{12} of jax_mxmma, and this is \S+\+\w{12}\. Install"
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        jax.block_until_ready(program.call(*x_and_w))


def test_the_package_has_its_version_and_offers_its_types():
    assert mx.__version__ == importlib.metadata.version("jax_mxmma")
    assert (importlib.resources.files("jax_mxmma") / "py.typed").is_file()
