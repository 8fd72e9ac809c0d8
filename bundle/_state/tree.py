"""Trees of containers and plain values, with a `Leaf` in place of each tensor."""

from collections import Counter, OrderedDict, namedtuple
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from bundle._core.source import Source

MAX_DEPTH = 100
PLAIN = (type(None), bool, int, float, str, bytes)
Path = tuple[Any, ...]
Items = list[tuple[Any, Any]]

DROP = object()  # Returned by the function given to `transform`, to remove a value.


@dataclass(frozen=True, slots=True)
class Leaf:
    key: str
    kind: str = "numpy"


def is_named_tuple(node: object) -> bool:
    return isinstance(node, tuple) and hasattr(node, "_fields") and hasattr(node, "_make")


def origin(named_tuple: Any) -> str:
    """The module that defined its class."""
    return str(getattr(named_tuple, "_origin", type(named_tuple).__module__))


@lru_cache(maxsize=1024)
def _stand_in_class(module: str, name: str, fields: tuple[str, ...]) -> Any:
    make_class: Any = namedtuple  # It refuses any name that is not an identifier.
    cls = make_class(name, fields, rename=True)
    cls._origin = module
    cls.__reduce__ = lambda self: (stand_in, (module, name, fields, tuple(self)))
    return cls


def stand_in(module: str, name: str, fields: tuple[str, ...], values: Iterable[Any]) -> Any:
    """A named tuple like the one that was saved, whose own class is never imported."""
    return _stand_in_class(module, name, fields)._make(values)


def children(node: Any) -> Items | None:
    """(key, child) pairs, or None unless `node` is a container."""
    if type(node) in PLAIN or type(node) is Leaf:
        return None
    if isinstance(node, Mapping):
        return list(node.items())
    if is_named_tuple(node):
        return list(zip(node._fields, node, strict=True))
    return list(enumerate(node)) if isinstance(node, list | tuple) else None


def rebuild(like: Any, items: Items) -> Any:
    """A container of the same sort as `like`."""
    if isinstance(like, OrderedDict):
        ordered: Any = OrderedDict(items)
        # torch keeps its modules' versions here, and reads them in load_state_dict.
        if metadata := getattr(like, "_metadata", None):
            ordered._metadata = metadata
        return ordered
    if isinstance(like, Mapping):
        return Counter(dict(items)) if isinstance(like, Counter) else dict(items)
    values = [value for _, value in items]
    if is_named_tuple(like):
        return like._make(values)
    return values if isinstance(like, list) else tuple(values)


def label(path: Path) -> str:
    return "/".join(map(str, path))


def terminals(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Every leaf, plain value and empty container, with its path."""
    if items := children(node):
        for key, child in items:
            yield from terminals(child, (*path, key))
    else:
        yield path, node


def leaves(node: Any) -> list[Leaf]:
    return [value for _, value in terminals(node) if isinstance(value, Leaf)]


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
    if isinstance(node, Mapping):
        return rebuild(node, kept)
    return rebuild(node, [(key, None if value is DROP else value) for key, value in changed])


def map_leaves(root: Any, change: Callable[[Leaf], Any]) -> Any:
    return transform(root, lambda _, value: change(value) if isinstance(value, Leaf) else value)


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
    return type(first) is type(second) and bool(first == second or (first != first and second != second))


def root_of(source: Source) -> Any:
    """The source's tree; for a flat mapping, a dict of its leaves."""
    context = source._context
    return (
        context.tree.root if context.tree else {key: Leaf(key, context.kind) for key in source._tensor_keys()}
    )


def plain_values(source: Source) -> dict[str, Any]:
    """The values that are not tensors, by path. Empty containers do not count."""
    tree = source._context.tree
    found = terminals(tree.root) if tree else ()
    return {label(path): v for path, v in found if not isinstance(v, Leaf) and children(v) is None}


def python_numbers(source: Source) -> set[str]:
    """The keys of plain values that were stored as tensors for TensorFlow's sake."""
    tree = source._context.tree
    return {leaf.key for leaf in leaves(tree.root) if leaf.kind == "numpy:python"} if tree else set()


class KeyMaker:
    """Readable keys for paths. The tree records each key, so they need only be distinct."""

    def __init__(self, separator: str = "/", reserved: Iterable[str] = ()) -> None:
        self._separator = separator
        self._uses = dict.fromkeys(reserved, 1)

    def __call__(self, path: Path) -> str:
        name = self._separator.join(map(str, path)).encode(errors="backslashreplace").decode() or "value"
        key = name
        while key in self._uses:
            self._uses[name] += 1
            key = f"{name}~{self._uses[name]}"
        self._uses[key] = 1
        return key
