"""Any object with `state_dict` and `load_state_dict`."""

from collections.abc import Callable, Mapping
from typing import Any

from bundle._core.tensors import TensorInfo
from bundle._frameworks import adapter_for
from bundle._frameworks.base import ANY, Live, Misfit


def is_stateful(value: Any) -> bool:
    has_both = all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))
    return has_both and not isinstance(value, type)


class Stateful(Live):
    """Its state may grow as it runs, so only what it has already must have been saved, and must fit."""

    may_reject = True

    def take(self) -> Any:
        return self.value.state_dict()

    def template(self, saved: Callable[[], Any]) -> Any:
        present, stored = self.take(), saved()
        if not isinstance(present, Mapping):
            return _fitted(present, stored)
        if not isinstance(stored, Mapping):
            raise Misfit(f"is a {type(self.value).__name__}, but what was saved is no state dict")
        return _fitted(present, stored, keeps_own=True)

    def put(self, state: Any) -> Any:
        self.value.load_state_dict(state)
        return self.value


def _fitted(present: Any, stored: Any, keeps_own: bool = False) -> Any:
    """A template shaped like what was saved. It shares no tensor with the object, which may reset them."""
    if isinstance(present, Mapping) and isinstance(stored, Mapping) and (present or keeps_own):
        template = {
            key: _fitted(present[key], child) if key in present else ANY for key, child in stored.items()
        }
        return {**present, **template} if keeps_own else template if _has_more(template.values()) else ANY
    if type(present) in (list, tuple) and type(stored) is type(present) and len(present) == len(stored):
        members = type(present)(map(_fitted, present, stored))
        return members if _has_more(members) else ANY
    if adapter := adapter_for(present):
        is_sized = isinstance(stored, TensorInfo) and 0 not in adapter.describe(present)[1]
        return adapter.blank_like(present) if is_sized else ANY
    is_plain = present is None or stored is None or type(present).__module__ in ("builtins", "collections")
    return ANY if is_plain else present


def _has_more(members: Any) -> bool:
    return any(member is not ANY for member in members)
