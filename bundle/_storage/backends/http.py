"""Files on a web server, read by ranges that each prove to be of one version."""

import asyncio
import base64
import errno
import string
import tempfile
from collections.abc import Awaitable, Callable
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, unquote_to_bytes, urlsplit

import aiohttp
import fsspec
from fsspec.asyn import sync
from yarl import URL

from bundle._core.errors import OverwrittenError
from bundle._core.reporting import notify
from bundle._storage.backends.remote import RemoteReadFile, RemoteStorage
from bundle._storage.base import Location, ReadFile, Version, WriteFile
from bundle._storage.stream import StreamReadFile

T = TypeVar("T")

_WHOLE, _PARTIAL, _NO_SUCH_RANGE = 200, 206, 416
_BUSY, _WAITS, _MAX_WAIT = (408, 429, 500, 502, 503, 504), (0.1, 0.5, 2, 5), 60
_GONE, _DENIED = (404, 410), (401, 403)
_QUIET_DOWNLOAD_SIZE = 64 << 20
_SETTLED_SECONDS = 2  # Last-Modified cannot tell apart two writes within one second.


class _Probe(NamedTuple):
    version: Version
    is_rangeable: bool  # Whether ranges work, and a change between two of them would show.


class _Busy(Exception):
    """The server asks us to wait. The argument is its Retry-After."""


def web_location(url: str, protocol: str, options: dict[str, Any]) -> Location:
    address, mark, query = url.partition("?")
    user, has_user, host = (parts := urlsplit(address)).netloc.rpartition("@")
    if has_user:  # It is kept out of the path, which messages show.
        credentials = base64.b64encode(unquote_to_bytes(user if ":" in user else f"{user}:")).decode()
        options["headers"] = {"Authorization": f"Basic {credentials}", **options.get("headers", {})}
        address = parts._replace(netloc=host).geturl()
    timeout = aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=300)
    client = {"trust_env": True, "requote_redirect_url": False, "timeout": timeout}
    options["client_kwargs"] = client | options.get("client_kwargs", {})
    return Location(HttpStorage(fsspec.filesystem(protocol, **options), protocol, mark + query), address)


class HttpStorage(RemoteStorage):
    is_listable = False

    def __init__(self, filesystem: Any, protocol: str, query: str) -> None:
        """The query is kept apart, so that a suffix goes before it and no message shows a signature."""
        super().__init__(filesystem, protocol)
        self._query = query

    def __eq__(self, other: Any) -> bool:
        return super().__eq__(other) and self._query == other._query

    __hash__ = RemoteStorage.__hash__

    def _get(self, path: str, span: str | None, receive: Callable[[Any], Awaitable[T]]) -> T:
        async def attempt(is_last: bool) -> T:
            options = dict(self.filesystem.kwargs)
            headers = {**options.pop("headers", {}), "Accept-Encoding": "identity"} | (
                {"Range": span} if span else {}
            )
            # As it was given, since a signature covers the very bytes.
            url = URL(quote(path + self._query, safe=string.punctuation), encoded=True)
            async with (await self.filesystem.set_session()).get(url, headers=headers, **options) as reply:
                if reply.status in _BUSY and not is_last:
                    raise _Busy(reply.headers.get("Retry-After", ""))
                if reply.status >= 400 and reply.status != _NO_SUCH_RANGE:
                    gone, denied = reply.status in _GONE, reply.status in _DENIED
                    kind = FileNotFoundError if gone else PermissionError if denied else OSError
                    raise kind(f"The server answered {reply.status} {reply.reason}")
                return await receive(reply)

        async def run() -> T:
            for wait in _WAITS:
                try:
                    return await attempt(False)
                except _Busy as busy:
                    await asyncio.sleep(min(int(str(busy)), _MAX_WAIT) if str(busy).isdecimal() else wait)
                except (aiohttp.ClientPayloadError, aiohttp.ServerDisconnectedError):
                    await asyncio.sleep(wait)
            return await attempt(True)

        with self.requesting(path):
            result: T = sync(self.filesystem.loop, run)
        return result

    def _probe(self, path: str) -> _Probe | None:
        """Asks by a GET, since a signed URL allows no HEAD."""

        async def look(reply: Any) -> _Probe | None:
            if reply.url.path.endswith("/"):
                return None
            version = _version(reply)
            # The ranges of a file that is stored compressed are not those of its content.
            is_ranged = (
                reply.status == _PARTIAL and reply.headers.get("Content-Encoding", "identity") == "identity"
            )
            return _Probe(version, is_ranged and version[0] is not None and _is_telling(reply))

        try:
            return self._get(path, "bytes=0-0", look)
        except FileNotFoundError:
            return None

    def version(self, path: str) -> Version | None:
        found = self._probe(path)
        return found and found.version

    def open(self, path: str) -> ReadFile:
        found = self._probe(path)
        if found is None:
            raise FileNotFoundError(errno.ENOENT, "No such file", self.display(path))
        if found.is_rangeable:
            return RemoteReadFile(self, path, found.version)
        if (found.version[0] or 0) > _QUIET_DOWNLOAD_SIZE:
            notify(f"{path} is downloaded whole: its server gives no ranges, or cannot tell versions apart")
        copy = tempfile.TemporaryFile()  # noqa: SIM115

        async def download(reply: Any) -> Version:
            copy.truncate(copy.seek(0))
            async for chunk in reply.content.iter_chunked(1 << 20):
                copy.write(chunk)
            return _version(reply)

        tag = self._get(path, None, download)[1]
        file = StreamReadFile(copy)
        file.name, file.version = path, (found.version[0], tag)
        return file

    def fetch(self, path: str, version: Version, offset: int, buffer: memoryview) -> int:
        async def receive(reply: Any) -> int:
            if _version(reply) != version:
                raise OverwrittenError.at(path)
            if reply.status == _WHOLE:  # A server may ignore any one range.
                for start in range(0, offset, 1 << 20):
                    await reply.content.readexactly(min(1 << 20, offset - start))
            elif not reply.headers.get("Content-Range", "").startswith(f"bytes {offset}-"):
                raise OSError("the server does not honour range requests")
            data = (
                await reply.content.readexactly(len(buffer))
                if reply.status == _WHOLE
                else (await reply.read())[: len(buffer)]
            )
            buffer[: len(data)] = data
            return len(data)

        return self._get(path, f"bytes={offset}-{offset + len(buffer) - 1}", receive)

    def create(self, path: str, durable: bool) -> WriteFile:
        raise OSError(errno.EROFS, "A web server can only be read", self.display(path))

    def names(self, folder: str) -> list[str]:
        """The names that the folder's page links to. Most servers have no such page, and refuse it."""
        try:
            return super().names(folder.rstrip("/") + "/")
        except OSError:
            return []


def _version(reply: Any) -> Version:
    headers = reply.headers
    is_ranged = reply.status in (_PARTIAL, _NO_SUCH_RANGE)
    size = headers.get("Content-Range" if is_ranged else "Content-Length", "").rpartition("/")[2]
    return int(size) if size.isdecimal() else None, headers.get("ETag") or headers.get("Last-Modified")


def _is_telling(reply: Any) -> bool:
    if tag := reply.headers.get("ETag"):
        return not tag.startswith("W/")
    try:
        now, modified = (parsedate_to_datetime(reply.headers[name]) for name in ("Date", "Last-Modified"))
        return (now - modified).total_seconds() >= _SETTLED_SECONDS
    except (KeyError, ValueError, TypeError):
        return False
