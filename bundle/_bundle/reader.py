"""Reads a bundle."""

import dataclasses
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from bundle._bundle import bulk, entries, locate, payloads, slice_key
from bundle._bundle.entries import MALFORMED, Form
from bundle._bundle.index import Index
from bundle._core import region
from bundle._core.checksum import CRC32C, unmask
from bundle._core.dtypes import STRING, Array
from bundle._core.errors import CorruptError, OverwrittenError, UnsupportedError
from bundle._core.region import Box
from bundle._core.source import Context, TensorInfo
from bundle._protos import bundle_pb as pb
from bundle._state import record
from bundle._state.record import RECORD_KEY, Record
from bundle._storage import Location, Options, PathLike, ReadFile, resolve
from bundle._transfer.fetcher import Piece
from bundle._transfer.open_files import OpenFiles
from bundle._transfer.stored import Stored, StoredSource, tile

_OPEN_ATTEMPTS = 5
_MAX_MAPPED_FILES = 64  # Each map holds a descriptor for as long as any of its arrays lives.


def find_bundle(path: Location) -> Location:
    prefix = locate.find(path)
    if prefix is None:
        raise locate.not_found(path)
    if not (prefix + ".index").exists():
        raise UnsupportedError(
            f"{prefix} is not a tensor bundle; `bundle.open` and `convert` read other formats"
        )
    return prefix


class BundleReader(StoredSource):
    """A bundle as a read-only mapping of key to array, in key order. Threads may share it.

    `path` is the prefix, any of the bundle's files, or its folder. With `mmap`, arrays are
    read-only, and are views of the file where the storage and the layout allow.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        verify: bool = True,
        mmap: bool = False,
        threads: int | None = None,
        storage_options: Options = None,
    ) -> None:
        prefix = find_bundle(resolve(path, storage_options))
        self._opened: tuple[Index, OpenFiles] | None = _open(prefix)
        super().__init__(prefix, self._index.file.version, CRC32C if verify else None, threads)
        self._big_endian = self._index.big_endian
        self._mmap = mmap
        self._maps: dict[int, memoryview | None] = {}
        self._mapping = threading.Lock()
        self._listing: dict[str, bytes] | None = None
        self._records: dict[bytes, bytes] | None = None
        self._sliced: dict[str, Stored] = {}

    def close(self) -> None:
        self._opened, self._maps = None, {}

    @property
    def _index(self) -> Index:
        return self._while_open(self._opened)[0]

    def _file(self, file_id: Any) -> ReadFile:
        return self._while_open(self._opened)[1][file_id]

    def __iter__(self) -> Iterator[str]:
        return iter(self._list())

    def __len__(self) -> int:
        return len(self._list())

    def _list(self) -> dict[str, bytes]:
        if self._listing is None:
            self._records = self._index.table.records()
            self._listing = self._visible(self._records)
        return self._listing

    def _visible(self, records: dict[bytes, bytes]) -> dict[str, bytes]:
        # A user's key may start with a zero byte too, so only a parent can say what is a slice.
        hidden = {b""}
        if any(key.startswith(b"\0") for key, _ in zip(records, range(2), strict=False)):
            for key, value in records.items():
                hidden.update(_slice_keys(key, value))
        return {entries.decode_key(key): value for key, value in records.items() if key not in hidden}

    def _salvage(self) -> tuple[list[str], list[str]]:
        records, problems = {}, []
        for number in range(self._index.table.block_count):
            try:
                records.update(self._index.table.block_records(number))
            except CorruptError as error:
                problems.append(str(error))
        keys = self._visible(records) if problems else self._list()
        return [key for key in keys if not (problems and key.startswith("\0"))], problems

    def _get(self, key: bytes) -> bytes | None:
        return self._index.table.get(key) if self._records is None else self._records.get(key)

    def _value(self, key: str) -> bytes | None:
        if self._listing is not None or key.startswith("\0"):
            return self._list().get(key)
        try:
            return self._get(entries.encode_key(key)) if key else None
        except UnicodeEncodeError:
            return None

    def _find(self, key: str) -> TensorInfo | None:
        value = self._value(key)
        return None if value is None else self._parse(key, value, self._index.shards).info

    def _stored(self, key: str) -> Stored:
        return self._stored_all([key])[0]

    def _stored_all(self, keys: Sequence[str]) -> list[Stored]:
        shards, tensors = self._index.shards, []
        for key in keys:
            stored = self._parse(key, self._value(key) or b"", shards)
            if stored.info.slices and stored.tiling is None:
                tiling = tile(self._name, key, [piece.box for piece in stored.pieces])
                stored = self._sliced[key] = stored._replace(tiling=tiling)
            tensors.append(stored)
        return tensors

    def _parse(self, key: str, value: bytes, shards: int) -> Stored:
        if key in self._sliced:
            return self._sliced[key]
        try:
            entry = pb.Entry.FromString(value)
            form = entries.parse_form(entry.dtype, entry.shape)
            if entry.slices:
                stored = self._sliced[key] = self._parse_sliced(key, entry, form, shards)
                return stored
            piece = _piece(key, entry, form, form.box, shards)
        except (*MALFORMED, UnsupportedError) as error:
            raise self._index.bad_entry(key, error) from None
        if form.dtype.itemsize:
            return Stored(form.info, (piece,))
        return Stored(dataclasses.replace(form.info, nbytes=piece.size), (piece,), encoded=True)

    def _parse_sliced(self, key: str, parent: pb.Entry, whole: Form, shards: int) -> Stored:
        parts = [entries.parse_slice(data, whole.info.shape) for data in parent.slices]
        head, pieces = slice_key.head(entries.encode_key(key)), []
        if len(parts) > 1000 and self._records is None:  # By now one pass is cheaper than the searches.
            self._list()
        for part in parts:
            value = self._get(head + part.key_tail)
            entry, form = entries.check_slice(
                None if value is None else pb.Entry.FromString(value), whole, part
            )
            pieces.append(_piece(key, entry, form, part.box, shards))
        nbytes = whole.info.nbytes if whole.dtype.itemsize else sum(piece.size for piece in pieces)
        info = dataclasses.replace(whole.info, nbytes=nbytes, slices=tuple(part.spelling for part in parts))
        return Stored(info, pieces, encoded=not whole.dtype.itemsize)

    def _decode(self, piece: Piece) -> Array:
        if self._big_endian and piece.dtype is not STRING:
            raise UnsupportedError(f"{self._name}: tensor {piece.key!r} is a big-endian variant")
        data = self._file(piece.file).read(piece.offset, piece.size)
        order: payloads.ByteOrder = "big" if self._big_endian else "little"
        try:
            elements, crc = payloads.decode(piece.dtype, data, region.volume(piece.box), order)
        except ValueError as error:
            raise self._fetcher.damaged(piece, str(error)) from None
        if self._crc:
            self._fetcher.expect(piece, crc)
        return np.array(elements, piece.dtype.numpy).reshape(piece.shape)

    def _read(self, key: str, box: Box, out: Array | None) -> Array:
        if not self._mmap or out is not None:
            return super()._read(key, box, out)
        view = self._mapped(key, box)
        array = super()._read(key, box, None) if view is None else view
        array.flags.writeable = False
        return array

    def _read_all(self, keys: Sequence[str]) -> dict[str, Array]:
        is_native = self._big_endian != np.little_endian
        if len(keys) < bulk.MIN_COUNT or self._location.storage.is_store or not is_native:
            return super()._read_all(keys)
        arrays = bulk.read_small(keys, self._list(), self._index.shards, self._file)
        arrays.update(super()._read_all([key for key in keys if key not in arrays]))
        return {key: arrays[key] for key in keys}

    def _check(self, keys: Sequence[str]) -> None:
        super()._check(keys)
        if self._crc is None:  # These tensors are about to get new checksums, or be relied on.
            for key in keys:
                self._verify(key, region.whole(self.info(key).shape))

    def _verify(self, key: str, box: Box) -> None:
        """With checksums, even if reads go without."""
        verifying = self
        if self._crc is None:
            verifying = object.__new__(BundleReader)
            vars(verifying).update(vars(self), _crc=CRC32C)
        StoredSource._verify(verifying, key, box)

    def _mapped(self, key: str, box: Box) -> Array | None:
        stored, parts = self._checked_parts(key, box)
        if stored.encoded or len(parts) != 1 or self._big_endian == np.little_endian:
            return None
        piece = parts[0][0]
        with self._mapping:
            if piece.file not in self._maps and len(self._maps) < _MAX_MAPPED_FILES:
                self._maps[piece.file] = self._file(piece.file).mapped()
            memory = self._maps.get(piece.file)
        if memory is None:
            return None
        data = memory[piece.offset : piece.offset + piece.size]
        if self._crc:
            self._fetcher.expect(piece, self._crc.update(data, 0))
        values: Array = np.frombuffer(data, piece.dtype.numpy).reshape(piece.shape)
        return np.asarray(values[region.index(box, piece.box)])

    def _tensor_keys(self) -> list[str]:
        return [key for key in self._list() if key != RECORD_KEY]

    def _unreadable(self) -> Mapping[str, str]:
        return {}

    def _record(self) -> Record | None:
        info = self._find(RECORD_KEY)
        if info is None:
            return None
        if (info.dtype_name, info.shape) != ("string", ()):
            raise CorruptError(f"{self._name}: the nested-state record {RECORD_KEY!r} is not a scalar string")
        return record.decode(self[RECORD_KEY].item(), self._name)

    def _load_context(self) -> Context:
        found = self._record()
        return Context(found and record.reconcile(found.root, self._tensor_keys(), self._name))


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


def _piece(key: str, entry: pb.Entry, form: Form, box: Box, shards: int) -> Piece:
    entries.check_payload(entry, form, shards)
    return Piece(
        entry.shard_id, entry.offset, entry.size, unmask(entry.crc32c), key, form.dtype, box, form.info.shape
    )


def _slice_keys(key: bytes, value: bytes) -> list[bytes]:
    try:
        entry = pb.Entry.FromString(value)
        if not entry.slices:
            return []
        shape, head = entries.parse_form(entries.CODES["uint8"], entry.shape).info.shape, slice_key.head(key)
        return [head + entries.parse_slice(data, shape).key_tail for data in entry.slices]
    except MALFORMED:
        return []  # Reported when that tensor is asked for.
