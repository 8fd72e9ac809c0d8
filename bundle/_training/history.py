"""Decides where a new step stands in its run: what it continues, what it abandons and what expires."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from functools import partial

from bundle._checkpoint import folders
from bundle._checkpoint.run import OWN_SERIES, Run
from bundle._checkpoint.step_note import StepNote
from bundle._core.errors import BundleError
from bundle._core.reporting import listed
from bundle._formats.bundle.transaction import AsStep, Transaction
from bundle._storage.base import Listing
from bundle._training.folder import Known, StepFolder
from bundle._training.lineage import Origin
from bundle._training.retention import Retention

_RESUMABLE_NAME = re.compile(r"(?i)(?<![a-z])(last|latest|checkpoint|ckpt|resume|snapshot)(?![a-z])")


def expect_no_other_run(run: Run) -> None:
    """For a folder with no step: a run must not start afresh beside a checkpoint that it should resume."""
    folder, names = run.location, run.listing.names
    present = folders.checkpoints_in(folder, names)
    others = [name for name in run.state.names if name in present or any(n.startswith(name) for n in names)]
    others += [name for name in present if _RESUMABLE_NAME.search(name.rpartition(".")[0] or name)]
    others += [n for n in names if _RESUMABLE_NAME.fullmatch(n) and folders.holds_checkpoint(folder / n)]
    others += reversed(Run.at(folder, run.listing, run.state).steps.values())
    if others:
        raise BundleError(
            f"{folder} holds no step of this manager's, but has the checkpoints "
            f"{listed(list(dict.fromkeys(others)))}. To go on from one, load it with "
            "`bundle.load(path, into=...)` and save a step here; to start afresh, use another folder"
        )


def abandoned_by(step: int, origin: Origin, run: Run, folder: StepFolder) -> set[int]:
    """Every step that is abandoned once this one is saved.

    Raises if it would overwrite or hide behind one.
    """
    abandoned, base = set(run.abandoned), origin.step
    highest = next((own for own in reversed(run.steps) if own not in abandoned), -1)
    is_own = step in (base, folder.last_saved)  # A signal's handler may have saved it since this save began.
    if base is not None and base <= step and (origin.is_rollback or (origin.is_fallback and step <= highest)):
        if base in abandoned and (note := folder.look_into(base).note):  # Its own past comes back.
            later = (
                own
                for own in run.steps
                if (found := folder.look_into(own).note) and found.serial > note.serial
            )
            abandoned = {*later, *run.steps.keys() & note.abandoned}
        abandoned = (abandoned - {base}) | {own for own in run.steps if own > base}
    elif step < highest or (step in run.steps and not is_own and (base is None or step == highest)):
        cause = "this run has restored none of them" if base is None else f"this run is at step {base}"
        raise BundleError(
            f"cannot save step {step}: {run.location} holds the steps {listed([*run.steps][-8:])}, "
            f"and {cause}. To go on from one, call restore() or restore(step) first; "
            "to start afresh, use another folder"
        )
    return abandoned - {step}


class NewStep:
    """One step on its way into the folder. Only the first rank has one."""

    def __init__(
        self,
        folder: StepFolder,
        retention: Retention,
        step: int,
        origin: Origin,
        metrics: Mapping[str, float],
        transaction: Transaction,
    ) -> None:
        self._step, self._folder, self._retention, self._transaction = step, folder, retention, transaction
        old, name = folder.survey(transaction.listing), folder.prefix(step).name
        abandoned = abandoned_by(step, origin, old, folder)
        folder.last_saved = (
            step  # Now, since a signal's handler may save it again as soon as it is committed.
        )
        if step in old.steps and origin.step == step:
            folder.refresh(step)
            metrics = {**(folder.metrics(step) or {}), **metrics}
        self._metrics = metrics
        self.levels: Mapping[str, int] | None = None  # For the writer to set, before the commit.
        self._note = self._next_note(origin, old, abandoned)
        if step in old.steps and abandoned != set(old.abandoned):
            # So that after a kill, a reader looks into this step and finds the rollback in its note.
            folder.write_state(old, [step])
        steps = {**old.steps, step: name}
        self._run = old._replace(
            steps=steps if step >= max(old.steps, default=0) else dict(sorted(steps.items())),
            abandoned=abandoned,
            listing=Listing([*old.listing.names, f"{name}.index"], old.listing.versions),
        )
        transaction.as_step = AsStep(metrics, lambda: self._note._replace(nonfinite=self.levels).encode())

    def _next_note(self, origin: Origin, old: Run, abandoned: set[int]) -> StepNote:
        folder, retention, past = self._folder, self._retention, past_of(old)
        newest = next((step for step in past if folder.metrics(step) is not None), None)
        last = None if newest is None else folder.look_into(newest).note
        kept = set(last.kept if last else ())
        if newest is not None and (last is None or last.policy != retention.policy):
            kept |= retention.inherited(last and last.policy, past, folder)
        notes = filter(None, (last, *(folder.look_into(step).note for step in old.abandoned)))
        serial = 1 + max([folder.least_serial, *(note.serial for note in notes)])
        return StepNote(
            serial, origin.step, sorted(abandoned), retention.policy, sorted(kept & old.steps.keys())
        )

    def _known(self) -> Known:
        return Known(self._transaction.version or (), self._metrics, self._note, self.levels)

    def outlook(self) -> tuple[int | None, bool]:
        """Returns the newest other step that will be kept, and whether this one will be kept for good."""
        folder, step, past = self._folder, self._step, past_of(self._run)
        folder.known[step] = self._known()
        try:
            expired = {step, *self._retention.expired(past, folder, self._note.kept), *folder.damaged}
            is_for_good = self._retention.max_to_keep is None or step in self._retention.kept_for_good(
                past, folder
            )
        finally:
            del folder.known[step]
        return next((own for own in past if own not in expired), None), is_for_good

    def finish(self) -> None:
        """Called once the step is durable."""
        folder = self._folder
        folder.damaged.discard(self._step)
        folder.known[self._step] = self._known()
        prune(folder, self._run, self._retention, self._note.kept)


def prune(folder: StepFolder, run: Run, retention: Retention, kept: Collection[int]) -> None:
    folder.prune(run, partial(retention.expired, past_of(run), folder, kept), bool(retention.keep_best))


def past_of(run: Run) -> list[int]:
    """The steps that retention considers, in falling order."""
    named = reversed(run.steps.items())
    return [step for step, name in named if step not in run.abandoned and name.startswith(OWN_SERIES)]


def other_trainers(run: Run) -> Run:
    """For a folder with no step of ours: another trainer's steps, if each is a whole state."""
    theirs = Run.at(run.location, run.listing, run.state)
    newest = theirs.steps[max(theirs.steps)] if theirs.steps else None
    present = folders.checkpoints_in(run.location, run.listing.names)
    if not newest or re.search(r"(?i)epoch(?!.*(step|iter))", newest):  # An epoch's number is no step's.
        return run
    inside = folders.checkpoints_in(folder := run.location / newest, folder.names())
    rivals = [name for name in present if _RESUMABLE_NAME.search(name) and name not in theirs.steps.values()]
    rivals = [name for name in rivals if not (run.location / name).is_same_file(folder)]
    return run if rivals or len(inside) > 1 else theirs


def best_step(word: str, places: Sequence[StepFolder], name: str | None, mode: str | None) -> int:
    """By that metric and mode, or else by those that the run was kept by."""
    if word != "best":
        raise ValueError(f'a step is a number or "best", not {word!r}')
    found: dict[int, StepFolder] = {}
    abandoned: set[int] = set()
    for folder in places:
        run = folder.survey()
        folder.current_metrics(past := past_of(run))
        found = {step: folder for step in past if step not in abandoned} | found
        abandoned.update(run.abandoned)
    note = found[max(found)].look_into(max(found)).note if found else None
    policy = note.policy if note else {}
    if (name := name or policy.get("best_metric")) is None:
        raise ValueError('restore("best") needs a manager with best_metric')
    sign = -1 if (mode or (policy.get("best_metric") == name and policy["best_mode"])) == "max" else 1
    scores = {
        step: sign * (own.metrics(step) or {}).get(name, math.nan)
        for step, own in sorted(found.items())[::-1]
    }
    if not (scored := [step for step, score in scores.items() if not math.isnan(score)]):
        raise BundleError(f"no step in {places[0].location} has the metric {name!r}")
    return min(scored, key=scores.__getitem__)
