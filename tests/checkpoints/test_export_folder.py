"""An exported folder is whole or has no config, and holds one model's files."""

import json
import os
import pathlib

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


@pytest.mark.parametrize("step", range(1, 6))
def test_an_interrupted_overwrite_puts_the_old_model_back(step, tmp_path, monkeypatch):
    export(tmp_path, 1)
    before, rename, moves = contents(tmp_path), pathlib.Path.rename, []

    def interrupt(source, target):
        moves.append(source)
        if len(moves) == step + 1:
            assert not (tmp_path / "config.json").exists()  # As a killed process would leave it.
            raise KeyboardInterrupt
        return rename(source, target)

    monkeypatch.setattr(pathlib.Path, "rename", interrupt)
    with pytest.raises(KeyboardInterrupt):
        export(tmp_path, 3, overwrite=True)
    assert contents(tmp_path) == before
