"""Matrices that a server may join get one scheme and one global scale, or are refused."""

import numpy as np
import pytest
from exported import ONES, Exported, join, weight

import jax_mxmma as mx

pytestmark = pytest.mark.filterwarnings("error")


def global_scales(out, layers):
    return {out.stored[f"{layer}.weight_global_scale"].item() for layer in layers}


def nvfp4(scales, global_scale, code=0x35):
    """A row with a block for each of `scales`."""
    data = np.full((1, 8 * len(scales)), code, np.uint8)
    scale = np.array([scales], "float8_e4m3fn")
    shape = 1, 16 * len(scales)
    return mx.MXArray(data, scale, np.float32(global_scale), format="nvfp4", shape=shape)


@pytest.mark.parametrize(
    "names", [("q_proj", "k_proj", "v_proj"), ("wq_du", "wk_dv", "g"), ("q_proj.linear", "o", "b")]
)
def test_quantize_tree_gives_nvfp4_that_joins_exactly(names, rng, tmp_path):
    layers = [f"layers.0.attn.{name}" for name in names]
    tensors = {}
    for layer, size in zip(layers, (1, 0.7, 0.003), strict=True):
        # Rows fade away, so that block scales reach E4M3's subnormals.
        fading = np.geomspace(size, size * 1e-7, 37)[:, None]
        tensors[f"{layer}.weight"] = np.float32(rng.normal(size=(37, 48)) * fading)
    packed, _ = mx.quantize_tree(tensors, "nvfp4")
    out = Exported(tmp_path, packed)
    assert len(global_scales(out, layers)) == 1
    for layer in layers:
        np.testing.assert_array_equal(out.values(layer), mx.dequantize(packed[f"{layer}.weight"]))


def test_nvfp4_from_separate_calls_is_joined_by_moving_exponents(rng, tmp_path):
    packed = {}
    for name, size in {"a": 1, "b": 37, "c": 0, "o_proj": 0.1}.items():
        w = np.float32(rng.normal(size=(37, 48)) * size)
        w[0] *= 1e-9  # Its scales are the smallest, and its elements zero.
        packed |= mx.quantize_tree({f"attn.{name}.weight": w}, "nvfp4")[0]
    out, layers = Exported(tmp_path, packed), [name.removesuffix(".weight") for name in packed]
    assert len(global_scales(out, layers)) == 1
    for layer in layers:
        np.testing.assert_array_equal(out.values(layer), mx.dequantize(packed[f"{layer}.weight"]))


@pytest.mark.parametrize(
    ("first", "second", "is_exact"),
    [
        (([448, 1], 2), ([1, 2**-8], 1), True),
        (([448, 1], 2), ([1, 3 * 2**-9], 1), False),
        # Here the larger scales have room to move up instead.
        (([224, 1], 2), ([1, 3 * 2**-9], 1), True),
        (([240, 1], 2), ([1, 3 * 2**-9], 1), False),
        (([448, 1], 3), ([1, 2], 0.75), True),
        (([448, 1], 3), ([448, 2], 2.9), False),
        (([448, 1], 2.0**100), ([1, 2], 2.0**-100), False),
    ],
)
def test_block_scales_move_only_where_e4m3_holds_them(first, second, is_exact, tmp_path):
    weights = {"mlp.gate_proj": nvfp4(*first), "mlp.up_proj": nvfp4(*second)}
    tensors = {f"{layer}.weight": q for layer, q in weights.items()}
    if not is_exact:
        with pytest.raises(ValueError, match=r"up_proj\.weight'\] have.*one call of quantize_tree"):
            Exported(tmp_path, tensors)
        return
    out = Exported(tmp_path, tensors)
    assert len(global_scales(out, weights)) == 1
    for layer, q in weights.items():
        out.assert_holds(layer, q)


def test_nvfp4_that_no_server_joins_keeps_its_global_scales(tmp_path):
    q, doubled, other = (weight("nvfp4", 160, 256, size=size) for size in (1, 2, 0.7))
    weights = {
        "a.gate_proj": q[:32],
        "a.up_proj": q[32:],
        "a.down_proj": other,
        "a.narrow": weight("nvfp4", 8, 32),
        "b.qkv_proj": join(q, doubled),
        "unscaled": mx.MXArray(q.data, q.scale, format="nvfp4", shape=q.shape),
    }
    out = Exported(tmp_path, {f"{name}.weight": q for name, q in weights.items()})
    for layer, q in weights.items():
        out.assert_holds(layer, q)


@pytest.mark.parametrize(
    "other", [weight("nvfp4", 4, 32, size=0.7), weight("fp8_row", 4, 32), ONES]
)
def test_an_unknown_name_counts_as_joined_until_the_caller_says_otherwise(other, tmp_path):
    q = weight("nvfp4", 4, 32)
    tensors = {"attn.q_proj.weight": q, "attn.novel.weight": other}
    with pytest.raises(ValueError, match=r"pass linear='attn\.novel\.weight'"):
        Exported(tmp_path, tensors)
    out = Exported(tmp_path, tensors, {"linear": "attn.novel.weight"})
    out.assert_holds("attn.q_proj", q)
    assert (out.group("attn.novel") is None) == (other is ONES)


@pytest.mark.parametrize(
    ("first", "second", "plain"),
    [
        ("q_proj.weight", "v_proj.weight", ONES),
        ("mlp.w1.weight", "mlp.w2.weight", ONES),
        ("experts.0.up_proj.weight", "experts.1.down_proj.weight", ONES),
        ("experts.0.down_proj.weight", "experts.gate_up_proj", ONES[None]),
    ],
)
def test_a_mixture_in_one_kernel_is_refused(first, second, plain, tmp_path):
    with pytest.raises(ValueError, match="expected one format for both") as caught:
        Exported(tmp_path, {first: weight("mxfp4", 4, 32), second: plain})
    for name, format in ((first, "mxfp4"), (second, "plain")):
        assert f"{name.removesuffix('.weight')!r} ({format})" in str(caught.value)


def test_joined_layers_with_an_input_scale_keep_their_own_weight_scales(tmp_path):
    weights = {f"a.{x}_proj": weight("fp8_tensor", 8, 32, size=i + 1) for i, x in enumerate("qk")}
    tensors = {f"{layer}.weight": q for layer, q in weights.items()}
    tensors |= {f"{layer}.input_scale": np.float32(2) for layer in weights}
    with pytest.raises(ValueError, match=r"input scales .*'a.k_proj': 3\.0.*expected one value"):
        Exported(tmp_path, tensors | {"a.k_proj.input_scale": np.float32(3)})
    out = Exported(tmp_path, tensors)
    for layer, q in weights.items():
        assert out.group(layer)["weights"]["strategy"] == "channel"
        out.assert_holds(layer, q)
