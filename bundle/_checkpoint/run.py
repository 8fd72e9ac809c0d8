"""The steps in a run's folder, whether a manager, TensorFlow or another trainer wrote them."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import lru_cache, partial
from typing import NamedTuple

from bundle._checkpoint import folders, state_file
from bundle._checkpoint.state_file import State
from bundle._checkpoint.step_note import note_at
from bundle._core.errors import BundleError, CorruptError
from bundle._core.reporting import listed
from bundle._formats.bundle.index import bundles_among, data_files_among
from bundle._formats.orbax import UNFINISHED
from bundle._formats.tf_v1 import V1_SHARD
from bundle._formats.weight_maps import SHARD, whole_name
from bundle._storage import Location
from bundle._storage.base import Listing
from bundle._storage.commit.leases import is_staged
from bundle._storage.commit.staging import run_requests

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


class Run(NamedTuple):
    location: Location
    listing: Listing
    state: State
    steps: dict[int, str]  # The name that opens each step, in rising order. One that lost its index is here.
    abandoned: Collection[int] = ()
    is_foreign: bool = False  # Whether the steps are another trainer's files or folders.

    @classmethod
    def at(
        cls,
        location: Location,
        listing: Listing | None = None,
        state: State | None = None,
        is_declared: bool = False,
        with_foreign: bool = True,
    ) -> "Run":
        """`is_declared` means that the user calls the folder a run, so any numbered names are its steps."""
        listing = listing or state_file.listing_of(location)
        unreadable = None
        try:
            state = state or (state_file.read(location) if state_file.NAME in listing.names else State([]))
        except CorruptError as error:
            state, unreadable = State([]), error
        names = _tensorflows_checkpoints(listing.names, state)
        numbered = {name: found for name in names if (found := series_and_step(name))[1] is not None}
        if not numbered:
            others = _other_steps(location, listing.names, is_declared) if with_foreign else {}
            return cls(location, listing, state, others, (), bool(others))
        wanted = {series for series, _ in numbered.values()}
        if len(wanted) > 1:
            theirs = wanted - {OWN_SERIES}
            named = (series for name in state.names if (series := series_and_step(name)[0]) in theirs)
            wanted &= {OWN_SERIES, next(named, None)}
        if not wanted:
            raise unreadable or _several_series(location, names)
        ordered = sorted(
            (step or 0, name == f"{OWN_SERIES}{step}", name)
            for name, (series, step) in numbered.items()
            if series in wanted
        )
        run = cls(location, listing, state, {step: name for step, _, name in ordered})
        return run._replace(abandoned=run._abandoned())

    def path(self, step: int) -> Location:
        return self.location / self.steps[step]

    def resumable(self) -> list[int]:
        """The newest first. Abandoned steps count only if there is no other."""
        falling = list(reversed(self.steps))
        return [step for step in falling if step not in self.abandoned] or falling

    def lost(self) -> list[str]:
        """The steps that the state file lists, the latest first, of which no file is left."""
        series = {series_and_step(name)[0] for name in self.steps.values()}
        present = {*self.steps.values(), *self.listing.names}
        gone = [
            name
            for name in self.state.names
            if name not in present
            and series_and_step(name)[0] in series
            and not any((self.location / name + ending).exists() for ending in (".index", ".meta"))
        ]
        # A live run takes a step off the list before it deletes it.
        still_listed = state_file.read(self.location).names if gone else []
        return [name for name in gone if name in still_listed]

    def lost_latest(self) -> list[Location]:
        """The step that the state file lists as the latest, if it is gone. Otherwise, an empty list."""
        latest = [name for name in self.state.names[:1] if name not in self.steps.values()]
        return [self.location / name for name in latest if name in self.lost()]

    def _abandoned(self) -> set[int]:
        """The state file sums up the steps' notes, so only the steps that it has missed are looked into."""
        state, numbers = self.state, {name: step for step, name in self.steps.items()}
        known = [numbers[name] for name in state.names if name in numbers]
        mentioned = {*known, *state.abandoned, *state.deleting}
        missed = [s for s, name in self.steps.items() if s not in mentioned and name.startswith(OWN_SERIES)]
        asked = [*missed, *known[:1]] if missed and len(self.steps) > 1 else []
        found = run_requests(self.location, [partial(note_at, self.path(step)) for step in asked])
        notes = {step: own for step, own in zip(asked, found, strict=True) if own}
        last = max(notes, key=lambda step: notes[step].serial, default=None)
        if last is not None and last in missed:
            return self.steps.keys() & notes[last].abandoned
        abandoned = {
            *state.abandoned,
            *set(notes[last].abandoned if last is not None else ()).difference(known),
        }
        if known and numbers.get(state.names[0]) == known[0]:
            # TensorFlow's manager counts its saves from 1 again, so its latest may have a lower number.
            saved = self.location.storage.modified
            abandoned.update(
                step
                for step in self.steps
                if step > known[0]
                and step not in notes
                and (
                    step in known
                    or saved(self.path(step).path + ".index") < saved(self.path(known[0]).path + ".index")
                )
            )
        return self.steps.keys() & abandoned


def _tensorflows_checkpoints(names: list[str], state: State) -> list[str]:
    bundles = bundles_among(names)
    # Data with no index is a dead writer's debris, unless the state file says that it was committed.
    if unindexed := set(state.names).difference(bundles):
        bundles += data_files_among(names).keys() & unindexed
    if bundles:
        return bundles
    # Only the state file reveals an unsharded V1 checkpoint. One shard stands for its set.
    shards = {m["prefix"]: m[0] for m in map(V1_SHARD.fullmatch, sorted(names, reverse=True)) if m}
    return [name for name in (*shards.values(), *set(state.names) & set(names)) if not is_staged(name)]


def _other_steps(folder: Location, names: list[str], is_declared: bool) -> dict[int, str]:
    """Such as checkpoint-500/, step_500.pt or epoch=1-step=500.ckpt."""
    names = [
        name
        for name in names
        if not name.startswith((".", "tmp-")) and numbers_in(name) and UNFINISHED not in name
    ]
    files = folders.checkpoints_in(folder, names)
    taken = {file for name, entry in files.items() for file in (name, *entry.files)}
    names = [
        n for n in names if not (SHARD.fullmatch(n) or _PEERS.search(n)) and (n in files or n not in taken)
    ]
    for marks in (_STEP_MARKS, [_LAST_NUMBER] * is_declared):
        series = defaultdict[str, list[tuple[int, str]]](list)
        for name in names:
            whole = _SCORE.sub("", whole_name(name))
            if match := next(filter(None, (mark.search(whole) for mark in marks)), None):
                series[re.sub(r"[0-9]+", "", whole)].append((int(match[1]), name))
        runs = [
            sorted(own)
            for own in series.values()
            if any(name in files or folders.holds_checkpoint(folder / name) for _, name in own)
        ]
        if runs:
            epochs = [int(match[1]) for _, name in runs[0] if (match := _EPOCH.search(name))]
            # If the count of steps starts again, it does not tell their order.
            if len(runs) > 1 or len(dict(runs[0])) < len(runs[0]) or epochs != sorted(epochs):
                raise _several_series(folder, [name for own in runs for _, name in own])
            return dict(runs[0])
    return {}


def _several_series(folder: Location, names: Iterable[str]) -> BundleError:
    return BundleError(
        f"{folder} holds several series of checkpoints; name one of {listed(sorted(names), 20)}"
    )
