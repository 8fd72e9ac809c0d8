"""The file that gives the size and the CRC of every other file in a Trainer's step; see docs/format.md."""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from bundle._core.errors import CorruptError, UnsupportedError
from bundle._formats.weight_maps import is_plain_name, read_json
from bundle._models.files import SIDE_FILE
from bundle._storage import Location, resolve
from bundle._storage.commit import replacing
from bundle._transfer.measuring import measured

NAME = "tensorbundle.checksums.json"
_VERSION = 1


def files_in(folder: Path) -> dict[str, Location]:
    found = (path for path in sorted(folder.rglob("*")) if path.is_file() and path.name != NAME)
    return {path.relative_to(folder).as_posix(): resolve(path) for path in found}


def record(folder: Path, unchanged: Collection[str] = (), note: Mapping[str, Any] | None = None) -> None:
    """The files that are `unchanged` keep the checksums that they have. By default, so does the note."""
    old = read(resolve(folder)) if unchanged else {}
    files = {
        name: old[name] if name in unchanged else measured(file) for name, file in files_in(folder).items()
    }
    write(folder, files, note or note_in(resolve(folder)))


def write(folder: Path, files: Mapping[str, list[int]], note: Mapping[str, Any] | None = None) -> None:
    fields = {"version": _VERSION, "files": files, **({"note": note} if note else {})}
    with replacing(resolve(folder / NAME), durable=True) as file:
        file.write_at(0, memoryview(json.dumps(fields).encode()))


def note_in(folder: Location) -> Any:
    """The fields of the step's note. None if it has none, or if the file cannot be read."""
    with suppress(FileNotFoundError, CorruptError):
        return read_json((folder / NAME).open()).get("note")
    return None


def read(folder: Location) -> dict[str, list[int]]:
    match read_json(file := (folder / NAME).open()):
        case {"version": 1, "files": dict(files)} if all(map(is_plain_name, "/".join(files).split("/"))):
            return files
        case {"version": int(version)} if version > _VERSION:
            raise UnsupportedError(f"{file.name} has format version {version}; upgrade tensorbundle")
    raise file.damaged("it is malformed")


def expect_sound_weights(step: Location) -> None:
    """A safetensors file has no checksums of its own, so those of a Trainer's step stand in for them."""
    is_recorded = step.name.startswith("checkpoint-") and (step / NAME).exists()
    if is_recorded and (problems := problems_in(step, with_side_files=False)):
        raise CorruptError("; ".join(problems))


def problems_in(folder: Location, with_side_files: bool = True) -> list[str]:
    try:
        recorded = read(folder)
    except CorruptError as error:
        return [str(error)]
    return [
        f"{folder / name} {'fails its checksum' if exists else 'is missing'}"
        for name, expected in recorded.items()
        if with_side_files or not SIDE_FILE.fullmatch(name)
        if not (exists := (folder / name).exists()) or measured(folder / name) != expected
    ]
