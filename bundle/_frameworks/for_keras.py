from collections.abc import Sequence
from typing import Any

import keras

from bundle._core.dtypes import Array, DType
from bundle._core.region import Shape
from bundle._frameworks import adapter
from bundle._frameworks.base import Adapter, Live, LocalShard


def _build_optimizer(model: Any) -> None:
    """Keras puts that off until the first step, and until then the optimizer has nothing to restore."""
    optimizer = getattr(model, "optimizer", None)
    if optimizer is not None and model.built and not optimizer.built:
        optimizer.build(model.trainable_variables)


class _Variables(Live):
    """With no TensorFlow under it, an object is its variables, in Keras' own order."""

    def take(self) -> Any:
        _build_optimizer(self.value)
        optimizer = getattr(self.value, "optimizer", None)
        return {"variables": list(self.value.variables), **({"optimizer": optimizer} if optimizer else {})}

    def put(self, state: Any) -> Any:
        return self.value


def _tracked(value: Any) -> Live:
    from bundle._frameworks.trackables import Trackable

    _build_optimizer(value)
    # TensorFlow does not track the state of a layer's random generator, on which dropout depends.
    seeds = [v for v in getattr(value, "variables", ()) if v.name == "seed_generator_state"]
    return Trackable(value, seeds)


class _Keras(Adapter):
    """A Keras 3 variable is saved as the backend's tensor inside it."""

    @property
    def _backend(self) -> Adapter:
        return adapter(keras.backend.backend())

    def owns(self, value: object) -> bool:
        return isinstance(value, getattr(keras, "Variable", ()))

    def kind(self, tensor: Any) -> str:
        return self._backend.kind(tensor.value)

    def describe(self, tensor: Any) -> tuple[DType, Shape]:
        return self._backend.describe(tensor.value)

    def to_numpy(self, tensor: Any) -> Array:
        return self._backend.to_numpy(tensor.value)

    def from_numpy(self, array: Array, detail: str) -> Any:
        return self._backend.from_numpy(array, detail)

    def filled(self, template: Any, arrays: Sequence[Array], kind: str, are_in_place: bool) -> Any:
        template.assign(self.from_numpy(arrays[0], ""))
        return template

    def changes_in_place(self, template: Any) -> bool:
        return True

    def live(self, value: object) -> Live | None:
        if not (
            hasattr(keras, "Variable") and isinstance(value, keras.Layer | keras.Optimizer | keras.Metric)
        ):
            return None
        if keras.backend.backend() == "tensorflow":
            return _tracked(value)
        return _Variables(value)

    def own_shards(self, tensor: Any) -> list[LocalShard] | None:
        return self._backend.own_shards(tensor.value)


ADAPTER = _Keras()
