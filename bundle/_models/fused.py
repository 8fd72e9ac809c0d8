"""Weights that a model's file holds end to end, such as q, k and v, and its modules hold apart."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

from bundle._core import dtypes, region
from bundle._core.derived import Chunk, Derived, Operand, Recipe
from bundle._core.dtypes import Array
from bundle._core.tensors import Tensors, info_of
from bundle._models.libraries import names_in_files
from bundle._models.names import Spellings
from bundle.ops._merging.joining import Recipes

# For a key of the file, the rows of each of the model's keys, in order.
Fused = Mapping[str, Mapping[str, int]]
_MOST_ROWS = 1 << 24


def fused_in(source: Tensors, model: Any) -> Fused:
    """Passes numbered rows through transformers' own conversions, and sees where they come out."""
    if not hasattr(model, "base_model_prefix") or (renamed := names_in_files(model)) is None:
        return {}
    torch, state = sys.modules["torch"], model.state_dict()
    keys = [key for key, value in state.items() if key not in renamed and value.ndim in (1, 2)]
    probes = {}
    for number, key in enumerate(keys):
        rows = torch.arange(len(state[key]), dtype=torch.float64) + number * _MOST_ROWS
        probes[key] = rows if state[key].ndim == 1 else torch.stack([rows, rows], 1)
    try:
        outcomes = sys.modules["transformers.core_model_loading"].revert_weight_conversion(
            model, dict(probes)
        )
    except (RuntimeError, ValueError):  # A conversion that needs the real widths does more than join rows.
        return {}
    spellings, fused = Spellings(source.keys(), model.config.model_type), {}
    for name, outcome in outcomes.items():
        parts = [keys[number] for number in dict.fromkeys((outcome.reshape(-1) // _MOST_ROWS).int().tolist())]
        is_end_to_end = len(parts) > 1 and torch.equal(outcome, torch.cat([probes[key] for key in parts]))
        if (
            is_end_to_end
            and (found := spellings.find(name))
            and source.info(found).shape[:1] == (len(outcome),)
        ):
            fused[found] = {key: len(probes[key]) for key in parts}
    return fused


def with_parts_apart(source: Tensors, fused: Fused) -> Tensors:
    origins: dict[str, Operand] = {key: (source, key) for key in source.keys() if key not in fused}
    recipes = Recipes()
    for whole, parts in fused.items():
        info = source.info(whole)
        for (key, rows), first in zip(parts.items(), accumulate(parts.values(), initial=0), strict=False):
            origins[key], part = (
                (source, whole),
                info_of(dtypes.BY_NAME[info.dtype_name], (rows, *info.shape[1:])),
            )
            recipes[key] = Recipe(part, (), _Rows((source, whole), first), [(source, whole)])
    return Derived([source], origins, replace(source.context, tree=None), recipes) if fused else source


def joined_again(apart: Tensors, fused: Fused) -> tuple[dict[str, Operand], Recipes]:
    """The origins and the recipes that undo `with_parts_apart`."""
    origins: dict[str, Operand] = {key: (apart, key) for key in apart.keys()}
    recipes = Recipes()
    for whole, parts in fused.items():
        operands, edges = [origins.pop(key) for key in parts], list(accumulate(parts.values(), initial=0))
        first = apart.info(operands[0][1])
        places = [(span, *region.whole(first.shape[1:])) for span in pairwise(edges)]
        info = info_of(dtypes.BY_NAME[first.dtype_name], (edges[-1], *first.shape[1:]))
        origins[whole], recipes[whole] = operands[0], Recipe(info, operands, places=places)
    return origins, recipes


@dataclass(eq=False)
class _Rows:
    whole: Operand
    first: int

    def __call__(self, chunks: Iterable[Chunk]) -> Iterator[Array]:
        source, key = self.whole
        for ((start, stop), *others), _, _ in chunks:
            yield source.read([(key, ((self.first + start, self.first + stop), *others), None)])[0]
