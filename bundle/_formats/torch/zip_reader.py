"""torch's zip container. All records share one top folder, and their names ignore case."""

import io

from bundle._core.errors import UnsupportedError
from bundle._formats.torch import is_torch_archive, unpickle
from bundle._formats.zips import Zip, members_of
from bundle._storage import ReadFile

_MAX_VERSION = 10
_BULK_FOLDERS = ("data/", "code/", "constants/")


def _ends_archive(file: ReadFile, stop: int) -> bool:
    return stop >= 22 and file.read(stop - 22, 4) == b"PK\5\6"


class Archive(Zip):
    def __init__(self, file: ReadFile) -> None:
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
        self._top = members[0].orig_filename.partition("/")[0] + "/" if members else ""
        super().__init__(file, members)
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

    def _name_of(self, path: str) -> str:
        if not path.startswith(self._top):
            raise self.file.damaged(f"not a sound PyTorch archive: {path!r} is outside its top folder")
        return path.removeprefix(self._top)

    @staticmethod
    def _folded(name: str, /) -> str:
        return name if name.islower() else name.lower()  # A second string for each would add up.

    def is_big_endian(self) -> bool:
        record = self.find("byteorder")
        order = self.read(record) if record else b"little"
        if order not in (b"little", b"big"):
            raise self.file.damaged("its byte order is neither little nor big")
        return order == b"big"


def parse_record(archive: Archive, name: str) -> unpickle.Parsed:
    return unpickle.parse(io.BytesIO(archive.read(archive.require(name))))
