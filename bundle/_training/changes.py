"""Compares a state with the step that it is saved over, so that an unchanged one only adds its metrics."""

from collections.abc import Collection, Mapping
from enum import IntEnum
from typing import Any

from bundle._checkpoint.damage import DAMAGE
from bundle._core import region
from bundle._core.errors import OverwrittenError
from bundle._core.tensors import Context, Tensors
from bundle._formats.bundle.reader import BundleTensors
from bundle._state import record
from bundle._state import tree as trees
from bundle._state.hashing import digest, run_length
from bundle._state.memory import chunks_of, describe
from bundle._state.record import OBJECT_GRAPH_KEY, RANKS_KEY, SAVE_COUNTER_KEY, Record
from bundle._state.tree import Leaf, Path
from bundle._storage import Location
from bundle._training.families import PieceId, UncopiedPiece, boxes_of


class Change(IntEnum):
    NONE = 0
    INCIDENTAL = (
        1  # Only what an evaluation disturbs, such as random states, or only the types of containers.
    )
    VALUES = 2  # A plain value, such as a learning rate.
    WEIGHTS = 3


def changed_keys(prefix: Location, pieces: Mapping[PieceId, Any]) -> set[str]:
    """Those of this process's pieces that the step lacks, or has with other values. All, if it is damaged."""
    try:
        with BundleTensors(prefix) as stored:
            return {piece[0] for piece, values in pieces.items() if not _is_equal(stored, piece, values)}
    except (*DAMAGE, OverwrittenError):
        return {key for key, _, _ in pieces}


def _is_equal(stored: Tensors, piece: PieceId, values: Any) -> bool:
    (key, shape, box), (old,) = piece, stored.find([piece[0]])
    info = values.info if type(values) is UncopiedPiece else describe(key, values)
    if old is None or (old.dtype_name, old.shape) != (info.dtype_name, shape):
        return False
    if not region.volume(box):
        return True
    if box == region.whole(shape):
        theirs = digest(stored.stream(key, run_length(info)))
    else:
        theirs = digest(stored.read([(key, part, None)])[0] for part in boxes_of(piece, info))
    if type(values) is UncopiedPiece:
        return theirs == (values.fingerprint.digest if values.fingerprint else digest(values.runs()))
    return theirs == digest(chunks_of(key, values, run_length(info)))


def change_of(
    prefix: Location,
    context: Context,
    keys: Collection[str],
    changed: Collection[str],
    ranked: Collection[Path],
) -> Change:
    """`keys` are those of the new state, and `ranked` the paths of what it keeps for each rank."""
    try:
        with BundleTensors(prefix) as stored:
            old, old_keys = stored.context.tree, stored.keys()
    except (*DAMAGE, OverwrittenError):
        return Change.WEIGHTS
    new, ranked = context.tree, {*ranked, (RANKS_KEY,)}
    incidental, values = {OBJECT_GRAPH_KEY, SAVE_COUNTER_KEY}, list[dict[Path, bytes]]()
    for tree in (old, new):
        values.append({})
        if tree:
            for path, value in trees.terminals(tree.root):
                if any(path[:depth] in ranked for depth in range(len(path) + 1)):
                    incidental.update([value.key] if type(value) is Leaf else [])
                elif type(value) is not Leaf and trees.children(value) is None:
                    values[-1][path] = record.encode(Record(value))
    differing = set(old_keys).symmetric_difference(keys).union(changed)
    if differing - incidental:
        return Change.WEIGHTS
    if values[0] != values[1]:
        return Change.VALUES
    is_alike = not (old and new) or record.encode(Record(old.root)) == record.encode(Record(new.root))
    return Change.NONE if is_alike and not differing else Change.INCIDENTAL
