"""Fills one data file, and collects the index entries that describe it."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, islice
from typing import Any

import numpy as np

from bundle._bundle import bulk, entries, payloads, slice_key
from bundle._bundle.index import data_file
from bundle._bundle.slice_key import WHOLE_AXIS, Extents
from bundle._core import dtypes, region
from bundle._core.checksum import CRC32C, mask
from bundle._core.dtypes import Array, DType
from bundle._core.errors import SliceError
from bundle._core.parallel import thread_count
from bundle._core.region import Box, Region, Shape
from bundle._core.source import Source
from bundle._core.tiling import Tiling
from bundle._protos import bundle_pb as pb
from bundle._state.memory import to_array
from bundle._storage import Location, WriteFile
from bundle._storage.staging import fresh_name
from bundle._table import build_table
from bundle._transfer.appender import Appender, in_batches


@dataclass
class _Sliced:
    dtype: DType
    shape: Shape
    slices: list[bytes] = field(default_factory=list)
    tiling: Tiling = field(default_factory=Tiling)


class Part:
    """A call that is refused for its arguments leaves no trace, so the part can go on."""

    def __init__(self, file: WriteFile, alignment: int = 1, threads: int | None = None) -> None:
        self.appender = Appender(file, CRC32C, thread_count(threads))
        self._alignment = alignment
        self._entries: dict[bytes, bytes] = {}
        self._sliced: dict[bytes, _Sliced] = {}
        self._empty: dict[str, tuple[DType, Shape]] = {}

    def add(self, key: str, tensor: Any) -> None:
        name = self._new_name(key)
        dtype, array = to_array(key, tensor)
        self._write(name, entries.code_of(key, dtype), dtype, array)

    def add_slice(self, key: str, full_shape: Iterable[int], part: Region, tensor: Any) -> None:
        shape = tuple(map(operator.index, full_shape))
        if not region.is_valid_shape(shape):
            raise SliceError(f"tensor {key!r}: the shape {shape} is impossible")
        dtype, array = to_array(key, tensor)
        code = entries.code_of(key, dtype)
        box, expected = region.resolve(part, shape, key)
        if array.shape != expected:
            raise SliceError(
                f"tensor {key!r}: the slice {region.describe(box)} needs shape {expected}, not {array.shape}"
            )
        if 0 in shape:  # No slice of it would store anything, so the first one stores it whole.
            if self._empty.get(key) != (dtype, shape):
                self.add(key, np.empty(shape, dtype.numpy))
                self._empty[key] = dtype, shape
            return
        axes = zip(region.terms(part, len(shape), key), box, strict=True)
        extents = tuple(WHOLE_AXIS if term == slice(None) else (a, b - a) for term, (a, b) in axes)
        if name := self._claim(key, dtype, shape, box, extents):
            self._write(name, code, dtype, array.reshape(region.shape_of(box)))

    def add_box(self, key: str, shape: Shape, box: Box, tensor: Any) -> None:
        self.add_slice(key, shape, _spelling(box, shape), tensor)

    def add_stream(self, key: str, dtype: DType, shape: Shape, box: Box, chunks: Iterable[Array]) -> None:
        """A slice of a numeric tensor, from its elements in row-major order."""
        extents = tuple(
            WHOLE_AXIS if (a, b) == (0, n) else (a, b - a) for (a, b), n in zip(box, shape, strict=True)
        )
        if name := self._claim(key, dtype, shape, box, extents):
            offset, size = self.appender.offset, region.volume(box) * dtype.itemsize
            crc = self.appender.write_stream(size, chunks)
            self._record(name, entries.code_of(key, dtype), region.shape_of(box), offset, size, crc)

    def add_source(self, source: Source, keys: Sequence[str]) -> None:
        """Whole tensors, for a part with no alignment. The source is in use until `index` returns."""
        for is_small, items in groupby(in_batches(source, keys), bulk.is_small):
            while is_small and (batch := list(islice(items, 1000))):
                if len(batch) < bulk.MIN_COUNT or not self._add_in_bulk(*zip(*batch, strict=True)):
                    self._add_each(source, batch)
            self._add_each(source, items)

    def _add_in_bulk(self, keys: Sequence[str], arrays: Sequence[Array]) -> bool:
        """False, with nothing done, unless every key is new and ordinary."""
        if not all(keys) or not "".join(keys).isprintable():
            return False
        names = list(map(str.encode, keys))
        if not self._entries.keys().isdisjoint(names):
            return False
        data, values = bulk.encode_small(arrays, self.appender.offset)
        self.appender.write(data)
        self._entries.update(zip(names, values, strict=True))
        return True

    def _add_each(self, source: Source, items: Iterable[tuple[str, Array | None]]) -> None:
        for key, array in items:
            name = self._new_name(key)
            if array is None:
                info = source.info(key)
                dtype, shape, size = dtypes.BY_NAME[info.dtype_name], info.shape, info.nbytes
            else:
                dtype, shape, size = dtypes.from_numpy(array.dtype), array.shape, array.nbytes
            code = entries.code_of(key, dtype)
            if array is not None and not dtype.itemsize:
                self._write(name, code, dtype, array)
                continue
            self._entries[name] = b""
            done = partial(self._record, name, code, shape, self.appender.offset, size)
            self.appender.write_tensor(source, key, array, done)

    def index(self, shards: int = 1) -> bytes:
        """Complete the data, and return an index in which this file is the first of `shards`."""
        self.appender.flush()
        self._entries[b""] = entries.encode_header(shards)
        for name, sliced in self._sliced.items():
            shape = entries.encode_shape(sliced.shape)
            parent = pb.Entry(dtype=entries.CODES[sliced.dtype.name], shape=shape, slices=sliced.slices)
            self._entries[name] = parent.SerializeToString()
        return build_table(self._entries)

    def _new_name(self, key: str, may_be_sliced: bool = False) -> bytes:
        if not isinstance(key, str):
            raise TypeError(f"a key must be a str, not {key!r}")
        try:
            name = entries.encode_key(key)
        except UnicodeEncodeError:
            raise ValueError(f"the key {key!r} is not valid Unicode") from None
        if not name:
            raise ValueError("the key '' is empty; a bundle keeps that one for its header")
        if name in self._entries and not (may_be_sliced and name in self._sliced):
            error = SliceError if may_be_sliced or name in self._sliced else ValueError
            raise error(f"the key {key!r} was already added")
        return name

    def _claim(self, key: str, dtype: DType, shape: Shape, box: Box, extents: Extents) -> bytes | None:
        """Register a slice, and return the table key for its bytes; None if it has no elements."""
        name = self._new_name(key, may_be_sliced=True)
        sliced = self._sliced.get(name) or _Sliced(dtype, shape)
        if (sliced.dtype, sliced.shape) != (dtype, shape):
            raise SliceError(
                f"tensor {key!r}: earlier slices made it {sliced.dtype.name} {sliced.shape}, "
                f"not {dtype.name} {shape}"
            )
        if met := sliced.tiling.meeting(box):
            earlier = region.describe(sliced.tiling.boxes[met[0][0]])
            raise SliceError(f"tensor {key!r}: the slice {region.describe(box)} overlaps {earlier}")
        if box == region.whole(shape):
            return name
        if not region.volume(box):
            return None
        piece_name = slice_key.head(name) + slice_key.tail(extents)
        if piece_name in self._entries:
            raise ValueError(f"tensor {key!r}: the key of this slice was already added as a tensor's")
        self._sliced[name], self._entries[name] = sliced, b""
        sliced.tiling.add(box)
        sliced.slices.append(entries.encode_slice(extents))
        return piece_name

    def _write(self, name: bytes, code: int, dtype: DType, array: Array) -> None:
        appender = self.appender
        offset = appender.offset
        if dtype.itemsize:
            crc = appender.write_array(array)
        else:
            parts, crc = payloads.encode(dtype, array.reshape(-1).tolist())
            for part in parts:
                appender.write(part)
        self._record(name, code, array.shape, offset, appender.offset - offset, crc)
        if self._alignment > 1:
            appender.write(bytes(-appender.offset % self._alignment))

    def _record(self, name: bytes, code: int, shape: Shape, offset: int, size: int, crc: int) -> None:
        entry = pb.Entry(
            dtype=code, shape=entries.encode_shape(shape), offset=offset, size=size, crc32c=mask(crc)
        )
        self._entries[name] = entry.SerializeToString()


def _spelling(box: Box, shape: Shape) -> tuple[slice, ...]:
    return tuple(
        slice(None) if span == (0, size) else slice(*span) for span, size in zip(box, shape, strict=True)
    )


@contextmanager
def staged_part(lease: Location, durable: bool) -> Iterator[tuple[Part, Location]]:
    """A part and its prefix, under the lease of whoever will merge it. Any process may write one."""
    prefix = fresh_name(lease)
    with data_file(prefix, 0, 1).creating(durable) as file:
        part = Part(file)
        yield part, prefix
        index = part.index()
    (prefix + ".index").write(index, durable=False)  # The merge reads it, but does not keep it.
