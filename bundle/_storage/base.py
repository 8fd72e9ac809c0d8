"""The seam between the formats and wherever their bytes are kept."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from bundle._core.errors import CorruptError
from bundle._core.reporting import advance

# Changes whenever a name comes to hold other content: the size, a time or tag, and optionally
# a third item that only one machine can compare.
Version = tuple[Any, ...]

_LFS_POINTER = b"version https://git-lfs"
_MAX_LFS_POINTER_SIZE = 1024


class ReadFile(ABC):
    """One version of a file. Threads may share it; it closes when the last reference goes."""

    name: str
    size: int
    version: Version

    @abstractmethod
    def _fill(self, offset: int, buffer: memoryview) -> int:
        """Read at least one byte into `buffer`, or none at the end of the file. Return the count."""

    def mapped(self) -> memoryview | None:
        """The whole file in memory without a copy, where the storage can do that."""
        return None

    def read_into(self, offset: int, buffer: memoryview) -> None:
        while buffer:
            count = self._fill(offset, buffer)
            if not count:
                raise self.damaged(f"cut short at byte {offset}")
            offset += count
            buffer = buffer[count:]

    def read(self, offset: int, size: int) -> bytes:
        self.require(offset, size)
        buffer = bytearray(size)
        self.read_into(offset, memoryview(buffer))
        return bytes(buffer)

    def require(self, offset: int, size: int, subject: str = "") -> None:
        if not 0 <= offset <= offset + size <= self.size:
            raise self.damaged(
                f"{subject}needs bytes {offset} to {offset + size}, but the file has only {self.size}"
            )

    def is_lfs_pointer(self) -> bool:
        start = memoryview(bytearray(len(_LFS_POINTER)))
        if len(start) <= self.size <= _MAX_LFS_POINTER_SIZE:
            self._fill(0, start)
        return start == _LFS_POINTER

    def damaged(self, problem: str) -> CorruptError:
        if self.is_lfs_pointer():
            problem = "this is a Git LFS pointer, not the file itself; run `git lfs pull`"
        return CorruptError(f"{self.name}: {problem}")


class WriteFile(ABC):
    positional = True  # If False, writes must arrive in order, from one thread.

    @abstractmethod
    def write_at(self, offset: int, data: memoryview) -> None: ...

    def reserve(self, offset: int, size: int) -> None:  # noqa: B027
        """A hint that this range is about to be written."""

    @abstractmethod
    def finish(self) -> None:
        """Complete the file. On a store, this is when it appears."""

    @abstractmethod
    def discard(self) -> None:
        """Stop without completing. Never raises, and does nothing after `finish`."""


class Storage(ABC):
    # A file system has renames and locks. A store has neither, but its files appear whole or not at all.
    is_store = False
    read_size = 512 << 10  # Checksummed while it is still in the processor's cache.
    reads_per_job = 8
    min_threads = 1

    @abstractmethod
    def open(self, path: str) -> ReadFile: ...

    @abstractmethod
    def version(self, path: str) -> Version | None:
        """None unless `path` is a file."""

    @abstractmethod
    def names(self, folder: str) -> list[str]:
        """What the folder holds; nothing if it is not a folder."""

    @abstractmethod
    def create(self, path: str, durable: bool) -> WriteFile:
        """On a file system, `path` must be new."""

    @abstractmethod
    def remove(self, path: str) -> None:
        """A missing file is not an error."""

    @abstractmethod
    def clone(self, source: str, target: str, durable: bool) -> bool:
        """Give a file a second name without reading it, or return False if that cannot be done."""

    def rename(self, source: str, target: str) -> None:
        raise NotImplementedError("a store has no rename")

    def make_folder(self, folder: str, durable: bool) -> None:  # noqa: B027
        """Create it, and its parents, unless it exists."""

    def sync_folder(self, folder: str) -> None:  # noqa: B027
        """Make the folder's names survive a power loss."""

    def lock(self, path: str, wait: bool) -> Callable[[], None] | None:
        """Take a lock that dies with the process, and return the function that releases it.

        None means that the lock is held elsewhere, or that the storage has no locks.
        """
        return None

    def split(self, path: str) -> tuple[str, str]:
        folder, _, name = path.rpartition("/")
        return folder, name

    def join(self, folder: str, name: str) -> str:
        return f"{folder.rstrip('/')}/{name}"

    def display(self, path: str) -> str:
        return path


@dataclass(frozen=True)
class Location:
    storage: Storage
    path: str

    def __str__(self) -> str:
        return self.storage.display(self.path)

    def __add__(self, suffix: str) -> "Location":
        return Location(self.storage, self.path + suffix)

    def __truediv__(self, name: str) -> "Location":
        return Location(self.storage, self.storage.join(self.path, name))

    @property
    def name(self) -> str:
        return self.storage.split(self.path)[1]

    @property
    def folder(self) -> "Location":
        return Location(self.storage, self.storage.split(self.path)[0])

    def open(self) -> ReadFile:
        return self.storage.open(self.path)

    def version(self) -> Version | None:
        return self.storage.version(self.path)

    def exists(self) -> bool:
        return self.version() is not None

    def names(self) -> list[str]:
        return self.storage.names(self.path)

    def remove(self) -> None:
        self.storage.remove(self.path)

    @contextmanager
    def creating(self, durable: bool) -> Iterator[WriteFile]:
        file = self.storage.create(self.path, durable)
        try:
            yield file
            file.finish()
        finally:
            file.discard()

    def write(self, data: bytes, durable: bool) -> None:
        with self.creating(durable) as file:
            file.write_at(0, memoryview(data))

    def copy_to(self, target: "Location", durable: bool) -> None:
        """Link or copy on the server where that is possible; otherwise move the bytes."""
        if self.storage == target.storage and self.storage.clone(self.path, target.path, durable):
            return
        source = self.open()
        buffer = memoryview(bytearray(min(source.size, self.storage.read_size) or 1))
        with target.creating(durable) as file:
            for offset in range(0, source.size, len(buffer)):
                chunk = buffer[: source.size - offset]
                source.read_into(offset, chunk)
                file.write_at(offset, chunk)
                advance(len(chunk))
