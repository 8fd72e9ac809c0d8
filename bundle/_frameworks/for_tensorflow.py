from typing import Any

import numpy as np
import tensorflow as tf

from bundle._core import dtypes
from bundle._core.dtypes import Array, DType
from bundle._core.errors import UnsupportedTypeError
from bundle._core.region import Shape, whole
from bundle._frameworks.base import Adapter, ReadBox


class _TensorFlow(Adapter):
    def owns(self, value: object) -> bool:
        return isinstance(value, tf.Tensor | tf.Variable)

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

    def fill(self, template: Any, read: ReadBox) -> Any:
        tensor = self.from_numpy(read(whole(self.describe(template)[1]), None), "")
        if not isinstance(template, tf.Variable):
            return tensor
        template.assign(tensor)
        return template


ADAPTER = _TensorFlow()
