"""An open `PREFIX.index`, and the names of the files around it."""

import re
from collections import defaultdict
from collections.abc import Iterable

from bundle._core.errors import BundleError, CorruptError, UnsupportedError
from bundle._formats.bundle import compression, entries
from bundle._formats.bundle.table import Table
from bundle._protos import bundle_pb as pb
from bundle._storage import Location
from bundle._storage.base import names_containing
from bundle._storage.commit.leases import is_staged
from bundle._storage.commit.staging import FileSet

DATA_SUFFIX = r"\.data-\d{5,}-of-\d{5,}"
_READ_AT_ONCE = 1 << 20
_DATA_FILE = re.compile(f"(.+){DATA_SUFFIX}", re.DOTALL)
_OWN_FILE = re.compile(rf"(?:\.index|\.meta|{DATA_SUFFIX})\Z")


def _data_suffix(shard: int, shards: int) -> str:
    return f".data-{shard:05d}-of-{shards:05d}"


def data_file(prefix: Location, shard: int, shards: int) -> Location:
    return prefix + _data_suffix(shard, shards)


def prefix_of(path: Location) -> Location:
    """The prefix of which this would be the index, a data file or the graph; otherwise the path itself."""
    return Location(path.storage, _OWN_FILE.sub("", path.path))


def bundles_among(names: list[str]) -> list[str]:
    indexes = (name for name in names if name.endswith(".index") and name != ".index" and not is_staged(name))
    return sorted(name.removesuffix(".index") for name in indexes)


def data_files_among(names: list[str]) -> defaultdict[str, set[str]]:
    """The data files in a folder's listing, by the name of their bundle."""
    found = defaultdict[str, set[str]](set)
    for match in filter(None, map(_DATA_FILE.fullmatch, names)):
        found[match[1]].add(match[0])
    return found


class Index:
    def __init__(self, prefix: Location) -> None:
        self.prefix, self.location = prefix, prefix + ".index"
        self.file = self.location.storage.open_with_tail(self.location.path, _READ_AT_ONCE)
        self.table = Table(self.file)
        value = self.table.get(b"")
        if value is None:
            raise self.file.damaged("the index has no header")
        try:
            header = pb.Header.FromString(value)
            is_compressed = header.version.min_consumer == compression.VERSION
            self.compression = pb.Compression.FromString(header.compression) if is_compressed else None
        except entries.MALFORMED:
            raise self.file.damaged("the index's header is malformed") from None
        if not is_compressed:
            entries.check_version(header.version, self.file.name)
        if not 0 <= header.num_shards <= entries.MAX_SHARDS or header.endianness not in (0, 1):
            raise self.file.damaged(
                f"the header claims {header.num_shards} shards, endianness {header.endianness}"
            )
        self.shards, self.big_endian = header.num_shards, header.endianness == 1
        self.step_note: bytes = header.step_note

    def header_for(self, shards: int) -> bytes:
        """The header for a copy with that many data files."""
        packed = None if self.compression is None else self.compression.SerializeToString()
        return entries.encode_header(shards, self.big_endian, self.step_note, packed)

    def data_file(self, shard: int) -> Location:
        return data_file(self.prefix, shard, self.shards)

    def data_files(self) -> list[Location]:
        return list(map(self.data_file, range(self.shards)))

    def bad_entry(self, key: str, error: Exception) -> BundleError:
        kind = UnsupportedError if isinstance(error, UnsupportedError) else CorruptError
        return kind(f"{self.file.name}: tensor {key!r}: {error}")


def stored_size(prefix: Location) -> int:
    index = Index(prefix)
    return index.file.size + sum((file.version() or (0,))[0] for file in index.data_files())


class BundleFiles(FileSet):
    """A data file's name holds the shard count, so spare names are those of a higher count."""

    sweeps_all = True

    def __init__(self, prefix: Location) -> None:
        self._prefix, self.index = prefix, prefix + ".index"

    def among(self, names: Iterable[str]) -> set[str]:
        return data_files_among(names_containing(names, self._prefix.name + ".data-"))[self._prefix.name]

    def live(self) -> set[str]:
        return set(self.data_names(Index(self._prefix).shards, 0))

    def data_names(self, count: int, attempt: int) -> list[str]:
        name, shards = self._prefix.name, max(count, 1) + attempt
        return [name + _data_suffix(shard, shards) for shard in range(shards)]
