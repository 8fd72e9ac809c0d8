import json
import os
from pathlib import Path

import numpy as np
import pytest

import bundle
from bundle._formats.safetensors.layout import CODES
from bundle._frameworks import convert
from tests.support.oracles import absent, need
from tests.support.samples import assert_same, random_array

ONE = np.ones(2, np.float32)


@pytest.fixture
def library(torch):
    return need("safetensors.torch")


def test_each_side_reads_the_others(library, here):
    rng = np.random.default_rng(0)
    tensors = {
        f"{name} {shape}": convert(random_array(rng, name, shape), "torch")
        for name in CODES
        for shape in ((3, 1), (0, 2))
    }
    tensors |= {"scalar": convert(np.array(3), "torch"), "é/large": convert(rng.random((900, 700)), "torch")}
    library.save_file(tensors, "theirs.safetensors", {"author": "me"})
    assert_same(bundle.load("theirs.safetensors", framework="torch"), tensors)
    bundle.save("direct.safetensors", tensors)
    bundle.save("copy.safetensors", bundle.open("theirs.safetensors"))
    assert_same(library.load_file("direct.safetensors"), tensors)
    assert_same(library.load_file("copy.safetensors"), tensors)
    assert need("safetensors").safe_open("copy.safetensors", "pt").metadata() == {
        "format": "pt",
        "author": "me",
    }


def test_the_sharded_form(library, here):
    tensors = {f"w{n}": np.full(100, n, np.float32) for n in range(5)}
    bundle.save("d/model.safetensors", tensors, max_shard_size=800)
    index = json.loads(Path("d/model.safetensors.index.json").read_text())
    assert (
        index["metadata"] == {"total_size": 2000}
        and index["weight_map"]["w4"] == "model-00003-of-00003.safetensors"
    )
    for key, name in index["weight_map"].items():
        assert_same(library.load_file(f"d/{name}")[key].numpy(), tensors[key])
    Path("d/model.safetensors.index.json").write_text(
        json.dumps(index, indent=1), "utf-8-sig", newline="\r\n"
    )
    for path in ("d", "d/model.safetensors", "d/model.safetensors.index.json"):
        assert_same(bundle.load(path), tensors)
    bundle.save("d/model.safetensors", bundle.open("d"))
    assert os.listdir("d") == ["model.safetensors"]


def test_an_index_cannot_point_outside_its_folder(here):
    bundle.save("secret.safetensors", {"w": ONE})
    os.mkdir("d")
    Path("d/m.safetensors.index.json").write_text('{"weight_map": {"w": "../secret.safetensors"}}')
    with pytest.raises(bundle.CorruptError, match="beside the index"):
        bundle.load("d")


def test_verify_says_that_there_are_no_checksums_and_notices_a_cut(here, cli):
    bundle.save("m.safetensors", {"a": ONE, "b": ONE})
    assert "no checksums" in cli("verify", "m.safetensors").stdout
    for size in reversed(range(os.path.getsize("m.safetensors"))):
        os.truncate("m.safetensors", size)
        with pytest.raises(bundle.CorruptError):
            bundle.load("m.safetensors")


@pytest.mark.parametrize(
    "fields",
    [
        {"shape": [3]},
        {"shape": [2**62, 2**62]},
        {"shape": [-2]},
        {"data_offsets": [4, 12]},
        {"data_offsets": [0]},
        {"dtype": 1},
    ],
)
def test_a_lying_header(here, fields):
    header = json.dumps({"w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} | fields}).encode()
    Path("m").write_bytes(len(header).to_bytes(8, "little") + header + bytes(8))
    with pytest.raises(bundle.CorruptError):
        bundle.load("m")


@pytest.mark.parametrize(
    ("name", "lost"),
    [("m.safetensors", ["text", "wide", "step"]), ("m.pt", ["text", "huge"]), ("m", ["e8m0"])],
)
def test_a_loss_is_listed_and_needs_consent(here, name, lost):
    extras = {"text": np.array(["a"]), "wide": np.ones(1, complex), "step": 3, "huge": 1 << 3000}
    extras["e8m0"] = random_array(np.random.default_rng(0), "float8_e8m0fnu", (1,))
    state = {"model": {"w": ONE}} | {key: extras[key] for key in lost}
    with pytest.raises(bundle.UnsupportedError, match="(?s)" + ".*".join(map(repr, lost))):
        bundle.save(name, state)
    assert not os.listdir()
    with pytest.warns(bundle.Notice, match=lost[0]):
        bundle.save(name, state, allow_loss=True)
    assert_same(bundle.load(name), {"model": {"w": ONE}})


def test_distilgpt2_through_every_format(torch, library, here, cli):
    path = os.environ.get("DISTILGPT2") or absent("DISTILGPT2, the path of that model's model.safetensors")
    cli("convert", path, "-o", "m")
    cli("convert", "m", "-o", "m.pt")
    expected, loaded = library.load_file(path), torch.load("m.pt", weights_only=True, mmap=True)
    for name in os.listdir():
        os.remove(name)
    assert len(expected) > 70 and loaded.keys() == expected.keys()
    assert all(
        loaded[key].dtype == tensor.dtype and torch.equal(loaded[key], tensor)
        for key, tensor in expected.items()
    )
