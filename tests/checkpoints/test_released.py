"""What users stored with each release, as data/released-*/write.py made it, still opens."""

import io
import pathlib
import pickle
import pickletools
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from reference import assert_product

import jax_mxmma as mx

ROOT = pathlib.Path(__file__).resolve().parents[2]
FIRST, SECOND = (ROOT / f"tests/data/released-{commit}" for commit in ("c1815da", "43a8b17"))


def objects(release):
    return pickle.loads((release / "objects.pickle").read_bytes())


def assert_unchanged(release, tree):
    """Each array has its stored values, and is like one that is made today."""
    with np.load(release / "values.npz") as values:
        for name, q in tree.items():
            np.testing.assert_array_equal(mx.dequantize(q), values[name])
            if len(q.blocked_axes) == 1:
                fresh = mx.quantize(values[name].astype(q.dtype), q.format, axis=q.axis)
                assert jax.tree.map(jnp.result_type, q).__getstate__() == (
                    jax.tree.map(jnp.result_type, fresh).__getstate__()
                )


def restore(folder, tree):
    device = jnp.zeros(()).sharding
    target = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=device), tree)
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(folder, target)


def migrate(folder, like):
    """By the changelog's own code."""
    (code,) = re.findall(r"^```python\n(.*?)^```", (ROOT / "CHANGELOG.md").read_text(), re.S | re.M)
    exec(code, names := {})
    return names["restore_float8"](folder, like)


def model():
    return jax.eval_shape(lambda: {"layers": [objects(SECOND)["float8"]], "gain": jnp.zeros(3)})


def test_pickles_of_the_first_release():
    stored = objects(FIRST)
    assert len(stored["tree"]) == 5
    assert_unchanged(FIRST, stored["tree"])
    assert stored["recipe"] == mx.Recipe.preset("nvfp4")
    assert str(stored["config"]) == "instruction=v_mfma_scale_f32_32x32x64_f8f6f4,tile_m=64"
    assert stored["report"] == {"w": mx.TensorReport(480, 102, 0.125, 0.5)}
    assert isinstance(stored["error"], mx.UnsupportedError)


def test_pickles_of_the_second_release():
    stored = objects(SECOND)
    for form, count in (("float8", 12), ("frozen", 13)):
        assert len(stored[form]) == count
        assert_unchanged(SECOND, stored[form])
    assert stored["recipe"] == mx.Recipe.preset("fp8_blockwise")
    assert stored["config"] == mx.KernelConfig(tile_m=64)
    assert stored["report"]["out"].axes == (0, 1) and "nvfp4" in repr(stored["report"])
    assert stored["product"].weight_name == "w"
    kinds = [mx.UnsupportedError, mx.ExpansionWarning, mx.SkippedCastWarning]
    assert [*map(type, stored["problems"])] == kinds
    partial, *functions = stored["functions"]
    assert [partial.func, *functions] == [mx.dot_general, mx.quantized, mx.quantize_model]


@pytest.mark.parametrize("name", [r"_ops.recipes\nRecipe", r"_models.report\nModelReport"])
def test_a_pickle_loads_before_the_package_is_imported(name):
    program = rf"import pickle; assert callable(pickle.loads(b'cjax_mxmma.{name}\n.'))"
    subprocess.run([sys.executable, "-P", "-c", program], check=True)


def test_new_pickles_name_only_public_modules():
    things = objects(SECOND), objects(FIRST), [getattr(mx, name) for name in mx.__all__]
    pickletools.dis(stored := pickle.dumps(things), listing := io.StringIO())
    assert set(re.findall(r"'(jax_mxmma[\w.]*)'", listing.getvalue())) == {"jax_mxmma"}
    assert_unchanged(SECOND, pickle.loads(stored)[0]["frozen"])


@pytest.mark.parametrize(("version", "count"), [(1, 7), (2, 4), (3, 1)])
def test_saved_files(version, count):
    tensors = mx.load(SECOND / f"version-{version}.safetensors")
    assert (tensors.pop("gain") == 1).all() and len(tensors) == count
    assert_unchanged(SECOND, tensors)
    # These files record no type, and their plain array is bfloat16.
    assert {q.dtype for q in tensors.values()} == {jnp.dtype(jnp.bfloat16)}


def test_frozen_orbax_checkpoints_open_as_they_are():
    restored = restore(SECOND / "orbax-frozen", model())
    assert (restored["gain"] == 1).all()
    assert_unchanged(SECOND, restored["layers"][0])


def test_float8_orbax_checkpoints_go_through_the_changelog(tmp_path):
    assert_unchanged(FIRST, migrate(FIRST / "orbax", objects(FIRST)["tree"]))
    restored = migrate(SECOND / "orbax-float8", model())
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "again", restored)
    for each in (restored, restore(tmp_path / "again", model())):
        assert (each["gain"] == 1).all()
        assert_unchanged(SECOND, each["layers"][0])


def test_orbax_never_casts_float8_leaves_to_bits():
    with pytest.raises(ValueError, match="data_bits"):
        restore(SECOND / "orbax-float8", model())


def test_a_program_that_was_exported_with_a_frozen_array(rng):
    program = jax.export.deserialize(bytearray((SECOND / "program.bin").read_bytes()))
    x, w = rng.normal(size=(3, 140)).astype(np.float32), objects(SECOND)["frozen"]["nvfp4"]
    assert_product(program.call(x, w), np.float64(x), np.float64(mx.dequantize(w)).T)
