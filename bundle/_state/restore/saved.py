"""What a template is matched against: a tree, an object graph, or a flat mapping's keys."""

from collections.abc import Sequence
from functools import cached_property
from itertools import filterfalse
from typing import Any

from bundle._core.tensors import Tensors
from bundle._frameworks.base import UNTRACKED_KEY
from bundle._state import tree as trees
from bundle._state.graph import object_graph
from bundle._state.record import ATTRIBUTES, OBJECT_GRAPH_KEY, SAVE_COUNTER_KEY, VARIABLE
from bundle._state.tree import Leaf, Path

ABSENT: Any = object()


class Folder:
    """In a checkpoint with no tree, everything under one path. Its key "a/b" stands for ["a"]["b"]."""

    def __init__(self, path: Path) -> None:
        self.path = path


class Saved:
    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors
        self._has_graph = OBJECT_GRAPH_KEY in tensors
        tree = tensors.context.tree
        self.root = tree.root if tree else self.at(())
        self.is_flat = tree is None
        self.is_bare = self.is_flat and not self._has_graph

    @cached_property
    def _labels(self) -> dict[str, str]:
        keys = self._tensors.keys()
        if not self._has_graph:
            return dict(zip(keys, keys, strict=True))
        # A "/" inside a name stays escaped as ".S", or ["a/b"] and ["a"]["b"] could take each other's tensor.
        suffix = ATTRIBUTES + VARIABLE
        return {key.removesuffix(suffix).replace("..", "."): key for key in keys if key != OBJECT_GRAPH_KEY}

    @cached_property
    def _folders(self) -> dict[str, dict[str, None]]:
        folders: dict[str, dict[str, None]] = {}
        for label in self._labels:
            while label:
                label, _, name = label.rpartition("/")
                is_known = label in folders
                folders.setdefault(label, {})[name] = None
                if is_known:
                    break
        return folders

    @cached_property
    def _graph(self) -> object_graph.Walker | None:
        return object_graph.Walker.of(self._tensors) if self._has_graph else None

    def at(self, path: Path) -> Any:
        """What lies at a path by the object graph, which knows every way to it; or else by the keys."""
        if self._graph and path and (found := self._graph.at(path)) is not None:
            return Folder(path) if found is object_graph.INNER else found
        if self._tensors.context.tree and path:
            return ABSENT
        label = trees.label(path)
        if path and label in self._labels:
            return Leaf(self._labels[label], self._tensors.context.kind)
        return Folder(path) if not path or label in self._folders else ABSENT

    def pair(self, wanted: Sequence[Any], saved: Any, path: Path) -> tuple[dict[Any, Any], list[Any]]:
        """The saved child for each of the template's keys that has one, and the saved keys that are left."""
        left = {} if isinstance(saved, Folder) else dict(trees.children(saved) or ())
        if self.is_flat and not (path or self._has_graph):  # As `at` would, but at once.
            keys = list(filter(self._labels.__contains__, wanted))
            pairs = dict(zip(keys, trees.leaves_of(keys, self._tensors.context.kind), strict=True))
        else:
            pairs = {key: left.pop(key) for key in wanted if key in left}
        if len(pairs) < len(wanted):
            for key in list(filterfalse(pairs.__contains__, wanted)):
                # torch.distributed.checkpoint once turned integer keys into strings.
                found = left.pop(str(key)) if str(key) in left else self.at((*path, key))
                if found is not ABSENT:
                    pairs[key] = found
        return pairs, list(left)

    def as_tree(self, saved: Any) -> Any:
        if not isinstance(saved, Folder):
            return saved
        names = self._folders.get(trees.label(saved.path), ())
        return {name: self.as_tree(self.at((*saved.path, name))) for name in names}

    def unused(self, used: set[str]) -> list[str]:
        """In a checkpoint with no tree, what the template took no account of."""
        if used.issuperset(self._labels.values()):
            return []
        return [label for label, key in self._labels.items() if key not in used and key != SAVE_COUNTER_KEY]

    def may_lack(self, key: Any) -> bool:
        """TensorFlow saves nothing that it does not track, and makes its `save_counter` only on first use."""
        return key == "save_counter" or (self.is_flat and key == UNTRACKED_KEY)
