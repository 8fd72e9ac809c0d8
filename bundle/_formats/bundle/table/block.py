"""One block: records, the u32 offset of each restart, and the u32 count of restarts.

A record is three varints (bytes shared with the previous key, further key bytes, value bytes),
then those key bytes and the value. A restart is a record that shares nothing.

Malformed blocks raise ValueError; the table adds the file's name.
"""

import operator
import struct
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from bundle._core import ragged
from bundle._core.dtypes import Array
from bundle._core.ragged import MAX_WIDTH, Ragged
from bundle._formats.bundle.table import varint
from bundle._formats.bundle.table.records import Records

RESTART_INTERVAL = 16
MAX_OVERHEAD = 3 * 9 + 4  # Of a record, besides its key and value.
# Restarts every 16 records let keys expand 16 times; short records, at most 64 times.
_MAX_KEY_EXPANSION = 64


def record_sizes(shared: Array, fresh: Array, lengths: Array) -> Array:
    sizes: Array = fresh + lengths + 3
    for column in (shared, fresh, lengths):
        for shift in range(7, int(column.max(initial=0)).bit_length(), 7):
            sizes += column >> shift > 0
    return sizes


def encode_all(records: Records, shared: Array, edges: Sequence[int]) -> Iterator[bytes]:
    """A block for the records between each two edges. `shared` is what each key shares with the last."""
    shared = shared.copy()
    for start, stop in pairwise(edges):
        shared[start:stop:RESTART_INTERVAL] = 0
    fresh = records.keys.after(shared)
    counts = np.column_stack([shared, fresh.lengths, records.values.lengths])
    encoded = ragged.joined([varint.encode_all(counts.reshape(-1))])
    sizes = encoded.lengths[::3] + encoded.lengths[1::3] + encoded.lengths[2::3]
    rows = ragged.joined([Ragged(encoded.data, encoded.starts[::3], sizes), fresh, records.values])
    for start, stop in pairwise(edges):
        first, end = rows.starts[start], rows.starts[stop - 1] + rows.lengths[stop - 1]
        restarts = rows.starts[start:stop:RESTART_INTERVAL] - first
        yield rows.data[first:end].tobytes() + _ending(restarts.tolist())


def encode_unshared(records: Mapping[bytes, bytes]) -> bytes:
    """A block in which every record is a restart, as in the top block."""
    rows = [b"".join([b"\0", *map(varint.encode, map(len, pair)), *pair]) for pair in records.items()]
    return b"".join(rows) + _ending(list(accumulate(map(len, rows[:-1]), initial=0)))


def _ending(restarts: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(restarts) + 1}I", *restarts, len(restarts))


def decode_all(blocks: Sequence["Block"]) -> tuple[Records, Array] | None:
    """The records of all the blocks, and how many each has. Their order is not checked.

    The runs between restarts are independent, so each step decodes one record of every run. It gives None
    for long keys, for other intervals than TensorFlow's, and for anything malformed.
    """
    margin = bytes(MAX_WIDTH)
    data = np.frombuffer(b"".join([margin, *(block.data for block in blocks), margin]), np.uint8)
    origins = accumulate((len(block.data) for block in blocks), initial=MAX_WIDTH)
    edges = [np.array(block.restarts) + origin for block, origin in zip(blocks, origins, strict=False)]
    at, ends = np.concatenate([run[:-1] for run in edges]), np.concatenate([run[1:] for run in edges])
    if any(block.restarts[0] for block in blocks) or not (at < ends).all():
        return None
    # Each of these has a row for each step, and a column for each run.
    shared, fresh, lengths, starts = columns = np.empty((4, RESTART_INTERVAL, len(at)), np.int64)
    is_live = np.empty(shared.shape, bool)
    for step in range(RESTART_INTERVAL):
        is_live[step] = at < ends
        for column in (shared, fresh, lengths):
            column[step] = varint.decode_all(data, at, is_live[step])
        starts[step] = at
        at += fresh[step] + lengths[step]
    sizes = shared + fresh
    if not (columns.min() >= 0 and columns.max() < len(data) and (at == ends).all()):
        return None
    if sizes.max() >= MAX_WIDTH or shared[0].any() or (shared[1:] > sizes[:-1]).any():
        return None
    if (~is_live[-1]).sum() > len(blocks):  # Short runs would take too much room.
        return None
    # Each row starts as the bytes around its record, which puts its fresh bytes in their place.
    width = int(sizes.max()) // 8 * 8 + 8
    rows: Any = ragged.windows(data, width)[starts - shared].view(np.uint64).reshape(*shared.shape, -1)
    for step in range(1, RESTART_INTERVAL):
        rows[step] ^= (rows[step] ^ rows[step - 1]) & ragged.prefix_masks(width).take(shared[step], axis=0)
    order = np.arange(shared.size).reshape(shared.shape).T[is_live.T]
    keys = Ragged(rows.reshape(-1).view(np.uint8), order * width, sizes.take(order))
    firsts = ragged.starts_of(np.array([len(run) - 1 for run in edges]))
    counts = np.add.reduceat(is_live.sum(axis=0), firsts)
    return Records(keys, Ragged(data, (starts + fresh).take(order), lengths.take(order))), counts


class Block:
    def __init__(self, data: bytes) -> None:
        count = int.from_bytes(data[-4:], "little")
        self.data, self._end = data, len(data) - 4 - 4 * count
        if self._end < 0 or not count:
            raise ValueError("a block's restart count is impossible")
        self.restarts = (*struct.unpack_from(f"<{count}I", data, self._end), self._end)

    def records(self) -> tuple[list[bytes], list[bytes]]:
        keys, values = self._decode(0, self._end)
        if not all(map(operator.lt, keys, keys[1:])):
            raise ValueError("a block's keys are out of order")
        return keys, values

    def get(self, key: bytes) -> bytes | None:
        """Decodes a few restarts' keys, and the run of records that could hold `key`."""
        if not self._end:
            return None
        run = bisect_right(self.restarts, key, 1, len(self.restarts) - 1, key=self._key_at) - 1
        keys, values = self._decode(*self.restarts[run : run + 2])
        return values[keys.index(key)] if key in keys else None

    def _key_at(self, position: int) -> bytes:
        return self._decode(position, position + 1)[0][0]

    def _decode(self, position: int, stop: int) -> tuple[list[bytes], list[bytes]]:
        """The records that start from `position`, a restart, up to `stop`."""
        if stop > self._end:
            raise ValueError("a restart lies outside its block")
        data, key = self.data, b""
        keys, values = [], []
        key_budget = _MAX_KEY_EXPANSION * len(data)
        while position < stop:
            shared, fresh, length = data[position : position + 3]
            if shared | fresh | length < 128:
                position += 3
            else:
                shared, position = varint.decode(data, position)
                fresh, position = varint.decode(data, position)
                length, position = varint.decode(data, position)
                key_budget -= shared
                if key_budget < 0:
                    raise ValueError(f"a block's keys expand more than {_MAX_KEY_EXPANSION} times")
            if shared > len(key):
                raise ValueError("a key shares more bytes than the key before it has")
            middle = position + fresh
            key = key[:shared] + data[position:middle]
            position = middle + length
            keys.append(key)
            values.append(data[middle:position])
        if position > self._end:
            raise ValueError("a record runs past the end of its block")
        return keys, values
