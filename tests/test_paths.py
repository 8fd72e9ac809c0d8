"""The contract of a path: a write is refused with nothing changed, or the path reads back its result."""

import io
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import bundle
from bundle._cli import command
from bundle._core.reporting import listening, on_notice
from tests.support.samples import assert_same, files

OLD, NEW = ({"a.weight": np.full(8, value), "b.weight": np.full(8, -value)} for value in (1.0, 2.0))


def stored(form, **options):
    def make(name):
        bundle.save("made/x", OLD, format=form, **options)
        for file in Path("made").iterdir():
            file.rename(name + file.name.removeprefix("x"))

    return make


def model(weights="model.safetensors", **options):
    def make(name):
        bundle.save(f"{name}/{weights}", OLD, **options)
        Path(name, "config.json").write_text("{}")

    return make


def run(name):
    with bundle.CheckpointManager(name) as manager:
        manager.save(1, OLD), manager.save(2, OLD)


def npz(name):
    np.savez(stream := io.BytesIO(), **OLD)
    Path(name).write_bytes(stream.getvalue())


def saved_model(name):
    bundle.save(f"{name}/variables/variables", OLD)
    Path(name, "saved_model.pb").touch()


CONTENTS = {
    "nothing": lambda name: None,
    "a bundle": stored("bundle"),
    "a sharded bundle": stored("bundle", max_shard_size=64),
    "a torch file": stored("torch"),
    "a safetensors file": stored("safetensors"),
    "a file and a bundle": lambda name: (stored("bundle")(name), stored("torch")(name)),
    "an npz": npz,
    "notes": lambda name: Path(name).write_text("These are my notes."),
    "another program's index": lambda name: Path(f"{name}.index").write_text("These are my notes."),
    "an empty folder": os.mkdir,
    "a folder of notes": lambda name: (os.mkdir(name), Path(name, "notes.txt").write_text("Mine.")),
    "a model": model(),
    "a sharded model": model(max_shard_size=64),
    "a torch model": model("pytorch_model.bin"),
    "a SavedModel": saved_model,
    "a run": run,
    "a trainer's run": lambda name: model()(f"{name}/checkpoint-5"),
    "a folder with one bundle": lambda name: bundle.save(f"{name}/inner", OLD),
}
NAMES = ["m", "m.ckpt", "m.pt", "m.safetensors", "pytorch_model.bin", "m.gguf", "m.npz"]


def cli(*arguments):
    if (result := CliRunner().invoke(command, arguments, catch_exceptions=False)).exit_code:
        raise ValueError(result.output)


def streamed(path, source):
    with bundle.BundleWriter(path, durable=False) as writer:
        for key, array in NEW.items():
            writer.add(key, array)


WRITERS = {
    "save": lambda path, source: bundle.save(path, NEW, durable=False),
    "save a source": lambda path, source: bundle.save(path, bundle.open(source), durable=False),
    "merge": lambda path, source: bundle.merge([source], path, durable=False),
    "the convert verb": lambda path, source: cli("convert", source, "-o", path, "--force"),
    "the merge verb": lambda path, source: cli("merge", source, "-o", path, "--force"),
    "the average verb": lambda path, source: cli("average", source, source, "-o", path, "--force"),
    "BundleWriter": streamed,
    **{
        f"save as {form}": lambda path, source, form=form: bundle.save(path, NEW, format=form, durable=False)
        for form in ("bundle", "torch", "safetensors")
    },
}


@pytest.fixture
def outcome(tmp_path, monkeypatch):
    """Writes over some contents, checks the contract, and returns the files that it left, or None."""
    bundle.save(source := str(tmp_path / "source"), NEW, durable=False)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(os, "fdatasync", lambda _: None, raising=False)

    def write(contents, path, writer):
        monkeypatch.chdir(tmp_path)
        shutil.rmtree("work", ignore_errors=True)
        os.mkdir("work"), monkeypatch.chdir("work")
        CONTENTS[contents](path.rstrip("/"))
        before = files(".")
        with listening(on_notice, lambda _: None):
            try:
                WRITERS[writer](path, source)
            except (bundle.BundleError, ValueError, FileExistsError):
                assert files(".") == before, (path, writer)
                return None
        assert_same(dict(bundle.load(path)), NEW)
        cli("diff", source, path), cli("verify", path)
        after = files(".")
        for name in (name for name, data in before.items() if b"notes" in data or name.endswith(".txt")):
            assert after[name] == before[name] or name.endswith((".pt", ".safetensors", ".npz")), (
                path,
                writer,
            )
        return sorted(after)

    return write


@pytest.mark.parametrize("slash", ["", "/"])
@pytest.mark.parametrize("contents", CONTENTS)
def test_a_write_is_refused_or_reads_back(outcome, contents, slash):
    for name in NAMES:
        found = {writer: outcome(contents, name + slash, writer) for writer in WRITERS}
        assert (
            found["save"] == found["save a source"] == found["the convert verb"] == found["the average verb"]
        )
        assert found["merge"] == found["the merge verb"]
        assert (found["save"] is None) == (found["merge"] is None)


@pytest.mark.parametrize(
    ("contents", "path", "expected"),
    [
        ("nothing", "m.ckpt", ["m.ckpt.data-00000-of-00001", "m.ckpt.index"]),
        ("nothing", "pytorch_model.bin", ["pytorch_model.bin"]),
        ("nothing", "m.gguf", None),
        ("nothing", "m/", ["m/model.safetensors"]),
        ("a sharded bundle", "m", ["m.data-00000-of-00001", "m.index"]),
        ("a torch file", "m.ckpt", ["m.ckpt"]),
        ("notes", "m.pt", ["m.pt"]),
        ("an npz", "m.npz", ["m.npz"]),
        ("an npz", "m", ["m"]),
        ("a sharded model", "m", ["m/config.json", "m/model.safetensors"]),
        ("a run", "m", None),
    ],
)
def test_what_a_save_makes(outcome, contents, path, expected):
    assert outcome(contents, path, "save") == (expected and [str(Path(name)) for name in expected])


def test_a_shard_index_stays_an_index(here):
    model(max_shard_size=64)("m")
    before = files(".")
    with pytest.raises(bundle.BundleError, match="index file"):
        bundle.save("m/model.safetensors.index.json", NEW, format="torch")
    assert files(".") == before


def test_a_model_in_several_formats_and_variants_opens_as_transformers_would(here):
    bundle.save("m/model.fp16.safetensors", OLD, max_shard_size=64)
    assert_same(bundle.load("m"), OLD)
    bundle.save("m/pytorch_model.bin", {"w": np.ones(1)})
    assert list(bundle.load("m")) == ["w"]
    bundle.save("m/model.safetensors", NEW)
    assert_same(bundle.load("m"), NEW)


@pytest.mark.parametrize(
    "name", ["ckpt-{}", "checkpoint-{}/model.safetensors", "step_{}.pt", "epoch=0-step={}.ckpt"]
)
def test_every_trainers_run_is_listed_alike(here, cli, name):
    for step, value in ((9, 1.0), (10, 3.0), (100, np.nan)):
        bundle.save(
            "run/" + name.format(step), {"w": np.full(2, value)}, format="torch" * ("=" in name) or None
        )
    rows = json.loads(cli("steps", "run", "--nan", "--json").stdout)["steps"]
    assert [(row["step"], row["nan"]) for row in rows] == [(9, []), (10, []), (100, ["w"])]
    assert np.isnan(bundle.load("run")["w"]).all() and cli("verify", "run")
    assert "NaN" in cli("average", "run", "--last", 2, "-o", "mean", exits=1).stderr
    os.truncate(max((p for p in Path("run").rglob("*") if p.is_file() and "100" in str(p)), key=str), 9)
    assert "100" in cli("verify", "run", exits=1).output
    with pytest.warns(bundle.Notice, match="skipped the damaged"):
        assert bundle.load("run")["w"][0] == 3


@pytest.mark.parametrize("pattern", ["ckpt-2.index", "ckpt-2.*"])
def test_verify_fails_a_run_that_has_lost_its_newest_step(here, cli, pattern):
    run("run")
    for file in Path("run").glob(pattern):
        file.unlink()
    assert "ckpt-2" in cli("verify", "run", exits=1).output
    assert "ckpt-2" in cli("convert", "run", "-o", "copy", exits=1).stderr
    assert "ckpt-2" in cli("average", "run", "--last", 1, "-o", "mean", exits=1).stderr
    for read in (bundle.load, lambda folder: bundle.CheckpointManager(folder).restore()):
        with pytest.warns(bundle.Notice, match="skipped"):
            read("run")


def test_a_model_that_has_lost_its_weights_is_damaged(here, cli):
    saved_model("export"), os.remove("export/variables/variables.index")
    model("optimizer.pt")("run/checkpoint-2"), model()("run/checkpoint-1")
    for path in ("export", "run", "run/checkpoint-2"):
        assert "missing" in cli("verify", path, exits=1).output
    assert "weights are missing" in cli("ls", "run/checkpoint-2", exits=1).stderr


@pytest.mark.parametrize(
    ("names", "steps"),
    [
        (["model-00-0.95.pt", "model-01-0.35.pt"], [0, 1]),
        (["val_loss=0.95.pt", "val_loss=0.35.pt"], None),
        (["epoch_1_step_1000.pt", "epoch_2_step_200.pt"], None),
        (["epoch_1_step_200.pt", "epoch_2_step_200.pt"], None),
        (["step_1.pt", "step_2.pt", "mean_of_2.pt"], [1, 2]),
    ],
)
def test_only_a_number_that_shows_the_order_is_a_step(here, cli, names, steps):
    for name in names:
        bundle.save(f"run/{name}", OLD)
    result = cli("steps", "run", "--json", exits=int(not steps))
    assert not steps or [row["step"] for row in json.loads(result.stdout)["steps"] if row["time"]] == steps


def test_lightnings_last_file_is_its_newest_step(here):
    bundle.save("run/epoch=0-step=5.ckpt", OLD, format="torch"), npz("run/scores.npz")
    assert_same(bundle.load("run"), OLD)
    bundle.save("run/last.ckpt", NEW, format="torch")
    assert_same(bundle.load("run"), NEW)


def test_tensorflows_latest_is_the_latest(tf, here):
    w = tf.Variable(0.0)
    theirs = tf.train.CheckpointManager(tf.train.Checkpoint(w=w), "run", max_to_keep=3)
    for step in (20, 30, 5):
        w.assign(step), theirs.save(step)
    assert bundle.load("run")["w/.ATTRIBUTES/VARIABLE_VALUE"] == 5
    assert bundle.CheckpointManager("run").restore().step == 5


def deep_set():
    value = frozenset()
    for _ in range(101):
        value = frozenset([value])
    return value


def test_a_tensor_that_is_tied_thousands_of_times_is_read_back(here):
    bundle.save("m", {"tied": [np.ones(1 << 20)] * 5000})
    with bundle.open("m") as source:
        assert source["tied/4999"].all()


@pytest.mark.parametrize(
    ("state", "options", "word"),
    [
        ("other/path", {}, "bundle.open"),
        (Path("other"), {}, "bundle.open"),
        ({"deep": deep_set()}, {}, "deep"),
        ({"w": np.zeros(1 << 21, np.uint8)}, {"max_shard_size": 1}, "shards"),
    ],
    ids=["a str", "a path", "depth", "shards"],
)
def test_a_writer_refuses_what_the_reader_would(here, state, options, word):
    with pytest.raises((bundle.BundleError, TypeError, ValueError), match=word):
        bundle.save("m", state, **options)
    assert not os.listdir()


def test_a_dry_run_refuses_it_too(here, cli):
    bundle.save("m", {"w": np.zeros(1 << 21, np.uint8)})
    assert "shards" in cli("convert", "m", "-o", "n", "--max-shard-size", 1, "--dry-run", exits=2).stderr
