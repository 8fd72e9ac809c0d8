"""Files on a mounted file system."""

import errno
import mmap
import os
import stat
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

from bundle._storage import system
from bundle._storage.base import ReadFile, Storage, Version, WriteFile

_BINARY = getattr(os, "O_BINARY", 0)
_NO_WAIT_ON_PIPES = getattr(os, "O_NONBLOCK", 0)
_NO_FOLLOW = getattr(os, "O_NOFOLLOW", 0)
_MAX_CALL_SIZE = 1 << 30  # Some systems refuse 2 GiB in one call.
_WRITEBACK_SIZE = 8 << 20
_CANNOT_LINK = (errno.EXDEV, errno.EPERM, errno.EMLINK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL)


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


class _LocalReadFile(ReadFile):
    def __init__(self, path: str) -> None:
        self.name = path
        self._descriptor = os.open(path, os.O_RDONLY | _BINARY | _NO_WAIT_ON_PIPES)
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        status = os.fstat(self._descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise OSError(errno.EINVAL, "Not a regular file", path)
        self.size, self.version = status.st_size, _version(status)

    def _fill(self, offset: int, buffer: memoryview) -> int:
        with _naming(self.name):
            return system.read_at(self._descriptor, offset, buffer[:_MAX_CALL_SIZE])

    def mapped(self) -> memoryview | None:
        return memoryview(mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ) if self.size else b"")


class _LocalWriteFile(WriteFile):
    def __init__(self, path: str, durable: bool) -> None:
        self._path, self._durable = path, durable
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | _BINARY, 0o666)
        self._close = weakref.finalize(self, os.close, self._descriptor)
        self._close.atexit = False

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
        return _LocalReadFile(path)

    def version(self, path: str) -> Version | None:
        try:
            status = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        return _version(status) if stat.S_ISREG(status.st_mode) else None

    def names(self, folder: str) -> list[str]:
        try:
            return os.listdir(folder)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def create(self, path: str, durable: bool) -> WriteFile:
        return _LocalWriteFile(path, durable)

    def remove(self, path: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(path)

    def clone(self, source: str, target: str, durable: bool) -> bool:
        try:
            # A link to a relative symbolic link would dangle in another folder.
            os.link(os.path.realpath(source) if os.path.islink(source) else source, target)
        except OSError as error:
            if error.errno in _CANNOT_LINK:
                return False
            raise
        if durable:  # Whoever wrote the source may not have synced it.
            _sync(target, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
        return True

    def rename(self, source: str, target: str) -> None:
        os.replace(source, target)

    def make_folder(self, folder: str, durable: bool) -> None:
        os.makedirs(folder, exist_ok=True)
        # Even a folder that exists may be new: another writer may have made it and not synced it.
        while durable and (parent := os.path.dirname(folder)) != folder:
            if os.access(parent, os.R_OK | os.W_OK):
                self.sync_folder(parent)
            folder = parent

    def sync_folder(self, folder: str) -> None:
        try:
            if os.name != "nt":  # Windows cannot open a folder.
                _sync(folder, os.O_RDONLY)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):  # Some file systems sync only files.
                raise

    def lock(self, path: str, wait: bool) -> Callable[[], None] | None:
        while True:
            with ExitStack() as held:
                descriptor = os.open(path, os.O_RDWR | os.O_CREAT | _NO_FOLLOW, 0o666)
                held.callback(os.close, descriptor)
                try:
                    if not system.lock(descriptor, wait):
                        break
                except BlockingIOError:
                    return None
                held.callback(system.unlock, descriptor)
                # A holder removes the file before it unlocks, so a lock on a removed file is void.
                if self.version(path) == _version(os.fstat(descriptor)):
                    held.callback(self.remove, path)
                    return held.pop_all().close
        self.remove(path)  # There are no locks here, so nobody holds the file.
        return None

    def split(self, path: str) -> tuple[str, str]:
        return os.path.split(path)

    def join(self, folder: str, name: str) -> str:
        return os.path.join(folder, name)


def _sync(path: str, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        with _naming(path):
            system.sync(descriptor)
    finally:
        os.close(descriptor)
