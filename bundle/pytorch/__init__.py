"""PyTorch's archives, read and written with neither torch nor libtorch."""

from bundle.pytorch._code import Code, methods
from bundle.pytorch._output_archive import OutputArchive
from bundle.pytorch._signatures import ArgumentDef
from bundle.pytorch._stream_reader import PyTorchStreamReader

__all__ = ["ArgumentDef", "Code", "OutputArchive", "PyTorchStreamReader", "methods"]
