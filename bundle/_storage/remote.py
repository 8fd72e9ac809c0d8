"""Any fsspec file system, treated as an object store."""

import errno
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from bundle._core.errors import BundleError, OverwrittenError
from bundle._storage.base import ReadFile, Storage, Version, WriteFile
from bundle._storage.local import LocalStorage

_VERSION_FIELDS = ("ETag", "generation", "etag", "mtime", "LastModified", "last_modified", "created")


@dataclass(frozen=True)
class RemoteStorage(Storage):
    filesystem: Any
    protocol: str

    is_store = True
    read_size = 8 << 20
    reads_per_job = 1
    min_threads = 4  # Requests wait on the network, not on a core.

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
            raise OSError(code, str(error) or type(error).__name__, self.display(path)) from error

    def open(self, path: str) -> ReadFile:
        version = self.version(path)
        if version is None:
            raise FileNotFoundError(errno.ENOENT, "No such file", self.display(path))
        return _RemoteReadFile(self, path, version)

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
                self.filesystem.invalidate_cache()
                info = self.filesystem.info(path)
        except FileNotFoundError:
            return None
        if info["type"] != "file":
            return None
        return info["size"], next((str(info[field]) for field in _VERSION_FIELDS if field in info), None)

    def names(self, folder: str) -> list[str]:
        try:
            with self.requesting(folder):
                self.filesystem.invalidate_cache()
                paths = [path.rstrip("/") for path in self.filesystem.ls(folder, detail=False)]
        except FileNotFoundError:
            return []
        return [self.split(path)[1] for path in paths if path.strip("/") != folder.strip("/")]

    def create(self, path: str, durable: bool) -> WriteFile:
        return _SpooledUpload(self, path)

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
        return path if "://" in path else f"{self.protocol}://{path}"


class _RemoteReadFile(ReadFile):
    def __init__(self, storage: RemoteStorage, path: str, version: Version) -> None:
        self._storage, self._path = storage, path
        self.name, self.size, self.version = storage.display(path), version[0], version

    def _fill(self, offset: int, buffer: memoryview) -> int:
        if offset >= self.size:
            return 0
        try:
            with self._storage.requesting(self._path):
                return self._storage.fetch(self._path, self.version, offset, buffer[: self.size - offset])
        except FileNotFoundError as error:
            raise OverwrittenError.at(self.name) from error


class _SpooledUpload(WriteFile):
    """Collects the file on local disk. fsspec's own files publish whatever they hold when collected."""

    def __init__(self, storage: RemoteStorage, path: str) -> None:
        self._storage, self._path = storage, path
        self._scratch = tempfile.TemporaryDirectory(prefix="tensorbundle-", ignore_cleanup_errors=True)
        self._spool = LocalStorage().join(self._scratch.name, "upload")
        self._file = LocalStorage().create(self._spool, durable=False)

    def write_at(self, offset: int, data: memoryview) -> None:
        self._file.write_at(offset, data)

    def finish(self) -> None:
        self._file.finish()
        with self._storage.requesting(self._path):
            self._storage.filesystem.put_file(self._spool, self._path)
        self.discard()

    def discard(self) -> None:
        self._file.discard()
        self._scratch.cleanup()
