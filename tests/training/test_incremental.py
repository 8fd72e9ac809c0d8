"""Steps that share the files of earlier steps."""

import copy
import json
import os
import platform
import shutil
from contextlib import nullcontext, suppress
from pathlib import Path

import crc32c
import numpy as np
import pytest

import bundle
from bundle import CheckpointManager, ops
from bundle._core.reporting import listening, on_notice
from bundle._storage import resolve
from bundle._training import incremental
from tests.support.samples import assert_same, flip, python
from tests.support.servers import Proxy
from tests.support.simulated import Simulated

FROZEN = np.random.default_rng(0).random((19, 20_000))


def state(step, columns=None):
    return {"frozen": list(FROZEN[:, :columns]), "adapter": FROZEN[0, :columns] + step, "step": step}


def inodes(folder="d"):
    return {entry.inode(): entry.stat().st_size for entry in os.scandir(folder)}


def test_only_what_changed_is_written_and_every_step_stands_alone(tf, here):
    size = FROZEN.nbytes * 20 / 19
    with CheckpointManager("d", max_to_keep=8, incremental=True, blocking=True) as manager:
        for step in range(12):
            before = inodes() if step else {}
            manager.save(step, state(step))
            written = sum(size for inode, size in inodes().items() if inode not in before)
            assert step < 2 or written <= 0.06 * size
        assert sum(inodes().values()) < 2.6 * size
        for step in np.random.default_rng(0).permutation(manager.steps())[1:]:
            manager.delete(step)
            for other in manager.steps():
                assert_same(bundle.load(f"d/ckpt-{other}"), state(other))
    theirs = tf.train.load_checkpoint(f"d/ckpt-{other}")
    assert (
        np.array_equal(theirs.get_tensor("frozen/3"), FROZEN[3]) and theirs.get_tensor("adapter")[0] > other
    )


@pytest.mark.parametrize("seed", range(6))
def test_any_pattern_of_changes_is_saved_and_one_damaged_file_costs_one_step(here, seed):
    rng, tensors, saved = np.random.default_rng(seed), {}, {}
    with CheckpointManager("d", max_to_keep=2 + seed % 2, incremental=True) as manager:
        for step in np.cumsum(rng.choice([0, 1, 1, 1], 14)).tolist():
            for key in rng.choice(list("abcdef"), rng.integers(0, 3)).tolist():
                old = tensors.get(key, np.zeros(2000))
                changed = old.copy()
                changed.flat[rng.integers(old.size)] += 1
                tensors[key] = [changed, old.view(np.int64), old.reshape(-1, 2), tensors.get("a", old)][
                    rng.integers(4)
                ]
            saved[step] = dict(tensors)
            manager.save(step, {"tensors": tensors})
            for kept in manager.steps():
                assert_same(manager.restore(kept).state["tensors"], saved[kept])
            manager.restore()
    for path in Path("d").glob("ckpt-*"):
        if path.stat().st_size:
            flip(path, 0)
            with listening(on_notice, lambda _: None):
                assert CheckpointManager("d").restore().step in list(saved)[-2:]
            flip(path, 0)


def test_a_change_that_keeps_the_crc_is_saved(here):
    old = np.zeros(100_000, np.uint8)
    new = old.copy()
    new[1001:1006] = [
        0xF1,
        0x76,
        0xEC,
        0x05,
        0x01,
    ]  # The polynomial, between the elements that are glanced at.
    assert crc32c.crc32c(old) == crc32c.crc32c(new)
    with CheckpointManager("d", incremental=True) as manager:
        for step, array in enumerate((old, old, old, new)):
            manager.save(step, {"w": array})
        assert_same(manager.restore().state["w"], new)


@pytest.mark.parametrize("harm", [lambda path: (flip(path, 9), os.utime(path, (1, 1))), os.remove])
def test_a_file_that_has_changed_is_never_linked(here, harm):
    with CheckpointManager("d", incremental=True, blocking=True) as manager:
        manager.save(0, state(0)), manager.save(1, state(1))
        harm(max(Path("d").glob("ckpt-0.*"), key=os.path.getsize))
        manager.save(2, state(2))
    assert_same(bundle.load("d/ckpt-2"), state(2))


def test_a_file_that_is_mostly_dead_is_rewritten(here):
    with CheckpointManager("d", max_to_keep=2, incremental=True) as manager:
        for step in range(8):
            manager.save(step, {"moving": FROZEN + step, "still": FROZEN[0]})
    assert sum(inodes().values()) < 2.2 * FROZEN.nbytes
    shutil.copytree("d", "copy")
    assert_same(bundle.load("copy")["still"], FROZEN[0])


@pytest.mark.parametrize("kind", ["links", "no links", "store"])
def test_a_kill_or_power_loss_never_harms_a_step_that_is_listed(kind):
    storage, images, durable = Simulated(kind=kind), {}, None

    def record(_):
        for image in (storage.image(), *storage.crash_images()):
            images[frozenset(image.items()), durable] = image

    with CheckpointManager(storage / "d", max_to_keep=2, incremental=True, blocking=True) as manager:
        for step in (0, 1, 2, 3, 3):
            storage.on_call = record if step > 1 else lambda _: None
            manager.save(step, state(step, 3))
            durable = step
    assert len(images) > 10
    for (_, durable), image in images.items():
        with CheckpointManager(Simulated(image, kind) / "d", max_to_keep=2, incremental=True) as manager:
            assert manager.restore().step in (durable, durable + 1)
            for step in manager.steps():
                assert_same(manager.restore(step).state, state(step, 3))


@pytest.mark.parametrize("kind", ["links", "store"])
def test_a_failure_at_any_call_harms_no_later_step(kind):
    failing, calls = 0, []
    while len(calls) >= failing:
        storage, calls, failing = Simulated(kind=kind), [], failing + 1

        def fail(name, calls=calls, failing=failing):
            calls.append(name)
            if len(calls) == failing:
                raise OSError("the disk is full")

        with CheckpointManager(storage / "d", incremental=True, blocking=True) as manager:
            for step in range(6):
                storage.on_call = fail if step == 3 else lambda _: None
                with suppress(*[OSError] * (step == 3)), listening(on_notice, lambda _: None):
                    manager.save(step, state(step, 3))
            for step in manager.steps():
                assert_same(manager.restore(step).state, state(step, 3))
    assert failing > 10


def test_on_a_store_the_server_copies(s3_server):
    with Proxy(s3_server) as proxy:
        manager = CheckpointManager(resolve(proxy.folder(), proxy.options), incremental=True, blocking=True)
        for step in range(6):
            proxy.uploaded = 0
            manager.save(step, state(step))
            assert step < 2 or proxy.uploaded < 0.1 * FROZEN.nbytes
        assert_same(manager.restore().state, state(5))


def test_a_file_that_is_replaced_just_before_it_is_linked_is_not_used():
    storage = Simulated()

    def replace(name):
        if name == "clone":
            storage.on_call = lambda _: None
            bundle.save(storage / "d/ckpt-0", state(9, 5), max_shard_size=1 << 20)

    with CheckpointManager(storage / "d", incremental=True, blocking=True) as manager:
        manager.save(0, state(0, 3)), manager.save(1, state(1, 3))
        storage.on_call = replace
        manager.save(2, state(2, 3))
        np.testing.assert_equal(manager.restore(2).state, state(2, 3))


def added_by(save):
    before = inodes()
    save()
    return sum(size for inode, size in inodes().items() if inode not in before)


@pytest.mark.parametrize("was_incremental", [True, False])
@pytest.mark.parametrize("as_source", [False, True])
def test_a_restarted_run_builds_on_its_old_steps(here, cli, was_incremental, as_source):
    def given(step):
        bundle.save("local", state(step))
        return bundle.open("local") if as_source else state(step)

    with CheckpointManager("d", incremental=was_incremental, max_to_keep=4) as manager:
        for step in range(4):
            manager.save(step, state(step))
        manager.delete(2)  # The two newest are now of one family.
    for step in (4, 7, 10):
        with CheckpointManager("d", incremental=True, max_to_keep=4) as manager:
            manager.restore()
            for own in range(step, step + 3):
                added = added_by(lambda own=own: (manager.save(own, given(own)), manager.wait()))
                assert added < 0.06 * FROZEN.nbytes
                assert_same(bundle.load("d"), state(own))
                last, before = (
                    {path.stat().st_ino for path in Path("d").glob(f"ckpt-{n}.*")} for n in (own, own - 1)
                )
                assert not last & before
    rows = json.loads(cli("steps", "d", "--json").stdout)["steps"]
    assert (
        rows[-1]["added"] == added - os.path.getsize("d/checkpoint") and rows[0]["added"] == rows[0]["nbytes"]
    )


def test_a_restart_builds_on_nothing_that_is_damaged_or_different(here):
    with CheckpointManager("d", incremental=True) as manager:
        manager.save(0, state(0)), manager.save(1, state(1))
    flip(max(Path("d").glob("ckpt-0.*"), key=os.path.getsize), 1_000_000)
    with CheckpointManager("d", incremental=True, max_to_keep=2) as manager:
        manager.restore()
        for step in (2, 3):
            (changed := state(step))["frozen"][5] = FROZEN[5] * (np.arange(20_000) != 19_998)
            manager.save(step, changed)
            assert_same(manager.restore().state, changed)


@pytest.mark.parametrize("object_graph", [False, True])
def test_between_saves_only_what_changes_is_held(torch, here, object_graph):
    frozen = [torch.rand(1 << 20).to(dtype) for dtype in (torch.float32, torch.bfloat16) * 4]
    live = {"frozen": frozen, "tied": frozen[0], "moving": torch.zeros(1 << 18)}
    with CheckpointManager("d", incremental=True, object_graph=object_graph) as manager:
        for step in range(8):
            manager.save(step, live)
            expected = copy.deepcopy(live)
            live["moving"] += 1
            frozen[3][-2] += step == 4
            manager.wait()
            assert sum(own.array.nbytes for own in manager._snapshot._buffers.values()) < 4 << 20
            assert_same(manager.restore().state, expected)


@pytest.mark.parametrize("changes", [False, True])
def test_a_tensor_that_was_not_copied_outlives_damage_to_its_step(here, monkeypatch, changes):
    live, write = {"w": FROZEN.copy()}, incremental.Share.write

    def write_later(*arguments):
        live["w"] += changes
        return write(*arguments)

    with CheckpointManager("d", incremental=True) as manager:
        manager.save(0, live), manager.wait()
        before = os.stat(path := max(Path("d").glob("ckpt-0.*"), key=os.path.getsize))
        flip(path, 9), os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        monkeypatch.setattr(incremental.Share, "write", write_later)
        manager.save(1, live)
        with pytest.raises(bundle.BundleError, match="save again") if changes else nullcontext():
            manager.wait()
        assert manager.steps() == [0, 1][: 2 - changes]
        monkeypatch.setattr(incremental.Share, "write", write)
        manager.save(2, live)
        assert all(ops.diff(f"d/ckpt-{step}", live).equal for step in manager.steps()[1:])


def test_the_only_kept_step_never_builds_on_rot(here):
    with CheckpointManager("d", max_to_keep=1, incremental=True, blocking=True) as manager:
        for step in range(4):
            manager.save(step, state(step))
        shared = max(Path("d").iterdir(), key=os.path.getsize)
        before = shared.stat()
        flip(shared, 1000)
        os.utime(shared, ns=(before.st_atime_ns, before.st_mtime_ns))
        with pytest.warns(bundle.Notice, match="written in full"):
            manager.save(4, state(4))
    assert_same(bundle.load("d"), state(4))


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it reads Linux's counts")
def test_the_copies_that_are_not_kept_go_back_to_the_system(here):
    script = """
import bundle, numpy as np
resident = lambda: int(open("/proc/self/statm").read().split()[1]) >> 8
np.ones(30 << 20, np.uint8)  # From now on, glibc puts arrays of this size in its heap.
state = {"frozen": [np.full(1 << 19, n) for n in range(40)], "moving": np.zeros(9)}
start = resident()
with bundle.CheckpointManager("d", incremental=True) as manager:
    for step in range(4):
        manager.save(step, state), manager.wait()
    print(resident() - start)
"""
    assert int(python("-c", script).stdout) < 64
