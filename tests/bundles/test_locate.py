import os
from pathlib import Path

import numpy as np
import pytest

import bundle
from tests.support.samples import DATA, posix_only


def save(*prefixes):
    for prefix in prefixes:
        bundle.save(prefix, {"name": np.array(prefix)})


def found(path):
    return bundle.load(path)["name"].item().decode()


@pytest.mark.parametrize("folder", ["run", "x=[1,2]", "模型 é", pytest.param("a*?", marks=posix_only)])
def test_every_spelling_opens_the_same_bundle(here, folder):
    save(f"{folder}/m")
    Path(folder, "m.meta").write_bytes(b"graph")
    for path in (f"{folder}/m", *(f"{folder}/m{s}" for s in (".index", DATA, ".meta")), folder, f"{folder}/"):
        assert found(path) == found(here / path) == f"{folder}/m"
        assert list(bundle.BundleReader(path)) == ["name"]


def test_a_saved_model_folder(here):
    save("export/variables/variables")
    assert found("export") == "export/variables/variables"


def test_unrelated_bundles_are_listed(here):
    save("d/encoder", "d/decoder-3")
    with pytest.raises(bundle.BundleError, match="'decoder-3', 'encoder'"):
        bundle.open("d")


@pytest.mark.parametrize(
    "state", [None, "", 'model_checkpoint_path: "m-9"', 'model_checkpoint_path: "m-11"', "\0junk"]
)
@pytest.mark.filterwarnings("ignore:skipped .*m-11")
def test_the_latest_is_the_highest_step_unless_the_state_file_lists_the_saves(here, state):
    save("d/m-9", "d/m-10")
    if state is not None:
        Path("d/checkpoint").write_text(state)
    assert found("d") == "d/m-10"


@pytest.mark.parametrize(
    "state",
    [
        'model_checkpoint_path: "{here}/gone/模型-1"\n',
        '\ufeffmodel_checkpoint_path: "模型-1"\r\nall_model_checkpoint_paths: "模型-1"\r\n',
        'model_checkpoint_path: "C:\\\\runs\\\\new\\\\模型-1"',
        'model_checkpoint_path: "C:\\users\\x\\模型-1"',
        "# mine\nmodel_checkpoint_path:'\\346\\250\\241\\345\\236\\213-1'  last_preserved_timestamp: 1.5e9",
    ],
)
def test_the_state_file_picks_the_local_series(here, state):
    save("d/模型-1", "d/other-7", "gone/模型-1")
    Path("d/checkpoint").write_bytes(state.format(here=here).encode())
    assert found("d") == found("d/checkpoint") == "d/模型-1"


def test_an_unreadable_state_file_is_named_when_it_matters(here):
    save("d/a-1", "d/b-1")
    Path("d/checkpoint").write_text('model_checkpoint_path: "a-1"', "utf-16")
    assert found("d") == "d/a-1"
    Path("d/checkpoint").write_text('model_checkpoint_path: "a-1')
    with pytest.raises(bundle.CorruptError, match="checkpoint: not a checkpoint state file"):
        bundle.open("d")


def test_what_is_missing_is_named(here):
    with pytest.raises(FileNotFoundError, match="nothing"):
        bundle.open("nothing")
    save("m", "n")
    os.remove("m.index")
    os.remove("n" + DATA)
    with pytest.raises(FileNotFoundError, match=r"m\.index"):
        bundle.open("m" + DATA)
    assert list(bundle.open("n")) == ["name"]
    with pytest.raises(FileNotFoundError, match="'name'.*n" + DATA):
        bundle.load("n")


def test_a_file_of_a_bundle_stands_for_it_as_a_destination(here):
    save("m", "m.index")
    assert found("m") == "m.index" and len(os.listdir()) == 2
    for folder in (".", ".."):
        with pytest.raises(ValueError, match="names a folder"):
            save(folder)


def test_a_file_beside_a_bundle_of_the_same_name_is_ambiguous(here):
    save("m")
    bundle.save("m.pt", {"w": np.ones(1)})
    os.rename("m.pt", "m")
    with pytest.raises(bundle.BundleError, match=r"the bundle .*m\.index or the file"):
        bundle.load("m")
    assert found("m.index") == "m"
