"""Folds any number of adapters: the base, plus each one's change to it times its weight."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from bundle._checkpoint.load import Input
from bundle._core import dtypes
from bundle._core.derived import Operand, Recipe
from bundle._core.errors import BundleError
from bundle._core.recipes import Recipes, WeightedSum
from bundle._core.source import Source
from bundle._core.tensors import Tensors, info_of
from bundle._models.model import Model
from bundle._models.names import HEAD
from bundle._state import record
from bundle._storage import Options
from bundle.ops._hub import open_adapter, open_named
from bundle.ops._lora.folding import folded
from bundle.ops._rounding import Rounded


def fold_lora(
    base: Input, *adapters: Input, weights: Sequence[float] | None = None, storage_options: Options = None
) -> Source:
    """A model with the outputs of `base` under LoRA adapters of peft's, kohya's or diffusers'."""
    opened = [open_adapter(adapter, storage_options) for adapter in adapters]
    return Source(folded_together(open_named(base, storage_options), opened, weights))


def folded_together(
    base: Tensors, adapters: Sequence[Tensors], weights: Sequence[float] | None, widened: bool = False
) -> Tensors:
    shares = [1.0] * len(adapters) if weights is None else list(map(float, weights))
    if not adapters or len(shares) != len(adapters) or not all(map(math.isfinite, shares)):
        raise ValueError(
            f"there must be an adapter, and a finite weight for each; there are {len(adapters)}, and {shares}"
        )
    if shares == [1]:
        return folded(base, adapters[0], widened)
    folds = [folded(base, adapter, widened=True) for adapter in adapters]
    changed = [
        {*fold.computed_keys(), *(k for k in fold.keys() if fold.origin_of(k) != (base, k))} for fold in folds
    ]
    embedding = Model(base).embedding or ""
    origins: dict[str, Operand] = {key: (base, key) for key in base.keys()}
    recipes = Recipes()
    for key in dict.fromkeys(
        key
        for fold, changed_keys in zip(folds, changed, strict=True)
        for key in fold.keys()
        if key in changed_keys
    ):
        old = (
            embedding if key not in base and HEAD.fullmatch(key) else key
        )  # A model with no head has it tied.
        terms = [
            ((fold, name), share)
            for fold, changed_keys, share in zip(folds, changed, shares, strict=True)
            if (name := key if key in fold else old) in changed_keys
        ]
        origins[key], infos = terms[0][0], [fold.info(name) for (fold, name), _ in terms]
        like = base.info(old) if old in base else None
        is_sum = like is not None and all(info.shape == like.shape for info in infos)
        if not is_sum and len(terms) > 1:
            raise BundleError(f"several adapters bring their own {key!r}, so they cannot be folded together")
        if dtypes.BY_NAME[infos[0].dtype_name].family == "float":
            info = info_of(
                dtypes.BY_NAME["float64" if widened else like.dtype_name if like else "float32"],
                infos[0].shape,
            )
            # A new head, or a larger vocabulary, is taken as it is.
            weighted = (
                [((base, old), 1 - sum(share for _, share in terms)), *terms]
                if is_sum
                else [(origins[key], 1)]
            )
            operands, factors = zip(*weighted, strict=True)
            recipes[key] = Recipe(info, operands, WeightedSum(info, factors), stays_finite=True)
    marks = [fold.context.folded[-1] for fold in folds]
    risks = ["an adapter is given twice"] if len(set(marks)) < len(marks) else []
    context = replace(
        base.context,
        tree=base.context.tree and record.reconcile(base.context.tree.root, origins, base.name),
        config={name: value for fold in folds for name, value in fold.context.config.items()},
        files={name: content for fold in folds for name, content in fold.context.files.items()},
        folded=(*base.context.folded, *marks),
    )
    result = Rounded([*folds, base], origins, context, recipes, risks=risks)
    result.unrounded = partial(folded_together, base, adapters, weights, True)
    return result
