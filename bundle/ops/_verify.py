"""Finds the checkpoints under a path, checks each, and joins the reports."""

import os
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from bundle._checkpoint import checksums, folders, state_file
from bundle._checkpoint.identify import Folder, identify
from bundle._checkpoint.load import Input, as_tensors
from bundle._checkpoint.run.ledger import Ledger
from bundle._checkpoint.run.looks import unfinished
from bundle._checkpoint.run.scan import ledger_at
from bundle._checkpoint.run_or_model import tagged_step
from bundle._core import region
from bundle._core.derived import Derived, Origins, Recipe
from bundle._core.dtypes import BY_NAME
from bundle._core.errors import (
    BundleError,
    CorruptError,
    OverwrittenError,
    UnsupportedError,
)
from bundle._core.finite import Finiteness
from bundle._core.recipes import Recipes
from bundle._core.reporting import listed, listening, on_notice
from bundle._core.tensors import Context, Tensors, info_of
from bundle._core.window import Window
from bundle._formats.bundle.reader import BundleTensors
from bundle._models.files import FSDP_MODEL, FSDP_OPTIMIZER, GRAPH, VARIABLES
from bundle._storage import Location, Options, resolve
from bundle._transfer.divergence import mask_digest, nonfinite_in
from bundle.ops._verify_tensors import Verification, verified

if TYPE_CHECKING:
    from concurrent.futures import Executor


class _Checks(NamedTuple):
    executor: "Executor | None"
    is_recursive: bool
    is_finite: bool
    allows_gaps: bool
    entered: set[str]  # The folders that have been checked, since links can lead to one twice.


class _NotFinite(str):
    """The message for a tensor that is intact. If it may be a mask, `mask` is a hash of its values."""

    mask: bytes | None = None


def verify(
    source: Input,
    *,
    recursive: bool = False,
    finite: bool = False,
    allow_missing: bool = False,
    executor: "Executor | None" = None,
    storage_options: Options = None,
) -> Verification:
    """Check every checksum and every tensor's coverage. Damage is reported, not raised.

    In a folder, every checkpoint is checked, and with `recursive` every folder below it. With `finite`, a
    tensor that holds a NaN or an infinity is bad too.
    `allow_missing` passes a worker's part, whose slices leave gaps.
    """
    checks = _Checks(executor, recursive, finite, allow_missing, set())
    if isinstance(source, Mapping):
        return _at(partial(as_tensors, source), checks, "")
    return _of_path(resolve(source, storage_options), checks)


def _of_path(path: Location, checks: _Checks, may_be_empty: bool = False) -> Verification:
    try:
        found = identify(path)
    except CorruptError as error:
        return Verification(problems=[str(error)])
    if not isinstance(found, Folder):
        return _at(found.open, checks, f" of {path}")
    if report := _of_folder(found.location, checks):
        return report
    return Verification() if may_be_empty else _at(partial(as_tensors, found.location), checks, f" of {path}")


def _at(open_it: Callable[[], Tensors], checks: _Checks, where: str) -> Verification:
    notes: list[str] = []
    try:
        with listening(on_notice, notes.append):
            tensors = open_it()
    except CorruptError as error:
        return Verification(problems=[str(error)])
    with tensors if where else nullcontext():  # What the caller opened stays open.
        tensors = _in_slices(tensors) if checks.allows_gaps else tensors
        report = verified(tensors, checks.executor, notes)
        if checks.is_finite and report.ok:
            for key, finiteness in nonfinite_in(tensors).items():
                if finiteness != Finiteness.NAN and not tensors.infos([key])[0].shape:
                    report.notes.append(f"{key!r} is one infinite number, as a best score is at first")
                    continue
                message = _NotFinite(
                    f"tensor {key!r}{where} holds {'NaN' if finiteness == Finiteness.NAN else 'an infinity'}"
                )
                message.mask = None if finiteness == Finiteness.NAN else mask_digest(tensors, key)
                report.bad_tensors[key] = message
    return report


def _in_slices(tensors: Tensors) -> Tensors:
    """Each slice of a tensor that has gaps becomes a tensor of its own."""
    if not isinstance(tensors, BundleTensors):
        return tensors
    origins, recipes = dict(Origins.same(tensors)), Recipes()
    for key in tensors.sliced_with_gaps():
        info, origin = tensors.info(key), origins.pop(key)
        for box in (region.box_of(spelling, info.shape) for spelling in info.slices):
            part = info_of(BY_NAME[info.dtype_name], region.shape_of(box))
            origins[name := key + region.describe(box)] = origin
            recipes[name] = Recipe(part, [origin], window=Window(tuple(range(len(box))), box))
    return Derived([tensors], origins, Context(), recipes) if recipes else tensors


def _of_folder(folder: Location, checks: _Checks) -> Verification | None:
    """The folder's report, or None if it holds nothing to check."""
    checks.entered.add(_identity(folder))
    listing = state_file.listing_of(folder)
    names, ledger, steps, problems = listing.names, None, [], []
    found = folders.checkpoints_in(folder, names)
    with suppress(BundleError):  # Several series, which are all among those found.
        (run,) = (ledger := ledger_at(folder, listing)).places
        steps = [step.name for step in run.present]
        problems = [run.damage[step.id] for step in run.steps if step.id in run.lost]
        problems += unfinished([folder / name for name in steps]).values()
    variables = [VARIABLES] if GRAPH in names else []
    roles = [name for name in (*folders.ROLES, FSDP_MODEL, FSDP_OPTIMIZER) if name in names]
    try:
        steps += [tagged.name] if (tagged := tagged_step(folder, names)) else []
    except FileNotFoundError as error:
        return Verification(problems=[str(error)])
    checked = list(dict.fromkeys([*steps, *variables, *roles, *found]))
    if not (checked or problems or checks.is_recursive):
        return None
    problems, unchecked, reports = [*folders.gaps(folder, names, found), *problems], [], {}
    covered: set[str] = set()
    if checksums.NAME in names:
        problems += checksums.problems_in(folder)
        with suppress(CorruptError):
            covered = {checksums.NAME, *(name.partition("/")[0] for name in checksums.read(folder))}
    for name in checked:
        try:
            report = _of_path(folder / name, checks)
            reports[name] = replace(report, notes=[]) if name in covered else report
        except (BundleError, OSError) as error:
            if isinstance(error, UnsupportedError) and len(checked) > 1 and not name.endswith(".distcp"):
                unchecked.append(f"{name} was not checked: {error}")
            elif name in variables or not (
                isinstance(error, FileNotFoundError | OverwrittenError) and _is_gone(folder, name)
            ):
                problems.append(str(error))
    unchecked += _excused(reports, ledger) if ledger and checks.is_finite else []
    read = {
        *checked,
        *filter(folders.RUN_FILE.fullmatch, names),
        *(file for entry in found.values() for file in entry.files),
        state_file.NAME,
        "variables",
    }
    others = sorted(name for name in names if name not in read and not name.startswith("."))
    if checks.is_recursive:
        reports |= _below(folder, others, checks)
        if not (reports or problems or unchecked):
            return None
    else:
        unchecked += _passed_over(folder, [name for name in others if name not in covered])
    if len(direct := [name for name in checked if name in reports]) > 1:
        unchecked.append(f"checked {listed(direct, 20)}" + (f" in {folder}" if checks.is_recursive else ""))
    return _joined(reports, len(checked) > 1 or reports.keys() - checked != set(), problems, unchecked)


def _identity(folder: Location) -> str:
    return str(folder) if folder.storage.is_store else os.path.realpath(folder.path)


def _below(folder: Location, names: list[str], checks: _Checks) -> dict[str, Verification]:
    """The reports of those that are folders with checkpoints somewhere in them."""
    reports = {}
    for name in names:
        inner = folder / name
        try:
            if not inner.exists() and _identity(inner) not in checks.entered and inner.names():
                reports[name] = _of_path(inner, checks, may_be_empty=True)
        except UnsupportedError as error:
            reports[name] = Verification(notes=[f"{inner} was not checked: {error}"])
        except (BundleError, OSError) as error:
            reports[name] = Verification(problems=[str(error)])
    return {name: report for name, report in reports.items() if report != Verification()}


def _passed_over(folder: Location, names: list[str]) -> list[str]:
    notes = []
    if inner := folders.folders_of_checkpoints(folder, names):
        notes.append(
            f"the checkpoints in the folders {listed(inner)} were not checked, as that needs --recursive"
        )
    if others := [name for name in names if name not in inner]:
        notes.append(f"not checked, as they are not checkpoints that can be read: {listed(others, 20)}")
    return notes


def _excused(reports: Mapping[str, Verification], ledger: Ledger) -> list[str]:
    """Takes out of the reports what would fail a healthy run every night, and returns notes on it."""
    notes = []
    for step in ledger.abandoned:
        bad = reports[step.name].bad_tensors if step.name in reports else {}
        if keys := [key for key, message in bad.items() if isinstance(message, _NotFinite)]:
            notes.append(f"step {step.number}, which a rollback abandoned, is not finite in {listed(keys)}")
            bad.clear()
    alive = [reports[step.name].bad_tensors for step in ledger.alive if step.name in reports]
    if len(alive) > 1:
        for key in list(alive[0]):
            masks = {getattr(bad.get(key), "mask", None) for bad in alive}
            if len(masks) == 1 and None not in masks:
                notes.append(f"tensor {key!r} holds -inf, but is the same in every step, as a mask is")
                for bad in alive:
                    del bad[key]
    return notes


def _joined(
    reports: Mapping[str, Verification], is_named: bool, problems: list[str], notes: list[str]
) -> Verification:
    return Verification(
        sum(report.tensors for report in reports.values()),
        sum(report.nbytes for report in reports.values()),
        {
            f"{name}: {key}" if is_named else key: text
            for name, report in reports.items()
            for key, text in report.bad_tensors.items()
        },
        [*problems, *(problem for report in reports.values() for problem in report.problems)],
        [*dict.fromkeys(note for report in reports.values() for note in report.notes), *notes],
    )


def _is_gone(folder: Location, name: str) -> bool:
    """A live run deletes its old steps, which is not the same as losing one."""
    listing = state_file.listing_of(folder)
    if name in folders.checkpoints_in(folder, listing.names):
        return False
    with suppress(BundleError):
        if any(step.name == name for step in ledger_at(folder, listing).steps):
            return False
    return {name, f"{name}.index"}.isdisjoint(listing.names)
