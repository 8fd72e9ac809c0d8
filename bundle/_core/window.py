"""A tensor that is a part of another with its axes in a new order, streamed in bounded memory."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bundle._core import region
from bundle._core.batching import ElementStream
from bundle._core.dtypes import Array, as_bytes
from bundle._core.region import Box
from bundle._core.tensors import TensorInfo, Tensors
from bundle._core.tiling import Tiling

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
        is_one_slice = any(region.box_of(part, info.shape) == self.in_source(None) for part in info.slices)
        if region.volume(self.box) <= count or info.dtype == object or is_one_slice:
            yield source.read([(key, self.in_source(None), None)])[0].transpose(self.axes)
            return
        for (slab,) in sorted_into(
            source.stream(key, count), info, count, list(region.chunks(self.box, count)), self.axes
        ):
            yield slab


def sorted_into(
    chunks: Iterator[Array],
    info: TensorInfo,
    count: int,
    boxes: Sequence[Box],
    axes: Sequence[int] | None = None,
) -> Iterator[Iterator[Array]]:
    """Each box of a tensor that comes in chunks of `count`, in slabs. With `axes`, it is transposed first.

    The tensor is read once, and its parts wait in a temporary file.
    """
    axes, size = axes or range(len(info.shape)), _SLAB_SIZE // info.dtype.itemsize
    slabs, tiling = [list(region.chunks(box, size)) for box in boxes], Tiling()
    tiles: dict[Box, list[tuple[Box, int]]] = {slab: [] for slabs_of_box in slabs for slab in slabs_of_box}
    for slab in filter(region.volume, tiles):
        tiling.add(slab)

    def gathered(slab: Box) -> Array:
        values = np.empty(region.shape_of(slab), info.dtype)
        for common, offset in tiles[slab]:
            spill.seek(offset)
            tile = np.frombuffer(spill.read(region.volume(common) * values.itemsize), info.dtype)
            values[region.index(common, slab)] = tile.reshape(region.shape_of(common))
        return values

    with tempfile.TemporaryFile() as spill:
        for box, values in zip(region.chunks(region.whole(info.shape), count), chunks, strict=True):
            box, values = tuple(box[axis] for axis in axes), values.transpose(axes)
            for number, common in tiling.meeting(box):
                tiles[tiling.boxes[number]].append((common, spill.tell()))
                spill.write(as_bytes(np.ascontiguousarray(values[region.index(common, box)])))
        for slabs_of_box in slabs:
            yield map(gathered, slabs_of_box)
