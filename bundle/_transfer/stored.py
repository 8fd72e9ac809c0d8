"""The reading that all formats share. A format only says where each tensor's pieces are."""

import os
import threading
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import compress, repeat
from typing import Any, NamedTuple, TypeVar

import numpy as np

from bundle._core import region
from bundle._core.batching import SMALL, TINY, collector_paused, runs_within
from bundle._core.checksum import Crc
from bundle._core.dtypes import Array, as_bytes, swap_bytes
from bundle._core.errors import ChecksumError, MissingBaseError, OverwrittenError, SliceError
from bundle._core.parallel import thread_count
from bundle._core.ragged import starts_of
from bundle._core.region import Box
from bundle._core.tensors import (
    CHUNK_BYTES,
    MAX_SHARING,
    SHARING_ALLOWANCE,
    ByteReader,
    Request,
    TensorInfo,
    Tensors,
    Traits,
    delivered,
    distinct,
    expect_affordable,
    views_of,
)
from bundle._core.tiling import Layout, find_gap
from bundle._storage import Location, ReadFile
from bundle._storage.base import Version
from bundle._transfer.catalog import NO_CRC, Catalog, Pieces
from bundle._transfer.fetcher import Fetcher, Read
from bundle._transfer.gathering import gather
from bundle._transfer.pieces import Piece
from bundle._transfer.taking import rows_of

T = TypeVar("T")
Parts = list[tuple[Piece, Box]]
FEW = 48  # For no more tensors than this, arrays cost more than they save.
_GATHERED, _GATHERED_IN_SLICES = 4 << 20, 32 << 20  # Bytes at once. Slices lie scattered, so they take more.


class Stored(NamedTuple):
    info: TensorInfo
    pieces: Sequence[Piece]
    layout: Layout | None = None  # The pieces' boxes; None if there is one piece, and it is whole.
    encoded: bool = False  # Whether the pieces need `_decode`, not being plain numbers in row-major order.


class StoredTensors(Tensors):
    _big_endian = False
    _lookups_verify = True
    _max_inflation = MAX_SHARING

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

    @property
    def suits_reading_ahead(self) -> bool:
        return True

    def _decode(self, piece: Piece, fetcher: Fetcher) -> Array:
        """The verified values of an encoded piece, in its shape."""
        raise NotImplementedError

    def _before_reading(self, pieces: Sequence[Piece]) -> None:
        """A hook for a format whose checksums cover more than the pieces."""

    def _catalog(self, keys: Sequence[str]) -> Catalog:
        """A format that reads its index in columns gives this without locating each tensor."""
        tensors = self._locate(keys)
        is_plain = [stored.layout is None and not stored.encoded for stored in tensors]
        pieces = [stored.pieces[0] for stored in compress(tensors, is_plain)]
        self._before_reading([piece for piece in pieces if piece.size <= SMALL])
        files = {file: number for number, file in enumerate({piece[0] for piece in pieces})}
        rows = [
            (files[file], offset, size, NO_CRC if crc is None else crc)
            for file, offset, size, crc, *_ in pieces
        ]
        infos, forms = distinct([stored.info for stored in tensors])
        sizes, counts = (
            np.array([info.nbytes for info in infos], np.int64)[forms],
            np.array(is_plain, np.int64),
        )
        columns = Pieces.whole(*np.array(rows, np.int64).reshape(-1, 4).T)
        return Catalog(infos, list(files), columns, forms, sizes, starts_of(counts), counts)

    def _open_together(self, file_ids: Collection[Any]) -> None:
        """A hook for a format that has many files to open."""

    def _verify_once(self, runs: Sequence[Piece]) -> None:
        """Verifies a checksum that covers several tensors, the first time that it is needed."""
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
        (self._prepare if reading else self._require)(pieces)
        return tensors, shares

    def _prepare(self, pieces: Sequence[Piece]) -> None:
        self._open_together({piece[0] for piece in pieces})
        self._before_reading(pieces)
        self._require(pieces)

    def _require(self, pieces: Sequence[Piece]) -> None:
        sizes: dict[Any, int] = {}
        for piece in pieces:
            file_id = piece[0]
            if file_id not in sizes:
                sizes[file_id] = self._file_of(piece).size
            if piece[1] + piece[2] > sizes[file_id]:
                self._file(file_id).require(piece.offset, piece.size, f"tensor {piece.key!r} ")

    def _afford(self, key: str, nbytes: int, file_ids: Iterable[Any]) -> None:
        if nbytes > SHARING_ALLOWANCE:
            stored = sum(self._file(file_id).size for file_id in set(file_ids))
            expect_affordable(f"{self.name}: tensor {key!r}", nbytes, stored, self._max_inflation)

    def _in_columns(
        self, keys: Sequence[str], is_reading: bool = True, least: int = FEW
    ) -> tuple[Catalog | None, Array]:
        """Their catalog, and which of them are plain and lie within their files."""
        if len(keys) <= least or self._big_endian == np.little_endian:
            return None, np.zeros(len(keys), bool)
        catalog = self._catalog(keys)
        pieces, is_plain = catalog.own_pieces(), catalog.counts > 0
        used, which = np.unique(pieces.files, return_inverse=True)
        file_ids, sizes = [catalog.file_ids[number] for number in used.tolist()], np.full(len(used), -1)
        if is_reading:
            self._open_together(file_ids)
        for at, file_id in enumerate(file_ids):
            with suppress(FileNotFoundError):
                if not (file := self._file(file_id)).is_lfs_pointer():
                    sizes[at] = file.size
        is_plain[
            np.arange(len(keys)).repeat(catalog.counts)[pieces.offsets > sizes[which] - pieces.sizes]
        ] = False
        return catalog, is_plain

    def _tiny_batches(self, keys: Sequence[str]) -> tuple[list[tuple[Array, Catalog]], list[int]]:
        """Batches of the tensors that are best read in columns, in the files' order; and all the others."""
        catalog, is_plain = self._in_columns(keys)
        if catalog is None:
            return [], list(range(len(keys)))
        is_plain &= (catalog.sizes <= TINY * catalog.counts) & (catalog.sizes <= _GATHERED_IN_SLICES)
        rows, pieces = np.flatnonzero(is_plain), catalog.pieces
        rows = rows[np.lexsort((pieces.offsets[catalog.firsts[rows]], pieces.files[catalog.firsts[rows]]))]
        room = _GATHERED if catalog.counts[rows].max(initial=0) == 1 else _GATHERED_IN_SLICES
        runs = runs_within(catalog.sizes[rows], max(room, self.traits.chunk_bytes * 4))
        return [(rows[run], catalog.rows(rows[run])) for run in runs], np.flatnonzero(~is_plain).tolist()

    def _gather(
        self, fetcher: Fetcher, keys: Sequence[str], rows: Array, catalog: Catalog, keeps: bool = True
    ) -> Array:
        def on_damage(row: int) -> None:
            self._verify_each([(key := keys[rows[row]], None, None)])  # It names the piece.
            raise ChecksumError(f"{self.name}: tensor {key!r} failed its checksum, though only once")

        return gather(fetcher, catalog, on_damage, keeps)

    def _file_of(self, piece: Piece) -> ReadFile:
        try:
            file = self._file(piece.file)
        except MissingBaseError:
            raise
        except FileNotFoundError as error:
            problem = f"The data file of tensor {piece.key!r} is missing"
            raise FileNotFoundError(error.errno, problem, error.filename) from None
        if not (self._crc and self._lookups_verify and piece.crc is not None) and file.is_lfs_pointer():
            raise file.damaged("")
        return file

    def check(self, keys: Sequence[str]) -> None:
        with collector_paused(len(keys)):
            others = np.flatnonzero(~self._in_columns(keys, is_reading=False)[1]).tolist()
            self._plan([(keys[at], None, None) for at in others], reading=False)

    def read(self, requests: Sequence[Request], as_opened: bool = False) -> list[Array]:
        fetcher = self._fetcher(self._lookups_verify or not as_opened)
        if len(requests) <= FEW:
            return self._read_each(requests, fetcher)
        keys, boxes, outs = zip(*requests, strict=True)
        if any(box is not None for box in boxes):
            return self._read_each(requests, fetcher)
        return self._read_whole(keys, outs if any(out is not None for out in outs) else None, fetcher)

    def read_whole(self, keys: Sequence[str]) -> list[Array]:
        return self._read_whole(keys, None, self._fetcher())

    def _read_whole(
        self, keys: Sequence[str], outs: Sequence[Array | None] | None, fetcher: Fetcher
    ) -> list[Array]:
        arrays: list[Any] = list(outs or repeat(None, len(keys)))
        with collector_paused(len(keys)):
            batches, others = self._tiny_batches(keys)
            if batches and (outs is None or any(out is None for out in outs)):
                total = sum(int(catalog.sizes.sum()) for _, catalog in batches)
                used = (
                    batch.file_ids[at] for _, batch in batches for at in np.unique(batch.own_pieces().files)
                )
                self._afford(keys[0], total, used)
            found = self._read_each([(keys[at], None, arrays[at]) for at in others], fetcher)
            deque(map(arrays.__setitem__, others, found), 0)
            for rows, catalog in batches:
                data, places = self._gather(fetcher, keys, rows, catalog), rows.tolist()
                views = views_of(data, starts_of(catalog.sizes), catalog.infos, catalog.forms)
                if outs is None:
                    deque(map(arrays.__setitem__, places, map(np.ndarray.copy, views)), 0)
                    continue
                for at, view in zip(places, views, strict=True):
                    if (out := arrays[at]) is None:
                        arrays[at] = view.copy()
                    else:
                        out[...] = view if out.dtype is view.dtype else view.view(out.dtype)
        return arrays

    def packed(self, keys: Sequence[str]) -> Array:
        catalog, is_plain = self._in_columns(keys, least=0)
        if catalog is None or not is_plain.all():
            return super().packed(keys)
        return self._gather(self._fetcher(), keys, np.arange(len(keys)), catalog)

    def _read_each(self, requests: Sequence[Request], fetcher: Fetcher) -> list[Array]:
        arrays: list[Array] = []
        reads: list[Read] = []
        with collector_paused(len(requests)):
            tensors, shares = self._plan(requests)
            if sum(stored[0].nbytes for stored in tensors) > SHARING_ALLOWANCE:
                sizes = {key: 0 for key, _, _ in requests}
                for (key, box, out), (info, *_) in zip(requests, tensors, strict=True):
                    if out is None:
                        sizes[key] += info.nbytes if box is None else region.volume(box) * info.dtype.itemsize
                files = (piece.file for stored in tensors for piece in stored.pieces)
                self._afford(max(sizes, key=sizes.__getitem__), sum(sizes.values()), files)
            for (_, box, out), stored, parts in zip(requests, tensors, shares, strict=True):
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
        keys = [key for key, box, _ in requests if box is None]
        batches, others = self._tiny_batches(keys)
        self._verify_each(
            [*((keys[at], None, None) for at in others), *(r for r in requests if r[1] is not None)]
        )
        if self._crc:
            for rows, catalog in batches:
                self._gather(self._fetcher(), keys, rows, catalog, keeps=False)

    def _verify_each(self, requests: Sequence[Request]) -> None:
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
            checked = (r for r in reads if r[0].crc is not None or self._file(r[0].file).checks_itself)
            # Tied tensors name the same bytes.
            fetcher.fetch(list({(*read[0][:4], read[1]): read for read in checked}.values()))

    def byte_reader(self, key: str, box: Box) -> ByteReader:
        (stored,), (parts,) = self._plan([(key, box, None)])
        if stored.encoded or self._big_endian or not np.little_endian:
            return super().byte_reader(key, box)
        pieces, fetcher = (
            stored.pieces if parts is None else [piece for piece, _ in parts],
            self._fetcher(False),
        )
        dtype, shape = pieces[0].dtype, region.shape_of(box)

        def read(offset: int, buffer: memoryview) -> None:
            if pieces[0].box == box:
                fetcher.read_into(pieces[0], offset, buffer, 0)
                return
            first, out = offset // dtype.itemsize, np.frombuffer(buffer, f"V{dtype.itemsize}")
            for start, run in region.spanning(shape, first, first + len(out)):
                part = tuple((a + origin, b + origin) for (a, b), (origin, _) in zip(run, box, strict=True))
                into = out[start - first :][: region.volume(run)].reshape(region.shape_of(run))
                self._read_each([(key, part, into)], fetcher)

        return read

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

    def take(self, key: str, rows: Array) -> Array:
        (stored,) = self._locate([key])
        if stored.encoded or self._big_endian == np.little_endian or not stored.info.nbytes:
            return super().take(key, rows)
        info, whole = stored.info, region.whole(stored.info.shape)
        if stored.layout and (stored.layout.overlap or stored.layout.gap is not None):
            for row in rows.tolist():
                self._parts(key, stored, ((row, row + 1), *whole[1:]))
        spans = (slice(*rows.searchsorted(piece.box[0])) for piece in stored.pieces)
        needed = [
            (p, span) for p, span in zip(stored.pieces, spans, strict=True) if p.size and len(rows[span])
        ]
        self._prepare([piece for piece, _ in needed])
        found = rows_of(
            self._fetcher(self._lookups_verify), [(p, rows[span] - p.box[0][0]) for p, span in needed]
        )
        if stored.layout is None:
            return found[0].view(info.dtype).reshape(-1, *info.shape[1:])
        out = np.empty((len(rows), *info.shape[1:]), info.dtype)
        for (piece, span), data in zip(needed, found, strict=True):
            out[span, *region.index(piece.box[1:])] = data.view(info.dtype).reshape(-1, *piece.shape[1:])
        return out

    def stream_bytes(self, key: str, size: int) -> Iterator[Array]:
        """It needs no NumPy dtype, which for bfloat16 takes most of a second to import."""
        ((stored,), _), fetcher, crc = self._plan([(key, None, None)]), self._fetcher(), 0
        if stored.layout or stored.encoded or self._big_endian == np.little_endian:
            yield from super().stream_bytes(key, size)
            return
        (piece,) = stored.pieces
        for start in range(0, piece.size, size):
            chunk = np.empty(min(size, piece.size - start), np.uint8)
            crc = fetcher.read_into(piece, start, chunk.data, crc)
            if start + size >= piece.size:
                fetcher.expect(piece, crc)
            yield chunk

    def identities(self, keys: Sequence[str]) -> list[Hashable]:
        found: list[Hashable] = [None] * len(keys)
        with collector_paused(len(keys)):
            for at, (info, pieces, _, encoded) in enumerate(self._locate(keys)):
                if not encoded:
                    found[at] = id(self), info.dtype_name, *[(*piece[:4], piece.box) for piece in pieces]
        return found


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
            return np.asarray(decoded[region.index(part, piece.box)], order="C")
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
