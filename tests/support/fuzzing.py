"""The fuzzer's targets. An input's first byte picks one; the rest is its fields, joined by SEPARATOR.

Most targets wrap the fields in a container with true checksums, so that mutations reach the parsers.
"""

import io
import json
import re
import zipfile
from contextlib import suppress
from pathlib import Path

import cramjam
import numpy as np

import bundle
from bundle._checkpoint import state_file
from bundle._core.checksum import crc32c
from bundle._core.reporting import listening, on_notice
from bundle._formats.bundle.compression import chunks
from bundle._formats.bundle.table import Table, build_table
from bundle._formats.bundle.table.footer import MAGIC
from bundle._protos import bundle_pb as pb
from bundle._state.record import RECORD_KEY
from bundle._storage import resolve
from tests.support.handmade import snappy_table
from tests.support.oracles import ROOT
from tests.support.samples import DATA, random_array, save_sliced
from tests.support.simulated import Simulated
from tests.support.stored_state import drifting

SEPARATOR = b"\xfe\xfe\xfd"
RECORDS = (
    "data.pkl",
    "data/0",
    "tensorbundle.json",
    "constants.pkl",
    "constants/0",
    "code/__torch__.py",
    "bytecode.pkl",
)
TARGETS = (
    "file",
    "index",
    "v1",
    "snappy",
    "zip",
    "record",
    "state file",
    "dcp",
    "weight map",
    "adapter",
    "carry",
    "chunk",
)
_MAX_READ = 1 << 24
_FACTORS = {"a.lora_A.weight": np.ones((1, 2)), "a.lora_B.weight": np.ones((2, 1))}
_ADAPTER = {"peft_type": "LORA", "r": 1, "lora_alpha": 2, "rank_pattern": {"a": 1}, "modules_to_save": ["b"]}


def pack(target, fields):
    return bytes([TARGETS.index(target)]) + SEPARATOR.join(fields)


def _seeds_from(path):
    data = path.read_bytes()
    if data.endswith(MAGIC):
        fields = [part for pair in Table(resolve(path).open()).records().items() for part in pair]
        if path.suffix != ".index":
            yield pack("v1", fields)
            return
        yield pack("index", [min(path.parent.glob(f"{path.stem}.data-*")).read_bytes(), *fields])
        yield pack("snappy", [bytes(cramjam.snappy.compress_raw(data[: -48 - 40]))])
        if RECORD_KEY in (source := bundle.open(path)):
            yield pack("record", [source[RECORD_KEY].item().replace(b"model/w", b"w")])
    elif zipfile.is_zipfile(path):
        archive = zipfile.ZipFile(path)
        records = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
        yield from (pack(target, [records.get(name, b"") for name in RECORDS]) for target in ("zip", "carry"))
    elif path.name == ".metadata":
        yield pack("dcp", [data, path.with_name("__0_0.distcp").read_bytes()])
    yield pack("state file" if path.name == "checkpoint" else "file", [data])


def seeds(scratch, more=()):
    rng = np.random.default_rng(0)
    save_sliced(
        f"{scratch}/sliced",
        {name: random_array(rng, name, (2, 2)) for name in ("float32", "string", "variant")},
        rng,
    )
    paths = [Path(scratch, "sliced.index"), *sorted(ROOT.glob("tests/fixtures/v*/**/*")), *more]
    paths += sorted(
        [*ROOT.glob("tests/fixtures/torch/**/*"), *ROOT.glob("tests/fixtures/0.3.0/*/checkpoint")]
    )
    bundle.save(f"{scratch}/compressed", {"w": np.arange(2048.0), "small": np.ones(2)}, compress=True)
    paths.append(Path(scratch, "compressed.index"))
    found = [seed for path in paths if path.is_file() for seed in _seeds_from(path)]
    weight_map = {"weight_map": {"model/w": "model-00001-of-00001.safetensors"}}
    shard = (ROOT / "tests/fixtures/v1/nested.safetensors").read_bytes()
    found += [
        pack("weight map", [json.dumps(weight_map).encode(), shard]),
        pack("adapter", [json.dumps(_ADAPTER).encode()]),
    ]
    for key, values in drifting(1).items():
        bases = (None, drifting(0)[key].view(np.uint8))
        found += [
            pack("chunk", [chunks.encode(values.view(np.uint8), chunks.Word(2, True), base)])
            for base in bases
        ]
    return [seed for seed in found if len(seed) < 20_000]


def _files(target, body):
    first, *rest = fields = body.split(SEPARATOR)
    match target:
        case "file":
            return {"/m": body}
        case "index":
            return {
                "/m" + DATA: first,
                "/m.index": build_table(dict(zip(rest[::2], rest[1::2], strict=False))),
            }
        case "v1":
            return {"/m": build_table(dict(zip(fields[::2], fields[1::2], strict=False)))}
        case "snappy":
            blocks = iter([body])
            return {
                "/m.index": snappy_table(
                    {b"\xff": b""}, lambda data: next(blocks, bytes([len(data), len(data) - 1 << 2]) + data)
                )
            }
        case "zip":
            with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
                for name, data in (("version", b"3"), *zip(RECORDS, fields, strict=False)):
                    if data:
                        archive.writestr(f"m/{name}", data)
            return {"/m": stream.getvalue()}
        case "record":
            with bundle.BundleWriter((storage := Simulated()) / "m") as writer:
                writer.add("w", np.ones(1))
                writer.add(RECORD_KEY, body)
            return storage.image()
        case "dcp":
            return {"/m/.metadata": first, "/m/__0_0.distcp": b"".join(rest)}
        case "weight map":
            return {
                "/m/model.safetensors.index.json": first,
                "/m/model-00001-of-00001.safetensors": b"".join(rest),
            }
        case "adapter":
            bundle.save((storage := Simulated()) / "m/adapter_model.safetensors", _FACTORS)
            return storage.image() | {"/m/adapter_config.json": body}
        case "chunk":
            return _delta_of_one_chunk(body)
        case "carry":
            return {"/m": _files("zip", body)["/m"]}
    # The summary gets a true checksum, so that a mutation reaches its parser.
    sealed = re.sub(rb"(?<=run: )\w+ (.*)", lambda found: b"%08x %s" % (crc32c(found[1]), found[1]), body)
    return {"/d/checkpoint": sealed}


def _delta_of_one_chunk(chunk):
    bundle.save((storage := Simulated()) / "base", base := {"w": drifting(0)["split"]})
    bundle.save(storage / "m", base, against=storage / "base")
    table = Table((storage / "m.index").open()).records()
    coding = pb.Coding.FromString((entry := pb.Entry.FromString(table[b"w"])).coding)
    coding.sizes[0], coding.stored_crcs[0] = len(chunk), crc32c(chunk)
    entry.size, entry.coding = len(chunk), coding.SerializeToString()
    return storage.image() | {
        "/m" + DATA: chunk,
        "/m.index": build_table(table | {b"w": entry.SerializeToString()}),
    }


def run(data):
    """Only a clear error may come out. Returns the errors' messages."""
    target, messages = TARGETS[data[0] % len(TARGETS)] if data else "file", []
    files = _files(target, data[1:])
    storage = Simulated(files)

    def read():
        with bundle.open(storage / "m") as source:
            # Within the stated limits, a tiny file may still describe more than a fuzzer can wait for.
            with suppress(bundle.BundleError):
                if sum(source.info(key).nbytes for key in source) > _MAX_READ:
                    return
            bundle.ops.verify(source)
            bundle.load(storage / "m", framework="numpy")
            bundle.save(
                storage / "copy", source, allow_loss=True, format="torch" if target == "carry" else None
            )

    def scan():
        manager = bundle.CheckpointManager(storage / "d")
        manager.metrics(), manager.restore()

    actions = [lambda: state_file.read(storage / "d"), scan] if target == "state file" else [read]
    if target == "index":
        actions.append(lambda: bundle.merge([storage / "m"], storage / "merged"))
    if target == "adapter":
        actions.append(lambda: dict(bundle.ops.fold_lora({"a.weight": np.ones((2, 2))}, storage / "m")))
    if target == "zip":
        actions.append(lambda: bundle.pytorch.methods(io.BytesIO(files["/m"])))
    for action in actions:
        try:
            with listening(on_notice, lambda _: None):
                action()
        except (bundle.BundleError, FileNotFoundError) as error:
            messages.append(str(error))
    return messages
