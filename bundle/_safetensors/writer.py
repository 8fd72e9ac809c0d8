"""Writes a source as one safetensors file, or as shards with an index file."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from bundle._core import dtypes
from bundle._core.errors import UnsupportedError
from bundle._core.parallel import thread_count
from bundle._core.reporting import notify, some
from bundle._core.source import Source
from bundle._safetensors.layout import CODES, MAX_JSON_SIZE, METADATA_KEY, RECORD_FIELD, ShardFiles
from bundle._state import record
from bundle._storage import Location, WriteFile
from bundle._storage.commit import Data, commit
from bundle._storage.staging import Staging, fresh_name, locked, replacing, sweep
from bundle._transfer.appender import Appender, in_batches


def plan_shards(source: Source, limit: int | None) -> list[list[str]]:
    shards: list[list[str]] = [[]]
    used, too_large = 0, []
    for key in source._tensor_keys():
        if key == METADATA_KEY or key.encode(errors="replace").decode() != key:
            raise ValueError(f"safetensors cannot hold the key {key!r}; rename it")
        size = source.info(key).nbytes
        if limit and size > limit:
            too_large.append(key)
        if limit and shards[-1] and used + size > limit:
            shards.append([])
            used = 0
        shards[-1].append(key)
        used += size
    if too_large:
        notify(f"kept whole, above the shard size, because safetensors has no slices: {some(too_large)}")
    return shards


def write_safetensors(
    source: Source, target: Location, durable: bool, shards: list[list[str]], indexed: bool
) -> None:
    """One shard is written as a single file, unless `indexed`."""
    # transformers refuses a file whose metadata lacks "format".
    metadata = {"format": "pt", **source._context.metadata}
    state = {}
    if tree := source._context.tree:
        state[RECORD_FIELD] = record.encode(record.Record(tree.root)).decode(errors="surrogatepass")
    files = ShardFiles(target)
    # Readers prefer the single file, so its appearing or going is the commit between the two forms.
    if len(shards) == 1 and not indexed:
        with replacing(target, durable) as file:
            _write_file(file, source, shards[0], metadata | state)
        with suppress(OSError), locked(target):
            _drop_hidden_shards(target, files, durable)
        return
    sweep(target.folder, only=target.name)
    with Staging(target, durable) as staging:
        data = [Data(fresh_name(staging.lease), disposable=True) for _ in shards]
        for number, keys in enumerate(shards):
            with data[number].location.creating(durable) as file:
                _write_file(file, source, keys, metadata if number else metadata | state)
        total = sum(source.info(key).nbytes for keys in shards for key in keys)

        def make_index(names: list[str]) -> bytes:
            weights = {key: name for name, keys in zip(names, shards, strict=True) for key in keys}
            index = {"metadata": {"total_size": total}, "weight_map": weights}
            return (json.dumps(index, indent=2, sort_keys=True) + "\n").encode()

        with locked(target):
            try:
                commit(staging, files, data, make_index)
                target.remove()
                staging.sync()
            finally:
                with suppress(OSError):
                    _drop_hidden_shards(target, files, durable)


def _drop_hidden_shards(single: Location, files: ShardFiles, durable: bool) -> None:
    if single.exists() and files.index.exists():
        for name in files.present():
            (single.folder / name).remove()
        if durable:
            single.storage.sync_folder(single.folder.path)
        files.index.remove()  # Last, as it is the only sign that those shards were this checkpoint's.


def _write_file(file: WriteFile, source: Source, keys: Sequence[str], metadata: dict[str, str]) -> None:
    infos = {key: source.info(key) for key in keys}
    # Widest first, so that every tensor is aligned although the format allows no padding.
    keys = sorted(keys, key=lambda key: -dtypes.BY_NAME[infos[key].dtype_name].itemsize)
    header: dict[str, Any] = {METADATA_KEY: metadata}
    offset = 0
    for key in keys:
        code, shape, size = CODES[infos[key].dtype_name], list(infos[key].shape), infos[key].nbytes
        if code == "F4":
            shape[-1:] = [2 * shape[-1]] if shape else [2]
        header[key] = {"dtype": code, "shape": shape, "data_offsets": [offset, offset + size]}
        offset += size
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_JSON_SIZE:
        raise UnsupportedError(
            f"a safetensors header of {len(text)} bytes is past the limit; set a shard size"
        )
    appender = Appender(file, None, thread_count())
    appender.write(len(text).to_bytes(8, "little") + text)
    for key, array in in_batches(source, keys):
        appender.write_tensor(source, key, array, lambda _: None)
    appender.flush()
