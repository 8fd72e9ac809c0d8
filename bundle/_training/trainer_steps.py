"""The checkpoint-N folders of Hugging Face's Trainer, each of which appears and goes in one rename."""

import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from bundle._checkpoint import checksums
from bundle._checkpoint.damage import first_intact
from bundle._checkpoint.folders import RUN_FILE
from bundle._checkpoint.run.ledger import Ledger
from bundle._checkpoint.run.names import TRAINER_STATE
from bundle._checkpoint.run.policy import Policy
from bundle._checkpoint.run.step import Hold, Holding, Step
from bundle._core.errors import CorruptError
from bundle._formats import named
from bundle._formats.base import SaveOptions
from bundle._formats.torch.writer import write_archive
from bundle._state.memory import MemoryTensors
from bundle._state.remap import rekeyed
from bundle._storage import resolve
from bundle._storage.base import Listing
from bundle._storage.commit import replacing
from bundle._training.foreign_steps import damage_of, hidden
from bundle._training.place import Place

_STEP = re.compile(r"checkpoint-(\d+)")
_HIDDEN = re.compile(r"\.(checkpoint-\d+)\.(unfinished|replaced|deleted)")


def tidy(run: Path) -> None:
    """After a kill: puts back a step whose replacement never came, and removes any other leftover."""
    for match in filter(None, map(_HIDDEN.fullmatch, os.listdir(run) if run.is_dir() else ())):
        if match[2] == "replaced" and not (run / match[1]).exists():
            (run / match[0]).rename(run / match[1])
        else:
            shutil.rmtree(run / match[0], ignore_errors=True)


def write_file(
    path: str, arrays: Mapping[str, Any], metadata: dict[str, str] | None, pickled: bytes | None
) -> None:
    tensors, location = MemoryTensors(dict(arrays)), resolve(path)
    if pickled:
        with replacing(location, durable=False) as file:
            write_archive(file, pickled, tensors, tensors.keys())
        return
    source = rekeyed(tensors, {key: key for key in arrays}, replace(tensors.context, metadata=metadata or {}))
    named("safetensors").writing().plan(source, location, SaveOptions(durable=False)).write(location)


def commit(staged: Path, step: Path) -> None:
    checksums.record(staged)
    storage = resolve(step).storage
    for path in (*staged.rglob("*"), staged):
        if path.is_dir():
            storage.sync_folder(str(path))
        else:
            with path.open("r+b") as file:
                os.fsync(file.fileno())
    if step.exists():
        step.rename(hidden(step, "replaced"))
    staged.rename(step)
    storage.sync_folder(str(step.parent))
    shutil.rmtree(hidden(step, "replaced"), ignore_errors=True)


def expect_intact(step: Path) -> None:
    """One that the stock Trainer wrote has only the checksums of its torch files."""
    is_whole = (step / TRAINER_STATE).exists() or (step / checksums.NAME).exists()
    if damage := damage_of(resolve(step)) if is_whole else f"{step / TRAINER_STATE} is missing":
        raise CorruptError(f"{step} is damaged: {damage}")


def _scan(place: Place) -> Holding:
    """Whatever else lies in the Trainer's folder is no step of its."""
    names = place.location.names()
    return place.scan(Listing([n for n in names if _STEP.fullmatch(n) or RUN_FILE.fullmatch(n)]))


def newest_intact(run: Path) -> str | None:
    """None only if there is no step at all."""

    def attempt(step: Path) -> str | Exception:
        try:
            expect_intact(step)
        except CorruptError as error:
            return error
        return str(step)

    holding = _scan(Place(resolve(run)))
    # A folder with no checkpoint in it is no step, but it shows that one was lost.
    names = [step.name for step in Ledger.of(holding).resume_order()] or holding.listing.names
    steps = [run / name for name in names if _STEP.fullmatch(name)]
    return first_intact(steps, attempt, run) if steps else None


def rotate(place: Place, limit: int, newest: str, best: str) -> None:
    """Keeps `limit` steps, as the Trainer does: the newest, the best, and those that were written last.

    A step also stays while a follower has yet to finish with it.
    """
    holding = _scan(place)

    def written(step: Step) -> tuple[bool, int, int]:
        return step.name == newest, int(os.stat(holding.path(step).path).st_mtime), step.number

    ordered = sorted(holding.steps, key=written)
    steps = [step._replace(serial=at, is_ours=True) for at, step in enumerate(ordered)]
    holds = [Hold(0, step.id) for step in ordered if any(hold.covers(step) for hold in holding.holds)]
    holding = replace(holding, steps=sorted(steps), holds=holds, named_best=frozenset([best]))
    is_best_older = any(step.name == best for step in steps[:-limit])
    policy = Policy(max(1, limit - is_best_older), keep_finite=False)
    place.prune(Ledger.of(holding), policy)
