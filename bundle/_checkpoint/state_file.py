"""The `checkpoint` file, in which TensorFlow looks for a folder's latest checkpoint.

The manager keeps two comments there, which TensorFlow passes over:

    # tensorbundle: {"version": 1, "abandoned": [STEP...], "deleting": [STEP...]}
    # tensorbundle run: SUMMARY
"""

import codecs
import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import NamedTuple

from bundle._core.errors import CorruptError, OverwrittenError, UnsupportedError
from bundle._protos import checkpoint_pb as pb
from bundle._storage import Location, ReadFile
from bundle._storage.base import Listing, Version
from bundle._storage.commit import replacing

NAME = "checkpoint"
_MAX_SIZE = 64 << 20
_ATTEMPTS = 20
_END_OF_TIME = 1e11
# Any backslash but an escaped quote or an octal byte separates Windows folders, doubled or not.
_BACKSLASH = re.compile(r"""(\\["']|\\[0-3][0-7]{2})|\\\\?""")
_PLAIN = re.compile(r"[A-Za-z0-9._-]*")
_NOTE, _NOTE_VERSION = "# tensorbundle: ", 1
_SUMMARY = "# tensorbundle run: "


class State(NamedTuple):
    names: list[str]  # The latest first.
    abandoned: Collection[int] = ()  # Steps of a run that was rolled back.
    deleting: Collection[int] = ()  # Steps whose deletion may have been interrupted.
    # TensorFlow's manager deletes only the checkpoints whose time, in seconds, is after `preserved`.
    times: Mapping[str, float] = {}
    preserved: float = 0
    summary: str = ""


def is_foreign(folder: Location) -> bool:
    """Whether the name is taken by a binary file, such as a checkpoint that happens to be called so."""
    return (folder / NAME).exists() and _is_binary((folder / NAME).open())


def _is_binary(file: ReadFile) -> bool:
    start = file.read(0, min(file.size, 64))
    is_text = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return b"\0" in start and any(start) and not is_text  # A power loss can leave a state file full of zeros.


def read(folder: Location) -> State:
    """The folder's state, which names no step if there is no state file.

    Only base names are returned: a folder that was moved must not lead back to where it was.
    """
    for _ in range(_ATTEMPTS):
        with suppress(OverwrittenError):  # A live run replaces it at each save.
            return _read(folder / NAME)
    return _read(folder / NAME)


def listing_of(folder: Location) -> Listing:
    """Where a folder cannot be listed, as on most web servers, the file tells what it holds."""
    listing = folder.listing()
    if listing.names or folder.storage.is_listable:
        return listing
    names = [f"{name}.index" for name in read(folder).names]
    return Listing([NAME, *names]) if names else listing


def _read(location: Location) -> State:
    try:
        file = location.storage.open_with_tail(location.path, _MAX_SIZE)
    except FileNotFoundError:
        return State([])
    from google.protobuf import text_format

    if _is_binary(file):
        raise file.damaged("not a checkpoint state file: it is binary")
    if file.size > _MAX_SIZE:
        raise CorruptError(f"{location}: a state file of {file.size} bytes is past the limit of {_MAX_SIZE}")
    data = file.read(0, file.size)
    try:
        before, _, after = data.decode(json.detect_encoding(data)).partition(_SUMMARY)
        summary, _, after = after.partition("\n")
        text = _BACKSLASH.sub(lambda match: match[1] or "/", before + after)
        note = _note(text, location)
        state = text_format.Parse(text, pb.CheckpointState(), allow_unknown_field=True)
    except (text_format.ParseError, ValueError, RecursionError) as error:
        raise file.damaged(f"not a checkpoint state file: {error}") from None
    latest, *every = (
        p.rpartition("/")[2] for p in (state.model_checkpoint_path, *state.all_model_checkpoint_paths)
    )
    names = list(dict.fromkeys(filter(None, (latest, *reversed(every)))))
    stamps = state.all_model_checkpoint_timestamps
    times = dict(zip(every, stamps, strict=True)) if len(every) == len(stamps) else {}
    times = {name: seconds for name, seconds in times.items() if 0 < seconds < _END_OF_TIME}
    preserved = state.last_preserved_timestamp if 0 < state.last_preserved_timestamp < _END_OF_TIME else 0
    return State(names, *note, times, preserved, summary.strip())


def _note(text: str, location: Location) -> tuple[set[int], set[int]]:
    line = next((line for line in map(str.strip, text.splitlines()) if line.startswith(_NOTE)), None)
    match json.loads(line.removeprefix(_NOTE)) if line else {"version": 1, "abandoned": [], "deleting": []}:
        case {"version": 1, "abandoned": list(abandoned), "deleting": list(deleting)} if all(
            type(step) is int for step in (*abandoned, *deleting)
        ):
            return set(abandoned), set(deleting)
        case {"version": int(version)} if version > _NOTE_VERSION:
            raise UnsupportedError(f"{location}: its note has format version {version}; upgrade tensorbundle")
    raise ValueError(f"its line {line!r} is malformed")


def write(folder: Location, state: State, listing: Listing) -> Version | None:
    """Returns the new file's version. `listing` is a recent one of the folder."""
    names = state.names if _PLAIN.fullmatch("".join(state.names)) else list(map(_escaped, state.names))
    lines = [f'model_checkpoint_path: "{name}"\n' for name in names[:1]]
    if names:
        lines += [
            'all_model_checkpoint_paths: "',
            '"\nall_model_checkpoint_paths: "'.join(reversed(names)),
            '"\n',
        ]
        lines += [
            f"all_model_checkpoint_timestamps: {state.times[name]!r}\n" for name in reversed(state.names)
        ]
        lines.append(f"last_preserved_timestamp: {state.preserved!r}\n")
    if state.abandoned or state.deleting:
        note = {
            "version": _NOTE_VERSION,
            "abandoned": sorted(state.abandoned),
            "deleting": sorted(state.deleting),
        }
        lines.append(f"{_NOTE}{json.dumps(note)}\n")
    lines.append(f"{_SUMMARY}{state.summary}\n")
    with replacing(folder / NAME, True, listing) as file:
        file.write_at(0, memoryview("".join(lines).encode()))
    return file.version or (folder / NAME).version()


def _escaped(name: str) -> str:
    from google.protobuf.text_encoding import CEscape

    return CEscape(name, as_utf8=True)  # type: ignore[arg-type]
