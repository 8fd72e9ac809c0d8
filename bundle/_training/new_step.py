"""A manager's changes to its run: new steps, and rollbacks. Only the first rank makes them."""

import os
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

from bundle._checkpoint.run import plan
from bundle._checkpoint.run.ancestry import Origin, next_note, next_tip
from bundle._checkpoint.run.ledger import Ledger
from bundle._checkpoint.run.note import Note
from bundle._checkpoint.run.policy import Policy
from bundle._checkpoint.run.side_files import follower_files
from bundle._checkpoint.run.step import Step
from bundle._core.errors import BundleError
from bundle._core.finite import Finiteness
from bundle._formats.bundle.transaction import AsStep, Transaction
from bundle._storage.base import Listing
from bundle._training.lineage import Lineage
from bundle._training.places import Places


def _now_and_token() -> tuple[int, str]:
    return time.time_ns() // 1000, os.urandom(8).hex()


class Keeper:
    def __init__(
        self, places: Places, options: Mapping[str, Any], spared: Callable[[], Collection[str]]
    ) -> None:
        """`options` are the retention options that were given. `spared` gives the ids of steps in use."""
        self.places, self.options, self._spared = places, options, spared
        self.lineage = Lineage()
        self._ledger: Ledger | None = None  # As this manager last saw or left it.

    @property
    def ledger(self) -> Ledger:
        self._ledger = self._ledger or self.places.known()
        return self._ledger

    def policy(self, ledger: Ledger | None = None) -> Policy:
        return (ledger or self.ledger).policy.overridden(self.options)

    def forget(self) -> None:
        self._ledger = None

    def note_restore(self, ledger: Ledger, step: Step, note: Note | None) -> None:
        self.places.note_restore(ledger)
        if not ledger.places[0].is_foreign:
            self.lineage.note_restore(step, note)
            self._ledger = self.places.known_with(ledger.places[0])

    def roll_back(self, step: Step, note: Note | None) -> None:
        """Records at once that the step is the run's newest."""
        ledger = self.places.known()
        if ledger.places[0].has(step):  # Other trainers' steps cease to count at the first save in any case.
            tip = next_tip(ledger, Origin(step, note, is_rollback=True), self.options, *_now_and_token())
            self.places.local.record(ledger.after(tip))
            self.lineage.note_rollback(step, note)
            self.forget()

    def admit(self, number: int) -> Step | None:
        """Raises if the step may not be saved. Returns the step that is being saved again, if one is.

        It reads nothing unless it would refuse. `NewStep` decides again, on a new listing.
        """
        try:
            self.lineage.origin(number, self.ledger)
        except BundleError:
            self.forget()
            self.lineage.origin(number, self.ledger)
        return self.lineage.saved_again(number, self.ledger)

    def add_metrics(self, step: Step, metrics: Mapping[str, float]) -> bool:
        """Returns False if the step is no longer there."""
        ledger = Ledger.of(self.places.local.scan(naming=None))
        if not ledger.places[0].has(step):
            return False
        if new := {name: value for name, value in metrics.items() if ledger.metrics(step).get(name) != value}:
            self.places.add_score(ledger, step, new)
            self.forget()
        return True

    def prune(self, listing: Listing | None = None) -> None:
        ledger = Ledger.of(self.places.local.scan(listing, None))
        left = self.places.local.prune(ledger, self.policy(ledger), self._spared())
        self._ledger = self.places.known_with(left.places[0])
        _ = self._ledger.head, self._ledger.places[0].by_number  # Now, so that the next save does not stall.


class NewStep:
    """One step on its way into the folder."""

    def __init__(
        self,
        keeper: Keeper,
        number: int,
        metrics: Mapping[str, float],
        transaction: Transaction,
        heir_of: Step | None,
    ) -> None:
        """It takes over the metrics of `heir_of`, a step with the same number and weights."""
        self._keeper, self._transaction = keeper, transaction
        ledger = self._ledger = keeper.places.known(transaction.listing)
        origin, keeper.lineage.begun = keeper.lineage.origin(number, ledger), number
        metrics = {**(ledger.metrics(heir_of) if heir_of else {}), **metrics}
        self._note = next_note(ledger, origin, keeper.options, *_now_and_token(), number)._replace(
            metrics=metrics
        )
        self.nonfinite: Mapping[str, Finiteness] | None = None  # For the writer to set, before the commit.
        if occupant := ledger.places[0].by_number.get(number):
            # After a kill, a scan must then open whichever step has the name.
            keeper.places.local.record(Ledger.of(ledger.places[0]), unsure=occupant)
        transaction.as_step = AsStep(metrics, lambda: self._final()[0].encode())

    def _final(self) -> tuple[Note, Step]:
        note = self._note._replace(nonfinite=self.nonfinite)
        return note, Step.of(note, self._transaction.prefix.name)

    def outlook(self) -> plan.Outlook:
        note, step = self._final()
        return plan.outlook(Ledger.of(self._ledger.places[0]).after(note, step), step)

    def finish(self) -> None:
        """Called once the step is durable."""
        (note, step), keeper = self._final(), self._keeper
        keeper.places.local.remember(step, note, self._transaction.version)
        keeper.lineage.note_save(step)
        keeper.forget()
        keeper.prune(self._listing_now(note))

    def _listing_now(self, note: Note) -> Listing | None:
        """On a store, the transaction's own listing spares a request, unless an evaluator may be at work."""
        transaction, policy = self._transaction, note.policy or Policy()
        old, index = transaction.listing, f"{transaction.prefix.name}.index"
        is_watched = policy.keep_best or policy.max_to_keep == 1 or follower_files(old.names)
        if (
            is_watched
            or index in old.names
            or not (transaction.prefix.storage.is_store and transaction.version)
        ):
            return None
        names = [*old.names, index, *(file.name for file in transaction.placed.values())]
        return Listing(names, {**old.versions, index: transaction.version})
