"""The bytes of string and variant tensors.

string    each length as a varint, a u32 checksum of the lengths, all the contents
variant   per element: its length as a varint, its bytes, a u32 checksum of everything so far

The checksums cover each length as a fixed-width integer, not as the varint that is stored.
Decoders raise ValueError.
"""

import io
from collections.abc import Iterable
from itertools import pairwise
from typing import Literal

import numpy as np

from bundle._core.checksum import crc32c, mask
from bundle._core.dtypes import STRING, Array, DType
from bundle._formats.bundle.table import varint

ByteOrder = Literal["little", "big"]
_MAX_VARINT_SIZE = 9  # 63 bits.
_JOINED_BYTES = 64 << 10  # A join takes 80 bytes of scratch for each string, which should stay in the cache.


def encode(dtype: DType, elements: list[bytes]) -> tuple[list[bytes], int]:
    """The payload in parts, and the entry's CRC."""
    return _encode_strings(elements) if dtype is STRING else _encode_variants(elements)


def decode(dtype: DType, data: bytes, count: int, order: ByteOrder) -> tuple[Iterable[bytes], int]:
    """The elements, and the CRC that the entry should hold."""
    return _decode_strings(data, count, order) if dtype is STRING else _decode_variants(data, count)


def _lengths_crc(lengths: Array, order: ByteOrder) -> int:
    if lengths.max(initial=0) < 1 << 32:
        return crc32c(lengths.astype("<u4" if order == "little" else ">u4").tobytes())
    return crc32c(b"".join(n.to_bytes(8 if n >> 32 else 4, order) for n in lengths.tolist()))


def _encode_strings(elements: list[bytes]) -> tuple[list[bytes], int]:
    try:  # Twice as fast, for the usual short ones.
        lengths = np.frombuffer(bytearray(map(len, elements)), np.uint8).astype(np.int64)
    except ValueError:
        lengths = np.fromiter(map(len, elements), np.int64, len(elements))
    if lengths.max(initial=0) < 128:
        varints = lengths.astype(np.uint8).tobytes()
    else:
        varints = b"".join(map(varint.encode, lengths.tolist()))
    crc = _lengths_crc(lengths, "little")
    checksum = mask(crc).to_bytes(4, "little")
    # Joined in runs: one join would copy the whole tensor, and a write per element would be slow.
    ends = np.searchsorted(
        np.cumsum(lengths), np.arange(_JOINED_BYTES, lengths.sum(), _JOINED_BYTES)
    ).tolist()
    contents = [b"".join(elements[start:stop]) for start, stop in pairwise([0, *ends, len(elements)])]
    for part in (checksum, *contents):
        crc = crc32c(part, crc)
    return [varints, checksum, *contents], crc


def _decode_strings(data: bytes, count: int, order: ByteOrder) -> tuple[Iterable[bytes], int]:
    if not data and not count:
        return [], 0
    groups = np.frombuffer(data, np.uint8)[: _MAX_VARINT_SIZE * count]
    if groups[:count].max(initial=0) < 128:
        lengths, position = groups[:count].astype(np.int64), count
    else:
        ends = np.flatnonzero(groups < 128)[:count] + 1
        widths = np.diff(ends, prepend=0)
        if len(ends) < count or widths.max() > _MAX_VARINT_SIZE:
            raise ValueError("has malformed string lengths")
        position, starts = int(ends[-1]), ends - widths
        shifts = 7 * (np.arange(position) - np.repeat(starts, widths))
        lengths = np.add.reduceat((groups[:position] & 127).astype(np.int64) << shifts, starts)
    crc = _lengths_crc(lengths, order)
    if data[position : position + 4] != mask(crc).to_bytes(4, order):
        raise ValueError("fails the checksum of its string lengths")
    sizes, stream = lengths.tolist(), io.BytesIO(data)
    if stream.seek(position + 4) + sum(sizes) != len(data):
        raise ValueError("has string lengths that do not add up to its size")
    return map(stream.read, sizes), crc32c(memoryview(data)[position:], crc)


def _encode_variants(elements: list[bytes]) -> tuple[list[bytes], int]:
    parts, crc = [], 0
    for element in elements:
        crc = crc32c(element, crc32c(len(element).to_bytes(8, "little"), crc))
        checksum = mask(crc).to_bytes(4, "little")
        crc = crc32c(checksum, crc)
        parts += [varint.encode(len(element)), element, checksum]
    return parts, crc


def _decode_variants(data: bytes, count: int) -> tuple[list[bytes], int]:
    elements, position = [], 0
    for _ in range(count):
        size, position = varint.decode(data, position)
        elements.append(data[position : position + size])
        position += size + 4
    parts, crc = _encode_variants(elements)
    if b"".join(parts) != data:
        raise ValueError("fails the checksum of a variant element")
    return elements, crc
