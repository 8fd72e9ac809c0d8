from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.distribute.sharded_variable import ShardedVariableMixin

from bundle._core import dtypes
from bundle._core.dtypes import Array, DType
from bundle._core.errors import UnsupportedTypeError
from bundle._core.region import Box, Shape, Spelling, box_of, spelt_rows
from bundle._frameworks.base import Adapter, Live
from bundle._frameworks.trackables import Trackable


def _shards_of(tensor: Any) -> Sequence[Any]:
    return tensor.variables if isinstance(tensor, ShardedVariableMixin) else ()


class _TensorFlow(Adapter):
    def owns(self, value: object) -> bool:
        return isinstance(value, tf.Tensor | tf.Variable | ShardedVariableMixin)

    def label(self, tensor: Any) -> tuple[str, str] | None:
        return None if isinstance(tensor, tf.Tensor) else (tensor.name.removesuffix(":0"), "")

    def slices(self, tensor: Any) -> tuple[Spelling, ...]:
        sizes = [shard.shape[0] for shard in _shards_of(tensor)]
        return spelt_rows(tuple(tensor.shape), sizes) if len(sizes) > 1 else ()

    def local_boxes(self, template: Any) -> Sequence[Box | None]:
        return [box_of(part, tuple(template.shape)) for part in self.slices(template)] or (None,)

    def kind(self, tensor: Any) -> str:
        return "tensorflow"

    def describe(self, tensor: Any) -> tuple[DType, Shape]:
        if tensor.dtype == tf.variant:
            raise UnsupportedTypeError("only TensorFlow can serialise a live variant tensor")
        shape = tensor.shape if tensor.shape.is_fully_defined() else tf.convert_to_tensor(tensor).shape
        return dtypes.named(tensor.dtype.name), tuple(shape)

    def to_numpy(self, tensor: Any) -> Array:
        dtype, tensor = self.describe(tensor)[0], tf.convert_to_tensor(tensor)
        if dtype is dtypes.STRING or dtype.from_ml_dtypes:  # These have no buffer to share.
            return np.asarray(tensor.numpy(), dtype.numpy)
        return np.asarray(tensor).view(dtype.numpy)

    def from_numpy(self, array: Array, detail: str) -> Any:
        dtype = dtypes.from_numpy(array.dtype)
        if dtype.name == "variant" or (
            not hasattr(tf.dtypes, dtype.name) and not hasattr(tf.dtypes.experimental, dtype.name)
        ):
            return array
        if dtype.carrier:
            return tf.bitcast(array, tf.as_dtype(dtype.name))
        return tf.convert_to_tensor(array, tf.as_dtype(dtype.name))

    def changes_in_place(self, template: Any) -> bool:
        return not isinstance(template, tf.Tensor)

    def blank_like(self, tensor: Any) -> Any:
        return tf.convert_to_tensor(tensor)

    def live(self, value: object) -> Live | None:
        return Trackable(value) if isinstance(value, tf.__internal__.tracking.Trackable) else None

    def filled(self, template: Any, arrays: Sequence[Array], kind: str, are_in_place: bool) -> Any:
        if shards := _shards_of(template):
            for shard, array in zip(shards, arrays, strict=True):
                shard.assign(self.from_numpy(array, ""))
            return template
        tensor = self.from_numpy(arrays[0], "")
        if not isinstance(template, tf.Variable):
            return tensor
        template.assign(tensor)
        return template


ADAPTER = _TensorFlow()
