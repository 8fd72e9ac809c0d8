import os
import tracemalloc

import numpy as np
import pytest

import bundle
from bundle._protos import bundle_pb as pb
from tests.support import handmade
from tests.support.oracles import takes_long
from tests.support.samples import BUNDLE_DTYPES, DATA, assert_same, files, random_array

A = np.arange(24, dtype=np.float32).reshape(4, 6)


def test_the_smallest_bundle_has_tensorflows_bytes(here):
    bundle.save("m", {"a": np.float32(1)})
    index = (
        "000006 08011a020801 00010b 61 0801 1200 2804 3581a5da2b 00000000 01000000 00 74ef79b2"
        "00000000 01000000 00 c0f2a1b0 000102 62 0020 00000000 01000000 00 30d3691c 2508 320e"
    )
    expected = bytes.fromhex(index + "00" * 36 + "57fb808b247547db")
    assert files(here) == {"m" + DATA: bytes.fromhex("0000803f"), "m.index": expected}


@pytest.mark.parametrize("name", BUNDLE_DTYPES)
def test_every_dtype_round_trips_and_keeps_its_type_through_a_copy(here, name):
    rng = np.random.default_rng(0)
    tensors = {str(shape): random_array(rng, name, shape) for shape in [(), (0,), (2, 0), (3, 5)]}
    bundle.save("m", tensors)
    assert_same(bundle.load("m"), tensors)
    bundle.save("lazy", bundle.open("m"))
    bundle.save("eager", bundle.load("m"))
    for copy in ("lazy", "eager"):
        assert_same(bundle.load(copy), tensors)
        assert bundle.open(copy).info("()").dtype_name == name


@pytest.mark.parametrize("base", [A, np.arange(600_000.0).reshape(1000, 600)], ids=["small", "large"])
def test_any_strides_and_byte_order(here, base):
    swapped = base.astype(base.dtype.newbyteorder(">"))
    views = [
        base.T,
        base[::-1],
        base[:, ::2],
        np.broadcast_to(base[0], base.shape),
        swapped,
        swapped.T,
        base,
        base,
    ]
    bundle.save("m", {str(n): view for n, view in enumerate(views)})
    assert_same(bundle.load("m"), {str(n): view.astype(base.dtype) for n, view in enumerate(views)})


def test_text_is_stored_as_utf_8(here):
    with bundle.BundleWriter("m") as writer:
        writer.add("array", np.array(["é", ""]))
        writer.add("bytes", b"ends in zero\0")
    assert {k: v.tolist() for k, v in bundle.load("m").items()} == {
        "array": ["é".encode(), b""],
        "bytes": b"ends in zero\0",
    }


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda w: w.add("", A), ValueError),
        (lambda w: w.add("whole", A), ValueError),
        (lambda w: w.add("w", A), bundle.SliceError),
        (lambda w: w.add("new", np.array(["2026-01-01"], "M8[D]")), TypeError),
        (lambda w: w.add("new", np.array([1, None])), bundle.UnsupportedError),
        (lambda w: w.add("new", np.ma.array([1, 2], mask=[0, 1])), TypeError),
        (lambda w: w.add_slice("whole", (4, 6), np.s_[:2], A[:2]), bundle.SliceError),
        (lambda w: w.add_slice("w", (4, 6), np.s_[3:5], A[:2]), bundle.SliceError),
        (lambda w: w.add_slice("w", (4, 6), np.s_[1:3], A[:2]), bundle.SliceError),
        (lambda w: w.add_slice("w", (4, 6), np.s_[:], A), bundle.SliceError),
        (lambda w: w.add_slice("w", (4, 6), np.s_[2:4], A[:1]), bundle.SliceError),
        (lambda w: w.add_slice("w", (4, 6), np.s_[2:4:2], A[:1]), bundle.SliceError),
        (lambda w: w.add_slice("w", (5, 6), np.s_[2:4], A[2:]), bundle.SliceError),
        (lambda w: w.add_slice("w", (4, 6), np.s_[2:4], A[2:].astype(int)), bundle.SliceError),
    ],
)
def test_a_refused_call_names_its_key_and_leaves_no_trace(here, call, error):
    with bundle.BundleWriter("m") as writer:
        writer.add("whole", A)
        writer.add_slice("w", A.shape, np.s_[:2], A[:2])
        with pytest.raises(error, match=r"'(|whole|w|new)'"):
            call(writer)
        assert writer.status is None
        writer.add_slice("w", A.shape, np.s_[2:], A[2:])
    assert_same(bundle.load("m"), {"w": A, "whole": A})
    assert os.path.getsize("m" + DATA) == 2 * A.nbytes


def test_the_old_bundle_stays_until_finish(here):
    bundle.save("new/folders/m", {"a": A})
    before = files(here)
    with pytest.raises(RuntimeError), bundle.BundleWriter("new/folders/m") as writer:
        writer.add("b", np.zeros(1 << 20))
        assert list(bundle.load("new/folders/m")) == ["a"]
        raise RuntimeError
    assert files(here) == before
    with pytest.raises(ValueError, match="aborted"):
        writer.add("c", A)


def test_the_caller_may_reuse_an_array(here):
    with bundle.BundleWriter("m") as writer:
        for size in (4, 1 << 20):
            array = np.ones(size)
            writer.add(str(size), array)
            array[:] = 0
    assert all(array.all() for array in bundle.load("m").values())


def test_alignment(here):
    tensors = {"a": np.ones(3, np.int8), "s": np.array([b"xyz"], object), "b": np.ones(300_001), "c": A}
    with bundle.BundleWriter("m", alignment=64) as writer:
        for key, array in tensors.items():
            writer.add(key, array)
    assert all(pb.Entry.FromString(handmade.records("m")[key.encode()]).offset % 64 == 0 for key in tensors)
    assert os.path.getsize("m" + DATA) % 64 == 0
    assert_same(bundle.load("m"), tensors)


def test_the_output_does_not_depend_on_the_thread_count(here):
    rng = np.random.default_rng(0)
    tensors = [rng.random(size) for size in (5, 3_000_001, 0, 40_000, 700_000)]
    for threads in (1, 2, 7):
        with bundle.BundleWriter(f"{threads}/m", threads=threads) as writer:
            for number, array in enumerate(tensors):
                writer.add(str(number), array)
    assert files("1") == files("2") == files("7")


def test_memory_does_not_grow_with_the_data(here):
    array = np.ones(2 << 20)
    tracemalloc.start()
    with bundle.BundleWriter("m", durable=False) as writer:
        for number in range(64):
            writer.add(str(number), array)
    with bundle.BundleReader("m") as reader:
        reader.lookup("63", out=array)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    os.remove("m" + DATA)
    assert peak < array.nbytes / 4


@pytest.mark.parametrize("name", ["m", "m.pt"])
@takes_long
def test_a_tensor_over_2_gib(here, name):
    array = np.zeros((2 << 30) + 4099, np.uint8)
    marks = [0, (2 << 30) - 1, 2 << 30, len(array) - 1]
    array[marks] = 1
    bundle.save(name, {"big": array, "after": A}, durable=False)
    loaded = bundle.load(name)
    for path in here.iterdir():
        path.unlink()
    assert loaded["big"].shape == array.shape and np.flatnonzero(loaded["big"]).tolist() == marks
    assert_same(loaded["after"], A)
