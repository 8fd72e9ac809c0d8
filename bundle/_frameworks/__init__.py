"""Tensors of NumPy, torch, JAX and TensorFlow. A framework is imported only when it is asked for."""

import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from bundle._core.dtypes import Array
from bundle._frameworks.base import Adapter, Shard

__all__ = ["FRAMEWORKS", "Adapter", "Shard", "adapter", "adapter_for", "convert", "is_installed"]

FRAMEWORKS = ("numpy", "torch", "jax", "tensorflow")


@cache
def adapter(framework: str) -> Adapter:
    found: Adapter = import_module(f"bundle._frameworks.for_{framework}").ADAPTER
    return found


@cache
def is_installed(framework: str) -> bool:
    return sys.modules.get(framework) is not None or find_spec(framework) is not None


def adapter_for(value: object) -> Adapter | None:
    """None unless `value` is a tensor."""
    if isinstance(value, np.ndarray | np.generic):
        return adapter("numpy")
    for framework in (*FRAMEWORKS[1:], "keras"):
        if sys.modules.get(framework) is not None and adapter(framework).owns(value):
            return adapter(framework)
    return None


def convert(array: Array, kind: str) -> Any:
    """A tensor of `kind`: a framework's name, optionally with a colon and that adapter's own detail."""
    framework, _, detail = kind.partition(":")
    if framework not in FRAMEWORKS or not is_installed(framework):
        return array
    return adapter(framework).from_numpy(array, detail)
