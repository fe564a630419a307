"""An exported folder holds one whole model at every moment, and loses no other file."""

import itertools
import json
import os
import subprocess

import numpy as np
import pytest
import safetensors.numpy

import jax_mxmma as mx
from jax_mxmma._checkpoints.exporting import model_folder


def export(folder, layers, **options):
    q = mx.MXArray(*(np.ones((4, n), np.uint8) for n in (16, 1)), format="mxfp4", shape=(4, 32))
    mx.export(folder, {f"{n}.weight": q for n in range(layers)}, config={"n": layers}, **options)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.fixture(autouse=True)
def two_layers_a_shard(monkeypatch):
    monkeypatch.setattr(model_folder, "SHARD_BYTES", 200)


def test_a_large_model_is_sharded_between_layers(tmp_path):
    folder = tmp_path / "new" / "model"
    export(folder, 5)
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    assert index["metadata"] == {"total_size": 5 * 68}
    assert index["weight_map"] == {
        f"{n}.weight_{part}": f"model-0000{n // 2 + 1}-of-00003.safetensors"
        for n in range(5)
        for part in ("packed", "scale")
    }
    assert len(mx.load(folder)) == 5
    assert [*folder.parent.iterdir()] == [folder]


def test_permissions_follow_the_umask(tmp_path):
    before = os.umask(0o027)
    try:
        export(tmp_path / "model", 1)
    finally:
        os.umask(before)
    modes = {path.name: path.stat().st_mode & 0o777 for path in tmp_path.rglob("*")}
    assert modes == {"model": 0o750, "config.json": 0o640, "model.safetensors": 0o640}


def test_overwriting_is_asked_for_and_keeps_other_files(tmp_path):
    export(tmp_path, 5)
    (tmp_path / "tokenizer.json").write_text("{}")
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        export(tmp_path, 1)
    with pytest.raises(NotADirectoryError, match="folder is the file"):
        export(tmp_path / "tokenizer.json", 1, overwrite=True)
    assert contents(tmp_path) == before
    export(tmp_path, 1, overwrite=True)
    assert {*contents(tmp_path)} == {"config.json", "model.safetensors", "tokenizer.json"}
    assert [*mx.load(tmp_path)] == ["0.weight"]


def test_a_failed_write_leaves_nothing(tmp_path, monkeypatch):
    save_file = safetensors.numpy.save_file

    def fill_the_disk(arrays, file, metadata):
        assert not [*tmp_path.rglob("config.json")]  # As a killed process would leave it.
        if "00003-of" in file.name:
            raise safetensors.SafetensorError("no space left")
        save_file(arrays, file, metadata)

    monkeypatch.setattr(safetensors.numpy, "save_file", fill_the_disk)
    with pytest.raises(OSError, match="could not be written: no space"):
        export(tmp_path / "model", 5)
    assert not any(tmp_path.iterdir())


def model_in(folder):
    """The number of layers, on which the config and the weights must agree."""
    layers = json.loads((folder / "config.json").read_text())["n"]
    assert [*mx.load(folder)] == [f"{n}.weight" for n in range(layers)]
    return layers


def after_each_change(monkeypatch, callback):
    def watched(change):
        def run(*args, **kwargs):
            change(*args, **kwargs)
            callback()

        return run

    for name in ("rename", "replace", "link", "symlink", "unlink", "rmdir"):
        monkeypatch.setattr(os, name, watched(getattr(os, name)))


@pytest.mark.parametrize(("old", "new"), [(1, 2), (1, 3), (3, 4), (5, 1)])
def test_a_kill_at_any_moment_leaves_one_whole_model(old, new, tmp_path, monkeypatch):
    folder, left = tmp_path / "model", []
    export(folder, old)

    def keep_a_copy():
        left.append(tmp_path / str(len(left)))
        subprocess.run(["cp", "-a", folder, left[-1]], check=True)

    with monkeypatch.context() as patch:
        after_each_change(patch, keep_a_copy)
        export(folder, new, overwrite=True)
    assert [x for x, _ in itertools.groupby(map(model_in, left))] == [old, new]
    for each in left[::3]:
        export(each, 2, overwrite=True)
        files = {x.name for x in each.iterdir() if not x.name.startswith(".exporting-")}
        assert files == {"config.json", "model.safetensors"} and model_in(each) == 2


def test_ctrl_c_at_any_moment_leaves_one_model_in_ordinary_files(tmp_path, monkeypatch):
    found = []
    for step in range(24):
        folder, changes = tmp_path / str(step), itertools.count()
        export(folder, 1)

        def interrupt(step=step, changes=changes):
            if next(changes) == step:
                raise KeyboardInterrupt

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            after_each_change(patch, interrupt)
            export(folder, 3, overwrite=True)
        assert not any(x.is_symlink() or x.is_dir() for x in folder.iterdir())
        found.append(model_in(folder))
    assert {*found} == {1, 3}


def test_other_weights_stay_and_are_kept_out_of_the_model(tmp_path):
    folder, blob = tmp_path / "model", tmp_path / "blob"
    export(folder, 1)
    (folder / "model.safetensors").rename(blob)
    (folder / "model.safetensors").symlink_to("../blob")
    blob.chmod(0o600)
    for name in ("optimizer", "adapter_model"):
        safetensors.numpy.save_file({name: np.ones(2)}, folder / f"{name}.safetensors")
    before = contents(folder)
    export(folder, 2, overwrite=True)
    after = contents(folder)
    assert blob.read_bytes() == before.pop("model.safetensors") and model_in(folder) == 2
    assert [name for name in before if before[name] != after[name]] == ["config.json"]
    index = json.loads(after["model.safetensors.index.json"])
    assert {*index["weight_map"].values()} == {"model.safetensors"}
    assert (folder / "model.safetensors").stat().st_mode & 0o777 == 0o600


def test_what_cannot_be_meant_is_not_replaced(tmp_path):
    snapshot = tmp_path / "models--some--one" / "snapshots" / "abc"
    export(snapshot, 1)
    with pytest.raises(PermissionError, match="Hugging Face's cache"):
        export(snapshot, 2, overwrite=True)
    with pytest.raises(PermissionError, match="Hugging Face's cache"):
        mx.save(snapshot / "model.safetensors", {"a": np.ones(2)})
    assert model_in(snapshot) == 1
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(PermissionError, match="expected an ordinary file"):
        mx.save(tmp_path / "pipe", {"a": np.ones(2)})
    (tmp_path / "consolidated.safetensors").touch()
    with pytest.raises(FileExistsError, match="vLLM would serve in place of the export"):
        export(tmp_path, 1, overwrite=True)
