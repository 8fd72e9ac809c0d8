"""Formats that are not read. They are known by sight, so that none is replaced or taken for damage."""

from collections.abc import Collection, Mapping
from typing import NoReturn

from bundle._core.errors import UnsupportedError
from bundle._formats.base import Format, Probe
from bundle._storage import Location

# Release 0.1's Lightning plug-in left this under a bundle's own name.
MARKER = b"This checkpoint is the tensor bundle beside it: this name plus .index, and its data files.\n"

_MARKS = {  # Where each format's mark lies, and what it is.
    "only a marker, without the bundle's .index and data files": (0, MARKER),
    "a GGUF file": (0, b"GGUF"),
    "a NumPy .npy file": (0, b"\x93NUMPY"),
    "a TensorFlow Lite file": (4, b"TFL3"),
    "a tar archive": (257, b"ustar"),
    "a gzip file": (0, b"\x1f\x8b\x08"),
}
_UNMARKED = {
    ".onnx": "an ONNX file",
    ".pb": "a TensorFlow graph",
    ".pkl": "a plain pickle",
}
_WEIGHT_SUFFIXES = (".gguf", ".tflite", ".onnx")


def _kind(probe: Probe) -> str | None:
    start = probe.start
    kinds = [kind for kind, (at, mark) in _MARKS.items() if start[at:].startswith(mark)]
    if not probe.file.is_lfs_pointer():
        kinds += [kind for suffix, kind in _UNMARKED.items() if probe.name.endswith(suffix)]
    if start[:1] == b"\x08" and start[2:3] in (b"\x12", b"\x3a") and 0 < start[1] < 32:  # Its first fields.
        kinds.append(_UNMARKED[".onnx"])
    if probe.members:
        kinds.append("a zip file, but not a PyTorch archive, an .npz or a .keras file")
    return next(iter(kinds), None)


def refuse(location: Location) -> NoReturn:
    raise UnsupportedError(f"{location} is {_kind(Probe(location))}, which is not read")


def _among(_: Location, names: list[str]) -> Mapping[str, Collection[str]]:
    return dict.fromkeys(sorted(name for name in names if name.endswith(_WEIGHT_SUFFIXES)), ())


FORMAT = Format(
    "foreign",
    f"{__name__}:refuse",
    lambda probe: _kind(probe) is not None,
    _among,
    (*_WEIGHT_SUFFIXES, *_UNMARKED, ".npy", ".pickle", ".tar", ".zip", ".gz", ".json", ".distcp"),
)
