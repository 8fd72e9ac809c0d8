"""Runs whose steps are compressed, and are deltas where that pays."""

import os
from pathlib import Path

import numpy as np
import pytest

import bundle
from bundle import CheckpointManager, ops
from bundle._core.reporting import listening, on_notice
from bundle._storage import Location, resolve
from tests.support.oracles import ROOT
from tests.support.samples import assert_same, files, flip
from tests.support.servers import Proxy

TABLE = np.random.default_rng(0).normal(size=(4000, 64)).astype(np.float32)
DELTAS = {"incremental": True, "compress": True}


def state(step, rows=5):
    """Each step changes a few rows of the table, and all of the noise."""
    table, rng = TABLE.copy(), np.random.default_rng(1)
    for _ in range(step):
        table[rng.integers(len(table), size=rows)] += 0.01
    noise = np.random.default_rng(step).random(500)
    return {"table": table, "tied": table, "frozen": TABLE[:99], "noise": noise, "step": step}


def disk(folder):
    return sum({entry.inode(): entry.stat().st_size for entry in os.scandir(folder)}.values())


@pytest.mark.parametrize("blocking", [False, True])
def test_steps_cost_what_changed_and_stand_alone(here, blocking):
    for steps in (range(12), range(12, 20)):
        with CheckpointManager("d", max_to_keep=None, blocking=blocking, **DELTAS) as manager:
            manager.restore()
            for step in steps:
                manager.save(step, state(step))
    assert disk("d") < 2.2 * TABLE.nbytes
    manager = CheckpointManager("d")
    for step in np.random.default_rng(0).permutation(20)[1:]:
        manager.delete(step)
        assert_same(bundle.load("d"), state(manager.steps()[-1]))
        assert_same(bundle.load(f"d/ckpt-{manager.steps()[0]}"), state(manager.steps()[0]))


@pytest.mark.parametrize("rows", [60, 4000])
def test_a_full_copy_is_written_again_when_that_pays(here, rows):
    with CheckpointManager("d", blocking=True, **DELTAS) as manager:
        for step in range(40):
            manager.save(step, state(step, rows))
            assert disk("d") < 3.5 * TABLE.nbytes
        assert_same(manager.restore().state, state(39, rows))


@pytest.mark.parametrize("keep", [2, 3])
def test_one_damaged_file_never_costs_every_step(here, keep):
    with CheckpointManager("d", max_to_keep=keep, **DELTAS) as manager:
        for step in range(7):
            manager.save(step, state(step))
    for path in Path("d").glob("ckpt-*"):
        flip(path, path.stat().st_size // 2)
        with listening(on_notice, lambda _: None):
            found = CheckpointManager("d").restore()
        assert found.step >= 5 and not ops.verify("d").ok
        assert_same(found.state, state(found.step))
        flip(path, path.stat().st_size // 2)


def test_a_new_step_does_not_inherit_damage(here):
    with CheckpointManager("d", blocking=True, **DELTAS) as manager, listening(on_notice, lambda _: None):
        for step in range(10):
            if step == 4:
                for path in {
                    p.stat().st_ino: p for p in Path("d").glob("*.data-*") if p.stat().st_size > 1e5
                }.values():
                    before = path.stat()
                    flip(path, 600_000), os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
            manager.save(step, state(step))
            assert_same(bundle.load(f"d/ckpt-{step}"), state(step))


def test_a_run_that_stops_compressing_is_tensorflows_again(tf, here):
    for compress, steps in ((False, (0, 1)), (True, (2, 3, 4, 5)), (False, (6, 7))):
        with CheckpointManager("d", incremental=True, compress=compress) as manager:
            manager.restore()
            for step in steps:
                manager.save(step, state(step))
    assert_same(tf.train.load_checkpoint("d").get_tensor("frozen"), TABLE[:99])
    assert ops.verify("d").ok


def test_a_store_a_mirror_and_a_follower_move_only_what_is_new(here, s3_server, monkeypatch):
    with Proxy(s3_server) as proxy:
        direct, far = (resolve(proxy.folder(), proxy.options) for _ in range(2))
        actor, fetched, copy = CheckpointManager("actor", mirror=far), [], Location.copy_to
        monkeypatch.setattr(
            Location, "copy_to", lambda self, to: fetched.append(self.version()[0]) or copy(self, to)
        )
        managers = [
            CheckpointManager(direct, blocking=True, **DELTAS),
            CheckpointManager("d", mirror=far, **DELTAS),
        ]
        following = actor.follow(timeout=20)
        for step in range(7):
            proxy.uploaded, fetched[:] = 0, []
            for manager in managers:
                manager.save(step, state(step))
            assert next(following) == step
            assert_same(actor.restore(step).state, state(step))
            assert step < 2 or max(proxy.uploaded, sum(fetched)) < 0.2 * TABLE.nbytes
        following.close(), managers[1].close()
        assert_same(managers[0].restore().state, state(6))


def test_a_run_is_archived(here, cli):
    with CheckpointManager("run", max_to_keep=None) as manager:
        for step in range(12):
            manager.save(step, state(step), {"loss": 1 / (step + 1)})
            if step == 7:
                manager.wait(), cli("cp", "run", "archive", "--compress")
        manager.set_metrics(3, {"score": 0.5})
    assert "copied 4 steps, and found 8" in cli("cp", "run", "archive", "--compress").output
    assert disk("archive") < 2.2 * TABLE.nbytes and ops.verify("archive").ok
    cli("cp", "archive", "copy")
    assert disk("copy") < 2.2 * TABLE.nbytes
    with CheckpointManager("copy") as copied:
        assert copied.metrics() == manager.metrics()
        for step in range(12):
            assert_same(copied.restore(step).state, state(step))
    newest = [{path.stat().st_ino for path in Path("archive").glob(f"ckpt-{step}.*")} for step in (10, 11)]
    assert not set.intersection(*newest)
    flip(next(Path("run").glob("ckpt-4.data*")), 9)
    assert "step 4 is damaged" in cli("cp", "run", "other", "--compress", exits=1).output
    assert 4 not in CheckpointManager("other").steps() and ops.verify("other").ok


def test_tensorflows_run_is_archived_with_its_slices(tf, here, cli):
    for step in range(4):
        table = state(step)["table"].astype(np.float16)
        spans = [f"4000 64 {start},2000:0,64" for start in (0, 2000)]
        tf.raw_ops.SaveV2(
            prefix=f"run/model.ckpt-{step}",
            tensor_names=["w", "w"],
            shape_and_slices=spans,
            tensors=np.split(table, 2),
        )
    cli("cp", "run", "archive", "--compress")
    assert "found 4 there already" in cli("cp", "run", "archive", "--compress").output
    cli("convert", "archive/model.ckpt-0", "-o", "back/model.ckpt-0")
    assert files("back") == {name: data for name, data in files("run").items() if "ckpt-0" in name}
    assert disk("archive") < disk("run") * 0.55


@pytest.mark.parametrize("run", ["v1/steps", "0.2.0/steps", "0.3.0/rolled-back", "0.3.0/scored"])
def test_a_stored_run_is_archived(here, cli, run):
    cli("cp", folder := ROOT / "tests/fixtures" / run, "archive", "--compress")
    assert "copied 0 steps" in cli("cp", folder, "archive", "--compress").output
    ours, theirs = CheckpointManager("archive"), CheckpointManager(folder)
    assert_same((ours.metrics(), ours.restore().state), (theirs.metrics(), theirs.restore().state))


@pytest.mark.parametrize(
    ("options", "is_refused"),
    [({}, True), ({"keep_every": 4}, True), ({"keep_every": 5}, False), ({"max_to_keep": None}, False)],
)
def test_a_step_that_may_be_pruned_is_refused_as_a_base(here, options, is_refused):
    old = {"w": np.arange(100_000, dtype=np.float32)}
    new = {"w": old["w"] + 1}
    with bundle.CheckpointManager("run", **options) as manager:
        manager.save(5, old)
        manager.wait()
        if is_refused:
            with pytest.raises(bundle.BundleError, match="may delete that step"):
                bundle.save("delta", new, against="run")
            assert not Path("delta.index").exists()
            bundle.save("copy", bundle.open("run"))
            bundle.save("delta", new, against="copy")
        else:
            with pytest.warns(UserWarning, match="keep that step"):
                bundle.save("delta", new, against="run")
        for step in range(6, 12):
            manager.save(step, new)
    assert np.array_equal(bundle.load("delta")["w"], new["w"])


def test_a_step_of_tensorflows_manager_is_refused_as_a_base_and_a_lone_checkpoint_is_not(here, tf):
    checkpoint = tf.train.Checkpoint(w=tf.Variable(np.ones((300, 64), "f4")))
    step = tf.train.CheckpointManager(checkpoint, "run", max_to_keep=2).save()
    with pytest.raises(bundle.BundleError, match="may delete that step"):
        bundle.save("delta", bundle.open(step), against=step)
    lone = checkpoint.save("released/model")
    bundle.save("delta", bundle.open(step), against=lone)
    assert bundle.ops.diff("delta", step).equal


def test_diff_and_show_take_a_base_that_has_moved(here, cli):
    old = {"w": np.arange(100_000, dtype=np.float32)}
    bundle.save("old/m", old)
    bundle.save("new", {"w": old["w"] + 1})
    bundle.save("delta", bundle.open("new"), against="old/m")
    Path("old").rename("moved")
    assert "--base" in cli("diff", "new", "delta", exits=2).output
    cli("diff", "new", "delta", "--base", "moved/m")
    assert "max 100000" in cli("show", "delta", "w", "--base", "moved/m").output


def test_a_step_of_tensorflows_saver_is_refused_as_a_base(here, tf):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        session.run(tf.Variable(np.ones((300, 64), "f4")).initializer)
        saver = tf.compat.v1.train.Saver()
        steps = [saver.save(session, "run/m", global_step=number) for number in range(2)]
    for step in steps:
        with pytest.raises(bundle.BundleError, match="may delete that step"):
            bundle.save("delta", bundle.open(step), against=step)
