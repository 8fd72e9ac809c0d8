"""What a step says of its run and its ancestry. It is JSON in the index's header; see docs/format.md."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from bundle._checkpoint.run.policy import Policy, checked_options
from bundle._core.errors import UnsupportedError
from bundle._core.finite import Finiteness
from bundle._formats.bundle.index import Index

VERSION = 2
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)


class Span(NamedTuple):
    """Ancestors that one manager saved in a row, between two serials. An empty branch stands for several."""

    branch: str
    first: int
    last: int


class Note(NamedTuple):
    """The note with the highest serial is the run's tip. It alone says which steps are alive.

    A note of version 1 has no run, id or line. A tip that records only a rollback has no id.
    """

    run: str = ""
    serial: int = 0  # Microseconds since 1970, or more if a step that was known had a later time.
    id: str = ""
    number: int = 0
    parent: str = ""
    line: tuple[Span, ...] = ()  # The step and its ancestors, the oldest first.
    given_up: tuple[tuple[int, int], ...] = ()  # The ranges of serials that rollbacks went back over.
    policy: Policy | None = None
    earlier: tuple[tuple[int, Policy], ...] = ()  # Rules that still keep the steps up to that serial.
    # These two give numbers, for the steps that record no branch: TensorFlow's, and those of 0.1 and 0.2.
    abandoned: frozenset[int] = frozenset()
    kept: frozenset[int] = frozenset()
    metrics: Mapping[str, float] = {}
    nonfinite: Mapping[str, Finiteness] | None = None  # None if its tensors were not examined.

    @property
    def branch(self) -> str:
        return self.line[-1].branch if self.id else ""

    def line_up_to(self, serial: int) -> tuple[Span, ...]:
        return tuple(span._replace(last=min(span.last, serial)) for span in self.line if span.first <= serial)

    def covers(self, branch: str, serial: int) -> bool:
        """Whether a step of that branch and serial lies on the line."""
        return any(span.branch in ("", branch) and span.first <= serial <= span.last for span in self.line)

    def has_given_up(self, serial: int) -> bool:
        return any(low <= serial <= high for low, high in self.given_up)

    def fields(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            **self._asdict(),
            "policy": self.policy and self.policy._asdict(),
            "earlier": [[serial, rules._asdict()] for serial, rules in self.earlier],
            "abandoned": sorted(self.abandoned),
            "kept": sorted(self.kept),
        }

    def encode(self) -> bytes:
        return json.dumps(self.fields(), separators=(",", ":")).encode()


def note_of(index: Index) -> Note | None:
    if not index.step_note:
        return None
    try:
        return decoded(json.loads(index.step_note), index.location)
    except MALFORMED:
        raise index.file.damaged("its step note is malformed") from None


def decoded(fields: Mapping[str, Any], where: object) -> Note:
    """Raises one of MALFORMED unless each field has its type."""
    if (version := fields["version"]) not in (1, VERSION):
        raise UnsupportedError(f"{where}: its step note has format version {version!r}; upgrade tensorbundle")
    note = Note(
        serial=int(fields["serial"]),
        policy=None if fields["policy"] is None else _policy(fields["policy"]),
        abandoned=frozenset(map(int, fields["abandoned"])),
        kept=frozenset(map(int, fields["kept"])),
        nonfinite=nonfinite_from(fields["nonfinite"]),
    )
    if version == 1:
        return note
    line = tuple(Span(str(branch), int(first), int(last)) for branch, first, last in fields["line"])
    if fields["id"] and not (line and line[-1].branch):
        raise ValueError("a step lies on no branch")
    return note._replace(
        run=str(fields["run"]),
        id=id_from(fields["id"]),
        number=int(fields["number"]),
        parent=str(fields["parent"]),
        line=line,
        given_up=tuple((int(low), int(high)) for low, high in fields["given_up"]),
        earlier=tuple((int(serial), _policy(rules)) for serial, rules in fields["earlier"]),
        metrics={name: float(value) for name, value in fields["metrics"].items()},
    )


def id_from(text: str) -> str:
    """An id becomes part of a file's name."""
    if text and not (text.isascii() and text.isalnum()):
        raise ValueError(f"{text!r} is no id")
    return str(text)


def nonfinite_from(nonfinite: Mapping[str, int] | None) -> dict[str, Finiteness] | None:
    return None if nonfinite is None else {key: Finiteness(int(code)) for key, code in nonfinite.items()}


def _policy(fields: Mapping[str, Any]) -> Policy:
    return Policy(**checked_options(fields))
