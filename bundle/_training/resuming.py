"""Chooses the steps that a restore tries, and says when a folder that seems empty is not."""

import re
from typing import Literal, NamedTuple

from bundle._checkpoint import checksums, folders
from bundle._checkpoint.run.ledger import Ledger
from bundle._checkpoint.run.names import KERAS_SUFFIX, LIGHTNINGS_LAST, TRAINER_STATE, lightnings_last
from bundle._checkpoint.run.policy import Policy
from bundle._checkpoint.run.step import Holding, Step
from bundle._core.errors import BundleError
from bundle._core.reporting import listed, notify
from bundle._training.transfer import expect_no_rivals

_RESUMABLE_NAME = re.compile(r"(?i)(?<![a-z])(last|latest|checkpoint|ckpt|resume|snapshot)(?![a-z])")
_ONLY_AN_EPOCH = re.compile(r"(?i)epoch(?!.*(step|iter))")


class Choice(NamedTuple):
    """One copy of a step."""

    step: Step
    is_far: bool = False  # Whether it is the mirror's.
    is_foreign: bool = False

    def __str__(self) -> str:
        return f"step {self.step.number}" + (" of the mirror" if self.is_far else "")


def copies_of(ledger: Ledger, step: Step) -> list[Choice]:
    near = ledger.places[0]
    here = near.by_number.get(step.number)
    unread = [Choice(here)] if here and here.is_unread and here.id != step.id else []
    return [*unread, *(Choice(step, place is not near, place.is_foreign) for place in ledger.holders(step))]


def choices(ledger: Ledger, wanted: Literal["best"] | None, policy: Policy) -> list[Choice]:
    """The copies to resume from, in the order of trying. There are none only if no step can be resumed."""
    near, *others = ledger.places
    for far in others:
        expect_no_rivals(ledger, far)
    if wanted == "best":
        return copies_of(ledger, ledger.best(policy))
    if not ledger.steps or (near.is_foreign and not _is_resumable(near)):
        _expect_no_other_run(near)
        return []
    _tell_of_passed_steps(ledger)
    return [choice for step in ledger.resume_order() for choice in copies_of(ledger, step)]


def _tell_of_passed_steps(ledger: Ledger) -> None:
    """Names any step with a higher number that is passed over, though no rollback gave it up."""
    tip, head = ledger.tip, ledger.head
    if head is None or not ledger.abandoned:
        return
    alone = Ledger.of(ledger.places[0])
    passed = [
        step.number
        for step in reversed(ledger.abandoned)
        if step.branch and step.number > head.number and not tip.has_given_up(step.serial)
        if step.run != tip.run or alone.is_alive(step)
    ]
    if passed:
        notify(
            f"the run's newest step is {head.number}. The steps {listed(passed)} are of another run or "
            "branch, and can be restored by their numbers"
        )


def _is_resumable(holding: Holding) -> bool:
    """Whether another trainer's newest step is one whole state, and nothing beside it may be newer."""
    folder, steps = holding.location, {step.number: step.name for step in holding.steps}
    newest = folder / holding.steps[-1].name
    # Keras and Lightning resume by the epoch. To a loop of one's own, an epoch's number is no step's.
    if _ONLY_AN_EPOCH.search(newest.name) and not (
        KERAS_SUFFIX.search(newest.name) or newest.name.endswith(".ckpt")
    ):
        return False
    known = set(steps.values())
    if lightnings_last(folder, holding.listing.names, steps) is not None:
        known.add(LIGHTNINGS_LAST)
    present = folders.checkpoints_in(folder, holding.listing.names)
    rivals = [name for name in present if _RESUMABLE_NAME.search(name) and name not in known]
    if any(not (folder / name).is_same_file(newest) for name in rivals):
        return False
    inside = newest.names()
    is_trainers = any(
        (folder / name / mark).exists()
        for name in [*steps.values()][-2:]
        for mark in (TRAINER_STATE, checksums.NAME)
    )
    return is_trainers or len(folders.checkpoints_in(newest, inside)) < 2


def _expect_no_other_run(holding: Holding) -> None:
    """A run must not start afresh beside a checkpoint that it should resume."""
    folder, names = holding.location, holding.listing.names
    present = folders.checkpoints_in(folder, names)
    others = [n for n in holding.state.names if n in present or any(name.startswith(n) for name in names)]
    others += [name for name in present if _RESUMABLE_NAME.search(name.rpartition(".")[0] or name)]
    others += [n for n in names if _RESUMABLE_NAME.fullmatch(n) and folders.holds_checkpoint(folder / n)]
    others += [step.name for step in reversed(holding.steps)]
    if others:
        raise BundleError(
            f"{folder} holds no step of this manager's, but has the checkpoints "
            f"{listed(list(dict.fromkeys(others)))}. To go on from one, load it with "
            "`bundle.load(path, into=...)` and save a step here; to start afresh, use another folder"
        )
