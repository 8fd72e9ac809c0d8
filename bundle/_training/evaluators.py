"""What other processes keep in a run's folder: scores for its steps, and how far each has followed it."""

import json
import os
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from bundle._checkpoint.folders import RUN_FILE
from bundle._core.errors import BundleError, CorruptError, UnsupportedError
from bundle._core.reporting import notify
from bundle._formats.weight_maps import read_json
from bundle._storage import Location
from bundle._storage.base import Listing, names_containing
from bundle._storage.commit import replacing

_VERSION = 1
_RENEWAL, _EXPIRY = 30, 600  # Seconds. The second allows for clocks that differ.


def _write(location: Location, fields: Mapping[str, Any]) -> None:
    with replacing(location, True, Listing([])) as file:
        file.write_at(0, memoryview(json.dumps({"version": _VERSION, **fields}).encode()))


def _read(location: Location) -> dict[str, Any]:
    fields = read_json(location.open())
    if (version := fields.get("version")) != _VERSION:
        raise UnsupportedError(f"{location} has format version {version!r}; upgrade tensorbundle")
    return fields


def score_files(names: Iterable[str]) -> dict[str, tuple[int, int]]:
    """Each with its step and that step's serial, in the order of writing."""
    matches = filter(None, map(RUN_FILE.fullmatch, sorted(names_containing(names, ".scores-"))))
    return {match[0]: (int(match["step"]), int(match["serial"])) for match in matches}


def write_scores(prefix: Location, serial: int, metrics: Mapping[str, float]) -> None:
    """Each call makes a file of its own, so two evaluators cannot undo each other's."""
    _write(
        prefix + f".scores-{serial}-{time.time_ns():016x}{os.urandom(4).hex()}.json",
        {"metrics": dict(metrics)},
    )


def read_scores(location: Location) -> dict[str, float]:
    try:
        return {name: float(value) for name, value in _read(location)["metrics"].items()}
    except FileNotFoundError:  # It went with its step.
        return {}
    except (CorruptError, LookupError, TypeError, ValueError, AttributeError) as error:
        notify(f"ignoring the damaged scores in {location}: {error}")
        return {}


def followers_among(names: Iterable[str]) -> list[str]:
    return [name for name in names_containing(names, "follower-") if RUN_FILE.fullmatch(name)]


def last_followed(folder: Location, names: Iterable[str]) -> float:
    """The serial of the last step that every live follower has finished with."""
    serials = [float("inf")]
    for location in map(folder.__truediv__, followers_among(names)):
        try:
            fields = _read(location)
            if time.time() < fields["expires"]:
                serials.append(int(fields["done"]))
            else:
                location.remove()
        except FileNotFoundError:
            pass
        except (BundleError, OSError, LookupError, TypeError, ValueError):  # Most likely it is being renewed.
            serials += [0] * (time.time() < folder.storage.modified(location.path) + _EXPIRY)
    return min(serials)


class Follower:
    """While its file is fresh, retention spares the steps that it has yet to finish with."""

    def __init__(self, folder: Location, done: int) -> None:
        self._location, self._done = folder / f"follower-{os.urandom(8).hex()}.json", done
        self._writing, self._stopped = threading.Lock(), threading.Event()

    def advance(self, done: int | None = None) -> None:
        with self._writing, suppress(OSError):  # The next renewal tries again.
            self._done = self._done if done is None else done
            if not self._stopped.is_set():
                self._announce()

    def _announce(self) -> None:
        _write(self._location, {"done": self._done, "expires": time.time() + _EXPIRY})

    @contextmanager
    def registered(self) -> Iterator[None]:
        def renew() -> None:
            while not self._stopped.wait(_RENEWAL):
                self.advance()

        try:
            self._location.storage.make_folder(self._location.folder.path, True)
            self._announce()
        except (OSError, UnsupportedError) as error:
            notify(f"cannot write to {self._location.folder}, so steps may go unseen: {error}")
            self._stopped.set()
        threading.Thread(target=renew, daemon=True).start()
        try:
            yield
        finally:
            with self._writing, suppress(OSError, UnsupportedError):
                self._stopped.set()
                self._location.remove()
