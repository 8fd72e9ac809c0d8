"""Tells the formats other than a bundle apart, by content."""

from bundle._bundle import locate
from bundle._core.source import Source
from bundle._safetensors import reader as safetensors
from bundle._storage import Location
from bundle._table import MAGIC
from bundle._v1.reader import V1Reader

_LEGACY_TORCH_MAGIC = bytes.fromhex("6cfc9c46f9206aa85019")


def open_other(path: Location, found: Location | None) -> Source:
    """`found` is the file that TensorFlow's ways of naming lead to, if there is one."""
    location = found or safetensors.find(path)
    if location is None:
        raise locate.not_found(path)
    file = location.open()
    start = file.read(0, min(file.size, 64))
    is_legacy_torch = start.startswith(b"\x80") and _LEGACY_TORCH_MAGIC in start
    if safetensors.has_header(start):
        return safetensors.SafetensorsReader(location)
    if start.startswith(b"PK\x03\x04") or start[4:8] == b"PTMF" or is_legacy_torch:
        from bundle.pytorch._reader import TorchReader  # The slowest reader to import.

        return TorchReader(location)
    if file.size >= len(MAGIC) and file.read(file.size - len(MAGIC), len(MAGIC)) == MAGIC:
        return V1Reader(location)
    if start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{"):
        return safetensors.SafetensorsReader(location)
    raise file.damaged(
        "it is damaged, or is not a bundle, a V1 checkpoint, a PyTorch file or a safetensors file"
    )
