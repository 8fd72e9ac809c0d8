"""Joins the experts of a mixture, which files hold one by one, as transformers' models hold them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from bundle._core import dtypes, region
from bundle._core.derived import Chunk, Derived, Operand, Recipe
from bundle._core.dtypes import Array
from bundle._core.tensors import Context, TensorInfo, Tensors, info_of
from bundle.ops._merging.joining import Recipes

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
        forms = {(own.dtype_name, own.shape) for own in source.infos(list(parts.values()))}
        if len(parts) == count * halves and len(forms) == 1:
            ((dtype_name, (rows, *rest)),) = forms
            info = info_of(dtypes.BY_NAME[dtype_name], (count, rows * halves, *rest))
            operands = [origins.pop(own) for own in parts.values()]
            origins[key], recipes[key] = (
                operands[0],
                Recipe(info, (), _Join(source, parts, rows, info), operands),
            )
    return Derived([source], origins, Context(home=source.context.home), recipes) if recipes else source


@dataclass(eq=False)
class _Join:
    source: Tensors
    parts: dict[tuple[int, int], str]  # By the expert's number and the half of its rows.
    rows: int
    info: TensorInfo

    def __call__(self, chunks: Iterable[Chunk]) -> Iterator[Array]:
        for box, _, _ in chunks:
            result = np.empty(region.shape_of(box), self.info.dtype)
            for (number, half), key in self.parts.items():
                place = ((number, number + 1), (half * self.rows, (half + 1) * self.rows), *box[2:])
                if common := region.intersect(box, place):
                    rows = common[1][0] - place[1][0], common[1][1] - place[1][0]
                    self.source.read([(key, (rows, *box[2:]), result[region.index(common, box)][0])])
            yield result
