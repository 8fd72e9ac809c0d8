"""Reads a table one block at a time."""

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager

from bundle._core.checksum import crc32c, mask
from bundle._formats.bundle.table import footer, varint
from bundle._formats.bundle.table.block import Block
from bundle._formats.bundle.table.footer import TRAILER_SIZE, Handle
from bundle._storage import ReadFile

_RAW, _SNAPPY = 0, 1
_MAX_SNAPPY_EXPANSION = 32  # The format cannot exceed 22: a 3-byte copy yields at most 64 bytes.
_MAX_BLOCK_SIZE = (1 << 31) + (1 << 20)  # One protobuf of the largest size, after a full block.
_MAX_CACHED_BLOCK_SIZE = 8 << 20


class Table:
    """Opening reads the footer and the top block. Threads may share it."""

    def __init__(self, file: ReadFile, cache: bool = True) -> None:
        self.file = file
        self._cache: dict[Handle, Block] | None = {} if cache else None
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
            # Otherwise a listing would show keys that a lookup cannot find.
            if keys and (
                keys[-1] > self._separators[number] or (number and keys[0] <= self._separators[number - 1])
            ):
                raise ValueError("a block's keys disagree with the top block")
        return dict(zip(keys, values, strict=True))

    def records(self) -> dict[bytes, bytes]:
        """Every record, in key order."""
        records: dict[bytes, bytes] = {}
        for number in range(self.block_count):
            records.update(self.block_records(number))
        return records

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


def _decompress(data: bytes) -> bytes:
    import cramjam

    size = varint.decode(data, 0)[0]
    if size > min(_MAX_SNAPPY_EXPANSION * len(data), _MAX_BLOCK_SIZE):
        raise ValueError(f"a snappy block of {len(data)} bytes claims to hold {size}")
    try:
        return bytes(cramjam.snappy.decompress_raw(data))
    except cramjam.DecompressionError as error:
        raise ValueError(f"a snappy block is malformed: {error}") from None
