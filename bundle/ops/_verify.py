from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING

from bundle._checkpoint import checksums, folders, state_file
from bundle._checkpoint.identify import Folder, identify
from bundle._checkpoint.load import Input, as_tensors
from bundle._checkpoint.run import Run
from bundle._checkpoint.run_or_model import tagged_step
from bundle._core.errors import (
    BundleError,
    ChecksumError,
    CorruptError,
    OverwrittenError,
    ShortFileError,
    UnsupportedError,
)
from bundle._core.reporting import advance, listed, listening, on_notice
from bundle._core.tasks import run_tasks, task_size
from bundle._core.tensors import Tensors
from bundle._storage import Location, Options, resolve

if TYPE_CHECKING:
    from concurrent.futures import Executor


@dataclass(frozen=True)
class Verification:
    tensors: int = 0
    nbytes: int = 0
    bad_tensors: dict[str, str] = field(default_factory=dict)  # Key to message.
    problems: list[str] = field(default_factory=list)  # Damage that is not one tensor's.
    notes: list[str] = field(default_factory=list)  # What could not be checked, and likely causes.

    @property
    def ok(self) -> bool:
        return not (self.bad_tensors or self.problems)


def verify(
    source: Input, *, executor: "Executor | None" = None, storage_options: Options = None
) -> Verification:
    """Check every checksum and every tensor's coverage. Damage is reported, not raised.

    In a folder, every checkpoint is checked.
    """
    if isinstance(source, Mapping):
        return _verified(as_tensors(source), executor)
    return _of_path(resolve(source, storage_options), executor)


def _of_path(path: Location, executor: "Executor | None") -> Verification:
    try:
        found = identify(path)
    except CorruptError as error:
        return Verification(problems=[str(error)])
    return _of_folder(found.location, executor) if isinstance(found, Folder) else _at(found.open, executor)


def _at(open_it: Callable[[], Tensors], executor: "Executor | None") -> Verification:
    notes: list[str] = []
    try:
        with listening(on_notice, notes.append):
            tensors = open_it()
    except CorruptError as error:
        return Verification(problems=[str(error)])
    with tensors:
        return _verified(tensors, executor, notes)


def _of_folder(folder: Location, executor: "Executor | None") -> Verification:
    listing = state_file.listing_of(folder)
    names, steps, lost = listing.names, [], []
    found = folders.checkpoints_in(folder, names)
    with suppress(BundleError):  # Several series, which are all among those found.
        run = Run.at(folder, listing)
        steps, lost = list(run.steps.values()), run.lost()
    variables = [folders.VARIABLES] if folders.GRAPH in names else []
    roles = [name for name in folders.ROLES if name in names]
    try:
        steps += [tagged.name] if (tagged := tagged_step(folder, names)) else []
    except FileNotFoundError as error:
        return Verification(problems=[str(error)])
    if not (checked := list(dict.fromkeys([*steps, *variables, *roles, *found]))):
        return _at(partial(as_tensors, folder), executor)
    problems, unchecked, reports = folders.gaps(folder, names, found), [], {}
    problems += [f"{folder / name} is listed in the file {state_file.NAME!r}, but is gone" for name in lost]
    covered: set[str] = set()
    if checksums.NAME in names:
        problems += checksums.problems_in(folder)
        with suppress(CorruptError):
            covered = {checksums.NAME, *(name.partition("/")[0] for name in checksums.read(folder))}
    for name in checked:
        try:
            report = _of_path(folder / name, executor)
            reports[name] = replace(report, notes=[]) if name in covered else report
        except (BundleError, OSError) as error:
            if isinstance(error, UnsupportedError) and len(checked) > 1 and not name.endswith(".distcp"):
                unchecked.append(f"{name} was not checked: {error}")
            elif name in variables or not (
                isinstance(error, FileNotFoundError | OverwrittenError) and _is_gone(folder, name)
            ):
                problems.append(str(error))
    read = {
        *checked,
        *covered,
        *filter(folders.RUN_FILE.fullmatch, names),
        *(file for entry in found.values() for file in entry.files),
        state_file.NAME,
        "variables",
    }
    others = sorted(name for name in names if name not in read and not name.startswith("."))
    if inner := folders.folders_of_checkpoints(folder, others):
        unchecked.append(f"the checkpoints in the folders {listed(inner)} were not checked")
    if others := [name for name in others if name not in inner]:
        unchecked.append(f"not checked, as they are not checkpoints that can be read: {listed(others, 20)}")
    if len(reports) > 1:
        unchecked.append(f"checked {listed(list(reports), 20)}")
    bad = {
        f"{name}: {key}" if len(checked) > 1 else key: text
        for name, r in reports.items()
        for key, text in r.bad_tensors.items()
    }
    return Verification(
        sum(report.tensors for report in reports.values()),
        sum(report.nbytes for report in reports.values()),
        bad,
        [*problems, *(problem for report in reports.values() for problem in report.problems)],
        [*dict.fromkeys(note for report in reports.values() for note in report.notes), *unchecked],
    )


def _is_gone(folder: Location, name: str) -> bool:
    """A live run deletes its old steps, which is not the same as losing one."""
    listing = state_file.listing_of(folder)
    if name in folders.checkpoints_in(folder, listing.names):
        return False
    with suppress(BundleError):
        if name in Run.at(folder, listing).steps.values():
            return False
    return {name, f"{name}.index"}.isdisjoint(listing.names)


def _verified(tensors: Tensors, executor: "Executor | None", notes: Sequence[str] = ()) -> Verification:
    keys, problems, caveats = tensors.audit()
    sizes = _sizes_of(tensors, keys)
    starts, totals, room = list[int](), list[int](), task_size(sum(sizes))
    for at, size in enumerate(sizes):
        if not totals or totals[-1] >= room:
            starts.append(at)
            totals.append(0)
        totals[-1] += size
    batches = [keys[start:stop] for start, stop in pairwise([*starts, len(keys)])]
    found = run_tasks(
        [partial(_bad_among, *own) for own in zip(batches, totals, strict=True)], tensors, totals, executor
    )
    bad = {key: error for part in found for key, error in part.items()}
    problems, notes = list(problems), [*notes, *caveats]
    if not (bad or problems):
        try:
            _ = tensors.context
        except BundleError as error:
            problems.append(str(error))
        notes += [f"{path!r} is {what}, which cannot be read" for path, what in tensors.omitted.items()]
    kinds = [kind for kind, _ in bad.values() if kind in (ChecksumError, ShortFileError)]
    if len(kinds) > len(keys) / 2 and ChecksumError in kinds:
        notes.append(
            "most tensors fail: the index and the data files look mismatched, as if from different saves"
        )
    return Verification(
        len(keys), sum(sizes), {key: message for key, (_, message) in bad.items()}, problems, notes
    )


def _sizes_of(tensors: Tensors, keys: Sequence[str]) -> list[int]:
    """0 for a tensor whose entry cannot be read."""
    try:
        return [info.nbytes for info in tensors.infos(keys)]
    except (BundleError, OSError):
        return [size for key in keys for size in _sizes_of(tensors, [key])] if len(keys) > 1 else [0]


def _bad_among(keys: Sequence[str], nbytes: int, tensors: Tensors) -> dict[str, tuple[type, str]]:
    """Tries them all at once, and only if that fails one by one."""
    bad = {}
    try:
        tensors.verify([(key, None, None) for key in keys])
    except OverwrittenError:
        raise
    except (BundleError, OSError) as error:
        if len(keys) == 1:
            bad[keys[0]] = type(error), str(error)
        else:
            bad = {key: found for own in keys for key, found in _bad_among([own], 0, tensors).items()}
            bad = bad or {keys[0]: (type(error), str(error))}  # Each is sound, but they are not together.
    advance(nbytes)
    return bad
