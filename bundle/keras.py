"""A Keras callback that saves each epoch through a `CheckpointManager`, and resumes an interrupted `fit`."""

import inspect
from collections import Counter
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
from keras.src.trainers.epoch_iterator import EpochIterator

from bundle._frameworks import private
from bundle._frameworks.base import ANY, Live
from bundle._state.ranked import RandomStates

if TYPE_CHECKING:
    from bundle._training.manager import CheckpointManager

__all__ = ["Checkpoint"]

# What each of Keras' own callbacks has learnt from the epochs so far.
_LEARNT = {
    keras.callbacks.EarlyStopping: ("best", "wait", "best_epoch", "stopped_epoch", "best_weights"),
    keras.callbacks.ReduceLROnPlateau: ("best", "wait", "cooldown_counter"),
    keras.callbacks.ModelCheckpoint: ("best",),
}


class Checkpoint(keras.callbacks.Callback):  # type: ignore[misc]
    """Takes the place of `ModelCheckpoint` and `BackupAndRestore`. A step's number is the epochs done."""

    def __init__(self, manager: "CheckpointManager") -> None:
        super().__init__()
        self._manager, self._others = manager, list[Any]()
        self._data: Any = None

    def set_model(self, model: Any) -> None:
        """Puts this callback last, to restore after the others reset and to save after they learn."""
        super().set_model(model)
        if (owner := _in_callers(keras.callbacks.CallbackList)) is None:
            raise RuntimeError("give this callback to `fit`, or to a keras.callbacks.CallbackList")
        self._others = [callback for callback in owner.callbacks if callback is not self]
        owner.callbacks = [*self._others, self]

    def _state(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "random": RandomStates(),
            "fit": _Progress(self.model, self._others, self._data),
        }

    def on_train_begin(self, logs: Any = None) -> None:
        if not self.model.built:
            raise ValueError(
                "build the model before `fit`, so that it can be restored: give it an Input, or call it once"
            )
        self._data = getattr(_in_callers(EpochIterator), "data_adapter", None)
        if found := self._manager.restore(into=self._state()):
            private.attribute("keras", self.model, "_initial_epoch")
            self.model._initial_epoch = found.step
            if self.model.stop_training:  # The saved run had stopped early, so no epoch is left.
                self.model._initial_epoch = max(found.step, self.params["epochs"])

    def on_epoch_end(self, epoch: int, logs: Mapping[str, Any] | None = None) -> None:
        metrics = {name: value for name, value in (logs or {}).items() if _is_number(value)}
        is_last = self.model.stop_training or epoch + 1 == self.params["epochs"]
        self._manager.save(epoch + 1, self._state(), metrics, force=is_last)

    def on_train_end(self, logs: Any = None) -> None:
        self.model._initial_epoch = None
        self._manager.wait()


def _in_callers(kind: type) -> Any:
    """Keras gives a callback no way to the other callbacks, or to the data."""
    values = (value for caller in inspect.stack(0) for value in caller.frame.f_locals.values())
    return next((value for value in values if isinstance(value, kind)), None)


def _is_number(value: Any) -> bool:
    return hasattr(value, "__float__") and np.prod(getattr(value, "shape", ())) == 1


class _Progress(Live):
    """What the other callbacks have learnt, and the place in the data. A new one starts afresh."""

    def __init__(self, model: Any, callbacks: list[Any], data: Any) -> None:
        super().__init__(model)
        self._callbacks, seen = dict[str, tuple[Any, tuple[str, ...]]](), Counter[str]()
        if hasattr(data, "_epoch"):  # It seeds each shuffle.
            self._callbacks["data"] = data, ("_epoch",)
        for callback in callbacks:
            for kind, names in _LEARNT.items():
                if isinstance(callback, kind):
                    seen[label := f"{kind.__name__} of {callback.monitor}"] += 1
                    self._callbacks[f"{label} {seen[label]}"] = callback, names

    def take(self) -> Any:
        def plain(value: Any) -> Any:
            return float(value) if _is_number(value) and not isinstance(value, int) else value

        return {
            label: {name: plain(getattr(callback, name)) for name in names}
            for label, (callback, names) in self._callbacks.items()
        }

    def template(self, saved: Callable[[], Any]) -> Any:
        return ANY

    def put(self, state: Any) -> Any:
        for label in state.keys() & self._callbacks.keys():
            callback, names = self._callbacks[label]
            for name in names:
                setattr(callback, name, state[label][name])
            if state[label].get("stopped_epoch") and callback.wait >= callback.patience:
                self.value.stop_training = True
        return self
