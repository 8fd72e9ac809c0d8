"""Checks the tensors of one checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING

from bundle._core.errors import (
    BundleError,
    ChecksumError,
    OverwrittenError,
    ShortFileError,
)
from bundle._core.notebook import html_table
from bundle._core.reporting import advance
from bundle._core.tasks import run_tasks, task_size
from bundle._core.tensors import Tensors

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

    def _repr_html_(self) -> str:
        rows = [*self.bad_tensors.items(), *(("", text) for text in (*self.problems, *self.notes))]
        caption = f"{'OK' if self.ok else 'Damaged'}: {self.tensors:,} tensors, {self.nbytes:,} bytes"
        return html_table(caption, ("key", "finding"), rows, len(rows))


def verified(tensors: Tensors, executor: "Executor | None", notes: Sequence[str] = ()) -> Verification:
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
        [partial(_bad_among, *job) for job in zip(batches, totals, strict=True)], tensors, totals, executor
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
            bad = {key: found for single in keys for key, found in _bad_among([single], 0, tensors).items()}
            bad = bad or {keys[0]: (type(error), str(error))}  # Each is sound, but they are not together.
    advance(nbytes)
    return bad
