"""When the manager saves, and which steps it keeps and resumes from."""

import json
import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest

import bundle
from bundle import CheckpointManager
from tests.support.samples import DATA, files, flip, posix_only, python, start_python
from tests.support.simulated import Simulated


def state(value):
    return {"w": np.full(4, float(value)), "mask": np.array([-np.inf])}


def test_saving_by_the_clock(here, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    for options, expected in (({}, [3, 6, 9]), ({"save_interval": 4}, [3, 4, 7, 8])):
        now[0] = 0
        with CheckpointManager(f"d{len(options)}", save_seconds=30, max_to_keep=None, **options) as manager:
            for step in range(1, 10):
                now[0] += 10
                manager.save(step, state(step))
            assert manager.steps() == expected


@posix_only
def test_a_signal_is_delivered_again_once_the_step_is_durable(here):
    script = """
import bundle, numpy, signal
with bundle.CheckpointManager("d", save_interval=1000, save_on=[signal.SIGTERM]) as manager:
    for step in range(1, 9):
        if step == 4:
            signal.raise_signal(signal.SIGTERM)
        manager.save(step, {"w": numpy.zeros(1 << 20)})
        print(step, flush=True)
"""
    assert python("-c", script, exits=-signal.SIGTERM).stdout.split() == ["1", "2", "3"]
    assert CheckpointManager("d").restore().step == 4


def test_a_signal_that_no_save_answers_is_not_lost(here):
    heard = []
    before = signal.signal(signal.SIGTERM, handler := lambda *_: heard.append(1))
    try:
        with (
            pytest.warns(bundle.Notice, match="closed before"),
            CheckpointManager("d", save_on=[signal.SIGTERM]),
        ):
            signal.raise_signal(signal.SIGTERM)
            assert not heard
        assert heard == [1] and signal.getsignal(signal.SIGTERM) is handler
    finally:
        signal.signal(signal.SIGTERM, before)


@posix_only
@pytest.mark.parametrize("blocking", [False, True])
def test_a_save_from_a_signal_handler_and_a_fork_never_hang(here, blocking):
    script = f"""
import bundle, faulthandler, numpy, os, signal, sys
faulthandler.dump_traceback_later(100, exit=True)
manager, state, saves = bundle.CheckpointManager("d", blocking={blocking}), {{"w": numpy.ones(1 << 18)}}, []
def handler(*_):
    saves.append(manager.save(step, state))
    bundle.save("m", state)
    signal.setitimer(signal.ITIMER_REAL, 0.001 * (len(saves) % 7 + 1))
step = 0
signal.signal(signal.SIGALRM, handler)
handler()
while len(saves) < 30:
    manager.save(step := step + 1, state)
    bundle.save("m", state)
signal.signal(signal.SIGALRM, signal.SIG_IGN)
manager.save(step + 1, state)
faulthandler.cancel_dump_traceback_later()
if (child := os.fork()) == 0:
    signal.signal(signal.SIGALRM, signal.SIG_DFL), signal.alarm(60)
    manager.close()
    bundle.save("child", state)
    sys.exit()
assert os.waitpid(child, 0)[1] == 0
manager.close()
"""
    python("-W", "ignore", "-c", script)
    assert all(bundle.load(name)["w"].all() for name in ("d", "m", "child"))


def test_an_evaluator_that_follows_a_run_always_gets_an_intact_step(here):
    script = """
import bundle, numpy
with bundle.CheckpointManager("d", max_to_keep=1) as manager:
    for step in range(60):
        manager.save(step, {"w": numpy.full(1 << 16, step)})
        manager.wait(), print(flush=True)
"""
    seen = set()
    with start_python("-c", script) as run:
        run.stdout.readline()
        while run.poll() is None:
            found = CheckpointManager("d").restore()
            assert set(found.state["w"]) == {found.step} and len(set(bundle.load("d")["w"])) == 1
            seen.add(found.step)
    assert run.returncode == 0 and len(seen) > 1


@pytest.mark.parametrize("kind", ["links", "store"])
@pytest.mark.parametrize("count", [1, 9])
def test_an_interrupted_deletion_is_finished_later(kind, count):
    storage, images = Simulated(kind=kind), []
    with CheckpointManager(storage / "d", max_to_keep=count, blocking=True) as manager:
        for step in range(1, count + 1):
            manager.save(step, state(step))
    with CheckpointManager(storage / "d", max_to_keep=1, blocking=True) as manager:
        storage.on_call = lambda _: images.extend([storage.image(), *storage.crash_images()])
        manager.save(20, state(20))
    assert not [image for image in images if "/d/ckpt-1.index" in image and f"/d/ckpt-1{DATA}" not in image]
    halfway = [image for image in images if f"/d/ckpt-1{DATA}" in image and "/d/ckpt-1.index" not in image]
    assert halfway
    for image in halfway[:: 1 + len(halfway) // 40]:
        with CheckpointManager((storage := Simulated(image, kind)) / "d", max_to_keep=1) as manager:
            manager.save(30, state(30))
        assert sorted(storage.files) == ["/d/checkpoint", f"/d/ckpt-30{DATA}", "/d/ckpt-30.index"]


@pytest.mark.parametrize("options", [{}, {"blocking": True}, {"incremental": True}], ids=str)
def test_the_newest_finite_step_is_kept_across_restarts(here, options):
    for values in ({1: 1, 2: 2, 3: np.nan}, {4: np.nan, 5: np.nan}):
        with CheckpointManager("d", max_to_keep=1, **options) as manager:
            for step, value in values.items():
                manager.save(step, state(value), {"loss": value})
            assert manager.steps() == [2, step]
    with CheckpointManager("d", max_to_keep=1, **options) as manager:
        manager.save(6, state(6))
        assert manager.steps() == [6]


def test_metrics_and_delete(here):
    with CheckpointManager("d") as manager:
        for step, metrics in ((1, {"loss": 3}), (1, None), (2, {"loss": 2}), (2, {"top": 1}), (3, None)):
            manager.save(step, state(step), metrics)
        assert manager.metrics() == {1: {"loss": 3}, 2: {"loss": 2, "top": 1}, 3: {}}
        manager.delete(3)
        assert manager.restore().step == 2 and "ckpt-3" not in Path("d/checkpoint").read_text() + str(
            os.listdir("d")
        )
        with pytest.raises(FileNotFoundError, match="No step 3"):
            manager.delete(3)


def test_a_rollback_abandons_the_later_steps(here):
    with CheckpointManager("d") as manager:
        for step in (100, 200, 300):
            manager.save(step, state(step))
        manager.save(110, manager.restore(100).state)
    with CheckpointManager("d", max_to_keep=2) as manager:
        assert manager.restore().step == 110 and bundle.load("d")["w"][0] == 100
        for step in (120, 210, 310):
            manager.save(step, state(step))
        assert manager.steps() == [200, 210, 300, 310] and manager.restore(300).state["w"][0] == 300


@pytest.mark.parametrize("blocking", [False, True])
@pytest.mark.parametrize("step", [0, 15, 20, 30])
def test_a_run_that_never_restored_changes_no_old_step(here, step, blocking):
    with CheckpointManager("d") as manager:
        for old in (10, 20, 30):
            manager.save(old, state(old))
    before = files("d")
    with pytest.raises(bundle.BundleError, match="restored none"):
        CheckpointManager("d", max_to_keep=1, blocking=blocking).save(step, state(-1))
    assert files("d") == before


@pytest.mark.parametrize("count", [1, 12])
def test_a_step_that_another_tool_has_written_over_is_not_deleted(here, count):
    with CheckpointManager("d", max_to_keep=count, blocking=True) as manager:
        for step in range(1, count + 1):
            manager.save(step, state(step))
    with CheckpointManager("d", max_to_keep=1, blocking=True) as manager:
        assert len(manager.metrics()) == count
        bundle.save("d/ckpt-1", {"theirs": np.ones(1)})
        manager.save(21, state(21))
        assert manager.steps() == [1, 21]
    assert len(os.listdir("d")) == 5


def test_a_damaged_step_does_not_count_as_kept(here):
    with CheckpointManager("d", max_to_keep=2, blocking=True) as manager:
        manager.save(1, state(1)), manager.save(2, state(2))
        flip(f"d/ckpt-2{DATA}", 0)
        with pytest.warns(bundle.Notice, match="damaged"):
            assert manager.restore().step == 1
        manager.save(3, state(3))
        assert 1 in manager.steps()


@pytest.mark.parametrize(
    "name", ["epoch_3.pt", "last.pt", "checkpoint-500/model.safetensors", "latest/model.pt"]
)
def test_another_tools_folder_is_never_a_silent_fresh_start(here, name):
    (path := Path("d", name)).parent.mkdir(parents=True)
    bundle.save(path, {"w": np.ones(1)}, format="safetensors" if "safe" in name else "torch")
    if "500" in name:
        bundle.save(path.with_name("optimizer.pt"), {"step": 500})
    before = files(here)
    with pytest.raises(bundle.BundleError, match=f"{name.partition('/')[0]}.*bundle.load"):
        CheckpointManager("d").restore()
    assert files(here) == before


def test_the_steps_verb(here, cli):
    with CheckpointManager("d") as manager:
        for step, value in ((1, 2.0), (2, 1.0), (3, np.nan)):
            manager.save(step, state(value), {"lo\x1bss": value})
    rows = json.loads(cli("steps", "d", "--json", "--nan").stdout)["steps"]
    assert [(row["step"], row["nan"]) for row in rows] == [(1, []), (2, []), (3, ["w"])]
    assert rows[0]["nbytes"] == sum(path.stat().st_size for path in Path("d").glob("ckpt-1.*"))
    table = cli("steps", "d").stdout
    assert "█" in table and "\x1b" not in table
    assert "no steps" in cli("steps", "absent", exits=1).stderr


def test_a_fall_back_abandons_the_damaged_steps(here):
    with CheckpointManager("d", blocking=True) as manager:
        manager.save(10, state(10)), manager.save(20, state(20))
        flip(f"d/ckpt-20{DATA}", 0)
        with pytest.warns(bundle.Notice, match="damaged"):
            manager.save(11, manager.restore().state)
        assert bundle.load("d")["w"][0] == 10 and manager.restore().step == 11
        flip(f"d/ckpt-20{DATA}", 0)
        manager.delete(10), manager.delete(11)
        with pytest.warns(bundle.Notice, match="abandoned"):
            assert manager.restore().step == 20


def test_a_follower_reads_the_state_file_again_if_it_is_replaced():
    storage, calls = Simulated(kind="store"), []
    (trainer := CheckpointManager(storage / "d", blocking=True)).save(1, state(1))
    storage.on_call = lambda name: (
        name == "read" and not calls and (calls.append(name), trainer.save(2, state(2)))
    )
    assert CheckpointManager(storage / "d").restore().step in (1, 2) and calls


@pytest.mark.parametrize("template", [None, state(0)], ids=["no template", "other objects"])
def test_a_look_at_a_step_does_not_let_a_fresh_run_save_below_it(here, template):
    with CheckpointManager("d") as manager:
        manager.save(100, state(1)), manager.save(200, state(2))
    before, manager = files("d"), CheckpointManager("d")
    manager.restore(100, into=template)
    with pytest.raises(bundle.BundleError, match="cannot save step 50"):
        manager.save(50, state(-1))
    assert files("d") == before


def test_in_jax_a_look_abandons_nothing_and_a_rollback_does(jax, here):
    live = (jax.numpy.zeros(2),)
    with CheckpointManager("d") as manager:
        for step in range(1, 9):
            manager.save(step, live := (live[0] + 1,))
            manager.restore(max(1, step - 1), into=live)
        assert manager.steps() == [6, 7, 8]
        manager.save(7, (manager.restore(6, into=live).state[0] + 10,))
        assert manager.restore().state[0][0] == 16


def test_a_milestone_is_saved_off_the_interval(here):
    with CheckpointManager("d", save_interval=10, keep_every=25, max_to_keep=1) as manager:
        for step in range(1, 61):
            manager.save(step, state(step))
        assert manager.steps() == [25, 50, 60]
