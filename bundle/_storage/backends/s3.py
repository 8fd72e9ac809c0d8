"""S3, through s3fs's client: conditional requests, and uploads and copies that abort cleanly.

S3 allows 10,000 parts in an upload, each from 5 MiB (but the last) to 5 GiB, and copies at most
5 GB in one request.
"""

import asyncio
import errno
import os
import time
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from typing import Any

from aiohttp import ClientError
from botocore.exceptions import BotoCoreError
from fsspec.asyn import sync

from bundle._core.errors import OverwrittenError
from bundle._storage.backends.remote import WRITER_FIELD, PartUpload, RemoteReadFile, RemoteStorage
from bundle._storage.base import Listing, Location, ReadFile, Version, WriteFile, conflict, finishing
from bundle._storage.commit.leases import take_lease

_COPY_PART_SIZE = 1 << 30
_MAX_PARTS = 10_000
_BUSY, _CONDITION_FAILED, _NOT_IMPLEMENTED = 409, 412, 501
_heeding: dict[tuple[str, str], bool] = {}  # By endpoint and bucket.

Condition = dict[str, str]


class S3Storage(RemoteStorage):
    def __init__(self, filesystem: Any, protocol: str) -> None:
        super().__init__(filesystem, protocol)
        self._unconditional: set[str] = set()  # The methods for which the server has refused a condition.

    def address(self, path: str) -> dict[str, str]:
        bucket, key, _ = self.filesystem.split_path(path)
        return {"Bucket": bucket, "Key": key}

    def call(self, method: str, path: str, **arguments: Any) -> Any:
        """s3fs adds the user's `s3_additional_kwargs`, and drops whatever the method does not take."""
        given = self.filesystem.s3_additional_kwargs
        implied = {
            f"CopySource{name}": value for name, value in given.items() if name.startswith("SSECustomer")
        }
        if "acl" in given:
            implied["ACL"] = given["acl"]
        implied = {name: value for name, value in implied.items() if name not in given}
        if "Body" in arguments and not len(arguments["Body"]):
            # An empty body that is refused leaves its connection waiting, and the next request on it hangs.
            del arguments["Body"]
        with self.requesting(path):
            return self.filesystem.call_s3(
                method, self.filesystem.req_kw, implied, **self.address(path), **arguments
            )

    def call_if(self, condition: Condition, method: str, path: str, **arguments: Any) -> Any:
        """Returns None if the condition fails. If the server ignores conditions, a guard stands in."""
        if (
            condition
            and method not in self._unconditional
            and self.can_send(condition, method)
            and self._heeds(path)
        ):
            try:
                return self._call_again_if_busy(method, path, **condition, **arguments)
            except OSError as error:
                is_gone = isinstance(error, FileNotFoundError) and "IfMatch" in condition
                if _status(error) in (_BUSY, _CONDITION_FAILED) or is_gone:
                    return None
                if _status(error) != _NOT_IMPLEMENTED:
                    raise
                self._unconditional.add(method)
        with self.guard(path) if condition else nullcontext():
            if condition and (self.version(path) or (0, None))[1] != condition.get("IfMatch"):
                return None
            return self._call_again_if_busy(method, path, **arguments)

    def _call_again_if_busy(self, method: str, path: str, **arguments: Any) -> Any:
        """409 means that another request for the key was under way, which may yet have failed."""
        for wait in (0.05, 0.2, 1):
            try:
                return self.call(method, path, **arguments)
            except OSError as error:
                if _status(error) != _BUSY:
                    raise
                time.sleep(wait)
        return self.call(method, path, **arguments)

    def can_send(self, condition: Condition, method: str) -> bool:
        """s3fs silently drops whatever the installed botocore does not know."""
        operation = self.filesystem.s3.meta.service_model.operation_model(method.title().replace("_", ""))
        return bool(condition.keys() <= operation.input_shape.members.keys())

    def _heeds(self, path: str) -> bool:
        """Some servers ignore conditions. One request that must fail tells, once for each bucket."""
        bucket = self.filesystem.s3.meta.endpoint_url, self.address(path)["Bucket"]
        if bucket not in _heeding:
            probe = take_lease(Location(self, path), False)[0].fresh_name()
            try:
                self.call("put_object", probe.path, IfMatch='"0"')
            except OSError:
                _heeding[bucket] = True
            else:
                _heeding[bucket] = False
                probe.remove()
        return _heeding[bucket]

    def head(self, path: str) -> Any:
        if not self.address(path)["Key"] or path.endswith("/"):
            return None
        try:
            return self.call("head_object", path)
        except FileNotFoundError:
            return None

    def version(self, path: str) -> Version | None:
        head = self.head(path)
        return (head["ContentLength"], head["ETag"]) if head else None

    def open_with_tail(self, path: str, size: int) -> ReadFile:
        try:
            response = self.call("get_object", path, Range=f"bytes=-{size}")
            tail = memoryview(bytearray(response["ContentLength"]))
            if sync(self.filesystem.loop, _receive, response["Body"], tail) == len(tail):
                total = int(response.get("ContentRange", f"/{len(tail)}").rpartition("/")[2])
                return RemoteReadFile(self, path, (total, response["ETag"]), bytes(tail))
        except (FileNotFoundError, PermissionError):
            raise
        except (ClientError, BotoCoreError, OSError):  # An empty file has no range, for one.
            pass
        return self.open(path)

    def listing(self, folder: str) -> Listing:
        bucket, key = self.address(folder.rstrip("/")).values()
        start = f"{key}/" if key else ""
        arguments, names, versions = {"Prefix": start, "Delimiter": "/"}, [], {}
        while True:
            try:
                page = self.call("list_objects_v2", bucket, **arguments)
            except FileNotFoundError:
                return Listing([])
            names += [found["Prefix"].removeprefix(start)[:-1] for found in page.get("CommonPrefixes", ())]
            for found in page.get("Contents", ()):
                versions[found["Key"].removeprefix(start)] = found["Size"], found["ETag"]
            if not page.get("IsTruncated"):
                return Listing(list(filter(None, dict.fromkeys([*versions, *names]))), versions)
            arguments["ContinuationToken"] = page["NextContinuationToken"]

    def names(self, folder: str) -> list[str]:
        return self.listing(folder).names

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
        return _Upload(self, path, {})

    def create_if(self, path: str, expected: Version | None) -> WriteFile:
        return _Upload(self, path, {"IfMatch": expected[1]} if expected else {"IfNoneMatch": "*"})

    def clone(self, source: str, target: str, durable: bool) -> bool:
        return bool(_Upload(self, target, {}).copy(source))

    def clone_if_absent(self, source: str, target: str) -> Version | None:
        return _Upload(self, target, {"IfNoneMatch": "*"}).copy(source)

    def remove(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self.call("delete_object", path)

    def remove_if(self, path: str, expected: Version) -> bool:
        done = self.call_if({"IfMatch": expected[1]}, "delete_object", path)
        return done is not None or self.version(path) is None


def _status(error: BaseException | None) -> int | None:
    while error is not None and not isinstance(getattr(error, "response", None), dict):
        error = error.__cause__
    return error and error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")  # type: ignore[attr-defined,return-value]


async def _receive(body: Any, buffer: memoryview) -> int:
    filled = 0
    try:
        while chunk := await body.read(1 << 20):
            buffer[filled : filled + len(chunk)] = chunk
            filled += len(chunk)
    finally:
        body.close()
    return filled


class _Upload(PartUpload):
    def __init__(self, storage: S3Storage, path: str, condition: Condition) -> None:
        super().__init__(storage)
        self._storage, self._path, self._condition = storage, path, condition
        self._given = storage.filesystem.s3_additional_kwargs
        self._metadata = {**self._given.get("Metadata", {}), WRITER_FIELD: os.urandom(8).hex()}
        self._upload_id: str | None = None
        self._size = 0

    def _part_size(self, number: int) -> int:
        filesystem = self._storage.filesystem
        if getattr(filesystem, "fixed_upload_size", False):
            return int(filesystem.default_block_size)
        return super()._part_size(number)

    def reserve(self, offset: int, size: int) -> None:
        if offset + size > _MAX_PARTS * self._part_size(_MAX_PARTS - 1):
            problem = (
                f"The file needs over {_MAX_PARTS} parts; set max_shard_size, or raise default_block_size"
            )
            raise OSError(errno.EFBIG, problem, self._storage.display(self._path))

    def write_at(self, offset: int, data: memoryview) -> None:
        self._size = offset + len(data)
        super().write_at(offset, data)

    def send(self, parts: Sequence[Any]) -> None:
        if self._upload_id is None:
            begun = self._storage.call("create_multipart_upload", self._path, Metadata=self._metadata)
            self._upload_id = begun["UploadId"]
        super().send(parts)

    def _send(self, number: int, part: Any) -> Any:
        method, arguments = (
            ("upload_part_copy", part) if isinstance(part, dict) else ("upload_part", {"Body": part})
        )
        response = self._storage.call(
            method, self._path, UploadId=self._upload_id, PartNumber=number, **arguments
        )
        result = response.get("CopyPartResult", response)
        checksum = f"Checksum{self._given.get('ChecksumAlgorithm', '').upper()}"
        return {"PartNumber": number, **{name: result[name] for name in ("ETag", checksum) if name in result}}

    def _complete(self, whole: bytearray | None) -> Version:
        if whole is not None:
            return self._publish("put_object", Body=whole, Metadata=self._metadata)
        parts = {"Parts": self._sent}
        version = self._publish("complete_multipart_upload", UploadId=self._upload_id, MultipartUpload=parts)
        self._upload_id = None
        return version

    def _publish(self, method: str, **arguments: Any) -> Version:
        failure: Exception = conflict(Location(self._storage, self._path))
        try:
            response = self._storage.call_if(self._condition, method, self._path, **arguments)
        except FileNotFoundError as error:  # A completion that is sent again finds its upload gone.
            response, failure = None, error
        if response is None:
            response = self._storage.head(self._path) or {}
            metadata = {name.lower(): value for name, value in response.get("Metadata", {}).items()}
            if metadata.get(WRITER_FIELD) != self._metadata[WRITER_FIELD]:
                raise failure
        tag = response.get("CopyObjectResult", response)["ETag"].strip('"')
        return self._size, f'"{tag}"'

    def copy(self, source: str) -> Version | None:
        origin, self._size = self._storage.address(source), self._storage.open(source).size
        if self._size <= _COPY_PART_SIZE and not self._storage.can_send(self._condition, "copy_object"):
            return None
        if self._size <= _COPY_PART_SIZE:
            return self._publish(
                "copy_object", CopySource=origin, Metadata=self._metadata, MetadataDirective="REPLACE"
            )
        with finishing(self):
            starts = range(0, self._size, _COPY_PART_SIZE)
            spans = [f"bytes={at}-{min(at + _COPY_PART_SIZE, self._size) - 1}" for at in starts]
            self.send([{"CopySource": origin, "CopySourceRange": span} for span in spans])
        return self.version

    def discard(self) -> None:
        if self._upload_id is not None:
            upload_id, self._upload_id = self._upload_id, None
            with suppress(OSError):
                self._storage.call("abort_multipart_upload", self._path, UploadId=upload_id)
