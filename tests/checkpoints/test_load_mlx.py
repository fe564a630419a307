"""MLX's layers that the config's table does not list."""

import checkpoint_files as files
import numpy as np
import pytest
from checkpoint_files import DATA, refusal

import jax_mxmma as mx

DEFAULT = {"bits": 4, "group_size": 64}
SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 64}


def affine(rng, layer, shape, bits, group):
    """A layer's tensors and its values. As in MLX, each group's extremes get the extreme codes."""
    w = rng.standard_normal((shape[0], shape[1] // group, group))
    codes = np.rint((w - w.min(-1, keepdims=True)) / np.ptp(w, -1, keepdims=True) * (2**bits - 1))
    scales, biases = np.float16(rng.standard_normal((2, *w.shape[:2], 1)))
    string = np.uint8(codes)[..., None] >> np.arange(bits, dtype=np.uint8) & 1
    words = np.packbits(string.reshape(shape[0], -1), -1, "little").view(np.uint32)
    parts = {"weight": words, "scales": scales[..., 0], "biases": biases[..., 0]}
    values = np.float32(codes) * np.float32(scales) + np.float32(biases)
    return {f"{layer}.{name}": x for name, x in parts.items()}, values.reshape(shape)


def write(folder, tensors, quantization, **model):
    return files.write_folder(
        folder, tensors, {"config.json": {"quantization": quantization, **model}}
    )


@pytest.mark.parametrize("table", [DEFAULT, DEFAULT | {"mode": "mxfp4", "group_size": 32}, None])
def test_the_shapes_tell_the_float_modes_apart(table, tmp_path):
    folder, expected = write(tmp_path, files.read(DATA / "mlx")[0], table), files.expected("mlx")
    for name, weight in mx.load(folder, ["*fp?.weight", "experts.weight"]).items():
        np.testing.assert_allclose(mx.dequantize(weight), expected[name], rtol=2**-21, strict=True)


@pytest.mark.parametrize("scheme", [(4, 64), (8, 32), (2, 128), (8, 64), (6, 32), (5, 64)])
def test_a_layers_name_gives_its_width(scheme, rng, tmp_path):
    shapes = {
        **dict.fromkeys(("mlp.up_proj", "mlp.gate_proj", "attn.q_proj"), (256, 128)),
        **dict.fromkeys(("mlp.down_proj", "attn.o_proj"), (128, 256)),
        "lm_head": (7, 128),
    }
    layers = {name: affine(rng, name, shape, *scheme) for name, shape in shapes.items()}
    tensors = {name: x for parts, _ in layers.values() for name, x in parts.items()}
    loaded = mx.load(write(tmp_path, tensors, DEFAULT, text_config=SIZES))
    for name, (_, values) in layers.items():
        np.testing.assert_array_equal(
            files.values_of(loaded[f"{name}.weight"]), values, strict=True
        )


@pytest.mark.parametrize(
    ("layer", "shape", "model"),
    [
        ("x", (3, 128), {}),
        ("x", (3, 128), SIZES),
        ("x", (20, 256), SIZES),
        ("vision.q_proj", (3, 64), SIZES),
        ("experts.up_proj", (3, 64), SIZES | {"routed_expert_hidden_size": 64}),
        ("mamba.out_proj", (3, 256), {"hidden_size": 128, "expand": 2}),
    ],
)
def test_the_default_stands_where_nothing_speaks_against_it(layer, shape, model, rng, tmp_path):
    tensors, values = affine(rng, layer, shape, 4, 64)
    (weight,) = mx.load(write(tmp_path, tensors, DEFAULT, **model)).values()
    np.testing.assert_array_equal(files.values_of(weight), values, strict=True)


@pytest.mark.parametrize(
    ("layer", "shape", "scheme", "model"),
    [
        ("x", (3, 128), (8, 32), SIZES),
        ("down_proj", (3, 256), (8, 32), SIZES),
        ("x", (3, 128), (8, 64), {}),
        ("x", (20, 128), (8, 32), {}),
        ("x", (40, 128), (2, 128), {}),
    ],
)
def test_a_layer_in_doubt_needs_an_entry(layer, shape, scheme, model, rng, tmp_path):
    tensors, values = affine(rng, layer, shape, *scheme)
    with refusal(f"{layer}.weight", scheme, "config.json"):
        mx.load(write(tmp_path, tensors, DEFAULT, **model))
    table = DEFAULT | {layer: dict(zip(DEFAULT, scheme, strict=True))}
    (weight,) = mx.load(write(tmp_path, tensors, table, **model)).values()
    np.testing.assert_array_equal(files.values_of(weight), values, strict=True)


@pytest.mark.parametrize(
    ("table", "complaint"),
    [
        ({"mxfp4": {"mode": "nvfp4"}}, "disagrees"),
        ({"mode": "int3"}, "'int3'"),
        ({"mxfp4": DEFAULT}, "mxfp4.biases"),
    ],
)
def test_a_table_that_is_wrong(table, complaint, tmp_path):
    with refusal("mxfp4.weight", complaint):
        mx.load(write(tmp_path, files.read(DATA / "mlx")[0], table), "mxfp4.weight")


def test_uniform_codes_speak_for_no_other_scheme(rng, tmp_path):
    tensors, _ = affine(rng, "x", (40, 128), 4, 64)
    tensors["x.weight"] = rng.integers(0, 2**32, (40, 16), np.uint32)
    assert mx.load(write(tmp_path, tensors, DEFAULT))["x.weight"].shape == (40, 128)


def test_affine_with_no_config(rng, tmp_path):
    with refusal("x.weight", "config.json"):
        mx.load(files.write_folder(tmp_path, affine(rng, "x", (3, 128), 4, 64)[0], {}))
