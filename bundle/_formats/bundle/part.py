"""Fills one data file, and collects the index entries that describe it. All of a bundle's bytes pass here."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial, reduce
from itertools import filterfalse, groupby
from operator import attrgetter, iadd
from typing import Any, NamedTuple

import numpy as np

from bundle._core import dtypes, region
from bundle._core.batching import SMALL, ElementStream
from bundle._core.checksum import CRC32C, crc32c, mask
from bundle._core.dtypes import Array, DType
from bundle._core.errors import SliceError
from bundle._core.parallel import run_all, thread_count
from bundle._core.ragged import Ragged, starts_of
from bundle._core.region import Box, Region, Shape
from bundle._core.tensors import Tensors, distinct
from bundle._core.window import sorted_into
from bundle._formats.bundle import columns, entries, payloads, slice_key, slicing
from bundle._formats.bundle.compression import (
    FILE_ENTRY,
    MIN_ALONE,
    MIN_DELTA,
    Compression,
    Reference,
    is_hidden,
)
from bundle._formats.bundle.compression.bases import BaseTensors
from bundle._formats.bundle.slicing import Slice, Sliced
from bundle._formats.bundle.table import Records
from bundle._protos import bundle_pb as pb
from bundle._state.memory import to_array
from bundle._storage import Location, WriteFile
from bundle._storage.base import Version
from bundle._transfer.appender import Appender, Batch, Values, in_batches, small_bytes
from bundle._transfer.pieces import encode_blocks

_ROWS_AT_ONCE = 4096


class Borrowed(NamedTuple):
    """Another bundle's data file, which must still be of this version at the commit."""

    path: str
    version: Version


class Written(NamedTuple):
    """A finished part. It is small enough to send to whoever commits."""

    path: str
    entries: Records  # In key order.
    borrowed: Sequence[Borrowed] = ()  # Shards 1, 2 and so on.


class Part:
    """A call that is refused for its arguments leaves no trace, so the part can go on.

    What is added is in use until `appender.settle` or `finish` returns.
    """

    def __init__(
        self,
        location: Location,
        file: WriteFile,
        blocks: bool,
        alignment: int = 1,
        threads: int | None = None,
        compression: Compression | None = None,
    ) -> None:
        self.appender = Appender(file, CRC32C, thread_count(threads), blocks)
        self._location, self._file, self._alignment = location, file, alignment
        self._coder, self._base = None, None
        if compression:
            from bundle._formats.bundle.compression.coder import Coder

            self._coder, base = Coder(self.appender, thread_count(threads)), compression.base
            self._base = None if base is None else BaseTensors(lambda: base)
        self._names: set[bytes] = set()
        self._encoded: list[Records] = []
        self._rows: list[tuple[bytes, bytes, int, int, int]] = []  # Name, form, offset, size and CRC.
        self._unusual: dict[bytes, bytes] = {}  # The entries that have more fields than those.
        self._sliced: dict[bytes, Sliced] = {}
        self._empty: dict[str, tuple[DType, Shape]] = {}
        self._twins: dict[bytes, bytes] = {}
        self._borrowed: dict[Borrowed, int] = {}

    def add(self, key: str, tensor: Any) -> None:
        name = self._new_name(key)
        dtype, array = to_array(key, tensor)
        entries.code_of(key, dtype)
        self._write(name, dtype, array.shape, array)

    def add_region(self, key: str, full_shape: Iterable[int], part: Region, tensor: Any) -> None:
        where = slicing.of_region(key, full_shape, part)
        dtype, array = to_array(key, tensor)
        if array.shape != where.array_shape:
            raise SliceError(
                f"tensor {key!r}: the slice {region.describe(where.box)} needs shape {where.array_shape}, "
                f"not {array.shape}"
            )
        self.add_slice(key, dtype, where, array)

    def add_slice(
        self, key: str, dtype: DType, where: Slice, values: Values, against: Reference | None = None
    ) -> bytes:
        """Returns the table key of its entry."""
        entries.code_of(key, dtype)
        if 0 in where.full_shape:  # No slice of it would store anything, so the first one stores it whole.
            if self._empty.get(key) != (dtype, where.full_shape):
                self.add(key, np.empty(where.full_shape, dtype.numpy))
                self._empty[key] = dtype, where.full_shape
            return entries.encode_key(key)
        if name := self._claim(key, dtype, where):
            if self._base:
                against = self._in_base(key, dtype, where.full_shape, where.box)
            self._write(name, dtype, where.shape, values, against=against)
        return name or b""

    def borrow(self, key: str, dtype: DType, where: Slice, file: Borrowed, entry: bytes) -> bytes:
        """As `add_slice`, for values that an earlier entry already describes."""
        name = self._claim(key, dtype, where)
        assert name is not None
        self.refer(name, file, entry)
        return name

    def refer(self, name: bytes, file: Borrowed, entry: bytes) -> None:
        """Puts another bundle's entry under that table key."""
        message = pb.Entry.FromString(entry)
        message.shard_id = self._borrowed.setdefault(file, len(self._borrowed) + 1)
        self._names.add(name)
        self._unusual[name] = message.SerializeToString()

    def uses_base(self, name: bytes) -> bool:
        """Whether any chunk of that compressed entry has been stored as a difference."""
        assert self._coder is not None
        self._coder.drain()
        return bool(pb.Coding.FromString(pb.Entry.FromString(self._unusual[name]).coding).base_key)

    def add_files(self, files: Mapping[str, bytes]) -> None:
        for name, data in files.items():
            values = np.frombuffer(data, np.uint8)
            self._compress(
                FILE_ENTRY + entries.encode_key(name), dtypes.BY_NAME["uint8"], values.shape, values
            )

    def add_tensors(self, tensors: Tensors, keys: Sequence[str]) -> None:
        """Writes the tensors, each in the slices that its info gives."""
        infos = tensors.infos(keys)
        if not any(map(attrgetter("slices"), infos)):
            self._add_whole(tensors, keys)
            return
        for is_sliced, pairs in groupby(zip(keys, infos, strict=True), lambda pair: bool(pair[1].slices)):
            (self._add_sliced if is_sliced else self._add_whole)(tensors, [key for key, _ in pairs])

    def _add_sliced(self, tensors: Tensors, keys: Sequence[str]) -> None:
        for batch in in_batches(tensors, keys):
            for key, info, values in zip(batch.keys, batch.infos, batch.values(), strict=True):
                parts = [slicing.of_region(key, info.shape, spelling) for spelling in info.slices]
                for where, part_values in zip(
                    parts, _cut(tensors, key, values, [p.box for p in parts]), strict=True
                ):
                    self.add_slice(key, dtypes.BY_NAME[info.dtype_name], where, part_values)
                    self.appender.settle()  # The next slice may draw on the same stream.

    def _add_whole(self, tensors: Tensors, keys: Sequence[str]) -> None:
        for batch in in_batches(tensors, keys):
            if not (batch.is_packable and self._add_together(batch)):
                for key, info, values in zip(batch.keys, batch.infos, batch.values(), strict=True):
                    dtype = dtypes.BY_NAME[info.dtype_name]
                    entries.code_of(key, dtype)
                    against = self._in_base(key, dtype, info.shape)
                    self._write(self._new_name(key), dtype, info.shape, values, batch.held, against)

    def _in_base(self, key: str, dtype: DType, shape: Shape, box: Box | None = None) -> Reference | None:
        if not (self._base and self._base.has(key, dtype, shape)):
            return None
        return Reference(entries.encode_key(key), partial(self._base.read, key, box or region.whole(shape)))

    @property
    def has_ties(self) -> bool:
        return bool(self._twins)

    def tensor_keys(self) -> list[str]:
        """The keys of a part that has no slices."""
        return list(
            map(
                entries.decode_key,
                sorted(filterfalse(is_hidden, self._names) if self._coder else self._names),
            )
        )

    def add_twins(self, twins: Mapping[str, str]) -> None:
        """Each key names the bytes, whole or in slices, that this part holds under the key it maps to."""
        for key, first in twins.items():
            self._names.add(name := self._new_name(key))
            self._twins[name] = entries.encode_key(first)

    def _add_together(self, batch: Batch) -> bool:
        """Small tensors, a column at a time. False, with nothing done, unless all are ordinary."""
        infos, numbers = distinct(batch.infos)
        is_plain = all(info.dtype_name in entries.CODES for info in infos) and self._alignment == 1
        if self._coder and max(info.nbytes for info in infos) >= (MIN_DELTA if self._base else MIN_ALONE):
            return False
        if not (is_plain and all(batch.keys) and "".join(batch.keys).isprintable()):
            return False
        names = list(map(str.encode, batch.keys))
        if not self._names.isdisjoint(names):
            return False
        data, sizes = batch.packed(), np.array([info.nbytes for info in infos], np.int64)[numbers]
        starts = starts_of(sizes)
        if self._coder:
            self._coder.pause()
        forms = Ragged.of([entries.encode_form(info.dtype_name, info.shape) for info in infos])[numbers]
        encoded = columns.encode(
            forms, starts + self.appender.offset, sizes, CRC32C.of_runs(data, starts, sizes)
        )
        self.appender.write(data.data)
        self._names.update(names)
        self._encoded.append(Records(Ragged.of(names), encoded))
        return True

    def finish(self, meanwhile: Callable[[], object] | None = None) -> Written:
        """`meanwhile` runs while the file is synced, when the processor would be idle."""
        if self._coder:
            self._coder.drain()
        self.appender.flush()
        self._encode_rows()
        self._unusual.update(zip(self._sliced, map(Sliced.entry, self._sliced.values()), strict=True))
        records = Records.concatenated(
            [*self._encoded, *([Records.of(self._unusual)] if self._unusual else [])]
        )
        if self._twins:
            table = records.as_dict()
            for name, first in self._twins.items():
                table[name] = table[first]
                if first in self._sliced:
                    for part in self._sliced[first].slices:
                        table[slice_key.head(name) + part.key_tail] = table[
                            slice_key.head(first) + part.key_tail
                        ]
            records = Records.of(table)
        run_all([self._file.finish, *filter(None, [meanwhile])], 2)
        return Written(self._location.path, records.sorted(), list(self._borrowed))

    def _new_name(self, key: str, may_be_sliced: bool = False) -> bytes:
        if not isinstance(key, str):
            raise TypeError(f"a key must be a str, not {key!r}")
        try:
            name = entries.encode_key(key)
        except UnicodeEncodeError:
            raise ValueError(f"the key {key!r} is not valid Unicode") from None
        if not name:
            raise ValueError("the key '' is empty; a bundle keeps that one for its header")
        if self._coder and is_hidden(name):
            raise ValueError(f"a compressed bundle keeps the key {key!r} for itself")
        if name in self._names and not (may_be_sliced and name in self._sliced):
            error = SliceError if may_be_sliced or name in self._sliced else ValueError
            raise error(f"the key {key!r} was already added")
        return name

    def _claim(self, key: str, dtype: DType, where: Slice) -> bytes | None:
        """Register a slice, and return the table key for its bytes; None if it has no elements."""
        name = self._new_name(key, may_be_sliced=True)
        sliced = self._sliced.get(name)
        if sliced and (sliced.dtype is not dtype or sliced.shape != where.full_shape):
            raise SliceError(
                f"tensor {key!r}: earlier slices made it {sliced.dtype.name} {sliced.shape}, "
                f"not {dtype.name} {where.full_shape}"
            )
        if sliced and (earlier := sliced.overlapped(where.box)):
            raise SliceError(
                f"tensor {key!r}: the slice {region.describe(where.box)} overlaps {region.describe(earlier)}"
            )
        if where.is_whole:
            return name
        if 0 in where.shape:
            return None
        piece_name = slice_key.head(name) + where.key_tail
        if piece_name in self._names:
            raise ValueError(f"tensor {key!r}: the key of this slice was already added as a tensor's")
        if sliced:
            sliced.add(where)
        else:
            self._sliced[name] = Sliced(dtype, where.full_shape, [where], where.box[0][1])
        self._names.add(name)
        return piece_name

    def _write(
        self,
        name: bytes,
        dtype: DType,
        shape: Shape,
        values: Values,
        held: int = 0,
        against: Reference | None = None,
    ) -> None:
        if self._coder:
            if math.prod(shape) * dtype.itemsize >= (MIN_DELTA if against else MIN_ALONE):
                self._compress(name, dtype, shape, values, against)
                return
            self._coder.pause()
        appender, form = self.appender, entries.encode_form(dtype.name, shape)
        offset = appender.offset
        self._names.add(name)
        if not dtype.itemsize:
            chunks: Iterable[Array] = values if isinstance(values, Iterator) else [values]
            parts, crc = payloads.encode(
                dtype, reduce(iadd, (chunk.reshape(-1).tolist() for chunk in chunks))
            )
            for part in parts:
                appender.write(part)
            self._rows.append((name, form, offset, appender.offset - offset, crc))
        elif type(values) is np.ndarray and values.nbytes <= SMALL:
            appender.write(data := small_bytes(values))
            self._rows.append((name, form, offset, len(data), crc32c(data)))
        else:
            size = region.volume(region.whole(shape)) * dtype.itemsize
            appender.write_tensor(size, values, partial(self._done, name, form, offset, size), held=held)
        if self._alignment > 1:
            appender.write(bytes(-appender.offset % self._alignment))
        if len(self._rows) >= _ROWS_AT_ONCE:
            self._encode_rows()

    def _compress(
        self, name: bytes, dtype: DType, shape: Shape, values: Values, against: Reference | None = None
    ) -> None:
        def done(rest: pb.Entry) -> None:
            self._unusual[name] = entries.encode_form(dtype.name, shape) + rest.SerializeToString()

        assert self._coder is not None
        self._names.add(name)
        self._coder.add(dtype, math.prod(shape) * dtype.itemsize, values, against, done)

    def _done(
        self, name: bytes, form: bytes, offset: int, size: int, crc: int, blocks: Sequence[int]
    ) -> None:
        if blocks:
            rest = pb.Entry(
                offset=offset, size=size, crc32c=mask(crc), block_checksums=encode_blocks(size, blocks)
            )
            self._unusual[name] = form + rest.SerializeToString()
        else:
            self._rows.append((name, form, offset, size, crc))

    def _encode_rows(self) -> None:
        if self._rows:
            (names, forms, *numbers), self._rows = zip(*self._rows, strict=True), []
            encoded = columns.encode(Ragged.of(forms), *np.array(numbers, np.int64))
            self._encoded.append(Records(Ragged.of(names), encoded))


def _cut(tensors: Tensors, key: str, values: Values, boxes: Sequence[Box]) -> Iterator[Values]:
    """Each box of a tensor, in turn and in bounded memory."""
    if not isinstance(values, Iterator):
        return (values[region.index(box)] for box in boxes)
    info = tensors.info(key)
    if region.are_rows_in_order(boxes, info.shape):
        return map(ElementStream(values).take, map(region.volume, boxes))
    return sorted_into(values, info, tensors.chunk_count(info), boxes)
