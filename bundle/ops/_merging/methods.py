"""The table of merge methods, with the defaults that a recipe has. docs/merging.md defines them."""

import math
from collections.abc import Sequence
from functools import partial
from operator import itemgetter
from typing import Any

from bundle.ops._merging import geometry, task_vectors
from bundle.ops._merging.engine import Method, Settings
from bundle.ops._merging.task_vectors import Pruning, at_random, band, by_rank, top

_WEIGHT = {"weight": None}


def _always(_: Settings) -> bool:
    return True


def _unless_rescaled(settings: Settings) -> bool:
    return not settings["rescale"]


def _unless_by_filter(settings: Settings) -> bool:
    return not settings["filter_wise"]


def _pruned(pruning: Pruning | None, elects: bool, normalize: bool, **each: float) -> Method:
    is_random = pruning in (at_random, by_rank)
    return Method(
        partial(task_vectors.task_vectors, pruning, elects),
        "needed",
        {**_WEIGHT, **({"density": 1.0} if pruning else {}), **each},
        {"normalize": normalize, "rescale": is_random, "lambda": 1.0},
        is_random=is_random,
        needs_lines=pruning is by_rank,
        joins=None if is_random else _unless_rescaled,
    )


METHODS = {
    "linear": Method(geometry.linear, "member", _WEIGHT, {"normalize": True}, joins=_always),
    "passthrough": Method(geometry.passthrough, "member", {"scale": 1.0}, models=(1, 1), joins=_always),
    "slerp": Method(geometry.slerp, "needed", shared={"t": None}, models=(1, 1), joins=_always),
    "nuslerp": Method(
        geometry.nuslerp,
        "optional",
        _WEIGHT,
        {"nuslerp_flatten": True, "nuslerp_row_wise": False},
        (2, 2),
        joins=itemgetter("nuslerp_flatten"),
    ),
    "multislerp": Method(geometry.multislerp, "optional", _WEIGHT, {"normalize_weights": True}),
    "karcher": Method(geometry.karcher, "member", shared={"max_iter": 10, "tol": 1e-5}),
    "model_stock": Method(
        geometry.model_stock,
        "needed",
        shared={"filter_wise": False},
        models=(2, math.inf),
        joins=_unless_by_filter,
    ),
    "task_arithmetic": _pruned(None, elects=False, normalize=False),
    "ties": _pruned(top, elects=True, normalize=True),
    "dare_linear": _pruned(at_random, elects=False, normalize=False),
    "dare_ties": _pruned(at_random, elects=True, normalize=False),
    "breadcrumbs": _pruned(band, elects=False, normalize=False, gamma=0.01),
    "breadcrumbs_ties": _pruned(band, elects=True, normalize=False, gamma=0.01),
    "della_linear": _pruned(by_rank, elects=False, normalize=False, epsilon=0.15),
    "della": _pruned(by_rank, elects=True, normalize=True, epsilon=0.15),
    "sce": Method(task_vectors.sce, "needed", shared={"select_topk": 1.0}),
    "nearswap": Method(task_vectors.nearswap, "needed", shared={"t": None}, models=(1, 1), joins=_always),
    "arcee_fusion": Method(task_vectors.arcee_fusion, "needed", models=(1, 1), needs_lines=True),
    "ram": Method(task_vectors.ram, "needed", shared={"epsilon": 1e-5}, joins=_always),
}


def check(name: str, has_base: bool, each: Sequence[Settings], shared: Settings) -> None:
    """Raises ValueError unless the method can merge models that have these settings."""
    method = METHODS[name]
    least, most = method.models
    if method.base == "needed" and not has_base:
        raise ValueError(f"{name} needs a base")
    if not least <= len(each) <= most:
        wanted = f"{'' if least == most else 'at least '}{least} {'models' if least > 1 else 'model'}"
        raise ValueError(f"{name} takes {wanted}{' besides the base' if has_base else ''}, not {len(each)}")
    for settings in (shared, *each):
        for field, value in settings.items():
            _check_value(name, field, value)
        density, spread = settings.get("density", 1), settings.get("epsilon", 0)
        if 0 < density < 1 and not 0 < density - spread <= density + spread < 1:
            raise ValueError(f"density {density}, give or take epsilon {spread}, must be between 0 and 1")
    divides = shared.get("normalize_weights") or (name == "linear" and shared["normalize"])
    if divides and not sum(settings["weight"] for settings in each):
        raise ValueError(f"{name} divides by the sum of the weights, which is 0")


def _check_value(method: str, name: str, value: Any) -> None:
    if value is None:
        raise ValueError(f"{method} needs a value for {name}")
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"{name} must be finite, not {value}")
    if name == "density" and value > 1:
        raise ValueError(f"density is a share of at most 1, such as 0.5 with a point, but is {value}")
    if name in ("density", "gamma", "select_topk") and value < 0:
        raise ValueError(f"{name} must not be negative, but is {value}")
