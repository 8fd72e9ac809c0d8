"""The one interface behind every reader and every edit."""

from abc import abstractmethod
from bisect import bisect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from bundle._core import region as regions
from bundle._core.dtypes import BY_NAME, Array
from bundle._core.errors import TensorNotFoundError, UnsupportedError
from bundle._core.region import Box, Region, Shape
from bundle._core.reporting import some

_MAX_KEYS_COMPARED = 2000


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
    omitted: Mapping[str, str] = field(default_factory=dict)  # Path to description, of unreadable values.
    metadata: Mapping[str, str] = field(default_factory=dict)  # A safetensors file's own strings.
    has_code: bool = False  # TorchScript methods, which no writer copies.


class Source(Mapping[str, Array]):
    """A read-only mapping of key to tensor, which reads only what it is asked for.

    Names with an underscore are shared inside the package and are not public.
    """

    _name: str
    _chunk_bytes = 1 << 20
    _has_location = True  # Whether a pickle of it is small, and opens in another process.

    # A Mapping's equality would read every tensor.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    @abstractmethod
    def _find(self, key: str) -> TensorInfo | None: ...

    @abstractmethod
    def _read(self, key: str, box: Box, out: Array | None) -> Array:
        """The values in `box`. `out`, if given, has the box's shape and the tensor's dtype."""

    def _load_context(self) -> Context:
        return Context()

    @cached_property
    def _context(self) -> Context:
        return self._load_context()

    def _tensor_keys(self) -> list[str]:
        """The keys, less any under which the format keeps the context."""
        return list(self)

    def _dtype_names(self, keys: Sequence[str]) -> Iterable[tuple[str, str]]:
        return ((key, self.info(key).dtype_name) for key in keys)

    def _read_all(self, keys: Sequence[str]) -> dict[str, Array]:
        return {key: self[key] for key in keys}

    def _chunks(self, key: str, count: int) -> Iterator[Array]:
        """The tensor's `region.blocks` of `count` elements, in order.

        Damage raises before the last chunk is yielded, so a consumer that commits only after
        the last chunk never commits unverified bytes.
        """
        array = self[key]
        for block in regions.blocks(regions.whole(array.shape), count):
            yield array[regions.index(block)]

    def _chunk_count(self, key: str) -> int:
        """The elements in a chunk of the size that suits the storage."""
        return self._chunk_bytes // max(BY_NAME[self.info(key).dtype_name].itemsize, 4)

    def _check(self, keys: Sequence[str]) -> None:
        """Raise whatever metadata alone shows would stop these tensors from being read."""

    def _verify(self, key: str, box: Box) -> None:
        """Raise whatever reading `box` would raise, keeping nothing."""
        for _ in self._chunks(key, self._chunk_count(key)):
            pass

    def _salvage(self) -> tuple[list[str], list[str]]:
        """The keys that can still be listed, and the damage that hides any others."""
        return list(self), []

    def _caveats(self) -> list[str]:
        """What a successful verification leaves unproven."""
        return []

    def _unreadable(self) -> Mapping[str, str]:
        """`Context.omitted`. A format that omits nothing answers without reading data."""
        return self._context.omitted

    def info(self, key: str) -> TensorInfo:
        """The tensor's dtype, shape, size and stored slices. Reads no tensor data."""
        found = self._find(key) if isinstance(key, str) else None
        if found is not None:
            return found
        if description := self._unreadable().get(key):
            raise UnsupportedError(f"{self._name}: {key!r} is {description}, which cannot be read")
        nearest = _nearest(str(key), sorted(self))
        raise TensorNotFoundError(
            f"{self._name} has no tensor {key!r}" + (f"; the nearest: {some(nearest)}" if nearest else "")
        )

    def lookup(self, key: str, out: Array | None = None) -> Array:
        """The whole tensor, in `out` if that is given."""
        info = self.info(key)
        _check_out(key, out, info, info.shape)
        return self._read(key, regions.whole(info.shape), out)

    def lookup_slice(self, key: str, region: Region, out: Array | None = None) -> Array:
        """A region of the tensor, such as `np.s_[0:4, :]`, however the tensor was sliced."""
        info = self.info(key)
        box, shape = regions.resolve(region, info.shape, key)
        _check_out(key, out, info, shape)
        if out is None:
            return self._read(key, box, None).reshape(shape)
        self._read(key, box, out.reshape(regions.shape_of(box)))  # Adding axes of size 1 never copies.
        return out

    def __getitem__(self, key: str) -> Array:
        return self.lookup(key)

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and self._find(key) is not None

    def get(self, key: str, default: Any = None) -> Any:
        return self.lookup(key) if key in self else default

    def close(self) -> None:
        """Release the files. Arrays that were read stay valid."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._name!r}>"


def delivered(values: Array, out: Array | None) -> Array:
    if out is None:
        return values
    out[...] = values
    return out


def _check_out(key: str, out: Array | None, info: TensorInfo, shape: Shape) -> None:
    if out is None:
        return
    if not isinstance(out, np.ndarray):
        raise TypeError(f"tensor {key!r}: out must be a NumPy array, not {type(out).__name__}")
    if out.shape != shape or out.dtype != info.dtype:
        raise ValueError(f"tensor {key!r}: out must be {info.dtype} {shape}, not {out.dtype} {out.shape}")
    if not out.flags.writeable:
        raise ValueError(f"tensor {key!r}: out is read-only")


def _nearest(key: str, keys: list[str]) -> list[str]:
    from difflib import get_close_matches

    at = bisect(keys, key)
    neighbours = keys[max(0, at - _MAX_KEYS_COMPARED // 2) :][:_MAX_KEYS_COMPARED]
    relatives = [other for other in neighbours if key.startswith(other + "/") or other.startswith(key + "/")]
    short = [other for other in neighbours if len(other) < 1000]
    return list(dict.fromkeys(relatives + get_close_matches(key, short)))[:3]
