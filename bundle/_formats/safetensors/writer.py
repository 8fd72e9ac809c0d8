"""Writes a source as one safetensors file, or as shards with an index file."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate
from json.encoder import encode_basestring_ascii
from typing import NamedTuple

import numpy as np

from bundle._core import dtypes
from bundle._core.batching import runs_within
from bundle._core.derived import Derived
from bundle._core.errors import UnsupportedError
from bundle._core.parallel import thread_count
from bundle._core.reporting import listed, notify
from bundle._core.tensors import Tensors, distinct
from bundle._formats.base import SaveOptions, SavePlan, Writer
from bundle._formats.safetensors.layout import CODES, FOLDED_FIELD, METADATA_KEY, RECORD_FIELD, ShardFiles
from bundle._formats.weight_maps import INDEX_SUFFIX, MAX_JSON_SIZE
from bundle._state import record
from bundle._storage import Location, WriteFile
from bundle._storage.base import finishing
from bundle._storage.commit import replacing, stage
from bundle._storage.commit.staging import Data, Staging
from bundle._transfer.appender import Appender, in_batches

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
    keys = tensors.keys()
    if METADATA_KEY in tensors or not "".join(keys).isascii():
        for key in keys:
            if key == METADATA_KEY or key.encode(errors="replace").decode() != key:
                raise ValueError(f"safetensors cannot hold the key {key!r}; rename it")
    if not (limit and keys):
        return [keys]
    return [keys[run] for run in runs_within(np.array([info.nbytes for info in tensors.infos(keys)]), limit)]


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
    infos, forms = distinct(tensors.infos(keys))
    # Widest first, so that every tensor is aligned although the format allows no padding.
    widths = np.array([dtypes.BY_NAME[info.dtype_name].itemsize for info in infos], np.int64)
    order = (-widths[forms]).argsort(kind="stable")
    keys, forms, middles = list(map(keys.__getitem__, order.tolist())), forms[order], []
    for info in infos:
        code, shape = CODES[info.dtype_name], list(map(int, info.shape))
        if code == "F4":
            shape[-1:] = [2 * shape[-1]] if shape else [2]
        middles.append(f':{{"dtype":"{code}","shape":{shape},"data_offsets":['.replace(" ", ""))
    edges = list(accumulate(map([int(info.nbytes) for info in infos].__getitem__, forms.tolist()), initial=0))
    # An entry at a time, since a dict of them all would take several times the header's size.
    text, offset = (
        bytearray(json.dumps({METADATA_KEY: metadata}, separators=(",", ":"))[:-1].encode()),
        edges[-1],
    )
    columns = map(encode_basestring_ascii, keys), map(middles.__getitem__, forms.tolist()), edges, edges[1:]
    for name, middle, start, stop in zip(*columns, strict=False):
        text += f",{name}{middle}{start},{stop}]}}".encode()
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
    for batch in in_batches(tensors, shard.keys):
        if batch.is_packable:
            appender.write(batch.packed().data)
            continue
        for info, values in zip(batch.infos, batch.values(), strict=True):
            appender.write_tensor(info.nbytes, values, lambda *_: None, held=batch.held)
    appender.flush()


WRITER = Writer(
    CODES,
    _plan,
    lambda value: f"a value of type {type(value).__name__}",
    keeps_metadata=True,
)
