"""Reads a bundle."""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np

from bundle._core import region
from bundle._core.batching import collector_paused
from bundle._core.checksum import CRC32C, unmask
from bundle._core.dtypes import STRING, Array
from bundle._core.errors import ChecksumError, CorruptError, OverwrittenError, UnsupportedError
from bundle._core.region import Box, Shape
from bundle._core.tensors import Audit, Context, Request, TensorInfo
from bundle._formats.bundle import columns, entries, payloads, slice_key
from bundle._formats.bundle.entries import MALFORMED, Form, Parent
from bundle._formats.bundle.index import Index
from bundle._protos import bundle_pb as pb
from bundle._state import record
from bundle._state.record import RECORD_KEY, Record
from bundle._storage import Location, ReadFile
from bundle._transfer.fetcher import Fetcher
from bundle._transfer.open_files import OpenFiles
from bundle._transfer.pieces import Piece
from bundle._transfer.stored import Stored, StoredTensors

_OPEN_ATTEMPTS = 5
_MAX_MAPPED_FILES = 64  # Each map holds a descriptor for as long as any of its arrays lives.
_MAX_REMEMBERED = 1 << 15  # Parsed entries; most work goes over its tensors more than once.
_MAX_SEARCHES = 200  # Past this, one pass over the index is cheaper.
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
        self._listing: dict[str, bytes] | None = None
        self._records: dict[bytes, bytes] | None = None
        self._parsed: dict[str, Any] = {}

    def close(self) -> None:
        self._opened, self._maps = None, {}

    @property
    def index(self) -> Index:
        return self._while_open(self._opened)[0]

    def _file(self, file_id: Any) -> ReadFile:
        return self._while_open(self._opened)[1][file_id]

    def _before_reading(self, pieces: Sequence[Piece]) -> None:
        self._while_open(self._opened)[1].prepare({piece[0] for piece in pieces})

    def listing(self) -> Mapping[str, bytes]:
        """Every tensor's entry, the record's too."""
        if self._listing is None:
            self._records = self.index.table.records()
            self._listing = _visible(self._records)
        return self._listing

    def keys(self) -> list[str]:
        keys = list(self.listing())
        if RECORD_KEY in self.listing():
            keys.remove(RECORD_KEY)
        return keys

    def sliced_with_gaps(self) -> set[str]:
        stored = zip(keys := self.keys(), self._locate(keys), strict=True)
        return {
            k for k, own in stored if own.layout and not own.layout.overlap and own.layout.gap is not None
        }

    def audit(self) -> Audit:
        records, problems = {}, []
        try:
            return Audit(list(self.listing()))
        except CorruptError:
            for number in range(self.index.table.block_count):
                try:
                    records.update(self.index.table.block_records(number))
                except CorruptError as error:
                    problems.append(str(error))
        return Audit([key for key in _visible(records) if not key.startswith("\0")], problems)

    def _get(self, key: bytes) -> bytes | None:
        return self.index.table.get(key) if self._records is None else self._records.get(key)

    def _value(self, key: str) -> bytes | None:
        if self._listing is not None or key.startswith("\0"):
            return self.listing().get(key)
        try:
            return self._get(entries.encode_key(key)) if key else None
        except UnicodeEncodeError:
            return None

    def find(self, keys: Sequence[str]) -> list[TensorInfo | None]:
        with collector_paused(len(keys)):
            return [stored and stored[0] for stored in self._locate(keys)]

    def _locate(self, keys: Sequence[str]) -> list[Stored]:
        """With None for a key that is absent."""
        is_listed = self._listing is not None or len(keys) > _MAX_SEARCHES
        value_of = self.listing().get if is_listed else self._value
        shards, parsed, parse, form_of = (
            self.index.shards,
            self._parsed,
            pb.Entry.FromString,
            entries.parse_form,
        )
        remembers = len(parsed) + len(keys) <= _MAX_REMEMBERED
        tensors: list[Any] = list(map(parsed.get, keys))
        if not all(tensors) and tensors.count(None) > _MAX_SEARCHES:
            tensors = _plain(keys, [value or b"" for value in map(value_of, keys)], shards)
            if remembers:
                parsed.update(compress(zip(keys, tensors, strict=True), tensors))
        if all(tensors):
            return tensors
        key = ""
        try:
            for at in [at for at, stored in enumerate(tensors) if stored is None]:
                stored = parsed.get(key := keys[at])
                if stored is None and (value := value_of(key)) is not None:
                    entry = parse(value)
                    if entry.slices:
                        parent = entries.parse_parent(entry.dtype, entry.shape, tuple(entry.slices))
                        stored = parsed[key] = self._sliced(key, parent, shards)
                    else:
                        stored = _whole(key, entry, form_of(entry.dtype, entry.shape), shards)
                        if remembers:
                            parsed[key] = stored
                tensors[at] = stored
        except (*MALFORMED, UnsupportedError) as error:
            raise self.index.bad_entry(key, error) from None
        return tensors

    def _sliced(self, key: str, parent: Parent, shards: int) -> Stored:
        if len(parent.parts) > _MAX_SEARCHES:
            self.listing()
        get = self._get if self._records is None else self._records.get
        head, form = slice_key.head(entries.encode_key(key)), parent.form
        pieces = [
            _piece(key, entries.parse_piece(get(head + part[2]), form, part, shards), form, part[0], part[1])
            for part in parent.parts
        ]
        if form.dtype.itemsize:
            return Stored(parent.info, pieces, parent.layout)
        info = dataclasses.replace(parent.info, nbytes=sum(piece.size for piece in pieces))
        return Stored(info, pieces, parent.layout, encoded=True)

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
        if stored.encoded or len(pieces) != 1 or self._big_endian == np.little_endian:
            return None
        (piece,) = pieces
        if piece.file not in self._maps and len(self._maps) < _MAX_MAPPED_FILES:
            self._maps.setdefault(piece.file, self._file(piece.file).mapped())
        if (memory := self._maps.get(piece.file)) is None:
            return None
        box = piece.box if box is None else box
        for covered, _ in piece.narrowed(box, CRC32C) if self._lookups_verify and piece.size else ():
            self._fetcher().expect(covered, CRC32C.update(memory[covered.offset :][: covered.size], 0))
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
        if (found := self.record) is None:
            return Context(home=self.location)
        tree = record.reconcile(found.root, self.keys(), self.name)
        return Context(tree, metrics=found.metrics, folded=found.folded, home=self.location)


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


def _plain(keys: Sequence[str], values: list[bytes], shards: int) -> list[Stored | None]:
    """Those that are whole tensors of numbers with nothing amiss, and None for any other."""
    forms = columns.Forms()
    tensors: list[Stored | None] = []
    for key, value, form_size, shard, _, offset, size, crc in zip(
        keys, values, *columns.parse(values, shards), strict=True
    ):
        nbytes, info, dtype, box, shape = forms[value[:form_size]]
        piece = _new(Piece, (shard, offset, size, crc, key, dtype, box, shape, b""))
        tensors.append(_new(Stored, (info, (piece,), None, False)) if size == nbytes else None)
    return tensors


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


def _visible(records: dict[bytes, bytes]) -> dict[str, bytes]:
    # A user's key may start with a zero byte too, so only a parent can say what is a slice.
    hidden = {b""}
    if any(key.startswith(b"\0") for key, _ in zip(records, range(2), strict=False)):
        for key in reversed(records):  # Parents come after their slices, which then need no parsing.
            if key not in hidden:
                hidden.update(entries.slice_keys(key, records[key]))
    return {
        key.decode("utf-8", "surrogateescape"): value for key, value in records.items() if key not in hidden
    }
