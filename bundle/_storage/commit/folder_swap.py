"""Replaces several of a folder's files in one step, where the file system has both kinds of link.

    LEASE-files/new/      the new files
    LEASE-files/old/      a second name for each file that is to be replaced or removed
    LEASE-files/links/    those of the old ones that were links themselves, as they were spelt
    LEASE-files/current   a link to `old` or `new`

Each name in the folder first becomes a link through `current`, which changes nothing that a reader sees.
Turning `current` to `new` is the commit. Then the links give way to the files.
"""

import filecmp
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from bundle._storage.backends.local import LocalStorage
from bundle._storage.base import Location, conflict
from bundle._storage.commit import stage
from bundle._storage.commit.by_rename import RenamingStaging
from bundle._storage.commit.leases import has_ended, is_staged

_NAME, _SUFFIX = "model-folder", "-files"


def swaps_in_progress(names: Iterable[str]) -> list[str]:
    """Among a folder's names, those of switches in progress or cut short. A link of theirs may dangle."""
    return [name for name in names if name.startswith(f".{_NAME}.") and is_staged(name.removesuffix(_SUFFIX))]


@contextmanager
def swapping_files(
    folder: Location, names: Sequence[str], outdated: Callable[[], list[str]], durable: bool
) -> Iterator[Location]:
    """Gives a folder in which to write `names`. They then replace this one's, as the `outdated` ones go.

    Where that cannot be done, it gives the folder itself.
    """
    if not isinstance(folder.storage, LocalStorage) or os.name == "nt":
        yield folder
        return
    with stage(folder / _NAME, durable) as staging:
        assert isinstance(staging, RenamingStaging)
        switch = _Switch(staging)
        try:
            staging.exclusively(switch.settle_all)
            if switch.begin(names):
                for target in [folder / name for name in names if (folder / name).folder.names()]:
                    stage(target, durable=False).close()  # Frees what a dead writer of that name took.
                yield folder / switch.work.name / "new"
                staging.exclusively(lambda: switch.commit(outdated))
            else:
                yield folder
        finally:
            with suppress(OSError):  # The links serve as well, and the next switch tries again.
                staging.exclusively(switch.settle_all)


class _Switch:
    def __init__(self, staging: RenamingStaging) -> None:
        self._staging, self._storage = staging, staging.target.storage
        self._folder = Path(staging.target.folder.path).resolve()
        self.work = self._folder / (staging.share().location.name + _SUFFIX)

    def begin(self, names: Sequence[str]) -> bool:
        self.work.mkdir(0o700)  # The old files may be private, and the new ones do not yet have their modes.
        (self.work / "new").mkdir()
        try:
            (self.work / "current").symlink_to("old")
            (self.work / "probe").touch()
            os.link(self.work / "probe", self.work / "probe-again")
        except OSError:
            return False
        places = {self._folder, *((self._folder / name).parent for name in names)}
        return len({place.stat().st_dev for place in places if place.exists()}) == 1

    def commit(self, outdated: Callable[[], list[str]]) -> None:
        self.settle_all(but=self.work)
        folder, work = self._folder, self.work
        if not (work / "current").is_symlink():
            raise conflict(self._staging.target.folder)
        new = _files(work / "new")
        gone = [name for name in map(Path, outdated()) if os.path.lexists(folder / name)]
        # Only now, under the claim, can it be said that a file needs no change.
        names = list(
            dict.fromkeys([*gone, *(n for n in new if not _are_equal(folder / n, work / "new" / n))])
        )
        for name in names:
            olds = (self._storage.access(str(folder / file_name)) for file_name in (name, *gone))
            if name in new:
                self._staging.share().grant(
                    Location(self._storage, str(work / "new" / name)), next(filter(None, olds), None)
                )
            self._keep(name)
        places = [work, *(path for path in work.rglob("*") if path.is_dir() and not path.is_symlink())]
        for place in places:
            self._like(place, Path())
        self._sync([folder, *places])
        for name in names:
            (place := (folder / name).parent).mkdir(parents=True, exist_ok=True)
            self._point(folder / name, os.path.relpath(work / "current" / name, place.resolve()))
        self._sync([folder, *((folder / name).parent for name in names)])
        self._point(work / "current", "new")
        self._sync([work])

    def _like(self, path: Path, *names: Path) -> None:
        """Give it the mode and group of the first of those names that the folder has."""
        if access := next(filter(None, (self._storage.access(str(self._folder / n)) for n in names)), None):
            self._storage.grant(str(path), access)

    def _keep(self, name: Path) -> None:
        file, second, durable = self._folder / name, self.work / "old" / name, self._staging.durable
        second.parent.mkdir(parents=True, exist_ok=True)
        if file.is_symlink():
            second.symlink_to(file.resolve())
            (spelling := self.work / "links" / name).parent.mkdir(parents=True, exist_ok=True)
            spelling.symlink_to(file.readlink())
        elif file.exists() and not self._storage.clone(str(file), str(second), durable):
            # Linux may refuse a hard link to another user's file.
            Location(self._storage, str(file)).copy_to(self._storage.create(str(second), durable))
            self._like(second, name)

    def _point(self, link: Path, target: str) -> None:
        (self.work / "next").symlink_to(target)
        self._staging.claim.confirm()
        os.replace(self.work / "next", link)

    def settle_all(self, but: Path | None = None) -> None:
        """Under the claim, so any links are those of a commit that has ended or died."""
        for work in set(self._folder.glob(f".{_NAME}.*.tmp{_SUFFIX}")) - {but}:
            with suppress(PermissionError):  # Another user's debris is no reason to fail.
                self._settle(work)
                if work == self.work or has_ended(Location(self._storage, str(work).removesuffix(_SUFFIX))):
                    (work / "current").unlink(missing_ok=True)  # First: it shows that nothing else is gone.
                    shutil.rmtree(work)

    def _settle(self, work: Path) -> None:
        names = dict.fromkeys(name for side in ("old", "new") for name in _files(work / side))
        links = [name for name in names if _leads_into(self._folder / name, work)]
        if not links:
            return
        self._sync([work])  # A writer that died may have turned `current` and not synced it.
        sides = ["new"] if (work / "current").readlink().name == "new" else ["links", "old"]
        for name in links:
            file = next(filter(os.path.lexists, (work / side / name for side in sides)), None)
            self._staging.claim.confirm()
            if file:
                os.replace(file, self._folder / name)
            else:
                (self._folder / name).unlink()
        self._sync((self._folder / name).parent for name in links)

    def _sync(self, folders: Iterable[Path]) -> None:
        if self._staging.durable:
            for folder in dict.fromkeys(folders):
                self._storage.sync_folder(str(folder))


def _leads_into(path: Path, folder: Path) -> bool:
    return path.is_symlink() and folder.name in path.readlink().parts


def _are_equal(old: Path, new: Path) -> bool:
    return old.is_file() and filecmp.cmp(old, new, shallow=False)


def _files(folder: Path) -> list[Path]:
    return [Path(place, name).relative_to(folder) for place, _, names in os.walk(folder) for name in names]
