"""What holds on S3, GCS and Azure alike."""

import gc
import json
import os
import tempfile
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import bundle
from bundle._core.errors import ConflictError
from bundle._storage import resolve
from tests.support.samples import assert_same, fingerprint, posix_only, python
from tests.support.simulated import Simulated

LARGE = np.arange(3 << 20, dtype=np.float64)


@pytest.fixture(params=["s3", "gcs", "azure"])
def store(request):
    return request.getfixturevalue(f"{request.param}_server")


def test_every_verb_and_the_manager(store, cli, here):
    folder, options, w = store.folder(), {"storage_options": store.options}, np.arange(24.0).reshape(4, 6)
    for worker in range(2):
        with bundle.BundleWriter(f"{folder}/parts/{worker}", **options) as writer:
            writer.add_slice("w", w.shape, np.s_[2 * worker : 2 * worker + 2], w[2 * worker :][:2])
    with bundle.CheckpointManager(f"{folder}/run", max_to_keep=2, incremental=True, **options) as manager:
        for step in range(5):
            manager.save(step, {"w": w + step, "frozen": np.ones(5000)}, {"loss": step})
        assert manager.steps() == [3, 4] and manager.restore().state["w"][0, 0] == 4
    for line in (
        "merge @/parts/0 @/parts/1 -o @/a --move",
        "convert @/a -o @/a.pt",
        "convert @/a -o @/a --force --max-shard-size 48",
        "convert @/a -o @/model/",
        "combine @/a.pt @/model --method slerp -o @/b.safetensors",
        "average @/run --last 2 -o @/mean --include w",
        "diff @/a @/b.safetensors",
        "verify @/a @/run @/model",
        "ls @/mean",
    ):
        cli(*line.replace("@", folder).split(), *store.flags)
    assert json.loads(cli("show", f"{folder}/mean", "w", "--json", *store.flags).stdout)["min"] == 3.5
    steps = json.loads(cli("steps", f"{folder}/run", "--json", *store.flags).stdout)["steps"]
    assert [(row["step"], row["metrics"], bool(row["time"])) for row in steps] == [
        (n, {"loss": n}, True) for n in (3, 4)
    ]
    assert resolve(f"{folder}/parts", store.options).names() == []


def test_an_upload_takes_bounded_memory_and_no_local_disk(store, monkeypatch):
    monkeypatch.setattr(tempfile, "mkdtemp", None)
    prefix, state = f"{store.folder()}/m", dict.fromkeys("abcdef", LARGE)
    tracemalloc.start()
    bundle.save(prefix, state, storage_options=store.options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 110 << 20 < 6 * LARGE.nbytes
    assert_same(bundle.open(prefix, storage_options=store.options)["f"], LARGE)


def test_an_abandoned_upload_publishes_nothing(store):
    folder = resolve(store.folder(), store.options)
    writer = bundle.BundleWriter(folder / "m")
    writer.add("a", LARGE), writer.add("b", LARGE)
    del writer
    gc.collect()
    assert folder.names() == []
    if store.protocol == "s3":
        uploads = store.filesystem.call_s3("list_multipart_uploads", Bucket="bucket").get("Uploads", [])
        assert not any(folder.name in upload["Key"] for upload in uploads)


@posix_only
def test_a_reader_works_in_a_forked_child(store):
    script = f"""
import os, numpy, bundle
bundle.save(prefix := {store.folder() + "/m"!r}, {{"w": numpy.ones(3)}}, storage_options={store.options!r})
reader = bundle.open(prefix, storage_options={store.options!r})
if not (child := os.fork()):
    print(reader["w"].sum(), flush=True)
    os._exit(0)
os.waitpid(child, 0)
"""
    assert python("-c", script).stdout == "3.0\n"


@pytest.mark.parametrize("server", ["s3", "azure"])
def test_close_races_leave_one_whole_bundle(server, request):
    store = request.getfixturevalue(f"{server}_server")
    folder, losses = resolve(store.folder(), store.options), 0
    for race in range(int(os.environ.get("TENSORBUNDLE_RACES", 24))):
        prefix, barrier = folder / str(race // 3) / "m", threading.Barrier(2)

        def save(value, prefix=prefix, barrier=barrier, race=race):
            barrier.wait()
            try:
                bundle.save(
                    prefix, {"w": np.full(500, value)}, max_shard_size=2000 if race % 4 == 3 else None
                )
            except ConflictError as error:
                assert "another writer" in str(error) and "/m." in str(error)
                return None
            return value

        with ThreadPoolExecutor(2) as pool:
            winners = set(pool.map(save, (2 * race + 1, 2 * race + 2)))
        losses += None in winners
        assert set(bundle.load(prefix)["w"].tolist()) < winners
    assert losses


@pytest.mark.parametrize("sizes", [(None, None), (16, 16), (None, 16)], ids=str)
@pytest.mark.parametrize("values", [(None, 1, 2), (0, 1, 2), (0, 1, 0), (None, 1, 1)], ids=str)
def test_any_two_interleaved_writers_leave_one_whole_bundle(values, sizes):
    """The second writer begins at each call of the first's, and pauses at each of its own until that ends."""
    old, *states = ({"w": np.full(4, float(v))} if v is not None else None for v in values)
    start = Simulated(kind="store")
    if old:
        bundle.save(start / "m", old, max_shard_size=sizes[0])
    begins, pause_at, tried = 0, 0, 0
    while True:
        storage, counts, won = Simulated(start.image(), "store"), [0, 0], []
        paused, resume = threading.Event(), threading.Event()

        def save(who, storage=storage, won=won, paused=paused):
            try:
                bundle.save(storage / "m", states[who], max_shard_size=sizes[who])
                won.append(fingerprint(states[who]))
            except ConflictError:
                pass
            finally:
                paused.set()

        second = threading.Thread(target=save, args=(1,))

        def on_call(name, at=(begins, pause_at), counts=counts, second=second, paused=paused, resume=resume):
            if name in ("names", "finish", "clone", "remove", "version"):
                who = threading.current_thread() is second
                counts[who] += 1
                if counts[who] == at[who] + 1:
                    (paused.set if who else second.start)()
                    (resume if who else paused).wait()

        storage.on_call = on_call
        save(0)
        resume.set()
        if counts[0] <= begins:
            break
        second.join()
        storage.on_call, tried = lambda _: None, tried + 1
        assert fingerprint(bundle.load(storage / "m")) in won, (begins, pause_at)
        begins, pause_at = (begins, pause_at + 1) if counts[1] > pause_at else (begins + 1, 0)
    assert tried > 10


@pytest.mark.parametrize("ending", ["success", "failed"])
def test_a_copy_on_azure_is_waited_for(azure_server, monkeypatch, ending):
    from azure.storage.blob.aio import BlobClient

    start, look, pending = BlobClient.start_copy_from_url, BlobClient.get_blob_properties, {}

    async def begin(blob, url, **options):
        pending[blob.url] = [url, 2]
        return await blob.upload_blob(b"", overwrite=True, **options)

    async def progress(blob, **options):
        if (copy := pending.get(blob.url)) and not copy[1] and ending == "success":
            await start(blob, pending.pop(blob.url)[0])
        found = await look(blob, **options)
        if blob.url in pending:
            found.copy.status, copy[1] = "pending" if copy[1] else ending, max(0, copy[1] - 1)
        return found

    prefix = resolve(f"{azure_server.folder()}/m", azure_server.options)
    bundle.save(prefix, {"w": np.zeros(9)})
    monkeypatch.setattr(BlobClient, "start_copy_from_url", begin)
    monkeypatch.setattr(BlobClient, "get_blob_properties", progress)
    if ending == "success":
        bundle.save(prefix, {"w": np.ones(9)})
    else:
        with pytest.warns(bundle.Notice, match="spare names.*ended as failed"):
            bundle.save(prefix, {"w": np.ones(9)})
    assert_same(bundle.load(prefix), {"w": np.ones(9)})


@pytest.mark.parametrize("url", ["simplecache::s3://b/m", "s3://b/m?versionId=3", "az://b/x?", "az://b/x#1"])
def test_a_url_that_would_be_misread_is_refused(here, url):
    with pytest.raises(ValueError, match=r"chains|cannot hold"):
        bundle.save(url, {"w": np.ones(1)})
    assert not list(here.iterdir())


def test_every_upload_of_a_bundle_to_gcs_has_a_precondition(gcs_server, monkeypatch):
    from gcsfs.core import GCSFileSystem

    conditions, call = [], GCSFileSystem._call

    async def recorded(self, method, path, *arguments, **options):
        if "uploadType" in options:
            conditions.append("ifGenerationMatch" in options or "ifGenerationMatch" in path)
        return await call(self, method, path, *arguments, **options)

    monkeypatch.setattr(GCSFileSystem, "_call", recorded)
    bundle.save(resolve(f"{gcs_server.folder()}/m", gcs_server.options), {"w": np.ones(4)})
    assert conditions == [True, True]


def test_an_index_that_is_replaced_while_a_writer_identifies_it_is_still_a_bundles():
    storage = Simulated(kind="store")
    bundle.save(storage / "m", {"w": np.zeros(1)})

    def overtake(name):
        if name == "read":
            storage.on_call = lambda _: None
            bundle.save(storage / "m", {"w": np.ones(2)})

    storage.on_call = overtake
    bundle.save(storage / "m", {"w": np.full(3, 2.0)})
    assert bundle.load(storage / "m")["w"].tolist() == [2, 2, 2]
