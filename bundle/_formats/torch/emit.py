"""Emits pickles of protocol 2, in the few opcodes that both of torch's own unpicklers accept."""

import argparse
import math
import pickle
import struct
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from pathlib import Path, PurePath, PureWindowsPath
from typing import Any

from bundle._core import dtypes
from bundle._core.region import Shape
from bundle._core.tensors import TensorInfo
from bundle._formats.torch.dtypes import DTYPE_NAMES, STORAGES, TYPED_STORAGES
from bundle._formats.torch.values import DEVICE_TEXT
from bundle._formats.torch.views import row_major_strides
from bundle._frameworks.base import Named
from bundle._state.kinds import Leaf

MAX_INT_BITS = 8 * 255 - 1  # LONG4 is refused by torch.load(weights_only=True).


class Pickled(bytes):
    """Opcodes that already make one value."""


def document(value: Pickled) -> bytes:
    return pickle.PROTO + b"\x02" + value + pickle.STOP


def named(name: str) -> Pickled:
    module, _, attribute = name.rpartition(".")
    return Pickled(pickle.GLOBAL + f"{module}\n{attribute}\n".encode())


def call(name: str, *arguments: Any) -> Pickled:
    return Pickled(named(name) + emit(arguments) + pickle.REDUCE)


def instance(cls: str, attributes: Mapping[str, Any]) -> Pickled:
    return Pickled(named(cls) + pickle.EMPTY_TUPLE + pickle.NEWOBJ + emit(attributes) + pickle.BUILD)


def tensor(info: TensorInfo, number: int, for_script: bool, requires_grad: bool = False) -> Pickled:
    """A row-major tensor that is the whole of the record `data/<number>`."""
    before, after = _around_record(info.dtype_name, info.shape, for_script, requires_grad)
    return Pickled(before + _text(str(number)) + after)


@lru_cache(maxsize=4096)
def _around_record(name: str, shape: Shape, for_script: bool, requires_grad: bool) -> list[bytes]:
    if for_script or name in TYPED_STORAGES:
        version, cls, count, extra = 2, STORAGES[name], math.prod(shape), []
    else:
        count = math.prod(shape) * dtypes.BY_NAME[name].itemsize
        version, cls, extra = 3, "storage.UntypedStorage", [named(f"torch.{name}")]
    storage = Pickled(emit(("storage", named(f"torch.{cls}"), "RECORD", "cpu", count)) + pickle.BINPERSID)
    arguments = storage, 0, shape, row_major_strides(shape), requires_grad, OrderedDict(), *extra
    return call(f"torch._utils._rebuild_tensor_v{version}", *arguments).split(_text("RECORD"), 1)


def _text(value: str) -> bytes:
    data = value.encode(errors="surrogatepass")
    return pickle.BINUNICODE + struct.pack("<I", len(data)) + data


def _named_value(node: Named) -> Pickled:
    """Only names from a fixed set, since the value may come from a file."""
    if node.kind == "torch.dtype" and node.value in DTYPE_NAMES:
        return named(f"torch.{node.value}")
    if node.kind in ("torch.device", DEVICE_TEXT):
        return call("torch.device", node.value)
    return call("torch.Size", node.value) if node.kind == "torch.Size" else emit(node.value)


def emit(value: Any, other: Callable[[Any], Pickled] | None = None) -> Pickled:
    """`other` emits whatever is neither a plain value nor a container."""

    def marked(values: Iterable[Any], opcode: bytes) -> bytes:
        return b"".join([pickle.MARK, *map(visit, values), opcode])

    def visit(node: Any) -> bytes:
        if type(node) is Leaf and other:
            return other(node)
        match node:
            case str():
                return _text(node)
            case Pickled():
                return node
            case None | bool():
                return pickle.NONE if node is None else pickle.NEWTRUE if node else pickle.NEWFALSE
            case int() if -(1 << 31) <= node < 1 << 31:
                return pickle.BININT + struct.pack("<i", node)
            case int():  # libtorch takes exactly 8 bytes.
                size = max(8, (~node if node < 0 else node).bit_length() // 8 + 1)
                return pickle.LONG1 + bytes([size]) + node.to_bytes(size, "little", signed=True)
            case float():
                return pickle.BINFLOAT + struct.pack(">d", node)
            case complex():
                return call("builtins.complex", node.real, node.imag)
            case bytes():
                return call("_codecs.encode", node.decode("latin-1"), "latin1")
            case set() | frozenset():
                return call(
                    f"builtins.{'set' if isinstance(node, set) else 'frozenset'}", sorted(node, key=repr)
                )
            case PurePath():
                flavour = "PureWindowsPath" if isinstance(node, PureWindowsPath) else "PurePosixPath"
                return call(
                    f"pathlib.{type(Path()).__name__ if isinstance(node, Path) else flavour}", str(node)
                )
            case argparse.Namespace():
                return instance(
                    "argparse.Namespace", {name: Pickled(visit(v)) for name, v in vars(node).items()}
                )
            case Named():
                return _named_value(node)
            case tuple():
                return marked(node, pickle.TUPLE) if node else pickle.EMPTY_TUPLE
            case list():
                return pickle.EMPTY_LIST + marked(node, pickle.APPENDS)
            case Counter():
                return call("collections.Counter", Pickled(visit(dict(node))))
            case Mapping():
                empty = (
                    call("collections.OrderedDict") if isinstance(node, OrderedDict) else pickle.EMPTY_DICT
                )
                items = (
                    marked((part for pair in node.items() for part in pair), pickle.SETITEMS) if node else b""
                )
                metadata = getattr(node, "_metadata", None)
                return empty + items + (visit({"_metadata": metadata}) + pickle.BUILD if metadata else b"")
        assert other is not None
        return other(node)

    return Pickled(visit(value))
