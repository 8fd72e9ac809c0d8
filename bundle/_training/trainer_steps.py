"""The checkpoint-N folders of Hugging Face's Trainer, each of which appears and goes in one rename."""

import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from bundle._checkpoint import checksums
from bundle._checkpoint.run.names import TRAINER_STATE
from bundle._checkpoint.run.note import Note
from bundle._core.errors import CorruptError
from bundle._formats import named
from bundle._formats.base import SaveOptions
from bundle._formats.torch.writer import write_archive
from bundle._state.memory import MemoryTensors
from bundle._state.remap import rekeyed
from bundle._storage import resolve
from bundle._storage.commit import replacing
from bundle._training import foreign_steps
from bundle._training.foreign_steps import hidden

STEP = re.compile(r"checkpoint-(\d+)")
_UNFINISHED = {"unfinished": True}  # In place of a note.
_HIDDEN = re.compile(r"\.(checkpoint-\d+)\.(unfinished|replaced|deleted)")


def tidy(run: Path) -> None:
    """After a kill: puts back a step whose replacement never came, and removes any other leftover."""
    for name in filter(STEP.fullmatch, os.listdir(run) if run.is_dir() else ()):
        if checksums.note_in(resolve(run / name)) == _UNFINISHED:
            foreign_steps.delete(resolve(run / name))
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


def open_in_place(step: Path) -> None:
    """Opens a step that is written under its own name. Until its commit, every reader finds it damaged."""
    hidden(step, "unfinished").mkdir(parents=True)
    if step.exists():
        step.rename(hidden(step, "replaced"))
    checksums.write(hidden(step, "unfinished"), {TRAINER_STATE: [-1, 0]}, _UNFINISHED)
    hidden(step, "unfinished").rename(step)


def commit(staged: Path, step: Path, note: Note) -> None:
    storage = resolve(step).storage
    for path in (*staged.rglob("*"), staged):
        if path.is_dir():
            storage.sync_folder(str(path))
        else:
            with path.open("r+b") as file:
                os.fsync(file.fileno())
    checksums.record(staged, note=note.fields())
    if staged != step:
        if step.exists():
            step.rename(hidden(step, "replaced"))
        staged.rename(step)
    storage.sync_folder(str(step.parent))
    shutil.rmtree(hidden(step, "replaced"), ignore_errors=True)


def damage_of(step: Path) -> str | None:
    """One that the stock Trainer wrote has only the checksums of its torch files."""
    is_whole = (step / TRAINER_STATE).exists() or (step / checksums.NAME).exists()
    return foreign_steps.damage_of(resolve(step)) if is_whole else f"{step / TRAINER_STATE} is missing"


def expect_intact(step: Path) -> None:
    if damage := damage_of(step):
        raise CorruptError(f"{step} is damaged: {damage}")
