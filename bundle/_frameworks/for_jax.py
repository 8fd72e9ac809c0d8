from typing import Any

import jax
import numpy as np

from bundle._core import dtypes
from bundle._core.dtypes import Array, DType
from bundle._core.errors import UnsupportedTypeError
from bundle._core.region import Box, Shape, resolve, whole
from bundle._frameworks.base import Adapter, ReadBox, Shard


def _is_key(tensor: Any) -> bool:
    return bool(jax.dtypes.issubdtype(tensor.dtype, jax.dtypes.prng_key))


def _data(tensor: Any) -> Any:
    """A random key's integers; any other tensor unchanged."""
    if not _is_key(tensor):
        return tensor
    if isinstance(tensor, jax.ShapeDtypeStruct):
        data = jax.eval_shape(jax.random.key_data, tensor)
        return jax.ShapeDtypeStruct(data.shape, data.dtype, sharding=tensor.sharding)
    return jax.random.key_data(tensor)


def _box(index: Any, shape: Shape) -> Box:
    return resolve(index, shape, "")[0]


class _Jax(Adapter):
    def owns(self, value: object) -> bool:
        return isinstance(value, jax.Array | jax.ShapeDtypeStruct)

    def kind(self, tensor: Any) -> str:
        if isinstance(tensor, jax.ShapeDtypeStruct):
            raise UnsupportedTypeError("a ShapeDtypeStruct has no values")
        return f"jax:{jax.random.key_impl(tensor)}" if _is_key(tensor) else "jax"

    def describe(self, tensor: Any) -> tuple[DType, Shape]:
        data = _data(tensor)
        return dtypes.from_numpy(data.dtype), tuple(data.shape)

    def to_numpy(self, tensor: Any) -> Array:
        return np.asarray(_data(tensor))

    def from_numpy(self, array: Array, detail: str) -> Any:
        # Unless 64-bit types are enabled, JAX would silently narrow them.
        if array.dtype == object or jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
            return array
        tensor = jax.device_put(array)
        return jax.random.wrap_key_data(tensor, impl=detail) if detail else tensor

    def fill(self, template: Any, read: ReadBox) -> Any:
        data = _data(template)
        if data.sharding is None or not getattr(data, "committed", True):
            tensor = self.from_numpy(read(whole(data.shape), None), "")
        else:
            parts = {box: read(box, None) for box in self.local_boxes(template)}
            tensor = jax.make_array_from_callback(
                data.shape, data.sharding, lambda index: parts[_box(index, data.shape)], dtype=data.dtype
            )
        if not _is_key(template):
            return tensor
        impls: list[Any] = []  # Tracing gives a ShapeDtypeStruct's implementation as well as a key's.
        jax.eval_shape(lambda key: impls.append(jax.random.key_impl(key)), template)
        return jax.random.wrap_key_data(tensor, impl=impls[0])

    def local_boxes(self, tensor: Any) -> list[Box]:
        data = _data(tensor)
        if data.sharding is None:
            return [whole(data.shape)]
        indices = data.sharding.addressable_devices_indices_map(data.shape).values()
        return sorted({_box(index, data.shape) for index in indices})

    def own_shards(self, tensor: Any) -> list[Shard] | None:
        data = _data(tensor)
        if data.is_fully_addressable:
            return None
        return [
            Shard(_box(s.index, data.shape), s.data) for s in data.addressable_shards if s.replica_id == 0
        ]


ADAPTER = _Jax()
