"""Against a real S3 server."""

import gc
import json
import tracemalloc

import numpy as np
import pytest

import bundle
from bundle._storage import resolve
from bundle._storage.commit import leases
from tests.support.samples import assert_same, python
from tests.support.servers import Proxy

LARGE = np.arange(5 << 20, dtype=np.float64)


@pytest.fixture
def s3(s3_server):
    with Proxy(s3_server) as proxy:
        yield proxy


def names(s3, folder):
    return sorted(resolve(folder, s3.options).names())


def open_uploads(s3):
    return s3.filesystem.call_s3("list_multipart_uploads", Bucket="bucket").get("Uploads", [])


def test_save_merge_average_and_convert(s3, cli, here):
    folder, options = s3.folder(), {"storage_options": s3.options}
    w = LARGE.reshape(4, -1)
    for worker in range(2):
        with bundle.BundleWriter(f"{folder}/parts/{worker}", **options) as writer:
            writer.add_slice("w", w.shape, np.s_[2 * worker : 2 * worker + 2], w[2 * worker :][:2])
    traffic = s3.uploaded + s3.downloaded
    cli("merge", f"{folder}/parts/0", f"{folder}/parts/1", "-o", f"{folder}/a", "--move", *s3.flags)
    assert s3.uploaded + s3.downloaded - traffic < 500_000, "a merge copies on the server"
    assert names(s3, f"{folder}/parts") == []
    bundle.save("b", {"w": w + 2})
    cli("average", f"{folder}/a", "b", "-o", f"{folder}/a", "--force", *s3.flags)
    cli("convert", f"{folder}/a", "-o", f"{folder}/a.pt", *s3.flags)
    cli("diff", f"{folder}/a", f"{folder}/a.pt", *s3.flags)
    cli("verify", f"{folder}/a", *s3.flags)
    assert bundle.ops.diff(bundle.ops.average([f"{folder}/a"], **options), f"{folder}/a.pt", **options).equal
    assert json.loads(cli("show", f"{folder}/a", "w", "--json", *s3.flags).stdout)["min"] == 1
    assert_same(bundle.load(f"{folder}/a.pt", **options), {"w": w + 1})


def test_a_manager_resumes_even_after_an_exit_without_close(s3):
    folder = s3.folder()
    script = f"""
import bundle, numpy
manager = bundle.CheckpointManager({folder!r}, max_to_keep=2, storage_options={s3.options!r})
for step in range(4):
    manager.save(step, {{"w": numpy.full(2 << 20, step)}})
"""
    manager = bundle.CheckpointManager(folder, storage_options=s3.options)
    assert manager.restore() is None
    python("-c", script)
    assert manager.steps() == [2, 3] and manager.restore().state["w"][-1] == 3 and len(names(s3, folder)) == 5


def test_reads_fetch_only_what_they_need(s3, cli):
    prefix = f"{s3.folder()}/m"
    bundle.save(
        prefix,
        {"large": LARGE, **{f"t{n}": np.full(1000, n) for n in range(300)}},
        storage_options=s3.options,
    )
    puts = [request for request in s3.requests if request.startswith(("PUT", "POST"))]
    assert puts[-1].endswith("m.index")
    s3.requests.clear()
    cli("ls", prefix, *s3.flags)
    assert not any(".data-" in request for request in s3.requests)
    with bundle.open(prefix, storage_options=s3.options) as source:
        before = s3.downloaded
        assert source["t7"][0] == 7 and s3.downloaded - before < 8000 + 3000
    s3.requests.clear()
    bundle.load(prefix, storage_options=s3.options)
    assert sum(request.startswith("GET") and ".data-" in request for request in s3.requests) == 6


def test_an_upload_takes_bounded_memory(s3):
    tracemalloc.start()
    bundle.save(f"{s3.folder()}/m", dict.fromkeys("abcdef", LARGE), storage_options=s3.options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 128 << 20 < 6 * LARGE.nbytes


@pytest.mark.parametrize("direction", ["up", "down"])
def test_a_cut_connection_is_retried(s3, direction):
    prefix = f"{s3.folder()}/m"
    s3.cut(direction, after=10 << 20, times=2)
    bundle.save(prefix, {"w": LARGE}, storage_options=s3.options)
    assert_same(bundle.load(prefix, storage_options=s3.options), {"w": LARGE})
    assert s3.cuts == 2


@pytest.mark.parametrize("name", ["m", "m.safetensors"])
def test_an_upload_that_keeps_failing_publishes_nothing(s3, name):
    folder = s3.folder()
    bundle.save(f"{folder}/{name}", {"w": np.ones(2)}, storage_options=s3.options)
    before = names(s3, folder)
    s3.cut("up", after=20 << 20, times=10**6)
    with pytest.raises(OSError, match=folder):
        bundle.save(f"{folder}/{name}", {"w": LARGE}, storage_options=s3.options)
    s3.mend()
    gc.collect()
    assert names(s3, folder) == before and not any(
        folder[12:] in upload["Key"] for upload in open_uploads(s3)
    )
    assert_same(bundle.load(f"{folder}/{name}", storage_options=s3.options), {"w": np.ones(2)})


def test_a_large_file_is_copied_in_parts(s3, monkeypatch):
    from bundle._storage.backends import s3 as storage

    monkeypatch.setattr(storage, "_COPY_PART_SIZE", 16 << 20)
    folder = s3.folder()
    bundle.save(f"{folder}/a", {"w": LARGE}, storage_options=s3.options)
    s3.requests.clear()
    bundle.merge([f"{folder}/a"], f"{folder}/b", storage_options=s3.options)
    assert sum("partNumber" in request for request in s3.requests) == 3
    assert_same(bundle.load(f"{folder}/b", storage_options=s3.options), {"w": LARGE})


def test_debris_on_a_store_is_cleared_after_a_day(s3, monkeypatch):
    folder = resolve(s3.folder(), s3.options)
    debris = leases.take_lease(folder / "m", durable=True)[0].fresh_name()
    debris.write(b"part", durable=True)
    bundle.save(folder / "m", {"w": np.ones(2)})
    assert debris.exists()
    monkeypatch.setattr(leases, "LEASE_SECONDS", -60)
    bundle.save(folder / "m", {"w": np.ones(2)})
    assert not debris.exists()


def test_bad_credentials_are_not_taken_for_an_empty_folder(s3):
    with pytest.raises(PermissionError):
        bundle.CheckpointManager(s3.folder(), storage_options=s3.options | {"secret": "wrong"}).restore()


@pytest.mark.parametrize(
    ("url", "module", "extra"), [("s3://b/m", "s3fs", "s3"), ("gs://b/m", "gcsfs", "gcs")]
)
def test_the_missing_extra_is_named(url, module, extra):
    script = f"import sys; sys.modules[{module!r}] = None; from bundle._cli import main; main()"
    assert f"tensorbundle[{extra}]" in python("-c", script, "ls", url, exits=1).stderr
