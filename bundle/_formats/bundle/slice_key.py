"""The table key of one slice of a tensor.

    00, the escaped name, 00 01, the rank, then a start and a length for each axis

The integers are encoded so that byte order is numeric order. A whole axis has length -1.
"""

from functools import lru_cache

Extents = tuple[tuple[int, int], ...]
WHOLE_AXIS = (0, -1)


def head(name: bytes) -> bytes:
    if 0 in name or 255 in name:
        name = b"\x00\xff".join([run.replace(b"\xff", b"\xff\x00") for run in name.split(b"\x00")])
    return b"\x00" + name + b"\x00\x01"


def tail(extents: Extents) -> bytes:
    rank = b"\x01" + bytes([len(extents)]) if extents else b"\x00"
    return rank + b"".join([_signed(value) for extent in extents for value in extent])


@lru_cache(maxsize=4096)
def _signed(value: int) -> bytes:
    size = (~value if value < 0 else value).bit_length() // 7 + 1
    top_bits = ((1 << size) - 1) << (7 * size)
    return ((value % (1 << 8 * size)) ^ top_bits).to_bytes(size, "big")
