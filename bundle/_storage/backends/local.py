"""Files on a mounted file system."""

import errno
import mmap
import os
import socket
import stat
import time
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import repeat

from bundle._core.errors import OverwrittenError
from bundle._storage.backends import system
from bundle._storage.base import Access, ReadFile, Storage, Version, WriteFile

_BINARY = getattr(os, "O_BINARY", 0)
_NO_WAIT_ON_PIPES = getattr(os, "O_NONBLOCK", 0)
_MAX_CALL_SIZE = 1 << 30  # Some systems refuse 2 GiB in one call.
_WRITEBACK_SIZE = 8 << 20
_IS_WINDOWS = os.name == "nt"
_INVALID_NAME = 123  # Windows' answer to a name with "?" or "*".
_WINDOWS_RETRIES = 20
_FAILED_SYNC = (errno.EIO, errno.ENOSPC, errno.ENOENT, errno.ESTALE, errno.EDQUOT, errno.EROFS)

_readers: "weakref.WeakSet[_LocalReadFile]" = weakref.WeakSet()  # Kept only on Windows.
_locks: set[int] = set()


def _drop_inherited_locks() -> None:
    """Or a child that outlives its parent would make a dead writer seem alive."""
    while _locks:
        os.close(_locks.pop())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_drop_inherited_locks)


def _version(status: os.stat_result) -> Version:
    return status.st_size, status.st_mtime_ns, status.st_ino


@contextmanager
def _naming(path: str) -> Iterator[None]:
    """Calls on a descriptor fail without a file name."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or path
        raise


def _close_quietly(descriptor: int) -> None:
    with suppress(OSError):  # A mounted bucket reports here that the file has been replaced.
        os.close(descriptor)


class _LocalReadFile(ReadFile):
    def __init__(self, path: str) -> None:
        self.name = path
        self._descriptor = os.open(path, os.O_RDONLY | _BINARY | _NO_WAIT_ON_PIPES)
        self.close = weakref.finalize(self, _close_quietly, self._descriptor)
        self.close.atexit = False
        status = os.fstat(self._descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise OSError(errno.EINVAL, "Not a regular file", path)
        self.size, self.version = status.st_size, _version(status)
        if _IS_WINDOWS:
            _readers.add(self)

    def release(self) -> None:
        self.close()

    def _while_open(self) -> int:
        if not self.close.alive:
            raise OverwrittenError.at(self.name)
        return self._descriptor

    def _fill(self, offset: int, buffer: memoryview) -> int:
        try:
            return system.read_at(self._while_open(), offset, buffer[:_MAX_CALL_SIZE])
        except OSError as error:
            if error.errno == errno.ESTALE:  # NFS keeps no file that another machine has removed.
                raise OverwrittenError.at(self.name) from error
            error.filename = self.name
            raise
        finally:
            self._while_open()  # If it was closed meanwhile, the bytes may be another file's.

    def read_each_into(self, offsets: Sequence[int], buffers: Sequence[memoryview]) -> None:
        """Any read that fails or falls short is made again, in the way that explains it."""
        with suppress(OSError):
            counts = (
                map(os.preadv, repeat(self._descriptor), zip(buffers), offsets)
                if hasattr(os, "preadv")
                else ()
            )
            if sum(counts) == sum(map(len, buffers)):
                return
        super().read_each_into(offsets, buffers)

    def read_small(self, offset: int, size: int) -> bytes:
        if _IS_WINDOWS or len(data := os.pread(self._descriptor, size, offset)) < size:
            return self.read(offset, size)
        return data

    def mapped(self) -> memoryview | None:
        if _IS_WINDOWS:  # A mapped file could not be replaced for as long as any of its arrays lives.
            return None
        return memoryview(mmap.mmap(self._while_open(), 0, access=mmap.ACCESS_READ) if self.size else b"")


class _LocalWriteFile(WriteFile):
    def __init__(self, path: str, durable: bool) -> None:
        self._path, self._durable = path, durable
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | _BINARY, 0o666)
        self._close = weakref.finalize(self, os.close, self._descriptor)
        self._close.atexit = False
        self.positional = system.takes_any_order(self._descriptor)

    def write_at(self, offset: int, data: memoryview) -> None:
        if not self._close.alive:  # Its descriptor's number may be another file's by now.
            raise ValueError(f"{self._path} is closed")
        first = offset
        with _naming(self._path):
            while data:
                count = system.write_at(self._descriptor, offset, data[:_MAX_CALL_SIZE])
                offset += count
                data = data[count:]
        if self._durable and offset // _WRITEBACK_SIZE > first // _WRITEBACK_SIZE:
            # The disk works while later chunks are copied, which leaves little for the final sync.
            system.start_writeback(self._descriptor, 0, first)

    def reserve(self, offset: int, size: int) -> None:
        if self.positional:
            system.preallocate(self._descriptor, offset, size)

    def finish(self) -> None:
        with _naming(self._path):
            if self._durable:
                system.sync(self._descriptor)
            self._close()

    def discard(self) -> None:
        with suppress(OSError):
            self._close()


@dataclass(frozen=True)
class LocalStorage(Storage):
    def open(self, path: str) -> ReadFile:
        try:
            return _LocalReadFile(path)
        except OSError as error:
            if error.errno != errno.ENOENT and self.version(path) is None:
                raise FileNotFoundError(errno.ENOENT, "No such file", path) from None
            raise

    def version(self, path: str) -> Version | None:
        try:
            status = os.stat(path)
        except OSError as error:
            _raise_unless_absent(error)
            return None
        return _version(status) if stat.S_ISREG(status.st_mode) else None

    def names(self, folder: str) -> list[str]:
        try:
            return os.listdir(folder)
        except OSError as error:
            _raise_unless_absent(error)
            return []

    def create(self, path: str, durable: bool) -> WriteFile:
        return _LocalWriteFile(path, durable)

    def remove(self, path: str) -> None:
        with suppress(FileNotFoundError):
            _changing(path, lambda: os.unlink(path))

    def clone(self, source: str, target: str, durable: bool) -> bool:
        try:
            # A link to a relative symbolic link would dangle in another folder.
            os.link(os.path.realpath(source) if os.path.islink(source) else source, target)
        except (FileNotFoundError, FileExistsError):
            raise
        except OSError:  # File systems refuse in many ways, and a copy will show any real fault.
            return False
        if durable:  # Whoever wrote the source may not have synced it.
            _sync(target, os.O_RDWR if _IS_WINDOWS else os.O_RDONLY)
        return True

    def rename(self, source: str, target: str) -> None:
        _changing(target, lambda: os.replace(source, target))

    def make_folder(self, folder: str, durable: bool) -> None:
        os.makedirs(folder, exist_ok=True)
        # Even a folder that exists may be new: another writer may have made it and not synced it.
        while durable and (parent := os.path.dirname(folder)) != folder:
            if os.access(parent, os.R_OK | os.W_OK):
                self.sync_folder(parent)
            folder = parent

    def sync_folder(self, folder: str) -> None:
        try:
            if not _IS_WINDOWS:  # Windows cannot open a folder.
                _sync(folder, os.O_RDONLY)
        except OSError as error:
            if error.errno in _FAILED_SYNC:  # Any other answer means that folders cannot be synced here.
                raise

    def evict(self, path: str) -> None:
        with suppress(AttributeError, OSError), open(path, "rb") as file:  # Not every system can.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(path)

    def access(self, path: str) -> Access | None:
        try:
            status = os.stat(path)
        except OSError:
            return None
        return None if _IS_WINDOWS else (status.st_mode & 0o777, status.st_gid)

    def grant(self, path: str, access: Access) -> None:
        with suppress(OSError):
            os.chown(path, -1, access[1])
        with suppress(OSError):
            os.chmod(path, access[0])

    def lock_domain(self, folder: str) -> str:
        place = f"{socket.gethostname()} {system.kernel()} {os.stat(folder).st_dev}"
        return f"{zlib.crc32(os.fsencode(place)) or 1:08x}"

    def lock(self, path: str) -> Callable[[], None] | None:
        while True:
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
            _locks.add(descriptor)
            release = partial(self._release, path, descriptor)
            try:
                if not system.takes_any_order(descriptor):
                    with suppress(OSError):  # A mounted bucket stores an empty file late, after its removal.
                        os.write(descriptor, b"\n")
                if not system.lock(descriptor, shared=False):
                    break
                if os.path.lexists(path):  # Until it was locked, a sweep could take it for a dead writer's.
                    with suppress(OSError):  # It says nothing, and other users must open it to see the lock.
                        os.chmod(path, 0o644)
                    return release
            except BaseException:
                release()
                raise
            release()
        release()
        return None

    def _release(self, path: str, descriptor: int) -> None:
        """Closed first: Windows cannot remove an open file, and a mounted bucket would bring it back."""
        if descriptor in _locks:
            _locks.remove(descriptor)
            os.close(descriptor)
            self.remove(path)

    def probe(self, path: str) -> Callable[[], None] | None:
        try:
            descriptor = os.open(path, os.O_RDONLY | _NO_WAIT_ON_PIPES)
        except FileNotFoundError:
            return lambda: None
        except OSError:
            return None
        is_free = system.lock(descriptor, shared=True)
        if is_free and not _IS_WINDOWS:
            return partial(os.close, descriptor)
        os.close(descriptor)  # On Windows, a writer's open file cannot be removed in any case.
        return (lambda: None) if is_free else None

    def modified(self, path: str) -> float:
        version = self.version(path)
        return float(version[1] / 1e9) if version else 0

    def split(self, path: str) -> tuple[str, str]:
        return os.path.split(path)

    def join(self, folder: str, name: str) -> str:
        return os.path.join(folder, name)


def _raise_unless_absent(error: OSError) -> None:
    if error.errno not in (errno.ENOENT, errno.ENOTDIR) and getattr(error, "winerror", None) != _INVALID_NAME:
        raise error


def _changing(path: str, change: Callable[[], None]) -> None:
    """Windows cannot remove or replace an open file. Our own readers give it up; others get a moment."""
    for attempt in range(_WINDOWS_RETRIES if _IS_WINDOWS else 0):
        try:
            return change()
        except PermissionError:
            version = LocalStorage().version(path)
            for reader in [reader for reader in _readers if reader.version == version]:
                reader.close()
            time.sleep(0.01 * attempt)
    try:
        return change()
    except PermissionError as error:
        cause = "Another program has the file open, or it is read-only" if _IS_WINDOWS else error.strerror
        raise PermissionError(error.errno, cause, path) from None


def _sync(path: str, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        with _naming(path):
            system.sync(descriptor)
    finally:
        os.close(descriptor)
