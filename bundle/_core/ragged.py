"""Many runs of bytes as three arrays, so that work on all of them takes a few calls of NumPy."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Any, Self

import numpy as np

from bundle._core.dtypes import Array

MAX_WIDTH = 256  # Of the rows that runs are padded to. One long run must not make every row long.
FEW = 48  # Runs that a plain loop copies sooner than NumPy could sort them.


def starts_of(lengths: Array) -> Array:
    """Where each run starts if they lie end to end."""
    starts: Array = lengths.cumsum() - lengths
    return starts


def ranges(starts: Array, counts: Array) -> Array:
    """For each start, that many numbers from it on."""
    numbers: Array = np.repeat(starts - starts_of(counts), counts)
    numbers += np.arange(len(numbers))
    return numbers


def windows(data: Array, size: int) -> Array:
    """Element N is the `size` bytes from N on."""
    return np.ndarray((len(data) - size + 1,), f"V{size}", data, 0, (1,))


def copy_runs(target: Array, places: Array, source: Array, starts: Array, lengths: Array) -> None:
    """Between arrays of bytes. All the runs of one length move in one step."""
    if len(lengths) <= FEW:
        into, given = target.data, source.data
        for place, start, length in zip(places.tolist(), starts.tolist(), lengths.tolist(), strict=True):
            into[place : place + length] = given[start : start + length]
        return
    edges = [0, len(lengths)]
    if (longest := lengths.max()) != lengths.min():
        order = lengths.astype(np.min_scalar_type(longest)).argsort(kind="stable")
        places, starts, lengths = places[order], starts[order], lengths[order]
        edges[1:1] = (np.flatnonzero(lengths[1:] != lengths[:-1]) + 1).tolist()
    for first, stop in pairwise(edges):
        if size := int(lengths[first]):
            windows(target, size)[places[first:stop]] = windows(source, size)[starts[first:stop]]


@lru_cache(maxsize=MAX_WIDTH // 8 + 1)
def prefix_masks(width: int) -> Array:
    """Row N keeps the first N bytes of a row of 8-byte words."""
    return (np.tri(width + 1, width, -1, np.uint8) * np.uint8(255)).view(np.uint64)


@dataclass(frozen=True, slots=True)
class Ragged:
    data: Array
    starts: Array
    lengths: Array

    @classmethod
    def of(cls, runs: Sequence[bytes]) -> Self:
        lengths = np.fromiter(map(len, runs), np.int64, len(runs))
        return cls(np.frombuffer(b"".join(runs), np.uint8), starts_of(lengths), lengths)

    @classmethod
    def repeated(cls, run: bytes, count: int) -> Self:
        return cls(np.frombuffer(run, np.uint8), np.zeros(count, np.int64), np.full(count, len(run)))

    @classmethod
    def in_rows(cls, rows: Array, lengths: Array) -> Self:
        """The first bytes of each row of a matrix."""
        return cls(rows.reshape(-1).view(np.uint8), np.arange(len(rows)) * rows[:1].nbytes, lengths)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, picked: Array | slice) -> "Ragged":
        return Ragged(self.data, self.starts[picked], self.lengths[picked])

    def item(self, row: int) -> bytes:
        start = self.starts[row]
        return self.data[start : start + self.lengths[row]].tobytes()

    def tolist(self) -> list[bytes]:
        slices = map(slice, self.starts.tolist(), (self.starts + self.lengths).tolist())
        if len(self.data) > 4 * self.lengths.sum():
            return list(map(bytes, map(self.data.data.__getitem__, slices)))
        return list(map(self.data.tobytes().__getitem__, slices))

    def after(self, counts: Array) -> "Ragged":
        return Ragged(self.data, self.starts + counts, self.lengths - counts)

    def padded(self, width: int) -> Array:
        """Each run's first bytes as a row of 8-byte words, with zeros after its end."""
        data = self.data
        if int(self.starts.max(initial=0)) + width > len(data):
            data = np.concatenate([data, np.zeros(width, np.uint8)])
        rows: Array = windows(data, width)[self.starts].view(np.uint64).reshape(-1, width // 8)
        rows &= prefix_masks(width).take(self.lengths, axis=0, mode="clip")
        return rows

    def sortable(self, longest: int | None = None) -> Array:
        """Values that compare as the runs do, and with those that were made for the same `longest`."""
        longest = int(self.lengths.max(initial=0)) if longest is None else longest
        if longest >= MAX_WIDTH:
            return np.fromiter(self.tolist(), object, len(self))
        rows = self.padded(width := longest // 8 * 8 + 8).view(np.uint8)
        rows[:, -1] = self.lengths  # It tells a run from the same with zeros at its end.
        return rows.view(f"S{width}").reshape(-1)

    def distinct(self) -> tuple[list[bytes], Array]:
        """Each different run once, and for each run its number among those."""
        if (longest := int(self.lengths.max(initial=0))) < MAX_WIDTH:
            rows = self.sortable(longest).view(np.uint64).reshape(len(self), longest // 8 + 1)
            hashes = (rows ^ rows >> np.uint64(29)) @ _multipliers()[: rows.shape[1]]
            found, numbers = np.unique(hashes, return_inverse=True)
            examples = np.empty(len(found), np.int64)
            examples[numbers] = np.arange(len(self))
            if np.array_equal(rows[examples].take(numbers, axis=0), rows):
                return self[examples].tolist(), numbers
        runs, numbers = np.unique(self.sortable(MAX_WIDTH), return_inverse=True)
        return runs.tolist(), numbers


@lru_cache(maxsize=1)
def _multipliers() -> Array:
    return np.full(MAX_WIDTH // 8, 0x9E3779B97F4A7C15, np.uint64).cumprod()


def joined(fields: Sequence[Ragged]) -> Ragged:
    """Each run is the fields' runs one after another. The runs lie end to end, with nothing around them."""
    lengths: Any = sum(field.lengths for field in fields)
    starts = places = starts_of(lengths)
    data = np.empty(int(lengths.sum()), np.uint8)
    for field in fields:
        copy_runs(data, places, field.data, field.starts, field.lengths)
        places = places + field.lengths
    return Ragged(data, starts, lengths)


def concatenated(parts: Sequence[Ragged]) -> Ragged:
    """The runs of all the parts, in turn."""
    if len(parts) <= 1:
        return parts[0] if parts else Ragged.of([])
    origins = starts_of(np.array([len(part.data) for part in parts]))
    return Ragged(
        np.concatenate([part.data for part in parts]),
        np.concatenate([part.starts + origin for part, origin in zip(parts, origins, strict=True)]),
        np.concatenate([part.lengths for part in parts]),
    )
