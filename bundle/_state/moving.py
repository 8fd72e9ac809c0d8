"""Reshapes a tree to follow its renamed keys, so that the state loads under the new names."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

from bundle._state import tree as trees
from bundle._state.names import GRAPH_ENDING, Names
from bundle._state.tree import MAX_DEPTH, Leaf, Path


@dataclass
class _Branch:
    like: Any  # The old container that it takes after.
    children: dict[Any, Any] = field(default_factory=dict)
    arrivals: list[tuple[Any, str, str]] = field(default_factory=list)  # From a state dict: old and new name.


def moved(
    root: Any, names: Names, keys: Mapping[str, str], others: Mapping[Path, str | None]
) -> tuple[Any, dict[Path, Path]]:
    """Returns the new tree, and where each terminal has gone.

    `keys` gives each tensor's new key, and `others` the new name of any other value.
    """
    if not trees.children(root):
        return Leaf(keys[root.key], root.kind) if isinstance(root, Leaf) else root, {(): ()}
    terminals = list(_terminals(root, (), ()))
    is_flat = all(len(path) == 1 for path, _, _ in terminals)
    top, moves = _Branch(None), {}
    for path, containers, value in terminals:
        old = value.key if isinstance(value, Leaf) else names.of(path)
        new = keys[old] if isinstance(value, Leaf) else others.get(path) or old
        was, now = (name.removesuffix(GRAPH_ENDING) for name in (old, new))
        if now == was or was != names.of(path):  # Such a key says nothing of its place.
            new_path, head, tail = path, len(path), 0
        else:
            new_path, head, tail = ((names.segment(now),), 0, 0) if is_flat else _follow(path, now, names)
        # The containers on the way take after the old ones: at the path's end, or else at its start.
        likes: list[Any] = [
            containers[at] if at <= head and at < len(path) else {} for at in range(len(new_path))
        ]
        likes[len(likes) - tail :] = containers[len(containers) - tail :]
        branch = _branch_for(top, new_path, likes, new)
        branch.children[new_path[-1]] = Leaf(new, value.kind) if isinstance(value, Leaf) else value
        if getattr(containers[-1], "_metadata", None):
            branch.arrivals.append((containers[-1], str(path[-1]), str(new_path[-1])))
        moves[path] = new_path
    return _build(top), moves


def _terminals(
    node: Any, path: Path, containers: tuple[Any, ...]
) -> Iterator[tuple[Path, tuple[Any, ...], Any]]:
    if items := trees.children(node):
        for key, child in items:
            yield from _terminals(child, (*path, key), (*containers, node))
    else:
        yield path, containers, node


def _branch_for(top: _Branch, path: Path, likes: list[Any], label: str) -> _Branch:
    branch: Any = top
    for depth, (key, like) in enumerate(zip(path, likes, strict=True), 1):
        branch.like = like if branch.like is None else branch.like
        if depth == len(path) and key not in branch.children and depth <= MAX_DEPTH:
            break
        if depth == len(path) or not isinstance(
            branch := branch.children.setdefault(key, _Branch(None)), _Branch
        ):
            raise ValueError(
                f"after the renaming, {label!r} would collide with another value in the nested state"
            )
    found: _Branch = branch
    return found


def _moved_versions(arrivals: list[tuple[Any, str, str]]) -> dict[str, Any]:
    """torch keeps a version under each module's name, and upgrades the state of one that has none."""
    versions: dict[str, Any] = {}
    for container, old, new in arrivals:
        olds, news = old.split(".")[:-1], new.split(".")[:-1]
        for count in range(min(len(olds), len(news)) + 1):  # From the tensor's own module outward.
            was, now = (".".join(segments[: len(segments) - count]) for segments in (olds, news))
            if was in container._metadata:
                versions.setdefault(now, container._metadata[was])
    return versions


def _follow(path: Path, label: str, names: Names) -> tuple[Path, int, int]:
    """The path that `label` spells, and how many of the old segments it keeps at its start and end.

    Kept segments keep their type, and any separator inside them. At an unchanged depth, all count as kept.
    """
    separator, spelt = names.separator, [names.spelt(segment) for segment in path]
    segments, head, tail = label.split(separator), 0, 0
    while head < len(path) and segments[: len(old := spelt[head].split(separator))] == old:
        segments, head = segments[len(old) :], head + 1
    while head + tail < len(path) and segments[-len(old := spelt[-1 - tail].split(separator)) :] == old:
        segments, tail = segments[: -len(old)], tail + 1
    replaced = path[head : len(path) - tail]
    widths = [names.spelt(segment).count(separator) + 1 for segment in replaced]
    if sum(widths) == len(segments):
        segments = [separator.join(segments[a:b]) for a, b in pairwise([0, *accumulate(widths)])]
    was_numbered = any(type(segment) is int for segment in replaced)
    middle = [
        int(segment) if was_numbered and segment.isdecimal() else names.segment(segment)
        for segment in segments
    ]
    new_path = (*path[:head], *middle, *path[len(path) - tail :])
    return new_path, len(path) if len(new_path) == len(path) else head, tail


def _build(node: Any) -> Any:
    if not isinstance(node, _Branch):
        return node
    children = {key: _build(child) for key, child in node.children.items()}
    if any(old != new for _, old, new in node.arrivals):
        state: Any = OrderedDict(children)
        state._metadata = OrderedDict(sorted(_moved_versions(node.arrivals).items()))
        return state
    if not isinstance(node.like, list | tuple):
        return trees.rebuild(node.like, list(children.items()))
    order = getattr(node.like, "_fields", range(len(children)))
    return (
        trees.rebuild(node.like, [(key, children[key]) for key in order])
        if set(order) == set(children)
        else children
    )
