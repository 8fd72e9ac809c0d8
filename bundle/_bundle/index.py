"""An open `PREFIX.index`, and the names of the files around it."""

import re
from collections import defaultdict

from bundle._bundle import entries
from bundle._core.errors import BundleError, CorruptError, UnsupportedError
from bundle._protos import bundle_pb as pb
from bundle._storage import Location
from bundle._storage.commit import FileSet
from bundle._storage.staging import Staging, sweep
from bundle._table import Table

DATA_SUFFIX = r"\.data-\d{5,}-of-\d{5,}"
_DATA_FILE = re.compile(f"(.+){DATA_SUFFIX}", re.DOTALL)


def _data_suffix(shard: int, shards: int) -> str:
    return f".data-{shard:05d}-of-{shards:05d}"


def data_file(prefix: Location, shard: int, shards: int) -> Location:
    return prefix + _data_suffix(shard, shards)


def data_files_among(names: list[str]) -> defaultdict[str, set[str]]:
    """The data files in a folder's listing, by the name of their bundle."""
    found = defaultdict[str, set[str]](set)
    for match in filter(None, map(_DATA_FILE.fullmatch, names)):
        found[match[1]].add(match[0])
    return found


class Index:
    def __init__(self, prefix: Location) -> None:
        self.prefix, self.location = prefix, prefix + ".index"
        self.file = self.location.open()
        self.table = Table(self.file)
        value = self.table.get(b"")
        if value is None:
            raise self.file.damaged("the index has no header")
        try:
            header = pb.Header.FromString(value)
        except entries.MALFORMED:
            raise self.file.damaged("the index's header is malformed") from None
        entries.check_version(header.version, self.file.name)
        if not 0 <= header.num_shards <= entries.MAX_SHARDS or header.endianness not in (0, 1):
            raise self.file.damaged(
                f"the header claims {header.num_shards} shards, endianness {header.endianness}"
            )
        self.shards, self.big_endian = header.num_shards, header.endianness == 1

    def data_file(self, shard: int) -> Location:
        return data_file(self.prefix, shard, self.shards)

    def bad_entry(self, key: str, error: Exception) -> BundleError:
        kind = UnsupportedError if isinstance(error, UnsupportedError) else CorruptError
        return kind(f"{self.file.name}: tensor {key!r}: {error}")


class BundleFiles(FileSet):
    """A data file's name holds the shard count, so spare names are those of a higher count."""

    def __init__(self, prefix: Location) -> None:
        self._prefix, self.index = prefix, prefix + ".index"

    def present(self) -> set[str]:
        pattern = re.compile(re.escape(self._prefix.name) + DATA_SUFFIX)
        return set(filter(pattern.fullmatch, self._prefix.folder.names()))

    def live(self) -> set[str]:
        try:
            return set(self.data_names(Index(self._prefix).shards, 0))
        except FileNotFoundError:
            return set()
        except BundleError:
            return self.present()

    def data_names(self, count: int, attempt: int) -> list[str]:
        name, shards = self._prefix.name, max(count, 1) + attempt
        return [name + _data_suffix(shard, shards) for shard in range(shards)]

    def remove(self, data: set[str], durable: bool) -> None:
        """The index goes first, so what is left is never a broken bundle. The caller holds the lock."""
        self.index.remove()
        self._remove_data(data, durable)


def tidy(prefix: Location) -> None:
    BundleFiles(prefix).tidy()


def stage(prefix: Location, durable: bool) -> Staging:
    """Begin a write, first freeing the space that dead writers in this folder took."""
    sweep(prefix.folder, tidy=tidy)
    return Staging(prefix, durable)
