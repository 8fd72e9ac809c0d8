"""One contract, for every storage."""

import gc
import os
import sys
import uuid

import numpy as np
import pytest

import bundle
from bundle._storage import resolve
from bundle._storage.backends import system
from bundle._storage.backends.local import LocalStorage
from bundle._storage.commit import replacing
from tests.support.samples import assert_same
from tests.support.simulated import Simulated


@pytest.fixture(
    params=["local", "portable", "short calls", "links", "no links", "store", "fsspec", "s3", "gcs", "azure"]
)
def folder(request, tmp_path, monkeypatch):
    match request.param:
        case "links" | "no links" | "store":
            return Simulated(kind=request.param) / "d"
        case "fsspec":
            return resolve(f"memory://{uuid.uuid4().hex}")
        case "s3" | "gcs" | "azure":
            server = request.getfixturevalue(f"{request.param}_server")
            return resolve(server.folder(), server.options)
        case "portable":
            for name in ("preadv", "pwrite", "sched_getaffinity"):
                monkeypatch.delattr(os, name, raising=False)
            monkeypatch.setattr(system, "_fallocate", None)
            monkeypatch.setattr(system, "_sync_file_range", None)
            monkeypatch.setitem(sys.modules, "fcntl", None)
        case "short calls":
            read, write = system.read_at, system.write_at
            monkeypatch.setattr(system, "read_at", lambda file, at, data: read(file, at, data[:4099]))
            monkeypatch.setattr(system, "write_at", lambda file, at, data: write(file, at, data[:4099]))
    return resolve(tmp_path)


@pytest.mark.parametrize("name", ["plain", "x=[1,2]*?", "模型 é", "a%20b#c+d"])
def test_a_file_has_its_bytes_under_its_literal_name(folder, name):
    file = folder / (name.strip("*?") if os.name == "nt" else name)  # Windows forbids those.
    name = file.name
    assert not file.exists() and folder.names() == []
    file.write(b"0123456789", durable=True)
    assert folder.names() == [name] and file.version()[0] == 10
    assert file.open().read(3, 4) == b"3456"
    with pytest.raises(bundle.CorruptError, match="only 10"):
        file.open().read(8, 4)
    if not folder.storage.clone(file.path, (folder / "copy").path, durable=True):
        file.copy_to(folder.storage.create((folder / "copy").path, durable=True))
    file.remove()
    file.remove()
    assert folder.names() == ["copy"] and (folder / "copy").open().read(0, 10) == b"0123456789"
    with pytest.raises(FileNotFoundError):
        file.open()


def test_empty_files_and_folders(folder):
    (folder / "empty").write(b"", durable=False)
    assert (folder / "empty").open().size == 0
    assert (folder / "empty").names() == (folder / "absent").names() == [] and not folder.exists()


def test_a_replacement_is_whole_or_absent(folder):
    target = folder / "file"
    target.write(b"old", durable=True)
    reading = target.open()
    with pytest.raises(KeyboardInterrupt), replacing(target, durable=True) as file:
        file.write_at(0, memoryview(b"abandoned"))
        raise KeyboardInterrupt
    gc.collect()
    assert folder.names() == ["file"] and target.version() == reading.version
    with replacing(target, durable=True) as file:
        file.write_at(0, memoryview(b"new"))
    assert target.open().read(0, 3) == b"new" and target.version() != reading.version
    if folder.storage.is_store or (os.name == "nt" and isinstance(folder.storage, LocalStorage)):
        with pytest.raises(bundle.BundleError, match="overwritten"):
            reading.read(0, 3)
    else:
        assert reading.read(0, 3) == b"old"


@pytest.mark.parametrize(
    ("name", "options", "count"),
    [
        ("m", {}, 2),
        ("m", {"max_shard_size": 2 << 20}, 4),
        ("m.pt", {}, 1),
        ("m.safetensors", {}, 1),
        ("m.safetensors", {"max_shard_size": 3 << 20}, 3),
    ],
)
def test_checkpoints_are_saved_and_overwritten(folder, name, options, count):
    for step in range(3):
        state = {"w": np.arange(3 << 18, dtype=np.float32).reshape(3, -1) + step, "step": np.array(step)}
        bundle.save(folder / name, state, **options)
        assert_same(bundle.load(folder / name), state)
        assert len(folder.names()) in (count, count - 1) and not any(
            n.startswith(".") for n in folder.names()
        )


def test_a_dropped_writer_publishes_nothing(folder):
    writer = bundle.BundleWriter(folder / "m")
    writer.add("w", np.zeros(5 << 20))
    del writer
    gc.collect()
    assert folder.names() == []
