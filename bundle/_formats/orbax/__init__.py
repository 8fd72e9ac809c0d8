"""orbax's folders: a JSON list of a tree's leaves, and a zarr array for each, alone or in an OCDBT store.

A step's folder holds one folder for each item that was saved.
"""

from collections.abc import Collection, Mapping

from bundle._formats.base import Format
from bundle._formats.flax import is_msgpack
from bundle._storage import Location

TREE, STEP, MANIFEST = "_METADATA", "_CHECKPOINT_METADATA", "manifest.ocdbt"
AGGREGATE = "checkpoint"  # A msgpack file, in which old versions kept the tree.
DEFAULT_ITEM = "default"
_OTHERS = (".index", ".safetensors", ".index.json", ".pt", ".npz")  # What may have been put beside it.
UNFINISHED = ".orbax-checkpoint-tmp"


def anchor_among(folder: Location, names: list[str]) -> str | None:
    """The name that opens the folder's checkpoint."""
    if marks := [name for name in (TREE, STEP) if name in names]:
        return marks[0]
    may_be_old = AGGREGATE in names and not any(name.endswith(".index") for name in names)
    if may_be_old and is_msgpack(folder / AGGREGATE):
        return f"{AGGREGATE}*"
    if DEFAULT_ITEM in names and {TREE, AGGREGATE} & {*(folder / DEFAULT_ITEM).names()}:
        return f"{DEFAULT_ITEM}*"
    return MANIFEST if MANIFEST in names else None


def _among(folder: Location, names: list[str]) -> Mapping[str, Collection[str]]:
    anchor = anchor_among(folder, names)
    return {anchor: [name for name in names if not name.endswith(_OTHERS)]} if anchor else {}


FORMAT = Format(
    "orbax", f"{__name__}.reader:open_orbax", lambda probe: probe.name in (TREE, STEP, MANIFEST), _among
)
