"""Reads a bundle."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import repeat
from typing import Any

import numpy as np

from bundle._core import region
from bundle._core.batching import SMALL, collector_paused
from bundle._core.checksum import CRC32C, unmask
from bundle._core.dtypes import BY_NAME, STRING, Array
from bundle._core.errors import BundleError, ChecksumError, CorruptError, OverwrittenError, UnsupportedError
from bundle._core.last_answer import keeps_last_answer
from bundle._core.region import Box, Shape
from bundle._core.tensors import CHUNK_BYTES, Audit, Context, Request, TensorInfo, Tensors
from bundle._formats.bundle import entries, payloads, slice_key
from bundle._formats.bundle.compression import FILE_ENTRY
from bundle._formats.bundle.compression.bases import BaseTensors
from bundle._formats.bundle.compression.coded_entries import CodedEntries
from bundle._formats.bundle.compression.packed import PackedFolder
from bundle._formats.bundle.entries import MALFORMED, Form, Parent
from bundle._formats.bundle.index import Index
from bundle._formats.bundle.listing import Listing
from bundle._formats.bundle.table import Records, read_all
from bundle._protos import bundle_pb as pb
from bundle._state import record
from bundle._state.record import RECORD_KEY, Record
from bundle._storage import Location, ReadFile
from bundle._transfer.catalog import Catalog
from bundle._transfer.fetcher import Fetcher
from bundle._transfer.open_files import OpenFiles
from bundle._transfer.pieces import Piece
from bundle._transfer.stored import FEW, Stored, StoredTensors

_OPEN_ATTEMPTS = 5
_MAX_MAPPED_FILES = 64  # Each map holds a descriptor for as long as any of its arrays lives.
_MAX_REMEMBERED = 1 << 15  # Parsed entries; most work goes over its tensors more than once.
_MAX_SEARCHES = 50
_MIN_SIZE_WITH_BLOCKS = 1 << 16

_new: Any = tuple.__new__  # Several times as fast as a named tuple's own constructor.


class BundleTensors(StoredTensors):
    def __init__(
        self, prefix: Location, verify: bool = True, mmap: bool = False, threads: int | None = None
    ) -> None:
        self._opened: tuple[Index, OpenFiles] | None = _open(prefix)
        super().__init__(prefix, self.index.file.version, CRC32C, threads)
        self._big_endian, self._lookups_verify, self._mmap = self.index.big_endian, verify, mmap
        self._maps: dict[int, memoryview | None] = {}
        self._verified: set[tuple[Any, ...]] = (
            set()
        )  # The runs of those maps that have passed their checksums.
        self._listing: Listing | None = None
        self._searches = 0
        self._parsed: dict[str, Stored] = {}
        self._coded = None if self.index.compression is None else CodedEntries(self.index)
        self._given_base: Tensors | None = None

    def close(self) -> None:
        self._opened, self._maps, self._coded = None, {}, None

    @property
    def is_delta(self) -> bool:
        return bool(self.index.compression and self.index.compression.base_name)

    @property
    def base(self) -> Tensors:
        return self._while_open(self._coded).base.tensors

    def use_base(self, base: Tensors) -> None:
        """Reads from that base, in place of the one that a delta names."""
        self._while_open(self._coded).base, self._given_base = BaseTensors(lambda: base), base
        self.traits = self.traits._replace(
            is_portable=base.traits.is_portable, suits_any_thread=base.traits.suits_any_thread
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return *super().__reduce__(), self._given_base

    def __setstate__(self, base: Tensors) -> None:
        self.use_base(base)

    @property
    def index(self) -> Index:
        return self._while_open(self._opened)[0]

    def _file(self, file_id: Any) -> ReadFile:
        """A compressed piece is a file of its own, with a negative number."""
        files = self._while_open(self._opened)[1]
        return files[file_id] if file_id >= 0 else self._while_open(self._coded).file(file_id, files)

    def _open_together(self, file_ids: Collection[Any]) -> None:
        self._while_open(self._opened)[1].prepare(self._coded.shards(file_ids) if self._coded else file_ids)

    def listing(self) -> Listing:
        if self._listing is None:
            with collector_paused(self.index.file.size // 32):
                self._listing = Listing(read_all([self.index.table])[0], self.index)
        return self._listing

    def keys(self) -> list[str]:
        keys = list(rows := self.listing().rows)
        if RECORD_KEY in rows:
            keys.remove(RECORD_KEY)
        return keys

    def sliced_with_gaps(self) -> set[str]:
        stored = zip(keys := self.keys(), self._locate(keys), strict=True)
        return {
            k
            for k, found in stored
            if found.layout and not found.layout.overlap and found.layout.gap is not None
        }

    def audit(self) -> Audit:
        records, problems = {}, []
        try:
            return Audit(list(self.listing().rows), self._damage_in_packed_files())
        except CorruptError:
            for number in range(self.index.table.block_count):
                try:
                    records.update(self.index.table.block_records(number))
                except CorruptError as error:
                    problems.append(str(error))
        listing = Listing(Records.of(records), self.index)
        return Audit([key for key in listing.rows if not key.startswith("\0")], problems)

    def _damage_in_packed_files(self) -> list[str]:
        problems = []
        if self.index.compression:
            for name in self.index.compression.file_names:
                try:
                    file = self.packed_file(name)
                    for start in range(0, file.size, CHUNK_BYTES):
                        file.read(start, min(CHUNK_BYTES, file.size - start))
                except (CorruptError, FileNotFoundError) as error:
                    problems.append(str(error))
        return problems

    def _is_listed(self, searches: int) -> bool:
        """Counts these searches. After enough of them, one pass over the index is cheaper than more."""
        self._searches += searches
        if self._listing is None and self._searches > _MAX_SEARCHES + self.index.file.size // 8000:
            try:
                self.listing()
            except CorruptError:  # The keys of the other blocks can still be searched for.
                self._searches = -(1 << 62)
        return self._listing is not None

    def _value(self, key: str) -> bytes | None:
        if self._listing is not None or key.startswith("\0"):
            row = (listing := self.listing()).rows.get(key)
            return None if row is None else listing.records.values.item(row)
        try:
            return self.index.table.get(entries.encode_key(key)) if key else None
        except UnicodeEncodeError:
            return None

    @keeps_last_answer
    def _catalog(self, keys: Sequence[str]) -> Catalog:
        if not self._is_listed(len(keys)):
            return super()._catalog(keys)
        listing = self.listing()
        # An absent key gets the header's row, which is no plain tensor.
        return listing.catalog.rows(np.fromiter(map(listing.rows.get, keys, repeat(0)), np.int64, len(keys)))

    def find(self, keys: Sequence[str]) -> list[TensorInfo | None]:
        with collector_paused(len(keys)):
            if len(keys) <= FEW or not self._is_listed(len(keys)):
                return [stored and stored[0] for stored in self._locate(keys)]
            catalog = self._catalog(keys)
            infos = list(map(catalog.infos.__getitem__, catalog.forms.tolist()))
            is_whole = (catalog.counts == 1) & (catalog.firsts < len(self.listing().records.keys))
            others = np.flatnonzero(~is_whole).tolist()
            for at, stored in zip(others, self._locate([keys[at] for at in others]), strict=True):
                infos[at] = stored and stored.info
        return infos

    @property
    def suits_reading_ahead(self) -> bool:
        return self._listing is not None and not self._mmap

    def lookup(self, key: str) -> Array:
        """A small, whole tensor takes one read. Anything else, and any failure, goes the usual way."""
        if self._listing is not None and not self._mmap and self._big_endian != np.little_endian:
            info, shard, offset, size, crc = self._listing.place_of(key)
            if info and size <= SMALL and (opened := self._opened):
                with suppress(BundleError, OSError):
                    data = opened[1][shard].read_small(offset, size)
                    if CRC32C.update(data) == crc:
                        return np.ndarray(info.shape, BY_NAME[info.dtype_name].numpy, data).copy()
        return super().lookup(key)

    def _locate(self, keys: Sequence[str]) -> list[Stored]:
        """Where each key is stored, or None for one that is absent."""
        tensors: list[Any] = list(map(self._parsed.get, keys))
        if all(tensors):
            return tensors
        self._is_listed(tensors.count(None))
        shards, key = self.index.shards, ""
        if len(self._parsed) > _MAX_REMEMBERED:
            self._parsed = {}
        try:
            for at, key in enumerate(keys):
                if tensors[at] is None and (value := self._value(key)) is not None:
                    entry = pb.Entry.FromString(value)
                    if entry.slices:
                        parent = entries.parse_parent(entry.dtype, entry.shape, tuple(entry.slices))
                        tensors[at] = self._sliced(key, parent, shards)
                    elif entry.coding:
                        form = entries.parse_form(entry.dtype, entry.shape)
                        tensors[at] = Stored(form.info, [self._coded_piece(key, entry, form, form.box)])
                    else:
                        tensors[at] = _whole(key, entry, entries.parse_form(entry.dtype, entry.shape), shards)
                    self._parsed[key] = tensors[at]
        except (*MALFORMED, UnsupportedError) as error:
            raise self.index.bad_entry(key, error) from None
        return tensors

    def _sliced(self, key: str, parent: Parent, shards: int) -> Stored:
        get = self.listing().values.get if self._is_listed(len(parent.parts)) else self.index.table.get
        head, form = slice_key.head(entries.encode_key(key)), parent.form
        found = [entries.parse_piece(get(head + part[2]), form, part, shards) for part in parent.parts]
        pieces = [
            self._coded_piece(key, entry, form, part.box)
            if entry.coding
            else _piece(key, entry, form, *part[:2])
            for entry, part in zip(found, parent.parts, strict=True)
        ]
        if form.dtype.itemsize:
            return Stored(parent.info, pieces, parent.layout)
        info = dataclasses.replace(parent.info, nbytes=sum(piece.size for piece in pieces))
        return Stored(info, pieces, parent.layout, encoded=True)

    def _coded_piece(self, key: str, entry: pb.Entry, whole: Form, box: Box) -> Piece:
        if not self._coded:
            raise ValueError("it is compressed, but the header does not say so")
        number = self._coded.number(key, entry, (whole.info.shape, box))
        return Piece(
            number,
            0,
            region.volume(box) * whole.dtype.itemsize,
            None,
            key,
            whole.dtype,
            box,
            region.shape_of(box),
        )

    def packed_file(self, name: str) -> ReadFile:
        """One of the files of the model folder that a compressed bundle was made from."""
        return self._file(self._while_open(self._coded).hidden(FILE_ENTRY + entries.encode_key(name), name))

    def _decode(self, piece: Piece, fetcher: Fetcher) -> Array:
        if self._big_endian and piece.dtype is not STRING:
            raise UnsupportedError(f"{self.name}: tensor {piece.key!r} is a big-endian variant")
        data = self._file(piece.file).read(piece.offset, piece.size)
        order: payloads.ByteOrder = "big" if self._big_endian else "little"
        try:
            elements, crc = payloads.decode(piece.dtype, data, region.volume(piece.box), order)
        except ValueError as error:
            raise fetcher.damaged(piece, str(error), ChecksumError) from None
        fetcher.expect(piece, crc)
        return np.fromiter(elements, piece.dtype.numpy, region.volume(piece.box)).reshape(piece.shape)

    def read(self, requests: Sequence[Request], as_opened: bool = False) -> list[Array]:
        if not (self._mmap and as_opened):
            return super().read(requests, as_opened)
        arrays = []
        for key, box, out in requests:
            view = self._mapped(key, box) if out is None else None
            arrays.append(super().read([(key, box, out)], as_opened)[0] if view is None else view)
            if out is None:
                arrays[-1].flags.writeable = False
        return arrays

    def _mapped(self, key: str, box: Box | None) -> Array | None:
        (stored,), (parts,) = self._plan([(key, box, None)])
        pieces = stored.pieces if parts is None else [piece for piece, _ in parts]
        if stored.encoded or self._coded or len(pieces) != 1 or self._big_endian == np.little_endian:
            return None
        (piece,) = pieces
        if piece.file not in self._maps and len(self._maps) < _MAX_MAPPED_FILES:
            self._maps.setdefault(piece.file, self._file(piece.file).mapped())
        if (memory := self._maps.get(piece.file)) is None:
            return None
        box = piece.box if box is None else box
        if self._lookups_verify and piece.size and piece[:3] not in self._verified:
            for run in (
                run for covered, _ in piece.narrowed(box, CRC32C) for run in piece.blocks_of(covered, CRC32C)
            ):
                if run[:3] not in self._verified:
                    self._fetcher().expect(run, CRC32C.update(memory[run.offset :][: run.size]))
                    self._verified.add(run[:3])
        values: Array = np.frombuffer(memory[piece.offset :][: piece.size], piece.dtype.numpy)
        return np.asarray(values.reshape(piece.shape)[region.index(box, piece.box)])

    @property
    def omitted(self) -> Mapping[str, str]:
        return {}

    @cached_property
    def record(self) -> Record | None:
        (info,) = self.find([RECORD_KEY])
        if info is None:
            return None
        if (info.dtype_name, info.shape) != ("string", ()):
            raise CorruptError(f"{self.name}: the nested-state record {RECORD_KEY!r} is not a scalar string")
        return record.decode(self.read_whole([RECORD_KEY])[0].item(), self.name)

    @cached_property
    def context(self) -> Context:
        home, packed = self.location, self.index.compression
        if packed and packed.file_names:
            home = PackedFolder(home, packed.weights_name, packed.file_names, self.packed_file).weights
        if (found := self.record) is None:
            return Context(home=home)
        tree = record.reconcile(found.root, self.keys(), self.name)
        return Context(tree, metrics=found.metrics, folded=found.folded, variables=found.variables, home=home)


def _open(prefix: Location) -> tuple[Index, OpenFiles]:
    attempts = 0
    while True:
        try:
            index = Index(prefix)
            files = OpenFiles(index.location, index.file, index.data_file)
            files.pin(range(index.shards))
            return index, files
        except OverwrittenError:
            attempts += 1
            if attempts == _OPEN_ATTEMPTS:
                raise


def _whole(key: str, entry: pb.Entry, form: Form, shards: int) -> Stored:
    dtype, info, box, _ = form
    piece = _piece(key, entry, form, box, info.shape)
    stored: Stored = _new(Stored, (info, (piece,), None, False))
    if not (dtype.itemsize and 0 <= piece[0] < shards and piece[1] >= 0 and piece[2] == info.nbytes):
        entries.check_payload(entry, form, shards)
        return Stored(dataclasses.replace(info, nbytes=piece.size), (piece,), encoded=True)
    return stored


def _piece(key: str, entry: pb.Entry, form: Form, box: Box, shape: Shape) -> Piece:
    size = entry.size
    blocks = entry.block_checksums if size > _MIN_SIZE_WITH_BLOCKS else b""
    place = entry.shard_id, entry.offset, size, unmask(entry.crc32c), key, form[0], box, shape, blocks
    piece: Piece = _new(Piece, place)
    return piece
