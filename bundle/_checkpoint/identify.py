"""Decides what a path is, for every reader, writer and verb."""

import errno
import os
import re
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from bundle._checkpoint import state_file
from bundle._checkpoint.folders import checkpoints_in, not_found
from bundle._core.errors import BundleError, CorruptError, OverwrittenError, UnsupportedError
from bundle._core.reporting import listed
from bundle._core.tensors import Tensors
from bundle._formats import format_of
from bundle._formats.base import Format
from bundle._formats.bundle import FORMAT as BUNDLE
from bundle._formats.bundle.index import DATA_SUFFIX, BundleFiles, prefix_of
from bundle._formats.bundle.reader import BundleTensors
from bundle._formats.bundle.table import has_magic
from bundle._storage import Location
from bundle._storage.commit.staging import run_requests

# A name beside this one, such as NAME.index, would be another repository.
_HUB_REPOSITORY = re.compile(r"hf://(?!buckets/)((datasets|spaces)/)?[^/]+/[^/]+")


class Found(NamedTuple):
    """One checkpoint: a bundle's prefix, or a file."""

    location: Location
    format: Format | None  # None for a file that is no checkpoint, or is too damaged to tell.
    opened: Tensors | None = None  # If identifying it has opened it already.

    def open(self) -> Tensors:
        if self.format is None:
            raise self.location.open().damaged("it is damaged, or is not a checkpoint of any known format")
        return self.opened or self.format.open(self.location)

    def __str__(self) -> str:
        return f"the bundle {self.location}.index" if self.format is BUNDLE else f"the file {self.location}"


class Folder(NamedTuple):
    location: Location

    def __str__(self) -> str:
        return f"the folder {self.location / ''}"


def identify(path: Location) -> Found | Folder:
    """What reading the path opens. `run_or_model.checkpoints_of` chooses among a folder's checkpoints."""
    found = candidates(path, is_reader=True)
    if len(found) > 1:
        raise BundleError(
            f"{path} could be {' or '.join(map(str, found))}; name the one you mean, or rename one"
        )
    return found[0] if found else _last_resort(path)


def candidates(path: Location, is_reader: bool = False) -> list[Found | Folder]:
    """Every checkpoint, or folder of them, that the path names. A write must leave exactly one.

    On a store each probe is a request, so a reader stops as soon as it can.
    """
    if not path.name or _HUB_REPOSITORY.fullmatch(str(path)):
        return [Folder(path)]
    if "*" in path.name and (entry := checkpoints_in(path.folder, path.folder.names()).get(path.name)):
        return [Found(path, entry.format)]
    prefix = prefix_of(path)
    if prefix != path and (bundles := [found for p in (path, prefix) if (found := _bundle(p, is_reader))]):
        return list(bundles)
    probes = partial(_bundle, path, is_reader), partial(_file, path), partial(_folder, path)
    if not (is_reader and path.storage.is_store):
        bundle, file, folder = run_requests(path, probes)
    else:
        bundle = probes[0]()
        file = probes[1]() if "." in path.name or not bundle else None
        folder = None if bundle or file else Folder(path) if path.names() else None
    if isinstance(file, Found) and file.format and file.format.name == "foreign" and is_marker(path):
        file = None if bundle else _linked_bundle(path) or file
    return [found for found in (bundle, file, folder) if found]


def _bundle(prefix: Location, opens: bool) -> Found | None:
    index = prefix + ".index"
    try:
        if opens:
            with suppress(CorruptError, UnsupportedError):
                return Found(prefix, BUNDLE, BundleTensors(prefix))
        elif not index.exists():
            return None
        # It may be another program's index, or the page that a web server gives for any unknown name.
        is_ours = has_magic(index.open()) or BundleFiles(prefix).among(prefix.folder.names())
        return Found(prefix, BUNDLE) if is_ours else None
    except (CorruptError, OverwrittenError):  # It changed while it was read, so another writer is at work.
        return Found(prefix, BUNDLE)
    except OSError as error:
        _expect_absence(error, prefix)
        return None


def _file(path: Location) -> Found | None:
    """A sharded checkpoint goes by the name that it would have as one file, too."""
    if re.search(DATA_SUFFIX + r"\Z", path.name):
        return None
    indexes = [path + ".index.json"] if "." in path.name else []
    if variant := re.fullmatch(r"(.+)\.([\w-]+)(\.safetensors|\.bin)", path.name):
        indexes.append(path.folder / variant.expand(r"\1\3.index.\2.json"))
    for location in (path, *indexes):
        try:
            if location.storage.is_store or location.exists():
                form = format_of(location)
                return form and Found(location, form)
        except CorruptError:
            return None
        except OSError as error:
            _expect_absence(error, path)
    return None


def _folder(path: Location) -> Folder | None:
    if not (path.storage.is_store or path.storage.is_folder(path.path)):
        return None
    from bundle._checkpoint.run_or_model import holds_any

    try:
        return Folder(path) if holds_any(path) else None
    except PermissionError:
        return None


def _expect_absence(error: OSError, path: Location) -> None:
    """A store denies what is merely absent to one who may not list it, and a web server may say anything.

    `_last_resort` raises such an error again if nothing else is found.
    """
    is_denial = isinstance(error, PermissionError) and path.storage.is_store
    if not (isinstance(error, FileNotFoundError) or is_denial or not path.storage.is_listable):
        raise error


def is_marker(path: Location) -> bool:
    from bundle._formats.foreign import MARKER

    return (file := path.open()).size == len(MARKER) and file.read(0, file.size) == MARKER


def _linked_bundle(marker: Location) -> Found | None:
    """Lightning's last.ckpt may be a link to a marker."""
    if marker.storage.is_store or not os.path.islink(marker.path):
        return None
    return _bundle(Location(marker.storage, os.path.realpath(marker.path)), False)


def _last_resort(path: Location) -> Found | Folder:
    """What the path names when it names no sound checkpoint directly."""
    from bundle._formats.tf_v1 import V1_SHARD
    from bundle._formats.weight_maps import INDEX, whole_name

    prefix, is_file = prefix_of(path), path.exists()
    if (prefix + ".index").exists() and (prefix != path or not is_file):
        return Found(prefix, BUNDLE)
    if prefix != path and (file := _file(prefix)):  # A V1 checkpoint has a .meta file too.
        return file
    if is_file and prefix != path:
        raise _no_index(prefix)
    if is_file and path.name == state_file.NAME and not state_file.is_foreign(path.folder):
        return Folder(path.folder)
    if is_file:
        return Found(path, format_of(path))
    if INDEX.fullmatch(path.name) and (file := _file(path.folder / whole_name(path.name))):
        return file
    if path.storage.is_folder(path.path) or not path.storage.is_listable:
        return Folder(path)
    wanted, first_shards = V1_SHARD.fullmatch(prefix.name), {}
    beside = []
    with suppress(OSError, ValueError):  # A repository on the hub has no parent that can be listed.
        beside = sorted(prefix.folder.names(), reverse=True)
    for shard in filter(None, map(V1_SHARD.fullmatch, beside)):
        if shard.groups() == wanted.groups() if wanted else shard["prefix"] == prefix.name:
            first_shards[shard["count"]] = shard[0]
    if len(first_shards) > 1:
        raise BundleError(
            f"{prefix} has shards of several saves; name one of {listed(sorted(first_shards.values()))}"
        )
    if not first_shards and BundleFiles(prefix).among(beside):
        raise _no_index(prefix)
    if not first_shards:
        raise not_found(path)
    return Found(first := prefix.folder / first_shards.popitem()[1], format_of(first))


def _no_index(prefix: Location) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, "The bundle's index is missing", str(prefix + ".index"))
