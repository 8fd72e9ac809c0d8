"""One block: records, the u32 offset of each restart, and the u32 count of restarts.

A record is three varints (bytes shared with the previous key, further key bytes, value bytes),
then those key bytes and the value. A restart is a record that shares nothing.

Malformed blocks raise ValueError; the table adds the file's name.
"""

import operator
import struct
from bisect import bisect_right

from bundle._formats.bundle.table import varint

# Restarts every 16 records let keys expand 16 times; short records, at most 64 times.
_MAX_KEY_EXPANSION = 64


def encode(
    keys: list[bytes],
    values: list[bytes],
    shared: list[int],
    start: int,
    restart_interval: int,
    size_limit: float,
) -> tuple[bytes, int]:
    """Encode records from `start` up to `size_limit`. Also return the next record's number."""
    records: list[bytes] = []
    restarts: list[int] = []
    size, room, stop = 0, max(size_limit - 4, 1), start
    count = len(keys)
    while stop < count and size < room:
        key, value, common = keys[stop], values[stop], shared[stop]
        if not (stop - start) % restart_interval:
            restarts.append(size)
            room -= 4
            common = 0
        fresh, length = len(key) - common, len(value)
        if common | fresh | length < 128:
            record = b"%c%c%c%b%b" % (common, fresh, length, key[common:], value)
        else:
            record = b"".join([*map(varint.encode, (common, fresh, length)), key[common:], value])
        records.append(record)
        size += len(record)
        stop += 1
    restarts = restarts or [0]
    records.append(struct.pack(f"<{len(restarts) + 1}I", *restarts, len(restarts)))
    return b"".join(records), stop


class Block:
    def __init__(self, data: bytes) -> None:
        count = int.from_bytes(data[-4:], "little")
        self._data, self._end = data, len(data) - 4 - 4 * count
        if self._end < 0 or not count:
            raise ValueError("a block's restart count is impossible")
        self._restarts = (*struct.unpack_from(f"<{count}I", data, self._end), self._end)

    def records(self) -> tuple[list[bytes], list[bytes]]:
        keys, values = self._decode(0, self._end)
        if not all(map(operator.lt, keys, keys[1:])):
            raise ValueError("a block's keys are out of order")
        return keys, values

    def get(self, key: bytes) -> bytes | None:
        """Decodes a few restarts' keys, and the run of records that could hold `key`."""
        if not self._end:
            return None
        run = bisect_right(self._restarts, key, 1, len(self._restarts) - 1, key=self._key_at) - 1
        keys, values = self._decode(*self._restarts[run : run + 2])
        return values[keys.index(key)] if key in keys else None

    def _key_at(self, position: int) -> bytes:
        return self._decode(position, position + 1)[0][0]

    def _decode(self, position: int, stop: int) -> tuple[list[bytes], list[bytes]]:
        """The records that start from `position`, a restart, up to `stop`."""
        if stop > self._end:
            raise ValueError("a restart lies outside its block")
        data, key = self._data, b""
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
