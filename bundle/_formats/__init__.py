"""The formats, and telling them apart."""

from collections.abc import Iterator
from importlib import import_module

from bundle._core.errors import UnsupportedError
from bundle._formats.base import Format
from bundle._storage import Location

# In the order in which they are asked. Each is imported only then, as some are slow to import.
_FORMATS = ("bundle", "safetensors", "dcp", "tf_v1", "torch")

# Stands under a bundle's own name, for a tool that looks for a file there.
MARKER = b"This checkpoint is the tensor bundle beside it: this name plus .index, and its data files.\n"

# Sound files of formats that are not read: where their mark lies, and what it is.
_FOREIGN_MARKS = {
    "an HDF5 file, as Keras' .h5 weights are": (0, b"\x89HDF\r\n\x1a\n"),
    "only a marker, without the bundle's .index and data files": (0, MARKER),
    "a GGUF file": (0, b"GGUF"),
    "a NumPy .npy file": (0, b"\x93NUMPY"),
    "a TensorFlow Lite file": (4, b"TFL3"),
    "a tar archive": (257, b"ustar"),
    "a gzip file": (0, b"\x1f\x8b\x08"),
}
_FOREIGN_SUFFIXES = {
    ".onnx": "an ONNX file",
    ".msgpack": "a Flax msgpack file",
    ".pb": "a TensorFlow graph",
    ".pkl": "a plain pickle",
}
FOREIGN_ENDINGS = (".h5", ".hdf5", ".keras", ".gguf", ".npy", ".npz", ".tflite", *_FOREIGN_SUFFIXES)


def formats() -> Iterator[Format]:
    return (import_module(f"bundle._formats.{module}.format").FORMAT for module in _FORMATS)


def named(name: str) -> Format:
    found = next((form for form in formats() if form.writer and form.name == name), None)
    if found is None:
        names = ", ".join(form.name for form in formats() if form.writer)
        raise ValueError(f"format must be one of {names}, not {name!r}")
    return found


def format_of(location: Location) -> Format:
    """By the file's content."""
    file = location.open()
    start = file.read(0, min(file.size, 512))
    if found := next((form for form in formats() if form.recognises(file, start)), None):
        return found
    kinds = [kind for kind, (at, mark) in _FOREIGN_MARKS.items() if start[at:].startswith(mark)]
    if not file.is_lfs_pointer():
        kinds += [kind for suffix, kind in _FOREIGN_SUFFIXES.items() if location.name.endswith(suffix)]
    if (
        start[:1] == b"\x08" and start[2:3] in (b"\x12", b"\x3a") and 0 < start[1] < 32
    ):  # Its first two fields.
        kinds.append(_FOREIGN_SUFFIXES[".onnx"])
    if kinds:
        raise UnsupportedError(f"{location} is {kinds[0]}, which is not read")
    raise file.damaged(
        "it is damaged, or is not a bundle, a V1 checkpoint, a PyTorch file or a safetensors file"
    )
