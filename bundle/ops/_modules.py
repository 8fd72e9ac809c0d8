"""A pickled torch module's tensors under the names of its state dict."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from bundle._core.reporting import listed, notify
from bundle._core.tensors import Tensors, Tree
from bundle._state import tree as trees
from bundle._state.remap import rekeyed
from bundle._state.tree import Leaf, Path

_TABLES = ("_parameters", "_buffers", "_modules")


def _is_module(node: Any) -> bool:
    return isinstance(node, Mapping) and any(isinstance(node.get(table), Mapping) for table in _TABLES)


def _state(module: Any, prefix: str) -> Iterator[tuple[str, Leaf]]:
    for table in _TABLES:
        for name, child in trees.children(module.get(table)) or ():
            if isinstance(child, Leaf):
                yield f"{prefix}{name}", child
            elif _is_module(child):
                yield from _state(child, f"{prefix}{name}.")


def as_state_dicts(tensors: Tensors) -> Tensors | None:
    """Returns None if there is no such module."""
    context, origins, modules = tensors.context, dict[str, str](), list[Path]()

    def unpacked(node: Any, path: Path) -> Any:
        if isinstance(node, Leaf):
            origins[node.key] = node.key
        elif path in context.carried and _is_module(node):
            modules.append(path)
            state = {name: leaf for name, leaf in _state(node, "") if leaf.key not in context.transient}
            origins.update({trees.label((*path, name)): leaf.key for name, leaf in state.items()})
            return OrderedDict(
                (name, Leaf(trees.label((*path, name)), leaf.kind)) for name, leaf in state.items()
            )
        elif items := trees.children(node):
            return trees.rebuild(node, [(key, unpacked(child, (*path, key))) for key, child in items])
        return node

    root = unpacked(trees.root_of(tensors), ())
    if not modules:
        return None
    if left := sorted(set(tensors.keys()) - set(origins.values())):
        notify(
            f"these tensors of a pickled module are not in its state dict, and are left out: {listed(left)}"
        )
    labels = {context.carried[path].label for path in modules}
    carried = {path: found for path, found in context.carried.items() if path not in modules}
    omitted = {label: what for label, what in tensors.omitted.items() if label not in labels}
    return rekeyed(tensors, origins, replace(context, tree=Tree(root), carried=carried), omitted=omitted)
