"""`stack_experts` and `sharding` change where values lie, and nothing else."""

import checkpoint_files as files
import jax
import numpy as np
import pytest
from checkpoint_files import DATA, E4M3, refusal
from jax.sharding import NamedSharding

import jax_mxmma as mx
from jax_mxmma._checkpoints import loading, placing, stacking
from jax_mxmma._checkpoints.configs import Documents
from jax_mxmma._checkpoints.snapshot import Snapshot

CONFIG = {"config.json": {"quantization_config": {"quant_method": "fp8"}}}
COUNT = 12  # So that the order of the numbers is not that of their names.


@pytest.fixture
def experts(rng):
    tensors = {"mlp.shared_experts.0.bias": np.zeros(2, np.int64)}
    for number in range(COUNT):
        tensors |= {
            f"mlp.experts.{number}.up.weight": rng.standard_normal((6, 256)).astype(E4M3),
            f"mlp.experts.{number}.up.weight_scale_inv": rng.random((1, 2), np.float32),
            f"mlp.experts.{number}.up.input_scale": np.float32(number),
        }
    return tensors


@pytest.fixture
def mesh():
    return jax.make_mesh((2, 2), ("x", "y"))


def test_stacking(experts, tmp_path):
    folder = files.write_folder(tmp_path, experts, CONFIG)
    apart, joined = mx.load(folder), mx.load(folder, stack_experts=True)
    names = ["mlp.experts.up.input_scale", "mlp.experts.up.weight", "mlp.shared_experts.0.bias"]
    assert list(joined) == names
    np.testing.assert_array_equal(joined[names[0]], np.arange(COUNT))
    weights = [apart[f"mlp.experts.{number}.up.weight"] for number in range(COUNT)]
    files.assert_same_bits(joined[names[1]], jax.tree.map(lambda *x: np.stack(x), *weights))
    assert list(mx.load(folder, names[1], stack_experts=True)) == [names[1]]


def test_stacking_saved_weights_that_are_blocked_along_their_first_axis(rng, tmp_path):
    weights = [mx.quantize(files.varied(rng, 40, 3), "nvfp4", axis=0) for _ in range(2)]
    mx.save(file := tmp_path / "saved", {f"experts.{n}.w": w for n, w in enumerate(weights)})
    stack = mx.load(file, stack_experts=True)["experts.w"]
    assert (stack.shape, stack.axis) == ((2, 40, 3), 1)
    files.assert_same_bits(stack[1], weights[1])


@pytest.mark.parametrize(
    ("change", "phrases"),
    [
        (
            {"3.up.weight": None, "3.up.weight_scale_inv": None},
            ["'mlp.experts.3.up.weight' is miss"],
        ),
        ({"11.up.input_scale": None}, ["'mlp.experts.11.up.input_scale' is missing"]),
        ({"3.up.weight": np.ones((5, 256), E4M3)}, ["expert 3", "[5, 256]", "[6, 256]"]),
        ({"3.up.weight_scale_inv": np.float32(1)}, ["expert 3", "fp8_tensor", "fp8_128x128"]),
        ({"up.weight": np.ones(1)}, ["would both be loaded as 'mlp.experts.up.weight'"]),
    ],
)
def test_experts_that_do_not_stack(change, phrases, experts, tmp_path):
    experts |= {f"mlp.experts.{name}": array for name, array in change.items()}
    tensors = {name: array for name, array in experts.items() if array is not None}
    with refusal("model.safetensors", *phrases):
        mx.load(files.write_folder(tmp_path, tensors, CONFIG), stack_experts=True)


def test_sharded_stacks(experts, mesh, tmp_path):
    folder, asked = files.write_folder(tmp_path, experts, CONFIG), {}

    def sharding(name, shape):
        asked[name] = shape
        return NamedSharding(mesh, jax.P(*("x", None, "y")[: len(shape)]))

    loaded = mx.load(folder, stack_experts=True, sharding=sharding)
    assert asked == {name: tensor.shape for name, tensor in loaded.items()}
    files.assert_same_bits(loaded, mx.load(folder, stack_experts=True))
    weight = loaded["mlp.experts.up.weight"]
    assert weight.data.sharding.spec == weight.scale.sharding.spec == jax.P("x", None, "y")


@pytest.mark.parametrize("source", ["torchao.safetensors", "version-1.safetensors", "mxfp4.gguf"])
def test_sharding_is_as_device_put_would_do_it(source, mesh):
    whole = mx.load(DATA / source)
    split = NamedSharding(mesh, jax.P("x"))
    quantized = {name for name, x in whole.items() if isinstance(x, mx.MXArray)}
    with jax.set_mesh(mesh):
        loaded = mx.load(DATA / source, sharding=lambda n, _: split if n in quantized else None)
    files.assert_same_bits(loaded, whole)
    for name in quantized:
        wanted = jax.tree.leaves(whole[name].shardings(split))
        assert [leaf.sharding for leaf in jax.tree.leaves(loaded[name])] == wanted


def test_one_device_for_each_tensor():
    device = jax.devices()[-1]
    sharding = jax.device_put(0, device).sharding
    loaded = mx.load(DATA / "modelopt-nvfp4", sharding=lambda *_: sharding)
    assert all(leaf.devices() == {device} for leaf in jax.tree.leaves(loaded))


def test_a_host_reads_only_the_experts_that_it_holds(experts, tmp_path):
    class SecondHost:
        def addressable_devices_indices_map(self, shape):
            return {0: index}

    index, folder = np.s_[6:9, :, 128:], files.write_folder(tmp_path, experts, CONFIG)
    stored = np.stack([experts[f"mlp.experts.{number}.up.weight"] for number in range(COUNT)])
    stored = stored.view(np.uint8)  # Leaves are read as bits.
    with Snapshot() as snapshot:
        found = loading._entries(snapshot, Documents(snapshot, folder), folder, True, None)
        entries = {entry.name: entry for entry in stacking.stacked(found)}
        data = (stack := entries["mlp.experts.up.weight"]).check().leaves[0]
        sixth, ninth = (stack.parts[f"mlp.experts.{n}.up.weight"] for n in (6, 9))
        with files.tensor_file(folder).open("r+b") as stream:
            stream.truncate(ninth.offset)
        np.testing.assert_array_equal(placing._pieces(data, SecondHost())(index), stored[index])
        np.testing.assert_array_equal(sixth.sliced(2, 5).read().view(np.uint8), stored[6, 2:5])


def test_bad_arguments(mesh):
    rows = NamedSharding(mesh, jax.P(("x", "y")))
    for keywords, kind, phrases in [
        ({"sharding": rows}, TypeError, ["sharding is", "function"]),
        ({"sharding": lambda *_: jax.P("x")}, TypeError, ["'mxfp4.bias'", "Sharding or None"]),
        ({"sharding": lambda *_: rows}, ValueError, ["'mxfp4.bias'", "(5,)"]),
        ({"sharding": lambda *_: rows.update(spec=jax.P("x", "y"))}, ValueError, ["at most 1"]),
        ({"decode": "no"}, TypeError, ["decode is 'no'"]),
        ({"swizzled": "yes"}, TypeError, ["swizzled is 'yes'"]),
    ]:
        with refusal(*phrases, kind=kind):
            mx.load(DATA / "torchao.safetensors", "*.bias", **keywords)
