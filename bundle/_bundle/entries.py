"""The keys and values of an index. Parsers raise ValueError; their callers add the file and tensor."""

import math
from functools import lru_cache
from typing import NamedTuple

from google.protobuf.message import DecodeError

from bundle._bundle import slice_key
from bundle._bundle.slice_key import WHOLE_AXIS, Extents
from bundle._core import dtypes, region
from bundle._core.dtypes import DType
from bundle._core.errors import UnsupportedError, UnsupportedTypeError
from bundle._core.region import Box, Shape
from bundle._core.source import TensorInfo
from bundle._protos import bundle_pb as pb

MALFORMED = (ValueError, DecodeError)
MAX_SHARDS = 1_000_000

# fmt: off
CODES = {
    "float32": 1, "float64": 2, "int32": 3, "uint8": 4, "int16": 5, "int8": 6, "string": 7, "complex64": 8,
    "int64": 9, "bool": 10, "qint8": 11, "quint8": 12, "qint32": 13, "bfloat16": 14, "qint16": 15,
    "quint16": 16, "uint16": 17, "complex128": 18, "float16": 19, "variant": 21, "uint32": 22, "uint64": 23,
    "float8_e5m2": 24, "float8_e4m3fn": 25, "float8_e4m3fnuz": 26, "float8_e4m3b11fnuz": 27,
    "float8_e5m2fnuz": 28, "int4": 29, "uint4": 30, "int2": 31, "uint2": 32, "float4_e2m1fn": 33,
}
TENSORFLOW_JOINS = {
    "float32", "float64", "int32", "uint8", "int16", "int8", "complex64", "int64", "bool", "qint8", "quint8",
    "qint32", "bfloat16", "complex128", "int4", "uint4",
}
# fmt: on
TENSORFLOW_JOINS_UP_TO_RANK = 8
_DTYPES = {code: dtypes.BY_NAME[name] for name, code in CODES.items()}


def encode_key(key: str) -> bytes:
    """Keys are bytes; those that are not UTF-8 pass through str as they do in file names."""
    return key.encode("utf-8", "surrogateescape")


def decode_key(key: bytes) -> str:
    return key.decode("utf-8", "surrogateescape")


def code_of(key: str, dtype: DType) -> int:
    if dtype.name not in CODES:
        raise UnsupportedTypeError(f"tensor {key!r}: a bundle cannot hold dtype {dtype.name}")
    return CODES[dtype.name]


def encode_header(shards: int, big_endian: bool = False) -> bytes:
    header = pb.Header(num_shards=shards, endianness=int(big_endian), version=pb.Version(producer=1))
    return header.SerializeToString()


def check_version(version: pb.Version, where: str) -> None:
    if version.producer < 0 or version.min_consumer > 1 or 1 in version.bad_consumers:
        raise UnsupportedError(
            f"{where}: format version {version.producer} cannot be read by a reader of version 1 "
            f"(min_consumer {version.min_consumer}, bad_consumers {list(version.bad_consumers)[:8]})"
        )


@lru_cache(maxsize=4096)
def encode_shape(shape: Shape) -> bytes:
    return pb.Shape(dim=[pb.Dimension(size=size) for size in shape]).SerializeToString()


def encode_slice(extents: Extents) -> bytes:
    axes = [pb.Extent(start=start, length=None if length < 0 else length) for start, length in extents]
    return pb.Slice(extent=axes).SerializeToString()


class Form(NamedTuple):
    """A dtype and shape, with what follows from them."""

    dtype: DType
    info: TensorInfo  # For byte strings, its nbytes is 0.
    box: Box
    elements: int


@lru_cache(maxsize=4096)
def parse_form(code: int, shape_bytes: bytes) -> Form:
    if code not in _DTYPES:
        raise UnsupportedError(f"its dtype number {code} is unknown to this version")
    message = pb.Shape.FromString(shape_bytes)
    shape = tuple([dimension.size for dimension in message.dim])
    if message.unknown_rank or not region.is_valid_shape(shape):
        raise ValueError(f"its shape {shape[:8]} is impossible")
    dtype, count = _DTYPES[code], math.prod(shape)
    return Form(dtype, TensorInfo(dtype.name, shape, count * dtype.itemsize), region.whole(shape), count)


def check_payload(entry: pb.Entry, form: Form, shards: int) -> None:
    """For an entry that has bytes of its own."""
    if not 0 <= entry.shard_id < shards or entry.offset < 0:
        raise ValueError(f"it lies at byte {entry.offset} of shard {entry.shard_id}, out of {shards}")
    size = entry.size
    if size != form.info.nbytes if form.dtype.itemsize else size < form.elements:
        raise ValueError(f"{size} bytes cannot hold {form.dtype.name} {form.info.shape}")


class StoredSlice(NamedTuple):
    box: Box
    shape: Shape
    key_tail: bytes
    spelling: tuple[slice, ...]


@lru_cache(maxsize=16384)
def parse_slice(data: bytes, shape: Shape) -> StoredSlice:
    axes = pb.Slice.FromString(data).extent
    extents = tuple([(axis.start, axis.length) if axis.HasField("length") else WHOLE_AXIS for axis in axes])
    if len(extents) != len(shape):
        raise ValueError(f"a slice of rank {len(extents)} does not fit its shape {shape}")
    box = tuple(
        [(0, n) if e == WHOLE_AXIS else (e[0], e[0] + e[1]) for e, n in zip(extents, shape, strict=True)]
    )
    if not all(0 <= start <= stop <= size for (start, stop), size in zip(box, shape, strict=True)):
        raise ValueError(f"the slice {region.describe(box)} is outside its shape {shape}")
    spelling = tuple(
        [slice(None) if e == WHOLE_AXIS else slice(*span) for e, span in zip(extents, box, strict=True)]
    )
    return StoredSlice(box, region.shape_of(box), slice_key.tail(extents), spelling)


def check_slice(piece: pb.Entry | None, whole: Form, part: StoredSlice) -> tuple[pb.Entry, Form]:
    if piece is None:
        raise ValueError(f"its slice {region.describe(part.box)} has no entry")
    form = parse_form(piece.dtype, piece.shape)
    if form.dtype is not whole.dtype or form.info.shape != part.shape or piece.slices:
        raise ValueError(
            f"its slice {region.describe(part.box)} is stored as {form.dtype.name} {form.info.shape}"
        )
    return piece, form
