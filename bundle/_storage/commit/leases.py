"""How writers of one folder tell each other's files apart, and the living from the dead.

    .NAME.TOKEN.tmp              a writer's lease, locked for as long as the writer lives
    .NAME.TOKEN.tmp.*            its files
    .NAME.TOKEN.tmp.STAMP.claim  its claim to be the one who changes NAME's files

In hexadecimal, a stamp is the time and a random number, and a token is a stamp and a lock domain.
A lock may be unseen from another machine or mount. So a free lock shows a writer to be dead only
inside its own domain, and elsewhere only age does.
"""

import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import NamedTuple

from bundle._core.errors import ConflictError
from bundle._core.parallel import stop_if_cancelled
from bundle._core.reporting import listening
from bundle._storage.base import Access, Location, WriteFile, names_containing

_STAGED = re.compile(
    r"(?P<lease>\.(?P<name>.+)\.(?P<time>[0-9a-f]{8})[0-9a-f]{8}(?P<domain>[0-9a-f]{8})?\.tmp)"
    r"(?:\.(?P<claimed>[0-9a-f]{8})[0-9a-f]{8}\.claim|\..+)?",
    re.DOTALL,
)
EVERY_NAME = "tensorbundle-folder"  # A claim on this is one on each checkpoint in the folder.
_NO_DOMAIN = "00000000"  # A lease that is not locked.
LEASE_SECONDS = 24 * 3600
_CLAIM_SECONDS = 15 * 60  # By its maker's clock, which may differ from ours.
_WATCHED_CLAIM_SECONDS = 60
_SETTLING_SECONDS = 2
_ANY_MODE = 0o777
_max_mode = ContextVar("max_mode", default=_ANY_MODE)


def is_staged(name: str) -> bool:
    return name.startswith(".") and _STAGED.fullmatch(name) is not None


def _stamp() -> str:
    return f"{int(time.time()):08x}{os.urandom(4).hex()}"


class Lease(NamedTuple):
    """Any process may make files under it, so a retried task never meets its twin."""

    location: Location
    domain: str
    durable: bool
    access: Access | None = None  # That of the data which is being replaced.
    max_mode: int = _ANY_MODE

    def fresh_name(self) -> Location:
        return self.location + f".{os.urandom(6).hex()}"

    def create(self, name: Location, access: Access | None = None) -> WriteFile:
        file = name.storage.create(name.path, self.durable)
        self.grant(name, access or self.access)
        return file

    def grant(self, name: Location, access: Access | None) -> None:
        if access is None and self.max_mode != _ANY_MODE:
            access = name.storage.access(name.path)
        if access:
            name.storage.grant(name.path, (access[0] & self.max_mode, access[1]))


@contextmanager
def no_more_readable_than(inputs: Iterable[Location]) -> Iterator[None]:
    """Whoever may not read one of these files or bundles may not read what is written inside the block."""
    mode = _max_mode.get()
    for source in inputs:
        if not source.storage.is_store:
            for suffix in ("", ".index", ".data-00000-of-00001"):
                if access := source.storage.access(source.path + suffix):
                    mode &= 0o700 | (0o070 if access[0] & 0o044 else 0) | (0o007 if access[0] & 0o004 else 0)
    with listening(_max_mode, mode):
        yield


def take_lease(target: Location, durable: bool) -> tuple[Lease, Callable[[], None] | None]:
    """Also returns what gives it up, unless there are no locks here."""
    stem, storage = target.folder / f".{target.name}.{_stamp()}", target.storage
    if not storage.is_store:
        domain = storage.lock_domain(target.folder.path)
        if release := storage.lock((location := stem + f"{domain}.tmp").path):
            return Lease(location, domain, durable, None, _max_mode.get()), release
    return Lease(stem + f"{_NO_DOMAIN}.tmp", _NO_DOMAIN, durable, None, _max_mode.get()), None


def _is_neighbour(match: re.Match[str], ours: Lease) -> bool:
    return match["domain"] == ours.domain != _NO_DOMAIN


def sweep(ours: Lease, names: list[str], only: str | None, tidy: Callable[[Location], None] | None) -> None:
    """Remove what dead writers left among `names`, calling `tidy` on what each was writing."""
    folder = ours.location.folder
    leases: dict[str, list[re.Match[str]]] = defaultdict(list)
    for match in filter(None, map(_STAGED.fullmatch, names_containing(names, ".tmp"))):
        if only in (None, match["name"]) and match["lease"] != ours.location.name:
            leases[match["lease"]].append(match)
    for lease, files in leases.items():
        with suppress(OSError):  # Another user's debris, for one, is no reason to fail a save.
            release = folder.storage.probe((folder / lease).path) if _is_neighbour(files[0], ours) else None
            if not (release or (not _is_neighbour(files[0], ours) and _has_expired(folder, files))):
                continue
            try:
                for name in {match[0] for match in files} - {lease}:
                    (folder / name).remove()
                if tidy:
                    tidy(folder / files[0]["name"])
                (folder / lease).remove()  # Last, as it is the only sign that there is anything to tidy.
            finally:
                if release:
                    release()


def has_ended(lease: Location) -> bool:
    """Ask this after a sweep. Where there are no locks, a lease has no file, and only age shows its end."""
    match = _STAGED.fullmatch(lease.name)
    assert match is not None
    return _has_expired(lease.folder, [match]) if match["domain"] == _NO_DOMAIN else not lease.exists()


def _has_expired(folder: Location, files: list[re.Match[str]]) -> bool:
    oldest_allowed = time.time() - LEASE_SECONDS
    return int(files[0]["time"], 16) < oldest_allowed and all(
        folder.storage.modified((folder / match[0]).path) < oldest_allowed for match in files
    )


class Claim(NamedTuple):
    location: Location
    target: Location
    names: list[str]  # The folder, as it was when the claim was granted.

    def confirm(self) -> None:
        """Called before each change, since a claim that is held for long may be taken for a dead one."""
        try:
            self.location.open()  # A cached answer would do for a stat, but not for this.
        except FileNotFoundError:
            raise ConflictError(
                f"another writer took over {self.target} while this one was held up in its commit"
            ) from None


@contextmanager
def claiming(ours: Lease, target: Location, wait: bool) -> Iterator[Claim | None]:
    """Be the only one to change the target's files. None if someone else is, and `wait` is false.

    Each writer makes its claim and then looks for others, so of any two at least one sees the other.
    That needs no lock, and a dead writer's claim can be removed without a race, as its name is unique.
    """
    seen: dict[str, float] = {}
    began = time.monotonic()
    while True:
        claim = ours.location + f".{_stamp()}.claim"
        try:
            claim.write(b"", durable=False)
            names = target.folder.names()
            others = [name for name in names_containing(names, ".claim") if name != claim.name]
            found = filter(None, map(_STAGED.fullmatch, others))
            matches = [m for m in found if m["name"] == target.name or EVERY_NAME in (m["name"], target.name)]
            rivals = [match[0] for match in matches if match["claimed"] and _stands(match, ours, seen)]
            if not rivals:
                yield Claim(claim, target, names)
                return
        finally:
            with suppress(OSError):
                claim.remove()
        if not wait:
            yield None
            return
        waited = time.monotonic() - began
        if waited > _CLAIM_SECONDS:
            raise ConflictError(f"another writer has held {target} for too long: {target.folder / rivals[0]}")
        stop_if_cancelled()
        time.sleep(os.urandom(1)[0] / 255 * min(0.005 + waited / 4, 1))


def _stands(match: re.Match[str], ours: Lease, seen: dict[str, float]) -> bool:
    """Whether another's claim must be heeded. One that need not is removed."""
    folder = ours.location.folder
    if _is_neighbour(match, ours):
        if (release := folder.storage.probe((folder / match["lease"]).path)) is None:
            return True
        release()
        with suppress(OSError):  # In a sticky folder, it stays and is passed over.
            (folder / match[0]).remove()
        return False
    watched = time.monotonic() - seen.setdefault(match[0], time.monotonic())
    if watched > _WATCHED_CLAIM_SECONDS or time.time() - int(match["claimed"], 16) > _CLAIM_SECONDS:
        (folder / match[0]).remove()
        time.sleep(_SETTLING_SECONDS)  # For a change that its holder began just before.
    return True  # Even then, as the folder must be listed again.


@contextmanager
def guarding(target: Location) -> Iterator[None]:
    """On a store with no conditional requests, this makes a look and a short write one step."""
    with claiming(take_lease(target, False)[0], target, wait=True):
        yield
