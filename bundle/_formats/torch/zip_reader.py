"""The zip container. All records share one top folder, and their names ignore case."""

import io
import struct
import zipfile

from bundle._core.errors import UnsupportedError
from bundle._formats.torch import is_torch_archive, unpickle
from bundle._formats.torch.records import ArchiveRecord, Container
from bundle._formats.zips import members_of
from bundle._storage import ReadFile

LOCAL_SIGNATURE = b"PK\x03\x04"
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_UTF8_NAME, _ENCRYPTED = 0x800, 0x1
_MAX_VERSION = 10
_BULK_FOLDERS = ("data/", "code/", "constants/")


def _ends_archive(file: ReadFile, stop: int) -> bool:
    return stop >= 22 and file.read(stop - 22, 4) == b"PK\5\6"


class Archive(Container):
    def __init__(self, file: ReadFile) -> None:
        self.file = file
        self.records: dict[str, ArchiveRecord] = {}  # By lower-case name.
        self._headers: dict[str, tuple[int, bytes]] = {}
        self._offsets: dict[str, int] = {}
        if file.size >= 8 and file.read(4, 4) == b"PTMF":
            raise UnsupportedError(f"{file.name} is a flatbuffer for the lite interpreter, which is not read")
        members = members_of(file)
        if members and not is_torch_archive([member.orig_filename for member in members]):
            raise UnsupportedError(f"{file.name} is a zip file, but not a PyTorch archive")
        start = min((member.header_offset for member in members), default=0)
        if 0 < start < file.size and _ends_archive(file, start):
            raise UnsupportedError(
                f"{file.name} is several archives end to end, as a torch.distributed.checkpoint (DCP) "
                "shard is; open the folder that holds its .metadata"
            )
        top = members[0].orig_filename.partition("/")[0] + "/" if members else ""
        for member in members:
            self._add(member, top)
        for record in self.records.values():
            # The directory has no checksum, and a damaged name would make an optional record vanish.
            if not record.name.startswith(_BULK_FOLDERS):
                self.offset(record)
        found = self.find(".data/version") or self.find("version")
        if found is None:
            raise file.damaged("it has no version record")
        text = self.read(found).strip()
        if not (text.isdigit() and len(text) < 10):
            raise file.damaged("its version record is not a number")
        self.version = int(text)
        if not 1 <= self.version <= _MAX_VERSION:
            raise UnsupportedError(
                f"{file.name}: archive version {self.version} is not from 1 to {_MAX_VERSION}"
            )

    def _add(self, member: zipfile.ZipInfo, top: str) -> None:
        path = member.orig_filename
        if not path.startswith(top):
            raise self.file.damaged(f"not a sound PyTorch archive: {path!r} is outside its top folder")
        if path.endswith("/"):
            return
        name, deflated = path.removeprefix(top), member.compress_type == zipfile.ZIP_DEFLATED
        is_stored = member.compress_type == zipfile.ZIP_STORED and member.compress_size == member.file_size
        if member.flag_bits & _ENCRYPTED or not (deflated or is_stored):
            raise self.file.damaged(f"the record {name!r} is neither stored nor deflated")
        if name.lower() in self.records:
            raise self.file.damaged(f"the record {name!r} is listed twice")
        # torch writes a CRC of 0 when it is told not to compute one.
        crc = member.CRC if member.CRC or not member.file_size else None
        self.records[name.lower()] = ArchiveRecord(
            name, member.file_size, member.compress_size, crc, deflated
        )
        self._headers[name] = (
            member.header_offset,
            path.encode("utf-8" if member.flag_bits & _UTF8_NAME else "cp437"),
        )

    def find(self, name: str) -> ArchiveRecord | None:
        return self.records.get(name.lower())

    def offset(self, record: ArchiveRecord) -> int:
        if record.name not in self._offsets:
            start, path = self._headers[record.name]
            subject = f"the record {record.name!r} "
            self.file.require(start, _LOCAL_HEADER.size + len(path), subject)
            header = self.file.read(start, _LOCAL_HEADER.size + len(path))
            signature, name_size, extra_size = _LOCAL_HEADER.unpack_from(header)
            if (signature, name_size, header[_LOCAL_HEADER.size :]) != (LOCAL_SIGNATURE, len(path), path):
                raise self.file.damaged(f"{subject}has a header that disagrees with the zip directory")
            self.file.require(start + len(header) + extra_size, record.stored_size, subject)
            self._offsets[record.name] = start + len(header) + extra_size
        return self._offsets[record.name]

    def is_big_endian(self) -> bool:
        record = self.find("byteorder")
        order = self.read(record) if record else b"little"
        if order not in (b"little", b"big"):
            raise self.file.damaged("its byte order is neither little nor big")
        return order == b"big"


def parse_record(archive: Archive, name: str) -> unpickle.Parsed:
    return unpickle.parse(io.BytesIO(archive.read(archive.require(name))))
