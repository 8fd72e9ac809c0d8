"""The reading that all formats share. A format only says where each tensor's pieces are."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from bundle._core import region
from bundle._core.checksum import Crc
from bundle._core.dtypes import Array, as_bytes, swap_bytes
from bundle._core.errors import OverwrittenError, SliceError
from bundle._core.parallel import thread_count
from bundle._core.region import Box
from bundle._core.source import Source, TensorInfo, delivered
from bundle._core.tiling import Tiling, find_gap
from bundle._storage import Location, ReadFile
from bundle._storage.base import Version
from bundle._transfer.fetcher import Fetcher, Piece, Read

T = TypeVar("T")
Parts = list[tuple[Piece, Box]]


class Stored(NamedTuple):
    info: TensorInfo
    pieces: Sequence[Piece]
    tiling: Tiling | None = None  # The pieces' boxes; None if there is one piece, and it is whole.
    encoded: bool = False  # Whether the pieces need `_decode`, not being plain numbers in row-major order.


class StoredSource(Source):
    _big_endian = False
    _pieces_may_share_bytes = False

    def __init__(
        self, location: Location, version: Version, crc: Crc | None, threads: int | None = None
    ) -> None:
        self._location, self._version, self._name = location, version, str(location)
        self._crc = crc
        self._threads = (
            thread_count(threads)
            if threads is not None
            else max(thread_count(), location.storage.min_threads)
        )
        self._chunk_bytes = max(self._chunk_bytes, location.storage.read_size)

    @abstractmethod
    def _stored(self, key: str) -> Stored: ...

    @abstractmethod
    def _file(self, file_id: Any) -> ReadFile: ...

    def _stored_all(self, keys: Sequence[str]) -> list[Stored]:
        return [self._stored(key) for key in keys]

    def _decode(self, piece: Piece) -> Array:
        """The verified values of an encoded piece, in its shape."""
        raise NotImplementedError

    def _before_reading(self, key: str) -> None:
        """For a format whose checksums cover more than the tensor's own pieces."""

    @property
    def _fetcher(self) -> Fetcher:
        return Fetcher(self._file, self._crc, self._location.storage, self._threads)

    def _while_open(self, files: T | None) -> T:
        """Closing drops the reference to the files, and they close once no thread is reading them."""
        if files is None:
            raise ValueError(f"{self._name} is closed")
        return files

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the location, and opens only the version that was pickled."""
        return _reopen, (type(self), self._location, self._version[:2])

    def _parts(self, key: str, stored: Stored, box: Box) -> Parts:
        """The pieces that fill `box`, each with its share of it."""
        if stored.tiling is None:
            (piece,) = stored.pieces
            return [(piece, box)] if box == piece.box or region.volume(box) else []
        parts = [(stored.pieces[number], common) for number, common in stored.tiling.meeting(box)]
        if (gap := find_gap([common for _, common in parts], box)) is not None:
            raise SliceError(f"{self._name}: no slice of tensor {key!r} covers {region.describe(gap)}")
        return parts

    def _require(self, pieces: Sequence[Piece]) -> None:
        """Bound by the files' real sizes whatever is about to be allocated for these pieces."""
        totals: Counter[Any] = Counter()
        sizes: dict[Any, int] = {}
        for piece in pieces:
            file_id, offset, size = piece[:3]
            if file_id not in sizes:
                sizes[file_id] = self._file_of(piece).size
            if offset + size > sizes[file_id]:
                self._file(file_id).require(offset, size, f"tensor {piece.key!r} ")
            totals[file_id] += size
            if totals[file_id] > sizes[file_id] and not self._pieces_may_share_bytes:
                raise self._fetcher.damaged(piece, "shares its bytes with other tensors or slices")

    def _file_of(self, piece: Piece) -> ReadFile:
        try:
            file = self._file(piece.file)
        except FileNotFoundError as error:
            problem = f"The data file of tensor {piece.key!r} is missing"
            raise FileNotFoundError(error.errno, problem, error.filename) from None
        if (self._crc is None or piece.crc is None) and file.is_lfs_pointer():
            raise file.damaged("")
        return file

    def _checked_parts(self, key: str, box: Box) -> tuple[Stored, Parts]:
        stored = self._stored(key)
        parts = self._parts(key, stored, box)
        self._require([piece for piece, _ in parts])
        self._before_reading(key)
        return stored, parts

    def _check(self, keys: Sequence[str]) -> None:
        self._check_stored(keys, self._stored_all(keys))

    def _check_stored(self, keys: Sequence[str], tensors: list[Stored]) -> None:
        for key, stored in zip(keys, tensors, strict=True):
            if stored.tiling is not None:
                self._parts(key, stored, region.whole(stored.info.shape))
        self._require([piece for stored in tensors for piece in stored.pieces])

    def _read(self, key: str, box: Box, out: Array | None) -> Array:
        stored, parts = self._checked_parts(key, box)
        if stored.encoded:  # Decoding comes first: it is what proves that the shape is real.
            decoded = [self._decode(piece)[region.index(part, piece.box)] for piece, part in parts]
            if len(parts) == 1 and parts[0][0].box == box and decoded[0].flags.c_contiguous:
                return delivered(decoded[0], out)
        if out is None:
            out = np.empty(region.shape_of(box), stored.info.dtype)
        if stored.encoded:
            for (_, part), values in zip(parts, decoded, strict=True):
                out[region.index(part, box)] = values
        else:
            self._fetch([(piece, part, out[region.index(part, box)]) for piece, part in parts])
        return out

    def _read_all(self, keys: Sequence[str]) -> dict[str, Array]:
        tensors = self._stored_all(keys)
        self._check_stored(keys, tensors)
        arrays: dict[str, Array] = {}
        reads: list[Read] = []
        for key, (info, pieces, tiling, encoded) in zip(keys, tensors, strict=True):
            if encoded or not pieces:
                arrays[key] = self[key]
                continue
            self._before_reading(key)
            out = arrays[key] = np.empty(info.shape, pieces[0].dtype.numpy)
            for piece in pieces:
                reads.append((piece, piece.box, out if tiling is None else out[region.index(piece.box)]))
        self._fetch(reads)
        return arrays

    def _fetch(self, reads: list[Read]) -> None:
        self._fetcher.fetch(reads)
        if self._big_endian == np.little_endian:
            for piece, _, out in reads:
                if out is not None:
                    swap_bytes(out, piece.dtype)

    def _verify(self, key: str, box: Box) -> None:
        stored, parts = self._checked_parts(key, box)
        if not stored.encoded:
            self._fetch([(piece, part, None) for piece, part in parts if piece.crc is not None])
            return
        for piece, _ in parts:
            self._decode(piece)

    def _chunks(self, key: str, count: int) -> Iterator[Array]:
        # Walking a tensor in row-major order walks each of its pieces front to back, whatever the
        # grid, so one running CRC per piece verifies it in a single pass.
        whole = region.whole(self.info(key).shape)
        stored, parts = self._checked_parts(key, whole)
        if region.volume(whole) <= count:
            yield self._read(key, whole, None)
            return
        cursors = {piece.box: _Cursor(self, piece, stored.encoded) for piece, _ in parts}
        for block in region.blocks(whole, count):
            yield self._next_chunk(key, stored, block, cursors)

    def _next_chunk(self, key: str, stored: Stored, block: Box, cursors: dict[Box, "_Cursor"]) -> Array:
        parts = self._parts(key, stored, block)
        if len(parts) == 1:
            return cursors[parts[0][0].box].read(block)
        chunk = np.empty(region.shape_of(block), stored.info.dtype)
        for piece, part in parts:
            chunk[region.index(part, block)] = cursors[piece.box].read(part)
        return chunk


class _Cursor:
    """Reads a piece front to back, and verifies it before giving out its last part."""

    def __init__(self, source: StoredSource, piece: Piece, encoded: bool) -> None:
        self._source, self._piece, self._encoded = source, piece, encoded
        self._decoded: Array | None = None
        self._elements_read = self._crc = 0

    def read(self, part: Box) -> Array:
        source, piece, start = self._source, self._piece, self._elements_read
        self._elements_read += region.volume(part)
        is_last = self._elements_read == region.volume(piece.box)
        if self._encoded:
            decoded = source._decode(piece) if self._decoded is None else self._decoded
            self._decoded = None if is_last else decoded
            return np.asarray(decoded[region.index(part, piece.box)])
        fetcher, values = source._fetcher, np.empty(region.shape_of(part), piece.dtype.numpy)
        self._crc = fetcher.read_into(piece, start * piece.dtype.itemsize, as_bytes(values), self._crc)
        if is_last and fetcher.crc and piece.crc is not None:
            fetcher.expect(piece, self._crc)
        if source._big_endian == np.little_endian:
            swap_bytes(values, piece.dtype)
        return values


def tile(name: str, key: str, boxes: Sequence[Box]) -> Tiling:
    tiling = Tiling()
    if overlap := tiling.extend(boxes):
        first, second = (region.describe(boxes[number]) for number in overlap)
        raise SliceError(f"{name}: the slices {first} and {second} of tensor {key!r} overlap")
    return tiling


def _reopen(reader: Callable[[Location], StoredSource], location: Location, version: Version) -> StoredSource:
    source = reader(location)
    if source._version[:2] != version:
        raise OverwrittenError.at(location)
    return source
