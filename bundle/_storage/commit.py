"""Replacing a checkpoint that is an index and several data files.

The rule: never touch a data file that the live index names. New data goes under names that the
live index does not use, and replacing the index is the commit. When the live index uses the
final names, the new data is first committed under spare names, and then once more under the
final ones. The folder is synced between steps, so a power loss cannot reorder them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import NamedTuple

from bundle._core.reporting import notify
from bundle._storage.base import Location
from bundle._storage.staging import Staging, fresh_name


class FileSet(ABC):
    """How one format names the files of a checkpoint."""

    index: Location

    @abstractmethod
    def present(self) -> set[str]:
        """The data files in the folder that belong to this checkpoint, live or not."""

    @abstractmethod
    def live(self) -> set[str]:
        """The data files that the index names now; all that are present if it cannot be parsed."""

    @abstractmethod
    def data_names(self, count: int, attempt: int) -> list[str]:
        """At least `count` names: the final ones for attempt 0, and new spare ones for each later one."""

    def plan(self, count: int) -> list[list[str]]:
        """The names for each step of a commit."""
        live, attempt = self.live(), 0
        while not live.isdisjoint(self.data_names(count, attempt)):
            attempt += 1
        return [self.data_names(count, step) for step in dict.fromkeys((attempt, 0))]

    def tidy(self, durable: bool = True) -> None:
        """Remove the data files that the index does not name. The caller holds the lock."""
        self._remove_data(self.present() - self.live(), durable)

    def _remove_data(self, names: set[str], durable: bool) -> None:
        if names and durable:  # Until the index's state is on the disk, it cannot vouch for a removal.
            self.index.storage.sync_folder(self.index.folder.path)
        for name in sorted(names):
            (self.index.folder / name).remove()


class Data(NamedTuple):
    location: Location
    disposable: bool  # Ours and already synced, so it can be renamed into place.


def commit(
    staging: Staging,
    files: FileSet,
    data: Sequence[Data],
    make_index: Callable[[list[str]], bytes],
    confirm: Callable[[], None] = lambda: None,
) -> None:
    """Publish `data` and its index. The caller holds the lock; `confirm` may veto at the last moment."""
    folder, is_store = files.index.folder, files.index.storage.is_store
    steps = files.plan(len(data))
    indexes = [make_index(names) for names in steps]
    staged = [fresh_name(staging.lease) for _ in steps]
    if not is_store:  # Both are written now, so that a full disk fails before the commit.
        for location, index in zip(staged, indexes, strict=True):
            location.write(index, staging.durable)
    in_doubt = False

    def publish(step: int, sources: Sequence[Data]) -> None:
        nonlocal in_doubt
        for source, name in zip_longest(sources, steps[step]):
            _place(source, folder / name, staging.durable)
        if step == 0:
            confirm()
        staging.sync()
        if is_store:
            in_doubt = True  # A request that seems to fail may yet land, and would need its data.
            files.index.write(indexes[step], staging.durable)
            in_doubt = False
        else:
            folder.storage.rename(staged[step].path, files.index.path)
        staging.sync()

    try:
        staging.sync()  # A writer that was killed may have left the live index unsynced.
        publish(0, data)
        if len(steps) > 1:
            try:
                publish(1, [Data(folder / name, False) for name in steps[0][: len(data)]])
            except OSError as error:
                notify(f"{staging.target} is saved, but its data files may keep spare names: {error}")
    finally:
        if not in_doubt:
            with suppress(OSError):
                files.tidy(staging.durable)


def _place(source: Data | None, target: Location, durable: bool) -> None:
    if source and source.location == target:
        return
    if not target.storage.is_store:
        target.remove()
    if source is None:
        target.write(b"", durable)
    elif source.disposable and not target.storage.is_store:
        target.storage.rename(source.location.path, target.path)
    else:
        source.location.copy_to(target, durable)
