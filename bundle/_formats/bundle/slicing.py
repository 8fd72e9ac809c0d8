"""A slice as a caller gives it, and the check that a tensor's slices do not overlap."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import zip_longest
from typing import Any, NamedTuple

from bundle._core import region
from bundle._core.dtypes import DType
from bundle._core.errors import SliceError
from bundle._core.region import Box, Region, Shape
from bundle._core.tiling import Tiling
from bundle._formats.bundle import columns, entries, slice_key
from bundle._formats.bundle.slice_key import WHOLE_AXIS
from bundle._formats.bundle.table import varint

_PLAIN_EDGES = {int, type(None)}
_ALL: Any = slice(None)
_field = operator.attrgetter("field")


class Slice(NamedTuple):
    full_shape: Shape
    box: Box
    shape: Shape
    array_shape: Shape  # Without the axes that an integer picked.
    is_whole: bool
    field: bytes  # In its parent's entry.
    key_tail: bytes


def of_region(key: str, full_shape: Iterable[int], part: Region) -> Slice:
    shape, terms = tuple(map(operator.index, full_shape)), part if type(part) is tuple else (part,)
    axes = []
    for size, term in zip_longest(shape, terms, fillvalue=_ALL):
        if type(term) is not slice or term.step is not None or size is _ALL:
            return _resolved(key, shape, part)
        start, stop = term.start, term.stop
        is_plain = type(start) in _PLAIN_EDGES and type(stop) in _PLAIN_EDGES
        if not is_plain or (axis := _axis(size, start, stop)) is None:
            return _resolved(key, shape, part)
        axes.append(axis)
    return _of_axes(shape, axes) if _is_valid(shape) else _resolved(key, shape, part)


_Axis = tuple[tuple[int, int], int, bytes, bytes]  # Its span and its length; as an extent; and in a key.
_is_valid = lru_cache(maxsize=4096)(region.is_valid_shape)


@lru_cache(maxsize=1 << 14)
def _axis(size: int, start: int | None, stop: int | None) -> _Axis | None:
    """A model's axes are cut in a few ways, so each is worked out once. None unless it fits the size."""
    first, last = start or 0, size if stop is None else stop
    if not 0 <= first <= last <= size:
        return None
    extent = WHOLE_AXIS if start is None and stop is None else (first, last - first)
    return (first, last), last - first, entries.encode_slice((extent,)), slice_key.tail((extent,))[2:]


def _of_axes(shape: Shape, axes: Sequence[_Axis]) -> Slice:
    box: Box = ()
    slice_shape: Shape = ()
    message, key_tail = b"", b"\x01%c" % len(axes) if axes else b"\x00"
    for span, length, extent, in_key in axes:
        box += (span,)
        slice_shape += (length,)
        message += extent
        key_tail += in_key
    fields = (
        shape,
        box,
        slice_shape,
        slice_shape,
        slice_shape == shape,
        _field_head(len(message)) + message,
        key_tail,
    )
    return tuple.__new__(Slice, fields)  # Several times as fast as a named tuple's own constructor.


@cache
def _field_head(size: int) -> bytes:
    return bytes([columns.SLICE]) + varint.encode(size)


def _resolved(key: str, shape: Shape, part: Region) -> Slice:
    if not region.is_valid_shape(shape):
        raise SliceError(f"tensor {key!r}: the shape {shape} is impossible")
    terms = region.terms(part, len(shape), key)
    box, array_shape = region.resolve(tuple(terms), shape, key)
    return _made(shape, box, array_shape, [term == slice(None) for term in terms])


def of_box(shape: Shape, box: Box) -> Slice:
    return _made(
        shape, box, region.shape_of(box), [span == (0, n) for span, n in zip(box, shape, strict=True)]
    )


def _made(shape: Shape, box: Box, array_shape: Shape, are_whole: list[bool]) -> Slice:
    spans = [(None, None) if is_whole else span for is_whole, span in zip(are_whole, box, strict=True)]
    axes: list[Any] = [_axis(size, *span) for size, span in zip(shape, spans, strict=True)]
    return _of_axes(shape, axes)._replace(array_shape=array_shape)


@dataclass(slots=True, eq=False)
class Sliced:
    dtype: DType
    shape: Shape
    slices: list[Slice]
    _reach: int = 0  # Along the first axis. Slices mostly come in that order, and then need no search.
    _tiling: Tiling | None = None

    def entry(self) -> bytes:
        return entries.encode_form(self.dtype.name, self.shape) + b"".join(map(_field, self.slices))

    def overlapped(self, box: Box) -> Box | None:
        if box and box[0][0] >= self._reach:
            return None
        if len(self.slices) == 1:
            return self.slices[0].box if region.intersect(self.slices[0].box, box) else None
        tiling = self._tiling = self._tiling or Tiling()
        for earlier in self.slices[len(tiling.boxes) :]:
            tiling.add(earlier.box)
        return next((tiling.boxes[number] for number, _ in tiling.meeting(box)), None)

    def add(self, part: Slice) -> None:
        self.slices.append(part)
        self._reach = max(self._reach, part.box[0][1])
