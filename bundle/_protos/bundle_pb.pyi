# Generated from protos/bundle.proto by tools/generate_protos.py. Do not edit.
from collections.abc import Iterable

from google.protobuf.internal import containers
from google.protobuf.message import Message

class Version(Message):
    producer: int
    min_consumer: int
    bad_consumers: containers.RepeatedScalarFieldContainer[int]
    def __init__(self, *, producer: int | None = ..., min_consumer: int | None = ..., bad_consumers: Iterable[int] | None = ...) -> None: ...

class Header(Message):
    num_shards: int
    endianness: int
    version: Version
    step_note: bytes
    compression: bytes
    def __init__(self, *, num_shards: int | None = ..., endianness: int | None = ..., version: Version | None = ..., step_note: bytes | None = ..., compression: bytes | None = ...) -> None: ...

class Compression(Message):
    base_path: str
    base_name: str
    weights_name: str
    file_names: containers.RepeatedScalarFieldContainer[str]
    archived_step: str
    def __init__(self, *, base_path: str | None = ..., base_name: str | None = ..., weights_name: str | None = ..., file_names: Iterable[str] | None = ..., archived_step: str | None = ...) -> None: ...

class Coding(Message):
    chunk_bits: int
    sizes: containers.RepeatedScalarFieldContainer[int]
    stored_crcs: containers.RepeatedScalarFieldContainer[int]
    crcs: containers.RepeatedScalarFieldContainer[int]
    base_key: bytes
    def __init__(self, *, chunk_bits: int | None = ..., sizes: Iterable[int] | None = ..., stored_crcs: Iterable[int] | None = ..., crcs: Iterable[int] | None = ..., base_key: bytes | None = ...) -> None: ...

class Dimension(Message):
    size: int
    def __init__(self, *, size: int | None = ...) -> None: ...

class Shape(Message):
    dim: containers.RepeatedCompositeFieldContainer[Dimension]
    unknown_rank: bool
    def __init__(self, *, dim: Iterable[Dimension] | None = ..., unknown_rank: bool | None = ...) -> None: ...

class Extent(Message):
    start: int
    length: int
    def __init__(self, *, start: int | None = ..., length: int | None = ...) -> None: ...

class Slice(Message):
    extent: containers.RepeatedCompositeFieldContainer[Extent]
    def __init__(self, *, extent: Iterable[Extent] | None = ...) -> None: ...

class Entry(Message):
    dtype: int
    shape: bytes
    shard_id: int
    offset: int
    size: int
    crc32c: int
    slices: containers.RepeatedScalarFieldContainer[bytes]
    block_checksums: bytes
    coding: bytes
    def __init__(self, *, dtype: int | None = ..., shape: bytes | None = ..., shard_id: int | None = ..., offset: int | None = ..., size: int | None = ..., crc32c: int | None = ..., slices: Iterable[bytes] | None = ..., block_checksums: bytes | None = ..., coding: bytes | None = ...) -> None: ...

class V1Tensor(Message):
    name: bytes
    shape: bytes
    dtype: int
    slices: containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, *, name: bytes | None = ..., shape: bytes | None = ..., dtype: int | None = ..., slices: Iterable[bytes] | None = ...) -> None: ...

class V1Header(Message):
    tensors: containers.RepeatedCompositeFieldContainer[V1Tensor]
    version: Version
    def __init__(self, *, tensors: Iterable[V1Tensor] | None = ..., version: Version | None = ...) -> None: ...

class V1Values(Message):
    floats: containers.RepeatedScalarFieldContainer[float]
    doubles: containers.RepeatedScalarFieldContainer[float]
    ints: containers.RepeatedScalarFieldContainer[int]
    strings: containers.RepeatedScalarFieldContainer[bytes]
    complex64_parts: containers.RepeatedScalarFieldContainer[float]
    int64s: containers.RepeatedScalarFieldContainer[int]
    bools: containers.RepeatedScalarFieldContainer[bool]
    complex128_parts: containers.RepeatedScalarFieldContainer[float]
    half_bits: containers.RepeatedScalarFieldContainer[int]
    def __init__(self, *, floats: Iterable[float] | None = ..., doubles: Iterable[float] | None = ..., ints: Iterable[int] | None = ..., strings: Iterable[bytes] | None = ..., complex64_parts: Iterable[float] | None = ..., int64s: Iterable[int] | None = ..., bools: Iterable[bool] | None = ..., complex128_parts: Iterable[float] | None = ..., half_bits: Iterable[int] | None = ...) -> None: ...

class V1Piece(Message):
    values: V1Values
    def __init__(self, *, values: V1Values | None = ...) -> None: ...

class V1Record(Message):
    header: V1Header
    piece: V1Piece
    def __init__(self, *, header: V1Header | None = ..., piece: V1Piece | None = ...) -> None: ...
