"""Rectangular parts of a tensor.

A *region* is what a user writes, such as `np.s_[0:4, :]`. A *box* is its resolved form, one
(start, stop) pair per axis.
"""

import math
import operator
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise, product
from types import EllipsisType
from typing import Any, SupportsIndex

from bundle._core.errors import SliceError

Shape = tuple[int, ...]
Box = tuple[tuple[int, int], ...]
Spelling = tuple[slice, ...]  # A stored slice, in which `:` and `0:N` differ.
_Term = slice | SupportsIndex | EllipsisType
Region = _Term | Sequence[_Term]

MAX_RANK = 64  # NumPy's own limit.
_MAX_ELEMENTS = 1 << 59  # Keeps the byte count of any dtype inside an int64.


def is_valid_shape(shape: Sequence[object]) -> bool:
    sizes = [size for size in shape if type(size) is int and size >= 0]
    return len(sizes) == len(shape) <= MAX_RANK and math.prod(filter(None, sizes)) < _MAX_ELEMENTS


def whole(shape: Shape) -> Box:
    return tuple([(0, size) for size in shape])


def shape_of(box: Box) -> Shape:
    return tuple([stop - start for start, stop in box])


def volume(box: Box) -> int:
    return math.prod([stop - start for start, stop in box])


def intersect(left: Box, right: Box) -> Box | None:
    """The common part, or None if it holds no element."""
    common = []
    for (start, stop), (other_start, other_stop) in zip(left, right, strict=True):
        start, stop = max(start, other_start), min(stop, other_stop)
        if start >= stop:
            return None
        common.append((start, stop))
    return tuple(common)


def index(box: Box, within: Box | None = None) -> tuple[Any, ...]:
    """The NumPy index of `box` in an array that holds `within`. It gives a view even at rank 0."""
    origins = [0] * len(box) if within is None else [start for start, _ in within]
    return (*[slice(a - origin, b - origin) for (a, b), origin in zip(box, origins, strict=True)], ...)


def relative(box: Box, within: Box) -> Box:
    return tuple([(a - origin, b - origin) for (a, b), (origin, _) in zip(box, within, strict=True)])


def spelt_rows(shape: Shape, sizes: Sequence[int]) -> tuple[Spelling, ...]:
    """Runs of rows, spelt as TensorFlow's partitioned variables ask for them."""
    rest = [slice(0, size) for size in shape[1:]]
    return tuple((slice(*span), *rest) for span in pairwise(accumulate(sizes, initial=0)))


def box_of(spelling: Spelling, shape: Shape) -> Box:
    return tuple([axis.indices(size)[:2] for axis, size in zip(spelling, shape, strict=True)])


def are_rows_in_order(boxes: Sequence[Box], shape: Shape) -> bool:
    starts = [0, *(box[0][1] for box in boxes)]
    return all(
        box == ((start, box[0][1]), *whole(shape[1:])) for box, start in zip(boxes, starts, strict=False)
    )


def describe(box: Box) -> str:
    return "[" + ", ".join(f"{start}:{stop}" for start, stop in box) + "]"


def chunks(box: Box, limit: int) -> Iterator[Box]:
    """Cut `box` into chunks of at most `limit` elements, which follow each other in row-major order."""
    if volume(box) <= limit:
        yield box
        return
    axis = next(axis for axis in range(len(box)) if volume(box[axis + 1 :]) <= limit)
    inner = box[axis + 1 :]
    step = limit // volume(inner)
    first, last = box[axis]
    for position in product(*(range(start, stop) for start, stop in box[:axis])):
        outer = [(at, at + 1) for at in position]
        for start in range(first, last, step):
            yield (*outer, (start, min(start + step, last)), *inner)


def contiguous_runs(
    box: Box, part: Box, gap: int, axis: int = 0, start: int = 0
) -> Iterator[tuple[int, Box]]:
    """Boxes that hold `part` between them, each unbroken in the row-major order of `box`, with its start.

    Rows of at least `gap` elements, of which only some are wanted, get a box each.
    """
    if axis == len(box):
        yield start, part
        return
    (first, stop), stride = part[axis], volume(box[axis + 1 :])
    if stop - first > 1 and (stride < gap or part[axis + 1 :] == box[axis + 1 :]):
        yield start + (first - box[axis][0]) * stride, (*part[: axis + 1], *box[axis + 1 :])
        return
    for at in range(first, stop):
        row = (*part[:axis], (at, at + 1), *part[axis + 1 :])
        yield from contiguous_runs(box, row, gap, axis + 1, start + (at - box[axis][0]) * stride)


def terms(region: Region, rank: int, key: str) -> list[Any]:
    """One slice or integer per axis."""
    given: list[Any] = list(region) if isinstance(region, tuple) else [region]
    if isinstance(region, list) and all(isinstance(term, slice) for term in region):
        given = list(region)
    ellipses = [at for at, term in enumerate(given) if term is Ellipsis]
    missing = rank - len(given) + len(ellipses)
    if len(ellipses) > 1 or missing < 0:
        raise SliceError(f"tensor {key!r}: region {region} does not fit a tensor of rank {rank}")
    at = ellipses[0] if ellipses else len(given)
    given[at : at + 1] = [slice(None)] * missing
    return given


def resolve(region: Region, shape: Shape, key: str) -> tuple[Box, Shape]:
    """The region's box, and the shape that NumPy would give it. Unlike NumPy, this never clips."""
    box, kept = [], []
    for axis, (term, size) in enumerate(zip(terms(region, len(shape), key), shape, strict=True)):
        if isinstance(term, slice):
            if term.step not in (None, 1):
                raise SliceError(f"tensor {key!r}: a region's step must be 1, not {term.step}")
            start = 0 if term.start is None else _position(term.start, size, key)
            stop = size if term.stop is None else _position(term.stop, size, key)
            kept.append(max(0, stop - start))
        else:
            start = _position(term, size, key)
            stop = start + 1
        if not (0 <= start <= size and 0 <= stop <= size):
            raise SliceError(f"tensor {key!r}: {start}:{stop} is outside axis {axis} of shape {shape}")
        box.append((start, max(start, stop)))
    return tuple(box), tuple(kept)


def _position(value: Any, size: int, key: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or getattr(value, "ndim", None):
        raise TypeError(f"tensor {key!r}: a region is made of slices and integers, not {value!r}")
    position = operator.index(value)
    return position + size if position < 0 else position


def spanning(shape: Shape, start: int, stop: int) -> Iterator[tuple[int, Box]]:
    """The boxes that make up a run of elements in row-major order, each with the place where it starts."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    if not shape and start < stop:
        yield 0, ()
    while shape and start < stop:
        axis = next(axis for axis, step in enumerate(strides) if start % step == 0 and step <= stop - start)
        *outer, first = (start // step % size for step, size in zip(strides[: axis + 1], shape, strict=False))
        count = min((stop - start) // strides[axis], shape[axis] - first)
        yield start, (*((at, at + 1) for at in outer), (first, first + count), *whole(shape[axis + 1 :]))
        start += count * strides[axis]
