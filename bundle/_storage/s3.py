"""S3, through s3fs's client: conditional reads, and uploads and copies that abort cleanly.

S3 allows 10,000 parts in an upload, each from 5 MiB (but the last) to 5 GiB, and copies at most
5 GB in one request.
"""

import asyncio
import errno
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from aiohttp import ClientError
from botocore.exceptions import BotoCoreError
from fsspec.asyn import sync

from bundle._core.errors import OverwrittenError
from bundle._core.parallel import run_all
from bundle._storage.base import Version, WriteFile
from bundle._storage.remote import RemoteStorage

_FIRST_PART_SIZE = 8 << 20
_PARTS_PER_DOUBLING = 1000  # The 10,000th part is 4 GiB, and the file by then 7.8 TiB.
_BYTES_IN_FLIGHT = 32 << 20
_COPY_PART_SIZE = 1 << 30


@dataclass(frozen=True)
class S3Storage(RemoteStorage):
    def call(self, method: str, path: str, **arguments: Any) -> Any:
        with self.requesting(path):
            return self.filesystem.call_s3(method, self.filesystem.req_kw, **_address(path), **arguments)

    def version(self, path: str) -> Version | None:
        if not _address(path)["Key"] or path.endswith("/"):
            return None
        try:
            head = self.call("head_object", path)
        except FileNotFoundError:
            return None
        return head["ContentLength"], head["ETag"]

    def fetch(self, path: str, version: Version, offset: int, buffer: memoryview) -> int:
        failures = 0
        while True:
            try:
                span = f"bytes={offset}-{offset + len(buffer) - 1}"
                response = self.call("get_object", path, Range=span, IfMatch=version[1])
            except OSError as error:
                if error.errno != errno.EACCES and self.version(path) != version:
                    raise OverwrittenError.at(self.display(path)) from error
                raise
            # s3fs retries the request, but not a connection that drops in the middle of the body.
            try:
                return int(sync(self.filesystem.loop, _receive, response["Body"], buffer))
            except (ClientError, BotoCoreError, OSError, asyncio.TimeoutError):  # noqa: UP041
                failures += 1
                if failures >= self.filesystem.retries:
                    raise

    def create(self, path: str, durable: bool) -> WriteFile:
        return _Upload(self, path)

    def clone(self, source: str, target: str, durable: bool) -> bool:
        size = self.open(source).size
        if size <= _COPY_PART_SIZE:
            self.call("copy_object", target, CopySource=_address(source))
            return True
        upload = _Upload(self, target)
        try:
            spans = [
                f"bytes={at}-{min(at + _COPY_PART_SIZE, size) - 1}" for at in range(0, size, _COPY_PART_SIZE)
            ]
            upload.send(
                "upload_part_copy", [{"CopySource": _address(source), "CopySourceRange": s} for s in spans]
            )
            upload.finish()
        finally:
            upload.discard()
        return True


def _address(path: str) -> dict[str, str]:
    bucket, _, key = path.partition("/")
    return {"Bucket": bucket, "Key": key}


async def _receive(body: Any, buffer: memoryview) -> int:
    filled = 0
    try:
        while chunk := await body.read(1 << 20):
            buffer[filled : filled + len(chunk)] = chunk
            filled += len(chunk)
    finally:
        body.close()
    return filled


class _Upload(WriteFile):
    positional = False

    def __init__(self, storage: S3Storage, path: str) -> None:
        self._storage, self._path = storage, path
        self._upload_id: str | None = None
        self._sent: list[dict[str, Any]] = []
        self._full: list[bytearray] = []
        self._filling = bytearray()

    def write_at(self, offset: int, data: memoryview) -> None:
        while data:
            part_size = _FIRST_PART_SIZE << (len(self._sent) + len(self._full)) // _PARTS_PER_DOUBLING
            room = part_size - len(self._filling)
            self._filling += data[:room]
            data = data[room:]
            if len(self._filling) == part_size:
                self._full.append(self._filling)
                self._filling = bytearray()
                if len(self._full) * part_size >= _BYTES_IN_FLIGHT:
                    self._send_buffers()

    def _send_buffers(self) -> None:
        buffers, self._full = self._full, []
        self.send("upload_part", [{"Body": buffer} for buffer in buffers])

    def send(self, method: str, parts: list[dict[str, Any]]) -> None:
        if self._upload_id is None:
            self._upload_id = self._storage.call("create_multipart_upload", self._path)["UploadId"]

        def send_part(number: int, part: dict[str, Any]) -> dict[str, Any]:
            response = self._storage.call(
                method, self._path, UploadId=self._upload_id, PartNumber=number, **part
            )
            return {"PartNumber": number, "ETag": response.get("CopyPartResult", response)["ETag"]}

        jobs: list[Callable[[], dict[str, Any]]] = [
            partial(send_part, number, part) for number, part in enumerate(parts, len(self._sent) + 1)
        ]
        self._sent += run_all(jobs, self._storage.min_threads)

    def finish(self) -> None:
        if not self._sent and not self._full:
            self._storage.call("put_object", self._path, Body=self._filling)
            return
        if self._filling:
            self._full.append(self._filling)
        self._send_buffers()
        parts = {"Parts": self._sent}
        self._storage.call(
            "complete_multipart_upload", self._path, UploadId=self._upload_id, MultipartUpload=parts
        )
        self._upload_id = None

    def discard(self) -> None:
        if self._upload_id is not None:
            upload_id, self._upload_id = self._upload_id, None
            with suppress(OSError):
                self._storage.call("abort_multipart_upload", self._path, UploadId=upload_id)
