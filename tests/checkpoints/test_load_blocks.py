"""FP8 comes exactly in blocks of any shape, mixed in one file or restarting in a joined matrix."""

import functools

import checkpoint_files as files
import ml_dtypes
import numpy as np
import pytest
from checkpoint_files import E4M3, E8M0, assert_weight, fp8, refusal

import jax_mxmma as mx

E5M2 = ml_dtypes.float8_e5m2
HEADS = {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 40}


@pytest.fixture
def write(tmp_path):
    def write(layers, block=(128, 128), **model):
        tensors = {}
        for layer, (data, scale, _) in layers.items():
            tensors |= {f"{layer}.weight": data, f"{layer}.weight_scale_inv": scale}
        config = block and {"quant_method": "fp8", "weight_block_size": block}
        return files.write_model(tmp_path, tensors, config, **model)

    return write


def joined(rng, heights, block=(128, 128), dtype=np.float32):
    parts = [fp8(rng, (height, 300), block, dtype) for height in heights]
    return [*map(np.concatenate, zip(*parts, strict=True))]


@pytest.mark.parametrize(
    ("block", "scales", "elements", "format"),
    [
        ((64, 64), np.float32, E4M3, None),
        ((3, 50), ml_dtypes.bfloat16, E4M3, None),
        ((1, 16), E8M0, E4M3, None),
        ((130, 1), np.float32, E4M3, None),
        ((64, 96), E8M0, E4M3, "mxfp8_e4m3"),
        ((16, 300), np.float32, E4M3, "fp8_row"),
        ((32, 32), E8M0, E5M2, "mxfp8_e5m2"),
        ((128, 128), np.float32, E5M2, None),
        ((128, 128), np.float32, ml_dtypes.float8_e4m3fnuz, None),
    ],
)
def test_any_block_is_packed_or_expanded(block, scales, elements, format, rng, write):
    layer = fp8(rng, (2, 130, 300), block, scales, elements)
    assert_weight(mx.load(write({"a": layer}, block))["a.weight"], format, layer[2])


def test_powers_of_two_in_float32_stay_packed(rng, write):
    data, scale, values = fp8(rng, (70, 100), (32, 32), E8M0)
    folder = write({"a": (data, np.float32(scale), values)}, (32, 32))
    assert_weight(mx.load(folder)["a.weight"], "mxfp8_e4m3", values)


@pytest.mark.parametrize("stated", [(128, 128), (32, 32), None])
def test_one_file_with_blocks_of_several_shapes(stated, rng, write):
    kinds = {
        "tiles": ((128, 128), np.float32, "fp8_128x128"),
        "groups": ((1, 128), np.float32, "fp8_1x128"),
        "small": ((32, 32), E8M0, "mxfp8_e4m3"),
        "table": ((1, 32), E8M0, "mxfp8_e4m3"),
        "middling": ((64, 64), np.float32, None),
        "rows": ((1, 300), np.float32, "fp8_row"),
        "whole": ((200, 300), np.float32, "fp8_tensor"),
    }
    layers = {name: fp8(rng, (200, 300), *kind[:2]) for name, kind in kinds.items()}
    loaded = mx.load(write(layers, stated))
    for name, (*_, format) in kinds.items():
        assert_weight(loaded[f"{name}.weight"], format, layers[name][2])


@pytest.mark.parametrize(
    ("shape", "block", "stated"),
    [
        ((192, 192), (96, 96), None),
        ((4, 192), (1, 96), (32, 32)),
        ((256, 512), (64, 256), (128, 128)),
        ((256, 256), (64, 128), (128, 128)),
    ],
)
def test_an_unstated_block_that_the_shapes_do_not_settle(shape, block, stated, rng, write):
    with refusal("a.weight_scale_inv", "weight_block_size"):
        mx.load(write({"a": fp8(rng, shape, block)}, stated))


@pytest.mark.parametrize(
    ("layer", "heights", "model"),
    [
        ("gate_up_proj", [150, 150], {}),
        ("gate_up_proj", [400], {}),
        ("qkv_proj", [400], HEADS),
        ("qkv_proj", [288, 48, 48], HEADS | {"num_key_value_heads": 1, "head_dim": 48}),
        ("qkv_proj", [270] * 3, {"num_attention_heads": 3, "num_key_value_heads": 3}),
        ("qkv_proj", [140] * 4, HEADS | {"num_key_value_heads": 4}),
        # One grid would have as many rows as these.
        ("qkv_proj", [200, 200], HEADS | {"attention_projection_layout": "fused_qkv"}),
        ("qkv_proj", [200, 200], HEADS | {"model_type": "mimo_v2"}),
    ],
)
def test_a_grid_for_each_part_or_shard(layer, heights, model, rng, write):
    parts = joined(rng, heights)
    loaded = mx.load(write({layer: parts}, **model))
    assert_weight(loaded[f"{layer}.weight"], "fp8_128x128", parts[2])


@pytest.mark.parametrize(("dtype", "format"), [(E8M0, "mxfp8_e4m3"), (np.float32, None)])
def test_joined_matrices_in_other_blocks_than_the_configs(dtype, format, rng, write):
    parts = joined(rng, [70, 70], (32, 32), dtype)
    assert_weight(mx.load(write({"w13": parts}))["w13.weight"], format, parts[2])


def test_grids_that_may_be_of_parts_or_of_shards(rng, write):
    load = functools.partial(write, {"qkv_proj": joined(rng, [160, 160])})
    with refusal("qkv_proj.weight", "attention_projection_layout"):
        mx.load(load(**HEADS | {"head_dim": 32}))
    with refusal("qkv_proj.weight", "disagrees"):
        mx.load(load())
