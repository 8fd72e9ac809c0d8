"""A model as a tree of its keys' parts, with repeated layers folded into one line."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from bundle._core.reporting import in_natural_order
from bundle._core.tensors import TensorInfo
from bundle._state.names import GRAPH_ENDING

_PART = re.compile(r"(?<=[^./])[./](?=[^./])")
_NUMBERED = re.compile(r"(.*?)(\d+)")


@dataclass
class Branch:
    name: str
    children: dict[str, "Branch"] = field(default_factory=dict)
    info: TensorInfo | None = None  # If a key ends here.
    elements: int = 0
    nbytes: int = 0

    def form(self) -> tuple[Any, ...]:
        """Equal for two layers with the same names, dtypes and shapes."""
        below = sorted((name, child.form()) for name, child in self.children.items())
        return (self.info.dtype_name, self.info.shape) if self.info else (), below


def tree_of(infos: Mapping[str, TensorInfo], depth: int) -> Branch:
    root = Branch("")
    for key, info in infos.items():
        branch = root
        # Whatever lies more than one level below the last that is shown stays one name.
        for name in _PART.split(key.removesuffix(GRAPH_ENDING), depth):
            branch = branch.children.setdefault(name, Branch(name))
            branch.elements += math.prod(info.shape)
            branch.nbytes += info.nbytes
        branch.info = info
    return root


def lines_of(parent: Branch, depth: int, level: int = 0) -> Iterator[tuple[int, str, Branch, int]]:
    """Each line's level, its label, its branch, and how many such branches it stands for."""
    in_order = [parent.children[name] for name in in_natural_order(parent.children)]

    def series(place: tuple[int, Branch]) -> object:
        """Equal for neighbours that are alike and whose numbers count up."""
        match = _NUMBERED.fullmatch(place[1].name)
        return (match[1], int(match[2][-18:]) - place[0], place[1].form()) if match else place[0]

    for _, run in groupby(enumerate(in_order), series):
        first, *others = (child for _, child in run)
        label = f"{first.name}..{others[-1].name} (x{len(others) + 1})" if others else first.name
        yield level, label, first, len(others) + 1
        if level + 1 < depth:
            yield from lines_of(first, depth, level + 1)
