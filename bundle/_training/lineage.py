"""Tells which step a state has come from, so that a look at an old step is not taken for a rollback."""

import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from bundle._frameworks import adapter_for

_SAMPLED = 64


class Origin(NamedTuple):
    """The step that a state continues."""

    step: int | None = None  # None for a run that has neither restored nor saved.
    is_rollback: bool = False  # Whether the steps after it are given up, whatever the new step's number.
    is_fallback: bool = False  # Whether the steps after it were found damaged.


class _Restore(NamedTuple):
    origin: Origin
    is_in: Callable[[set[Hashable]], bool]  # Whether any of its tensors lie at these places.
    is_traceable: bool  # Whether a state that came from it would still hold them.


class Lineage:
    def __init__(self) -> None:
        self.origin = Origin()
        self._restores: list[_Restore] = []  # Since the last save.

    def restored(self, origin: Origin, tensors: Sequence[Any], is_template: bool) -> None:
        """`tensors` are those that the restore filled or made."""
        sample = tensors[:: len(tensors) // _SAMPLED + 1]
        filled = (t for t in sample if is_template and (own := adapter_for(t)) and own.changes_in_place(t))
        if places := set(map(_place, filled)) - {None}:
            found = _Restore(origin, lambda saved: not places.isdisjoint(saved), True)
        else:
            # Weakly, since another tensor may come to lie where a freed one did.
            alive = []
            for tensor in sample:
                with suppress(TypeError):
                    alive.append(weakref.ref(tensor))
            found = _Restore(origin, lambda saved: any(_place(own()) in saved for own in alive), False)
        self._restores = [*self._restores[-_SAMPLED:], found]

    def settle(self, step: int, tensors: Collection[Any]) -> Origin:
        """The origin of a state that holds these tensors, and is about to be saved as that step."""
        restores, self._restores = self._restores[::-1], []
        resumed = [own.origin for own in restores if not own.origin.is_rollback]  # By `restore()` alone.
        saved = set(map(_place, tensors)) - {None} if len(resumed) < len(restores) else set()
        followed = [own.origin for own in restores if saved and own.is_in(saved)]
        # With no trace of any restore in the state, it goes on as before, if the step's number allows that.
        before = [own for own in (*resumed, self.origin) if own.step is not None and own.step <= step]
        # A rollback that leaves no trace must move on: any state at all could be saved under the same number.
        untraced = [
            own.origin
            for own in restores
            if (own.origin.step or 0) < step and not (own.is_traceable and self.origin.step is None)
        ]
        self.origin = next(iter([*followed, *before, *untraced, *resumed]), self.origin)
        return self.origin


def _place(tensor: Any) -> Hashable:
    adapter = adapter_for(tensor)
    return adapter.place(tensor) if adapter else None
