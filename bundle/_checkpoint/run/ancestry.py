"""Makes the note that comes next in a run."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from bundle._checkpoint.run.ledger import ADOPTED, Ledger
from bundle._checkpoint.run.note import Note, Span
from bundle._checkpoint.run.plan import lasting
from bundle._checkpoint.run.policy import Policy
from bundle._checkpoint.run.step import Step

_EXACT_SPANS = 32  # Older ones are joined where that loses nothing, so restarts do not make the note grow.


class Origin(NamedTuple):
    """The step that a state continues."""

    parent: Step | None = None
    note: Note | None = None  # The parent's own, which is needed only if it had been abandoned.
    is_rollback: bool = False  # Whether the steps after the parent are given up.
    branch: str = ""  # The parent's, if this manager saved it last and so may extend it.


def next_tip(ledger: Ledger, origin: Origin, options: Mapping[str, Any], now: int, token: str) -> Note:
    """A tip whose newest step is the origin. `now` is in microseconds, and `token` is random."""
    tip, parent, policy = ledger.tip, origin.parent, ledger.policy.overridden(options)
    line = tip.line_up_to(parent.serial) if parent else ()
    unbranched = [step for step in ledger.steps if not step.branch]
    abandoned = tip.abandoned - {step.number for step in unbranched if ledger.is_alive(step)}
    given_up = tip.given_up
    if parent and origin.is_rollback:
        if origin.note and not ledger.is_alive(parent):  # Restoring an abandoned step revives its ancestors.
            line, abandoned = origin.note.line, origin.note.abandoned
        abandoned |= {step.number for step in unbranched if step.order > parent.order}
        abandoned -= set() if parent.branch else {parent.number}
        passed = [step.serial for place in ledger.places for step in ledger.rivals(place)]
        if not ledger.is_alive(parent):
            passed += [
                step.serial for step in ledger.alive if not Note(line=line).covers(step.branch, step.serial)
            ]
        given_up = _united([*given_up, (min([parent.serial + 1, *passed]), ledger.highest_serial)])
    earlier = {rules: serial for serial, rules in tip.earlier}
    if rules := ledger.policy.dropped_by(policy):
        earlier[rules] = ledger.highest_serial
    is_adopted = parent is not None and not parent.is_unread and parent.is_ours
    return Note(
        run=tip.run or (ADOPTED + parent.id if parent and is_adopted else token),
        serial=max(now, ledger.highest_serial + 1),
        parent=parent.id if parent else "",
        line=line,
        given_up=given_up,
        policy=policy,
        earlier=tuple((serial, rules) for rules, serial in earlier.items()),
        abandoned=abandoned,
        kept=unexplained(ledger, options),
    )


def next_note(
    ledger: Ledger, origin: Origin, options: Mapping[str, Any], now: int, token: str, number: int
) -> Note:
    """The note of a new step, whose id is the token."""
    note = next_tip(ledger, origin, options, now, token)
    if note.line and origin.branch and note.line[-1].branch == origin.branch:
        line = (*note.line[:-1], note.line[-1]._replace(last=note.serial))
    else:
        line = (*_shortened(note, ledger), Span(token, note.serial, note.serial))
    return note._replace(id=token, number=number, line=line)


def _shortened(note: Note, ledger: Ledger) -> tuple[Span, ...]:
    """Two spans are joined only if no step that is known, or that a rollback gave up, lies between them."""
    if len(note.line) <= _EXACT_SPANS:
        return note.line
    barriers = [*note.given_up, *((step.serial, step.serial) for step in ledger.abandoned)]
    spans = [note.line[0]]
    for span in note.line[1:-_EXACT_SPANS]:
        if any(low <= span.last and spans[-1].first <= high for low, high in barriers):
            spans.append(span)
        else:
            spans[-1] = Span("", spans[-1].first, span.last)
    return (*spans, *note.line[-_EXACT_SPANS:])


def _united(ranges: Sequence[tuple[int, int]]) -> tuple[tuple[int, int], ...]:
    united: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if united and low <= united[-1][1] + 1:
            united[-1] = united[-1][0], max(high, united[-1][1])
        elif low <= high:
            united.append((low, high))
    return tuple(united)


def unexplained(ledger: Ledger, options: Mapping[str, Any]) -> frozenset[int]:
    """The numbers of the steps that are kept for reasons that were not recorded.

    Release 0.1 recorded no option, and 0.2 did not record `max_to_keep`. Whatever outlived the latest few
    steps had a reason, so it stays.
    """
    tip, usual = ledger.tip, Policy().max_to_keep or 0
    if tip.run:
        return tip.kept
    ours, explained = [step for step in ledger.alive if step.is_ours], lasting(ledger, ledger.policy)
    if "max_to_keep" in options:
        kept = ours[options["max_to_keep"] or usual :] if tip.policy is None else []
    else:
        kept = ours if any(step.id not in explained for step in ours[usual:]) else []
    return tip.kept.union(step.number for step in kept)
