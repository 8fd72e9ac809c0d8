"""Works out a merged index, and checks it, without changing a file."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from bundle._bundle import entries, slice_key
from bundle._bundle.entries import MALFORMED, Form, decode_key
from bundle._bundle.index import Index, data_file
from bundle._core import region
from bundle._core.errors import BundleError, OverwrittenError, SliceError, UnsupportedError
from bundle._core.region import Shape
from bundle._core.tiling import Tiling, find_gap
from bundle._protos import bundle_pb as pb
from bundle._storage import Location
from bundle._storage.base import Version
from bundle._table import build_table

_COMPARED_AT_ONCE = 4 << 20


class Input(NamedTuple):
    prefix: Location
    version: Version
    shards: int


@dataclass
class _Sliced:
    entry: pb.Entry  # The first input's.
    form: Form
    slices: dict[bytes, Input]  # Each with the first input that holds it.


class MergePlan:
    """Follows MergeV2Checkpoints: a data file takes the next number when a new key first refers to it."""

    def __init__(self) -> None:
        self.inputs: list[Input] = []
        self.data: list[Location] = []
        self.left_out: list[Location] = []  # The inputs that had a key which `add` was told to leave out.
        self.big_endian = False
        self._merged: dict[bytes, bytes] = {}
        self._holders: dict[bytes, Input] = {}
        self._sliced: dict[bytes, _Sliced] = {}

    def add(self, prefix: Location, leave_out: bytes | None = None) -> None:
        index = Index(prefix)
        records = index.table.records()
        del records[b""]
        if leave_out and records.pop(leave_out, None) is not None:
            self.left_out.append(prefix)
        if records and self._holders and index.big_endian != self.big_endian:
            other = next(iter(self._holders.values())).prefix
            raise UnsupportedError(
                f"{prefix} and {other} differ in byte order; convert the big-endian one first"
            )
        self.big_endian = index.big_endian if records else self.big_endian
        source = Input(prefix, index.file.version, index.shards)
        self.inputs.append(source)
        parsed: dict[bytes, pb.Entry] = {}
        key = b""
        try:
            for key, value in records.items():
                entry = parsed[key] = pb.Entry.FromString(value)
                if not entry.slices:
                    entries.check_payload(entry, entries.parse_form(entry.dtype, entry.shape), index.shards)
            for key, entry in parsed.items():
                if entry.slices:
                    form, head = entries.parse_form(entry.dtype, entry.shape), slice_key.head(key)
                    for data in entry.slices:
                        part = entries.parse_slice(data, form.info.shape)
                        entries.check_slice(parsed.get(head + part.key_tail), form, part)
        except (*MALFORMED, UnsupportedError) as error:
            raise index.bad_entry(decode_key(key), error) from None
        self._take(source, parsed)

    def _take(self, source: Input, parsed: dict[bytes, pb.Entry]) -> None:
        numbers: dict[int, tuple[int, int]] = {}  # A shard's new number, and its file's size.
        repeated = []
        for key, entry in parsed.items():
            if key in self._holders:
                if entry.slices or key in self._sliced:
                    self._extend(source, key, entry)
                else:
                    repeated.append(key)
                continue
            self._holders[key] = source
            shard = entry.shard_id
            if entry.slices:
                # A parent has no bytes; TensorFlow renumbers it all the same.
                entry.shard_id = numbers[shard][0] if shard in numbers else 0
                form = entries.parse_form(entry.dtype, entry.shape)
                self._sliced[key] = _Sliced(entry, form, dict.fromkeys(entry.slices, source))
                continue
            if shard not in numbers:
                self.data.append(data_file(source.prefix, shard, source.shards))
                numbers[shard] = len(self.data) - 1, self.data[-1].open().size
            entry.shard_id, size = numbers[shard]
            if entry.offset + entry.size > size:
                subject = f"{self._subject(key, parsed)} "
                self.data[entry.shard_id].open().require(entry.offset, entry.size, subject)
            self._merged[key] = entry.SerializeToString()
        for key in repeated:
            self._expect_equal(source, key, parsed)

    def _extend(self, source: Input, key: bytes, entry: pb.Entry) -> None:
        sliced, first = self._sliced.get(key), self._holders[key]
        if sliced is None or not entry.slices:
            whole, parts = (first, source) if sliced is None else (source, first)
            raise SliceError(
                f"tensor {decode_key(key)!r} is whole in {whole.prefix}, but sliced in {parts.prefix}"
            )
        form = entries.parse_form(entry.dtype, entry.shape)
        if form is not sliced.form and form != sliced.form:
            raise SliceError(
                f"tensor {decode_key(key)!r} is {sliced.form.dtype.name} {sliced.form.info.shape} "
                f"in {first.prefix}, but {form.dtype.name} {form.info.shape} in {source.prefix}"
            )
        for data in entry.slices:
            sliced.slices.setdefault(data, source)

    def _expect_equal(self, source: Input, key: bytes, parsed: dict[bytes, pb.Entry]) -> None:
        kept, entry = pb.Entry.FromString(self._merged[key]), parsed[key]
        ours, theirs = (entries.parse_form(e.dtype, e.shape).info for e in (kept, entry))
        equal = (ours, kept.size, kept.crc32c) == (theirs, entry.size, entry.crc32c)
        if equal:  # Equal checksums would not show that one copy is damaged.
            first, second = (
                self.data[kept.shard_id].open(),
                data_file(source.prefix, entry.shard_id, source.shards).open(),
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
            holders = f"{self._holders[key].prefix} and {source.prefix}"
            raise error(f"{self._subject(key, parsed)} differs between {holders}{forms}")

    @staticmethod
    def _subject(key: bytes, parsed: dict[bytes, pb.Entry]) -> str:
        for name, entry in parsed.items():
            for data in entry.slices:
                part = entries.parse_slice(data, entries.parse_form(entry.dtype, entry.shape).info.shape)
                if key == slice_key.head(name) + part.key_tail:
                    return f"the slice {region.describe(part.box)} of tensor {decode_key(name)!r}"
        return f"tensor {decode_key(key)!r}"

    def check_coverage(self, allow_missing: bool) -> None:
        sound: set[tuple[Shape, tuple[bytes, ...]]] = set()  # A model's tensors share a few layouts.
        for key, sliced in self._sliced.items():
            layout = sliced.form.info.shape, tuple(sliced.slices)
            if layout not in sound:
                _check_layout(decode_key(key), sliced, allow_missing)
                sound.add(layout)

    def tensor_keys(self) -> list[str]:
        names = [key for key in self._holders if not key.startswith(b"\0")]
        if len(self._holders) - len(names) == sum(len(sliced.slices) for sliced in self._sliced.values()):
            return list(map(decode_key, names))  # No tensor's own key starts as a slice's does.
        pieces = {
            slice_key.head(key) + entries.parse_slice(data, sliced.form.info.shape).key_tail
            for key, sliced in self._sliced.items()
            for data in sliced.slices
        }
        return [decode_key(key) for key in self._holders if key not in pieces]

    def index(self, shards: int) -> bytes:
        for key, sliced in self._sliced.items():
            sliced.entry.slices[:] = list(sliced.slices)
            self._merged[key] = sliced.entry.SerializeToString()
        self._merged[b""] = entries.encode_header(shards, self.big_endian)
        return build_table(self._merged)

    def confirm(self) -> None:
        """The data files were taken by name, so they are the right ones only if no index has changed."""
        for source in self.inputs:
            if (source.prefix + ".index").version() != source.version:
                raise OverwrittenError(f"{source.prefix} changed during the merge; run the merge again")


def _check_layout(key: str, sliced: _Sliced, allow_missing: bool) -> None:
    holders: Sequence[Input] = list(sliced.slices.values())
    boxes = [entries.parse_slice(data, sliced.form.info.shape).box for data in sliced.slices]
    if overlap := Tiling().extend(boxes):
        first, second = (
            f"{region.describe(boxes[number])} in {holders[number].prefix}" for number in overlap
        )
        raise SliceError(f"tensor {key!r}: the slice {first} overlaps {second}")
    if not allow_missing and (gap := find_gap(boxes, sliced.form.box)) is not None:
        held = [
            f"{region.describe(box)} in {holder.prefix}" for box, holder in zip(boxes, holders, strict=True)
        ]
        more = f" and {len(held) - 8} more" if len(held) > 8 else ""
        raise SliceError(
            f"tensor {key!r} of shape {sliced.form.info.shape}: no input covers {region.describe(gap)}; "
            f"there are {', '.join(held[:8])}{more}"
        )
