"""A slice as a caller gives it, and the check that a tensor's slices do not overlap."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

from bundle._core import region
from bundle._core.dtypes import DType
from bundle._core.errors import SliceError
from bundle._core.region import Box, Region, Shape
from bundle._core.tiling import Tiling
from bundle._formats.bundle import entries, slice_key
from bundle._formats.bundle.slice_key import WHOLE_AXIS

_PLAIN_EDGES = {int, type(None)}


class Slice(NamedTuple):
    full_shape: Shape
    box: Box
    shape: Shape
    array_shape: Shape  # Without the axes that an integer picked.
    is_whole: bool
    encoded: bytes
    key_tail: bytes


def of_region(key: str, full_shape: Iterable[int], part: Region) -> Slice:
    shape, terms = tuple(map(operator.index, full_shape)), part if type(part) is tuple else (part,)
    edges: list[Any] = []
    for term in terms:
        edges += (term.start, term.stop, term.step) if type(term) is slice else (...,)
    if _PLAIN_EDGES.issuperset(map(type, edges)):
        try:
            return _of_edges(shape, *edges)
        except SliceError:
            pass  # Raised again below, with the key.
    return _resolved(key, shape, part)


@lru_cache(maxsize=4096)
def _of_edges(shape: Shape, *edges: int | None) -> Slice:
    """A model's tensors are cut in a few ways, so each is worked out once."""
    return _resolved("", shape, tuple(map(slice, edges[::3], edges[1::3], edges[2::3])))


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
    extents = tuple(
        [WHOLE_AXIS if whole else (a, b - a) for whole, (a, b) in zip(are_whole, box, strict=True)]
    )
    own = region.shape_of(box)
    return Slice(
        shape, box, own, array_shape, own == shape, entries.encode_slice(extents), slice_key.tail(extents)
    )


@dataclass(slots=True, eq=False)
class Sliced:
    dtype: DType
    shape: Shape
    slices: list[Slice]
    _reach: int = 0  # Along the first axis. Slices mostly come in that order, and then need no search.
    _tiling: Tiling | None = None

    @staticmethod
    @lru_cache(maxsize=4096)
    def of_one(dtype: DType, part: Slice) -> "Sliced":
        """Many tensors share it, which spares the collector an object for each."""
        return Sliced(dtype, part.full_shape, [part], part.box[0][1])

    def overlapped(self, box: Box) -> Box | None:
        if box and box[0][0] >= self._reach:
            return None
        if len(self.slices) == 1:
            return self.slices[0].box if region.intersect(self.slices[0].box, box) else None
        tiling = self._tiling = self._tiling or Tiling()
        for earlier in self.slices[len(tiling.boxes) :]:
            tiling.add(earlier.box)
        return next((tiling.boxes[number] for number, _ in tiling.meeting(box)), None)

    def added(self, part: Slice) -> "Sliced":
        own = replace(self, slices=[*self.slices]) if len(self.slices) == 1 else self
        own.slices.append(part)
        own._reach = max(own._reach, part.box[0][1])
        return own
