"""Tensors of NumPy, torch, JAX and TensorFlow. A framework is imported only when it is asked for."""

import sys
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from bundle._core.dtypes import Array
from bundle._frameworks.base import Adapter, LocalShard, Named

__all__ = [
    "FRAMEWORKS",
    "Adapter",
    "LocalShard",
    "adapter",
    "adapter_for",
    "adapters_for",
    "convert",
    "in_use",
    "is_installed",
    "revive",
]

FRAMEWORKS = ("numpy", "torch", "jax", "tensorflow")
_MAX_TYPES = 4096
_by_type: dict[type, Adapter | None] = {}


@cache
def adapter(framework: str) -> Adapter:
    found: Adapter = import_module(f"bundle._frameworks.for_{framework}").ADAPTER
    return found


@cache
def is_installed(framework: str) -> bool:
    return sys.modules.get(framework) is not None or find_spec(framework) is not None


def in_use() -> list[Adapter]:
    """Those of the frameworks that the caller has imported, the more particular first."""
    return [
        adapter(name)
        for name in ("numpy", "keras", "deepspeed", *FRAMEWORKS[1:])
        if sys.modules.get(name) is not None
    ]


def adapter_for(value: object) -> Adapter | None:
    """The adapter of the tensor's framework, or None if `value` is no tensor."""
    try:
        return _by_type[type(value)]
    except KeyError:
        if len(_by_type) > _MAX_TYPES:
            _by_type.clear()
        return _by_type.setdefault(type(value), next((a for a in in_use() if a.owns(value)), None))


def adapters_for(values: Sequence[object]) -> list[Adapter | None]:
    try:
        return list(map(_by_type.__getitem__, map(type, values)))
    except KeyError:
        return list(map(adapter_for, values))


def revive(named: Named, framework: str | None) -> Any:
    """As the framework's own object, unless that is not installed or another was asked for."""
    library = named.kind.partition(".")[0]
    is_wanted = library in FRAMEWORKS and framework in (None, library) and is_installed(library)
    return adapter(library).revive(named) if is_wanted else named.value


def convert(array: Array, kind: str) -> Any:
    """A tensor of `kind`: a framework's name, optionally with a colon and that adapter's own detail."""
    framework, _, detail = kind.partition(":")
    if framework not in FRAMEWORKS or not is_installed(framework):
        return array
    return adapter(framework).from_numpy(array, detail)
