"""Every kind of object that is saved as the plain state that stands for it. The first that fits is taken."""

import copy
import dataclasses
import enum
import inspect
import random
import sys
from collections import deque
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from bundle._core.errors import UnsupportedTypeError
from bundle._core.reporting import risk
from bundle._core.source import Source, inside
from bundle._frameworks import adapter_for, convert, in_use
from bundle._frameworks.accelerators import Accelerator
from bundle._frameworks.base import ANY, Live, Misfit
from bundle._frameworks.stateful import Stateful, is_stateful
from bundle._state import tree as trees
from bundle._state.kinds import kind_of
from bundle._state.ranked import ByRank, GlobalGenerators, PerRank, RandomStates

_OTHERS = "__dict__"
_BUILT_IN = frozenset([dict, list, tuple, *trees.PLAIN])


class _Source(Live):
    """Read with checksums, however it was opened, since its values are about to get new ones."""

    def take(self) -> Any:
        tensors = inside(self.value)
        if tensors.omitted:
            raise UnsupportedTypeError(
                f"{tensors.name} holds values that cannot be read: {list(tensors.omitted)}"
            )
        risk(*tensors.traits.risks)
        root = trees.root_of(tensors)
        keys = [leaf.key for leaf in trees.leaves(root)]
        arrays = dict(zip(keys, tensors.read_whole(keys), strict=True))
        return trees.map_leaves(root, lambda leaf: convert(arrays[leaf.key], leaf.kind))

    def template(self, saved: Callable[[], Any]) -> Any:
        raise Misfit("is a source, which is read-only")

    def put(self, state: Any) -> Any:
        return self.value


class _Dataclass(Live):
    """Its fields; and under one more key, any other attributes, which a new one may not have yet."""

    def _fields(self) -> dict[str, Any]:
        names = [field.name for field in dataclasses.fields(self.value)]
        return {name: getattr(self.value, name) for name in names if hasattr(self.value, name)}

    def _caches(self) -> list[str]:
        names = getattr(self.value, "__dict__", ())
        return [name for name in names if isinstance(getattr(type(self.value), name, None), cached_property)]

    def _others(self) -> dict[str, Any]:
        known, attributes = {*self._fields(), *self._caches()}, getattr(self.value, "__dict__", {}).items()
        return {k: v for k, v in attributes if not (k in known or k.startswith("__") or inspect.isroutine(v))}

    def members(self) -> list[Any]:
        return list(self.take().values())

    def take(self) -> Any:
        return self._fields() | ({_OTHERS: others} if (others := self._others()) else {})

    def template(self, saved: Callable[[], Any]) -> Any:
        stored, present = saved().get(_OTHERS) if isinstance(saved(), Mapping) else None, self._others()
        others = {name: ANY if present.get(name) is None else present[name] for name in stored or ()}
        return self._fields() | ({_OTHERS: others} if others else {})

    def put(self, state: Any) -> Any:
        target = copy.copy(self.value) if self.value.__dataclass_params__.frozen else self.value
        others = state.pop(_OTHERS, {})
        for name in self._caches():
            del vars(target)[name]
        for name, value in (*state.items(), *others.items()):
            object.__setattr__(target, name, value)
        return target


class _Member(Live):
    """An enum's member is its value; or its name, if the value is not plain."""

    @staticmethod
    def _plain(member: Any) -> Any:
        return member.value if type(member.value) in trees.PLAIN else member.name

    def take(self) -> Any:
        return self._plain(self.value)

    def template(self, saved: Callable[[], Any]) -> Any:
        try:
            self.put(saved())
        except (ValueError, TypeError):
            raise Misfit(f"is a {type(self.value).__name__}, which has no member {saved()!r}") from None
        return ANY

    def put(self, state: Any) -> Any:
        cls = type(self.value)
        members = [member for member in cls if self._plain(member) == state]
        return members[0] if members else None if state is None else cls(state)


class _Subclass(Live):
    """An instance of a subclass of a string or a number."""

    def take(self) -> Any:
        value = self.value
        if isinstance(value, str):
            return str.__str__(value)
        return (
            int.__int__(value)
            if isinstance(value, int)
            else float.__float__(value)
            if isinstance(value, float)
            else bytes(value)
        )

    def put(self, state: Any) -> Any:
        is_alike = type(state) is type(self.take())
        return (
            self.value
            if is_alike and state == self.take()
            else type(self.value)(state)
            if is_alike
            else state
        )


class _Random(Live):
    def take(self) -> Any:
        version, words, gaussian = self.value.getstate()
        return {"version": version, "words": np.array(words, np.uint32), "gaussian": gaussian}

    def put(self, state: Any) -> Any:
        self.value.setstate((state["version"], tuple(state["words"].tolist()), state["gaussian"]))
        return self.value


class _Deque(Live):
    """Saved as a list. It keeps its own `maxlen`."""

    def take(self) -> Any:
        return list(self.value)

    def template(self, saved: Callable[[], Any]) -> Any:
        if not isinstance(saved(), list):
            raise Misfit("is a deque, but something else was saved")
        return ANY

    def put(self, state: Any) -> Any:
        self.value.clear()
        self.value.extend(state)
        return self.value


def _of_frameworks(value: Any) -> Live | None:
    return next(filter(None, (adapter.live(value) for adapter in in_use())), None)


def _of_accelerate(value: Any) -> Live | None:
    is_one = isinstance(value, getattr(sys.modules.get("accelerate"), "Accelerator", ()))
    return Accelerator(value, PerRank, RandomStates()) if is_one else None


def _when(fits: Callable[[Any], bool], cls: type[Live]) -> Callable[[Any], Live | None]:
    return lambda value: cls(value) if fits(value) else None


_LIVE: tuple[Callable[[Any], Live | None], ...] = (
    lambda value: value if isinstance(value, Live) else None,
    _when(lambda value: isinstance(value, PerRank), ByRank),
    _when(lambda value: isinstance(value, RandomStates), GlobalGenerators),
    _when(lambda value: isinstance(value, enum.Enum), _Member),
    _when(lambda value: isinstance(value, str | int | float | bytes), _Subclass),
    _of_frameworks,
    _of_accelerate,
    _when(is_stateful, Stateful),
    _when(lambda value: dataclasses.is_dataclass(value) and not isinstance(value, type), _Dataclass),
    _when(lambda value: type(value) is random.Random, _Random),
    _when(lambda value: type(value) is deque, _Deque),
)


def live_for(value: Any) -> Live | None:
    """For what is no tensor, and is not saved as the node of a tree that it may be."""
    if (cls := type(value)) in _BUILT_IN:
        return None
    if kind_of(value):
        is_own = hasattr(cls, "load_state_dict") and is_stateful(value)
        return _Source(value) if Source in cls.__mro__ else Stateful(value) if is_own else None
    return next(filter(None, (find(value) for find in _LIVE)), None)


def watch(node: Any, depth: int = 0) -> None:
    """Shows a state's objects to their `Live`, since a loader's has to see its epochs begin."""
    if depth < 8 and not adapter_for(node):
        live = live_for(node)
        for child in live.members() if live else [child for _, child in trees.children(node) or ()]:
            watch(child, depth + 1)
