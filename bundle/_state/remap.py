"""The one edit that drops and renames. It keeps the tree, the graph and the unread values true."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bundle._core.derived import Derived, Origins
from bundle._core.tensors import Context, Tensors, Traits, Tree
from bundle._state import tree as trees
from bundle._state.graph import object_graph
from bundle._state.graph.editing import Editor
from bundle._state.memory import MemoryTensors
from bundle._state.moving import moved
from bundle._state.names import Names
from bundle._state.record import OBJECT_GRAPH_KEY
from bundle._state.tree import DROP, Leaf, Path


class Constants(MemoryTensors):
    traits = Traits(is_portable=True, is_resident=True)


def rekeyed(
    tensors: Tensors,
    origins: Mapping[str, str],
    context: Context,
    strings: Mapping[str, bytes] = {},
    omitted: Mapping[str, str] | None = None,
) -> Derived:
    """Some of the tensors under new keys, and new scalar strings."""
    added = Constants({key: np.array(value, object) for key, value in strings.items()})
    names = {**origins, **{key: key for key in strings}}
    return Derived(
        [added, tensors], Origins(tensors, names, dict.fromkeys(strings, added)), context, None, omitted
    )


def remap(
    tensors: Tensors,
    rename: Callable[[str], str | None],
    moves: bool = True,
    dropped_nodes: Collection[int] = (),
    new_paths: Sequence[tuple[str, str]] = (),
) -> Derived:
    """Gives every value the name that `rename` returns for it, and drops it for None.

    If `moves`, a renamed value also goes to the place in the tree that its new name spells.
    `new_paths` pairs old paths in the object graph with further ones that are to lead to the same variables.
    """
    renames = {key: new for key in tensors.keys() if (new := rename(key)) is not None}
    origins = dict(zip(renames.values(), renames, strict=True))
    if len(origins) < len(renames):
        old, new = next((old, new) for old, new in renames.items() if origins[new] != old)
        raise ValueError(f"{old!r} and {origins[new]!r} would both be renamed to {new!r}")
    graph = object_graph.read(tensors) if OBJECT_GRAPH_KEY in renames else None
    earlier = tensors.context.earlier_graph or (graph.SerializeToString() if graph else b"")
    if graph and new_paths:
        (editor := Editor(graph)).move(new_paths)
        graph = editor.finished()
    keys = [key for key in tensors.keys() if key != OBJECT_GRAPH_KEY] if graph else []
    strings = {OBJECT_GRAPH_KEY: object_graph.rewritten(graph, keys, renames, dropped_nodes)} if graph else {}
    labels = {old: new for old in tensors.omitted if (new := rename(old)) is not None}
    omitted = {new: tensors.omitted[old] for old, new in labels.items()}
    variables = {renames[key]: label for key, label in tensors.context.variables.items() if key in renames}
    context = replace(tensors.context, variables=variables, earlier_graph=earlier)
    if context.tree is None:
        kept_places = {place: renames[key] for place, key in context.places.items() if key in renames}
        context = replace(context, places=kept_places)
        return rekeyed(tensors, origins, context, strings, omitted)

    names = Names(tensors)
    others = {path: rename(name) for path, (name, _) in names.others.items()}

    def kept(path: Path, value: Any) -> Any:
        return DROP if (renames.get(value.key) if type(value) is Leaf else others[path]) is None else value

    root, places = trees.transform(context.tree.root, kept), dict[Path, Path]()
    root = {} if root is DROP else root
    is_renamed = any(old != new for old, new in renames.items()) or any(
        new not in (None, names.others[path][0]) for path, new in others.items()
    )
    if moves and is_renamed:
        root, places = moved(root, names, renames, others)
    else:
        root = trees.map_leaves(root, lambda leaf: Leaf(renames[leaf.key], leaf.kind))
    # An unopened object goes where its place does. One that holds tensors stays for as long as they all
    # stay put, which its writer checks.
    stirred = {old[:depth] for old, new in places.items() if old != new for depth in range(len(old))}
    carried = {
        places.get(path, path): found._replace(label=labels.get(found.label, found.label))
        for path, found in context.carried.items()
        if (found.label in labels or found.tensors or found.items is not None) and path not in stirred
    }
    transient = frozenset(renames[key] for key in context.transient if key in renames)
    context = replace(
        context, tree=Tree(root), separator=names.separator, carried=carried, transient=transient
    )
    return rekeyed(tensors, origins, context, strings, omitted)
