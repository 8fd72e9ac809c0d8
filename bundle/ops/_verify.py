from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from bundle._core import region
from bundle._core.errors import BundleError, CorruptError, OverwrittenError
from bundle._core.reporting import advance
from bundle._core.source import Source
from bundle._core.tasks import run_tasks, task_size
from bundle._storage import Options
from bundle.ops._inputs import Input, as_source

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
    """Check every checksum and every tensor's coverage. Damage is reported, not raised."""
    try:
        source = as_source(source, storage_options)
    except CorruptError as error:
        return Verification(problems=[str(error)])
    keys, problems = source._salvage()
    sizes = _sizes_of(source, keys)
    batches: list[list[str]] = []
    totals: list[int] = []
    room = task_size(sum(sizes))
    for key, size in zip(keys, sizes, strict=True):
        if not totals or totals[-1] >= room:
            batches.append([])
            totals.append(0)
        batches[-1].append(key)
        totals[-1] += size
    found = run_tasks([partial(_bad_among, batch) for batch in batches], source, totals, executor)
    bad, notes = {key: message for part in found for key, message in part.items()}, source._caveats()
    if not (bad or problems):
        try:
            notes += [
                f"{path!r} is {what}, which cannot be read" for path, what in source._context.omitted.items()
            ]
        except BundleError as error:
            problems.append(str(error))
    mismatches = sum("checksum" in message or "needs bytes" in message for message in bad.values())
    if mismatches > len(keys) / 2 and any("checksum" in message for message in bad.values()):
        notes.append(
            "most tensors fail: the index and the data files look mismatched, as if from different saves"
        )
    return Verification(len(keys), sum(sizes), bad, problems, notes)


def _sizes_of(source: Source, keys: Sequence[str]) -> list[int]:
    """0 for a tensor whose entry cannot be read."""
    sizes = []
    for key in keys:
        try:
            sizes.append(source.info(key).nbytes)
        except (BundleError, OSError):
            sizes.append(0)
    return sizes


def _bad_among(keys: Sequence[str], source: Source) -> dict[str, str]:
    bad = {}
    for key in keys:
        try:
            info = source.info(key)
            source._verify(key, region.whole(info.shape))
            advance(info.nbytes)
        except OverwrittenError:
            raise
        except (BundleError, OSError) as error:
            bad[key] = str(error)
    return bad
