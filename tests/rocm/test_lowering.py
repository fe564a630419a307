"""What JAX emits for ROCm. None of it needs a GPU or the plugin."""

import functools
import re
import types
import warnings

import jax
import jax.numpy as jnp
import pytest

import jax_mxmma as mx
from jax_mxmma._backends import extension, rocm
from jax_mxmma._core.formats import F32, FORMATS
from jax_mxmma._core.problem import UnsupportedError
from jax_mxmma._core.products import Matmul
from jax_mxmma._rocm.hardware.chips import CHIPS
from jax_mxmma._rocm.kernels.few_rows.candidates import make_plan
from jax_mxmma._rocm.toolchain.compiler import compile_kernel

MXFP4 = FORMATS["mxfp4"]


def operand(*rows, k=256):
    return [jax.ShapeDtypeStruct((*rows, k // count), jnp.uint8) for count in (2, 32)]


def lower(function, *arguments, **options):
    jitted = jax.jit(functools.partial(function, **options))
    return jitted.trace(*arguments).lower(lowering_platforms=("rocm",)).as_text()


def targets(text):
    return re.findall(r"custom_call @(\w+)", text)


def code_object(text):
    escaped = re.search(r'code_object = "([^"]*)"', text)[1].encode()
    return re.sub(
        rb"\\(\\|..)", lambda m: m[1] if m[1] == b"\\" else bytes([int(m[1], 16)]), escaped
    )


def gpu(chip, units=None):
    units = units or CHIPS.get(chip, CHIPS["gfx1200"]).units
    return types.SimpleNamespace(compute_capability=chip, core_count=units)


@pytest.fixture(autouse=True)
def gpus(monkeypatch):
    """The chips of the GPUs that JAX seems to have: none at first."""
    chips = []
    monkeypatch.setattr(rocm, "devices", lambda: [gpu(chip) for chip in chips])
    monkeypatch.setenv("JAX_MXMMA_CHIP", "gfx950")
    jax.clear_caches()
    return chips


def test_the_chip_comes_from_the_device_and_else_from_the_setting(gpus, monkeypatch):
    assert rocm.target_chip() == "gfx950"
    gpus += ["gfx942", "gfx942"]
    assert rocm.target_chip() == "gfx942"
    gpus += ["gfx1036"]
    assert rocm.target_chip() == "gfx950"
    monkeypatch.delenv("JAX_MXMMA_CHIP")
    with pytest.raises(UnsupportedError, match=r"several .*\(gfx1036, gfx942\).*JAX_MXMMA_CHIP"):
        rocm.target_chip()
    gpus.clear()
    with pytest.raises(UnsupportedError, match=r"no AMD GPU.*JAX_MXMMA_CHIP"):
        rocm.target_chip()


def test_a_gpu_with_fewer_units_gets_kernels_of_its_own(monkeypatch):
    def launched(*units):
        jax.clear_caches()
        monkeypatch.setattr(rocm, "devices", lambda: [gpu("gfx950", count) for count in units])
        text = lower(mx.scaled_matmul, *operand(512), *operand(1024))
        return int(re.search(r"grid = \D*(\d+)", text.replace("i64", ""))[1])

    assert launched(256) > launched(256, 32) == 32


@pytest.mark.parametrize("chip", ["gfx950", "gfx1201"])
def test_one_custom_call_carries_the_chips_code_object(gpus, chip):
    gpus.append(chip)
    text = lower(mx.scaled_matmul, *operand(5), *operand(16))
    kernel = make_plan(Matmul(MXFP4, MXFP4, F32, 5, 16, 256), chip).kernel()
    assert targets(text) == [extension.ROCM_TARGET]
    assert code_object(text) == compile_kernel(kernel).code_object
    # Nothing is converted, padded or shuffled on the way.
    assert set(re.findall(r"stablehlo\.(\w+)", text)) <= {
        "custom_call",
        "constant",
        "reshape",
        "broadcast_in_dim",
    }


def test_a_batch_is_one_launch_and_shares_its_weights():
    batched = jax.vmap(mx.scaled_matmul, (0, 0, None, None))
    text = lower(batched, *operand(3, 5), *operand(16))
    assert targets(text) == [extension.ROCM_TARGET]
    assert "3x16x128xui8" not in text


def test_partial_sums_are_added_in_float32_in_a_fixed_order():
    options = {"config": mx.KernelConfig(split_k=3), "preferred_element_type": jnp.bfloat16}
    text = lower(mx.scaled_matmul, *operand(5, k=768), *operand(16, k=768), **options)
    assert len(re.findall(r"stablehlo\.add .*5x16xf32", text)) == 2
    assert "stablehlo.reduce" not in text


def test_a_sparse_product_is_one_custom_call():
    a, b = (jax.ShapeDtypeStruct(shape, jnp.float16) for shape in [(5, 64), (16, 32)])
    text = lower(mx.sparse_matmul, a, b, jax.ShapeDtypeStruct((16, 8), jnp.uint8))
    assert targets(text) == [extension.ROCM_TARGET]


def test_an_unknown_chip_falls_back_with_one_warning(gpus):
    gpus.append("gfx803")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        texts = [lower(mx.scaled_matmul, *operand(m), *operand(16)) for m in (5, 6)]
    assert [targets(text) for text in texts] == [[], []]
    assert len(caught) == 1
    assert "gfx803" in str(caught[0].message)
    with pytest.raises(UnsupportedError, match="gfx803"):
        lower(mx.scaled_matmul, *operand(5), *operand(16), implementation="native")
