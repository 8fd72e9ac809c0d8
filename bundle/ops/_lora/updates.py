"""The arithmetic of folding a LoRA, in float64, rounded once."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from bundle._core import region
from bundle._core.derived import Chunk, Operand
from bundle._core.dtypes import Array
from bundle._core.floats import convert_into
from bundle._core.region import Box
from bundle._core.tensors import TensorInfo, Tensors
from bundle._models.adapters import Factors

_TILE = 1 << 15
_NORM_CHUNK = 1 << 18


class FactorReader:
    """Keeps the last few that it has read, since every expert of a layer needs the same ones."""

    def __init__(self, adapter: Tensors) -> None:
        self._adapter, self._kept = adapter, dict[tuple[str, ...], list[Array]]()

    def __call__(self, keys: tuple[str, ...]) -> list[Array]:
        arrays = self._kept.get(keys) or self._adapter.read_whole(keys)
        self._kept = dict([*self._kept.items()][-2:]) | {keys: arrays}
        return arrays

    def __reduce__(self) -> tuple[Any, ...]:
        return FactorReader, (self._adapter,)


@dataclass(eq=False)
class Update:
    info: TensorInfo
    weight: Operand
    read: "FactorReader"
    factors: Factors
    transposed: bool
    _gains: Array | None = None  # DoRA's, for each output. Kept for later regions.

    def _pair(self) -> tuple[Array, Array]:
        """Two matrices whose product is the update."""
        _, _, _, _, _, _, count, expert, first_row = self.factors
        down, up = (array.reshape(len(array), -1) for array in self.read(self.factors[:2]))
        if expert is not None:  # peft stacks the first factors by expert, and interleaves the second ones.
            down, up = down.reshape(count, -1, down.shape[1])[expert], up[:, expert::count]
        left, right = (down.T, up.T) if self.transposed else (up, down)
        return left[first_row:][: self.info.shape[0]], right

    def _of_each_expert(self, chunks: Iterable[Chunk]) -> Iterator[Array]:
        info = replace(self.info, shape=self.info.shape[1:])
        for box, (values,), _ in chunks:
            result = np.empty(values.shape, info.dtype)
            for at, expert in enumerate(range(*box[0])):
                update = replace(self, info=info, factors=self.factors._replace(expert=expert))
                result[at] = next(update([Chunk(box[1:], iter([values[at]]), True)]))
            yield result

    def __call__(self, chunks: Iterable[Chunk]) -> Iterator[Array]:
        if self.factors.experts and self.factors.expert is None:
            yield from self._of_each_expert(chunks)
            return
        left, right = self._pair()
        if self.factors.magnitude and self._gains is None:
            self._gains = self._gains_for(self.factors.magnitude, left, right)
        for box, (values,), _ in chunks:
            result = np.empty(values.shape, self.info.dtype)
            for part, total in self._sums(box, values, left, right):
                if self._gains is not None:
                    total *= self._gains[self._outputs(part)]
                convert_into(total, result[region.index(part, box)])
            yield result

    def _outputs(self, box: Box) -> tuple[Any, ...]:
        """The index of a box's outputs, in an array that has one value for each and broadcasts."""
        return tuple(
            slice(*span) if axis == self.transposed else slice(None) for axis, span in enumerate(box)
        )

    def _sums(self, box: Box, values: Array, left: Array, right: Array) -> Iterator[tuple[Box, Array]]:
        """The weight plus its update, by tiles of a grid that no chunking moves, so that BLAS sums alike."""
        if not values.size:
            return
        shape = self.info.shape
        width = min(right.shape[1], _TILE) if len(shape) == 2 else right.shape[1]
        height = max(1, _TILE // width)
        rows = range(box[0][0] // height * height, box[0][1], height)
        columns = range(box[1][0] // width * width, box[1][1], width) if len(shape) == 2 else [0]
        for column, row in product(columns, rows):
            if row == rows[0]:
                scaled = right[:, column : column + width].astype(np.float64) * self.factors.scale
            update = left[row : row + height].astype(np.float64) @ scaled
            inner = ((column, column + update.shape[1]),) if len(shape) == 2 else region.whole(shape[1:])
            tile = ((row, row + len(update)), *inner)
            part = region.intersect(tile, box)
            assert part is not None
            total = update.reshape(region.shape_of(tile))[region.index(part, tile)]
            total += values[region.index(part, box)].astype(np.float64)
            yield part, total

    def _gains_for(self, magnitude: str, left: Array, right: Array) -> Array:
        shape, (tensors, key) = self.info.shape, self.weight
        squares = np.zeros([size if axis == self.transposed else 1 for axis, size in enumerate(shape)])
        others = tuple(axis for axis in range(len(shape)) if axis != self.transposed)
        boxes = region.chunks(region.whole(shape), _NORM_CHUNK)
        for box, values in zip(boxes, tensors.stream(key, _NORM_CHUNK), strict=True):
            for part, total in self._sums(box, values, left, right):
                squares[self._outputs(part)] += np.square(total).sum(others, keepdims=True)
        wanted = self.read((magnitude,))[0].astype(np.float64).reshape(squares.shape)
        gains: Array = np.divide(wanted, np.sqrt(squares), out=np.zeros_like(squares), where=squares != 0)
        return gains
