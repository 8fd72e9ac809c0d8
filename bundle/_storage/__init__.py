"""Where bytes are kept: local files and object stores, behind one seam."""

import os
import re
from collections.abc import Mapping
from typing import Any

from bundle._core.reporting import without_secrets
from bundle._storage.backends.local import LocalStorage
from bundle._storage.base import Location, ReadFile, Storage, WriteFile

__all__ = ["Location", "Options", "PathLike", "ReadFile", "Storage", "WriteFile", "resolve"]

PathLike = str | os.PathLike[str] | Location
Options = Mapping[str, Any] | None

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")
_CHAIN = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+(://[^:]*)?::([A-Za-z0-9+.-]+::)*[A-Za-z0-9+.-]+://")


def resolve(path: PathLike, options: Options = None) -> Location:
    if isinstance(path, Location):
        return path
    text = os.fsdecode(path).removeprefix("file://")
    if not text:
        raise ValueError("the path is empty")
    if _CHAIN.match(text) and not _URL.match(text):
        raise ValueError(
            f"{without_secrets(text)} chains file systems; give the URL after the last '::' by itself"
        )
    if url := _URL.match(text):
        from bundle._storage.backends.stores import resolve_url

        return resolve_url(text, url[1], dict(options or {}))
    # Absolute, so that a later chdir cannot redirect it; not normalised, as ".." may follow a link.
    return Location(LocalStorage(), text if os.path.isabs(text) else os.path.join(os.getcwd(), text))
