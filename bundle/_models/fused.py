"""Weights that a model's file holds end to end, such as q, k and v, and its modules hold apart."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate
from typing import Any

from bundle._core.derived import Derived, Operand
from bundle._core.errors import BundleError
from bundle._core.recipes import Recipes, concatenation, rows_of
from bundle._core.reporting import listed
from bundle._core.tensors import Tensors
from bundle._models.libraries import names_in_files
from bundle._models.model import Model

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
    stored, fused = Model(source, {"model_type": model.config.model_type}), {}
    for name, outcome in outcomes.items():
        parts = [keys[number] for number in dict.fromkeys((outcome.reshape(-1) // _MOST_ROWS).int().tolist())]
        is_end_to_end = len(parts) > 1 and torch.equal(outcome, torch.cat([probes[key] for key in parts]))
        if (
            is_end_to_end
            and (found := stored.key_of(name))
            and source.info(found).shape[:1] == (len(outcome),)
        ):
            fused[found] = {key: len(probes[key]) for key in parts}
    return fused


def with_parts_apart(source: Tensors, fused: Fused) -> Tensors:
    origins: dict[str, Operand] = {key: (source, key) for key in source.keys() if key not in fused}
    recipes = Recipes()
    for whole, parts in fused.items():
        for (key, rows), first in zip(parts.items(), accumulate(parts.values(), initial=0), strict=False):
            origins[key], recipes[key] = (source, whole), rows_of((source, whole), first, first + rows)
    return Derived([source], origins, replace(source.context, tree=None), recipes) if fused else source


def joined_again(apart: Tensors, fused: Fused) -> tuple[dict[str, Operand], Recipes]:
    """The origins and the recipes that undo `with_parts_apart`."""
    origins: dict[str, Operand] = {key: (apart, key) for key in apart.keys()}
    recipes = Recipes()
    for whole, parts in fused.items():
        operands = [origins.pop(key) for key in parts]
        if not (recipe := concatenation(operands, 0)):
            raise BundleError(f"the parts of {whole!r} no longer fit together: {listed(list(parts))}")
        origins[whole], recipes[whole] = operands[0], recipe
    return origins, recipes
