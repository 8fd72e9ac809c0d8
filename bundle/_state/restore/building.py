"""New objects for a saved tree."""

from collections.abc import Mapping
from typing import Any

from bundle._core.dtypes import Array
from bundle._frameworks import convert, revive
from bundle._frameworks.base import Named
from bundle._state import tree as trees
from bundle._state.tree import BYTES, NUMBER, Leaf


def built(root: Any, arrays: Mapping[str, Array], framework: str | None = None) -> Any:
    used: set[str] = set()

    def value(node: Any) -> Any:
        if type(node) is not Leaf:
            if isinstance(node, set | frozenset):
                return type(node)(built(member, {}, framework) for member in node)
            return revive(node, framework) if type(node) is Named else node
        array = arrays[node.key].copy() if node.key in used else arrays[node.key]
        used.add(node.key)
        keeps_kind = (
            framework is None or node.kind in (NUMBER, BYTES) or node.kind.partition(":")[0] == framework
        )
        return convert(array, node.kind if keeps_kind else str(framework))

    return trees.map_terminals(root, value)
