"""Bundles as the checkpoints of Lightning's Trainer. Importing this module imports Lightning."""

import importlib
import os
import sys
from importlib.util import find_spec
from typing import Any

from bundle._checkpoint.identify import has_index
from bundle._checkpoint.load import load
from bundle._checkpoint.save import save
from bundle._formats import MARKER
from bundle._formats.bundle.index import BundleFiles
from bundle._storage import Location, Options, PathLike, resolve
from bundle._storage.commit import replacing, stage

__all__ = ["CheckpointIO"]

# Lightning comes under two names, and a Trainer takes only its own package's plug-ins.
_IS_STANDALONE = not find_spec("lightning") or (
    "pytorch_lightning" in sys.modules and "lightning" not in sys.modules
)
_plugins: Any = importlib.import_module(
    "lightning_fabric.plugins" if _IS_STANDALONE else "lightning.fabric.plugins"
)


class CheckpointIO(_plugins.CheckpointIO):  # type: ignore[misc]
    """Saves the checkpoint `NAME.ckpt` as the bundle of that prefix.

    Lightning looks for a file of that very name, so a small one stands there to say where the bundle is.
    """

    def __init__(self, *, storage_options: Options = None) -> None:
        super().__init__()
        self._options = storage_options

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: PathLike, storage_options: Options = None
    ) -> None:
        prefix = resolve(path, storage_options or self._options)
        is_link = os.path.islink(prefix.path)  # As `save_last="link"` makes.
        if not is_link and not has_index(prefix) and prefix.exists() and not _is_marker(prefix):
            # An earlier run's file keeps its format.
            _plugins.TorchCheckpointIO().save_checkpoint(checkpoint, path)
            return
        if is_link:
            prefix.remove()
        save(prefix, checkpoint, format="bundle")
        with replacing(prefix, durable=True) as file:  # Again each time, as Lightning goes by its age.
            file.write_at(0, memoryview(MARKER))

    def load_checkpoint(
        self, path: PathLike, map_location: Any = None, weights_only: bool | None = None
    ) -> Any:
        location = resolve(path, self._options)
        if os.path.islink(location.path):
            location = resolve(os.path.realpath(location.path))
        if has_index(location) or _is_marker(location):
            return load(location + ".index")
        # Only torch can give back the classes in a file of Lightning's own.
        return _plugins.TorchCheckpointIO().load_checkpoint(path, weights_only=weights_only)

    def remove_checkpoint(self, path: PathLike) -> None:
        prefix = resolve(path, self._options)
        prefix.remove()
        with stage(prefix, True, BundleFiles) as staging:
            staging.exclusively(lambda: staging.remove((prefix + ".index").version()))


def _is_marker(file: Location) -> bool:
    return (
        file.exists()
        and (opened := file.open()).size == len(MARKER)
        and opened.read(0, opened.size) == MARKER
    )
