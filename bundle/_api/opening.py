"""Reading goes by content."""

from typing import Any

from bundle._core.source import Source
from bundle._safetensors import reader as safetensors
from bundle._state.restore import restore
from bundle._storage import Location, Options, PathLike, resolve
from bundle._table import MAGIC
from bundle._tf import locate
from bundle._tf.reader import BundleReader
from bundle._tf.v1 import V1Reader

_LEGACY_TORCH_MAGIC = bytes.fromhex("6cfc9c46f9206aa85019")


def open(path: PathLike, *, storage_options: Options = None) -> Source:
    """A checkpoint of any format, as a read-only mapping of key to array that reads on demand."""
    location = resolve(path, storage_options)
    found = locate.find(location) or safetensors.find(location)
    if found is None:
        raise locate.not_found(location)
    return BundleReader(found) if (found + ".index").exists() else _open_file(found)


def load(
    path: PathLike,
    *,
    framework: str | None = None,
    into: Any = None,
    strict: bool = True,
    storage_options: Options = None,
) -> Any:
    """What was saved, verified.

    `framework` is "numpy", "torch", "jax" or "tensorflow". `into` is a template whose tensors are
    filled in place; unless `strict` is false, its keys must be exactly the saved ones.
    """
    with open(path, storage_options=storage_options) as source:
        return restore(source, framework, into, strict)


def _open_file(location: Location) -> Source:
    file = location.open()
    start = file.read(0, min(file.size, 64))
    is_legacy_torch = start.startswith(b"\x80") and _LEGACY_TORCH_MAGIC in start
    if safetensors.has_header(start):
        return safetensors.SafetensorsReader(location)
    if start.startswith(b"PK\x03\x04") or start[4:8] == b"PTMF" or is_legacy_torch:
        from bundle.pytorch._reader import TorchReader

        return TorchReader(location)
    if file.size >= len(MAGIC) and file.read(file.size - len(MAGIC), len(MAGIC)) == MAGIC:
        return V1Reader(location)
    if start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{"):
        return safetensors.SafetensorsReader(location)
    raise file.damaged(
        "it is damaged, or is not a bundle, a V1 checkpoint, a PyTorch file or a safetensors file"
    )
