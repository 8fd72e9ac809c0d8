"""What is added to TensorFlow's entries: block checksums, and bytes that two keys share."""

import json
import os

import numpy as np
import pytest

import bundle
from bundle._formats.bundle.table import Table, build_table
from bundle._protos import bundle_pb as pb
from bundle._storage import resolve
from bundle._storage.backends import local
from tests.support.samples import DATA, assert_same, files, flip

TABLE = np.arange(6 << 20, dtype=np.float32).reshape(-1, 768)


@pytest.fixture
def counts(monkeypatch):
    """The size of each read from a local file."""
    fill, sizes = local._LocalReadFile._fill, []
    monkeypatch.setattr(local._LocalReadFile, "_fill", lambda *given: sizes.append(fill(*given)) or sizes[-1])
    return sizes


def edit_index(prefix, change):
    records = Table(resolve(f"{prefix}.index").open()).records()
    change(records)
    resolve(f"{prefix}.index").remove()
    resolve(f"{prefix}.index").write(build_table(records), durable=False)


def write(how):
    if how == "writer":
        with bundle.BundleWriter("m", block_checksums=True, durable=False) as writer:
            writer.add("odd", np.zeros(3, np.uint8))
            writer.add("w", TABLE)
    elif how == "manager":
        bundle.CheckpointManager(".", blocking=True).save(1, {"w": TABLE})
    else:
        options = {"record": {}, "asked": {"block_checksums": True}}[how]
        bundle.save("m", {"w": TABLE} | ({} if options else {"step": 1}), durable=False, **options)


@pytest.mark.parametrize("how", ["writer", "manager", "record", "asked"])
def test_a_few_rows_cost_a_few_blocks_and_are_verified(here, counts, how):
    write(how)
    (data,) = here.glob("*.data-*")
    flip(data, 5000 * 768 * 4 + 100)
    source = bundle.open(".")
    assert_same(source.lookup_slice("w", np.s_[340:343]), TABLE[340:343])
    assert sum(counts) < 3 << 20
    for region in (np.s_[5000:5002], np.s_[:, 25], np.s_[...]):
        with pytest.raises(bundle.CorruptError, match="'w' fails its checksum"):
            source.lookup_slice("w", region)


def test_any_region_agrees_with_the_array(here):
    rng = np.random.default_rng(0)
    for shape in ((700_001,), (3, 501, 499), (100_003, 3)):
        array = rng.integers(0, 1 << 15, shape).astype(rng.choice(["i2", "f8"]))
        bundle.save(
            "m",
            {"w": array},
            block_checksums=True,
            durable=False,
            max_shard_size=rng.choice([1 << 20, 1 << 30]),
        )
        with bundle.open("m") as source:
            for _ in range(25):
                region = tuple(slice(*sorted(rng.integers(0, size + 1, 2))) for size in shape)
                assert_same(source.lookup_slice("w", region), array[region])


def test_blocks_that_do_not_combine_are_ignored(here, counts):
    write("asked")

    def spoil(records):
        entry = pb.Entry.FromString(records[b"w"])
        entry.block_checksums = entry.block_checksums[:2] + bytes(4) + entry.block_checksums[6:]
        records[b"w"] = entry.SerializeToString()

    edit_index("m", spoil)
    assert_same(bundle.open("m").lookup_slice("w", 0), TABLE[0])
    assert sum(counts) >= TABLE.nbytes


@pytest.mark.parametrize("merger", ["ours", "tensorflow"])
def test_tensorflow_reads_them_and_a_merge_keeps_them(tf, here, counts, merger):
    write("asked")
    if merger == "ours":
        bundle.merge(["m"], "out/merged")
    else:
        tf.raw_ops.MergeV2Checkpoints(checkpoint_prefixes=["m"], destination_prefix="out/merged")
    assert_same(tf.train.load_checkpoint("out/merged").get_tensor("w"), TABLE)
    assert_same(bundle.open("out/merged").lookup_slice("w", 9), TABLE[9])
    assert sum(counts) < 3 << 20


def test_tied_tensors_are_stored_once_through_every_route(torch, tf, here, cli):
    weight = torch.rand(300, 300)
    state = {"embedding": weight, "head": weight.detach(), "transposed": weight.T, "step": 1}
    bundle.save("a/m", state), bundle.save("b/m.pt", state), torch.save(state, "theirs.pt")
    cli("convert", "theirs.pt", "-o", "c/m.pt"), cli("convert", "a/m", "-o", "d/m", "--rename", "head=top")
    cli("convert", "theirs.pt", "-o", "e/m", "--max-shard-size", "100KB")
    with bundle.CheckpointManager("f") as manager:
        manager.save(1, state)
    for folder in "abcdef":
        assert sum(map(len, files(folder).values())) < 2.1 * weight.nbytes
        first, second, third, _ = bundle.load(folder).values()
        assert (
            torch.equal(first, second)
            and torch.equal(third, weight.T)
            and first.data_ptr() != second.data_ptr()
        )
    assert_same(tf.train.load_checkpoint("a/m").get_tensor("head"), weight.numpy())
    assert json.loads(bundle.open("a/m")["_TENSORBUNDLE_STATE"].item())["version"] == 2


def test_a_flat_mapping_stays_tensorflows_own(here):
    bundle.save("m", {"a": TABLE, "b": TABLE}, durable=False)
    assert os.path.getsize("m" + DATA) == 2 * TABLE.nbytes and os.path.getsize("m.index") < 200


def test_a_small_file_cannot_describe_any_amount(here):
    bundle.save("m", {"w": np.zeros(1 << 17)})
    edit_index("m", lambda records: records.update({b"w%d" % n: records[b"w"] for n in range(2000)}))
    with pytest.raises(bundle.BundleError, match="past the limit"):
        bundle.load("m")


def test_one_pass_reads_once_and_still_finds_damage(here, counts):
    with bundle.CheckpointManager("d") as manager:
        manager.save(1, {"w": TABLE}), manager.save(2, {"w": TABLE + 1}), manager.wait()
        counts.clear()
        bundle.load("d", into=(target := {"w": np.zeros_like(TABLE)}), verify_first=False)
        assert sum(counts) < 1.01 * TABLE.nbytes and target["w"][0, 0] == 1
        flip(f"d/ckpt-2{DATA}", 7)
        with pytest.raises(bundle.CorruptError):
            bundle.load("d/ckpt-2", into=target, verify_first=False)
        with pytest.warns(bundle.Notice, match="damaged"):
            assert manager.restore(into=target, verify_first=False).step == 1
        assert_same(target["w"], TABLE)
