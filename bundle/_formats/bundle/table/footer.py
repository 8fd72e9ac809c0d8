"""The last 48 bytes: the metaindex block's handle, the top block's, zeros up to byte 40, the magic.

A handle is a varint offset and a varint size, which leaves out the block's trailer.
"""

from typing import NamedTuple

from bundle._formats.bundle.table import varint
from bundle._storage import ReadFile

MAGIC = bytes.fromhex("57fb808b247547db")
SIZE = 48
TRAILER_SIZE = 5


class Handle(NamedTuple):
    offset: int
    size: int

    def encode(self) -> bytes:
        return varint.encode(self.offset) + varint.encode(self.size)

    @classmethod
    def decode(cls, data: bytes, position: int = 0) -> tuple["Handle", int]:
        offset, position = varint.decode(data, position)
        size, position = varint.decode(data, position)
        return cls(offset, size), position


def encode(metaindex: Handle, top: Handle) -> bytes:
    return (metaindex.encode() + top.encode()).ljust(SIZE - len(MAGIC), b"\0") + MAGIC


def decode(footer: bytes) -> Handle:
    """The top block's handle."""
    if len(footer) < SIZE or not footer.endswith(MAGIC):
        raise ValueError("no table footer: the file is cut short, or is not a checkpoint's index")
    _, position = Handle.decode(footer)
    return Handle.decode(footer, position)[0]


def has_magic(file: ReadFile) -> bool:
    return file.size >= len(MAGIC) and file.read(file.size - len(MAGIC), len(MAGIC)) == MAGIC
