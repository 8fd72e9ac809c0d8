"""torch.save's format from before the zip.

    five pickles: a magic number, a version, system facts, the object, the storages' keys
    then, for each key: an int64 count of elements, and the elements

There are no checksums.
"""

from bundle._core.errors import UnsupportedError
from bundle._formats.records import ArchiveRecord, Container
from bundle._formats.torch import unpickle
from bundle._formats.torch.views import UnknownDType, parse_storage
from bundle._storage import ReadFile
from bundle._storage.stream import Stream

_MAGIC = 119547037146038801333356
_VERSION = 1001


class LegacyFile(Container):
    """Raises ValueError for a malformed pickle."""

    def __init__(self, file: ReadFile) -> None:
        self.file = file
        stream = Stream(file, read_ahead=1 << 20)
        magic, version, _, self.pickle, keys = (unpickle.parse(stream) for _ in range(5))
        if magic.value != _MAGIC or version.value != _VERSION or not isinstance(keys.value, list):
            raise ValueError("its preamble is not torch's")
        try:
            storages = {found.key: found for found in map(parse_storage, self.pickle.persistent_ids) if found}
        except UnknownDType as error:
            raise UnsupportedError(f"{file.name}: the size of a {error} is unknown to this version") from None
        self._records: dict[str, tuple[ArchiveRecord, int]] = {}
        position = stream.tell()
        for key in keys.value:
            if not isinstance(key, str) or key not in storages:
                raise ValueError("it lists a storage that nothing uses")
            size = storages[key].elements * storages[key].dtype.itemsize
            self._records[key] = ArchiveRecord(key, size, size), position + 8
            position += 8 + size
        self.size = position  # Of a whole file.
        self._counts = {key: storage.elements for key, storage in storages.items()}

    def find(self, name: str) -> ArchiveRecord | None:
        return self._records[name][0] if name in self._records else None

    def offset(self, record: ArchiveRecord) -> int:
        offset = self._records[record.name][1]
        self.file.require(offset, record.size, f"the storage {record.name!r} ")
        if int.from_bytes(self.file.read(offset - 8, 8), "little") != self._counts[record.name]:
            raise self.file.damaged(f"the storage {record.name!r} is not of the size that the pickle gives")
        return offset
