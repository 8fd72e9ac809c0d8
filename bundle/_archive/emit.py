"""Emits pickles of protocol 2, in the few opcodes that both of torch's own unpicklers accept."""

import pickle
import struct
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from bundle._archive.dtypes import STORAGES, TYPED_STORAGES
from bundle._archive.views import row_major_strides
from bundle._core import dtypes
from bundle._core.source import TensorInfo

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
    name = info.dtype_name
    if for_script or name in TYPED_STORAGES:
        version, cls, count, extra = 2, STORAGES[name], info.nbytes // dtypes.BY_NAME[name].itemsize, []
    else:
        version, cls, count, extra = 3, "storage.UntypedStorage", info.nbytes, [named(f"torch.{name}")]
    storage = Pickled(emit(("storage", named(f"torch.{cls}"), str(number), "cpu", count)) + pickle.BINPERSID)
    arguments = storage, 0, info.shape, row_major_strides(info.shape), requires_grad, OrderedDict(), *extra
    return call(f"torch._utils._rebuild_tensor_v{version}", *arguments)


def emit(value: Any, other: Callable[[Any], Pickled] | None = None) -> Pickled:
    """`other` emits whatever is neither a plain value nor a container."""

    def marked(values: Iterable[Any], opcode: bytes) -> bytes:
        return b"".join([pickle.MARK, *map(visit, values), opcode])

    def visit(node: Any) -> bytes:
        match node:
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
            case str():
                data = node.encode(errors="surrogatepass")
                return pickle.BINUNICODE + struct.pack("<I", len(data)) + data
            case bytes():
                return call("_codecs.encode", node.decode("latin-1"), "latin1")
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
