"""`save` and Orbax keep every bit, and every version of our layout stays readable."""

import json
import os
import stat

import checkpoint_files as files
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import reference
import safetensors.numpy
from checkpoint_files import DATA

import jax_mxmma as mx
from jax_mxmma._core.formats import FORMATS, SCALED_FORMATS

VERSION_1 = {name for name, format in SCALED_FORMATS.items() if not format.has_float_scale}


def noise(rng, dtype, *shape):
    """Any bit pattern, NaNs among them."""
    raw = rng.integers(0, 256, (*shape, np.dtype(dtype).itemsize), np.uint8)
    return raw.view(dtype).reshape(shape)


def random_weight(rng, name, shape, axis=-1):
    format, rows = FORMATS[name], list(shape)
    k = format.stored_length(rows.pop(axis))
    parts = {x.name: noise(rng, x.bits_dtype, *rows, x.columns(k)) for x in format.parts}
    return mx.MXArray(**parts, format=name, shape=shape, axis=axis)


def round_trip(tensors, folder):
    mx.save(folder / "saved.safetensors", tensors)
    return mx.load(folder / "saved.safetensors")


@pytest.mark.parametrize("format", [*reference.QUANTISED, *reference.INTEGERS])
def test_weights_round_trip(format, tmp_path):
    rng = np.random.default_rng(0)
    layouts = [((3, 100), -1), ((2, 33, 5), 1), ((7,), 0), ((0, 32), -1), ((4, 0), -1)]
    tensors = {str(layout): random_weight(rng, format, *layout) for layout in layouts}
    files.assert_same_bits(round_trip(tensors, tmp_path), tensors)
    stored, metadata = files.read(tmp_path / "saved.safetensors")
    version, dtype = (1, np.uint8) if format in VERSION_1 else (2, np.float32)
    if format in reference.INTEGERS:
        version, dtype = 4, reference.INTEGERS[format][2]
    assert json.loads(metadata["jax_mxmma"])["version"] == version
    assert stored[f"{layouts[0]}.scale"].dtype == dtype


def test_plain_arrays_round_trip(tmp_path):
    rng = np.random.default_rng(0)
    wide = ("float64", "int64", "uint32", "float16", "bfloat16", "complex64", "int8")
    narrow = ("float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "float8_e4m3fnuz")
    tensors = {name: noise(rng, name, 3, 5) for name in wide + narrow} | {
        "int4": jnp.arange(-8, 7).astype(jnp.int4),
        "float4": jnp.array([0.5, -6, 3], ml_dtypes.float4_e2m1fn),
        "mask": np.array([True, False]),
        "scalar": np.float32(3),
        "empty": jnp.zeros((0, 3)),
        "transposed": noise(rng, "float32", 3, 5).T,
        "strided": noise(rng, "float32", 9)[::2],
        # Names that other producers give meaning to.
        "x.weight_packed": noise(rng, "uint8", 2, 16),
        "größe[0].blocks": noise(rng, "uint8", 2, 1, 16),
    }
    files.assert_same_bits(round_trip(tensors, tmp_path), tensors)
    assert list(mx.load(tmp_path, "größe[0].blocks")) == ["größe[0].blocks"]
    assert round_trip({}, tmp_path) == {}


def test_another_producers_weights_round_trip(tmp_path):
    tensors = mx.load(DATA / "torchao.safetensors")
    files.assert_same_bits(round_trip(tensors, tmp_path), tensors)


def test_a_kept_file_of_version_1(tmp_path):
    file = DATA / "version-1.safetensors"
    loaded, expected = mx.load(file), files.expected(file.name)
    assert loaded.keys() == expected.keys() >= VERSION_1
    for name, tensor in loaded.items():
        values = mx.dequantize(tensor) if isinstance(tensor, mx.MXArray) else np.float32(tensor)
        np.testing.assert_array_equal(values, expected[name], strict=True)

    # What we write today is that same layout.
    mx.save(tmp_path / "again", loaded)
    (old, old_metadata), (new, new_metadata) = files.read(file), files.read(tmp_path / "again")
    files.assert_same_bits(new, old)
    layout = json.loads(new_metadata["jax_mxmma"])
    for name, description in layout["tensors"].items():
        if "format" in description:  # Older readers pass over this key.
            assert description.pop("float_type") == loaded[name].dtype
    assert layout == json.loads(old_metadata["jax_mxmma"])


def test_the_documented_layout_is_enough_to_read_version_1():
    stored, metadata = files.read(DATA / "version-1.safetensors")
    described = json.loads(metadata["jax_mxmma"])["tensors"]
    weights = {name: fields for name, fields in described.items() if "format" in fields}
    assert weights.keys() >= VERSION_1
    for name, fields in weights.items():
        values = reference.decode(fields["format"], stored[f"{name}.data"], stored[f"{name}.scale"])
        if fields["global_scale"]:
            values *= stored[f"{name}.global_scale"]
        values = np.moveaxis(values[..., : fields["shape"][fields["axis"]]], -1, fields["axis"])
        expected = files.expected("version-1.safetensors")[name]
        np.testing.assert_array_equal(np.float32(values), expected, strict=True)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 5', "format version is 5"),
        ('"format": "mxfp4"', '"format": "mxfp3"', "mxfp4.data.*mxfp3"),
        ('"shape": [3, 40]', '"shape": [3, 400]', r"\.data.*400"),
    ],
)
def test_metadata_that_cannot_be_honoured(old, new, message, tmp_path):
    file = files.copy("version-1.safetensors", tmp_path)
    files.edit_metadata(file, old, new)
    with pytest.raises(ValueError, match=f"{file.name}.*{message}"):
        mx.load(file)


def test_a_kept_file_of_version_4(tmp_path):
    """Its values follow from the documented layout alone, and saving it again changes nothing."""
    file = DATA / "version-4.safetensors"
    loaded, (stored, metadata) = mx.load(file), files.read(file)
    layout = json.loads(metadata["jax_mxmma"])
    assert layout["version"] == 4 and len(loaded) == 8
    for name, fields in layout["tensors"].items():
        element, block, _, zero = reference.INTEGERS[name]
        assert [x for x in ("zero_point", "offset") if fields.get(x)] == [zero] * bool(zero)
        bits, k = int(element[-1]), fields["shape"][fields["axis"]]
        codes = reference.unpack(stored[f"{name}.data"], bits)[..., :k].astype(int)
        codes -= 0 if zero else codes >> (bits - 1) << bits
        scale, zero_point, offset = (
            np.float64(stored[x]).repeat(block or k, -1)[..., :k] if x in stored else 0
            for x in (f"{name}.scale", f"{name}.zero_point", f"{name}.offset")
        )
        values = np.moveaxis(scale * (codes - zero_point) + offset, -1, fields["axis"])
        np.testing.assert_allclose(mx.dequantize(loaded[name]), values, rtol=2e-7)

    mx.save(tmp_path / "again", loaded)
    files.assert_same_bits(files.read(tmp_path / "again")[0], stored)
    assert files.read(tmp_path / "again")[1] == metadata


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (', "zero_point": true', "", r"expected \['zero_point in uint8'\] for uint"),
        ('"offset": true', '"zero_point": true', r"\.zero_point' is missing"),
        ('"format": "uint4_1x128"', '"format": "int4_1x128"', r"expected \[\] for int4_1x128"),
        ('"format": "int8_row"', '"format": "mxint8"', "wrong type for mxint8"),
        ('"format": "int4_1x32"', '"format": "int4_1x64"', "one scale for every 32 bytes"),
    ],
)
def test_integer_metadata_that_disagrees_with_the_tensors(old, new, message, tmp_path):
    file = files.copy("version-4.safetensors", tmp_path)
    files.edit_metadata(file, old, new)
    with pytest.raises(ValueError, match=f"{file.name}.*{message}"):
        mx.load(file)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def fill_the_disk(arrays, file, metadata):
        file.write_bytes(b"half")
        raise safetensors.SafetensorError("No space left on device")

    mx.save(file := tmp_path / "saved", {"w": jnp.ones(3)})
    monkeypatch.setattr(safetensors.numpy, "save_file", fill_the_disk)
    with pytest.raises(OSError, match="saved could not be written: No space"):
        mx.save(file, {"w": jnp.zeros(3)})
    assert list(tmp_path.iterdir()) == [file]
    np.testing.assert_array_equal(mx.load(file)["w"], np.ones(3))


def test_the_mode_follows_the_umask_and_then_the_old_file(tmp_path):
    previous = os.umask(0o027)
    try:
        mx.save(file := tmp_path / "saved", {})
        assert stat.S_IMODE(file.stat().st_mode) == 0o640
        file.chmod(0o604)
        mx.save(file, {})
        assert stat.S_IMODE(file.stat().st_mode) == 0o604
    finally:
        os.umask(previous)


def test_a_link_is_replaced_and_what_it_led_to_stays(tmp_path):
    mx.save(tmp_path / "blob", {"a": np.ones(2)})
    (tmp_path / "link").symlink_to("blob")
    mx.save(tmp_path / "link", {"b": np.ones(2)})
    assert [[*mx.load(tmp_path / name)] for name in ("blob", "link")] == [["a"], ["b"]]


def test_bad_arguments(tmp_path):
    weight, file = random_weight(np.random.default_rng(0), "mxfp4", (2, 32)), tmp_path / "saved"
    for path, tensors, kind, message in [
        ({"w": weight}, file, TypeError, "path is a dict"),
        (file, {"a": {"w": object()}}, TypeError, r"tensors\['a.w'\] is a object"),
        (file, {"a": {"w": weight}, "a.w": weight}, ValueError, "two leaves named 'a.w'"),
        (file, {"w": weight, "w.scale": jnp.ones(1)}, ValueError, r"both 'w\.scale' and 'w'"),
        (tmp_path, {}, IsADirectoryError, "name of a file"),
        (file / "inner", {}, FileNotFoundError, "no folder"),
    ]:
        with pytest.raises(kind, match=message):
            mx.save(path, tensors)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("format", ["nvfp4", "uint4_1x32_f16"])
def test_a_sharded_weight_round_trips(format, tmp_path):
    weight = random_weight(np.random.default_rng(0), format, (8, 128))
    mesh = jax.make_mesh((jax.device_count(),), ("x",))
    sharded = jax.device_put(weight, jax.NamedSharding(mesh, jax.P("x")))
    files.assert_same_bits(round_trip({"w": sharded}, tmp_path), {"w": weight})
    placed = mx.load(tmp_path, sharding=lambda *_: jax.NamedSharding(mesh, jax.P("x")))
    files.assert_same_bits(placed, {"w": weight})


def test_orbax_round_trip(tmp_path):
    import orbax.checkpoint as ocp

    rng = np.random.default_rng(0)
    tree = {
        "layers": [random_weight(rng, format, (8, 100)) for format in SCALED_FORMATS],
        "offsets": random_weight(rng, "uint4_1x64_bf16_offset", (8, 100)),
        "kernel": random_weight(rng, "nvfp4", (40, 8), axis=0),
        "bias": jnp.arange(3.0),
    }
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", tree)
        checkpointer.wait_until_finished()
        target = jax.tree.map(ocp.utils.to_shape_dtype_struct, tree)
        files.assert_same_bits(checkpointer.restore(tmp_path / "step", target), tree)


@pytest.mark.parametrize(
    ("plain", "config", "expected"),
    [
        (["float16"], {"dtype": "bfloat16"}, "float16"),
        (["float32", "bfloat16"], {"torch_dtype": "bfloat16"}, "bfloat16"),
        ([], {"text_config": {"dtype": "float16"}}, "float16"),
        (["float16", "bfloat16"], {"dtype": "int8"}, "float32"),
    ],
)
def test_the_type_that_other_producers_weights_load_as(tmp_path, plain, config, expected):
    tensors = {"w.blocks": np.ones((2, 1, 16), np.uint8), "w.scales": np.ones((2, 1), np.uint8)}
    tensors |= {name: np.ones(2, name) for name in plain}
    folder = files.write_folder(tmp_path, tensors, {"config.json": config})
    assert mx.load(folder)["w"].dtype == mx.load(folder, "w")["w"].dtype == expected
