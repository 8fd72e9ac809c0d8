"""Real processes: killed, interrupted, out of space, and racing."""

import os
import signal
import time

import numpy as np
import pytest

import bundle
from tests.support.oracles import takes_long
from tests.support.samples import DATA, files, posix_only, python, start_python

WRITER = """
import sys, numpy as np, bundle
first, shard_size, count = map(int, sys.argv[1:])
for version in range(first, first + count):
    state = {f"w{n}": np.full(1 << 16, version) for n in range(12)}
    bundle.save("m", state, max_shard_size=shard_size or None, durable=version % 2 == 0)
    print(version, flush=True)
"""


def version_in(tensors):
    assert len(tensors) == 12
    (version,) = {int(value) for array in tensors.values() for value in (array.min(), array.max())}
    return version


@pytest.mark.parametrize("shard_size", [0, 1 << 20])
@pytest.mark.parametrize("how", ["kill", pytest.param("ctrl-c", marks=posix_only)])
def test_a_stopped_writer_leaves_a_whole_version(here, how, shard_size):
    for delay in np.random.default_rng(0).uniform(0, 0.03, 5):
        with start_python("-c", WRITER, 0, shard_size, 10**6) as writer:
            reported = [writer.stdout.readline()]
            time.sleep(delay)
            writer.kill() if how == "kill" else writer.send_signal(signal.SIGINT)
            reported += writer.stdout.readlines()
        assert version_in(bundle.load(here)) - int(reported[-1]) in (0, 1)
    bundle.save("m", {"w": np.zeros(1)})
    assert sorted(os.listdir()) == ["m" + DATA, "m.index"]


def test_debris_is_no_checkpoint_and_a_live_writer_is_spared(here):
    script = """
import bundle, numpy
writer = bundle.BundleWriter("dead")
writer.add("a", numpy.zeros(1 << 20))
print(flush=True)
input()
"""
    with start_python("-c", script, stdin=-1) as dead:
        dead.stdout.readline()
        dead.kill()
    debris = set(os.listdir())
    with pytest.raises(FileNotFoundError):
        bundle.load(here)
    with bundle.BundleWriter("m") as live:
        live.add("a", np.ones(1 << 20))
        python("-c", "import bundle, numpy; bundle.save('m', {'b': numpy.zeros(1)})")
    assert debris and sorted(os.listdir()) == ["m" + DATA, "m.index"]
    assert bundle.load("m")["a"].sum() == 1 << 20


@posix_only
def test_a_full_disk_leaves_the_old_bundle_and_no_litter(here):
    bundle.save("m", {"w": np.ones(4)})
    before = files(here)
    script = """
import resource, numpy as np, bundle, pytest
resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
writer = bundle.BundleWriter("m")
with pytest.raises(OSError, match="too large"):
    writer.add("w", np.ones(1 << 20))
assert isinstance(writer.status, OSError)
with pytest.raises(OSError):
    writer.finish()
"""
    python("-c", script)
    assert files(here) == before


def test_racing_writers_and_readers_see_whole_versions(here):
    python("-c", WRITER, 0, 0, 1)
    writers = [start_python("-c", WRITER, 1000 * n, size, 40) for n, size in enumerate((0, 0, 1 << 19), 1)]
    seen = set()
    # On Windows, another process's reader would make the writers fail.
    while os.name != "nt" and any(writer.poll() is None for writer in writers):
        try:
            with bundle.BundleReader("m", mmap=len(seen) % 2 == 0, verify=False) as reader:
                seen.add(version_in(dict(reader)))
        except bundle.BundleError as error:
            assert "overwritten" in str(error)
    assert [writer.communicate() and writer.returncode for writer in writers] == [0, 0, 0]
    assert len(seen) != 1 and (seen or os.name == "nt") and version_in(bundle.load("m")) in (1039, 2039, 3039)
    assert len(os.listdir()) in (2, 13)


@posix_only
@takes_long
def test_thousands_of_shards_under_256_open_files(here):
    script = """
import resource, numpy as np, bundle
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
w = np.arange(2000.0)
for n in range(2000):
    with bundle.BundleWriter(f"parts/{n // 50}/{n}", durable=False) as writer:
        writer.add_slice("w", w.shape, np.s_[n : n + 1], w[n : n + 1])
bundle.merge([f"parts/{n // 50}/{n}" for n in range(2000)], "m", durable=False, move=True)
assert (bundle.load("m")["w"] == w).all() and bundle.ops.verify("m").ok
with bundle.BundleReader("m", mmap=True) as reader:
    assert [reader.lookup_slice("w", n) for n in range(2000)] == list(w)
bundle.save("m", bundle.ops.average(["m", "m"]), max_shard_size=8, durable=False)
print(len(bundle.open("m").info("w").slices))
"""
    assert python("-c", script).stdout == "2000\n"
