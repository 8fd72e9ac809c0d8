"""The verbs that look after a run."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import bundle
from bundle import CheckpointManager
from bundle._core.reporting import listening, on_notice
from bundle._training.copying import copy_run
from bundle._training.incremental import Share
from tests.support.samples import DATA, files, flip
from tests.support.simulated import Simulated

FROZEN = np.arange(100_000.0)


def train(folder, steps, value=float, **options):
    with CheckpointManager(folder, **options) as manager:
        manager.restore()
        for step in steps:
            state = {"w": np.full(4, value(step)), "frozen": FROZEN, "mask": np.array([0, -np.inf])}
            manager.save(step, state, {"loss": abs(step - 3)})


def with_history(folder):
    train(folder, range(1, 10), incremental=True, keep_every=4, keep_best=1, best_metric="loss")
    with CheckpointManager(folder) as manager:
        manager.restore(8, rollback=True)
        manager.set_metrics(4, {"score": 1})


def listed(cli, folder, *flags):
    found = json.loads(cli("steps", folder, "--json", *flags).stdout)
    return {row["step"]: (row["kept"], row["metrics"]) for row in found["steps"]}


def disk_use(folder):
    return sum(
        {path.stat().st_ino: path.stat().st_size for path in Path(folder).glob("ckpt-*[x0-9]")}.values()
    )


def test_steps_says_why_each_is_kept_and_gives_the_total(here, cli):
    with_history("run")
    assert {step: kept for step, (kept, _) in listed(cli, "run").items()} == {
        3: ["best"],
        4: ["recent", "milestone"],
        7: ["recent"],
        8: ["newest", "milestone"],
        9: ["abandoned"],
    }
    assert json.loads(cli("steps", "run", "--json").stdout)["nbytes"] == disk_use("run")
    assert "infinities in mask" in cli("steps", "run", "--nan").stdout


def test_cp_keeps_history_and_shared_files(here, cli):
    with_history("run")
    Path("run/train.log").touch()
    result = cli("cp", "run", "copy")
    assert "copied 5 steps" in result.stdout and "train.log" in result.stderr
    assert listed(cli, "copy") == listed(cli, "run") and disk_use("copy") == disk_use("run")
    assert CheckpointManager("copy").restore().step == 8
    train("run", [10, 11], incremental=True)
    assert "copied 2 steps" in cli("cp", "run", "copy").stdout
    assert CheckpointManager("copy").steps() == [3, 4, 7, 8, 9, 10, 11] and bundle.ops.verify("copy").ok


def test_cp_to_and_from_a_store(here, cli, s3_server):
    with_history("run")
    flags = [f"--storage-option={key}={json.dumps(value)}" for key, value in s3_server.options.items()]
    cli("cp", "run", url := s3_server.folder(), *flags), cli("cp", url, "back", *flags)
    assert listed(cli, "back") == listed(cli, url, *flags) == listed(cli, "run")
    assert disk_use("back") == disk_use("run")
    cli("rm", url, 9, *flags), cli("prune", url, "--keep", 1, *flags)
    assert list(listed(cli, url, *flags)) == [3, 4, 8]
    cli("verify", url, "-r", "--finite", *flags)


@pytest.mark.parametrize("kind", ["links", "store"])
def test_cp_goes_on_after_a_kill_at_any_call(here, kind):
    train("run", [1, 2], value=int), CheckpointManager("run").set_metrics(1, {"score": 1})
    source, target, images = bundle._storage.resolve("run"), Simulated(kind=kind), {}
    target.on_call = lambda _: images.setdefault(tuple(image := target.image()), image)
    list(copy_run(source, target / "copy"))
    assert len(images) > 4
    for image in images.values():
        with listening(on_notice, lambda _: None):
            list(copy_run(source, copy := Simulated(image, kind) / "copy"))
        assert CheckpointManager(copy).metrics() == CheckpointManager("run").metrics()
        assert bundle.ops.verify(copy).ok and bundle.load(copy)["w"][0] == 2


def test_cp_never_costs_the_destination_a_step(here, cli):
    train("run", [1, 2]), train("other", [1, 5]), shutil.copytree("run", "old")
    before = files("other")
    assert "another run" in cli("cp", "run", "other", exits=1).stderr and files("other") == before
    with CheckpointManager("run") as manager:
        manager.restore(1), manager.save(2, {"w": np.zeros(4)})
    cli("cp", "old", "run")
    assert bundle.load("run")["w"][0] == 0
    assert "another place" in cli("cp", "run", "./run/", exits=2).stderr
    assert "no steps" in cli("cp", "absent", "copy", exits=1).stderr and not os.path.exists("copy")


def test_cp_copies_what_is_sound_and_fails_for_the_rest(here, cli):
    train("run", [1, 2, 3]), flip(f"run/ckpt-2{DATA}", 9)
    assert "step 2 is damaged" in cli("cp", "run", "copy", exits=1).stderr
    assert CheckpointManager("copy").steps() == [1, 3]


def test_cp_and_prune_of_tensorflows_run(here, cli, tf):
    weight = tf.Variable(0.0)
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(w=weight), "run", 2, checkpoint_name="model")
    for first in (1, 5):
        for step in range(first, first + 4):
            weight.assign(step), manager.save(step)
        cli("cp", "run", "copy")
    assert list(listed(cli, "copy")) == [3, 4, 7, 8]
    cli("prune", "copy", "--keep", 1, "--keep-every", 3)
    assert list(listed(cli, "copy")) == [3, 8] and tf.train.latest_checkpoint("copy").endswith("model-8")


def test_rm(here, cli):
    train("run", [1, 2, 3])
    before = files("run")
    assert "No step 7" in cli("rm", "run", 1, 7, exits=1).stderr and files("run") == before
    cli("rm", "run", 3, 1)
    assert sorted(os.listdir("run")) == ["checkpoint", f"ckpt-2{DATA}", "ckpt-2.index"]
    assert CheckpointManager("run").restore().step == 2 and bundle.ops.verify("run").ok


def test_prune_keeps_what_the_run_meant_to(here, cli):
    options = {"max_to_keep": None, "keep_every": 4, "keep_best": 1, "best_metric": "loss"}
    train("run", range(1, 14), lambda step: np.nan if step > 10 else 1.0, **options)
    before = files("run")
    assert "would delete 7 steps" in cli("prune", "run", "--keep", 2, "--dry-run").stdout
    assert files("run") == before
    cli("prune", "run", "--keep", 2)
    assert CheckpointManager("run").steps() == [3, 4, 8, 10, 12, 13]
    cli("prune", "run", "--keep", 1, "--keep-every", 8)
    assert CheckpointManager("run").steps() == [3, 8, 10, 13]
    cli("prune", "run", "--keep", 0, exits=2)


def test_prune_does_not_rely_on_a_damaged_step(here, cli):
    train("run", [1, 2, 3]), flip(f"run/ckpt-3{DATA}", 9)
    assert "step 3 is damaged" in cli("prune", "run", "--keep", 1).stderr
    assert CheckpointManager("run").steps() == [2, 3]


def test_a_nightly_check(here, cli):
    train("all/a/run", [1, 2]), train("all/b", [1, 2]), bundle.save("all/c/d/model.pt", {"w": np.ones(2)})
    os.makedirs("all/logs/empty"), Path("all/logs/train.log").touch(), os.symlink("..", "all/a/loop")
    assert "OK, 17 tensors" in cli("verify", "all", "--recursive", "--finite").stdout
    cli("verify", "all/logs", "--recursive", exits=1)
    train("all/b", [3], lambda _: np.inf)
    cli("verify", "all", "--recursive")
    assert "ckpt-3 holds an infinity" in cli("verify", "all", "--recursive", "--finite", exits=1).stdout
    CheckpointManager("all/b").restore(2, rollback=True)
    assert "abandoned" in cli("verify", "all", "--recursive", "--finite").stdout
    flip(f"all/a/run/ckpt-1{DATA}", 0)
    assert list(bundle.ops.verify("all", recursive=True).bad_tensors) == ["a: run: ckpt-1: w"]
    for path in Path("all/a/run").glob("ckpt-*"):
        path.unlink()
    assert "is gone" in cli("verify", "all", "--recursive", exits=1).stdout


def test_a_live_incremental_run_survives_a_prune(here, cli, monkeypatch):
    write = Share.write
    with CheckpointManager("run", incremental=True, blocking=True) as manager:
        for step in range(1, 7):
            if step == 6:
                monkeypatch.setattr(
                    Share, "write", lambda *given: cli("prune", "run", "--keep", 1) and write(*given)
                )
            manager.save(step, {"w": np.full(4, step), "frozen": FROZEN})
    assert CheckpointManager("run").steps() == [5, 6] and np.array_equal(bundle.load("run")["frozen"], FROZEN)


def trainers_run():
    for step in (2, 4, 6):
        for name in ("model.safetensors", "optimizer.pt", "training_args.bin"):
            bundle.save(f"run/checkpoint-{step}/{name}", {"w": np.ones(2)})
        for name in ("config.json", "trainer_state.json"):
            Path(f"run/checkpoint-{step}/{name}").write_text("{}")


@pytest.mark.parametrize("lost", ["model.safetensors", "optimizer.pt", "trainer_state.json"])
def test_prune_does_not_rely_on_a_trainers_step_that_lacks_a_file(here, cli, lost):
    trainers_run(), os.remove(f"run/checkpoint-6/{lost}")
    cli("verify", "run", exits=int(lost != "optimizer.pt"))
    assert "step 6 is damaged" in cli("prune", "run", "--keep", 1).stderr
    assert sorted(os.listdir("run")) == ["checkpoint-4", "checkpoint-6"]


def test_prune_keeps_low_numbers_that_were_written_last(here, cli):
    for time, step in enumerate((3, 4, 5, 1, 2)):
        bundle.save(name := f"run/step_{step}.pt", {"w": np.ones(2)}), os.utime(name, (time + 1, time + 1))
    cli("prune", "run", "--keep", 1)
    assert sorted(os.listdir("run")) == ["step_2.pt", "step_5.pt"]


def test_cp_refuses_another_trainers_folder_before_it_writes(here, cli):
    trainers_run(), bundle.save("other/step_9.pt", {"w": np.ones(2)})
    assert "another run" in cli("cp", "run", "other", exits=1).stderr and os.listdir("other") == ["step_9.pt"]
    assert "one checkpoint" in cli("steps", "run/checkpoint-2", exits=1).stderr


def test_prune_keeps_what_tensorflow_preserved(here, cli, tf, monkeypatch):
    now = [1e9]
    monkeypatch.setattr("time.time", lambda: now[0])
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(), "run", 2, keep_checkpoint_every_n_hours=3)
    for _ in range(8):
        now[0] += 3600
        manager.save()
    cli("prune", "run", "--keep", 1)
    assert list(listed(cli, "run")) == [3, 6, 8]
