"""Azure Blob Storage, through adlfs's client: conditional requests, and blocks that only a commit shows."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from azure.core import MatchConditions
from azure.core.exceptions import ResourceExistsError, ResourceModifiedError, ResourceNotFoundError
from fsspec.asyn import sync

from bundle._core.errors import OverwrittenError
from bundle._storage.backends.remote import WRITER_FIELD, PartUpload, RemoteStorage
from bundle._storage.base import Location, Version, WriteFile, conflict

_ABSENT = {"match_condition": MatchConditions.IfMissing}
_WRITER = WRITER_FIELD.replace("-", "_")  # Azure takes only identifiers.
_COPY_POLL_SECONDS = 0.2


def _unchanged(version: Version) -> dict[str, Any]:
    return {"etag": version[1], "match_condition": MatchConditions.IfNotModified}


class AzureStorage(RemoteStorage):
    def _blob(self, path: str) -> Any:
        return self.filesystem.service_client.get_blob_client(*path.split("/", 1))

    def call(self, path: str, request: Callable[[Any], Awaitable[Any]]) -> Any:
        """Returns None if a condition fails."""

        async def run() -> Any:
            try:
                return await request(self._blob(path)) or True
            except ResourceModifiedError:
                return None
            except (
                ResourceExistsError
            ) as error:  # The SDK raises this for any conflict, such as an archived blob.
                if getattr(error, "error_code", None) not in (None, "BlobAlreadyExists", "ConditionNotMet"):
                    raise
                return None
            except ResourceNotFoundError as error:
                raise FileNotFoundError from error

        with self.requesting(path):
            return sync(self.filesystem.loop, run)

    def version(self, path: str) -> Version | None:
        if "/" not in path or path.endswith("/"):
            return None
        try:
            found = self.call(path, lambda blob: blob.get_blob_properties())
        except FileNotFoundError:
            return None
        is_folder = "true" in (found.metadata.get("hdi_isfolder"), found.metadata.get("is_directory"))
        return None if is_folder else (found.size, found.etag)

    def fetch(self, path: str, version: Version, offset: int, buffer: memoryview) -> int:
        async def download(blob: Any) -> list[bytes]:
            return [await (await blob.download_blob(offset, len(buffer), **_unchanged(version))).readall()]

        try:
            found = self.call(path, download)
        except OSError:
            if self.version(path) == version:
                raise
            found = None
        if found is None:
            raise OverwrittenError.at(self.display(path))
        buffer[: len(found[0])] = found[0]
        return len(found[0])

    def create(self, path: str, durable: bool) -> WriteFile:
        return _Upload(self, path, {})

    def create_if(self, path: str, expected: Version | None) -> WriteFile:
        return _Upload(self, path, _unchanged(expected) if expected else _ABSENT)

    def clone(self, source: str, target: str, durable: bool) -> bool:
        return bool(self._copy(source, target, {}))

    def clone_if_absent(self, source: str, target: str) -> Version | None:
        return self._copy(source, target, _ABSENT)

    def _copy(self, source: str, target: str, condition: dict[str, Any]) -> Version:
        token = os.urandom(8).hex()

        async def copy(blob: Any) -> Version:
            try:
                await blob.start_copy_from_url(self._blob(source).url, metadata={_WRITER: token}, **condition)
            except (ResourceExistsError, ResourceModifiedError):
                if (await blob.get_blob_properties()).metadata.get(_WRITER) != token:
                    raise
            # The request only begins a copy, and until it has ended the blob is empty.
            while (found := await blob.get_blob_properties()).copy.status == "pending":
                await asyncio.sleep(_COPY_POLL_SECONDS)
            if found.copy.status != "success":
                await blob.delete_blob()
                raise OSError(f"the copy ended as {found.copy.status}: {found.copy.status_description}")
            return found.size, found.etag

        version: Version | None = self.call(target, copy)
        if version is None:
            raise conflict(Location(self, target))
        return version

    def own_version(self, path: str, token: str) -> Version:
        """Checks a failed condition. The client retries, so the blob may be this very request's."""
        with suppress(FileNotFoundError):
            if (found := self.call(path, lambda blob: blob.get_blob_properties())).metadata.get(
                _WRITER
            ) == token:
                return found.size, found.etag
        raise conflict(Location(self, path))

    def remove(self, path: str) -> None:
        self._delete(path, {})

    def remove_if(self, path: str, expected: Version) -> bool:
        return self._delete(path, _unchanged(expected)) or self.version(path) is None

    def _delete(self, path: str, condition: dict[str, Any]) -> bool:
        try:
            return bool(self.call(path, lambda blob: blob.delete_blob(**condition)))
        except FileNotFoundError:
            return True


class _Upload(PartUpload):
    def __init__(self, storage: AzureStorage, path: str, condition: dict[str, Any]) -> None:
        super().__init__(storage)
        self._storage, self._path, self._condition = storage, path, condition
        self._token, self._size = os.urandom(8).hex(), 0  # Writers of one blob share its staged blocks.

    def _part_size(self, number: int) -> int:
        return super()._part_size(number // 6)  # A blob has up to 50,000 blocks, of up to 4,000 MiB.

    def write_at(self, offset: int, data: memoryview) -> None:
        self._size = offset + len(data)
        super().write_at(offset, data)

    def _send(self, number: int, part: Any) -> Any:
        name = f"{self._token}-{number:05d}"
        self._storage.call(self._path, lambda blob: blob.stage_block(name, bytes(part)))
        return name

    def _complete(self, whole: bytearray | None) -> Version:
        options = {"metadata": {_WRITER: self._token}, **self._condition}

        def publish(blob: Any) -> Any:
            if whole is None:
                return blob.commit_block_list(self._sent, **options)
            return blob.upload_blob(bytes(whole), overwrite=True, **options)

        if (response := self._storage.call(self._path, publish)) is None:
            return self._storage.own_version(self._path, self._token)
        return self._size, response["etag"]

    def discard(self) -> None:
        """Azure drops blocks that were never committed after a week."""
