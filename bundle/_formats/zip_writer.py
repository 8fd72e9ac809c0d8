"""Writes a zip in torch's own layout, on which torch may rely to compute offsets.

local header | name | zip64 field, if needed | "FB" padding | data, aligned | descriptor
... central directory | zip64 end record and locator | end record
"""

import struct
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import repeat

import numpy as np

from bundle._core.batching import SMALL, collector_paused
from bundle._core.checksum import CRC32
from bundle._core.parallel import thread_count
from bundle._core.tensors import Tensors
from bundle._formats.zips import LOCAL_SIGNATURE
from bundle._storage import WriteFile
from bundle._transfer.appender import Appender, one_by_one, small_bytes

ALIGNMENT = 64
_U16_MAX, _U32_MAX = 0xFFFF, 0xFFFFFFFF
_HEADER = struct.Struct("<4s2xH18xHH")
_PADDINGS = [struct.pack("<2sH", b"FB", size) + b"Z" * size for size in range(ALIGNMENT)]
_UTF8_NAME, _HAS_DESCRIPTOR = 0x800, 0x8


@dataclass(slots=True)
class _Member:
    name: bytes
    offset: int
    size: int
    crc: int = 0
    preamble: bytes = b""  # What comes before a tensor's values.

    @property
    def flags(self) -> int:
        return _UTF8_NAME | (_HAS_DESCRIPTOR if self.size else 0)

    @property
    def zip64(self) -> bytes:
        if self.size < _U32_MAX > self.offset:
            return b""
        large = [value for value in (self.size, self.size, self.offset) if value >= _U32_MAX]
        return struct.pack(f"<HH{len(large)}Q", 1, 8 * len(large), *large)

    def descriptor(self, crc: int, _: object = ()) -> bytes:
        if self.preamble:
            crc = CRC32.join([(zlib.crc32(self.preamble), 0), (crc, self.size - len(self.preamble))])
        self.crc = crc
        layout = "<4sIQQ" if self.zip64 else "<4sIII"
        return struct.pack(layout, b"PK\x07\x08", crc, self.size, self.size) if self.size else b""

    def directory_entry(self) -> bytes:
        size, offset, extra = min(self.size, _U32_MAX), min(self.offset, _U32_MAX), self.zip64
        fields = self.flags, self.crc, size, size, len(self.name), len(extra), offset
        return struct.pack("<4s4xH6xIIIHH10xI", b"PK\x01\x02", *fields) + self.name + extra


class ZipWriter:
    def __init__(self, file: WriteFile, top: str = "") -> None:
        self._top = top
        self._appender = Appender(file, CRC32, thread_count())
        self._members: list[_Member] = []

    def add(self, name: str, data: bytes) -> None:
        member = self._begin(name, len(data), data)
        self._appender.write(member.descriptor(zlib.crc32(data)))

    def add_tensors(
        self,
        tensors: Tensors,
        keys: list[str],
        names: Iterable[str],
        preambles: Iterable[bytes] = repeat(b""),
    ) -> None:
        entries = zip(one_by_one(tensors, keys), names, preambles, strict=False)
        with collector_paused(len(keys) * tensors.traits.is_resident):  # An edit may make cycles.
            for (info, values, held), name, preamble in entries:
                if info.nbytes <= SMALL and type(values) is np.ndarray:
                    self.add(name, preamble + small_bytes(values))
                    continue
                member = self._begin(name, len(preamble) + info.nbytes, preamble)
                trailer, member.preamble = len(member.descriptor(0)), preamble
                self._appender.write_tensor(info.nbytes, values, member.descriptor, trailer, held)

    def finish(self) -> None:
        self._appender.flush()
        start, count = self._appender.offset, len(self._members)
        directory = b"".join(member.directory_entry() for member in self._members)
        size, short_count = len(directory), min(count, _U16_MAX)
        ends = (
            struct.pack("<4sQHH8xQQQQ", b"PK\x06\x06", 44, 0x31E, 45, count, count, size, start),
            struct.pack("<4s4xQI", b"PK\x06\x07", start + size, 1),
            struct.pack(
                "<4s4xHHII2x",
                b"PK\x05\x06",
                short_count,
                short_count,
                min(size, _U32_MAX),
                min(start, _U32_MAX),
            ),
        )
        self._appender.write(b"".join([directory, *ends]))
        self._appender.flush()

    def _begin(self, name: str, size: int, start: bytes) -> _Member:
        """Writes its header, and the `start` of its data."""
        member = _Member(path := (self._top + name).encode(), offset := self._appender.offset, size)
        zip64 = member.zip64
        padding = -(offset + 30 + len(path) + len(zip64) + 4) % ALIGNMENT
        header = _HEADER.pack(LOCAL_SIGNATURE, member.flags, len(path), len(zip64) + 4 + padding)
        self._appender.write(b"".join([header, path, zip64, _PADDINGS[padding], start]))
        self._members.append(member)
        return member

    def serialization_id(self) -> bytes:
        """torch's hash of the members so far."""
        self._appender.flush()
        names = contents = 0
        for member in self._members:
            names = zlib.crc32(member.name, names)
            if member.size:
                contents ^= (member.crc + 0x9E3779B9 + (contents << 6) + (contents >> 2)) % (1 << 64)
        return b"%020d%020d" % (names, contents)
