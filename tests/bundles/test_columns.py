"""Many entries go through in columns. That must give what one entry at a time does, errors included."""

import os
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import bundle
from bundle._core.checksum import CRC32C
from bundle._core.ragged import Ragged
from bundle._formats.bundle.table import Table, block, build_table, read_all
from bundle._protos import bundle_pb as pb
from tests.support import handmade
from tests.support.samples import DATA, assert_same, flip, random_array, random_shape, save_sliced
from tests.support.simulated import Simulated

DTYPES = ["float32", "bfloat16", "int8", "complex128", "bool", "string"]


def many(rng, count=300, dtypes=DTYPES):
    ends = ["", "/w", "\0", "é", "\udcff", "/" + "x" * 200]
    return {
        f"layer_{n}{ends[rng.integers(len(ends))]}": random_array(
            rng, rng.choice(dtypes), random_shape(rng, 1)
        )
        for n in rng.permutation(count)
    }


def outcome(job):
    try:
        return job()
    except (bundle.BundleError, FileNotFoundError) as error:
        return type(error)


def one_by_one(prefix, key):
    return outcome(lambda: bundle.BundleReader(prefix).lookup_slice(key, ()))


@pytest.mark.parametrize("longest", [3, 255, 600])
def test_runs_sort_and_group_as_bytes_do(longest):
    rng = np.random.default_rng(longest)
    runs = [bytes(rng.choice([0, 1, 255], rng.choice([0, 1, 2, longest])).tolist()) for _ in range(500)]
    ragged = Ragged.of(runs)
    assert ragged[ragged.sortable().argsort()].tolist() == sorted(runs)
    found, numbers = ragged.distinct()
    assert [found[number] for number in numbers] == runs and len(found) == len(set(runs))


@pytest.mark.parametrize("seed", range(4))
def test_blocks_decode_alike_together_and_one_by_one(seed):
    rng = np.random.default_rng(seed)
    records = {b"k%d" % n + bytes(rng.integers(4)): rng.bytes(rng.choice([0, 9, 200])) for n in range(900)}
    table = Table((Simulated({"/t": build_table(records, 9000)}) / "t").open())
    assert block.decode_all(table._blocks()) and read_all([table, table])[1].tolist() == [900, 900]
    assert list(table.records().items()) == sorted(records.items())
    original, agreed = table._blocks()[0].data, 0
    for _ in range(300):
        data = bytearray(original)
        data[rng.integers(-40, 200)] = rng.integers(256)
        with suppress(ValueError):
            if found := block.decode_all([damaged := block.Block(bytes(data))]):
                keys, values = damaged._decode(0, damaged._end)
                assert (found[0].keys.tolist(), found[0].values.tolist()) == (keys, values)
                agreed += 1
    assert agreed > 50


@pytest.mark.parametrize("seed", range(6))
def test_every_way_to_read_many_agrees(here, seed):
    rng = np.random.default_rng(seed)
    tensors = dict(sorted(many(rng).items(), key=lambda item: item[0].encode(errors="surrogateescape")))
    save_sliced("m", tensors, rng) if seed % 2 else bundle.save(
        "m", tensors, max_shard_size=2000, split_any_dtype=True
    )
    assert_same(bundle.load("m"), tensors)
    assert_same(bundle.load("m", into={key: np.zeros_like(own) for key, own in tensors.items()}), tensors)
    assert_same(dict(bundle.BundleReader("m")), tensors)
    bundle.save("copy", bundle.open("m")), bundle.merge(["m"], "merged")
    assert_same([bundle.load("copy"), bundle.load("merged")], [tensors, tensors])


def write_parts(tensors, count, axis):
    for part in range(count):
        with bundle.BundleWriter(f"parts/{part}", durable=False) as writer:
            for key, array in tensors.items():
                edges = np.linspace(0, array.shape[axis], count + 1).astype(int)
                region = (*[slice(None)] * axis, slice(edges[part], edges[part + 1]))
                writer.add_slice(key, array.shape, region, array[region])
    return [f"parts/{part}" for part in range(count)]


def matrices(rng, count=120):
    return {f"t{n}/w": rng.random((rng.integers(5, 200), rng.integers(5, 9)), "f4") for n in range(count)}


@pytest.mark.parametrize("axis", [0, 1])
def test_a_merge_of_many_slices_is_tensorflows(here, tf, axis):
    parts = write_parts(tensors := matrices(np.random.default_rng(axis)), 5, axis)[::-1]
    bundle.merge(parts, "ours")
    tf.raw_ops.MergeV2Checkpoints(
        checkpoint_prefixes=parts, destination_prefix="theirs", delete_old_dirs=False
    )
    assert Path("ours.index").read_bytes() == Path("theirs.index").read_bytes()
    assert_same(bundle.load("ours"), dict(sorted(tensors.items())))


@pytest.mark.parametrize("seed", range(8))
def test_a_changed_entry_gives_what_it_gives_alone(here, seed):
    rng = np.random.default_rng(seed)
    bundle.merge(write_parts(tensors := matrices(rng, 60), 3, seed % 2), "m")
    table, key = handmade.records("m"), f"t{seed}/w"
    own = [name for name in table if key.encode() in name]
    for _ in range(40):
        value = bytearray(table[name := own[rng.integers(len(own))]])
        at = rng.integers(len(value))
        value[at] = rng.choice([rng.integers(256), (value[at] + 1) % 256, (value[at] - 1) % 256])
        handmade.write_index("m", table | {name: bytes(value)})
        alone = one_by_one("m", key)
        together = outcome(lambda: bundle.open("m")._tensors.read_whole(list(tensors))[seed])
        assert together is alone if isinstance(alone, type) else np.array_equal(together, alone)
        if outcome(lambda: bundle.merge(["m"], "again")) is None:
            again = one_by_one("again", key)
            assert again is alone if isinstance(alone, type) else np.array_equal(again, alone)


def test_entries_in_an_unusual_layout_are_read_and_merged(here):
    bundle.merge(write_parts(tensors := matrices(np.random.default_rng(0)), 2, 0), "m")
    table = handmade.records("m")
    for name in list(table)[1::7]:  # The dtype goes last, after a field that nobody knows.
        entry = pb.Entry.FromString(table[name])
        entry.ClearField("dtype")
        table[name] = entry.SerializeToString() + b"\x78\x01\x08\x01"
    handmade.write_index("m", table)
    bundle.merge(["m"], "merged")
    assert_same([bundle.load("m"), bundle.load("merged")], 2 * [dict(sorted(tensors.items()))])


def test_overlaps_among_many_slices_are_refused(here):
    tensors = matrices(np.random.default_rng(0))
    parts = write_parts(tensors, 2, 0)
    with bundle.BundleWriter("extra") as writer:
        writer.add_slice("t7/w", tensors["t7/w"].shape, np.s_[1:2], tensors["t7/w"][1:2])
    with pytest.raises(bundle.SliceError, match=r"'t7/w'.*overlaps"):
        bundle.merge([*parts, "extra"], "m", allow_missing=True)
    with pytest.raises(bundle.SliceError, match="no input covers"):
        bundle.merge(parts[:1], "m")


@pytest.mark.parametrize("harm", [lambda path: flip(path, 50_000), lambda path: os.truncate(path, 50_000)])
def test_damage_among_many_is_found_by_every_route(here, harm):
    bundle.save("m", tensors := matrices(np.random.default_rng(0)))
    harm(f"m{DATA}")
    for job in (
        lambda: bundle.load("m"),
        lambda: bundle.load("m", into={key: own.copy() for key, own in tensors.items()}),
        lambda: dict(bundle.open("m")),
        lambda: bundle.save("copy", bundle.open("m")),
        lambda: bundle.save("copy.safetensors", bundle.ops.cast("m", "float16")),
        lambda: bundle.ops.diff("m", tensors),
    ):
        with pytest.raises(bundle.CorruptError, match="tensor 't"):
            job()
    bad = bundle.ops.verify("m").bad_tensors
    assert bad and set(bad) == {key for key in tensors if isinstance(one_by_one("m", key), type)}


@pytest.mark.parametrize("width", [3, 300_000])
@pytest.mark.parametrize("options", [{}, {"block_checksums": True}, {"max_shard_size": 1 << 20}], ids=str)
def test_take_reads_what_it_needs_once_and_verifies_it(options, width):
    table, storage = np.arange(3_000_000, dtype="i4").reshape(-1, width), Simulated()
    bundle.save(storage / "m", {"t": table}, **options)
    source, rng, sizes = bundle.open(storage / "m"), np.random.default_rng(0), []
    file_type = type(storage.open("/m.index"))
    fill = file_type._fill
    with mock.patch.object(file_type, "_fill", lambda *given: sizes.append(len(given[2])) or fill(*given)):
        for count, most in ((2000 if width == 3 else 30, 1), (1, 0.3 if options else 1)):
            sizes.clear()
            rows = rng.integers(len(table), size=count)
            assert_same(source.take("t", rows), table[rows])
            assert sum(sizes) <= most * table.nbytes
    next(inode for path, inode in sorted(storage.files.items()) if ".data" in path).data[5] ^= 1
    with pytest.raises(bundle.CorruptError):
        source.take("t", [0])


def test_take_refuses_what_is_no_row():
    source = bundle.ops.select({"t": np.ones((3, 2)), "one": np.ones(())})
    for key, rows, error in (
        ("t", [3], bundle.SliceError),
        ("t", [-4], bundle.SliceError),
        ("t", [True], TypeError),
        ("one", [0], bundle.SliceError),
    ):
        with pytest.raises(error):
            source.take(key, rows)


@pytest.mark.parametrize("blocks", [False, True])
def test_a_mapped_reader_verifies_a_piece_once(here, blocks):
    bundle.save("m", {"t": (table := np.arange(1 << 20).reshape(-1, 64))}, block_checksums=blocks)
    reader, sizes = bundle.BundleReader("m", mmap=True), []
    counting = CRC32C._replace(update=lambda data, *crc: sizes.append(len(data)) or CRC32C.update(data, *crc))
    with mock.patch("bundle._formats.bundle.reader.CRC32C", counting):
        for row in range(0, len(table), 97):
            assert reader.lookup_slice("t", row)[0] == 64 * row
        assert_same(reader["t"].copy(), table)
    assert sum(sizes) == table.nbytes
