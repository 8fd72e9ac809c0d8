"""A model folder whose config changes with its weights is, at every moment, the old model or the new."""

import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import bundle
from bundle._storage.backends.local import LocalStorage
from tests.support.models import logits, pretrained, tiny
from tests.support.samples import files

pytestmark = pytest.mark.skipif(os.name == "nt", reason="needs symbolic links")


def model(folder, number, size=None):
    os.mkdir(folder)
    Path(folder, "config.json").write_text(json.dumps({"number": number}))
    Path(folder, "tokenizer.json" if number else "notes.md").write_text("{}")
    bundle.save(f"{folder}/", {key: np.full(100, number, "f4") for key in "ab"}, max_shard_size=size)


def visible(folder):
    return {name: data for name, data in files(folder).items() if not name.startswith(".")}


def is_tidy(folder):
    return not any(path.is_symlink() or path.name.startswith(".") for path in Path(folder).rglob("*"))


def left_by_kills(folder, update):
    """A copy of the folder as it was before each change of a name."""
    images, calls = [], ("replace", "unlink", "symlink", "link", "rmdir")
    real = {name: getattr(os, name) for name in calls}

    def watching(name):
        def call(*arguments, **options):
            if None not in images:
                images.append(None)  # The copy makes such calls itself.
                images[-1] = shutil.copytree(folder, f"image-{len(images)}", symlinks=True)
            return real[name](*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in calls:
            patch.setattr(os, name, watching(name))
        update()
    return images


@pytest.mark.parametrize("sizes", [(None, None), (400, None), (None, 400), (400, 400)], ids=str)
@pytest.mark.parametrize("has_hard_links", [True, False])
def test_every_file_changes_at_once(here, cli, monkeypatch, sizes, has_hard_links):
    model("m", 0, sizes[0]), model("new", 1)
    if not has_hard_links:
        monkeypatch.setattr(LocalStorage, "clone", lambda *_: False)
    old = visible("m")
    images = left_by_kills("m", lambda: bundle.save("m/", bundle.open("new"), max_shard_size=sizes[1]))
    states, seen = [old, visible("m")], []
    assert is_tidy("m") and {"notes.md", "tokenizer.json"} < states[1].keys()
    for image in images:
        seen.append(states.index(visible(image)))
        assert bundle.load(image)["b"][0] == seen[-1] and bundle.ops.verify(image).ok
        bundle.save(f"{image}/", bundle.open("new"), max_shard_size=sizes[1])
        assert files(image) == states[1] and is_tidy(image)
    assert seen == sorted(seen) and set(seen) == {0, 1}


def test_a_failure_leaves_the_old_model_and_nothing_else(here, monkeypatch):
    model("m", 0, 400), model("new", 1)
    os.rename("m/config.json", "blob"), os.symlink("../blob", "m/config.json")
    old, replace = files("m"), os.replace

    def failing(source, target):
        if Path(target).name == "current":
            raise OSError(errno.EIO, "I/O error", str(target))
        replace(source, target)

    monkeypatch.setattr(os, "replace", failing)
    with pytest.raises(OSError, match="I/O error"):
        bundle.save("m/", bundle.open("new"))
    assert files("m") == old and sorted(os.listdir("m")) == sorted(old)
    assert os.readlink("m/config.json") == "../blob"


def test_modes_stay_and_a_linked_file_is_left_alone(here):
    model("m", 0), model("new", 1)
    os.chmod("m/model.safetensors", 0o600)
    os.rename("m/config.json", "blob"), os.symlink("../blob", "m/config.json")
    bundle.save("m/", bundle.open("new"), max_shard_size=400)
    assert {path.stat().st_mode & 0o777 for path in Path("m").glob("model*")} == {0o600}
    assert [json.loads(Path(name).read_text())["number"] for name in ("blob", "m/config.json")] == [0, 1]


@pytest.mark.parametrize("call", ["symlink", "link"])
def test_with_no_links_it_is_updated_in_place(here, monkeypatch, call):
    model("m", 0, 400), model("new", 1)
    monkeypatch.setattr(os, call, lambda *_: os.rmdir("."))
    bundle.save("m/", bundle.open("new"))
    assert files("m") == files("new") | {"notes.md": b"{}"} and is_tidy("m")


@pytest.mark.parametrize("has_locks", [True, False])
def test_of_two_writers_the_later_wins_whole(here, monkeypatch, has_locks):
    model("m", 1), model("ours", 1), model("theirs", 2)
    if not has_locks:
        monkeypatch.setattr("bundle._storage.backends.system.lock", lambda *_, **__: False)

    def overtaken(key, array):
        bundle.save("m/", bundle.open("theirs"))
        return array

    bundle.save("m/", bundle.ops.map(overtaken, "ours", include="a"))
    assert files("m") == files("ours") and is_tidy("m")


def test_a_writer_whose_claim_is_broken_gets_an_error(here, monkeypatch):
    model("m", 0), model("new", 1)
    old, replace = files("m"), os.replace

    def stalling(source, target):
        replace(source, target)
        for claim in Path("m").glob("*.claim") if Path(source).name == "next" else ():
            claim.unlink()

    monkeypatch.setattr(os, "replace", stalling)
    with pytest.raises(bundle.BundleError, match="took over"):
        bundle.save("m/", bundle.open("new"))
    assert files("m") == old and is_tidy("m")


def test_whoever_could_read_the_model_can_at_every_moment(here):
    model("m", 0), model("new", 1)
    os.chmod("m", 0o775)
    umask = os.umask(0o077)
    try:
        images = left_by_kills("m", lambda: bundle.save("m/", bundle.open("new")))
    finally:
        os.umask(umask)
    for image in images:
        file = Path(image, "model.safetensors").resolve()
        assert {place.stat().st_mode & 0o777 for place in file.parents[: -len(here.parts)]} == {0o775}


def test_what_a_dead_writer_of_the_weights_left_is_cleared(here):
    model("m", 0), model("new", 1)
    images = left_by_kills("m", lambda: bundle.save("m/model.safetensors", bundle.open("new")))
    assert not is_tidy(images[0])
    bundle.save(f"{images[0]}/", bundle.open("new"))
    assert is_tidy(images[0])


def test_transformers_loads_what_a_kill_leaves(torch, here, cli):
    models = [tiny("llama"), tiny("gpt2")]
    models[0].save_pretrained("m", max_shard_size="12KB"), models[1].save_pretrained("new")
    images = left_by_kills("m", lambda: cli("convert", "new", "-o", "m", "--force"))
    expected = [logits(own).tolist() for own in models]
    assert {expected.index(logits(pretrained(image)).tolist()) for image in images} == {0, 1}


def test_tensorflow_loads_what_a_kill_leaves(tf, here, cli):
    for name, values in (("m", [1.0]), ("new", [2.0, 3.0])):
        module = tf.Module()
        module.layers = [tf.Variable(value) for value in values]
        tf.saved_model.save(module, name)
    os.remove("m/fingerprint.pb")
    images = left_by_kills("m", lambda: cli("convert", "new", "-o", "m", "--force"))
    found = {tuple(map(float, tf.saved_model.load(image).layers)) for image in images}
    assert found == {(1,), (2, 3)} and is_tidy("m")
