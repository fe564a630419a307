"""What users stored at c1815da, as data/released/write.py made it, still opens."""

import pathlib
import pickle
import subprocess
import sys

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import jax_mxmma as mx

RELEASED = pathlib.Path(__file__).resolve().parents[1] / "data/released"
PICKLE = RELEASED / "objects.pickle"
TREE = pickle.loads(PICKLE.read_bytes())["tree"]


def assert_unchanged(tree):
    with np.load(RELEASED / "values.npz") as values:
        assert tree.keys() == set(values)
        for name, q in tree.items():
            np.testing.assert_array_equal(mx.dequantize(q), values[name])
            assert (q.data.dtype, q.scale.dtype) == (TREE[name].data.dtype, TREE[name].scale.dtype)


def restore(folder, tree):
    device = jax.numpy.zeros(()).sharding
    target = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=device), tree)
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(folder, target)


def test_pickles():
    objects = pickle.loads(PICKLE.read_bytes())
    assert_unchanged(objects["tree"])
    assert objects["recipe"] == mx.Recipe.preset("nvfp4")
    assert str(objects["config"]) == "instruction=v_mfma_scale_f32_32x32x64_f8f6f4,tile_m=64"
    assert objects["report"] == {"w": mx.TensorReport(480, 102, 0.125, 0.5)}
    assert isinstance(objects["error"], mx.UnsupportedError)


def test_a_recipe_loads_before_the_package_is_imported():
    program = "import pickle; assert pickle.loads(b'cjax_mxmma._ops.recipes\\nRecipe\\n.').preset"
    subprocess.run([sys.executable, "-P", "-c", program], check=True)


def test_orbax():
    restored = restore(RELEASED / "orbax", TREE)
    assert_unchanged(restored)
    for ours, stored in zip(jax.tree.leaves(restored), jax.tree.leaves(TREE), strict=True):
        assert np.asarray(ours).tobytes() == stored.tobytes()


def test_orbax_never_casts_one_form_into_the_other(tmp_path):
    frozen = TREE
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "frozen", frozen)
    assert_unchanged(restore(tmp_path / "frozen", frozen))
    for folder, target in ((RELEASED / "orbax", frozen), (tmp_path / "frozen", TREE)):
        with pytest.raises(ValueError, match="data_bits"):
            restore(folder, target)
