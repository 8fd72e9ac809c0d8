"""From a URL to the storage that serves it."""

from typing import Any

import fsspec

from bundle._core.errors import UnsupportedError
from bundle._storage.base import Location
from bundle._storage.remote import RemoteStorage

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}


def resolve_url(url: str, protocol: str, options: dict[str, Any]) -> Location:
    extra = _EXTRAS.get(protocol)
    try:
        filesystem, path = fsspec.core.url_to_fs(url, **options)
    except ImportError as error:
        advice = f"install the extra tensorbundle[{extra}]" if extra else str(error)
        raise UnsupportedError(f"{protocol}:// needs a package that is missing: {advice}") from error
    if url.endswith("/"):
        path += "/"
    if extra == "s3":
        from bundle._storage.s3 import S3Storage

        return Location(S3Storage(filesystem, protocol), path)
    return Location(RemoteStorage(filesystem, protocol), path)
