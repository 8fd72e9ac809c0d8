"""The one interface behind every reader and every edit.

No check has a default, so an implementation that leaves one out cannot be instantiated.
"""

from abc import ABC, abstractmethod
from bisect import bisect
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, final

import numpy as np

from bundle._core.dtypes import BY_NAME, Array
from bundle._core.errors import BundleError, TensorNotFoundError, UnsupportedError
from bundle._core.region import Box, Shape
from bundle._core.reporting import listed

CHUNK_BYTES = 1 << 20
# Tied tensors share their bytes, so a small file could describe any amount of data.
SHARING_ALLOWANCE, MAX_SHARING = 1 << 30, 100
_MAX_KEYS_COMPARED = 2000

# A key; a box of that tensor, or None for all of it; and an array of that shape to fill, or None.
Request = tuple[str, Box | None, Array | None]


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


class Tree(NamedTuple):
    """Nested state, with a `Leaf` in place of each tensor."""

    root: Any


@dataclass(frozen=True)
class Context:
    """What a checkpoint holds besides its tensors."""

    tree: Tree | None = None  # None for a flat mapping.
    kind: str = "numpy"  # What a flat mapping's tensors load as.
    separator: str = "/"  # Joins the steps of a path into a name, unless the tensors' keys show another.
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

    # A reader may know a quicker way to do these two.

    def read_whole(self, keys: Sequence[str]) -> list[Array]:
        return self.read([(key, None, None) for key in keys])

    def end_to_end(self, keys: Sequence[str]) -> Array:
        """The elements of small tensors of one dtype, in one flat array."""
        return np.concatenate(self.read_whole(keys), axis=None)

    @final
    def infos(self, keys: Sequence[str]) -> list[TensorInfo]:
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
    short = [other for other in neighbours if len(other) < 1000]
    return list(dict.fromkeys(relatives + get_close_matches(key, short)))[:3]
