"""What a run records, and what follows from it for rollbacks, retention, scores and mirrors."""

import gc
import os
import shutil
import stat
import weakref
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import bundle
from bundle import CheckpointManager
from bundle._checkpoint.run.note import note_of
from bundle._formats.bundle.index import Index
from bundle._storage import resolve
from tests.support.samples import DATA, files, flip, posix_only, python

BEST = {"keep_best": 1, "best_metric": "loss"}


def state(value):
    return {"w": np.full(4, float(value))}


def train(folder, steps, losses=None, offset=0, **options):
    with CheckpointManager(folder, **options) as manager:
        manager.restore()
        for step in steps:
            manager.save(step, state(step + offset), {"loss": losses[step]} if step in (losses or ()) else {})
        return manager.steps()


def newest(folder, **options):
    found = CheckpointManager(folder, **options).restore()
    return found.step, found.state["w"][0]


def note(prefix):
    return note_of(Index(resolve(prefix)))


def test_a_step_records_its_run_and_its_ancestry(here):
    train("a", [1, 2]), train("a", [3]), train("b", [1])
    one, two, three = (note(f"a/ckpt-{step}") for step in (1, 2, 3))
    assert one.run == two.run == three.run != note("b/ckpt-1").run
    assert (one.parent, two.parent, three.parent) == ("", one.id, two.id)
    assert all(three.covers(own.branch, own.serial) for own in (one, two, three))


def test_restarts_do_not_make_the_note_grow(here, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    for step in range(1, 81):
        train("run", [step], keep_every=10)
    assert len(note("run/ckpt-80").line) == len(note("run/ckpt-50").line)
    assert train("run", [81]) == [10, 20, 30, 40, 50, 60, 70, 79, 80, 81]
    assert CheckpointManager("run").restore(10, rollback=True).step == newest("run")[0] == 10


def test_a_look_into_the_live_state_abandons_nothing(here):
    live = state(0)
    with CheckpointManager("run", max_to_keep=None) as manager:
        manager.save(1, live), manager.save(2, live)
        manager.restore(1, into=live)
        manager.save(3, live)
    train("run", [4]), CheckpointManager("run").delete(4), CheckpointManager("run").delete(3)
    assert newest("run")[0] == 2


@pytest.mark.parametrize("how", ["a lower save", "a first save", "rollback=True"])
def test_each_way_to_abandon_steps(here, how):
    train("run", [1, 5, 6], max_to_keep=None)
    with CheckpointManager("run") as manager:
        if how != "a first save":
            manager.restore()
        manager.restore(1, rollback=how == "rollback=True")
        if how == "rollback=True":
            assert newest("run") == (1, 1) and bundle.load("run")["w"][0] == 1
        manager.save(later := 2 if how == "a lower save" else 7, state(-1))
        manager.delete(later)
    assert newest("run") == (1, 1) and CheckpointManager("run").restore(6).state["w"][0] == 6


def test_restoring_two_steps_to_average_them_abandons_neither(here):
    train("run", [1, 2, 3])
    with CheckpointManager("run") as manager:
        mean = {"w": sum(manager.restore(step).state["w"] for step in (3, 2, 1)) / 3}
        manager.save(4, mean)
        manager.delete(4)
    assert newest("run") == (3, 3)


def test_saving_a_restored_step_again_only_adds_its_metrics(here):
    train("run", [1, 2, 3], {1: 0.5})
    before = files("run")
    with CheckpointManager("run") as manager:
        manager.save(1, manager.restore(1).state, {"top": 2})
        assert manager.metrics()[1] == {"loss": 0.5, "top": 2}
    assert before.items() <= files("run").items() and newest("run") == (3, 3)


def test_other_weights_under_a_number_do_not_get_its_scores(here):
    train("run", [1, 2], {2: 0.5})
    evaluator = CheckpointManager("run")
    evaluator.restore(2), evaluator.set_metrics(2, {"early": 1})
    (file,) = Path("run").glob("*.scores-*")
    scores = file.read_bytes()
    with CheckpointManager("run") as manager:
        manager.restore(1), manager.save(2, state(-1))
    file.write_bytes(scores)  # As if a kill had come before it was removed.
    with pytest.warns(bundle.Notice, match="replaced"):
        evaluator.set_metrics(2, {"score": 1})
    assert evaluator.metrics() == {1: {}, 2: {}}


def test_options_that_are_left_out_are_as_recorded(here):
    train("all", range(5), max_to_keep=None)
    assert train("all", [5]) == [*range(6)] and train("all", [6], max_to_keep=1) == [6]
    train("best", [1, 2], {1: 9, 2: 1}, max_to_keep=1, keep_every=4, best_mode="max", **BEST)
    assert train("best", range(3, 10), {5: 3}) == [1, 4, 8, 9]
    assert train("best", range(10, 14), keep_every=None, keep_best=0) == [1, 4, 8, 13]


def test_a_rare_best_score_is_due_and_a_constant_one_is_not(here):
    rare = train("rare", range(1, 21), {3: 0.5, 7: 0.2, 13: 0.4}, save_interval=10, **BEST)
    steady = train("steady", range(1, 21), {n: -n for n in range(1, 21)}, save_interval=10, **BEST)
    assert rare == [7, 10, 20] and steady == [10, 20]


@pytest.mark.parametrize("harm", [lambda name: flip(name + DATA, 0), lambda name: flip(name + ".index", 5)])
def test_damage_never_makes_another_step_the_best(here, harm):
    train("run", [1, 2, 3], {1: 2, 2: 1, 3: 3}, **BEST)
    harm("run/ckpt-2")
    with pytest.raises(bundle.CorruptError):
        CheckpointManager("run").restore("best")


def test_a_run_whose_steps_are_all_lost_does_not_start_afresh(here):
    train("disk", [1, 2], mirror="far")
    shutil.rmtree("disk")
    for path in Path("far").glob("ckpt-*.index"):
        path.unlink()
    with pytest.warns(bundle.Notice), pytest.raises(bundle.CorruptError, match="no checkpoint"):
        CheckpointManager("disk", mirror="far").restore()


def test_the_callers_own_error_is_not_damage(here):
    class Loader:
        def state_dict(self):
            return {"at": 1}

        def load_state_dict(self, _):
            raise FileNotFoundError("the dataset has moved")

    with CheckpointManager("run") as manager:
        manager.save(1, {"data": Loader()}), manager.save(2, {"data": Loader()})
        with pytest.raises(FileNotFoundError, match="dataset"):
            manager.restore(into={"data": Loader()})


def test_a_restore_does_not_keep_its_template_alive(here):
    train("run", [1])
    manager, template = CheckpointManager("run"), state(0)
    alive = weakref.ref(template["w"])
    gc.disable()
    try:
        manager.restore(into=template)
        del template
        assert alive() is None
    finally:
        gc.enable()


def test_another_runs_mirror_is_refused_whenever_it_appears(here):
    train("theirs", [1, 2, 3], offset=100)
    before = files("theirs")
    manager = CheckpointManager("ours", mirror="far", max_to_keep=1)
    manager.save(2, state(2)), manager.wait(), manager._mirror.join()
    shutil.rmtree("far"), shutil.copytree("theirs", "far")
    manager.save(4, state(4))
    with pytest.raises(bundle.BundleError, match="another run"):
        manager.close()
    assert files("far") == before and newest("ours") == (4, 4)


def test_an_old_disk_that_went_on_alone_cannot_replace_the_mirrors_steps(here):
    train("disk", [1, 2], mirror="far", keep_every=4)
    shutil.copytree("disk", "old")
    train("disk", [3, 4, 5], mirror="far")
    train("old", [3, 4], offset=100)
    before = files("far")
    with pytest.raises(bundle.BundleError, match=r"two branches.*rollback=True"):
        train("old", [], mirror="far")
    assert files("far") == before
    with CheckpointManager("old", mirror="far") as manager:
        manager.restore(4, rollback=True)
    assert newest("far") == (4, 104)


def test_close_catches_up_though_nothing_was_saved_and_a_score_came_late(here):
    train("disk", range(1, 8), max_to_keep=None, keep_every=3, **BEST)
    CheckpointManager("disk").set_metrics(2, {"loss": 0})
    CheckpointManager("disk", mirror="far").close()
    far = CheckpointManager("far")
    assert {2, 3, 6, 7} <= set(far.steps()) and far.restore("best").step == 2


@posix_only
def test_a_copy_is_no_more_readable_than_its_source(here):
    os.mkdir("disk", 0o700)
    old = os.umask(0o077)
    try:
        train("disk", [1]), CheckpointManager("disk").set_metrics(1, {"loss": 1})
        os.umask(0o022)
        CheckpointManager("disk", mirror="far").close()
    finally:
        os.umask(old)
    assert {stat.S_IMODE(path.stat().st_mode) for path in Path("far").iterdir()} == {0o600}


def test_an_actor_follows_only_the_newest_and_holds_only_that(here):
    with CheckpointManager("run", max_to_keep=1, blocking=True) as trainer:
        trainer.save(1, state(1))
        seen = []
        for step in CheckpointManager("run").follow(timeout=0, latest=True):
            seen.append(step)
            for later in range(step + 1, min(step + 4, 8)):
                trainer.save(later, state(later))
            assert len(trainer.steps()) <= 2 and step in trainer.steps()
    assert seen == [1, 4, 7]


def test_an_evaluators_work_for_a_step_does_not_grow_with_the_run(here, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)

    def stats(count):
        train(f"disk{count}", range(count), max_to_keep=None, mirror=f"far{count}")
        evaluator = CheckpointManager(f"disk{count}", mirror=f"far{count}")
        with mock.patch("os.stat", wraps=os.stat) as counted:
            for step in evaluator.follow(timeout=0):
                evaluator.set_metrics(step, {"error": evaluator.restore(step).state["w"][0]})
        return counted.call_count

    assert stats(50) < 11 * stats(5)


def test_ranks_that_do_not_share_the_folder_are_refused(here, torch):
    Path("job.py").write_text("""
import numpy as np, torch, bundle
from bundle._training import ranks

def run(rank, meeting):
    ranks._SHARING_SECONDS = 0
    torch.distributed.init_process_group("gloo", f"file://{meeting}", world_size=2, rank=rank)
    try:
        with bundle.CheckpointManager(f"node{rank}") as manager:
            manager.save(1, {"w": np.ones(2)})
    except bundle.BundleError as error:
        print(error, flush=True)
    torch.distributed.destroy_process_group()

if __name__ == "__main__":
    import os
    torch.multiprocessing.start_processes(run, (os.path.abspath("meeting"),), 2, start_method="fork")
""")
    assert python("job.py").stdout.count("do not share one folder") == 2
    assert not list(here.glob("node*/*"))


def test_a_damaged_score_neither_loses_the_best_step_nor_names_another(here):
    with bundle.CheckpointManager("run", keep_best=1, best_metric="loss", max_to_keep=3) as manager:
        for step in (1, 2, 3):
            manager.save(step, {"w": np.full(2, step)})
        for step in (1, 2, 3):
            manager.set_metrics(step, {"loss": step / 10})
    (file,) = (here / "run").glob("ckpt-1.scores-*")
    file.write_text("{")
    for step in (4, 5):  # The second manager reads what the first one recorded.
        with pytest.warns(bundle.Notice, match="damaged"), bundle.CheckpointManager("run") as manager:
            with pytest.raises(bundle.CorruptError, match="step 1 may be the best"):
                manager.restore("best")
            manager.restore()
            manager.save(step, {"w": np.full(2, step)})
    file.unlink()
    with bundle.CheckpointManager("run") as manager:
        manager.set_metrics(1, {"loss": 0.1})
        assert manager.restore("best").step == 1
