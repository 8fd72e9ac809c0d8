"""The recipes that several edits share: a weighted sum, a concatenation and a run of rows."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from bundle._core import dtypes, region
from bundle._core.derived import Chunk, Operand, Recipe
from bundle._core.dtypes import Array
from bundle._core.floats import add_weighted, convert_into
from bundle._core.tensors import TensorInfo, info_of
from bundle._core.window import Window


class Recipes(dict[str, Recipe]):
    """An edit whose recipes were all made beforehand."""

    def __call__(self, key: str, *_: object) -> Recipe | None:
        return self.get(key)


@dataclass(frozen=True)
class WeightedSum:
    """A recipe's function. It adds in float64, and rounds once."""

    info: TensorInfo
    weights: tuple[float, ...]  # One for each operand.

    def __call__(self, chunks: Iterable[Chunk]) -> Iterator[Array]:
        for box, arrays, _ in chunks:
            total = np.empty(region.shape_of(box), np.float64)
            add_weighted(zip(arrays, self.weights, strict=True), total)
            yield convert_into(total, np.empty(total.shape, self.info.dtype))


def concatenation(operands: Sequence[Operand], axis: int) -> Recipe | None:
    """None if they differ in dtype, or in shape apart from the axis, which must not be negative."""
    infos = [tensors.info(key) for tensors, key in operands]
    forms = {(info.dtype_name, len(info.shape), info.shape[:axis], info.shape[axis + 1 :]) for info in infos}
    if len(forms) > 1:
        return None
    ((dtype_name, _, before, after),) = forms
    edges = [0, *accumulate(info.shape[axis] for info in infos)]
    places = [(*region.whole(before), span, *region.whole(after)) for span in pairwise(edges)]
    whole = TensorInfo(dtype_name, (*before, edges[-1], *after), sum(info.nbytes for info in infos))
    return Recipe(whole, operands, places=places)


def rows_of(operand: Operand, start: int, stop: int) -> Recipe:
    info = operand[0].info(operand[1])
    box = ((start, stop), *region.whole(info.shape[1:]))
    part = info_of(dtypes.BY_NAME[info.dtype_name], region.shape_of(box))
    return Recipe(part, [operand], window=Window(tuple(range(len(box))), box))
