"""From a caller's state to a tree and its tensors."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from bundle._core.errors import UnsupportedTypeError
from bundle._frameworks import adapter_for
from bundle._state import tree as trees
from bundle._state.record import MAX_FIELDS, RECORD_KEY
from bundle._state.tree import MAX_DEPTH, PLAIN, KeyMaker, Leaf, Path


class Flattened(NamedTuple):
    root: Any
    tensors: dict[str, Any]


def is_flat(state: Any) -> bool:
    """Whether `state` maps strings to NumPy arrays, and so needs no record."""
    return (
        isinstance(state, Mapping)
        and all(issubclass(kind, str) for kind in set(map(type, state)))
        and all(issubclass(kind, np.ndarray | np.generic) for kind in set(map(type, state.values())))
    )


def where(path: Path) -> str:
    return "state" + "".join(f"[{key!r}]" for key in path)


def flatten(state: Any, numbers_as_tensors: bool = False) -> Flattened:
    tensors: dict[str, Any] = {}
    make_key = KeyMaker(reserved=[RECORD_KEY])
    ancestors: set[int] = set()

    def leaf(path: Path, tensor: Any, kind: str) -> Leaf:
        key = make_key(path)
        tensors[key] = tensor
        return Leaf(key, kind)

    def visit(node: Any, path: Path) -> Any:
        if len(path) > MAX_DEPTH:
            raise ValueError(f"{where(path[:8])}... nests deeper than {MAX_DEPTH} levels")
        if isinstance(node, np.str_ | np.bytes_):
            return node.item()
        if type(node) in PLAIN:
            if numbers_as_tensors and type(node) in (bool, int, float) and np.asarray(node).dtype != object:
                return leaf(path, np.asarray(node), "numpy:python")
            return node
        if adapter := adapter_for(node):
            try:
                adapter.describe(node)
                return leaf(path, node, adapter.kind(node))
            except UnsupportedTypeError as error:
                raise UnsupportedTypeError(f"cannot save {where(path)}: {error}") from None
        items = trees.children(node)
        if items is None:
            raise UnsupportedTypeError(
                f"cannot save {where(path)}: a {type(node).__module__}.{type(node).__qualname__} is not a "
                "tensor, dict, list, tuple, None, bool, int, float, str or bytes; turn it into those"
            )
        if id(node) in ancestors:
            raise ValueError(f"cannot save {where(path)}: it contains itself")
        if trees.is_named_tuple(node) and len(items) > MAX_FIELDS:
            raise ValueError(f"cannot save {where(path)}: a named tuple may have at most {MAX_FIELDS} fields")
        for key, _ in items:
            if type(key) not in (str, int):
                raise UnsupportedTypeError(
                    f"cannot save {where(path)}: the key {key!r} is not a str or an int"
                )
        ancestors.add(id(node))
        container = trees.rebuild(node, [(key, visit(child, (*path, key))) for key, child in items])
        ancestors.remove(id(node))
        if hasattr(container, "_metadata") and isinstance(container, Mapping):
            metadata = flatten(getattr(container, "_metadata"))  # noqa: B009
            if metadata.tensors:
                raise UnsupportedTypeError(f"cannot save {where(path)}: its _metadata holds tensors")
            setattr(container, "_metadata", metadata.root)  # noqa: B010
        return container

    return Flattened(visit(state, ()), tensors)
