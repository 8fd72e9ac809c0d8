"""What each value of a checkpoint is called.

A tensor's name is its key. Any other value is named as a tensor in its place would be, so that one
pattern or rename treats both alike.
"""

from itertools import islice
from typing import Any

from bundle._core.tensors import Tensors
from bundle._state import tree as trees
from bundle._state.graph.object_graph import escape, unescape
from bundle._state.kinds import Unread
from bundle._state.record import ATTRIBUTES, VARIABLE
from bundle._state.tree import Leaf, Path

GRAPH_ENDING = ATTRIBUTES + VARIABLE


class Names:
    def __init__(self, tensors: Tensors) -> None:
        tree, self.separator, self._escapes = tensors.context.tree, tensors.context.separator, False
        is_flat = tree is not None and _holds_only_tensors(tree.root)
        terminals = list(islice(trees.terminals(tree.root), 1 if is_flat else None)) if tree else []
        for path, value in terminals:
            if type(value) is Leaf and self._learn(path, value.key):
                break
        # Each value that is not a tensor, empty containers included, with its name.
        self.others: dict[Path, tuple[str, Any]] = {
            path: (self.of(path), value) for path, value in terminals if type(value) is not Leaf
        }

    def _learn(self, path: Path, key: str) -> bool:
        """Whether this tensor's key shows how paths are spelt."""
        if key.endswith(GRAPH_ENDING):
            self.separator, self._escapes = "/", True
            return True
        found = [mark for mark in "/." if len(path) > 1 and mark.join(map(str, path)) == key]
        self.separator = next(iter(found), self.separator)
        return bool(found)

    def spelt(self, segment: Any) -> str:
        return escape(str(segment)) if self._escapes else str(segment)

    def segment(self, text: str) -> str:
        return unescape(text) if self._escapes else text

    def of(self, path: Path) -> str:
        return self.separator.join(map(self.spelt, path)) or "value"


def _holds_only_tensors(root: Any) -> bool:
    return isinstance(root, dict) and {*map(type, root.values())} == {Leaf}


def plain_values(tensors: Tensors) -> dict[str, Any]:
    """The readable values that are not tensors, by name. Empty containers do not count."""
    if not (tree := tensors.context.tree) or _holds_only_tensors(tree.root):
        return {}
    others = Names(tensors).others.values()
    return {name: v for name, v in others if trees.children(v) is None and type(v) is not Unread}


def all_names(tensors: Tensors) -> list[str]:
    return [*tensors.keys(), *(name for name, _ in Names(tensors).others.values()), *tensors.omitted]
