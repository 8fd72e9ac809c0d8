"""A compressed entry as a file of its plain bytes, so that it is read as any other piece is."""

from contextlib import suppress
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from bundle._core.checksum import CRC32C, crc32c, unmask
from bundle._core.dtypes import Array
from bundle._core.errors import ChecksumError, CorruptError
from bundle._core.region import Box, Shape
from bundle._core.tensors import ByteReader
from bundle._formats.bundle.compression import chunks
from bundle._formats.bundle.compression.chunks import Mode, Word
from bundle._formats.bundle.entries import Form, parse_form
from bundle._protos import bundle_pb as pb
from bundle._storage import ReadFile

_CHUNK_BITS = range(12, 23)
_CHUNKS_KEPT = 8


class CodedPiece(NamedTuple):
    key: str
    form: Form
    shard: int
    edges: list[int]  # Where each chunk starts in the data file, and where the last one ends.
    coding: pb.Coding
    # The shape of the tensor of which it is a part, and its place there.
    full_shape: Shape
    box: Box

    @classmethod
    def of(cls, key: str, entry: pb.Entry, within: tuple[Shape, Box] | None = None) -> "CodedPiece":
        """Raises one of `entries.MALFORMED`."""
        form, coding = parse_form(entry.dtype, entry.shape), pb.Coding.FromString(entry.coding)
        if coding.chunk_bits not in _CHUNK_BITS or not form.dtype.itemsize:
            raise ValueError("it cannot be compressed in the way that it claims")
        starts = range(0, form.info.nbytes, 1 << coding.chunk_bits)
        if not len(starts) == len(coding.sizes) == len(coding.stored_crcs) == len(coding.crcs):
            raise ValueError("its chunks do not add up to its shape")
        edges = list(accumulate(coding.sizes, initial=entry.offset))
        sizes = (min(starts.step, starts.stop - start) for start in starts)
        crc = CRC32C.join(zip(coding.crcs, sizes, strict=True))
        if edges[-1] != entry.offset + entry.size or crc != unmask(entry.crc32c):
            raise ValueError("its chunks do not add up to its size and its checksum")
        if max(coding.sizes, default=0) > 2 * starts.step:
            raise ValueError("a chunk is larger than it can be")
        return cls(key, form, entry.shard_id, edges, coding, *(within or (form.info.shape, form.box)))


class Base(NamedTuple):
    name: str
    read: ByteReader


# The last chunks that were decoded for a read of only a part of them, by their place.
RecentChunks = dict[tuple[int, int], Array]


class DecodedFile(ReadFile):
    """Each read checks the stored bytes of the chunks that it touches, and then the decoded ones."""

    checks_itself = True

    def __init__(self, piece: CodedPiece, stored: ReadFile, base: Base | None, recent: RecentChunks) -> None:
        stored.require(piece.edges[0], piece.edges[-1] - piece.edges[0], f"tensor {piece.key!r} ")
        self._piece, self._stored, self._base, self._recent = piece, stored, base, recent
        self.name, self.size, self.version = stored.name, piece.form.info.nbytes, stored.version

    def is_lfs_pointer(self) -> bool:
        return self._stored.is_lfs_pointer()

    def _fill(self, offset: int, buffer: memoryview) -> int:
        stop, step = min(offset + len(buffer), self.size), 1 << self._piece.coding.chunk_bits
        if offset >= stop:
            return 0
        out, first, last = np.frombuffer(buffer, np.uint8), offset // step, (stop - 1) // step
        if (kept := self._recent.get((id(self._piece), first))) is not None:
            part = kept[offset - first * step : stop - first * step]
            out[: len(part)] = part
            return len(part)
        edges = self._piece.edges
        stored = np.empty(edges[last + 1] - edges[first], np.uint8).data
        self._stored.read_into(edges[first], stored)
        for number in range(first, last + 1):
            start, end = number * step, min((number + 1) * step, self.size)
            chunk = stored[edges[number] - edges[first] : edges[number + 1] - edges[first]]
            if offset <= start and end <= stop:
                self._decode(number, chunk, out[start - offset : end - offset])
                continue
            self._decode(number, chunk, whole := np.empty(end - start, np.uint8))
            low, high = max(start, offset), min(end, stop)
            out[low - offset : high - offset] = whole[low - start : high - start]
            self._keep(number, whole)
        return stop - offset

    def _keep(self, number: int, chunk: Array) -> None:
        self._recent[id(self._piece), number] = chunk
        with suppress(RuntimeError):  # Another thread is changing it, and will trim it too.
            for oldest in list(self._recent)[:-_CHUNKS_KEPT]:
                self._recent.pop(oldest, None)

    def _decode(self, number: int, stored: memoryview, out: Array) -> None:
        piece, coding = self._piece, self._piece.coding
        if crc32c(stored) != coding.stored_crcs[number]:
            raise self._damage(number, "fails its checksum", ChecksumError)
        read_base = partial(self._read_base, number << coding.chunk_bits)
        try:
            mode = chunks.decode(stored, Word.of(piece.form.dtype), out, read_base)
        except chunks.MalformedChunk as error:
            if (
                self._base and stored[:1] == b"%c" % Mode.SPLIT
            ):  # The base decides how many words each part has.
                raise self._wrong_base(self._base) from None
            raise self._damage(number, f"has a malformed chunk: {error}") from None
        if crc32c(out.data) == coding.crcs[number]:
            return
        if mode is Mode.ALONE or not self._base:
            raise self._damage(number, "fails its checksum once it is decoded", ChecksumError)
        raise self._wrong_base(self._base)

    def _wrong_base(self, base: Base) -> CorruptError:
        return CorruptError(
            f"{self.name}: tensor {self._piece.key!r} was stored against other values than {base.name} has; "
            "that is the wrong base, or it has changed"
        )

    def _read_base(self, start: int, out: Array) -> None:
        if not self._base:
            raise chunks.MalformedChunk("it is a difference, but its tensor has no base")
        self._base.read(start, out.data)

    def _damage(self, number: int, problem: str, kind: type[CorruptError] = CorruptError) -> CorruptError:
        start, stop = self._piece.edges[number : number + 2]
        return self.damaged(f"tensor {self._piece.key!r} {problem} (bytes {start} to {stop})", kind)
