"""A plug-in that writes Lightning's own checkpoint files atomically, and checks them on loading.

Importing this module imports Lightning.
"""

import importlib
import os
import sys
from importlib.util import find_spec
from typing import Any

import fsspec
import torch

from bundle._checkpoint.identify import is_marker
from bundle._checkpoint.load import load
from bundle._core.errors import CorruptError
from bundle._formats.bundle.index import BundleFiles
from bundle._formats.torch import FORMAT as TORCH
from bundle._formats.torch.writer import write_archive
from bundle._models.withholding import StoragePickler
from bundle._state.memory import MemoryTensors
from bundle._storage import Location, Options, PathLike, resolve
from bundle._storage.commit import replacing, stage
from bundle._storage.stream import Stream

__all__ = ["CheckpointIO"]

# Lightning comes under two names, and a Trainer takes only its own package's plug-ins.
_IS_STANDALONE = not find_spec("lightning") or (
    "pytorch_lightning" in sys.modules and "lightning" not in sys.modules
)
_plugins: Any = importlib.import_module(
    "lightning_fabric.plugins" if _IS_STANDALONE else "lightning.fabric.plugins"
)


class CheckpointIO(_plugins.CheckpointIO):  # type: ignore[misc]
    """Release 0.1 wrote a bundle beside a small marker file. Such a checkpoint still loads."""

    def __init__(self, *, storage_options: Options = None) -> None:
        super().__init__()
        self._options = storage_options

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: PathLike, storage_options: Options = None
    ) -> None:
        target, pickler = resolve(path, storage_options or self._options), StoragePickler()
        pickler.dump(checkpoint)
        if os.path.islink(target.path):  # As `save_last="link"` makes.
            target.remove()
        with replacing(target, durable=True) as file:
            write_archive(
                file, pickler.stream.getvalue(), MemoryTensors(pickler.storages), list(pickler.storages)
            )
        _remove_bundle(target)

    def load_checkpoint(
        self, path: PathLike, map_location: Any = None, weights_only: bool | None = None
    ) -> Any:
        location = resolve(path, self._options)
        if not location.exists() or is_marker(location):
            return load(location)
        file = location.open()
        with TORCH.open(location) as tensors:
            keys, problems, _ = tensors.audit()
            if problems:
                raise CorruptError(problems[0])
            tensors.verify([(key, None, None) for key in keys])
        return torch.load(Stream(file), map_location=map_location or "cpu", weights_only=weights_only)

    def remove_checkpoint(self, path: PathLike) -> None:
        location = resolve(path, self._options)
        if location.storage.is_folder(location.path):  # A sharded strategy writes one, without the plug-in.
            filesystem, folder = fsspec.url_to_fs(str(location), **(self._options or {}))
            filesystem.rm(folder, recursive=True)
            return
        location.remove()
        _remove_bundle(location)


def _remove_bundle(prefix: Location) -> None:
    if version := (prefix + ".index").version():
        with stage(prefix, True, BundleFiles) as staging:
            staging.exclusively(lambda: staging.remove(version))
