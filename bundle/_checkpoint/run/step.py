"""A step, and what one place holds of a run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from bundle._checkpoint.run.note import Note
from bundle._checkpoint.state_file import State
from bundle._core.finite import Finiteness
from bundle._storage import Location
from bundle._storage.base import Listing, Version

# A step that records no time of its own comes before all that do. Its serial is this plus its number.
LONG_AGO = -(1 << 70)


class Step(NamedTuple):
    number: int
    name: str  # Of the bundle, file or folder that holds it.
    # Equal in every place. A step that records no id has its version 1 serial, or 0, then "x" and a hash.
    id: str
    serial: int  # The later save has the higher serial.
    run: str = ""
    branch: str = ""  # Empty unless the step records its ancestry.
    is_ours: bool = False  # Whether a manager of this package wrote it, and so may delete it.
    metrics: Mapping[str, float] | None = None  # None if it could not be read.
    nonfinite: Mapping[str, Finiteness] | None = None  # None if its tensors were not examined.

    @classmethod
    def of(cls, note: Note, name: str) -> "Step":
        return cls(
            note.number, name, note.id, note.serial, note.run, note.branch, True, note.metrics, note.nonfinite
        )

    @classmethod
    def unread(cls, number: int, name: str) -> "Step":
        return cls(number, name, f"0x{number}unread", LONG_AGO + number)

    @property
    def is_unread(self) -> bool:
        return self.id.endswith("unread")

    @property
    def order(self) -> tuple[int, int]:
        return self.serial, self.number


class Score(NamedTuple):
    """What one call of `set_metrics` gave."""

    number: int
    owner: str  # The step's id; or in a file of version 1, the serial with which that id starts.
    metrics: Mapping[str, float]
    is_damaged: bool = False  # Its file cannot be read, so its metrics are unknown.

    def is_for(self, step: Step) -> bool:
        return self.owner in (step.id, step.id.partition("x")[0])


class Hold(NamedTuple):
    """A follower's claim on the steps after a serial, or on only one step."""

    done: int
    only: str = ""

    def covers(self, step: Step) -> bool:
        return step.id == self.only if self.only else step.serial > self.done


@dataclass(frozen=True, eq=False)
class Holding:
    """One folder, as a scan found it."""

    location: Location
    listing: Listing
    state: State
    state_version: Version | None = None
    steps: Sequence[Step] = ()  # In rising order of number. Damaged and lost steps are among them.
    tip: Note = field(default_factory=Note)
    damage: Mapping[str, str] = field(default_factory=dict)  # What is wrong with a step, by its id.
    lost: frozenset[str] = frozenset()  # The ids of the steps of which no file is left.
    unrecorded: frozenset[str] = frozenset()  # The ids of the steps that the state file has missed.
    is_behind: bool = False  # Whether the state file's summary lacks a step, or has one that is faulty.
    scores: Mapping[str, Score] = field(default_factory=dict)  # By the name of their file.
    holds: Sequence[Hold] = ()
    is_foreign: bool = False  # Whether the steps are another trainer's files or folders.
    named_best: frozenset[str] = frozenset()  # The names of those that such a trainer calls its best.

    @cached_property
    def by_number(self) -> dict[int, Step]:
        return {step.number: step for step in self.steps}

    @cached_property
    def present(self) -> list[Step]:
        return [step for step in self.steps if step.id not in self.lost]

    def has(self, step: Step) -> bool:
        """Whether it is here, damaged or not."""
        found = self.by_number.get(step.number)
        return found is not None and found.id == step.id

    def has_sound(self, step: Step) -> bool:
        return self.has(step) and step.id not in self.damage

    def path(self, step: Step) -> Location:
        return self.location / step.name
