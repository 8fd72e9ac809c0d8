"""Results that are rounded to their dtype only once."""

from collections.abc import Callable

import numpy as np

from bundle._core.derived import Derived
from bundle._core.dtypes import Array, DType
from bundle._core.floats import convert_into
from bundle._core.tensors import Tensors


def rounded(values: Array, dtype: DType) -> Array:
    return convert_into(values, np.empty(values.shape, dtype.numpy))


class Rounded(Derived):
    """A result that can be had in float64 too, so that a cast of it rounds only once."""

    unrounded: Callable[[], Tensors]
