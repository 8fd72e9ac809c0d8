"""What other processes keep in a run's folder: scores for its steps, and how far each has followed it."""

import json
import os
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from bundle._checkpoint.folders import RUN_FILE
from bundle._checkpoint.run.note import MALFORMED
from bundle._checkpoint.run.step import LONG_AGO, Hold, Score, Step
from bundle._core.errors import BundleError, CorruptError, UnsupportedError
from bundle._core.reporting import notify
from bundle._formats.weight_maps import read_json
from bundle._storage import Location
from bundle._storage.base import Listing, names_containing
from bundle._storage.commit import replacing

_VERSION = 2
EXPIRY = 600  # The seconds for which a follower's file counts. It allows for clocks that differ.
EVERY_STEP = Hold(LONG_AGO - 1)


def _write(location: Location, fields: Mapping[str, Any]) -> None:
    with replacing(location, True, Listing([])) as file:
        file.write_at(0, memoryview(json.dumps({"version": _VERSION, **fields}).encode()))


def _read(location: Location) -> dict[str, Any]:
    fields = read_json(location.open())
    if (version := fields.get("version")) not in (1, _VERSION):
        raise UnsupportedError(f"{location} has format version {version!r}; upgrade tensorbundle")
    return fields


def score_files(names: Iterable[str], number: int | None = None) -> list[str]:
    """The files of scores: all of them, or one step's if its number is given."""
    mark = ".scores-" if number is None else f"-{number}.scores-"
    return [name for name in names_containing(names, mark) if RUN_FILE.fullmatch(name)]


def new_score_name(step: Step) -> str:
    """Each score has a file of its own, so two evaluators cannot undo each other's."""
    return f"ckpt-{step.number}.scores-{step.id}-{time.time_ns():016x}{os.urandom(4).hex()}.json"


def score_named(name: str, metrics: Mapping[str, float]) -> Score:
    match = RUN_FILE.fullmatch(name)
    assert match is not None
    return Score(int(match["step"]), match["owner"], {key: float(value) for key, value in metrics.items()})


def write_score(location: Location, metrics: Mapping[str, float]) -> None:
    _write(location, {"metrics": dict(metrics)})


def read_score(location: Location) -> Score:
    try:
        return score_named(location.name, _read(location)["metrics"])
    except FileNotFoundError:  # It went with its step.
        return score_named(location.name, {})
    except (CorruptError, *MALFORMED) as error:
        notify(f"the scores in {location} are damaged, so their step is kept: {error}")
        return score_named(location.name, {})._replace(is_damaged=True)


def follower_files(names: Iterable[str]) -> list[str]:
    return [name for name in names_containing(names, "follower-") if RUN_FILE.fullmatch(name)]


def write_hold(location: Location, hold: Hold) -> None:
    _write(location, {**hold._asdict(), "expires": time.time() + EXPIRY})


def read_hold(location: Location) -> Hold | None:
    """A follower's hold on the run, or None if the follower has ended or died."""
    try:
        fields = _read(location)
        if time.time() < fields["expires"]:
            return Hold(int(fields["done"]), str(fields.get("only", "")))
    except FileNotFoundError:
        pass
    except (BundleError, OSError, *MALFORMED):  # Most likely it is being renewed.
        with suppress(OSError):
            if time.time() < location.storage.modified(location.path) + EXPIRY:
                return EVERY_STEP
    return None
