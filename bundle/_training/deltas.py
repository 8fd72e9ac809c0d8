"""Decides whether a changed piece is stored as its difference from a full copy that an earlier step wrote.

A delta always refers to a full copy, whose file is linked into the step. So there are no chains.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bundle._core.dtypes import BY_NAME, Array, stored_form
from bundle._core.tensors import TensorInfo
from bundle._formats.bundle.compression import chunks
from bundle._formats.bundle.compression.coder import CHUNK_SIZE
from bundle._formats.bundle.compression.decoded import CodedPiece, DecodedFile
from bundle._protos import bundle_pb as pb
from bundle._storage import ReadFile
from bundle._training.families import Kept

# Three kept steps hold two full copies and three deltas, so a larger delta would waste room.
_MAX_FRACTION = 1 / 3
_SAMPLES, _SAMPLE_SIZE = 3, 64 << 10


class Prospect(NamedTuple):
    """What a delta would cost."""

    full_copy: DecodedFile
    full_size: int  # Like the next two, in stored bytes.
    expected: float
    spent: int

    @property
    def is_small(self) -> bool:
        return self.expected <= _MAX_FRACTION * self.full_size

    @property
    def pays(self) -> bool:
        """Deltas grow as a tensor drifts. Once they add up to a full copy, a new one is cheaper."""
        return self.is_small and self.spent + self.expected <= self.full_size


def prospect_of(key: str, info: TensorInfo, values: Array, kept: Kept, file: ReadFile) -> Prospect | None:
    """`values` are the piece's, or its first ones. None if the full copy cannot serve."""
    entry = pb.Entry.FromString(kept.entry)
    if not entry.coding or kept.fingerprint.dtype_name != info.dtype_name:
        return None
    full_copy, word = (
        DecodedFile(CodedPiece.of(key, entry), file, None, {}),
        chunks.Word.of(BY_NAME[info.dtype_name]),
    )
    stored = plain = 0
    for start, sample in _samples(values):
        old = np.frombuffer(full_copy.read(start, len(sample)), np.uint8)
        stored, plain = stored + len(chunks.encode(sample, word, old)), plain + len(sample)
    # Samples can miss changes that lie close together, which the last delta has shown.
    return Prospect(full_copy, entry.size, max(info.nbytes * stored / plain, kept.last_delta), kept.spent)


def _samples(values: Array) -> Iterator[tuple[int, Array]]:
    """Bytes from the start of a few chunks, each with its offset."""
    flat, count = (
        values.reshape(-1) if values.flags.c_contiguous else values.flat,
        -(-values.nbytes // CHUNK_SIZE),
    )
    for number in sorted({count * at // _SAMPLES for at in range(_SAMPLES)}):
        first = number * CHUNK_SIZE // values.itemsize
        yield (
            number * CHUNK_SIZE,
            stored_form(flat[first : first + _SAMPLE_SIZE // values.itemsize]).view(np.uint8),
        )
