"""Opens one step, to learn what it is."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import PureWindowsPath
from typing import NamedTuple

from xxhash import xxh3_64

from bundle._checkpoint import checksums, folders
from bundle._checkpoint.run.names import OWN_SERIES, TRAINER_STATE, lightnings_record
from bundle._checkpoint.run.note import MALFORMED, Note, decoded, note_of
from bundle._checkpoint.run.step import LONG_AGO, Step
from bundle._core.errors import CorruptError, OverwrittenError
from bundle._formats.bundle.index import Index
from bundle._formats.bundle.reader import BundleTensors
from bundle._formats.weight_maps import read_json
from bundle._models.files import SIDE_FILE
from bundle._storage import Location
from bundle._storage.base import Version

_SAMPLE_SIZE = 64 << 10


class Look(NamedTuple):
    version: Version | None  # Of the files that were read.
    step: Step
    note: Note | None = None
    damage: str | None = None
    is_placed: bool = (
        False  # Whether this process put it there, and so knows its serial and that it is sound.
    )


def at_bundle(prefix: Location, number: int, index: Index | None = None) -> Look:
    """`index` is the bundle's, if that is open already."""
    step, version, note = Step.unread(number, prefix.name), None, None
    is_own_name = prefix.name == f"{OWN_SERIES}{number}"
    try:
        index = index or Index(prefix)
        version, note = index.file.version, note_of(index) if is_own_name else None
        if note and note.id:
            if note.number == number:
                return Look(version, Step.of(note, prefix.name), note)
            note, is_own_name = None, False  # It is a renamed copy, so its note describes another step.
        # The entries hold each tensor's checksum. The header is left out, as it counts any spare shard.
        digest = xxh3_64(b"%d" % number)
        for key, entry in index.table.records().items():
            digest.update(key + entry if key else b"")
        step = step._replace(id=f"{note.serial if note else 0}x{digest.hexdigest()}")
        archived = index.compression.archived_step if index.compression else ""
        if found := re.fullmatch(f"{number} ([0-9]+x[0-9a-f]+)", archived):
            step = step._replace(id=found[1])
        if note:
            step = step._replace(serial=note.serial, nonfinite=note.nonfinite)
        with BundleTensors(prefix) as tensors:
            record = tensors.record
        is_ours = bool(is_own_name and record and record.is_step)
        return Look(
            version,
            step._replace(is_ours=is_ours, metrics=record.metrics if record and record.is_step else {}),
            note,
        )
    except (CorruptError, OverwrittenError, FileNotFoundError) as error:
        return Look(None, step, note, str(error))  # With no version, it is looked at again.


def weight_files(path: Location) -> list[Location]:
    """The file that another trainer's step is, or those of its folder that say which weights it holds."""
    if path.exists():
        return [path]
    names = path.names()
    found = folders.checkpoints_in(path, names)
    chosen = {
        file
        for name, entry in found.items()
        if not SIDE_FILE.fullmatch(name)
        for file in (name, *entry.files)
    }
    return [file for name in sorted(chosen or names) if (file := path / name).exists()]


def at_noted(path: Location, number: int) -> Look | None:
    """Looks at a step of `TrainerMixin`. A renamed step has another step's note, which does not count."""
    if not (path.name == f"checkpoint-{number}" and (fields := checksums.note_in(path))):
        return None
    try:
        note = decoded(fields, path)
    except MALFORMED:
        return Look(
            None, Step.unread(number, path.name), None, f"{path} is unfinished, or its note is malformed"
        )
    if not note.id or note.number != number:
        return None
    damage = None if (path / TRAINER_STATE).exists() else f"{path / TRAINER_STATE} is missing"
    return Look(None, Step.of(note, path.name), note, damage)


def at_foreign(path: Location, number: int, earlier: Look | None) -> Look:
    """Unless it has a note, its id is a hash of the ends and the middle of its files, as in any copy."""
    if noted := at_noted(path, number):
        return noted
    files = weight_files(path)
    version = tuple(file.version() for file in files)
    if earlier and earlier.version == version:
        return earlier
    digest = xxh3_64(b"%d" % number)
    try:
        for file in (location.open() for location in files):
            size = min(file.size, _SAMPLE_SIZE)
            for offset in sorted({0, (file.size - size) // 2, file.size - size}):
                digest.update(b"%d" % file.size + file.read(offset, size))
    except (CorruptError, OverwrittenError, FileNotFoundError) as error:
        return Look(None, Step.unread(number, path.name), None, str(error))
    return Look(version, Step(number, path.name, f"0x{digest.hexdigest()}", LONG_AGO + number, metrics={}))


def unfinished(paths: Sequence[Location]) -> dict[str, str]:
    """Describes, by name, each of a Trainer's steps that lacks the last file that the others have."""
    marks = [path / TRAINER_STATE for path in paths if path.name.startswith("checkpoint-")]
    lacking = [mark for mark in marks if not mark.exists()]
    if len(lacking) == len(marks):
        return {}
    return {mark.folder.name: f"{mark} is missing, so the step was not finished" for mark in lacking}


def named_best(path: Location) -> frozenset[str] | None:
    """The names that a Trainer's or Lightning's step gives for the best ones. None if it cannot be read."""
    paths = []
    if path.name.endswith(".ckpt") and path.exists():
        if not (record := lightnings_record(path)):
            return None
        states = callbacks.values() if isinstance(callbacks := record.get("callbacks"), Mapping) else ()
        paths = [
            callback_state.get("best_model_path")
            for callback_state in states
            if isinstance(callback_state, Mapping) and callback_state.get("monitor")
        ]
    elif path.name.startswith("checkpoint-") and not path.exists():
        with suppress(CorruptError, FileNotFoundError):
            paths = [read_json((path / TRAINER_STATE).open()).get("best_model_checkpoint")]
        if not paths:
            return None
    return frozenset(
        PureWindowsPath(named).name for named in paths if isinstance(named, str)
    )  # It splits at / too.
