"""Says why each step of a run is kept, and thins a run when its owner asks, whoever wrote it."""

from dataclasses import replace
from typing import NamedTuple

from bundle._checkpoint.load import as_tensors
from bundle._checkpoint.run import plan
from bundle._checkpoint.run.ancestry import unexplained
from bundle._checkpoint.run.ledger import Ledger
from bundle._checkpoint.run.looks import named_best
from bundle._checkpoint.run.names import Naming
from bundle._checkpoint.run.plan import Reason
from bundle._checkpoint.run.policy import checked_options
from bundle._checkpoint.run.step import Holding, Step
from bundle._core.errors import BundleError
from bundle._core.reporting import notify
from bundle._storage import Location
from bundle._training.foreign_steps import damage_of, files_of
from bundle._training.place import Place
from bundle._transfer.divergence import nonfinite_in

_RELIED_ON = frozenset([Reason.NEWEST, Reason.RECENT, Reason.LAST_FINITE])


class Verdict(NamedTuple):
    step: Step
    reasons: list[Reason]  # None if it goes.


def reasons_in(holding: Holding) -> plan.Reasons:
    """Why each step is kept, as a manager with no options would find it."""
    ledger = Ledger.of(_with_best(holding))
    ledger = ledger.after(ledger.tip._replace(kept=unexplained(ledger, {})))
    return plan.reasons(ledger, ledger.policy, ledger.places[0])


def prune_run(folder: Location, keep: int, keep_every: int | None, dry_run: bool) -> list[Verdict]:
    """The steps that the run will rely on are read whole before any other goes."""
    options = checked_options({"max_to_keep": keep} | ({"keep_every": keep_every} if keep_every else {}))
    place = Place(folder)
    holding = _with_best(place.with_steps())
    tip = holding.tip
    if keep_every:  # It takes the place of every earlier rule for milestones.
        earlier = tuple((serial, rules._replace(keep_every=None)) for serial, rules in tip.earlier)
        tip = tip._replace(earlier=earlier, kept=frozenset())
    spared = _written_last(holding, keep) | ({} if keep_every else _preserved(holding))
    steps = [step._replace(is_ours=not step.is_unread) for step in holding.steps]
    holding, examined = replace(holding, steps=steps, tip=tip), set[str]()
    while True:
        ledger = Ledger.of(holding)
        reasons = plan.reasons(ledger, ledger.policy.overridden(options), holding)
        reasons = {**spared, **reasons}
        doomed = {step.id for step in holding.present if step.id not in reasons}
        relied_on = (step for step in ledger.alive if _RELIED_ON.intersection(reasons.get(step.id, ())))
        step = next((step for step in relied_on if step.id not in examined), None)
        if step is None or not (doomed or examined):
            break
        examined.add(step.id)
        holding = _examined(holding, step)
    if doomed and not dry_run:
        now = place.scan(naming=Naming.ANY)  # A live run may have saved meanwhile.
        place.remove(Ledger.of(now), [step for step in now.steps if step.id in doomed], is_asked=True)
    return [Verdict(step, reasons.get(step.id, [])) for step in holding.present]


def _with_best(holding: Holding) -> Holding:
    if not holding.is_foreign:
        return holding
    named = (named_best(holding.path(step)) for step in reversed(holding.steps))
    return replace(holding, named_best=next((names for names in named if names is not None), frozenset()))


def _written_last(holding: Holding, count: int) -> plan.Reasons:
    """A second `fit` counts its epochs from 1 again, so its files have low numbers and the latest weights."""
    if not holding.is_foreign:
        return {}
    storage = holding.location.storage
    times = {
        step.id: storage.modified([*files_of(holding.path(step)).values()][-1].path) for step in holding.steps
    }
    later = sorted((key for key in times if times[key] > times[holding.steps[-1].id]), key=times.__getitem__)
    return {key: [Reason.WRITTEN_LAST] for key in later[-count:]}


def _preserved(holding: Holding) -> plan.Reasons:
    """What TensorFlow's manager has kept by `keep_checkpoint_every_n_hours`."""
    state = holding.state
    theirs = (step for step in holding.steps if not step.is_ours and state.preserved)
    return {
        step.id: [Reason.MILESTONE] for step in theirs if state.times.get(step.name, 0) <= state.preserved
    }


def _lacked(holding: Holding, step: Step) -> str | None:
    """A step that lacks the optimizer which the one before it has cannot be resumed from."""
    earlier = [other for other in holding.steps if other.number < step.number][-1:]
    ours, *theirs = (set(holding.path(candidate).names()) for candidate in (step, *earlier))
    lost = sorted(name for names in theirs for name in names - ours if name.startswith("optimizer"))
    return f"{holding.path(step) / lost[0]} is missing" if lost and ours else None


def _examined(holding: Holding, step: Step) -> Holding:
    path = holding.path(step)
    if damage := holding.damage.get(step.id) or damage_of(path) or _lacked(holding, step):
        notify(f"step {step.number} is damaged, so it does not count among those to keep: {damage}")
        return replace(holding, damage={**holding.damage, step.id: str(damage)})
    if step.nonfinite is not None:
        return holding
    try:
        with as_tensors(path) as tensors:
            nonfinite = nonfinite_in(tensors)
    except BundleError:  # A folder of several checkpoints, say.
        return holding
    return replace(
        holding, steps=[s._replace(nonfinite=nonfinite) if s.id == step.id else s for s in holding.steps]
    )
