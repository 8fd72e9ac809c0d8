"""The one interface behind every reader and every edit.

No check has a default, so an implementation that leaves one out cannot be instantiated.
"""

import math
import re
from abc import ABC, abstractmethod
from bisect import bisect
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import repeat
from operator import attrgetter
from typing import Any, NamedTuple, Self, TypeVar, final

import numpy as np

from bundle._core import region
from bundle._core.dtypes import BY_NAME, Array, DType, as_bytes, stored_form
from bundle._core.errors import BundleError, TensorNotFoundError, UnsupportedError
from bundle._core.last_answer import keeps_last_answer
from bundle._core.region import Box, Shape
from bundle._core.reporting import listed

CHUNK_BYTES = 1 << 20
# Tied tensors share their bytes, so a small file could describe any amount of data.
SHARING_ALLOWANCE, MAX_SHARING = 1 << 30, 100
_MAX_KEYS_COMPARED = 2000
_SEPARATORS = re.compile(r"[./]")

T = TypeVar("T")
# A key; a box of that tensor, or None for all of it; and an array of that shape to fill, or None.
Request = tuple[str, Box | None, Array | None]
ByteReader = Callable[[int, memoryview], None]  # Fills a buffer from that offset on.


@dataclass(frozen=True, slots=True)
class TensorInfo:
    """What is known of a tensor without reading it."""

    dtype_name: str
    shape: Shape
    nbytes: int
    slices: tuple[tuple[slice, ...], ...] = ()

    @property
    def dtype(self) -> np.dtype[Any]:
        return BY_NAME[self.dtype_name].numpy


@lru_cache(maxsize=4096)
def info_of(dtype: DType, shape: Shape) -> TensorInfo:
    """The info of a whole tensor. For byte strings, `nbytes` is 0."""
    return TensorInfo(dtype.name, shape, math.prod(shape) * dtype.itemsize)


class Tree(NamedTuple):
    """Nested state, with a `Leaf` in place of each tensor."""

    root: Any


@dataclass(frozen=True)
class Context:
    """What a checkpoint holds besides its tensors."""

    tree: Tree | None = None  # None for a flat mapping.
    kind: str = "numpy"  # What a flat mapping's tensors load as.
    separator: str = "/"  # Joins the segments of a path into a name, unless the tensors' keys show another.
    metrics: Mapping[str, float] = field(default_factory=dict)
    metadata: Mapping[str, str] = field(default_factory=dict)  # A safetensors file's own strings.
    has_code: bool = False  # TorchScript methods, which no writer copies.
    home: Any = None  # The location that it was read from, beside which a model's other files lie.
    config: Mapping[str, Any] = field(default_factory=dict)  # What edits have changed in that model's config.
    files: Mapping[str, Any] = field(
        default_factory=dict
    )  # Other files for that model: locations, bytes or tensors.
    folded: tuple[str, ...] = ()  # A hash of each adapter that has been folded into it.
    carried: Mapping[tuple[Any, ...], Any] = field(default_factory=dict)  # A pickle's unopened objects.
    # For a Keras file, the key of the variable at each place by which Keras finds it.
    places: Mapping[str, str] = field(default_factory=dict)
    # For a live object's variables: each one's own name and its role, either of which may be empty.
    # Those of a Keras 3 model are in the order of its `variables`.
    variables: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    earlier_graph: bytes = b""  # The object graph, before an edit dropped any variable from it.
    main_item: str | None = None  # In an orbax step, the only item that holds tensors.
    transient: frozenset[str] = frozenset()  # A pickled module's buffers that its state dict leaves out.


class Traits(NamedTuple):
    chunk_bytes: int = CHUNK_BYTES  # The size of read that suits the storage.
    is_portable: bool = False  # A pickle of it is small, and opens in another process.
    is_resident: bool = False  # A read hands over the caller's own arrays, so streaming would gain nothing.
    versions: frozenset[Hashable] = frozenset()  # Of the checkpoints that it reads from.
    locations: tuple[Any, ...] = ()  # Of those same checkpoints.
    risks: tuple[str, ...] = ()  # Why the edits that made it may have given a wrong result.
    suits_any_thread: bool = True  # False for an accelerator's tensors, whose stream is the caller's.
    device_stream_bytes: int = 0  # If any tensor is on an accelerator, the most that its stream holds.


class Audit(NamedTuple):
    keys: Sequence[str]  # Those that can still be listed.
    problems: Sequence[str] = ()  # Damage that is not one tensor's.
    caveats: Sequence[str] = ()  # What a successful verification leaves unproven.


class Tensors(ABC):
    """Threads may share it. Every method but `find` takes only keys that exist."""

    name: str
    traits: Traits

    @property
    @abstractmethod
    def context(self) -> Context: ...

    @property
    @abstractmethod
    def omitted(self) -> Mapping[str, str]:
        """The path and a description of each value that cannot be read."""

    @abstractmethod
    def keys(self) -> list[str]:
        """A new list, without any key under which the format keeps the context."""

    @abstractmethod
    def find(self, keys: Sequence[str]) -> Sequence[TensorInfo | None]: ...

    @abstractmethod
    def check(self, keys: Sequence[str]) -> None:
        """Raise whatever metadata alone shows would stop these tensors from being read."""

    @abstractmethod
    def read(self, requests: Sequence[Request], as_opened: bool = False) -> list[Array]:
        """The values, verified. Only a user's own lookup is `as_opened`, and heeds `verify=` and `mmap=`."""

    @abstractmethod
    def stream(self, key: str, count: int) -> Iterator[Array]:
        """The tensor's `region.chunks` of `count` elements, in order. Another thread may draw them.

        Damage raises before the last chunk is yielded, so a consumer that commits only after
        the last chunk never commits unverified bytes.
        """

    @abstractmethod
    def verify(self, requests: Sequence[Request]) -> None:
        """Raise the damage that reading these would find, keeping nothing."""

    @abstractmethod
    def audit(self) -> Audit:
        """Check whatever belongs to no one tensor."""

    @abstractmethod
    def identities(self, keys: Sequence[str]) -> Sequence[Hashable]:
        """Equal for tensors that are one and the same, as tied weights are. None says nothing."""

    @abstractmethod
    def close(self) -> None: ...

    @property
    def suits_reading_ahead(self) -> bool:
        """Whether listing the keys, and reading a small tensor that nobody asked for, cost little."""
        return False

    # A reader may know a quicker way to do these.

    def lookup(self, key: str) -> Array:
        """A user's own lookup of one tensor, which may be absent."""
        self.info(key)
        return self.read([(key, None, None)], as_opened=True)[0]

    def read_whole(self, keys: Sequence[str]) -> list[Array]:
        return self.read([(key, None, None) for key in keys])

    def packed(self, keys: Sequence[str]) -> Array:
        """The bytes of small tensors of numbers, end to end, as they lie in this machine's memory."""
        return pack(self.read_whole(keys))

    def take(self, key: str, rows: Array) -> Array:
        """Reads rows of the first axis. `rows` is not empty, and its numbers are distinct and rising."""
        info = self.info(key)
        out, count = np.empty((len(rows), *info.shape[1:]), info.dtype), self.chunk_count(info)
        for box, chunk in zip(
            region.chunks(region.whole(info.shape), count), self.stream(key, count), strict=True
        ):
            span = slice(*rows.searchsorted(box[0]))
            out[span, *region.index(box[1:])] = chunk[rows[span] - box[0][0]]
        return out

    def stream_bytes(self, key: str, size: int) -> Iterator[Array]:
        """As `stream`, for a tensor of numbers, in runs of at most `size` bytes that hold whole elements."""
        chunks = self.stream(key, size // BY_NAME[self.info(key).dtype_name].itemsize)
        return (np.ascontiguousarray(c, c.dtype.newbyteorder("=")).reshape(-1).view(np.uint8) for c in chunks)

    def byte_reader(self, key: str, box: Box) -> ByteReader:
        """Reads the little-endian bytes of a box of numbers in any order, perhaps without verifying them."""
        data = as_bytes(stored_form(self.read([(key, box, None)])[0]))

        def read(offset: int, buffer: memoryview) -> None:
            buffer[:] = data[offset : offset + len(buffer)]

        return read

    @final
    def end_to_end(self, keys: Sequence[str]) -> Array:
        """The elements of small tensors of one dtype, in one flat array."""
        dtype = BY_NAME[self.info(keys[0]).dtype_name]
        if not dtype.itemsize:
            return np.concatenate(self.read_whole(keys), axis=None)
        return self.packed(keys).view(dtype.numpy)

    @final
    def infos(self, keys: Sequence[str]) -> list[TensorInfo]:
        return self._all_found(keys).copy()

    @keeps_last_answer
    def _all_found(self, keys: Sequence[str]) -> list[TensorInfo]:
        found: list[Any] = list(self.find(keys))
        if not all(found):
            raise self.absent(next(key for key, info in zip(keys, found, strict=True) if not info))
        return found

    @final
    def info(self, key: str) -> TensorInfo:
        return self.infos([key])[0]

    @final
    def chunk_count(self, info: TensorInfo) -> int:
        """The elements in a chunk of the size that suits the storage."""
        return self.traits.chunk_bytes // max(BY_NAME[info.dtype_name].itemsize, 4)

    @final
    def absent(self, key: Any) -> BundleError:
        if description := self.omitted.get(key):
            return UnsupportedError(f"{self.name}: {key!r} is {description}, which cannot be read")
        nearest = _nearest(str(key), sorted(self.keys()))
        return TensorNotFoundError(
            f"{self.name} has no tensor {key!r}" + (f"; the nearest: {listed(nearest)}" if nearest else "")
        )

    @final
    def __contains__(self, key: str) -> bool:
        return self.find([key])[0] is not None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def expect_affordable(subject: str, nbytes: int, stored: int, inflation: int = MAX_SHARING) -> None:
    """Bounds what one read is about to allocate by the real size of the files that it reads."""
    if nbytes > SHARING_ALLOWANCE + inflation * stored:
        raise UnsupportedError(
            f"{subject}: this read would make {nbytes} bytes of {stored}, which is past the limit; "
            "read less at once, or into arrays of your own"
        )


def distinct(infos: Sequence[T]) -> tuple[list[T], Array]:
    """Each object once, and for each of `infos` its number among those. Like tensors mostly share one."""
    addresses = np.fromiter(map(id, infos), np.int64, len(infos))
    found, numbers = np.unique(addresses, return_inverse=True)
    examples = np.empty(len(found), np.int64)
    examples[numbers] = np.arange(len(infos))
    return list(map(infos.__getitem__, examples.tolist())), numbers


def pack(arrays: Sequence[Array]) -> Array:
    if not all(dtype.isnative for dtype in set(map(attrgetter("dtype"), arrays))):
        arrays = [array.astype(array.dtype.newbyteorder("=")) for array in arrays]
    try:
        data = b"".join(arrays)  # type: ignore[arg-type]
    except TypeError:  # Some array is not contiguous.
        data = b"".join(map(np.ndarray.tobytes, arrays))
    return np.frombuffer(data, np.uint8)


def views_of(data: Array, starts: Array, infos: Sequence[TensorInfo | None], forms: Array) -> Iterator[Array]:
    """The tensors that start at these bytes. `forms` gives each one's number in `infos`."""
    shapes, kinds = np.empty((2, len(infos)), object)
    for at in np.unique(forms).tolist():
        if info := infos[at]:
            shapes[at], kinds[at] = info.shape, info.dtype
    return map(np.ndarray, shapes[forms].tolist(), kinds[forms].tolist(), repeat(data), starts.tolist())


def delivered(values: Array, out: Array | None) -> Array:
    if out is None:
        return values
    out[...] = values
    return out


def _nearest(key: str, keys: list[str]) -> list[str]:
    from difflib import get_close_matches

    at = bisect(keys, key)
    neighbours = keys[max(0, at - _MAX_KEYS_COMPARED // 2) :][:_MAX_KEYS_COMPARED]
    relatives = [other for other in neighbours if key.startswith(other + "/") or other.startswith(key + "/")]
    relatives += [other for other in neighbours if key in _SEPARATORS.split(other)]
    short = [other for other in neighbours if len(other) < 1000]
    return list(dict.fromkeys(relatives + get_close_matches(key, short)))[:3]
