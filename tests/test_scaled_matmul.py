"""Arguments, transformations and lowering. test_conformance.py checks the numbers."""

import jax
import jax.numpy as jnp
import ml_dtypes as md
import numpy as np
import pytest
from reference import assert_product, decode, random_operand, random_plain

import jax_mxmma as mx

E4M3, E8M0, U8 = md.float8_e4m3fn, md.float8_e8m0fnu, np.uint8


def spec(dtype, *shape):
    return jax.ShapeDtypeStruct(shape, dtype)


@pytest.mark.parametrize("format", ["mxfp8_e4m3", "mxfp8_e5m2", "mxfp4", "mxint8", "nvfp4"])
def test_format_is_inferred_where_only_one_fits(rng, format):
    a, b = random_operand(rng, format, (3, 64)), random_operand(rng, format, (4, 64))
    assert_product(mx.scaled_matmul(*a, *b), decode(format, *a), decode(format, *b))


GOOD = {
    "a": spec(E4M3, 4, 64),
    "a_scale": spec(E8M0, 4, 2),
    "b": spec(U8, 6, 32),
    "b_scale": spec(U8, 6, 2),
}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            {"b": spec(U8, 6, 48), "b_scale": spec(U8, 6, 3)},
            ValueError,
            r"K=64 and b \(mxfp4\) has K=96",
        ),
        ({"a": spec(np.float32, 4, 32), "a_scale": None}, ValueError, "K=32 and b"),
        ({"a": spec(np.float32, 4, 65), "a_scale": None}, ValueError, "K=65 and b"),
        (
            {"a_scale": spec(E8M0, 4, 4)},
            ValueError,
            r"a_scale has shape \(4, 4\); expected \(4, 2\)",
        ),
        (
            {"a_scale": spec(E8M0, 2, 4)},
            ValueError,
            r"a_scale has shape \(2, 4\); expected \(4, 2\)",
        ),
        ({"b_scale": spec(U8, 6, 4)}, ValueError, r"b_scale has shape \(6, 4\).*or b_format"),
        (
            {"a_scale": spec(np.float32, 4, 2)},
            TypeError,
            "a_scale has dtype float32; expected float8_e8m0fnu or uint8",
        ),
        ({"a_scale": spec(E4M3, 4, 4)}, TypeError, "a_scale has dtype float8_e4m3fn"),
        ({"b": spec(U8, 6, 48)}, ValueError, "b is ambiguous.*mxfp6_e2m3 or mxfp6_e3m2.*b_format"),
        ({"b": spec(U8, 6, 64)}, ValueError, "b is ambiguous.*mxfp8_e4m3, mxfp8_e5m2 or mxint8"),
        (
            {"b": spec(U8, 6, 30), "b_format": "mxfp4"},
            ValueError,
            "30 bytes in a row; expected whole mxfp4 blocks",
        ),
        (
            {"a_format": "mxfp8_e5m2"},
            TypeError,
            "a has dtype float8_e4m3fn; expected float8_e5m2 or uint8",
        ),
        ({"a_format": "fp8"}, ValueError, "a_format is 'fp8'"),
        (
            {"a": spec(np.float32, 4, 64)},
            TypeError,
            "a has dtype float32.*since a_scale is not None",
        ),
        ({"b_scale": None}, TypeError, "b has dtype uint8.*since b_scale is None"),
        ({"a": spec(np.int8, 4, 64), "a_scale": None}, TypeError, "mxint8 needs its scale"),
        (
            {"a": spec(E4M3, 64), "a_scale": spec(E8M0, 2)},
            ValueError,
            "expected at least 2 dimensions",
        ),
        (
            {
                "a": spec(np.float32, 3, 4, 64),
                "a_scale": None,
                "b": spec(np.float32, 2, 6, 64),
                "b_scale": None,
            },
            ValueError,
            r"leading dimensions \(3,\) and b has \(2,\)",
        ),
        (
            {"preferred_element_type": jnp.int32},
            TypeError,
            "preferred_element_type is int32; expected float32",
        ),
        (
            {"implementation": "simulate:gfx1"},
            ValueError,
            "implementation is 'simulate:gfx1'; expected None",
        ),
        ({"config": {}}, TypeError, "config is {}; expected a jax_mxmma.KernelConfig"),
    ],
)
def test_bad_arguments_raise_at_trace_time(change, error, message):
    arguments = GOOD | change
    arrays = {name: arguments.pop(name) for name in GOOD}
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda arrays: mx.scaled_matmul(**arrays, **arguments), arrays)


@pytest.mark.parametrize("scale_type", [E8M0, U8, np.float32])
@pytest.mark.parametrize("n", [4, 6])
def test_jax_nn_argument_order_is_recognised(scale_type, n):
    arrays = (
        spec(E4M3, 1, 4, 64),
        spec(E4M3, 1, n, 64),
        spec(scale_type, 1, 4, 2),
        spec(scale_type, 1, n, 2),
    )
    with pytest.raises(TypeError, match=r"jax\.nn\.scaled_matmul's order"):
        jax.eval_shape(mx.scaled_matmul, *arrays)


def test_vmap_is_one_call_and_does_not_copy_shared_weights():
    weights = spec(U8, 1024, 512), spec(U8, 1024, 32)
    batched = jax.vmap(
        jax.vmap(lambda x, *w: mx.scaled_matmul(x, None, *w), (1, None, None)), (0, None, None)
    )
    compiled = jax.jit(batched).lower(spec(np.float32, 3, 2, 5, 1024), *weights).compile()
    assert compiled.as_text().count("custom_call_target") == 1
    assert compiled.memory_analysis().temp_size_in_bytes < 1024 * 512


def test_vmap_over_a_scale_alone(rng):
    x, (b, scale) = random_plain(rng, "float32", (3, 64)), random_operand(rng, "mxfp4", (2, 5, 64))
    out = jax.vmap(lambda scale: mx.scaled_matmul(x, None, b[0], scale))(scale)
    assert_product(out, np.float64(x), decode("mxfp4", b[[0, 0]], scale))


@pytest.mark.parametrize("implementation", ["native", "xla"])
def test_weights_are_never_expanded_whole(implementation):
    n = k = 8192
    run = jax.jit(lambda x, *w: mx.scaled_matmul(x, None, *w, implementation=implementation))
    compiled = run.lower(
        spec(np.float32, 1, k), spec(U8, n, k // 2), spec(E8M0, n, k // 32)
    ).compile()
    limit = n * k // 32 if implementation == "native" else n * k
    assert compiled.memory_analysis().temp_size_in_bytes < limit


def lower_for(platform, **kwargs):
    run = jax.jit(lambda arrays: mx.scaled_matmul(**arrays, **kwargs))
    return run.trace(GOOD).lower(lowering_platforms=(platform,)).as_text()


def test_other_platforms_use_xla_unless_native_is_demanded():
    assert "custom_call" not in lower_for("tpu")
    with pytest.raises(mx.UnsupportedError, match="AMD and NVIDIA GPUs only"):
        lower_for("tpu", implementation="native")


@pytest.mark.parametrize("implementation", ["native", "xla"])
def test_strict_promotion_x64_and_disabled_jit(rng, implementation):
    x, w = random_plain(rng, "bfloat16", (2, 3, 40)), random_plain(rng, "float32", (5, 40))
    expected = [
        np.float64(mx.dequantize(mx.quantize(*v))) for v in ((x, "mxfp6_e2m3"), (w, "nvfp4"))
    ]

    def run():
        q = mx.quantize(w, "nvfp4")
        return mx.scaled_matmul(
            x, None, q, None, a_format="mxfp6_e2m3", implementation=implementation
        )

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"), jax.enable_x64():
        assert_product(run(), *expected)
    with jax.disable_jit():
        assert_product(run(), *expected)


def test_a_configuration_is_never_dropped_where_that_would_mislead(monkeypatch):
    x = jnp.ones((16, 64), jnp.int8)
    with pytest.raises(mx.UnsupportedError, match="clamp=True, which only the AMD kernels"):
        mx.scaled_matmul(x, None, x, None, config=mx.KernelConfig(clamp=True), implementation="xla")
    monkeypatch.setenv("JAX_MXMMA_CHIP", "gfx950")
    traced = jax.jit(
        lambda x: mx.scaled_matmul(x, None, x, None, config=mx.KernelConfig(stages=1))
    ).trace(x)
    with pytest.raises(mx.UnsupportedError, match="stages"):
        traced.lower(lowering_platforms=("rocm",))
