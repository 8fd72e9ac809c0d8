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
        own, stored = self.take(), saved()
        if not isinstance(own, Mapping):
            return _fitted(own, stored)
        if not isinstance(stored, Mapping):
            raise Misfit(f"is a {type(self.value).__name__}, but what was saved is no state dict")
        return _fitted(own, stored, keeps_own=True)

    def put(self, state: Any) -> Any:
        self.value.load_state_dict(state)
        return self.value


def _fitted(own: Any, stored: Any, keeps_own: bool = False) -> Any:
    """In the shape of what was saved. It shares no tensor with the object, which may reset its own first."""
    if isinstance(own, Mapping) and isinstance(stored, Mapping) and (own or keeps_own):
        template = {key: _fitted(own[key], child) if key in own else ANY for key, child in stored.items()}
        return {**own, **template} if keeps_own else template if _has_more(template.values()) else ANY
    if type(own) in (list, tuple) and type(stored) is type(own) and len(own) == len(stored):
        members = type(own)(map(_fitted, own, stored))
        return members if _has_more(members) else ANY
    if adapter := adapter_for(own):
        is_sized = isinstance(stored, TensorInfo) and 0 not in adapter.describe(own)[1]
        return adapter.blank_like(own) if is_sized else ANY
    is_plain = own is None or stored is None or type(own).__module__ in ("builtins", "collections")
    return ANY if is_plain else own


def _has_more(members: Any) -> bool:
    return any(member is not ANY for member in members)
