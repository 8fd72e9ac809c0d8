"""Reshapes a tree to follow its renamed keys, so that the state loads under the new names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

from bundle._state import tree as trees
from bundle._state.tree import MAX_DEPTH, Leaf, Path


@dataclass
class _Branch:
    like: Any  # The old container that it takes after.
    children: dict[Any, Any] = field(default_factory=dict)


def moved(root: Any, renames: Mapping[str, str], rename_path: Callable[[str], str]) -> Any:
    """`renames` gives each tensor's new key, and `rename_path` the new label of any other value."""
    if not trees.children(root):
        return Leaf(renames[root.key], root.kind) if isinstance(root, Leaf) else root
    terminals = list(trees.terminals(root))
    is_flat = all(len(path) == 1 for path, _ in terminals)
    top = _Branch(None)
    for path, value in terminals:
        old = value.key if isinstance(value, Leaf) else trees.label(path)
        new = renames[old] if isinstance(value, Leaf) else rename_path(old)
        separator = next((s for s in "/." if s.join(map(str, path)) == old), None)
        if new == old or separator is None:  # Such a key says nothing of its place.
            new_path, head, tail = path, len(path), 0
        else:
            new_path, head, tail = ((new,), 0, 0) if is_flat else _follow(path, new, separator)
        containers = _containers(root, path)
        branch: Any = top
        for depth, key in enumerate(new_path):
            from_end = len(new_path) - depth
            if branch.like is None:
                is_known = depth <= head and depth < len(path)
                branch.like = (
                    containers[-from_end] if from_end <= tail else containers[depth] if is_known else {}
                )
            branch = branch.children.setdefault(key, _Branch(None)) if from_end > 1 else branch
            if (
                not isinstance(branch, _Branch)
                or (from_end == 1 and key in branch.children)
                or depth >= MAX_DEPTH
            ):
                raise ValueError(
                    f"after the renaming, {new!r} would collide with another value in the nested state"
                )
        branch.children[new_path[-1]] = Leaf(new, value.kind) if isinstance(value, Leaf) else value
    return _build(top)


def _containers(root: Any, path: Path) -> list[Any]:
    found = [root]
    for key in path[:-1]:
        found.append(getattr(found[-1], key) if trees.is_named_tuple(found[-1]) else found[-1][key])
    return found


def _follow(path: Path, label: str, separator: str) -> tuple[Path, int, int]:
    """The path that `label` spells, and how many of the old steps it keeps at its start and end.

    Kept steps keep their type, and any separator inside them. At an unchanged depth, all count as kept.
    """
    steps, head, tail = label.split(separator), 0, 0
    while head < len(path) and steps[: len(old := str(path[head]).split(separator))] == old:
        steps, head = steps[len(old) :], head + 1
    while head + tail < len(path) and steps[-len(old := str(path[-1 - tail]).split(separator)) :] == old:
        steps, tail = steps[: -len(old)], tail + 1
    replaced = path[head : len(path) - tail]
    widths = [str(step).count(separator) + 1 for step in replaced]
    if sum(widths) == len(steps):
        steps = [separator.join(steps[a:b]) for a, b in pairwise([0, *accumulate(widths)])]
    was_numbered = any(type(step) is int for step in replaced)
    middle = [int(step) if was_numbered and step.isdecimal() else step for step in steps]
    new_path = (*path[:head], *middle, *path[len(path) - tail :])
    return new_path, len(path) if len(new_path) == len(path) else head, tail


def _build(node: Any) -> Any:
    if not isinstance(node, _Branch):
        return node
    children = {key: _build(child) for key, child in node.children.items()}
    if isinstance(node.like, Mapping):
        return trees.rebuild(node.like, list(children.items()))
    order = node.like._fields if trees.is_named_tuple(node.like) else range(len(children))
    return (
        trees.rebuild(node.like, [(key, children[key]) for key in order])
        if set(order) == set(children)
        else children
    )
