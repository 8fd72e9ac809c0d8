"""From whatever path a user gives to the checkpoint that they mean."""

import errno
import re
from contextlib import suppress
from functools import lru_cache

from bundle._checkpoint import state_file
from bundle._core.errors import BundleError, UnsupportedError
from bundle._core.reporting import listed
from bundle._formats.bundle.index import DATA_SUFFIX
from bundle._storage import Location
from bundle._storage.commit.leases import is_staged

V1_SHARD = re.compile(r"(?P<prefix>.+)(?<!\.data)-(?:\d{5}|\?{5})-of-(?P<count>\d{5})", re.DOTALL)
_SUFFIX = re.compile(rf"(?:\.index|\.meta|{DATA_SUFFIX})\Z")
_NUMBERED = re.compile(r"(?P<stem>.*)(?<!-of)-(?P<step>[0-9]{1,20})(?P<ending>\.ckpt|)", re.DOTALL)


def without_suffix(path: Location) -> Location:
    return Location(path.storage, _SUFFIX.sub("", path.path))


@lru_cache(maxsize=1 << 16)
def series_and_step(name: str) -> tuple[str, int | None]:
    """`m-10` is step 10 of the series `m-`. A name with no number is a series of its own."""
    match = _NUMBERED.fullmatch(name)
    return (f"{match['stem']}-{match['ending']}", int(match["step"])) if match else (name, None)


def bundles_among(names: list[str]) -> list[str]:
    return sorted(
        n.removesuffix(".index") for n in names if n.endswith(".index") and n != ".index" and not is_staged(n)
    )


def find(path: Location) -> Location | None:
    """A bundle's prefix, or some other file that may be a checkpoint; None if there is neither."""
    prefix, denial = without_suffix(path), None
    for candidate in dict.fromkeys((path, prefix)):
        try:
            if (candidate + ".index").exists():
                return candidate
        except PermissionError as error:  # To one who may not list it, a store denies what is merely absent.
            denial = error
    if denial and not path.exists():
        raise denial
    if prefix != path and prefix.exists():  # A V1 checkpoint has a .meta file too.
        return prefix
    if path.exists():
        if prefix != path:
            raise FileNotFoundError(errno.ENOENT, "The bundle's index is missing", str(prefix + ".index"))
        return (
            _in_folder(path.folder)
            if path.name == "checkpoint" and not state_file.is_foreign(path.folder)
            else path
        )
    if (path / "variables" / "variables.index").exists():
        return path / "variables" / "variables"
    return _in_folder(path) or _first_v1_shard(prefix, prefix.folder.names())


def has_index(prefix: Location) -> bool:
    try:
        return (prefix + ".index").exists()
    except PermissionError:  # `find` has raised it already, unless there is a file of that very name.
        return False


def find_bundle(path: Location) -> Location:
    prefix = find(path)
    if prefix is None:
        raise not_found(path)
    if not has_index(prefix):
        raise UnsupportedError(
            f"{prefix} is not a tensor bundle; `bundle.open` and `convert` read other formats"
        )
    return prefix


def not_found(path: Location) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, "No checkpoint at", str(path))


def destination(path: Location) -> Location:
    """The prefix to write, so that a file of an existing bundle stands for it as it does in reading."""
    prefix = without_suffix(path)
    is_its_file = prefix != path and (prefix + ".index").exists() and not (path + ".index").exists()
    return prefix if is_its_file else path


def _first_v1_shard(prefix: Location, names: list[str]) -> Location | None:
    wanted = V1_SHARD.fullmatch(prefix.name)
    found = {
        match["count"]: name
        for name in sorted(names, reverse=True)
        if (match := V1_SHARD.fullmatch(name))
        and (match.groups() == wanted.groups() if wanted else match["prefix"] == prefix.name)
    }
    if len(found) > 1:
        raise BundleError(
            f"{prefix} has shards of several saves; name one of {listed(sorted(found.values()))}"
        )
    return prefix.folder / found.popitem()[1] if found else None


def _in_folder(folder: Location) -> Location | None:
    names = state_file.listing_of(folder).names
    checkpoints = bundles_among(names)
    if not checkpoints:
        v1 = {
            match["prefix"] for name in names if (match := V1_SHARD.fullmatch(name)) and not is_staged(name)
        }
        # Only the state file reveals an unsharded V1 checkpoint; shards are found without one.
        if "checkpoint" in names and not (v1 and state_file.is_foreign(folder)):
            v1 |= set(state_file.read(folder).names) & set(names)
        checkpoints = sorted(v1)
    if not checkpoints:
        return None
    series = {series_and_step(name)[0] for name in checkpoints}
    if len(series) > 1:  # The state file may be stale, so it picks only the series.
        named = (
            series_and_step(m["prefix"] if (m := V1_SHARD.fullmatch(n)) else n)[0]
            for n in state_file.read(folder).names
        )
        series = {next((name for name in named if name in series), "")}
    members = [name for name in checkpoints if series_and_step(name)[0] in series]
    if not members:
        raise BundleError(
            f"{folder} holds several unrelated checkpoints; name one of {listed(checkpoints, 20)}"
        )
    if len(members) > 1 and "checkpoint" in names:
        with suppress(BundleError, OSError):
            abandoned = state_file.read(folder).abandoned
            members = [name for name in members if series_and_step(name)[1] not in abandoned] or members
    latest = max(members, key=lambda name: series_and_step(name)[1] or 0)
    if latest in names or f"{latest}.index" in names:
        return folder / latest
    return _first_v1_shard(folder / latest, names)


def numbers_in(name: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"[0-9]{1,20}", name)]
