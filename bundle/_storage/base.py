"""The seam between the formats and wherever their bytes are kept."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

from bundle._core.errors import ConflictError, CorruptError, ShortFileError
from bundle._core.parallel import stop_if_cancelled, thread_count
from bundle._core.reporting import advance

# Changes whenever a name comes to hold other content: the size, a time or tag, and optionally
# a third item that only one machine can compare.
Version = tuple[Any, ...]
Access = tuple[int, int]  # A file's mode and group.

_LFS_POINTER = b"version https://git-lfs"
_MAX_LFS_POINTER_SIZE = 1024


class Listing(NamedTuple):
    names: list[str]
    versions: Mapping[str, Version] = {}  # Where listing a folder tells them at no further cost.


def names_containing(names: Iterable[str], text: str) -> list[str]:
    """Searches a folder's names as one string, so that thousands of kept steps add little to a save."""
    joined, found, end = "\0".join(names), [], -1
    while (at := joined.find(text, end + 1)) >= 0:
        end = joined.find("\0", at) % (len(joined) + 1)
        found.append(joined[joined.rfind("\0", 0, at) + 1 : end])
    return found


class ReadFile(ABC):
    """One version of a file. Threads may share it; it closes when the last reference goes."""

    name: str
    size: int
    version: Version
    checks_itself = False  # Whether each read is verified, so that its pieces need no checksums.

    def release(self) -> None:  # noqa: B027
        """Gives up its descriptor, if it has one. It is not read again."""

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

    def read_each_into(self, offsets: Sequence[int], buffers: Sequence[memoryview]) -> None:
        for offset, buffer in zip(offsets, buffers, strict=True):
            self.read_into(offset, buffer)

    def read_small(self, offset: int, size: int) -> bytes:
        """Does what `read` does, with less overhead for each call."""
        return self.read(offset, size)

    def require(self, offset: int, size: int, subject: str = "") -> None:
        if not 0 <= offset <= offset + size <= self.size:
            raise self.damaged(
                f"{subject}needs bytes {offset} to {offset + size}, but the file has only {self.size}",
                ShortFileError,
            )

    def is_lfs_pointer(self) -> bool:
        start = memoryview(bytearray(len(_LFS_POINTER)))
        if len(start) <= self.size <= _MAX_LFS_POINTER_SIZE:
            self._fill(0, start)
        return start == _LFS_POINTER

    def damaged(self, problem: str, kind: type[CorruptError] = CorruptError) -> CorruptError:
        if self.is_lfs_pointer():
            problem = "this is a Git LFS pointer, not the file itself; run `git lfs pull`"
        return kind(f"{self.name}: {problem}")


class WriteFile(ABC):
    positional = True  # If False, writes must arrive in order, from one thread.
    version: Version | None = None  # Set by `finish`, if the storage tells it.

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
    max_gap = 16 << 10  # Neighbours this close are read in one call.
    max_open = 8  # Files that a reader keeps open.

    @property
    def threads(self) -> int:
        return max(thread_count(), self.min_threads)

    @property
    def keeps_open_files(self) -> bool:
        """Whether a file that is open can still be read after it is replaced."""
        return not self.is_store

    @property
    def has_links(self) -> bool:
        """Whether a clone takes no space."""
        return not self.is_store

    @abstractmethod
    def open(self, path: str) -> ReadFile: ...

    def open_with_tail(self, path: str, size: int) -> ReadFile:
        """Opens a file whose last bytes are about to be read."""
        return self.open(path)

    @abstractmethod
    def version(self, path: str) -> Version | None:
        """A value that changes when the file does, or None if `path` is no file."""

    @abstractmethod
    def names(self, folder: str) -> list[str]:
        """What the folder holds; nothing if it is not a folder."""

    is_listable = True  # Whether an empty listing shows that a folder is empty.

    def listing(self, folder: str) -> Listing:
        """The folder as it is now."""
        return Listing(self.names(folder))

    @abstractmethod
    def create(self, path: str, durable: bool) -> WriteFile:
        """On a file system, `path` must be new."""

    @abstractmethod
    def remove(self, path: str) -> None:
        """A missing file is not an error."""

    @abstractmethod
    def clone(self, source: str, target: str, durable: bool) -> bool:
        """Give a file a second name without reading it, or return False if that cannot be done."""

    def modified(self, path: str) -> float:
        """When the file last changed, or 0 if that is unknown."""
        return 0

    # What only a store is asked. One that cannot make a request conditional looks first, under a guard.

    def guard(self, path: str) -> AbstractContextManager[None]:
        """Keeps other writers from the file for a moment."""
        return nullcontext()

    def create_if(self, path: str, expected: Version | None) -> WriteFile:
        """Its `finish` raises ConflictError unless that version is there; or nothing, for None."""
        raise NotImplementedError

    def clone_if_absent(self, source: str, target: str) -> Version | None:
        """The copy's version, or None if it cannot be made without reading the file."""
        with self.guard(target):
            Location(self, target).expect(None)
            return self.version(target) if self.clone(source, target, True) else None

    def remove_if(self, path: str, expected: Version) -> bool:
        """Removes that version of the file. Returns False if another version is there, which stays."""
        with self.guard(path):
            if self.version(path) not in (None, expected):
                return False
            self.remove(path)
        return True

    # What only a file system is asked.

    def rename(self, source: str, target: str) -> None:
        raise NotImplementedError("a store has no rename")

    def make_folder(self, folder: str, durable: bool) -> None:  # noqa: B027
        """Create it, and its parents, unless it exists."""

    def sync_folder(self, folder: str) -> None:  # noqa: B027
        """Make the folder's names survive a power loss."""

    def evict(self, path: str) -> None:  # noqa: B027
        """Drop a file from the system's cache, so that the next read shows what the disk holds."""

    def is_folder(self, path: str) -> bool:
        return False

    def access(self, path: str) -> Access | None:
        return None

    def grant(self, path: str, access: Access) -> None:  # noqa: B027
        """Sets permissions, as far as the file system and this user's rights allow."""

    def lock_domain(self, folder: str) -> str:
        """Eight hexadecimal digits, equal for two processes only if each sees the other's locks there."""
        return "00000001"

    def lock(self, path: str) -> Callable[[], None] | None:
        """Create a file with a lock that dies with the process. Return what removes it; None if no locks."""
        return None

    def probe(self, path: str) -> Callable[[], None] | None:
        """It is None if the file's lock may be held. Otherwise nobody gets it until the result is called."""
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

    def listing(self) -> Listing:
        return self.storage.listing(self.path)

    def is_same_file(self, other: "Location") -> bool:
        if self.storage.is_store or other.storage.is_store:  # There, equal versions mean only equal bytes.
            return self == other
        return self.version() == other.version()

    def expect(self, version: Version | None) -> None:
        if self.version() != version:
            raise conflict(self)

    def remove(self) -> None:
        self.storage.remove(self.path)

    def write(self, data: bytes, durable: bool) -> None:
        with finishing(self.storage.create(self.path, durable)) as file:
            file.write_at(0, memoryview(data))

    def copy_to(self, file: WriteFile) -> None:
        """Write all of this file's bytes to another, and finish that."""
        with finishing(file):
            source = self.open()
            buffer = memoryview(bytearray(min(source.size, self.storage.read_size) or 1))
            for offset in range(0, source.size, len(buffer)):
                stop_if_cancelled()
                chunk = buffer[: source.size - offset]
                source.read_into(offset, chunk)
                file.write_at(offset, chunk)
                advance(len(chunk))


@contextmanager
def finishing(file: WriteFile) -> Iterator[WriteFile]:
    try:
        yield file
        file.finish()
    finally:
        file.discard()


def conflict(location: Location) -> ConflictError:
    return ConflictError(
        f"another writer changed {location} during this save, which is dropped; a checkpoint takes one "
        "writer at a time"
    )


class ReadOnlyStorage(Storage):
    """Files that exist only as a view of others, so nothing is ever written among them."""

    def create(self, path: str, durable: bool) -> WriteFile:
        raise NotImplementedError

    def remove(self, path: str) -> None:
        raise NotImplementedError

    def clone(self, source: str, target: str, durable: bool) -> bool:
        return False
