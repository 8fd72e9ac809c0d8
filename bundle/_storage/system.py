"""The calls that differ between operating systems. Each has a portable path."""

import ctypes
import errno
import os
import sys
import threading
from typing import Any

_SYNC_FILE_RANGE_WRITE = 2
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_seeking = threading.Lock()


def _linux_call(name: str, *argtypes: Any) -> Any:
    is_64_bit_linux = sys.platform == "linux" and sys.maxsize > 1 << 32
    call = getattr(ctypes.CDLL(None), name, None) if is_64_bit_linux else None
    if call is not None:
        call.argtypes = argtypes
    return call


# Not os.posix_fallocate: where the file system lacks the call, glibc writes to every block instead.
_fallocate = _linux_call("fallocate", ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)
_sync_file_range = _linux_call("sync_file_range", ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint)


def preallocate(descriptor: int, offset: int, size: int) -> None:
    """Only a hint: a real failure shows again in the write."""
    if _fallocate:
        _fallocate(descriptor, 0, offset, size)


def start_writeback(descriptor: int, offset: int, size: int) -> None:
    """Only a hint: a real failure shows again in the sync."""
    if _sync_file_range:
        _sync_file_range(descriptor, offset, size, _SYNC_FILE_RANGE_WRITE)


def read_at(descriptor: int, offset: int, buffer: memoryview) -> int:
    if hasattr(os, "preadv"):
        return os.preadv(descriptor, [buffer], offset)
    with _seeking, open(descriptor, "rb", buffering=0, closefd=False) as file:
        file.seek(offset)
        return file.readinto(buffer)


def write_at(descriptor: int, offset: int, data: memoryview) -> int:
    if hasattr(os, "pwrite"):
        return os.pwrite(descriptor, data, offset)
    with _seeking:
        os.lseek(descriptor, offset, os.SEEK_SET)
        return os.write(descriptor, data)


def sync(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":  # There, fsync stops at the drive's cache.
        import fcntl

        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.EINVAL):
                raise


def lock(descriptor: int, wait: bool) -> bool:
    """False if the system or file system has no locks. BlockingIOError if the lock is held."""
    try:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except ImportError:
        return False
    except OSError as error:
        if error.errno in _NO_LOCKS:
            return False
        raise
    return True


def unlock(descriptor: int) -> None:
    """Closing is not enough: a forked child may share the descriptor."""
    import fcntl

    fcntl.flock(descriptor, fcntl.LOCK_UN)
