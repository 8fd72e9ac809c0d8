import errno
import itertools
import os
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import bundle
from bundle import CheckpointManager
from tests.support.samples import DATA, assert_same, flip, posix_only, python
from tests.support.simulated import Simulated


def state(step):
    return {"w": np.full(100, float(step)), "step": step}


def save(directory, steps, **options):
    with CheckpointManager(directory, **options) as manager:
        for step in steps:
            manager.save(step, state(step))
        return manager.steps()


@pytest.mark.parametrize("blocking", [False, True])
@pytest.mark.parametrize("directory", ["x=[1,2]", "模型 é"])
def test_save_and_resume(here, directory, blocking):
    with CheckpointManager(directory, blocking=blocking, save_interval=2) as manager:
        assert manager.restore() is None
        assert [manager.save(n, state(n), {"loss": np.float32(n)}) for n in range(7, 13)] == [False, True] * 3
        assert manager.save(13, state(13), force=True)
        found = manager.restore(12)
        assert (found.step, found.metrics, manager.restore().step) == (12, {"loss": 12.0}, 13)
        assert_same(found.state, state(12))
    assert len(os.listdir(directory)) == 7 and bundle.load(directory)["step"] == 13
    with pytest.raises(ValueError, match="closed"):
        manager.save(14, state(14))


def test_save_returns_before_writing_and_later_changes_do_not_reach_the_file():
    storage, proceed = Simulated(), threading.Event()
    storage.on_call = lambda name: name in ("create", "write") and proceed.wait()
    live = {
        "small": np.ones(3),
        "large": np.ones((700, 3000)).T,
        "list": [1],
        "text": np.array([b"a"], object),
    }
    with CheckpointManager(storage / "d") as manager:
        manager.save(1, live)
        live["small"][:] = live["large"][:] = live["list"][0] = 0
        live["text"][0] = b"b"
        proceed.set()
        saved = manager.restore().state
    assert saved["small"].all() and saved["large"].all() and saved["list"] == [1] and saved["text"][0] == b"a"


@pytest.mark.parametrize(("blocking", "copies"), [(False, 1), (True, 0)])
def test_extra_memory(here, blocking, copies):
    live = {"w": np.ones(4 << 20)}
    tracemalloc.start()
    with CheckpointManager("d", blocking=blocking, max_to_keep=1) as manager:
        for step in range(3):
            manager.save(step, live)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert copies <= peak / live["w"].nbytes < copies + 0.2


@pytest.mark.parametrize(
    "call", [lambda m: m.save(3, state(3)), lambda m: m.wait(), lambda m: m.restore(), lambda m: m.close()]
)
def test_a_failure_surfaces_once_at_the_next_call(call):
    def full(name):
        if name == "write":
            raise OSError(errno.ENOSPC, "No space left on device")

    storage = Simulated()
    save(storage / "d", [1])
    manager, storage.on_call = CheckpointManager(storage / "d", max_to_keep=1), full
    manager.save(2, state(2))
    with pytest.raises(OSError, match="No space"):
        call(manager)
    assert manager.steps() == [1]


def test_a_normal_exit_finishes_the_save_or_says_why_not(here):
    script = (
        "import bundle, numpy, sys; bundle.CheckpointManager(sys.argv[1]).save(5, {'w': numpy.ones(1 << 23)})"
    )
    python("-c", script, "d")
    assert CheckpointManager("d").restore().state["w"].all()
    Path("file").touch()
    assert "was not saved" in python("-c", script, "file/d", exits=120).stderr


def test_retention_across_restarts(here):
    losses = {1: 0.5, 2: 0.1, 3: float("nan"), 4: 0.2, 5: 0.9, 6: 0.8, 7: 0.7, 8: 0.6, 9: 0.6, 10: 0.7}
    for step, loss in losses.items():
        with CheckpointManager("d", max_to_keep=3, keep_best=2, best_metric="loss", keep_every=5) as manager:
            manager.save(step, state(step), {"loss": loss})
    assert manager.steps() == [2, 4, 5, 8, 9, 10]
    kept = [2, 4, 5, 10]  # On purpose, by the earlier options.
    assert save("d", [11], max_to_keep=1, keep_best=1, best_metric="loss", best_mode="max") == [*kept, 11]
    assert save("d", [12, 13], max_to_keep=None) == [*kept, 11, 12, 13]
    assert save("d", [14], max_to_keep=1) == [*kept, 14]


def test_only_our_own_steps_are_deleted(here):
    for name in ("d/ckpt-1", "d/other-2", "outside/ckpt-0"):
        bundle.save(name, state(0))
    Path("d/ckpt-3.notes").touch()
    Path("d/checkpoint").write_text(f'model_checkpoint_path: "{here}/outside/ckpt-0"')
    with pytest.warns(bundle.Notice, match="ckpt-0 is listed .* but is gone"):
        assert save("d", [3, 4], max_to_keep=1) == [1, 4]
    assert bundle.load("d/other-2") and bundle.load("outside") and Path("d/ckpt-3.notes").exists()


DAMAGE = {
    "flipped data": lambda prefix: flip(prefix + DATA, 7),
    "flipped record": lambda prefix: flip(prefix + DATA, -7),
    "flipped index": lambda prefix: flip(prefix + ".index", 7),
    "short data": lambda prefix: os.truncate(prefix + DATA, 7),
    "empty index": lambda prefix: os.truncate(prefix + ".index", 0),
    "no data": lambda prefix: os.remove(prefix + DATA),
    "no index": lambda prefix: os.remove(prefix + ".index"),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_restore_falls_back_to_the_newest_intact_step(here, damage):
    save("d", [10, 20])
    damage("d/ckpt-20")
    with CheckpointManager("d", max_to_keep=1) as manager:
        with pytest.warns(bundle.Notice, match="step 20"):
            assert_same(manager.restore().state, state(10))
        with pytest.raises((bundle.CorruptError, FileNotFoundError)):
            manager.restore(20)
        manager.save(15, state(15))
        assert 15 in manager.steps()
        manager.save(20, state(20))
        assert manager.restore().step == 20 and manager.steps() == [20]
    damage("d/ckpt-20")
    with pytest.raises(bundle.CorruptError, match=r"no checkpoint .* is intact"), pytest.warns(bundle.Notice):
        CheckpointManager("d").restore()


def test_a_damaged_step_does_not_count_among_those_kept(here):
    save("d", [10, 20])
    flip("d/ckpt-20" + DATA, 7)
    with CheckpointManager("d", max_to_keep=2) as manager:
        with pytest.warns(bundle.Notice):
            manager.restore()
        manager.save(30, state(30))
        assert manager.steps() == [10, 20, 30]


def test_a_template_that_does_not_fit_is_no_reason_to_fall_back(here):
    save("d", [1, 2])
    with pytest.raises(ValueError, match="ckpt-2 does not fit"):
        CheckpointManager("d").restore(into={"w": np.zeros(3), "step": 0})


def test_a_power_loss_at_any_call_leaves_an_intact_step():
    storage, images = Simulated(), {}
    save(storage / "d", [1], max_to_keep=1)
    storage.on_call = lambda _: images.update(
        {
            frozenset(image.items()): image
            for image in itertools.chain([storage.image()], storage.crash_images())
        }
    )
    save(storage / "d", [2], max_to_keep=1)
    resumed = set()
    for image in images.values():
        survivor = Simulated(image)
        with CheckpointManager(survivor / "d", max_to_keep=1) as manager:
            found = manager.restore()
            assert_same(found.state, state(found.step))
            resumed.add(found.step)
            manager.save(2, state(2)), manager.save(3, state(3))
            assert manager.steps() == [3]
    assert resumed == {1, 2}


@pytest.mark.parametrize("name", ["ckpt", "model"])
def test_sharing_a_folder_with_tensorflows_manager(tf, here, name):
    w = tf.Variable(np.ones(100))
    theirs = tf.train.CheckpointManager(tf.train.Checkpoint(w=w), "d", max_to_keep=2, checkpoint_name=name)
    for step in (8, 9, 10):
        theirs.save(step)
    found = CheckpointManager("d").restore()
    assert found.step == 10 and found.state["w/.ATTRIBUTES/VARIABLE_VALUE"].sum() == 100
    assert save("d", [11, 12], max_to_keep=1, object_graph=True) == [9, 10, 12]
    assert tf.train.latest_checkpoint("d") == "d/ckpt-12"
    tf.train.Checkpoint(w=w).restore("d/ckpt-12").expect_partial().assert_existing_objects_matched()
    assert w[0] == 12
    w.assign(np.zeros(100))
    assert CheckpointManager("d").restore(10, into={"w": w}).step == 10 and w[0] == 1


@posix_only
def test_ctrl_c_while_waiting_harms_no_save(here):
    script = """
import os, signal, threading, time, numpy as np, bundle
from bundle._storage.backends import local
write, interrupting = local._LocalWriteFile.write_at, threading.Lock()

def slowly(*arguments):
    time.sleep(0.2)
    if interrupting.acquire(blocking=False):
        os.kill(os.getpid(), signal.SIGINT)
    time.sleep(0.2)
    write(*arguments)

local._LocalWriteFile.write_at = slowly
state = {str(n): np.ones(40_000) for n in range(3)}
with bundle.CheckpointManager("d") as manager:
    manager.save(1, state)
    state = {key: 2 * array for key, array in state.items()}
    try:
        time.sleep(0.1)
        manager.save(2, state)
    except KeyboardInterrupt:
        manager.save(3, state)
"""
    python("-c", script)
    for step, value in ((1, 1), (3, 2)):
        assert all((array == value).all() for array in CheckpointManager("d").restore(step).state.values())


def test_a_step_that_was_only_out_of_reach_is_kept(here):
    save("d", [1, 2])
    os.rename("d/ckpt-2" + DATA, "away")
    with CheckpointManager("d", max_to_keep=None) as manager:
        with pytest.warns(bundle.Notice):
            manager.restore()
        os.rename("away", "d/ckpt-2" + DATA)
        manager.save(3, state(3))
        assert manager.restore(2).step == 2


def test_a_checkpoint_called_checkpoint_is_not_overwritten(here):
    bundle.save("d/m.pt", state(0))
    os.rename("d/m.pt", "d/checkpoint")
    with pytest.warns(bundle.Notice, match="it is binary"), pytest.warns(bundle.Notice, match="so it stays"):
        save("d", [1], blocking=True)
    assert_same(bundle.load("d/checkpoint"), state(0))


def test_starting_weights_and_logs_are_no_run_but_a_listed_checkpoint_is(here):
    bundle.save("d/model.ckpt", state(0)), bundle.save("d/pretrained.safetensors", {"w": np.ones(1)})
    Path("d/train-1.log").write_text("loss 1")
    assert CheckpointManager("d").restore() is None
    Path("d/checkpoint").write_text('model_checkpoint_path: "model.ckpt"')
    with pytest.raises(bundle.BundleError, match=r"has the checkpoints 'model\.ckpt'"):
        CheckpointManager("d").restore()
