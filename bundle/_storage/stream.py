"""Adapters between the storage seam and Python's file objects."""

import io
import os
import threading
from collections.abc import Callable
from typing import IO, Any

from bundle._storage.base import ReadFile, WriteFile

_MAX_LINE_SIZE = 4096
_EDGE = 4096  # An archive's small records lie at its two ends.


class Stream(io.RawIOBase):
    """A ReadFile as a file object. A read is cut to the file's size before it is allocated."""

    def __init__(self, file: ReadFile, read_ahead: int = 0) -> None:
        self._file, self._read_ahead = file, read_ahead
        self._position = self._window_start = 0
        self._window = b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._file.size)[whence])
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._file.size - self._position)
        size = left if size < 0 else min(size, left)
        start = self._position - self._window_start
        if size and not 0 <= start <= len(self._window) - size:
            self._window = self._file.read(self._position, min(left, max(size, self._read_ahead)))
            self._window_start, start = self._position, 0
        self._position += size
        return self._window[start : start + size]

    def readinto(self, buffer: Any) -> int:
        wanted = memoryview(buffer).cast("B")[: max(0, self._file.size - self._position)]
        self._file.read_into(self._position, wanted)
        self._position += len(wanted)
        return len(wanted)

    def readline(self, size: int | None = -1) -> bytes:
        """Bounded, so that a damaged file is not searched to its end."""
        start = self._position
        line = b"".join(self.read(_MAX_LINE_SIZE).partition(b"\n")[:2])
        self._position = start + len(line)
        return line


class StreamReadFile(ReadFile):
    """A caller's seekable binary file as a ReadFile."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._seeking = stream, threading.Lock()
        self.name = str(getattr(stream, "name", "<stream>"))
        stream.seek(0, os.SEEK_END)
        self.size = stream.tell()
        self.version = (self.size, None)

    def _fill(self, offset: int, buffer: memoryview) -> int:
        with self._seeking:
            self._stream.seek(offset)
            data = self._stream.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


class CallbackWriteFile(WriteFile):
    """A function that takes bytes, and may return how many it took, as a WriteFile."""

    positional = False

    def __init__(self, write: Callable[[bytes], Any]) -> None:
        self._write = write

    def write_at(self, offset: int, data: memoryview) -> None:
        while data:
            count = self._write(bytes(data))
            if count == 0:
                raise OSError("the writer accepted no bytes")
            data = data[count if type(count) is int else len(data) :]

    def finish(self) -> None:
        pass

    def discard(self) -> None:
        pass


class Section(ReadFile):
    """One file inside another, whose ends are read once."""

    def __init__(self, file: ReadFile, start: int, size: int) -> None:
        file.require(start, size)
        self._file, self._start = file, start
        self.name, self.size, self.version = file.name, size, file.version
        edge = min(_EDGE, size)
        self._ends = {at: file.read(start + at, edge) for at in {0, size - edge}}

    def _fill(self, offset: int, buffer: memoryview) -> int:
        buffer = buffer[: max(0, self.size - offset)]
        for start, data in self._ends.items():
            if start <= offset and offset + len(buffer) <= start + len(data):
                buffer[:] = data[offset - start : offset - start + len(buffer)]
                return len(buffer)
        self._file.read_into(self._start + offset, buffer)
        return len(buffer)
