"""`jax-mxmma convert`, and what `export` takes from a source folder."""

import json
import weakref

import checkpoint_files as files
import huggingface_hub
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import jax_mxmma as mx
from jax_mxmma.__main__ import main
from jax_mxmma._checkpoints.converting import rounding
from jax_mxmma._checkpoints.exporting import model_folder

BLOCK = "model.layers.0."
LINEAR = {
    f"{BLOCK}self_attn.q_proj.weight": (40, 128),
    f"{BLOCK}mlp.experts.0.gate_proj.weight": (40, 128),
    f"{BLOCK}self_attn.k_proj.weight": (40, 128),
    f"{BLOCK}mlp.experts.0.up_proj.weight": (40, 128),
}
PLAIN = {
    "model.embed_tokens.weight": (160, 128),
    "lm_head.weight": (160, 128),
    "model.projector.weight": (8, 128),
    f"{BLOCK}mlp.gate.weight": (1, 128),
    f"{BLOCK}self_attn.q_norm.weight": (2, 128),
    f"{BLOCK}self_attn.q_proj.bias": (40,),
    f"{BLOCK}conv.weight": (8, 1, 128),
}


def write_source(folder, shapes=LINEAR | PLAIN, **config):
    """Joined matrices lie in different shards, and differ in size by no power of two."""
    rng = np.random.default_rng(0)
    tensors = {
        name: (rng.normal(size=x) * rng.uniform(0.3, 3, x[-1]) / (1 + 2 * i)).astype(
            ml_dtypes.bfloat16
        )
        for i, (name, x) in enumerate(shapes.items())
    }
    folder.mkdir()
    for n, names in enumerate(([*tensors][:2], [*tensors][2:]), 1):
        shard = {name: tensors[name] for name in names}
        safetensors.numpy.save_file(shard, folder / f"model-0000{n}-of-00002.safetensors")
    (folder / "config.json").write_text(json.dumps({"model_type": "some"} | config))
    for name in ("tokenizer.json", "generation_config.json", "optimizer.pt", ".env"):
        (folder / name).write_text(name)
    return tensors


def convert(source, folder, format="mxfp4", *flags):
    return main(["convert", str(source), str(folder), "--format", format, *flags])


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.fixture(autouse=True)
def small_panels(monkeypatch):
    monkeypatch.setattr(rounding, "PANEL_ELEMENTS", 2048)


@pytest.mark.parametrize("format", ["nvfp4", "uint4_1x32", "fp8_row", "fp8_128x128", "fp8_tensor"])
def test_it_writes_what_searching_the_whole_model_would(format, tmp_path, capsys):
    tensors = write_source(source := tmp_path / "source")
    assert convert(source, tmp_path / "got", format) == 0
    packed, report = mx.quantize_tree(tensors, format, match=[*LINEAR], scale_rule="search")
    mx.export(tmp_path / "expected", packed, source=source)

    got, expected = (files.read(tmp_path / x / "model.safetensors")[0] for x in ("got", "expected"))
    assert {n: x.shape for n, x in got.items()} == {n: x.shape for n, x in expected.items()}
    assert all(np.array_equal(got[name], tensors[name]) for name in PLAIN)
    loaded = mx.load(tmp_path / "got")
    for name in LINEAR:  # Scales that tie may differ, so the errors are compared.
        pair = (
            np.float32(mx.dequantize(x[name])) - np.float32(tensors[name]) for x in (loaded, packed)
        )
        np.testing.assert_allclose(*(np.square(np.float64(x)).sum(1) for x in pair), rtol=1e-5)
    names = {"config.json", "model.safetensors", "tokenizer.json", "generation_config.json"}
    assert {*contents(tmp_path / "got")} == {*contents(tmp_path / "expected")} == names
    printed = capsys.readouterr()
    (line,) = [x for x in printed.out.splitlines() if x.startswith("model.layers.*.self_attn.k_")]
    assert f"{report[f'{BLOCK}self_attn.k_proj.weight'].relative_error:.2%}" in line
    assert "it is a router: model.layers.*.mlp.gate.weight" in printed.out and "100%" in printed.err


def test_a_second_run_keeps_the_layers_that_it_does_not_match(tmp_path):
    tensors = write_source(tmp_path / "source")
    first = mx.quantize_tree(tensors, "mxfp4", match="*.experts.*")[0]
    first = mx.quantize_tree(first, "fp8_row", match="*.[qk]_proj.weight")[0]
    first |= {f"{BLOCK}self_attn.{x}_proj.input_scale": np.ones(1, np.float32) for x in "qk"}
    mx.export(tmp_path / "first", first, source=tmp_path / "source")
    assert convert(tmp_path / "first", tmp_path / "second", "mxfp4", "--match", "*attn*") == 0
    first, second = mx.load(tmp_path / "first"), mx.load(tmp_path / "second")
    assert second.keys() == tensors.keys()
    for name in LINEAR:
        expected = first[name]
        if "attn" in name:
            values = mx.dequantize(expected, expected.dtype)
            expected = mx.quantize(values, "mxfp4", scale_rule="search")
        np.testing.assert_array_equal(mx.dequantize(second[name]), mx.dequantize(expected))


@pytest.mark.parametrize("axis", [-1, -2])
def test_stacks_of_experts_are_blocked_along_their_inputs(axis, tmp_path):
    shapes = {"gate_up_proj": (2, 64, 64), "down_proj": (2, 64, 32) if axis == -1 else (2, 32, 64)}
    tensors = write_source(tmp_path / "a", {f"{BLOCK}experts.{n}": x for n, x in shapes.items()})
    assert convert(tmp_path / "a", tmp_path / "b") == 0
    up = np.moveaxis(tensors[f"{BLOCK}experts.gate_up_proj"], axis, -1)[1, 32:]
    np.testing.assert_array_equal(
        mx.dequantize(mx.load(tmp_path / "b")[f"{BLOCK}experts.1.up_proj.weight"]),
        mx.dequantize(mx.quantize(up, "mxfp4", scale_rule="search")),
    )


def test_written_shards_are_let_go(tmp_path, monkeypatch):
    write_source(tmp_path / "a", {f"layers.{n}.mlp.up_proj.weight": (16, 128) for n in range(8)})
    monkeypatch.setattr(model_folder, "SHARD_BYTES", 1200)
    quantize_module, made, alive = rounding.quantize_module, [], []

    def watched(*arguments):
        alive.append(sum(x() is not None for x in made))
        packed, rows = quantize_module(*arguments)
        made.extend(weakref.ref(q.data_bits.base) for q in packed.values())
        return packed, rows

    monkeypatch.setattr(rounding, "quantize_module", watched)
    assert convert(tmp_path / "a", tmp_path / "b") == 0
    assert len(alive) == len(mx.load(tmp_path / "b")) == 8 and max(alive) == 1


def test_a_name_that_is_no_folder_is_fetched(tmp_path, monkeypatch):
    write_source(tmp_path / "cached")
    cached = {"some/model": tmp_path / "cached"}
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda name, **_: cached[name])
    assert convert("some/model", tmp_path / "b") == 0
    assert (tmp_path / "b" / "tokenizer.json").read_text() == "tokenizer.json"


def test_a_failure_leaves_no_folder_and_harms_no_source(tmp_path, capsys):
    tensors = write_source(source := tmp_path / "source")
    tensors[f"{BLOCK}self_attn.k_proj.weight"][3, 5] = np.nan
    late = {name: tensors[name] for name in [*tensors][2:]}
    safetensors.numpy.save_file(late, source / "model-00002-of-00002.safetensors")
    (links := tmp_path / "links").mkdir()
    for file in source.iterdir():
        (links / file.name).symlink_to(file)
    before, new = contents(source), tmp_path / "new"
    for arguments, complaint in [
        ((source, new), "k_proj.weight'] has a scale that is not finite"),
        ((source, source), "or --overwrite to"),
        ((source, source, "mxfp4", "--overwrite"), "holds the source's files"),
        ((links, source, "mxfp4", "--overwrite"), "holds the source's files"),
        ((source, new, "mxint8"), "--format is 'mxint8'; expected"),
        ((source, new, "mxfp4", "--match", "*.wq.*"), "matches no weight"),
        ((source, new, "mxfp4", "--match", "*embed*"), "has no weight that servers take"),
        ((tmp_path / "missing", new), "expected a model folder"),
    ]:
        assert convert(*arguments) == 2 and complaint in capsys.readouterr().err
    assert contents(source) == before and {*tmp_path.iterdir()} == {source, links}


def test_export_replaces_a_whole_tokenizer_and_follows_no_stray_link(tmp_path):
    tensors = write_source(source := tmp_path / "source")
    (folder := tmp_path / "model").mkdir()
    for name in ("tokenizer.json", "vocab.txt", "notes.py"):
        (folder / name).write_text("old")
    mx.export(folder, tensors, source=source, config={"n": 1}, overwrite=True)
    found = contents(folder)
    assert found["tokenizer.json"] == b"tokenizer.json" and found["notes.py"] == b"old"
    assert "vocab.txt" not in found and json.loads(found["config.json"]) == {"n": 1}

    (tmp_path / "private").write_text("private")
    (source / "merges.txt").symlink_to(tmp_path / "private")
    with pytest.raises(PermissionError, match="which leads to"):
        mx.export(tmp_path / "other", tensors, source=source)
    with pytest.raises(TypeError, match="config and source are None"):
        mx.export(tmp_path / "other", tensors)
