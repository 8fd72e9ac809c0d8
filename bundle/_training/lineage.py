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


class Lineage:
    def __init__(self) -> None:
        self.origin = Origin()
        self._restores: list[tuple[Origin, Callable[[set[Hashable]], bool]]] = []  # Since the last save.

    def restored(self, origin: Origin, tensors: Sequence[Any], is_template: bool) -> None:
        """`tensors` are those that the restore filled or made."""
        sample = tensors[:: len(tensors) // _SAMPLED + 1]
        if is_template:
            places = {_place(t) for t in sample if (own := adapter_for(t)) and own.changes_in_place(t)} - {
                None
            }
            # A template of immutable arrays leaves no trace to follow, so it counts as the live state.
            self._restores.append((origin, lambda saved: not (places and places.isdisjoint(saved))))
        else:
            # Weakly, since another tensor may come to lie where a freed one did.
            alive = []
            for tensor in sample:
                with suppress(TypeError):
                    alive.append(weakref.ref(tensor))
            self._restores.append((origin, lambda saved: any(_place(own()) in saved for own in alive)))
        del self._restores[:-_SAMPLED]

    def settle(self, step: int, tensors: Collection[Any]) -> Origin:
        """The origin of a state that holds these tensors, and is about to be saved as that step."""
        restores, self._restores = self._restores[::-1], []
        origins = [origin for origin, _ in restores]
        resumed = [own for own in origins if not own.is_rollback]  # By `restore()`, with no number.
        saved = set(map(_place, tensors)) - {None} if len(resumed) < len(origins) else set()
        followed = [origin for origin, is_in in restores if saved and is_in(saved)]
        # With no trace of any restore in the state, it goes on as before, if the step's number allows that.
        possible = (
            own for own in (*resumed, self.origin, *origins) if own.step is not None and own.step <= step
        )
        self.origin = next(iter([*followed, *possible, *origins]), self.origin)
        return self.origin


def _place(tensor: Any) -> Hashable:
    adapter = adapter_for(tensor)
    return adapter.place(tensor) if adapter else None
