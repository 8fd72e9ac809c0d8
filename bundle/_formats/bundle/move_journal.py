"""Removes a merge's inputs, so that a merge that is interrupted while doing so can be run again.

`.DEST.moving` is JSON: the version of the merged index, and that of each input's index.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

from bundle._formats.bundle.index import BundleFiles, data_files_among, prefix_of
from bundle._storage import Location
from bundle._storage.base import Listing, Version
from bundle._storage.commit import replacing, stage

_VERSION = 1
Removals = list[tuple[Location, Version]]


def _journal(dest: Location) -> Location:
    return dest.folder / f".{dest.name}.moving"


def begin(dest: Location, inputs: Removals, durable: bool) -> None:
    """Called under the destination's claim, once the merge is committed."""
    versions = {prefix.path: version for prefix, version in inputs}
    document = {"version": _VERSION, "merged": (dest + ".index").version(), "inputs": versions}
    with replacing(_journal(dest), durable) as file:
        file.write_at(0, memoryview(json.dumps(document).encode()))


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
        names = (given.path, prefix_of(given).path, by_folder.get(given.path.rstrip("/")))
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
        listing = folder.listing()  # Once, as a folder may hold thousands of inputs.
        if not listing.names:
            continue
        data, present = data_files_among(listing.names), set(listing.names)
        for name, version in versions.items():
            bundle_listing = Listing([*data[name], *present & {f"{name}.index"}], listing.versions)
            with stage(folder / name, durable, BundleFiles, bundle_listing) as staging:
                staging.exclusively(partial(staging.remove, version))  # Not if it has been saved anew.
        if durable:  # Or a power loss could bring an input back, and not the journal.
            folder.storage.sync_folder(folder.path)
    _journal(dest).remove()


def _is_dest(prefix: Location, dest: Location) -> bool:
    return (prefix + ".index").is_same_file(dest + ".index")
