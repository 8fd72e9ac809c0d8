"""TensorFlow's kernels, called directly. Tensors are converted before the clock starts."""

from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf
from models import Tensors


def save_v2(prefix: str, tensors: Tensors) -> Callable[[], Any]:
    names, specs = tf.constant(list(tensors)), tf.constant([""] * len(tensors))
    values = [tf.constant(array) for array in tensors.values()]
    return lambda: tf.raw_ops.SaveV2(
        prefix=prefix, tensor_names=names, shape_and_slices=specs, tensors=values
    )


def restore_v2(prefix: str, keys: Iterable[str], dtype: Any = tf.float32) -> Callable[[], Tensors]:
    listed = list(keys)
    names, specs, dtypes = tf.constant(listed), tf.constant([""] * len(listed)), [dtype] * len(listed)

    def restore() -> Tensors:
        values = tf.raw_ops.RestoreV2(
            prefix=prefix, tensor_names=names, shape_and_slices=specs, dtypes=dtypes
        )
        return dict(zip(listed, values, strict=True))

    return restore
