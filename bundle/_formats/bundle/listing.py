"""A whole index, read at once: the keys of its tensors, and the catalog of where they lie."""

from functools import cached_property
from typing import Any

import numpy as np

from bundle._core import ragged
from bundle._core.dtypes import Array
from bundle._core.ragged import Ragged
from bundle._core.tensors import TensorInfo
from bundle._formats.bundle import columns, compression, entries
from bundle._formats.bundle.index import Index
from bundle._formats.bundle.table import Records
from bundle._transfer.catalog import Catalog, Pieces


class Listing:
    def __init__(self, records: Records, index: Index) -> None:
        self.records, self._shards = records, index.shards
        keys = records.keys
        is_shown = keys.lengths > 0
        # A user's key may start with a zero byte too, so only a parent can say what is a slice.
        if any(key.startswith(b"\0") for key in keys[:2].tolist()):
            is_shown[self._slice_rows()] = False
            if index.compression is not None:
                is_shown &= ~np.array(list(map(compression.is_hidden, keys.tolist())))
        shown = np.flatnonzero(is_shown)
        self.rows = dict(zip(decoded_keys(keys[shown]), shown.tolist(), strict=True))

    @cached_property
    def entries(self) -> columns.Entries:
        return columns.Entries(self.records, np.array([len(self.records.keys)]), [self._shards])

    @cached_property
    def values(self) -> dict[bytes, bytes]:
        return self.records.as_dict()

    def _slice_rows(self) -> Array:
        found, (keys, values) = self.entries, self.records
        slices = found.slices
        unusual = np.union1d(np.flatnonzero(~found.is_parsed), slices.parents[slices.rows < 0]).tolist()
        names = [name for row in unusual for name in entries.slice_keys(keys.item(row), values.item(row))]
        rows = {key: row for row, key in enumerate(keys.tolist())} if names else {}
        return np.array(
            [*slices.rows[slices.rows >= 0].tolist(), *(rows[n] for n in names if n in rows)], int
        )

    @cached_property
    def catalog(self) -> Catalog:
        """A catalog with a row for each record."""
        found, count = self.entries, len(self.records.keys)
        infos = [form and form.info for form in found.forms]
        pieces = Pieces.whole(found.shards, found.offsets, found.sizes, found.crcs)
        firsts, counts = np.arange(count), found.is_plain.astype(np.int64)
        if len((slices := found.slices).parents):
            sizes, steps = columns.axis_sizes(found, slices)
            is_plain = np.logical_and(*columns.tiles(slices.parents, slices, sizes)) & slices.is_sound
            is_plain &= found.is_plain[slices.rows]
            parents, starts, numbers = np.unique(slices.parents, return_index=True, return_counts=True)
            firsts[parents] = count + starts
            counts[parents] = numbers * np.logical_and.reduceat(is_plain, starts)
            spans = slices.starts * steps, (slices.stops - slices.starts) * steps, sizes * steps
            parts = Pieces(*pieces.rows(slices.rows)[:4], *spans)
            pieces = Pieces(*map(np.concatenate, zip(pieces, parts, strict=True)))
        nbytes = found.of_forms([info.nbytes if info else 0 for info in infos])
        return Catalog(infos, range(self._shards), pieces, found.form_numbers, nbytes, firsts, counts)

    @cached_property
    def _places(self) -> tuple[list[TensorInfo | None], Array]:
        catalog, found = self.catalog, self.entries
        forms = np.where(found.is_plain, catalog.forms, -1)
        return [*catalog.infos, None], np.column_stack(
            [forms, found.shards, found.offsets, found.sizes, found.crcs]
        )

    def place_of(self, key: str) -> list[Any]:
        """A tensor's info, shard, offset, size and CRC. Only a plain, whole tensor has an info here."""
        infos, places = self._places
        place: list[Any] = places[self.rows.get(key, 0)].tolist()
        place[0] = infos[place[0]] if key in self.rows else None
        return place


def decoded_keys(keys: Ragged) -> list[str]:
    text = ragged.joined([keys, Ragged.repeated(b"\0", len(keys))]).data.tobytes()
    names = entries.decode_key(text).split("\0")[:-1]
    return names if len(names) == len(keys) else list(map(entries.decode_key, keys.tolist()))
