"""What a public call becomes for an NVIDIA GPU, and why it may not."""

import contextlib
import re
import types
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cuda import pathfinder
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from reference import assert_product, random_nvfp4, random_plain

import jax_mxmma as mx
from jax_mxmma.__main__ import main
from jax_mxmma._backends import cuda, extension, rocm_plugin, table
from jax_mxmma._cuda import nvrtc

A100 = {"compute_capability": "8.0", "core_count": 108, "shared_memory_per_block_optin": 166912}


@pytest.fixture(autouse=True)
def gpus(monkeypatch):
    """The devices that JAX seems to have. With none, calls are lowered for Hopper."""
    monkeypatch.setattr(cuda, "devices", lambda: gpus)
    monkeypatch.setattr(rocm_plugin, "failure", lambda: None)
    monkeypatch.setenv("JAX_MXMMA_CHIP", "sm_90")
    table._warn_once.cache_clear()
    jax.clear_caches()
    gpus = []
    with warnings.catch_warnings(action="error", category=UserWarning):
        yield gpus


def device(**changes):
    return types.SimpleNamespace(**A100 | changes)


def abstract(format, *shape):
    def make():
        is_plain = format in ("bfloat16", "float32", "int8")
        return jnp.ones(shape, format) if is_plain else mx.quantize(jnp.ones(shape), format)

    return jax.eval_shape(make)


def lowered(function, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def branches_on_data(text):
    """JAX 0.10 also lowers a choice by platform to a `case`, but its index is a constant."""
    return "stablehlo.while" in text or "(tensor<i1>) -> tensor<i32>" in text


def steps(text):
    """Our kernels and XLA's products, in order."""
    return [x or "dot" for x in re.findall(r'name = "mxmma_(\w+)"|stablehlo\.dot_general', text)]


def product(a, b, **options):
    return mx.scaled_matmul(a, None, b, None, preferred_element_type=jnp.bfloat16, **options)


SMALL = abstract("bfloat16", 2, 64), abstract("mxfp4", 16, 64)


@pytest.mark.parametrize(
    ("chip", "a", "b", "m", "expected"),
    [
        ("sm_90", "bfloat16", "mxfp4", 1, "few_rows"),
        ("sm_90", "float32", "nvfp4", 16, "few_rows"),
        ("sm_90a", "bfloat16", "mxfp4", 8192, "many_rows"),
        ("sm_90", "bfloat16", "mxfp8", 512, "many_rows mend"),
        ("sm_90", "bfloat16", "mxfp8", 8192, "expand dot mend"),
        ("sm_90", "fp8_row", "fp8_row", 8192, "many_rows"),
        ("sm_90", "fp8_1x128", "fp8_128x128", 8192, "many_rows mend"),
        ("sm_90", "bfloat16", "uint4_1x128_bf16", 1, "few_rows"),
        ("sm_90", "bfloat16", "int4_1x32_f16", 8192, "many_rows"),
        ("sm_90", "bfloat16", "uint4_1x128_bf16", 8192, "many_rows mend"),
        ("sm_90", "bfloat16", "int8_row", 8192, "many_rows"),
        ("sm_90", "int8_row", "int8_row", 64, "few_rows mend"),
        ("sm_80", "int8_row", "int8_row", 8192, "dot mend"),
        ("sm_80", "bfloat16", "int4_1x32_f16", 8192, "dot dot"),
        ("sm_80", "bfloat16", "mxint8", 64, "few_rows"),
        ("sm_80", "bfloat16", "nvfp4", 8192, "expand dot"),
        ("sm_100", "mxfp4", "mxfp4", 8192, "expand expand dot mend"),
        ("sm_120", "bfloat16", "bfloat16", 8192, "dot"),
        ("sm_120", "int8", "int8", 8192, "dot"),
    ],
)
def test_routes(monkeypatch, chip, a, b, m, expected):
    monkeypatch.setenv("JAX_MXMMA_CHIP", chip)
    operands = abstract(a, m, 8192), abstract(b, 8192, 8192)
    announced = pytest.warns(match='"native" runs plain JAX operations here')
    with announced if "dot" in expected else contextlib.nullcontext():
        text = lowered(lambda a, b: product(a, b, implementation="native"), *operands)
    assert steps(text) == expected.split()
    assert not branches_on_data(text)


@pytest.mark.parametrize(
    ("b", "m", "expected"),
    [
        ("mxfp4", 8, "across across_finish"),
        ("nvfp4", 2048, "across_expand dot across_mend"),
        ("uint4_1x128_bf16", 2048, "across_expand dot dot across_mend"),
    ],
)
def test_routes_of_a_gradient(b, m, expected):
    def gradient(g, w):
        return jax.vjp(lambda x: product(x, w), g)[1](g)

    text = lowered(gradient, abstract("bfloat16", m, 8192), abstract(b, 8192, 8192))
    assert steps(text) == expected.split()
    assert not branches_on_data(text)


def test_rows_are_rounded_to_int8_by_design_in_plain_operations():
    x, w = abstract("bfloat16", 16, 256), abstract("int8_row", 64, 256)
    assert steps(lowered(lambda *x: product(*x, a_format="int8_row"), x, w)) == ["few_rows", "mend"]
    with pytest.warns(UserWarning, match="no kernel that rounds to integer formats"):
        lowered(lambda x: mx.quantize(x, "uint4_1x32", implementation="native"), x)


@pytest.mark.parametrize("format", ["nvfp4", "uint4_1x128_f16", "uint8_row"])
def test_nothing_else_touches_a_plain_products_buffers(format):
    x, w = abstract("bfloat16", 16, 256), abstract(format, 3, 64, 256)
    bias, index = abstract("bfloat16", 3, 64), np.int32(1)
    text = lowered(
        lambda x, w, i, b: mx.gather_matmul(x, None, w, None, i, bias=b), x, w, index, bias
    )
    assert steps(text) == ["few_rows"]
    assert not any(f"stablehlo.{name}" in text for name in ("convert", "gather", "select", "pad"))


def test_a_training_step_reads_each_matrix_once():
    def step(x, w, g):
        layer = lambda x, w: mx.dot_general(x, w, (((1,), (1,)), ((), ())))  # noqa: E731
        out, backward = jax.vjp(layer, x, w)
        return out, backward(g)

    found = steps(lowered(step, *[abstract("bfloat16", 4096, 4096)] * 3))
    assert (found.count("quantize"), found.count("dot")) == (3, 3)


def test_the_chips_facts_come_from_its_devices(gpus, monkeypatch):
    gpus += [device(), device(core_count=42)]
    assert (cuda.target().name, cuda.target().units) == ("sm_80", 42)
    gpus[:] = [device(compute_capability="12.1", shared_memory_per_block_optin=60_000)]
    assert 'chip = "sm_121"' in lowered(product, *SMALL)
    gpus.append(device(core_count=7))
    monkeypatch.setenv("JAX_MXMMA_CHIP", "sm_80")
    assert cuda.target().units == 7


def no_nvrtc(gpus, monkeypatch):
    def missing(name):
        raise pathfinder.DynamicLibNotFoundError(name)

    monkeypatch.setattr(nvrtc, "_library", nvrtc._library.__wrapped__)
    monkeypatch.setattr(pathfinder, "load_nvidia_dynamic_lib", missing)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (no_nvrtc, r"NVRTC was not found; jax\[cuda12\]"),
        (lambda gpus, _: gpus.append(device(compute_capability="7.5")), "sm_75; expected sm_80"),
        (lambda gpus, _: gpus.append(device(compute_capability="99.0")), "compile for sm_990"),
        (lambda _, patch: patch.setenv("JAX_MXMMA_CHIP", "gfx950"), "no NVIDIA GPU; set JAX_"),
        (
            lambda _, patch: patch.setenv("JAX_MXMMA_CHIP", "sm90"),
            "CHIP is 'sm90'; expected sm_",
        ),
    ],
)
def test_a_call_falls_back_once_with_the_reason(gpus, monkeypatch, capsys, spoil, reason):
    spoil(gpus, monkeypatch)

    def twice(x, w):
        return product(x, w, config=mx.KernelConfig(tile_m=64)), product(x, w, a_format="mxfp8")

    with pytest.warns(UserWarning, match=reason) as caught:
        assert "custom_call" not in lowered(twice, *SMALL)
    assert len(caught) == 1
    with pytest.raises(mx.UnsupportedError, match=reason):
        lowered(lambda *x: product(*x, implementation="native"), *SMALL)
    assert main(["info"]) == 0
    assert "\ncuda              unavailable: " in capsys.readouterr().out


def test_an_amd_configuration_is_ignored():
    text = lowered(lambda *x: product(*x, config=mx.KernelConfig(expand="both")), *SMALL)
    assert steps(text) == ["few_rows"]


def test_sizes_past_the_limit_are_refused():
    x, w = abstract("bfloat16", 1, 32), abstract("mxfp4", 2**31 - 8, 32)
    with pytest.raises(mx.UnsupportedError, match="b's rows is 2147483640; the NVIDIA kernels"):
        lowered(lambda *x: product(*x, implementation="native"), x, w)


def test_an_exported_program_carries_its_cubin_and_its_release():
    checks = mx.disabled_export_checks()
    exporter = jax.export.export(
        jax.jit(product), platforms=["cuda", "cpu"], disabled_checks=checks
    )
    x, w = jnp.ones((2, 64), jnp.bfloat16), mx.quantize(jnp.ones((16, 64)), "mxfp4")
    program = jax.export.deserialize(exporter(x, w).serialize())
    text = program.mlir_module()
    assert f"@{extension.CUDA_TARGET}" in text and r"\7FELF" in text
    assert f'release = "{extension.native.release}"' in text
    np.testing.assert_array_equal(program.call(x, w), np.full((2, 16), 64))


@pytest.mark.parametrize("specs", [(P("x"), P(), P("x")), (P(), P("x"), P(None, "x"))])
def test_shards_and_their_gradients_in_the_simulator(rng, specs):
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    x, (w, values) = random_plain(rng, "float32", (160, 64)), random_nvfp4(rng, (48, 64))
    g = random_plain(rng, "float32", (160, 48))

    @jax.shard_map(mesh=mesh, in_specs=specs[:2], out_specs=specs[2])
    def layer(x, w):
        return mx.scaled_matmul(x, None, w, None, implementation="simulate:sm_90")

    x = jax.device_put(x, NamedSharding(mesh, specs[0]))
    out, backward = jax.vjp(jax.jit(lambda x: layer(x, w)), x)
    assert_product(out, np.float64(x), values, 1e-4)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*XLA multiplies what the kernels have expanded")
        (gradient,) = backward(g)
    assert_product(gradient, np.float64(g), values.T, 1e-4)


def test_info_and_kernel_know_the_chip(capsys, tmp_path):
    assert main(["info"]) == 0
    text = capsys.readouterr().out
    assert "kernels for sm_90 with 132 units, and wgmma" in text and nvrtc.version() in text

    options = "kernel --chip sm_90a --shape 300,500,700 --a mxfp8 --b mxfp4"
    assert main([*options.split(), "--out", str(tmp_path / "new")]) == 0
    assert "0 bytes spilled" in capsys.readouterr().out
    names = [f"{i}-mxmma_{x}" for i, x in enumerate(("expand", "many_rows", "mend"), 1)]
    assert sorted(x.stem for x in tmp_path.glob("new/*.cu")) == names
    assert (tmp_path / "new" / f"{names[1]}.cubin").read_bytes().startswith(b"\x7fELF")

    assert main([*options.split(), "--config", "expanded"]) == 0
    assert capsys.readouterr().out.count("mxmma_expand") == 2
    assert main([*options.split(), "--config", "tile_m=3"]) == 2
    assert "'tile_m=3'; expected parts of one of these:\n  many_rows," in capsys.readouterr().err
    assert main(["kernel", "--chip", "sm_80", "--shape", "64,64", "--columns", "nvfp4"]) == 0
    assert "mxmma_quantize" in capsys.readouterr().out


def test_a_branch_on_data_is_seen():
    branch = jax.jit(lambda x: jax.lax.cond(x > 0, abs, jax.lax.sin, x))
    assert branches_on_data(branch.lower(1.0).as_text())
