"""The named runs of bytes in a zip, or in a legacy torch file."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from zlib_ng import zlib_ng as zlib

from bundle._core.errors import CorruptError, UnsupportedError
from bundle._storage import ReadFile

_MAX_INFLATION = 32
TEXT_ALLOWANCE = 16 << 20  # A record may inflate to its allowance whatever its stored size.
DATA_ALLOWANCE = 1 << 30
_STEP = 1 << 20


class ArchiveRecord(NamedTuple):
    name: str
    size: int
    stored_size: int
    crc: int | None = None
    deflated: bool = False
    header: int = 0  # In a zip, where its local header lies, and how the name there is encoded.
    encoding: str = "utf-8"


class Container(ABC):
    file: ReadFile

    @abstractmethod
    def find(self, name: str) -> ArchiveRecord | None: ...

    @abstractmethod
    def offset(self, record: ArchiveRecord) -> int:
        """Where the record's bytes start. They are known to lie inside the file."""

    def require(self, name: str, subject: str = "") -> ArchiveRecord:
        record = self.find(name)
        if record is None:
            raise self.file.damaged(f"{subject}the record {name!r} is missing")
        return record

    def read(self, record: ArchiveRecord, allowance: int = TEXT_ALLOWANCE, subject: str = "") -> bytearray:
        if record.size > max(allowance, _MAX_INFLATION * record.stored_size):
            raise UnsupportedError(
                f"{self.file.name}: {subject}the record {record.name!r} would inflate from "
                f"{record.stored_size} to {record.size} bytes, which is past the limit"
            )
        cursor = Cursor(self, record, subject)
        data = bytearray(record.size)
        cursor.read_into(memoryview(data))
        return data

    def verify(self, record: ArchiveRecord, subject: str = "") -> None:
        cursor, buffer = Cursor(self, record, subject), memoryview(bytearray(min(record.size, _STEP)))
        while cursor.left:
            cursor.read_into(buffer[: cursor.left])


class Cursor:
    """Reads a record front to back. The read that reaches its end raises if it is damaged."""

    def __init__(self, container: Container, record: ArchiveRecord, subject: str = "") -> None:
        self._file, self._record, self._subject = container.file, record, subject
        self._position = container.offset(record)
        self._end = self._position + record.stored_size
        self._inflater, self._crc = zlib.decompressobj(-zlib.MAX_WBITS), 0
        self.left = record.size

    def read_into(self, buffer: memoryview) -> None:
        for start in range(0, len(buffer), _STEP):
            part = buffer[start : start + _STEP]
            if self._record.deflated:
                self._inflate(part)
            else:
                self._file.read_into(self._position, part)
                self._position += len(part)
            self._crc = zlib.crc32(part, self._crc)
        self.left -= len(buffer)
        if not self.left and self._record.crc not in (None, self._crc):
            raise self._damaged("fails its checksum")

    def _inflate(self, buffer: memoryview) -> None:
        while buffer:
            data = self._inflater.unconsumed_tail
            if not data and not self._inflater.eof:
                data = self._file.read(self._position, min(_STEP, self._end - self._position))
                self._position += len(data)
            try:
                inflated = self._inflater.decompress(data, len(buffer))
            except zlib.error as error:  # type: ignore[misc]
                raise self._damaged(f"cannot be inflated: {error}") from None
            if not inflated and (not data or self._inflater.eof):
                raise self._damaged("inflates to less than its size")
            buffer[: len(inflated)] = inflated
            buffer = buffer[len(inflated) :]

    def _damaged(self, problem: str) -> CorruptError:
        return self._file.damaged(f"{self._subject}the record {self._record.name!r} {problem}")
