"""A writer's temporary files, and the clearing of those that dead writers left.

    .NAME.TOKEN.tmp      the lease: locked for as long as the writer lives
    .NAME.TOKEN.tmp.*    its files
    .NAME.lock           held while NAME's files are being switched

A token is the time in seconds and a random number, in hexadecimal.
"""

import os
import re
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Self

from bundle._storage.base import Location, WriteFile

_STAGED = re.compile(r"(?P<lease>\.(?P<name>.+)\.(?P<time>[0-9a-f]{8})[0-9a-f]{8}\.tmp)(\..+)?", re.DOTALL)
_STORE_LEASE_SECONDS = 24 * 3600


def is_staged(name: str) -> bool:
    return _STAGED.fullmatch(name) is not None


def fresh_name(lease: Location) -> Location:
    """A new name under a lease. Any process may take one, so a retried task never meets its twin."""
    return lease + f".{os.urandom(6).hex()}"


class Staging:
    """Owns every name made from its lease, and removes them all when closed or collected."""

    def __init__(self, target: Location, durable: bool) -> None:
        if target.name in ("", ".", ".."):
            raise ValueError(f"{target} names a folder; add a name for the checkpoint inside it")
        self.target, self.durable = target, durable
        storage = target.storage
        storage.make_folder(target.folder.path, durable)
        self.lease = target.folder / f".{target.name}.{int(time.time()):08x}{os.urandom(4).hex()}.tmp"
        self.close = weakref.finalize(
            self, _clear, self.lease, storage.lock(self.lease.path, True), os.getpid()
        )
        self.close.atexit = False  # An exit handler may still be finishing the write.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def sync(self) -> None:
        if self.durable:
            self.target.storage.sync_folder(self.target.folder.path)


def _clear(lease: Location, release: Callable[[], None] | None, owner: int) -> None:
    if os.getpid() != owner:
        return
    # What cannot be removed now is swept by a later write, and must not hide the real error.
    try:
        with suppress(OSError):
            for name in lease.folder.names():
                if name.startswith(lease.name + "."):
                    (lease.folder / name).remove()
    finally:
        if release:
            with suppress(OSError):
                release()


def _lock_file(target: Location) -> Location:
    return target.folder / f".{target.name}.lock"


@contextmanager
def locked(target: Location) -> Iterator[None]:
    release = target.storage.lock(_lock_file(target).path, True)
    try:
        yield
    finally:
        if release:
            with suppress(OSError):
                release()


def sweep(folder: Location, only: str | None = None, tidy: Callable[[Location], None] | None = None) -> None:
    """Remove what dead writers left, calling `tidy` under the lock of what each was writing."""
    leases: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for name in folder.names():
        if (match := _STAGED.fullmatch(name)) and only in (None, match["name"]):
            leases[match.group("lease", "name", "time")].append(name)
    for (lease, target, started), names in leases.items():
        with suppress(OSError):  # Another user's debris, for one, is no reason to fail a save.
            release = folder.storage.lock((folder / lease).path, False)
            expired = folder.storage.is_store and time.time() - int(started, 16) > _STORE_LEASE_SECONDS
            if not (release or expired):
                continue
            try:
                for name in set(names) - {lease}:
                    (folder / name).remove()
                # Not waited for: a live holder will tidy, and may be this very thread.
                if unlock := folder.storage.lock(_lock_file(folder / target).path, False):
                    try:
                        if tidy:
                            tidy(folder / target)
                    finally:
                        unlock()
            finally:
                if release:
                    release()


@contextmanager
def replacing(target: Location, durable: bool) -> Iterator[WriteFile]:
    """Write one file, which takes the place of `target` whole or not at all."""
    sweep(target.folder, only=target.name)
    with Staging(target, durable) as staging:
        staged = target if target.storage.is_store else fresh_name(staging.lease)
        with staged.creating(durable) as file:
            yield file
        if staged != target:
            target.storage.rename(staged.path, target.path)
            staging.sync()
