"""Finds optimizer state by its structure. Whatever is in doubt stays."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from bundle._checkpoint.load import Input, as_tensors
from bundle._core.reporting import notify
from bundle._core.source import Source
from bundle._core.tensors import Tensors
from bundle._protos import checkpoint_pb as pb
from bundle._state import tree as trees
from bundle._state.graph import object_graph
from bundle._state.names import Names, all_names
from bundle._state.record import ATTRIBUTES
from bundle._state.remap import remap
from bundle._state.tree import Leaf, Path
from bundle._storage import Options

_TF1_OPTIMIZERS = (
    "Adam|AdamW|AdamWeightDecayOptimizer|LazyAdam|Nadam|Ada[Mm]ax|Momentum|MomentumW|RMS[Pp]rop|Adagrad|AdagradDA"
    "|ProximalAdagrad|Adadelta|Ftrl|LARSOptimizer|LAMB|SGD"
)
_KERAS_SCOPE = rf"(?:.*/)?(?:{_TF1_OPTIMIZERS})(?:_\d+)?/"
_SLOTS = [
    re.compile(rf"(.+)/(?:(?:{_TF1_OPTIMIZERS})(?:_\d+)?|adam_[mv]|lamb_[mv])"),
    re.compile(rf"{_KERAS_SCOPE}(.+)/(?:m|v|vhat|momentum|rms|mg|accumulator|accum_grad|accum_var|linear)"),
]
_FACTORED_SLOT = re.compile(r"(.+)(?:_slot_(?:m|v|vr|vc)|/Adafactor(?:_\d+)?|/adafactor_(?:m|v|vr|vc))")
_COUNTER = re.compile(
    rf"(?:.*/)?beta[12]_power(?:_\d+)?|{_KERAS_SCOPE}(?:iter|beta_[12]|decay|learning_rate|momentum|rho)"
)
# Children that only an optimizer has, in each generation of Keras.
_OPTIMIZER_SIGNS = [
    {"_iterations", "_learning_rate"},
    {"_iterations", "_variables"},
    {"iterations", "_variables", "_trainable_variables"},
    {"iter", "learning_rate", "decay"},
]
_EDGES_TO_WEIGHTS = ("_trainable_variables", "inner_optimizer")
_EDGE_TO_AVERAGES = "_model_variables_moving_average"
_OPTIMIZER_NAME = re.compile(r"(?:opt|optim|optimi[sz]ers?)(?:_states?(?:_dict)?|_variables)?")
_MODEL_NAME = re.compile(r"model|net|network|params|weights|target|(?:model_)?state_dict|trainable_variables")
_AVERAGE_NAME = re.compile(r"(?<![A-Za-z])(?:(?i:ema|swa|shadow)(?![a-z])|Ema|Params?Ema)")


def strip_optimizer(source: Input, *, storage_options: Options = None) -> Source:
    """Drop optimizer state from a TF1, TF2 or Keras checkpoint, or from nested state."""
    return Source(stripped(as_tensors(source, storage_options)))


def stripped(tensors: Tensors) -> Tensors:
    keys, tree, graph = tensors.keys(), tensors.context.tree, object_graph.read(tensors)
    renames, dropped_nodes = _strip_graph(graph, keys) if graph else ({key: key for key in keys}, set())
    names, dropped_values = Names(tensors), set()
    for path, value in _optimizer_values(tree.root, ()) if tree else ():
        if isinstance(value, Leaf):
            renames.pop(value.key, None)
        else:
            dropped_values.add(names.of(path))
    if not graph:
        renames = {key: key for key in renames if not _is_tf1_state(tensors, key)}
    if len(renames) == len(keys) and not dropped_values:
        notify(f"found no optimizer state in {tensors.name}")
    others = {name: name for name in {*all_names(tensors)} - {*keys, *dropped_values}}
    return remap(tensors, (others | renames).get, moves=False, dropped_nodes=dropped_nodes)


def _is_tf1_state(tensors: Tensors, key: str) -> bool:
    """A slot has a known name, and extends the name of a variable that is there."""
    if _COUNTER.fullmatch(key):
        return not tensors.info(key).shape
    for pattern in (*_SLOTS, _FACTORED_SLOT):
        if match := pattern.fullmatch(key):
            steps = match[1].split("/")  # The scope that was open at `minimize` comes first.
            for variable in ("/".join(steps[start:]) for start in range(len(steps))):
                if variable in tensors and (
                    pattern is _FACTORED_SLOT or tensors.info(variable).shape == tensors.info(key).shape
                ):
                    return True
    return False


def _strip_graph(graph: pb.ObjectGraph, keys: list[str]) -> tuple[dict[str, str], set[int]]:
    """The new key of each tensor that stays, and the nodes that go."""
    optimizers = {
        number
        for number, node in enumerate(graph.nodes)
        if node.slot_variables
        or any(sign <= {child.local_name for child in node.children} for sign in _OPTIMIZER_SIGNS)
    } - {0}
    before = object_graph.shortest_paths(graph, lambda *_: True, {0: ""})
    paths = object_graph.shortest_paths(graph, lambda _, child: child.node_id not in optimizers, {0: ""})
    # Keras 3's optimizer lists the model's weights, and may be the only way to them.
    further = object_graph.shortest_paths(
        graph, lambda parent, child: parent not in optimizers or child.local_name in _EDGES_TO_WEIGHTS, paths
    )
    if any(graph.nodes[number].attributes for number in further.keys() - paths.keys() - optimizers):
        paths = further
    averages = object_graph.shortest_paths(
        graph, lambda parent, child: parent not in optimizers or child.local_name == _EDGE_TO_AVERAGES, paths
    )
    if kept := {n: p for n, p in averages.items() if n not in paths and _EDGE_TO_AVERAGES in p}:
        notify("the optimizer's moving averages of the weights stay; exclude drops them")
        paths |= kept | {n: p for n, p in averages.items() if n in optimizers}
    tensors, renames = object_graph.keys_by_attribute(graph, keys), {key: key for key in keys}
    for number, node in enumerate(graph.nodes):
        for key in (key for attribute in node.attributes for key in tensors[attribute.checkpoint_key]):
            if number not in paths:
                renames.pop(key, None)
            elif key.startswith(before[number] + ATTRIBUTES):
                renames[key] = paths[number] + key.removeprefix(before[number])
    return renames, set(range(len(graph.nodes))) - paths.keys()


def _optimizer_values(node: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    is_torch = isinstance(node, Mapping) and {"state", "param_groups"} <= node.keys()
    is_optax = (
        trees.is_named_tuple(node)
        and trees.origin(node).startswith("optax.")
        and type(node).__name__.endswith("State")
    )
    if is_optax and any(_has_average(child) for _, child in trees.children(node) or ()):
        is_optax = False  # A wrapper, inside which the average is told from the rest.
    if is_torch or is_optax:
        terminals = list(trees.terminals(node, path))
        # An average of the weights is often kept in an optimizer's form, and is what people go on to use.
        names = [
            type(node).__name__,
            *path[-1:],
            *(at[-1] for at, v in terminals if isinstance(v, Leaf) and is_torch),
        ]
        if any(_AVERAGE_NAME.search(str(name)) for name in names):
            notify(f"{trees.where(path)} stays, as it seems to hold averaged weights; exclude drops it")
        else:
            yield from terminals
        return
    # By name only beside a model: an "optimizer" may hold the weights, as Flax's did, or be a layer.
    by_name = _has_model(node) and not any(_MODEL_NAME.fullmatch(str(step)) for step in path)
    for key, child in trees.children(node) or ():
        is_named = by_name and _OPTIMIZER_NAME.fullmatch(str(key)) and not _has_model(child)
        is_whole = is_named and not _has_average(child)
        yield from (trees.terminals if is_whole else _optimizer_values)(child, (*path, key))


def _has_average(node: Any) -> bool:
    items = trees.children(node) or ()
    return any(
        _AVERAGE_NAME.search(str(key)) or _has_average(child) for key, child in items if trees.leaves(child)
    )


def _has_model(node: Any) -> bool:
    return any(
        _MODEL_NAME.fullmatch(str(key)) and trees.leaves(child) for key, child in trees.children(node) or ()
    )
