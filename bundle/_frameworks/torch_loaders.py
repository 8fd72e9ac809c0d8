"""Data loaders that have a state, as torchdata's and accelerate's do, as live objects."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from itertools import islice
from typing import Any

import torch
from torch.utils import data

from bundle._core.errors import UnsupportedTypeError
from bundle._frameworks import private
from bundle._frameworks.accelerators import epoch_of, is_running, samplers_of, set_epoch
from bundle._frameworks.base import ANY, Misfit
from bundle._frameworks.stateful import Stateful

_EPOCH = "_tensorbundle_epoch"  # What the loader's own state leaves out.
_TORCHDATA_FIELDS = ("_iterator", "_initial_iter_for_state_dict", "_get_iterator")
_SHUFFLING = (data.RandomSampler, data.WeightedRandomSampler, data.SubsetRandomSampler)


class Loader(Stateful):
    """Asking a loader for its state starts it, which draws from torch's global generator."""

    may_reject = False

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self._base = base = getattr(value, "base_dataloader", value)  # accelerate wraps torchdata's.
        self._is_torchdatas = any(cls.__module__.startswith("torchdata") for cls in type(base).__mro__)
        if self._is_torchdatas:
            for name in _TORCHDATA_FIELDS:
                private.attribute("torchdata", base, name)
        self._sampler: Any = next(
            (found for found in samplers_of(base) if isinstance(found, _SHUFFLING)), None
        )
        if self._sampler is not None and not hasattr(self._sampler, "drawn_from"):
            self._sampler.__class__ = _watched(self._sampler.__class__)
            if base.num_workers and getattr(base, "_initial_iter_for_state_dict", False):
                # Its workers have drawn an order already, of which nothing has been used.
                base._iterator, base._initial_iter_for_state_dict = None, False

    def template(self, saved: Callable[[], Any]) -> Any:
        stored = saved()
        if not isinstance(stored, Mapping) or "_iterator_finished" not in stored:
            return super().template(saved)
        workers = stored.get("_snapshot", {}).get("_main_snapshot", {}).get("_num_workers", 0)
        if workers != self.value.num_workers:
            raise Misfit(f"has {self.value.num_workers} workers, but a loader with {workers} was saved")
        return ANY

    def take(self) -> Any:
        if not getattr(self.value, "use_stateful_dataloader", True):
            raise UnsupportedTypeError(
                "accelerate's loader has a state only with use_stateful_dataloader=True"
            )
        state, epoch = super().take(), dict[str, Any]()
        if not isinstance(state, Mapping) or "_iterator_finished" not in state:
            if self._is_torchdatas and type(self._base).state_dict.__module__.startswith("torchdata"):
                raise private.moved("torchdata", "_iterator_finished in a loader's state")
            return state
        if self._sampler is not None and self._sampler.drawn_from:
            epoch["drawn_from"] = self._sampler.drawn_from
        elif self._sampler is not None and _is_inside_epoch(state):
            raise UnsupportedTypeError(
                "its sampler keeps no record of this epoch's order; call the manager's "
                "restore(into=state) before the loop, even in a first run, so that one is kept"
            )
        if self._base is not self.value:
            epoch |= epoch_of(self.value)
            if is_running(self.value):  # A rank that is handed its batches has the last epoch's state.
                state = {**state, "_iterator_finished": self.value.end_of_dataloader}
        return {**state, _EPOCH: epoch} if epoch else state

    def put(self, state: Any) -> Any:
        epoch = state.pop(_EPOCH, {}) if isinstance(state, dict) else {}
        self.value.load_state_dict(state)
        if self._sampler is not None and "drawn_from" in epoch:
            self._sampler.drawn_from, self._sampler.repeats = (
                epoch["drawn_from"],
                not state["_iterator_finished"],
            )
        if self._base is not self.value:
            set_epoch(self.value, epoch)
            self.value.dl_state_dict = dict(state)  # Or a save before the next batch would lose the position.
        if hasattr(self._base, "_get_iterator"):
            self._base._get_iterator = partial(_resumed_iterator, self._base)
        return self.value


def _is_inside_epoch(state: Mapping[str, Any]) -> bool:
    has_begun = state.get("_num_yielded", state.get("_snapshot", {}).get("_snapshot_step"))
    if has_begun is None:
        raise private.moved("torchdata", "count of batches in a loader's state")
    return bool(has_begun and not state["_iterator_finished"])


def _resumed_iterator(loader: Any) -> Any:
    """The run that was saved had drawn this iterator's seed already, so the draw is undone.

    It cannot be made at the restore, since the caller may yet set the sampler's epoch.
    """
    del loader._get_iterator
    with torch.random.fork_rng(devices=[]):
        return loader._get_iterator()


@cache
def _watched(sampler: Any) -> type:
    """A subclass of a torch sampler, which notes the states from which each epoch's order is drawn."""

    class Watched(sampler):  # type: ignore[misc]
        drawn_from: list[Any] | None = None
        repeats = False  # Whether the next epoch is the one that was saved.

        def __iter__(self) -> Iterator[Any]:
            generators = [
                source for source in (torch.default_generator, self.generator) if source is not None
            ]
            repeats, self.repeats = self.repeats, False
            with torch.random.fork_rng(devices=[], enabled=repeats):
                if repeats:
                    for generator_object, state in zip(generators, self.drawn_from or (), strict=False):
                        generator_object.set_state(state)
                self.drawn_from = [generator.get_state() for generator in generators]
                order = super().__iter__()
                first = list(islice(order, 1))
            yield from first
            yield from order

        def __reduce__(self) -> Any:
            return object.__new__, (sampler,), {k: v for k, v in vars(self).items() if k != "drawn_from"}

    return Watched
