"""The compressed entries of an open bundle. Each has a negative number, by which it is read as a file."""

from collections.abc import Callable, Collection
from functools import partial
from itertools import count

from bundle._core.batching import keep_freed_memory
from bundle._core.errors import UnsupportedError
from bundle._core.region import Box, Shape
from bundle._formats.bundle import entries
from bundle._formats.bundle.compression import BASE_ENTRY
from bundle._formats.bundle.compression.bases import BaseTensors
from bundle._formats.bundle.compression.decoded import Base, CodedPiece, DecodedFile, RecentChunks
from bundle._formats.bundle.index import Index
from bundle._protos import bundle_pb as pb
from bundle._transfer.open_files import OpenFiles


class CodedEntries:
    def __init__(self, index: Index) -> None:
        assert index.compression is not None
        if index.big_endian:
            raise index.file.damaged("a compressed bundle cannot be big-endian")
        keep_freed_memory()
        self._index, self.base = index, BaseTensors.named_in(index.prefix, index.compression)
        self._numbers: dict[object, int] = {}  # Tied tensors have equal entries, and so one number.
        self._pieces: dict[int, CodedPiece] = {}
        self._bases: dict[int, Callable[[OpenFiles], Base]] = {}
        self._unused = count(-1, -1)
        self._recent: RecentChunks = {}

    def number(self, key: str, entry: pb.Entry, within: tuple[Shape, Box] | None = None) -> int:
        """Raises one of `entries.MALFORMED`."""
        if (label := (entry.SerializeToString(), within)) not in self._numbers:
            entries.check_payload(entry, entries.parse_form(entry.dtype, entry.shape), self._index.shards)
            self._pieces[number := next(self._unused)] = CodedPiece.of(key, entry, within)
            self._numbers.setdefault(label, number)
        return self._numbers[label]

    def hidden(self, name: bytes, key: str) -> int:
        """The file number of an entry that is no tensor and has no base. Messages call the entry `key`."""
        try:
            if (value := self._index.table.get(name)) is None:
                raise ValueError("an entry that it needs is missing")
            if self._pieces[number := self.number(key, pb.Entry.FromString(value))].coding.base_key:
                raise ValueError("an entry that it needs has a base of its own")
        except (*entries.MALFORMED, UnsupportedError) as error:
            raise self._index.bad_entry(key, error) from None
        return number

    def shards(self, numbers: Collection[int]) -> set[int]:
        return {number if number >= 0 else self._pieces[number].shard for number in numbers}

    def file(self, number: int, files: OpenFiles) -> DecodedFile:
        """Raises if its base is missing, or cannot be the right one."""
        piece = self._pieces[number]
        if piece.coding.base_key and number not in self._bases:
            self._bases[number] = self._base_of(piece)
        base = self._bases[number](files) if piece.coding.base_key else None
        return DecodedFile(piece, files[piece.shard], base, self._recent)

    def _base_of(self, piece: CodedPiece) -> Callable[[OpenFiles], Base]:
        name = piece.coding.base_key
        if name.startswith(BASE_ENTRY):
            if self._pieces[number := self.hidden(name, piece.key)].form.info != piece.form.info:
                raise self._index.bad_entry(piece.key, ValueError("its full copy has another dtype or shape"))
            return lambda files: Base("its full copy", self.file(number, files).read_into)
        key = entries.decode_key(name)
        self.base.expect(key, piece.form.dtype, piece.full_shape, str(self._index.prefix))
        return lambda _: Base(self.base.tensors.name, partial(self.base.read, key, piece.box))
