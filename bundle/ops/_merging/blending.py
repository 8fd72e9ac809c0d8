"""What arithmetic over several checkpoints has in common: which tensors take part, and that they agree."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from bundle._checkpoint.load import Input, as_tensors
from bundle._checkpoint.run.names import numbers_in
from bundle._core import dtypes
from bundle._core.batching import collector_paused
from bundle._core.derived import Bulk, Derived, Operand, Origins, Recipe
from bundle._core.errors import BundleError
from bundle._core.reporting import bullets, listed
from bundle._core.roles import Role
from bundle._core.tensors import Context, TensorInfo, Tensors, info_of
from bundle._models.agreement import asset_risks, disagreements, tokenizer_risks
from bundle._models.companions import module_folders, origin
from bundle._models.files import stem_of
from bundle._models.model import Model
from bundle._models.names import is_recomputed
from bundle._state import tree as trees
from bundle._state.graph.variables import Variables
from bundle._state.record import OBJECT_GRAPH_KEY
from bundle._state.remap import remap
from bundle._storage import Options
from bundle.ops import _roles as roles
from bundle.ops._diff import unequal
from bundle.ops._hub import open_named


def open_each(sources: Iterable[Input], storage_options: Options) -> list[Tensors]:
    if isinstance(sources, str | os.PathLike | Mapping):
        raise TypeError("sources must be a list of checkpoints, not one checkpoint")
    return [open_named(source, storage_options) for source in sources]


def in_shell_order(inputs: Sequence[Tensors]) -> list[str]:
    """Describes inputs that a shell's pattern has sorted as 1, 10, 2."""
    names = [tensors.name for tensors in inputs]
    is_series = len({re.sub(r"\d+", "", name) for name in names}) == 1
    if is_series and names == sorted(names) != sorted(names, key=numbers_in):
        return [
            "order matters here, and the inputs are sorted as text, not by their numbers: "
            f"{listed(names, 20)}; list them in their order"
        ]
    return []


def blended(
    inputs: Sequence[Tensors],
    make_recipes: Callable[[Sequence[Tensors]], Callable[[str, TensorInfo], Recipe | Bulk]],
    verb: str,
    widened: bool,
    has_base: bool = False,
    risks: Sequence[str] = (),
    compares_files: bool = True,
) -> Derived:
    """The last input, with a recipe for each floating-point tensor. A base comes first, and gives the config.

    If `widened`, the inputs' dtypes may differ, and the result is in float64 for a cast to round once.
    """
    inputs = _without_redundant(inputs)
    last, risks = inputs[-1], list(risks)
    keys = [key for key in last.keys() if key != OBJECT_GRAPH_KEY]
    with collector_paused(len(keys)):
        infos = dict(zip(keys, last.infos(keys), strict=True))
        tables = roles.table_halves(infos)
        unshared = _expect_alike(inputs, infos, tables, verb, widened)
        counters = _counters_and_seeds(last, infos)
        copied = tables | unshared | counters | trees.python_numbers(last) | {OBJECT_GRAPH_KEY}
        if len(inputs) > 1:
            risks += _meaning_risks(inputs, infos, tables, copied - tables, verb)
        if len(inputs) > 1 and compares_files:
            risks += tokenizer_risks(inputs) + asset_risks(inputs)
            if has_base and Model(inputs[0]).config:
                risks += [found.description for found in disagreements(inputs[1:]) if found.is_in_labels]
            else:
                risks += [found.description for found in disagreements(inputs)]
    model = (inputs[0] if has_base and origin(inputs[0].context) else last).context
    # A score that the inputs differ in is not the result's.
    metrics = {
        name: score
        for name, score in last.context.metrics.items()
        if all(t.context.metrics.get(name) == score for t in inputs)
    }
    parts = {
        name: blended(of_module, make_recipes, verb, False, has_base)
        for name, of_module in _weights_of_modules(inputs, model).items()
    }
    risks += [reason for part in parts.values() for reason in part.traits.risks]
    context = replace(
        last.context, home=model.home, config=model.config, files={**model.files, **parts}, metrics=metrics
    )
    edit = _Blend(make_recipes(inputs), frozenset(copied), widened)
    return Derived(inputs, Origins.same(last), context, edit, risks=risks)


def _counters_and_seeds(tensors: Tensors, infos: Mapping[str, TensorInfo]) -> set[str]:
    variables = Variables(tensors)
    doubted = {*variables.known(), *(key for key, info in infos.items() if not info.shape or "seed" in key)}
    return {key for key in doubted if variables[key].role in (Role.COUNTER, Role.SEED)}


def _without_redundant(inputs: Sequence[Tensors]) -> Sequence[Tensors]:
    """Versions of transformers differ in whether they store a tied head, and buffers that they recompute."""

    def trimmed(tensors: Tensors) -> Tensors:
        model = Model(tensors)
        spare = {
            key
            for key in (tensors.keys() if model.config else ())
            if not all(key in other for other in inputs)
            if is_recomputed(key, tensors.info(key)) or model.is_spare_head(key)
        }
        return remap(tensors, lambda name: None if name in spare else name) if spare else tensors

    return list(map(trimmed, inputs))


def _weights_of_modules(inputs: Sequence[Tensors], model: Context) -> dict[str, list[Tensors]]:
    """Each input's tensors for each subfolder that a sentence-transformers model keeps weights in."""
    folder, homes = origin(model), [origin(tensors.context) for tensors in inputs]
    found: dict[str, list[Tensors]] = {}
    if folder and all(homes):
        for place in module_folders(folder):
            if names := sorted(filter(stem_of, (folder / place).names())):
                parts = [as_tensors(home / place / "") for home in homes if home]
                found |= {f"{place}/{name}": parts for name in names}
    return found


class _Blend:
    def __init__(
        self, recipe: Callable[[str, TensorInfo], Recipe | Bulk], copied: frozenset[str], widened: bool
    ) -> None:
        self._recipe, self._copied, self._widened = recipe, copied, widened

    def __call__(self, key: str, origin: Operand, info: TensorInfo) -> Recipe | Bulk | None:
        dtype = dtypes.BY_NAME[info.dtype_name]
        if dtype.family not in ("float", "complex") or key in self._copied:
            return None
        dtype = dtypes.BY_NAME["float64"] if self._widened and dtype.family == "float" else dtype
        made = self._recipe(
            key, info if dtype.name == info.dtype_name and not info.slices else info_of(dtype, info.shape)
        )
        if not info.slices:
            return made
        recipe = made.recipe(key, origin, info_of(made.dtype, info.shape)) if isinstance(made, Bulk) else made
        return recipe._replace(info=replace(recipe.info, slices=info.slices))


def _expect_alike(
    inputs: Sequence[Tensors], infos: dict[str, TensorInfo], tables: set[str], verb: str, widened: bool
) -> set[str]:
    """Returns the scalars that not every input has."""
    last, problems, unshared = inputs[-1], [], set()
    for tensors in inputs[:-1]:
        keys = [key for key in tensors.keys() if key != OBJECT_GRAPH_KEY]
        their_infos = dict(zip(keys, tensors.infos(keys), strict=True))
        for (one, ours), (other, theirs) in (
            ((tensors, their_infos), (last, infos)),
            ((last, infos), (tensors, their_infos)),
        ):
            only = ours.keys() - theirs.keys()
            unshared |= {key for key in only if not ours[key].shape}
            if only := only - unshared:
                problems.append(f"in {one.name} but not in {other.name}: {listed(sorted(only))}")
        if their_infos != infos:
            for key, info in their_infos.items():
                if (other_info := infos.get(key, info)) is info or key in tables:
                    continue
                are_floats = {dtypes.BY_NAME[i.dtype_name].family for i in (info, other_info)} == {"float"}
                if info.shape != other_info.shape or not (
                    info.dtype_name == other_info.dtype_name or (are_floats and widened)
                ):
                    first, second = (f"{i.dtype_name} {i.shape}" for i in (info, other_info))
                    advice = (
                        "; cast (--cast) gives them one dtype"
                        if are_floats and info.shape == other_info.shape
                        else ""
                    )
                    problems.append(
                        f"{key!r} is {first} in {tensors.name}, but {second} in {last.name}{advice}"
                    )
    if not problems and infos and unshared >= infos.keys():
        problems.append(f"no tensor of {last.name} is in all the others: {listed(sorted(unshared))}")
    if problems:
        heading = (
            f"the inputs cannot be {verb}; --exclude what they do not share, and fold any adapter first:"
        )
        raise BundleError(bullets(heading, problems))
    return unshared


def _meaning_risks(
    inputs: Sequence[Tensors], infos: dict[str, TensorInfo], tables: set[str], expected: set[str], verb: str
) -> list[str]:
    """Numbers can be combined by position only if what gives them their meaning is alike in all inputs."""
    last, quantized, factors = inputs[-1], set(roles.quantized(infos)), roles.lora_factors(infos)
    floats = {name for name, dtype in dtypes.BY_NAME.items() if dtype.family in ("float", "complex")}
    indices = {
        key
        for key, info in infos.items()
        if (info.dtype_name not in floats or key in tables) and not roles.is_bookkeeping(key, info)
    }
    compared, differing = sorted({*quantized, *indices, *factors} - expected), set()
    with suppress(BundleError, OSError):  # Damage is for whatever reads the result to report.
        differing = {key for tensors in inputs[:-1] if compared for key in unequal(tensors, last, compared)}
    reasons = {
        f"these weights are quantized, and their codes cannot be {verb}": quantized,
        f"these tensors differ between the inputs, and are indices or text that cannot be {verb}": indices
        - quantized,
        f"LoRA factors that are {verb} one by one give another update than their products would; fold each "
        "adapter into its base first": set(factors),
    }
    return [f"{why}: {listed(sorted(keys & differing))}" for why, keys in reasons.items() if keys & differing]
