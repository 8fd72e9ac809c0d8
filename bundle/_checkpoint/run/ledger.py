"""The steps of all places as one history: which are alive, which to resume from, and which is best."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

from bundle._checkpoint.run.note import Note
from bundle._checkpoint.run.policy import Policy
from bundle._checkpoint.run.step import Hold, Holding, Score, Step
from bundle._core.errors import BundleError, CorruptError

ADOPTED = "from"  # A run that began before ids were recorded is named after the step that it went on from.


@dataclass(frozen=True, eq=False)
class Ledger:
    places: tuple[Holding, ...]  # The nearest first.

    @classmethod
    def of(cls, *places: Holding) -> "Ledger":
        return cls(places)

    @cached_property
    def tip(self) -> Note:
        """A place that was emptied may still have another run's tip, which does not count."""
        runs = {place.tip.run for place in self.places if place.steps}
        tips = [place.tip for place in self.places if place.tip.run in runs] or [self.places[0].tip]
        return max(tips, key=lambda tip: tip.serial)

    @property
    def policy(self) -> Policy:
        return self.tip.policy or Policy()

    @cached_property
    def steps(self) -> list[Step]:
        """The newest first. A step that cannot be read is taken for the one with its number elsewhere."""
        found = {step.id: step for place in reversed(self.places) for step in place.steps}
        if len(self.places) > 1:
            read = {step.number for step in found.values() if not step.is_unread}
            found = {key: step for key, step in found.items() if not (step.is_unread and step.number in read)}
        return sorted(found.values(), key=lambda step: step.order, reverse=True)

    @cached_property
    def alive(self) -> list[Step]:
        """The newest step and its ancestors, the newest first. All others are abandoned."""
        tip, alive = self.tip, dict[int, Step]()
        last_of = {span.branch: span.last for span in tip.line}
        joined = [span for span in tip.line if not span.branch]
        for step in self.steps:
            if not step.branch:
                is_on_line = step.serial > tip.serial or step.number not in tip.abandoned
            elif step.branch in last_of:
                is_on_line = step.serial <= last_of[step.branch]
            else:
                is_on_line = step.run == tip.run and any(s.first <= step.serial <= s.last for s in joined)
            if is_on_line:
                alive.setdefault(step.number, step)  # A later save of a number supersedes an earlier one.
        return list(alive.values())

    @cached_property
    def _alive_ids(self) -> frozenset[str]:
        return frozenset(step.id for step in self.alive)

    def is_alive(self, step: Step) -> bool:
        return step.id in self._alive_ids

    @cached_property
    def abandoned(self) -> list[Step]:
        return [step for step in self.steps if step.id not in self._alive_ids]

    @property
    def head(self) -> Step | None:
        return self.alive[0] if self.alive else None

    @property
    def highest_serial(self) -> int:
        return max(self.tip.serial, self.steps[0].serial if self.steps else 0)

    def holders(self, step: Step) -> list[Holding]:
        return [place for place in self.places if place.has(step)]

    def is_lost(self, step: Step) -> bool:
        return all(step.id in place.lost for place in self.holders(step))

    @cached_property
    def damaged(self) -> frozenset[str]:
        """The ids of the steps of which no place has a sound copy."""
        suspects = (step for place in self.places if place.damage for step in place.steps)
        return frozenset(s.id for s in suspects if not any(place.has_sound(s) for place in self.places))

    @cached_property
    def by_number(self) -> dict[int, Step]:
        """The step that each number names, in rising order. One that is alive comes before any other."""
        found = {step.number: step for step in (*reversed(self.abandoned), *reversed(self.alive))}
        return dict(sorted(found.items()))

    def in_order(self) -> list[Step]:
        """The steps that are alive, the newest first, less those whose number a later one went back under.

        TensorFlow does not record whether that was a rollback, or only a count that began again.
        """
        falling: list[Step] = []
        for step in self.alive:
            if not falling or step.number < falling[-1].number:
                falling.append(step)
        return falling

    def resume_order(self) -> list[Step]:
        """Abandoned steps count only if there is no other."""
        ordered = {step.id: step for step in (*self.in_order(), *self.alive)}
        return list(ordered.values()) or self.abandoned

    @cached_property
    def holds(self) -> list[Hold]:
        return [hold for place in self.places for hold in place.holds]

    @cached_property
    def _scores(self) -> Mapping[int, list[tuple[str, Score]]]:
        files: dict[str, Score] = {}
        for name, score in (file for place in self.places for file in place.scores.items()):
            if name not in files or not score.is_damaged:  # A sound copy stands in for a damaged one.
                files[name] = score
        by_number = defaultdict[int, list[tuple[str, Score]]](list)
        for name in sorted(files, key=lambda name: name.rpartition("-")[2]):  # In the order of writing.
            by_number[files[name].number].append((name, files[name]))
        return dict(by_number)

    def scores(self, step: Step) -> dict[str, Score]:
        """Those that were given to these very weights, by the name of their file."""
        return {name: score for name, score in self._scores.get(step.number, ()) if score.is_for(step)}

    def damaged_scores(self, step: Step) -> list[str]:
        """The names of the step's score files that no place can read."""
        return [name for name, score in self.scores(step).items() if score.is_damaged]

    def metrics(self, step: Step) -> Mapping[str, float]:
        if step.number not in self._scores:
            return step.metrics or {}
        later = {name: value for score in self.scores(step).values() for name, value in score.metrics.items()}
        return {**(step.metrics or {}), **later}

    def ranked(self, steps: Iterable[Step], metric: str, mode: str) -> list[Step]:
        """The best first, and of equals the earlier in `steps`. Those with no score, or NaN, are left out."""
        sign = -1 if mode == "max" else 1
        scores = [(sign * self.metrics(step).get(metric, math.nan), step) for step in steps]
        scored = (pair for pair in scores if not math.isnan(pair[0]))
        return [step for _, step in sorted(scored, key=lambda pair: pair[0])]

    def best(self, policy: Policy) -> Step:
        """Damage never makes another step the best."""
        if policy.best_metric is None:
            raise ValueError('restore("best") needs a manager with best_metric')
        for step in self.alive:
            if step.metrics is None and step.id in self.damaged:
                raise CorruptError(
                    f"step {step.number} may be the best, but {self.holders(step)[0].damage[step.id]}; "
                    "name the step that you want, or delete the damaged one"
                )
            if names := self.damaged_scores(step):
                raise CorruptError(
                    f"step {step.number} may be the best, but its scores in {names[0]} are damaged; "
                    "name the step that you want, or delete that file and score the step again"
                )
        if not (ranking := self.ranked(self.alive, policy.best_metric, policy.best_mode)):
            raise BundleError(f"no step in {self.places[0].location} has the metric {policy.best_metric!r}")
        return ranking[0]

    def would_be_best(self, score: float, policy: Policy) -> bool:
        """Whether a new step with this score would be one of those that `keep_best` keeps."""
        if not (policy.keep_best and policy.best_metric) or math.isnan(score):
            return False
        ranking = self.ranked(self.alive, policy.best_metric, policy.best_mode)
        if len(ranking) < policy.keep_best:
            return True
        bar = self.metrics(ranking[policy.keep_best - 1])[policy.best_metric]
        return score >= bar if policy.best_mode == "max" else score <= bar

    def rivals(self, place: Holding) -> list[Step]:
        """The steps that are alive by that place's own tip, and that the run has left behind unseen."""
        tip, head = self.tip, self.head
        if tip.serial == place.tip.serial:
            return []
        alive = Ledger.of(place).alive
        if place.tip.run or head is None or place.has(head):
            unseen = (s for s in alive if s.branch and not self.is_alive(s))
            return [s for s in unseen if not (tip.covers(s.branch, s.serial) or tip.has_given_up(s.serial))]
        # Steps that record no ancestry can be judged only by their numbers.
        return [step for step in alive if self.is_alive(step) and step.number > head.number]

    def after(self, note: Note, step: Step | None = None) -> "Ledger":
        """The ledger once the nearest place has this tip, and the step if there is one."""
        near = self.places[0]
        steps = sorted({**near.by_number, step.number: step}.values()) if step else near.steps
        return Ledger((replace(near, tip=note, steps=steps), *self.places[1:]))

    def without(self, place: Holding, steps: Collection[Step]) -> "Ledger":
        if not (gone := {step.id for step in steps}):
            return self
        return self.replacing(place, replace(place, steps=[s for s in place.steps if s.id not in gone]))

    def replacing(self, old: Holding, new: Holding) -> "Ledger":
        return Ledger(tuple(new if place is old else place for place in self.places))


def is_one_run(first: Holding, second: Holding) -> bool:
    """Whether the two places may be joined in a ledger."""
    if not (first.steps and second.steps):
        return True
    if first.tip.run and second.tip.run:
        return first.tip.run == second.tip.run
    for one, other in ((first, second), (second, first)):
        if any(not s.is_unread and (other.has(s) or other.tip.run == ADOPTED + s.id) for s in one.steps):
            return True
    return _may_be_one_line(*(_counted(place) for place in (first, second)))


def _counted(place: Holding) -> list[Step]:
    """The steps that are alive, and have the serials that release 0.2 counted from 1."""
    return [step for step in Ledger.of(place).alive if not (step.branch or step.id.startswith("0x"))]


def _may_be_one_line(first: Sequence[Step], second: Sequence[Step]) -> bool:
    ordered = sorted(step.order for step in (*first, *second))
    return bool(first and second) and all(a[0] < b[0] and a[1] < b[1] for a, b in pairwise(ordered))
