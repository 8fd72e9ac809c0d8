"""Builds the nested state of an orbax tree, or of a step's items."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from bundle._core.derived import Operand
from bundle._core.errors import CorruptError, UnsupportedError
from bundle._core.tensors import Context, Tensors, Tree
from bundle._formats.composite import Composite
from bundle._formats.flax.reader import FlaxTensors
from bundle._formats.orbax import AGGREGATE, DEFAULT_ITEM, STEP, TREE, UNFINISHED
from bundle._formats.orbax.arrays import ZarrArrays
from bundle._formats.weight_maps import MAX_JSON_SIZE, read_json
from bundle._state import tree as trees
from bundle._state.kinds import Unread
from bundle._state.record import RECORD_KEY
from bundle._state.tree import MAX_DEPTH, KeyMaker, Leaf, Path
from bundle._storage import Location

_EMPTY: dict[str, Any] = {"None": type(None), "Dict": dict, "List": list, "Tuple": tuple, "NamedTuple": tuple}
_PLACEHOLDER = "PLACEHOLDER://"
_SEQUENCE_INDEX = 1
_METRICS_ITEM = "metrics"


class _Stored(NamedTuple):
    """A zarr array."""

    name: str
    is_number: bool = False


def open_orbax(location: Location) -> Tensors:
    folder = location.folder
    _expect_finished(folder)
    try:
        return _Reading(folder).opened(location)
    except (LookupError, TypeError, AttributeError, ValueError, RecursionError) as error:
        raise CorruptError(f"{folder}: its metadata is malformed ({error!r})") from None


def _expect_finished(folder: Location) -> None:
    """On a disk orbax renames a folder when it is done, and on a store it adds a marker."""
    is_unmarked = (
        folder.storage.is_store and (folder / STEP).exists() and not (folder / "commit_success.txt").exists()
    )
    if is_unmarked and read_json((folder / STEP).open()).get("commit_timestamp_nsecs"):
        is_unmarked = False  # It was finished on a disk, and then copied.
    if is_unmarked or UNFINISHED in folder.name or UNFINISHED in folder.folder.name:
        raise CorruptError(f"{folder} is an orbax checkpoint whose save did not finish")


class _Reading:
    def __init__(self, folder: Location) -> None:
        self._folder, self._make_key = folder, KeyMaker(reserved=[RECORD_KEY])
        self._files: list[Tensors] = []
        self._tensors: dict[str, Operand] = {}
        self._omitted: dict[str, str] = {}

    def opened(self, location: Location) -> Tensors:
        folder, names = self._folder, self._folder.names()
        metrics, main = dict[str, float](), None
        if TREE in names or (folder / AGGREGATE).exists():
            root = self._tree(folder, ())
        else:
            step = read_json((folder / STEP).open()) if STEP in names else {}
            declared = step.get("item_handlers") if isinstance(step.get("item_handlers"), dict) else {}
            items = {name: held for name in sorted(names) if (held := (folder / name).names())}
            if lost := sorted({*(declared or ())} - items.keys()):
                raise CorruptError(f"{folder}: its item {lost[0]!r} is missing")
            if items.pop(_METRICS_ITEM, None) and isinstance(
                scores := _json(folder / _METRICS_ITEM / "metrics"), dict
            ):
                metrics = {
                    name: float(score) for name, score in scores.items() if isinstance(score, int | float)
                }
            is_bare = list(items) == [DEFAULT_ITEM] or (len(items) == 1 and "orbax.checkpoint" in names)
            root = {name: self._item(name, held, () if is_bare else (name,)) for name, held in items.items()}
            holders = [name for name, item in root.items() if trees.leaves(item)]
            main = holders[0] if len(holders) == 1 and not is_bare else None
            root = root.popitem()[1] if is_bare else root
        if not self._files:
            raise CorruptError(f"{folder}: its file {TREE} is missing")
        context = Context(Tree(root), metrics=metrics, home=location, main_item=main)
        whole = Composite(open_orbax, location, self._files, self._tensors, context, self._omitted)
        whole.name = str(folder)
        return whole

    def _item(self, name: str, held: list[str], path: Path) -> Any:
        folder = self._folder / name
        if TREE in held or AGGREGATE in held:
            return self._tree(folder, path)
        files = [entry for entry in held if entry != "commit_success.txt"]
        if files in (["metadata"], ["data.json"]):
            return _json(folder / files[0])
        if not files or "_sharding" in held or "manifest.ocdbt" in held:
            raise CorruptError(f"{folder}: its metadata is missing")
        self._omitted[name] = what = "an item that is neither a tree nor JSON"
        return Unread(what)

    def _tree(self, folder: Location, path: Path) -> Any:
        old = FlaxTensors(folder / AGGREGATE) if (folder / AGGREGATE).exists() else None
        kept = dict(_terminals(trees.root_of(old), ())) if old else {}
        document = read_json((folder / TREE).open()) if (folder / TREE).exists() else None
        values = _values(folder, document, kept) if document else kept
        names = [value.name for value in values.values() if type(value) is _Stored]
        has_every_chunk = bool(document and document.get("store_array_data_equal_to_fill_value"))
        arrays = (
            ZarrArrays(folder / (TREE if document else AGGREGATE), names, has_every_chunk)
            if names or not old
            else old
        )
        self._files += {arrays, old or arrays}
        kinds = _random_keys(folder)
        for inner, value in values.items():
            if type(value) is _Stored and value.is_number:
                values[inner] = arrays.read_whole([value.name])[0].item()
            elif type(value) in (_Stored, Leaf):
                key = self._make_key((*path, *inner))
                self._tensors[key] = arrays if type(value) is _Stored else old or arrays, value[0]
                values[inner] = Leaf(key, kinds.get(value[0], "numpy"))
            elif type(value) is Unread:
                self._omitted[trees.label((*path, *inner))] = value.what
        if (root := values[()] if () in values else trees.nested(values)) is None:
            raise ValueError("two leaves have one path")
        return root


def _terminals(node: Any, path: Path) -> list[tuple[Path, Any]]:
    """Of an old tree, in which a placeholder or tensorstore's own description stands for an array."""
    if isinstance(node, Mapping) and node.get("driver") in ("zarr", "zarr3"):
        return [(path, _Stored(node["kvstore"]["path"].rstrip("/").rpartition("/")[2]))]
    if isinstance(node, str) and node.startswith(_PLACEHOLDER):
        return [(path, _Stored(node.removeprefix(_PLACEHOLDER)))]
    items = trees.children(node)
    return (
        [terminal for key, child in items for terminal in _terminals(child, (*path, key))]
        if items
        else [(path, node)]
    )


def _values(folder: Location, document: dict[str, Any], kept: Mapping[Path, Any]) -> dict[Path, Any]:
    values: dict[Path, Any] = {}
    strings = read_json((folder / "_strings.json").open()) if (folder / "_strings.json").exists() else {}
    for leaf in document["tree_metadata"].values():
        steps, kind = leaf["key_metadata"], leaf["value_metadata"]["value_type"]
        if len(steps) >= MAX_DEPTH:
            raise UnsupportedError(f"{folder}: its tree nests deeper than {MAX_DEPTH} levels")
        path = tuple(
            int(step["key"]) if step["key_type"] == _SEQUENCE_INDEX else step["key"] for step in steps
        )
        name, spelt = ".".join(map(str, path)), tuple(map(str, path))
        if kind in _EMPTY and (path not in kept or kind != "None"):
            values[path] = _EMPTY[kind]()
        elif leaf["value_metadata"].get("skip_deserialize"):
            values[path] = kept[path] if path in kept else kept[spelt]
        elif kind == "string":
            values[path] = strings[name]
        elif kind in ("jax.Array", "np.ndarray", "scalar"):
            values[path] = _Stored(name, kind == "scalar")
        else:
            values[path] = Unread(f"a value of type {kind}")
    return values


def _random_keys(folder: Location) -> dict[str, str]:
    """The kind of each array that holds the integers of one."""
    listing = folder / "array_metadatas" / "process_0"
    arrays = (
        [entry["array_metadata"] for entry in read_json(listing.open())["array_metadatas"]]
        if listing.exists()
        else []
    )
    marked = {
        array["param_name"]: (array.get("ext_metadata") or {}).get("random_key_impl") for array in arrays
    }
    return {name: f"jax:{generator}" for name, generator in marked.items() if generator}


def _json(location: Location) -> Any:
    file = location.open()
    value = json.loads(file.read(0, min(file.size, MAX_JSON_SIZE)))
    if trees.depth(value) >= MAX_DEPTH:
        raise UnsupportedError(f"{location} nests deeper than {MAX_DEPTH} levels")
    return value
