"""Tells from a folder's names which of them are a run's steps, and what their numbers are."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from enum import IntEnum
from functools import lru_cache
from typing import Any

from bundle._checkpoint import folders
from bundle._checkpoint.state_file import State
from bundle._core.errors import BundleError
from bundle._core.reporting import listed
from bundle._formats import format_of
from bundle._formats.bundle.index import bundles_among
from bundle._formats.orbax import UNFINISHED
from bundle._formats.tf_v1 import V1_SHARD
from bundle._formats.weight_maps import SHARD, whole_name
from bundle._storage import Location
from bundle._storage.commit.leases import is_staged

LIGHTNINGS_LAST = "last.ckpt"
TRAINER_STATE = "trainer_state.json"  # Hugging Face's Trainer writes it last.
OWN_SERIES = "ckpt-"  # TensorFlow's manager uses it too, unless told otherwise.
_NUMBERED = re.compile(r"(?P<stem>.*)(?<!-of)-(?P<step>[0-9]{1,20})(?P<ending>\.ckpt|)", re.DOTALL)
# In other trainers' names, a step's number follows one of these words, the first of which is the surest.
_STEP_MARKS = [
    re.compile(rf"(?i)(?:{words})[-_=]?([0-9]{{1,20}})")
    for words in (
        "steps?|iter(?:ation)?|updates?",
        "checkpoint|ckpt|chkpt|snapshot",
        "epoch",
        r"^(?=[0-9]+(?:\.\D|$))",
    )
]
_LAST_NUMBER = re.compile(r"([0-9]{1,20})(?!.*[0-9])")
KERAS_SUFFIX = re.compile(r"(\.weights)?\.(h5|hdf5|keras)\Z|\.weights\.json\Z")
_KERAS_EPOCH = re.compile(r"[-_.]([0-9]{1,20})(?!.*[0-9])")
_EPOCH, _SCORE = _STEP_MARKS[2], re.compile(r"-?[0-9]+\.[0-9]+(e[-+]?[0-9]+)?")
_PEERS = re.compile(r"(?i)(?:rank|shard|worker|part|expert|fold|seed|consolidated)[-_=.]?[0-9]+")


@lru_cache(maxsize=1 << 16)
def series_and_step(name: str) -> tuple[str, int | None]:
    """In TensorFlow's naming, `m-10` is step 10 of the series `m-`.

    A name with no number is its own series.
    """
    name = shard["prefix"] if (shard := V1_SHARD.fullmatch(name)) else name
    match = _NUMBERED.fullmatch(name)
    return (f"{match['stem']}-{match['ending']}", int(match["step"])) if match else (name, None)


def numbers_in(name: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"[0-9]{1,20}", name)]


class Naming(IntEnum):
    """How readily a number in another trainer's name is taken for a step's."""

    SURE = 1  # The name shows that it is one.
    LIKELY = 2  # Also Keras' files that differ only in a number.
    ANY = 3  # The user has called the folder a run.


def numbered_steps(
    folder: Location, names: list[str], state: State, faulty: Collection[str], unreadable: Exception | None
) -> dict[int, str]:
    """The checkpoints that are named in TensorFlow's way, by number. `faulty` ones may have no file."""
    found = bundles_among(names)
    if not found:  # Only the state file reveals an unsharded V1 checkpoint. One shard stands for its set.
        shards = {m["prefix"]: m[0] for m in map(V1_SHARD.fullmatch, sorted(names, reverse=True)) if m}
        found = [name for name in (*shards.values(), *set(state.names) & set(names)) if not is_staged(name)]
    present = {series_and_step(name)[0] for name in found}
    found += [name for name in faulty if not found or series_and_step(name)[0] in present]
    numbered = {name: parts for name in found if (parts := series_and_step(name))[1] is not None}
    wanted = {series for series, _ in numbered.values()}
    if len(wanted) > 1:
        theirs = wanted - {OWN_SERIES}
        named = (series for name in state.names if (series := series_and_step(name)[0]) in theirs)
        wanted &= {OWN_SERIES, next(named, None)}
        if not wanted:
            raise unreadable or _several_series(folder, found)
    ordered = sorted(
        (step or 0, name == f"{OWN_SERIES}{step}", name)
        for name, (series, step) in numbered.items()
        if series in wanted
    )
    return {step: name for step, _, name in ordered}


def foreign_steps(folder: Location, names: list[str], naming: Naming) -> dict[int, str]:
    """Such as checkpoint-500/, step_500.pt, cp-0005.weights.h5 or epoch=1-step=500.ckpt, by number."""
    steps = _series(folder, names, naming)
    if steps and (last := lightnings_last(folder, names, steps)) is not None and last > max(steps):
        steps[last] = LIGHTNINGS_LAST
    return steps


def lightnings_last(folder: Location, names: Collection[str], steps: Mapping[int, str]) -> int | None:
    """The number that last.ckpt would have among these steps, if it says. A kill can leave it stale."""
    if LIGHTNINGS_LAST not in names:
        return None
    counter = "global_step" if any(_STEP_MARKS[0].search(name) for name in steps.values()) else "epoch"
    number = lightnings_record(folder / LIGHTNINGS_LAST).get(counter)
    return number if type(number) is int else None


def lightnings_record(path: Location) -> Mapping[Any, Any]:
    """The top of a .ckpt file's tree, or nothing if that cannot be read."""
    with suppress(BundleError, FileNotFoundError):
        if form := format_of(path):
            with form.open(path) as tensors:
                root = tensors.context.tree and tensors.context.tree.root
            if isinstance(root, Mapping):
                return root
    return {}


def series_of(name: str) -> str:
    """What another trainer's steps of one run have in common."""
    return re.sub(r"[0-9]+", "", _SCORE.sub("", whole_name(name)))


def _series(folder: Location, names: list[str], naming: Naming) -> dict[int, str]:
    names = [
        name
        for name in names
        if not name.startswith((".", "tmp-"))
        and numbers_in(name)
        and UNFINISHED not in name
        and not folders.RUN_FILE.fullmatch(name)
    ]
    files = folders.checkpoints_in(folder, names)
    taken = {file for name, entry in files.items() for file in (name, *entry.files)}
    names = [
        n for n in names if not (SHARD.fullmatch(n) or _PEERS.search(n)) and (n in files or n not in taken)
    ]
    attempts = [(_STEP_MARKS, names), ([_KERAS_EPOCH], _keras_epochs(names, naming))]
    for marks, candidates in [*attempts, ([_LAST_NUMBER], names)] if naming is Naming.ANY else attempts:
        series = defaultdict[str, list[tuple[int, str]]](list)
        for name in candidates:
            suffix = match[0] if (match := KERAS_SUFFIX.search(name)) else ""
            whole = _SCORE.sub("", whole_name(name).removesuffix(suffix))
            if match := next(filter(None, (mark.search(whole) for mark in marks)), None):
                series[re.sub(r"[0-9]+", "", whole) + suffix].append((int(match[1]), name))
        runs = [
            sorted(members)
            for members in series.values()
            if any(name in files or folders.holds_checkpoint(folder / name) for _, name in members)
        ]
        if runs:
            epochs = [int(match[1]) for _, name in runs[0] if (match := _EPOCH.search(name))]
            # If the count of steps starts again, it does not tell their order.
            if len(runs) > 1 or len(dict(runs[0])) < len(runs[0]) or epochs != sorted(epochs):
                raise _several_series(folder, [name for members in runs for _, name in members])
            return dict(runs[0])
    return {}


def _keras_epochs(names: list[str], naming: Naming) -> list[str]:
    """A lone vgg_16.h5 is a model. An epoch shows by its zeros, by a score, or by its neighbours."""
    series = defaultdict[str, list[str]](list)
    for name in filter(KERAS_SUFFIX.search, names):
        series[re.sub(r"[0-9]+", "", name)].append(name)
    return [
        name
        for members in series.values()
        if any(re.search(r"[-_.]0[0-9]", _SCORE.sub("", name)) or _SCORE.search(name) for name in members)
        or (naming >= Naming.LIKELY and len(members) > 1)
        for name in members
    ]


def _several_series(folder: Location, names: Iterable[str]) -> BundleError:
    return BundleError(
        f"{folder} holds several series of checkpoints; name one of {listed(sorted(names), 20)}. To use the "
        "folder as a run, move out the files of all but one series, such as those that end in -v1.ckpt"
    )
