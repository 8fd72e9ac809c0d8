import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import bundle
from bundle._formats.bundle import entries
from tests.support import handmade
from tests.support.samples import DATA, assert_same, fingerprint, flip, random_array, save_sliced
from tests.support.simulated import Simulated

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"
TENSORS = {
    "floats": np.arange(6.0).reshape(2, 3),
    "strings": np.array([b"ab", b"", b"c"], object),
    "variants": random_array(np.random.default_rng(3), "variant", (1,)),
}


def damaged_copies(data):
    yield from (data[:size] for size in range(len(data)))
    for at in range(len(data)):
        for bit in range(8):
            yield data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :]


@pytest.mark.parametrize("suffix", [".index", DATA])
def test_no_flip_or_cut_gives_a_wrong_value(suffix):
    storage = Simulated()
    save_sliced(storage / "m", TENSORS, np.random.default_rng(1))
    image, harmless = storage.image(), 0
    for data in damaged_copies(image["/m" + suffix]):
        try:
            loaded = bundle.load(Simulated(image | {"/m" + suffix: data}) / "m")
        except bundle.CorruptError as error:
            assert "/m" + suffix in str(error)
            assert suffix == ".index" or any(repr(key) in str(error) for key in TENSORS)
        else:
            assert fingerprint(loaded) == fingerprint(TENSORS)
            harmless += 1
    # Only the footer's padding and the empty metaindex block mean nothing.
    assert harmless <= (8 * (40 + 13) if suffix == ".index" else 0)


@pytest.mark.parametrize("position", [0, 3_000_000, -1])
def test_every_way_of_reading_a_large_tensor_is_verified(here, position):
    bundle.save("m", {"w": np.zeros((1000, 1000))})
    flip("m" + DATA, position)
    source = bundle.open("m")
    for read in (
        lambda: source["w"],
        lambda: source.lookup_slice("w", np.s_[500:501]),
        lambda: bundle.save("copy", source),
        lambda: bundle.save("copy", bundle.ops.select(bundle.BundleReader("m", verify=False))),
        lambda: bundle.save("copy", source, max_shard_size=1 << 20),
        lambda: bundle.save("copy.pt", bundle.ops.cast(source, "float32")),
        lambda: bundle.save("copy.safetensors", bundle.ops.average([source, source])),
        lambda: bundle.ops.diff(source, source),
    ):
        with pytest.raises(bundle.CorruptError, match="'w' fails its checksum"):
            read()
    assert sorted(os.listdir()) == ["m" + DATA, "m.index"]


def test_verify_reports_every_bad_tensor_and_the_rest_stay_readable(here):
    tensors = {f"t{n}": np.full(10, n) for n in range(8)}
    bundle.save("m", tensors)
    flip("m" + DATA, 80)
    flip("m" + DATA, 400)
    os.truncate("m" + DATA, 600)
    report = bundle.ops.verify("m")
    assert not report.ok and list(report.bad_tensors) == ["t1", "t5", "t7"] and not report.notes
    for key in tensors.keys() - report.bad_tensors:
        assert_same(bundle.open("m")[key], tensors[key])


def test_damage_among_many_small_tensors(here):
    bundle.save("m", {f"t{n}": np.full(10, n) for n in range(500)})
    flip("m" + DATA, 80 * 321)
    with pytest.raises(bundle.CorruptError, match="'t321' fails"):
        bundle.load("m")
    os.truncate("m" + DATA, 80 * 300)
    with pytest.raises(bundle.CorruptError, match="'t300' needs"):
        bundle.load("m")


def test_a_damaged_index_block_hides_only_its_own_tensors(here):
    bundle.save("m", {f"t{n:03}": np.full(2, n) for n in range(200)})
    handmade.write_index("m", handmade.records("m"), block_size=500)
    flip("m.index", 2000)
    report = bundle.ops.verify("m")
    assert len(report.problems) == 1 and 170 < report.tensors < 200 and not report.bad_tensors
    assert bundle.open("m")["t199"].tolist() == [199, 199]


def test_the_index_of_one_step_with_the_data_of_another(here):
    for step in (1, 2):
        bundle.save(f"m-{step}", {"same": np.ones(3), **{f"t{n}": np.full(3, n + step) for n in range(4)}})
    os.replace("m-1" + DATA, "m-2" + DATA)
    report = bundle.ops.verify("m-2")
    assert list(report.bad_tensors) == ["t0", "t1", "t2", "t3"] and "mismatched" in report.notes[0]


@pytest.mark.parametrize("size", [2, 2000])
@pytest.mark.parametrize("name", ["m.index", "m" + DATA, "m.pt", "m.safetensors"])
def test_a_git_lfs_pointer_is_named(here, name, size):
    path = "m" if name.endswith(("index", DATA)) else name
    bundle.save(path, {"w": np.ones(size)})
    Path(name).write_bytes(POINTER)
    with pytest.raises(bundle.CorruptError, match=rf"{name}: .*pointer.*git lfs pull"):
        bundle.load(path)


@pytest.mark.parametrize(
    "entry",
    [
        handmade.entry("float32", (1 << 40,), size=4 << 40),
        handmade.entry("float32", (1 << 40,), size=8),
        handmade.entry("float32", (1 << 40, 1 << 40, 0)),
        handmade.entry("float32", (-2,), size=-8),
        handmade.entry("float32", (1,) * 100, size=4),
        handmade.entry("float32", (2,), size=8, offset=-4),
        handmade.entry("float32", (2,), size=8, shard_id=1),
        handmade.entry("string", (1 << 40,), size=8),
        handmade.entry("string", (1,), size=1 << 40),
        handmade.entry("variant", (1 << 30,), size=8),
        handmade.entry("float32", (1 << 40,), slices=[entries.encode_slice(((0, 1 << 39),))]),
        b"\xff\xff\xff",
    ],
)
def test_a_lying_entry_is_refused_before_anything_is_allocated(here, entry):
    bundle.save("m", {"ok": np.ones(1)})
    handmade.write_index("m", handmade.records("m") | {b"w": entry})
    tracemalloc.start()
    with pytest.raises(bundle.CorruptError, match="'w'"):
        bundle.load("m")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20 and list(bundle.ops.verify("m").bad_tensors) == ["w"]


def test_entries_cannot_multiply_one_run_of_bytes(here):
    bundle.save("m", {"w": np.ones(1 << 18)})
    table = handmade.records("m")
    handmade.write_index("m", table | {b"w%d" % n: table[b"w"] for n in range(1000)})
    with pytest.raises(bundle.UnsupportedError, match="past the limit"):
        bundle.load("m")
    assert bundle.open("m")["w7"].all() and bundle.ops.verify("m").ok
