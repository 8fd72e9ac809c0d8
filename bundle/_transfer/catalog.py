"""Where many tensors lie, in columns, so that reading small ones makes few objects for each."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bundle._core import ragged
from bundle._core.dtypes import Array
from bundle._core.tensors import TensorInfo

NO_CRC = -1


class Pieces(NamedTuple):
    """Runs of bytes in files. Each is a whole tensor, or a slice that is cut on one axis."""

    files: Array
    offsets: Array
    sizes: Array
    crcs: Array
    # In its tensor's row-major order, a piece is runs of `lengths` bytes, every `strides` from `places` on.
    places: Array
    lengths: Array
    strides: Array

    @classmethod
    def whole(cls, files: Array, offsets: Array, sizes: Array, crcs: Array) -> "Pieces":
        return cls(files, offsets, sizes, crcs, np.zeros_like(sizes), sizes, sizes)

    def rows(self, picked: Array | slice) -> "Pieces":
        return Pieces(*(column[picked] for column in self))

    def runs(self, sources: Array, targets: Array) -> tuple[Array, Array, Array]:
        """The place, the start and the length of each run, given where each piece and its tensor start."""
        places = targets + self.places
        if np.array_equal(self.lengths, self.sizes):
            return places, sources, self.sizes
        counts = self.sizes // np.maximum(self.lengths, 1)
        numbers, lengths = ragged.ranges(np.zeros_like(counts), counts), self.lengths.repeat(counts)
        places = places.repeat(counts) + numbers * self.strides.repeat(counts)
        return places, sources.repeat(counts) + numbers * lengths, lengths


class Catalog(NamedTuple):
    """A tensor is *plain* if its pieces hold numbers as they lie in memory, and fill it exactly.

    Any other has no pieces here, and its reader locates it by itself.
    """

    infos: Sequence[TensorInfo | None]  # Each different dtype and shape.
    file_ids: Sequence[Any]
    pieces: Pieces
    # These have a row for each tensor.
    forms: Array  # Its number in `infos`.
    sizes: Array
    firsts: Array  # The row of its first piece.
    counts: Array  # Of its pieces; 0 unless it is plain.

    def rows(self, picked: Array | slice) -> "Catalog":
        return Catalog(*self[:3], *(column[picked] for column in self[3:]))

    def own_pieces(self) -> Pieces:
        """The pieces of each tensor in turn."""
        return self.pieces.rows(ragged.ranges(self.firsts, self.counts))
