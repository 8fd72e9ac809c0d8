"""The commit on a file system: renames under a claim, with the folder synced so none is reordered."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import TypeVar

from bundle._core.errors import BundleError
from bundle._core.parallel import run_off_main_thread
from bundle._core.reporting import notify
from bundle._storage.base import Listing, Location, Version, WriteFile, finishing
from bundle._storage.commit.leases import Claim, claiming
from bundle._storage.commit.staging import Data, FileSet, Staging

T = TypeVar("T")


class RenamingStaging(Staging):
    def __init__(self, target: Location, durable: bool, listing: Listing, files: FileSet | None) -> None:
        self._claim: Claim | None = None
        storage, folder = target.storage, target.folder
        data = sorted(files.among(listing.names))[:1] if files else []
        old = [*(folder / name for name in data), *([files.index] if files else []), target]
        accesses = [storage.access(location.path) for location in old if location.exists()]
        super().__init__(target, durable, listing, files)  # After all that can fail, as it takes the lease.
        self._lease = self._lease._replace(access=next(iter(accesses), None))

    def create_sole(self) -> tuple[Location, WriteFile]:
        name = self._fresh_name()
        return name, self._tracked(self._lease.create(name))

    def publish(self, sole: Location) -> None:
        self.target.storage.rename(sole.path, self.target.path)
        self.sync()

    def exclusively(self, job: Callable[[], T]) -> T:
        def claimed() -> T:
            with claiming(self._lease, self.target, wait=True) as self._claim:
                return job()

        return run_off_main_thread(
            claimed
        )  # A signal handler that saves would otherwise wait for its own thread.

    def tidy(self) -> None:
        """Remove the data files that the index does not name, unless a writer who will do so is at work."""

        def claimed() -> None:
            with claiming(self._lease, self.target, wait=False) as self._claim:
                if self._claim:
                    self._remove_data(self._present() - self._live(self._present()))

        run_off_main_thread(claimed)

    @property
    def claim(self) -> Claim:
        assert self._claim is not None
        return self._claim

    def _present(self) -> set[str]:
        return self.files.among(self.claim.names)

    def _live(self, present: set[str]) -> set[str]:
        """The data files that the index names, or all that are present if the index cannot tell."""
        try:
            return self.files.live()
        except FileNotFoundError:
            return present if self.files.index.name in self.claim.names else set()
        except (BundleError, PermissionError):
            return present

    def commit(
        self, data: Sequence[Data], make_index: Callable[[list[str]], bytes], confirm: Callable[[], None]
    ) -> Version | None:
        index, present = self.files.index, self._present()
        steps = self.files.plan(len(data), self._live(present))
        access = index.storage.access(index.path)
        staged = [self._fresh_name() for _ in steps]
        for location, names in zip(staged, steps, strict=True):  # Now, so that a full disk fails first.
            with finishing(self._lease.create(location, access)) as file:
                file.write_at(0, memoryview(make_index(names)))
        present.update(*steps)
        live = None
        try:
            self.sync()  # A writer that was killed may have left the live index unsynced.
            self._publish(data, steps[0], staged[0], confirm)
            if len(steps) > 1:
                try:
                    spares = [Data(index.folder / name, False) for name in steps[0][: len(data)]]
                    self._publish(spares, steps[1], staged[1], lambda: None)
                except OSError as error:
                    notify(f"{self.target} is saved, but its data files may keep spare names: {error}")
                    return None
            live = set(steps[-1])
            return index.version()
        finally:
            with suppress(OSError, BundleError):
                self._remove_data(present - (self._live(present) if live is None else live))

    def _publish(
        self, data: Sequence[Data], names: list[str], index: Location, confirm: Callable[[], None]
    ) -> None:
        folder, storage = self.target.folder, self.target.storage
        for source, name in zip_longest(data, names):
            self.claim.confirm()
            (folder / name).remove()  # First, so that a copy needs no room beside it.
            ready = source.location if source and source.disposable else self._prepared(source)
            self.claim.confirm()
            storage.rename(ready.path, (folder / name).path)
        confirm()
        self.sync()
        self.claim.confirm()
        storage.rename(index.path, self.files.index.path)
        self.sync()

    def _prepared(self, source: Data | None) -> Location:
        """A link or a copy under the lease; with no source, an empty file."""
        name, storage = self._fresh_name(), self.target.storage
        if source is None:
            with finishing(self._lease.create(name)):
                return name
        origin = source.location
        if origin.storage != storage or not storage.clone(origin.path, name.path, self.durable):
            origin.copy_to(self._lease.create(name))
        return name

    def remove(self, index: Version | None) -> bool:
        if self.files.index.version() not in (None, index):
            return False
        self.claim.confirm()
        self.files.index.remove()
        self._remove_data(self._present())
        return True

    def _remove_data(self, names: set[str]) -> None:
        if names:  # Until the index's state is on the disk, it cannot vouch for a removal.
            self.sync()
        for name in sorted(names):
            self.claim.confirm()
            (self.target.folder / name).remove()
