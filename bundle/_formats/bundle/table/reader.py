"""Reads a table one block at a time."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from bundle._core.checksum import crc32c, mask
from bundle._core.dtypes import Array
from bundle._formats.bundle.table import footer, varint
from bundle._formats.bundle.table.block import Block, decode_all
from bundle._formats.bundle.table.footer import TRAILER_SIZE, Handle
from bundle._formats.bundle.table.records import Records
from bundle._storage import ReadFile

_RAW, _SNAPPY = 0, 1
_MAX_SNAPPY_EXPANSION = 32  # The format cannot exceed 22: a 3-byte copy yields at most 64 bytes.
_MAX_BLOCK_SIZE = (1 << 31) + (1 << 20)  # One protobuf of the largest size, after a full block.
_MAX_CACHED_BLOCK_SIZE = 8 << 20
_LEAST_IN_COLUMNS = 16 << 10  # Fewer bytes are decoded sooner a record at a time.


class Table:
    """Opening reads the footer and the top block. Threads may share it."""

    def __init__(self, file: ReadFile, cache: bool = True) -> None:
        self.file = file
        self._cache: dict[Handle, Block] | None = {} if cache else None
        self._held: list[Block] | None = None
        with self._parsing():
            size = min(file.size, footer.SIZE)
            top = footer.decode(file.read(file.size - size, size))
            self._separators, values = self._block(top).records()
            self._handles = [Handle.decode(value)[0] for value in values]
            end = 0
            for handle in [*self._handles, top]:
                if handle.offset < end:
                    raise ValueError("the table's blocks overlap")
                end = handle.offset + handle.size + TRAILER_SIZE

    def get(self, key: bytes) -> bytes | None:
        number = bisect_left(self._separators, key)
        if number == len(self._handles):
            return None
        with self._parsing():
            return self._block(self._handles[number]).get(key)

    @property
    def block_count(self) -> int:
        return len(self._handles)

    def block_records(self, number: int) -> dict[bytes, bytes]:
        with self._parsing():
            keys, values = self._block(self._handles[number]).records()
        if keys:
            self._expect_within(number, keys[0], keys[-1])
        return dict(zip(keys, values, strict=True))

    def _expect_within(self, number: int, first: bytes, last: bytes) -> None:
        """Otherwise a listing would show keys that a lookup cannot find."""
        if last > self._separators[number] or (number and first <= self._separators[number - 1]):
            raise self.file.damaged("a block's keys disagree with the top block")

    def records(self) -> dict[bytes, bytes]:
        """Every record, in key order."""
        return read_all([self])[0].as_dict()

    def detach(self) -> None:
        """Reads every block for `read_all`, and closes the file."""
        self._held = self._blocks()
        self.file.release()

    def _blocks(self) -> list[Block]:
        with self._parsing():
            return list(map(self._block, self._handles)) if self._held is None else self._held

    @contextmanager
    def _parsing(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise self.file.damaged(str(error)) from None

    def _block(self, handle: Handle) -> Block:
        if self._cache is not None and handle in self._cache:
            return self._cache[handle]
        if handle.size > _MAX_BLOCK_SIZE:
            raise ValueError(f"a block claims {handle.size} bytes")
        stored = self.file.read(handle.offset, handle.size + TRAILER_SIZE)
        if mask(crc32c(memoryview(stored)[:-4])) != int.from_bytes(stored[-4:], "little"):
            raise ValueError(f"the block at byte {handle.offset} fails its checksum")
        data, compression = stored[: handle.size], stored[handle.size]
        if compression not in (_RAW, _SNAPPY):
            raise ValueError(f"a block has the unknown compression type {compression}")
        block = Block(_decompress(data) if compression == _SNAPPY else data)
        if self._cache is not None and handle.size <= _MAX_CACHED_BLOCK_SIZE:
            self._cache[handle] = block
        return block


def read_all(tables: Sequence[Table]) -> tuple[Records, Array]:
    """The records of each table in turn, in key order, and how many each table has."""
    blocks = [block for table in tables for block in table._blocks()]
    places = [(table, number) for table in tables for number in range(table.block_count)]
    owners = np.repeat(np.arange(len(tables)), [table.block_count for table in tables])
    found = decode_all(blocks) if sum(len(block.data) for block in blocks) > _LEAST_IN_COLUMNS else None
    if found and _is_in_order(*found):
        records, counts = found
        for (table, number), count, end in zip(places, counts, counts.cumsum(), strict=True):
            table._expect_within(number, records.keys.item(end - count), records.keys.item(end - 1))
    else:  # A record at a time, which also names whatever is wrong.
        parts = [Records.of(table.block_records(number)) for table, number in places]
        records, counts = Records.concatenated(parts), np.array([len(part.keys) for part in parts], np.int64)
    return records, np.bincount(owners, counts, len(tables)).astype(np.int64)


def _is_in_order(records: Records, counts: Array) -> bool:
    keys = records.keys.sortable()
    rises = keys[:-1] < keys[1:]
    rises[counts.cumsum()[:-1] - 1] = True  # From one block to the next.
    return bool(rises.all())


def _decompress(data: bytes) -> bytes:
    import cramjam

    size = varint.decode(data, 0)[0]
    if size > min(_MAX_SNAPPY_EXPANSION * len(data), _MAX_BLOCK_SIZE):
        raise ValueError(f"a snappy block of {len(data)} bytes claims to hold {size}")
    try:
        return bytes(cramjam.snappy.decompress_raw(data))
    except cramjam.DecompressionError as error:
        raise ValueError(f"a snappy block is malformed: {error}") from None
