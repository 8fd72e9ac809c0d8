import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bundle
from bundle._core import tiling
from bundle._core.checksum import crc32c, mask
from bundle._formats.bundle import entries, slice_key
from bundle._protos import bundle_pb as pb
from tests.support import handmade
from tests.support.oracles import takes_long
from tests.support.samples import (
    BUNDLE_DTYPES,
    DATA,
    assert_same,
    fingerprint,
    flip,
    posix_only,
    random_array,
    random_shape,
    save_sliced,
)
from tests.support.simulated import Simulated

A = np.arange(24, dtype=np.float32).reshape(4, 6)
integers = st.integers(-(2**63), 2**63 - 1)


@given(st.integers(0, 2**32), st.sampled_from(BUNDLE_DTYPES), st.sampled_from([16, 100, 1 << 19]))
def test_any_region_of_any_grid_equals_numpy_indexing(seed, name, read_size):
    rng, storage = np.random.default_rng(seed), Simulated()
    storage.read_size = read_size  # Small sizes send small tensors down the path of large ones.
    array = random_array(rng, name, random_shape(rng, ranks=(0, 1, 2, 3, 4)))
    save_sliced(storage / "m", {"t": array}, rng)
    with bundle.BundleReader(storage / "m") as reader:
        assert_same(reader["t"], array)
        assert_same(bundle.load(storage / "m"), {"t": array})
        streamed = [chunk.ravel() for chunk in reader._tensors.stream("t", int(rng.integers(1, 30)))]
        assert fingerprint(np.concatenate(streamed))[1:] == fingerprint(array.ravel())[1:]
        for _ in range(4):
            region = tuple(slice(*sorted(rng.integers(0, size + 1, 2))) for size in array.shape)
            expected = array[(*region, ...)]
            assert_same(reader.lookup_slice("t", region), expected)
            out = np.empty(expected.shape[::-1], array.dtype).T
            assert reader.lookup_slice("t", region, out=out) is out
            assert_same(out, expected)


def test_rank_above_eight(here):
    array = random_array(np.random.default_rng(0), "float16", (2,) * 10)
    save_sliced("m", {"t": array}, np.random.default_rng(1))
    assert len(bundle.open("m").info("t").slices) > 1
    assert_same(bundle.open("m").lookup_slice("t", np.s_[1, ..., -1:]), array[1, ..., -1:])


@given(integers, integers)
def test_slice_keys_sort_as_their_numbers(a, b):
    first, second = (slice_key.tail(((n, 1),)) for n in (a, b))
    assert (first < second, first == second) == (a < b, a == b)


@given(st.binary(max_size=4), st.binary(max_size=4))
def test_slice_keys_sort_as_their_names(a, b):
    assert (slice_key.head(a) < slice_key.head(b)) == (a < b)
    assert a == b or not slice_key.head(b).startswith(slice_key.head(a))


def test_it_is_a_mapping_in_byte_order(here):
    keys = ["b", "é", "\0hidden?", "a/x", "\udcff", "a"]
    save_sliced("m", dict.fromkeys(keys, A), np.random.default_rng(0))
    with bundle.BundleReader("m") as reader:
        assert "\0hidden?" in reader and "" not in reader and 3 not in reader and reader.get("z") is None
        assert list(reader) == ["\0hidden?", "a", "a/x", "b", "é", "\udcff"] and len(reader) == 6
        info = reader.info("b")
        assert (info.dtype, info.shape, info.nbytes) == (np.float32, (4, 6), 96)
    with pytest.raises(ValueError, match="closed"):
        reader["b"]


@pytest.mark.parametrize(("asked", "offered"), [("emb/part_0", "'emb'"), ("dense/kernal", "'dense/kernel'")])
def test_a_missing_key_offers_the_nearest(here, asked, offered):
    bundle.save("m", dict.fromkeys(["emb", "dense/kernel", "zzz"], A))
    with pytest.raises(KeyError, match=offered) as raised:
        bundle.open("m")[asked]
    assert isinstance(raised.value, bundle.TensorNotFoundError) and "zzz" not in str(raised.value)


def test_bad_arguments(here):
    bundle.save("m", {"a": A})
    reader = bundle.BundleReader("m")
    for out in (np.empty((4, 6)), np.empty((6, 4), np.float32), np.broadcast_to(A, A.shape)):
        with pytest.raises(ValueError, match="'a'"):
            reader.lookup("a", out=out)
    for region in (np.s_[:5], np.s_[::2], np.s_[:, :, :], 4):
        with pytest.raises(bundle.SliceError, match="'a'"):
            reader.lookup_slice("a", region)


@posix_only
def test_mapped_arrays_are_verified_views_that_outlive_an_overwrite(here):
    bundle.save("m", {"odd": np.ones(3, np.int8), "a": A, "empty": A[:0]})
    with bundle.BundleReader("m", mmap=True) as reader:
        array, rows = reader["a"], reader.lookup_slice("a", np.s_[1:3])
        assert np.shares_memory(array, rows) and not array.flags.writeable and reader["empty"].shape == (0, 6)
    bundle.save("m", {"a": A + 1})
    assert_same(array, A)
    flip("m" + DATA, 5)
    with pytest.raises(bundle.CorruptError, match="'a'"):
        bundle.BundleReader("m", mmap=True)["a"]
    assert bundle.BundleReader("m", verify=False)["a"].shape == A.shape


def test_threads_share_a_reader(here):
    tensors = {f"t{n}": np.arange(n * 3000.0) for n in range(40)}
    bundle.save("m", tensors, max_shard_size=400_000, durable=False)
    with bundle.BundleReader("m") as reader, ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda key: np.array_equal(reader[key], tensors[key]), list(tensors) * 5))


def test_a_pickle_opens_only_the_version_that_it_was_made_from(here):
    bundle.save("m", {"a": A})
    pickled = pickle.dumps(bundle.open("m"))
    assert_same(pickle.loads(pickled)["a"], A)
    bundle.save("m", {"a": A, "b": A})
    with pytest.raises(bundle.BundleError, match="overwritten"):
        pickle.loads(pickled)


def test_big_endian(here):
    tensors = {"f": A, "c": A * (1 + 2j), "big": np.arange(400_000), "s": np.array([b"ab", b""], object)}
    table, data = {b"": entries.encode_header(1, big_endian=True)}, b""
    for key, array in tensors.items():
        if key == "s":
            lengths = np.array([2, 0], ">u4").tobytes()
            checksum = mask(crc32c(lengths)).to_bytes(4, "big")
            payload, covered = b"\2\0" + checksum + b"ab", lengths + checksum + b"ab"
        else:
            payload = covered = array.byteswap().tobytes()
        place = {"offset": len(data), "size": len(payload), "crc32c": mask(crc32c(covered))}
        table[key.encode()] = handmade.entry(
            "string" if key == "s" else array.dtype.name, array.shape, **place
        )
        data += payload
    handmade.write_index("m", table)
    Path("m" + DATA).write_bytes(data)
    bundle.save("copy", bundle.open("m"))
    for source in (bundle.load("m"), bundle.BundleReader("m", mmap=True), bundle.load("copy")):
        assert_same(source, tensors)
    with pytest.raises(bundle.UnsupportedError, match="byte order"):
        bundle.merge(["m", "copy"], "merged")


@pytest.mark.parametrize(
    ("version", "accepted"),
    [
        ({}, True),
        ({"producer": 99}, True),
        ({"producer": -1}, False),
        ({"min_consumer": 2}, False),
        ({"bad_consumers": [1]}, False),
    ],
)
def test_the_version_check(here, version, accepted):
    bundle.save("m", {"a": A})
    handmade.edit_entry("m", b"", version=pb.Version(**version))
    if accepted:
        assert_same(bundle.load("m"), {"a": A})
    else:
        with pytest.raises(bundle.UnsupportedError, match="version"):
            bundle.load("m")


def test_only_reads_that_touch_a_gap_fail(here):
    with bundle.BundleWriter("m") as writer:
        writer.add_slice("w", A.shape, np.s_[:3], A[:3])
    assert_same(bundle.open("m").lookup_slice("w", np.s_[1:3]), A[1:3])
    with pytest.raises(bundle.SliceError, match=r"'w' covers \[3:4, 0:6\]"):
        bundle.load("m")


@takes_long
def test_coverage_of_100_000_slices_is_not_quadratic(here, monkeypatch):
    comparisons, intersect = [0], tiling.intersect

    def counting(left, right):
        comparisons[0] += 1
        return intersect(left, right)

    monkeypatch.setattr(tiling, "intersect", counting)
    array = np.arange(100_000, dtype=np.int32).reshape(400, 250)
    with bundle.BundleWriter("p", durable=False) as writer:
        for at in np.random.default_rng(0).permutation(array.size).tolist():
            writer.add_slice("w", array.shape, divmod(at, 250), array[divmod(at, 250)])
    bundle.merge(["p"], "m", durable=False)
    assert_same(bundle.load("m"), {"w": array})
    assert comparisons[0] < 20 * array.size
