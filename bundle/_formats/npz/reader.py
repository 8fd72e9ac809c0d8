"""Reads an .npz file. A member that is a pickle is listed, and is never opened."""

import ast
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from bundle._core import dtypes, region
from bundle._core.checksum import CRC32
from bundle._core.dtypes import Array, as_bytes
from bundle._core.errors import UnsupportedTypeError
from bundle._core.region import Shape
from bundle._core.tensors import Request
from bundle._formats.listed import ListedTensors, whole_at
from bundle._formats.npz import MAGIC, MEMBER_SUFFIX
from bundle._formats.records import ArchiveRecord, Cursor
from bundle._formats.zips import Zip, members_of
from bundle._storage import Location
from bundle._transfer.fetcher import Fetcher
from bundle._transfer.pieces import Piece

_MAX_HEADER = 10_000  # NumPy's own limit.


class _Member(NamedTuple):
    record: ArchiveRecord
    header: bytes
    dtype: np.dtype[Any]
    shape: Shape
    is_fortran: bool


class NpzTensors(ListedTensors):
    _max_inflation = 1032  # The most that deflate can give. Masks and sparse arrays come close to it.

    def __init__(self, location: Location) -> None:
        super().__init__(location, file := location.open(), CRC32)
        self._zip: Zip | None = Zip(file, members := members_of(file))
        end = file.read(
            file.size - 22, 22
        )  # A damaged length in the directory can hide the entries after it.
        if end.startswith(b"PK\5\6") and len(members) < int.from_bytes(end[10:12], "little"):
            raise file.damaged("its zip directory lists fewer members than it should")
        self._members: dict[str, _Member] = {}
        for name, record in self._zip.records.items():
            self._zip.offset(record)  # The directory has no checksum, so each name is compared with its copy.
            key = name.removesuffix(MEMBER_SUFFIX)
            try:
                if key == name:
                    raise UnsupportedTypeError("a file that is not an array")
                self._add(key, self._member(record))
            except UnsupportedTypeError as error:
                self._omitted[key] = str(error)
            except (ValueError, SyntaxError, TypeError, LookupError, RecursionError, MemoryError) as error:
                raise file.damaged(f"the header of tensor {key!r} is malformed: {error}") from None

    def _member(self, record: ArchiveRecord) -> _Member:
        start = bytearray(min(record.size - 1, 12 + _MAX_HEADER) if record.size > 1000 else record.size)
        Cursor(self._while_open(self._zip), record).read_into(memoryview(start))
        width = 2 if start[6] == 1 else 4
        end = 8 + width + int.from_bytes(start[8 : 8 + width], "little")
        if not start.startswith(MAGIC) or end > record.size:
            raise ValueError("it is not NumPy's")
        text = start[8 + width : end].decode(errors="replace")
        if end > len(start) or re.search(r"'descr': *(\[|'[|<>]?O)", text):
            raise UnsupportedTypeError("an array of pickled objects or of records")
        fields = ast.literal_eval(re.sub(r"(?<=\d)L\b", "", text))  # Python 2 marked its long integers.
        code, shape = fields["descr"], tuple(fields["shape"])
        dtype = dtypes.BY_NAME["float8_e5m2"].numpy if code == "<f1" else np.dtype(str(code))
        if not region.is_valid_shape(shape) or end + math.prod(shape) * dtype.itemsize != record.size:
            raise ValueError(f"{record.size - end} bytes cannot hold {dtype} {shape}")
        return _Member(
            record, bytes(start[:end]), dtype, shape, bool(fields["fortran_order"]) and len(shape) > 1
        )

    def _add(self, key: str, member: _Member) -> None:
        record, header, stored_as, shape, is_fortran = self._members[key] = member
        try:
            dtype = dtypes.from_numpy(stored_as)
        except UnsupportedTypeError:
            raise UnsupportedTypeError(f"an array of dtype {stored_as}") from None
        size = record.size - len(header)
        if (
            record.deflated
            or is_fortran
            or not (size and dtype.itemsize and dtypes.is_little_endian(stored_as))
        ):
            stored = whole_at(key, dtype, shape, None)
            self._stored[key] = stored._replace(info=replace(stored.info, nbytes=size))
            return
        # The member's CRC covers its header too, which is taken out of it.
        crc = (record.crc or 0) ^ CRC32.join([(CRC32.update(header, 0), len(header)), (0, size)])
        offset = self._while_open(self._zip).offset(record) + len(header)
        self._stored[key] = whole_at(key, dtype, shape, offset, crc=crc)

    def _runs(self, key: str, shapes: Iterator[Shape]) -> Iterator[Array]:
        """Consecutive arrays of the member's values, as they are stored."""
        member = self._members[key]
        cursor = Cursor(self._while_open(self._zip), member.record, f"tensor {key!r}: ")
        cursor.read_into(memoryview(bytearray(len(member.header))))
        for shape in shapes:
            values = np.empty(shape, member.dtype)
            cursor.read_into(as_bytes(values))
            yield values

    def _converted(self, key: str, values: Array) -> Array:
        dtype = self._stored[key].info.dtype
        if values.dtype.kind in "SU":
            return np.array(dtypes.byte_strings(values), dtype).reshape(values.shape)
        return (
            values.view(dtype)
            if values.dtype == dtype and values.flags.c_contiguous
            else values.astype(dtype, order="C")
        )

    def _decode(self, piece: Piece, fetcher: Fetcher) -> Array:
        is_fortran = self._members[piece.key].is_fortran
        self._afford(piece.key, self._members[piece.key].record.size, [piece.file])
        (values,) = self._runs(piece.key, iter([piece.shape[::-1] if is_fortran else piece.shape]))
        return self._converted(piece.key, values.T if is_fortran else values)

    def stream(self, key: str, count: int) -> Iterator[Array]:
        """A deflated member is inflated a chunk at a time."""
        if not self._stored[key].encoded or self._members[key].is_fortran:
            return super().stream(key, count)
        self.check([key])
        shapes = map(region.shape_of, region.chunks(self._stored[key].pieces[0].box, count))
        return (self._converted(key, values) for values in self._runs(key, shapes))

    def verify(self, requests: Sequence[Request]) -> None:
        self.check([key for key, _, _ in requests])
        super().verify([request for request in requests if not self._stored[request[0]].encoded])
        for key in {key for key, _, _ in requests if self._stored[key].encoded}:
            self._while_open(self._zip).verify(self._members[key].record, f"tensor {key!r}: ")

    def close(self) -> None:
        self._files = self._zip = None
