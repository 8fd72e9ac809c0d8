"""Keras' vocabularies and bins. They are no variables, but the weights depend on them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from bundle._core.tensors import Tensors
from bundle._formats.bundle.table import varint
from bundle._frameworks.base import LEARNED_KEY
from bundle._models import companions
from bundle._models.files import GRAPH
from bundle._state import tree as trees

_SPECIAL = ("", "[UNK]", 0, -1)  # Keras puts these first, and keeps them out of its table.
_STRING_VALUE = b"\x42"  # The tag of a TensorProto's strings.


def learned_in(node: Any) -> Iterator[Sequence[Any]]:
    """Each vocabulary and each list of bin boundaries in a tree."""
    for key, child in trees.children(node) or ():
        if key == LEARNED_KEY and isinstance(child, Mapping):
            for layer in filter(None, child.values()):
                yield layer.get("vocabulary") or layer.get("bin_boundaries")
        else:
            yield from learned_in(child)


def saved_lists(tensors: Tensors) -> list[Sequence[Any]]:
    return list(learned_in(tensors.context.tree.root)) if tensors.context.tree else []


def lacked_by(template: Tensors, source: Tensors) -> list[Sequence[Any]]:
    """The source's lists that the template does not have. An export holds them as constants or as assets."""
    wanted, home = saved_lists(source), template.context.home
    if not (wanted and home and (folder := companions.saved_model_of(home))):
        known = saved_lists(template)
        return [values for values in wanted if known and values not in known]
    files = [
        (folder / name).open() for name in companions.found_in(folder, True) if name == GRAPH or "/" in name
    ]
    contents = [file.read(0, file.size) for file in files]
    return [
        values for values in wanted if not any(form in data for form in _forms(values) for data in contents)
    ]


def _forms(values: Sequence[Any]) -> Iterator[bytes]:
    if isinstance(values[0], float):
        yield np.array(values, "<f4").tobytes()
        return
    start = next((at for at, value in enumerate(values) if value not in _SPECIAL), 0)
    words = [str(value).encode() for value in values[start:]]
    yield from (ending.join(words) for ending in (b"\n", b"\r\n"))
    if isinstance(values[-1], int):
        yield np.array(values[start:], "<i8").tobytes()
    else:
        yield b"".join(_STRING_VALUE + varint.encode(len(word)) + word for word in words)
