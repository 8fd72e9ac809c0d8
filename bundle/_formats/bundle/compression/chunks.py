"""Codes one chunk of numbers, alone or as its difference from another.

A chunk is one byte for its mode, and then:

    ALONE   the planes of its words
    DENSE   the planes of the differences
    SPARSE  how many words differ, the planes of the gaps between them as u32, and those of their differences
    SPLIT   a bound; a DENSE or SPARSE chunk; and a chunk of the words whose base is smaller than the bound

There is a plane for each byte of a word, the lowest first: a size, and that many bytes. One of size 0 is all
zeros, one of its full size is stored as it is, and any other is a zstandard frame. Numbers are varints.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import zstandard

from bundle._core.dtypes import Array, DType
from bundle._formats.bundle.table import varint

_SAMPLE_SIZE = 2048
_MIN_SAVING = 0.02
_MAX_SPARSE_FRACTION = 1 / 8
_SPLIT_FRACTION, _MIN_SPLIT, _MAX_SPLITS = 1 / 16, 4096, 3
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
    SPLIT = 3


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
        delta = b"".join(_delta(words, base.view(word.unsigned), _MAX_SPLITS if word.is_rotated else 0))
        if len(delta) < len(data) // 2:
            return delta
    coder = _contexts.entropy if word.is_float else _contexts.general
    planes = _rotated_planes(words) if word.is_rotated else _planes(words)
    alone = b"".join([b"%c" % Mode.ALONE, *_coded(planes, coder)])
    return delta if delta and len(delta) < len(alone) else alone


def _delta(words: Array, base: Array, splits: int) -> list[Any]:
    is_changed = words != base
    count = int(np.count_nonzero(is_changed))
    # An optimizer moves all weights about equally far, and that is more last places for a small float.
    if splits and len(words) >= _MIN_SPLIT and _MIN_SPLIT // 32 < count < 0.75 * len(words):
        sample = np.sort(_magnitudes(base[:: len(base) // 512 | 1]))
        bound = int(sample[int(len(sample) * _SPLIT_FRACTION)])
        small = np.flatnonzero(_magnitudes(base) < bound)
        if np.count_nonzero(is_changed[small]) > 1.25 * count * len(small) / len(words):
            others, small_base = words.copy(), base[small]
            others[small] = small_base
            head = b"%c%b" % (Mode.SPLIT, varint.encode(bound >> 1))
            return [head, *_delta(others, base, 0), *_delta(words[small], small_base, splits - 1)]
    if count > _MAX_SPARSE_FRACTION * len(words):
        return [b"%c" % Mode.DENSE, *_coded(_planes(_zigzag(words - base)), _contexts.entropy)]
    places = np.flatnonzero(is_changed)
    gaps, differences = (np.diff(places, prepend=-1) - 1).astype("<u4"), _zigzag(words[places] - base[places])
    planes = [*_planes(gaps), *_planes(differences)] if count else []
    return [b"%c%b" % (Mode.SPARSE, varint.encode(count)), *_coded(planes, _contexts.entropy)]


def _magnitudes(floats: Array) -> Array:
    """Twice each one's bits without its sign."""
    doubled: Array = floats + floats
    return doubled


def _zigzag(differences: Array) -> Array:
    """Folds the sign into the lowest bit, so that a small difference of either sign has no high bits."""
    signs = differences.view(f"<i{differences.itemsize}") >> 8 * differences.itemsize - 1
    differences += differences
    differences ^= signs.view(differences.dtype)
    return differences


def _byte_at(words: Array, bit: int) -> Array:
    return np.right_shift(words, bit, out=np.empty(len(words), np.uint8), casting="unsafe")


def _planes(words: Array) -> Iterator[Array]:
    yield words.astype(np.uint8)
    yield from (_byte_at(words, 8 * byte) for byte in range(1, words.itemsize))


def _rotated_planes(words: Array) -> Iterator[Array]:
    lowest = words.astype(np.uint8)
    lowest += lowest
    lowest |= _byte_at(words, 8 * words.itemsize - 1)
    yield lowest
    yield from (_byte_at(words, 8 * byte - 1) for byte in range(1, words.itemsize))


def _coded(planes: Iterable[Array], coder: zstandard.ZstdCompressor) -> list[Any]:
    parts: list[Any] = []
    for plane in planes:
        stored: Any = plane.data
        if _may_shrink(plane, coder):
            frame = coder.compress(plane.data) if plane.max() else b""
            stored = frame if len(frame) < (1 - _MIN_SAVING) * len(plane) else stored
        parts += [varint.encode(len(stored)), stored]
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
        try:
            number, size = varint.decode(self.rest, 0)
        except ValueError:
            raise MalformedChunk("it is cut short") from None
        self.take(size)
        return number

    def mode(self) -> Mode:
        if (number := self.take(1)[0]) > max(Mode):
            raise MalformedChunk(f"its mode {number} is unknown")
        return Mode(number)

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
    if (mode := fields.mode()) is Mode.ALONE:
        fields.words(words)
        if word.is_rotated:
            signs = words * (1 << 8 * word.size - 1)
            words >>= 1
            words |= signs
    else:
        read_base(out)
        _apply_delta(fields, mode, words, _MAX_SPLITS)
    if fields.rest:
        raise MalformedChunk("it has bytes after its end")
    return mode


def _apply_delta(fields: _Fields, mode: Mode, words: Array, splits: int) -> None:
    if mode is Mode.DENSE:
        words += _unzigzag(fields.words(np.empty_like(words)))
    elif mode is Mode.SPARSE:
        if (count := fields.number()) > len(words):
            raise MalformedChunk("it has more differences than numbers")
        if count:
            places = fields.words(np.empty(count, "<u4")).cumsum(dtype=np.int64) + np.arange(count)
            if places[-1] >= len(words):
                raise MalformedChunk("a difference lies past its end")
            words[places] += _unzigzag(fields.words(np.empty(count, words.dtype)))
    elif mode is Mode.SPLIT and splits:
        small = np.flatnonzero(_magnitudes(words) < 2 * fields.number())
        small_words = words[small]
        _apply_delta(fields, fields.mode(), words, 0)
        _apply_delta(fields, fields.mode(), small_words, splits - 1)
        words[small] = small_words
    else:
        raise MalformedChunk(f"it has a part of the mode {mode.name} where none can be")


def _unzigzag(folded: Array) -> Array:
    signs = np.negative(folded & 1)
    folded >>= 1
    folded ^= signs
    return folded
