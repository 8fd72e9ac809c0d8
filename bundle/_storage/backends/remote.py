"""Any fsspec file system, treated as an object store."""

import errno
import os
import tempfile
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any

from bundle._core.errors import BundleError, OverwrittenError
from bundle._core.parallel import run_all
from bundle._core.reporting import without_secrets
from bundle._storage.backends.local import LocalStorage
from bundle._storage.base import Location, ReadFile, Storage, Version, WriteFile
from bundle._storage.commit.leases import guarding, take_lease

_FIRST_PART_SIZE = 8 << 20
_PARTS_PER_DOUBLING = 1000  # The 10,000th part is 4 GiB, and the file by then 7.8 TiB.
WRITER_FIELD = "tensorbundle-writer"  # Metadata by which a request that was sent twice knows its own work.
_BYTES_IN_FLIGHT = 32 << 20
_VERSION_FIELDS = (
    *("ETag", "generation", "etag", "blob_id", "xet_hash"),
    *("mtime", "LastModified", "Last-Modified", "last_modified", "created"),
)


class RemoteStorage(Storage):
    is_store = True
    read_size = 8 << 20
    reads_per_job = 1
    min_threads = 8  # Requests wait on the network, not on a core.
    max_gap = 256 << 10
    max_open = 4096

    def __init__(self, filesystem: Any, protocol: str) -> None:
        self._filesystem, self.protocol, self._process = filesystem, protocol, os.getpid()

    @property
    def filesystem(self) -> Any:
        if self._process != os.getpid():  # fsspec refuses an instance that was made before a fork.
            old = self._filesystem
            self._filesystem, self._process = type(old)(*old.storage_args, **old.storage_options), os.getpid()
        return self._filesystem

    def __eq__(self, other: Any) -> bool:
        return type(other) is type(self) and bool(self.filesystem == other.filesystem)

    def __hash__(self) -> int:
        return hash(type(self))

    @contextmanager
    def requesting(self, path: str) -> Iterator[None]:
        """Client libraries have their own exception trees, and their messages omit the path."""
        try:
            yield
        except (BundleError, MemoryError):
            raise
        except FileNotFoundError as error:
            raise FileNotFoundError(errno.ENOENT, "No such file or bucket", self.display(path)) from error
        except Exception as error:
            code = errno.EACCES if isinstance(error, PermissionError) else errno.EIO
            message = without_secrets(str(error))
            # A traceback would show the cause, and any signature in it.
            cause = error if message == str(error) else None
            raise OSError(code, message or type(error).__name__, self.display(path)) from cause

    def open(self, path: str) -> ReadFile:
        version = self.version(path)
        if version is None:
            raise FileNotFoundError(errno.ENOENT, "No such file", self.display(path))
        return RemoteReadFile(self, path, version)

    def fetch(self, path: str, version: Version, offset: int, buffer: memoryview) -> int:
        """Read a range of the given version of a file, or raise OverwrittenError."""
        data = self.filesystem.cat_file(path, start=offset, end=offset + len(buffer))
        if self.version(path) != version:
            raise OverwrittenError.at(self.display(path))
        if len(data) > len(buffer):
            raise OSError("the server does not honour range requests")
        buffer[: len(data)] = data
        return len(data)

    def version(self, path: str) -> Version | None:
        try:
            with self.requesting(path):
                info = self._info(path)
        except FileNotFoundError:
            return None
        if info["type"] != "file":
            return None
        return info["size"], next((str(info[field]) for field in _VERSION_FIELDS if info.get(field)), None)

    def _info(self, path: str) -> Any:
        self.filesystem.invalidate_cache()
        return self.filesystem.info(path)

    def modified(self, path: str) -> float:
        try:
            with self.requesting(path):
                self.filesystem.invalidate_cache()
                return float(self.filesystem.modified(path).timestamp())
        except OSError:
            return 0

    def names(self, folder: str) -> list[str]:
        try:
            with self.requesting(folder):
                self.filesystem.invalidate_cache()
                paths = [path.rstrip("/") for path in self.filesystem.ls(folder, detail=False)]
        except FileNotFoundError:
            return []
        # A file lists as itself, and an old adlfs lists the files that begin with a missing folder's name.
        itself, beside = folder.strip("/"), self.split(folder.strip("/"))[0]
        others = (path for path in paths if path.strip("/") != itself)
        return [
            self.split(path)[1] for path in others if not beside or self.split(path.strip("/"))[0] != beside
        ]

    def create(self, path: str, durable: bool) -> WriteFile:
        return SpooledUpload(self, path, self.put)

    def guard(self, path: str) -> AbstractContextManager[None]:
        return guarding(Location(self, path))

    def put_if(self, local: str, path: str, expected: Version | None) -> None:
        """A long upload goes to a name of its own, so the guard is held only for a copy on the server."""
        target = Location(self, path)
        staged = (
            take_lease(target, False)[0].fresh_name() if os.path.getsize(local) > _FIRST_PART_SIZE else None
        )
        try:
            if staged:
                self.put(local, staged.path)
            with self.guard(path):
                target.expect(expected)
                if not (staged and self.clone(staged.path, path, True)):
                    self.put(local, path)
        finally:
            if staged:
                with suppress(OSError):
                    staged.remove()

    def create_if(self, path: str, expected: Version | None) -> WriteFile:
        return SpooledUpload(self, path, partial(self.put_if, expected=expected))

    def put(self, local: str, path: str) -> None:
        with self.requesting(path):
            self.filesystem.put_file(local, path)

    def remove(self, path: str) -> None:
        try:
            with self.requesting(path):
                self.filesystem.rm_file(path)  # `rm` would take the path for a glob.
        except FileNotFoundError:
            pass

    def clone(self, source: str, target: str, durable: bool) -> bool:
        with self.requesting(source):
            try:
                self.filesystem.cp_file(source, target)
            except NotImplementedError:
                return False
        return True

    def display(self, path: str) -> str:
        url = path if "://" in path else f"{self.protocol}://{path}"
        return without_secrets(url) if "@" in url else url


class RemoteReadFile(ReadFile):
    def __init__(self, storage: RemoteStorage, path: str, version: Version, tail: bytes = b"") -> None:
        self._storage, self._path, self._tail = storage, path, tail
        self.name, self.size, self.version = storage.display(path), version[0], version

    def _fill(self, offset: int, buffer: memoryview) -> int:
        if offset >= self.size:
            return 0
        if (start := offset - (self.size - len(self._tail))) >= 0:
            data = memoryview(self._tail)[start : start + len(buffer)]
            buffer[: len(data)] = data
            return len(data)
        try:
            with self._storage.requesting(self._path):
                return self._storage.fetch(self._path, self.version, offset, buffer[: self.size - offset])
        except FileNotFoundError as error:
            raise OverwrittenError.at(self.name) from error


class SpooledUpload(WriteFile):
    """Collects the file on local disk. fsspec's own files publish whatever they hold when collected."""

    def __init__(self, storage: RemoteStorage, path: str, put: Callable[[str, str], None]) -> None:
        self._storage, self._path, self._put = storage, path, put
        self._scratch = tempfile.TemporaryDirectory(prefix="tensorbundle-", ignore_cleanup_errors=True)
        self._spool = LocalStorage().join(self._scratch.name, "upload")
        self._file = LocalStorage().create(self._spool, durable=False)
        self.positional = self._file.positional

    def write_at(self, offset: int, data: memoryview) -> None:
        self._file.write_at(offset, data)

    def finish(self) -> None:
        self._file.finish()
        self._put(self._spool, self._path)
        self.version = self._storage.version(self._path)
        self.discard()

    def discard(self) -> None:
        self._file.discard()
        self._scratch.cleanup()


class PartUpload(WriteFile):
    """Sends a file in parts as it is written, a few at a time. Only `finish` publishes it."""

    positional = False

    def __init__(self, storage: RemoteStorage) -> None:
        self._threads = storage.min_threads
        self._sent: list[Any] = []
        self._full: list[bytearray] = []
        self._filling = bytearray()

    def _part_size(self, number: int) -> int:
        return _FIRST_PART_SIZE << number // _PARTS_PER_DOUBLING

    @abstractmethod
    def _send(self, number: int, part: Any) -> Any:
        """Numbered from 1. Returns what `_complete` needs to know of it."""

    @abstractmethod
    def _complete(self, whole: bytearray | None) -> Version:
        """`whole` is the file, if it is so small that no part was sent."""

    def write_at(self, offset: int, data: memoryview) -> None:
        while data:
            part_size = self._part_size(len(self._sent) + len(self._full))
            room = part_size - len(self._filling)
            self._filling += data[:room]
            data = data[room:]
            if len(self._filling) == part_size:
                self._full.append(self._filling)
                self._filling = bytearray()
                if len(self._full) * part_size >= _BYTES_IN_FLIGHT:
                    parts, self._full = self._full, []
                    self.send(parts)

    def send(self, parts: Sequence[Any]) -> None:
        jobs = [partial(self._send, number, part) for number, part in enumerate(parts, len(self._sent) + 1)]
        self._sent += run_all(jobs, self._threads)

    def finish(self) -> None:
        is_whole = not self._sent and not self._full
        if not is_whole:
            self.send([*self._full, *filter(None, [self._filling])])
        self.version = self._complete(self._filling if is_whole else None)
        self._full, self._filling = [], bytearray()
