"""The slices of one tensor: which ones meet a box, which overlap, and what they leave uncovered."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import pairwise, product
from typing import Any

from bundle._core.region import Box, Shape, index, intersect, volume, whole


class _Grid:
    """Boxes of about one size, filed under the cell that holds their first corner."""

    def __init__(self, bits: tuple[int, ...], first: Box) -> None:
        self.bits = bits  # No box is longer than a cell, which is 2**bits.
        self.bounds = first
        self.cells: dict[tuple[int, ...], list[int]] = defaultdict(list)

    def add(self, box: Box, number: int) -> None:
        self.cells[tuple([start >> bits for (start, _), bits in zip(box, self.bits, strict=True)])].append(
            number
        )
        self.bounds = tuple([(min(a, c), max(b, d)) for (a, b), (c, d) in zip(self.bounds, box, strict=True)])

    def near(self, box: Box) -> Iterator[int]:
        common = intersect(box, self.bounds)
        if common is None:
            return
        spans = [
            range(max(first, start - (1 << bits) + 1) >> bits, ((stop - 1) >> bits) + 1)
            for (start, stop), (first, _), bits in zip(common, self.bounds, self.bits, strict=True)
        ]
        for cell in product(*spans) if math.prod(map(len, spans)) < len(self.cells) else self.cells:
            yield from self.cells.get(cell, ())


class Tiling:
    """Disjoint boxes, numbered in the order added. A query looks only at boxes near its own."""

    def __init__(self) -> None:
        self.boxes: list[Box] = []
        self._grids: dict[tuple[int, ...], _Grid] = {}

    def meeting(self, box: Box) -> list[tuple[int, Box]]:
        """Each box that shares elements with `box`: its number and the shared part."""
        near = sorted(number for grid in self._grids.values() for number in grid.near(box))
        return [
            (number, common) for number in near if (common := intersect(box, self.boxes[number])) is not None
        ]

    def add(self, box: Box) -> None:
        """Add a box that meets no other."""
        bits = tuple([(stop - start - 1).bit_length() for start, stop in box])
        if bits not in self._grids:
            self._grids[bits] = _Grid(bits, box)
        self._grids[bits].add(box, len(self.boxes))
        self.boxes.append(box)

    def extend(self, boxes: Iterable[Box]) -> tuple[int, int] | None:
        """Add boxes up to the first overlap, and return the numbers of the two that overlap."""
        for box in boxes:
            if met := self.meeting(box):
                return met[0][0], len(self.boxes)
            self.add(box)
        return None


class Layout:
    """How a tensor is sliced. A model's tensors share a few layouts, so each is worked out once."""

    def __init__(self, shape: Shape, boxes: Sequence[Box]) -> None:
        self.shape, self.boxes = shape, boxes

    @cached_property
    def _tiled(self) -> tuple[Tiling, tuple[int, int] | None]:
        tiling = Tiling()
        return tiling, tiling.extend(self.boxes)

    @property
    def overlap(self) -> tuple[int, int] | None:
        """The numbers of two boxes that overlap. The rest of this class needs there to be none."""
        return self._tiled[1]

    @cached_property
    def gap(self) -> Box | None:
        return find_gap(self.boxes, whole(self.shape))

    @cached_property
    def indexes(self) -> list[tuple[Any, ...]]:
        return list(map(index, self.boxes))

    def meeting(self, box: Box) -> list[tuple[int, Box]]:
        return self._tiled[0].meeting(box)


def find_gap(parts: Sequence[Box], box: Box) -> Box | None:
    """An uncovered part of `box`, if there is one. `parts` are disjoint and lie inside it."""
    if sum(map(volume, parts)) == volume(box):
        return None
    gap = []
    for axis, (first, last) in enumerate(box):
        # Sweep the axis for a stretch whose cross-section is not full, then look inside that stretch.
        change: dict[int, int] = defaultdict(int, {first: 0, last: 0})
        for part in parts:
            section = volume(part[axis + 1 :])
            change[part[axis][0]] += section
            change[part[axis][1]] -= section
        covered = 0
        for start, stop in pairwise(sorted(change)):
            covered += change[start]
            if covered < volume(box[axis + 1 :]):
                gap.append((start, stop))
                parts = [part for part in parts if part[axis][0] <= start < part[axis][1]]
                break
    return tuple(gap)
