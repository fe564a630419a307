import checkpoint_files as files
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jax_mxmma as mx
from jax_mxmma._ops import rounding_error


@pytest.fixture
def tree():
    rng = np.random.default_rng(0)
    layer = {"kernel": jnp.asarray(files.varied(rng, 64, 40)), "bias": jnp.ones(40)}
    return {
        "layers": [layer, layer],
        "table": jnp.asarray(files.varied(rng, 64, 40), jnp.bfloat16),
        "ids": jnp.ones((4, 32), jnp.int32),
        "name": "tiny",
    }


@pytest.mark.parametrize(
    ("match", "chosen"),
    [
        ("*", ["layers.0.kernel", "layers.1.kernel", "table"]),
        ("layers.*", ["layers.0.kernel", "layers.1.kernel"]),
        (["table", "*.1.*"], ["layers.1.kernel", "table"]),
        (lambda name, weight: weight.dtype == jnp.bfloat16, ["table"]),
    ],
)
def test_only_matching_weights_change(tree, match, chosen):
    result, report = mx.quantize_tree(tree, "mxfp4", match=match)
    assert list(report) == chosen
    leaves = jax.tree.leaves(result, is_leaf=lambda leaf: isinstance(leaf, mx.MXArray))
    changed = [
        new for old, new in zip(jax.tree.leaves(tree), leaves, strict=True) if new is not old
    ]
    assert [weight.format for weight in changed] == ["mxfp4"] * len(chosen)


@pytest.mark.parametrize("magnitude", [1.0, 2.0**80, 2.0**-80])
def test_the_report(magnitude):
    weight = files.varied(np.random.default_rng(0), 64, 40) * np.float32(magnitude)
    result, report = mx.quantize_tree({"w": weight}, "mxfp4", axis=0, scale_rule="even")
    values = mx.dequantize(mx.quantize(weight, "mxfp4", axis=0, scale_rule="even"))
    np.testing.assert_array_equal(mx.dequantize(result["w"]), values)
    error = np.float64(values) - weight
    row = report["w"]
    assert (row.bytes_before, row.bytes_after) == (64 * 40 * 4, 40 * 2 * 17)
    assert row.max_error == np.abs(error).max()
    assert row.relative_error == pytest.approx(
        np.linalg.norm(error) / np.linalg.norm(np.float64(weight)), rel=1e-5
    )
    assert str(report).splitlines()[-1].split() == ["total", "10,240", "1,360"]


def test_zeros_have_no_error_and_nan_shows():
    tree = {"zero": jnp.zeros((2, 32)), "empty": jnp.zeros((0, 32))}
    _, report = mx.quantize_tree(tree | {"nan": tree["zero"].at[0, 0].set(jnp.nan)}, "mxfp8")
    assert report["zero"].relative_error == report["empty"].relative_error == 0
    assert np.isnan(report["nan"].relative_error)


def test_a_second_call_leaves_quantised_weights_alone(tree):
    once, _ = mx.quantize_tree(tree, "nvfp4", match="table")
    twice, report = mx.quantize_tree(once, "mxfp4")
    assert twice["table"] is once["table"] and len(report) == 2


def test_the_shapes_alone_make_a_target_for_orbax(tree):
    def quantize(layers):
        return mx.quantize_tree(layers, "nvfp4", axis=-2)[0]

    target, result = jax.eval_shape(quantize, tree["layers"]), quantize(tree["layers"])
    assert jax.tree.structure(target) == jax.tree.structure(result)
    assert target[0]["kernel"].nbytes == result[0]["kernel"].nbytes == 40 * (32 + 4 + 4)


def test_bad_arguments(tree):
    with pytest.raises(TypeError, match="match is None; expected names"):
        mx.quantize_tree(tree, "mxfp4", match=None)
    with pytest.raises(ValueError, match="no float weight of two or more dimensions"):
        mx.quantize_tree(tree, "mxfp4", match="*.bias")
    with pytest.raises(ValueError, match=r"match holds '\*\.kernal'.*layers\.1\.kernel"):
        mx.quantize_tree(tree, "mxfp4", match="*.kernal")
    with pytest.raises(ValueError, match="format is 'fp4'"):
        mx.quantize_tree({}, "fp4")
    with pytest.raises(ValueError, match=r"while quantising 'layers\.0\.kernel'"):
        mx.quantize_tree(tree, "mxfp4", axis=2)
    with pytest.raises(ValueError, match=r"two weights named 'a\.b'"):
        mx.quantize_tree({"a.b": tree["table"], "a": {"b": tree["table"]}}, "mxfp4")


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_errors_are_measured_a_panel_at_a_time(axis, monkeypatch):
    w = np.random.default_rng(0).normal(size=(40, 300, 200)).astype(np.float32)
    w[:3] *= 100
    temporaries, measure = [], rounding_error.measure_panel

    def watched(*arguments):
        temporaries.append(measure.lower(*arguments).compile().memory_analysis().temp_size_in_bytes)
        return measure(*arguments)

    monkeypatch.setattr(rounding_error, "_PANEL_ELEMENTS", 1 << 17)
    monkeypatch.setattr(rounding_error, "measure_panel", watched)
    (q,), report = mx.quantize_tree([w], "mxfp8", axis=axis)
    error = np.float64(mx.dequantize(q)) - w
    assert report["0"].relative_error == pytest.approx(
        np.linalg.norm(error) / np.linalg.norm(np.float64(w)), 1e-4
    )
    assert report["0"].max_error == np.abs(error).max()
    assert max(temporaries) < 8 * 4 << 17


def test_by_default_what_servers_keep_plain_is_left_alone():
    w, stack = np.ones((8, 32), np.float32), np.ones((4, 8, 32), np.float32)
    chosen = {"layers.0.mlp.gate.weight": w, "layers.1.mlp.experts.down_proj": stack}
    chosen |= {"layers.0.ensemble_fc.weight": w, "layers.0.embed_proj.weight": w}
    plain = {"tok_embeddings.weight": w, "output.weight": w, "projector.linear_1.weight": w}
    plain |= {"layers.1.mlp.gate.weight": w, "layers.1.mlp.chooser.weight": w[:4]}
    plain |= {"layers.2.router.proj.weight": w, "layers.0.relative_attention_bias.weight": w}
    assert mx.quantize_tree(chosen | plain, "mxfp4")[1].keys() == chosen.keys()
    assert len(mx.quantize_tree(chosen | plain, "mxfp4", match="*")[1]) == len(chosen | plain)
    # A second call still knows the router by its experts, and Flax's names are not servers'.
    once = mx.quantize_tree(chosen | plain, "mxfp4", match="*.experts.*")[0]
    assert mx.quantize_tree(once, "mxfp4")[1].keys().isdisjoint(plain)
    assert len(mx.quantize_tree({"embed": {"embedding": w}}, "mxfp4")[1]) == 1


@pytest.mark.parametrize(
    ("axis", "dtype", "scale_rule"),
    [(-1, "bfloat16", "floor"), (1, "float16", "rceil"), (-1, "float32", "search")],
)
def test_nvfp4_matrices_of_a_module_share_a_power_of_two(rng, axis, dtype, scale_rule):
    sizes = {"a.q": [1, 9], "a.k": [0.3, 20], "a.v": [0, 0.01], "b.q": [100, 100]}
    tree = {
        f"{name}.kernel": jnp.asarray(rng.normal(size=(2, 21, 40)) * np.c_[size][:, None], dtype)
        for name, size in sizes.items()
    }
    packed, report = mx.quantize_tree(tree, "nvfp4", axis=axis, scale_rule=scale_rule)
    for name, q in packed.items():
        peaks = [np.abs(np.float64(x)).max((1, 2)) for n, x in tree.items() if n[0] == name[0]]
        expected = 2 ** np.ceil(np.log2(np.max(peaks, 0) / (6 * 448)))
        assert (np.asarray(q.global_scale) == expected[:, None, None]).all()
        same = mx.quantize(tree[name], "nvfp4", axis=axis, scale=(q.scale, q.global_scale))
        np.testing.assert_array_equal(mx.dequantize(q), mx.dequantize(same))
        alone = mx.quantize_tree(tree[name], "nvfp4", axis=axis, scale_rule=scale_rule)[1][""]
        assert q.dtype == dtype and report[name].relative_error < 1.1 * alone.relative_error


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_matrix_far_below_its_neighbours_keeps_its_precision(rng, wrap):
    sizes = {"huge": 1e30, "tiny": 1e-30, "lower": 1e25, "nan": 1e30}
    tree = {name: np.float32(rng.normal(size=(9, 32)) * size) for name, size in sizes.items()}
    tree["nan"][0, :2] = np.nan, np.inf
    packed = wrap(lambda tree: mx.quantize_tree(tree, "nvfp4")[0])(tree)
    assert np.isnan(mx.dequantize(packed["nan"])[0, :16]).all()
    for name, w in tree.items():
        error = np.float64(mx.dequantize(packed[name])[1:]) - w[1:]
        assert np.linalg.norm(error) < 0.12 * np.linalg.norm(np.float64(w[1:]))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_global_scales_are_shared_across_shards_and_devices(rng, axis_type):
    tree = {name: files.varied(rng, 64, 128) for name in "abc"}
    mesh = jax.make_mesh((2,), ("x",), (axis_type,))
    rows, columns = (NamedSharding(mesh, PartitionSpec(*x)) for x in (["x"], [None, "x"]))
    placed = jax.device_put(tree, {"a": rows, "b": columns, "c": jax.devices()[1]})
    actual, expected = (mx.quantize_tree(x, "nvfp4")[0] for x in (placed, tree))
    jax.tree.map(np.testing.assert_array_equal, actual, expected)
    assert actual["a"].data_bits.sharding.shard_shape((64, 64)) == (32, 64)


def test_bad_arguments_are_named_for_nvfp4_too(tree):
    with pytest.raises(ValueError, match=r"(?s)axis 2 is out of bounds.*while quantising"):
        mx.quantize_tree(tree, "nvfp4", axis=2)
    with pytest.raises(ValueError, match="scale_rule is 'up'"):
        mx.quantize_tree(tree, "nvfp4", scale_rule="up")
