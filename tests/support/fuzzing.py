"""The fuzzer's targets. An input's first byte picks one; the rest is its fields, joined by SEPARATOR.

Most targets wrap the fields in a container with true checksums, so that mutations reach the parsers.
"""

import io
import zipfile
from contextlib import suppress

import numpy as np

import bundle
from bundle._core.reporting import listening, on_notice
from bundle._state.record import RECORD_KEY
from bundle._table import build_table
from bundle._tf import state_file
from tests.support.handmade import snappy_table
from tests.support.samples import DATA
from tests.support.simulated import Simulated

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
TARGETS = ("file", "index", "v1", "snappy", "zip", "record", "state file")
_MAX_READ = 1 << 24


def pack(target, fields):
    return bytes([TARGETS.index(target)]) + SEPARATOR.join(fields)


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
            bundle.save((storage := Simulated()) / "m", {"w": np.ones(1), RECORD_KEY: np.array(body, object)})
            return storage.image()
    return {"/d/checkpoint": body}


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
            bundle.save(storage / "copy", source, allow_loss=True)

    actions = [lambda: state_file.read(storage / "d")] if target == "state file" else [read]
    if target == "index":
        actions.append(lambda: bundle.merge([storage / "m"], storage / "merged"))
    if target == "zip":
        actions.append(lambda: bundle.pytorch.methods(io.BytesIO(files["/m"])))
    for action in actions:
        try:
            with listening(on_notice, lambda _: None):
                action()
        except (bundle.BundleError, FileNotFoundError) as error:
            messages.append(str(error))
    return messages
