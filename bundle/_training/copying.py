"""Copies a whole run to another place. It deletes nothing, and goes on where an earlier copy stopped."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from bundle._checkpoint import folders, state_file
from bundle._checkpoint.run.ledger import Ledger, is_one_run
from bundle._checkpoint.run.names import LIGHTNINGS_LAST, Naming, series_and_step, series_of
from bundle._checkpoint.run.step import Holding, Step
from bundle._core.errors import BundleError, OverwrittenError, UnsupportedError
from bundle._core.reporting import listed, notify
from bundle._formats.bundle.index import data_files_among
from bundle._storage import Location
from bundle._training import foreign_steps
from bundle._training.archiving import Archive
from bundle._training.place import Place, PlaceChanged
from bundle._training.places import expect_two_places
from bundle._training.transfer import Refusal, Transfer, expect_no_rivals

_MAX_RESTARTS = 20


class Copied(NamedTuple):
    number: int
    is_new: bool = False  # False if the destination had it, or if there is a problem.
    problem: str | None = None


def copy_run(source: Location, dest: Location, compress: bool = False) -> Iterator[Copied]:
    """Gives each step as it is done."""
    expect_two_places(source, dest)
    here, there = Place(source), Place(dest)
    holding, done = here.with_steps(), set[int]()
    if dest.exists():
        raise BundleError(f"{dest} is a file; a run is copied to a folder")
    if compress and (holding.is_foreign or not all(_is_bundle(holding, step) for step in holding.present)):
        raise UnsupportedError(
            f"the steps in {source} are not bundles, and their trainer could not read them if they were "
            "compressed; copy them as they are, or give one to `convert --compress`"
        )
    transfer = (Archive if compress else Transfer)(here, there)
    copy = _foreign_run if holding.is_foreign else partial(_run_of_bundles, transfer)
    for attempts_left in reversed(range(_MAX_RESTARTS)):
        try:
            for copied in copy(here, there):
                if copied.number not in done:
                    done.add(copied.number)
                    yield copied
            break
        except (OverwrittenError, PlaceChanged):  # A live run has deleted a step, say.
            if not attempts_left:
                raise
    if others := _other_names(here.scan(naming=Naming.ANY)):
        notify(f"not copied, as they belong to no step: {listed(others, 20)}")


def _is_bundle(holding: Holding, step: Step) -> bool:
    return f"{step.name}.index" in holding.listing.names


def _run_of_bundles(transfer: Transfer, here: Place, there: Place) -> Iterator[Copied]:
    def survey() -> Ledger:
        near, far = here.scan(naming=None), there.scan()
        if far.is_foreign:
            raise Refusal(f"{far.location} holds another trainer's steps; copy to another folder")
        if not (is_one_run(near, far) or _goes_on_from(near, far)):
            raise Refusal(f"{far.location} holds another run; copy to another folder")
        ledger = Ledger.of(near, far)
        expect_no_rivals(ledger, far)
        return ledger

    def settle() -> Ledger:
        ledger = survey()
        ledger = survey() if transfer.copy_scores(ledger) else ledger
        if ledger.places[1].steps:
            with transfer.privately():
                there.record(ledger)
        return survey()

    ledger = survey()
    ledger = survey() if transfer.verify_unrecorded(ledger) else ledger
    transfer.recall(ledger)
    is_first = True
    for step in [step for step in (*ledger.alive, *ledger.abandoned) if ledger.places[0].has(step)]:
        copied = _copy_bundle(transfer, ledger, step)
        if copied.is_new and is_first:  # From now on, the destination is a run that can be resumed.
            ledger, is_first = settle(), False
        yield copied
    settle()


def _goes_on_from(near: Holding, far: Holding) -> bool:
    """TensorFlow records no run. Its later steps may join its earlier ones, since that replaces nothing."""
    steps = [*far.steps, *near.steps]
    if not (near.steps and far.steps) or any(step.is_ours for step in steps):
        return False
    is_one_series = len({series_and_step(step.name)[0] for step in steps}) == 1
    is_later = min(step.order for step in near.steps) > max(step.order for step in far.steps)
    return is_one_series and is_later and near.steps[0].number > far.steps[-1].number


def _copy_bundle(transfer: Transfer, ledger: Ledger, step: Step) -> Copied:
    near, far = ledger.places
    occupant, is_new = far.by_number.get(step.number), not far.has_sound(step)
    if is_new and step.id in near.damage:
        return Copied(step.number, problem=near.damage[step.id])
    if occupant and occupant.id != step.id and not ledger.is_alive(step):
        notify(f"step {step.number} is not copied, since {far.location} has a later step with its number")
        return Copied(step.number)
    if f"{step.name}.meta" in near.listing.names:  # The graph, in TensorFlow 1.
        graph = near.path(step) + ".meta"
        foreign_steps.copy(graph, {graph.name: graph}, far.location)
    if is_new and not _is_bundle(near, step):
        return _copy_files(near, step, foreign_steps.lacking(near.path(step), far.location), far.location)
    if is_new and (damage := transfer.copy(ledger, step)):
        return Copied(step.number, problem=str(damage))
    return Copied(step.number, is_new)


def _foreign_run(here: Place, there: Place) -> Iterator[Copied]:
    near, far = here.scan(naming=Naming.ANY), there.scan(naming=Naming.ANY)
    series = {series_of(step.name) for step in (*near.steps, *far.steps) if step.name != LIGHTNINGS_LAST}
    if far.steps and (not far.is_foreign or len(series) > 1):
        raise Refusal(f"{far.location} holds another run; copy to another folder")
    # All are compared first, so that a refusal has changed nothing.
    steps = [step for step in near.steps if step.name != LIGHTNINGS_LAST]
    plans = [foreign_steps.lacking(near.path(step), far.location) for step in steps]
    for step, files in zip(
        steps, plans, strict=True
    ):  # The oldest first, so the files' times keep their order.
        yield _copy_files(near, step, files, far.location)
    last, newest = near.location / LIGHTNINGS_LAST, near.steps[-1]
    if last.exists() and not (far.steps and far.steps[-1].number > newest.number):
        copied = _copy_files(near, newest._replace(name=last.name), {last.name: last}, far.location)
        if newest.name == last.name or copied.problem:
            yield copied
    ledger = Ledger.of(near, there.scan(naming=Naming.ANY))
    Transfer(here, there).copy_scores(ledger)


def _copy_files(near: Holding, step: Step, files: dict[str, Location], dest: Location) -> Copied:
    path = near.path(step)
    if files and (damage := near.damage.get(step.id) or foreign_steps.damage_of(path)):
        return Copied(step.number, problem=str(damage))
    with suppress(FileNotFoundError):
        foreign_steps.copy(path, files, dest)
        return Copied(step.number, bool(files))
    raise OverwrittenError.at(path)


def _other_names(holding: Holding) -> list[str]:
    names = holding.listing.names
    data, found = data_files_among(names), folders.checkpoints_in(holding.location, names)
    known = {state_file.NAME, *([LIGHTNINGS_LAST] if holding.is_foreign else [])}
    for name in (step.name for step in holding.steps):
        known.update(
            [name, f"{name}.index", f"{name}.meta"], data[name], found[name].files if name in found else ()
        )
    return sorted(
        n for n in names if n not in known and not (n.startswith(".") or folders.RUN_FILE.fullmatch(n))
    )
