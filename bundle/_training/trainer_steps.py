"""The checkpoint-N folders of Hugging Face's Trainer, each of which appears and goes in one rename."""

import json
import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from bundle._checkpoint import checksums
from bundle._checkpoint.folders import checkpoints_in
from bundle._checkpoint.load import as_tensors
from bundle._core.errors import CorruptError
from bundle._core.reporting import bullets, notify
from bundle._formats import named
from bundle._formats.base import SaveOptions
from bundle._formats.torch.writer import write_archive
from bundle._state.memory import MemoryTensors
from bundle._state.remap import rekeyed
from bundle._storage import resolve
from bundle._storage.commit import replacing

STATE = "trainer_state.json"  # The Trainer writes it last.
_STEP = re.compile(r"checkpoint-(\d+)")
_HIDDEN = re.compile(r"\.(checkpoint-\d+)\.(unfinished|replaced|deleted)")


def hidden(step: Path, state: str) -> Path:
    return step.with_name(f".{step.name}.{state}")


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


def delete(step: Path) -> None:
    shutil.rmtree(step.rename(hidden(step, "deleted")), ignore_errors=True)


def expect_intact(step: Path) -> None:
    """One that the stock Trainer wrote has only the checksums of its torch files."""
    if (step / checksums.NAME).exists():
        problems = checksums.problems_in(resolve(step))
    else:
        problems = _problems_of_stock(step)
    if problems:
        raise CorruptError(bullets(f"{step} is damaged:", problems))


def _problems_of_stock(step: Path) -> list[str]:
    try:
        json.loads((step / STATE).read_bytes())
        for name in checkpoints_in(resolve(step), os.listdir(step)):
            with as_tensors(step / name) as tensors:
                tensors.verify([(key, None, None) for key in tensors.keys()])
    except (CorruptError, FileNotFoundError, ValueError) as error:
        return [str(error)]
    return []


def newest_intact(run: Path) -> Path | None:
    """None only if there is no step at all."""
    matches = filter(None, map(_STEP.fullmatch, os.listdir(run) if run.is_dir() else ()))
    steps = [run / match[0] for match in sorted(matches, key=lambda match: -int(match[1]))]
    for step in steps:
        try:
            expect_intact(step)
            return step
        except CorruptError as error:
            notify(f"skipped a step: {error}")
    if steps:
        raise CorruptError(f"no checkpoint in {run} is intact")
    return None
