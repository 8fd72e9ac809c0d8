"""From a URL to the storage that serves it."""

from importlib import import_module
from typing import Any, NamedTuple

import fsspec

from bundle._core.errors import UnsupportedError
from bundle._core.reporting import without_secrets
from bundle._storage.backends.remote import RemoteStorage
from bundle._storage.base import Location


class _Service(NamedTuple):
    module: str
    storage: str
    extra: str | None = None
    reserved: tuple[str, ...] = ()  # What its client would not take as part of a name.


_S3 = _Service("s3", "S3Storage", "s3", ("?versionId=",))
_GCS = _Service("gcs", "GcsStorage", "gcs", ("?generation=",))
_AZURE = _Service("azure", "AzureStorage", "azure", ("?", "#"))
_SERVICES = {
    **dict.fromkeys(("s3", "s3a"), _S3),
    **dict.fromkeys(("gs", "gcs"), _GCS),
    **dict.fromkeys(("az", "abfs", "abfss"), _AZURE),
    "hf": _Service("hub", "HubStorage"),
}


def resolve_url(url: str, protocol: str, options: dict[str, Any]) -> Location:
    service = None if url.startswith("hf://buckets/") else _SERVICES.get(protocol)
    if service:
        for mark in service.reserved:
            if mark in url:
                raise ValueError(
                    f"{without_secrets(url)}: a {protocol}:// path cannot hold {mark!r}; "
                    "only current versions are read"
                )
    is_web = protocol in ("http", "https")
    try:
        if is_web:
            from bundle._storage.backends.http import web_location

            return web_location(url, protocol, options)
        filesystem, path = fsspec.core.url_to_fs(url, **options)
    except ImportError as error:
        advice = (
            f"install the extra tensorbundle[{service.extra}]" if service and service.extra else str(error)
        )
        raise UnsupportedError(f"{protocol}:// needs a package that is missing: {advice}") from error
    kind = (
        getattr(import_module(f"bundle._storage.backends.{service.module}"), service.storage)
        if service
        else RemoteStorage
    )
    return Location(kind(filesystem, protocol), path + "/" if url.endswith("/") else path)
