"""Every kind of object that is saved as the plain state that stands for it. The first that fits is taken."""

import copy
import dataclasses
import enum
import random
from collections.abc import Callable
from typing import Any

import numpy as np

from bundle._core.errors import UnsupportedTypeError
from bundle._core.source import Source, inside
from bundle._frameworks import convert, in_use
from bundle._frameworks.base import ANY, Live, Misfit
from bundle._frameworks.stateful import Stateful, is_stateful
from bundle._state import tree as trees
from bundle._state.kinds import kind_of
from bundle._state.ranked import ByRank, GlobalGenerators, PerRank, RandomStates


class _Source(Live):
    """Read with checksums, however it was opened, since its values are about to get new ones."""

    def take(self) -> Any:
        tensors = inside(self.value)
        if tensors.omitted:
            raise UnsupportedTypeError(
                f"{tensors.name} holds values that cannot be read: {list(tensors.omitted)}"
            )
        root = trees.root_of(tensors)
        keys = [leaf.key for leaf in trees.leaves(root)]
        arrays = dict(zip(keys, tensors.read_whole(keys), strict=True))
        return trees.map_leaves(root, lambda leaf: convert(arrays[leaf.key], leaf.kind))

    def template(self, saved: Callable[[], Any]) -> Any:
        raise Misfit("is a source, which is read-only")

    def put(self, state: Any) -> Any:
        return self.value


class _Dataclass(Live):
    def take(self) -> Any:
        names = [field.name for field in dataclasses.fields(self.value)]
        return {name: getattr(self.value, name) for name in names if hasattr(self.value, name)}

    def put(self, state: Any) -> Any:
        target = copy.copy(self.value) if self.value.__dataclass_params__.frozen else self.value
        for name, value in state.items():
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
    """Of a string or a number."""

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


def _of_frameworks(value: Any) -> Live | None:
    return next(filter(None, (adapter.live(value) for adapter in in_use())), None)


def _when(fits: Callable[[Any], bool], cls: type[Live]) -> Callable[[Any], Live | None]:
    return lambda value: cls(value) if fits(value) else None


_LIVE: tuple[Callable[[Any], Live | None], ...] = (
    lambda value: value if isinstance(value, Live) else None,
    _when(lambda value: isinstance(value, PerRank), ByRank),
    _when(lambda value: isinstance(value, RandomStates), GlobalGenerators),
    _when(lambda value: isinstance(value, enum.Enum), _Member),
    _when(lambda value: isinstance(value, str | int | float | bytes), _Subclass),
    _of_frameworks,
    _when(is_stateful, Stateful),
    _when(lambda value: dataclasses.is_dataclass(value) and not isinstance(value, type), _Dataclass),
    _when(lambda value: type(value) is random.Random, _Random),
)


def live_for(value: Any) -> Live | None:
    """For what is neither a tensor nor a kind of node that a tree holds."""
    if kind_of(value):
        return _Source(value) if Source in type(value).__mro__ else None
    return next(filter(None, (find(value) for find in _LIVE)), None)
