"""State of which each rank has its own."""

import random
import sys
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from bundle._core.reporting import notify
from bundle._frameworks import adapter, is_installed, private
from bundle._frameworks.base import KEEP, Live, Misfit, Unrestorable

T = TypeVar("T")


class RankInJob(NamedTuple):
    rank: int = 0
    size: int = 1


# Set by the manager. Anything else saves for one process.
place: ContextVar[RankInJob | None] = ContextVar("place", default=None)


# Set by the manager while its ranks restore. It takes what this rank's template has no place for, and gives
# what each rank's has none for. A pipeline's stage holds only a part of the model.
pooling: ContextVar[Callable[[list[Any]], list[list[Any]]] | None] = ContextVar("pooling", default=None)


def job() -> tuple[str | None, Any]:
    """The framework that has joined this process to others, if any, and its handle on them."""
    torch: Any = sys.modules.get("torch.distributed")
    if torch and torch.is_available() and torch.is_initialized() and torch.get_world_size() > 1:
        return "torch", torch
    if hasattr(sys.modules.get("jax"), "distributed"):
        state = private.imported("jax._src.distributed", "global_state")
        if private.attribute("jax", state, "client") is not None and state.num_processes > 1:
            return "jax", state
    return None, None


def place_in_job() -> RankInJob:
    framework, handle = job()
    if framework == "torch":
        return RankInJob(handle.get_rank(), handle.get_world_size())
    # On TPUs the index says which devices a process has, and its `process_id` may not.
    return RankInJob(sys.modules["jax"].process_index(), handle.num_processes) if framework else RankInJob()


class PerRank(Generic[T]):
    """Marks state that differs between ranks, such as a data loader.

    Each rank gets its own back in `value`.
    """

    def __init__(self, value: T) -> None:
        self.value = value

    def __repr__(self) -> str:
        return f"PerRank({self.value!r})"


class RandomStates:
    """Stands for the global random generators of Python, NumPy and torch, on each rank."""

    def __repr__(self) -> str:
        return "RandomStates()"


class ByRank(Live):
    """Saved as a dict of rank to value."""

    _rank: int | None = None
    _suits_any_size = False

    def take(self) -> Any:
        return {(place.get() or RankInJob()).rank: self._own(None)}

    def _own(self, saved: Any) -> Any:
        return self.value.value

    def members(self) -> list[Any]:
        return [self.value.value] if isinstance(self.value, PerRank) else []

    def template(self, saved: Callable[[], Any]) -> Any:
        stored = saved()
        if not (isinstance(stored, Mapping) and stored and set(stored) == set(range(len(stored)))):
            raise Misfit("is kept for each rank, but what was saved is not")
        here = place.get() or (place_in_job() if len(stored) > 1 else RankInJob())
        if here.size != len(stored) and not self._suits_any_size:
            raise Unrestorable(f"was saved for each of {len(stored)} ranks, and there are now {here.size}")
        if here.rank not in stored:
            return KEEP
        self._rank = here.rank
        return dict.fromkeys(stored, KEEP) | {here.rank: self._own(stored[here.rank])}

    def put(self, state: Any) -> Any:
        if self._rank is not None:
            self.value.value = state[self._rank]
        return self.value


class GlobalGenerators(ByRank):
    is_last = _suits_any_size = True

    def _own(self, saved: Any) -> Any:
        generators = {"python": random._inst, "numpy": np.random.mtrand._rand}
        wanted = saved if isinstance(saved, Mapping) else None
        if "torch" in sys.modules if wanted is None else "torch" in wanted and is_installed("torch"):
            generators |= adapter("torch").global_generators(wanted)
        if wanted is None:
            return generators
        if lost := [name for name in wanted if name not in generators and "+" not in name]:
            notify(f"the random states {lost} are not restored, as this process has no such generators")
        return {name: generators.get(name, KEEP) for name in wanted}

    def put(self, state: Any) -> Any:
        return self.value
