"""`export` writes compressed-tensors' layout. Files are decoded here by that layout alone.

The checks in servers/ have the servers' own code read exports.
"""

import json
import re

import checkpoint_files as files
import ml_dtypes
import numpy as np
import pytest
from exported import ONES, Exported, join, weight
from reference import INTEGERS

import jax_mxmma as mx
from jax_mxmma._core.formats import SCALED_FORMATS

pytestmark = pytest.mark.filterwarnings("error")

# The format's name, the strategy, and the scales of a weight of 160 by 256.
LAYOUTS = {
    "mxfp4": ("mxfp4-pack-quantized", "group", "uint8", (160, 8)),
    "nvfp4": ("nvfp4-pack-quantized", "tensor_group", "float8_e4m3fn", (160, 16)),
    "mxfp8_e4m3": ("mxfp8-quantized", "group", "uint8", (160, 8)),
    "fp8_128x128": ("float-quantized", "block", "float32", (2, 2)),
    "fp8_row": ("float-quantized", "channel", "float32", (160, 1)),
    "fp8_tensor": ("float-quantized", "tensor", "float32", (1,)),
}


@pytest.mark.parametrize("format", LAYOUTS)
def test_each_format(format, tmp_path):
    name, strategy, dtype, shape = LAYOUTS[format]
    q = weight(format, 160, 256)
    out = Exported(tmp_path, {"a.weight": q, "flax.weight": q.T})
    assert out.quantization["format"] == out.group("a")["format"] == name
    assert out.group("a")["weights"]["strategy"] == strategy
    assert out.group("a")["input_activations"] is None
    scale = out.stored["a.weight_scale"]
    assert (scale.dtype.name, scale.shape) == (dtype, shape)
    for layer in ("a", "flax"):
        out.assert_holds(layer, q)


def test_formats_mix_and_plain_layers_are_ignored(tmp_path):
    weights = {format: weight(format, 160, 256) for format in LAYOUTS}
    plain = {"o.weight": ONES.T, "norm.weight": ONES[0], "step": np.uint8(3)}
    out = Exported(tmp_path, {f"{name}.weight": q for name, q in weights.items()} | plain)
    assert out.quantization["format"] == "mixed-precision"
    assert {"lm_head", "o"} <= {*out.quantization["ignore"]}
    for layer, q in weights.items():
        out.assert_holds(layer, q)
    for name, array in plain.items():
        np.testing.assert_array_equal(out.stored[name], array, strict=True)


def test_a_producers_checkpoint_comes_back_as_it_wrote_it(tmp_path):
    source = files.DATA / "compressed-tensors-mixed"
    tensors = {n: x for n, x in mx.load(source).items() if re.search("[qk]_proj|mlp", n)}
    # Its global scales are not shared, so keep one matrix of each joined set.
    tensors = {n: x for n, x in tensors.items() if not re.search("k_proj|up_proj", n)}
    out, theirs = Exported(tmp_path, tensors), files.read(source / "model.safetensors")[0]
    assert len(out.stored) == 8
    for name, array in out.stored.items():
        assert (array.dtype, array.shape) == (theirs[name].dtype, theirs[name].shape)
        np.testing.assert_allclose(array.astype(float), theirs[name].astype(float), rtol=2e-7)
    config = json.loads((source / "config.json").read_text())["quantization_config"]
    for group in out.quantization["config_groups"].values():
        assert group["weights"] in [x["weights"] for x in config["config_groups"].values()]


def test_the_old_quantization_config_goes_and_the_callers_stays(tmp_path):
    old = {"quantization_config": {"quant_method": "fp8"}}
    config = {"model_type": "llama", "text_config": {"hidden_size": 32, **old}, **old}
    out = Exported(tmp_path, {"a.weight": ONES}, **config)
    assert out.config == {"model_type": "llama", "text_config": {"hidden_size": 32}}
    assert "quantization_config" in config["text_config"]


def test_scales_that_rows_no_longer_share_are_all_kept(tmp_path):
    small, large = (weight("fp8_tensor", 160, 256, size=size) for size in (1, 3))
    tensors = {
        "q_proj": join(small, large),
        "k_proj": small,
    }
    out = Exported(tmp_path, {f"{name}.weight": q for name, q in tensors.items()})
    assert [out.group(x)["weights"]["strategy"] for x in tensors] == ["channel", "channel"]
    for layer, q in tensors.items():
        out.assert_holds(layer, q)


def test_short_float_blocks(tmp_path):
    q = weight("fp8_128x128", 160, 192)
    out = Exported(tmp_path, {"a.weight": q})
    assert out.group("a")["weights"]["strategy"] == "block"
    out.assert_holds("a", q)


@pytest.mark.parametrize(
    ("format", "inputs"),
    [("nvfp4", None), ("fp8_tensor", "token"), ("fp8_128x128", "group")],
)
def test_experts_are_unstacked(format, inputs, tmp_path):
    q, bias = weight(format, 2, 256, 128), np.arange(512, dtype=np.float32).reshape(2, 256)
    values = np.asarray(mx.dequantize(q))
    tensors = {"a.experts.w2.weight": q.mT, "a.experts.w2.bias": bias, "b.experts.gate_up_proj": q}
    own = {"d.experts.w2": values, "d.experts.mlp.w1": bias, "d.experts.fc1.weight": values}
    out = Exported(tmp_path, tensors | own | {"c.experts.w2.weight": values, "e.experts.weight": q})
    for n in range(2):
        out.assert_holds(f"a.experts.{n}.w2", values[n])
        out.assert_holds(f"b.experts.{n}.gate_proj", values[n, :128])
        out.assert_holds(f"b.experts.{n}.up_proj", values[n, 128:])
        np.testing.assert_array_equal(out.stored[f"a.experts.{n}.w2.bias"], bias[n])
        np.testing.assert_array_equal(out.stored[f"c.experts.{n}.w2.weight"], values[n])
        out.assert_holds(f"e.experts.{n}", values[n])
    for name, array in own.items():
        np.testing.assert_array_equal(out.stored[name], array)
    # The name by which vLLM looks up every set of experts.
    assert (out.group("a.experts.0.down_proj")["input_activations"] or {}).get("strategy") == inputs


@pytest.mark.parametrize(
    ("format", "name", "dynamic"),
    [("fp8_tensor", "input_scale", False), ("nvfp4", "input_global_scale", "local")],
)
def test_an_input_scale_is_declared(format, name, dynamic, tmp_path):
    q, scale = weight(format, 160, 256), np.float32(0.5)
    out = Exported(tmp_path, {"a.weight": q, f"a.{name}": scale, "b.weight": q})
    assert out.group("a")["input_activations"]["dynamic"] == dynamic
    assert out.group("b")["input_activations"] is None
    assert out.stored[f"a.{name}"].tolist() == [scale]


def zeros(format, *shape, axis=-1, scale=0, global_scale=None):
    found, rows = SCALED_FORMATS[format], list(shape)
    k = rows.pop(axis)
    data = np.zeros((*rows, found.row_bytes(found.stored_length(k))), np.uint8)
    scales = np.full((*rows, found.blocks(k)), scale, np.uint8)
    return mx.MXArray(data, scales, global_scale, format=format, shape=shape, axis=axis)


@pytest.mark.parametrize(
    ("name", "make", "config", "message"),
    [
        *(
            ("a.weight", lambda x=x: weight(x, 4, 32), {}, f"{x}.*expected a plain array, mxfp4")
            for x in sorted({*SCALED_FORMATS} - {*LAYOUTS, *INTEGERS})
        ),
        ("a.weight", lambda: zeros("mxfp4", 4, 48), {}, "multiple of 32"),
        ("a.kernel", lambda: zeros("mxfp4", 4, 32), {}, "ends in '.weight'"),
        ("a.weight", lambda: zeros("mxfp4", 32), {}, "expected a matrix"),
        ("a.weight", lambda: zeros("mxfp4", 0, 32), {}, "not an empty one"),
        ("layers.weight", lambda: zeros("mxfp4", 2, 4, 32), {}, "expected a matrix"),
        ("experts.w1.weight", lambda: zeros("mxfp4", 32, 4, 2, axis=0), {}, "along axis 0"),
        ("experts.w1.weight", lambda: ONES, {}, "first axis for the experts"),
        ("experts.gate_up_proj", lambda: zeros("mxfp4", 2, 3, 32), {}, "two equal halves"),
        ("a.weight", lambda: weight("fp8_128x128", 160, 256)[32:], {}, "whole blocks of 128 rows"),
        ("nv.input_global_scale", lambda: np.float32(0), {}, "positive, finite"),
        ("c_fc.weight", lambda: zeros("mxfp4", 4, 32), {"model_type": "gpt2"}, "Conv1D"),
        ("a.weight", lambda: zeros("mxfp4", 4, 32, scale=255), {}, "not finite"),
        ("a.weight", lambda: zeros("nvfp4", 4, 32, global_scale=0.0), {}, "positive inverse"),
        ("a.weight", lambda: ONES.astype(ml_dtypes.float8_e4m3fn), {}, "stored part"),
        ("a.weight_scale_inv", lambda: ONES, {}, "stored part"),
        ("nv.input_scale", lambda: np.float32(1), {}, "beside a nvfp4 weight"),
        ("nv.input_global_scale", lambda: ONES, {}, "expected one value"),
        ("lm_head.weight", lambda: 2 * ONES, {"tie_word_embeddings": True}, "differs from"),
    ],
)
def test_what_the_layout_cannot_hold_is_refused_by_name(name, make, config, message, tmp_path):
    tensors = {name: make(), "embed.weight": ONES, "nv.weight": zeros("nvfp4", 4, 32)}
    with pytest.raises(ValueError, match=rf"tensors\['{name}'\].*{message}"):
        mx.export(tmp_path / "model", tensors, config=config)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"folder": None}, TypeError, "folder is a NoneType"),
        ({"tensors": [ONES]}, TypeError, "tensors is a list"),
        ({"tensors": {}}, ValueError, "tensors is empty"),
        ({"tensors": {0: ONES}}, TypeError, "the key 0"),
        ({"tensors": {"a": {"b": ONES}}}, TypeError, "expected an MXArray or an array"),
        ({"tensors": {"a": np.array(["b"])}}, TypeError, r"tensors\['a'\] has type"),
        (
            {"tensors": {"experts.w1.weight": ONES[None], "experts.0.w1.weight": ONES}},
            ValueError,
            "'experts.0.w1.weight' twice",
        ),
        ({"config": "config.json"}, TypeError, "config is a str"),
        ({"config": {"dtype": np.float32}}, TypeError, "config holds"),
        ({"round_inputs": 1}, TypeError, "round_inputs is 1"),
        ({"linear": "b"}, ValueError, "linear holds 'b', which matches no tensor"),
        ({"overwrite": "no"}, TypeError, "overwrite is 'no'"),
    ],
)
def test_bad_arguments(arguments, error, message, tmp_path):
    with pytest.raises(error, match=message):
        mx.export(**{"folder": tmp_path, "tensors": {"a": ONES}, "config": {}} | arguments)


def test_compressed_tensors_joined_experts_are_split(tmp_path):
    q, bias = weight("fp8_tensor", 2, 8, 32), np.arange(16, dtype=np.float32).reshape(2, 8)
    parts = {"weight": q, "bias": bias, "input_scale": np.float32([2, 3])}
    mx.export(tmp_path, {f"experts.gate_up_proj.{k}": x for k, x in parts.items()}, config={})
    loaded = mx.load(tmp_path, stack_experts=True)
    assert len(loaded) == 6
    for name, rows in (("gate_proj", slice(4)), ("up_proj", slice(4, 8))):
        values = mx.dequantize(loaded[f"experts.{name}.weight"])
        np.testing.assert_array_equal(values, mx.dequantize(q[:, rows]))
        np.testing.assert_array_equal(loaded[f"experts.{name}.bias"], bias[:, rows])
        np.testing.assert_array_equal(loaded[f"experts.{name}.input_scale"], [[2], [3]])


def test_no_part_of_the_config_describes_the_source(tmp_path):
    inner = {"text_config": {"quantization_config": {"quant_method": "fp8"}}}
    exported = Exported(
        tmp_path, {"a.weight": ONES}, quantization={"bits": 4}, thinker_config=inner
    )
    assert exported.config == {"thinker_config": {"text_config": {}}}


@pytest.mark.parametrize(
    ("format", "size"), [("mxfp8", 32), ("fp8_128x128", 128), ("fp8_tensor", None)]
)
def test_inputs_are_rounded_at_run_time_if_that_is_asked_for(format, size, tmp_path):
    tensors = {"a.weight": weight(format, 160, 256), "b.weight": ONES}
    out = Exported(tmp_path, tensors, {"round_inputs": True})
    inputs = out.group("a")["input_activations"]
    assert (inputs["dynamic"], inputs.get("group_size"), inputs["num_bits"]) == (True, size, 8)
    assert ("Linear" in out.group("a")["targets"]) == (size == 128) and not out.group("b")
    out.assert_holds("a", tensors["a.weight"])


def test_inputs_are_rounded_only_in_whole_blocks(tmp_path):
    with pytest.raises(
        ValueError, match=r"'a\.weight'\] has 192 inputs; expected a multiple of 128"
    ):
        Exported(tmp_path, {"a.weight": weight("fp8_128x128", 160, 192)}, {"round_inputs": True})


@pytest.mark.parametrize("format", ["fp8_row", "fp8_tensor"])
def test_experts_take_no_input_scale_that_a_server_would_fail_on_or_round_for(format, tmp_path):
    tensors = {}
    for name, size in {"gate": 1, "up": 3}.items():
        tensors[f"experts.0.{name}_proj.weight"] = weight(format, 8, 32, size=size)
        tensors[f"experts.0.{name}_proj.input_scale"] = np.float32(2)
    with pytest.raises(ValueError, match=rf"input_scale'\] is beside experts in {format}.*Leave"):
        Exported(tmp_path, tensors)


def test_the_blocked_axis_says_how_experts_lie(rng, tmp_path):
    stacks = {"experts.gate_up_proj": (3, 32, 128), "experts.down_proj": (3, 64, 32)}
    stacks = {name: np.float32(rng.normal(size=shape)) for name, shape in stacks.items()}
    with pytest.raises(ValueError, match=r"gate_up_proj'\].*need axis=-2"):
        Exported(tmp_path, mx.quantize_tree(stacks, "mxfp4")[0])
    packed = mx.quantize_tree(stacks, "mxfp4", axis=-2)[0]
    up = mx.dequantize(packed["experts.gate_up_proj"])[2, :, 64:].T
    Exported(tmp_path, packed).assert_holds("experts.2.up_proj", up)


def test_a_bias_shows_a_weight_that_was_blocked_along_its_outputs(tmp_path):
    with pytest.raises(ValueError, match=r"'a\.weight'\] is blocked along an axis of 32.*outputs"):
        Exported(tmp_path, {"a.weight": weight("mxfp4", 64, 32), "a.bias": ONES[0]})
