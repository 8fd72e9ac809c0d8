"""Joins the experts of a mixture, which files hold one by one, as transformers' models hold them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from bundle._core import dtypes, region
from bundle._core.derived import Chunk, Derived, Operand, Recipe
from bundle._core.dtypes import Array
from bundle._core.recipes import Recipes, concatenation
from bundle._core.tensors import Context, TensorInfo, Tensors, info_of

_PART = re.compile(r"(?P<owner>.*\.experts)\.(?P<number>\d+)\.(?P<name>w[123]|(gate|up|down)_proj)\.weight")
_HALVES = {"w1": 0, "gate_proj": 0, "w3": 1, "up_proj": 1}


def with_experts_joined(source: Tensors) -> Tensors:
    groups = defaultdict[str, dict[tuple[int, int], str]](dict)
    for match in filter(None, map(_PART.fullmatch, source.keys())):
        name = "gate_up_proj" if match["name"] in _HALVES else "down_proj"
        groups[f"{match['owner']}.{name}"][int(match["number"]), _HALVES.get(match["name"], 0)] = match[0]
    origins: dict[str, Operand] = {key: (source, key) for key in source.keys()}
    recipes = Recipes()
    for key, parts in groups.items():
        count, halves = max(parts)[0] + 1, 1 + key.endswith("gate_up_proj")
        forms = {(info.dtype_name, info.shape) for info in source.infos(list(parts.values()))}
        if len(parts) == count * halves and len(forms) == 1:
            operands = [origins.pop(parts[place]) for place in sorted(parts)]
            origins[key], recipes[key] = operands[0], _stacked(source, operands, count)
    return Derived([source], origins, Context(home=source.context.home), recipes) if recipes else source


def _stacked(source: Tensors, operands: list[Operand], count: int) -> Recipe:
    """The matrices end to end have the same elements, in the same order, as a stack of `count`."""
    key, end_to_end = operands[0][1], concatenation(operands, 0)
    assert end_to_end is not None
    joined = Derived([source], {key: operands[0]}, Context(), Recipes({key: end_to_end}))
    rows, *rest = end_to_end.info.shape
    info = info_of(dtypes.BY_NAME[end_to_end.info.dtype_name], (count, rows // count, *rest))
    return Recipe(info, (), _Stack(joined, key, info), [(joined, key)])


@dataclass(eq=False)
class _Stack:
    joined: Tensors
    key: str
    info: TensorInfo

    def __call__(self, chunks: Iterable[Chunk]) -> Iterator[Array]:
        for box, _, _ in chunks:
            experts, (start, stop), *others = box
            result = np.empty(region.shape_of(box), self.info.dtype)
            for matrix, number in zip(result, range(*experts), strict=True):
                first = number * self.info.shape[1]
                self.joined.read([(self.key, ((first + start, first + stop), *others), matrix)])
            yield result
