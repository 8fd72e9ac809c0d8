"""Reads pieces and parts of them: it joins neighbours, spreads the work over threads and checks them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from bundle._core import region
from bundle._core.checksum import Crc
from bundle._core.dtypes import Array, as_bytes
from bundle._core.errors import ChecksumError, CorruptError
from bundle._core.parallel import run_all
from bundle._core.region import Box
from bundle._storage import ReadFile, Storage
from bundle._transfer.pieces import Piece

# A piece; the part of its box that is wanted, or None for all; and where that goes, or None to verify it.
Read = tuple[Piece, Box | None, Array | None]
_TINY = 32 << 10
_Job = Callable[[], tuple[int, int]]  # Gives the CRC and the size of what it read.


@dataclass
class Fetcher:
    file: Callable[[Any], ReadFile]
    crc: Crc | None  # None when nothing is verified.
    storage: Storage
    threads: int

    def fetch(self, reads: list[Read]) -> None:
        small_size = self.storage.read_size // 2
        large = [found for read in reads if read[0].size > small_size for found in self._split(*read)]
        small = [read for read in reads if read[0].size <= small_size] if large else reads
        batches: list[Callable[[], Any]] = [partial(self._read_batch, *b) for b in self._batches(small)]
        jobs = [job for _, piece_jobs in large for job in piece_jobs]
        # Tiny tensors cost interpreter time, for which threads would only compete.
        if self.storage.min_threads == 1 and len(small) * _TINY > sum(read[0][2] for read in small):
            run_all(batches, 1)
        else:
            jobs += batches
        runs = iter(run_all(jobs, self.threads))
        for piece, piece_jobs in large:
            found = list(islice(runs, len(piece_jobs)))
            if self.crc and piece.crc is not None:
                self.expect(piece, self.crc.join(found))

    def expect(self, piece: Piece, crc: int) -> None:
        if self.crc and piece.crc is not None and crc != piece.crc:
            raise self.damaged(piece, "fails its checksum", ChecksumError)

    def damaged(self, piece: Piece, problem: str, kind: type[CorruptError] = CorruptError) -> CorruptError:
        where = f"bytes {piece.offset} to {piece.offset + piece.size}"
        return self.file(piece.file).damaged(f"tensor {piece.key!r} {problem} ({where})", kind)

    def read_into(self, piece: Piece, start: int, buffer: memoryview, crc: int) -> int:
        """Read from `start` bytes into the piece, and return `crc` carried over what was read."""
        file, step = self.file(piece.file), self.storage.read_size
        for at in range(0, len(buffer), step):
            chunk = buffer[at : at + step]
            try:
                file.read_into(piece.offset + start + at, chunk)
            except CorruptError:
                if file.checks_itself:
                    raise
                raise self.damaged(piece, "is cut short") from None
            if self.crc and piece.crc is not None:
                crc = self.crc.update(chunk, crc)
        return crc

    def _split(self, piece: Piece, part: Box | None, out: Array | None) -> Iterator[tuple[Piece, list[_Job]]]:
        """Runs of bytes that each have a CRC, with the jobs that read each in order."""
        if part is None or part == piece.box:
            yield piece, self._jobs(piece, piece.box, out)
            return
        for covered, inner in piece.narrowed(part, self.crc):
            wanted = region.intersect(inner.box, part)
            assert wanted is not None
            jobs = self._jobs(inner, wanted, None if out is None else out[region.index(wanted, part)])
            head, end = inner.offset - covered.offset, inner.offset - covered.offset + inner.size
            yield (
                covered,
                [*self._passing(covered, 0, head), *jobs, *self._passing(covered, end, covered.size)],
            )

    def _jobs(self, piece: Piece, part: Box, out: Array | None) -> list[_Job]:
        if out is None:
            return self._passing(piece, 0, piece.size)
        per_job = self.storage.reads_per_job
        if part == piece.box and out.flags.c_contiguous:
            memory, step = as_bytes(out), self.storage.read_size * per_job
            spans = range(0, piece.size, step)
            return [partial(self._read_direct, piece, at, memory[at : at + step]) for at in spans]
        chunks, start = [], 0
        for chunk in region.chunks(piece.box, self.storage.read_size // piece.dtype.itemsize):
            common = region.intersect(chunk, part)
            if common is not None or (self.crc and piece.crc is not None):
                chunks.append((start, chunk, common))
            start += region.volume(chunk) * piece.dtype.itemsize
        groups = [chunks[at : at + per_job] for at in range(0, len(chunks), per_job)]
        return [partial(self._read_scattered, piece, group, part, out) for group in groups]

    def _passing(self, piece: Piece, start: int, stop: int) -> list[_Job]:
        """The jobs that read bytes which only the piece's checksum needs."""
        step = self.storage.read_size * self.storage.reads_per_job
        return [partial(self._pass_over, piece, at, min(at + step, stop)) for at in range(start, stop, step)]

    def _pass_over(self, piece: Piece, start: int, stop: int) -> tuple[int, int]:
        scratch, crc = np.empty(min(stop - start, self.storage.read_size), np.uint8).data, 0
        for at in range(start, stop, len(scratch)):
            crc = self.read_into(piece, at, scratch[: stop - at], crc)
        return crc, stop - start

    def _read_direct(self, piece: Piece, start: int, memory: memoryview) -> tuple[int, int]:
        return self.read_into(piece, start, memory, 0), len(memory)

    def _read_scattered(
        self, piece: Piece, chunks: list[tuple[int, Box, Box | None]], part: Box, out: Array
    ) -> tuple[int, int]:
        scratch = np.empty(min(piece.size, self.storage.read_size), np.uint8).data
        crc = total = 0
        for start, chunk, common in chunks:
            size = region.volume(chunk) * piece.dtype.itemsize
            crc = self.read_into(piece, start, scratch[:size], crc)
            total += size
            if common is not None:
                values: Array = np.ndarray(region.shape_of(chunk), out.dtype, scratch)
                out[region.index(common, part)] = values[region.index(common, chunk)]
        return crc, total

    def _batches(self, reads: list[Read]) -> Iterator[tuple[list[Read], int]]:
        """Neighbours in a file, and where the last of them ends."""
        limit, max_gap = self.storage.read_size, self.storage.max_gap
        ordered = sorted(reads, key=lambda read: read[0][1])
        ordered.sort(key=lambda read: read[0][0])
        first, file, last_start, end = 0, None, 0, 0
        for at, (piece, _, _) in enumerate(ordered):
            offset = piece[1]
            stop = offset + piece[2]
            if stop > last_start or offset > end + max_gap or piece[0] != file:
                if at:
                    yield ordered[first:at], end
                first, file, last_start, end = at, piece[0], offset + limit, stop
            elif stop > end:
                end = stop
        if ordered:
            yield ordered[first:], end

    def _read_batch(self, reads: Sequence[Read], end: int) -> None:
        origin = reads[0][0].offset
        buffer = np.empty(end - origin, np.uint8).data
        self.read_into(reads[0][0]._replace(crc=None, size=len(buffer)), 0, buffer, 0)
        update, view = self.crc and self.crc.update, np.ndarray
        for piece, part, out in reads:
            _, offset, size, crc, _, _, box, shape, _ = piece
            start = offset - origin
            data = buffer[start : start + size]
            if update and (found := update(data, 0)) != crc:
                self.expect(piece, found)
            if out is not None and size:
                values: Array = view(shape, out.dtype, data)
                out[...] = values if part is None else values[region.index(part, box)]
