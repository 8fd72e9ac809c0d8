"""The keys and values of an index. Parsers raise ValueError; their callers add the file and tensor."""

import math
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from google.protobuf.message import DecodeError

from bundle._core import dtypes, region
from bundle._core.dtypes import DType
from bundle._core.errors import UnsupportedError, UnsupportedTypeError
from bundle._core.region import Box, Shape
from bundle._core.tensors import TensorInfo
from bundle._core.tiling import Layout
from bundle._formats.bundle import compression, slice_key
from bundle._formats.bundle.slice_key import WHOLE_AXIS, Extents
from bundle._formats.bundle.table import varint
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


def encode_header(
    shards: int, big_endian: bool = False, step_note: bytes = b"", compression_header: bytes | None = None
) -> bytes:
    version = pb.Version(producer=1, min_consumer=0 if compression_header is None else compression.VERSION)
    header = pb.Header(num_shards=shards, endianness=int(big_endian), version=version, step_note=step_note)
    header.compression = compression_header or b""
    return header.SerializeToString()


def check_version(version: pb.Version, where: str) -> None:
    if version.producer < 0 or version.min_consumer > 1 or 1 in version.bad_consumers:
        raise UnsupportedError(
            f"{where}: format version {version.producer} cannot be read by a reader of version 1 "
            f"(min_consumer {version.min_consumer}, bad_consumers {list(version.bad_consumers)[:8]})"
            + ("; upgrade tensorbundle" if version.min_consumer > compression.VERSION else "")
        )


@lru_cache(maxsize=4096)
def encode_shape(shape: Shape) -> bytes:
    return pb.Shape(dim=[pb.Dimension(size=size) for size in shape]).SerializeToString()


@lru_cache(maxsize=4096)
def encode_form(dtype_name: str, shape: Shape) -> bytes:
    """How an entry begins."""
    return pb.Entry(dtype=CODES[dtype_name], shape=encode_shape(shape)).SerializeToString()


@lru_cache(maxsize=4096)
def _encode_extent(start: int, length: int) -> bytes:
    body = (b"\x08" + varint.encode(start) if start else b"") + (
        b"" if length < 0 else b"\x10" + varint.encode(length)
    )
    return b"\x0a%c%b" % (len(body), body)


def encode_slice(extents: Extents) -> bytes:
    """The slice's bytes, as `pb.Slice` would serialise them."""
    return b"".join([_encode_extent(start, length) for start, length in extents])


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
    """Checks an entry that has bytes of its own."""
    if not 0 <= entry.shard_id < shards or entry.offset < 0:
        raise ValueError(f"it lies at byte {entry.offset} of shard {entry.shard_id}, out of {shards}")
    size = entry.size
    fits = size == form.info.nbytes if form.dtype.itemsize else size >= form.elements
    if not (fits or (entry.coding and size >= 0)):
        raise ValueError(f"{size} bytes cannot hold {form.dtype.name} {form.info.shape}")


class StoredSlice(NamedTuple):
    box: Box
    shape: Shape
    key_tail: bytes
    spelling: tuple[slice, ...]
    extents: Extents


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
    return StoredSlice(box, region.shape_of(box), slice_key.tail(extents), spelling, extents)


class Parent(NamedTuple):
    """The entry of a sliced tensor."""

    form: Form
    info: TensorInfo
    slices: tuple[bytes, ...]
    parts: list[StoredSlice]
    layout: Layout


@lru_cache(maxsize=256)
def parse_parent(code: int, shape_bytes: bytes, slices: tuple[bytes, ...]) -> Parent:
    form = parse_form(code, shape_bytes)
    parts = [parse_slice(data, form.info.shape) for data in slices]
    info = replace(form.info, slices=tuple([part.spelling for part in parts]))
    return Parent(form, info, slices, parts, Layout(info.shape, [part.box for part in parts]))


def parse_piece(value: bytes | None, whole: Form, part: StoredSlice, shards: int) -> pb.Entry:
    """The entry of one slice, checked against its parent's."""
    if value is None:
        raise ValueError(f"its slice {region.describe(part.box)} has no entry")
    entry = pb.Entry.FromString(value)
    form = parse_form(entry.dtype, entry.shape)
    if form.dtype is not whole.dtype or form.info.shape != part.shape or entry.slices:
        raise ValueError(
            f"its slice {region.describe(part.box)} is stored as {form.dtype.name} {form.info.shape}"
        )
    check_payload(entry, form, shards)
    return entry


def slice_keys(key: bytes, value: bytes) -> list[bytes]:
    """The table keys of a tensor's slices, given its own key and entry."""
    try:
        entry = pb.Entry.FromString(value)
        if not entry.slices:
            return []
        parent, head = (
            parse_parent(CODES["uint8"], entry.shape, tuple(entry.slices)),
            slice_key.head(key),
        )
        return [head + part.key_tail for part in parent.parts]
    except MALFORMED:
        return []  # Reported when that tensor is asked for.
