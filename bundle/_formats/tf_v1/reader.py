"""V1 checkpoints: tables whose values are protobufs that hold the numbers themselves.

The empty key lists the tensors and their slices. Every other key is a slice key, even for a whole
tensor. The tables' block checksums cover all of the data.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bundle._core import region
from bundle._core.checksum import CRC32C
from bundle._core.dtypes import Array
from bundle._core.errors import CorruptError, UnsupportedError
from bundle._core.tensors import Audit, Context, TensorInfo
from bundle._core.tiling import Layout
from bundle._formats.bundle import entries, slice_key
from bundle._formats.bundle.entries import MALFORMED, Form
from bundle._formats.bundle.table import Table
from bundle._formats.tf_v1 import V1_SHARD
from bundle._protos import bundle_pb as pb
from bundle._storage import Location, ReadFile
from bundle._transfer.fetcher import Fetcher
from bundle._transfer.open_files import OpenFiles
from bundle._transfer.pieces import Piece
from bundle._transfer.stored import Stored, StoredTensors

# The field that holds a dtype's values, and the type of that field. The other integers use `ints`.
_FIELDS = {
    "float32": ("floats", "float32"),
    "float64": ("doubles", "float64"),
    "string": ("strings", "object"),
    "complex64": ("complex64_parts", "float32"),
    "int64": ("int64s", "int64"),
    "bool": ("bools", "bool"),
    "complex128": ("complex128_parts", "float64"),
    "float16": ("half_bits", "int32"),
}


class V1Tensors(StoredTensors):
    """`location` is the file, or any one of its shards. A piece's file is (shard, table key)."""

    def __init__(self, location: Location) -> None:
        first = location.open()
        super().__init__(location, first.version, CRC32C)
        shards = [location]
        if match := V1_SHARD.fullmatch(location.name):
            count = match["count"]
            shards = [
                location.folder / f"{match['prefix']}-{n:05d}-of-{count}" for n in range(int(count))
            ] or shards
        self._files: OpenFiles | None = OpenFiles(location, first, shards.__getitem__)
        self._tensors: dict[str, tuple[Form, list[Piece], list[tuple[slice, ...]]]] = {}
        for shard in range(len(shards)):
            self._read_header(shard)
        self._tensors = dict(sorted(self._tensors.items(), key=lambda item: entries.encode_key(item[0])))

    def _read_header(self, shard: int) -> None:
        file = self._file((shard, b""))
        try:
            record = pb.V1Record.FromString(Table(file, cache=False).get(b"") or b"")
            if not record.HasField("header"):
                raise ValueError(
                    "it lists no tensors; if it is a bundle's index, its name must end in .index"
                )
            entries.check_version(record.header.version, file.name)
            for tensor in record.header.tensors:
                key, form = entries.decode_key(tensor.name), entries.parse_form(tensor.dtype, tensor.shape)
                known, pieces, spellings = self._tensors.setdefault(key, (form, [], []))
                if known != form:
                    raise ValueError(f"tensor {key!r} has another dtype or shape in another shard")
                for data in tensor.slices:
                    part = entries.parse_slice(data, form.info.shape)
                    where = shard, slice_key.head(tensor.name) + part.key_tail
                    pieces.append(Piece(where, 0, 0, None, key, form.dtype, part.box, part.shape))
                    spellings.append(part.spelling)
        except MALFORMED as error:
            raise file.damaged(f"not a V1 checkpoint: {error}") from None

    def close(self) -> None:
        self._files = None

    def keys(self) -> list[str]:
        return list(self._tensors)

    @property
    def context(self) -> Context:
        return Context()

    @property
    def omitted(self) -> Mapping[str, str]:
        return {}

    def audit(self) -> Audit:
        return Audit(self.keys())

    def _file(self, file_id: Any) -> ReadFile:
        return self._while_open(self._files)[file_id[0]]

    def find(self, keys: Sequence[str]) -> list[TensorInfo | None]:
        return [self._stored(key).info if key in self._tensors else None for key in keys]

    def _locate(self, keys: Sequence[str]) -> list[Stored]:
        return list(map(self._stored, keys))

    def _stored(self, key: str) -> Stored:
        form, pieces, spellings = self._tensors[key]
        if (boxes := [piece.box for piece in pieces]) == [form.box]:
            return Stored(form.info, pieces, None, True)
        info = dataclasses.replace(form.info, slices=tuple(spellings))
        return Stored(info, pieces, Layout(info.shape, boxes), True)

    def _decode(self, piece: Piece, fetcher: Fetcher) -> Array:
        dtype, file = piece.dtype, self._file(piece.file)
        if dtype.name not in _FIELDS and (
            dtype.family != "integer" or dtype.from_ml_dtypes or dtype.itemsize > 4
        ):
            raise UnsupportedError(f"{file.name}: tensor {piece.key!r}: the V1 format has no {dtype.name}")
        field, stored_as = _FIELDS.get(dtype.name, ("ints", "int32"))
        try:
            value = Table(file, cache=False).get(piece.file[1])
            if value is None:
                raise ValueError(f"its slice {region.describe(piece.box)} is missing")
            numbers = getattr(pb.V1Record.FromString(value).piece.values, field)
            values = np.fromiter(numbers, stored_as, len(numbers))
            if dtype.name == "float16":
                values = values.astype(np.uint16)
            values = (
                values.view(dtype.numpy)
                if dtype.family in ("float", "complex")
                else values.astype(dtype.numpy)
            )
            return values.reshape(piece.shape)
        except (*MALFORMED, CorruptError) as error:
            problem = str(error).removeprefix(f"{file.name}: ")
            raise file.damaged(f"tensor {piece.key!r}: {problem}") from None
