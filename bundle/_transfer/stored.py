"""The reading that all formats share. A format only says where each tensor's pieces are."""

import os
import threading
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from bundle._core import region
from bundle._core.batching import collector_paused
from bundle._core.checksum import Crc
from bundle._core.dtypes import Array, as_bytes, swap_bytes
from bundle._core.errors import OverwrittenError, SliceError
from bundle._core.parallel import thread_count
from bundle._core.region import Box
from bundle._core.tensors import (
    CHUNK_BYTES,
    MAX_SHARING,
    SHARING_ALLOWANCE,
    Request,
    TensorInfo,
    Tensors,
    Traits,
    delivered,
)
from bundle._core.tiling import Layout, find_gap
from bundle._storage import Location, ReadFile
from bundle._storage.base import Version
from bundle._transfer.fetcher import Fetcher, Read
from bundle._transfer.pieces import Piece

T = TypeVar("T")
Parts = list[tuple[Piece, Box]]


class Stored(NamedTuple):
    info: TensorInfo
    pieces: Sequence[Piece]
    layout: Layout | None = None  # The pieces' boxes; None if there is one piece, and it is whole.
    encoded: bool = False  # Whether the pieces need `_decode`, not being plain numbers in row-major order.


class StoredTensors(Tensors):
    _big_endian = False
    _lookups_verify = True

    def __init__(
        self, location: Location, version: Version, crc: Crc | None, threads: int | None = None
    ) -> None:
        self.location, self.version, self.name = location, version, str(location)
        self.traits = Traits(
            max(CHUNK_BYTES, location.storage.read_size), True, False, frozenset([version]), (location,)
        )
        self._crc = crc
        self._passed: set[tuple[Any, int]] = set()
        self._passing: dict[int, threading.Lock] = {}  # By process, since a fork could inherit one held.
        self._threads = thread_count(threads) if threads is not None else location.storage.threads

    @abstractmethod
    def _locate(self, keys: Sequence[str]) -> list[Stored]: ...

    @abstractmethod
    def _file(self, file_id: Any) -> ReadFile: ...

    def _decode(self, piece: Piece, fetcher: Fetcher) -> Array:
        """The verified values of an encoded piece, in its shape."""
        raise NotImplementedError

    def _before_reading(self, pieces: Sequence[Piece]) -> None:
        """For a format whose checksums cover more than the pieces, or that has many files to open."""

    def _verify_once(self, runs: Sequence[Piece]) -> None:
        """For checksums that each cover several tensors."""
        with self._passing.setdefault(os.getpid(), threading.Lock()):
            new = {run[:2]: run for run in runs if run[:2] not in self._passed}
            self._fetcher().fetch([(run, None, None) for run in new.values()])
            self._passed.update(new)

    def _fetcher(self, verified: bool = True) -> Fetcher:
        return Fetcher(self._file, self._crc if verified else None, self.location.storage, self._threads)

    def _while_open(self, files: T | None) -> T:
        """Closing drops the reference to the files, and they close once no thread is reading them."""
        if files is None:
            raise ValueError(f"{self.name} is closed")
        return files

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the location, and opens only the version that was pickled."""
        return reopen, (type(self), self.location, self.version[:2])

    def _parts(self, key: str, stored: Stored, box: Box | None) -> Parts | None:
        """The pieces that fill `box`, each with its share of it. None stands for all, each of them whole."""
        layout = stored.layout
        if layout is None:
            (piece,) = stored.pieces
            return None if box is None or box == piece.box else [(piece, box)] if region.volume(box) else []
        if layout.overlap:
            first, second = (region.describe(layout.boxes[number]) for number in layout.overlap)
            raise SliceError(f"{self.name}: the slices {first} and {second} of tensor {key!r} overlap")
        parts, gap = None, layout.gap
        if box is not None:
            parts = [(stored.pieces[number], common) for number, common in layout.meeting(box)]
            gap = None if gap is None else find_gap([common for _, common in parts], box)
        if gap is not None:
            raise SliceError(f"{self.name}: no slice of tensor {key!r} covers {region.describe(gap)}")
        return parts

    def _plan(
        self, requests: Sequence[Request], reading: bool = True
    ) -> tuple[list[Stored], list[Parts | None]]:
        """Where each request's values lie, once metadata shows that they can be read."""
        tensors = self._locate([request[0] for request in requests])
        shares = [
            None if box is None and stored.layout is None else self._parts(key, stored, box)
            for (key, box, _), stored in zip(requests, tensors, strict=True)
        ]
        pieces: list[Piece] = []
        for stored, parts in zip(tensors, shares, strict=True):
            pieces += stored.pieces if parts is None else [piece for piece, _ in parts]
        if reading:
            self._before_reading(pieces)
        self._require(pieces)
        return tensors, shares

    def _require(self, pieces: Sequence[Piece]) -> None:
        """Bound by the files' real sizes whatever is about to be allocated for these pieces."""
        sizes: dict[Any, int] = {}
        room = SHARING_ALLOWANCE
        for piece in pieces:
            file_id, size = piece[0], piece[2]
            if file_id not in sizes:
                sizes[file_id] = self._file_of(piece).size
                room += MAX_SHARING * sizes[file_id]
            if piece[1] + size > sizes[file_id]:
                self._file(file_id).require(piece.offset, size, f"tensor {piece.key!r} ")
            room -= size
            if room < 0:
                raise self._fetcher().damaged(
                    piece, "shares its bytes with more tensors than the limit allows"
                )

    def _file_of(self, piece: Piece) -> ReadFile:
        try:
            file = self._file(piece.file)
        except FileNotFoundError as error:
            problem = f"The data file of tensor {piece.key!r} is missing"
            raise FileNotFoundError(error.errno, problem, error.filename) from None
        if not (self._crc and self._lookups_verify and piece.crc is not None) and file.is_lfs_pointer():
            raise file.damaged("")
        return file

    def check(self, keys: Sequence[str]) -> None:
        with collector_paused(len(keys)):
            self._plan([(key, None, None) for key in keys], reading=False)

    def read(self, requests: Sequence[Request], as_opened: bool = False) -> list[Array]:
        fetcher = self._fetcher(self._lookups_verify or not as_opened)
        arrays: list[Array] = []
        reads: list[Read] = []
        with collector_paused(len(requests)):
            for (_, box, out), stored, parts in zip(requests, *self._plan(requests), strict=True):
                info, pieces, layout, encoded = stored
                if encoded:
                    arrays.append(self._read_encoded(stored, box, parts, out, fetcher))
                    continue
                if out is None:
                    shape = info.shape if box is None else region.shape_of(box)
                    out = np.empty(shape, pieces[0].dtype.numpy)
                arrays.append(out)
                if parts is not None:
                    reads += [(piece, part, out[region.index(part, box)]) for piece, part in parts]
                elif layout is None:
                    reads.append((pieces[0], None, out))
                else:
                    reads += [(p, None, out[index]) for p, index in zip(pieces, layout.indexes, strict=True)]
            fetcher.fetch(reads)
        if self._big_endian == np.little_endian:
            for piece, _, out in reads:
                if out is not None:
                    swap_bytes(out, piece.dtype)
        return arrays

    def end_to_end(self, keys: Sequence[str]) -> Array:
        tensors, _ = self._plan([(key, None, None) for key in keys])
        pieces = [pieces[0] for _, pieces, layout, encoded in tensors if layout is None and not encoded]
        if len(pieces) < len(keys) or self._big_endian == np.little_endian:
            return super().end_to_end(keys)
        return self._fetcher().gather(pieces).view(pieces[0].dtype.numpy)

    def _read_encoded(
        self, stored: Stored, box: Box | None, parts: Parts | None, out: Array | None, fetcher: Fetcher
    ) -> Array:
        box = region.whole(stored.info.shape) if box is None else box
        parts = [(piece, piece.box) for piece in stored.pieces] if parts is None else parts
        # Decoding comes first: it is what proves that the shape is real.
        decoded = [self._decode(piece, fetcher)[region.index(part, piece.box)] for piece, part in parts]
        if len(parts) == 1 and parts[0][0].box == box and decoded[0].flags.c_contiguous:
            return delivered(decoded[0], out)
        if out is None:
            out = np.empty(region.shape_of(box), stored.info.dtype)
        for (_, part), values in zip(parts, decoded, strict=True):
            out[region.index(part, box)] = values
        return out

    def verify(self, requests: Sequence[Request]) -> None:
        fetcher = self._fetcher()
        reads: list[Read] = []
        with collector_paused(len(requests)):
            for stored, parts in zip(*self._plan(requests), strict=True):
                if stored.encoded:
                    for piece in stored.pieces if parts is None else [piece for piece, _ in parts]:
                        self._decode(piece, fetcher)
                elif parts is None:
                    for piece in stored.pieces:
                        reads.append((piece, None, None))
                else:
                    reads += [(piece, part, None) for piece, part in parts]
            fetcher.fetch([read for read in reads if read[0].crc is not None])

    def stream(self, key: str, count: int) -> Iterator[Array]:
        # Walking a tensor in row-major order walks each of its pieces front to back, whatever the
        # grid, so one running CRC per piece verifies it in a single pass.
        whole = region.whole(self.info(key).shape)
        if region.volume(whole) <= count:
            yield self.read_whole([key])[0]
            return
        ((stored,), _) = self._plan([(key, None, None)])
        cursors = {piece.box: _Cursor(self, piece, stored.encoded) for piece in stored.pieces}
        for box in region.chunks(whole, count):
            parts = self._parts(key, stored, box) or []
            if len(parts) == 1:
                yield cursors[parts[0][0].box].read(box)
                continue
            chunk = np.empty(region.shape_of(box), stored.info.dtype)
            for piece, part in parts:
                chunk[region.index(part, box)] = cursors[piece.box].read(part)
            yield chunk

    def identities(self, keys: Sequence[str]) -> list[Hashable]:
        return [
            None if encoded else (id(self), info.dtype_name, *[(*piece[:4], piece.box) for piece in pieces])
            for info, pieces, _, encoded in self._locate(keys)
        ]


class _Cursor:
    """Reads a piece front to back, and verifies it before giving out its last part."""

    def __init__(self, tensors: StoredTensors, piece: Piece, encoded: bool) -> None:
        self._tensors, self._fetcher, self._piece, self._encoded = tensors, tensors._fetcher(), piece, encoded
        self._decoded: Array | None = None
        self._elements_read = self._crc = 0

    def read(self, part: Box) -> Array:
        fetcher, piece, start = self._fetcher, self._piece, self._elements_read
        self._elements_read += region.volume(part)
        is_last = self._elements_read == region.volume(piece.box)
        if self._encoded:
            decoded = self._tensors._decode(piece, fetcher) if self._decoded is None else self._decoded
            self._decoded = None if is_last else decoded
            return np.asarray(decoded[region.index(part, piece.box)])
        values = np.empty(region.shape_of(part), piece.dtype.numpy)
        self._crc = fetcher.read_into(piece, start * piece.dtype.itemsize, as_bytes(values), self._crc)
        if is_last:
            fetcher.expect(piece, self._crc)
        if self._tensors._big_endian == np.little_endian:
            swap_bytes(values, piece.dtype)
        return values


def reopen(reader: Callable[[Location], StoredTensors], location: Location, version: Version) -> Tensors:
    tensors = reader(location)
    if tensors.version[:2] != version:
        raise OverwrittenError.at(location)
    return tensors
