"""Google Cloud Storage, through gcsfs's resumable uploads."""

from contextlib import suppress

from bundle._storage.backends.remote import RemoteStorage
from bundle._storage.base import WriteFile


class GcsStorage(RemoteStorage):
    def create(self, path: str, durable: bool) -> WriteFile:
        return _Upload(self, path)


class _Upload(WriteFile):
    positional = False

    def __init__(self, storage: GcsStorage, path: str) -> None:
        self._storage, self._path, self._is_over = storage, path, False
        with storage.requesting(path):
            # Without autocommit, neither closing the file nor collecting it publishes anything.
            self._file = storage.filesystem.open(path, "wb", block_size=storage.read_size, autocommit=False)

    def write_at(self, offset: int, data: memoryview) -> None:
        step = self._storage.read_size
        with self._storage.requesting(self._path):
            for start in range(0, len(data), step):
                self._file.write(data[start : start + step])

    def finish(self) -> None:
        with self._storage.requesting(self._path):
            self._file.autocommit = True
            self._file.flush(force=True)
            self._file.close()
        self._is_over = True

    def discard(self) -> None:
        if not self._is_over:
            self._is_over, self._file.autocommit = True, False
            with suppress(Exception):
                self._file.discard()
            self._file.closed = True
