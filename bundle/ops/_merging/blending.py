"""What arithmetic over several checkpoints has in common: which tensors take part, and that they agree."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from bundle._checkpoint.load import Input, as_tensors
from bundle._core import dtypes
from bundle._core.batching import collector_paused
from bundle._core.derived import Derived, Operand, Recipe
from bundle._core.errors import BundleError, UnsupportedError
from bundle._core.reporting import bullets, listed, notify
from bundle._core.tensors import TensorInfo, Tensors
from bundle._state import tree as trees
from bundle._state.capture import info_of
from bundle._state.names import plain_values
from bundle._state.record import OBJECT_GRAPH_KEY
from bundle._storage import Options
from bundle.ops import _roles as roles
from bundle.ops._diff import unequal


def open_each(sources: Iterable[Input], storage_options: Options) -> list[Tensors]:
    if isinstance(sources, str | os.PathLike | Mapping):
        raise TypeError("sources must be a list of checkpoints, not one checkpoint")
    return [as_tensors(source, storage_options) for source in sources]


def blended(
    inputs: Sequence[Tensors], recipe: Callable[[str, TensorInfo], Recipe], verb: str, widened: bool
) -> Derived:
    """The last input, with `recipe` for each floating-point tensor.

    If `widened`, the inputs' dtypes may differ, and the result is in float64 for a cast to round once.
    """
    last = inputs[-1]
    keys = [key for key in last.keys() if key != OBJECT_GRAPH_KEY]
    with collector_paused(len(keys)):
        infos = dict(zip(keys, last.infos(keys), strict=True))
        if packed := [
            key for key, info in infos.items() if dtypes.BY_NAME[info.dtype_name].family == "packed"
        ]:
            raise UnsupportedError(
                f"{last.name}: tensors of a packed dtype cannot be {verb}: {listed(packed)}"
            )
        tables = roles.table_halves(infos)
        unshared = _expect_alike(inputs, infos, tables, verb, widened)
        counters = {key for key, info in infos.items() if not info.shape and roles.is_counter(key, info)}
        copied = tables | unshared | counters | trees.python_numbers(last) | {OBJECT_GRAPH_KEY}
        if len(inputs) > 1:
            _warn(inputs, infos, tables, copied - tables, verb)
    return Derived.of(last, _Blend(recipe, frozenset(copied), widened), inputs[:-1])


class _Blend:
    def __init__(
        self, recipe: Callable[[str, TensorInfo], Recipe], copied: frozenset[str], widened: bool
    ) -> None:
        self._recipe, self._copied, self._widened = recipe, copied, widened

    def __call__(self, key: str, _: Operand, info: TensorInfo) -> Recipe | None:
        dtype = dtypes.BY_NAME[info.dtype_name]
        if dtype.family not in ("float", "complex") or key in self._copied:
            return None
        if self._widened and dtype.family == "float":
            return self._recipe(key, info_of(dtypes.BY_NAME["float64"], info.shape))
        return self._recipe(key, replace(info, slices=()) if info.slices else info)


def _expect_alike(
    inputs: Sequence[Tensors], infos: dict[str, TensorInfo], tables: set[str], verb: str, widened: bool
) -> set[str]:
    """Returns the scalars that not every input has."""
    last, problems, unshared = inputs[-1], [], set()
    values = plain_values(last).keys()
    partial_values: set[str] = set()
    for tensors in inputs[:-1]:
        keys = [key for key in tensors.keys() if key != OBJECT_GRAPH_KEY]
        own = dict(zip(keys, tensors.infos(keys), strict=True))
        for (one, ours), (other, theirs) in (
            ((tensors, own), (last, infos)),
            ((last, infos), (tensors, own)),
        ):
            only = ours.keys() - theirs.keys()
            unshared |= {key for key in only if not ours[key].shape}
            if only := only - unshared:
                problems.append(f"in {one.name} but not in {other.name}: {listed(sorted(only))}")
        for key, info in own.items() if own != infos else ():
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
                problems.append(f"{key!r} is {first} in {tensors.name}, but {second} in {last.name}{advice}")
        partial_values |= values ^ plain_values(tensors).keys()
    if not problems and infos and unshared >= infos.keys():
        problems.append(f"no tensor of {last.name} is in all the others: {listed(sorted(unshared))}")
    if problems:
        raise BundleError(bullets(f"the inputs cannot be {verb}:", problems))
    if names := sorted(unshared | partial_values):
        notify(f"only some inputs hold these, so the result has them as {last.name} does: {listed(names)}")
    return unshared


def _warn(
    inputs: Sequence[Tensors], infos: dict[str, TensorInfo], tables: set[str], expected: set[str], verb: str
) -> None:
    last = inputs[-1]
    if quantized := roles.quantized(infos):
        notify(
            f"these weights are quantized, and are {verb} apart from their scales, which spoils them: "
            f"{listed(quantized)}"
        )
    if factors := roles.lora_factors(infos):
        notify(
            f"LoRA factors are {verb} one by one, which is not the same as for their products; fold each "
            f"adapter "
            f"into its base first: {listed(factors, 4)}"
        )
    # An integer scalar is a counter, which is meant to differ.
    copied = [
        key
        for key, info in infos.items()
        if (family := dtypes.BY_NAME[info.dtype_name].family) not in ("float", "complex") or key in tables
        if (info.shape or family == "bytes") and key not in expected
    ]
    with suppress(BundleError, OSError):  # Damage is for whatever reads the result to report.
        if differing := sorted({key for tensors in inputs[:-1] for key in unequal(tensors, last, copied)}):
            notify(
                f"these differ between the inputs but cannot be {verb}, and come from {last.name}: "
                f"{listed(differing)}"
            )
