"""A manager's reads of its run: restores, metrics, scores and following."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Literal, NamedTuple

from bundle._checkpoint import checksums
from bundle._checkpoint.damage import DAMAGE, as_damage, first_intact
from bundle._checkpoint.load import as_tensors
from bundle._checkpoint.run.ledger import Ledger
from bundle._checkpoint.run.step import Step
from bundle._core.errors import OverwrittenError
from bundle._core.reporting import listening, notify
from bundle._core.tensors import Tensors
from bundle._formats.bundle.reader import BundleTensors
from bundle._frameworks.base import awaiting_ranks
from bundle._state import ranked
from bundle._storage import Location
from bundle._training import resuming
from bundle._training.families import versions_of
from bundle._training.following import Follower
from bundle._training.mirror import Mirror, Request
from bundle._training.new_step import Keeper
from bundle._training.place import PlaceChanged
from bundle._training.ranks import Ranks
from bundle._training.resuming import Choice

_MAX_SURVEYS = 100
Wanted = int | Literal["best"] | None


class Restored(NamedTuple):
    step: int
    state: Any
    metrics: dict[str, float]


class Reading:
    """`restore` runs on every rank. In it, and in following, only the first rank looks at the run."""

    def __init__(self, keeper: Keeper, mirror: Mirror | None) -> None:
        self._keeper, self._places, self._mirror = keeper, keeper.places, mirror
        self._follower = Follower(self._places)
        self._ledger: Ledger = NotImplemented  # The one from which the restore that is under way chose.
        self._shown: dict[int, Step] = {}  # The last step that the caller got under each number.
        self._followed: Step | None = None  # The step that the caller's loop is working on.
        self._fetched: list[Step] = []  # What that loop has copied from the mirror.
        self.has_met_damage = False  # In the last restore.

    def note_save(self, number: int) -> None:
        self._shown.pop(number, None)
        self._places.forget_survey()

    def metrics(self) -> dict[int, dict[str, float]]:
        holding = self._places.local.scan()
        if self._places.far and (holding.is_foreign or not holding.present):
            far = self._places.far.scan(naming=None)
            holding = far if far.present else holding
        ledger = Ledger.of(holding)
        return {step.number: dict(ledger.metrics(step)) for step in holding.present}

    def restore(
        self, wanted: Wanted, read: Callable[[Tensors], Any], ranks: Ranks, rollback: bool
    ) -> Restored | None:
        """A run that is live may delete a step while it is read. That is no damage: there is a later one."""
        attempt, folder = partial(self._attempt, read, ranks, rollback), self._places.local.location
        self.has_met_damage = False
        for _ in range(_MAX_SURVEYS):
            with suppress(OverwrittenError, PlaceChanged):
                choices = ranks.on_first(partial(self._choices, wanted))
                if not choices:
                    return None
                if wanted is None or len(choices) > 1:
                    return first_intact(choices, attempt, folder)
                if isinstance(found := attempt(choices[0]), Exception):
                    raise found
                return found
            self._places.forget_survey()
        raise OverwrittenError(f"the steps in {folder} are deleted faster than they can be read")

    def _choices(self, wanted: Wanted) -> list[Choice]:
        if not isinstance(wanted, int):
            self._ledger = self._places.survey()
            choices = resuming.choices(self._ledger, wanted, self._keeper.policy(self._ledger))
            if choices and not self._ledger.alive:
                notify(
                    f"restoring step {choices[0].step.number}, which a rollback abandoned, since "
                    f"{self._places.local.location} has no other"
                )
            return choices
        self._ledger, is_reused = self._places.survey_for(wanted)
        step = self._places.step(self._ledger, wanted)
        if is_reused and step != self._followed:
            for holding in self._ledger.holders(step):
                self._ledger = self._ledger.replacing(
                    holding, self._places.of(holding).with_scores_of(holding, step)
                )
        return resuming.copies_of(self._ledger, step)

    def _attempt(
        self, read: Callable[[Tensors], Any], ranks: Ranks, rollback: bool, choice: Choice
    ) -> Restored | Exception:
        step, local, states, notes = choice.step, self._places.local, list[Any](), list[Any]()
        if choice.is_far and (damage := ranks.on_first(partial(self._fetch, step))):
            return damage
        path = local.location / step.name

        pooled, waiting = list[list[Any]](), list[Callable[[], None]]()

        def pool(unused: list[Any]) -> list[list[Any]]:
            pooled.extend(ranks.gather_and_broadcast(lambda: unused, lambda reports: reports))
            return pooled

        def load() -> Exception | None:
            """Damage is returned, so that any other failure on another rank comes first for all."""
            try:
                if choice.is_foreign and ranks.rank == 0:
                    checksums.expect_sound_weights(path)
                with _opened(path) as tensors, listening(ranked.place, ranks.place):
                    if ranks.rank == 0:
                        look = local.look(step, tensors.index if isinstance(tensors, BundleTensors) else None)
                        if look.step.id != step.id and not look.damage:
                            raise OverwrittenError.at(path)
                        notes.append(look.note)
                    with listening(ranked.pooling, pool), listening(awaiting_ranks, waiting):
                        states.extend([read(tensors), tensors.context.metrics])
            except DAMAGE as error:
                return as_damage(error, partial(_opened, path), path)
            finally:
                if not pooled:  # Another rank may be waiting for this one's answer.
                    pool([])
            return None

        def conclude(reports: list[Exception | None]) -> Exception | dict[str, float]:
            if damage := next(filter(None, reports), None):
                if not local.scan().has(step):
                    raise OverwrittenError.at(path)
                local.note_damage(step, damage)
                self._keeper.forget()
                return damage
            local.note_sound(step)
            self._keeper.note_restore(self._ledger, step, notes[0])
            if self.has_met_damage:
                self._keeper.forget()
            if rollback:
                self._roll_back(step, notes[0])
            return {**states[1], **self._ledger.metrics(step)}

        outcome = ranks.gather_and_broadcast(load, conclude)
        if isinstance(outcome, Exception):
            self.has_met_damage = True
            return outcome
        for job in waiting:
            job()
        self._shown[step.number] = step
        return Restored(step.number, states[0], outcome)

    def _fetch(self, step: Step) -> Exception | None:
        if damage := self._places.fetch(step):
            return damage
        self._ledger = self._places.survey_for(step.number)[0]
        if step == self._followed:
            self._fetched.append(step)
        return None

    def _roll_back(self, step: Step, note: Any) -> None:
        self._keeper.roll_back(step, note)
        self._places.forget_survey()
        try:
            if self._mirror:
                self._mirror.catch_up(Request(is_urgent=True))
        except OSError as error:
            notify(f"the mirror cannot be reached, so it will learn of the rollback later: {error}")

    def score(self, number: int, metrics: Mapping[str, float]) -> None:
        ledger = self._places.survey_for(number)[0]
        step = self._shown.get(number) or self._places.step(ledger, number)
        if not (places := self._places.add_score(ledger, step, metrics)):
            ledger = self._places.survey()
            current = self._places.step(ledger, number)
            step = self._shown.get(number, current)
            if not (places := self._places.add_score(ledger, step, metrics)):
                reason = "is damaged" if step.id == current.id else "has been replaced since it was read"
                notify(f"step {number} {reason}, so the scores {list(metrics)} are dropped")
                return
        self._keeper.forget()
        score = metrics.get(ledger.policy.best_metric or "")
        if self._mirror and self._places.far not in places and score is not None:
            if self._keeper.lineage.saved:
                self._mirror.start(Request(self._keeper.lineage.saved))
            elif len(ledger.places) > 1 and ledger.would_be_best(score, ledger.policy):
                self._mirror.catch_up(Request(is_urgent=True))  # An evaluator may never be closed.

    @contextmanager
    def following(self) -> Iterator[None]:
        try:
            with self._follower.registered():
                yield
        finally:
            self._followed = None

    def next_step(self, timeout: float | None, latest: bool) -> int | None:
        if (step := self._follower.next_step(timeout, latest)) is None:
            return None
        self._followed = self._shown[step.number] = step
        return step.number

    def finish_step(self) -> None:
        """Of the steps that were copied only to be followed, the last stays, for the next to build on.

        Incremental steps take turns in two families of files, so the last of the other family stays too.
        """
        assert self._followed is not None
        self._follower.finish(self._followed)
        self._followed = None
        if len(self._fetched) > 1:
            holding = self._places.local.scan(naming=None)
            files = {step.id: versions_of(holding.path(step)) for step in self._fetched}
            *old, last = self._fetched
            # An incremental step has a file for its record, and so more than one.
            apart = [
                step for step in old if len(files[step.id]) > 1 and files[step.id].isdisjoint(files[last.id])
            ]
            self._fetched = [*apart[-1:], last]
            gone = [step for step in old if step not in self._fetched and holding.has(step)]
            self._places.local.remove(Ledger.of(holding), gone, is_asked=False)


def _opened(path: Location) -> Tensors:
    """A bundle is opened by its prefix, whatever else has that name."""
    try:
        return BundleTensors(path)
    except FileNotFoundError:
        if not (path.exists() or path.names()):
            raise
    return as_tensors(path)
