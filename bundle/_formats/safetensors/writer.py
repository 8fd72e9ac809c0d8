"""Writes a source as one safetensors file, or as shards with an index file."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from bundle._core import dtypes
from bundle._core.derived import Derived
from bundle._core.errors import UnsupportedError
from bundle._core.parallel import thread_count
from bundle._core.reporting import listed, notify
from bundle._core.tensors import Tensors
from bundle._formats.base import SaveOptions, SavePlan, Writer
from bundle._formats.safetensors.layout import CODES, FOLDED_FIELD, METADATA_KEY, RECORD_FIELD, ShardFiles
from bundle._formats.weight_maps import INDEX_SUFFIX, MAX_JSON_SIZE
from bundle._state import record
from bundle._storage import Location, WriteFile
from bundle._storage.base import finishing
from bundle._storage.commit import replacing, stage
from bundle._storage.commit.staging import Data, Staging
from bundle._transfer.appender import Appender, one_by_one

_CONTENT_HASH = re.compile(r"modelspec\.hash_\w+|sshs_\w*hash|(content_|model_)?(hash|checksum|sha256|md5)")


class _File(NamedTuple):
    header: bytes
    keys: Sequence[str]
    data_size: int


def _single(target: Location) -> Location:
    return Location(target.storage, target.path.removesuffix(INDEX_SUFFIX))


def _plan(tensors: Tensors, target: Location, options: SaveOptions) -> SavePlan:
    shards = _plan_shards(tensors, options.max_shard_size)
    # transformers refuses a file whose metadata lacks "format".
    metadata = {"format": "pt", **tensors.context.metadata}
    if isinstance(tensors, Derived) and (hashes := list(filter(_CONTENT_HASH.fullmatch, metadata))):
        notify(f"the metadata {listed(hashes)} is dropped, as it is a hash of the input")
        metadata = {name: text for name, text in metadata.items() if name not in hashes}
    metadata |= {FOLDED_FIELD: " ".join(tensors.context.folded)} if tensors.context.folded else {}
    state = record.of_context(tensors.context) if tensors.context.tree else None
    first = metadata | ({RECORD_FIELD: state.decode(errors="surrogatepass")} if state else {})
    files = [_laid_out(tensors, keys, metadata if at else first) for at, keys in enumerate(shards)]
    # A generous bound on each line of the index file, which names the key and its shard.
    line = len(json.dumps(target.name)) + 48
    if len(shards) > 1 and sum(len(json.dumps(key)) + line for key in tensors.keys()) > MAX_JSON_SIZE:
        raise UnsupportedError(f"the index file of {target} would pass {MAX_JSON_SIZE} bytes; write a bundle")
    return SavePlan(tensors, len(shards), partial(_write, tensors, options.durable, files))


def _plan_shards(tensors: Tensors, limit: int | None) -> list[list[str]]:
    shards: list[list[str]] = [[]]
    used = 0
    keys = tensors.keys()
    for key, info in zip(keys, tensors.infos(keys), strict=True):
        if key == METADATA_KEY or key.encode(errors="replace").decode() != key:
            raise ValueError(f"safetensors cannot hold the key {key!r}; rename it")
        size = info.nbytes
        if limit and shards[-1] and used + size > limit:
            shards.append([])
            used = 0
        shards[-1].append(key)
        used += size
    return shards


def _write(tensors: Tensors, durable: bool, shards: list[_File], named: Location) -> None:
    """One shard is written as a single file, unless the index file is the one named."""
    target = _single(named)
    # Readers prefer the single file, so its appearing or going is the commit between the two forms.
    if len(shards) == 1 and target == named:
        with replacing(target, durable) as file:
            _write_file(file, tensors, shards[0])
        with suppress(OSError):
            if (target + INDEX_SUFFIX).exists():
                with stage(target, durable, ShardFiles) as staging:
                    staging.exclusively(partial(_drop_hidden_shards, staging))
        return
    with stage(target, durable, ShardFiles) as staging:
        lease = staging.share()
        data = [Data(lease.fresh_name(), disposable=True) for _ in shards]
        for number, shard in enumerate(shards):
            with finishing(lease.create(data[number].location)) as file:
                _write_file(file, tensors, shard)
        total = sum(shard.data_size for shard in shards)

        def make_index(names: list[str]) -> bytes:
            weights = {key: name for name, shard in zip(names, shards, strict=True) for key in shard.keys}
            index = {"metadata": {"total_size": total}, "weight_map": weights}
            return (json.dumps(index, indent=2, sort_keys=True) + "\n").encode()

        def commit() -> None:
            try:
                staging.commit(data, make_index, lambda: None)
                target.remove()
                staging.sync()
            finally:
                with suppress(OSError):
                    _drop_hidden_shards(staging)

        staging.exclusively(commit)


def _drop_hidden_shards(staging: Staging) -> None:
    folder, files = staging.target.folder, staging.files
    if staging.target.exists() and files.index.exists():
        for name in files.among(folder.names()):
            (folder / name).remove()
        staging.sync()
        files.index.remove()  # Last, as it is the only sign that those shards were this checkpoint's.


def _laid_out(tensors: Tensors, keys: Sequence[str], metadata: dict[str, str]) -> _File:
    infos = dict(zip(keys, tensors.infos(keys), strict=True))
    # Widest first, so that every tensor is aligned although the format allows no padding.
    keys = sorted(keys, key=lambda key: -dtypes.BY_NAME[infos[key].dtype_name].itemsize)
    # An entry at a time, since a dict of them all would take several times the header's size.
    text, offset = bytearray(json.dumps({METADATA_KEY: metadata}, separators=(",", ":"))[:-1].encode()), 0
    for key in keys:
        info = infos[key]
        code, shape, size = CODES[info.dtype_name], list(map(int, info.shape)), int(info.nbytes)
        if code == "F4":
            shape[-1:] = [2 * shape[-1]] if shape else [2]
        fields = f'"dtype":"{code}","shape":{shape},"data_offsets":{[offset, offset + size]}'.replace(" ", "")
        text += f",{json.dumps(key)}:{{{fields}}}".encode()
        offset += size
    text += b"}" + b" " * (-(len(text) + 1) % 8)
    if len(text) > MAX_JSON_SIZE:
        raise UnsupportedError(
            f"a safetensors header of {len(text)} bytes is past the limit; set a shard size"
        )
    return _File(len(text).to_bytes(8, "little") + text, keys, offset)


def _write_file(file: WriteFile, tensors: Tensors, shard: _File) -> None:
    appender = Appender(file, None, thread_count())
    # ext4 writes a file out when it is renamed over another, unless all of its space was reserved.
    file.reserve(0, len(shard.header) + shard.data_size)
    appender.write(shard.header)
    for info, values, held in one_by_one(tensors, shard.keys):
        appender.write_tensor(info.nbytes, values, lambda *_: None, held=held)
    appender.flush()


WRITER = Writer(
    CODES,
    _plan,
    lambda value: f"a value of type {type(value).__name__}",
    keeps_metadata=True,
)
