"""The mean of LoRA adapters. Their factors are stacked, so that its update is the mean of their updates."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from bundle._core import dtypes
from bundle._core.derived import Derived, Recipe
from bundle._core.errors import BundleError, UnsupportedError
from bundle._core.recipes import Recipes, WeightedSum
from bundle._core.reporting import listed
from bundle._core.tensors import Tensors, info_of
from bundle._models.adapters import LoraAdapter
from bundle._models.files import ADAPTER_CONFIG
from bundle._state.remap import remap
from bundle.ops._merging.joining import concatenated


def mean_of_adapters(
    inputs: Sequence[Tensors], shares: Sequence[float], mean: Callable[[Sequence[Tensors]], Tensors]
) -> Tensors | None:
    """The mean, or None unless all are plain LoRA adapters. `mean` averages what is not a factor."""
    if len(inputs) < 2 or not all(
        tensors.context.home and (tensors.context.home.folder / ADAPTER_CONFIG).exists() for tensors in inputs
    ):
        return None
    try:
        adapters = list(map(LoraAdapter, inputs))
    except UnsupportedError:
        return None
    if any(
        factors.magnitude or factors.bias or factors.experts
        for adapter in adapters
        for factors in adapter.modules.values()
    ):
        return None
    if any(adapter.token_rows for adapter in adapters):
        return None
    pairs = [(adapter, share) for adapter, share in zip(adapters, shares, strict=True) if share]
    modules = {name: factors for adapter, _ in pairs for name, factors in adapter.modules.items()}
    every = [factors for adapter in adapters for factors in adapter.modules.values()]
    downs, ups = {factors.down for factors in every}, {factors.up for factors in every}
    rest = mean(
        [remap(tensors, lambda key: None if key in downs or key in ups else key) for tensors in inputs]
    )
    scaled = [_scaled(adapter, share / sum(shares)) for adapter, share in pairs]
    # An adapter that leaves a module alone adds nothing to its update.
    holders = {
        key: [tensors for tensors in scaled if key in tensors]
        for factors in modules.values()
        for key in factors[:2]
    }
    problems: list[str] = []
    recipes = {
        key: recipe
        for key in holders
        if (recipe := concatenated(holders[key], key, int(key in ups), problems))
    }
    if problems:
        raise BundleError(f"the adapters cannot be averaged: {listed(problems, spell=str)}")
    ranks = {re.escape(name): recipes[factors.down].info.shape[0] for name, factors in modules.items()}
    ((rank, _),) = Counter(ranks.values()).most_common(1)
    others = {name: module_rank for name, module_rank in ranks.items() if module_rank != rank}
    changes: dict[str, object] = {
        "r": rank,
        "lora_alpha": rank,
        "rank_pattern": others,
        "alpha_pattern": others,
        "use_rslora": False,
    }
    is_alike = all(adapter.modules.keys() == modules.keys() for adapter in adapters)
    if not is_alike:
        changes |= {"target_modules": sorted(modules), "layers_to_transform": None, "exclude_modules": None}
    keys = [key for key in {**dict.fromkeys(inputs[-1].keys()), **holders} if key in holders or key in rest]
    origins = {key: (holders[key][-1] if key in holders else rest, key) for key in keys}
    tree = inputs[-1].context.tree if is_alike else None
    context = replace(rest.context, tree=tree, config={**rest.context.config, **changes})
    return Derived([*scaled, rest], origins, context, Recipes(recipes))


def _scaled(adapter: LoraAdapter, share: float) -> Tensors:
    """With the factors in float32, and with the share and the adapter's own scale in the second of them."""
    tensors, recipes = adapter.tensors, Recipes()
    for factors in adapter.modules.values():
        for key, scale in ((factors.down, 1.0), (factors.up, share * factors.scale)):
            info = info_of(dtypes.BY_NAME["float32"], tensors.info(key).shape)
            recipes[key] = Recipe(info, [(tensors, key)], WeightedSum(info, (scale,)))
    return Derived.of(tensors, recipes)
