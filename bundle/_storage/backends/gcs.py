"""Google Cloud Storage, through gcsfs: resumable uploads, and preconditions on an object's generation."""

import os
from contextlib import suppress
from typing import Any

from bundle._storage.backends.remote import WRITER_FIELD, RemoteStorage
from bundle._storage.base import Location, Version, WriteFile, conflict

_PRECONDITION_FAILED = 412


class GcsStorage(RemoteStorage):
    def create(self, path: str, durable: bool) -> WriteFile:
        return _Upload(self, path, {})

    def create_if(self, path: str, expected: Version | None) -> WriteFile:
        return _Upload(self, path, {"if_generation_match": int(expected[1]) if expected else 0})

    def own_version(self, path: str, token: str) -> Version:
        """Checks a failed precondition. The client retries, so the object may be this very request's."""
        with suppress(FileNotFoundError), self.requesting(path):
            if ((info := self._info(path)).get("metadata") or {}).get(WRITER_FIELD) == token:
                return info["size"], str(info["generation"])
        raise conflict(Location(self, path))

    def _call_if(self, generation: Any, method: str, url: str, *paths: str, **arguments: Any) -> Any:
        """Returns None if the precondition fails."""
        names = [part for path in paths for part in self.filesystem.split_path(path)[:2]]
        with self.requesting(paths[0]):
            try:
                return (
                    self.filesystem.call(method, url, *names, ifGenerationMatch=generation, **arguments)
                    or True
                )
            except Exception as error:
                if is_refusal(error):
                    return None
                raise

    def clone_if_absent(self, source: str, target: str) -> Version | None:
        Location(self, target).expect(None)  # Emulators heed no precondition.
        token, reply = os.urandom(8).hex(), dict[str, Any]()
        while reply is not None and not reply.get("done"):
            arguments = {
                "json": {"metadata": {WRITER_FIELD: token}},
                "rewriteToken": reply.get("rewriteToken"),
            }
            reply = self._call_if(
                "0", "POST", "b/{}/o/{}/rewriteTo/b/{}/o/{}", source, target, json_out=True, **arguments
            )
        return self.own_version(target, token) if reply is None else self.version(target)

    def remove_if(self, path: str, expected: Version) -> bool:
        with suppress(FileNotFoundError):
            if self.version(path) == expected and self._call_if(expected[1], "DELETE", "b/{}/o/{}", path):
                return True
        return self.version(path) is None


def is_refusal(error: BaseException | None) -> bool:
    if error is None:
        return False
    return (
        isinstance(error, FileExistsError)
        or getattr(error, "code", 0) == _PRECONDITION_FAILED
        or is_refusal(error.__cause__)
    )


class _Upload(WriteFile):
    positional = False

    def __init__(self, storage: GcsStorage, path: str, condition: dict[str, int]) -> None:
        self._storage, self._path, self._is_over = storage, path, False
        self._generation, self._token = condition.get("if_generation_match"), os.urandom(8).hex()
        with storage.requesting(path):
            # Without autocommit, neither closing the file nor collecting it publishes anything.
            self._file = storage.filesystem.open(
                path,
                "wb",
                block_size=storage.read_size,
                autocommit=False,
                metadata={WRITER_FIELD: self._token},
                **condition,
            )

    def write_at(self, offset: int, data: memoryview) -> None:
        step = self._storage.read_size
        try:
            with self._storage.requesting(self._path):
                for start in range(0, len(data), step):
                    self._file.write(data[start : start + step])
        except OSError as error:
            raise (conflict(Location(self._storage, self._path)) if is_refusal(error) else error) from None

    def finish(self) -> None:
        target = Location(self._storage, self._path)
        # Emulators heed no precondition.
        if self._generation is not None and int((target.version() or (0, 0))[1]) != self._generation:
            raise conflict(target)
        size = self._file.tell()
        try:
            with self._storage.requesting(self._path):
                self._file.autocommit = True
                self._file.flush(force=True)
                self._file.close()
            self.version = (size, str(self._file.generation)) if self._file.generation else target.version()
        except OSError as error:
            if not is_refusal(error):
                raise
            self.version, self._file.closed = self._storage.own_version(self._path, self._token), True
        self._is_over = True

    def discard(self) -> None:
        if not self._is_over:
            self._is_over, self._file.autocommit = True, False
            with suppress(Exception):
                self._file.discard()
            self._file.closed = True
