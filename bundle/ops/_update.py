"""Replaces, resizes and adds tensors."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from bundle._checkpoint.load import Input, as_tensors
from bundle._core import dtypes
from bundle._core.derived import Derived, Origins
from bundle._core.finite import finiteness_of
from bundle._core.floats import converted
from bundle._core.reporting import listed
from bundle._core.roles import OF_MODEL, Role
from bundle._core.source import Source
from bundle._core.tensors import TensorInfo, Tensors
from bundle._state import record
from bundle._state.graph.completion import with_nodes
from bundle._state.graph.variables import Variables
from bundle._state.memory import MemoryTensors, describe, to_array
from bundle._state.names import GRAPH_ENDING, plain_values
from bundle._state.record import ATTRIBUTES, OBJECT_GRAPH_KEY, RECORD_KEY
from bundle._storage import Options
from bundle.ops._partition import row_slices


def update(source: Input, tensors: Mapping[str, Any], *, storage_options: Options = None) -> Source:
    """Replace or add tensors. A TensorFlow variable goes by its key, any of its paths, or its own name."""
    old = as_tensors(source, storage_options)
    variables, arrays, infos = Variables(old), dict[str, Any](), dict[str, TensorInfo]()
    for key, tensor in zip(_keys_for(list(tensors), old, variables), tensors.values(), strict=True):
        if key in arrays:
            raise ValueError(f"the variable {key!r} is given twice, under two names")
        (was,) = old.find([key])
        arrays[key] = _in_old_dtype(to_array(key, tensor)[1], was)
        infos[key] = _in_old_slices(describe(key, arrays[key]), was)
    new, keys = MemoryTensors(arrays, None, infos), list(dict.fromkeys([*old.keys(), *arrays]))
    tree = old.context.tree and record.reconcile(old.context.tree.root, keys, "the updated checkpoint")
    origins = Origins(old, dict(zip(keys, keys, strict=True)), dict.fromkeys(arrays, new))
    risks = _stale_slots(old, variables, infos)
    result = Derived([new, old], origins, replace(old.context, tree=tree), risks=risks)
    return Source(with_nodes(result, [variables.graph], arrays) if variables.graph else result)


def _keys_for(names: list[str], old: Tensors, variables: Variables) -> list[str]:
    by_path, by_name = dict[str, str](), defaultdict[str, list[str]](list)
    for key in variables.known():
        by_path |= dict.fromkeys(variables.paths(key), key)
        by_name[variables.name(key)].append(key)
    keys, plain = [], plain_values(old)
    for name in names:
        if not isinstance(name, str) or name in ("", RECORD_KEY, OBJECT_GRAPH_KEY) or name in plain:
            raise ValueError(f"{name!r} cannot be the key of a tensor in {old.name}")
        found = name if name in old else by_path.get(name) or by_path.get(name + GRAPH_ENDING)
        if not found and len(by_name[name]) > 1:
            raise ValueError(f"several variables are called {name!r}; give one of {listed(by_name[name])}")
        new = name + GRAPH_ENDING if variables.graph and ATTRIBUTES not in name else name
        keys.append(found or next(iter(by_name[name]), new))
    return keys


def _in_old_dtype(array: Any, was: TensorInfo | None) -> Any:
    """NumPy makes float64 and int64 unasked, and the program that restores the tensor needs its own dtype."""
    family = was and dtypes.BY_NAME[was.dtype_name].family
    if was and array.dtype.name == "float64" and family == "float":
        narrow = converted(array, was.dtype)
        return narrow if finiteness_of(narrow) == finiteness_of(array) else array
    if was and array.dtype.name == "int64" and family in ("integer", "float"):
        return narrow if ((narrow := array.astype(was.dtype)) == array).all() else array
    return array


def _in_old_slices(info: TensorInfo, was: TensorInfo | None) -> TensorInfo:
    if not (was and was.slices and info.shape):
        return info
    return replace(
        info, slices=was.slices if was.shape == info.shape else row_slices(info.shape, len(was.slices))
    )


def _stale_slots(old: Tensors, variables: Variables, infos: Mapping[str, TensorInfo]) -> list[str]:
    resized = [key for key in infos if key in old and old.info(key).shape != infos[key].shape]
    others = [variable for variable in (variables.all() if resized else ()) if variable.key not in infos]
    shapes = {old.info(variable.key).shape for variable in others if variable.role in OF_MODEL}
    reasons = []
    for key in (key for key in resized if variables[key].role in OF_MODEL):
        marks, shape = {key.removesuffix(GRAPH_ENDING), variables.name(key)} - {""}, old.info(key).shape
        slots = [
            slot.key
            for slot in others
            if slot.role == Role.SLOT and old.info(slot.key).shape == shape
            if shape not in shapes or _is_named_after(f"{slot.key} {slot.name}", marks)
        ]
        if slots:
            reasons.append(
                f"{key!r} is resized, but its optimizer's slots {listed(slots)} are not; update those too, "
                "or strip the optimizer first"
            )
    return reasons


def _is_named_after(text: str, marks: Collection[str]) -> bool:
    return any(mark.replace("/", "_") in text.replace("/", "_") for mark in marks)
