"""Many small tensors at once, with little work for each.

The general paths make several calls and objects for every tensor, which costs more than moving a small
one. These pass over whatever is unusual or damaged, so the general paths still raise every error.
"""

import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np

from bundle._bundle import entries
from bundle._core import dtypes
from bundle._core.checksum import crc32c, mask
from bundle._core.dtypes import Array
from bundle._core.errors import BundleError
from bundle._core.region import Shape
from bundle._protos import bundle_pb as pb
from bundle._storage import ReadFile

MIN_COUNT = 100
MAX_SIZE = 8 << 10
_WINDOW = 256 << 10
_OFFSET_TAG, _CRC_TAG = 0x20, 0x35
_CRC_FIELD = struct.Struct("<BI")

# Shard, offset, size, masked CRC, key, dtype number and encoded shape. The garbage collector soon stops
# tracking a plain tuple of such values.
_Place = tuple[int, int, int, int, str, int, bytes]


def read_small(
    keys: Sequence[str], listing: Mapping[str, bytes], shards: int, open_shard: Callable[[int], ReadFile]
) -> dict[str, Array]:
    """Those of `keys` that are small, numeric, whole and intact, in the byte order of the file."""
    arrays: dict[str, Array] = {}
    with suppress(*entries.MALFORMED, BundleError, OSError):
        current, window, start, stop, end = -1, bytearray(), 0, 0, 0
        for shard, offset, size, crc, key, code, encoded_shape in sorted(_places(keys, listing, shards)):
            if offset < end and shard == current:
                break  # Entries that share bytes could fill any amount of memory.
            end = offset + size
            if end > stop or shard != current:
                file, current, start = open_shard(shard), shard, offset
                window = bytearray(file.read(offset, max(size, min(_WINDOW, file.size - offset))))
                stop = start + len(window)
            data = window[offset - start : end - start]
            shape, dtype, expected = _layout(code, encoded_shape)
            if size == expected and mask(crc32c(data)) == crc:
                arrays[key] = np.ndarray(shape, dtype, data)
    return arrays


def _places(keys: Sequence[str], listing: Mapping[str, bytes], shards: int) -> Iterator[_Place]:
    for key, entry in zip(keys, map(pb.Entry.FromString, map(listing.__getitem__, keys)), strict=True):
        shard, size = entry.shard_id, entry.size
        if 0 < size <= MAX_SIZE and 0 <= shard < shards and not entry.slices:
            yield shard, entry.offset, size, entry.crc32c, key, entry.dtype, entry.shape


@lru_cache(maxsize=4096)
def _layout(code: int, encoded_shape: bytes) -> tuple[Shape, np.dtype[Any], int]:
    form = entries.parse_form(code, encoded_shape)
    return form.info.shape, form.dtype.numpy, form.info.nbytes


def is_small(item: tuple[str, Array | None]) -> bool:
    array = item[1]
    return array is not None and array.nbytes <= MAX_SIZE and id(array.dtype) in dtypes.BUILT_IN


def encode_small(arrays: Sequence[Array], offset: int) -> tuple[bytes, list[bytes]]:
    """The arrays' bytes, and their entries exactly as `pb.Entry` would serialise them."""
    payloads = [array.tobytes() for array in arrays]
    sizes = np.fromiter(map(len, payloads), np.int64)
    offsets = (offset + np.cumsum(sizes) - sizes)[:, np.newaxis] >> np.arange(0, 63, 7)
    varints = offsets & 127 | (offsets > 127) << 7
    # A zero field is left out, tag and all; `tolist` drops a string's trailing zeros, as a varint needs.
    offset_fields = np.column_stack([(offsets[:, 0] > 0) * _OFFSET_TAG, varints]).astype(np.uint8).view("S10")
    crc_fields = [_CRC_FIELD.pack(_CRC_TAG, crc) if crc else b"" for crc in map(mask, map(crc32c, payloads))]
    fields = zip(arrays, offset_fields.ravel().tolist(), crc_fields, strict=True)
    return b"".join(payloads), [at.join(_around_offset(a.dtype, a.shape)) + crc for a, at, crc in fields]


@lru_cache(maxsize=4096)
def _around_offset(dtype: np.dtype[Any], shape: Shape) -> tuple[bytes, bytes]:
    form = pb.Entry(dtype=entries.CODES[dtype.name], shape=entries.encode_shape(shape))
    return form.SerializeToString(), pb.Entry(size=int(np.prod(shape)) * dtype.itemsize).SerializeToString()
