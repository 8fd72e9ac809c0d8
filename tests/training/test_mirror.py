"""A manager's mirror, its evaluators and its hooks."""

import json
import logging
import os
import shutil
import signal
import threading
from pathlib import Path

import numpy as np
import pytest

import bundle
from bundle import CheckpointManager, ops
from bundle._checkpoint.run import plan
from bundle._training import mirror
from bundle._training.transfer import Transfer
from tests.support.samples import flip, python


def state(step):
    return {"w": np.full(4, step), "frozen": np.arange(100_000)}


def restored(*arguments, **options):
    with CheckpointManager("local", mirror="far", **options) as manager:
        found = manager.restore(*arguments)
        assert found.state["w"][0] == found.step
        return found.step


@pytest.fixture
def gate(monkeypatch):
    """Holds up every copy until it is set."""
    opened, copy = threading.Event(), Transfer.copy
    monkeypatch.setattr(Transfer, "copy", lambda *given: opened.wait(30) and copy(*given))
    return opened


def test_a_lagging_mirror_skips_only_ordinary_steps(here, gate):
    options = {"max_to_keep": 1, "keep_every": 4, "keep_best": 1, "best_metric": "loss"}
    with CheckpointManager("local", mirror="far", **options) as manager:
        for step in range(1, 10):
            manager.save(step, state(step), {"loss": abs(step - 3)})
        manager.wait()
        assert not os.path.exists("far")
        gate.set()
    assert CheckpointManager("far").steps() == CheckpointManager("local").steps() == [3, 4, 8, 9]
    assert ops.verify("far").ok and not os.path.samefile(
        *(f"{p}/ckpt-9.data-00000-of-00001" for p in ("far", "local"))
    )

    shutil.rmtree("local")
    with CheckpointManager("local", mirror="far", max_to_keep=3) as manager:
        assert manager.restore().step == 9
        for step in range(10, 14):
            manager.save(step, state(step), {"loss": 5})
    assert CheckpointManager("far").steps() == [3, 4, 8, 11, 12, 13] and restored("best", **options) == 3


def test_the_newest_intact_step_of_either_place(here):
    with CheckpointManager("local", mirror="far") as manager:
        for step in (1, 2, 3):
            manager.save(step, state(step))
    shutil.copytree("local", "stale")
    flip("local/ckpt-3.data-00000-of-00001", 0)
    with pytest.warns(bundle.Notice, match="damaged step 3"):
        assert restored() == 3
    assert ops.verify("local").ok

    with CheckpointManager("local", mirror="far") as manager:
        manager.save(2, manager.restore(1).state | state(2))
    shutil.rmtree("local"), os.rename("stale", "local")
    assert restored() == 2 and CheckpointManager("far").restore().step == 2

    shutil.rmtree("local"), flip("far/ckpt-2.data-00000-of-00001", 0)
    with pytest.warns(bundle.Notice, match="damaged"), CheckpointManager("local", mirror="far") as manager:
        assert manager.restore().step == 1
        manager.save(2, state(2))
    assert ops.verify("far").ok


def test_a_new_run_cannot_spoil_a_mirror(here):
    with CheckpointManager("old", mirror="far") as manager:
        manager.save(5, state(5))
    with (
        pytest.raises(bundle.BundleError, match="has not restored"),
        CheckpointManager("new", mirror="far") as manager,
    ):
        for step in (1, 2):
            manager.save(step, state(step))
    assert CheckpointManager("far").steps() == [5]


def test_a_failing_mirror_is_raised_and_costs_no_step(here, monkeypatch):
    monkeypatch.setattr(mirror, "_PAUSES", ())
    Path("far").write_text("In the way.")
    manager, failures = CheckpointManager("local", mirror="far", max_to_keep=None), 0
    for step in range(1, 9):
        try:
            manager.save(step, state(step))
        except OSError as error:
            failures += "keeps failing" in str(error)
        manager.wait(), manager._mirror.join()
    assert failures and manager.steps() == [*range(1, 9)]
    with pytest.raises(OSError):
        manager.close()


def test_a_copy_that_arrives_damaged_is_not_kept(here, monkeypatch):
    monkeypatch.setattr(mirror, "_PAUSES", ())
    monkeypatch.setattr(
        "bundle._storage.backends.local.LocalStorage.evict", lambda _, path: Path(path).write_bytes(b"?")
    )
    with pytest.raises(bundle.CorruptError), CheckpointManager("local", mirror="far") as manager:
        manager.save(1, state(1))
    assert CheckpointManager("far").steps() == [] and CheckpointManager("local").restore().step == 1


RUN = """
import json, os, signal, sys, numpy as np, bundle
from bundle._storage.base import Location
url, options, fatal = sys.argv[1], json.loads(sys.argv[2]), int(sys.argv[3])
copy, copies = Location.copy_to, []
def dying(self, file):
    copies.append(copy(self, file))
    if len(copies) == fatal:
        os.kill(os.getpid(), signal.SIGKILL)
with bundle.CheckpointManager("local", mirror=url, storage_options=options, save_on=[15]) as manager:
    found = manager.restore()
    Location.copy_to, step = dying, found.step if found else 0
    assert not found or found.state["w"][0] == step
    while True:
        if not fatal:
            os.kill(os.getpid(), signal.SIGTERM)
        manager.save(step := step + 1, {"w": np.full(4, step)})
"""


@pytest.mark.parametrize("place", ["disk", "S3"])
def test_jobs_that_are_killed_and_land_on_empty_disks(here, request, place):
    server = request.getfixturevalue("s3_server") if place == "S3" else None
    url, options, last = server.folder() if server else "far", server.options if server else {}, 0
    for fatal in (2, 1, 3, 0):
        python(
            "-c", RUN, url, json.dumps(options), fatal, exits=-(signal.SIGKILL if fatal else signal.SIGTERM)
        )
        local = CheckpointManager("local").restore().step
        shutil.rmtree("local")
        step = CheckpointManager(url, storage_options=options).restore().step
        assert (step == last if fatal == 1 else step > last) and (fatal or step == local)
        last = step


def test_an_incremental_step_copies_only_what_changed(here):
    with CheckpointManager("local", mirror="far", incremental=True, max_to_keep=4) as manager:
        for step in range(1, 9):
            manager.save(step, state(step))
            manager.wait(), manager._mirror.join()
    large = {path.stat().st_ino for path in Path("far").iterdir() if path.stat().st_size > 100_000}
    assert len(large) == 2 and CheckpointManager("far").steps() == [5, 6, 7, 8] and ops.verify("far").ok


def test_an_evaluator_sees_every_step_and_its_scores_count(here, cli):
    trainer = CheckpointManager(
        "run", max_to_keep=1, keep_best=1, best_metric="score", best_mode="max", mirror="far"
    )
    evaluator, seen = CheckpointManager("run"), []
    trainer.save(1, state(1), {"loss": 1}), trainer.wait()
    for step in evaluator.follow(timeout=0):
        for later in range(2, 6) if step == 1 else ():
            trainer.save(later, state(later)), trainer.wait()
        before = Path(f"run/ckpt-{step}.index").stat().st_mtime_ns
        seen.append(int(evaluator.restore(step).state["w"][0]))
        evaluator.set_metrics(step, {"score": -abs(step - 2)})
        assert Path(f"run/ckpt-{step}.index").stat().st_mtime_ns == before
    trainer.save(6, state(6)), trainer.close()
    assert seen == [1, 2, 3, 4, 5] and list(evaluator.follow(timeout=0)) == [6]
    assert evaluator.metrics() == CheckpointManager("far").metrics() == {2: {"score": 0}, 6: {}}
    assert evaluator.restore("best").metrics == {"score": 0} and "score" in cli("steps", "run").output
    assert len(os.listdir("run")) == 6 and not any("not checked" in note for note in ops.verify("run").notes)


def test_a_dead_follower_holds_nothing_and_old_scores_do_not_pass_to_a_new_step(here, monkeypatch):
    monkeypatch.setattr("bundle._checkpoint.run.side_files.EXPIRY", -1)
    with CheckpointManager("run", max_to_keep=2) as manager:
        manager.save(1, state(1)), manager.wait()
        next(following := CheckpointManager("run").follow())
        manager.save(2, state(2)), manager.save(3, state(3)), manager.set_metrics(3, {"score": 1})
        manager.save(3, manager.restore(2).state)
        assert manager.metrics() == {2: {}, 3: {}}
        following.close()


def test_should_save_on_commit_and_the_log(here, caplog):
    commits = []
    with (
        caplog.at_level(logging.INFO, "bundle"),
        CheckpointManager("run", save_interval=2, on_commit=commits.append) as manager,
    ):
        assert [manager.should_save(n) for n in range(1, 5)] == [
            manager.save(n, state(n)) for n in range(1, 5)
        ]
    assert [(own.step, own.path) for own in commits] == [(n, str(here / "run" / f"ckpt-{n}")) for n in (2, 4)]
    assert commits[0].nbytes == sum(path.stat().st_size for path in Path("run").glob("ckpt-2.*"))
    assert (
        commits[0].blocked_seconds > 0 < commits[0].write_seconds
        and f"{commits[0].nbytes} bytes" in caplog.text
    )


def test_a_run_that_began_without_its_mirror_does_not_displace_it(here):
    with CheckpointManager("old", mirror="shared/far") as manager:
        manager.save(500, state(500))
    assert CheckpointManager("new", mirror="shared/far").steps() == [500]
    os.rename("shared", "away"), Path("shared").touch()
    with pytest.raises(OSError):
        CheckpointManager("new", mirror="shared/far").restore()
    os.remove("shared"), os.rename("away", "shared")
    with CheckpointManager("new") as manager:
        for step in range(3):
            manager.save(step, state(step))
    with pytest.raises(bundle.BundleError, match="another run, at step 500"):
        CheckpointManager("new", mirror="shared/far").restore()
    with pytest.raises(ValueError, match="another place"):
        CheckpointManager("new", mirror="./new/")


def test_late_scores_reach_the_mirror_and_rank_as_the_run_did(here):
    with CheckpointManager("run", mirror="far", keep_best=2, best_metric="score", best_mode="max") as manager:
        for step in (1, 2):
            manager.save(step, state(step), {"score": 0})
    for step in (1, 2):
        CheckpointManager("run", mirror="far").set_metrics(step, {"score": -step})
    assert CheckpointManager("far", best_metric="score").restore("best").step == 1
    assert CheckpointManager("far", best_metric="score", best_mode="min").restore("best").step == 2


def large_files(step):
    return {
        path.stat().st_ino for path in Path("far").glob(f"ckpt-{step}.*") if path.stat().st_size > 100_000
    }


def test_a_mirror_that_gets_every_other_step_still_has_two_copies(here, monkeypatch):
    def only_odd(ledger, _, far):
        return plan.Wanted([s for s in ledger.alive[:1] if s.number % 2 and not far.has(s)], [])

    monkeypatch.setattr(plan, "wanted", only_odd)
    with CheckpointManager("local", mirror="far", incremental=True) as manager:
        for step in range(1, 12):
            manager.save(step, state(step))
            manager.wait(), manager._mirror.join()
    assert CheckpointManager("far").steps() == [7, 9, 11]
    assert large_files(7) == large_files(11) and large_files(9).isdisjoint(large_files(11))


def test_a_restarted_run_copies_only_what_changed(here):
    found = []
    for first in (1, 5):
        with CheckpointManager("local", mirror="far", incremental=True, max_to_keep=4) as manager:
            manager.restore()
            for step in range(first, first + 4):
                manager.save(step, state(step))
                manager.wait(), manager._mirror.join()
                found.append(large_files(step))
    assert found[2:] == 3 * found[2:4] and ops.verify("far").ok


def test_a_damaged_local_step_does_not_hold_up_the_mirror(here, monkeypatch):
    heard = []
    monkeypatch.setattr(mirror, "notify", heard.append)

    def damage(commit):
        if commit.step == 2:
            flip("local/ckpt-2.data-00000-of-00001", 9)

    with CheckpointManager("local", mirror="far", on_commit=damage) as manager:
        for step in range(1, 5):
            manager.save(step, state(step))
            manager.wait(), manager._mirror.join()
    assert CheckpointManager("far").steps() == [1, 3, 4]
    assert len(heard) == 1 and "local" in heard[0] and f"far{os.sep}" not in heard[0]


@pytest.mark.parametrize("lost", [2, 3], ids=["a milestone", "the newest"])
def test_close_raises_for_a_damaged_step_that_nothing_replaces(here, monkeypatch, lost):
    monkeypatch.setattr(mirror, "notify", lambda _: None)

    def damage(commit):
        if commit.step == lost:
            flip(f"local/ckpt-{lost}.data-00000-of-00001", 9)

    with (
        pytest.raises(bundle.CorruptError, match=f"step {lost} is damaged"),
        CheckpointManager("local", mirror="far", keep_every=2, on_commit=damage) as manager,
    ):
        for step in range(1, 4):
            manager.save(step, state(step))
            manager.wait(), manager._mirror.join()
    assert CheckpointManager("far").steps() == [step for step in (1, 2, 3) if step != lost]


def test_the_latest_step_never_goes_back_when_an_older_one_arrives(here):
    with CheckpointManager("local") as manager:
        manager.save(1, {"n": 1}), manager.save(2, {"n": 2})
    shutil.copytree("local", "far", ignore=shutil.ignore_patterns("ckpt-1*", "checkpoint"))
    following = CheckpointManager("actor", mirror="far").follow(timeout=0, latest=True)
    assert next(following) == 2
    shutil.copytree("local", "far", ignore=shutil.ignore_patterns("ckpt-2*"), dirs_exist_ok=True)
    assert list(following) == []
