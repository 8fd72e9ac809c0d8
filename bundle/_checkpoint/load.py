"""Opens and loads a checkpoint of any format."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from bundle._checkpoint import identify as locate
from bundle._core.errors import BundleError, OverwrittenError
from bundle._core.reporting import notify
from bundle._core.source import Source, inside
from bundle._core.tensors import Tensors
from bundle._formats import format_of
from bundle._formats.bundle.reader import BundleReader, BundleTensors
from bundle._formats.weight_maps import SHARD
from bundle._state.restore import restore
from bundle._storage import Location, Options, PathLike, resolve

T = TypeVar("T")
Input = str | os.PathLike[str] | Mapping[Any, Any]

_ATTEMPTS = 50


def open(path: PathLike, *, storage_options: Options = None) -> Source:
    """A checkpoint of any format, as a read-only mapping of key to array that reads on demand."""
    tensors = following(resolve(path, storage_options), lambda opened: opened)
    source = Source.__new__(BundleReader if isinstance(tensors, BundleTensors) else Source)
    Source.__init__(source, tensors)
    return source


def load(
    path: PathLike | Source,
    *,
    framework: str | None = None,
    into: Any = None,
    strict: bool = True,
    verify_first: bool = True,
    storage_options: Options = None,
) -> Any:
    """What was saved, verified. A source that is given stays open.

    `framework` is "numpy", "torch", "jax" or "tensorflow". `into` is a template whose tensors and
    objects are restored in place; unless `strict` is false, its keys must be exactly the saved ones.
    Without `verify_first` it is filled in one pass, so damage raises only after it has changed.
    """
    if isinstance(path, Source):
        return restore(inside(path), framework, into, strict, verify_first)

    def read(tensors: Tensors) -> Any:
        with tensors:
            return restore(tensors, framework, into, strict, verify_first)

    return following(resolve(path, storage_options), read)


def as_tensors(given: Input | Location, storage_options: Options = None) -> Tensors:
    """What an operation accepts: a source, a mapping or a path."""
    if isinstance(given, Mapping):
        from bundle._checkpoint.save import of_state

        return of_state(given)
    return inside(open(given, storage_options=storage_options))


def following(path: Location, use: Callable[[Tensors], T]) -> T:
    """In a live run's folder, the latest step may be deleted while it is read. There is then a later one."""
    if direct := _bundle_at(path):
        return use(direct)
    found = _find(path)
    for _ in range(_ATTEMPTS):
        try:
            return use(_open(path, found))
        except (FileNotFoundError, OverwrittenError):
            if found == path or found == (found := _find(path)):
                raise
    return use(_open(path, found))


def _bundle_at(prefix: Location) -> Tensors | None:
    """Tried before any looking, which on a store would cost a request each time."""
    try:
        tensors = BundleTensors(prefix)
    except (FileNotFoundError, PermissionError):
        return None
    if "." in prefix.name and prefix.exists():
        if prefix.name.endswith((".pt", ".pth", ".safetensors")):
            raise BundleError(f"{prefix} is both a file and the prefix of a bundle; rename one of them")
        with suppress(BundleError):
            if format_of(prefix).writer:
                notify(f"{prefix} opens as a bundle's prefix, which hides the file of that name")
    return tensors


def _find(path: Location) -> Location:
    if not path.storage.is_store and os.path.islink(
        path.path
    ):  # To a marker, as Lightning's last.ckpt may be.
        linked = Location(path.storage, os.path.realpath(path.path))
        if linked.exists() and locate.has_index(linked):
            return linked
    if found := locate.find(path):
        return found
    from bundle._checkpoint import folders

    return folders.find(path)


def _open(path: Location, found: Location) -> Tensors:
    if locate.has_index(found):
        if found.path.startswith((path / "").path):
            from bundle._checkpoint import folders

            folders.mention_models(path, found)
        return BundleTensors(found)
    tensors = format_of(found).open(found)
    if (shard := SHARD.fullmatch(found.name)) and int(shard["count"]) > 1:
        notify(
            f"{found} is only shard {int(shard['number'])} of {int(shard['count'])}; its folder opens the "
            f"whole"
        )
    return tensors
