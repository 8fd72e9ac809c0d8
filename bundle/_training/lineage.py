"""Tells from a manager's own calls which step a new one continues, and whether it gives up any."""

from bundle._checkpoint.run.ancestry import Origin
from bundle._checkpoint.run.ledger import Ledger
from bundle._checkpoint.run.note import Note
from bundle._checkpoint.run.step import Step
from bundle._core.errors import BundleError
from bundle._core.reporting import listed


class Lineage:
    def __init__(self) -> None:
        self.saved: Step | None = None  # The last step that this manager wrote.
        self.begun: int | None = None  # Its number, set before the commit, for a save by a signal's handler.
        self._restored: dict[str, tuple[Step, Note | None]] = {}  # Since that save, by id.

    def note_restore(self, step: Step, note: Note | None) -> None:
        self._restored[step.id] = step, note

    def note_rollback(self, step: Step, note: Note | None) -> None:
        self._restored = {step.id: (step, note)}

    def note_save(self, step: Step) -> None:
        self.saved, self._restored = step, {}

    def saved_again(self, number: int, ledger: Ledger) -> Step | None:
        """The step that has this number, if this manager has just restored or saved it."""
        step = ledger.places[0].by_number.get(number)
        is_known = step and (step.id in self._restored or (self.saved and step.id == self.saved.id))
        return step if is_known else None

    def origin(self, number: int, ledger: Ledger) -> Origin:
        """Raises if the new step would replace or hide behind steps that this manager knows nothing of."""
        present = (
            [step for step in ledger.alive if not ledger.is_lost(step)] if ledger.damaged else ledger.alive
        )
        head = present[0] if present else None
        # A step that records no time may have been dated anew since it was restored.
        current = {step.id: step for step in ledger.steps} if self._restored else {}
        restored = [current.get(key, step) for key, (step, _) in self._restored.items()]
        earlier = [step for step in restored if step.number < number]
        if self.saved is None and len(restored) == 1 and restored[0].number <= number:
            parent: Step | None = restored[0]
        elif head and number <= head.number and earlier:
            parent = max(earlier, key=lambda step: step.number)
        elif head and number <= head.number:
            parent = next((step for step in restored if step.number == number), None)
            parent = parent or (head if number == head.number == self.begun else None)
            if parent is None:
                raise self._refusal(number, ledger, head)
        elif not (restored or self.saved or self.begun is not None) and _is_taken(number, ledger):
            raise self._refusal(number, ledger, head)
        else:
            parent = head
        if parent is None:
            return Origin()
        is_own = self.saved is not None and parent.id == self.saved.id
        is_rollback = ledger.head is None or parent.id != ledger.head.id
        note = self._restored[parent.id][1] if parent.id in self._restored else None
        return Origin(parent, note, is_rollback, parent.branch if is_own and not is_rollback else "")

    def _refusal(self, number: int, ledger: Ledger, head: Step | None) -> BundleError:
        is_fresh = not (self._restored or self.saved)
        cause = (
            "this run has restored none of them"
            if is_fresh or not head
            else f"this run is at step {head.number}"
        )
        return BundleError(
            f"cannot save step {number}: {ledger.places[0].location} holds the steps "
            f"{listed([*ledger.by_number][-8:])}, and {cause}. To go on from one, call restore() or "
            "restore(step) first; to start afresh, use another folder"
        )


def _is_taken(number: int, ledger: Ledger) -> bool:
    """Whether a step has that number, or one that is alive has a higher one."""
    steps = [step for step in ledger.steps if step.number >= number and not ledger.is_lost(step)]
    return any(step.number == number or ledger.is_alive(step) for step in steps)
