"""Where stored values lie, and the checksums that cover them.

A piece may have block checksums, with which a part of it can be verified alone:

    u8 version, which is 1 | u8 log2 of the block size | the u32 CRC of each block
"""

import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from bundle._core import region
from bundle._core.checksum import Crc
from bundle._core.dtypes import DType
from bundle._core.region import Box, Shape

_BLOCKS_VERSION = 1
_MIN_BLOCK_BITS, _MAX_BLOCK_BITS = 16, 20
_UNVERIFIED_GAP = 256 << 10


def block_size_for(size: int) -> int:
    """At least 16 to a piece where it is large enough, so that ranks that share it read little twice."""
    return 1 << min(max(size.bit_length() - 5, _MIN_BLOCK_BITS), _MAX_BLOCK_BITS)


def encode_blocks(size: int, crcs: Sequence[int]) -> bytes:
    return struct.pack(f"<BB{len(crcs)}I", _BLOCKS_VERSION, block_size_for(size).bit_length() - 1, *crcs)


class Piece(NamedTuple):
    """A run of bytes that holds a box of a tensor in row-major order."""

    file: Any
    offset: int
    size: int
    crc: int | None
    key: str
    dtype: DType
    box: Box
    shape: Shape
    blocks: bytes = b""

    def narrowed(self, part: Box, crc: Crc | None) -> Iterator[tuple["Piece", "Piece"]]:
        """What to read for `part`: pairs of a run that a checksum covers, and the piece wanted inside it."""
        if crc is None or self.crc is None:
            yield from ((inner, inner) for inner in self._holding(part, _UNVERIFIED_GAP))
            return
        runs = self.block_runs(crc)
        if not runs:
            yield self, self
            return
        step = runs[0][1]
        for inner in self._holding(part, 4 * step):
            start = inner.offset - self.offset
            first, stop = start // step, -(-(start + inner.size) // step)
            place = {"offset": self.offset + first * step, "size": min(stop * step, self.size) - first * step}
            yield self._replace(crc=crc.join(runs[first:stop]), **place), inner  # type: ignore[arg-type]

    def blocks_of(self, covered: "Piece", crc: Crc) -> list["Piece"]:
        """A run that `narrowed` gave, as its single blocks if the piece has any."""
        if not (runs := self.block_runs(crc)):
            return [covered]
        step, start = runs[0][1], covered.offset - self.offset
        return [
            self._replace(offset=self.offset + at * step, size=runs[at][1], crc=runs[at][0])
            for at in range(start // step, -(-(start + covered.size) // step))
        ]

    def block_runs(self, crc: Crc) -> list[tuple[int, int]]:
        """Each block's CRC and size. None of them, unless they combine to the piece's own CRC."""
        if len(self.blocks) < 2 or self.blocks[0] != _BLOCKS_VERSION or not 12 <= self.blocks[1] < 40:
            return []
        starts = range(0, self.size, 1 << self.blocks[1])
        if len(self.blocks) != 2 + 4 * len(starts):
            return []
        crcs = struct.unpack_from(f"<{len(starts)}I", self.blocks, 2)
        runs = [(crc, min(starts.step, self.size - at)) for crc, at in zip(crcs, starts, strict=True)]
        return runs if crc.join(runs) == self.crc else []

    def _holding(self, part: Box, gap: int) -> Iterator["Piece"]:
        itemsize = self.dtype.itemsize
        for start, box in region.contiguous_runs(self.box, part, gap // itemsize):
            offset, size = self.offset + start * itemsize, region.volume(box) * itemsize
            yield self._replace(offset=offset, size=size, box=box, shape=region.shape_of(box))
