"""The plain path of TPUs and NVIDIA GPUs. The `xla:bfloat16` backend runs the same on a CPU."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import assert_by_rows, assert_product, decode, random_buffers, random_operand

import jax_mxmma as mx
from jax_mxmma._backends.xla import matrix_units
from jax_mxmma._core.formats import BF16, F32, FORMATS, I32
from jax_mxmma._core.products import Matmul

SIZES = np.int32([5, 3])
EXACT = ["mxfp8_e4m3", "mxfp8_e5m2", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp4", "mxint8", "nvfp4"]
EXACT += ["fp8_row", "bfloat16", "float8_e5m2"]


def lowered(function, *arguments, platform):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()


def dots(function, *arguments, platform):
    """The types of the operands and the result of each product."""
    text = lowered(function, *arguments, platform=platform)
    assert "custom_call" not in text
    lines = re.findall(r"stablehlo\.dot_general.*", text)
    return {" ".join(re.findall(r"x([a-z]+\d+)\w*>", line)) for line in lines}


def abstract(format, *shape):
    def make():
        is_scaled = FORMATS[format].scale
        return mx.quantize(jnp.ones(shape), format) if is_scaled else jnp.ones(shape, format)

    return jax.eval_shape(make)


def dense(a, b):
    return mx.scaled_matmul(a, None, b, None, implementation="xla")


@pytest.mark.parametrize("format", [*EXACT, "float32", "float16", "fp8_1x128"])
@pytest.mark.parametrize("other", ["mxfp4", "fp8_row"])
def test_every_float_is_multiplied_as_bfloat16(format, other):
    a, b = abstract(format, 8, 128), abstract(other, 16, 128)
    expected = {"bf16 bf16 f32"}
    assert dots(dense, a, b, platform="cuda") == dots(dense, b, a, platform="tpu") == expected


@pytest.mark.parametrize(("format", "products"), [("nvfp4", 1), ("mxfp8_e4m3", 2)])
def test_a_large_product_has_no_loop(format, products):
    """The second product is in the branch for extreme scales, which has a loop over bands."""
    operands = abstract("bfloat16", 8192, 8192), abstract(format, 8192, 8192)
    text = lowered(lambda x, w: x @ w.T, *operands, platform="tpu")
    assert text.count("dot_general") == products == 1 + text.count("stablehlo.while")


def pulled_back(product):
    def gradient(x, w):
        out, backward = jax.vjp(lambda x: product(x, w), x)
        return backward(out)

    return gradient


def grouped(x, w):
    return mx.grouped_matmul(x, None, w, None, SIZES, preferred_element_type=x.dtype)


def step(dot):
    return jax.grad(lambda x, w: (dot(x, w) ** 2).sum(), (0, 1))


CALLS = {
    "stored": (pulled_back(lambda x, w: x @ w.T), "mxfp4", (16, 256)),
    "experts": (pulled_back(grouped), "mxfp8_e4m3", (2, 16, 256)),
    "gathered": (lambda x, w: mx.gather_matmul(x, None, w, None, 1), "mxfp4", (2, 16, 256)),
    "sparse": (lambda x, w: mx.sparse_matmul(x, *mx.sparsify(w)), "bfloat16", (16, 256)),
    "integers": (lambda x, w: dense(x.astype(np.int8), w), "int4", (16, 256)),
    "step": (
        step(lambda x, w: mx.dot_general(x, w, (((1,), (0,)), ((), ())))),
        "bfloat16",
        (256, 16),
    ),
    "expert step": (step(lambda x, w: mx.ragged_dot(x, w, SIZES)), "bfloat16", (2, 256, 16)),
}


@pytest.mark.parametrize("name", CALLS)
def test_every_kind_of_product_uses_them(name):
    function, format, shape = CALLS[name]
    arguments = abstract("bfloat16", 8, 256), abstract(format, *shape)
    assert dots(function, *arguments, platform="tpu") == {
        "i8 i8 i32" if name == "integers" else "bf16 bf16 f32"
    }


def test_a_cpu_keeps_float32():
    a, b = abstract("bfloat16", 8, 128), abstract("mxfp4", 16, 128)
    assert dots(dense, a, b, platform="cpu") == {"f32 f32 f32"}


@pytest.mark.parametrize(
    "formats",
    [("bfloat16", "nvfp4"), ("float32", "fp8_1x128"), ("uint8", "uint8"), ("int4", "uint8")],
)
def test_several_panels_and_chains(rng, monkeypatch, formats):
    a, b = (FORMATS[name] for name in formats)
    problem = Matmul(a, b, I32 if a.is_plain_integer else F32, 3, 300, 1184)
    monkeypatch.setattr(matrix_units, "PANEL_ELEMENTS", 1)
    monkeypatch.setattr(matrix_units, "_INTEGER_CHAIN", 500)
    buffers, *values = random_buffers(rng, problem)
    assert_product(jax.jit(lambda x: matrix_units.matmul(problem, x))(buffers)["out"], *values)


def test_a_large_result_in_bfloat16(rng):
    problem = Matmul(FORMATS["bfloat16"], FORMATS["mxfp4"], BF16, 2048, 2048, 32)
    buffers, *values = random_buffers(rng, problem)
    assert_product(jax.jit(lambda x: matrix_units.matmul(problem, x))(buffers)["out"], *values)


@pytest.mark.parametrize("format", ["float32", "float16"])
def test_terms_add_up_to_their_value(rng, format):
    # Below this a CPU takes the last term for zero.
    least, bits = {"float32": (18 << 23, np.uint32), "float16": (0, np.uint16)}[format]
    largest = np.array(np.inf, format).view(bits)
    x = rng.integers(least, largest, 10_000, bits).view(format)
    x[::2] *= -1
    terms = np.float64(matrix_units.terms(jnp.asarray(x), FORMATS[format]))
    np.testing.assert_array_equal(2.0 ** (-7 * np.arange(len(terms))) @ terms, np.float64(x))


@pytest.mark.parametrize("backend", ["xla:bfloat16"], indirect=True)
@pytest.mark.parametrize("format", ["mxint8", "mxfp8_e5m2", "fp8_1x128"])
@pytest.mark.extremes
def test_scales_on_either_side_of_the_extreme(backend, rng, format):
    a, b = (random_operand(rng, format, (rows, 256)) for rows in (3, 5))
    for exponent in (-120, -49, -48, 48, 49, 120):
        scales = (
            np.full(x[1].shape, 2.0**y).astype(x[1].dtype) for x, y in ((a, exponent), (b, -48))
        )
        backend.check(format, (a[0], next(scales)), format, (b[0], next(scales)))


@pytest.mark.parametrize("backend", ["xla", "xla:bfloat16"], indirect=True)
@pytest.mark.parametrize("is_grouped", [False, True])
def test_a_bfloat16_cotangent_goes_back_through_stored_weights(backend, rng, is_grouped):
    w = random_operand(rng, "mxint8", (2, 150, 64))
    g = rng.normal(size=(8, 150)).astype(jnp.bfloat16)

    def product(x):
        if is_grouped:
            return backend.grouped(x, None, *w, SIZES, preferred_element_type=g.dtype)
        return backend.scaled(x, None, w[0][0], w[1][0], preferred_element_type=g.dtype)

    (gradient,) = jax.jit(jax.linear_transpose(product, np.ones((8, 64), np.float32)))(g)
    assert_by_rows(gradient, g, decode("mxint8", *w).mT, np.repeat([0, is_grouped], SIZES))
