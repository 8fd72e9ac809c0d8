"""Compressed bundles and deltas. docs/format.md describes their bytes."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from bundle._core.tensors import ByteReader, Tensors

# The header's `min_consumer`. It makes TensorFlow, and each release that lacks this codec, refuse the bundle.
VERSION = 1000
# A tensor of fewer bytes stays plain, since it would take much time and save little room.
MIN_ALONE, MIN_DELTA = 8 << 10, 512
# The table keys of entries that are no tensors. No slice's key begins so, since it would escape the 0xff.
HIDDEN = b"\0\xff"
BASE_ENTRY, FILE_ENTRY = HIDDEN + b"\x01", HIDDEN + b"\x02"


def is_hidden(name: bytes) -> bool:
    return name.startswith((BASE_ENTRY, FILE_ENTRY))


class Reference(NamedTuple):
    """What a tensor is stored against: a tensor of the base, or a hidden entry of the same bundle."""

    key: bytes
    read: ByteReader
    on_failure: Callable[[Exception], None] | None = None  # If it returns, the chunk is stored alone.


class Compression(NamedTuple):
    """What a writer needs to compress a bundle."""

    header: bytes = b""  # A `pb.Compression`.
    base: Tensors | None = None  # For a delta.
    files: Mapping[str, bytes] = {}  # A model's config, its tokenizer and the like.
