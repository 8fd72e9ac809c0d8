"""PyTorchStreamReader and OutputArchive."""

import io
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import bundle
from bundle._formats.torch.dtypes import STORAGES
from bundle._frameworks import convert
from bundle.pytorch import OutputArchive, PyTorchStreamReader
from tests.support.oracles import need_program
from tests.support.samples import assert_same, flip, python, random_array

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:ComplexHalf")

KEYS = [
    "0",
    "a.b",
    "a/b",
    "a b",
    "é模",
    "",
    'q"uote',
    "back\\slash",
    "new\nline",
    "nul\0",
    "class",
    "None",
    "__parameters__",
    "\\101",
]
VALUES = {
    "int": -(2**40),
    "float": 0.5,
    "flag": True,
    "none": None,
    "text": "é",
    "complex": 1 + 2j,
    "tuple": (1, "a", ()),
    "ints": [1, 2],
    "empty": [],
    "lists": [[1.0], [2.0]],
    "optional": [1, None],
    "dict": {"a": [True]},
}


def filled():
    archive, child = OutputArchive(), OutputArchive()
    for number, key in enumerate(KEYS):
        archive.write(key, np.full(2, number, np.float32))
    for key, value in VALUES.items():
        archive.write(key, value)
    archive.write("child", child)
    archive.write("relu", OutputArchive())
    child.write("mean", np.arange(4.0), is_buffer=True)
    return archive


def test_we_read_our_own_archive_by_any_route(here):
    archive, stream, chunks = filled(), io.BytesIO(), []
    for target in (here / "m.pt", stream, lambda data: chunks.append(data[:100]) or len(chunks[-1])):
        archive.save_to(target)
    assert Path("m.pt").read_bytes() == stream.getvalue() == b"".join(chunks)
    tensors = {key: np.full(2, number, np.float32) for number, key in enumerate(KEYS)}
    assert_same(
        bundle.load("m.pt", framework="numpy"),
        tensors | VALUES | {"child": {"mean": np.arange(4.0)}, "relu": {}},
    )
    classes = archive.compilation_unit()
    assert list(classes) == ["__torch__.Module", *(f"__torch__.___torch_mangle_{n}.Module" for n in (0, 1))]
    assert PyTorchStreamReader(stream).get_record("code/__torch__.py").decode() == classes["__torch__.Module"]


def test_torch_jit_load_opens_it(torch, here):
    archive = filled()
    tensors = [convert(random_array(np.random.default_rng(0), name, (2, 3)), "torch") for name in STORAGES]
    archive.write("dtypes", tensors)
    archive.save_to("m.pt")
    module = torch.jit.load("m.pt")
    assert [(key, p[0].item()) for key, p in module.named_parameters()] == [
        (k, n) for n, k in enumerate(KEYS)
    ]
    assert [key for key, _ in module.named_buffers()] == ["child.mean"]
    assert {key: module._c.getattr(key) for key in VALUES} == VALUES
    assert_same(module.dtypes, tensors)


def test_libtorch_opens_ours_and_we_open_its(torch, here):
    root = Path(torch.__file__).parent
    includes = [f"-I{root}/include", f"-I{root}/include/torch/csrc/api/include"]
    libraries = [f"-L{root}/lib", f"-Wl,-rpath,{root}/lib", "-ltorch_cpu", "-lc10"]
    source = Path(__file__).with_name("libtorch.cpp")
    subprocess.run(
        [need_program("g++"), "-std=c++20", "-O0", "-o", "libtorch", source, *includes, *libraries],
        check=True,
    )
    filled().save_to("ours.pt")
    lines = subprocess.run(
        ["./libtorch", "ours.pt", "theirs.pt"], check=True, capture_output=True, text=True
    ).stdout.splitlines()
    assert lines[: len(KEYS)] == [f"{key.encode().hex()} {2 * number}" for number, key in enumerate(KEYS)]
    assert lines[-2:] == ["child 6", f"version {PyTorchStreamReader('ours.pt').version()}"]
    assert len(lines) == len(KEYS) + len(VALUES) + 4
    expected = {
        "weight": np.arange(6, dtype=np.float32).reshape(2, 3).T,
        "a b": np.ones(2, np.uint16),
        "step": 1 << 40,
    }
    expected |= {"name": "adam", "sizes": [1, 2], "child": {"mean": np.ones(2, ml_dtypes.bfloat16)}}
    assert_same(bundle.load("theirs.pt", framework="numpy"), expected)


def test_refusals():
    archive = OutputArchive()
    archive.write("w", np.ones(1))
    archive.write("w", np.ones(2))
    for value, options in ((1, {}), (np.ones(1), {"is_buffer": True})):
        with pytest.raises(ValueError, match="'w' was written as parameter"):
            archive.write("w", value, **options)
    for value in (b"bytes", [1, "a"], 2**63, np.array(["a"]), {(1,): 1}, object()):
        with pytest.raises(TypeError, match="'x'"):
            archive.write("x", value)
    archive.write("self", archive)
    with pytest.raises(ValueError, match="contains itself"):
        archive.save_to(io.BytesIO())


@pytest.mark.parametrize("kind", ["save", "script", "ours"])
def test_records_equal_those_of_torchs_reader(torch, here, kind):
    if kind == "script":
        torch.jit.save(torch.jit.script(torch.nn.LSTM(2, 2)), "m.pt", {"note": "hi"})
    else:
        (torch.save if kind == "save" else lambda state, path: bundle.save(path, state))(
            [torch.ones(99), torch.ones(0)], "m.pt"
        )
    theirs = torch._C.PyTorchFileReader("m.pt")
    with open("m.pt", "rb") as file:
        for ours in (PyTorchStreamReader("m.pt"), PyTorchStreamReader(file)):
            assert ours.get_all_records() == theirs.get_all_records()
            assert ours.serialization_id() == theirs.serialization_id() != "" and ours.version() == int(
                theirs.get_record("version")
            )
            for name in [*theirs.get_all_records(), "DATA.PKL"]:
                assert ours.has_record(name) and ours.get_record(name) == theirs.get_record(name)
                assert ours.get_record_offset(name) == theirs.get_record_offset(name)
                assert ours.get_record_size(name) == theirs.get_record_size(name)
    ours = PyTorchStreamReader("m.pt")
    debug = [name for name in ours.get_all_records() if name.endswith(".debug_pkl")]
    ours.set_should_load_debug_symbol(False)
    assert bool(debug) == (kind == "script") and set(theirs.get_all_records()) - set(
        ours.get_all_records()
    ) == set(debug)
    assert not any(ours.has_record(name) or ours.get_record(name) for name in debug)


def test_every_way_of_getting_a_record_checks_its_crc(here):
    array = np.arange(250, dtype=np.float32)
    bundle.save("m.pt", {"w": array})
    with PyTorchStreamReader("m.pt") as reader:
        out, chunks = np.empty(250, np.float32), []
        assert (
            reader.get_record("data/0", out)
            == reader.get_record("data/0", callback=chunks.append, chunk_size=300)
            == 1000
        )
        assert out.tobytes() == b"".join(chunks) == array.tobytes() and list(map(len, chunks)) == [
            300,
            300,
            300,
            100,
        ]
        with pytest.raises(ValueError, match="1000 bytes"):
            reader.get_record("data/0", bytearray(999))
        with pytest.raises(KeyError, match="data/1"):
            reader.get_record("data/1")
        flip("m.pt", reader.get_record_offset("data/0"))
        for options in ({}, {"out": bytearray(1000)}, {"callback": chunks.append, "chunk_size": 300}):
            with pytest.raises(bundle.CorruptError, match="'data/0' fails its checksum"):
                reader.get_record("data/0", **options)
        assert len(chunks) == 7


def test_torch_is_not_needed(here):
    script = """
import sys; sys.modules["torch"] = None
import numpy, bundle.pytorch as pytorch, bundle
archive = pytorch.OutputArchive()
archive.write("w", numpy.ones(2))
archive.save_to("m.pt")
print(bundle.load("m.pt"), pytorch.methods("m.pt"), pytorch.PyTorchStreamReader("m.pt").version())
"""
    assert python("-c", script).stdout == "{'w': array([1., 1.])} {} 3\n"
