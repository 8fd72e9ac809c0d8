"""The directory of a zip file, for the formats that are made of one."""

import struct
import zipfile

from bundle._formats.records import ArchiveRecord, Container
from bundle._storage import ReadFile
from bundle._storage.stream import Stream

LOCAL_SIGNATURE = b"PK\x03\x04"
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_READ_AHEAD = 64 << 10
_UTF8_NAME, _ENCRYPTED = 0x800, 0x1


def members_of(file: ReadFile) -> list[zipfile.ZipInfo]:
    try:
        return zipfile.ZipFile(Stream(file)).infolist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError, struct.error) as error:
        if isinstance(error.__context__, OSError):  # zipfile takes a failed read for a bad file.
            raise error.__context__ from None
        problem = f"its zip directory is missing or damaged; the file may be cut short ({error})"
        raise file.damaged(problem) from None


class Zip(Container):
    _top = ""  # The folder that holds every record, and is no part of their names.

    def __init__(self, file: ReadFile, members: list[zipfile.ZipInfo] | None = None) -> None:
        self.file = file
        self.records: dict[str, ArchiveRecord] = {}
        self._offsets: dict[str, int] = {}
        self._window = 0, b""
        for member in members_of(file) if members is None else members:
            self._add(member, self._name_of(member.orig_filename))

    def _name_of(self, path: str) -> str:
        return path

    @staticmethod
    def _folded(name: str, /) -> str:
        """The form in which names are compared."""
        return name

    def _add(self, member: zipfile.ZipInfo, name: str) -> None:
        path, deflated = member.orig_filename, member.compress_type == zipfile.ZIP_DEFLATED
        if path.endswith("/"):
            return
        is_stored = member.compress_type == zipfile.ZIP_STORED and member.compress_size == member.file_size
        if member.flag_bits & _ENCRYPTED or not (deflated or is_stored):
            raise self.file.damaged(f"the record {name!r} is neither stored nor deflated")
        # torch writes a CRC of 0 when it is told not to compute one.
        crc = member.CRC if member.CRC or not member.file_size else None
        encoding = "utf-8" if member.flag_bits & _UTF8_NAME else "cp437"
        sizes = member.file_size, member.compress_size
        record = ArchiveRecord(name, *sizes, crc, deflated, member.header_offset, encoding)
        if self.records.setdefault(self._folded(name), record) is not record:
            raise self.file.damaged(f"the record {name!r} is listed twice")

    def find(self, name: str) -> ArchiveRecord | None:
        return self.records.get(self._folded(name))

    def offset(self, record: ArchiveRecord) -> int:
        if record.name not in self._offsets:
            start, path = record.header, (self._top + record.name).encode(record.encoding)
            subject = f"the record {record.name!r} "
            self.file.require(start, _LOCAL_HEADER.size + len(path), subject)
            header = self._header_at(start, _LOCAL_HEADER.size + len(path), record.stored_size)
            signature, name_size, extra_size = _LOCAL_HEADER.unpack_from(header)
            if (signature, name_size, header[_LOCAL_HEADER.size :]) != (LOCAL_SIGNATURE, len(path), path):
                raise self.file.damaged(f"{subject}has a header that disagrees with the zip directory")
            self.file.require(start + len(header) + extra_size, record.stored_size, subject)
            self._offsets[record.name] = start + len(header) + extra_size
        return self._offsets[record.name]

    def _header_at(self, start: int, size: int, record_size: int) -> bytes:
        """A small record's neighbours are likely to be wanted next, so they are read with it."""
        origin, window = self._window
        if not origin <= start <= origin + len(window) - size:
            wanted = max(size, _READ_AHEAD if record_size < 4096 and len(self.records) > 500 else 0)
            origin, window = self._window = start, self.file.read(start, min(wanted, self.file.size - start))
        return window[start - origin : start - origin + size]
