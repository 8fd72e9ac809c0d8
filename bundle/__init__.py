"""Write, read and merge TensorFlow's tensor bundles, with no TensorFlow installed."""

import importlib as _importlib
import typing as _typing

# First: NumPy can take a fifth longer to import from the bottom of a deep chain of imports.
import numpy as _numpy  # noqa: F401

from bundle._checkpoint.load import BundleReader, load, open
from bundle._core.errors import (
    BundleError,
    CorruptError,
    MismatchError,
    SliceError,
    TensorNotFoundError,
    UnsupportedError,
)
from bundle._core.reporting import Notice
from bundle._core.source import Source
from bundle._core.tensors import TensorInfo

__all__ = [
    "BundleError",
    "BundleReader",
    "BundleWriter",
    "CheckpointManager",
    "CorruptError",
    "MismatchError",
    "Notice",
    "PerRank",
    "RandomStates",
    "SliceError",
    "Source",
    "TensorInfo",
    "TensorNotFoundError",
    "UnsupportedError",
    "load",
    "merge",
    "open",
    "save",
    "warm_start",
]

# Imported on first use: some need their frameworks, and the rest would slow a command that only reads.
_LAZY_MODULES = ("dcp", "keras", "lightning", "ops", "pytorch", "transformers")
_LAZY_NAMES = {
    "BundleWriter": "_checkpoint.bundle_writer",
    "CheckpointManager": "_training.manager",
    "PerRank": "_state.ranked",
    "RandomStates": "_state.ranked",
    "merge": "ops._merging.merge",
    "save": "_checkpoint.save",
    "warm_start": "ops._warm_start",
}

if _typing.TYPE_CHECKING:
    from bundle import dcp as dcp
    from bundle import keras as keras
    from bundle import lightning as lightning
    from bundle import ops as ops
    from bundle import pytorch as pytorch
    from bundle import transformers as transformers
    from bundle._checkpoint.bundle_writer import BundleWriter
    from bundle._checkpoint.save import save
    from bundle._state.ranked import PerRank, RandomStates
    from bundle._training.manager import CheckpointManager
    from bundle.ops._merging.merge import merge
    from bundle.ops._warm_start import warm_start
else:

    def __getattr__(name):
        if name in _LAZY_MODULES:
            return _importlib.import_module(f"bundle.{name}")
        if name in _LAZY_NAMES:
            return getattr(_importlib.import_module(f"bundle.{_LAZY_NAMES[name]}"), name)
        raise AttributeError(f"module 'bundle' has no attribute {name!r}")

    def __dir__():
        return [*__all__, "ops", "pytorch"]
