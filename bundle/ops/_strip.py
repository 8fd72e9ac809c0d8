"""Finds optimizer state by its structure. Whatever is in doubt stays."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from bundle._checkpoint.load import Input, as_tensors
from bundle._core.reporting import notify
from bundle._core.source import Source
from bundle._core.tensors import Tensors
from bundle._state import tree as trees
from bundle._state.graph import object_graph
from bundle._state.graph.variables import Variables
from bundle._state.names import Names, all_names
from bundle._state.record import OBJECT_GRAPH_KEY
from bundle._state.remap import remap
from bundle._state.tree import Leaf, Path
from bundle._storage import Options

_EDGE_TO_AVERAGES = "_model_variables_moving_average"
_OPTIMIZER_NAME = re.compile(r"(?:opt|optim|optimi[sz]ers?)(?:_states?(?:_dict)?|_variables)?")
_MODEL_NAME = re.compile(r"model|net|network|params|weights|target|(?:model_)?state_dict|trainable_variables")
_AVERAGE_NAME = re.compile(r"(?<![A-Za-z])(?:(?i:ema|swa|shadow)(?![a-z])|Ema|Params?Ema)")


def strip_optimizer(source: Input, *, storage_options: Options = None) -> Source:
    """Drop optimizer state from a TF1, TF2 or Keras checkpoint, or from nested state."""
    return Source(stripped(as_tensors(source, storage_options)))


def stripped(tensors: Tensors) -> Tensors:
    object_graph.read(tensors)  # One that is malformed must not be taken for one with no optimizer.
    keys, tree, variables = tensors.keys(), tensors.context.tree, Variables(tensors)
    averages = _averages(variables)
    renames = {
        key: variables.home(key)
        for key in keys
        if key == OBJECT_GRAPH_KEY or not variables[key].is_optimizers or variables.node_of(key) in averages
    }
    nodes = range(len(variables.graph.nodes)) if variables.graph else ()
    dropped_nodes = set(nodes) - variables.outside_optimizers.keys() - averages
    names, dropped_values = Names(tensors), set()
    if tree:
        for path, value in _optimizer_values(tree.root, ()):
            if isinstance(value, Leaf):
                renames.pop(value.key, None)
            else:
                dropped_values.add(names.of(path))
    if len(renames) == len(keys) and not dropped_values:
        notify(f"found no optimizer state in {tensors.name}")
    others = {name: name for name in {*all_names(tensors)} - {*keys, *dropped_values}}
    return remap(tensors, (others | renames).get, moves=False, dropped_nodes=dropped_nodes)


def _averages(variables: Variables) -> set[int]:
    """The nodes of the moving averages that an optimizer keeps, and those that lead to them."""
    graph, optimizers, outside = variables.graph, variables.optimizers, variables.outside_optimizers
    if graph is None:
        return set()
    paths = object_graph.shortest_paths(
        graph,
        lambda parent, child: parent not in optimizers or child.local_name == _EDGE_TO_AVERAGES,
        outside,
    )
    if kept := {
        number for number, path in paths.items() if number not in outside and _EDGE_TO_AVERAGES in path
    }:
        notify("the optimizer's moving averages of the weights stay; exclude drops them")
        return kept | (optimizers & paths.keys())
    return set()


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
