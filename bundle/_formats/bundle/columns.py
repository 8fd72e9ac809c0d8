"""Parses and encodes many entries at once, a field at a time.

It reads entries that are laid out as every known writer lays them. It raises nothing: it only marks the
entries that are sound, and leaves any other to `entries.py`, which reads it or says what is wrong with it.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from bundle._core import ragged
from bundle._core.checksum import mask, unmask
from bundle._core.dtypes import Array
from bundle._core.errors import UnsupportedError
from bundle._core.ragged import Ragged
from bundle._formats.bundle import entries, slice_key
from bundle._formats.bundle.entries import MALFORMED, Form
from bundle._formats.bundle.table import Records, varint
from bundle._protos import bundle_pb as pb

# The tag of each field of an entry, and of a slice's extents.
_DTYPE, _SHAPE, SHARD, _OFFSET, _SIZE, _CRC, SLICE = 8, 18, 24, 32, 40, 53, 58
_BLOCKS, _CODING = (0xC2, 0x3E), (0xCA, 0x3E)
_EXTENT, _START, _LENGTH = 10, 8, 16
_FEW_PARENTS = 24  # For so few, a loop over their slices is quicker than a step of arrays for each.


def encode(forms: Ragged, offsets: Array, sizes: Array, crcs: Array) -> Ragged:
    """Entries of the first shard, exactly as `pb.Entry` would serialise them."""
    fields = np.empty(len(crcs), [("tag", "u1"), ("crc", "<u4")])
    fields["tag"], fields["crc"] = _CRC, mask(crcs)
    checksums = Ragged.in_rows(fields, 5 * (fields["crc"] != 0))  # A zero field is left out, tag and all.
    return ragged.joined(
        [forms, varint.encode_all(offsets, _OFFSET), varint.encode_all(sizes, _SIZE), checksums]
    )


class _Cursors:
    """A place in each of many protobufs."""

    def __init__(self, messages: Ragged) -> None:
        self.data, self.at = messages.data, messages.starts.copy()
        self.ends = messages.starts + messages.lengths

    def take(self, tag: int) -> Array:
        """Moves past the tag where it is next, and says where that was."""
        is_next: Array = (self.data.take(self.at, mode="clip") == tag) & (self.at < self.ends)
        self.at += is_next
        return is_next

    def take_long(self, tag: tuple[int, int]) -> Array:
        """Does what `take` does, for a tag of two bytes."""
        is_next = self.take(tag[0])
        if is_next.any():
            self.at -= is_next
            is_next &= (self.data.take(self.at + 1, mode="clip") == tag[1]) & (self.at + 1 < self.ends)
            self.at += 2 * is_next
        return is_next

    def number(self, tag: int) -> Array:
        return varint.decode_all(self.data, self.at, self.take(tag))

    def message(self, is_next: Array) -> Ragged:
        """Reads a field whose tag has been taken. If it is too long, the cursor ends up past the end."""
        lengths = varint.decode_all(self.data, self.at, is_next)
        lengths = np.where((lengths < 0) | (lengths > len(self.data)), len(self.data), lengths)
        found = Ragged(self.data, self.at.copy(), lengths)
        self.at += lengths
        return found


class Slices(NamedTuple):
    """The slices that the parent entries list, in their order."""

    parents: Array  # The row of each one's parent.
    fields: Ragged  # As in the parent's entry, with the tag and the length.
    rows: Array  # Of its own entry; -1 if it has none.
    is_sound: Array  # Whether that entry is, and agrees with the parent's.
    axes: Array  # The only axis on which it is cut; -1 if there is no such axis.
    starts: Array  # On that axis.
    stops: Array


class Entries:
    """The records of one or more indexes, each in key order."""

    def __init__(
        self, records: Records, counts: Array, shard_counts: Sequence[int], are_valid: bool = False
    ) -> None:
        """If they `are_valid`, protobuf has just written them, so they may end with any fields."""
        self.records, self.counts = records, counts
        cursors = _Cursors(records.values)
        at, starts = cursors.at, records.values.starts
        cursors.number(_DTYPE)
        cursors.message(cursors.take(_SHAPE))
        self.form_ends = np.minimum(at, cursors.ends) - starts  # Like the next three, from the entry's start.
        self.shards = cursors.number(SHARD)
        self.shard_ends = at - starts
        self.offsets, self.sizes = cursors.number(_OFFSET), cursors.number(_SIZE)
        has_crc = cursors.take(_CRC)
        stored = Ragged(cursors.data, np.minimum(at, cursors.ends), 4 * has_crc).padded(8)
        self.crcs = unmask(stored.view("<i8").reshape(-1))
        at += 4 * has_crc
        self.slices_start = at - starts
        self._parents, self._fields, self._messages = _take_slices(cursors)
        self.slices_end = at - starts
        self.is_parent = self.slices_end > self.slices_start
        cursors.message(cursors.take_long(_BLOCKS))
        self.is_coded = cursors.take_long(_CODING)
        if self.is_coded.any():
            self.is_coded &= cursors.message(self.is_coded).lengths > 0
        self.is_parsed = starts + self.slices_end <= cursors.ends if are_valid else at == cursors.ends

        beginnings, self.form_numbers = Ragged(cursors.data, starts, self.form_ends).distinct()
        self.forms = list(map(_form_of, beginnings))
        self.is_parsed &= self.of_forms([form is not None for form in self.forms])
        self.is_numbers = self.of_forms([bool(form and form.dtype.itemsize) for form in self.forms])
        needed = self.of_forms([form.info.nbytes or form.elements if form else 0 for form in self.forms])
        fits = np.where(self.is_numbers, self.sizes == needed, self.sizes >= needed)
        fits |= self.is_coded & (self.sizes >= 0)
        is_placed = (self.shards >= 0) & (self.shards < np.repeat(shard_counts, counts)) & (self.offsets >= 0)
        self.is_piece = self.is_parsed & ~self.is_parent & fits & is_placed  # And sound.
        self.is_plain = self.is_piece & self.is_numbers & ~self.is_coded

    def of_forms(self, values: Sequence[Any]) -> Array:
        """For each row, its form's value."""
        return np.array(values, None if values else bool)[self.form_numbers]

    @cached_property
    def slices(self) -> Slices:
        are_parsed = self.is_parsed[self._parents]
        parents, messages = self._parents[are_parsed], self._messages[are_parsed]
        found = Slices(parents, self._fields[are_parsed], *np.full((5, len(parents)), -1))
        found = found._replace(is_sound=np.zeros(len(parents), bool))
        ranks = self.of_forms([len(form.box) if form else -1 for form in self.forms])
        for rank in np.unique(ranks[parents]).tolist():
            picked = np.flatnonzero(ranks[parents] == rank)
            columns = self._slices_of_rank(rank, parents[picked], messages[picked])
            for column, values in zip(found[2:], columns, strict=True):
                column[picked] = values
        return found

    def _slices_of_rank(self, rank: int, parents: Array, messages: Ragged) -> tuple[Array, ...]:
        # Each form's shape, then its dtype's code. One of another rank matches nothing.
        described = [
            (*form.info.shape, entries.CODES[form.dtype.name])
            if form and len(form.box) == rank
            else (-1,) * (rank + 1)
            for form in self.forms
        ]
        forms = np.array(described)
        wholes = forms.take(self.form_numbers[parents], axis=0)
        starts, lengths, is_valid = _extents(messages, wholes[:, :-1])
        sizes = np.where(lengths < 0, wholes[:, :-1], lengths)
        keys = slice_key.keys(self.records.keys[parents], starts, lengths)
        rows = np.where(is_valid, self._rows_of(keys, parents), -1)
        row_forms = forms.take(self.form_numbers[rows], axis=0)
        is_sound = (rows >= 0) & self.is_piece[rows] & (row_forms[:, -1] == wholes[:, -1])
        cuts, axes = np.zeros((2, len(parents)), np.int64)
        for axis in range(rank):
            is_sound &= row_forms[:, axis] == sizes[:, axis]
            is_cut = sizes[:, axis] != wholes[:, axis]
            cuts += is_cut + 2 * (sizes[:, axis] == 0)
            axes[is_cut] = axis
        if not rank:
            return rows, is_sound, axes - 1, axes, axes
        on_axis = np.arange(len(parents)), axes
        return rows, is_sound, np.where(cuts <= 1, axes, -1), starts[on_axis], (starts + sizes)[on_axis]

    def _rows_of(self, keys: Ragged, parents: Array) -> Array:
        """The row of each key in its parent's index, or -1."""
        candidates = np.flatnonzero(self.records.keys.data.take(self.records.keys.starts, mode="clip") == 0)
        longest = int(max(keys.lengths.max(), self.records.keys.lengths[candidates].max(initial=0)))
        wanted, stored = keys.sortable(longest), self.records.keys[candidates].sortable(longest)
        edges = np.concatenate([[0], self.counts.cumsum()])
        asked, held, rows = (
            parents.searchsorted(edges),
            candidates.searchsorted(edges),
            np.full(len(keys), -1),
        )
        for first, stop, low, high in zip(asked, asked[1:], held, held[1:], strict=False):
            if first < stop and low < high:
                ours, theirs = wanted[first:stop], stored[low:high]
                if len(ours) == len(theirs) and ours.tobytes() == theirs.tobytes():
                    rows[first:stop] = candidates[low:high]
                else:
                    at = theirs.searchsorted(ours).clip(max=high - low - 1)
                    rows[first:stop] = np.where(theirs[at] == ours, candidates[low + at], -1)
        return rows


def _form_of(beginning: bytes) -> Form | None:
    with suppress(*MALFORMED, UnsupportedError):
        entry = pb.Entry.FromString(beginning)
        return entries.parse_form(entry.dtype, entry.shape)
    return None


def _take_slices(cursors: _Cursors) -> tuple[Array, Ragged, Ragged]:
    """Each slice's parent, its field and the message in that, in order. A step takes one from each parent."""
    data, found = cursors.data, [np.empty((4, 0), np.int64)]
    rows = np.flatnonzero(cursors.take(SLICE))
    rest = _Cursors(Ragged(data, cursors.at[rows], (cursors.ends - cursors.at)[rows]))
    while len(rows) > _FEW_PARENTS:
        starts = rest.at - 1
        messages = rest.message(np.ones(len(rows), bool))
        found.append(np.stack([rows, starts, messages.starts, messages.lengths]))
        cursors.at[rows] = rest.at
        has_more = rest.take(SLICE)
        rows, rest.at, rest.ends = rows[has_more], rest.at[has_more], rest.ends[has_more]
    for row, at, end in zip(rows.tolist(), (rest.at - 1).tolist(), rest.ends.tolist(), strict=True):
        places, memory = [], data.data
        with suppress(ValueError):
            while at < end and memory[at] == SLICE:
                length, start = varint.decode(memory, at + 1)
                places.append((row, at, start, min(length, len(data))))
                at = start + places[-1][-1]
        found.append(np.array(places, np.int64).reshape(-1, 4).T)
        cursors.at[row] = at
    columns = np.concatenate(found, axis=1)
    parents, fields, starts, lengths = columns.take(columns[0].argsort(kind="stable"), axis=1)
    return parents, Ragged(data, fields, starts + lengths - fields), Ragged(data, starts, lengths)


def _extents(messages: Ragged, shapes: Array) -> tuple[Array, Array, Array]:
    """Each slice's start and length on each axis, and whether it fits. A whole axis has length -1."""
    cursors, is_valid = _Cursors(messages), np.ones(len(messages), bool)
    starts, lengths = np.empty((2, *shapes.shape), np.int64)
    for axis, sizes in enumerate(shapes.T):
        is_there = cursors.take(_EXTENT)
        extent = _Cursors(cursors.message(is_there))
        start, has_length = extent.number(_START), extent.take(_LENGTH)
        length = varint.decode_all(extent.data, extent.at, has_length)
        fits = (start >= 0) & (start <= sizes) & (length >= 0) & (length <= sizes - start)
        is_valid &= is_there & (extent.at == extent.ends) & fits & (sizes < slice_key.MAX_IN_COLUMNS)
        starts[:, axis] = start * (has_length & is_valid)
        lengths[:, axis] = np.where(has_length & is_valid, length, -1)
    return starts, lengths, is_valid & (cursors.at == cursors.ends)


def tiles(groups: Array, slices: Slices, sizes: Array) -> tuple[Array, Array]:
    """For slices in numbered groups, with the size of the axis on which each is cut.

    Returns, for each slice, whether it is clear of the others of its group on one axis, and whether it leaves
    no gap there. A group is a partition if that holds for all of its slices.
    """
    order = np.lexsort((slices.starts, groups))
    groups, axes, starts, stops = (
        column[order] for column in (groups, slices.axes, slices.starts, slices.stops)
    )
    is_first = np.diff(groups, prepend=-1) != 0
    before = np.where(is_first, 0, np.roll(stops, 1))
    is_clear, is_tight = np.empty((2, len(order)), bool)
    is_clear[order] = (axes >= 0) & (is_first | (axes == np.roll(axes, 1))) & (starts >= before)
    is_tight[order] = (starts == before) & (~np.roll(is_first, -1) | (stops == sizes[order]))
    return is_clear, is_tight


def axis_sizes(found: Entries, slices: Slices) -> tuple[Array, Array]:
    """For each slice, its parent's size on the axis of the cut, and the bytes in one step along that axis."""
    rank = max((len(form.box) for form in found.forms if form), default=0)
    shapes, itemsizes = np.ones((len(found.forms), rank + 1), np.int64), np.zeros(len(found.forms), np.int64)
    for number, form in enumerate(found.forms):
        if form:
            shapes[number, : len(form.box)], itemsizes[number] = form.info.shape, form.dtype.itemsize
    steps = shapes[:, ::-1].cumprod(axis=1)[:, ::-1] * itemsizes[:, np.newaxis]
    numbers = found.form_numbers[slices.parents]
    return shapes[numbers, slices.axes], steps[numbers, slices.axes + 1]
