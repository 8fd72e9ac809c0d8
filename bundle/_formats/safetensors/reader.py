"""Reads one safetensors file, or a sharded checkpoint through its index file."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import filterfalse, repeat
from typing import Any

import numpy as np

from bundle._core import dtypes, region
from bundle._core.errors import CorruptError, UnsupportedError
from bundle._core.last_answer import keeps_last_answer
from bundle._core.tensors import Audit, Context, TensorInfo
from bundle._formats.safetensors import has_header, layout
from bundle._formats.safetensors.layout import RECORD_FIELD, Header
from bundle._formats.weight_maps import ShardIndex
from bundle._state import record
from bundle._state import tree as trees
from bundle._storage import Location, ReadFile
from bundle._transfer.catalog import NO_CRC, Catalog, Pieces
from bundle._transfer.open_files import OpenFiles
from bundle._transfer.pieces import Piece
from bundle._transfer.stored import FEW, Stored, StoredTensors


class SafetensorsTensors(StoredTensors):
    def __init__(self, location: Location) -> None:
        file = location.open()
        super().__init__(location, file.version, None)
        self._files: OpenFiles | None = OpenFiles(location, file, location.folder.__truediv__)
        self._headers: dict[str, Header] = {}
        self._index = None if has_header(file.read(0, min(10, file.size))) else ShardIndex(location, file)
        self._shard_names = self._index.shards if self._index else [location.name]
        if self._index:
            self._files.prepare(self._shard_names)
            for name in self._shard_names:
                with suppress(CorruptError, FileNotFoundError):  # Reported by whatever needs that shard.
                    self._header(name)
            shards = self._index.homes({name: header.rows for name, header in self._headers.items()})
        else:
            self._files.hold(location.name, file)
            shards = dict.fromkeys(self._header(location.name).rows, location.name)
        if not self._index:
            _refuse_part_of_rank(location, self._header(location.name).metadata)
        self._omitted = {
            key: what for header in self._headers.values() for key, what in header.omitted.items()
        }
        keys = sorted(filterfalse(self._omitted.__contains__, shards))
        self._shards = dict(zip(keys, map(shards.__getitem__, keys), strict=True))

    def close(self) -> None:
        self._files = None

    def keys(self) -> list[str]:
        return list(self._shards)

    def _file(self, file_id: Any) -> ReadFile:
        return self._while_open(self._files)[file_id]

    def _header(self, name: str) -> Header:
        if name not in self._headers:
            file = self._index.opened(lambda: self._file(name)) if self._index else self._file(name)
            self._headers[name] = layout.read_header(file)
        return self._headers[name]

    def _entry(self, key: str) -> tuple[TensorInfo, int]:
        header = self._header(self._shards[key])
        if key not in header.rows:
            raise self._file(self._shards[key]).damaged(f"the index puts tensor {key!r} here, but it is not")
        return header.entry(key)

    @cached_property
    def _listed(self) -> tuple[Mapping[str, int], Catalog]:
        """The catalog of the shards that could be read, and each key's row. The last row is no tensor."""
        headers, rows, infos = list(self._headers.items()), dict[str, int](), list[TensorInfo | None]()
        forms, start = [], 0
        for name, header in headers:
            if self._index:
                rows |= {key: start + at for key, at in header.rows.items() if self._shards.get(key) == name}
            else:
                rows = header.rows
            forms.append(header.forms + len(infos))
            infos += header.infos
            start += len(header.forms)
        numbers = np.concatenate([*forms, [len(infos)]])
        sizes = np.array([info.nbytes if info else 0 for info in (*infos, None)], np.int64)[numbers]
        files = np.arange(len(headers) + 1).repeat([*map(len, forms), 1])
        offsets = np.concatenate([*(header.offsets for _, header in headers), [0]])
        pieces, counts = (
            Pieces.whole(files, offsets, sizes, np.full_like(sizes, NO_CRC)),
            files < len(headers),
        )
        names, firsts = [name for name, _ in headers], np.arange(len(sizes))
        return rows, Catalog([*infos, None], names, pieces, numbers, sizes, firsts, counts.astype(np.int64))

    @keeps_last_answer
    def _catalog(self, keys: Sequence[str]) -> Catalog:
        rows, catalog = self._listed
        return catalog.rows(np.fromiter(map(rows.get, keys, repeat(-1)), np.int64, len(keys)))

    def find(self, keys: Sequence[str]) -> list[TensorInfo | None]:
        if len(keys) > FEW:
            catalog = self._catalog(keys)
            if catalog.counts.all():
                return list(map(catalog.infos.__getitem__, catalog.forms.tolist()))
        return [self._entry(key)[0] if key in self._shards else None for key in keys]

    def _locate(self, keys: Sequence[str]) -> list[Stored]:
        tensors = []
        for key in keys:
            info, offset = self._entry(key)
            dtype, box = dtypes.BY_NAME[info.dtype_name], region.whole(info.shape)
            tensors.append(
                Stored(
                    info, [Piece(self._shards[key], offset, info.nbytes, None, key, dtype, box, info.shape)]
                )
            )
        return tensors

    @property
    def omitted(self) -> Mapping[str, str]:
        return self._omitted

    @cached_property
    def context(self) -> Context:
        metadata = dict(self._header(self._shard_names[0]).metadata) if self._shard_names else {}
        tree, metrics = None, dict[str, float]()
        if RECORD_FIELD in metadata:
            found = record.decode(metadata.pop(RECORD_FIELD).encode(errors="surrogatepass"), self.name)
            # One shard alone, or a file that another tool edited, is not what the record describes.
            if {leaf.key for leaf in trees.leaves(found.root)} == set(self._shards):
                tree, metrics = record.reconcile(found.root, self._shards, self.name), dict(found.metrics)
        folded = tuple(metadata.pop(layout.FOLDED_FIELD, "").split())
        return Context(tree, metrics=metrics, metadata=metadata, folded=folded, home=self.location)

    def audit(self) -> Audit:
        return Audit(
            self.keys(),
            (),
            ["safetensors has no checksums: only the header and the file's size could be checked"],
        )


def _refuse_part_of_rank(location: Location, metadata: Mapping[str, str]) -> None:
    """torch.distributed.checkpoint can write each rank's parts of tensors as if they were whole ones."""
    if offsets := metadata.get("DCP_SHARDING_INFO"):
        beside = location.folder.names() if location.name.startswith("shard-") else []
        ranks = {name[:12] for name in beside if name.startswith("shard-")}
        if len(ranks) > 1 or re.search(r'"saved_offsets": *\[[0, ]*[1-9]', offsets):
            raise UnsupportedError(
                f"{location} holds one rank's parts of tensors; its folder opens the whole"
            )
