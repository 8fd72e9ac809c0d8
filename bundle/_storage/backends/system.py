"""The calls that differ between operating systems. Each has a portable path."""

import ctypes
import errno
import os
import sys
import threading
from typing import Any

_SYNC_FILE_RANGE_WRITE = 2
_FUSE = 0x65735546
_seeking = threading.RLock()


def _linux_call(name: str, *argtypes: Any) -> Any:
    is_64_bit_linux = sys.platform == "linux" and sys.maxsize > 1 << 32
    call = getattr(ctypes.CDLL(None), name, None) if is_64_bit_linux else None
    if call is not None:
        call.argtypes = argtypes
    return call


# Not os.posix_fallocate: where the file system lacks the call, glibc writes to every block instead.
_fallocate = _linux_call("fallocate", ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)
_sync_file_range = _linux_call("sync_file_range", ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint)
_fstatfs = _linux_call("fstatfs", ctypes.c_int, ctypes.c_void_p)
_malloc_trim = _linux_call("malloc_trim", ctypes.c_size_t)


def _forget_lock() -> None:
    global _seeking
    _seeking = threading.RLock()


if hasattr(os, "register_at_fork"):  # Or a child could inherit it held.
    os.register_at_fork(after_in_child=_forget_lock)


def takes_any_order(descriptor: int) -> bool:
    """False where the file may be on a mounted bucket, which takes writes only from front to back."""
    if _fstatfs is None:
        try:
            return os.fstat(descriptor).st_dev == os.stat(os.path.expanduser("~")).st_dev
        except OSError:
            return False
    status = (ctypes.c_long * 32)()
    return _fstatfs(descriptor, status) == 0 and status[0] != _FUSE


def kernel() -> str:
    """Differs between any two running kernels."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return file.read()
    except OSError:
        import uuid

        return str(uuid.getnode())


def preallocate(descriptor: int, offset: int, size: int) -> None:
    """Asks for the room, only as a hint. A real failure shows again in the write."""
    if _fallocate:
        _fallocate(descriptor, 0, offset, size)


def start_writeback(descriptor: int, offset: int, size: int) -> None:
    """Asks the disk to start writing, only as a hint. A real failure shows again in the sync."""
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
            if error.errno not in (errno.ENOTSUP, errno.EINVAL, errno.ENOTTY):
                raise


def lock(descriptor: int, shared: bool) -> bool:
    """Returns False if the lock is held or refused. Only an exclusive lock is waited for."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK if shared else msvcrt.LK_LOCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB if shared else fcntl.LOCK_EX)
    except (ImportError, OSError):
        return False
    return True


def release_freed_memory() -> None:
    """glibc keeps what was freed in the middle of its heap."""
    if _malloc_trim:
        _malloc_trim(0)
