"""Trees of containers and plain values, with a `Leaf` in place of each tensor."""

import io
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import repeat
from typing import Any

from bundle._core.tensors import Tensors
from bundle._state.kinds import Items, Leaf, is_named_tuple, kind_of, origin

__all__ = ["Items", "Leaf", "is_named_tuple", "origin"]

MAX_DEPTH = 100
PLAIN = (type(None), bool, int, float, str, bytes)
TERMINAL = frozenset([*PLAIN, Leaf])
Path = tuple[Any, ...]
# Plain values that are stored as tensors: numbers, for TensorFlow's sake, and large bytes.
NUMBER, BYTES = "numpy:python", "numpy:bytes"
SCALAR = "numpy:scalar"

DROP = object()  # Returned by the function given to `transform`, to remove a value.


def children(node: Any) -> Items | None:
    """(key, child) pairs, or None unless `node` is a container."""
    kind = kind_of(node)
    return kind.children(node) if kind and kind.children else None


def rebuild(like: Any, items: Items) -> Any:
    """A container of the same sort as `like`."""
    kind = kind_of(like)
    assert kind is not None
    return kind.rebuild(like, items)


def where(path: Path) -> str:
    return "state" + "".join(f"[{key!r}]" for key in path)


def label(path: Path) -> str:
    return "/".join(map(str, path))


def terminals(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Every leaf, plain value and empty container, with its path."""
    if items := children(node):
        for key, child in items:
            if type(child) in TERMINAL:
                yield (*path, key), child
            else:
                yield from terminals(child, (*path, key))
    else:
        yield path, node


def depth(node: Any) -> int:
    inner = list(node) if isinstance(node, set | frozenset) else [child for _, child in children(node) or ()]
    return max((1 if type(child) is Leaf else 1 + depth(child) for child in inner), default=0)


def leaves(node: Any) -> list[Leaf]:
    found: list[Leaf] = []

    def visit(items: Items) -> None:
        for _, child in items:
            if type(child) is Leaf:
                found.append(child)
            elif type(child) not in TERMINAL and (inner := children(child)):
                visit(inner)

    visit([(None, node)])
    return found


def leaves_of(keys: Iterable[str], kind: str) -> Iterator[Leaf]:
    """Without the named tuple's own constructor, which takes three times as long."""
    return map(tuple.__new__, repeat(Leaf), zip(keys, repeat(kind)))


def transform(node: Any, change: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """Replace each terminal. A container that loses everything is dropped too.

    In a sequence, None takes the place of what is dropped, so the rest keep their positions.
    """
    if not (items := children(node)):
        return change(path, node if items is None else rebuild(node, []))
    changed = [(key, transform(child, change, (*path, key))) for key, child in items]
    kept = [item for item in changed if item[1] is not DROP]
    if not kept:
        return DROP if path else {}
    if not isinstance(node, list | tuple):
        return rebuild(node, kept)
    return rebuild(node, [(key, None if value is DROP else value) for key, value in changed])


def map_leaves(root: Any, change: Callable[[Leaf], Any]) -> Any:
    return map_terminals(root, lambda value: change(value) if type(value) is Leaf else value)


def map_terminals(node: Any, change: Callable[[Any], Any]) -> Any:
    """A copy, with each leaf and plain value replaced."""
    if type(node) is Leaf or (items := children(node)) is None:
        return change(node)
    return rebuild(node, [(key, map_terminals(child, change)) for key, child in items])


def nested(values: Mapping[Path, Any]) -> Any:
    """The tree with these values at these paths, in which a run of integers is a list.

    None if paths collide.
    """

    class Branch(dict[Any, Any]):
        pass

    def finished(node: Any) -> Any:
        if type(node) is not Branch:
            return node
        if node and all(type(key) is int and 0 <= key < len(node) + 1000 for key in node):
            return [finished(node.get(at)) for at in range(max(node) + 1)]
        return {key: finished(child) for key, child in node.items()}

    root = Branch()
    for path, value in values.items():
        branch: Any = root
        for key in path[:-1]:
            if type(branch := branch.setdefault(key, Branch())) is not Branch:
                return None
        if path[-1] in branch:
            return None
        branch[path[-1]] = value
    return finished(root)


def union(first: Any, second: Any, conflict: Callable[[Path], None], path: Path = ()) -> Any:
    """Every entry of both trees. Where they differ, `conflict` is called and `first` wins."""
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        joined = rebuild(first, list(first.items()))
        for key, child in second.items():
            joined[key] = union(first[key], child, conflict, (*path, key)) if key in first else child
        return joined
    ours, theirs = children(first), children(second)
    if ours is not None and theirs is not None and [key for key, _ in ours] == [key for key, _ in theirs]:
        pairs = zip(ours, theirs, strict=True)
        return rebuild(first, [(key, union(a, b, conflict, (*path, key))) for (key, a), (_, b) in pairs])
    if (first is None and leaves(second)) or (second is None and leaves(first)):
        return second if first is None else first  # A worker marks what it does not hold with None.
    if not is_same(first, second):
        conflict(path)
    return first


def is_same(first: Any, second: Any) -> bool:
    """Equality of terminals, in which NaN equals NaN and a tensor's framework does not count."""
    if isinstance(first, Leaf) and isinstance(second, Leaf):
        return first.key == second.key
    if isinstance(first, io.BytesIO) and isinstance(second, io.BytesIO):
        return first.getvalue() == second.getvalue()
    return type(first) is type(second) and bool(first == second or (first != first and second != second))


def root_of(tensors: Tensors) -> Any:
    """The source's tree; for a flat mapping, a dict of its leaves."""
    context = tensors.context
    if context.tree:
        return context.tree.root
    return dict(zip(keys := tensors.keys(), leaves_of(keys, context.kind), strict=True))


def python_numbers(tensors: Tensors, kinds: tuple[str, ...] = (NUMBER,)) -> set[str]:
    """The keys of plain values that were stored as tensors for TensorFlow's sake."""
    tree = tensors.context.tree
    return {leaf.key for leaf in leaves(tree.root) if leaf.kind in kinds} if tree else set()


class KeyMaker:
    """Readable keys for paths. The tree records each key, so they need only be distinct."""

    def __init__(self, separator: str = "/", reserved: Iterable[str] = ()) -> None:
        self._separator = separator
        self._uses = dict.fromkeys(reserved, 1)

    def __call__(self, path: Path) -> str:
        name = self._separator.join(map(str, path)) or "value"
        key = name = name if name.isascii() else name.encode(errors="backslashreplace").decode()
        while key in self._uses:
            self._uses[name] += 1
            key = f"{name}~{self._uses[name]}"
        self._uses[key] = 1
        return key

    def for_children(self, path: Path, segments: list[Any]) -> list[str]:
        start = self._separator.join([*map(str, path), ""])
        keys = list(map(start.__add__, map(str, segments)))
        uses = dict.fromkeys(keys, 1)
        if (
            len(uses) < len(keys)
            or "" in uses
            or not "".join(keys).isascii()
            or self._uses.keys() & uses.keys()
        ):
            return [self((*path, segment)) for segment in segments]
        self._uses |= uses
        return keys
