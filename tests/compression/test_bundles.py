"""Compressed bundles and deltas give back the same bits, or an error."""

import copy
import json
import os
import pickle
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import zstandard

import bundle
from bundle import ops
from bundle._core.checksum import crc32c
from bundle._formats.bundle.compression import bases, chunks, coder
from bundle._formats.bundle.index import Index, stored_size
from bundle._formats.bundle.table import build_table, varint
from bundle._protos import bundle_pb as pb
from bundle._storage import resolve
from tests.support.models import adapted, logits, pretrained, save_tokenizer, tiny
from tests.support.samples import BUNDLE_DTYPES, DATA, assert_same, files, flip, random_array, save_sliced
from tests.support.servers import Proxy


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(coder, "CHUNK_BITS", 12)
    monkeypatch.setattr(coder, "CHUNK_SIZE", 1 << 12)


def weights(seed=0, shape=(300, 200)):
    return np.random.default_rng(seed).normal(0, 0.02, shape).astype(np.float32)


def nudged(array, rng, fraction):
    """With that fraction of its bytes one higher or lower."""
    changed = array.copy()
    data = changed.reshape(-1).view(np.uint8)
    data[rng.random(data.size) < fraction] ^= 1
    return changed


def size(prefix):
    return stored_size(resolve(prefix))


@pytest.mark.parametrize("fraction", [None, 0, 0.01, 0.4])
def test_every_dtype_keeps_its_bits(here, small_chunks, fraction):
    rng = np.random.default_rng(1)
    shapes = [(), (0, 3), (7,), (512,), (91, 97), (3, 50, 41)]
    base = {
        f"{name}/{shape}": random_array(rng, name, shape) for name in BUNDLE_DTYPES for shape in shapes[:-1]
    }
    base |= {
        name: weights(0, shapes[-1]).astype(name) for name in ("float16", "bfloat16", "float64", "complex64")
    }
    base |= {"turned": weights().T, "swapped": weights().astype(">f4"), "zeros": np.zeros(9000, np.int64)}
    new = {k: v if v.dtype == object or not fraction else nudged(v, rng, fraction) for k, v in base.items()}
    bundle.save("base", base), bundle.save("plain", new)
    bundle.save("m", new, compress=True, against=None if fraction is None else "base")
    assert_same(bundle.load("m"), bundle.load("plain"))
    assert ops.verify("m").ok and ops.diff("m", "plain").equal
    assert size("m") < size("plain")


@pytest.mark.parametrize(
    "base", ["b", "b.pt", "b.safetensors", "b.npz", "sliced", "shards", "packed", "delta"]
)
@pytest.mark.parametrize("limit", [None, 50_000])
def test_a_base_in_any_format_and_any_read(torch, here, small_chunks, base, limit):
    rng = np.random.default_rng(2)
    old = {"w": weights(), "cube": weights(1, (7, 30, 90)), "reshaped": weights(2), "gone": weights(3)}
    if base == "sliced":
        save_sliced(base, old, rng)
    elif base == "b.pt":
        torch.save(
            {
                key: torch.from_numpy(value).transpose(0, 1).contiguous().transpose(0, 1)
                for key, value in old.items()
            },
            base,
        )
    else:
        bundle.save("first", old)
        options = {
            "shards": {"max_shard_size": 30_000},
            "packed": {"compress": True},
            "delta": {"against": "first"},
        }
        bundle.save(base, old, **options.get(base, {}))
    new = {key: nudged(old[key], rng, 0.002) for key in ("w", "cube")}
    new |= {"reshaped": weights(4, (20, 30)), "new": weights(5, (30, 30))}
    bundle.save("m", new, against=base, max_shard_size=limit)
    assert size("m") < 20_000
    with bundle.open("m") as source:
        for opened in (source, pickle.loads(pickle.dumps(source)), bundle.BundleReader("m", mmap=True)):
            assert_same(dict(opened), new)
        assert_same(source.lookup_slice("cube", np.s_[2:6, 5:, 11:80]), new["cube"][2:6, 5:, 11:80])
        assert_same(source.take("w", [299, 3, 3, 150]), new["w"][[299, 3, 3, 150]])
        assert_same(dict(ops.cast(source, "float64")), {k: v.astype(np.float64) for k, v in new.items()})
    assert_same(bundle.load("m", into={key: np.empty_like(value) for key, value in new.items()}), new)


@pytest.mark.parametrize(
    ("name", "rate", "most"), [("bfloat16", 1e-6, 0.01), ("float16", 1e-6, 0.04), ("bfloat16", 1e-4, 0.2)]
)
def test_an_optimizers_step_costs_little(here, name, rate, most):
    master = 5 * weights(0, (700, 500))
    old, new = (
        {"w": values.astype(name)} for values in (master, master + rate * np.sign(weights(1, master.shape)))
    )
    bundle.save("old", old), bundle.save("m", new, against="old")
    assert_same(bundle.load("m"), new)
    assert Path("m" + DATA).read_bytes()[0] == chunks.Mode.SPLIT and size("m") < most * new["w"].nbytes
    with pytest.raises(bundle.CorruptError, match="the wrong base"):
        bundle.load("m", base={"w": new["w"][::-1]})


def test_a_region_and_rows_decode_only_their_chunks(here, monkeypatch):
    bundle.save("m", {"w": (table := weights(0, (4096, 256)))}, compress=True)  # 512 rows to a chunk.
    decoded, decode = [], chunks.decode
    monkeypatch.setattr(chunks, "decode", lambda *given: decoded.append(1) or decode(*given))
    source = bundle.BundleReader("m", threads=1)
    assert_same(source.lookup_slice("w", np.s_[1000:1100]), table[1000:1100])
    assert len(decoded) == 2
    assert_same(source.take("w", [5, 4000, 300]), table[[5, 4000, 300]])
    assert len(decoded) == 4


def test_tensorflow_refuses_it_and_reads_a_plain_copy(tf, here, cli):
    bundle.save("plain", state := {"w": weights(), "b": np.ones(3)})
    cli("convert", "plain", "--compress", "-o", "m")
    with pytest.raises(Exception, match="min consumer version"):
        tf.train.load_checkpoint("m")
    cli("convert", "m", "-o", "again"), bundle.merge(["m"], "merged")
    for name in ("again", "merged"):
        assert_same(tf.train.load_checkpoint(name).get_tensor("w"), state["w"])
        assert Path(name + DATA).read_bytes() == b"".join(state[key].tobytes() for key in sorted(state))


def test_nested_state_ties_and_workers(here):
    state = {"a": (tied := weights()), "b": tied, "step": 3, "more": [weights(1)]}
    bundle.save("plain", state), bundle.save("m", state, compress=True)
    assert size("m") < 0.86 * 2 * tied.nbytes
    shutil.move("plain.index", "moved.index"), shutil.move("plain" + DATA, "moved" + DATA)
    with ThreadPoolExecutor(2) as workers:
        bundle.save("delta", bundle.open("m"), against="moved", executor=workers)
        bundle.save("again", bundle.open("delta", base="m"), executor=workers)
    for name in ("m", "delta", "again"):
        assert_same(bundle.load(name), state)


def test_a_base_that_has_moved_or_changed(here, cli):
    old, new = {"w": weights()}, {"w": nudged(weights(), np.random.default_rng(0), 0.01)}
    bundle.save("first/bases/old.safetensors", old)
    bundle.save("first/deltas/m", new, against="first/bases/old.safetensors")
    os.rename("first", "second")
    assert_same(bundle.load(delta := "second/deltas/m"), new)
    os.rename("second/bases/old.safetensors", "moved.safetensors")
    assert "w" in cli("ls", delta).output and not ops.verify(delta).ok
    assert "--base" in cli("convert", delta, "-o", "out", exits=1).output
    cli("convert", delta, "--base", "moved.safetensors", "-o", "out")
    for found in (
        bundle.load("out"),
        bundle.load(delta, base=old),
        bundle.load("out", base="moved.safetensors"),
    ):
        assert_same(found, new)
    for wrong in (new, {"w": old["w"].T}, {"w": old["w"].view(np.int32)}, {"v": old["w"]}):
        template = {"w": np.zeros_like(new["w"])}
        with pytest.raises(bundle.CorruptError, match="the wrong base"):
            bundle.load(delta, base=wrong, into=template)
        assert not template["w"].any()


def test_a_delta_never_replaces_what_it_needs(here):
    bundle.save("a", state := {"w": weights()}), bundle.save("b", state, against="a")
    os.symlink(".", "link")
    before = files(".")
    for target, base in (("a", "a"), ("a", "b"), ("link/a", "a.index"), ("a", ops.select("b", include="w"))):
        with pytest.raises(bundle.BundleError, match="is a base of the new delta"):
            bundle.save(target, state, against=base)
    with pytest.raises(bundle.UnsupportedError, match="could then not be read"):
        bundle.save("a", bundle.open("b"))
    for target in ("m.pt", "m.safetensors", "folder/"):
        with pytest.raises(ValueError, match="bundle"):
            bundle.save(target, state, compress=True)
    assert files(".") == before
    flip("a" + DATA, 5)
    with pytest.raises(bundle.CorruptError):
        bundle.save("c", state, against="a")


def test_an_actor_applies_a_delta_to_its_own_model(torch, here, either_size):
    trainer, actor = (tiny("llama", tie_word_embeddings=True) for _ in range(2))
    aliased, published = trainer.state_dict(), copy.deepcopy(trainer)
    for parameter in trainer.parameters():
        parameter.data[0] += 0.5
    with pytest.raises(ValueError, match="very memory"):
        bundle.save("m", trainer, against=aliased)
    bundle.save("m", trainer, against=published)
    bundle.load("m", base=actor, into=actor)
    with pytest.raises(bundle.CorruptError, match="the wrong base"):
        bundle.load("m", base=actor, into=actor)
    assert_same(actor.state_dict(), trainer.state_dict())


def test_a_chain_that_has_moved(here, cli):
    for number, name in enumerate(("far/root", "near/a", "near/b")):
        bundle.save(
            name, {"w": weights() + (number > np.arange(200))}, against=[None, "far/root", "near/a"][number]
        )
    os.rename("far", "moved")
    assert "is missing" in cli("verify", "near/b", exits=1).output
    cli("verify", "near/b", "--base", "near/a", "--base", "moved/root")
    assert (
        "--against makes one" in cli("convert", "moved/root", "--base", "near/a", "-o", "m", exits=2).output
    )


def test_a_chain_has_a_limit_and_a_circle_is_an_error(here):
    bundle.save("0", state := {"w": weights(0, (40, 40))})
    for number in range(1, bases.MAX_CHAIN + 1):
        bundle.save(f"{number}", state, against=f"{number - 1}")
    assert_same(bundle.load(f"{number}"), state)
    with pytest.raises(bundle.UnsupportedError, match="save a full copy"):
        bundle.save("last", state, against=f"{number}")
    os.replace("2.index", "0.index"), os.replace("2" + DATA, "0" + DATA)
    with pytest.raises(bundle.UnsupportedError, match="circle"):
        bundle.load("1")


def rewrite(prefix, change, options=None):
    index = Index(resolve(prefix, options))
    change(table := index.table.records())
    index.location.remove(), index.location.write(build_table(table), False)


def point_to(path):
    def change(table):
        header = pb.Header.FromString(table[b""])
        header.compression = pb.Compression(base_path=path, base_name="b").SerializeToString()
        table[b""] = header.SerializeToString()

    return change


def test_a_stored_path_leads_to_no_url_or_other_bucket(here, s3_server):
    with Proxy(s3_server) as proxy:
        folder, options, state = proxy.folder(), {"storage_options": proxy.options}, {"w": weights()}
        bundle.save(f"{folder}/base/b", state, **options)
        bundle.save(f"{folder}/delta/m", state, against=f"{folder}/base/b", **options)
        assert_same(bundle.load(f"{folder}/delta/m", **options), state)
        with pytest.warns(bundle.Notice, match="only with base="):
            bundle.save("m", state, against=f"{folder}/base/b", **options)
        assert_same(bundle.load("m", base=f"{folder}/base/b", **options), state)
        inside = folder.removeprefix("s3://")
        climbing = "../" * (inside.count("/") + 2) + f"{inside}/base/b"
        for prefix, path in (("m", f"{folder}/base/b"), ("m", "//host/b"), (f"{folder}/delta/m", climbing)):
            rewrite(prefix, point_to(path), proxy.options)
            with pytest.raises(FileNotFoundError, match="needs its base"):
                bundle.load(prefix, **options)


def test_any_flipped_bit_is_found(here, small_chunks):
    rng = np.random.default_rng(3)
    bundle.save("base", old := {"few": weights(0, (2000,)), "many": weights(1, (2000,))})
    new = {
        "few": nudged(old["few"], rng, 0.01),
        "many": nudged(old["many"], rng, 0.3),
        "new": weights(2, (2100,)),
    }
    bundle.save("m", new, against="base")
    for position in range(0, os.path.getsize("m" + DATA), 7):
        flip("m" + DATA, position, position % 8)
        with pytest.raises(bundle.CorruptError, match="fails its checksum"):
            bundle.load("m")
        assert position % 20 or not ops.verify("m").ok
        flip("m" + DATA, position, position % 8)


def field(data):
    return varint.encode(len(data)) + data


HOSTILE = {
    "a bomb": b"\0" + field(zstandard.compress(bytes(1 << 27))) + field(b"") * 3,
    "no size": b"\0"
    + field(zstandard.ZstdCompressor(write_content_size=False).compress(bytes(1024)))
    + field(b"") * 3,
    "no frame": b"\0" + field(b"nonsense") + field(b"") * 3,
    "other values": b"\0" + field(b"") * 4,
    "cut short": b"\0" + field(b""),
    "too long": b"\0" + field(b"") * 5,
    "a new mode": b"\x07",
    "many differences": b"\x02\xff\xff\xff\x7f",
    "a far difference": b"\x02\x01" + field(b"\xff") * 8,
    "endless splits": b"\x03\x7f\x02\0" * 2000,
}


@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_chunk_under_a_true_checksum(here, name):
    bundle.save("base", state := {"w": weights(0, (1024,))}), bundle.save("m", state, against="base")
    Path("m" + DATA).write_bytes(chunk := HOSTILE[name])

    def change(table):
        coding = pb.Coding.FromString((entry := pb.Entry.FromString(table[b"w"])).coding)
        coding.sizes[0], coding.stored_crcs[0] = len(chunk), crc32c(chunk)
        entry.size, entry.coding = len(chunk), coding.SerializeToString()
        table[b"w"] = entry.SerializeToString()

    rewrite("m", change)
    source = bundle.open("m")
    tracemalloc.start()
    try:
        with pytest.raises(
            bundle.CorruptError,
            match={"other values": "once it is decoded", "endless splits": "wrong base"}.get(
                name, "malformed"
            ),
        ):
            bundle.load(source)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("flags", [["--against", "base"], ["--compress", "--max-shard-size", "4KB"]])
def test_a_model_folder_comes_back(torch, here, cli, flags):
    (
        tiny("llama").save_pretrained("base", max_shard_size=9000),
        (tuned := tiny("llama")).lm_head.weight.data.add_(1),
    )
    tuned.save_pretrained("tuned"), save_tokenizer("tuned", ["t0", "t1", "t2"])
    expected = files("tuned")
    cli("convert", "tuned", *flags, "-o", "ship/delta")
    shutil.rmtree("tuned"), Path("ship/config.json").write_text("{}")
    if "--against" in flags:
        assert (
            "could then not be read" in cli("convert", "ship/delta", "-o", "base", "--force", exits=1).output
        )
        cli("convert", "base", "-o", "base", "--force")  # It joins the shards.
    assert "LlamaForCausalLM" in cli("ls", "ship/delta", "--depth", 1).output and ops.verify("ship/delta").ok
    cli("convert", "ship/delta", "-o", "back/"), cli("convert", "ship/delta", "--cast", "bf16", "-o", "half/")
    assert torch.equal(logits(pretrained("back")), logits(tuned))
    assert {**files("back"), "model.safetensors": 0} == {**expected, "model.safetensors": 0}
    assert json.loads(Path("half/config.json").read_text())["dtype"] == "bfloat16"


def test_an_adapter_comes_back_and_folds(torch, here, cli):
    tiny("llama").save_pretrained("base")
    wrapped = adapted(tiny("llama"), "adapter", target_modules=["q_proj"], r=16)
    cli("convert", "adapter", "--compress", "-o", "packed"), cli("convert", "packed", "-o", "back/")
    assert sorted(os.listdir("back")) == ["adapter_config.json", "adapter_model.safetensors"]
    cli("convert", "base", "--lora", "packed", "-o", "folded/")
    cli("extract", "folded", "--base", "base", "--rank", 16, "--compress", "-o", "extracted")
    cli("convert", "base", "--lora", "extracted", "-o", "folded/", "--force")
    torch.testing.assert_close(logits(pretrained("folded")), logits(wrapped))
