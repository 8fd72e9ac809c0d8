"""Works out a merged index, and checks it, without changing a file.

All the inputs' entries go through each step together, in columns. Only an entry that a step cannot pass is
looked at by itself, to accept it or to say what is wrong.
"""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bundle._core import ragged, region
from bundle._core.dtypes import Array
from bundle._core.errors import BundleError, CorruptError, OverwrittenError, SliceError, UnsupportedError
from bundle._core.ragged import Ragged
from bundle._core.tiling import Layout
from bundle._formats.bundle import columns, entries, slice_key
from bundle._formats.bundle.columns import Entries, Slices
from bundle._formats.bundle.entries import MALFORMED, Form, decode_key
from bundle._formats.bundle.index import Index, data_file
from bundle._formats.bundle.listing import decoded_keys
from bundle._formats.bundle.table import Records, build_table, read_all, varint
from bundle._protos import bundle_pb as pb
from bundle._state.record import OBJECT_GRAPH_KEY, RECORD_KEY, SAVE_COUNTER_KEY
from bundle._storage import Location
from bundle._storage.base import Version
from bundle._storage.commit.staging import Data, run_requests

_COMPARED_AT_ONCE = 4 << 20
_RECORD_NAME = RECORD_KEY.encode()


class WholeAndSlicedError(SliceError):
    """Only a merge that reads the two could tell whether they are equal."""


class SlicesDifferError(SliceError):
    """Two inputs hold one slice, with other values."""


class GraphsDifferError(BundleError):
    """Only a merge that reads the object graphs could join them."""


class CompressedInputError(UnsupportedError):
    """Only a merge that reads the input could give TensorFlow's format."""


class MergeInput(NamedTuple):
    name: str
    shards: Sequence[Data]
    may_have_ties: bool = True


class _Shards(Sequence[Data]):
    """Named on demand, as a header may claim a million."""

    def __init__(self, index: Index) -> None:
        self._prefix, self._count = index.prefix, index.shards

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, shard: int) -> Data:  # type: ignore[override]
        return Data(data_file(self._prefix, shard, self._count), False)


class MergePlan:
    """Follows MergeV2Checkpoints: a data file takes the next number when a new key first refers to it."""

    def __init__(
        self,
        inputs: Sequence[MergeInput],
        records: Records,
        counts: Array,
        allow_missing: bool = False,
        prefer_last: bool = False,
    ) -> None:
        """`records` has each input's in turn, in key order, and `counts` says how many."""
        self.bundles: list[tuple[Location, Version]] = []
        self.watched: list[tuple[Location, Version | None]] = []  # What must not change before the commit.
        self.recorded: list[Location] = []  # The bundles that have a record, which is left out.
        self.big_endian = False
        self._inputs, self._sources = inputs, np.repeat(np.arange(len(inputs)), counts)
        self._entries = self._checked(records, counts)
        self._record: Records | None = None
        # For each row, the first that has its key. Those first rows are kept, in key order.
        keys = records.keys.sortable()
        order = keys.argsort(kind="stable")
        words = keys[order] if keys.dtype == object else keys[order].view(f"V{keys.itemsize}")
        is_new = np.ones(len(order), bool)
        is_new[1:] = words[1:] != words[:-1]
        self._kept, self._firsts = order[is_new], np.empty_like(order)
        if prefer_last:  # A parent's first row still stands for it, since that decides nothing.
            lasts = order[np.roll(is_new, -1)]
            self._kept = np.where(self._entries.is_parent[self._kept], self._kept, lasts)
        self._firsts[order] = self._kept[is_new.cumsum() - 1]
        self._check_repeats(prefer_last)
        self.data, self._numbers = self._numbered_files()
        self._slices = self._joined_slices()
        if prefer_last:
            self._drop_respelt()
        self._check_coverage(allow_missing)

    @classmethod
    def of_parts(cls, parts: Sequence[tuple[MergeInput, Records]]) -> "MergePlan":
        records = Records.concatenated([part_records for _, part_records in parts])
        return cls(
            [source for source, _ in parts],
            records,
            np.array([len(part_records.keys) for _, part_records in parts], int),
        )

    @classmethod
    def of_bundles(
        cls,
        prefixes: Sequence[Location],
        allow_missing: bool,
        prefer_last: bool,
        only_sliced: set[bytes] | None = None,
    ) -> "MergePlan":
        indexes: list[Index] = []
        for prefix in dict.fromkeys(prefixes):
            indexes.append(Index(prefix))
            if indexes[-1].compression is not None:
                raise CompressedInputError(
                    f"{prefix} is compressed, so it cannot be linked; convert it first"
                )
            indexes[-1].table.detach()  # There may be more inputs than a process may have open.
        records, counts = read_all([index.table for index in indexes])
        keys, sources = records.keys, np.repeat(np.arange(len(indexes)), counts)
        alike = np.flatnonzero(keys.lengths == len(_RECORD_NAME))
        recorded = (
            alike[keys[alike].sortable() == Ragged.of([_RECORD_NAME]).sortable()] if len(alike) else alike
        )
        is_taken = keys.lengths > 0
        is_taken[recorded] = False
        if only_sliced is not None:
            slices = Entries(records, counts, [index.shards for index in indexes]).slices
            is_taken &= np.array([key in only_sliced for key in keys.tolist()], bool)
            is_taken[slices.rows[is_taken[slices.parents] & (slices.rows >= 0)]] = True
        counts = np.bincount(sources[is_taken], minlength=len(indexes))
        holders = [index for index, count in zip(indexes, counts, strict=True) if count]
        if other := next((index for index in holders if index.big_endian != holders[0].big_endian), None):
            raise UnsupportedError(
                f"{other.prefix} and {holders[0].prefix} differ in byte order; convert the big-endian one "
                "first"
            )
        has_record = set(sources[recorded].tolist())
        inputs = [
            MergeInput(str(index.prefix), _Shards(index), at in has_record)
            for at, index in enumerate(indexes)
        ]
        plan = cls(inputs, records.rows(is_taken), counts, allow_missing, prefer_last)
        plan.bundles = [(index.prefix, index.file.version) for index in indexes]
        plan.watched = [(index.location, index.file.version) for index in indexes]
        plan.recorded = [indexes[at].prefix for at in sorted(has_record)]
        plan.big_endian = any(index.big_endian for index in holders)
        return plan

    def _input(self, row: int) -> MergeInput:
        source: int = self._sources[row]
        return self._inputs[source]

    def _key(self, row: int) -> str:
        return decode_key(self._entries.records.keys.item(row))

    def _form(self, row: int) -> Form:
        form: Form = self._entries.forms[self._entries.form_numbers[row]]
        return form

    def _checked(self, records: Records, counts: Array) -> Entries:
        """An entry that is valid, but laid out in an unusual way, is written anew."""
        shard_counts = [len(source.shards) for source in self._inputs]
        found = Entries(records, counts, shard_counts)
        if len(doubted := _unsound(found)):
            values, ends = records.values.tolist(), counts.cumsum()
            for source in np.unique(self._sources[doubted])[::-1].tolist():
                source_records = records.rows(slice(ends[source] - counts[source], ends[source])).as_dict()
                for row in doubted[self._sources[doubted] == source][::-1].tolist():  # Parents come first.
                    values[row] = _usual_entry(self._inputs[source], records.keys.item(row), source_records)
            found = Entries(Records(records.keys, Ragged.of(values)), counts, shard_counts, are_valid=True)
            for row in _unsound(found)[:1].tolist():
                key = decode_key(records.keys.item(row))
                raise UnsupportedError(f"{self._input(row).name}: tensor {key!r} is too large to merge")
        return found

    def _check_repeats(self, prefer_last: bool) -> None:
        found, firsts = self._entries, self._firsts
        is_like_parent = (
            found.is_parent & found.is_parent[firsts] & (found.form_numbers == found.form_numbers[firsts])
        )
        for row in np.flatnonzero((firsts != np.arange(len(firsts))) & ~is_like_parent).tolist():
            first = int(firsts[row])
            if found.is_parent[row] != found.is_parent[first]:
                whole, parts = (first, row) if found.is_parent[row] else (row, first)
                raise WholeAndSlicedError(
                    f"tensor {self._key(row)!r} is whole in {self._input(whole).name}, but sliced in "
                    f"{self._input(parts).name}"
                )
            ours, theirs = self._form(first).info, self._form(row).info
            if not found.is_parent[row]:
                if not prefer_last or self._key(row) == OBJECT_GRAPH_KEY:
                    self._expect_equal(first, row)
            elif ours != theirs:
                raise SliceError(
                    f"tensor {self._key(row)!r} is {ours.dtype_name} {ours.shape} in "
                    f"{self._input(first).name}, but {theirs.dtype_name} {theirs.shape} in "
                    f"{self._input(row).name}"
                )

    def _expect_equal(self, first: int, row: int) -> None:
        found, ours, theirs = self._entries, self._form(first).info, self._form(row).info
        equal = (ours, found.sizes[first], found.crcs[first]) == (theirs, found.sizes[row], found.crcs[row])
        if equal:  # Equal checksums would not show that one copy is damaged.
            one, other = (self._input(at).shards[found.shards[at]].location.open() for at in (first, row))
            size, start, other_start = (
                int(found.sizes[row]),
                int(found.offsets[first]),
                int(found.offsets[row]),
            )
            spans = ((at, min(_COMPARED_AT_ONCE, size - at)) for at in range(0, size, _COMPARED_AT_ONCE))
            equal = all(one.read(start + at, n) == other.read(other_start + at, n) for at, n in spans)
        if not equal:
            forms = f": {ours.dtype_name} {ours.shape} and {theirs.dtype_name} {theirs.shape}"
            error = SlicesDifferError if self._key(row).startswith("\0") else BundleError
            error = GraphsDifferError if self._key(row) in (OBJECT_GRAPH_KEY, SAVE_COUNTER_KEY) else error
            holders = f"{self._input(first).name} and {self._input(row).name}"
            raise error(f"{self._subject(row)} differs between {holders}{forms if ours != theirs else ''}")

    def _numbered_files(self) -> tuple[list[Data], Array]:
        """The data files that the result needs, and each row's new shard number."""
        found, everything = self._entries, np.arange(len(self._firsts))
        files = self._sources * entries.MAX_SHARDS + found.shards
        files[(found.shards < 0) | (found.shards >= entries.MAX_SHARDS)] = -1
        rows = np.flatnonzero((self._firsts == everything) & ~found.is_parent)
        used, at, which = np.unique(files[rows], return_index=True, return_inverse=True)
        order = at.argsort()
        data = [self._input(row).shards[found.shards[row]] for row in rows[at[order]].tolist()]
        if not data:
            return data, np.zeros_like(everything)
        new_numbers = order.argsort()
        sizes = np.array(
            [np.iinfo(np.int64).max if file.disposable else file.location.open().size for file in data]
        )
        room = sizes[new_numbers[which]] - found.sizes[rows]
        for row in rows[found.offsets[rows] > room][:1].tolist():
            file = self._input(row).shards[found.shards[row]].location.open()
            file.require(int(found.offsets[row]), int(found.sizes[row]), f"{self._subject(row)} ")
        # A parent has no bytes. TensorFlow renumbers it all the same, if its shard has a number by then.
        places = used.searchsorted(files).clip(max=len(used) - 1)
        return data, new_numbers[places] * ((used[places] == files) & (rows[at][places] <= everything))

    def _joined_slices(self) -> Slices:
        """Each slice once, in the order of the kept parents, and then in that of the inputs."""
        slices = self._entries.slices
        is_first = np.zeros(len(slices.rows), bool)
        is_first[np.unique(self._firsts[slices.rows], return_index=True)[1]] = True
        ranks = np.empty_like(self._firsts)
        ranks[self._kept] = np.arange(len(self._kept))
        picked = np.flatnonzero(is_first)
        picked = picked[ranks[self._firsts[slices.parents[picked]]].argsort(kind="stable")]
        return Slices(*(column[picked] for column in slices))  # type: ignore[arg-type]

    def _drop_respelt(self) -> None:
        """A whole axis may be spelt with or without its size, so one extent may have two keys."""
        slices, latest = self._slices, dict[tuple[int, region.Box], int]()
        rows = self._firsts[slices.rows]
        for at in rows.argsort(kind="stable").tolist():
            parent = int(self._firsts[slices.parents[at]])
            latest[parent, _box_of(slices.fields.item(at), self._form(parent).info.shape)] = at
        picked = np.array(sorted(latest.values()), int)
        self._kept = self._kept[~np.isin(self._kept, np.delete(rows, picked))]
        self._slices = Slices(*(column[picked] for column in slices))  # type: ignore[arg-type]

    def _check_coverage(self, allow_missing: bool) -> None:
        slices, parents = self._slices, self._firsts[self._slices.parents]
        is_clear, is_tight = columns.tiles(parents, slices, columns.axis_sizes(self._entries, slices)[0])
        starts = np.flatnonzero(np.diff(parents, prepend=-1))
        doubted = (
            ~np.logical_and.reduceat(is_clear & (is_tight | allow_missing), starts) if len(starts) else starts
        )
        layouts: dict[tuple[object, ...], Layout] = {}  # A model's tensors are cut in a few ways.
        for start, stop in zip(
            starts[doubted], np.append(starts[1:], len(parents))[: len(starts)][doubted], strict=True
        ):
            shape, fields = self._form(parents[start]).info.shape, slices.fields[start:stop].tolist()
            if (layout := layouts.get((shape, *fields))) is None:
                layout = layouts[shape, *fields] = Layout(shape, [_box_of(field, shape) for field in fields])
            if layout.overlap is not None or (layout.gap is not None and not allow_missing):
                raise self._misfit(layout, slices.parents[start:stop].tolist())

    def _misfit(self, layout: Layout, parents: list[int]) -> SliceError:
        places = zip(layout.boxes, parents, strict=True)
        held = [f"{region.describe(box)} in {self._input(row).name}" for box, row in places]
        if layout.overlap:
            first, second = (held[number] for number in layout.overlap)
            return SliceError(f"tensor {self._key(parents[0])!r}: the slice {first} overlaps {second}")
        more = f" and {len(held) - 8} more" if len(held) > 8 else ""
        return SliceError(
            f"tensor {self._key(parents[0])!r} of shape {layout.shape}: no input covers "
            f"{region.describe(layout.gap or ())}; there are {', '.join(held[:8])}{more}"
            + _absent_part([source.name for source in self._inputs], layout)
        )

    def _subject(self, row: int) -> str:
        slices = self._entries.slices
        for at in np.flatnonzero(slices.rows == row).tolist():
            box = _box_of(slices.fields.item(at), self._form(parent := slices.parents[at]).info.shape)
            return f"the slice {region.describe(box)} of tensor {self._key(parent)!r}"
        return f"tensor {self._key(row)!r}"

    @cached_property
    def has_ties(self) -> bool:
        """Whether two entries name the same bytes."""
        found, may_have = self._entries, np.array([source.may_have_ties for source in self._inputs], bool)
        rows = np.flatnonzero(may_have[self._sources] & ~found.is_parent & (found.sizes > 0))
        places = np.stack([found.offsets[rows], found.shards[rows], self._sources[rows]])
        places = places[:, np.lexsort(places)]
        return bool((places[:, 1:] == places[:, :-1]).all(axis=0).any())

    def tensor_keys(self) -> list[str]:
        is_tensor = self._firsts == np.arange(len(self._firsts))
        is_tensor[self._firsts[self._entries.slices.rows]] = False
        return decoded_keys(self._entries.records.keys[is_tensor])

    def add_record(self, data: Data, records: Records) -> None:
        """`records` has the one entry of the record, which `data` holds."""
        entry = pb.Entry.FromString(records.values.item(0))
        entry.shard_id = len(self.data)
        self.data.append(data)
        self._record = Records.of({_RECORD_NAME: entry.SerializeToString()})

    def index(self, header: bytes) -> bytes:
        found, kept = self._entries, self._kept
        keys, values = found.records.rows(kept)

        def part(start: Array, stop: Array) -> Ragged:
            return Ragged(values.data, values.starts + start[kept], (stop - start)[kept])

        fields = ragged.joined([self._slices.fields])
        sizes = np.bincount(self._firsts[self._slices.parents], fields.lengths, len(self._firsts)).astype(
            int
        )[kept]
        values = ragged.joined(
            [
                part(np.zeros_like(found.form_ends), found.form_ends),
                varint.encode_all(self._numbers[kept], columns.SHARD),
                part(found.shard_ends, found.slices_start),
                Ragged(fields.data, ragged.starts_of(sizes), sizes),
                values.after(found.slices_end[kept]),
            ]
        )
        records = Records.concatenated(
            [Records.of({b"": header}), Records(keys, values), *filter(None, [self._record])]
        )
        return build_table(records.sorted() if self._record else records)

    def confirm(self) -> None:
        """The data files were taken by name, so they are the right ones only if no index has changed."""
        requests = [file.version for file, _ in self.watched]
        found = run_requests(self.watched[0][0], requests) if requests else []
        for (file, version), now in zip(self.watched, found, strict=True):
            if now != version:
                raise OverwrittenError(f"{file} changed as its data was being linked; try again")


def _absent_part(names: Sequence[str], layout: Layout) -> str:
    """Says which input is missing, if their names differ only in a number."""
    parts = [re.split(r"(\d{1,9})", name) for name in names]
    varying = [at for at, column in enumerate(zip(*parts, strict=False)) if len(set(column)) > 1]
    if not (len(varying) == 1 and varying[0] % 2 and len(set(map(len, parts))) == 1):
        return ""
    (at,), like = varying, parts[0]
    numbers = {int(pieces[at]) for pieces in parts}
    absent = next((number + 1 for number in sorted(numbers)[:-1] if number + 1 not in numbers), None)
    if absent is None:
        is_at_start = layout.gap is not None and not any(start for start, _ in layout.gap)
        absent = min(numbers) - 1 if is_at_start and min(numbers) else max(numbers) + 1
    width = min(len(pieces[at]) for pieces in parts)
    return (
        f". By the inputs' numbers, {''.join([*like[:at], f'{absent:0{width}}', *like[at + 1 :]])} is missing"
    )


def _unsound(found: Entries) -> Array:
    is_sound = found.is_piece | (found.is_parsed & found.is_parent)
    is_sound[found.slices.parents[~found.slices.is_sound]] = False
    return np.flatnonzero(~is_sound)


def _box_of(field: bytes, shape: region.Shape) -> region.Box:
    return entries.parse_slice(pb.Entry.FromString(field).slices[0], shape).box


def _usual_entry(source: MergeInput, key: bytes, records: dict[bytes, bytes]) -> bytes:
    try:
        entry = pb.Entry.FromString(records[key])
        form = entries.parse_form(entry.dtype, entry.shape)
        if not entry.slices:
            entries.check_payload(entry, form, len(source.shards))
        for at, part in enumerate([entries.parse_slice(data, form.info.shape) for data in entry.slices]):
            entries.parse_piece(
                records.get(slice_key.head(key) + part.key_tail), form, part, len(source.shards)
            )
            entry.slices[at] = entries.encode_slice(part.extents)
    except (*MALFORMED, UnsupportedError) as error:
        kind = UnsupportedError if isinstance(error, UnsupportedError) else CorruptError
        raise kind(f"{source.name}.index: tensor {decode_key(key)!r}: {error}") from None
    return entry.SerializeToString()
