"""The table key of one slice of a tensor.

    00, the escaped name, 00 01, the rank, then a start and a length for each axis

The integers are encoded so that byte order is numeric order. A whole axis has length -1.
"""

from functools import lru_cache

import numpy as np

from bundle._core import ragged
from bundle._core.dtypes import Array
from bundle._core.ragged import Ragged

MAX_IN_COLUMNS = 1 << 48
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


def keys(names: Ragged, starts: Array, lengths: Array) -> Ragged:
    """The key of each of many slices of one rank. The arrays have a column for each axis."""
    count, rank = starts.shape
    text = names.data if len(names.data) <= names.lengths.sum() else ragged.joined([names]).data
    if not text.all() or text.max(initial=0) == 255:
        names = Ragged.of([head(name)[1:-2] for name in names.tolist()])
    middle = Ragged.repeated(b"\x00\x01" + tail((WHOLE_AXIS,) * rank)[: 2 if rank else 1], count)
    numbers = [_all_signed(column[:, axis]) for axis in range(rank) for column in (starts, lengths)]
    return ragged.joined([Ragged.repeated(b"\x00", count), names, middle, *numbers])


def _all_signed(values: Array) -> Ragged:
    """Each number must be at least -1, and less than MAX_IN_COLUMNS."""
    sizes = np.ones(len(values), np.int64)
    for shift in range(6, int(values.max(initial=0)).bit_length(), 7):
        sizes += values >> shift > 0
    words = (values ^ ((1 << sizes) - 1) << 7 * sizes).astype(">i8")
    return Ragged(words.view(np.uint8), np.arange(8, 8 * len(values) + 1, 8) - sizes, sizes)
