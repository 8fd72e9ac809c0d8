"""Reads one safetensors file, or a sharded checkpoint through its index file."""

from collections.abc import Iterator
from typing import Any

from bundle._core import dtypes, region
from bundle._core.errors import BundleError
from bundle._core.reporting import some
from bundle._core.source import Context, TensorInfo
from bundle._safetensors import layout
from bundle._safetensors.layout import INDEX_SUFFIX, RECORD_FIELD, SUFFIX, Header
from bundle._state import record
from bundle._state import tree as trees
from bundle._storage import Location, ReadFile
from bundle._transfer.fetcher import Piece
from bundle._transfer.open_files import OpenFiles
from bundle._transfer.stored import Stored, StoredSource


def has_header(start: bytes) -> bool:
    return start[8:9] == b"{" and start[7] == 0


def find(path: Location) -> Location | None:
    """The sharded form of `path`, or the one checkpoint in the folder `path`."""
    if (path + INDEX_SUFFIX).exists():
        return path + INDEX_SUFFIX
    names = path.names()
    singles = {name.removesuffix(INDEX_SUFFIX) for name in names if name.endswith(SUFFIX + INDEX_SUFFIX)}
    singles = singles or {name for name in names if name.endswith(SUFFIX)}
    if len(singles) > 1:
        raise BundleError(f"{path} holds several checkpoints; name one of {some(sorted(singles), 20)}")
    if not singles:
        return None
    (name,) = singles
    # transformers prefers the single file too.
    return path / (name if name in names else name + INDEX_SUFFIX)


class SafetensorsReader(StoredSource):
    def __init__(self, location: Location) -> None:
        file = location.open()
        super().__init__(location, file.version, None)
        self._files: OpenFiles | None = OpenFiles(location, file, location.folder.__truediv__)
        self._headers: dict[str, Header] = {}
        if has_header(file.read(0, min(9, file.size))):
            self._files.hold(location.name, file)
            self._shards = dict.fromkeys(self._header(location.name).tensors, location.name)
            self._shard_names = [location.name]
        else:
            self._shards = layout.read_weight_map(file)
            self._shard_names = sorted(set(self._shards.values()))
            self._files.pin(self._shard_names)
        self._shards = dict(sorted(self._shards.items()))

    def close(self) -> None:
        self._files = None

    def __iter__(self) -> Iterator[str]:
        return iter(self._shards)

    def __len__(self) -> int:
        return len(self._shards)

    def _file(self, file_id: Any) -> ReadFile:
        return self._while_open(self._files)[file_id]

    def _header(self, name: str) -> Header:
        if name not in self._headers:
            self._headers[name] = layout.read_header(self._file(name))
        return self._headers[name]

    def _find(self, key: str) -> TensorInfo | None:
        if key not in self._shards:
            return None
        header = self._header(self._shards[key])
        if key not in header.tensors and key not in header.omitted:
            raise self._file(self._shards[key]).damaged(f"the index puts tensor {key!r} here, but it is not")
        return header.tensors[key][0] if key in header.tensors else None

    def _stored(self, key: str) -> Stored:
        info, name = self.info(key), self._shards[key]
        offset, dtype = self._header(name).tensors[key][1], dtypes.BY_NAME[info.dtype_name]
        return Stored(
            info, [Piece(name, offset, info.nbytes, None, key, dtype, region.whole(info.shape), info.shape)]
        )

    def _tensor_keys(self) -> list[str]:
        return [key for key in self if key not in self._context.omitted]

    def _load_context(self) -> Context:
        headers = [self._header(name) for name in self._shard_names]
        omitted = {key: what for header in headers for key, what in header.omitted.items()}
        metadata = dict(headers[0].metadata) if headers else {}
        tree = None
        if RECORD_FIELD in metadata:
            root = record.decode(metadata.pop(RECORD_FIELD).encode(errors="surrogatepass"), self._name).root
            # One shard alone, or a file that another tool edited, is not what the record describes.
            if {leaf.key for leaf in trees.leaves(root)} == set(self._shards):
                tree = record.reconcile(root, self._shards, self._name)
        return Context(tree, omitted=omitted, metadata=metadata)

    def _caveats(self) -> list[str]:
        return ["safetensors has no checksums: only the header and the file's size could be checked"]
