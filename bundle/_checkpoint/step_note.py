"""What a manager's step says of the run's history. It is JSON in the index's header; see docs/format.md."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from bundle._core.errors import CorruptError, UnsupportedError
from bundle._formats.bundle.index import Index
from bundle._storage import Location

_VERSION = 1


class StepNote(NamedTuple):
    serial: int  # Counts the run's saves, so the highest is the last one made.
    continues: int | None = None
    abandoned: Sequence[int] = ()  # Every step of the run that a rollback had abandoned by then.
    policy: Mapping[str, Any] = {}  # The options by which its manager kept steps for good.
    kept: Sequence[int] = ()  # The steps that earlier policies kept for good.
    nonfinite: Mapping[str, int] | None = None  # 1 for a tensor with an infinity and 2 for one with NaN.

    def encode(self) -> bytes:
        return json.dumps({"version": _VERSION, **self._asdict()}, separators=(",", ":")).encode()


def note_of(index: Index) -> StepNote | None:
    if not index.step_note:
        return None
    with suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):
        fields = json.loads(index.step_note)
        if (version := fields.pop("version")) != _VERSION:
            raise UnsupportedError(
                f"{index.location}: its step note has format version {version!r}; upgrade tensorbundle"
            )
        note = StepNote(**fields)
        numbers = (
            note.serial,
            note.continues or 0,
            *note.abandoned,
            *note.kept,
            *(note.nonfinite or {}).values(),
        )
        if {*map(type, numbers)} == {int} and type(note.policy) is dict:
            return note
    raise index.file.damaged("its step note is malformed")


def note_at(prefix: Location) -> StepNote | None:
    """None also for a step that is damaged or gone, which whoever opens it will report."""
    try:
        return note_of(Index(prefix))
    except (CorruptError, FileNotFoundError):
        return None
