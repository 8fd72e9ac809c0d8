"""Opens and loads a checkpoint of any format."""

import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, TypeVar

from bundle._checkpoint import checksums, state_file
from bundle._checkpoint.damage import DAMAGE, as_damage, first_intact
from bundle._checkpoint.identify import Found, identify
from bundle._core.errors import BundleError, OverwrittenError, UnsupportedError
from bundle._core.reporting import notify
from bundle._core.source import Source, inside
from bundle._core.tensors import Tensors
from bundle._formats.bundle import FORMAT as BUNDLE
from bundle._formats.bundle.reader import BundleTensors
from bundle._formats.weight_maps import SHARD
from bundle._state.memory import MemoryTensors
from bundle._state.opening import of_state
from bundle._state.restore import restore
from bundle._state.restore.leeway import Leeway, Patterns
from bundle._storage import Location, Options, PathLike, resolve
from bundle._storage.base import Listing

T = TypeVar("T")
Input = str | os.PathLike[str] | Mapping[Any, Any]

_ATTEMPTS = 50


def open(path: PathLike, *, base: Any = None, storage_options: Options = None) -> Source:
    """A checkpoint of any format, as a read-only mapping of key to array that reads on demand.

    `base` is for a delta whose base has moved.
    """
    tensors = open_with_retry(resolve(path, storage_options), partial(with_base, base, storage_options))
    source = Source.__new__(BundleReader if isinstance(tensors, BundleTensors) else Source)
    Source.__init__(source, tensors)
    return source


def load(
    path: PathLike | Source,
    *,
    framework: str | None = None,
    into: Any = None,
    strict: bool = True,
    fresh: Patterns = (),
    skip: Patterns = (),
    verify_first: bool = True,
    base: Any = None,
    storage_options: Options = None,
) -> Any:
    """What was saved, verified. A source that is given stays open.

    `framework` is "numpy", "torch", "jax" or "tensorflow". `into` is a template whose tensors and
    objects are restored in place; unless `strict` is false, its keys must be exactly the saved ones.
    Without `verify_first` it is filled in one pass, so damage raises only after it has changed.
    `fresh` names the parts that may stay as they are, and `skip` those that are not restored.
    `base` is for a delta whose base has moved.
    """
    leeway = Leeway.of(fresh, skip)
    if isinstance(path, Source):
        return restore(
            with_base(base, storage_options, inside(path), into is not None),
            framework,
            into,
            strict,
            verify_first,
            leeway=leeway,
        )

    def read(tensors: Tensors) -> Any:
        with with_base(base, storage_options, tensors, into is not None):
            if (shard := SHARD.fullmatch(tensors.traits.locations[0].name)) and int(shard["count"]) > 1:
                notify(
                    f"{tensors.name} is only shard {int(shard['number'])} of {int(shard['count'])}; "
                    "its folder opens the whole"
                )
            return restore(tensors, framework, into, strict, verify_first, leeway=leeway)

    return open_with_retry(resolve(path, storage_options), read, falls_back=True)


def with_base(base: Any, storage_options: Options, tensors: Tensors, may_change: bool = False) -> Tensors:
    """Anything but a delta needs no base, so a loop may pass one for every checkpoint that it reads.

    A base in memory `may_change` if it could be part of a template. It is then copied first.
    """
    if base is None or not (isinstance(tensors, BundleTensors) and tensors.is_delta):
        return tensors
    opened = as_base(base, storage_options)
    if may_change and not opened.traits.locations:
        keys = filter(opened.__contains__, tensors.keys())
        opened = MemoryTensors({key: opened.read_whole([key])[0].copy() for key in keys})
    tensors.use_base(opened)
    return tensors


def as_base(given: Any, storage_options: Options) -> Tensors:
    """A path, a source, or any state that can be saved."""
    is_path = isinstance(given, str | os.PathLike | Location)
    return as_tensors(given, storage_options) if is_path else of_state(given, None)


def as_tensors(given: Input | Location, storage_options: Options = None) -> Tensors:
    """What an operation accepts: a source, a mapping or a path."""
    if isinstance(given, Mapping):
        return of_state(given)
    return inside(open(given, storage_options=storage_options))


def open_with_retry(path: Location, use: Callable[[Tensors], T], falls_back: bool = False) -> T:
    """In a folder that is being written, what was chosen may go while it is read. It is then chosen again.

    With `falls_back`, a run's damaged steps are passed over.
    """
    found = identify(path)
    if isinstance(found, Found):
        return use(found.open())
    from bundle._checkpoint.run_or_model import checkpoints_of

    folder = found.location
    listing = state_file.listing_of(folder)

    def attempt(choice: Location) -> T | Exception:
        try:
            checksums.expect_sound_weights(choice)
            return open_with_retry(choice, use)
        except DAMAGE as error:
            if _has_changed(folder, listing):
                raise
            return as_damage(error, partial(as_tensors, choice), choice)

    for _ in range(_ATTEMPTS):
        try:
            choices = checkpoints_of(folder, listing)
            if falls_back and (len(choices) > 1 or choices[0].name.startswith("checkpoint-")):
                return first_intact(choices, attempt, folder)
            return open_with_retry(choices[0], use)
        except (BundleError, FileNotFoundError):
            if not _has_changed(folder, listing):
                raise
            listing = state_file.listing_of(folder)
    raise OverwrittenError(f"the checkpoints in {folder} are replaced faster than they can be read")


def _has_changed(folder: Location, listing: Listing) -> bool:
    return set(state_file.listing_of(folder).names) != set(listing.names)


def find(path: Location) -> Found:
    """The one checkpoint that the path stands for."""
    found = identify(path)
    if isinstance(found, Found):
        return found
    from bundle._checkpoint.run_or_model import checkpoints_of

    return find(checkpoints_of(found.location, state_file.listing_of(found.location))[0])


class BundleReader(Source):
    """A bundle as a read-only mapping of key to array, in key order. Threads may share it.

    `path` is the prefix, any of the bundle's files, or its folder. With `mmap`, arrays are
    read-only, and are views of the file where the storage and the layout allow.
    """

    _tensors: BundleTensors

    def __init__(
        self,
        path: PathLike,
        *,
        verify: bool = True,
        mmap: bool = False,
        threads: int | None = None,
        storage_options: Options = None,
    ) -> None:
        found = find(resolve(path, storage_options))
        if found.format is not BUNDLE:
            raise UnsupportedError(
                f"{found.location} is not a tensor bundle; `bundle.open` and `convert` read other formats"
            )
        is_usual = found.opened and verify and not mmap and threads is None
        super().__init__(found.open() if is_usual else BundleTensors(found.location, verify, mmap, threads))

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors.listing().rows)

    def __len__(self) -> int:
        return len(self._tensors.listing().rows)
