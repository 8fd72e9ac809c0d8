"""A merge with the same settings for every tensor, which is a short way to write a recipe."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bundle._checkpoint.load import Input
from bundle._core import dtypes
from bundle._core.batching import SMALL
from bundle._core.derived import Bulk, Operand, Recipe
from bundle._core.dtypes import Array, DType
from bundle._core.finite import runs_not_finite
from bundle._core.floats import converted
from bundle._core.region import Shape
from bundle._core.reporting import unknown
from bundle._core.source import Source
from bundle._core.tensors import TensorInfo, Tensors, info_of
from bundle._storage import Options
from bundle.ops._hub import open_named
from bundle.ops._merging import methods
from bundle.ops._merging.blending import blended, in_shell_order, open_each
from bundle.ops._merging.engine import Job, Settings, Term
from bundle.ops._merging.methods import METHODS

_PARAMETERS = {
    "weights": ("weight",),
    "density": ("density", "select_topk"),
    "t": ("t",),
    "scale": ("lambda", "scale"),
}


class Choice(NamedTuple):
    """How one tensor is merged."""

    each: Sequence[Settings]  # For each input that is not the origin of differences.
    shared: Settings
    dtype_name: str | None = None  # For a recipe, the result's. It is then computed as mergekit would.


@dataclass
class Merging:
    """Makes each tensor's recipe. If there is an origin of differences, it is the first input."""

    method: str
    choices: Mapping[str, Choice]
    usual: Choice  # For any other tensor.
    seed: int
    inputs: Sequence[Tensors]
    _last: dict[str, Recipe] = field(default_factory=dict)  # So that a tensor's regions share its passes.

    _bulks: dict[tuple[int, str], "_Merged"] = field(default_factory=dict)  # By a choice's id and a dtype.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_bulks": {}}

    def __call__(self, key: str, info: TensorInfo) -> Recipe | Bulk:
        choice = self.choices.get(key, self.usual)
        if info.nbytes <= SMALL and (bulk := self._bulks.get((id(choice), info.dtype_name))):
            return bulk
        method, dtype = METHODS[self.method], dtypes.BY_NAME[choice.dtype_name or info.dtype_name]
        is_copy = self.method == "passthrough" and choice.each[0]["scale"] == 1
        can_join = method.joins and method.joins(choice.shared) and not is_copy and dtype.family == "float"
        if not (can_join and info.nbytes <= SMALL and dtypes.BY_NAME[info.dtype_name].itemsize > 1):
            return self.recipe(key, info_of(dtype, info.shape), is_copy)
        bulk = self._bulks[id(choice), info.dtype_name] = _Merged(self, choice, dtype)
        return bulk

    def recipe(self, key: str, info: TensorInfo, is_copy: bool = False) -> Recipe:
        if (known := self._last.get(key)) is not None:
            return known
        if is_copy and self.inputs[-1].info(key) == info:
            return Recipe(info, [(self.inputs[-1], key)])
        choice = self.choices.get(key, self.usual)
        has_double = choice.dtype_name and any(
            tensors.info(key).dtype_name == "float64" for tensors in self.inputs
        )
        recipe = METHODS[self.method].recipe(self.job(key, info.shape, choice, bool(has_double)), info)
        self._last = {key: recipe}
        return recipe

    def job(self, key: str, shape: Shape, choice: Choice, has_double: bool) -> Job:
        each, shared, dtype_name = choice
        base, models = self.inputs[: -len(each)], self.inputs[-len(each) :]
        terms = [
            Term((model, key), settings, at)
            for at, (model, settings) in enumerate(zip(models, each, strict=True))
        ]
        if "lambda" in shared:  # A model of weight zero is left out, or an infinity in it would make a NaN.
            terms = [term for term in terms if term.settings["weight"]]
        dtype = np.float32 if dtype_name and not has_double else np.float64
        return Job(key, shape, (base[0], key) if base else None, terms, shared, dtype, self.seed)


class _Merged(Bulk):
    """The small tensors of one choice."""

    def __init__(self, merging: Merging, choice: Choice, dtype: DType) -> None:
        self._merging, self._choice, self.dtype = merging, choice, dtype
        self.inputs = [tensors for tensors, _ in merging.job("", (), choice, False).operands]
        self.identity = dtype, *(tuple(settings.items()) for settings in (choice.shared, *choice.each))

    def recipe(self, key: str, origin: Operand, info: TensorInfo) -> Recipe:
        return self._merging.recipe(key, info)

    def compute(self, arrays: Sequence[Array], starts: Array) -> tuple[Array, Array]:
        has_double = any(array.itemsize == 8 for array in arrays)
        job = self._merging.job("", arrays[0].shape, self._choice, has_double)
        wide = [converted(array, job.dtype) for array in arrays]
        job.starts, job.held = starts, dict(zip(job.operands, wide, strict=True))
        with np.errstate(all="ignore"):
            (block,) = job.scan()
            result = converted(
                METHODS[self._merging.method].prepare(job)(block).reshape(-1), self.dtype.numpy
            )
        return result, runs_not_finite(result, starts)


def combine(
    models: Iterable[Input],
    *,
    method: str,
    base: Input | None = None,
    weights: Sequence[float] | None = None,
    density: float | None = None,
    t: float | None = None,
    scale: float | None = None,
    seed: int | None = None,
    storage_options: Options = None,
) -> Source:
    """Merge models by any method. Whatever is not floating-point comes from the last."""
    inputs = open_each(models, storage_options)
    options: dict[str, Any] = {"weights": weights, "density": density, "t": t, "scale": scale, "seed": seed}
    return Source(
        combined(inputs, method, None if base is None else open_named(base, storage_options), **options)
    )


def combined(
    models: Sequence[Tensors], name: str, base: Tensors | None, widened: bool = False, **options: Any
) -> Tensors:
    if name not in METHODS:
        raise ValueError(unknown("method", name, METHODS))
    method, given = METHODS[name], {option: value for option, value in options.items() if value is not None}
    each, shared = {**method.each}, {**method.shared, **({"t": 0.5} if name == "slerp" else {})}
    unused = [option for option in given if {*each, *shared}.isdisjoint(_PARAMETERS.get(option, ()))]
    unused = [option for option in unused if option != "seed" or not method.is_random]
    if base is not None and (method.base == "member" or name == "slerp"):
        unused.append("base")
    if unused:
        raise ValueError(f"{name} does not use {', '.join(unused)}")
    if name == "slerp" and len(models) != 2:
        raise ValueError(f"slerp takes two models, not {len(models)}")
    inputs, others = [*([] if base is None else [base]), *models], models[name == "slerp" :]
    weights = list(map(float, given.pop("weights", [1] * len(others))))
    if len(weights) != len(others):
        raise ValueError(f"there are {len(weights)} weights for {len(others)} models")
    if name == "ties" and min(weights, default=0) < 0:
        raise ValueError(f"{name} takes no negative weight, since its division would cancel the sign")
    if not 0 < given.get("density", 1) <= 1:
        raise ValueError(f"density must be above 0 and at most 1, not {given['density']}")
    seed = operator.index(given.pop("seed", 0))
    for settings in (each, shared):
        settings |= {
            parameter: float(value)
            for option, value in given.items()
            for parameter in _PARAMETERS[option]
            if parameter in settings
        }
    choice = Choice([each | ({"weight": weight} if "weight" in each else {}) for weight in weights], shared)
    methods.check(name, len(inputs) > len(others), choice.each, shared)
    recipes: Callable[[Sequence[Tensors]], Merging] = partial(Merging, name, {}, choice, seed)
    risks = in_shell_order(models) if len(set(weights)) > 1 else []
    return blended(inputs, recipes, "combined", widened, has_base=base is not None, risks=risks)
