"""Makes the object graph from which `tf.train.Checkpoint` restores nested state."""

from collections import deque
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from bundle._core.derived import Derived, Origins
from bundle._core.tensors import Tensors, Tree
from bundle._frameworks.base import ATTRIBUTES_KEY, UNTRACKED_KEY, Links
from bundle._protos import checkpoint_pb as pb
from bundle._state import tree as trees
from bundle._state.graph import object_graph
from bundle._state.graph.completion import with_nodes
from bundle._state.graph.object_graph import escape
from bundle._state.record import ATTRIBUTES, OBJECT_GRAPH_KEY, SAVE_COUNTER_KEY, VARIABLE
from bundle._state.remap import Constants, rekeyed
from bundle._state.tree import Leaf, Path


def with_object_graph(tensors: Tensors, links: Mapping[Path, Links] = {}, step: int | None = None) -> Tensors:
    """The tensors under TF2's keys, with a graph in the shape of the tree.

    `links` gives the TensorFlow objects in the state. Each of their members is one node, however many
    paths lead to it, as TensorFlow requires. `step` becomes the `save_counter`, from which its manager
    numbers its own next step.
    """
    if OBJECT_GRAPH_KEY in tensors:
        known = object_graph.read_if_sound(tensors)
        added = () if tensors.context.tree else tensors.keys()
        return _counted(with_nodes(tensors, [known], added), step) if known else tensors
    root = trees.root_of(tensors)
    if trees.children(root) is None:
        raise ValueError("an object graph needs a dict of named values at the top")
    members = {(*at, *path): member for at, found in links.items() for path, member in found.places.items()}
    edges: dict[Hashable, Mapping[str, Hashable]] = {
        m: e for found in links.values() for m, e in found.edges.items()
    }
    attributes: dict[Hashable, list[pb.Attribute]] = {}
    homes: dict[Hashable, Path] = {}
    keys, names = dict[str, str](), tensors.context.variables
    origins: dict[str, str] = {}
    for path, value in _breadth_first(root):
        node = members.get(path, path)
        home = homes.setdefault(node, path)
        children = (
            {VARIABLE: value}
            if type(value) is Leaf
            else dict(trees.children(value) or ()).get(ATTRIBUTES_KEY, {})
        )
        attributes[node] = []
        for name, held in children.items():
            prefix = "/".join(escape(str(step)) for step in home) + ATTRIBUTES + escape(name)
            own_name = names[held.key][0] if type(held) is Leaf and held.key in names else ""
            full_name = own_name or trees.label(home) if name == VARIABLE else ""
            attributes[node].append(pb.Attribute(name=name, full_name=full_name, checkpoint_key=prefix))
            for suffix, leaf in held.items() if isinstance(held, dict) else [("", held)]:
                keys[leaf.key] = prefix + suffix
                if origins.setdefault(prefix + suffix, leaf.key) != leaf.key and home == path:
                    raise ValueError(
                        "an object graph cannot tell apart two keys that print alike, such as 1 and '1'"
                    )
        if path not in members:
            edges[node] = {
                str(name): members.get((*path, name), (*path, name)) for name, _ in _tracked(value)
            }
    for leaf in trees.leaves(root):  # What TensorFlow does not track keeps its key, outside the graph.
        if leaf.key not in keys:
            keys[leaf.key] = origins[leaf.key] = leaf.key
    tree = Tree(trees.map_leaves(root, lambda leaf: Leaf(keys[leaf.key], leaf.kind)))
    graph = _graph(members.get((), ()), edges, attributes).SerializeToString()
    context = replace(tensors.context, tree=tree, variables={keys[key]: name for key, name in names.items()})
    return _counted(rekeyed(tensors, origins, context, {OBJECT_GRAPH_KEY: graph}), step)


def _counted(tensors: Tensors, step: int | None) -> Tensors:
    (old,) = tensors.find([SAVE_COUNTER_KEY])
    if step is None or (old and (old.dtype_name, old.shape) != ("int64", ())):
        return tensors
    counter, names = Constants({SAVE_COUNTER_KEY: np.array(step, np.int64)}), Origins.same(tensors).names
    origins = Origins(tensors, {**names, SAVE_COUNTER_KEY: SAVE_COUNTER_KEY}, {SAVE_COUNTER_KEY: counter})
    counted, graph = Derived([counter, tensors], origins, tensors.context), object_graph.read(tensors)
    return with_nodes(counted, [graph], [SAVE_COUNTER_KEY]) if graph else tensors


def _tracked(value: Any) -> trees.Items:
    items = trees.children(value) or ()
    return [
        (name, child)
        for name, child in items
        if name not in (ATTRIBUTES_KEY, UNTRACKED_KEY) and trees.leaves(child)
    ]


def _breadth_first(root: Any) -> Iterator[tuple[Path, Any]]:
    queue = deque[tuple[Path, Any]]([((), root)])
    while queue:
        path, value = queue.popleft()
        yield path, value
        queue += [((*path, name), child) for name, child in _tracked(value)]


def _graph(
    root: Hashable,
    edges: Mapping[Hashable, Mapping[str, Hashable]],
    attributes: Mapping[Hashable, list[pb.Attribute]],
) -> pb.ObjectGraph:
    graph, numbers, queue = pb.ObjectGraph(), {root: 0}, deque([root])
    while queue:
        current = queue.popleft()
        node = graph.nodes.add(has_checkpoint_values=pb.Flag(value=True), attributes=attributes.get(current))
        for name, child in edges[current].items():
            if child not in numbers:
                numbers[child] = len(numbers)
                queue.append(child)
            node.children.add(node_id=numbers[child], local_name=name)
    if "save_counter" not in edges[root]:
        # `Checkpoint.restore` adds this variable itself, and `assert_consumed` wants a node for it.
        graph.nodes[0].children.add(node_id=len(graph.nodes), local_name="save_counter")
        graph.nodes.add(has_checkpoint_values=pb.Flag(value=True))
    return graph
