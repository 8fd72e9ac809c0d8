"""How every consumer goes through many tensors: small ones in batches, large ones in chunks."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter

import numpy as np

from bundle._core import region
from bundle._core.dtypes import Array
from bundle._core.region import Box
from bundle._core.tensors import TensorInfo, Tensors, Traits

SMALL = 256 << 10
TINY = 32 << 10  # A larger piece gains more from a thread, and from being read into its place.
HOST_COPIES = 128 << 20  # Bounds the host copies of an accelerator's tensors that are alive at once.
_BATCH_CHUNKS = 4
_BATCH_FROM_FILES = 16 << 20  # Larger, since each batch may have to pass over the whole of a file.
_OVERHEAD = 400  # What a tensor takes in memory besides its values.
_MANY = 500
_HEAP_KEPT = 16 << 20
_STRINGS = ("string", "variant")


def is_streamed(info: TensorInfo) -> bool:
    """Strings are stored with their lengths first, so they cannot be."""
    return info.nbytes > SMALL and info.dtype_name not in _STRINGS


def sizes_of(infos: Sequence[TensorInfo]) -> Array:
    return np.fromiter(map(attrgetter("nbytes"), infos), np.int64, len(infos))


def batches(infos: Sequence[TensorInfo], traits: Traits) -> Iterator[slice]:
    """Runs of neighbours to read at once. A large tensor is alone in its run."""
    sizes = sizes_of(infos)
    room = max(_BATCH_CHUNKS * traits.chunk_bytes, 0 if traits.is_resident else _BATCH_FROM_FILES)
    return runs_within(np.where(sizes > SMALL, room, sizes + _OVERHEAD), room)


def runs_within(sizes: Array, room: int) -> Iterator[slice]:
    """Runs of neighbours whose sizes add up to no more than `room`, or that are one alone."""
    ends, start = sizes.cumsum(), 0
    while start < len(sizes):
        stop = max(int(ends.searchsorted(ends[start] - sizes[start] + room, "right")), start + 1)
        yield slice(start, stop)
        start = stop


def host_groups(sizes: Sequence[int]) -> Iterator[slice]:
    """Runs of neighbours whose host copies may be alive together."""
    start, total = 0, 0
    for at, size in enumerate(sizes):
        if total and total + size > HOST_COPIES:
            yield slice(start, at)
            start, total = at, 0
        total += size
    yield slice(start, len(sizes))


class ElementStream:
    """Hands out a tensor's elements in runs of any length, reading the tensor once."""

    def __init__(self, chunks: Iterator[Array]) -> None:
        self._chunks = chunks
        self._rest: Array | None = None

    @classmethod
    def of(cls, tensors: Tensors, key: str) -> "ElementStream":
        return cls(tensors.stream(key, tensors.chunk_count(tensors.info(key))))

    def take(self, count: int) -> Iterator[Array]:
        while count:
            flat = next(self._chunks).reshape(-1) if self._rest is None else self._rest
            self._rest = flat[count:] if len(flat) > count else None
            yield flat[:count]
            count -= min(count, len(flat))

    def shaped(self, box: Box) -> Array:
        """The next elements, in the shape of a box that is not empty."""
        runs = list(self.take(region.volume(box)))
        return (runs[0] if len(runs) == 1 else np.concatenate(runs)).reshape(region.shape_of(box))


def keep_freed_memory() -> None:
    """glibc keeps twice the largest block that it has freed. With less, it would give each chunk's arrays
    back to the system, and faulting them in again costs as much as the arithmetic.
    """
    np.empty(_HEAP_KEPT // 2, np.uint8)


@contextmanager
def collector_paused(count: int) -> Iterator[None]:
    """For work that makes an object or two for each of `count` tensors, and no cycle.

    The collector would walk all of them, and the whole heap, again and again as they grow in number.
    """
    pausing = count > _MANY and gc.isenabled()
    try:
        if pausing:
            gc.disable()
        yield
    finally:
        if pausing:
            gc.enable()
