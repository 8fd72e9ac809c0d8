from typing import Any

import keras

from bundle._core.dtypes import Array, DType
from bundle._core.region import Shape, whole
from bundle._frameworks import adapter
from bundle._frameworks.base import Adapter, ReadBox, Shard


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

    def fill(self, template: Any, read: ReadBox) -> Any:
        template.assign(self.from_numpy(read(whole(self.describe(template)[1]), None), ""))
        return template

    def own_shards(self, tensor: Any) -> list[Shard] | None:
        return self._backend.own_shards(tensor.value)


ADAPTER = _Keras()
