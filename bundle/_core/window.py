"""A tensor that is a part of another with its axes in a new order, streamed in bounded memory."""

import tempfile
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from bundle._core import region
from bundle._core.batching import ElementStream
from bundle._core.dtypes import Array, as_bytes
from bundle._core.region import Box
from bundle._core.tensors import Tensors

_SLAB_SIZE = 8 << 20


class Window(NamedTuple):
    axes: tuple[int, ...]  # As NumPy's `transpose` takes them.
    box: Box  # Of the transposed tensor.

    def in_source(self, part: Box | None) -> Box:
        """Where a part of the result lies in the source."""
        spans = self.box
        if part is not None:
            spans = tuple((a + origin, b + origin) for (a, b), (origin, _) in zip(part, spans, strict=True))
        return tuple(spans[self.axes.index(axis)] for axis in range(len(spans)))

    def stream(self, source: Tensors, key: str, boxes: Iterable[Box]) -> Iterator[Array]:
        elements = ElementStream(self._slabs(source, key))
        for box in boxes:
            is_empty = not region.volume(box)
            yield np.empty(region.shape_of(box), source.info(key).dtype) if is_empty else elements.shaped(box)

    def _slabs(self, source: Tensors, key: str) -> Iterator[Array]:
        """Each slab of the result draws on the whole source, which one checksum may cover.

        So a large source is read once, and sorted by slab in a temporary file.
        """
        info = source.info(key)
        count = _SLAB_SIZE // info.dtype.itemsize
        if region.volume(self.box) <= count or info.dtype == object:
            yield source.read([(key, self.in_source(None), None)])[0].transpose(self.axes)
            return
        tiles: dict[Box, list[tuple[Box, int]]] = {slab: [] for slab in region.chunks(self.box, count)}
        with tempfile.TemporaryFile() as spill:
            given = zip(
                region.chunks(region.whole(info.shape), count), source.stream(key, count), strict=True
            )
            for box, values in given:
                box, values = tuple(box[axis] for axis in self.axes), values.transpose(self.axes)
                for slab, own in tiles.items():
                    if common := region.intersect(box, slab):
                        own.append((common, spill.tell()))
                        spill.write(as_bytes(np.ascontiguousarray(values[region.index(common, box)])))
            for slab, own in tiles.items():
                values = np.empty(region.shape_of(slab), info.dtype)
                for common, offset in own:
                    spill.seek(offset)
                    tile = np.frombuffer(spill.read(region.volume(common) * values.itemsize), info.dtype)
                    values[region.index(common, slab)] = tile.reshape(region.shape_of(common))
                yield values
