"""Parses many entries at once, a field at a time, where they are laid out as every known writer lays them."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from bundle._core.checksum import unmask
from bundle._core.dtypes import Array
from bundle._core.errors import UnsupportedError
from bundle._formats.bundle.entries import MALFORMED, parse_form

_DTYPE, _SHAPE, _SHARD, _OFFSET, _SIZE, _CRC = 0x08, 0x12, 0x18, 0x20, 0x28, 0x35  # Each field's tag.
_MAX_VARINT = 8  # Bytes. A longer one may be negative.
_REACH = 4 + 255 + 3 * (1 + _MAX_VARINT) + 5  # How far past its start a misshapen entry may be read.


class Columns(NamedTuple):
    form_sizes: list[int]  # Of the dtype and shape with which each begins; 0 if it needs the full parser.
    shards: list[int]
    shard_ends: list[int]  # Where the fields after the shard's number begin.
    offsets: list[int]
    sizes: list[int]
    crcs: list[int]


def parse(entries: Sequence[bytes], shards: int) -> Columns:
    data = np.frombuffer(b"".join([*entries, bytes(_REACH)]), np.uint8)
    lengths = np.fromiter(map(len, entries), np.int64, len(entries))
    starts = lengths.cumsum() - lengths
    is_usual = (
        (data[starts] == _DTYPE) & (data[starts + 2] == _SHAPE) & (data[starts + 1] | data[starts + 3] < 128)
    )
    form_sizes = data[starts + 3].astype(np.int64) + 4
    at = starts + form_sizes
    shard = _varint(data, at, _SHARD, is_usual)
    shard_ends = at - starts
    offset, size = (_varint(data, at, tag, is_usual) for tag in (_OFFSET, _SIZE))
    is_usual &= (data[at] == _CRC) & (at + 5 == starts + lengths) & (shard < shards)
    masked: Any = data[at[:, np.newaxis] + np.arange(1, 5)].view("<u4").ravel().astype(np.int64)
    crcs: Any = unmask(masked)
    found = form_sizes * is_usual, shard, shard_ends, offset, size, crcs
    return Columns(*(column.tolist() for column in found))


class Forms(dict[bytes, tuple[Any, ...]]):
    """By an entry's first bytes: its size, info, dtype, box and shape, or Nones unless it holds numbers."""

    def __missing__(self, start: bytes) -> tuple[Any, ...]:
        self[start] = (None,) * 5
        with suppress(*MALFORMED, UnsupportedError):
            if start and (form := parse_form(start[1], start[4:])).dtype.itemsize:
                self[start] = form.info.nbytes, form.info, form.dtype, form.box, form.info.shape
        return self[start]


def _varint(data: Array, at: Array, tag: int, is_usual: Array) -> Array:
    """The field where it is next, and otherwise 0. Moves `at` past it."""
    values, going = np.zeros(len(at), np.int64), data[at] == tag
    at += going
    for shift in range(0, 7 * _MAX_VARINT, 7):
        if not going.any():
            break
        byte = data[at] * going
        values |= (byte & 127).astype(np.int64) << shift
        at += going
        going = byte > 127
    is_usual &= ~going
    return values
