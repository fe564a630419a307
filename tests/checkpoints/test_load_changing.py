"""A load reads one version of files that change under it, or raises."""

import contextlib
import json
import os
import resource
import shutil

import checkpoint_files as files
import numpy as np
import pytest
import safetensors.numpy
from checkpoint_files import refusal

import jax_mxmma as mx
from jax_mxmma._checkpoints.snapshot import Snapshot

INDEX = "model.safetensors.index.json"


def write_version(folder, number, shards=2):
    """Each weight is `number` throughout, unless the files of two versions are mixed."""
    folder.mkdir()
    places, spec = {}, {"qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
    # The two kinds of FP6 have the same shapes, so only the config tells them apart.
    spec["dtype"], code = {1: ("fp6_e2m3", 0b001000), 2: ("fp6_e3m2", 0b010000)}[number]
    data = np.frombuffer(sum(code << 6 * n for n in range(32)).to_bytes(24, "little"), np.uint8)
    for n in range(shards):
        tensors = {f"{n}.weight": data[None], f"{n}.weight_scale": np.uint8([[127]])}
        name = f"model-{n + 1:05}-of-{shards:05}.safetensors"
        safetensors.numpy.save_file(tensors, folder / name)
        places |= dict.fromkeys(tensors, name)
    config = {"quant_method": "quark", "global_quant_config": {"weight": spec}}
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    (folder / INDEX).write_text(json.dumps({"weight_map": places}))
    for file in folder.iterdir():
        os.utime(file, (number, number))
    return folder


def versions(loaded):
    return {float(x) for w in loaded.values() for x in np.unique(mx.dequantize(w))}


def once(action):
    """A `sharding`, which runs after the headers are read and before the tensors are."""
    pending = [action]
    return lambda *_: pending.pop()() and None if pending else None


def descriptors():
    return len(os.listdir("/dev/fd"))


@contextlib.contextmanager
def few_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors() + 30, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.fixture(params=["safetensors", "gguf"])
def two_files(request, rng, tmp_path):
    paths, values = [tmp_path / "old", tmp_path / "new"], files.varied(rng, 2, 4, 64)
    for path, x in zip(paths, values, strict=True):
        if request.param == "gguf":
            files.write_gguf(path, {"w": (x, "F32")})
        else:
            mx.save(path, {"w": x})
    return *paths, values[0]


def test_a_file_that_is_replaced_or_deleted(two_files):
    old, new, values = two_files
    np.testing.assert_array_equal(
        mx.load(old, sharding=once(lambda: new.replace(old)))["w"], values
    )
    assert mx.load(old, sharding=once(old.unlink))


def test_a_file_that_is_written_in_place(two_files):
    old, new, _ = two_files
    with refusal(old, "changed during the load"):
        mx.load(old, sharding=once(lambda: shutil.copyfile(new, old)))


def swap(old, new):
    return [(old, old.with_name("gone")), (new, old)]


def move_one_by_one(old, new):
    """The config is the first to leave, and the last to arrive."""
    names = sorted(file.name for file in old.iterdir())
    leaving = [(old / name, old.parent / name) for name in names]
    return leaving + [(new / name, old / name) for name in reversed(names)]


def replace_one_by_one(old, new):
    return [(file, old / file.name) for file in sorted(new.iterdir())]


@pytest.mark.parametrize("has_index", [True, False])
@pytest.mark.parametrize("plan", [swap, move_one_by_one, replace_one_by_one])
def test_a_folder_that_is_replaced_between_any_two_files(plan, has_index, tmp_path, monkeypatch):
    find, outcomes = Snapshot.find, set()
    for moment in range(8):
        (home := tmp_path / f"{moment}").mkdir()
        old, new = write_version(home / "old", 1), write_version(home / "new", 2)
        for folder in () if has_index else (old, new):
            (folder / INDEX).unlink()
        steps = iter([[]] * moment + [plan(old, new)])

        def interrupted(self, path, steps=steps):
            for source, target in next(steps, []):
                source.replace(target)
            return find(self, path)

        monkeypatch.setattr(Snapshot, "find", interrupted)
        try:
            outcomes.add(tuple(versions(mx.load(old))))
        except ValueError as error:
            assert "changed during the load" in str(error)
            outcomes.add("refused")
    assert outcomes == {(1,), (2,), "refused"}


def test_a_folder_at_every_step_of_being_moved(tmp_path):
    old, new = write_version(tmp_path / "old", 1), write_version(tmp_path / "new", 2)
    for source, target in move_one_by_one(old, new):
        with contextlib.suppress(ValueError, FileNotFoundError):
            assert versions(mx.load(old)) == {1}
        source.rename(target)
    assert versions(mx.load(old)) == {2}


def test_a_folder_that_goes_once_its_files_are_open(tmp_path):
    folder = write_version(tmp_path / "model", 1)
    assert versions(mx.load(folder, sharding=once(lambda: shutil.rmtree(folder)))) == {1}


def test_more_shards_than_descriptors(tmp_path):
    old, new = (write_version(tmp_path / f"{n}", n, descriptors() + 40) for n in (1, 2))
    with few_descriptors():
        loaded = mx.load(old)
        with refusal("changed during the load"):
            mx.load(old, sharding=once(lambda: [a.replace(b) for a, b in swap(old, new)]))
    assert versions(loaded) == {1}


def test_every_descriptor_is_closed(tmp_path):
    folder = write_version(tmp_path / "model", 1)
    mx.load(folder)
    before = descriptors()
    mx.load(folder)
    with pytest.raises(ValueError) as caught:  # Its traceback keeps the load's frames alive.
        mx.load(folder, "absent")
    assert caught and descriptors() <= before
