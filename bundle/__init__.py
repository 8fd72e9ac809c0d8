"""Write, read and merge TensorFlow's tensor bundles, with no TensorFlow installed."""

import importlib as _importlib
import typing as _typing

from bundle._api.opening import load, open
from bundle._api.saving import save
from bundle._core.errors import BundleError, CorruptError, SliceError, TensorNotFoundError, UnsupportedError
from bundle._core.reporting import Notice
from bundle._core.source import Source, TensorInfo
from bundle._tf.merge import merge
from bundle._tf.reader import BundleReader
from bundle._tf.writer import BundleWriter
from bundle._training.manager import CheckpointManager

__all__ = [
    "BundleError",
    "BundleReader",
    "BundleWriter",
    "CheckpointManager",
    "CorruptError",
    "Notice",
    "SliceError",
    "Source",
    "TensorInfo",
    "TensorNotFoundError",
    "UnsupportedError",
    "load",
    "merge",
    "open",
    "save",
]

if _typing.TYPE_CHECKING:
    from bundle import dcp as dcp
    from bundle import ops as ops
    from bundle import pytorch as pytorch
else:

    def __getattr__(name):
        # On first use: dcp needs torch, and the other two would slow every start.
        if name not in ("dcp", "ops", "pytorch"):
            raise AttributeError(f"module 'bundle' has no attribute {name!r}")
        return _importlib.import_module(f"bundle.{name}")
