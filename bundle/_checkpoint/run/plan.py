"""Decides why each step is kept, and from that what to delete and what to copy. It does no I/O."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from enum import StrEnum
from typing import NamedTuple

from bundle._checkpoint.run.ledger import Ledger
from bundle._checkpoint.run.policy import Policy
from bundle._checkpoint.run.step import Holding, Step


class Reason(StrEnum):
    NEWEST = "newest"
    RECENT = "recent"
    ALL = "all are kept"
    MILESTONE = "milestone"
    BEST = "best"
    EARLIER = "earlier options"
    WRITTEN_LAST = "written last"
    LAST_FINITE = "last finite"
    FOLLOWED = "awaits a follower"
    DAMAGED = "damaged"
    ABANDONED = "abandoned"
    FOREIGN = "another tool's"


FOR_GOOD = frozenset([Reason.MILESTONE, Reason.BEST, Reason.EARLIER])
Reasons = dict[str, list[Reason]]  # By a step's id. A step that has none has expired.


def reasons(ledger: Ledger, policy: Policy, place: Holding) -> Reasons:
    """Each place counts only the steps that it has, so one that lags still keeps its own latest."""
    alive = [step for step in ledger.alive if place.has(step)]
    found = _reasons(ledger, policy, alive, place.damage)
    for step in place.steps:
        if not ledger.is_alive(step):
            found[step.id] = [Reason.ABANDONED]
        elif not step.is_ours:
            found.setdefault(step.id, []).append(Reason.DAMAGED if step.metrics is None else Reason.FOREIGN)
    return found


def expired(ledger: Ledger, policy: Policy, place: Holding) -> list[Step]:
    kept = reasons(ledger, policy, place)
    return [step for step in place.present if step.id not in kept]


def lasting(ledger: Ledger, policy: Policy) -> Reasons:
    """The steps of all places that are kept for good."""
    return _lasting(ledger, policy, ledger.alive, ledger.damaged)


class Outlook(NamedTuple):
    """What an incremental step must know before it chooses the files to build on."""

    newest_other: int | None  # The number of the newest other step that will be kept.
    is_for_good: bool


def outlook(ledger: Ledger, new: Step) -> Outlook:
    place = ledger.places[0]
    kept = reasons(ledger, ledger.policy, place)
    others = (s.number for s in ledger.alive if s.id != new.id and s.id in kept and place.has_sound(s))
    return Outlook(
        next(others, None), ledger.policy.max_to_keep is None or not FOR_GOOD.isdisjoint(kept[new.id])
    )


class Wanted(NamedTuple):
    """The steps that a mirror lacks, each list in the order of copying."""

    essential: list[Step]  # It must have these, however far it lags.
    optional: list[Step]


def wanted(ledger: Ledger, policy: Policy, target: Holding) -> Wanted:
    """What the target would keep if it had every step, and lacks. An essential one may be damaged."""
    kept = _reasons(ledger, policy, ledger.alive, ledger.damaged)
    essential = {*FOR_GOOD, Reason.NEWEST, Reason.LAST_FINITE}
    if policy.keep_best:  # The follower's score may yet make it the best.
        essential.add(Reason.FOLLOWED)
    found = Wanted([], [])
    for step in ledger.alive:
        if step.id in kept and not target.has_sound(step):
            if essential.intersection(kept[step.id]):
                found.essential.append(step)
            elif step.id not in ledger.damaged:
                found.optional.append(step)
    return found


def _reasons(ledger: Ledger, policy: Policy, alive: Sequence[Step], damaged: Collection[str]) -> Reasons:
    """`alive` has the newest first."""
    found = defaultdict[str, list[Reason]](list)
    sound = [step for step in alive if step.id not in damaged]
    for step in {step.id: step for step in (*alive[:1], *sound[:1])}.values():
        found[step.id].append(Reason.NEWEST)
    count = 0
    for step in alive:
        if count == policy.max_to_keep:
            break
        if step.id in damaged:
            found[step.id].append(Reason.DAMAGED)
        elif step.is_ours:
            count += 1
            if not found[step.id]:
                found[step.id].append(Reason.ALL if policy.max_to_keep is None else Reason.RECENT)
    for key, why in _lasting(ledger, policy, alive, damaged).items():
        found[key] += why
    if policy.keep_finite and policy.max_to_keep is not None:
        for step in _last_finite(sound):
            found[step.id].append(Reason.LAST_FINITE)
    if ledger.holds:
        for step in alive:
            if step.is_ours and any(hold.covers(step) for hold in ledger.holds):
                found[step.id].append(Reason.FOLLOWED)
    return dict(found)


def _lasting(ledger: Ledger, policy: Policy, alive: Sequence[Step], damaged: Collection[str]) -> Reasons:
    found = defaultdict[str, list[Reason]](list)
    for step in _milestones(policy, alive):
        found[step.id].append(Reason.MILESTONE)
    named = ledger.places[0].named_best
    for step in [step for step in alive if step.name in named] or _best(ledger, policy, alive, damaged):
        found[step.id].append(Reason.BEST)
    for step in alive:
        if ledger.damaged_scores(step):  # It may be the best.
            found[step.id].append(Reason.DAMAGED)
    earlier = [step for step in alive if not step.branch and step.number in ledger.tip.kept]
    for serial, rules in ledger.tip.earlier:
        steps = [step for step in alive if step.serial <= serial]
        earlier += [*_milestones(rules, steps), *_best(ledger, rules, steps, damaged)]
    for step in earlier:
        found[step.id] = found[step.id] or [Reason.EARLIER]
    return dict(found)


def _milestones(policy: Policy, steps: Sequence[Step]) -> list[Step]:
    every = policy.keep_every
    return [step for step in steps if step.is_ours and step.number % every == 0] if every else []


def _best(ledger: Ledger, policy: Policy, steps: Sequence[Step], damaged: Collection[str]) -> list[Step]:
    if not (policy.keep_best and policy.best_metric):
        return []
    rankings = [ledger.ranked(steps, policy.best_metric, policy.best_mode)]
    if not rankings[0]:  # Until the metric turns up, its name may be misspelt, so every metric counts.
        names = {name for step in steps for name in ledger.metrics(step)}
        if policy.best_metric not in names:
            rankings = [ledger.ranked(steps, name, policy.best_mode) for name in names]
    best: dict[str, Step] = {}
    for ranking in rankings:
        # A damaged best stays too, since damage may pass or be mended.
        sound = [step for step in ranking if step.id not in damaged]
        best |= {step.id: step for step in (*ranking[: policy.keep_best], *sound[: policy.keep_best])}
    return list(best.values())


def _last_finite(steps: Sequence[Step]) -> Iterator[Step]:
    """Those in which some tensor is nearer to finite than in every later step.

    A mask of infinities is the same in all steps, so it keeps none.
    """
    ours = (step for step in steps if step.is_ours)
    worse = next((dict(step.nonfinite) for step in ours if step.nonfinite is not None), {})
    for step in ours:
        if not worse:
            return
        nonfinite = step.nonfinite
        if nonfinite is None or any(nonfinite.get(key, 0) < finiteness for key, finiteness in worse.items()):
            yield step
        if nonfinite is not None:
            worse = {
                key: min(finiteness, nonfinite[key]) for key, finiteness in worse.items() if key in nonfinite
            }
