"""Changes an object graph, so that it goes on describing the tensors beside it."""

from collections import deque
from collections.abc import Iterable, Sequence
from itertools import zip_longest

from bundle._core.errors import BundleError
from bundle._protos import checkpoint_pb as pb
from bundle._state.graph.object_graph import keys_by_attribute, unescape
from bundle._state.record import ATTRIBUTES, VARIABLE

SLOT_MARK = "/.OPTIMIZER_SLOT/"  # In the key of a slot, which has no path.
_TABLE_HALVES = ("-keys", "-values")


class Editor:
    """Works on a copy. A path is given as a key is, with or without its ending."""

    def __init__(self, graph: pb.ObjectGraph | None = None) -> None:
        self._graph = pb.ObjectGraph(nodes=graph.nodes if graph else [pb.Node()])
        self._edges = [
            {child.local_name: child.node_id for child in node.children} for node in self._graph.nodes
        ]
        self._heirs: dict[int, int] = {}  # The new node that stands for an old one under its new paths.

    def finished(self) -> pb.ObjectGraph:
        for node, edges in zip(self._graph.nodes, self._edges, strict=True):
            del node.children[:]
            node.children.extend(pb.Child(node_id=child, local_name=name) for name, child in edges.items())
        return self._graph

    def _new_node(self) -> int:
        self._graph.nodes.add(has_checkpoint_values=pb.Flag(value=True))
        self._edges.append({})
        return len(self._edges) - 1

    def _trail(self, segments: Sequence[str]) -> list[int]:
        """The nodes along as much of the path as there is, the root first."""
        trail = [0]
        for segment in segments:
            if (child := self._edges[trail[-1]].get(segment)) is None:
                break
            trail.append(child)
        return trail

    def _link(self, segments: Sequence[str], target: int, likes: Sequence[int] = ()) -> None:
        """Makes the path lead to the target. `likes` are the old nodes that its last ones take after."""
        parent, nodes = 0, self._graph.nodes
        for segment, like in reversed(list(zip_longest(segments[-2::-1], likes[::-1][: len(segments) - 1]))):
            child = self._edges[parent].get(segment)
            if child is None or any(attribute.name == VARIABLE for attribute in nodes[child].attributes):
                child = self._heirs.get(like) if like else None
                if child is None:
                    child = self._new_node()
                    if like:
                        self._heirs[like] = child
                        nodes[child].slot_variables.extend(nodes[like].slot_variables)
                self._edges[parent][segment] = child
            self._graph.nodes[child].has_checkpoint_values.value = True
            parent = child
        self._edges[parent][segments[-1]] = target

    def move(self, moves: Iterable[tuple[str, str]]) -> None:
        """Adds each new path beside its old one, which stays unless it is now another's."""
        planned = []
        for old, new in (
            (_segments(old), _segments(new)) for old, new in moves if SLOT_MARK not in old + new
        ):
            if len(trail := self._trail(old)) > len(old) and new and old != new:
                pairs = enumerate(zip(old[::-1], new[::-1], strict=False))
                shared = next((at for at, (ours, theirs) in pairs if ours != theirs), min(len(old), len(new)))
                planned.append((new, trail[-1], trail[:-1][len(old) - shared :]))
        for segments, target, likes in planned:
            self._link(segments, target, likes)

    def add(self, key: str, other_paths: Iterable[str] = ()) -> None:
        """Gives a node to a tensor that has none."""
        prefix = next((key.removesuffix(half) for half in _TABLE_HALVES if key.endswith(half)), key)
        prefix = prefix if ATTRIBUTES in prefix else key
        name, segments = unescape(prefix.partition(ATTRIBUTES)[2]) or VARIABLE, _segments(key)
        trail = self._trail(segments)
        number = trail[-1] if len(trail) > len(segments) else self._new_node()
        if held := {
            attribute.name: attribute.checkpoint_key for attribute in self._graph.nodes[number].attributes
        }.get(name):
            if held == prefix:
                return
            number = self._new_node()
        self._graph.nodes[number].attributes.add(name=name, checkpoint_key=prefix)
        for path in filter(None, map(_segments, dict.fromkeys([key, *other_paths]))):
            self._link(path, number)

    def join(self, other: pb.ObjectGraph) -> None:
        """What has one path in both becomes one node."""
        numbers, queue = {0: 0}, deque([0])
        while queue:
            theirs = queue.popleft()
            for child in other.nodes[theirs].children:
                edges = self._edges[numbers[theirs]]
                if child.node_id not in numbers:
                    numbers[child.node_id] = (
                        edges[child.local_name] if child.local_name in edges else self._new_node()
                    )
                    queue.append(child.node_id)
                edges.setdefault(child.local_name, numbers[child.node_id])
        slots = {
            (at, s.original_variable_node_id, s.slot_name): s
            for at, n in enumerate(self._graph.nodes)
            for s in n.slot_variables
        }
        for theirs, node in enumerate(other.nodes):
            if theirs in numbers:
                for slot in node.slot_variables:
                    if (variable := numbers.get(slot.original_variable_node_id)) is None:
                        continue
                    if (known := slots.get((numbers[theirs], variable, slot.slot_name))) is None:
                        new = numbers.get(slot.slot_variable_node_id) or self._new_node()
                        known = self._graph.nodes[numbers[theirs]].slot_variables.add(
                            original_variable_node_id=variable,
                            slot_name=slot.slot_name,
                            slot_variable_node_id=new,
                        )
                    numbers.setdefault(slot.slot_variable_node_id, known.slot_variable_node_id)
        for theirs, ours in numbers.items():
            self._take_over(other.nodes[theirs], self._graph.nodes[ours])

    @staticmethod
    def _take_over(theirs: pb.Node, ours: pb.Node) -> None:
        ours.has_checkpoint_values.value |= theirs.has_checkpoint_values.value
        if theirs.HasField("registered_saver"):
            ours.registered_saver = theirs.registered_saver
        held = {attribute.name: attribute.checkpoint_key for attribute in ours.attributes}
        for attribute in theirs.attributes:
            if attribute.name not in held:
                ours.attributes.append(attribute)
            elif held[attribute.name] != attribute.checkpoint_key:
                raise BundleError(
                    f"{held[attribute.name]!r} and {attribute.checkpoint_key!r} are one variable; "
                    "exclude or rename one of them"
                )


def _segments(key: str) -> list[str]:
    path = key.partition(ATTRIBUTES)[0]
    return [unescape(segment) for segment in path.split("/")] if path else []


def unclaimed(graph: pb.ObjectGraph, keys: Iterable[str]) -> list[str]:
    """The keys that no node has."""
    keys = list(keys)
    claimed = {key for attribute_keys in keys_by_attribute(graph, keys).values() for key in attribute_keys}
    return [key for key in keys if key not in claimed]
