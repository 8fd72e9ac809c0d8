"""Writes the parsed form of an unknown object back as a pickle, without ever making the object."""

import pickle
import struct
from collections.abc import Mapping
from typing import Any

from bundle._formats.torch.emit import MAX_INT_BITS, Pickled, emit
from bundle._formats.torch.unpickle import PERSISTENT, Call, Global


class Uncarriable(Exception):
    """It refers to stored bytes that are not those of a tensor which was read."""


class Carrier:
    """For one file, in which objects may refer to each other, and to themselves."""

    def __init__(self) -> None:
        self._memo: dict[int, int] = {}

    def pickled(self, node: Any, tensors: Mapping[int, Pickled]) -> Pickled:
        """`tensors` has the new pickle of each tensor inside it, by the `id` of its call."""
        parts: list[bytes] = []
        try:
            self._add(node, tensors, parts)
        except RecursionError:
            raise Uncarriable from None
        return Pickled(b"".join(parts))

    def _add(self, node: Any, tensors: Mapping[int, Pickled], parts: list[bytes]) -> None:
        def add(*values: Any) -> None:
            for value in values:
                self._add(value, tensors, parts)

        def marked(values: Any, opcode: bytes) -> None:
            parts.append(pickle.MARK)
            add(*values)
            parts.append(opcode)

        if id(node) in self._memo:
            parts.append(pickle.LONG_BINGET + struct.pack("<I", self._memo[id(node)]))
        elif id(node) in tensors:
            parts += [tensors[id(node)], self._remembered(node)]
        elif isinstance(node, Global):
            parts.append(_global(*node.spelling))
        elif isinstance(node, tuple):
            marked(node, pickle.TUPLE)
            parts.append(self._remembered(node))
        elif isinstance(node, list):
            parts += [pickle.EMPTY_LIST, self._remembered(node)]
            marked(node, pickle.APPENDS)
        elif isinstance(node, Call):
            if node.name == PERSISTENT:
                raise Uncarriable
            if node.opcode == "OBJ":
                marked((node.maker, *node.arguments), pickle.OBJ)
            else:
                if node.maker is not None:
                    add(node.maker, node.arguments, *([node.keywords] if node.opcode == "NEWOBJ_EX" else []))
                parts.append(getattr(pickle, node.opcode))
            parts.append(self._remembered(node))
            if node.items:
                marked(node.items, getattr(pickle, node.adder))
            if node.has_state:
                add(node.state)
                parts.append(pickle.BUILD)
        elif isinstance(node, int) and node.bit_length() > MAX_INT_BITS:
            raise Uncarriable
        else:
            parts += [
                emit(node),
                self._remembered(node) if isinstance(node, str | bytes) and len(node) > 16 else b"",
            ]

    def _remembered(self, node: Any) -> bytes:
        return pickle.LONG_BINPUT + struct.pack("<I", self._memo.setdefault(id(node), len(self._memo)))


def _global(module: str, name: str) -> bytes:
    if "." not in name and (module + name).isprintable():
        return pickle.GLOBAL + f"{module}\n{name}\n".encode()
    # Only protocol 4 finds a nested class.
    return pickle.PROTO + b"\4" + emit(module) + emit(name) + pickle.STACK_GLOBAL + pickle.PROTO + b"\2"
