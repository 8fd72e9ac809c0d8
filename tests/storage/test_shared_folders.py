"""Folders that several machines or users share, and file systems that refuse what a local disk allows."""

import errno
import os
import stat
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import bundle
from bundle._storage import resolve
from bundle._storage.backends import local, system
from bundle._storage.commit import leases
from tests.support.emulators import mounted
from tests.support.oracles import takes_long
from tests.support.samples import DATA, assert_same, files, posix_only, python, start_python
from tests.support.simulated import Simulated

OLD, NEW = {"w": np.zeros(1000)}, {"w": np.ones(1000)}

WRITER = """
import sys, numpy as np, bundle
prefix, first, count = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
for version in range(first, first + count):
    bundle.save(prefix, {"a": np.full(50 + version % 7, version), "b": np.full(3, version)}, durable=False,
                max_shard_size=300 if version % 5 == 0 else None)
"""


@pytest.fixture
def two_mounts(tmp_path):
    with (
        mounted("bindfs", tmp_path / "real", tmp_path / "a") as a,
        mounted("bindfs", tmp_path / "real", tmp_path / "b") as b,
    ):
        yield a, b, tmp_path / "real"


@pytest.mark.parametrize(
    ("names", "count"), [(("x", "y"), 1000), (("m", "m"), 200)], ids=["two prefixes", "one"]
)
@takes_long
def test_writers_on_two_mounts(two_mounts, names, count):
    *mounts, real = two_mounts
    writers = [start_python("-c", WRITER, mounts[at] / names[at], 10_000 * at, count) for at in (0, 1)]
    while any(writer.poll() is None for writer in writers):
        try:
            assert len({int(array[0]) for array in bundle.load(real / names[0]).values()}) == 1
        except (FileNotFoundError, bundle.BundleError) as error:
            assert (
                "overwritten" in str(error) or "No checkpoint" in str(error) or "is missing" not in str(error)
            )
            assert not isinstance(error, bundle.CorruptError)
        time.sleep(0.02)
    assert [writer.communicate() and writer.returncode for writer in writers] == [0, 0]
    assert {int(bundle.load(real / name)["b"][0]) % 10_000 for name in names} == {count - 1}
    assert len(os.listdir(real)) == 2 * len(set(names))


def test_a_live_writer_on_another_mount_is_spared(two_mounts):
    a, b, real = two_mounts
    with bundle.BundleWriter(a / "x") as writer:
        writer.add("w", NEW["w"])
        bundle.save(b / "y", OLD)
    assert_same(bundle.load(real / "x"), NEW)


def test_everything_works_on_a_mounted_bucket(tmp_path):
    large = {"w": np.arange(3e6)}
    with mounted("rclone", tmp_path / "real", tmp_path / "mount") as folder:
        for name, options in [
            ("m", {}),
            ("m.pt", {}),
            ("s", {"max_shard_size": 1 << 23}),
            ("m.safetensors", {}),
        ] * 2:
            bundle.save(folder / name, large, **options)
            assert_same(bundle.load(folder / name), large)
        bundle.merge([folder / "s"], folder / "m", move=True)
        with bundle.CheckpointManager(folder / "run", max_to_keep=2, incremental=True) as manager:
            for step in range(4):
                manager.save(step, large)
            assert manager.steps() == [2, 3]
            assert_same(manager.restore().state, large)
        assert_same(bundle.load(folder / "m"), large)
    assert not list((tmp_path / "real").rglob(".*"))


def abandon(prefix, suffix=".0123456789ab", age=0):
    """What a writer on another machine leaves. Its lock is free, as seen from here."""
    started = int(time.time() - age)
    lease = prefix.with_name(f".{prefix.name}.{started:08x}0000000012345678.tmp")
    for path in (lease, left := Path(f"{lease}{suffix}")):
        path.write_bytes(b"")
        os.utime(path, (started, started))
    return left


def test_another_machines_files_go_only_by_age(here):
    young, old, busy = (
        abandon(here / "a", age=3600),
        abandon(here / "b", age=90_000),
        abandon(here / "c", age=90_000),
    )
    os.utime(busy)
    bundle.save("m", NEW)
    assert young.exists() and busy.exists() and not old.exists() and not list(here.glob(".b.*"))


@pytest.mark.parametrize(("age", "watched"), [(0, 0.3), (1000, 60)])
def test_another_machines_claim_is_waited_out(here, monkeypatch, age, watched):
    monkeypatch.setattr(leases, "_WATCHED_CLAIM_SECONDS", watched)
    monkeypatch.setattr(leases, "_SETTLING_SECONDS", 0)
    claim, looks, names = (
        abandon(here / "m", f".{int(time.time() - age):08x}00000000.claim"),
        [],
        local.LocalStorage.names,
    )
    monkeypatch.setattr(
        local.LocalStorage, "names", lambda *given: (looks.append(claim.exists()), names(*given))[1]
    )
    bundle.save("m", NEW)
    assert not claim.exists() and (looks.count(True) > 3) == (age == 0)


def test_a_writer_that_loses_its_claim_changes_nothing_more():
    start = Simulated()
    bundle.save(start / "d/m", OLD)
    outcomes = set()
    for taken in range(200):
        storage, calls = Simulated(start.image()), []

        def take_over(name, storage=storage, calls=calls, taken=taken):
            claims = [path for path in storage.files if path.endswith(".claim")]
            if name == "open" and claims and len(calls) >= taken and None not in calls:
                calls.append(None)
                storage.assign(dict.fromkeys(claims))
                storage.on_call = lambda _: None
                bundle.save(storage / "d/m", {"rival": np.ones(1)})
            calls.append(name)

        storage.on_call = take_over
        try:
            bundle.save(storage / "d/m", NEW)
        except bundle.BundleError as error:
            outcomes.add("took over" in str(error))
        assert list(bundle.load(storage / "d/m")) == (["rival"] if None in calls else ["w"])
    assert outcomes == {True}


@posix_only
@pytest.mark.parametrize(
    ("call", "code"),
    [
        ("os.link", errno.EIO),
        ("os.link", errno.EACCES),
        ("os.link", 524),
        ("fcntl.flock", 524),
        ("fcntl.flock", errno.ENOLCK),
    ],
)
def test_links_and_locks_may_be_refused(here, monkeypatch, call, code):
    def refuse(*_):
        raise OSError(code, "refused")

    monkeypatch.setattr(call, refuse)
    with bundle.BundleWriter("live") as live:
        for state in (OLD, NEW):
            bundle.save("m", state, max_shard_size=4000)
        bundle.merge(["m"], "n", move=True)
        live.add("w", NEW["w"])
    assert_same([bundle.load("n"), bundle.load("live")], [NEW, NEW])
    assert not list(here.glob(".*"))


@posix_only
@pytest.mark.parametrize("code", [errno.EINVAL, errno.ENOSYS, errno.EACCES, errno.EBADF, 524, errno.EIO])
def test_a_folder_sync_may_be_refused_but_not_fail(here, monkeypatch, code):
    def sync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(code, "refused")

    bundle.save("m", OLD)
    monkeypatch.setattr(os, "fsync", sync)
    if code == errno.EIO:
        with pytest.raises(OSError, match="refused"):
            bundle.save("m", NEW)
    else:
        bundle.save("m", NEW)
    assert_same(bundle.load("m"), OLD if code == errno.EIO else NEW)


@posix_only
def test_a_volume_with_no_full_sync_on_macos(here, monkeypatch):
    import fcntl

    def refuse(*_):
        raise OSError(errno.ENOTTY, "Inappropriate ioctl for device")

    monkeypatch.setattr(system, "sys", type("Mac", (), {"platform": "darwin"}))
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", refuse)
    bundle.save("m", NEW)
    assert_same(bundle.load("m"), NEW)


@posix_only
@pytest.mark.parametrize("how", ["save", "shards", "merge", "m.pt", "manager"])
def test_every_file_and_folder_is_really_synced_before_it_counts(here, monkeypatch, how):
    bundle.save("part", NEW, durable=False)
    events, sync, replace = [], os.fsync, os.replace
    monkeypatch.setattr(os, "fsync", lambda file: (events.append(os.fstat(file).st_ino), sync(file)))
    monkeypatch.setattr(
        os, "replace", lambda a, b: (events.append(("rename", os.stat(a).st_ino)), replace(a, b))
    )
    if how == "merge":
        bundle.merge(["part"], "d/e/m")
    elif how == "manager":
        bundle.CheckpointManager("d/e", blocking=True).save(1, NEW)
    else:
        bundle.save(f"d/e/{how}", NEW, max_shard_size=4000 if how == "shards" else None)
    for path in Path("d/e").iterdir():
        assert events.index(path.stat().st_ino) < events.index(("rename", path.stat().st_ino))
    assert events[-1] == os.stat("d/e").st_ino and {os.stat(name).st_ino for name in ("d", ".")} <= set(
        events
    )


@posix_only
@pytest.mark.parametrize("links", [True, False])
@pytest.mark.parametrize(
    ("name", "size"),
    [("m", None), ("m", 4000), ("m.pt", None), ("m.safetensors", None), ("m.safetensors", 8000)],
)
def test_an_overwrite_keeps_the_mode(here, monkeypatch, name, size, links):
    if not links:
        monkeypatch.setattr(local.LocalStorage, "clone", lambda *_: False)
    state = NEW | {"v": np.ones(1000)}
    bundle.save(name, state, max_shard_size=size)
    for path in here.iterdir():
        path.chmod(0o640 if ".index" in path.name else 0o600)
    before = {path.name: path.stat().st_mode for path in here.iterdir()}
    bundle.save(name, state, max_shard_size=size)
    assert {path.name: path.stat().st_mode for path in here.iterdir()} == before


@pytest.mark.skipif(not hasattr(os, "geteuid") or os.geteuid(), reason="only root can act as other users")
@pytest.mark.parametrize("umask", [0o022, 0o077])
def test_one_users_dead_claim_does_not_block_another(umask):
    script = f"""
import os, tempfile, numpy as np, bundle
def save_as(user, killed=False):
    if not (child := os.fork()):
        os.setgroups([5000]), os.setgid(5000), os.setuid(user), os.umask({umask})
        if killed:
            os.replace = lambda *_: os.kill(os.getpid(), 9)
        bundle.save(folder + "/m", {{"user": np.array(user)}})
        os._exit(0)
    return os.waitpid(child, 0)[1]
with tempfile.TemporaryDirectory() as folder:
    os.chown(folder, 0, 5000), os.chmod(folder, 0o2775), bundle.save(folder + "/m", {{"user": np.array(0)}})
    results = save_as(5001, killed=True), save_as(5002)
    print(*results, bundle.load(folder + "/m")["user"], len(os.listdir(folder)))
"""
    assert python("-c", script).stdout == "9 0 5002 2\n"


def test_an_open_reader_does_not_stop_an_overwrite_or_a_deletion(here, cli):
    """Windows cannot replace or remove a file that is open."""
    for name in ("m", "m.pt", "m.safetensors"):
        bundle.save(name, OLD)
        reader = bundle.open(name)
        cli("convert", name, "-o", name, "--force", "--cast", "float32")
        assert bundle.load(name)["w"].dtype == np.float32
        try:
            assert_same(reader["w"], OLD["w"])
        except bundle.BundleError as error:
            assert sys.platform == "win32" and "overwritten" in str(error)
    assert sorted(files(here)) == ["m" + DATA, "m.index", "m.pt", "m.safetensors"]


def test_a_name_that_windows_forbids_is_merely_absent(here):
    assert not resolve("m-?????-of-00002").exists() and resolve("m*").names() == []
    with pytest.raises(FileNotFoundError, match="No checkpoint"):
        bundle.open("m*")
