"""Codes one chunk of numbers, alone or as its difference from another.

    chunk   u8 mode, then for ALONE and DENSE the planes of its words; for SPARSE a u32 count of the words
            that differ, the planes of the gaps between them as u32, and the planes of their differences
    planes  for each byte of a word, the lowest first: a u32 size, and that many bytes

A plane of size 0 is all zeros, one of its full size is stored as it is, and any other is a zstandard frame.
"""

import struct
import threading
from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import zstandard

from bundle._core.dtypes import Array, DType

_U32 = struct.Struct("<I")
_SAMPLE_SIZE = 2048
_MIN_SAVING = 0.02
_MAX_SPARSE_FRACTION = 1 / 8
# A float's bytes seldom repeat in runs, so the search for matches is cut down to almost nothing.
_ENTROPY_ONLY = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, min_match=7, hash_log=6, write_content_size=True
)


class MalformedChunk(Exception):
    pass


class Mode(IntEnum):
    ALONE = 0
    DENSE = 1
    SPARSE = 2


class Word(NamedTuple):
    """The unit that is cut into planes. A complex number is two."""

    size: int
    is_float: bool

    @classmethod
    def of(cls, dtype: DType) -> "Word":
        return cls(
            dtype.itemsize // (2 if dtype.family == "complex" else 1), dtype.family in ("float", "complex")
        )

    @property
    def unsigned(self) -> np.dtype[Any]:
        return np.dtype(f"<u{self.size}")

    @property
    def is_rotated(self) -> bool:
        """Whether the sign moves to the low end, so that the exponent fills the top byte."""
        return self.is_float and self.size > 1


class _Contexts(threading.local):
    def __init__(self) -> None:
        self.entropy = zstandard.ZstdCompressor(compression_params=_ENTROPY_ONLY)
        self.general = zstandard.ZstdCompressor(level=1)
        self.decompressor = zstandard.ZstdDecompressor(max_window_size=1 << 23)


_contexts = _Contexts()


def encode(data: Array, word: Word, base: Array | None = None) -> bytes:
    """`data` and `base` are bytes. The base is used only if that makes the result smaller."""
    words, delta = data.view(word.unsigned), None
    if base is not None:
        delta = _encode_delta(words, base.view(word.unsigned))
        if len(delta) < len(data) // 2:
            return delta
    if word.is_rotated:
        rotated = words + words
        rotated |= words >> 8 * word.size - 1
        words = rotated
    coder = _contexts.entropy if word.is_float else _contexts.general
    alone = b"".join([b"%c" % Mode.ALONE, *_planes(words, coder)])
    return delta if delta and len(delta) < len(alone) else alone


def _encode_delta(words: Array, base: Array) -> bytes:
    is_changed = words != base
    if (count := int(np.count_nonzero(is_changed))) > _MAX_SPARSE_FRACTION * len(words):
        return b"".join([b"%c" % Mode.DENSE, *_planes(_zigzag(words - base), _contexts.entropy)])
    places = np.flatnonzero(is_changed)
    gaps, differences = (np.diff(places, prepend=-1) - 1).astype("<u4"), _zigzag(words[places] - base[places])
    planes = [*_planes(gaps, _contexts.entropy), *_planes(differences, _contexts.entropy)] if count else []
    return b"".join([b"%c" % Mode.SPARSE, _U32.pack(count), *planes])


def _zigzag(differences: Array) -> Array:
    """Folds the sign into the lowest bit, so that a small difference of either sign has no high bits."""
    signs = differences.view(f"<i{differences.itemsize}") >> 8 * differences.itemsize - 1
    differences += differences
    differences ^= signs.view(differences.dtype)
    return differences


def _planes(words: Array, coder: zstandard.ZstdCompressor) -> list[Any]:
    parts: list[Any] = []
    for byte in range(words.itemsize):
        plane = (words >> 8 * byte if byte else words).astype(np.uint8)
        stored: Any = plane.data
        if _may_shrink(plane, coder):
            frame = coder.compress(plane.data) if plane.max() else b""
            stored = frame if len(frame) < (1 - _MIN_SAVING) * len(plane) else stored
        parts += [_U32.pack(len(stored)), stored]
    return parts


def _may_shrink(plane: Array, coder: zstandard.ZstdCompressor) -> bool:
    """The low bytes of floats are mostly noise, which a sample from all over the plane shows."""
    if coder is _contexts.general or len(plane) < 8 * _SAMPLE_SIZE:
        return True
    sample = plane[:: len(plane) // _SAMPLE_SIZE | 1].tobytes()
    return len(coder.compress(sample)) < len(sample)


class _Fields:
    def __init__(self, data: memoryview) -> None:
        self.rest = data

    def take(self, size: int) -> memoryview:
        if size > len(self.rest):
            raise MalformedChunk("it is cut short")
        taken, self.rest = self.rest[:size], self.rest[size:]
        return taken

    def number(self) -> int:
        return int.from_bytes(self.take(_U32.size), "little")

    def plane(self, count: int) -> Array | None:
        if not (stored := self.take(self.number())):
            return None
        if len(stored) == count:
            return np.frombuffer(stored, np.uint8)
        try:
            if zstandard.frame_content_size(stored) != count:  # It decides how much is allocated.
                raise MalformedChunk("a plane has the wrong size")
            return np.frombuffer(_contexts.decompressor.decompress(stored, allow_extra_data=False), np.uint8)
        except zstandard.ZstdError as error:
            raise MalformedChunk(str(error)) from None

    def words(self, out: Array) -> Array:
        *lower, top = (self.plane(len(out)) for _ in range(out.itemsize))
        out[...] = 0 if top is None else top
        for plane in reversed(lower):
            out *= 256
            if plane is not None:
                out |= plane
        return out


def decode(stored: memoryview, word: Word, out: Array, read_base: Callable[[Array], None]) -> Mode:
    """Fills `out` with bytes. `read_base` is asked to fill it with the base's, if the chunk needs those."""
    fields, words = _Fields(stored), out.view(word.unsigned)
    if (number := fields.take(1)[0]) > max(Mode):
        raise MalformedChunk(f"its mode {number} is unknown")
    mode = Mode(number)
    if mode is Mode.ALONE:
        fields.words(words)
        if word.is_rotated:
            signs = words * (1 << 8 * word.size - 1)
            words >>= 1
            words |= signs
    elif mode is Mode.DENSE:
        differences = _unzigzag(fields.words(np.empty_like(words)))
        read_base(out)
        words += differences
    else:
        if (count := fields.number()) > len(words):
            raise MalformedChunk("it has more differences than numbers")
        read_base(out)
        if count:
            places = fields.words(np.empty(count, "<u4")).cumsum(dtype=np.int64) + np.arange(count)
            if places[-1] >= len(words):
                raise MalformedChunk("a difference lies past its end")
            words[places] += _unzigzag(fields.words(np.empty(count, word.unsigned)))
    if fields.rest:
        raise MalformedChunk("it has bytes after its end")
    return mode


def _unzigzag(folded: Array) -> Array:
    signs = np.negative(folded & 1)
    folded >>= 1
    folded ^= signs
    return folded
