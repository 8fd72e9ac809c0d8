"""A write in progress: its temporary files, and the steps by which it replaces a checkpoint.

The rule: never touch a data file that the live index names. New data goes under names that the
live index does not use, and replacing the index is the commit. When the final names are taken,
the new data is first committed under spare names, and then once more under the final ones.
"""

import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple, Self, TypeVar

from bundle._core.parallel import run_all
from bundle._storage.base import Listing, Location, Version, WriteFile
from bundle._storage.commit.leases import Lease, take_lease

T = TypeVar("T")


class FileSet(ABC):
    """How one format names the files of a checkpoint."""

    index: Location
    sweeps_all = False  # Whether its writers also clear what dead writers of other names left.

    @abstractmethod
    def among(self, names: Iterable[str]) -> set[str]:
        """Those of a folder's files that are this checkpoint's data, live or not."""

    @abstractmethod
    def live(self) -> set[str]:
        """The data files that the index names now. Raises if it is missing or cannot be parsed."""

    @abstractmethod
    def data_names(self, count: int, attempt: int) -> list[str]:
        """At least `count` names: the final ones for attempt 0, and new spare ones for each later one."""

    def plan(self, count: int, taken: Collection[str]) -> list[list[str]]:
        """The names for each step of a commit."""
        attempt = 0
        while any(name in taken for name in self.data_names(count, attempt)):
            attempt += 1
        return [self.data_names(count, step) for step in dict.fromkeys((attempt, 0))]


class Data(NamedTuple):
    location: Location
    disposable: bool  # Written under the lease, and already synced, so it can be renamed into place.


@dataclass
class _Litter:
    lease: Location
    release: Callable[[], None] | None
    owner: int = field(default_factory=os.getpid)
    open_files: list[WriteFile] = field(default_factory=list)
    names: set[str] | None = field(default_factory=set)  # None once others may write under the lease.

    def clear(self) -> None:
        if os.getpid() != self.owner:
            return
        folder = self.lease.folder
        # What cannot be removed now is swept by a later write, and must not hide the real error.
        try:
            for file in self.open_files:
                file.discard()
            with suppress(OSError):
                names = folder.names() if self.names is None else self.names
                staged_names = sorted(name for name in names if name.startswith(self.lease.name + "."))
                run_requests(folder, [(folder / name).remove for name in staged_names])
        finally:
            if self.release:
                with suppress(OSError):
                    self.release()


def run_requests(place: Location, jobs: Sequence[Callable[[], T]]) -> list[T]:
    return run_all(jobs, place.storage.min_threads)


class Staging(ABC):
    """Owns every name made from its lease, and removes them all when closed or collected."""

    def __init__(self, target: Location, durable: bool, listing: Listing, files: FileSet | None) -> None:
        self.target, self.durable, self.listing, self._files = target, durable, listing, files
        self._lease, release = take_lease(target, durable)
        self._litter = _Litter(self._lease.location, release)
        self.close = weakref.finalize(self, self._litter.clear)
        self.close.atexit = False  # An exit handler may still be finishing the write.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def files(self) -> FileSet:
        assert self._files is not None
        return self._files

    def share(self) -> Lease:
        """A ticket under which other processes can write."""
        self._litter.names = None
        return self._lease

    def restrict(self, file: Location) -> None:
        """Makes a file that the new checkpoint will share no more readable than its own files."""
        self._lease.grant(file, None)

    def _fresh_name(self) -> Location:
        name = self._lease.fresh_name()
        if self._litter.names is not None:
            self._litter.names.add(name.name)
        return name

    def _tracked(self, file: WriteFile) -> WriteFile:
        self._litter.open_files.append(file)
        return file

    @abstractmethod
    def create_sole(self) -> tuple[Location, WriteFile]:
        """The new checkpoint's only data file, or the checkpoint itself if it is one file."""

    @abstractmethod
    def publish(self, sole: Location) -> None:
        """Make that finished file the checkpoint, for a format with no index."""

    @abstractmethod
    def exclusively(self, job: Callable[[], T]) -> T:
        """Run a job that commits or removes, so that no other writer's is mixed with it."""

    @abstractmethod
    def commit(
        self, data: Sequence[Data], make_index: Callable[[list[str]], bytes], confirm: Callable[[], None]
    ) -> Version | None:
        """Publish `data` and its index, and return the version of that. `confirm` may veto at the last."""

    @abstractmethod
    def remove(self, index: Version | None) -> bool:
        """Remove the checkpoint, unless its index is there in another version than this.

        The index goes first, so what is left is never a broken checkpoint.
        """

    def sync(self) -> None:
        if self.durable:
            self.target.storage.sync_folder(self.target.folder.path)
