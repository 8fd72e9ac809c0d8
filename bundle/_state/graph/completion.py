"""Makes a checkpoint's object graph describe exactly the tensors that it has."""

from collections.abc import Iterable, Sequence

import numpy as np

from bundle._core.derived import Derived, Origins
from bundle._core.reporting import notify
from bundle._core.tensors import Tensors
from bundle._protos import checkpoint_pb as pb
from bundle._state.graph import object_graph
from bundle._state.graph.editing import SLOT_MARK, Editor, unclaimed
from bundle._state.graph.variables import Variables
from bundle._state.memory import MemoryTensors
from bundle._state.names import GRAPH_ENDING
from bundle._state.record import ATTRIBUTES, OBJECT_GRAPH_KEY
from bundle._state.remap import rekeyed, remap


def with_graph(tensors: Tensors, graph: pb.ObjectGraph) -> Derived:
    same = Origins.same(tensors).names
    return rekeyed(tensors, same, tensors.context, {OBJECT_GRAPH_KEY: graph.SerializeToString()})


def with_nodes(tensors: Tensors, graphs: Sequence[pb.ObjectGraph], added: Iterable[str]) -> Tensors:
    """With the graphs joined, and a node for each of the `added` keys that none of them has."""
    editor = Editor(graphs[0])
    for other in graphs[1:]:
        editor.join(other)
    new = set(unclaimed(editor.finished(), tensors.keys())).intersection(added) - {OBJECT_GRAPH_KEY}
    if not new and len(graphs) == 1:
        return tensors
    earlier = _earlier_variables(tensors, new)
    for key in sorted(key for key in new if SLOT_MARK not in key):
        editor.add(key, earlier.paths(key) if earlier else ())
    return with_graph(tensors, editor.finished())


def _earlier_variables(tensors: Tensors, keys: set[str]) -> Variables | None:
    """A variable that is dropped and then put back gets all its paths again."""
    if not (graph := tensors.context.earlier_graph):
        return None
    stand_ins = dict.fromkeys(keys, np.zeros(())) | {OBJECT_GRAPH_KEY: np.array(graph, object)}
    return Variables(MemoryTensors(stand_ins))


def restorable(tensors: Tensors) -> Tensors:
    """What is written as a bundle. A plain copy stays as it is, whatever its graph."""
    if (graph := object_graph.read_if_sound(tensors)) is None:
        return tensors
    if isinstance(tensors, Derived | MemoryTensors):
        if not all(object_graph.keys_by_attribute(graph, tensors.keys()).values()):
            tensors = remap(tensors, lambda name: name)
        graph = object_graph.read(tensors) or graph
        tensors = with_nodes(tensors, [graph], [key for key in tensors.keys() if ATTRIBUTES in key])
    if not (renames := object_graph.missing_endings(tensors)):
        return tensors
    notify(
        f"{len(renames)} keys keep an ending such as {GRAPH_ENDING}, which TensorFlow needs to restore "
        f"them; exclude {OBJECT_GRAPH_KEY} to drop the graph and the endings"
    )
    return remap(tensors, lambda name: renames.get(name, name), moves=False)
