"""MLX's layers that the config's table does not list."""

import itertools

import checkpoint_files as files
import numpy as np
import pytest
from checkpoint_files import DATA, refusal

import jax_mxmma as mx

DEFAULT = {"bits": 4, "group_size": 64}
SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 64}
RIVALS = [[(2, 64), (4, 32)], [(3, 64), (6, 32)], [(2, 128), (4, 64), (8, 32)], [(4, 128), (8, 64)]]
WEIGHTS = {
    "normal": lambda rng, shape: rng.standard_normal(shape),
    "uniform": lambda rng, shape: rng.uniform(-1, 1, shape),
    "heavy tails": lambda rng, shape: rng.standard_t(2, shape),
    "ternary": lambda rng, shape: rng.integers(-1, 2, shape) * 1.0,
    "positive": lambda rng, shape: rng.uniform(0, 1, shape),
    "padded": lambda rng, shape: rng.standard_normal(shape) * (np.arange(shape[0]) > 1)[:, None],
}


def packed(layer, codes, scales, biases, bits):
    """A layer's tensors and its values, from `[rows, groups, group]` codes."""
    scales, biases = np.float16(scales), np.float16(biases)
    string = np.uint8(codes)[..., None] >> np.arange(bits, dtype=np.uint8) & 1
    words = np.packbits(string.reshape(len(codes), -1), -1, "little").view(np.uint32)
    parts = {"weight": words, "scales": scales[..., 0], "biases": biases[..., 0]}
    values = np.float32(codes) * np.float32(scales) + np.float32(biases)
    return {f"{layer}.{name}": x for name, x in parts.items()}, values.reshape(len(codes), -1)


def affine(rng, layer, shape, bits, group, weights=WEIGHTS["normal"], feedback=0.0):
    """As in MLX, each group's largest magnitude gets the code 0, and zero gets a whole code."""
    w, top = weights(rng, shape).reshape(shape[0], -1, group), 2**bits - 1
    w = w * rng.uniform(0.5, 2, (*w.shape[:2], 1))
    edge = np.take_along_axis(w, np.abs(w).argmax(-1, keepdims=True), -1)
    zero = np.rint(np.abs(edge) / np.maximum(np.ptp(w, -1, keepdims=True) / top, 1e-7))
    scales = np.where(zero == 0, -1e-7, -edge / np.maximum(zero, 1))
    codes = np.rint((w - edge) / scales + feedback * rng.standard_normal(w.shape))
    return packed(layer, np.clip(codes, 0, top), scales, edge, bits)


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
        # The name suggests 8 bits in groups of 32, but this model's attention has a wider input.
        ("attn.q_proj", (3, 256), SIZES),
    ],
)
def test_the_default_stands_where_the_numbers_bear_it_out(layer, shape, model, rng, tmp_path):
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


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("rows", [3, 40])
def test_the_default_loads_and_any_other_scheme_raises(weights, rows, rng, tmp_path):
    for scheme, default in (x for rivals in RIVALS for x in itertools.product(rivals, rivals)):
        tensors, values = affine(rng, "x", (rows, 256), *scheme, WEIGHTS[weights])
        folder = write(tmp_path, tensors, dict(zip(DEFAULT, default, strict=True)))
        if scheme == default:
            loaded = files.values_of(mx.load(folder)["x.weight"])
            np.testing.assert_array_equal(loaded, values, strict=True)
        else:
            with refusal("x.weight", scheme, '"bits" and "group_size"', "config.json"):
                mx.load(folder)


@pytest.mark.parametrize("scheme", RIVALS[2])
def test_codes_that_gptq_has_moved(scheme, rng, tmp_path):
    tensors, values = affine(rng, "x", (40, 256), *scheme, feedback=0.5)
    folder = write(tmp_path, tensors, dict(zip(DEFAULT, scheme, strict=True)))
    loaded = files.values_of(mx.load(folder)["x.weight"])
    np.testing.assert_array_equal(loaded, values, strict=True)


@pytest.mark.parametrize("scheme", RIVALS[2])
def test_weights_of_one_sign_far_from_zero(scheme, rng, tmp_path):
    tensors, values = affine(rng, "x", (40, 256), *scheme, lambda rng, s: rng.normal(99, 1, s))
    folder = write(tmp_path, tensors, dict(zip(DEFAULT, scheme, strict=True)))
    loaded = files.values_of(mx.load(folder)["x.weight"])
    np.testing.assert_array_equal(loaded, values, strict=True)
    if scheme != (4, 64):
        with refusal("x.weight", scheme, "config.json"):
            mx.load(write(tmp_path, tensors, DEFAULT))


@pytest.mark.parametrize("rows", [1, 40])
def test_symmetric_bytes_that_lack_the_code_0_are_not_the_default(rows, rng, tmp_path):
    codes, scales = rng.integers(1, 256, (rows, 2, 32)), rng.uniform(1, 2, (rows, 2, 1))
    with refusal("x.weight", (8, 32), "config.json"):
        mx.load(write(tmp_path, packed("x", codes, scales, -128 * scales, 8)[0], DEFAULT))


@pytest.mark.parametrize("zero_rows", [600, 603])
def test_rows_of_zeros_say_nothing(zero_rows, rng, tmp_path):
    def weights(rng, shape):
        return rng.standard_normal(shape) * (np.arange(603) >= zero_rows)[:, None]

    tensors, values = affine(rng, "x", (603, 128), 4, 64, weights)
    loaded = files.values_of(mx.load(write(tmp_path, tensors, DEFAULT))["x.weight"])
    np.testing.assert_array_equal(loaded, values, strict=True)
    if zero_rows < 603:
        with refusal("x.weight", (8, 32), "config.json"):
            mx.load(write(tmp_path, affine(rng, "x", (603, 128), 8, 32, weights)[0], DEFAULT))


def test_biases_of_another_shape_are_named(rng, tmp_path):
    tensors, _ = affine(rng, "x", (3, 128), 4, 64)
    with refusal("x.weight", "x.biases"):
        mx.load(write(tmp_path, tensors | {"x.biases": tensors["x.biases"][:2]}, DEFAULT))


def test_affine_with_no_config(rng, tmp_path):
    with refusal("x.weight", "config.json"):
        mx.load(files.write_folder(tmp_path, affine(rng, "x", (3, 128), 4, 64)[0], {}))
