"""Works out a merged index, and checks it, without changing a file."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from bundle._core import region
from bundle._core.batching import collector_paused
from bundle._core.errors import BundleError, CorruptError, OverwrittenError, SliceError, UnsupportedError
from bundle._formats.bundle import columns, entries, slice_key
from bundle._formats.bundle.entries import MALFORMED, Parent, StoredSlice, decode_key
from bundle._formats.bundle.index import Index, data_file
from bundle._formats.bundle.table import build_table
from bundle._protos import bundle_pb as pb
from bundle._state.record import RECORD_KEY
from bundle._storage import Location
from bundle._storage.base import Version
from bundle._storage.commit.staging import Data, run_requests

_COMPARED_AT_ONCE = 4 << 20


class WholeAndSlicedError(SliceError):
    """Only a merge that reads the two could tell whether they are equal."""


class MergeInput(NamedTuple):
    name: str
    shards: Sequence[Data]


class _Shards(Sequence[Data]):
    """Named on demand, as a header may claim a million."""

    def __init__(self, index: Index) -> None:
        self._prefix, self._count = index.prefix, index.shards

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, shard: int) -> Data:  # type: ignore[override]
        return Data(data_file(self._prefix, shard, self._count), False)


@dataclass(slots=True)
class _Sliced:
    entry: bytes  # The first input's.
    shard: int
    parent: Parent
    slices: dict[bytes, MergeInput]  # Each with the first input that holds it.


class MergePlan:
    """Follows MergeV2Checkpoints: a data file takes the next number when a new key first refers to it."""

    def __init__(self) -> None:
        self.bundles: list[tuple[Location, Version]] = []
        self.watched: list[tuple[Location, Version]] = []  # What must not change before the commit.
        self.data: list[Data] = []
        self.recorded: list[Location] = []  # The bundles that have a record, which is left out.
        self.big_endian = False
        self.has_ties = False  # Whether two entries name the same bytes.
        self._merged: dict[bytes, bytes] = {}
        self._holders: dict[bytes, MergeInput] = {}
        self._sliced: dict[bytes, _Sliced] = {}

    def add_bundle(self, prefix: Location, only_sliced: set[bytes] | None = None) -> None:
        index = Index(prefix)
        records = index.table.records()
        del records[b""]
        if only_sliced is not None:
            names = only_sliced & records.keys()
            pieces = (piece for name in names for piece in entries.slice_keys(name, records[name]))
            records = {name: records[name] for name in (*names, *pieces) if name in records}
        if has_record := records.pop(RECORD_KEY.encode(), None) is not None:
            self.recorded.append(prefix)
        if records and self._holders and index.big_endian != self.big_endian:
            other = next(iter(self._holders.values())).name
            raise UnsupportedError(
                f"{prefix} and {other} differ in byte order; convert the big-endian one first"
            )
        self.big_endian = index.big_endian if records else self.big_endian
        self.bundles.append((prefix, index.file.version))
        self.watched.append((index.location, index.file.version))
        self.add(MergeInput(str(prefix), _Shards(index)), records, may_have_ties=has_record)

    def add(self, source: MergeInput, records: dict[bytes, bytes], may_have_ties: bool = True) -> None:
        with collector_paused(len(records)):
            keys = sorted(records)
            pieces, parents = _parsed(source, keys, records)
            self._take(source, keys, records, pieces, parents)
            if may_have_ties and not self.has_ties:
                places = [(piece[1], piece[3]) for piece in pieces.values() if piece[4]]
                self.has_ties = len(set(places)) < len(places)

    def _take(
        self,
        source: MergeInput,
        keys: list[bytes],
        records: dict[bytes, bytes],
        pieces: "_Pieces",
        parents: "_Parents",
    ) -> None:
        # A shard's new number, that as an entry's field, and its file's size.
        numbers: dict[int, tuple[int, bytes, float]] = {}
        holders, merged, repeated = self._holders, self._merged, []
        for key in keys:
            piece = pieces.get(key)
            if key in holders:
                if piece is None or key in self._sliced:
                    self._extend(source, key, parents[key][0] if piece is None else None)
                else:
                    repeated.append(key)
                continue
            holders[key] = source
            if piece is None:  # A parent has no bytes; TensorFlow renumbers it all the same.
                parent, shard = parents[key]
                number = numbers[shard][0] if shard in numbers else 0
                self._sliced[key] = _Sliced(
                    records[key], number, parent, dict.fromkeys(parent.slices, source)
                )
                continue
            form, shard, rest, offset, size = piece
            if shard not in numbers:
                number, data = len(self.data), source.shards[shard]
                room = float("inf") if data.disposable else data.location.open().size
                numbers[shard] = number, pb.Entry(shard_id=number).SerializeToString(), room
                self.data.append(data)
            number, field, room = numbers[shard]
            if offset + size > room:
                self.data[number].location.open().require(offset, size, f"{_subject(key, parents)} ")
            merged[key] = form + field + rest
        for key in repeated:
            self._expect_equal(source, key, pb.Entry.FromString(records[key]), parents)

    def _extend(self, source: MergeInput, key: bytes, parent: Parent | None) -> None:
        sliced = self._sliced.get(key)
        if sliced is None or parent is None:
            whole, parts = (self._holders[key], source) if sliced is None else (source, self._holders[key])
            raise WholeAndSlicedError(
                f"tensor {decode_key(key)!r} is whole in {whole.name}, but sliced in {parts.name}"
            )
        ours, theirs = sliced.parent.form, parent.form
        if ours is not theirs and ours != theirs:
            raise SliceError(
                f"tensor {decode_key(key)!r} is {ours.dtype.name} {ours.info.shape} in "
                f"{self._holders[key].name}, but {theirs.dtype.name} {theirs.info.shape} in {source.name}"
            )
        for data in parent.slices:
            sliced.slices.setdefault(data, source)

    def _expect_equal(self, source: MergeInput, key: bytes, entry: pb.Entry, parents: "_Parents") -> None:
        kept = pb.Entry.FromString(self._merged[key])
        ours, theirs = (entries.parse_form(e.dtype, e.shape).info for e in (kept, entry))
        equal = (ours, kept.size, kept.crc32c) == (theirs, entry.size, entry.crc32c)
        if equal:  # Equal checksums would not show that one copy is damaged.
            first, second = (
                self.data[kept.shard_id].location.open(),
                source.shards[entry.shard_id].location.open(),
            )
            spans = (
                (at, min(_COMPARED_AT_ONCE, kept.size - at)) for at in range(0, kept.size, _COMPARED_AT_ONCE)
            )
            equal = all(
                first.read(kept.offset + at, n) == second.read(entry.offset + at, n) for at, n in spans
            )
        if not equal:
            forms = (
                ""
                if ours == theirs
                else f": {ours.dtype_name} {ours.shape} and {theirs.dtype_name} {theirs.shape}"
            )
            error = SliceError if key.startswith(b"\0") else BundleError
            holders = f"{self._holders[key].name} and {source.name}"
            raise error(f"{_subject(key, parents)} differs between {holders}{forms}")

    def _joined(self, sliced: _Sliced) -> Parent:
        form = sliced.parent.form
        shape = entries.encode_shape(form.info.shape)
        return entries.parse_parent(entries.CODES[form.dtype.name], shape, tuple(sliced.slices))

    def check_coverage(self, allow_missing: bool) -> None:
        for key, sliced in self._sliced.items():
            layout = self._joined(sliced).layout
            if layout.overlap is None and (allow_missing or layout.gap is None):
                continue
            places = zip(layout.boxes, sliced.slices.values(), strict=True)
            held = [f"{region.describe(box)} in {holder.name}" for box, holder in places]
            if layout.overlap:
                first, second = (held[number] for number in layout.overlap)
                raise SliceError(f"tensor {decode_key(key)!r}: the slice {first} overlaps {second}")
            more = f" and {len(held) - 8} more" if len(held) > 8 else ""
            raise SliceError(
                f"tensor {decode_key(key)!r} of shape {layout.shape}: no input covers "
                f"{region.describe(layout.gap or ())}; there are {', '.join(held[:8])}{more}"
            )

    def tensor_keys(self) -> list[str]:
        names = [key for key in self._holders if not key.startswith(b"\0")]
        if len(self._holders) - len(names) == sum(len(sliced.slices) for sliced in self._sliced.values()):
            return list(map(decode_key, names))  # No tensor's own key starts as a slice's does.
        pieces = {
            slice_key.head(key) + part.key_tail
            for key, sliced in self._sliced.items()
            for part in self._joined(sliced).parts
        }
        return [decode_key(key) for key in self._holders if key not in pieces]

    def index(self, shards: int, step_note: bytes = b"") -> bytes:
        for key, sliced in self._sliced.items():
            entry = pb.Entry.FromString(sliced.entry)
            entry.shard_id, entry.slices[:] = sliced.shard, list(sliced.slices)
            self._merged[key] = entry.SerializeToString()
        self._merged[b""] = entries.encode_header(shards, self.big_endian, step_note)
        return build_table(self._merged)

    def confirm(self) -> None:
        """The data files were taken by name, so they are the right ones only if no index has changed."""
        found = (
            run_requests(self.watched[0][0], [file.version for file, _ in self.watched])
            if self.watched
            else []
        )
        for (file, version), now in zip(self.watched, found, strict=True):
            if now != version:
                raise OverwrittenError(f"{file} changed as its data was being linked; try again")


_Parents = dict[bytes, tuple[Parent, int]]  # With the shard that each one's entry names.
# An entry's bytes before its shard's number, that number and the bytes after it; and its offset and size.
_Piece = tuple[bytes, int, bytes, int, int]
_Pieces = dict[bytes, _Piece]


def _piece(entry: pb.Entry) -> _Piece:
    form, shard = pb.Entry(dtype=entry.dtype, shape=entry.shape).SerializeToString(), entry.shard_id
    for field in ("dtype", "shape", "shard_id"):
        entry.ClearField(field)
    return form, shard, entry.SerializeToString(), entry.offset, entry.size


def _usual(keys: list[bytes], values: list[bytes], shards: int) -> _Pieces:
    """Those that hold numbers, with nothing amiss in the entry itself."""
    forms = columns.Forms()
    return {
        key: (form, shard, value[rest:], offset, size)
        for key, value, form_size, shard, rest, offset, size, _ in zip(
            keys, values, *columns.parse(values, shards), strict=True
        )
        if form_size and forms[form := value[:form_size]][0] == size
    }


def _parsed(source: MergeInput, keys: list[bytes], records: dict[bytes, bytes]) -> tuple[_Pieces, _Parents]:
    """Every entry, checked: those that have bytes of their own, and the parents of slices."""
    shards, key = len(source.shards), b""
    pieces = _usual(keys, list(map(records.__getitem__, keys)), shards)
    parents: _Parents = {}
    # By value, with how each slice's entry must begin: one worker's slices of many tensors are alike.
    known: dict[bytes, tuple[tuple[Parent, int], list[tuple[StoredSlice, bytes]]]] = {}
    try:
        for key in reversed(keys):  # Parents come after their slices.
            if key in pieces:
                continue
            if (value := records[key]) not in known:
                entry = pb.Entry.FromString(value)
                if not entry.slices:
                    entries.check_payload(entry, entries.parse_form(entry.dtype, entry.shape), shards)
                    pieces[key] = _piece(entry)
                    continue
                parent = entries.parse_parent(entry.dtype, entry.shape, tuple(entry.slices))
                parts = [
                    (part, entries.encode_form(parent.info.dtype_name, part.shape)) for part in parent.parts
                ]
                known[value] = (parent, entry.shard_id), parts
            parents[key], parts = known[value]
            head = slice_key.head(key)
            for part, form in parts:
                piece = pieces.get(name := head + part.key_tail)
                if piece is None or piece[0] != form:
                    pieces[name] = _piece(
                        entries.parse_piece(records.get(name), parents[key][0].form, part, shards)
                    )
    except (*MALFORMED, UnsupportedError) as error:
        kind = UnsupportedError if isinstance(error, UnsupportedError) else CorruptError
        raise kind(f"{source.name}.index: tensor {decode_key(key)!r}: {error}") from None
    return pieces, parents


def _subject(key: bytes, parents: _Parents) -> str:
    for name, (parent, _) in parents.items():
        for part in parent.parts:
            if key == slice_key.head(name) + part.key_tail:
                return f"the slice {region.describe(part.box)} of tensor {decode_key(name)!r}"
    return f"tensor {decode_key(key)!r}"
