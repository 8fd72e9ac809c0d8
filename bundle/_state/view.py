"""The edit that drops and renames, with the tree kept true."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from bundle._core.derived import Derived, Operand
from bundle._core.tensors import Context, Tensors, Traits, Tree
from bundle._state import tree as trees
from bundle._state.memory import MemoryTensors
from bundle._state.tree import DROP, Leaf, Path


class _Strings(MemoryTensors):
    traits = Traits(is_portable=True, is_resident=True)


def rekeyed(
    tensors: Tensors,
    origins: Mapping[str, str],
    context: Context,
    strings: Mapping[str, bytes] = {},
    omitted: Mapping[str, str] | None = None,
) -> Derived:
    """Some of the tensors under new keys, and new scalar strings."""
    added = _Strings({key: np.array(value, object) for key, value in strings.items()})
    operands: dict[str, Operand] = {key: (tensors, origin) for key, origin in origins.items()}
    return Derived(
        [added, tensors], operands | {key: (added, key) for key in strings}, context, None, omitted
    )


def edited(
    tensors: Tensors,
    renames: Mapping[str, str],
    keeps_value: Callable[[str], bool],
    strings: Mapping[str, bytes] = {},
) -> Derived:
    """Only the tensors in `renames`, under their new keys, and the other values whose path is kept."""
    origins: dict[str, str] = {}
    for old, new in renames.items():
        if origins.setdefault(new, old) != old:
            raise ValueError(f"{origins[new]!r} and {old!r} would both be renamed to {new!r}")

    def change(path: Path, value: Any) -> Any:
        if isinstance(value, Leaf):
            return Leaf(renames[value.key], value.kind) if value.key in renames else DROP
        return value if keeps_value(trees.label(path)) else DROP

    context, tree = tensors.context, None
    if context.tree:
        root = trees.transform(context.tree.root, change)
        tree = Tree({} if root is DROP else root)
    omitted = {path: what for path, what in tensors.omitted.items() if keeps_value(path)}
    # An unopened object that holds tensors stays for as long as they all do, which its writer checks.
    carried = {
        path: found for path, found in context.carried.items() if found.label in omitted or found.tensors
    }
    return rekeyed(tensors, origins, replace(context, tree=tree, carried=carried), strings, omitted)


def twins_among(tensors: Tensors, keys: list[str], min_size: int) -> dict[str, str]:
    """For each tensor that is the same as an earlier one, that one's key."""
    sized = [key for key, info in zip(keys, tensors.infos(keys), strict=True) if info.nbytes >= min_size]
    firsts: dict[Any, str] = {}
    pairs = zip(sized, tensors.identities(sized), strict=True)
    return {
        key: first
        for key, same in pairs
        if same is not None and (first := firsts.setdefault(same, key)) != key
    }
