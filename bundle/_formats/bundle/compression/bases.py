"""The base of a delta: where it is, and its bytes."""

import errno
import os
import posixpath
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pkgutil import resolve_name

from bundle._core.dtypes import DType
from bundle._core.errors import CorruptError, MissingBaseError, UnsupportedError
from bundle._core.region import Box, Shape
from bundle._core.tensors import ByteReader, Tensors
from bundle._protos import bundle_pb as pb
from bundle._storage import Location

MAX_CHAIN = 32  # Deltas of deltas. A read goes through all of them, and a circle would never end.
_READERS_KEPT = 2  # One may hold a whole tensor.
_ADVICE = "if it has moved, give its new place with base= or --base"
_OPENER = "bundle._checkpoint.load:as_tensors"  # A base may be anything that a user could open.
_depth = ContextVar("depth", default=0)


def path_between(prefix: Location, base: Location) -> str:
    """The path from a delta's folder to its base. It is empty unless `base_at` would follow it."""
    if prefix.storage.is_store != base.storage.is_store:
        return ""
    if prefix.storage.is_store:
        is_near = _root(prefix) == _root(base)
        return posixpath.relpath(f"/{base}", f"/{prefix.folder}") if is_near else ""
    start, folder = (os.path.realpath(place.folder.path) for place in (prefix, base))
    if os.path.splitdrive(start)[0] != os.path.splitdrive(folder)[0]:
        return ""
    return os.path.relpath(os.path.join(folder, base.name), start).replace(os.sep, "/")


def base_at(prefix: Location, path: str) -> Location | None:
    """A path from a file stays on the delta's own disks, or in its own bucket or host."""
    if not path or path.startswith(("/", "\\")) or "\0" in path or "://" in path or os.path.isabs(path):
        return None
    if not prefix.storage.is_store:
        return prefix.folder / path
    place = prefix.folder
    for name in path.split("/"):
        place = place.folder if name == ".." else place / name
        if _root(place) != _root(prefix):
            return None
    return place


def _root(location: Location) -> list[str]:
    return str(location).split("/")[:3]


class BaseTensors:
    """Threads may share it."""

    def __init__(self, open_it: Callable[[], Tensors]) -> None:
        self._open_it = open_it
        self._tensors: Tensors | None = None
        self._readers: dict[tuple[str, Box], ByteReader] = {}
        self._locks: dict[int, threading.RLock] = {}  # By process, since a fork could inherit one held.

    @classmethod
    def named_in(cls, prefix: Location, header: pb.Compression) -> "BaseTensors":
        def open_it() -> Tensors:
            if not (place := base_at(prefix, header.base_path)):
                problem = f"This delta needs its base, {header.base_name!r}; {_ADVICE}"
                raise MissingBaseError(errno.ENOENT, problem, str(prefix))
            try:
                base: Tensors = resolve_name(_OPENER)(place)
                return base
            except FileNotFoundError:
                problem = f"The base of the delta {prefix} is missing; {_ADVICE}. It was at"
                raise MissingBaseError(errno.ENOENT, problem, str(place)) from None

        return cls(open_it)

    @property
    def _lock(self) -> threading.RLock:
        return self._locks.setdefault(os.getpid(), threading.RLock())

    @property
    def tensors(self) -> Tensors:
        with self._lock:
            if self._tensors is None:
                self._tensors = self._open_it()
            return self._tensors

    def has(self, key: str, dtype: DType, shape: Shape) -> bool:
        (info,) = self.tensors.find([key])
        return info is not None and (info.dtype_name, info.shape) == (dtype.name, shape)

    def expect(self, key: str, dtype: DType, shape: Shape, delta: str) -> None:
        if not self.has(key, dtype, shape):
            raise CorruptError(
                f"{delta} was stored against a {dtype.name} tensor {key!r} of shape {shape}, which "
                f"{self.tensors.name} lacks; that is the wrong base, or it has changed"
            )

    def read(self, key: str, box: Box, offset: int, buffer: memoryview) -> None:
        with _one_deeper(self.tensors.name):
            with self._lock:
                if (reader := self._readers.get((key, box))) is None:
                    for oldest in list(self._readers)[: 1 - _READERS_KEPT]:
                        del self._readers[oldest]
                    reader = self._readers[key, box] = self.tensors.byte_reader(key, box)
            reader(offset, buffer)


@contextmanager
def _one_deeper(name: str) -> Iterator[None]:
    if _depth.get() >= MAX_CHAIN:
        raise UnsupportedError(f"{name} lies in a circle of deltas, or in a chain of more than {MAX_CHAIN}")
    token = _depth.set(_depth.get() + 1)
    try:
        yield
    finally:
        _depth.reset(token)
