"""Unsigned integers in base 128, low group first."""

import numpy as np

from bundle._core.dtypes import Array
from bundle._core.ragged import FEW, Ragged

_SHIFTS = np.arange(0, 63, 7)
_ONE_BYTE = [bytes([value]) for value in range(128)]


def encode(value: int) -> bytes:
    if value < 128:
        return _ONE_BYTE[value]
    groups = bytearray()
    while value > 127:
        groups.append(value & 127 | 128)
        value >>= 7
    groups.append(value)
    return bytes(groups)


def decode(data: bytes | memoryview, position: int) -> tuple[int, int]:
    """The value at `position`, and the position after it."""
    value = shift = 0
    for byte in data[position : position + 10]:
        value |= (byte & 127) << shift
        shift += 7
        if byte < 128:
            return value, position + shift // 7
    raise ValueError("a varint is cut short or too long")


def encode_all(values: Array, tag: int | None = None) -> Ragged:
    """With a tag, each is a protobuf's field, which is left out if it is zero."""
    if len(values) <= 2 * FEW:
        head = b"" if tag is None else bytes([tag])
        return Ragged.of([head + encode(value) if value or not head else b"" for value in values.tolist()])
    groups = values[:, np.newaxis] >> _SHIFTS[: (int(values.max(initial=1)).bit_length() + 6) // 7 or 1]
    has_more, first = groups > 127, tag is not None
    rows = np.empty((len(values), first + groups.shape[1]), np.uint8)
    rows[:, first:] = groups & 127 | has_more << 7
    lengths = np.full(len(values), 1 + first)
    for column in has_more.T[:-1]:
        lengths += column
    if tag is not None:
        rows[:, 0] = tag
        lengths *= values > 0
    return Ragged.in_rows(rows, lengths)


def decode_all(data: Array, at: Array, is_there: Array) -> Array:
    """The values at these positions, or 0 where there is none. Moves `at` past them.

    One that is too long for an int64 gives -1.
    """
    byte = data.take(at, mode="clip") * is_there
    values: Array = (byte & 127).astype(np.int64)
    at += is_there
    for shift in range(7, 70, 7):
        if not (going := byte > 127).any():
            break
        byte = data.take(at, mode="clip") * going
        values |= (byte & 127).astype(np.int64) << shift
        at += going
    else:
        values[going] = -1
    return values
