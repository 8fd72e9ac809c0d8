"""The `checkpoint` file, in which TensorFlow looks for a folder's latest checkpoint."""

import re

from bundle._core.errors import CorruptError
from bundle._core.reporting import notify
from bundle._protos import checkpoint_pb as pb
from bundle._storage import Location, ReadFile
from bundle._storage.staging import replacing

_NAME = "checkpoint"
_MAX_SIZE = 64 << 20
# Any backslash but an escaped quote or an octal byte separates Windows folders, doubled or not.
_BACKSLASH = re.compile(r"""(\\["']|\\[0-3][0-7]{2})|\\\\?""")


def is_foreign(folder: Location) -> bool:
    """Whether the name is taken by a binary file, such as a checkpoint that happens to be called so."""
    return (folder / _NAME).exists() and _is_binary((folder / _NAME).open())


def _is_binary(file: ReadFile) -> bool:
    start = file.read(0, min(file.size, 64))
    return b"\0" in start and any(start)  # A power loss can leave a state file full of zeros.


def read(folder: Location) -> list[str]:
    """The checkpoints that it names, the latest first; none if there is no file.

    Only base names are returned: a folder that was moved must not lead back to where it was.
    """
    location = folder / _NAME
    if not location.exists():
        return []
    from google.protobuf import text_format

    file = location.open()
    if _is_binary(file):
        raise file.damaged("not a checkpoint state file in UTF-8: it is binary, or text saved as UTF-16")
    if file.size > _MAX_SIZE:
        raise CorruptError(f"{location}: a state file of {file.size} bytes is past the limit of {_MAX_SIZE}")
    try:
        text = _BACKSLASH.sub(lambda match: match[1] or "/", file.read(0, file.size).decode("utf-8-sig"))
        state = text_format.Parse(text, pb.CheckpointState(), allow_unknown_field=True)
    except (text_format.ParseError, ValueError, RecursionError) as error:
        raise file.damaged(f"not a checkpoint state file in UTF-8: {error}") from None
    paths = [state.model_checkpoint_path, *reversed(state.all_model_checkpoint_paths)]
    return list(dict.fromkeys(filter(None, (path.rpartition("/")[2] for path in paths))))


def write(folder: Location, names: list[str]) -> None:
    """`names` has the latest last."""
    from google.protobuf import text_format

    if is_foreign(folder):
        notify(
            f"{folder / _NAME} is not a state file, so it stays, and TensorFlow will not find the latest step"
        )
        return
    state = pb.CheckpointState(model_checkpoint_path=names[-1], all_model_checkpoint_paths=names)
    with replacing(folder / _NAME, durable=True) as file:
        file.write_at(0, memoryview(text_format.MessageToString(state, as_utf8=True).encode()))
