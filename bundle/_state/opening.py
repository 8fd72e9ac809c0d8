"""Turns whatever a caller gives as a state into tensors."""

import os
from collections.abc import Mapping
from typing import Any

from bundle._core.source import Source, inside
from bundle._core.tensors import Tensors
from bundle._state.capture import Captured
from bundle._state.memory import MemoryTensors, local_parts
from bundle._state.record import RECORD_KEY


def is_stored(state: Any) -> bool:
    """A source, or a dict of a reader's items. It may be lazy."""
    return isinstance(state, Source) or (
        isinstance(state, Mapping) and RECORD_KEY in state and bool(MemoryTensors.flat(state))
    )


def of_state(state: Any, object_graph: bool | None = False, step: int | None = None) -> Tensors:
    """With None for `object_graph`, it gets one if it holds TensorFlow's objects."""
    if isinstance(state, str | os.PathLike):
        raise TypeError(
            f"the state is the path {os.fspath(state)!r}; to copy that checkpoint, save `bundle.open(path)`"
        )
    captured = None
    tensors: Tensors | None = inside(state) if isinstance(state, Source) else MemoryTensors.flat(state)
    if tensors is None:
        captured = Captured(state, numbers_as_tensors=bool(object_graph))
        tensors = MemoryTensors.nested(captured, local_parts(captured.tensors))
    if not (object_graph or (object_graph is None and captured and captured.suits_graph)):
        return tensors
    from bundle._state.graph.graphing import with_object_graph

    return with_object_graph(tensors, captured.links if captured else {}, step)
