"""The commit on an object store, which has neither renames nor locks, by conditional requests.

A writer notes the index's version before it uploads, and can commit only over that version. It never
writes over a data file. So once a writer has committed, no rival can commit any file that it listed
beforehand, and those are the only ones of another's that it removes.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import zip_longest
from typing import TypeVar

from bundle._core.errors import BundleError, ConflictError
from bundle._core.reporting import notify
from bundle._storage.base import Listing, Location, Version, WriteFile, finishing
from bundle._storage.commit.staging import Data, FileSet, Staging, run_requests

T = TypeVar("T")


class UploadingStaging(Staging):
    def __init__(self, target: Location, durable: bool, listing: Listing, files: FileSet | None) -> None:
        super().__init__(target, durable, listing, files)
        self._found = files.among(listing.names) if files else set()
        self._base: Version | None = None
        if files and files.index.name in listing.names:
            self._base = listing.versions.get(files.index.name) or files.index.version()
        self._sole: tuple[str, WriteFile] | None = None
        self._placed: dict[str, Version | None] = {}

    def create_sole(self) -> tuple[Location, WriteFile]:
        """The file goes straight to the name that it is committed under."""
        storage = self.target.storage
        if self._files is None:
            return self.target, self._tracked(storage.create(self.target.path, True))
        location = self.target.folder / self.files.plan(1, self._found)[0][0]
        self._sole = location.name, self._tracked(storage.create_if(location.path, None))
        return location, self._sole[1]

    def publish(self, sole: Location) -> None:
        pass

    def exclusively(self, job: Callable[[], T]) -> T:
        return job()

    def commit(
        self, data: Sequence[Data], make_index: Callable[[list[str]], bytes], confirm: Callable[[], None]
    ) -> Version | None:
        steps, folder = self.files.plan(len(data), self._found), self.target.folder
        if self._sole:
            self._placed[self._sole[0]] = self._sole[1].version
        try:
            self._place([source.location for source in data], steps[0])
            index = make_index(steps[0])
            confirm()
            # An equal index, saved again, has an equal version: so a rival may have been here.
            if self._base:
                run_requests(folder, [partial((folder / n).expect, v) for n, v in self._placed.items() if v])
        except BaseException:
            self._withdraw(steps[-1])
            raise
        version = self._switch(index, self._base, steps[-1])
        spares, self._placed = self._placed, {}
        stale: dict[str, Version | None] = {name: self.listing.versions.get(name) for name in self._found}
        try:
            if len(steps) > 1:
                replaced = {name: stale.pop(name) for name in steps[1] if name in stale}
                self._remove(replaced)
                self._place([folder / name for name in steps[0][: len(data)]], steps[1])
                if stale and replaced.items() & self._placed.items():
                    # The other files may be those of a writer that has yet to remove the ones replaced,
                    # and it would take these equal ones for them. So the spare names stay.
                    self._remove(stale | self._placed)
                    return None
                version = self._switch(make_index(steps[1]), version, steps[1])
                stale = (stale if version != self._base else {}) | spares
            with suppress(OSError):
                self._remove(stale)
        except (ConflictError, FileNotFoundError):  # A later writer has begun, and will clear what is left.
            return None
        except OSError as error:
            notify(f"{self.target} is saved, but its data files may keep spare names: {error}")
            return None
        return version

    def _place(self, sources: Sequence[Location], names: list[str]) -> None:
        jobs = [
            partial(self._put, s, name) for s, name in zip_longest(sources, names) if name not in self._placed
        ]
        for group in (jobs[:1], jobs[1:]):  # One goes ahead, so that of two rivals only one gives up.
            run_requests(self.target, group)

    def _put(self, source: Location | None, name: str) -> None:
        storage, path = self.target.storage, (self.target.folder / name).path
        if source and source.storage == storage and (version := storage.clone_if_absent(source.path, path)):
            self._placed[name] = version
            return
        file = storage.create_if(path, None)
        if source:
            source.copy_to(file)
        else:
            with finishing(file):
                pass
        self._placed[name] = file.version

    def _switch(self, index: bytes, base: Version | None, final: list[str]) -> Version | None:
        """After any other failure the data stays: a request that seems to fail may yet land."""
        try:
            with finishing(self.target.storage.create_if(self.files.index.path, base)) as file:
                file.write_at(0, memoryview(index))
        except ConflictError:
            self._withdraw(final)
            raise
        return file.version

    def _withdraw(self, final: Iterable[str]) -> None:
        """A rival who has committed may have put its own data under the final names, or be about to."""
        with suppress(OSError, BundleError):
            kept = set() if self.files.index.version() == self._base else {*final, *self.files.live()}
            self._remove({name: version for name, version in self._placed.items() if name not in kept})

    def _remove(self, versions: dict[str, Version | None]) -> None:
        storage, folder = self.target.storage, self.target.folder
        jobs = [
            partial(storage.remove_if, (folder / name).path, version) if version else (folder / name).remove
            for name, version in sorted(versions.items())
        ]
        run_requests(folder, jobs)

    def remove(self, index: Version | None) -> bool:
        if self._base not in (None, index):
            return False
        if self._base and not self.target.storage.remove_if(self.files.index.path, self._base):
            return False
        self._remove({name: self.listing.versions.get(name) for name in self._found})
        return True
