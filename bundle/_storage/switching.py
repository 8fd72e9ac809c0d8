"""Replaces several of a folder's files in one step, where the file system has symbolic links.

    LEASE-files/new/      the new files
    LEASE-files/old/      a second name for each file that is to be replaced or removed
    LEASE-files/current   a link to one of those two

Each name in the folder first becomes a link through `current`, which changes nothing that a reader sees.
Turning `current` to `new` is the commit. Then the links give way to the files.
"""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from bundle._storage.base import Location, conflict
from bundle._storage.leases import is_staged
from bundle._storage.local import LocalStorage
from bundle._storage.writing import stage

_NAME, _SUFFIX = "model-folder", "-files"


def unsettled(names: Iterable[str]) -> list[str]:
    """Among a folder's names, those of switches in progress or cut short. A link of theirs may dangle."""
    return [name for name in names if name.startswith(f".{_NAME}.") and is_staged(name.removesuffix(_SUFFIX))]


@contextmanager
def switching(folder: Location, outdated: Callable[[], list[str]], durable: bool) -> Iterator[Location]:
    """Gives a folder whose files then replace this one's, as the `outdated` ones go.

    Where there are no symbolic links, it gives the folder itself and does nothing.
    """
    if not isinstance(folder.storage, LocalStorage) or os.name == "nt":
        yield folder
        return
    with stage(folder / _NAME, durable) as staging:
        switch = _Switch(folder, staging.share().location.name + _SUFFIX, durable)
        staging.exclusively(switch.settle_all)
        try:
            if switch.begin():
                yield folder / switch.work.name / "new"
                staging.exclusively(lambda: switch.commit(outdated))
            else:
                yield folder
        finally:
            with suppress(OSError):  # The links serve as well, and the next switch tries again.
                staging.exclusively(switch.settle_all)


class _Switch:
    def __init__(self, folder: Location, name: str, durable: bool) -> None:
        self._location, self._durable = folder, durable
        self._folder = Path(folder.path).resolve()
        self.work = self._folder / name

    def begin(self) -> bool:
        self.work.mkdir(0o700)  # The old files may be private, and the new ones do not yet have their modes.
        for side in ("old", "new"):
            (self.work / side).mkdir()
        try:
            (self.work / "current").symlink_to("old")
        except OSError:
            return False
        return True

    def commit(self, outdated: Callable[[], list[str]]) -> None:
        self.settle_all(but=self.work)
        folder, work, storage = self._folder, self.work, self._location.storage
        if not (work / "current").is_symlink():
            raise conflict(self._location)
        new, gone = _files(work / "new"), list(map(Path, outdated()))
        for name in new:
            if access := next(filter(None, (storage.access(str(folder / n)) for n in (name, *gone))), None):
                storage.grant(str(work / "new" / name), access)
        names = list(dict.fromkeys([*new, *gone]))
        for name in names:
            if (folder / name).exists():
                self._keep(folder / name, work / "old" / name)
        with suppress(OSError):
            shutil.copymode(folder, work)
        self._sync(
            [folder, work, *((work / side / name).parent for side in ("old", "new") for name in names)]
        )
        for name in names:
            (place := (folder / name).parent).mkdir(exist_ok=True)
            self._point(folder / name, os.path.relpath(work / "current" / name, place.resolve()))
        self._sync([folder, *((folder / name).parent for name in names)])
        self._point(work / "current", "new")
        self._sync([work])

    def _keep(self, file: Path, second: Path) -> None:
        second.parent.mkdir(exist_ok=True)
        storage = self._location.storage
        if file.is_symlink():
            second.symlink_to(file.resolve())
        elif not storage.clone(str(file), str(second), self._durable):
            Location(storage, str(file)).pour(storage.create(str(second), self._durable))
            shutil.copymode(file, second)

    def _point(self, link: Path, target: str) -> None:
        (self.work / "next").symlink_to(target)
        os.replace(self.work / "next", link)

    def settle_all(self, but: Path | None = None) -> None:
        """Under the claim, so any links are those of a commit that has ended or died."""
        for work in set(self._folder.glob(f".{_NAME}.*.tmp{_SUFFIX}")) - {but}:
            names = [name for side in ("old", "new") for name in _files(work / side)]
            for name in names:
                link, file = self._folder / name, work / "current" / name
                if link.is_symlink() and work.name in link.readlink().parts:
                    os.replace(file, link) if file.exists() else link.unlink()
            self._sync([(self._folder / name).parent for name in names])
            if work == self.work or not work.with_name(work.name.removesuffix(_SUFFIX)).exists():
                with suppress(PermissionError):  # Another user's debris is no reason to fail.
                    (work / "current").unlink(missing_ok=True)  # First: it shows that nothing else is gone.
                    shutil.rmtree(work)

    def _sync(self, folders: Iterable[Path]) -> None:
        for folder in dict.fromkeys(folders) if self._durable else ():
            if folder.is_dir():
                self._location.storage.sync_folder(str(folder))


def _files(folder: Path) -> list[Path]:
    return [Path(place, name).relative_to(folder) for place, _, names in os.walk(folder) for name in names]
