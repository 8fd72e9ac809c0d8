"""From a caller's state to a tree and its tensors."""

import copy
import re
import sys
from collections.abc import Hashable
from dataclasses import replace
from operator import itemgetter
from typing import Any

import numpy as np

from bundle._core.batching import collector_paused
from bundle._core.errors import UnsupportedTypeError
from bundle._core.region import MAX_RANK
from bundle._core.roles import Role
from bundle._core.tensors import TensorInfo, info_of
from bundle._frameworks import Adapter, adapter, adapter_for, in_use
from bundle._frameworks.base import Links, Live, Named
from bundle._state import ranked
from bundle._state import tree as trees
from bundle._state.kinds import MAX_FIELDS, Kind, Unread, kind_of
from bundle._state.live import live_for
from bundle._state.record import RECORD_KEY
from bundle._state.tree import BYTES, MAX_DEPTH, NUMBER, PLAIN, KeyMaker, Leaf, Path, where

BUFFER_NAME = re.compile(r"(running_mean|running_var|num_batches_tracked)$|(^|[/.])batch_stats[/.]")
_MANY = 16
_LARGE_BYTES = 1 << 20
_NUMPY_TEXT = frozenset([np.str_, np.bytes_])


def named_value(node: Any) -> Named | None:
    if type(node).__module__ == "builtins":
        return None
    return next(filter(None, (found.named(node) for found in in_use())), None)


def _attributes(container: Any) -> list[str]:
    """Those that are state of its own, and not another view of its items."""
    keys = container if isinstance(container, dict) else ()
    attributes = getattr(container, "__dict__", {}).items()
    return [
        name
        for name, value in attributes
        if not (name in keys or name[0] == "_" or value is None or callable(value))
    ]


class Captured:
    def __init__(
        self, state: Any, numbers_as_tensors: bool = False, at: Path = (), is_staged: bool = False
    ) -> None:
        self.stage_marks: dict[Path, Hashable] = {}
        self._is_staged = is_staged
        self.tensors: dict[str, Any] = {}
        self.infos: dict[str, TensorInfo] = {}
        self.variables: dict[str, tuple[str, str]] = {}  # See `Context.variables`.
        self._roles: dict[int, Role] = {}
        self.links: dict[Path, Links] = {}
        self.ranked: set[Path] = set()  # The paths of what is kept for each rank.
        self._buffers: set[Path] = set()
        self._state, self._is_joint = state, (ranked.place.get() or ranked.RankInJob()).size > 1
        self._numbers_as_tensors = numbers_as_tensors
        self._make_key = KeyMaker(reserved=[RECORD_KEY])
        self._ancestors: set[int] = set()
        with collector_paused(len(state) if isinstance(state, dict) else 0):
            self.root = self._visit(state, at)
        ranks = {number: rank for rank, number in enumerate(self._roles)}
        in_order = sorted(self.variables, key=lambda key: ranks.get(id(self.tensors[key]), len(ranks)))
        self.variables = {key: self.variables[key] for key in in_order}

    @property
    def suits_graph(self) -> bool:
        """Whether it holds TensorFlow's own objects, under names at its top."""
        tensorflow = sys.modules.get("tensorflow")
        trackable = tensorflow.__internal__.tracking.Trackable if tensorflow and self.variables else ()
        are_variables = (isinstance(self.tensors[key], trackable) for key in self.variables)
        return isinstance(self.root, dict) and bool(self.tensors) and (bool(self.links) or any(are_variables))

    def buffers(self) -> set[str]:
        """The keys of a model's buffers: by the module's word, or else by their names."""
        leaves = ((path, leaf.key) for path, leaf in trees.terminals(self.root) if type(leaf) is Leaf)
        return {key for path, key in leaves if path in self._buffers or BUFFER_NAME.search(key)}

    def _leaf(self, path: Path, tensor: Any, found: Adapter, kind: str | None = None) -> Leaf:
        try:
            info, kind = info_of(*found.describe(tensor)), kind or found.kind(tensor)
        except UnsupportedTypeError as error:
            raise UnsupportedTypeError(f"cannot save {where(path)}: {error}") from None
        if len(info.shape) > MAX_RANK:
            raise ValueError(f"cannot save {where(path)}: it has more than {MAX_RANK} axes")
        key = self._make_key(path)
        if slices := found.slices(tensor):
            info = replace(info, slices=slices)
        if label := found.label(tensor):
            self.variables[key] = label[0], self._roles.get(id(tensor), label[1])
        self.tensors[key], self.infos[key] = tensor, info
        return tuple.__new__(Leaf, (key, kind))  # Several times as fast as its own constructor.

    def _visit(self, node: Any, path: Path) -> Any:
        if len(path) > MAX_DEPTH:
            raise ValueError(f"{where(path[:8])}... nests deeper than {MAX_DEPTH} levels")
        if found := adapter_for(node):
            if composite := found.composite(node):
                return self._live(composite, path)
            return node.item() if type(node) in _NUMPY_TEXT else self._leaf(path, node, found)
        if type(node) in PLAIN:
            if (
                self._numbers_as_tensors
                and type(node) in (bool, int, float)
                and np.asarray(node).dtype != object
            ):
                return self._leaf(path, np.asarray(node), adapter("numpy"), NUMBER)
            if type(node) is bytes and len(node) >= _LARGE_BYTES:
                return self._leaf(path, np.frombuffer(node, np.uint8), adapter("numpy"), BYTES)
            return node
        if type(node) is Unread:
            raise UnsupportedTypeError(
                f"cannot save {where(path)}: it stands for {node.what}, which was not read"
            )
        if named := named_value(node):
            self._visit(named.value, (*path, None))  # In a record, it is one level deeper.
            return named
        if id(node) in self._ancestors:
            raise ValueError(f"cannot save {where(path)}: it contains itself")
        self._ancestors.add(id(node))
        if live := live_for(node):
            value = self._live(live, path)
        elif kind := kind_of(node):
            value = self._container(node, kind, path) if kind.children else self._value(node, path)
        else:
            raise UnsupportedTypeError(
                f"cannot save {where(path)}: a {type(node).__module__}.{type(node).__qualname__} is not a "
                "tensor, a plain value, a container of those, or an object with state_dict and "
                "load_state_dict" + "; use torchdata's StatefulDataLoader" * hasattr(node, "batch_sampler")
            )
        self._ancestors.remove(id(node))
        return value

    def _live(self, live: Live, path: Path) -> Any:
        live.surroundings, live.is_joint, live.is_staged = self._state, self._is_joint, self._is_staged
        if isinstance(live, ranked.ByRank):
            self.ranked.add(path)
        if self._is_joint:
            self._buffers.update((*path, key) for key in live.buffers())
            if (mark := live.stage_mark()) and not any(
                path[: len(holder)] == holder for holder in self.ranked
            ):
                self.stage_marks[path] = mark
        try:
            state = live.take()
        except UnsupportedTypeError as error:
            raise UnsupportedTypeError(f"cannot save {where(path)}: {error}") from None
        except Exception as error:
            error.add_note(f"while taking the state of {where(path)}")
            raise
        self._roles |= live.roles()
        if links := live.links():
            self.links[path] = links
        return self._visit(state, path)

    def _value(self, node: Any, path: Path) -> Any:
        if not isinstance(node, set | frozenset):
            return copy.copy(node)
        members = [self._without_tensors(member, path, "a set's member") for member in node]
        try:
            return (set if isinstance(node, set) else frozenset)(members)
        except TypeError:
            raise UnsupportedTypeError(
                f"cannot save {where(path)}: its members are not plain values"
            ) from None

    def _container(self, node: Any, kind: Kind, path: Path) -> Any:
        items = trees.children(node) or []
        if type(node) not in (dict, list) and isinstance(node, dict | list) and (lost := _attributes(node)):
            raise UnsupportedTypeError(
                f"cannot save {where(path)}: its attributes {lost} would be lost; give the "
                f"{type(node).__name__} a state_dict and a load_state_dict"
            )
        if trees.is_named_tuple(node) and len(items) > MAX_FIELDS:
            raise ValueError(f"cannot save {where(path)}: a named tuple may have at most {MAX_FIELDS} fields")
        if not {*map(type, map(itemgetter(0), items))} <= {str, int}:
            items = [(self._key(key, path), child) for key, child in items]
        leaves = self._leaves(items, path) if len(items) >= _MANY and len(path) < MAX_DEPTH else None
        container = kind.rebuild(
            node, leaves or [(key, self._visit(child, (*path, key))) for key, child in items]
        )
        if kind.tag == "ordered_dict" and hasattr(container, "_metadata"):
            container._metadata = self._without_tensors(container._metadata, path, "its _metadata")
        return container

    def _leaves(self, items: trees.Items, path: Path) -> trees.Items | None:
        """Captures a container of ordinary tensors and nothing else."""
        segments, tensors = list(map(itemgetter(0), items)), list(map(itemgetter(1), items))
        if not ((found := adapter_for(tensors[0])) and (columns := found.describe_all(tensors))):
            return None
        if max(map(len, columns[2])) > MAX_RANK:
            return None
        keys = self._make_key.for_children(path, segments)
        self.tensors.update(zip(keys, tensors, strict=True))
        self.infos.update(zip(keys, map(info_of, *columns[1:]), strict=True))
        return list(zip(segments, trees.leaves_of(keys, columns[0]), strict=True))

    def _key(self, key: Any, path: Path) -> Any:
        """A key that is of a subclass must go on finding its value."""
        plain = Captured(key).root if isinstance(key, str | int) else None
        if type(plain) not in (str, int) or plain != key:
            raise UnsupportedTypeError(f"cannot save {where(path)}: the key {key!r} is not a str or an int")
        return plain

    def _without_tensors(self, node: Any, path: Path, subject: str) -> Any:
        try:
            inner = Captured(node, at=(*path, None))
        except UnsupportedTypeError:
            raise UnsupportedTypeError(f"cannot save {where(path)}: {subject} is not a plain value") from None
        if inner.tensors:
            raise UnsupportedTypeError(f"cannot save {where(path)}: {subject} holds tensors")
        return inner.root
