"""TF2's object graph, which tells `tf.train.Checkpoint` the key of each variable."""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from google.protobuf.message import DecodeError

from bundle._core.errors import CorruptError
from bundle._core.tensors import Tensors
from bundle._frameworks.base import ATTRIBUTES_KEY
from bundle._protos import checkpoint_pb as pb
from bundle._state import tree as trees
from bundle._state.record import ATTRIBUTES, OBJECT_GRAPH_KEY, VARIABLE
from bundle._state.tree import Leaf

INNER: Any = object()


class _NotAGraphError(CorruptError):
    pass


def escape(name: str) -> str:
    return name.replace(".", "..").replace("/", ".S")


def unescape(path: str) -> str:
    return ".".join(run.replace(".S", "/") for run in path.split(".."))


def read(tensors: Tensors) -> pb.ObjectGraph | None:
    if OBJECT_GRAPH_KEY not in tensors:
        return None
    try:
        graph = pb.ObjectGraph.FromString(tensors.read_whole([OBJECT_GRAPH_KEY])[0].item())
    except (DecodeError, ValueError, TypeError):
        raise _NotAGraphError(f"{tensors.name}: tensor {OBJECT_GRAPH_KEY!r} is not an object graph") from None
    ids = [0]
    for node in graph.nodes:
        ids += [child.node_id for child in node.children]
        ids += [
            i
            for slot in node.slot_variables
            for i in (slot.original_variable_node_id, slot.slot_variable_node_id)
        ]
    if not 0 <= min(ids) <= max(ids) < len(graph.nodes):
        raise _NotAGraphError(f"{tensors.name}: its object graph refers to nodes that it lacks")
    return graph


def read_if_sound(tensors: Tensors) -> pb.ObjectGraph | None:
    """The graph, or None if it is damaged. A plain copy of a bundle is not the place to judge its graph."""
    try:
        return read(tensors)
    except _NotAGraphError:
        return None


def keys_by_attribute(graph: pb.ObjectGraph, keys: Iterable[str]) -> dict[str, list[str]]:
    """The tensors of each `checkpoint_key`. A table's, for one, is only the prefix of its two tensors."""
    unclaimed = set(keys)
    ordered, found = sorted(unclaimed), {}
    prefixes = {attribute.checkpoint_key for node in graph.nodes for attribute in node.attributes}
    for prefix in sorted(prefixes, key=len, reverse=True):
        start = stop = bisect_left(ordered, prefix)
        is_exact = prefix in unclaimed and ATTRIBUTES not in prefix  # A name such as `w` does not claim `w2`.
        while stop < len(ordered) and ordered[stop].startswith(prefix) and not (is_exact and stop > start):
            stop += 1
        found[prefix] = [key for key in ordered[start:stop] if key in unclaimed]
        unclaimed.difference_update(found[prefix])
    return found


def shortest_paths(
    graph: pb.ObjectGraph, follow: Callable[[int, pb.Child], bool], paths: Mapping[int, str]
) -> dict[int, str]:
    """`paths`, extended breadth first along the edges that `follow` accepts."""
    found, queue = dict(paths), deque(paths)
    while queue:
        parent = queue.popleft()
        for child in graph.nodes[parent].children:
            if child.node_id not in found and follow(parent, child):
                found[child.node_id] = (f"{found[parent]}/" if parent else "") + escape(child.local_name)
                queue.append(child.node_id)
    return found


def missing_endings(tensors: Tensors) -> dict[str, str]:
    """The key that TensorFlow needs, for each variable whose key lacks "/.ATTRIBUTES/..."."""
    if (graph := read_if_sound(tensors)) is None:
        return {}
    owned = keys_by_attribute(graph, tensors.keys())
    renames: dict[str, str] = {}
    for attribute in (attribute for node in graph.nodes for attribute in node.attributes):
        prefix, ending = attribute.checkpoint_key, ATTRIBUTES + escape(attribute.name)
        if not prefix.endswith(ending) if attribute.name == VARIABLE else ATTRIBUTES not in prefix:
            renames |= {key: prefix + ending + key.removeprefix(prefix) for key in owned[prefix]}
    return renames


def rewritten(
    graph: pb.ObjectGraph, keys: Iterable[str], renames: Mapping[str, str], drop: Collection[int]
) -> bytes:
    """The graph after tensors are renamed, those not in `renames` are removed, and `drop` is cut out."""
    tensors, gone = keys_by_attribute(graph, keys), set(drop)
    nodes = [pb.Node.FromString(node.SerializeToString()) for node in graph.nodes]
    for number, node in enumerate(nodes):
        had_values = bool(node.attributes)
        for at in reversed(range(len(node.attributes))):
            old = node.attributes[at].checkpoint_key
            if (new := _new_prefix(old, tensors[old], renames)) is None:
                del node.attributes[at]
            else:
                node.attributes[at].checkpoint_key = new
        # With its node still there, TensorFlow would count a removed variable as restored.
        if number and had_values and not node.attributes and not node.children:
            gone.add(number)
    ids = {old: new for new, old in enumerate(old for old in range(len(nodes)) if old not in gone)}
    for node in nodes:
        children = [
            pb.Child(node_id=ids[c.node_id], local_name=c.local_name)
            for c in node.children
            if c.node_id in ids
        ]
        slots = [
            pb.Slot(
                original_variable_node_id=ids[slot.original_variable_node_id],
                slot_name=slot.slot_name,
                slot_variable_node_id=ids[slot.slot_variable_node_id],
            )
            for slot in node.slot_variables
            if slot.original_variable_node_id in ids and slot.slot_variable_node_id in ids
        ]
        del node.children[:], node.slot_variables[:]
        node.children.extend(children)
        node.slot_variables.extend(slots)
    return pb.ObjectGraph(nodes=[nodes[old] for old in ids]).SerializeToString()


def _new_prefix(prefix: str, keys: list[str], renames: Mapping[str, str]) -> str | None:
    if not any(key in renames for key in keys):
        return None
    new = renames.get(keys[0], "").removesuffix(keys[0][len(prefix) :])
    if any(renames.get(key) != new + key[len(prefix) :] for key in keys):
        raise ValueError(f"the tensors {keys} are one object to TensorFlow; keep or rename them alike")
    return new


class Walker:
    """Follows any path of attribute names through a graph, as `tf.train.Checkpoint` does."""

    def __init__(self, graph: pb.ObjectGraph, keys: list[str]) -> None:
        self._nodes, self._tensors = graph.nodes, keys_by_attribute(graph, keys)
        self._edges = [{child.local_name: child.node_id for child in node.children} for node in graph.nodes]

    @classmethod
    def of(cls, tensors: Tensors) -> "Walker | None":
        graph = read_if_sound(tensors)
        return cls(graph, tensors.keys()) if graph else None

    def at(self, path: trees.Path) -> Any:
        """A leaf; the dict of a node's own tensors; INNER for any other node; None if nothing is there."""
        number = 0
        for name in map(str, path[:-1]):
            if (number := self._edges[number].get(name, -1)) < 0:
                return None
        if path[-1] == ATTRIBUTES_KEY:
            return {
                attribute.name: self._own(attribute) for attribute in self._nodes[number].attributes
            } or None
        if (number := self._edges[number].get(str(path[-1]), -1)) < 0:
            return None
        names = (
            self._own(attribute) for attribute in self._nodes[number].attributes if attribute.name == VARIABLE
        )
        return next(names, INNER) or None

    def _own(self, attribute: pb.Attribute) -> Any:
        prefix = attribute.checkpoint_key
        leaves = {key.removeprefix(prefix): Leaf(key) for key in self._tensors[prefix]}
        return leaves.get("", leaves)
