"""Reads stored pieces into arrays: large ones on several threads, small ones several to a call."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from bundle._core import region
from bundle._core.checksum import Crc
from bundle._core.dtypes import Array, DType, as_bytes
from bundle._core.errors import CorruptError
from bundle._core.parallel import run_all
from bundle._core.region import Box, Shape
from bundle._storage import ReadFile, Storage

_MAX_PADDING = 4096  # Neighbours this close are read in one call.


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


# A piece, the part of its box that is wanted, and where that goes. With no array, it is only verified.
Read = tuple[Piece, Box, Array | None]


@dataclass
class Fetcher:
    file: Callable[[Any], ReadFile]
    crc: Crc | None  # None when nothing is verified.
    storage: Storage
    threads: int

    def fetch(self, reads: list[Read]) -> None:
        """A CRC covers a whole piece, so the whole piece is read even if only part is wanted."""
        small_size = self.storage.read_size // 2
        large = [(read, self._split(*read)) for read in reads if read[0].size > small_size]
        runs = iter(run_all([job for _, jobs in large for job in jobs], self.threads))
        for (piece, _, _), jobs in large:
            found = list(islice(runs, len(jobs)))
            if self.crc and piece.crc is not None:
                self.expect(piece, self.crc.join(found))
        small = sorted((read for read in reads if read[0].size <= small_size), key=lambda read: read[0][:2])
        batches = [partial(self._read_batch, batch) for batch in self._batches(small)]
        # Tiny tensors cost interpreter time, for which threads would only compete.
        tiny = not self.storage.is_store and len(small) > 16 * len(batches)
        run_all(batches, 1 if tiny else self.threads)

    def expect(self, piece: Piece, crc: int) -> None:
        if crc != piece.crc:
            raise self.damaged(piece, "fails its checksum")

    def damaged(self, piece: Piece, problem: str) -> CorruptError:
        where = f"bytes {piece.offset} to {piece.offset + piece.size}"
        return self.file(piece.file).damaged(f"tensor {piece.key!r} {problem} ({where})")

    def read_into(self, piece: Piece, start: int, buffer: memoryview, crc: int) -> int:
        """Read from `start` bytes into the piece, and return `crc` carried over what was read."""
        file, step = self.file(piece.file), self.storage.read_size
        for at in range(0, len(buffer), step):
            chunk = buffer[at : at + step]
            try:
                file.read_into(piece.offset + start + at, chunk)
            except CorruptError:
                raise self.damaged(piece, "is cut short") from None
            if self.crc and piece.crc is not None:
                crc = self.crc.update(chunk, crc)
        return crc

    def _split(self, piece: Piece, part: Box, out: Array | None) -> list[Callable[[], tuple[int, int]]]:
        """Jobs that each return the (CRC, size) of one run of the piece, in order."""
        per_job = self.storage.reads_per_job
        if out is not None and part == piece.box and out.flags.c_contiguous:
            memory, step = as_bytes(out), self.storage.read_size * per_job
            return [
                partial(self._read_direct, piece, at, memory[at : at + step])
                for at in range(0, piece.size, step)
            ]
        blocks, start = [], 0
        for block in region.blocks(piece.box, self.storage.read_size // piece.dtype.itemsize):
            common = region.intersect(block, part)
            if common is not None or (self.crc and piece.crc is not None):
                blocks.append((start, block, common))
            start += region.volume(block) * piece.dtype.itemsize
        groups = [blocks[at : at + per_job] for at in range(0, len(blocks), per_job)]
        return [partial(self._read_scattered, piece, group, part, out) for group in groups]

    def _read_direct(self, piece: Piece, start: int, memory: memoryview) -> tuple[int, int]:
        return self.read_into(piece, start, memory, 0), len(memory)

    def _read_scattered(
        self, piece: Piece, blocks: list[tuple[int, Box, Box | None]], part: Box, out: Array | None
    ) -> tuple[int, int]:
        scratch = np.empty(min(piece.size, self.storage.read_size), np.uint8).data
        crc = total = 0
        for start, block, common in blocks:
            size = region.volume(block) * piece.dtype.itemsize
            crc = self.read_into(piece, start, scratch[:size], crc)
            total += size
            if out is not None and common is not None:
                values: Array = np.ndarray(region.shape_of(block), out.dtype, scratch)
                out[region.index(common, part)] = values[region.index(common, block)]
        return crc, total

    def _batches(self, reads: list[Read]) -> Iterator[list[Read]]:
        limit = self.storage.read_size
        batch: list[Read] = []
        file, start, end = None, 0, 0
        for read in reads:
            piece_file, offset, size = read[0][:3]
            if (
                not batch
                or piece_file != file
                or not 0 <= offset - end <= _MAX_PADDING
                or offset + size - start > limit
            ):
                if batch:
                    yield batch
                batch, file, start = [], piece_file, offset
            batch.append(read)
            end = offset + size
        if batch:
            yield batch

    def _read_batch(self, reads: list[Read]) -> None:
        first, last = reads[0][0], reads[-1][0]
        buffer = np.empty(last.offset + last.size - first.offset, np.uint8).data
        self.read_into(first._replace(crc=None, size=len(buffer)), 0, buffer, 0)
        update, origin = self.crc and self.crc.update, first.offset
        for piece, part, out in reads:
            _, offset, size, crc, _, _, box, shape = piece
            data = buffer[offset - origin : offset - origin + size]
            if update and crc is not None and update(data, 0) != crc:
                raise self.damaged(piece, "fails its checksum")
            if out is not None and size:
                values: Array = np.ndarray(shape, out.dtype, data)
                out[...] = values if part == box else values[region.index(part, box)]
