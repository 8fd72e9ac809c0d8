"""Removes a merge's inputs, so that a merge that is interrupted while doing so can be run again.

`.DEST.moving` is JSON: the version of the merged index, and that of each input's index.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from bundle._bundle import locate
from bundle._bundle.index import BundleFiles, data_files_among
from bundle._bundle.merge_plan import Input
from bundle._storage import Location
from bundle._storage.base import Version
from bundle._storage.staging import locked, replacing

_VERSION = 1
Removals = list[tuple[Location, Version]]


def _journal(dest: Location) -> Location:
    return dest.folder / f".{dest.name}.moving"


def begin(dest: Location, inputs: Sequence[Input], durable: bool) -> Removals:
    """Called under the destination's lock, once the merge is committed."""
    versions = {source.prefix.path: source.version for source in inputs}
    document = {"version": _VERSION, "merged": (dest + ".index").version(), "inputs": versions}
    with replacing(_journal(dest), durable) as file:
        file.write_at(0, memoryview(json.dumps(document).encode()))
    return [(source.prefix, source.version) for source in inputs]


def interrupted(dest: Location, inputs: Sequence[Location]) -> Removals | None:
    """What is left to remove, if `dest` already holds the merge of these inputs."""
    if not _journal(dest).exists():
        return None
    file = _journal(dest).open()
    try:
        document: Any = json.loads(file.read(0, file.size))
        versions = {path: tuple(version) for path, version in document["inputs"].items()}
        if document["version"] != _VERSION or tuple(document["merged"]) != (dest + ".index").version():
            return None
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return None
    by_folder = {dest.storage.split(path)[0]: path for path in versions}
    removals = []
    for given in inputs:  # Only what the caller names is removed, whatever the journal says.
        names = (given.path, locate.without_suffix(given).path, by_folder.get(given.path.rstrip("/")))
        path = next((name for name in names if name in versions), None)
        if path is None:
            return None
        prefix = Location(given.storage, path)
        if not _is_dest(prefix, dest) and (prefix + ".index").version() not in (None, versions[path]):
            return None
        removals.append((prefix, versions[path]))
    return removals


def finish(dest: Location, removals: Removals, durable: bool) -> None:
    folders: dict[Location, dict[str, Version]] = defaultdict(dict)
    for prefix, version in removals:
        if not _is_dest(prefix, dest):
            folders[prefix.folder][prefix.name] = version
    for folder, versions in folders.items():
        if not (names := folder.names()):  # Listed once, as a folder may hold thousands of inputs.
            continue
        data = data_files_among(names)
        for name, version in versions.items():
            files = BundleFiles(folder / name)
            with locked(folder / name):
                if files.index.version() in (None, version):  # Not if it has been saved anew.
                    files.remove(data[name], durable)
        if durable:  # Or a power loss could bring an input back, and not the journal.
            folder.storage.sync_folder(folder.path)
    _journal(dest).remove()


def _is_dest(prefix: Location, dest: Location) -> bool:
    if dest.storage.is_store:  # There, equal versions mean only equal bytes.
        return prefix.path == dest.path
    return (prefix + ".index").version() == (dest + ".index").version()
