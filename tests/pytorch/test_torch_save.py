import io
import os
import pickle
import sys
import zipfile
from collections import Counter, OrderedDict
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

import bundle
from bundle._formats.torch import emit as pickles
from bundle._formats.torch.dtypes import STORAGES, TYPED_STORAGES
from bundle._frameworks import convert
from tests.support.samples import assert_same, fingerprint, flip, random_array
from tests.support.simulated import Simulated

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf")


def every_dtype(names):
    rng = np.random.default_rng(0)
    return {
        name: [convert(random_array(rng, name, shape), "torch") for shape in ((2, 3), (), (0, 2))]
        for name in names
    }


def plain_values():
    return {
        "none": None,
        3: [True, 1.5, -(2**70), 2**31],
        "text": "é",
        "bytes": b"\0\xff",
        "t": ((), (1,)),
        "c": Counter({2: 1}),
    }


def archive(pickled, storages=(), compression=zipfile.ZIP_STORED, **records):
    with zipfile.ZipFile("m.pt", "w", compression) as file:
        records |= {
            "data.pkl": pickled,
            "version": "3\n",
            **{f"data/{n}": data for n, data in enumerate(storages)},
        }
        for name, data in records.items():
            file.writestr(f"m/{name}", data)
    return "m.pt"


def view(offset, shape, strides, count=4):
    storage = pickles.Pickled(
        pickles.emit(("storage", pickles.named("torch.FloatStorage"), "0", "cpu", count)) + b"Q"
    )
    tensor = pickles.call(
        "torch._utils._rebuild_tensor_v2", storage, offset, shape, strides, False, OrderedDict()
    )
    return pickles.document(pickles.emit({"w": tensor}))


@pytest.mark.parametrize(
    "options", [{}, {"pickle_protocol": 4}, {"_use_new_zipfile_serialization": False}], ids=str
)
def test_we_read_what_torch_wrote(torch, here, options):
    base, waves = torch.arange(600_000.0).reshape(1000, 600), torch.randn(4, dtype=torch.complex64)
    state = {
        "dtypes": every_dtype(TYPED_STORAGES if "_use_new_zipfile_serialization" in options else STORAGES),
        "views": [
            base,
            base,
            base[400:],
            base[:9].T,
            base[1::200, 3:9:2],
            base[5, :3].expand(2, 3),
            base[3, 3],
        ],
        "flags": [waves.conj(), waves.clone().conj().imag, torch._neg_view(base[0, :3].bfloat16())],
        "wrapped": [torch.nn.Parameter(torch.ones(2))],
        "numpy": [np.float64(0.25), np.arange(6, dtype=np.uint32).reshape(2, 3).T.copy("F"), np.bool_(True)],
        "model": torch.nn.BatchNorm1d(2).state_dict(),
        **plain_values(),
    }
    torch.save(state, "m.pt", **options)
    assert_same(bundle.load("m.pt"), state)
    assert bundle.load("m.pt")["model"]._metadata == state["model"]._metadata
    assert_same(bundle.open("m.pt").lookup_slice("views/2", np.s_[1:3, 5]), base[401:403, 5].numpy())
    assert bundle.ops.verify("m.pt").ok


@pytest.mark.parametrize("computes_offsets", [False, True])
def test_torch_reads_what_we_wrote(torch, here, computes_offsets):
    from torch.utils.serialization import config

    state = {"dtypes": every_dtype(STORAGES), "large": torch.randn(700, 900).T, **plain_values()}
    state["model"] = torch.nn.BatchNorm1d(2).state_dict()
    bundle.save("first.pth", state)
    bundle.save("m.pt", bundle.open("first.pth"))
    with config.patch({"load.calculate_storage_offsets": computes_offsets}):
        loaded = torch.load("m.pt", weights_only=True, mmap=True)
    assert_same(loaded, state)
    assert loaded["model"]._metadata == state["model"]._metadata and zipfile.ZipFile("m.pt").testzip() is None


def test_a_flat_state_dict_keeps_its_keys_in_every_format(torch, here):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    torch.save(model.state_dict(), "m.bin")
    for source, dest in (("m.bin", "m"), ("m", "m.safetensors"), ("m.safetensors", "m.pt")):
        bundle.save(dest, bundle.open(source))
        assert sorted(bundle.open(dest)) == ["0.bias", "0.weight"]
    assert_same(torch.load("m.pt"), model.state_dict())


def test_past_4_gib(torch, here):
    large = np.zeros((1 << 32) + 64, np.uint8)
    large[-1] = 7
    bundle.save("m.pt", {"large": large, "after": np.arange(3)}, durable=False)
    loaded, source = torch.load("m.pt", weights_only=True, mmap=True), bundle.open("m.pt")
    offset = torch._C.PyTorchFileReader("m.pt").get_record_offset("data/1")
    assert bundle.pytorch.PyTorchStreamReader("m.pt").get_record_offset("data/1") == offset > 1 << 32
    os.remove("m.pt")
    assert loaded["large"][-1] == source.lookup_slice("large", -1) == 7
    assert loaded["after"].tolist() == source["after"].tolist() == [0, 1, 2]


@pytest.mark.filterwarnings("ignore:.*quantize")
def test_what_cannot_be_read_is_named_and_hides_nothing(torch, here, cli):
    state = {
        "w": torch.ones(2),
        "sparse": torch.eye(2).to_sparse(),
        "quantized": torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8),
        "ratio": Fraction(1, 3),
        "tagged": torch.ones(1),
        "module": torch.nn.Linear(1, 1),
    }
    state["tagged"].note = "an attribute"
    torch.save(state, "m.pt")
    listing = cli("ls", "m.pt").stdout
    for text in (
        "a sparse tensor",
        "a quantized tensor",
        "fractions.Fraction",
        "tagged/note: an attribute",
        "linear.Linear",
        "module/_parameters/weight",
    ):
        assert text in listing
    with pytest.warns(bundle.Notice, match="fractions.Fraction"):
        assert_same(bundle.load("m.pt")["w"], state["w"])
    with pytest.raises(bundle.UnsupportedError, match="'sparse' is a sparse tensor"):
        bundle.open("m.pt")["sparse"]
    assert "'quantized'" in cli("convert", "m.pt", "-o", "m", exits=1).stderr and os.listdir() == ["m.pt"]
    assert "'quantized'" in cli("convert", "m.pt", "-o", "m", "--allow-loss").stderr
    assert_same(bundle.load("m")["module"]["_parameters"]["bias"], state["module"].bias)
    cli("convert", "m.pt", "-o", "w.safetensors", "--include", "w")


def test_a_file_with_no_checksums_says_so(torch, here):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"w": torch.ones(2)}, "m.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    report = bundle.ops.verify("m.pt")
    assert report.ok and "no checksum" in report.notes[0]


def test_damage_beside_a_view_is_noticed(torch, here):
    base = torch.zeros(1000)
    torch.save({"head": base[:10], "strided": base[:10:2], "other": torch.ones(1)}, "m.pt")
    flip("m.pt", bundle.pytorch.PyTorchStreamReader("m.pt").get_record_offset("data/0") + 8)
    assert list(bundle.ops.verify("m.pt").bad_tensors) == ["head", "strided"]


def test_a_cut_legacy_file(torch):
    torch.save({"w": torch.ones(3)}, stream := io.BytesIO(), _use_new_zipfile_serialization=False)
    for size in range(len(stream.getvalue())):
        with pytest.raises(bundle.CorruptError):
            bundle.load(Simulated({"/m": stream.getvalue()[:size]}) / "m")


def test_no_flip_or_cut_gives_a_wrong_value():
    storage, state = Simulated(), {"w": np.arange(3.0), "step": (7,)}
    bundle.save(storage / "m.pt", state)
    data = storage.image()["/m.pt"]
    copies = [
        data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :]
        for at in range(len(data))
        for bit in range(8)
    ]
    refused = 0
    for copy in copies + [data[:size] for size in range(len(data))]:
        try:
            assert fingerprint(bundle.load(Simulated({"/m.pt": copy}) / "m.pt")) == fingerprint(state)
        except bundle.CorruptError:
            refused += 1
    assert refused > len(copies) / 3


def test_deflated_and_big_endian_archives(here):
    data = np.arange(4, dtype=">f4").tobytes()
    for compression in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        for layout, expected in (((1, (3,), (1,)), [1, 2, 3]), ((0, (2, 2), (1, 2)), [[0, 2], [1, 3]])):
            assert (
                bundle.open(archive(view(*layout), [data], compression, byteorder="big"))["w"].tolist()
                == expected
            )


def test_nothing_that_a_pickle_names_is_imported_or_called(here):
    calls = {
        "a": pickles.call("os.mkdir", "ran"),
        "b": pickles.named("this.s"),
        "c": pickles.call("builtins.eval", "1/0"),
    }
    with pytest.warns(bundle.Notice, match="os.mkdir"):
        loaded = bundle.load(archive(pickles.document(pickles.emit(calls))))
    assert [type(value).__name__ for value in loaded.values()] == ["Unread"] * 3
    with pytest.raises(TypeError, match="mkdir"):
        bundle.save("again", loaded)
    assert os.listdir() == ["m.pt"] and "this" not in sys.modules


@pytest.mark.parametrize(
    "layout",
    [
        (1, (4,), (1,)),
        (0, (2, 2), (3, 1)),
        (-1, (1,), (1,)),
        (3, (2,), (-1,)),
        (0, (5,), (1,), 5),
        (0, (2,), ()),
    ],
)
def test_a_view_must_lie_inside_its_storage(here, layout):
    with pytest.raises(bundle.CorruptError, match="'w'"):
        bundle.load(archive(view(*layout), [bytes(16)]))


def test_limits(here):
    laughs = [0]
    for _ in range(40):
        laughs = [laughs, laughs]
    for pickled, error, message in (
        (pickle.dumps(laughs, 2), bundle.CorruptError, "expands"),
        (b"\x80\x02N" + b"\x85" * 100_000 + b".", bundle.CorruptError, "deeper than 100"),
        (view(0, (1 << 40,), (0,)), bundle.UnsupportedError, "past the limit"),
        (bytes(40 << 20), bundle.UnsupportedError, "inflate"),
    ):
        with pytest.raises(error, match=message):
            bundle.load(archive(pickled, [bytes(16)], zipfile.ZIP_DEFLATED))


def test_other_zip_files_are_told_apart(here):
    with zipfile.ZipFile("m.zip", "w") as file:
        file.writestr("docs/readme", "hello")
    Path("m.ptl").write_bytes(b"\0\0\0\0PTMF" + bytes(40))
    for name, message in (("m.zip", "not a PyTorch archive"), ("m.ptl", "flatbuffer")):
        with pytest.raises(bundle.BundleError, match=message):
            bundle.open(name)
